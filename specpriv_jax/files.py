"""Writing files whole or not at all, and naming content by its hash."""

import hashlib
import json
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from specpriv_jax.errors import SpecprivError


def cache_dir() -> Path:
    return Path(os.environ.get("SPECPRIV_CACHE") or platformdirs.user_cache_dir("specpriv"))


def write_bytes(path: Path, content: bytes) -> None:
    """Replaces `path` atomically, so a killed process leaves the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}.tmp")
    with scratch.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    scratch.replace(path)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=1, allow_nan=False) + "\n").encode())


def read_json(path: Path, *required: str) -> dict[str, Any]:
    """Reads a JSON object that must hold the `required` keys."""
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise SpecprivError(f"{path} is damaged: {error}") from error
    if not isinstance(value, dict) or not all(key in value for key in required):
        raise SpecprivError(f"{path} is damaged: expected an object with {', '.join(required)}.")
    return value


def digest(value: Any) -> str:
    """A SHA-256 in hex of nested mappings whose leaves are arrays or JSON values."""
    hasher = hashlib.sha256()
    if isinstance(value, Mapping):
        for key in sorted(value):
            hasher.update(f"{key}={digest(value[key])};".encode())
    elif hasattr(value, "dtype"):
        array = np.asarray(value)
        hasher.update(f"{array.dtype.name}{array.shape}".encode())
        hasher.update(array.tobytes())
    else:
        hasher.update(json.dumps(value, sort_keys=True).encode())
    return hasher.hexdigest()
