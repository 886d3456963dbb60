"""One way to upload, as the audit sees it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from specpriv_jax.auditing.attacks import pixels
from specpriv_jax.auditing.report.schema import MethodReport
from specpriv_jax.auditing.sample import Sample

Pictures = Callable[[np.ndarray], np.ndarray]
_CHUNK = 256


@dataclasses.dataclass(frozen=True)
class Method:
    """Its functions are lazy, since a cached result needs none of them.

    Attributes:
      key: Any JSON value; equal keys mean equal uploads. Under None nothing is cached.
      facts: What the report says of it without measuring.
      uploads: Numbers (places, width) for the attackers.
      payload: The uint8 bytes (places, count) that travel, to be searched.
      features: A pretrained network's features (places, width), where they are already at hand.
      answers: The server's classes (test images, tasks).
      pictures: The uint8 pictures, of any size, that the server has for the given places.
      decoded: The server makes the pictures from the upload, so they hold nothing more.
      carrier: The picture of the carrier alone.
      hide: The attributes that it is meant to hide.
      fitted: It learned from the training images, so it may treat others differently.
      shared: The uploads are the same for every task of the run.
      from_image: The upload follows from the image, so the attacker on `raw` could make it too.
    """

    name: str
    key: object
    facts: MethodReport
    uploads: Callable[[], np.ndarray]
    payload: Callable[[], np.ndarray] | None = None
    features: Callable[[], np.ndarray] | None = None
    answers: Callable[[], np.ndarray] | None = None
    pictures: Pictures | None = None
    decoded: bool = False
    carrier: Callable[[], np.ndarray] | None = None
    hide: tuple[str, ...] = ()
    fitted: bool = True
    shared: bool = False
    from_image: bool = True

    def framed(self, sample: Sample, places: np.ndarray) -> np.ndarray:
        """`pictures` in the shape of the data set's images."""
        assert self.pictures is not None
        shape = sample.dataset.images.shape[1:]
        parts = np.split(places, range(_CHUNK, len(places), _CHUNK))
        return np.concatenate([pixels.resized(self.pictures(part), shape) for part in parts])


class Server(NamedTuple):
    """The task models, for methods that send them pictures.

    Attributes:
      ask: The classes (n, tasks) for uint8 pictures. None where the models cannot be asked.
      networks: For each task, a pure function (params, images) -> logits and its params. It is
        empty where gradients are missing or too costly.
      answers: Their classes (rows, tasks) for the data set's rows.
      sees_originals: Whether those come from the photos, and not from the data set's small images.
    """

    ask: Callable[[np.ndarray], np.ndarray] | None
    networks: tuple[tuple[Callable[[Any, Any], Any], Any], ...]
    answers: Callable[[np.ndarray], np.ndarray]
    sees_originals: bool = False


def of_pictures(
    sample: Sample, name: str, key: object, params: dict[str, Any], pictures: Pictures
) -> Method:
    """A method that sends pictures like the data set's. They enter as principal components."""
    facts: MethodReport = {"params": params, "upload_bytes": sample.dataset.images[0].size}
    return Method(name, key, facts, lambda: pixels.fit(sample, pictures).scores, pictures=pictures)


def one_hot(classes: np.ndarray) -> np.ndarray:
    """Classes (n, tasks) as one block of indicator columns for each task."""
    blocks = [column[:, None] == np.unique(column)[None] for column in classes.T]
    return np.hstack(blocks).astype(np.float32)
