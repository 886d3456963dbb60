"""Stores a graph's weights in few bits. onnxruntime unpacks them to float32 when it loads it."""

import numpy as np
from onnx import TensorProto

from specpriv_jax.errors import SpecprivError
from specpriv_jax.onnx_io.builder import Builder, Value, ints

BITS = (8, 9, 10, 12, 16, 32)
DEFAULT_BITS = 12


def stored(b: Builder, weights: np.ndarray, output_axis: int, bits: int) -> Value:
    """Nodes that give `weights`, rounded to even steps that each output channel has of its own.

    A weight is a signed byte plus a fraction of `bits - 8` bits, several of which share a byte.
    """
    if bits not in BITS:
        raise SpecprivError(f"Weights take {', '.join(map(str, BITS))} bits, not {bits}.")
    if bits == 32:
        return weights
    others = tuple(axis for axis in range(weights.ndim) if axis != output_axis)
    unit = np.abs(weights).max(others, keepdims=True) / 127
    fine = bits - 8
    steps = np.round(weights / np.where(unit > 0, unit, 1) * 2**fine).astype(np.int32)
    whole, fractions = np.divmod(steps, 2**fine)
    values = b("Cast", whole.astype(np.int8), to=TensorProto.FLOAT)
    if fine:
        values = b("Add", values, _fractions(b, fractions, fine))
    return b("Mul", values, unit)


def _fractions(b: Builder, numerators: np.ndarray, bits: int) -> Value:
    """`numerators / 2**bits`, as packed bytes and a table of what each byte holds."""
    shifts = np.arange(0, 8, bits)
    padded = np.pad(numerators.ravel(), (0, -numerators.size % len(shifts)))
    packed = (padded.reshape(-1, len(shifts)) @ (1 << shifts)).astype(np.uint8)
    table = (np.arange(256)[:, None] >> shifts) % 2**bits / 2**bits
    indices = b("Cast", packed, to=TensorProto.INT32)
    flat = b("Reshape", b("Gather", table.astype(np.float32), indices), ints([-1]))
    wanted = b("Slice", flat, ints([0]), ints([numerators.size]))
    return b("Reshape", wanted, ints(numerators.shape))
