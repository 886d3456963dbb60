"""FactorVAE's critic, which estimates total correlation by telling codes from shuffled codes."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from specpriv_jax.engine import devices, optimizers
from specpriv_jax.engine.optimizers import State
from specpriv_jax.nets.layers import Mlp
from specpriv_jax.paper import gan, vae

Array = jax.Array
_NETWORK = Mlp((256, 256), 1)
_OPTIMIZER = optax.adam(1e-3, b1=0.5, b2=0.9)


def init(key: Array, latent: int) -> State:
    """A critic of codes with `latent` dimensions."""
    return optimizers.start(_OPTIMIZER, _NETWORK.init(key, jnp.zeros((1, latent))))


def log_ratio(weights: Any, z: Array) -> Array:
    """Its estimate (n,) of log q(z) - sum_j log q(z_j), for codes (n, latent)."""
    logits: Any = _NETWORK.apply(weights, z)
    return logits[:, 0]


def update(critic: State, z: Array, key: Array, axis_name: str | None) -> tuple[State, Array]:
    """The critic after one update on codes (n, latent), and its loss before it."""
    shuffled = vae.permute_dimensions(key, devices.gather(z, axis_name))
    shuffled = devices.share(shuffled, axis_name)

    def loss(weights: Any) -> tuple[Array, None]:
        errors = gan.discriminator_loss(log_ratio(weights, z), log_ratio(weights, shuffled))
        return errors.mean(), None

    critic, value, _ = optimizers.descend(_OPTIMIZER, critic, loss, axis_name)
    return critic, value
