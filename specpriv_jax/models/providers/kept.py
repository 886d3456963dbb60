"""A model's outputs, written down as they arrive so that an interrupted pass can go on."""

import zlib
from pathlib import Path

import numpy as np

from specpriv_jax.nets import probing

_HEADER_BYTES = 256


class KeptOutputs:
    """A file that starts with the model's behaviour, followed by rows that each have a checksum.

    Opening it drops what another model left, and all from the first row that a crash damaged.
    """

    def __init__(self, path: Path, width: int, behaviour: str) -> None:
        self._path, self._row = path, np.dtype([("outputs", "<f4", (width,)), ("check", "<u4")])
        self._count = 0
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            file.seek(0)
            header = file.read(_HEADER_BYTES).decode("ascii", "replace").strip()
            if header == behaviour or probing.alike(header, behaviour):
                while _is_intact(file.read(self._row.itemsize), self._row.itemsize):
                    self._count += 1
            file.truncate(self._count and _HEADER_BYTES + self._count * self._row.itemsize)
            file.write(b"" if self._count else behaviour.encode().ljust(_HEADER_BYTES))

    def __len__(self) -> int:
        return self._count

    def append(self, outputs: np.ndarray) -> None:
        """Adds outputs (n, width)."""
        with self._path.open("ab") as file:
            for row in outputs.astype("<f4"):
                file.write(row.tobytes() + _checksum(row.tobytes()))
        self._count += len(outputs)

    def read(self) -> np.ndarray:
        """All outputs (n, width), mapped from the file."""
        return np.memmap(self._path, self._row, "r", _HEADER_BYTES, (self._count,))["outputs"]

    def discard(self) -> None:
        """Deletes the file."""
        self._path.unlink(missing_ok=True)


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4, "little")


def _is_intact(row: bytes, size: int) -> bool:
    return len(row) == size and row[-4:] == _checksum(row[:-4])
