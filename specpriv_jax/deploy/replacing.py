"""Replaces several folders together, or not at all."""

import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from specpriv_jax.common.files import write_bytes, writing


def replace_folders(
    parent: Path,
    contents: Mapping[str, Mapping[str, bytes] | bytes],
    is_ours: Callable[[str], bool],
) -> None:
    """Gives each named folder of `parent` these files, by their paths within it. Bytes
    in their place are a file of `parent` itself.

    All is written beside the folders first, and then swapped in by renaming. What else an old
    folder held, such as a certificate, is kept unless `is_ours` says that it is left over.
    """
    with writing(parent):
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=parent) as name:
            scratch, renames = Path(name), list[tuple[Path, Path]]()
            for folder, files in contents.items():
                for path, content in ({"": files} if isinstance(files, bytes) else files).items():
                    write_bytes(scratch / folder / path, content)
                if (parent / folder).is_dir():
                    _keep_others(parent / folder, scratch / folder, is_ours)
                if (parent / folder).exists():
                    renames.append((parent / folder, scratch / f"{folder}.old"))
                renames.append((scratch / folder, parent / folder))
            _rename_all(renames)


def _keep_others(old: Path, new: Path, is_ours: Callable[[str], bool]) -> None:
    def skipped(folder: str, names: list[str]) -> list[str]:
        at_top = Path(folder) == old
        return [name for name in names if at_top and (is_ours(name) or (new / name).exists())]

    shutil.copytree(old, new, symlinks=True, ignore=skipped, dirs_exist_ok=True)


def _rename_all(renames: list[tuple[Path, Path]]) -> None:
    """If one fails, the earlier ones are undone."""
    done = []
    try:
        for source, target in renames:
            source.rename(target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            target.rename(source)
        raise
