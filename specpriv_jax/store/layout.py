"""Where everything is in a run's folder."""

import contextlib
import dataclasses
import io
import urllib.parse
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from specpriv_jax.data.records import Splits
from specpriv_jax.errors import SpecprivError, spelled, unknown
from specpriv_jax.files import digest, write_bytes, write_json
from specpriv_jax.store.stage import FORMAT_VERSION, RECORD, StageFolder, read_versioned


def escape(name: str) -> str:
    """A folder name that stays inside its parent and within file systems' length limits."""
    quoted = urllib.parse.quote(name, safe="").replace(".", "%2E")
    return quoted if 0 < len(quoted) <= 100 else f"{quoted[:80]}+{digest(name)[:16]}"


@dataclasses.dataclass(frozen=True)
class TaskFolder:
    path: Path

    @property
    def record(self) -> dict[str, Any]:
        path = self.path / "task.json"
        return read_versioned(path, "name", "classes", "settings") if path.exists() else {}

    def write(self, **record: Any) -> None:
        write_json(self.path / "task.json", {**record, "format_version": FORMAT_VERSION})

    @property
    def task_model(self) -> StageFolder:
        return StageFolder(self.path / "task_model")

    @property
    def indicator(self) -> StageFolder:
        return StageFolder(self.path / "indicator")

    def tuning(self, hide: Sequence[str]) -> StageFolder:
        """Releases that hide the same attributes share one tuned encoder."""
        name = f"hide-{digest(sorted(set(hide)))[:12]}" if hide else "plain"
        return StageFolder(self.path / "tuning" / name)

    def release(self, name: str) -> StageFolder:
        return StageFolder(self.path / "releases" / name)

    def phases(self) -> list[StageFolder]:
        """Every phase that has begun, each after those that it is built on."""
        patterns = ("task_model", "indicator", "tuning/[!.]*", "releases/[!.]*")
        return [
            StageFolder(p.parent)
            for at in patterns
            for p in sorted(self.path.glob(f"{at}/{RECORD}"))
        ]


@dataclasses.dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def existing(cls, path: str | Path) -> "RunFolder":
        run = cls(Path(path).expanduser())
        if not run.record:
            raise SpecprivError(f"{path} is not a run: it has no run.json.")
        return run

    @property
    def record(self) -> dict[str, Any]:
        path = self.path / "run.json"
        return read_versioned(path, "settings", "data") if path.exists() else {}

    def write(self, splits: Splits, **record: Any) -> None:
        archive = io.BytesIO()
        np.savez_compressed(archive, **splits._asdict())
        write_bytes(self.path / "splits.npz", archive.getvalue())
        write_json(self.path / "run.json", {**record, "format_version": FORMAT_VERSION})

    def splits(self) -> Splits:
        path = self.path / "splits.npz"
        try:
            with np.load(path, allow_pickle=False) as archive:
                return Splits(**archive)
        except (EOFError, OSError, TypeError, ValueError, zipfile.BadZipFile) as error:
            raise SpecprivError(f"{path} is missing or damaged: {error}") from error

    @property
    def autoencoder(self) -> StageFolder:
        return StageFolder(self.path / "autoencoder")

    def task(self, name: str) -> TaskFolder:
        return TaskFolder(self.path / "tasks" / escape(name))

    def tasks(self) -> list[str]:
        found = sorted(self.path.glob("tasks/*/task.json"))
        return [TaskFolder(path.parent).record["name"] for path in found]

    def choose_task(self, name: str | None) -> str:
        tasks = self.tasks()
        name = spelled(name, tasks)
        if name is None and len(tasks) != 1:
            raise SpecprivError(f"Choose a task with --task. {self.path} has: {', '.join(tasks)}.")
        if name is not None and name not in tasks:
            raise unknown(f"task of {self.path}", name, tasks)
        return tasks[0] if name is None else name

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Excludes other writers. The operating system drops the lock if the process dies."""
        if self.path.is_file():
            raise SpecprivError(f"{self.path} is a file; a run needs a folder.")
        others = [path for path in self.path.glob("[!.]*") if path.name != "splits.npz"]
        if others and not self.record:
            raise SpecprivError(f"{self.path} is not a run and is not empty. Choose another --out.")
        created = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout as error:
            raise SpecprivError(f"Another process is writing {self.path}. Wait for it.") from error
        try:
            yield
        finally:
            lock.release()
            if created and not any(self.path.glob("[!.]*")):
                (self.path / ".lock").unlink(missing_ok=True)
                with contextlib.suppress(OSError):
                    self.path.rmdir()
