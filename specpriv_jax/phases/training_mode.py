"""Runs a researcher's network with dropout and batch statistics, on any number of devices."""

import dataclasses
from typing import Any

import jax

from specpriv_jax.engine import devices
from specpriv_jax.nets.pure import Pure, Variables

Array = jax.Array


@dataclasses.dataclass(frozen=True)
class TrainingMode:
    """Each device runs such a network on the whole batch, and keeps its own share of the output.

    A module that knows nothing of devices then has the statistics and masks that it has on one.
    """

    key: Array
    axis_name: str | None

    def __call__(
        self, network: Pure, weights: Variables, state: Variables, *inputs: Array
    ) -> tuple[Any, Variables]:
        axis_name = self.axis_name if network.depends_on_batch(state) else None
        whole = (devices.gather(x, axis_name) for x in inputs)
        output, state = network.apply(weights, state, *whole, key=self.key)
        return jax.tree.map(lambda x: devices.share(x, axis_name), output), state
