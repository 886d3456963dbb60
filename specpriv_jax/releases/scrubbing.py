"""Moves values until they say nothing about hidden labels, fitted from arrays.

The client estimates the hidden labels, and moves its values by those beliefs: first so that every
group has one mean and one covariance, and then along the gradients of a series of attackers, each
trained afresh on what the moves before it left. That is a gradient flow of the groups towards each
other, so the values move little, and what does not tell the groups apart survives.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization
from scipy import special

from specpriv_jax.console import progress
from specpriv_jax.nets.whitening import whitening
from specpriv_jax.objectives.supervised import many_heads_error

Array = jax.Array
_BATCH = 256
_LABELLER_WIDTH, _LABELLER_STEPS, _LABELLER_DECAY = 64, 1500, 2.0
_ATTACKER_WIDTH, _ATTACKER_STEPS = 64, 300
_MOMENT_ROUNDS = 4
_STEP_SIZES = (0.0, 0.03, 0.06, 0.12, 0.25, 0.5, 1.0)


class Network(NamedTuple):
    """One hidden layer beside a linear path."""

    inner: Array  # (inputs, width)
    inner_bias: Array
    outer: Array  # (width, outputs)
    direct: Array  # (inputs, outputs)
    bias: Array

    def __call__(self, x: Array) -> Array:
        hidden = jax.nn.silu(x @ self.inner + self.inner_bias[None])
        return hidden @ self.outer + x @ self.direct + self.bias[None]

    def slope(self, x: Array, weights: Array) -> Array:
        """The gradient (n, inputs) of each row's outputs, summed with `weights` (n, outputs)."""
        before = x @ self.inner + self.inner_bias[None]
        gate = jax.nn.sigmoid(before)
        through = (weights @ self.outer.T) * gate * (1 + before * (1 - gate))
        return through @ self.inner.T + weights @ self.direct.T


class Flow(NamedTuple):
    """The fitted moves. Each array, and each of `attackers`, has a leading axis of rounds."""

    shifts: Array  # (moment rounds, hidden columns, values)
    stretches: Array  # (moment rounds, hidden columns, values, values)
    attackers: Network  # their outputs are scaled by the step that was taken

    def __call__(self, values: Array, beliefs: Array) -> Array:
        """Moves values (n, values) by centred beliefs (n, hidden columns)."""
        for shift, stretch in zip(self.shifts, self.stretches, strict=True):
            values = _matched(values, beliefs, shift, stretch)
        for parts in zip(*self.attackers, strict=True):
            values = values - Network(*parts).slope(values, beliefs)
        return values


class Scrubber(NamedTuple):
    """From codes to scrubbed values: the tasks' scores first, then the code's leading dimensions."""

    centre: Array  # (latent,)
    spread: Array
    labeller: Network  # to the log odds of the hidden columns, then of the wanted ones
    rates: Array  # (hidden columns,) the mean beliefs
    mixing: Array  # (wanted columns + latent, values): chooses and whitens
    offset: Array  # (values,)
    flow: Flow

    @property
    def width(self) -> int:
        """How many values it gives."""
        return len(self.offset)

    def __call__(self, codes: Array) -> Array:
        standard = (codes - self.centre[None]) / self.spread[None]
        hidden, wanted = jnp.split(self.labeller(standard), [len(self.rates)], axis=1)
        values = jnp.hstack([wanted, standard]) @ self.mixing + self.offset[None]
        return self.flow(values, jax.nn.sigmoid(hidden) - self.rates[None])

    def to_arrays(self) -> dict[str, Any]:
        """Its arrays, as nested dictionaries."""
        return serialization.to_state_dict(self)

    @classmethod
    def from_arrays(cls, arrays: dict[str, Any]) -> "Scrubber":
        """The inverse of `to_arrays`."""
        flow = Flow(**{**arrays["flow"], "attackers": Network(**arrays["flow"]["attackers"])})
        return cls(**{**arrays, "labeller": Network(**arrays["labeller"]), "flow": flow})


def fit(
    codes: np.ndarray, hidden: np.ndarray, wanted: np.ndarray, dims: int, rounds: int, seed: int
) -> Scrubber:
    """Fits on codes (n, latent) and two sets of label columns, of 0, 1 and -1 for unknown.

    `dims` dimensions of the code go beside the `wanted` columns' scores: those that vary most,
    and of equal ones the first.
    """
    centre, spread = codes.mean(0), codes.std(0) + 1e-6
    standard, columns = (codes - centre[None]) / spread[None], np.hstack([hidden, wanted])
    key = jax.random.key(seed)
    labeller = _train(key, standard, columns, _LABELLER_WIDTH, _LABELLER_STEPS, _LABELLER_DECAY)
    logits, scores = np.split(np.asarray(labeller(standard)), [hidden.shape[1]], axis=1)
    beliefs = special.expit(logits)
    leading = np.argsort(-(spread / spread.max()).round(1), kind="stable")[:dims]
    chosen = np.r_[: scores.shape[1], scores.shape[1] + leading]
    inputs = np.hstack([scores, standard])
    mixing = np.zeros((inputs.shape[1], len(chosen)), np.float32)
    mixing[chosen] = whitening(inputs[:, chosen] - inputs[:, chosen].mean(0)[None])
    offset, rates = -inputs.mean(0) @ mixing, beliefs.mean(0)
    flow = fit_flow(inputs @ mixing + offset[None], beliefs - rates[None], hidden, rounds, seed)
    return jax.tree.map(
        jnp.asarray, Scrubber(centre, spread, labeller, rates, mixing, offset, flow)
    )


def fit_flow(
    values: np.ndarray, beliefs: np.ndarray, columns: np.ndarray, rounds: int, seed: int
) -> Flow:
    """Fits the moves on white values (n, values), centred beliefs, and the true `columns`."""
    known = columns >= 0
    rates = (columns == 1).sum(0) / np.maximum(known.sum(0), 1)
    truth = jnp.asarray(np.where(known, columns - rates[None], 0), jnp.float32)
    # A move by the beliefs changes a group's moments only as far as the beliefs are right.
    solve = jnp.linalg.pinv(truth.T @ beliefs, rtol=1e-2) @ truth.T
    moved, shifts, stretches, attackers = jnp.asarray(values), [], [], []
    for _ in range(_MOMENT_ROUNDS):
        shift, stretch = _moment_gaps(moved, beliefs, solve)
        moved = _matched(moved, beliefs, shift, stretch)
        shifts.append(shift)
        stretches.append(stretch)
    with progress("scrubbing", rounds) as bar:
        for key in jax.random.split(jax.random.key(seed), rounds):
            attacker, moved = _round(key, moved, beliefs, columns, truth)
            attackers.append(jax.device_get(attacker))
            bar.update()
    stacked = Network(*(jnp.stack(parts) for parts in zip(*attackers, strict=True)))
    return Flow(jnp.stack(shifts), jnp.stack(stretches), stacked)


def _matched(values: Array, beliefs: Array, shift: Array, stretch: Array) -> Array:
    centred = values - beliefs @ shift
    each = (centred @ jnp.hstack(list(stretch))).reshape(len(values), len(stretch), -1)
    return centred - (beliefs[:, :, None] * each).sum(1)


@jax.jit
def _moment_gaps(values: Array, beliefs: Array, solve: Array) -> tuple[Array, Array]:
    """To first order, the shift and the stretch that leave no group's mean or covariance apart."""
    shift = solve @ values
    centred = values - beliefs @ shift
    gaps = jnp.einsum("hn,ni,nj->hij", solve, centred, centred)
    # A first-order stretch would overshoot where one group is far wider, so it is damped.
    largest = jnp.linalg.norm(gaps, 2, axis=(1, 2)) * jnp.abs(beliefs).max(0)
    return shift, gaps / (2 * jnp.maximum(1, largest))[:, None, None]


@jax.jit
def _round(
    key: Array, values: Array, beliefs: Array, columns: Array, truth: Array
) -> tuple[Network, Array]:
    """Trains an attacker, and takes the step against it that leaves its scores the least use."""
    attacker = _train(key, values, columns, _ATTACKER_WIDTH, _ATTACKER_STEPS, 0.1)
    slope = attacker.slope(values, beliefs)

    def remaining(size: Array) -> Array:
        return jnp.abs((truth * attacker(values - size * slope)).mean(0)).sum()

    sizes = jnp.array(_STEP_SIZES)
    size = sizes[jax.lax.map(remaining, sizes).argmin()]
    scaled = attacker._replace(outer=size * attacker.outer, direct=size * attacker.direct)
    return scaled, values - size * slope


@functools.partial(jax.jit, static_argnums=(3, 4))
def _train(key: Array, x: Array, columns: Array, width: int, steps: int, decay: float) -> Network:
    """A network that predicts `columns` from `x`."""
    inputs, outputs = x.shape[1], columns.shape[1]
    first_key, batch_key = jax.random.split(key)
    prior = jnp.log(((columns == 1).sum(0) + 0.5) / ((columns == 0).sum(0) + 0.5))
    network = Network(
        jax.random.normal(first_key, (inputs, width)) / np.sqrt(inputs),
        jnp.zeros(width),
        jnp.zeros((width, outputs)),
        jnp.zeros((inputs, outputs)),
        prior,
    )
    weights = Network(True, False, True, True, False)  # type: ignore[arg-type]
    rate = optax.cosine_decay_schedule(0.01, steps)
    optimizer = optax.adamw(rate, weight_decay=decay, mask=lambda _: weights)

    def step(carry: tuple[Network, optax.OptState], rows: Array) -> tuple[tuple, None]:
        network, state = carry
        gradient = jax.grad(lambda net: many_heads_error(net(x[rows]), columns[rows]).mean())(
            network
        )
        updates, state = optimizer.update(gradient, state, network)
        return (optax.apply_updates(network, updates), state), None

    batches = jax.random.randint(batch_key, (steps, _BATCH), 0, len(x))
    return jax.lax.scan(step, (network, optimizer.init(network)), batches)[0][0]
