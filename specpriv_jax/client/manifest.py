"""A bundle's manifest.json. The client enforces its caps from it, so nothing is taken on trust."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from specpriv_jax.client.photos import NEWEST_VERSION
from specpriv_jax.client.preprocess import Preprocessing
from specpriv_jax.client.wire import HASH_BYTES, UploadFormat
from specpriv_jax.errors import SpecprivError

VERSION = 1
MAX_BYTES = 1_000_000
_MAX_VALUES, _MAX_RADIX, _MAX_EPSILON, _MAX_SIZE = 1024, 1024, 50, 4096


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What either side needs of its manifest.

    Attributes:
      side: `client` or `server`.
      files: Each graph's SHA-256, by its file's name.
      preprocessing: Only a client has it.
    """

    side: str
    classes: tuple[str, ...]
    files: Mapping[str, str]
    upload: UploadFormat
    preprocessing: Preprocessing | None


def read(path: Path) -> Manifest:
    """Any fault in the file is one error that names it."""
    if path.stat().st_size > MAX_BYTES:
        raise SpecprivError(f"{path} is over {MAX_BYTES:,} bytes: not a manifest.")
    try:
        fields = json.loads(path.read_bytes())
        if fields["format_version"] != VERSION:
            raise SpecprivError(
                f"{path} has format version {fields['format_version']}, which this "
                "specpriv-jax does not know. Upgrade it."
            )
        return _manifest(fields)
    except KeyError as error:
        raise SpecprivError(f"{path} is damaged: it lacks {error}.") from error
    except (RecursionError, TypeError, ValueError) as error:
        raise SpecprivError(f"{path} is damaged: {error}.") from error


def _manifest(fields: Mapping[str, Any]) -> Manifest:
    side, classes, files = fields["side"], fields["classes"], fields["files"]
    _require(side in ("client", "server"), "side must be client or server")
    _require(_are_names(classes), "classes must be a list of names")
    _require(isinstance(files, dict), "files must give each graph's checksum")
    preprocessing = _preprocessing(fields["preprocessing"]) if side == "client" else None
    return Manifest(side, tuple(classes), files, _upload_format(**fields["upload"]), preprocessing)


def _upload_format(
    policy_hash: str, length: int, radices: list[int] | None, epsilon: float | None
) -> UploadFormat:
    hash_bytes = bytes.fromhex(policy_hash)
    _require(len(hash_bytes) == HASH_BYTES, f"policy_hash must be {HASH_BYTES} bytes")
    _require(_is_whole(length, _MAX_VALUES), f"length must be 1 to {_MAX_VALUES}")
    if radices is not None:
        _require(
            len(radices) == length and all(_is_whole(radix, _MAX_RADIX) for radix in radices),
            f"radices must be {length} whole numbers from 1 to {_MAX_RADIX}",
        )
    if epsilon is not None:
        _require(
            bool(radices) and _is_positive(epsilon, _MAX_EPSILON),
            f"epsilon needs radices, and must be above 0 and at most {_MAX_EPSILON}",
        )
    return UploadFormat(hash_bytes, length, tuple(radices) if radices else None, epsilon)


def _preprocessing(fields: Mapping[str, Any]) -> Preprocessing:
    given = Preprocessing(**fields)
    _require(_is_whole(given.size, _MAX_SIZE), f"size must be a whole number up to {_MAX_SIZE}")
    _require(_is_whole(given.channels, 3) and given.channels != 2, "channels must be 1 or 3")
    _require(_is_positive(given.crop, 1), "crop must be a number above 0 and at most 1")
    center = given.crop_center_y
    _require(center == 0 or _is_positive(center, 1), "crop_center_y must be a number from 0 to 1")
    _require(_is_whole(given.version, NEWEST_VERSION), f"version must be 1 to {NEWEST_VERSION}")
    white = given.white_level
    _require(white is None or _is_positive(white, 1e300), "white_level must be a number above 0")
    return given


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise ValueError(rule)


def _are_names(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(name, str) for name in value)


def _is_whole(value: object, most: int) -> bool:
    return type(value) is int and 1 <= value <= most


def _is_positive(value: object, most: float) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value <= most
