"""Square convolutions of NHWC images by HWIO kernels, in the form that suits the device.

On a CPU they are one JAX primitive with three faces. A convolution relates an input, a kernel and
an output, and each of the three follows linearly from the other two. So every derivative, in
either mode and of any order, is made of the same three passes, each of which has a fast form.
"""

import functools
import itertools
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from specpriv_jax.engine.backend import compute, cpu_conv
from specpriv_jax.engine.backend.cpu_conv import LAYOUT
from specpriv_jax.engine.trees import PyTree

Role = Literal["input", "kernel", "output"]
_ROLES: tuple[Role, ...] = ("input", "kernel", "output")


def convolve(x: Array, w: Array, stride: int, pad: int) -> Array:
    """Convolves `x` (n, height, width, inputs) by `w` (side, side, inputs, outputs)."""
    return compute.mixed(native_conv if compute.native() else fast_conv, x, w, stride, pad)


def convolve_transposed(y: Array, w: Array, stride: int, pad: int) -> Array:
    """The adjoint of `convolve` with the same kernel. It enlarges `y`'s sides by `stride`."""
    product = native_conv_transpose if compute.native() else fast_conv_transpose
    return compute.mixed(product, y, w, stride, pad)


def convolve_channels(x: Array, w: Array, stride: int, pad: int) -> Array:
    """Convolves each channel of `x` by its own kernel in `w` (side, side, 1, channels)."""
    if compute.native():
        grouped = {"dimension_numbers": LAYOUT, "feature_group_count": w.shape[3]}
        window = (stride,) * 2, [(pad, pad)] * 2
        return compute.mixed(lax.conv_general_dilated, x, w, *window, **grouped)
    # XLA's grouped convolution is slow on a CPU, where it fuses these shifted products well.
    padded = jnp.pad(x, [(0, 0), (pad, pad), (pad, pad), (0, 0)])
    height, width = (length - len(w) + 1 for length in padded.shape[1:3])
    terms = (
        padded[:, i : i + height : stride, j : j + width : stride] * w[i, j][None, None]
        for i, j in itertools.product(range(len(w)), repeat=2)
    )
    return functools.reduce(jnp.add, terms)


def native_conv(x: Array, w: Array, stride: int, pad: int) -> Array:
    """`convolve` as XLA's own operation."""
    return lax.conv_general_dilated(x, w, (stride,) * 2, [(pad, pad)] * 2, dimension_numbers=LAYOUT)


def native_conv_transpose(y: Array, w: Array, stride: int, pad: int) -> Array:
    """`convolve_transposed` as XLA's own operation."""
    before = w.shape[0] - 1 - pad
    kernel = w[::-1, ::-1].swapaxes(2, 3)
    padding = [(before, stride - 1 + pad)] * 2
    return lax.conv_general_dilated(
        y, kernel, (1, 1), padding, lhs_dilation=(stride, stride), dimension_numbers=LAYOUT
    )


def fast_conv(x: Array, w: Array, stride: int, pad: int) -> Array:
    """`convolve` in the CPU's forms."""
    shape = jax.eval_shape(functools.partial(native_conv, stride=stride, pad=pad), x, w).shape
    return _solve({"input": x, "kernel": w}, shape, stride, pad)


def fast_conv_transpose(y: Array, w: Array, stride: int, pad: int) -> Array:
    """`convolve_transposed` in the CPU's forms."""
    shape = (len(y), y.shape[1] * stride, y.shape[2] * stride, w.shape[2])
    return _solve({"output": y, "kernel": w}, shape, stride, pad)


def _solve(known: dict[Role, Array], shape: tuple[int, ...], stride: int, pad: int) -> Array:
    """The role that is not among the two `known` ones, which has `shape`."""
    roles = tuple(role for role in _ROLES if role in known)
    operands = (jnp.asarray(known[role]) for role in roles)
    return _pass.bind(*operands, roles=roles, shape=tuple(shape), stride=stride, pad=pad)


def _missing(roles: tuple[Role, ...]) -> Role:
    return next(role for role in _ROLES if role not in roles)


def _compute(
    first: Array, second: Array, *, roles: tuple[Role, ...], shape: tuple, stride: int, pad: int
) -> Array:
    if _missing(roles) == "output":
        return cpu_conv.forward(first, second, stride, pad)
    if _missing(roles) == "input":
        return cpu_conv.input_gradient(second, first, stride, pad, shape[1:3])
    return cpu_conv.kernel_gradient(first, second, stride, pad, shape[0])


def _transpose(
    place: int,
    cotangent: Array,
    *operands: PyTree,
    roles: tuple[Role, ...],
    shape: tuple,
    **layout: int,
) -> Array:
    """The cotangent takes the result's role, and the operand at `place` is solved for."""
    known = {_missing(roles): cotangent, roles[1 - place]: operands[1 - place]}
    return _solve(known, operands[place].aval.shape, **layout)


def _batch(
    operands: tuple, axes: tuple, *, roles: tuple[Role, ...], shape: tuple, **layout: int
) -> tuple[Array, int]:
    """Under `vmap`, images that share a kernel join one batch. Anything else takes turns."""
    mapped = {
        place: jnp.moveaxis(operands[place], axis, 0)
        for place, axis in enumerate(axes)
        if axis is not None
    }

    def apply(own: dict[int, Array], shape: tuple = shape) -> Array:
        given = (own.get(place, operand) for place, operand in enumerate(operands))
        return _pass.bind(*given, roles=roles, shape=shape, **layout)

    if "kernel" not in roles or roles.index("kernel") in mapped:
        return lax.map(apply, mapped), 0
    ((place, images),) = mapped.items()
    joined = images.reshape(len(images) * shape[0], *images.shape[2:])
    return apply({place: joined}, (len(joined), *shape[1:])).reshape(len(images), *shape), 0


_pass = Primitive("conv_on_cpu")
_pass.def_impl(jax.jit(_compute, static_argnames=("roles", "shape", "stride", "pad")))
_pass.def_abstract_eval(lambda first, _, shape, **options: first.update(shape=shape))
mlir.register_lowering(_pass, mlir.lower_fun(_compute, multiple_results=False))
ad.defbilinear(_pass, functools.partial(_transpose, 0), functools.partial(_transpose, 1))
batching.primitive_batchers[_pass] = _batch
