"""Settings that are changed in Python, and so never meet the parser."""

import dataclasses

import optax
import pytest
from support import TINY

from specpriv_jax import SpecprivError, configure, load
from specpriv_jax.nets.classifiers import Classifier
from specpriv_jax.settings.schema import Config

CONFIG = Config()
CHOICES = {
    CONFIG.autoencoder: "optimizer decay front_end encoder decoder start reconstruction objective",
    CONFIG.autoencoder.gan: "optimizer decay",
    CONFIG.indicator: "optimizer decay outputs distance start",
    CONFIG.task_model: "optimizer decay channel_order output",
    CONFIG.tuning: "optimizer decay",
    CONFIG.runtime: "precision resident",
}


@pytest.mark.parametrize("section", CHOICES, ids=lambda section: type(section).__name__)
def test_an_unknown_choice_is_refused_by_name(section):
    for name in CHOICES[section].split():
        with pytest.raises(SpecprivError, match=f"{name} 'lion'"):
            dataclasses.replace(section, **{name: "lion"})


def test_configure_gives_a_runs_settings_without_the_run(trained):
    stored = load(trained).config  # a run does not keep its `runtime`
    assert dataclasses.replace(configure(TINY), runtime=stored.runtime) == stored
    assert configure("sprites", {"indicator.lam": 5}).indicator.lam == 5
    with pytest.raises(SpecprivError, match="half of data"):
        configure("sprites", {"autoencoder.band": 30})


def test_a_transformation_is_not_an_optimisers_name():
    with pytest.raises(SpecprivError, match="GradientTransformation"):
        dataclasses.replace(CONFIG.indicator, optimizer=optax.lion(1e-3))


def test_an_unknown_architecture_is_not_trained_as_a_cnn():
    config = dataclasses.replace(CONFIG.task_model, architecture="resnet50")
    with pytest.raises(SpecprivError, match="resnet50"):
        Classifier(config, 2)({"offsets": None}, None)
