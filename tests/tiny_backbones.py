"""Folders with tiny random networks, in the formats that Hugging Face serves."""

import json

import numpy as np
from safetensors.numpy import save_file

# By whether it is the large one: each stage's blocks, kernel, stride, excitation and hard swish.
MOBILENET_STAGES = {
    False: [(1, 3, 2, 1, 0), (2, 3, 2, 0, 0), (3, 5, 2, 1, 1), (2, 5, 1, 1, 1), (3, 5, 2, 1, 1)],
    True: [
        *[(1, 3, 1, 0, 0), (2, 3, 2, 0, 0), (3, 5, 2, 1, 0)],
        *[(4, 3, 2, 0, 1), (2, 3, 1, 1, 1), (3, 5, 2, 1, 1)],
    ],
}


def write_dinov2(folder, seed=0):
    """Patches of 14 pixels, and 32 features. Returns the source."""
    rng, width, hidden = np.random.default_rng(seed), 16, 32
    shapes = {
        "embeddings.cls_token": (1, 1, width),
        "embeddings.mask_token": (1, width),
        "embeddings.position_embeddings": (1, 26, width),
    }
    layers = {"embeddings.patch_embeddings.projection": (width, 3, 14, 14), "layernorm": (width,)}
    for block in ("encoder.layer.0", "encoder.layer.1"):
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            layers[f"{block}.attention.{name}"] = (width, width)
        layers |= {f"{block}.mlp.fc1": (hidden, width), f"{block}.mlp.fc2": (width, hidden)}
        layers |= {f"{block}.norm{i}": (width,) for i in (1, 2)}
        shapes |= {f"{block}.layer_scale{i}.lambda1": (width,) for i in (1, 2)}
    tensors = {name: rng.normal(0, 0.5, shape) for name, shape in shapes.items()}
    for name, shape in layers.items():
        tensors[f"{name}.weight"] = _weight(rng, shape)
        tensors[f"{name}.bias"] = rng.normal(0, 0.1, shape[0])
    config = {
        "model_type": "dinov2",
        "hidden_size": width,
        "mlp_ratio": 2,
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
        "image_size": 70,
        "patch_size": 14,
    }
    return write(folder, config, tensors)


def write_resnet(folder, seed=0, bottleneck=False):
    """One block in each stage, any size, and 32 features. Returns the source."""
    rng, tensors = np.random.default_rng(seed), {}

    def add(conv, norm, inputs, outputs, side):
        tensors[f"{conv}.weight"] = 2**0.5 * _weight(rng, (outputs, inputs, side, side))
        for name in ("weight", "running_var"):
            tensors[f"{norm}.{name}"] = _weight(rng, (outputs,))
        for name in ("bias", "running_mean"):
            tensors[f"{norm}.{name}"] = rng.normal(0, 0.1, outputs)

    add("conv1", "bn1", 3, 8, 7)
    for stage, (inputs, outputs) in enumerate([(8, 8), (8, 16), (16, 16), (16, 32)], start=1):
        block = f"layer{stage}.0"
        convs = [(inputs, outputs, 3), (outputs, outputs, 3)]
        if bottleneck:
            convs = [(inputs, 8, 1), (8, 8, 3), (8, outputs, 1)]
        for i, conv in enumerate(convs, start=1):
            add(f"{block}.conv{i}", f"{block}.bn{i}", *conv)
        if stage > 1:
            add(f"{block}.downsample.0", f"{block}.downsample.1", inputs, outputs, 1)
    tensors |= {"fc.weight": _weight(rng, (5, 32)), "fc.bias": np.zeros(5)}
    config = {
        "architecture": "resnet50" if bottleneck else "resnet18",
        "model_args": {"layers": [1, 1, 1, 1]},
        "pretrained_cfg": {"mean": [0.5, 0.4, 0.3], "std": [0.2, 0.25, 0.3]},
    }
    return write(folder, config, tensors)


def write_mobilenet(folder, seed=0, large=False):
    """Every block of the real network, but a few channels wide, and 32 features."""
    rng, tensors = np.random.default_rng(seed), {}
    gain = 1.3 if large else 1.5  # so that pictures' differences neither fade nor explode

    def add(conv, norm, inputs, outputs, side=1):
        tensors[f"{conv}.weight"] = gain * _weight(rng, (outputs, inputs, side, side))
        if norm is None:
            tensors[f"{conv}.bias"] = rng.normal(0, 0.1, outputs)
            return
        for name in ("weight", "running_var"):
            tensors[f"{norm}.{name}"] = _weight(rng, (outputs,))
        for name in ("bias", "running_mean"):
            tensors[f"{norm}.{name}"] = rng.normal(0, 0.1, outputs)

    add("conv_stem", "bn1", 3, 8, 3)
    width, stages = 8, MOBILENET_STAGES[large]
    for stage, (count, side, _, excites, _) in enumerate(stages):
        for index in range(count):
            at, wide, narrow = f"blocks.{stage}.{index}", 16 if stage else width, 8 + stage
            if stage:
                add(f"{at}.conv_pw", f"{at}.bn1", width, wide)
            add(f"{at}.conv_dw", f"{at}.bn{2 if stage else 1}", 1, wide, side)
            if excites:
                add(f"{at}.se.conv_reduce", None, wide, 4)
                add(f"{at}.se.conv_expand", None, 4, wide)
            add(f"{at}.conv_pw{'l' if stage else ''}", f"{at}.bn{3 if stage else 2}", wide, narrow)
            width = narrow
    add(f"blocks.{len(stages)}.0.conv", f"blocks.{len(stages)}.0.bn1", width, 24)
    add("conv_head", None, 24, 32)
    tensors |= {"classifier.weight": _weight(rng, (5, 32)), "classifier.bias": np.zeros(5)}
    config = {
        "architecture": f"mobilenetv3_{'large' if large else 'small'}_100",
        "pretrained_cfg": {"mean": [0.5, 0.4, 0.3], "std": [0.2, 0.25, 0.3]},
    }
    return write(folder, config, tensors)


def write(folder, config, tensors, dtype=np.float32):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: x.astype(dtype) for name, x in tensors.items()}, folder / "model.safetensors")
    return str(folder)


def _weight(rng, shape):
    if len(shape) == 1:
        return rng.uniform(0.5, 1.5, shape)
    return rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
