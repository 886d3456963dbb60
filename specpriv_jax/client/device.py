"""The client: from a photo to an upload, and from an upload to the server's answer."""

import weakref
from pathlib import Path
from typing import Any

import numpy as np

from specpriv_jax.client.bundle import MANIFEST, Bundle
from specpriv_jax.client.preprocess import Photo
from specpriv_jax.client.transport import Transport
from specpriv_jax.errors import SpecprivError

ENCODER = "encoder.onnx"


class Client:
    """Opens an exported `client/` folder, and refuses it if its uploads exceed the caps.

    The graph only proposes values. This package's own code packs and randomises them, so the
    caps hold whatever the graph does.

    Args:
      bundle: The folder.
      max_bits: The most bits that one upload may carry.
      max_epsilon: The largest epsilon to accept. A release without one is then refused.
    """

    def __init__(
        self, bundle: str | Path, *, max_bits: int | None = None, max_epsilon: float | None = None
    ) -> None:
        opened = Bundle.open(bundle, "client")
        self._format = opened.format
        self.classes = opened.classes
        self.bits = opened.format.bits
        self.epsilon = opened.format.epsilon
        if max_bits is not None and not self.bits <= max_bits:
            raise SpecprivError(
                f"This release uploads {self.bits} bit(s), over your limit of {max_bits}. "
                "Nothing was sent."
            )
        if max_epsilon is not None and not (self.epsilon and self.epsilon <= max_epsilon):
            has = f"epsilon {self.epsilon:g}" if self.epsilon else "no epsilon"
            raise SpecprivError(
                f"This release has {has}, and your limit is {max_epsilon:g}. Nothing was sent."
            )
        assert opened.manifest.preprocessing  # a client's manifest has it
        self._preprocessing = opened.manifest.preprocessing
        self._encoder = opened.graph(ENCODER, threads=1)
        size, channels = self._preprocessing.size, self._preprocessing.channels
        inputs = [(x.name, x.shape[1:]) for x in self._encoder.get_inputs()]
        if inputs != [("images", [size, size, channels])]:
            raise SpecprivError(f"{opened.folder / ENCODER} does not take {MANIFEST}'s images.")
        self._transport = Transport()
        weakref.finalize(self, self._transport.close)

    def encode(self, photo: Photo) -> np.ndarray:
        """The values to upload, before any randomising. An array must be uint8."""
        images = self._preprocessing(photo)[None]
        return self._encoder.run(None, {"images": images})[0][0]

    def protect(self, photo: Photo) -> bytes:
        """The upload. Under epsilon each call randomises afresh, and so spends epsilon again."""
        return self._format.pack(self.encode(photo))

    def send(
        self, upload: bytes, url: str, *, timeout: float = 10, retries: int = 2
    ) -> dict[str, Any]:
        """The server's {"label", "scores"}. A retry sends the same bytes.

        The connection stays open for the next upload. A bearer token is read from `SPECPRIV_TOKEN`.
        """
        self._format.unpack(upload)  # nothing but an upload can leave through here
        answer = self._transport.post(url, upload, timeout, retries)
        label, scores = answer.get("label"), answer.get("scores")
        if label not in self.classes or not _are_scores(scores, len(self.classes)):
            raise SpecprivError(f"{url} did not answer with one of this release's classes.")
        return {"label": label, "scores": scores}

    def predict(
        self, photo: Photo, url: str, *, timeout: float = 10, retries: int = 2
    ) -> dict[str, Any]:
        """`protect`, then `send`."""
        return self.send(self.protect(photo), url, timeout=timeout, retries=retries)


def _are_scores(scores: object, count: int) -> bool:
    if not isinstance(scores, list) or len(scores) != count:
        return False
    return all(isinstance(score, int | float) and abs(score) < 1e300 for score in scores)
