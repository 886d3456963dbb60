"""The settings of the audit's attackers and baselines."""

from dataclasses import dataclass, field
from typing import Annotated

from specpriv_jax.settings.fields import Count, Positive, Range, Weight


@dataclass(frozen=True)
class PanWeights:
    """The weights of the three losses of one PAN baseline."""

    task: Weight = 0.5
    reconstruction: Weight = 0.3
    private: Weight = 0.2


@dataclass(frozen=True)
class AuditConfig:
    """docs/audit.md explains each setting."""

    encoder: str | None = None
    size: Annotated[int, Range(8, 1024)] = 112
    private: tuple[str, ...] = ()
    max_examples: Annotated[int, Range(100)] = 20000
    resamples: Annotated[int, Range(20, 5000)] = 400
    min_positives: Annotated[int, Range(2)] = 10
    cnn_steps: Count = 600
    cloak_steps: Count = 400
    pan_epochs: Positive = 2.0
    pan_width: Annotated[int, Range(2, 256)] = 8
    pan: dict[str, PanWeights] = field(
        default_factory=lambda: {"first": PanWeights(0.1, 0.7, 0.2), "second": PanWeights()}
    )
