"""The example's kind of release, from outside the package, through every command."""

import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
from support import serving

import specpriv_jax
from specpriv_jax import SpecprivError
from specpriv_jax.client import Client
from specpriv_jax.deploy.server.app import create_app

EXAMPLE = Path(__file__).parents[1] / "examples/random_projection.py"


def test_a_new_kind_trains_audits_exports_and_serves(run_copy, tmp_path, brief_attackers):
    kind = runpy.run_path(EXAMPLE)["RandomProjection"]
    with pytest.raises(SpecprivError, match="built in"):
        specpriv_jax.register_release("tuned", kind)
    with pytest.raises(SpecprivError, match=r"releases\.mine\.width must be"):
        specpriv_jax.train({"releases.mine": {"kind": "random_projection", "width": 0}}, run_copy)

    releases = {"mine": {"kind": "random_projection", "width": 3}, "tuned": None, "indicator": None}
    run = specpriv_jax.train({"releases": releases, "default_release": "mine"}, run_copy)
    found = specpriv_jax.evaluate(run, figures=False)["methods"]["mine"]
    assert found["upload_bytes"] == 9 + 3 * 4 and found["params"]["width"] == 3
    assert found["leakage"]["y_position"]["auc"] > 0.7  # a projection hides little

    specpriv_jax.export(run, tmp_path / "service", force=True)
    client, test = Client(tmp_path / "service/client"), run.split("test")
    with serving(create_app(tmp_path / "service/server")) as port:
        served = [client.predict(x, f"http://127.0.0.1:{port}")["label"] for x in test.images]
    answers = jax.jit(lambda x: run.classify(run.restore(run.protect(x))))(test.images).argmax(1)
    assert served == [run.classes[answer] for answer in answers]
    assert np.mean(answers == test.labels["x_position"]) == pytest.approx(found["accuracy"])
