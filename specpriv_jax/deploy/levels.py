"""Puts a run's dictionary into its client's encoder."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from specpriv_jax.nets.dictionary import Dictionary


def with_levels(encoder: bytes, dictionary: Dictionary) -> bytes:
    """The graph, with its output's columns followed by each concept's level."""
    model = onnx.load_model_from_string(encoder)
    graph, output = model.graph, model.graph.output[0].name

    def own(*names: str) -> list[str]:
        return [f"dictionary/{name}" for name in names]

    for node in graph.node:
        node.output[:] = [own("code")[0] if name == output else name for name in node.output]
    constants = {**dictionary._asdict(), "last": np.array([2], np.int64)}
    graph.initializer.extend(map(numpy_helper.from_array, constants.values(), own(*constants)))
    graph.node.extend(
        [
            helper.make_node("MatMul", own("code", "directions"), own("scores")),
            helper.make_node("Unsqueeze", own("scores", "last"), own("column")),
            helper.make_node("Greater", own("column", "thresholds"), own("passed")),
            helper.make_node("Cast", own("passed"), own("steps"), to=TensorProto.FLOAT),
            helper.make_node("ReduceSum", own("steps", "last"), own("levels"), keepdims=0),
            helper.make_node("Concat", own("code", "levels"), [output], axis=1),
        ]
    )
    graph.output[0].type.tensor_type.shape.dim[1].dim_value += dictionary.size
    return model.SerializeToString()
