"""Keeps the audit's slow results in the run, so that an interrupted audit resumes."""

import dataclasses
import functools
import io
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
from flax import traverse_util

from specpriv_jax.auditing.attacks import ATTACKERS
from specpriv_jax.auditing.sample import Sample
from specpriv_jax.common.console import say
from specpriv_jax.common.files import digest, write_bytes

Result = TypeVar("Result", bound=Mapping[str, Any])
_MEASURING = (
    "auditing/*.py",
    "auditing/attacks/*.py",
    "auditing/methods/*.py",
    "engine/*.py",
    "nets/*.py",
    "paper/*.py",
    "common/metrics.py",
)


@dataclasses.dataclass(frozen=True)
class Cache:
    """Results are nested dictionaries of arrays and JSON values, in files named by their causes.

    With no `folder`, or under a key of None, nothing is kept.
    """

    folder: Path | None = None
    scope: str = ""

    @classmethod
    def of(cls, folder: Path, sample: Sample, *causes: object) -> "Cache":
        """The one place where keys are made. Every result depends on the data and its splits, the
        audit's settings, the attackers and theirs, the audit's own code, and the given `causes`."""
        settings = dataclasses.asdict(sample.config)
        del settings["resamples"]  # intervals are never cached
        scope = {
            "data": sample.dataset.fingerprint,
            "rows": sample.rows,
            "parts": [part.stop for part in sample.parts],
            "targets": sample.targets,
            "labels": list(sample.measurable),
            "settings": settings,
            "attackers": [[name, repr(attacker)] for name, attacker in ATTACKERS.items()],
            "code": _code(),
            "causes": causes,
        }
        return cls(folder, digest(scope))

    def path(self, kind: str, key: object) -> Path | None:
        """Where the result of this `kind` is kept for `key`, which is any JSON value."""
        if self.folder is None or key is None:
            return None
        return self.folder / f"{kind}-{digest([self.scope, key])[:20]}.npz"

    def has(self, kind: str, key: object) -> bool:
        """Whether an earlier audit left this result."""
        path = self.path(kind, key)
        return path is not None and path.exists()

    def get(self, kind: str, key: object) -> dict[str, Any] | None:
        """The kept result, unless it is absent or damaged."""
        path = self.path(kind, key)
        if path is None or not path.exists():
            return None
        try:
            return _read(path)
        except Exception:  # damage to a zip's or an array's header raises errors of many kinds
            say(f"{path} is damaged, so it is computed again.")
            return None

    def __call__(self, kind: str, key: object, compute: Callable[[], Result]) -> Result:
        """The kept result, or else that of `compute`, which is then kept."""
        if (kept := self.get(kind, key)) is not None:
            return cast(Result, kept)
        result = compute()
        if path := self.path(kind, key):
            _write(path, result)
        return result


@functools.cache
def _code() -> str:
    """A hash of the modules that measure, so that no version number can be forgotten."""
    home = Path(__file__).parents[1]
    files = [path for pattern in _MEASURING for path in home.glob(pattern)]
    return digest({path.relative_to(home).as_posix(): path.read_text("utf-8") for path in files})


def _write(path: Path, result: Mapping[str, Any]) -> None:
    arrays: dict[str, Any] = {}
    entries: list[Any] = []
    for keys, value in traverse_util.flatten_dict(dict(result), keep_empty_nodes=True).items():
        if getattr(value, "ndim", 0):
            arrays[str(len(entries))], value = np.asarray(value), None
        entries.append([keys, {} if value is traverse_util.empty_node else value])
    file = io.BytesIO()
    np.savez_compressed(file, index=np.frombuffer(json.dumps(entries).encode(), np.uint8), **arrays)
    write_bytes(path, file.getvalue())


def _read(path: Path) -> dict[str, Any]:
    with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
        entries = enumerate(json.loads(archive["index"].tobytes()))
        flat = {tuple(keys): archive.get(str(i), value) for i, (keys, value) in entries}
    return traverse_util.unflatten_dict(flat)
