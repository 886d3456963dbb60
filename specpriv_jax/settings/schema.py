"""Every setting, with its default and its range. docs/configuration.md says what each does.

A run reads a setting that it never stored as the default here, so a new setting's default must
reproduce the behaviour from before it existed.
"""

import math
from dataclasses import dataclass, field
from typing import Annotated, Literal

MAX_TUNED_BITS = 10


@dataclass(frozen=True)
class Range:
    low: float
    high: float = math.inf
    above: bool = False  # `low` itself is excluded


Count = Annotated[int, Range(1)]
Seed = Annotated[int, Range(0, 2**31 - 1)]
Width = Annotated[int, Range(1, 8192)]
Positive = Annotated[float, Range(0, above=True)]
Weight = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]
Share = Annotated[float, Range(0, 0.5, above=True)]


@dataclass(frozen=True)
class DataConfig:
    source: str = "sprites"
    size: Annotated[int, Range(28, 128)] = 32
    channels: Literal[1, 3] = 1
    crop: Annotated[float, Range(0.1, 1)] = 1.0
    crop_center_y: Fraction = 0.5
    split: Literal["auto", "random"] = "auto"
    split_seed: Seed = 0
    test_fraction: Share = 0.2
    validation_fraction: Share = 0.1
    holdout_fraction: Annotated[float, Range(0, 0.5)] = 0.05
    max_images: Annotated[int, Range(20)] | None = None


@dataclass(frozen=True)
class OptimizerConfig:
    optimizer: Literal["adam", "muon", "rmsprop", "sgd"] = "adam"
    learning_rate: Positive = 1e-3
    decay: Literal["cosine", "constant"] = "cosine"
    momentum: Annotated[float, Range(0, 0.999)] = 0.9
    weight_decay: Weight = 0.0


@dataclass(frozen=True)
class TrainingConfig(OptimizerConfig):
    epochs: Positive = 10.0
    max_steps: Count | None = None
    batch_size: Annotated[int, Range(2, 65536)] = 128

    def steps(self, examples: int) -> int:
        whole = math.ceil(self.epochs * examples / self.batch_size)
        return min(whole, self.max_steps or whole)


@dataclass(frozen=True)
class AugmentedConfig(TrainingConfig):
    shift: Annotated[int, Range(0, 16)] = 0
    flip: bool = False
    jitter: Fraction = 0.0


@dataclass(frozen=True)
class GanConfig(OptimizerConfig):
    weight: Weight = 0.0
    features: Weight = 0.0
    widths: tuple[Width, ...] = (16, 32, 64)


@dataclass(frozen=True)
class AutoencoderConfig(AugmentedConfig):
    front_end: Literal["spectrum", "pixels"] = "spectrum"
    band: Annotated[int, Range(2, 64)] = 8
    whitening: Fraction = 1.0
    encoder: Literal["dense", "conv", "hybrid"] = "dense"
    decoder: Literal["dense", "conv", "spectrum"] = "dense"
    hidden: tuple[Width, ...] = (128, 128)
    widths: tuple[Width, ...] = (32, 32, 64, 64)
    start: Literal["random", "principal"] = "random"
    rotation: Weight = 0.0
    latent: Annotated[int, Range(1, 1024)] = 10
    reconstruction: Literal["bernoulli", "pixel", "spectral"] = "bernoulli"
    noise_scale: Positive = 0.1
    spectral_exponent: Fraction = 0.75
    objective: Literal["beta_vae", "factor_vae", "beta_tcvae"] = "beta_tcvae"
    beta: Weight = 4.0
    kl_start: Weight = 1.0
    kl_end: Weight = 1.0
    kl_ramp: Fraction = 0.3
    gan: GanConfig = GanConfig()


@dataclass(frozen=True)
class TaskModelConfig(AugmentedConfig):
    architecture: Literal["cnn", "resnet18", "onnx", "function"] = "cnn"
    widths: tuple[Width, ...] = (16, 32, 64)
    # The rest describes an imported model.
    size: tuple[Annotated[int, Range(8, 1024)], ...] = ()
    crop: Annotated[float, Range(0.1, 1)] | None = None
    crop_center_y: Fraction | None = None
    stretch: bool = False
    channel_order: Literal["rgb", "bgr"] = "rgb"
    scale: Positive = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[Positive, ...] = (1.0,)
    classes: tuple[str, ...] = ()
    output: Literal["auto", "logits", "softmax", "sigmoid"] = "auto"

    @property
    def imported(self) -> bool:
        return self.architecture in ("onnx", "function")


@dataclass(frozen=True)
class IndicatorConfig(TrainingConfig):
    learning_rate: Positive = 0.05
    max_steps: Count | None = 150
    batch_size: Annotated[int, Range(2, 65536)] = 64
    lam: Positive = 2.0
    calibrate: bool = True
    delta: Positive = 1.0
    outputs: Literal["logits", "probabilities"] = "logits"
    distance: Literal["squared", "norm"] = "squared"
    shared_noise: bool = True
    start: Literal["sensitivity", "random"] = "sensitivity"
    pool: Annotated[int, Range(64)] | None = None


@dataclass(frozen=True)
class TuningConfig(AugmentedConfig):
    temperature: Positive = 2.0


@dataclass(frozen=True)
class ReleaseConfig:
    kind: Literal["indicator", "tuned"] = "indicator"
    psi: Positive | None = None
    count: Count | None = None
    ranking: Literal["indicator", "weighted"] = "indicator"
    tolerance: Fraction = 0.05
    max_dims: Count | None = None
    carrier: Literal["auto", "prior", "fitted", "sample"] = "auto"
    bits: Annotated[int, Range(1, 256)] | None = None
    epsilon: Annotated[float, Range(0, 50, above=True)] | None = None
    hide: tuple[str, ...] = ()


@dataclass(frozen=True)
class PanWeights:
    task: Weight = 0.5
    reconstruction: Weight = 0.3
    private: Weight = 0.2


@dataclass(frozen=True)
class AuditConfig:
    private: tuple[str, ...] = ()
    max_examples: Annotated[int, Range(100)] = 20000
    resamples: Annotated[int, Range(20, 5000)] = 400
    min_positives: Annotated[int, Range(2)] = 10
    cnn_steps: Count = 600
    pan_epochs: Positive = 2.0
    pan_width: Annotated[int, Range(2, 256)] = 8
    pan: dict[str, PanWeights] = field(
        default_factory=lambda: {"first": PanWeights(0.1, 0.7, 0.2), "second": PanWeights()}
    )


@dataclass(frozen=True)
class RuntimeConfig:
    checkpoint_seconds: Weight = 60.0
    steps_per_dispatch: Annotated[int, Range(1, 1000)] = 10
    precision: Literal["float32", "bfloat16"] = "float32"
    resident: Literal["auto", "always", "never"] = "auto"


@dataclass(frozen=True)
class Config:
    preset: str | None = None
    seed: Seed = 0
    task: str | None = None
    default_release: str = "indicator"
    data: DataConfig = DataConfig()
    autoencoder: AutoencoderConfig = AutoencoderConfig()
    task_model: TaskModelConfig = TaskModelConfig()
    indicator: IndicatorConfig = IndicatorConfig()
    tuning: TuningConfig = TuningConfig()
    releases: dict[str, ReleaseConfig] = field(
        default_factory=lambda: {"indicator": ReleaseConfig()}
    )
    audit: AuditConfig = field(default_factory=AuditConfig)
    runtime: RuntimeConfig = RuntimeConfig()
