"""Optimisers from settings, and the update that every phase ends with."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from specpriv_jax.engine import devices
from specpriv_jax.settings.training import OptimizerConfig

Array = jax.Array
Metrics = dict[str, Array]


class State(NamedTuple):
    """The state of a phase that has one optimiser."""

    params: Any
    optimizer: optax.OptState


def build(config: OptimizerConfig, steps: int) -> optax.GradientTransformation:
    """`rmsprop` and `sgd` follow PyTorch's definitions, in which the paper's settings are given."""
    rate: Any = config.learning_rate
    if config.decay == "cosine":
        warmup = steps // 20
        rate = optax.warmup_cosine_decay_schedule(rate / 10, rate, warmup, steps + 1, rate / 100)
    if config.optimizer == "adam":
        return optax.adamw(rate, b1=config.momentum, weight_decay=config.weight_decay)
    if config.optimizer == "muon":
        return optax.contrib.muon(
            rate,
            beta=config.momentum,
            weight_decay=config.weight_decay,
            consistent_rms=0.2,  # so that one rate also serves the biases, which Adam updates
            muon_weight_dimension_numbers=_matrix_axes,
        )
    inner = (
        optax.rmsprop(rate, decay=config.momentum, eps=1e-8, eps_in_sqrt=False)
        if config.optimizer == "rmsprop"
        else optax.sgd(rate, momentum=config.momentum)
    )
    return optax.chain(optax.add_decayed_weights(config.weight_decay), inner)


def start(optimizer: optax.GradientTransformation, params: Any) -> State:
    """`params` with the optimiser's first state."""
    return State(params, optimizer.init(params))


def descend(
    optimizer: optax.GradientTransformation,
    state: State,
    loss: Callable[[Any], tuple[Array, Any]],
    axis_name: str | None,
) -> tuple[State, Array, Any]:
    """One update on `loss(params) -> (value, extras)`, its gradient averaged over devices."""
    (value, extras), gradients = jax.value_and_grad(loss, has_aux=True)(state.params)
    value, gradients = devices.mean((value, gradients), axis_name)
    return update(optimizer, state, gradients), value, extras


def update(optimizer: optax.GradientTransformation, state: State, gradients: Any) -> State:
    """One update by `gradients`, which are the same on all devices."""
    updates, inner = optimizer.update(gradients, state.optimizer, state.params)
    return State(optax.apply_updates(state.params, updates), inner)


def _matrix_axes(params: Any) -> Any:
    """Muon treats a kernel as a matrix from all its leading axes to its last one."""

    def axes(x: Array) -> Any:
        rank = jnp.ndim(x)
        matrix = optax.contrib.MuonDimensionNumbers(tuple(range(rank - 1)), rank - 1)
        return matrix if rank >= 2 else None

    return jax.tree.map(axes, params)
