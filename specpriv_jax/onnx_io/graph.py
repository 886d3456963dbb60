"""An ONNX file as a pure, differentiable JAX function of its weights and one input."""

import contextlib
import dataclasses
import functools
import hashlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnx.inliner
from onnx import helper, numpy_helper

from specpriv_jax.client.sessions import run_session, session_of
from specpriv_jax.errors import SpecprivError
from specpriv_jax.onnx_io.operators import OPERATORS

Array = jax.Array
MAX_BYTES = 1_000_000_000
_FEWEST_WEIGHTS = 9  # smaller tensors stay constants, since they may be shapes or bounds


@dataclasses.dataclass(frozen=True)
class Graph:
    """Graphs are equal if their content is, so JAX compiles each once."""

    name: str
    model: onnx.ModelProto = dataclasses.field(compare=False, repr=False)

    @functools.cached_property
    def _tensors(self) -> dict[str, np.ndarray]:
        return {x.name: numpy_helper.to_array(x) for x in self.model.graph.initializer}

    @functools.cached_property
    def weights(self) -> dict[str, np.ndarray]:
        """Kernels are kept as HWIO, so that no call has to rearrange them."""
        return {
            name: np.ascontiguousarray(x.transpose(2, 3, 1, 0)) if x.ndim == 4 else x
            for name, x in self._tensors.items()
            if x.dtype.kind == "f" and x.size >= _FEWEST_WEIGHTS
        }

    @property
    def inputs(self) -> list[onnx.ValueInfoProto]:
        return [x for x in self.model.graph.input if x.name not in self._tensors]

    @property
    def input_shape(self) -> tuple[int | None, ...]:
        """None stands for a free axis."""
        return tuple(axis.dim_value or None for axis in self.inputs[0].type.tensor_type.shape.dim)

    def __call__(self, weights: dict[str, Array], x: Array) -> Array:
        """The first output, with a row for each image, whatever batch the graph is fixed to."""
        batch = self.input_shape[0]
        if batch is None:
            return self._evaluate(weights, x).reshape(len(x), -1)
        padded = jnp.pad(x, [(0, -len(x) % batch)] + [(0, 0)] * 3)
        groups = padded.reshape(-1, batch, *x.shape[1:])
        outputs = jax.vmap(self._evaluate, (None, 0))(weights, groups)
        return outputs.reshape(len(padded), -1)[: len(x)]

    def _evaluate(self, weights: dict[str, Array], x: Array) -> Array:
        values: dict[str, Any] = {"": None, **self._tensors, self.inputs[0].name: x}
        for name, weight in weights.items():  # XLA cancels this against the convolution's own
            values[name] = (
                jnp.transpose(weight, (3, 2, 0, 1)) if weight.ndim == 4 else jnp.asarray(weight)
            )
        for node in self.model.graph.node:
            try:
                outputs = _apply(node, [values[name] for name in node.input])
            except (IndexError, KeyError, TypeError, ValueError) as error:
                raise SpecprivError(
                    f"The task model's {node.op_type} node '{node.name}' cannot run in JAX: "
                    f"{str(error).splitlines()[0]}"
                ) from error
            values.update(zip(node.output, outputs, strict=False))
        return values[self.model.graph.output[0].name]


def read(path: Path) -> Graph:
    """Reads the file and its external weights, and checks that every operator is supported."""
    if not path.is_file():
        raise SpecprivError(f"The task model {path} does not exist.")
    _require_small(path, path.stat().st_size)
    try:
        model = onnx.load_model(path, "protobuf", load_external_data=False)
        if not model.graph.output:
            raise ValueError("it holds no graph")
    except Exception as error:  # protobuf's errors depend on its implementation
        raise SpecprivError(
            f"{path} is not an ONNX file. PyTorch's own files are pickles and are never opened; "
            "convert yours with torch.onnx.export."
        ) from error
    try:
        external = (x for x in model.graph.initializer if x.data_location == x.EXTERNAL)
        _require_small(path, 4 * sum(np.prod(x.dims, dtype=float) for x in external))
        onnx.load_external_data_for_model(model, str(path.resolve().parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise SpecprivError(f"The weights of {path} cannot be read: {error}") from error
    model = onnx.inliner.inline_local_functions(model) if model.functions else model
    graph = Graph(f"onnx:{hashlib.sha256(model.SerializeToString()).hexdigest()[:16]}", model)
    _require_supported(graph, path)
    return graph


def require_agreement(graph: Graph, x: np.ndarray) -> np.ndarray:
    """The outputs for the inputs `x`, provided that JAX and onnxruntime give the same ones."""
    with jax.default_matmul_precision("highest"):
        ours = np.asarray(jax.jit(graph)(graph.weights, x))
    theirs = run_session(session_of(graph.model.SerializeToString(), "the task model"), x)
    if not np.isfinite(theirs).all():
        raise SpecprivError("The task model's outputs are not finite. Check task_model.std.")
    gap = np.abs(ours - theirs).max() if ours.shape == theirs.shape else np.inf
    if not gap <= 1e-3 * (1 + np.abs(theirs).max()):
        raise SpecprivError(
            f"The task model's outputs in JAX differ from onnxruntime's by {gap:.3g}, so it cannot "
            "be used. Try exporting it with another opset or exporter."
        )
    return ours


def _require_small(path: Path, size: float) -> None:
    if size > MAX_BYTES:
        raise SpecprivError(f"{path} is over the limit of {MAX_BYTES // 10**6:,} MB with weights.")


def _require_supported(graph: Graph, path: Path) -> None:
    names = {
        node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        for node in graph.model.graph.node
    }
    if missing := sorted(names - OPERATORS.keys()):
        raise SpecprivError(f"{path} uses unsupported ONNX operators: {', '.join(missing)}.")
    types = [x.type.tensor_type.elem_type for x in graph.inputs]
    if types != [onnx.TensorProto.FLOAT] or len(graph.input_shape) != 4:
        found = ", ".join(map(helper.printable_value_info, graph.inputs))
        raise SpecprivError(f"{path} must take one float32 batch of images, not {found}.")


def _apply(node: onnx.NodeProto, inputs: list[Any]) -> list[Any]:
    attributes = {attribute.name: _attribute(attribute) for attribute in node.attribute}
    if node.op_type == "Split":
        attributes["num_outputs"] = len(node.output)
    # Shape arithmetic must give concrete numbers even while JAX traces.
    constant = not any(isinstance(x, jax.Array) for x in inputs)
    eagerly = jax.ensure_compile_time_eval() if constant else contextlib.nullcontext()
    with eagerly, jax.numpy_rank_promotion("allow"):
        result = OPERATORS[node.op_type](*inputs, **attributes)
    outputs = result if isinstance(result, list) else [result]
    return [np.asarray(output) for output in outputs] if constant else outputs


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value.decode() if isinstance(value, bytes) else value
