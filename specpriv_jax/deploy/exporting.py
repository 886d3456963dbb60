"""`specpriv_jax.export`: one release as a client folder and a server folder."""

import dataclasses
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from specpriv_jax import errors
from specpriv_jax.client import bundle
from specpriv_jax.client.device import ENCODER
from specpriv_jax.client.randomiser import keep_probability
from specpriv_jax.data.sources import preprocessing_of
from specpriv_jax.deploy.pipeline import DECODER, SCORES, TASK_MODEL
from specpriv_jax.errors import SpecprivError
from specpriv_jax.files import write_bytes, write_json
from specpriv_jax.onnx_io.conversion import to_onnx
from specpriv_jax.onnx_io.graph import Graph
from specpriv_jax.providers.adapter import Imported
from specpriv_jax.release.record import Release
from specpriv_jax.run import Run, models_of
from specpriv_jax.store.models import Models

MAX_ACCURACY_LOSS = 0.15
_PROBES = 16
_LAUNCHER = '''"""python predict.py IMAGE_OR_FOLDER... --url URL

It needs Python 3.11 or later, and: pip install numpy pillow onnxruntime
"""

import sys
from pathlib import Path

from specpriv_jax.client import command

sys.exit(command.main([str(Path(__file__).parent), *sys.argv[1:]]))
'''


def export(
    run: str | Path | Run,
    out: str | Path,
    *,
    task: str | None = None,
    release: str | None = None,
    force: bool = False,
) -> None:
    """Writes `out/client` and `out/server`, which need neither the run nor its data.

    Args:
      run: A run's folder, or a loaded run, which is how custom networks are passed.
      out: The folder for both.
      task: Needed where the run has several.
      release: Defaults to the loaded run's, or else the run's own choice.
      force: Allows a `sample` carrier, a release that is far below `raw` or can never answer some
        class, or replacing another export.
    """
    models, folder = models_of(run, task), Path(out).expanduser()
    chosen = models.release(release or (run.release if isinstance(run, Run) else None))
    if not chosen.format.length:
        raise SpecprivError(f"Release {chosen.name} keeps no dimension, so it can answer nothing.")
    objections = _objections(models, chosen) + _occupants(folder, chosen)
    if objections and not force:
        raise SpecprivError(f"{' '.join(objections)} Pass --force to export it anyway.")
    client, values = _client_graph(models, chosen)
    server = _server_graphs(models, chosen, values)
    shared = {
        "format_version": bundle.VERSION,
        "task": models.task,
        "release": chosen.name,
        "classes": models.classes,
        "upload": bundle.describe(chosen.format),
    }
    preprocessing = dataclasses.asdict(preprocessing_of(models.config.data))
    _write(folder, "client", {ENCODER: client}, shared | {"preprocessing": preprocessing})
    _write(folder, "server", server, shared)
    for name, content in _client_code().items():
        write_bytes(folder / "client" / name, content)


def _objections(models: Models, release: Release) -> list[str]:
    found, upload = [], release.format
    if release.results.get("carrier") == "sample":
        found.append(f"The carrier of release {release.name} is somebody's picture.")
    if "scores" in release.results:
        answered = np.argmax(release.results["scores"], axis=1)
        if missed := [name for at, name in enumerate(models.classes) if at not in answered]:
            found.append(f"Release {release.name} can never answer {', '.join(missed)}.")
    raw = models.folder.task_model.results["validation_balanced_accuracy"]
    score = release.results["validation_balanced_accuracy"]
    if upload.epsilon is not None:  # an upload drawn at random scores chance
        keep = float(keep_probability(upload.count, upload.epsilon))
        score = keep * score + (1 - keep) / len(models.classes)
    if score < raw - MAX_ACCURACY_LOSS:
        found.append(
            f"Release {release.name} has balanced accuracy {score:.3f} on validation data"
            f"{' once randomised' if upload.epsilon else ''}, far below raw's {raw:.3f}."
        )
    return found


def _occupants(folder: Path, release: Release) -> list[str]:
    """Another export may be replaced with `force`. Anything else never is."""
    found = []
    for side in ("client", "server"):
        if not any((folder / side).glob("*")):
            continue
        if not (folder / side / bundle.MANIFEST).exists():
            raise SpecprivError(f"{folder / side} holds other files. Choose another --out.")
        if bundle.Bundle.open(folder / side, side).format != release.format:
            found = [f"{folder} holds another export, whose clients would stop working."]
    return found


def _client_graph(models: Models, release: Release) -> tuple[bytes, np.ndarray]:
    stack = models.stack
    z = np.random.default_rng(0).standard_normal((_PROBES, models.config.autoencoder.latent), "f4")
    images = (np.asarray(jax.jit(stack.decode)(z)) * 255).astype(np.uint8)
    return to_onnx(lambda x: release.policy.protect(stack, x), images, ("images", "values"))


def _server_graphs(models: Models, release: Release, values: np.ndarray) -> dict[str, bytes]:
    stack, model = models.stack, models.stack.classifier
    imported = isinstance(model, Imported)
    network = model.network if imported else model

    def decode(sent: jax.Array) -> jax.Array:
        images = stack.decode(release.policy.latent(sent))
        return model.prepare(images) if imported else images

    def classify(x: jax.Array) -> jax.Array:
        return network(stack.classifier_params, x)

    def scores(outputs: jax.Array) -> jax.Array:
        return jax.nn.softmax(model.logits(outputs) if imported else outputs)

    graphs = {}
    graphs[DECODER], inputs = to_onnx(decode, values, ("values", "inputs"))
    if isinstance(network, Graph):  # the provider's own file, unchanged
        graphs[TASK_MODEL], outputs = (
            network.model.SerializeToString(),
            np.asarray(jax.jit(network)(network.weights, inputs)),
        )
    else:
        graphs[TASK_MODEL], outputs = to_onnx(classify, inputs, ("inputs", "outputs"))
    graphs[SCORES] = to_onnx(scores, outputs, ("outputs", "scores"))[0]
    return graphs


def _client_code() -> dict[str, bytes]:
    package = Path(errors.__file__).parent
    files = [package / "errors.py", *package.glob("client/*.py")]
    code = {file.relative_to(package.parent).as_posix(): file.read_bytes() for file in files}
    return code | {"specpriv_jax/__init__.py": b"", "predict.py": _LAUNCHER.encode()}


def _write(out: Path, side: str, graphs: Mapping[str, bytes], manifest: dict[str, Any]) -> None:
    files = {name: hashlib.sha256(content).hexdigest() for name, content in graphs.items()}
    write_json(out / side / bundle.MANIFEST, manifest | {"side": side, "files": files})
    for name, content in graphs.items():
        write_bytes(out / side / name, content)
