"""What every pretrained network offers, and the `Backbone` that the rest of the package uses."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import onnx

from specpriv_jax.client.sessions import run_session, session_of
from specpriv_jax.errors import SpecprivError
from specpriv_jax.models.onnx_io.builder import Builder, End, Value
from specpriv_jax.models.pretrained.rounding import DEFAULT_BITS
from specpriv_jax.settings.schema import Precision

Array = jax.Array
Params = dict[str, Any]
IMAGES, FEATURES = "images", "features"  # the ends of an exported graph
# How far exported features may lie from JAX's, as a share of their length.
_ARITHMETIC_ERROR, _ROUNDING_ERROR = 2e-3, 64


class Scaling(NamedTuple):
    """A network takes `(rgb - mean) / std`, where `rgb` is in [0, 1]."""

    mean: Sequence[float]
    std: Sequence[float]

    @classmethod
    def of(cls, mean: Sequence[float], std: Sequence[float]) -> "Scaling":
        """Takes one value for all channels, or one for each."""
        values = [*mean, *std]
        if {len(mean), len(std)} - {1, 3} or not np.isfinite(values).all() or min(std) <= 0:
            raise SpecprivError(
                "An encoder's mean and std are one or three numbers each, and std is positive: "
                f"not {list(mean)} and {list(std)}."
            )
        return cls(*(tuple(np.broadcast_to(x, 3).astype(float).tolist()) for x in (mean, std)))

    def __call__(self, rgb: Array) -> Array:
        mean, std = np.array(self, np.float32).reshape(2, 1, 1, 1, 3)
        return (rgb - mean) / std

    def nodes(self, b: Builder) -> Value:
        """The same for the uint8 input of an ONNX graph."""
        mean, std = 255 * np.array(self, np.float32)
        return b("Div", b("Sub", b.cast(b.input, np.float32), mean), std)


IMAGENET = Scaling((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


class Extractor(Protocol):
    """One architecture at one input size."""

    @property
    def width(self) -> int:
        """The number of features."""

    @property
    def has_gradients(self) -> bool:
        """Whether JAX can differentiate `features`."""

    def features(self, params: Params, rgb: Array) -> Array:
        """(n, size, size, 3) in [0, 1] to (n, width)."""

    def graph(self, params: Params, bits: int) -> onnx.ModelProto:
        """The same in ONNX, from uint8 `IMAGES` to `FEATURES`, with weights of `bits`."""


@dataclasses.dataclass(frozen=True)
class Backbone:
    """A frozen network. Its weights are not compared, so it can be static under `jit`.

    Attributes:
      fingerprint: A hash of the weights and the architecture, wherever they were read from.
      size: The side of the pictures that it takes.
      params: The weights, as a tree of NumPy arrays.
      precision: Of its products where a whole data set is encoded. An export is always float32.
    """

    fingerprint: str
    size: int
    network: Extractor = dataclasses.field(compare=False, repr=False)
    params: Params = dataclasses.field(compare=False, repr=False)
    precision: Precision = "float32"

    @property
    def width(self) -> int:
        """The number of features."""
        return self.network.width

    @property
    def has_gradients(self) -> bool:
        """Whether JAX can differentiate the features by the images."""
        return self.network.has_gradients

    def __call__(self, params: Params, images: Array | np.ndarray) -> Array:
        """(n, size, size, 1 or 3), uint8 or floats in [0, 1], to (n, width)."""
        if images.shape[1:] not in [(self.size, self.size, channels) for channels in (1, 3)]:
            raise SpecprivError(
                f"The encoder takes pictures of shape ({self.size}, {self.size}, 1 or 3), "
                f"not {images.shape[1:]}."
            )
        values = jnp.asarray(images, jnp.float32)
        if images.dtype == np.uint8:
            values = values / 255
        if images.shape[-1] == 1:
            values = jnp.concatenate([values] * 3, axis=-1)
        return self.network.features(params, values)

    def to_onnx(self, bits: int = DEFAULT_BITS) -> bytes:
        """A graph from uint8 `images` (batch, size, size, 3) to `features` (batch, width).

        It computes in float32. Each weight is stored in `bits`, one of `rounding.BITS`.
        """
        graph = self.network.graph(self.params, bits).SerializeToString()
        probes = _probes(self.size)
        with jax.default_matmul_precision("highest"):
            expected = np.asarray(jax.jit(self)(self.params, probes))
        found = run_session(session_of(graph, "the encoder's graph"), probes)
        allowed = _ARITHMETIC_ERROR + _ROUNDING_ERROR / 2**bits
        if not np.linalg.norm(found - expected) <= allowed * np.linalg.norm(expected):
            raise SpecprivError("The exported encoder's features differ from the run's.")
        return graph


def finish_graph(b: Builder, features: Value, size: int, width: int) -> onnx.ModelProto:
    """Closes a graph that was begun as `Builder(IMAGES)`."""
    given = End(("batch", size, size, 3), np.dtype("uint8"))
    return b.finish(given, features, FEATURES, End(("batch", width), np.dtype("float32")))


def _probes(size: int) -> np.ndarray:
    """Two pictures of coloured squares."""
    colours = np.random.default_rng(0).integers(0, 256, (2, 5, 5, 3), np.uint8)
    square = np.arange(size) * 5 // size
    return colours[:, square][:, :, square]
