"""The networks in float64 NumPy, straight from their files, as PyTorch's modules define them."""

import json
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load_file
from scipy import special
from tiny_backbones import MOBILENET_STAGES


def dinov2(source, images):
    """Only at the size that the position table was made for."""
    config, w = _read(source)
    x = _normalised(images, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    name = "embeddings.patch_embeddings.projection"
    x = conv(x, w[f"{name}.weight"], 14, 0).reshape(len(x), -1, (x.shape[2] // 14) ** 2)
    x = x.swapaxes(1, 2) + w[f"{name}.bias"]
    x = np.concatenate([w["embeddings.cls_token"].repeat(len(x), 0), x], axis=1)
    x = x + w["embeddings.position_embeddings"]

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    for index in range(config["num_hidden_layers"]):
        at = f"encoder.layer.{index}"
        parts = [
            linear(norm(x, f"{at}.norm1"), f"{at}.attention.attention.{name}")
            for name in ("query", "key", "value")
        ]
        heads = zip(*(np.split(p, config["num_attention_heads"], -1) for p in parts), strict=True)
        y = [special.softmax(q @ k.mT / q.shape[-1] ** 0.5, axis=-1) @ v for q, k, v in heads]
        y = linear(np.concatenate(y, axis=-1), f"{at}.attention.output.dense")
        x = x + y * w[f"{at}.layer_scale1.lambda1"]
        y = linear(norm(x, f"{at}.norm2"), f"{at}.mlp.fc1")
        x = x + linear(y * special.ndtr(y), f"{at}.mlp.fc2") * w[f"{at}.layer_scale2.lambda1"]
    x = norm(x, "layernorm")
    return np.concatenate([x[:, 0], x[:, 1:].mean(1)], axis=1)


def resnet(source, images):
    """With one block in each stage."""
    config, w = _read(source)

    def layer(x, name, norm, stride=1):
        kernel = w[f"{name}.weight"]
        x = conv(x, kernel, stride, kernel.shape[-1] // 2).transpose(0, 2, 3, 1)
        x = (x - w[f"{norm}.running_mean"]) / np.sqrt(w[f"{norm}.running_var"] + 1e-5)
        return (x * w[f"{norm}.weight"] + w[f"{norm}.bias"]).transpose(0, 3, 1, 2)

    x = layer(_normalised(images, **config["pretrained_cfg"]), "conv1", "bn1", 2).clip(0)
    x = _windows(x, 3, 2, 1).max((4, 5))
    for stage, stride in enumerate((1, 2, 2, 2), start=1):
        at, basic = f"layer{stage}.0", config["architecture"] == "resnet18"
        y = layer(x, f"{at}.conv1", f"{at}.bn1", stride if basic else 1).clip(0)
        y = layer(y, f"{at}.conv2", f"{at}.bn2", 1 if basic else stride)
        y = y if basic else layer(y.clip(0), f"{at}.conv3", f"{at}.bn3")
        x = x if stage == 1 else layer(x, f"{at}.downsample.0", f"{at}.downsample.1", stride)
        x = (x + y).clip(0)
    return x.mean((2, 3))


def mobilenet(source, images):
    config, w = _read(source)

    def layer(x, name, norm=None, stride=1):
        kernel = w[f"{name}.weight"]
        if name.endswith("dw"):
            kernel = kernel * np.eye(len(kernel))[..., None, None]
        x = conv(x, kernel, stride, kernel.shape[-1] // 2).transpose(0, 2, 3, 1)
        if norm is None:
            return (x + w[f"{name}.bias"]).transpose(0, 3, 1, 2)
        x = (x - w[f"{norm}.running_mean"]) / np.sqrt(w[f"{norm}.running_var"] + 1e-5)
        return (x * w[f"{norm}.weight"] + w[f"{norm}.bias"]).transpose(0, 3, 1, 2)

    def activate(x, hard=True):
        return x * (x + 3).clip(0, 6) / 6 if hard else x.clip(0)

    x = activate(layer(_normalised(images, **config["pretrained_cfg"]), "conv_stem", "bn1", 2))
    stages = MOBILENET_STAGES["large" in config["architecture"]]
    for stage, (count, _, stride, excites, hard) in enumerate(stages):
        for index in range(count):
            at = f"blocks.{stage}.{index}"
            y = activate(layer(x, f"{at}.conv_pw", f"{at}.bn1"), hard) if stage else x
            y = layer(y, f"{at}.conv_dw", f"{at}.bn{2 if stage else 1}", 1 if index else stride)
            y = activate(y, hard)
            if excites:
                summary = layer(y.mean((2, 3), keepdims=True), f"{at}.se.conv_reduce").clip(0)
                y = y * (layer(summary, f"{at}.se.conv_expand") + 3).clip(0, 6) / 6
            y = layer(y, f"{at}.conv_pw{'l' if stage else ''}", f"{at}.bn{3 if stage else 2}")
            x = x + y if x.shape == y.shape else y
    x = activate(layer(x, f"blocks.{len(stages)}.0.conv", f"blocks.{len(stages)}.0.bn1"))
    return activate(layer(x.mean((2, 3), keepdims=True), "conv_head"))[:, :, 0, 0]


def _read(source):
    config = json.loads(Path(source, "config.json").read_text())
    return config, load_file(Path(source, "model.safetensors"))


def _normalised(images, mean, std):
    return ((images / 255 - mean) / std).transpose(0, 3, 1, 2)


def _windows(x, side, stride, pad):
    x = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    return sliding_window_view(x, (side, side), axis=(2, 3))[:, :, ::stride, ::stride]


def conv(x, kernel, stride, pad):
    return np.einsum("nihwyx,oiyx->nohw", _windows(x, kernel.shape[-1], stride, pad), kernel)
