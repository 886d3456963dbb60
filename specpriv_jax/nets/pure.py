"""A Flax module of either kind, Linen or NNX, as pure functions of plain dictionaries.

Its `weights` are what an optimiser trains. Its `state` is all else that training changes, such as
running statistics. A module that takes an argument `train` is told whether it is being trained.
"""

import dataclasses
import inspect
from collections.abc import Hashable, Iterator
from typing import Any, Protocol

import flax.linen as nn
import jax
from flax import nnx, traverse_util

from specpriv_jax.errors import SpecprivError

Array = jax.Array
Module = nn.Module | nnx.Module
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
    if isinstance(module, nnx.Module):
        return _Nnx(module)
    raise SpecprivError(
        f"An encoder or decoder must be an instance of a Flax module, Linen or NNX, not {module!r}."
    )


def _takes(module: Any, argument: str) -> bool:
    return argument in inspect.signature(module.__call__).parameters


def _mode(module: Module, training: bool) -> dict[str, Any]:
    return {"train": training} if _takes(module, "train") else {}


@dataclasses.dataclass(frozen=True)
class _Linen:
    module: nn.Module

    def init(self, key: Array, *inputs: Array) -> tuple[Variables, Variables]:
        collections = dict(self.module.init(key, *inputs, **_mode(self.module, False)))
        weights = collections.pop("params", {})
        # What a module sows is a tuple that grows with each call, and no part of its state.
        leaves = traverse_util.flatten_dict(collections).items()
        state = {path: leaf for path, leaf in leaves if not isinstance(leaf, tuple)}
        return weights, traverse_util.unflatten_dict(state)

    def apply(
        self, weights: Variables, state: Variables, *inputs: Array, key: Array | None = None
    ) -> tuple[Any, Variables]:
        variables, mode = {**state, "params": weights}, _mode(self.module, key is not None)
        if key is None:
            return self.module.apply(variables, *inputs, **mode), state
        # Flax serves any stream that it is not given, "dropout" included, from "params".
        output, renewed = self.module.apply(
            variables, *inputs, rngs={"params": key}, mutable=list(state), **mode
        )
        return output, dict(renewed)

    def depends_on_batch(self, state: Variables) -> bool:
        return bool(state) or _takes(self.module, "train")

    def identity(self) -> Hashable:
        try:
            hash(self.module)
        except TypeError:  # a field holds an array or a list
            return id(self.module)
        return self.module


@dataclasses.dataclass(frozen=True)
class _Nnx:
    """It starts from the module's own values. Random streams are reseeded, and so never stored."""

    module: nnx.Module

    def init(self, key: Array, *inputs: Array) -> tuple[Variables, Variables]:
        return _values(self.module)

    def apply(
        self, weights: Variables, state: Variables, *inputs: Array, key: Array | None = None
    ) -> tuple[Any, Variables]:
        module: Any = nnx.clone(self.module)
        stored, options = {**weights, **state}, _mode(module, key is not None)
        for number, (name, variable) in enumerate(_variables(module)):
            if name in stored:
                variable.set_value(stored[name])
            elif isinstance(variable, nnx.RngKey) and key is not None:
                stream = jax.random.fold_in(key, number + 1)
                variable.set_value(jax.random.split(stream, variable.shape))
        if key is None:
            module.eval()
        else:
            module.train()
        if _takes(module, "rngs"):
            options["rngs"] = nnx.Rngs(0 if key is None else jax.random.fold_in(key, 0))
        output = module(*inputs, **options)
        after = _values(module)[1]
        return output, {name: after[name] for name in state}

    def depends_on_batch(self, state: Variables) -> bool:
        more = any(not isinstance(variable, nnx.Param) for _, variable in _variables(self.module))
        return more or _takes(self.module, "train") or _takes(self.module, "rngs")

    def identity(self) -> Hashable:
        # The module can be changed in place, and compiled code holds its first values.
        return id(self.module), *map(id, jax.tree.leaves(nnx.state(self.module)))


def _variables(module: nnx.Module) -> Iterator[tuple[str, nnx.Variable]]:
    for path, node in nnx.iter_graph(module):
        if isinstance(node, nnx.Variable):
            yield "/".join(map(str, path)), node


def _values(module: nnx.Module) -> tuple[Variables, Variables]:
    """An NNX module's weights and state, by path."""
    weights: Variables = {}
    state: Variables = {}
    for name, variable in _variables(module):
        if not isinstance(variable, nnx.RngState) and variable.get_value() is not None:
            (weights if isinstance(variable, nnx.Param) else state)[name] = variable.get_value()
    return weights, state
