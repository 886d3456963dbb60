"""What the networks that `timm` saves have in common."""

from collections.abc import Collection

import numpy as np

from specpriv_jax.models.pretrained.base import IMAGENET, Params, Scaling
from specpriv_jax.models.pretrained.checkpoint import Checkpoint

_EPSILON = 1e-5  # of batch norm


def scaling_of(checkpoint: Checkpoint) -> Scaling:
    """What the config says to do to pixels."""
    return Scaling.of(
        checkpoint.setting("pretrained_cfg.mean", list(IMAGENET.mean)),
        checkpoint.setting("pretrained_cfg.std", list(IMAGENET.std)),
    )


def allow_arguments(checkpoint: Checkpoint, known: Collection[str]) -> None:
    """Refuses a network that was built with any other argument, which may have changed it."""
    if changed := set(checkpoint.setting("model_args", dict[str, object]())) - set(known):
        raise checkpoint.unsupported(f"model_args.{min(changed)}")


def folded(
    checkpoint: Checkpoint, conv: str, norm: str, inputs: int, side: int, outputs: int | None = None
) -> Params:
    """A convolution and the batch norm after it, as one HWIO kernel and a bias."""
    kernel = checkpoint.tensor(f"{conv}.weight", outputs, inputs, side, side)
    parts = ("weight", "bias", "running_mean", "running_var")
    weight, bias, mean, variance = (checkpoint.tensor(f"{norm}.{p}", len(kernel)) for p in parts)
    scale = weight / np.sqrt(variance + _EPSILON)
    kernel = np.ascontiguousarray(kernel.transpose(2, 3, 1, 0) * scale)
    return {"kernel": kernel, "bias": bias - mean * scale}
