"""Orbax checkpoints of host arrays, which open on any number of devices and in any folder."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import serialization, traverse_util

from specpriv_jax.errors import SpecprivError
from specpriv_jax.files import digest

_CHECKSUM = "checksum"


def latest_step(folder: Path) -> int | None:
    """Orbax renames a step's folder to its number only once it is complete."""
    return max((int(p.name) for p in folder.glob("*") if p.name.isdigit()), default=None)


def save(folder: Path, step: int, state: Any) -> None:
    """Saves the state, and keeps the step before it."""
    import orbax.checkpoint as ocp

    leaves = {name: np.asarray(leaf) for name, leaf in _flatten(state).items() if np.size(leaf)}
    leaves[_CHECKSUM] = _checksum(leaves)
    options = ocp.CheckpointManagerOptions(
        max_to_keep=2,
        create=False,
        enable_async_checkpointing=False,
        cleanup_tmp_directories=True,
        multiprocessing_options=_alone(),
    )
    folder.mkdir(parents=True, exist_ok=True)
    with ocp.CheckpointManager(folder.resolve(), options=options) as manager:
        if not manager.save(step, args=ocp.args.StandardSave(leaves)):
            raise SpecprivError(f"{folder} already holds step {step} or a later one.")


def load(folder: Path) -> dict[str, Any]:
    """The latest checkpoint as nested dictionaries of NumPy arrays."""
    return traverse_util.unflatten_dict(_read(folder), sep="|")


def restore(folder: Path, like: Any) -> Any:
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


def _alone() -> Any:
    """Keeps orbax from waiting for other processes: the arrays are this host's own."""
    import orbax.checkpoint as ocp

    own = jax.process_index()
    return ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})


def _flatten(state: Any) -> dict[str, Any]:
    leaves = traverse_util.flatten_dict(serialization.to_state_dict(state), sep="|")
    return {name: leaf for name, leaf in leaves.items() if leaf is not None}


def _checksum(leaves: Mapping[str, np.ndarray]) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(digest(leaves)), np.uint8)


def _read(folder: Path) -> dict[str, np.ndarray]:
    import orbax.checkpoint as ocp

    step = latest_step(folder)
    if step is None:
        raise SpecprivError(f"The checkpoint in {folder} is missing.")
    path = folder.resolve() / str(step)
    try:
        with _quiet_failure():
            handler = ocp.StandardCheckpointHandler(multiprocessing_options=_alone())
            reader = ocp.Checkpointer(handler, multiprocessing_options=_alone())
            leaves = reader.restore(path / "default")
        leaves = {name: np.asarray(leaf) for name, leaf in leaves.items()}
        if not np.array_equal(leaves.pop(_CHECKSUM), _checksum(leaves)):
            raise ValueError("its checksum does not match")
    except Exception as error:  # orbax and tensorstore raise many kinds, even plain Exception
        reason = str(error).partition("\n")[0][:120]
        raise SpecprivError(
            f"The checkpoint {path} is damaged ({reason}). Restore it from a copy. Or delete it, "
            "and the phase.json above it if there is one, and train again."
        ) from error
    return leaves


@contextlib.contextmanager
def _quiet_failure() -> Iterator[None]:
    """When one read fails, the others in flight each log a traceback of their own."""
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
