import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_trees_close

from specpriv_jax.data import sprites
from specpriv_jax.engine.feed import Feed
from specpriv_jax.engine.loop import Loop
from specpriv_jax.nets import spectrum
from specpriv_jax.nets.autoencoder import Autoencoder
from specpriv_jax.nets.classifiers import Classifier
from specpriv_jax.nets.stack import Stack
from specpriv_jax.phases import autoencoder, indicator, task_model, tuning
from specpriv_jax.release.selection import by_psi
from specpriv_jax.settings import schema
from specpriv_jax.training.stages import run_phase

KEY = jax.random.key(0)
IMAGES = np.stack(list(sprites.read(28, 16).images()))[..., None]
# Plain SGD, so that a wrongly scaled gradient shows in the update.
SGD = {"optimizer": "sgd", "decay": "constant", "learning_rate": 0.01}


def autoencoder_problem(**choices):
    config = schema.AutoencoderConfig(hidden=(8,), widths=(4, 4), latent=4, **SGD, **choices)
    return autoencoder.Problem(Autoencoder(config, 28, 1), spectrum.fit(IMAGES), 1000, 10)


@dataclasses.dataclass(frozen=True)
class Identity:
    """An autoencoder whose image is its code."""

    config = schema.AutoencoderConfig(latent=10)
    size = 28

    def decode(self, params, z):
        return z


def planted_classifier(_, z):
    return jnp.stack([3 * z[:, 2] + jnp.tanh(z[:, 5]) * 6, 3 * z[:, 7] + 0.05 * z[:, 0]], axis=1)


def planted(**choices):
    config = schema.IndicatorConfig(**choices)
    means = np.random.default_rng(0).standard_normal((512, 10), "f4")
    problem = indicator.Problem(config, Stack(Identity(), planted_classifier, {}, {}), 300)
    return problem, {"mean": means, "log_variance": np.full_like(means, -4)}


@pytest.mark.parametrize(
    "choices", [{}, {"distance": "norm", "lam": 1.2}, {"shared_noise": False, "lam": 1.5}]
)
def test_the_indicator_finds_planted_dimensions(choices):
    problem, columns = planted(**choices)
    beta = run_phase(indicator, problem, Feed(columns, np.arange(512), 64, 0), Loop())
    assert sorted(by_psi(beta, 1.0)) == [2, 5, 7]


def test_the_gan_update_leaves_the_encoder_unchanged():
    problem = autoencoder_problem(gan=schema.GanConfig(weight=1, widths=(4,)))
    config = dataclasses.replace(problem.model.config, gan=schema.GanConfig())
    plain = problem.replace(model=Autoencoder(config, 28, 1))
    with_gan, without = (
        jax.jit(lambda p: autoencoder.step(p, autoencoder.init(p, KEY), {"images": IMAGES}, KEY))(
            p
        )[0]
        for p in (problem, plain)
    )
    assert_trees_close(with_gan.params["encoder"], without.params["encoder"], atol=1e-7)
    with pytest.raises(AssertionError, match="Not equal"):
        assert_trees_close(with_gan.params["decoder"], without.params["decoder"], atol=1e-6)


def test_the_critics_loss_does_not_reach_the_encoder():
    def stepped(problem):
        return autoencoder.step(problem, autoencoder.init(problem, KEY), {"images": IMAGES}, KEY)[0]

    factor = jax.jit(stepped)(autoencoder_problem(objective="factor_vae", beta=0))
    plain = jax.jit(stepped)(autoencoder_problem(objective="beta_vae", beta=1))
    assert_trees_close(factor.params, plain.params, atol=1e-6)


def case(name):
    augmented = {"shift": 2, "flip": True, "jitter": 0.2, **SGD}
    if name in ("cnn", "resnet18"):
        config = schema.TaskModelConfig(architecture=name, widths=(4, 4), **augmented)
        batch = {"images": IMAGES, "labels": np.arange(16) % 3}
        return task_model, task_model.Problem(Classifier(config, 3), (28, 28, 1), 10), batch
    if name == "indicator":
        problem, columns = planted(**SGD)
        return indicator, problem, jax.tree.map(lambda column: column[:16], columns)
    if name == "tuning":
        source = autoencoder_problem()
        params = jax.jit(source.model.init)(KEY, source.statistics)
        stack = Stack(source.model, lambda _, x: x[:, 14, 10:13, 0], params, {})
        problem = tuning.Problem(schema.TuningConfig(**augmented), stack, 3, 10)
        return tuning, problem, {"images": IMAGES}
    gan = schema.GanConfig(weight=float(name == "beta_tcvae"), widths=(4,), **SGD)
    shapes = {"encoder": "conv", "decoder": "conv"} if gan.weight else {"rotation": 1.0}
    return autoencoder, autoencoder_problem(objective=name, gan=gan, **shapes), {"images": IMAGES}


@pytest.mark.parametrize(
    "name", ["beta_tcvae", "factor_vae", "cnn", "resnet18", "indicator", "tuning"]
)
def test_one_and_four_devices_give_the_same_update(name):
    """The updates agree to 1% of their norm for ResNet-18, whose 16-image batch statistics
    amplify rounding, and to 0.01% otherwise."""
    phase, problem, batch = case(name)
    state = jax.jit(phase.init)(problem, KEY)
    one, metrics = jax.jit(phase.step)(problem, state, batch, KEY)
    shards = jax.tree.map(lambda x: x.reshape(4, 4, *x.shape[1:]), batch)
    step = jax.pmap(lambda p, s, b: phase.step(p, s, b, KEY, "d"), "d", in_axes=(None, None, 0))
    four, shared = jax.tree.map(lambda x: np.asarray(x)[3], step(problem, state, shards))
    start, one, four = (
        np.concatenate([np.ravel(x) for x in jax.tree.leaves(s.params)]) for s in (state, one, four)
    )
    tolerance = 1e-2 if name == "resnet18" else 1e-4
    assert np.linalg.norm(four - one) < tolerance * np.linalg.norm(one - start)
    assert_trees_close(metrics, shared, rtol=1e-3, atol=1e-5)
