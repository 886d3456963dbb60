import hashlib
import http.server
import json
import shutil
import socket
import threading
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import reference_networks
from huggingface_hub import constants
from safetensors.numpy import load_file
from tiny_backbones import write, write_dinov2, write_resnet

from specpriv_jax.client.sessions import run_session, session_of
from specpriv_jax.errors import SpecprivError
from specpriv_jax.models.pretrained import hub
from specpriv_jax.models.pretrained.backbones import absolute, open_backbone
from specpriv_jax.models.pretrained.base import IMAGENET

REVISION, OTHER = "a" * 40, "b" * 40
NORM = "layernorm.bias"


def rewrite(folder, config=(), tensors=(), dtype=np.float32):
    changed = {**load_file(folder / "model.safetensors"), **dict(tensors)}
    kept = {name: x.copy() for name, x in changed.items() if x is not None}
    settings = {**json.loads((folder / "config.json").read_text()), **dict(config)}
    return write(folder, settings, kept, dtype)


def test_the_fingerprint_follows_what_changes_the_features(tmp_path):
    first = open_backbone(write_dinov2(tmp_path / "a"), 28)
    write_dinov2(tmp_path / "b")
    copy = open_backbone(rewrite(tmp_path / "b", {"transformers_version": "9"}), 28)
    larger = open_backbone(str(tmp_path / "a"), 42)
    assert first == copy != larger and hash(first) == hash(copy)
    assert larger.fingerprint == first.fingerprint
    others = [
        rewrite(tmp_path / "a", {"num_attention_heads": 4}),
        rewrite(tmp_path / "b", tensors={NORM: np.zeros(16)}),
    ]
    assert len({first.fingerprint, *(open_backbone(s, 28).fingerprint for s in others)}) == 3


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_half_precision_files_are_read(dtype, tmp_path):
    write_dinov2(tmp_path)
    source = rewrite(tmp_path, tensors={NORM: np.arange(16) / 4}, dtype=dtype)
    bias = open_backbone(source, 28).params["norm"]["bias"]
    assert bias.dtype == np.float32 and bias.tolist() == [n / 4 for n in range(16)]


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"model_type": "vit"}, {}, "architecture 'vit'.*dinov2, resnet18"),
        ({"use_swiglu_ffn": True}, {}, "use_swiglu_ffn = True"),
        ({"patch_size": 0}, {}, "patch_size = 0"),
        ({"patch_size": "14"}, {}, "patch_size = '14'"),
        ({"num_attention_heads": 3}, {}, "3 heads"),
        ({"num_hidden_layers": 1}, {}, r"encoder\.layer\.1.* has no place"),
        ({"num_hidden_layers": 10**9}, {}, r"encoder\.layer\.2.* is missing"),
        ({}, {NORM: None}, f"{NORM} is missing"),
        ({}, {NORM: np.zeros(3)}, r"shape \(3,\), not \(16,\)"),
        ({}, {NORM: np.full(16, np.nan)}, f"{NORM} is not finite"),
    ],
)
def test_wrong_files_are_refused(config, tensors, message, tmp_path):
    write_dinov2(tmp_path)
    with pytest.raises(SpecprivError, match=message):
        open_backbone(rewrite(tmp_path, config, tensors), 28)


@pytest.mark.parametrize(
    ("network", "prefix"),
    [(write_dinov2, "dinov2."), (write_dinov2, "model.backbone."), (write_resnet, "timm_model.")],
)
def test_a_network_inside_a_larger_model_is_that_network(network, prefix, tmp_path):
    alone = open_backbone(network(tmp_path), 28)
    tensors = {prefix + name: x.copy() for name, x in load_file(tmp_path / hub.WEIGHTS).items()}
    config = json.loads((tmp_path / hub.CONFIG).read_text())
    source = write(tmp_path / "tuned", config, tensors | {"classifier.bias": np.zeros(2)})
    assert open_backbone(source, 28) == alone


@pytest.mark.parametrize(
    ("stated", "mean", "std"),
    [
        ({"image_mean": [0.5307] * 3, "image_std": [0.2583] * 3}, 0.5307, 0.2583),
        ({"image_mean": 128, "image_std": 64, "do_rescale": False}, 128 / 255, 64 / 255),
        ({"image_mean": [9, 9, 9], "do_normalize": False, "rescale_factor": 2 / 255}, 0, 0.5),
    ],
)
def test_the_preprocessor_file_is_heeded_but_not_by_a_run_from_without(stated, mean, std, tmp_path):
    source, images = (
        write_dinov2(tmp_path),
        np.random.default_rng(0).integers(0, 256, (2, 70, 70, 3), np.uint8),
    )
    before = open_backbone(source, 70)
    (tmp_path / hub.PREPROCESSOR).write_text(json.dumps(stated))
    after = open_backbone(source, 70)
    assert before != after == open_backbone(source, 70, fitted_to=after.fingerprint)
    alike = 255 * ((images / 255 - mean) / std * IMAGENET.std + IMAGENET.mean)
    found = run_session(session_of(after.to_onnx(32), "encoder"), images)
    np.testing.assert_allclose(found, reference_networks.dinov2(source, alike), atol=1e-4)
    stored = open_backbone(source, 70, fitted_to=before.fingerprint)
    assert stored == before and stored.network.scaling == IMAGENET


def test_imagenets_statistics_leave_the_fingerprint_and_wrong_ones_are_refused(tmp_path):
    before = open_backbone(write_dinov2(tmp_path), 28)
    stated = {
        "image_mean": np.float32(IMAGENET.mean).tolist(),
        "rescale_factor": 0.00392156862745098,
    }
    (tmp_path / hub.PREPROCESSOR).write_text(json.dumps(stated))
    assert open_backbone(str(tmp_path), 28) == before
    for wrong in ({"image_std": [0, 1, 1]}, {"image_mean": "grey"}, {"rescale_factor": 0}):
        (tmp_path / hub.PREPROCESSOR).write_text(json.dumps(wrong))
        with pytest.raises(SpecprivError, match=r"preprocessor_config\.json.*unusable"):
            open_backbone(str(tmp_path), 28)


def test_a_changed_resnet_is_refused(tmp_path):
    write_resnet(tmp_path)
    with pytest.raises(SpecprivError, match=r"model_args\.act_layer"):
        open_backbone(rewrite(tmp_path, {"model_args": {"act_layer": "silu"}}), 32)


def test_sizes_truncated_weights_and_pickles_are_refused(tmp_path):
    source, weights = write_dinov2(tmp_path), tmp_path / "model.safetensors"
    with pytest.raises(SpecprivError, match="multiple of 14, such as 56 or 70, not 64"):
        open_backbone(source, 64)
    with pytest.raises(SpecprivError, match="8 to 1024"):
        open_backbone(source, 14_000)
    with pytest.raises(SpecprivError, match="are for ONNX"):
        open_backbone(source, 28, mean=[0.5])
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(SpecprivError, match="truncated"):
        open_backbone(source, 28)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(SpecprivError, match=r"has no model\.safetensors"):
        open_backbone(source, 28)
    with pytest.raises(SpecprivError, match="is no folder"):
        open_backbone(str(tmp_path / "absent"), 28)


def test_a_path_that_exists_is_no_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_dinov2(tmp_path / "nets" / "mine")
    assert absolute("nets/mine") == str(tmp_path / "nets" / "mine")
    assert absolute("nets/absent.onnx") == str(tmp_path / "nets" / "absent.onnx")
    assert absolute("owner/net@v2") == "owner/net@v2"


def point_at(port, monkeypatch):
    address = f"http://127.0.0.1:{port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


@pytest.fixture
def traffic():
    """The paths that the stand-in was asked for, and the refusals that it is to give first."""
    return [], []


@pytest.fixture
def served(tmp_path, monkeypatch, traffic):
    """A stand-in for the Hub with two revisions of owner/net. Gives the pinned one's folder."""
    root = tmp_path / "hub"
    pinned = root / "owner/net/resolve" / REVISION
    write_dinov2(pinned)
    write_dinov2(pinned.with_name(OTHER), seed=1)

    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *given):
            super().__init__(*given, directory=root)

        def send_head(self):
            paths, refusals = traffic
            paths.append(self.path)
            missing = not Path(self.translate_path(self.path)).exists()
            if not (refusals or missing):
                return super().send_head()
            status, code = refusals.pop() if refusals else (404, "EntryNotFound")
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("X-Error-Message", f"The Hub says {code}.")
            return self.end_headers()

        def end_headers(self):
            self.send_header("ETag", hashlib.sha256(self.path.encode()).hexdigest())
            self.send_header("X-Repo-Commit", OTHER if OTHER in self.path else REVISION)
            super().end_headers()

    checksum = hashlib.sha256((pinned / hub.WEIGHTS).read_bytes()).hexdigest()
    monkeypatch.setitem(hub.PINS, "owner/net", hub.Pin(REVISION, checksum))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        point_at(server.server_port, monkeypatch)
        yield pinned
        server.shutdown()


def test_names_give_their_pinned_or_asked_revision(served):
    assert open_backbone("owner/net", 28) == open_backbone(str(served), 28)
    other = open_backbone(str(served.with_name(OTHER)), 28)
    assert open_backbone(f"owner/net@{OTHER}", 28) == other != open_backbone("owner/net", 28)
    with pytest.raises(SpecprivError, match=r"'owner/nett' is no folder here.*404"):
        open_backbone("owner/nett", 28)


def test_without_a_network_only_cached_weights_open(served, monkeypatch):
    online = open_backbone("owner/net", 28)
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        point_at(refusing.getsockname()[1], monkeypatch)
        assert open_backbone("owner/net", 28) == online
        shutil.rmtree(constants.HF_HUB_CACHE)
        with pytest.raises(SpecprivError, match=r"not cached.*into a folder"):
            open_backbone("owner/net", 28)


def test_damaged_cached_weights_are_named_and_come_again(served):
    whole, weights = open_backbone("owner/net", 28), hub.fetch("owner/net", hub.WEIGHTS).resolve()
    weights.chmod(0o600)
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(SpecprivError, match=f"damaged. Delete {weights}"):
        open_backbone("owner/net", 28)
    weights.unlink()
    assert open_backbone("owner/net", 28) == whole


def test_a_busy_hub_is_asked_again_and_only_for_the_files(served, traffic):
    paths, refusals = traffic
    refusals += [(429, "Busy")] * 2
    assert open_backbone("owner/net", 28) == open_backbone(str(served), 28)
    assert {path.rpartition("/")[2] for path in paths} == {hub.CONFIG, hub.WEIGHTS}
    assert constants.HF_HUB_DISABLE_TELEMETRY


def test_a_gated_model_gets_the_hubs_advice(served, traffic):
    traffic[1].append((403, "GatedRepo"))
    with pytest.raises(SpecprivError, match=r"The Hub says GatedRepo.*HF_TOKEN.*accept its terms"):
        open_backbone("owner/net", 28)


@pytest.mark.parametrize("has_file", [False, True])
def test_a_preprocessor_file_on_the_hub_is_asked_for_once(served, traffic, has_file):
    folder = served.with_name(OTHER)
    if has_file:
        (folder / hub.PREPROCESSOR).write_text('{"image_mean": [0, 0, 0]}')
    assert open_backbone(f"owner/net@{OTHER}", 28) == open_backbone(str(folder), 28)
    traffic[0].clear()
    assert open_backbone(f"owner/net@{OTHER}", 28) == open_backbone(str(folder), 28)
    assert not traffic[0]
