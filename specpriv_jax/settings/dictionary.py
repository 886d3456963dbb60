"""The settings of a run's dictionary of concepts."""

from dataclasses import dataclass
from typing import Annotated

from specpriv_jax.settings.fields import Count, Positive, Range, Seed, Share
from specpriv_jax.settings.training import TrainingConfig


@dataclass(frozen=True)
class DictionaryConfig(TrainingConfig):
    """A sparse autoencoder of up to `units` units, of which `share` are on for a photo."""

    learning_rate: Positive = 4e-3
    epochs: Positive = 120.0
    max_steps: Count | None = 1500
    batch_size: Annotated[int, Range(2, 65536)] = 256
    units: Annotated[int, Range(2, 2048)] = 512
    share: Share = 0.04
    seed: Seed = 0
