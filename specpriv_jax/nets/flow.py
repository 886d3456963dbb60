"""A conditional autoregressive flow: it maps values to logistic noise, whatever their context.

Each value has a mixture of logistic distributions, given the context and the values before it. The
flow gives the logit of that mixture's distribution function. Where the mixtures are right, the
results are independent of the context (Rosenblatt 1952).
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_COMPONENTS, _WIDTH = 6, 192


class Flow(nn.Module):
    """Values are (n, count) and about white. The context is (n, columns), in [0, 1]."""

    @nn.compact
    def __call__(self, values: Array, context: Array) -> tuple[Array, Array]:
        """The noise (n, count), and each row's log density (n,)."""
        log_weights, centres, log_scales = self._mixtures(values, context)
        standard = (values[..., None] - centres) * jnp.exp(-log_scales)
        below, above = -_softplus(-standard), -_softplus(standard)  # log P(under), log P(over)
        noise = _log_sum(log_weights + below) - _log_sum(log_weights + above)
        return noise, _log_sum(log_weights + below + above - log_scales).sum(1)

    def _mixtures(self, values: Array, context: Array) -> tuple[Array, Array, Array]:
        """Each (n, count, components). Masks let a value's mixture see only earlier values."""
        count, columns = values.shape[1], context.shape[1]
        signs = 2 * context - 1
        products = (signs[:, :, None] * values[:, None, :]).reshape(len(values), -1)
        inputs = jnp.hstack([signs, values, products])
        # A unit's degree is how many of the values it depends on.
        input_degrees = np.r_[np.zeros(columns, int), np.tile(np.arange(1, count + 1), columns + 1)]
        hidden_degrees = np.arange(_WIDTH) * count // _WIDTH
        output_degrees = np.repeat(np.arange(count), 3 * _COMPONENTS)
        first = nn.silu(self._masked("first", inputs, input_degrees, hidden_degrees))
        second = nn.silu(self._masked("second", first, hidden_degrees, hidden_degrees))
        outputs = self._masked("last", first + second, hidden_degrees, output_degrees, zero=True)
        outputs = outputs.reshape(len(values), count, 3, _COMPONENTS)
        linear = self._masked("linear", inputs, input_degrees, np.arange(count), zero=True)
        spaced = np.linspace(-1, 1, _COMPONENTS, dtype=np.float32)[None, None]
        centres = outputs[:, :, 1] + spaced + linear[..., None]
        return nn.log_softmax(outputs[:, :, 0]), centres, jnp.clip(outputs[:, :, 2] - 1, -5, 2)

    def _masked(
        self, name: str, x: Array, before: np.ndarray, after: np.ndarray, zero: bool = False
    ) -> Array:
        """A dense layer in which no unit reads one of a higher degree."""
        start = nn.initializers.zeros if zero else nn.initializers.he_uniform()
        kernel = self.param(f"{name}_kernel", start, (len(before), len(after)))
        bias = self.param(f"{name}_bias", nn.initializers.zeros, (len(after),))
        return x @ (kernel * (before[:, None] <= after[None])) + bias[None]


def _softplus(x: Array) -> Array:
    # Spelled out, here and below, in operations that export to ONNX.
    return jnp.maximum(x, 0) + jnp.log(1 + jnp.exp(-jnp.abs(x)))


def _log_sum(x: Array) -> Array:
    largest = jax.lax.stop_gradient(x.max(-1))
    return largest + jnp.log(jnp.exp(x - largest[..., None]).sum(-1))
