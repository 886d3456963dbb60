"""What the rest of the package knows of an encoder."""

from typing import TYPE_CHECKING, Any, Protocol

import jax
import numpy as np

from specpriv_jax.client.preprocess import Preprocessing
from specpriv_jax.engine.stage import Stage, StageFolder
from specpriv_jax.settings.schema import Config

if TYPE_CHECKING:
    from specpriv_jax.pipeline.group import Task

Array = jax.Array


class Network(Protocol):
    """An encoder's pure part. It is hashable, so that `jit` compiles it once."""

    @property
    def latent(self) -> int:
        """How many dimensions a code has."""

    def encode(self, params: Any, images: Array) -> tuple[Array, Array]:
        """The means and log variances (n, latent) of images (n, size, size, channels)."""


class Encoder(Protocol):
    """Images to codes, for every task of a run.

    A kind of encoder is a class like this, and a line in the registry.
    """

    decodes: bool  # whether it is trained here, and its network has `decode(params, z)`

    def __init__(self, task: "Task") -> None:
        """Opens nothing yet."""

    @staticmethod
    def claims(config: Config) -> bool:
        """Whether the settings ask for this kind."""

    @staticmethod
    def check(config: Config) -> None:
        """Refuses settings that do not suit it."""

    @staticmethod
    def most_dimensions(config: Config) -> int:
        """How wide a code can be under these settings."""

    @property
    def stage(self) -> StageFolder:
        """Where it is stored."""

    def plan(self) -> Stage:
        """How it is fitted. It sees no label."""

    @property
    def advice(self) -> str:
        """What to try when a release on it loses much accuracy."""

    @property
    def preprocessing(self) -> Preprocessing:
        """From a photo to its input."""

    def images(self, rows: np.ndarray) -> np.ndarray:
        """Its input for ascending rows of the data: uint8 (rows, size, size, channels)."""

    # The rest needs the finished stage.

    def network(self) -> tuple[Network, Any]:
        """Its pure part, and the params for it."""

    def posterior(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The means and log variances (rows, latent) of rows of the data."""

    def features(self, rows: np.ndarray) -> np.ndarray:
        """All that it computes on the way to a code, for the attacker on raw images."""

    def export(self) -> bytes:
        """An ONNX graph from uint8 `images` to `codes`."""
