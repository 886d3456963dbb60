"""The pretrained encoders in PyTorch, on the CPU, from the same files."""

import functools
from collections.abc import Callable

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_weights

from specpriv_jax.models.pretrained import hub

Network = Callable[[torch.Tensor], torch.Tensor]
_MEAN, _STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
threads = torch.get_num_threads


@torch.inference_mode()
def run(network: Network, images: np.ndarray, batch: int) -> np.ndarray:
    """The features of uint8 NHWC `images`. The network gets them channels-last."""
    parts = torch.from_numpy(images).split(batch)
    inputs = (((part / 255 - _MEAN) / _STD).permute(0, 3, 1, 2) for part in parts)
    return torch.cat([network(x) for x in inputs]).numpy()


def dinov2(source: str) -> dict[str, Network]:
    """The model of `transformers`, with fused attention."""
    folder = hub.fetch(source, hub.WEIGHTS).parent
    model = transformers.Dinov2Model.from_pretrained(folder, attn_implementation="sdpa")
    model = model.eval().to(memory_format=torch.channels_last)

    def features(x: torch.Tensor) -> torch.Tensor:
        tokens = model(x).last_hidden_state
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], dim=1)

    return {"sdpa": features}


def resnet18(source: str) -> dict[str, Network]:
    """ResNet-18 in both memory layouts, with its batch norm folded by PyTorch."""
    weights = load_file(hub.fetch(source, hub.WEIGHTS))

    @functools.cache
    def folded(conv: str, norm: str, layout: torch.memory_format) -> tuple[torch.Tensor, ...]:
        parts = ("running_mean", "running_var", "weight", "bias")
        mean, variance, scale, shift = (weights[f"{norm}.{part}"] for part in parts)
        given = weights[f"{conv}.weight"]
        kernel, bias = fuse_conv_bn_weights(given, None, mean, variance, 1e-5, scale, shift)
        return kernel.contiguous(memory_format=layout), bias

    def features(layout: torch.memory_format, x: torch.Tensor) -> torch.Tensor:
        def layer(x: torch.Tensor, conv: str, norm: str, stride: int) -> torch.Tensor:
            kernel, bias = folded(conv, norm, layout)
            return functional.conv2d(x, kernel, bias, stride, kernel.shape[-1] // 2)

        x = layer(x.contiguous(memory_format=layout), "conv1", "bn1", 2).relu_()
        x = functional.max_pool2d(x, 3, 2, 1)
        for stage, index in np.ndindex(4, 2):
            name, stride = f"layer{stage + 1}.{index}", 2 if stage and not index else 1
            y = layer(x, f"{name}.conv1", f"{name}.bn1", stride).relu_()
            y = layer(y, f"{name}.conv2", f"{name}.bn2", 1)
            if stride == 2:
                x = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
            x = y.add_(x).relu_()
        return x.mean((2, 3))

    layouts = {"channels_last": torch.channels_last, "contiguous": torch.contiguous_format}
    return {name: functools.partial(features, layout) for name, layout in layouts.items()}
