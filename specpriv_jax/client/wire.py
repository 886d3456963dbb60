"""The bytes of an upload: a version, the policy's hash, and a payload of fixed length."""

import math
import random
from dataclasses import dataclass

import numpy as np

from specpriv_jax.client.randomiser import randomise
from specpriv_jax.errors import SpecprivError

VERSION = 1
HASH_BYTES = 8
HEADER_BYTES = 1 + HASH_BYTES


@dataclass(frozen=True)
class UploadFormat:
    """The layout of one release's uploads.

    Without `radices` the payload is `length` little-endian float32 values. With them, value i is
    a whole number below `radices[i]`, and the payload is one little-endian integer of which the
    values are the digits, least significant first.
    """

    policy_hash: bytes
    length: int
    radices: tuple[int, ...] | None = None
    epsilon: float | None = None

    @property
    def count(self) -> int:
        """How many different payloads there can be."""
        return 2 ** (32 * self.length) if self.radices is None else math.prod(self.radices)

    @property
    def bits(self) -> int:
        """The most that one payload can carry."""
        return (self.count - 1).bit_length()

    @property
    def size(self) -> int:
        """The length of every upload, in bytes."""
        return HEADER_BYTES + math.ceil(self.bits / 8)

    def pack(self, values: np.ndarray, rng: random.Random | None = None) -> bytes:
        """One image's upload. With `epsilon` it is randomised; only simulations pass `rng`."""
        values = np.asarray(values)
        if values.shape != (self.length,):
            raise SpecprivError(f"Expected {self.length} values, not shape {values.shape}.")
        header = bytes([VERSION]) + self.policy_hash
        if self.radices is None:
            return header + _finite(values.astype("<f4")).tobytes()
        index = 0
        for value, radix in zip(values[::-1].tolist(), self.radices[::-1], strict=True):
            if value not in range(radix):
                raise SpecprivError(f"{value} is not one of this release's {radix} levels.")
            index = index * radix + int(value)
        if self.epsilon is not None:
            index = randomise(index, self.count, self.epsilon, rng)
        return header + index.to_bytes(self.size - HEADER_BYTES, "little")

    def unpack(self, upload: bytes) -> np.ndarray:
        """The `length` values in an upload, which must be this release's."""
        if upload and upload[0] != VERSION:
            raise SpecprivError(f"The upload has format version {upload[0]}, not {VERSION}.")
        if len(upload) >= HEADER_BYTES and upload[1:HEADER_BYTES] != self.policy_hash:
            raise SpecprivError("The upload was made under another release's policy.")
        if len(upload) != self.size:
            raise SpecprivError(f"The upload has {len(upload)} bytes, not {self.size}.")
        if self.radices is None:
            return _finite(np.frombuffer(upload[HEADER_BYTES:], "<f4"))
        index, digits = int.from_bytes(upload[HEADER_BYTES:], "little"), []
        for radix in self.radices:
            index, digit = divmod(index, radix)
            digits.append(digit)
        if index:
            raise SpecprivError("The upload's index is beyond this release's codebook.")
        return np.array(digits, np.int32)


def _finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise SpecprivError("The upload holds a value that is not finite.")
    return values
