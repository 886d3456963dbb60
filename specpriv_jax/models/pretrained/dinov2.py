"""DINOv2 (Oquab et al., 2023), from weights in the format of `transformers`."""

import dataclasses
import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax import lax

from specpriv_jax.engine.backend import compute
from specpriv_jax.errors import SpecprivError
from specpriv_jax.models.onnx_io.builder import Builder, Value, ints
from specpriv_jax.models.pretrained.base import (
    IMAGENET,
    IMAGES,
    Array,
    Params,
    Scaling,
    finish_graph,
)
from specpriv_jax.models.pretrained.checkpoint import Checkpoint
from specpriv_jax.models.pretrained.rounding import stored
from specpriv_jax.nets.layers import Dense

UNUSED = ("mask_token",)
_times = functools.partial(compute.mixed, jnp.matmul)


class Block(nn.Module):
    """Attention, then an MLP. The layer scales and the scores' scale are part of the kernels."""

    heads: int
    hidden: int
    epsilon: float

    @nn.compact
    def __call__(self, x: Array) -> Array:
        count, tokens, width = x.shape
        normed = nn.LayerNorm(self.epsilon, use_fast_variance=False, name="norm1")(x)
        joined = Dense(3 * width, name="qkv")(normed).reshape(count, tokens, 3, self.heads, -1)
        query, key, value = joined.transpose(2, 0, 3, 1, 4)
        shares = jax.nn.softmax(_times(query, key.swapaxes(2, 3)))
        attended = _times(shares, value).swapaxes(1, 2).reshape(x.shape)
        x = x + Dense(width, name="mix")(attended)
        normed = nn.LayerNorm(self.epsilon, use_fast_variance=False, name="norm2")(x)
        hidden = Dense(self.hidden, name="up")(normed)
        hidden *= 0.5 + 0.5 * lax.erf(hidden * 0.5**0.5)  # `nn.gelu` takes the slower erfc
        return x + Dense(width, name="down")(hidden)


@dataclasses.dataclass(frozen=True)
class Dinov2:
    """Its features are the class token joined to the mean patch token."""

    size: int
    patch: int
    channels: int
    depth: int
    block: Block
    scaling: Scaling = IMAGENET
    has_gradients = True

    @property
    def width(self) -> int:
        return 2 * self.channels

    def features(self, params: Params, rgb: Array) -> Array:
        count, side = len(rgb), self.size // self.patch
        grid = self.scaling(rgb).reshape(count, side, self.patch, side, 3 * self.patch)
        patches = grid.swapaxes(2, 3).reshape(count, side * side, -1)
        # An empty patch stands for the class token, whose value is in the table of offsets.
        patches = jnp.pad(patches, ((0, 0), (1, 0), (0, 0)))
        x = _times(patches, params["patches"]) + params["offsets"][None]
        for block in params["blocks"]:
            x = self.block.bind({"params": block})(x)
        norm = nn.LayerNorm(self.block.epsilon, use_fast_variance=False)
        x = norm.bind({"params": params["norm"]})(x)
        return jnp.concatenate([x[:, 0], x[:, 1:].mean(1)], axis=1)

    def graph(self, params: Params, bits: int) -> onnx.ModelProto:
        b, side = Builder(IMAGES), self.size // self.patch

        def dense(x: Value, layer: Params) -> Value:
            return b("Add", b("MatMul", x, stored(b, layer["kernel"], 1, bits)), layer["bias"])

        def norm(x: Value, layer: Params) -> Value:
            epsilon = float(self.block.epsilon)
            return b("LayerNormalization", x, layer["scale"], layer["bias"], epsilon=epsilon)

        def gelu(x: Value) -> Value:
            erf = b("Erf", b("Div", x, np.array(math.sqrt(2), np.float32)))
            doubled = b("Mul", x, b("Add", erf, np.array(1, np.float32)))
            return b("Mul", doubled, np.array(0.5, np.float32))

        def attend(joined: Value) -> Value:
            heads = b("Reshape", joined, ints([0, 0, 3, self.block.heads, -1]))
            query, key, value = (b("Gather", heads, ints(part), axis=2) for part in range(3))
            scores = b("MatMul", b.transpose(query, (0, 2, 1, 3)), b.transpose(key, (0, 2, 3, 1)))
            attended = b("MatMul", b("Softmax", scores), b.transpose(value, (0, 2, 1, 3)))
            return b("Reshape", b.transpose(attended, (0, 2, 1, 3)), ints([0, 0, -1]))

        grid = b("Reshape", self.scaling.nodes(b), ints([0, side, self.patch, side, -1]))
        patches = b("Reshape", b.transpose(grid, (0, 1, 3, 2, 4)), ints([0, side * side, -1]))
        patches = b("Pad", patches, ints([0, 1, 0, 0, 0, 0]))
        x = dense(patches, {"kernel": params["patches"], "bias": params["offsets"]})
        for block in params["blocks"]:
            attended = attend(dense(norm(x, block["norm1"]), block["qkv"]))
            x = b("Add", x, dense(attended, block["mix"]))
            hidden = gelu(dense(norm(x, block["norm2"]), block["up"]))
            x = b("Add", x, dense(hidden, block["down"]))
        x = norm(x, params["norm"])
        rest = b("Slice", x, ints([1]), ints([1 + side * side]), ints([1]))
        pooled = b("Gather", x, ints(0), axis=1), b("ReduceMean", rest, ints([1]), keepdims=0)
        return finish_graph(b, b("Concat", *pooled, axis=1), self.size, self.width)


def load(checkpoint: Checkpoint, size: int) -> tuple[Dinov2, Params]:
    """The network for pictures of side `size`, and its weights."""
    checkpoint.enter("embeddings.cls_token")
    checkpoint.require("hidden_act", "gelu")
    checkpoint.require("use_swiglu_ffn", False)
    patch, channels = checkpoint.setting("patch_size", 14), checkpoint.setting("hidden_size", 768)
    if size % patch:
        below = max(size - size % patch, patch)
        raise SpecprivError(
            f"{checkpoint.name} cuts pictures into patches of {patch} pixels, so its size must be "
            f"a multiple of {patch}, such as {below} or {below + patch}, not {size}."
        )
    heads = checkpoint.setting("num_attention_heads", 12)
    if channels % heads:
        raise checkpoint.unsupported(f"{heads} heads for a hidden_size of {channels}")
    hidden = int(channels * checkpoint.setting("mlp_ratio", 4.0))
    block = Block(heads, hidden, checkpoint.setting("layer_norm_eps", 1e-6))
    network = Dinov2(size, patch, channels, checkpoint.setting("num_hidden_layers", 12), block)
    projection = "embeddings.patch_embeddings.projection"
    kernel = checkpoint.tensor(f"{projection}.weight", channels, 3, patch, patch)
    trained_side = checkpoint.setting("image_size", 224) // patch
    table = checkpoint.tensor("embeddings.position_embeddings", 1, 1 + trained_side**2, channels)[0]
    first = table[:1] + checkpoint.tensor("embeddings.cls_token", 1, 1, channels)[0]
    rest = _resized(table[1:], size // patch) + checkpoint.tensor(f"{projection}.bias", channels)
    return network, {
        "patches": kernel.transpose(2, 3, 1, 0).reshape(-1, channels),
        "offsets": np.concatenate([first, rest]),
        "blocks": [_block(checkpoint, f"encoder.layer.{i}", network) for i in range(network.depth)],
        "norm": _norm(checkpoint, "layernorm", channels),
    }


def _block(checkpoint: Checkpoint, prefix: str, network: Dinov2) -> Params:
    width, hidden = network.channels, network.block.hidden

    def dense(name: str, inputs: int, outputs: int, scale: np.ndarray | float = 1.0) -> Params:
        kernel = checkpoint.tensor(f"{prefix}.{name}.weight", outputs, inputs).T
        bias = checkpoint.tensor(f"{prefix}.{name}.bias", outputs)
        return {"kernel": np.ascontiguousarray(kernel * scale), "bias": bias * scale}

    query = dense("attention.attention.query", width, width, (network.block.heads / width) ** 0.5)
    key, value = (dense(f"attention.attention.{name}", width, width) for name in ("key", "value"))
    scales = [checkpoint.tensor(f"{prefix}.layer_scale{i}.lambda1", width) for i in (1, 2)]
    return {
        "norm1": _norm(checkpoint, f"{prefix}.norm1", width),
        "qkv": jax.tree.map(lambda *parts: np.concatenate(parts, axis=-1), query, key, value),
        "mix": dense("attention.output.dense", width, width, scales[0]),
        "norm2": _norm(checkpoint, f"{prefix}.norm2", width),
        "up": dense("mlp.fc1", width, hidden),
        "down": dense("mlp.fc2", hidden, width, scales[1]),
    }


def _norm(checkpoint: Checkpoint, name: str, width: int) -> Params:
    scale, bias = (checkpoint.tensor(f"{name}.{part}", width) for part in ("weight", "bias"))
    return {"scale": scale, "bias": bias}


def _resized(table: np.ndarray, side: int) -> np.ndarray:
    """A square grid of positions, (given², channels) to (side², channels), as PyTorch resizes it.

    That is Keys' cubic with a = -0.75 and repeated edges; `jax.image` has a = -0.5.
    """
    given = math.isqrt(len(table))
    centres = (np.arange(side) + 0.5) * given / side - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    distance = np.abs(centres[:, None] - taps)
    near = np.polyval([1.25, -2.25, 0, 1], distance)
    far = np.polyval([-0.75, 3.75, -6, 3], distance)
    sources = np.eye(given)[taps.clip(0, given - 1).astype(int)]
    weights = np.einsum("ot,oti->oi", np.where(distance <= 1, near, far), sources)
    grid = table.reshape(given, given, -1)
    resized = np.einsum("yi,xj,ijc->yxc", weights, weights, grid, optimize=True)
    return resized.reshape(side * side, -1).astype(np.float32)
