"""How the settings of a request depart from those that a run or a stage has stored."""

from collections.abc import Iterable, Mapping

from specpriv_jax.engine.records import Settings
from specpriv_jax.engine.stage import StageFolder
from specpriv_jax.nets import probing
from specpriv_jax.pipeline.checks import parse_config
from specpriv_jax.settings.parse import flatten, to_plain
from specpriv_jax.settings.schema import Config
from specpriv_jax.settings.sources import nest
from specpriv_jax.settings.task_model import TRANSPORT_KEYS

# These say where something is or how to reach it. Its content is compared by a hash.
_WHEREABOUTS = {"data.source", "encoder.source", "task_model.source", *TRANSPORT_KEYS}


def sections_of(config: Config, names: Iterable[str]) -> Settings:
    """The sections of `config` that have these dotted names, as records hold them."""
    chosen = {}
    for name in names:
        value = to_plain(config)
        for part in name.split("."):
            value = value[part]
        chosen[name] = value
    return nest(chosen)


def differences(stored: Settings, config: Config) -> list[str]:
    """Each stored setting that `config` changes, in words."""
    sections = {key: value for key, value in stored.items() if key != "custom"}
    complete = to_plain(parse_config(sections))
    before, now = flatten({key: complete[key] for key in sections}), flatten(to_plain(config))
    found = [
        f"{key}={now[key]} (trained with {value})"
        for key, value in before.items()
        if key in now and now[key] != value and key not in _WHEREABOUTS
    ]
    groups, wanted = complete["task_model"]["groups"], config.task_model.groups
    if "task_model" in sections and groups.keys() != wanted.keys():
        found.append(f"task_model.groups={wanted} (trained with {groups})")
    return found


def custom_differences(stage: StageFolder, custom: Mapping[str, str]) -> list[str]:
    """Each piece of the user's own code or weights that is not what the stage was built with."""
    found = probing.changed(stage.custom, custom)
    named = [key for key in found if not key.endswith(probing.ENDING)]
    return [
        f"{key}={custom[key]} (trained with {stage.custom.get(key, 'the built-in one')})"
        for key in named
    ] or [f"The {key} (on fixed probes it gives other outputs than in training)" for key in found]
