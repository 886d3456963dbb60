"""Evaluates ONNX nodes in JAX, each with the meaning that the graph's opset gives it."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
import onnx
from onnx import helper, numpy_helper

from specpriv_jax.errors import SpecprivError
from specpriv_jax.models.onnx_io.operators import EARLIER, OPERATORS

_STANDARD = ("", "ai.onnx")


def opset_of(model: onnx.ModelProto) -> int:
    """The version of the standard operators that a model uses."""
    return max(
        (entry.version for entry in model.opset_import if entry.domain in _STANDARD), default=1
    )


def array_of(tensor: onnx.TensorProto) -> np.ndarray:
    """A stored tensor. Real numbers of any precision become float32."""
    value = numpy_helper.to_array(tensor)
    return value.astype(np.float32, copy=False) if value.dtype.kind == "f" else value


def unsupported(nodes: Iterable[onnx.NodeProto]) -> list[str]:
    """The operators of these nodes that are not written in JAX."""
    names = {
        node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}"
        for node in nodes
    }
    return sorted(names - OPERATORS.keys())


def evaluate(
    nodes: Iterable[onnx.NodeProto], given: Mapping[str, Any], opset: int
) -> dict[str, Any]:
    """Every value by its name. What depends on NumPy arrays alone is a NumPy array."""
    values = dict(given)
    for node in nodes:
        try:
            outputs = _apply(node, [values[name] if name else None for name in node.input], opset)
        except (IndexError, KeyError, TypeError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise SpecprivError(
                f"JAX cannot run its {node.op_type} node '{node.name}': {reason}"
            ) from error
        values.update(zip(node.output, outputs, strict=False))
    return values


def _apply(node: onnx.NodeProto, inputs: list[Any], opset: int) -> list[Any]:
    operator = OPERATORS[node.op_type]
    if node.op_type in EARLIER and opset < EARLIER[node.op_type].before:
        operator = EARLIER[node.op_type].operator
    attributes = {attribute.name: _attribute(attribute) for attribute in node.attribute}
    if node.op_type == "Split":
        attributes["num_outputs"] = len(node.output)
    constant = not any(isinstance(x, jax.Array) for x in inputs)
    with contextlib.ExitStack() as modes:
        modes.enter_context(jax.numpy_rank_promotion("allow"))
        if constant:  # shape arithmetic must give concrete 64-bit numbers even while JAX traces
            modes.enter_context(jax.ensure_compile_time_eval())
            modes.enter_context(jax.enable_x64(True))
        result = operator(*inputs, **attributes)
    outputs = result if isinstance(result, list) else [result]
    return [np.asarray(output) for output in outputs] if constant else outputs


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return array_of(value)
    return value.decode() if isinstance(value, bytes) else value
