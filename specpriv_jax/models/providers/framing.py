"""The part of a provider that every built-in kind has: its brief, and its view of a photo."""

import abc

import numpy as np
from PIL import Image

from specpriv_jax.models.providers.base import Brief
from specpriv_jax.models.providers.view import View


class Framing(abc.ABC):
    """A kind says what its `view` is."""

    is_remote = False

    def __init__(self, brief: Brief) -> None:
        self.brief = brief

    @property
    @abc.abstractmethod
    def view(self) -> View:
        """How it frames a photo and scales its pixels."""

    @property
    def picture_shape(self) -> tuple[int, int, int]:
        """The height, width and channels of its input."""
        return self.view.shape

    def frame(self, photo: Image.Image | np.ndarray) -> np.ndarray:
        """An original photo as uint8 of `picture_shape`."""
        return self.view.frame(photo)
