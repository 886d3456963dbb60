"""Every setting, with its default and its range. docs/configuration.md says what each does.

A run reads a setting that it never stored as the default here, so a new setting's default must
reproduce the behaviour from before it existed.
"""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from specpriv_jax.settings.audit import AuditConfig
from specpriv_jax.settings.data import DataConfig
from specpriv_jax.settings.fields import Count, Fraction, Positive, Range, Seed
from specpriv_jax.settings.task_model import TaskModelConfig
from specpriv_jax.settings.training import (
    AutoencoderConfig,
    IndicatorConfig,
    RuntimeConfig,
    TuningConfig,
)

MAX_TUNED_BITS = 10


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
