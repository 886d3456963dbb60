"""The reference step and Algorithm 1 in PyTorch, starting from the JAX networks' weights."""

import abc
import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _tensor(array: Any) -> Tensor:
    return torch.tensor(np.array(array), device=DEVICE)


def _filled(layer: Any, weights: dict[str, Any], order: tuple[int, ...]) -> nn.Module:
    layer.weight.data = _tensor(weights["kernel"]).permute(order).contiguous()
    layer.bias.data = _tensor(weights["bias"])
    return layer


def _dense(weights: dict[str, Any], activation: Callable[[], nn.Module]) -> nn.Module:
    first, second = (
        _filled(nn.Linear(*weights[name]["kernel"].shape), weights[name], (1, 0))
        for name in ("Dense_0", "Dense_1")
    )
    return nn.Sequential(first, activation(), second)


def _convolution(kind: Any, weights: dict[str, Any]) -> nn.Module:
    side, _, wide, narrow = weights["kernel"].shape
    channels = (wide, narrow) if kind is nn.Conv2d else (narrow, wide)
    return _filled(kind(*channels, side, 2, 1), weights, (3, 2, 0, 1))


class Pyramid(nn.Module):
    def __init__(self, weights: dict[str, Any], head: nn.Module) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_convolution(nn.Conv2d, weights[k]) for k in sorted(weights))
        self.head = head

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x).relu_()
        return self.head(x.permute(0, 2, 3, 1).flatten(1))


class Vae(nn.Module):
    def __init__(self, params: dict[str, Any], channels_last: bool) -> None:
        super().__init__()
        encoder, decoder, statistics = (params[k] for k in ("encoder", "decoder", "front_end"))
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        self.mean = self.arranged(_tensor(statistics["mean"])[None])
        self.offset = torch.logit(self.mean.clip(1e-3, 1 - 1e-3))
        self.spread = float(np.sqrt(np.mean(statistics["power"]) + 1e-8))
        self.encoder = Pyramid(encoder["Pyramid_0"], _dense(encoder["Mlp_0"], nn.SiLU))
        self.stem = _dense(decoder["Mlp_0"], nn.SiLU)
        layers = (_convolution(nn.ConvTranspose2d, decoder[f"Upsample_{i}"]) for i in range(4))
        self.layers = nn.ModuleList(layers)
        self.to(memory_format=self.layout)

    def arranged(self, x: Tensor) -> Tensor:
        return x.permute(0, 3, 1, 2).contiguous(memory_format=self.layout)

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_variance = self.encoder((images - self.mean) / self.spread).chunk(2, 1)
        return mean, log_variance.clip(-14, 6)

    def decode(self, z: Tensor) -> Tensor:
        x = self.arranged(self.stem(z).view(len(z), 4, 4, -1))
        for layer in self.layers:
            x = layer(x.relu())
        return x + self.offset

    def forward(self, pixels: Tensor, noise: Tensor, beta: float) -> Tensor:
        images = self.arranged(pixels) / 255
        mean, log_variance = (part.float() for part in self.encode(images))
        logits = self.decode(mean + (log_variance / 2).exp() * noise).float()
        error = functional.binary_cross_entropy_with_logits(logits, images, reduction="sum")
        kl = (mean**2 + log_variance.exp() - 1 - log_variance).sum() / 2
        return (error + beta * kl) / len(images)


class Twin(abc.ABC):
    """The images are on the device, as PyTorch likes best."""

    def __init__(self, case: Any, data: np.ndarray, batch: int, precision: str) -> None:
        self.data, self.steps, self.batch = _tensor(data), case.steps, batch
        self.autocast: Any = contextlib.nullcontext
        if precision == "bfloat16":
            self.autocast = lambda: torch.autocast(DEVICE, torch.bfloat16)
        self._batches = itertools.cycle(torch.randperm(len(data), device=DEVICE).split(batch))

    @abc.abstractmethod
    def step(self, rows: Any, noise: Tensor) -> Tensor:
        """Updates the weights, and gives the loss before that."""

    def loss_on_first_batch(self, noise: Any) -> float:
        return self.step(slice(self.batch), _tensor(noise)).item()

    def run(self) -> float:
        for rows in itertools.islice(self._batches, self.steps):
            loss = self.step(rows, torch.randn(self.batch, 128, device=DEVICE))
        return loss.item()


class ReferenceStep(Twin):
    def __init__(
        self, case: Any, data: np.ndarray, precision: str, channels_last: bool, compiled: bool
    ) -> None:
        self.config = config = case.problem.model.config
        super().__init__(case, data, config.batch_size, precision)
        model = Vae(case.state.params, channels_last)
        self.optimizer = torch.optim.RMSprop(
            model.parameters(), config.learning_rate, config.momentum, foreach=True
        )
        self.model = torch.compile(model) if compiled else model

    def step(self, rows: Any, noise: Tensor) -> Tensor:
        with self.autocast():
            loss = self.model(self.data[rows], noise, self.config.beta)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss


class AlgorithmOne(Twin):
    """As printed, so each batch is encoded anew. Only the noisy pass records gradients."""

    def __init__(self, case: Any, data: np.ndarray, precision: str, channels_last: bool) -> None:
        self.config, stack = case.problem.config, case.problem.stack
        super().__init__(case, data, self.config.batch_size, precision)
        self.vae = Vae(stack.autoencoder_params, channels_last).requires_grad_(False)
        weights = stack.classifier_params["params"]
        self.task = Pyramid(weights["Pyramid_0"], _dense(weights, nn.ReLU)).requires_grad_(False)
        self.task.to(memory_format=self.vae.layout)
        self.beta = nn.Parameter(_tensor(case.state.params))
        self.optimizer = torch.optim.Adam([self.beta], self.config.learning_rate)

    def outputs(self, z: Tensor) -> Tensor:
        logits = self.task(4 * (self.vae.decode(z).sigmoid() - 0.5)).float()
        return logits - logits.mean(1, keepdim=True)

    def step(self, rows: Any, noise: Tensor) -> Tensor:
        xi = self.config.delta * torch.tanh(self.beta**2 / 2)
        with self.autocast():
            mean, log_variance = self.vae.encode(self.vae.arranged(self.data[rows]) / 255)
            z = mean + (log_variance / 2).exp() * noise
            distance = (self.outputs(z) - self.outputs(z + xi * noise)).square().sum(1).mean()
        loss = distance - self.config.lam * xi.sum() + self.beta.norm()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.distance = distance.detach()
        return loss
