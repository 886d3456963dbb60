import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import IMAGES, KEY, autoencoder_problem
from support import assert_trees_close

from specpriv_jax.engine.backend import compute, slicing
from specpriv_jax.engine.backend.conv import convolve
from specpriv_jax.phases import autoencoder

RNG = np.random.default_rng(0)
KERNEL, IMAGE, SCALE = (RNG.random(shape, "f4") for shape in ((1, 1, 2, 3), (12, 2, 2, 2), ()))
LABELS = np.arange(12) % 3


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    monkeypatch.setattr(compute, "on_cpu", lambda: True)
    monkeypatch.setattr(slicing, "_CACHED_VALUES", 50)


def loss_by(mean):
    def loss(kernel, images, scale, labels):
        def errors(part):
            logits = scale * convolve(part["images"], kernel, 1, 0).sum((1, 2))
            return jnp.sin(logits[jnp.arange(len(logits)), part["labels"]])

        return mean(errors, {"images": images, "labels": labels}) ** 2

    return loss


TRANSFORMS = {
    "value": lambda f: f,
    "gradient": lambda f: jax.grad(f, (0, 1, 2)),
    "gradient outside jit": lambda f: jax.grad(jax.jit(f), 1),
    "a sweep of gradients": lambda f: (
        lambda k, x, scale, labels: jax.vmap(jax.grad(f, 2), (None, None, 0, None))(
            k, x, scale * jnp.arange(3), labels
        )
    ),
    "forward mode": lambda f: jax.jacfwd(f, (0, 2)),
    "second order": lambda f: jax.hessian(f, 2),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_slicing_changes_no_derivative_by_the_batch_or_by_what_the_loss_closes_over(name):
    sliced, whole = loss_by(slicing.sliced_mean), loss_by(lambda loss, batch: loss(batch).mean())
    arguments = (KERNEL, IMAGE, SCALE, LABELS)
    assert "length=3" in str(jax.make_jaxpr(sliced)(*arguments))
    found, wanted = (jax.jit(TRANSFORMS[name](f))(*arguments) for f in (sliced, whole))
    assert_trees_close(found, wanted, rtol=1e-4, atol=1e-6)


def test_a_sliced_map_has_the_values_and_gradients_of_the_whole():
    def by(mapping):
        def run(kernel, images):
            y, pull = jax.vjp(
                lambda w, x: mapping(lambda x: convolve(x, w, 1, 0), x), kernel, images
            )
            return y, pull(jnp.sin(y))

        return run

    sliced, whole = by(slicing.sliced_map), by(lambda function, batch: function(batch))
    assert "scan" in str(jax.make_jaxpr(sliced)(KERNEL, IMAGE))
    assert_trees_close(*(jax.jit(f)(KERNEL, IMAGE) for f in (sliced, whole)), rtol=1e-4, atol=1e-5)


def test_a_loss_that_joins_its_examples_sees_them_all():
    def loss(images):
        return convolve(images, KERNEL, 1, 0).sum((1, 2, 3)), len(images)

    assert slicing.sliced_mean_with(loss, IMAGE, independent=False)[1] == 12


def test_the_autoencoders_step_is_the_same_in_slices(monkeypatch):
    problem = autoencoder_problem(
        encoder="conv", decoder="conv", front_end="pixels", objective="beta_vae"
    )
    state = jax.jit(autoencoder.init)(problem, KEY)

    def stepped(cached_values):
        monkeypatch.setattr(slicing, "_CACHED_VALUES", cached_values)
        return jax.jit(lambda: autoencoder.step(problem, state, {"images": IMAGES}, KEY))()

    assert_trees_close(stepped(4000), stepped(10**9), rtol=1e-4, atol=1e-4)
