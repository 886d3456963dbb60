"""Remembers what was computed for each row of the data."""

import threading
from collections.abc import Callable

import numpy as np


class RowCache:
    """`compute(rows)` gives an array with a row for each. No row is ever computed twice."""

    def __init__(self, compute: Callable[[np.ndarray], np.ndarray], count: int) -> None:
        self._compute = compute
        self._known = np.zeros(count, bool)
        self._values: np.ndarray | None = None
        self._lock = threading.Lock()

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        with self._lock:
            missing = np.unique(rows[~self._known[rows]])
            if self._values is None:
                missing = np.union1d(missing, [0]) if not len(missing) else missing
                first = self._compute(missing)
                # The operating system backs only the pages that are written to.
                self._values = np.empty((len(self._known), *first.shape[1:]), first.dtype)
                self._values[missing] = first
            elif len(missing):
                self._values[missing] = self._compute(missing)
            self._known[missing] = True
            return self._values[rows]
