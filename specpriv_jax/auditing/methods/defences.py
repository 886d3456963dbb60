"""A researcher's own function from images to uploads, as a method to audit."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from specpriv_jax.auditing.attacks.base import WIDE, as_payload
from specpriv_jax.auditing.attacks.pixels import as_bytes
from specpriv_jax.auditing.methods.base import Imagery, Method, Server
from specpriv_jax.auditing.sample import Sample
from specpriv_jax.engine.trees import PyTree
from specpriv_jax.errors import SpecprivError

Defence = Callable[[np.ndarray], ArrayLike]
_MOST_VALUES, _BATCH, _SMALLEST_PICTURE = 500_000_000, 256, 4
_LARGEST_FLOAT = 1e12  # other bytes soon exceed it when they are read as floats


def checked(given: Mapping[str, Defence] | None, taken: Iterable[str]) -> dict[str, Defence]:
    """What was passed as `defences=`, none of whose names may be `taken`."""
    if not isinstance(given or {}, Mapping):
        raise SpecprivError('defences must map names to functions, as in {"mine": mine}.')
    for name, function in (given or {}).items():
        if not isinstance(name, str) or not callable(function):
            raise SpecprivError(f"Defence {name!r} must have a text name and be a function.")
        if name in taken:
            raise SpecprivError(f"The report already has a method '{name}'. Rename your defence.")
    return dict(given or {})


def defence(sample: Sample, name: str, function: Defence, server: Server | None) -> Method:
    """Runs the function on every image. Nothing identifies it, so no result is cached."""
    sent, packed = _collect(sample, name, function)
    flat = sent.reshape(len(sent), -1)
    payload = as_payload(flat)
    method = Method(
        name,
        None,
        {"params": {}, "upload_bytes": payload.shape[1]},
        lambda: _unpacked(flat) if packed else flat,
        payload=lambda: payload,
    )
    if sent.shape[1:] == sample.dataset.images.shape[1:3]:
        sent = sent[..., None]
    if not _is_picture(sent):
        return method
    top = 255 if sent.dtype.kind in "iu" else 1
    pictures = Imagery(lambda places: as_bytes(sent[places] / np.float32(top)))
    method = dataclasses.replace(method, pictures=pictures)
    if server is None or (ask := server.ask) is None:
        return method
    test = sample.places(sample.parts.test)
    return dataclasses.replace(method, answers=lambda: ask(pictures.framed(sample, test)))


def _unpacked(payload: np.ndarray) -> np.ndarray:
    """Bytes as bits if they are few, beside the float32 values that they seem to end with."""
    floats = np.ascontiguousarray(payload[:, payload.shape[1] % 4 :]).view("<f4")
    plausible = (np.abs(floats) < _LARGEST_FLOAT).all(0)
    few = 8 * payload.shape[1] + floats.shape[1] <= WIDE
    return np.hstack([np.unpackbits(payload, axis=1) if few else payload, floats[:, plausible]])


def _is_picture(sent: np.ndarray) -> bool:
    return sent.shape[3:] in ((1,), (3,)) and min(sent.shape[1:3]) >= _SMALLEST_PICTURE


def _collect(sample: Sample, name: str, function: Defence) -> tuple[np.ndarray, bool]:
    """Every place's upload, and whether the function gave them as `bytes`."""
    count, sent = len(sample.rows), None
    uneven = SpecprivError(f"'{name}' must give every image an upload of the same length and type.")
    for start in range(0, count, _BATCH):
        images = sample.images(slice(start, start + _BATCH)) / np.float32(255)
        output: PyTree = function(images)
        packed = isinstance(output, list | tuple) and all(isinstance(x, bytes) for x in output)
        try:
            block = np.asarray([np.frombuffer(x, np.uint8) for x in output] if packed else output)
        except ValueError as error:
            raise uneven from error
        _check(name, block, len(images), count)
        if sent is None:
            sent = np.empty((count, *block.shape[1:]), block.dtype)
        if (block.shape[1:], block.dtype) != (sent.shape[1:], sent.dtype):
            raise uneven
        sent[start : start + _BATCH] = block
    assert sent is not None
    return sent, packed


def _check(name: str, block: np.ndarray, images: int, count: int) -> None:
    if block.shape[:1] != (images,) or block.dtype.kind not in "biuf":
        raise SpecprivError(
            f"'{name}' must give numbers or bytes for each image; for {images} images it gave "
            f"{block.dtype} of shape {block.shape}."
        )
    if not np.isfinite(block).all():
        raise SpecprivError(f"'{name}' gave a value that is not finite.")
    if block[0].size * count > _MOST_VALUES:
        raise SpecprivError(
            f"Uploads of {block[0].size:,} values for {count:,} images exceed the limit of "
            f"{_MOST_VALUES:,} values. Lower audit.max_examples."
        )
