"""A Flax module of either kind, Linen or NNX, as pure functions of plain dictionaries.

Its `weights` are what an optimiser trains. Its `state` is all else that training changes, such as
running statistics. A module that takes an argument `train` is told whether it is being trained.
"""

import dataclasses
import inspect
import sys
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, Protocol, Union

import flax.linen as nn
import jax
from flax import traverse_util

from specpriv_jax.errors import SpecprivError

if TYPE_CHECKING:
    from flax import nnx

Array = jax.Array
Module = Union[nn.Module, "nnx.Module"]
Variables = dict[str, Any]


class Pure(Protocol):
    def init(self, key: Array, *inputs: Array) -> tuple[Variables, Variables]:
        """The first weights and state."""

    def apply(
        self, weights: Variables, state: Variables, *inputs: Array, key: Array | None = None
    ) -> tuple[Any, Variables]:
        """The module's output and next state. It is in training if it is given a `key`."""

    def depends_on_batch(self, state: Variables) -> bool:
        """Whether, in training, an example's output may depend on its neighbours or its place."""

    def identity(self) -> Hashable:
        """Equal for two modules only if code compiled for one serves the other."""


def pure(module: Module) -> Pure:
    """The module's functions. They never change the module itself."""
    if isinstance(module, nn.Module):
        return _Linen(module)
    if is_nnx(module, "Module"):
        from specpriv_jax.nets.pure_nnx import PureNnx

        return PureNnx(module)
    raise SpecprivError(
        f"An encoder or decoder must be an instance of a Flax module, Linen or NNX, not {module!r}."
    )


def is_nnx(thing: object, kind: str) -> bool:
    """Whether `thing` is of the NNX class named `kind`.

    NNX is never imported for this, since it can fail to import under a JAX that Linen works with.
    """
    library = sys.modules.get("flax.nnx")
    return library is not None and isinstance(thing, getattr(library, kind))


def takes(module: Any, argument: str) -> bool:
    """Whether the module's `__call__` has an argument of that name."""
    return argument in inspect.signature(module.__call__).parameters


def train_argument(module: Module, training: bool) -> dict[str, Any]:
    """The keyword that tells a module whether it is being trained, if it takes one."""
    return {"train": training} if takes(module, "train") else {}


@dataclasses.dataclass(frozen=True)
class _Linen:
    module: nn.Module

    def init(self, key: Array, *inputs: Array) -> tuple[Variables, Variables]:
        collections = dict(self.module.init(key, *inputs, **train_argument(self.module, False)))
        weights = collections.pop("params", {})
        # What a module sows is a tuple that grows with each call, and no part of its state.
        leaves = traverse_util.flatten_dict(collections).items()
        state = {path: leaf for path, leaf in leaves if not isinstance(leaf, tuple)}
        return weights, traverse_util.unflatten_dict(state)

    def apply(
        self, weights: Variables, state: Variables, *inputs: Array, key: Array | None = None
    ) -> tuple[Any, Variables]:
        variables = {**state, "params": weights}
        mode = train_argument(self.module, key is not None)
        if key is None:
            return self.module.apply(variables, *inputs, **mode), state
        # Flax serves any stream that it is not given, "dropout" included, from "params".
        output, renewed = self.module.apply(
            variables, *inputs, rngs={"params": key}, mutable=list(state), **mode
        )
        return output, dict(renewed)

    def depends_on_batch(self, state: Variables) -> bool:
        return bool(state) or takes(self.module, "train")

    def identity(self) -> Hashable:
        try:
            hash(self.module)
        except TypeError:  # a field holds an array or a list
            return id(self.module)
        return self.module
