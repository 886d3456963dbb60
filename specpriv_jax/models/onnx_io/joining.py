"""Joins ONNX graphs that read the same input."""

import numpy as np
import onnx
from onnx import compose, helper, numpy_helper, version_converter

from specpriv_jax.models.onnx_io.builder import opset_of


def add_projection(base: bytes, other: bytes, matrix: np.ndarray) -> bytes:
    """A graph with `other`'s input and `base`'s output name, for `base(x) + other(x) @ matrix`."""
    first, second = (onnx.load_model_from_string(graph) for graph in (base, other))
    # The result keeps `other`'s opsets and input, since a user's graph may be bound to them.
    if (opset := opset_of(second)) != opset_of(first):
        first = version_converter.convert_version(first, opset)
    given, returned = second.graph.input[0], first.graph.output[0]
    joined = compose.add_prefix(second, "other/")
    added = compose.add_prefix(first, "base/").graph
    graph = joined.graph
    nodes = [
        helper.make_node("Identity", [given.name], [graph.input[0].name]),
        helper.make_node("Identity", [given.name], [added.input[0].name]),
        *graph.node,
        *added.node,
        helper.make_node("MatMul", [graph.output[0].name, "matrix"], ["projected"]),
        helper.make_node("Add", [added.output[0].name, "projected"], [returned.name]),
    ]
    constants = [*graph.initializer, *added.initializer, numpy_helper.from_array(matrix, "matrix")]
    graph.CopyFrom(helper.make_graph(nodes, returned.name, [given], [returned], constants))
    return joined.SerializeToString()
