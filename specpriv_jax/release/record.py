"""A fitted release: its settings, its policy, and the format of its uploads."""

import dataclasses
from typing import Any

import jax

from specpriv_jax.client.preprocess import Preprocessing
from specpriv_jax.client.wire import HASH_BYTES, UploadFormat
from specpriv_jax.files import digest
from specpriv_jax.nets.stack import Stack
from specpriv_jax.release.indicator import IndicatorPolicy
from specpriv_jax.release.tuned import TunedPolicy
from specpriv_jax.settings.schema import ReleaseConfig

Policy = IndicatorPolicy | TunedPolicy


@dataclasses.dataclass(frozen=True)
class Release:
    name: str
    config: ReleaseConfig
    policy: Policy
    format: UploadFormat
    results: dict[str, Any]  # what fitting found, such as the carrier that was chosen


def policy_hash(
    autoencoder: str, policy: str, preprocessing: Preprocessing, epsilon: float | None
) -> str:
    """Names everything that gives an upload's bytes their meaning, from its parts' hashes."""
    parts = [autoencoder, policy, dataclasses.asdict(preprocessing), epsilon]
    return digest(parts)[: 2 * HASH_BYTES]


def protect(networks: tuple[Stack, Policy], images: jax.Array) -> jax.Array:
    return networks[1].protect(networks[0], images)
