"""A trained run as parameters and pure functions, for notebooks and programs."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specpriv_jax.client.preprocess import Photo
from specpriv_jax.client.wire import UploadFormat
from specpriv_jax.data.records import Splits
from specpriv_jax.errors import SpecprivError, spelled, unknown
from specpriv_jax.nets.layers import as_float
from specpriv_jax.nets.pure import Module
from specpriv_jax.nets.stack import Stack
from specpriv_jax.pipeline.comparing import custom_differences
from specpriv_jax.pipeline.group import Supplied, Task
from specpriv_jax.pipeline.layout import RunFolder, Tasks
from specpriv_jax.releases import marking
from specpriv_jax.releases.base import Policy

Array = jax.Array
Params = dict[str, Any]


class Split(NamedTuple):
    """One part of a run's data."""

    images: np.ndarray  # uint8 (n, size, size, channels), as `encode` and `protect` take them
    labels: dict[str, np.ndarray]  # for each label, an index into its classes; -1 is unknown
    classes: dict[str, tuple[str, ...]]
    rows: np.ndarray  # each image's place in the whole data set


class Run:
    """One task and one release of a run. Get it from `specpriv_jax.load` or `train`.

    The array methods are pure, so they suit `jit`, `vmap` and, short of quantising, `grad` and
    `jvp`. They take any leading axes. Images are uint8, or floats in [0, 1]. Each uses
    `self.params` unless it is given `params` of the same structure.

    Where several `tasks` share the upload, the server's side (`classes`, `stack`, `decode`,
    `restore`, `classify`) is that of the first; `for_task` gives another's.
    """

    def __init__(self, task: Task, release: str | None = None, member: int = 0) -> None:
        self._task, self._member, self._release = task, member, task.release(release)
        served = task.members[member]
        self.path = task.run.path
        self.config = task.config
        self.task = task.name
        self.tasks = tuple(one.name for one in task.members)
        self.classes = served.classes
        self.release = self._release.name
        self.stack = jax.tree.map(jnp.asarray, served.stack)  # what the phases' problems take
        self._policy = jax.tree.map(jnp.asarray, self._release.policy)
        self._encoder_key = task.encoder.stage.folder.name
        self.params: Params = {
            self._encoder_key: self.stack.autoencoder_params,
            "task_model": self.stack.classifier_params,
            "release": self._policy.weights(),
        }
        if served.folder.indicator.hash:
            self.params["indicator"] = jnp.asarray(marking.beta_of(served))
        self._stored = jax.tree.flatten(self.params)
        framing = task.encoder.preprocessing
        self._image_shape = (framing.size, framing.size, framing.channels)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, task={self.task!r}, release={self.release!r})"

    def for_task(self, name: str) -> "Run":
        """The same upload, with the server's side of one of its `tasks`."""
        if (found := spelled(name, self.tasks)) not in self.tasks:
            raise unknown("task", name, self.tasks)
        return Run(self._task, self.release, self.tasks.index(found))

    @property
    def kept_dims(self) -> tuple[int, ...] | None:
        """The uploaded dimensions, the most needed first; None for another kind of upload."""
        return self._policy.kept_dims

    @property
    def upload_format(self) -> UploadFormat:
        """The layout of the release's uploads."""
        return self._release.format

    def split(self, name: str, limit: int | None = None) -> Split:
        """The first `limit` images of `train`, `validation`, `holdout` or `test`, with labels."""
        if name not in Splits._fields:
            raise unknown("split", name, Splits._fields)
        rows, labels = getattr(self._task.corpus.splits, name)[:limit], self._task.dataset.labels
        return Split(
            self._task.encoder.images(rows),
            {key: label.values[rows] for key, label in labels.items()},
            {key: label.classes for key, label in labels.items()},
            rows,
        )

    def preprocess(self, image: Photo) -> np.ndarray:
        """Crops and resizes one file, Pillow image or uint8 array as training did."""
        return self._task.encoder.preprocessing(image)

    def encode(self, images: Array, params: Params | None = None) -> Array:
        """The codes (..., latent): the posterior means."""
        return self.posterior(images, params)[0]

    def posterior(self, images: Array, params: Params | None = None) -> tuple[Array, Array]:
        """The posterior means and log variances, each (..., latent)."""
        return _batched(self._stack_with(params).encode, images, self._image_shape)

    def decode(self, z: Array, params: Params | None = None) -> Array:
        """The pictures in [0, 1] that the server makes of codes (..., latent)."""
        return _batched(self._stack_with(params).decode, z, (self.stack.latent,))

    def classify(self, images: Array, params: Params | None = None) -> Array:
        """The task model's logits (..., classes), for what `preprocess` or `restore` gives."""
        stack, shape = self._stack_with(params), self._image_shape
        if stack.lookup is None:
            return _batched(stack.classify, images, shape)
        provider = self._task.members[self._member].provider
        if jnp.shape(images)[-3:] == provider.picture_shape:
            return _batched(stack.classify, images, provider.picture_shape)

        def classify(x: Array) -> Array:
            if not provider.sees_originals:  # it takes only its own size
                x = jax.image.resize(as_float(x), (len(x), *provider.picture_shape), "cubic")
            return stack.classify(x)

        return _batched(classify, images, shape)

    def protect(self, images: Array, params: Params | None = None) -> Array:
        """The values (..., length) to upload: kept means, their levels, or a codebook index.

        They are not yet randomised. `to_bytes` does that.
        """
        stack, policy = self._stack_with(params), self._policy_with(params)
        return _batched(
            lambda x: policy.protect(policy.encode(stack, x)), images, self._image_shape
        )

    def restore(self, values: Array, params: Params | None = None) -> Array:
        """The pictures that the server hands its model, from uploaded values (..., length)."""
        stack, policy = self._stack_with(params), self._policy_with(params)

        def restore(sent: Array) -> Array:
            part, own = policy.part(self._member, sent)
            return part.restore(stack, own)

        return _batched(restore, values, (policy.length,))

    def to_bytes(self, values: Array | np.ndarray) -> bytes:
        """One image's upload, randomised afresh on each call if the release has an `epsilon`."""
        return self._release.format.pack(np.asarray(values))

    def from_bytes(self, upload: bytes) -> np.ndarray:
        """The values (length,) that the server reads from one upload."""
        return self._release.format.unpack(upload)

    def _require_stored_weights(self) -> None:
        """An audit and an export read the run's folder, so `params` must be what that holds."""
        (leaves, structure), (stored, expected) = jax.tree.flatten(self.params), self._stored
        pairs = zip(leaves, stored, strict=False)
        if structure != expected or not all(a is b or np.array_equal(a, b) for a, b in pairs):
            raise SpecprivError(
                f"run.params is not what {self.path} holds, and only stored weights are audited "
                "and exported. Load the run again, or audit your function with specpriv_jax.audit."
            )

    def _stack_with(self, params: Params | None) -> Stack:
        params = self.params if params is None else params
        return self.stack.replace(
            autoencoder_params=params[self._encoder_key], classifier_params=params["task_model"]
        )

    def _policy_with(self, params: Params | None) -> Policy:
        params = self.params if params is None else params
        return self._policy.with_weights(params.get("release", {}))


def load(
    run: str | Path,
    *,
    task: Tasks = None,
    release: str | None = None,
    encoder: Module | None = None,
    decoder: Module | None = None,
    task_model: Callable[..., Any] | None = None,
) -> Run:
    """Opens a run from its checkpoints alone. Pass again any code that it was trained with."""
    folder, supplied = RunFolder.existing(run), Supplied(encoder, decoder, task_model)
    return Run(Task(folder, folder.choose_task(task), supplied), release)


def task_of(
    run: str | Path | Run,
    task: Tasks = None,
    *,
    encoder: Module | None = None,
    decoder: Module | None = None,
    task_model: Callable[..., Any] | None = None,
    data: str | Path | Mapping[str, Any] | None = None,
) -> Task:
    """Opens one task afresh. A loaded run brings its own task, code and arrays."""
    supplied = Supplied(encoder, decoder, task_model, data=data)
    if isinstance(run, Run):
        run._require_stored_weights()
        brought = run._task.supplied
        model = brought.task_model if callable(brought.task_model) else None
        passed = {name: value for name, value in vars(supplied).items() if value is not None}
        supplied = dataclasses.replace(brought, **{"task_model": model, **passed})
        task, run = task or run.task, run.path
    folder = RunFolder.existing(run)
    opened = Task(folder, folder.choose_task(task), supplied)
    for member in opened.members:
        if member.provider.is_remote and custom_differences(
            member.provider_stage, member.provider.identity()
        ):
            raise SpecprivError(
                f"The endpoint of {member.name} answers otherwise than when {folder.path} was "
                "trained, so its model was replaced. Train a new run with --from."
            )
    return opened


def _batched(function: Callable[[Array], Any], x: Array, shape: tuple[int, ...]) -> Any:
    """`function` of one batch axis, applied under any leading axes."""
    x = jnp.asarray(x)
    if x.shape[-len(shape) :] != shape:
        raise SpecprivError(f"Expected an array whose shape ends in {shape}, not {x.shape}.")
    leading = x.shape[: -len(shape)]
    outputs = function(x.reshape(math.prod(leading), *shape))
    return jax.tree.map(lambda y: y.reshape(*leading, *y.shape[1:]), outputs)
