"""Carries `bits`, `epsilon` and `hide` from a run's tasks to one that is added."""

from collections.abc import Mapping

from specpriv_jax.engine.records import Settings

_CAPS = ("bits", "epsilon")


def inherited(tasks: Mapping[str, Settings]) -> Settings:
    """The `releases` that protect in any of these tasks, each as strict as its strictest.

    A `default_release` that protects comes along too, so that an export does not pass it over.
    """
    releases: dict[str, Settings] = {}
    found: Settings = {"releases": releases}
    for settings in tasks.values():
        for name, release in settings.get("releases", {}).items():
            if any(release.get(key) for key in (*_CAPS, "hide")):
                releases[name] = _stricter(releases.get(name, release), release)
                if name == settings.get("default_release"):
                    found.setdefault("default_release", name)
    return found


def _stricter(first: Settings, second: Settings) -> Settings:
    caps = {
        key: min(filter(None, (first.get(key), second.get(key))), default=None) for key in _CAPS
    }
    hide = list(dict.fromkeys([*first.get("hide", ()), *second.get("hide", ())]))
    return {**(first if first.get("hide") else second), **caps, "hide": hide}
