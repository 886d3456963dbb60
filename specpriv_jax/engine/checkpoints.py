"""Orbax checkpoints of host arrays, which open on any number of devices and in any folder."""

import contextlib
import logging
import os
import re
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np
from flax import serialization, traverse_util

from specpriv_jax.common.files import digest
from specpriv_jax.engine.trees import Params, PyTree
from specpriv_jax.errors import SpecprivError

if TYPE_CHECKING:
    from orbax.checkpoint.options import MultiprocessingOptions

_CHECKSUM, _KEPT = "checksum", ".kept"
_PLAIN_NAME = re.compile(r"(?!.*\.__lock$)[\w .-]+")  # TensorStore reserves that ending
_one_at_a_time = threading.Lock()


def steps(folder: Path) -> list[int]:
    """The steps whose checkpoints are complete, in order."""
    if not folder.is_dir():
        return []
    import orbax.checkpoint as ocp

    with _plain_path(folder) as plain:
        found = ocp.step.standard_name_format().find_all(plain)
        return sorted(checkpoint.step for checkpoint in found)


def latest_step(folder: Path) -> int | None:
    """The last of them, if there is one."""
    return max(steps(folder), default=None)


def save(folder: Path, step: int, state: PyTree, keep: bool = False) -> None:
    """Saves the state. The step before it stays, and so does each that was saved with `keep`.

    A failure leaves earlier steps untouched.
    """
    import orbax.checkpoint as ocp

    leaves = {name: np.asarray(leaf) for name, leaf in _flatten(state).items() if np.size(leaf)}
    leaves[_CHECKSUM] = _checksum(leaves)
    options = ocp.CheckpointManagerOptions(
        create=False,
        enable_async_checkpointing=False,
        cleanup_tmp_directories=True,
        multiprocessing_options=_alone(),
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if keep:  # marked on disk, since a loop may resume under other settings
            (folder / f"{step}{_KEPT}").touch()
        with (
            _quiet_failure(),
            _plain_path(folder) as plain,
            ocp.CheckpointManager(plain, options=options) as manager,
        ):
            saved = manager.save(step, args=ocp.args.StandardSave(leaves))
    except Exception as error:  # orbax and tensorstore raise many kinds, even plain Exception
        for unfinished in folder.glob(f"{step}.orbax-checkpoint-tmp*"):
            shutil.rmtree(unfinished, ignore_errors=True)
        raise cannot_write(folder, error) from error
    if not saved:
        raise SpecprivError(f"{folder} already holds step {step} or a later one.")
    for old in steps(folder)[:-2]:
        if not (folder / f"{old}{_KEPT}").exists():
            shutil.rmtree(folder / str(old))


def cannot_write(path: Path, error: Exception) -> SpecprivError:
    """The error for a full disk, or any other failure to write a loop's files."""
    coded = re.search(r"os_error_code='(\d+)'", str(error))  # as TensorStore reports it
    code = int(coded[1]) if coded else getattr(error, "errno", None)
    return SpecprivError(
        f"Cannot write to {path} ({os.strerror(code) if code else _gist(error)}). Earlier "
        "checkpoints are kept: make room on the disk, or mend the fault, and train again."
    )


def load(folder: Path, step: int | None = None) -> Params:
    """That step's checkpoint, or the latest, as nested dictionaries of NumPy arrays."""
    return traverse_util.unflatten_dict(_read(folder, step), sep="|")


def restore(folder: Path, like: PyTree) -> PyTree:
    """The latest checkpoint in the structure of `like`, whose shapes it must have."""
    saved = _read(folder)
    state = traverse_util.flatten_dict(serialization.to_state_dict(like), True, sep="|")
    for name, leaf in _flatten(like).items():
        if not np.size(leaf):
            continue
        if name not in saved or saved[name].shape != np.shape(leaf):
            found = f"shape {saved[name].shape}" if name in saved else "nothing"
            raise SpecprivError(
                f"The checkpoint in {folder} does not fit this model: for {name} it holds "
                f"{found}, where shape {np.shape(leaf)} is needed."
            )
        state[name] = saved[name]
    return serialization.from_state_dict(like, traverse_util.unflatten_dict(state, sep="|"))


def _alone() -> "MultiprocessingOptions":
    """Keeps orbax from waiting for other processes: the arrays are this host's own."""
    import orbax.checkpoint as ocp

    own = jax.process_index()
    return ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})


def _flatten(state: PyTree) -> Params:
    leaves = traverse_util.flatten_dict(serialization.to_state_dict(state), sep="|")
    return {name: leaf for name, leaf in leaves.items() if leaf is not None}


def _checksum(leaves: Mapping[str, np.ndarray]) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(digest(leaves)), np.uint8)


def _read(folder: Path, step: int | None = None) -> dict[str, np.ndarray]:
    import orbax.checkpoint as ocp

    step = step or latest_step(folder)
    if step is None:
        raise SpecprivError(f"The checkpoint in {folder} is missing.")
    path = folder.resolve() / str(step)
    try:
        with _quiet_failure(), _plain_path(folder) as plain:
            handler = ocp.StandardCheckpointHandler(multiprocessing_options=_alone())
            reader = ocp.Checkpointer(handler, multiprocessing_options=_alone())
            leaves = reader.restore(plain / str(step) / "default")
        leaves = {name: np.asarray(leaf) for name, leaf in leaves.items()}
        if not np.array_equal(leaves.pop(_CHECKSUM), _checksum(leaves)):
            raise ValueError("its checksum does not match")
    except Exception as error:  # orbax and tensorstore raise many kinds, even plain Exception
        raise SpecprivError(
            f"The checkpoint {path} is damaged ({_gist(error)}). Restore it from a copy. Or delete "
            "it, and the phase.json above it if there is one, and train again."
        ) from error
    return leaves


def _gist(error: Exception) -> str:
    return str(error).partition("\n")[0][:120]


@contextlib.contextmanager
def _plain_path(folder: Path) -> Iterator[Path]:
    """The folder's absolute path, or a link to it if orbax would read it as a pattern or a URL."""
    folder = folder.resolve()
    if all(_PLAIN_NAME.fullmatch(name) for name in folder.parts[1:]):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch) / "checkpoints"
        link.symlink_to(folder, target_is_directory=True)
        yield link


@contextlib.contextmanager
def _quiet_failure() -> Iterator[None]:
    """When one read or write fails, the others in flight each log a traceback of their own."""
    with _one_at_a_time:
        level, hook = logging.root.manager.disable, sys.unraisablehook
        logging.disable(logging.ERROR)
        sys.unraisablehook = lambda _: None
        try:
            yield
        except Exception:
            time.sleep(0.5)  # lets them finish
            raise
        finally:
            logging.disable(level)
            sys.unraisablehook = hook
