"""One phase's folder: what it was built from, whether it is finished, and its weights."""

import dataclasses
import itertools
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from specpriv_jax.console import say
from specpriv_jax.engine import checkpoints
from specpriv_jax.engine.journal import CHECKPOINTS
from specpriv_jax.errors import SpecprivError
from specpriv_jax.files import digest, read_json, write_json

FORMAT_VERSION = 1
ARCHITECTURE_VERSION = 1
RECORD = "phase.json"
Results = dict[str, Any]  # what a stage found, in JSON's types


def read_versioned(path: Path, *required: str) -> dict[str, Any]:
    record = read_json(path, "format_version")
    versions = (record["format_version"], record.get("architecture_version", ARCHITECTURE_VERSION))
    if versions != (FORMAT_VERSION, ARCHITECTURE_VERSION):
        raise SpecprivError(
            f"{path} has format version {versions[0]} and architecture version {versions[1]}, "
            "which this specpriv-jax does not know. Upgrade it."
        )
    return read_json(path, *required)


@dataclasses.dataclass(frozen=True)
class StageFolder:
    folder: Path

    @property
    def record(self) -> dict[str, Any]:
        """Empty until the phase has begun."""
        path = self.folder / RECORD
        return read_versioned(path, "settings", "built_on", "hash") if path.exists() else {}

    @property
    def hash(self) -> str | None:
        """A hash of the phase's outcome; None until it is finished."""
        return self.record.get("hash")

    @property
    def results(self) -> dict[str, Any]:
        return self.record.get("results", {})

    def begin(self, settings: Mapping[str, Any], built_on: Mapping[str, Any]) -> None:
        record = {
            "format_version": FORMAT_VERSION,
            "architecture_version": ARCHITECTURE_VERSION,
            "settings": settings,
            "built_on": built_on,
            "hash": None,
        }
        write_json(self.folder / RECORD, record)

    def finish(self, results: Mapping[str, Any], seconds: float) -> None:
        outcome = digest({"params": self.params(), "results": results})
        record = {**self.record, "hash": outcome, "results": results, "seconds": round(seconds, 1)}
        write_json(self.folder / RECORD, record)

    def params(self) -> Any:
        return checkpoints.load(self.folder / CHECKPOINTS)["params"]

    def save(self, params: Any) -> None:
        """Stores the outcome of a phase that has no steps to resume."""
        shutil.rmtree(self.folder / CHECKPOINTS, ignore_errors=True)
        checkpoints.save(self.folder / CHECKPOINTS, 1, {"params": params})

    def set_aside(self, reason: str) -> None:
        names = (f".{self.folder.name}.replaced-{number}" for number in itertools.count(1))
        target = next(path for path in map(self.folder.with_name, names) if not path.exists())
        self.folder.rename(target)
        say(f"{self.folder} {reason}, so it starts again. The old one is kept as {target.name}.")


def copy_folder(source: Path, target: Path) -> None:
    """Copies whole or not at all."""
    scratch = target.with_name(f".{target.name}.tmp")
    shutil.rmtree(scratch, ignore_errors=True)
    shutil.copytree(source, scratch)
    scratch.rename(target)
