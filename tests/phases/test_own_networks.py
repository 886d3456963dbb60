"""A researcher's encoder and decoder with batch statistics and dropout, in Linen and in NNX."""

import jax
import numpy as np
import pytest
from problems import IMAGES, KEY, case, own_problem
from support import assert_trees_close

from specpriv_jax import SpecprivError
from specpriv_jax.engine import checkpoints
from specpriv_jax.models.onnx_io.conversion import to_onnx
from specpriv_jax.paper.autoencoder import Autoencoder
from specpriv_jax.phases import autoencoder
from specpriv_jax.phases.tuning import student_logits
from specpriv_jax.settings.training import AutoencoderConfig


@pytest.fixture(scope="module", params=["linen", "nnx"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def stepped(kind):
    problem = own_problem(kind)
    before = jax.jit(autoencoder.init)(problem, KEY)
    return problem, before, jax.jit(autoencoder.step)(problem, before, {"images": IMAGES}, KEY)[0]


def leaf(tree, *words):
    paths = jax.tree.leaves_with_path(tree)
    return next(x for path, x in paths if all(word in str(path) for word in words))


def test_the_running_mean_moves_half_way_to_the_batchs(stepped):
    problem, before, _ = stepped
    centred = IMAGES / 255 - problem.statistics["mean"][None]
    inputs = centred.reshape(16, -1) / np.sqrt(problem.statistics["power"].mean())
    hidden = inputs[:8] @ leaf(before.params["encoder"], "0", "kernel")
    after = jax.jit(autoencoder.step)(problem, before, {"images": IMAGES[:8]}, KEY)[0]
    running = leaf(after.params["encoder_state"], "mean")
    np.testing.assert_allclose(running, hidden.mean(0) / 2, atol=1e-4)
    assert np.abs(leaf(after.params["decoder_state"], "mean")).max() > 0.01


def test_dropout_follows_the_steps_key_and_stops_after_training(stepped):
    problem, before, after = stepped
    step = jax.jit(autoencoder.step)
    kls = [step(problem, before, {"images": IMAGES}, jax.random.key(n))[1]["kl"] for n in (0, 0, 1)]
    assert kls[0] == kls[1] != kls[2]  # the KL term does not depend on the sample's noise
    encode = jax.jit(problem.model.encode)
    alone, together = encode(after.params, IMAGES[3:4]), encode(after.params, IMAGES)
    assert_trees_close(alone[0], together[0][3:4], atol=1e-5)


def test_it_is_stored_and_exported_with_its_statistics(stepped, tmp_path):
    problem, before, after = stepped
    checkpoints.save(tmp_path, 1, after)
    assert_trees_close(checkpoints.restore(tmp_path, before), after)
    model, params = problem.model, checkpoints.load(tmp_path)["params"]

    def reconstruct(params, images):
        return model.decode(params, model.encode(params, images)[0])

    _, exported = to_onnx(lambda images: reconstruct(params, images), IMAGES, ("images", "output"))
    assert_trees_close(exported, jax.jit(reconstruct)(after.params, IMAGES), atol=1e-5)


def test_tuning_keeps_statistics_of_its_own_and_uses_them(kind):
    phase, problem, batch = case(f"tuning {kind}")
    before = jax.jit(phase.init)(problem, KEY)
    student = jax.jit(phase.step)(problem, before, batch, KEY)[0].params
    stale = {**student, "encoder_state": before.params["encoder_state"]}
    logits = jax.jit(lambda student: student_logits(problem.stack, student, IMAGES)[0])
    assert np.abs(logits(student) - logits(stale)).max() > 1e-3


def test_an_autoencoder_equals_only_one_with_the_same_networks(kind):
    model, other = own_problem(kind).model, own_problem(kind).model
    same = Autoencoder(model.config, 28, 1, model.encoder, model.decoder)
    assert len({model, same, other}) == 2


def test_a_function_is_not_a_module():
    with pytest.raises(SpecprivError, match="Flax module"):
        hash(Autoencoder(AutoencoderConfig(), 28, 1, np.sin))
