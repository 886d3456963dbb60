"""Keeps the audit's slow results in the run, so that an interrupted audit resumes."""

import dataclasses
import io
import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from flax import traverse_util

from specpriv_jax.console import say
from specpriv_jax.files import digest, write_bytes

VERSION = 1  # raise it when a cached computation changes


@dataclasses.dataclass(frozen=True)
class Memo:
    """Results are nested dictionaries of arrays and JSON values. With no folder, none is kept."""

    folder: Path | None
    scope: Any  # what every result depends on

    def path(self, kind: str, key: Any) -> Path | None:
        return self.folder and self.folder / f"{kind}-{digest([VERSION, self.scope, key])[:20]}.npz"

    def has(self, kind: str, key: Any) -> bool:
        path = self.path(kind, key)
        return path is not None and path.exists()

    def __call__(
        self, kind: str, key: Any, compute: Callable[[], dict[str, Any]]
    ) -> dict[str, Any]:
        path = self.path(kind, key)
        if path is not None and path.exists():
            try:
                return _read(path)
            except (EOFError, KeyError, OSError, ValueError, zipfile.BadZipFile):
                say(f"{path} is damaged, so it is computed again.")
        result = compute()
        if path is not None:
            _write(path, result)
        return result


def _write(path: Path, result: dict[str, Any]) -> None:
    arrays: dict[str, Any] = {}
    entries: list[Any] = []
    for keys, value in traverse_util.flatten_dict(result, keep_empty_nodes=True).items():
        if getattr(value, "ndim", 0):
            arrays[str(len(entries))], value = np.asarray(value), None
        entries.append([keys, {} if value is traverse_util.empty_node else value])
    file = io.BytesIO()
    np.savez_compressed(file, index=np.frombuffer(json.dumps(entries).encode(), np.uint8), **arrays)
    write_bytes(path, file.getvalue())


def _read(path: Path) -> dict[str, Any]:
    with np.load(path, allow_pickle=False) as archive:
        entries = enumerate(json.loads(archive["index"].tobytes()))
        flat = {tuple(keys): archive.get(str(i), value) for i, (keys, value) in entries}
    return traverse_util.unflatten_dict(flat)
