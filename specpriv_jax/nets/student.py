"""A copy of the encoder with a linear head, which the `tuned` release runs on the client."""

from typing import Any

import jax

from specpriv_jax.nets.autoencoder import Autoencoder, Params

Array = jax.Array


def student_logits(model: Autoencoder, front_end: Any, student: Params, images: Array) -> Array:
    """One logit for each class of the task, then one for each column of hidden attributes."""
    mean, _ = model.encode({"front_end": front_end, "encoder": student["encoder"]}, images)
    return mean @ student["head"]["kernel"] + student["head"]["bias"][None]
