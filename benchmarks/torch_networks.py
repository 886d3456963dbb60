"""The product's networks in PyTorch, made from the JAX networks' weights."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from specpriv_jax.paper import fourier
from specpriv_jax.settings.training import AutoencoderConfig

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Weights = dict[str, Any]


def tensor(array: Any) -> Tensor:
    return torch.tensor(np.array(array), device=DEVICE)


def arranged(x: Tensor, layout: torch.memory_format) -> Tensor:
    """From NHWC to PyTorch's order of axes, held in `layout`."""
    return x.permute(0, 3, 1, 2).contiguous(memory_format=layout)


def _filled(layer: Any, weights: Weights, order: tuple[int, ...]) -> nn.Module:
    layer.weight.data = tensor(weights["kernel"]).permute(order).contiguous()
    layer.bias = nn.Parameter(tensor(weights["bias"])) if "bias" in weights else None
    return layer


def _linear(weights: Weights) -> nn.Module:
    return _filled(nn.Linear(*weights["kernel"].shape), weights, (1, 0))


def _dense(weights: Weights, activation: Callable[[], nn.Module]) -> nn.Module:
    return nn.Sequential(_linear(weights["Dense_0"]), activation(), _linear(weights["Dense_1"]))


def _convolution(kind: Any, weights: Weights, stride: int = 2) -> nn.Module:
    side, _, wide, narrow = weights["kernel"].shape
    channels = (wide, narrow) if kind is nn.Conv2d else (narrow, wide)
    return _filled(kind(*channels, side, stride, (side - 1) // 2), weights, (3, 2, 0, 1))


class Pyramid(nn.Module):
    def __init__(self, weights: Weights, head: nn.Module) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_convolution(nn.Conv2d, weights[k]) for k in sorted(weights))
        self.head = head

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x).relu_()
        return self.head(x.permute(0, 2, 3, 1).flatten(1))


class Cnn(Pyramid):
    def __init__(self, weights: Weights) -> None:
        super().__init__(weights["Pyramid_0"], _dense(weights, nn.ReLU))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(4 * (x - 0.5)).float()


class Vae(nn.Module):
    """A convolutional autoencoder. Its `spectrum` front end keeps the band of half the side."""

    def __init__(
        self, config: AutoencoderConfig, params: Weights, layout: torch.memory_format
    ) -> None:
        super().__init__()
        encoder, decoder, statistics = (params[k] for k in ("encoder", "decoder", "front_end"))
        self.layout, self.spectral = layout, config.front_end == "spectrum"
        self.mean = arranged(tensor(statistics["mean"])[None], layout)
        self.offset = torch.logit(self.mean.clip(1e-3, 1 - 1e-3))
        self.spread = float(fourier.pixel_spread(statistics))
        if self.spectral:
            scale = np.asarray(fourier.scale(statistics, config.band, config.whitening))
            scale = np.pad(np.insert(scale, config.band, 0, axis=1), ((0, 0), (0, 0), (0, 1)))
            self.axes, self.scale = tensor(statistics["axes"]), tensor(scale)
        self.encoder = Pyramid(encoder["Pyramid_0"], _dense(encoder["Mlp_0"], nn.SiLU))
        stem = _dense(decoder["Mlp_0"], nn.SiLU)
        layers = (_convolution(nn.ConvTranspose2d, decoder[f"Upsample_{i}"]) for i in range(4))
        self.decoder = nn.ModuleList([stem, *layers])
        self.to(memory_format=layout)

    def front_end(self, images: Tensor) -> Tensor:
        if not self.spectral:
            return (images - self.mean) / self.spread
        planes = torch.einsum("nchw,cd->ndhw", images - self.mean, self.axes).float()
        spectra = torch.fft.rfft2(planes, norm="ortho") * self.scale
        return torch.fft.irfft2(spectra, norm="ortho").contiguous(memory_format=self.layout)

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_variance = self.encoder(self.front_end(images)).float().chunk(2, 1)
        return mean, log_variance.clip(-14, 6)

    def decode(self, z: Tensor) -> Tensor:
        """Logits."""
        stem, *layers = self.decoder
        x = arranged(stem(z).view(len(z), 4, 4, -1), self.layout)
        for layer in layers:
            x = layer(x.relu())
        return x + self.offset


class ResNet18(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        numbers = iter(range(20))

        def layer(stride: int) -> nn.Module:
            """The next convolution, with a normalisation that starts as Flax's does."""
            kernel = weights[f"Conv_{next(numbers)}"]
            normalisation = nn.BatchNorm2d(kernel["kernel"].shape[-1], device=DEVICE)
            return nn.Sequential(_convolution(nn.Conv2d, kernel, stride), normalisation)

        self.stem, self.blocks = layer(2), nn.ModuleList()
        for stride in (1, 1, 2, 1, 2, 1, 2, 1):
            residual = nn.Sequential(layer(stride), nn.ReLU(inplace=True), layer(1))
            shortcut = nn.Identity() if stride == 1 else layer(stride)
            self.blocks.append(nn.ModuleList([residual, shortcut]))
        self.head = _linear(weights["Dense_0"])

    def forward(self, images: Tensor) -> Tensor:
        x = functional.max_pool2d(self.stem(4 * (images - 0.5)).relu_(), 3, 2, 1)
        for residual, shortcut in self.blocks:
            x = (residual(x) + shortcut(x)).relu_()
        return self.head(x.mean((2, 3))).float()
