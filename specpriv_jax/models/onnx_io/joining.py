"""Joins ONNX graphs, and extends them."""

from collections.abc import Callable

import numpy as np
import onnx
from onnx import compose, helper, numpy_helper, version_converter

from specpriv_jax.models.onnx_io.builder import Builder, Tensor, opset_of

OTHER = "other/"  # starts the names of `other`'s tensors in a joined graph


def add_projection(base: bytes, other: bytes, matrix: np.ndarray) -> bytes:
    """A graph with `other`'s input and `base`'s output name, for `base(x) + other(x) @ matrix`."""
    first, second = (onnx.load_model_from_string(graph) for graph in (base, other))
    # The result keeps `other`'s opsets and input, since a user's graph may be bound to them.
    if (opset := opset_of(second)) != opset_of(first):
        first = version_converter.convert_version(first, opset)
    given, returned = second.graph.input[0], first.graph.output[0]
    joined = compose.add_prefix(second, OTHER)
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


def add_column(content: bytes, compute: Callable[[Builder], Tensor], prefix: str) -> bytes:
    """The graph, with one more column in its output. `compute` may name the graph's tensors."""
    model = onnx.load_model_from_string(content)
    graph, b = model.graph, Builder(f"{prefix}before", prefix=prefix)
    output = graph.output[0]
    for node in graph.node:
        node.output[:] = [b.input.name if name == output.name else name for name in node.output]
    nodes, constants = b.parts(b("Concat", b.input, compute(b), axis=1), output.name)
    graph.node.extend(nodes)
    graph.initializer.extend(constants)
    output.type.tensor_type.shape.dim[1].dim_value += 1
    return model.SerializeToString()
