"""A trained run as parameters and pure functions, for notebooks and programs."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from specpriv_jax.client.preprocess import open_image
from specpriv_jax.data.sources import preprocessing_of
from specpriv_jax.errors import SpecprivError
from specpriv_jax.nets.stack import Stack
from specpriv_jax.store.layout import RunFolder
from specpriv_jax.store.models import Models

Array = jax.Array
Params = dict[str, Any]


class Run:
    """One task and one release of a run. Get it from `specpriv_jax.load` or `train`.

    The array methods are pure, so they suit `jit`, `vmap` and, short of quantising, `grad`. They
    take any leading axes. Images are uint8, or floats in [0, 1]. Each uses `self.params` unless
    it is given `params` of the same structure.
    """

    def __init__(self, models: Models, release: str | None = None) -> None:
        self._models, self._release = models, models.release(release)
        self.path = models.run.path
        self.config = models.config
        self.task = models.task
        self.classes = models.classes
        self.release = self._release.name
        self.stack = jax.tree.map(jnp.asarray, models.stack)  # what the phases' problems take
        self.params: Params = {
            "autoencoder": self.stack.autoencoder_params,
            "task_model": self.stack.classifier_params,
            "indicator": jnp.asarray(models.beta),
        }
        self._policy = jax.tree.map(jnp.asarray, self._release.policy)
        size = self.config.data.size
        self._image_shape = (size, size, self.config.data.channels)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, task={self.task!r}, release={self.release!r})"

    @property
    def kept_dims(self) -> tuple[int, ...] | None:
        """The uploaded dimensions, the most needed first; None for a `tuned` release."""
        return getattr(self._policy, "kept", None)

    def preprocess(self, image: str | Path | Image.Image | np.ndarray) -> np.ndarray:
        """Crops and resizes one file, Pillow image or uint8 array as training did."""
        picture = open_image(Path(image), str(image)) if isinstance(image, str | Path) else image
        return preprocessing_of(self.config.data)(picture)

    def encode(self, images: Array, params: Params | None = None) -> Array:
        """The posterior means."""
        return self.posterior(images, params)[0]

    def posterior(self, images: Array, params: Params | None = None) -> tuple[Array, Array]:
        """The posterior means and log variances."""
        return _batched(self._with(params).encode, images, self._image_shape)

    def decode(self, z: Array, params: Params | None = None) -> Array:
        return _batched(self._with(params).decode, z, (self.config.autoencoder.latent,))

    def classify(self, images: Array, params: Params | None = None) -> Array:
        """The frozen task model's logits."""
        return _batched(self._with(params).classify, images, self._image_shape)

    def protect(self, images: Array, params: Params | None = None) -> Array:
        """The values to upload: kept means, their levels, or a codebook index.

        They are not yet randomised. `to_bytes` does that.
        """
        protect = functools.partial(self._policy.protect, self._with(params))
        return _batched(protect, images, self._image_shape)

    def restore(self, values: Array, params: Params | None = None) -> Array:
        """The images that the server decodes from uploaded values."""
        return self.decode(_batched(self._policy.latent, values, (self._policy.length,)), params)

    def to_bytes(self, values: Array | np.ndarray) -> bytes:
        """One image's upload, randomised afresh on each call if the release has an `epsilon`."""
        return self._release.format.pack(np.asarray(values))

    def from_bytes(self, upload: bytes) -> np.ndarray:
        return self._release.format.unpack(upload)

    def _with(self, params: Params | None) -> Stack:
        params = self.params if params is None else params
        return self.stack.replace(
            autoencoder_params=params["autoencoder"], classifier_params=params["task_model"]
        )


def load(
    run: str | Path,
    *,
    task: str | None = None,
    release: str | None = None,
    encoder: nn.Module | None = None,
    decoder: nn.Module | None = None,
    task_model: Callable | None = None,
) -> Run:
    """Opens a run from its checkpoints alone. Pass again any code that it was trained with."""
    return Run(models_of(run, task, encoder, decoder, task_model), release)


def models_of(run: str | Path | Run, task: str | None, *code: Any) -> Models:
    """`code` is the encoder, decoder and task function. A loaded run brings its own."""
    if isinstance(run, Run):
        loaded = run._models
        run, task = loaded.run.path, task or loaded.task
        code = loaded.encoder, loaded.decoder, loaded.task_model
    folder = RunFolder.existing(run)
    return Models(folder, folder.choose_task(task), *code)


def _batched(function: Callable[[Array], Any], x: Array, shape: tuple[int, ...]) -> Any:
    x = jnp.asarray(x)
    if x.shape[-len(shape) :] != shape:
        raise SpecprivError(f"Expected an array whose shape ends in {shape}, not {x.shape}.")
    leading = x.shape[: -len(shape)]
    outputs = function(x.reshape(int(np.prod(leading)), *shape))
    return jax.tree.map(lambda y: y.reshape(*leading, *y.shape[1:]), outputs)
