"""A model's outputs, written down as they arrive so that an interrupted pass can go on."""

import dataclasses
from pathlib import Path

import numpy as np


@dataclasses.dataclass(frozen=True)
class Ledger:
    """A file of rows of `width` float32 values."""

    path: Path
    width: int

    def __len__(self) -> int:
        """How many whole rows it holds."""
        return self.path.stat().st_size // self._row_bytes if self.path.exists() else 0

    @property
    def _row_bytes(self) -> int:
        return 4 * self.width

    def append(self, outputs: np.ndarray) -> None:
        """Adds outputs (n, width), in place of any row that a killed process left half written."""
        whole = len(self) * self._row_bytes
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab") as file:
            file.truncate(whole)
            file.write(outputs.astype("<f4").tobytes())

    def read(self) -> np.ndarray:
        """All rows (n, width), mapped from the file."""
        return np.memmap(self.path, "<f4", "r", shape=(len(self), self.width))

    def discard(self) -> None:
        """Deletes the file."""
        self.path.unlink(missing_ok=True)
