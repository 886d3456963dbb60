import re
from pathlib import Path

import pytest
from support import command

from specpriv_jax.deploy import licences

FINGERPRINTS = {name: fingerprint for fingerprint, name in licences.KNOWN.items()}
DINOV2, RESNET = FINGERPRINTS["facebook/dinov2-small"], FINGERPRINTS["timm/resnet18.a1_in1k"]


def test_both_folders_carry_the_licence_and_keep_the_users_own(trained, tmp_path):
    assert command("export", trained, "--out", tmp_path, "--force") == 0
    (tmp_path / "client/LICENSE").write_text("mine")
    assert command("export", trained, "--out", tmp_path, "--force") == 0
    ours = (Path(__file__).parents[2] / "LICENSE").read_bytes()
    for side in ("client", "server"):
        assert (tmp_path / side / licences.LICENCE).read_bytes() == ours
        assert "huggingface" not in (tmp_path / side / licences.NOTICE).read_text()
    assert (tmp_path / "client/LICENSE").read_text() == "mine"


@pytest.mark.parametrize(
    ("source", "fingerprint", "said", "unsaid"),
    [
        ("/private/copy", DINOV2, "dinov2-small.*card gives the Apache", "non-commercial"),
        ("timm/resnet18.a1_in1k", RESNET, "Apache.*non-commercial", "not known"),
        ("timm/resnet34.a1_in1k@main", "other", "on that page.*non-commercial", "Apache"),
        ("/private/tuned", "other", "not known", "Apache"),
    ],
)
def test_weights_get_their_terms_as_far_as_they_are_known(source, fingerprint, said, unsaid):
    text = licences._weights(source, fingerprint)
    assert re.search(said, text) and unsaid not in text and "private" not in text
