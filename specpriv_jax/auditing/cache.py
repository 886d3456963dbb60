"""Keeps the audit's slow results in the run, so that an interrupted audit resumes."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar, cast

from flax import serialization

from specpriv_jax.auditing.attacks import ATTACKERS
from specpriv_jax.auditing.sample import Sample
from specpriv_jax.common.console import say
from specpriv_jax.common.files import digest, write_bytes
from specpriv_jax.engine.trees import PyTree

Kept = TypeVar("Kept", bound=Mapping[str, object])
_PACKAGE = Path(__file__).parents[1]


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
        audit's settings, the attackers and theirs, the package's code, and the given `causes`."""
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
            "code": _code(_PACKAGE),
            "causes": causes,
        }
        return cls(folder, digest(scope))

    def path(self, kind: str, key: object) -> Path | None:
        """Where the result of this `kind` is kept for `key`, which is any JSON value."""
        if self.folder is None or key is None:
            return None
        return self.folder / f"{kind}-{digest([self.scope, key])[:20]}.bin"

    def has(self, kind: str, key: object) -> bool:
        """Whether an earlier audit left this result."""
        path = self.path(kind, key)
        return path is not None and path.exists()

    def get(self, kind: str, key: object) -> PyTree:
        """The kept result, unless it is absent or damaged."""
        path = self.path(kind, key)
        if path is None or not path.exists():
            return None
        try:
            return serialization.msgpack_restore(zlib.decompress(path.read_bytes()))
        except (OSError, zlib.error):  # zlib has a checksum
            say(f"{path} is damaged, so it is computed again.")
            return None

    def __call__(self, kind: str, key: object, compute: Callable[[], Kept]) -> Kept:
        """The kept result, or else that of `compute`, which is then kept."""
        if (kept := self.get(kind, key)) is not None:
            return cast(Kept, kept)
        result = compute()
        if path := self.path(kind, key):
            packed = serialization.msgpack_serialize(result, in_place=True)  # keeps the keys' order
            write_bytes(path, zlib.compress(packed))
        return result


@functools.cache
def _code(home: Path) -> str:
    """A hash of all the source, so that no module that measures and no version can be forgotten."""
    files = home.rglob("*.py")
    return digest({path.relative_to(home).as_posix(): path.read_text("utf-8") for path in files})
