"""Reads an exported folder: its manifest, and the ONNX graphs that the manifest lists."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

from specpriv_jax.client.sessions import session_of
from specpriv_jax.client.wire import HASH_BYTES, UploadFormat
from specpriv_jax.errors import SpecprivError

VERSION = 1
MANIFEST = "manifest.json"
MAX_MANIFEST_BYTES = 1_000_000
_MAX_VALUES, _MAX_RADIX, _MAX_EPSILON = 1024, 1024, 50


@dataclasses.dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: dict[str, Any]
    format: UploadFormat
    classes: tuple[str, ...]

    @classmethod
    def open(cls, folder: str | Path, side: str) -> "Bundle":
        """`side` is `client` or `server`."""
        path = Path(folder).expanduser() / MANIFEST
        if not path.is_file():
            nested = path.parent / side
            hint = f"Pass {nested}." if nested.is_dir() else "Make one with `specpriv export`."
            raise SpecprivError(f"{folder} is not a {side} bundle: it has no {MANIFEST}. {hint}")
        if path.stat().st_size > MAX_MANIFEST_BYTES:
            raise SpecprivError(f"{path} is over {MAX_MANIFEST_BYTES:,} bytes: not a manifest.")
        try:
            manifest = json.loads(path.read_bytes())
            if manifest["format_version"] != VERSION:
                raise SpecprivError(
                    f"{path} has format version {manifest['format_version']}, which this "
                    "specpriv-jax does not know. Upgrade it."
                )
            if manifest["side"] != side:
                raise SpecprivError(f"{folder} is a {manifest['side']} bundle, not a {side} one.")
            manifest["files"] = dict(manifest["files"])
            classes = tuple(map(str, manifest["classes"]))
            return cls(path.parent, manifest, _upload_format(**manifest["upload"]), classes)
        except (KeyError, TypeError, ValueError) as error:
            raise SpecprivError(f"{path} is damaged: {error!r}") from error

    def graph(self, name: str, threads: int = 0) -> Any:
        path = self.folder / name
        if not path.is_file():
            raise SpecprivError(f"{path} is missing.")
        content = path.read_bytes()
        if hashlib.sha256(content).hexdigest() != self.manifest["files"].get(name):
            raise SpecprivError(f"{path} is damaged: its checksum differs from the manifest's.")
        return session_of(content, str(path), threads)


def describe(upload: UploadFormat) -> dict[str, Any]:
    """The manifest's `upload` entry."""
    return dataclasses.asdict(upload) | {"policy_hash": upload.policy_hash.hex()}


def _upload_format(policy_hash: str, length: int, radices: Any, epsilon: Any) -> UploadFormat:
    """The caps are enforced from these values, so none is taken on trust."""
    if len(bytes.fromhex(policy_hash)) != HASH_BYTES:
        raise ValueError(f"policy_hash must be {HASH_BYTES} bytes")
    if not _whole(length, _MAX_VALUES):
        raise ValueError(f"length must be 1 to {_MAX_VALUES}")
    if radices is not None:
        radices = tuple(radices)
        if len(radices) != length or not all(_whole(radix, _MAX_RADIX) for radix in radices):
            raise ValueError(f"radices must be {length} whole numbers from 1 to {_MAX_RADIX}")
    if epsilon is not None and not (radices and 0 < epsilon <= _MAX_EPSILON):
        raise ValueError(f"epsilon needs radices, and must be above 0 and at most {_MAX_EPSILON}")
    return UploadFormat(bytes.fromhex(policy_hash), length, radices, epsilon)


def _whole(value: Any, most: int) -> bool:
    return type(value) is int and 1 <= value <= most
