"""Reads an exported folder: its manifest, and the ONNX graphs that the manifest lists."""

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

from specpriv_jax.client import manifest as manifests
from specpriv_jax.client.sessions import Session, session_of
from specpriv_jax.client.wire import UploadFormat
from specpriv_jax.errors import SpecprivError

MANIFEST = "manifest.json"


@dataclasses.dataclass(frozen=True)
class Bundle:
    """One side of an export."""

    folder: Path
    manifest: manifests.Manifest

    @classmethod
    def open(cls, folder: str | Path, side: str) -> "Bundle":
        """`side` is `client` or `server`."""
        path = Path(folder).expanduser() / MANIFEST
        if not path.is_file():
            nested = path.parent / side
            hint = f"Pass {nested}." if nested.is_dir() else "Make one with `specpriv export`."
            raise SpecprivError(f"{folder} is not a {side} bundle: it has no {MANIFEST}. {hint}")
        manifest = manifests.read(path)
        if manifest.side != side:
            raise SpecprivError(f"{folder} is a {manifest.side} bundle, not a {side} one.")
        return cls(path.parent, manifest)

    @property
    def format(self) -> UploadFormat:
        """The layout of its uploads."""
        return self.manifest.upload

    def graph(self, name: str, threads: int = 0) -> Session:
        """Loads one of the graphs."""
        return session_of(self.read(name), str(self.folder / name), threads)

    def read(self, name: str) -> bytes:
        """One of the files, if it has the manifest's checksum."""
        path = self.folder / name
        if not path.is_file():
            raise SpecprivError(f"{path} is missing.")
        content = path.read_bytes()
        if hashlib.sha256(content).hexdigest() != self.manifest.files.get(name):
            raise SpecprivError(f"{path} is damaged: its checksum is not the one in {MANIFEST}.")
        return content


def describe(upload: UploadFormat) -> dict[str, Any]:
    """The manifest's `upload` entry."""
    return dataclasses.asdict(upload) | {"policy_hash": upload.policy_hash.hex()}
