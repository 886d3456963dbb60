"""Complex values as pairs of real tensors, and Fourier transforms as matrix products.

ONNX has no complex numbers, and few runtimes implement its DFT operator.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from specpriv_jax.models.onnx_io.builder import Builder, Tensor, Value
from specpriv_jax.models.onnx_io.primitives import MOVES, aval, direct, shape_of

# These apply to each part of a complex number alike.
_LINEAR = MOVES | {name: direct(name.title()) for name in ("add", "sub", "neg")}


class Pair(NamedTuple):
    """A complex tensor."""

    real: Value
    imag: Value


def involved(equation: JaxprEqn) -> bool:
    """Whether an equation takes or gives complex values."""
    return any(aval(var).dtype.kind == "c" for var in (*equation.invars, *equation.outvars))


def convert(b: Builder, equation: JaxprEqn, *inputs: Value | Pair) -> Value | Pair:
    """The rule for any equation that is `involved`."""
    name = equation.primitive.name
    if name in _LINEAR:
        parts = zip(*(_pair(b, x) for x in inputs), strict=True)
        return Pair(*(_LINEAR[name](b, equation, *part) for part in parts))
    if name not in _RULES:
        raise NotImplementedError
    return _RULES[name](b, equation, *inputs)


def _pair(b: Builder, x: Value | Pair) -> Pair:
    """Any value as a complex one."""
    if isinstance(x, Tensor):
        return Pair(x, b("Sub", x, x))
    return x if isinstance(x, Pair) else Pair(x.real.astype("f4"), x.imag.astype("f4"))


def _product(b: Builder, operator: str, x: Value | Pair, y: Value | Pair) -> Pair:
    """The complex product by `Mul` or `MatMul`."""
    x, y = _pair(b, x), _pair(b, y)
    return Pair(
        b("Sub", b(operator, x.real, y.real), b(operator, x.imag, y.imag)),
        b("Add", b(operator, x.real, y.imag), b(operator, x.imag, y.real)),
    )


def _divide(b: Builder, _: JaxprEqn, x: Value | Pair, y: Value | Pair) -> Pair:
    """Only by a constant."""
    if not isinstance(y, np.ndarray):
        raise NotImplementedError
    return _product(b, "Mul", x, np.asarray(1 / y))


def _magnitude(b: Builder, _: JaxprEqn, x: Pair) -> Value:
    """The absolute value."""
    return b("Sqrt", b("Add", b("Mul", x.real, x.real), b("Mul", x.imag, x.imag)))


def _fft(b: Builder, equation: JaxprEqn, x: Any) -> Value | Pair:
    """Along the last one or two axes, each by the transform of an identity matrix."""
    kind, lengths = equation.params["fft_type"], equation.params["fft_lengths"]
    if len(lengths) > 2:
        raise NotImplementedError
    transform = np.fft.ifft if kind in (lax.FftType.IFFT, lax.FftType.IRFFT) else np.fft.fft
    if kind == lax.FftType.RFFT:
        matrix = _pair(b, np.fft.rfft(np.eye(lengths[-1])))
        x = Pair(b("MatMul", x, matrix.real), b("MatMul", x, matrix.imag))
    elif kind != lax.FftType.IRFFT:
        x = _product(b, "MatMul", x, transform(np.eye(lengths[-1])))
    if len(lengths) == 2:
        x = _product(b, "MatMul", transform(np.eye(lengths[0])), x)
    if kind != lax.FftType.IRFFT:
        return x
    bins = np.eye(shape_of(equation)[-1])
    cosines = np.fft.irfft(bins, lengths[-1]).astype("f4")
    sines = np.fft.irfft(1j * bins, lengths[-1]).astype("f4")
    return b("Add", b("MatMul", x.real, cosines), b("MatMul", x.imag, sines))


_RULES: dict[str, Callable[..., Value | Pair]] = {
    "abs": _magnitude,
    "complex": lambda b, _, real, imag: Pair(real, imag),
    "conj": lambda b, _, x: Pair(x.real, b("Neg", x.imag)),
    "convert_element_type": lambda b, e, x: (
        _pair(b, x) if e.params["new_dtype"].kind == "c" else x.real
    ),
    "div": _divide,
    "fft": _fft,
    "imag": lambda b, _, x: x.imag,
    "mul": lambda b, _, x, y: _product(b, "Mul", x, y),
    "real": lambda b, _, x: x.real,
}
