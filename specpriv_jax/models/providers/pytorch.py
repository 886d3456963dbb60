"""Runs a user's PyTorch module. PyTorch is never imported here: whoever has a module has it."""

import hashlib
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

Torch = Any  # a module or a tensor


def is_module(thing: object) -> bool:
    """Whether `thing` is a `torch.nn.Module`."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(thing, torch.nn.Module)


def describe(module: Torch) -> str:
    """Names a module by its class, its layers and its weights."""
    hasher = hashlib.sha256()
    for layer in module.modules():
        hasher.update(type(layer).__name__.encode())
    for name, value in module.state_dict().items():
        if hasattr(value, "detach"):
            hasher.update(name.encode() + as_numpy(value).tobytes())
    return f"{type(module).__name__}:{hasher.hexdigest()[:16]}"


def run(module: Torch, inputs: np.ndarray) -> Torch:
    """The module's scores for inputs (n, channels, height, width). Its modes are left as found."""
    torch = sys.modules["torch"]
    x = torch.from_numpy(np.array(inputs, order="C"))
    weight = next((p for p in module.parameters() if p.is_floating_point()), x)
    modes = [(layer, layer.training) for layer in module.modules()]
    module.eval()
    try:
        with torch.no_grad():
            outputs = module(x.to(weight))
    finally:
        for layer, training in modes:
            layer.training = training
    if isinstance(outputs, Mapping):  # as the transformers library's classifiers answer
        return outputs["logits"]
    return outputs[0] if isinstance(outputs, tuple | list) else outputs


def as_numpy(values: Torch) -> np.ndarray:
    """A tensor on any device, or anything that NumPy reads, as float32."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = (values.dequantize() if values.is_quantized else values).float().numpy()
    return np.asarray(values, np.float32)
