"""Checks that involve more than one setting. They all run before any training."""

import math
import re
from collections.abc import Mapping

from specpriv_jax.errors import SpecprivError, unknown
from specpriv_jax.settings.schema import MAX_TUNED_BITS, Config, ReleaseConfig
from specpriv_jax.settings.task_model import TaskModelConfig

# The report uses these names for its other methods.
_RESERVED = re.compile(r"raw$|label_only$|reconstruction$|(gaussian|laplace|pan)(_|$)")
_IMPORTED_ONLY = "size crop crop_center_y stretch channel_order scale mean std classes output"


def fewest_bits(classes: int) -> int:
    return max(1, math.ceil(math.log2(classes)))


def check_config(config: Config) -> None:
    data, autoencoder = config.data, config.autoencoder
    held_back = data.test_fraction + data.validation_fraction + data.holdout_fraction
    if held_back > 0.9:
        raise SpecprivError(
            f"data.test_fraction, validation_fraction and holdout_fraction add up to "
            f"{held_back:g}; leave at least 0.1 for training."
        )
    if autoencoder.band > data.size // 2:
        raise SpecprivError(
            f"autoencoder.band must be at most half of data.size ({data.size // 2}), "
            f"not {autoencoder.band}."
        )
    if autoencoder.decoder == "spectrum" and autoencoder.reconstruction == "bernoulli":
        raise SpecprivError(
            "autoencoder.decoder=spectrum needs autoencoder.reconstruction=pixel or spectral."
        )
    if autoencoder.gan.features and not autoencoder.gan.weight:
        raise SpecprivError("autoencoder.gan.features needs autoencoder.gan.weight above 0.")
    linear_paths = (autoencoder.encoder, autoencoder.decoder) == ("hybrid", "spectrum")
    if autoencoder.start == "principal" and not linear_paths:
        raise SpecprivError(
            "autoencoder.start=principal needs autoencoder.encoder=hybrid and "
            "autoencoder.decoder=spectrum; otherwise set autoencoder.start=random."
        )
    for name, layers in {
        "autoencoder.hidden": autoencoder.hidden,
        "autoencoder.widths": autoencoder.widths,
        "autoencoder.gan.widths": autoencoder.gan.widths,
        "task_model.widths": config.task_model.widths,
    }.items():
        if not 1 <= len(layers) <= 6:
            raise SpecprivError(f"{name} must list 1 to 6 layers, not {len(layers)}.")
    _check_task_model(config.task_model)
    if config.default_release not in config.releases:
        raise unknown("default_release", config.default_release, config.releases)
    for name, release in config.releases.items():
        _check_release(name, release, autoencoder.latent)


def check_against_labels(config: Config, task: str, classes: Mapping[str, int]) -> None:
    """`classes` gives the number of classes of every label in the data."""
    if task not in classes:
        raise unknown("task", task, classes)
    for attribute in config.audit.private:
        if attribute not in classes:
            raise unknown("attribute in audit.private", attribute, classes)
    needed = fewest_bits(classes[task])
    for name, release in config.releases.items():
        limit = MAX_TUNED_BITS if release.kind == "tuned" else None
        if (release.bits or limit or needed) < needed:
            raise SpecprivError(
                f"releases.{name}.bits={release.bits or limit} is too few: the "
                f"{classes[task]} classes of {task} need at least {needed} bits."
            )
        for attribute in release.hide:
            if attribute == task:
                raise SpecprivError(f"releases.{name}.hide names {task}, which is the task itself.")
            if attribute not in classes:
                raise unknown(f"attribute in releases.{name}.hide", attribute, classes)


def _check_task_model(model: TaskModelConfig) -> None:
    if len(model.size) > 2:
        raise SpecprivError("task_model.size must be one number, or a height and a width.")
    for setting in () if model.imported else _IMPORTED_ONLY.split():
        if getattr(model, setting) != getattr(TaskModelConfig, setting):
            raise SpecprivError(f"task_model.{setting} applies only with --task-model.")


def _check_release(name: str, release: ReleaseConfig, latent: int) -> None:
    key = f"releases.{name}"
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", name) or _RESERVED.match(name):
        raise SpecprivError(
            f"'{name}' cannot name a release. Use up to 64 lower-case letters, digits, '_' and "
            "'-', and not the name of a baseline in the report (raw, label_only, reconstruction, "
            "gaussian, laplace, pan)."
        )
    if release.kind == "tuned":
        for setting in ("psi", "count", "max_dims", "ranking", "tolerance", "carrier"):
            if getattr(release, setting) != getattr(ReleaseConfig, setting):
                raise SpecprivError(f"{key}.{setting} applies only to kind=indicator.")
        if (release.bits or 0) > MAX_TUNED_BITS:
            raise SpecprivError(f"{key}.bits must be at most {MAX_TUNED_BITS} for kind=tuned.")
        return
    if release.hide:
        raise SpecprivError(f"{key}.hide needs {key}.kind=tuned.")
    if release.epsilon is not None and release.bits is None:
        raise SpecprivError(f"{key}.epsilon needs {key}.bits: only a finite upload is randomised.")
    if release.psi is not None and release.count is not None:
        raise SpecprivError(f"{key} sets both psi and count; set one of them to null.")
    if (release.count or 0) > latent:
        raise SpecprivError(f"{key}.count={release.count} exceeds autoencoder.latent={latent}.")
    if release.bits is not None and (release.count or 0) > release.bits:
        raise SpecprivError(f"{key}.bits must give each of the {release.count} dimensions a bit.")
