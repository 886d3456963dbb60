"""Opens a pretrained network by its name on Hugging Face, its folder or its ONNX file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from specpriv_jax.common.files import read_json
from specpriv_jax.errors import SpecprivError
from specpriv_jax.models.pretrained import dinov2, graph, hub, resnet
from specpriv_jax.models.pretrained.base import Backbone, Extractor, Params, Scaling
from specpriv_jax.models.pretrained.checkpoint import Checkpoint

__all__ = ["Backbone", "absolute", "open_backbone"]
MIN_SIZE, MAX_SIZE = 8, 1024


class Family(Protocol):
    """A module that reads one kind of network."""

    @property
    def UNUSED(self) -> Sequence[str]:
        """How the names of tensors end that play no part in the features."""

    def load(self, checkpoint: Checkpoint, size: int) -> tuple[Extractor, Params]:
        """The network for pictures of side `size`, and its weights."""


# By the `model_type` (transformers) or the `architecture` (timm) in config.json.
FAMILIES: dict[str, Family] = {
    "dinov2": dinov2,
    **dict.fromkeys(resnet.ARCHITECTURES, resnet),
}


def open_backbone(
    source: str, size: int, mean: Sequence[float] | None = None, std: Sequence[float] | None = None
) -> Backbone:
    """The network that `source` names, for square pictures of side `size`.

    Args:
      source: `owner/model[@revision]` on Hugging Face, a folder that holds config.json and
        model.safetensors, or an ONNX file.
      mean, std: For an ONNX file, which gets `(rgb - mean) / std` of RGB in [0, 1]. One value
        each, or three. The other sources say their own.
    """
    if not MIN_SIZE <= size <= MAX_SIZE:
        raise SpecprivError(f"An encoder's size must be {MIN_SIZE} to {MAX_SIZE}, not {size}.")
    path = Path(source).expanduser()
    if path.suffix.lower() == ".onnx" and not path.is_dir():
        return graph.open_graph(path, size, Scaling.of(mean or [0], std or [1]))
    if mean or std:
        raise SpecprivError(f"A mean and a std are for ONNX encoders; {source} has its own.")
    config = read_json(_file(source, hub.CONFIG))
    architecture = str(config.get("model_type") or config.get("architecture") or "unnamed")
    if architecture not in FAMILIES:
        raise SpecprivError(
            f"{source} has the architecture '{architecture}'. Supported are {', '.join(FAMILIES)}; "
            "export any other network to ONNX, and name that file as the source."
        )
    family = FAMILIES[architecture]
    checkpoint = Checkpoint(source, config, _file(source, hub.WEIGHTS))
    network, params = family.load(checkpoint, size)
    return Backbone(checkpoint.fingerprint(family.UNUSED), size, network, params)


def absolute(source: str) -> str:
    """A form of `source` that means the same from any working directory."""
    return source if hub.is_name(source) else str(Path(source).expanduser().resolve())


def _file(source: str, filename: str) -> Path:
    if hub.is_name(source):
        return hub.fetch(source, filename)
    folder = Path(source).expanduser()
    if not folder.is_dir():
        raise SpecprivError(
            f"The encoder '{source}' is no folder, no .onnx file, and no name on Hugging Face such "
            "as facebook/dinov2-small."
        )
    if not (folder / filename).is_file():
        raise SpecprivError(
            f"{folder} has no {filename}. An encoder's folder holds {hub.CONFIG} and "
            f"{hub.WEIGHTS}; pickled weights (.bin, .pt, .pth) are never read."
        )
    return folder / filename
