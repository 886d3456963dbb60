"""A copy of the encoder with a linear head, which the `tuned` release runs on the client."""

import jax
import jax.numpy as jnp

from specpriv_jax.nets.autoencoder import Autoencoder, Params, Training
from specpriv_jax.nets.spectrum import Statistics

Array = jax.Array


def new_student(params: Params, key: Array, latent: int, outputs: int) -> Params:
    """The `encoder` of an autoencoder's `params`, any `encoder_state`, and a random `head`."""
    kernel = jax.nn.initializers.lecun_normal()(key, (latent, outputs))
    copied: Params = {name: params[name] for name in ("encoder", "encoder_state") if name in params}
    return {**copied, "head": {"kernel": kernel, "bias": jnp.zeros(outputs)}}


def student_logits(
    model: Autoencoder, front_end: Statistics, student: Params, images: Array
) -> Array:
    """Logits (n, outputs): one for each class, then one for each column of hidden attributes."""
    return student_logits_with_state(model, front_end, student, images)[0]


def student_logits_with_state(
    model: Autoencoder,
    front_end: Statistics,
    student: Params,
    images: Array,
    training: Training | None = None,
) -> tuple[Array, Params]:
    """`student_logits`, and the entries of `student` that hold the encoder's next state."""
    params, head = {**student, "front_end": front_end}, student["head"]
    (mean, _), state = model.encode_with_state(params, images, training)
    return mean @ head["kernel"] + head["bias"][None], state
