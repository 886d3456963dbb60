"""Which task model to use, and how it wants its input."""

from dataclasses import dataclass
from typing import Annotated, Literal

from specpriv_jax.settings.fields import Fraction, Positive, Range, Width
from specpriv_jax.settings.training import AugmentedConfig


@dataclass(frozen=True)
class TaskModelConfig(AugmentedConfig):
    architecture: Literal["cnn", "resnet18", "onnx", "function"] = "cnn"
    widths: tuple[Width, ...] = (16, 32, 64)
    # The rest describes an imported model.
    size: tuple[Annotated[int, Range(8, 1024)], ...] = ()
    crop: Annotated[float, Range(0.1, 1)] | None = None
    crop_center_y: Fraction | None = None
    stretch: bool = False
    channel_order: Literal["rgb", "bgr"] = "rgb"
    scale: Positive = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[Positive, ...] = (1.0,)
    classes: tuple[str, ...] = ()
    output: Literal["auto", "logits", "softmax", "sigmoid"] = "auto"

    @property
    def imported(self) -> bool:
        return self.architecture in ("onnx", "function")
