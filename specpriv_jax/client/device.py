"""The client: from a photo to an upload, and from an upload to the server's answer."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from specpriv_jax.client import transport
from specpriv_jax.client.bundle import MANIFEST, Bundle
from specpriv_jax.client.preprocess import Preprocessing, open_image
from specpriv_jax.errors import SpecprivError

Photo = str | Path | Image.Image | np.ndarray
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
        self.classes, self.bits, self.epsilon = (
            opened.classes,
            opened.format.bits,
            opened.format.epsilon,
        )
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
        try:
            self._preprocessing = Preprocessing(**opened.manifest["preprocessing"])
        except (KeyError, TypeError) as error:
            raise SpecprivError(f"{opened.folder / MANIFEST} is damaged: {error!r}") from error
        self._encoder = opened.graph(ENCODER, threads=1)
        size, channels = self._preprocessing.size, self._preprocessing.channels
        inputs = [(x.name, x.shape[1:]) for x in self._encoder.get_inputs()]
        if inputs != [("images", [size, size, channels])]:
            raise SpecprivError(f"{opened.folder / ENCODER} does not take the manifest's images.")

    def encode(self, photo: Photo) -> np.ndarray:
        """The values to upload, before any randomising. An array must be uint8."""
        if isinstance(photo, str | Path):
            photo = open_image(Path(photo), str(photo))
        if isinstance(photo, np.ndarray) and not _is_image(photo):
            raise SpecprivError(
                f"Expected one uint8 image, channels last, not {photo.dtype} of {photo.shape}."
            )
        return self._encoder.run(None, {"images": self._preprocessing(photo)[None]})[0][0]

    def protect(self, photo: Photo) -> bytes:
        """The upload. Under epsilon each call randomises afresh, and so spends epsilon again."""
        return self._format.pack(self.encode(photo))

    def send(
        self, upload: bytes, url: str, *, timeout: float = 10, retries: int = 2
    ) -> dict[str, Any]:
        """The server's {"label", "scores"}. A retry sends the same bytes.

        A bearer token is read from `SPECPRIV_TOKEN`.
        """
        self._format.unpack(upload)  # nothing but an upload can leave through here
        answer = transport.post(url, upload, timeout, retries)
        label, scores = answer.get("label"), answer.get("scores")
        numbers = isinstance(scores, list) and [x for x in scores if isinstance(x, int | float)]
        if label not in self.classes or not numbers or len(numbers) != len(self.classes):
            raise SpecprivError(f"{url} did not answer with one of this release's classes.")
        return {"label": label, "scores": numbers}

    def predict(
        self, photo: Photo, url: str, *, timeout: float = 10, retries: int = 2
    ) -> dict[str, Any]:
        """`protect`, then `send`."""
        return self.send(self.protect(photo), url, timeout=timeout, retries=retries)


def _is_image(x: np.ndarray) -> bool:
    return x.dtype == np.uint8 and x.size > 0 and (x.ndim == 2 or (x.ndim == 3 and x.shape[2] <= 4))
