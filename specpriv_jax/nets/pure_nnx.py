"""An NNX module as pure functions. Only a run that is given one imports this."""

import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any

import jax
from flax import nnx

from specpriv_jax.nets.pure import Variables, takes, train_argument

Array = jax.Array


@dataclasses.dataclass(frozen=True)
class PureNnx:
    """It starts from the module's own values. Random streams are reseeded, and so never stored."""

    module: nnx.Module

    def init(self, key: Array, *inputs: Array) -> tuple[Variables, Variables]:
        return _values(self.module)

    def apply(
        self, weights: Variables, state: Variables, *inputs: Array, key: Array | None = None
    ) -> tuple[Any, Variables]:
        module: Any = nnx.clone(self.module)
        stored, options = {**weights, **state}, train_argument(module, key is not None)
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
        if takes(module, "rngs"):
            options["rngs"] = nnx.Rngs(0 if key is None else jax.random.fold_in(key, 0))
        output = module(*inputs, **options)
        after = _values(module)[1]
        return output, {name: after[name] for name in state}

    def depends_on_batch(self, state: Variables) -> bool:
        more = any(not isinstance(variable, nnx.Param) for _, variable in _variables(self.module))
        return more or takes(self.module, "train") or takes(self.module, "rngs")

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
