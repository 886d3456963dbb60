"""`specpriv_jax.configure`."""

from collections.abc import Mapping
from pathlib import Path

from specpriv_jax.pipeline.resolving import resolve
from specpriv_jax.settings.parse import merge
from specpriv_jax.settings.schema import Config
from specpriv_jax.settings.sources import nest, read_explicit


def configure(
    preset: str | Path | Mapping[str, object], overrides: Mapping[str, object] | None = None
) -> Config:
    """The checked settings that `train` would use, as `run.config` gives them, with no run.

    `preset` may also be a YAML file or a mapping. `overrides` holds settings by dotted key.
    """
    return resolve(merge(read_explicit(preset), nest(overrides or {})), None)
