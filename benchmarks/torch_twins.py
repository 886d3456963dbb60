"""The training steps of step_cases.py in PyTorch, each in the variants that may be its fastest.

On a GPU, PyTorch gets cuDNN's autotuning, TF32 products as JAX has them, and CUDA graphs. That
path has never been run.
"""

import abc
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from step_cases import LATENT, Case
from torch import Tensor, nn
from torch.nn import functional
from torch_networks import DEVICE, Cnn, ResNet18, Vae, arranged, tensor

Metrics = dict[str, Tensor]


class Variant(NamedTuple):
    layout: torch.memory_format = torch.channels_last
    compiled: bool = False
    graphed: bool = False


VARIANTS = {
    "default_layout": Variant(torch.contiguous_format),
    "channels_last": Variant(),
    "compiled": Variant(compiled=True),
}
if DEVICE == "cuda":
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    VARIANTS["cuda_graph"] = Variant(graphed=True)
    VARIANTS["compiled_cuda_graph"] = Variant(compiled=True, graphed=True)


class Twin(abc.ABC):
    """The images are on the device, as PyTorch likes best."""

    def __init__(self, case: Case, variant: Variant) -> None:
        self.case, self.variant, self.steps, self.data = (
            case,
            variant,
            case.steps,
            tensor(case.data),
        )
        order = torch.randperm(len(self.data), device=DEVICE)
        self._batches = itertools.cycle(order.split(case.batch_size))
        self._rows = order[: case.batch_size].clone()  # a CUDA graph reads them from one place
        self._graph: Any = None
        self.build(case.problem, case.state)

    @abc.abstractmethod
    def build(self, problem: Any, state: Any) -> None:
        """Makes the networks and optimisers from the JAX phase's."""

    @abc.abstractmethod
    def step(self, rows: Tensor, noise: Tensor) -> Metrics:
        """Updates the weights, and gives metrics that the JAX phase has under the same names."""

    def metrics_on(self, rows: np.ndarray, noise: np.ndarray) -> dict[str, float]:
        return {name: x.item() for name, x in self.step(tensor(rows), tensor(noise)).items()}

    def run(self) -> None:
        """Takes `steps` steps, and returns once they are done."""
        if self.variant.graphed and self._graph is None:
            self._graph = self._captured()
        for rows in itertools.islice(self._batches, self.steps):
            self._rows.copy_(rows)
            (self._graph.replay if self._graph else self._random_step)()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    def images(self, rows: Tensor) -> Tensor:
        return arranged(self.data[rows], self.variant.layout) / 255

    def prepared(self, forward: Callable) -> Callable:
        """A forward pass at the case's precision, compiled if the variant is."""
        mixed = self.case.loop.runtime.precision == "bfloat16"
        forward = torch.compile(forward) if self.variant.compiled else forward
        return torch.autocast(DEVICE, torch.bfloat16, mixed, cache_enabled=False)(forward)

    def optimizer(self, config: Any, weights: Any, gain: float = 1) -> torch.optim.Optimizer:
        rate, graphed = gain * config.learning_rate, self.variant.graphed
        if config.optimizer == "sgd":
            return torch.optim.SGD(weights, rate, config.momentum, fused=True)
        if config.optimizer == "adam":
            return torch.optim.Adam(weights, rate, fused=True, capturable=graphed)
        return torch.optim.RMSprop(weights, rate, config.momentum, foreach=True, capturable=graphed)

    def _random_step(self) -> None:
        self.step(self._rows, torch.randn(self.case.batch_size, LATENT, device=DEVICE))

    def _captured(self) -> Any:
        """A whole step as one CUDA graph, after the warm-up on a side stream that it needs."""
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                self._random_step()
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph):
            self._random_step()
        return graph


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> Tensor:
    """One update, with gradients for the optimiser's own weights alone."""
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()
    return loss.detach()


class VaeStep(Twin):
    """A beta-VAE or a beta-TCVAE."""

    def build(self, problem: Any, state: Any) -> None:
        self.config, self.dataset_size = problem.model.config, problem.dataset_size
        self.vae = Vae(self.config, state.params, self.variant.layout)
        self.vae_optimizer = self.optimizer(self.config, self.vae.parameters())
        self.forward = self.prepared(self.objective)

    def objective(self, images: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_variance = self.vae.encode(images)
        z = mean + (log_variance / 2).exp() * noise
        logits = self.vae.decode(z).float()
        error = functional.binary_cross_entropy_with_logits(logits, images, reduction="sum")
        kl = (mean**2 + log_variance.exp() - 1 - log_variance).sum() / 2
        if self.config.objective == "beta_vae":
            return (error + self.config.beta * kl) / len(z), z.detach()
        correlation = self.total_correlation(z, mean, log_variance)
        return (error + kl + (self.config.beta - 1) * correlation) / len(z), z.detach()

    def total_correlation(self, z: Tensor, mean: Tensor, log_variance: Tensor) -> Tensor:
        batch, total = len(z), self.dataset_size
        distance = (z[:, None] - mean).square() * (-log_variance).exp()
        log_density = -(distance + (log_variance + math.log(2 * math.pi))) / 2
        other = math.log((total - 1) / (total * (batch - 1)))
        log_weight = other - (other + math.log(total)) * torch.eye(batch, device=DEVICE)
        joint = (log_density.sum(2) + log_weight).logsumexp(1)
        return joint.sum() - (log_density + log_weight[..., None]).logsumexp(1).sum()

    def step(self, rows: Tensor, noise: Tensor) -> Metrics:
        loss, _ = self.forward(self.images(rows), noise)
        return {"loss": descend(self.vae_optimizer, loss)}


class GanStep(VaeStep):
    """The VAE's update and then the GAN's, whose two halves share one pass of the decoder."""

    def build(self, problem: Any, state: Any) -> None:
        super().build(problem, state)
        gan = self.config.gan
        judge = Cnn(state.discriminator.params["params"]).to(memory_format=self.variant.layout)
        self.judge_optimizer = self.optimizer(gan, judge.parameters())
        self.adversarial = self.optimizer(self.config, self.vae.decoder.parameters(), gan.weight)
        self.judge = self.prepared(judge.forward)
        self.decode = self.prepared(lambda z: self.vae.decode(z).sigmoid())

    def step(self, rows: Tensor, noise: Tensor) -> Metrics:
        images, softplus = self.images(rows), functional.softplus
        loss, z = self.forward(images, noise)
        metrics = {"loss": descend(self.vae_optimizer, loss)}
        fakes = self.decode(z)
        judging = softplus(-self.judge(images)) + softplus(self.judge(fakes.detach()))
        metrics["discriminator"] = descend(self.judge_optimizer, judging.mean())
        metrics["generator"] = descend(self.adversarial, softplus(-self.judge(fakes)).mean())
        return metrics


class ResNetStep(Twin):
    def build(self, problem: Any, state: Any) -> None:
        network = ResNet18(state.params["params"]).to(memory_format=self.variant.layout)
        self.network_optimizer = self.optimizer(problem.model.config, network.parameters())
        self.forward = self.prepared(network.forward)

    def step(self, rows: Tensor, noise: Tensor) -> Metrics:
        logits = self.forward(self.images(rows))
        loss = functional.cross_entropy(logits, rows % 2, label_smoothing=0.02)
        return {"loss": descend(self.network_optimizer, loss)}


class AlgorithmOne(Twin):
    """As printed, so each batch is encoded anew. Only the noisy pass records gradients."""

    def build(self, problem: Any, state: Any) -> None:
        self.config, stack, layout = problem.config, problem.stack, self.variant.layout
        self.vae = Vae(stack.autoencoder.config, stack.autoencoder_params, layout)
        self.task = Cnn(stack.classifier_params["params"]).to(memory_format=layout)
        for network in (self.vae, self.task):
            network.requires_grad_(False)
        self.beta = nn.Parameter(tensor(state.params))
        self.beta_optimizer = self.optimizer(self.config, [self.beta])
        self.forward = self.prepared(self.distance)

    def outputs(self, z: Tensor) -> Tensor:
        logits = self.task(self.vae.decode(z).sigmoid())
        return logits - logits.mean(1, keepdim=True)

    def distance(self, images: Tensor, noise: Tensor, xi: Tensor) -> Tensor:
        mean, log_variance = self.vae.encode(images)
        z = mean + (log_variance / 2).exp() * noise
        return (self.outputs(z) - self.outputs(z + xi * noise)).square().sum(1).mean()

    def step(self, rows: Tensor, noise: Tensor) -> Metrics:
        xi = self.config.delta * torch.tanh(self.beta**2 / 2)
        distance = self.forward(self.images(rows), noise, xi)
        loss = distance - self.config.lam * xi.sum() + self.beta.norm()
        return {"loss": descend(self.beta_optimizer, loss), "distance": distance.detach()}


TWINS: dict[str, type[Twin]] = {
    "reference": VaeStep,
    "indicator": AlgorithmOne,
    "tcvae_gan": GanStep,
    "resnet18": ResNetStep,
}
