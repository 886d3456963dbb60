"""Checks that involve more than one setting. They all run before any training."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from specpriv_jax.common.registry import ENCODERS, PROVIDERS, RELEASES
from specpriv_jax.errors import SpecprivError, unknown
from specpriv_jax.settings.schema import Config

if TYPE_CHECKING:
    from specpriv_jax.models.encoders.base import Encoder
    from specpriv_jax.models.providers.base import Provider

_REPORT_NAMES = ("raw", "label_only", "reconstruction")
_BASELINES = ("gaussian", "laplace", "pan")
_RESERVED = re.compile(rf"({'|'.join(_REPORT_NAMES)})$|({'|'.join(_BASELINES)})(_|$)")


def fewest_bits(classes: int) -> int:
    """The bits that it takes to name one of that many classes."""
    return max(1, (classes - 1).bit_length())


def encoder_kind(config: Config) -> "type[Encoder]":
    """The kind of encoder that the settings ask for."""
    return next(kind for kind in map(ENCODERS.find, ENCODERS) if kind.claims(config))


def provider_kind(config: Config) -> "type[Provider]":
    """The kind of task model that the settings ask for."""
    return PROVIDERS.find(config.task_model.architecture, "task_model.architecture")


def check_layers(name: str, layers: Sequence[int]) -> None:
    """Refuses a list of widths that is empty or absurdly long."""
    if not 1 <= len(layers) <= 6:
        raise SpecprivError(f"{name} must list 1 to 6 layers, not {len(layers)}.")


def check_config(config: Config) -> None:
    """Refuses settings that contradict each other."""
    data = config.data
    held_back = data.test_fraction + data.validation_fraction + data.holdout_fraction
    if held_back > 0.9:
        raise SpecprivError(
            f"data.test_fraction, validation_fraction and holdout_fraction add up to "
            f"{held_back:g}; leave at least 0.1 for training."
        )
    encoder_kind(config).check(config)
    provider_kind(config).check(config.task_model)
    if config.default_release not in config.releases:
        raise unknown("default_release", config.default_release, config.releases)
    for name, release in config.releases.items():
        if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", name) or _RESERVED.match(name):
            raise SpecprivError(
                f"'{name}' cannot name a release. Use up to 64 lower-case letters, digits, '_' and "
                "'-', and not the name of a baseline in the report "
                f"({', '.join(_REPORT_NAMES + _BASELINES)})."
            )
        RELEASES.find(release.kind).check(f"releases.{name}", release, config)


def check_against_labels(config: Config, tasks: Sequence[str], classes: Mapping[str, int]) -> None:
    """Refuses settings that the data contradicts. `classes` counts every label's classes."""
    for attribute in config.audit.private:
        if attribute not in classes:
            raise unknown("attribute in audit.private", attribute, classes)
    needed = sum(fewest_bits(classes[task]) for task in tasks)
    for name, release in config.releases.items():
        if release.bits is not None and release.bits < needed:
            counted = " and ".join(f"the {classes[task]} classes of {task}" for task in tasks)
            raise SpecprivError(
                f"releases.{name}.bits={release.bits} is too few: {counted} need at least "
                f"{needed} bits."
            )
        for attribute in release.hide:
            if attribute in tasks:
                raise SpecprivError(
                    f"releases.{name}.hide names {attribute}, which is the task itself."
                )
            if attribute not in classes:
                raise unknown(f"attribute in releases.{name}.hide", attribute, classes)
