"""The settings that every kind of release has. A kind adds its own in a subclass."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any

from specpriv_jax.common.registry import RELEASES
from specpriv_jax.errors import SpecprivError
from specpriv_jax.settings.fields import Range

# Runs of format 1 may hold these on a release of any kind, where they mean nothing.
_INERT = {
    "psi": None,
    "count": None,
    "max_dims": None,
    "ranking": "indicator",
    "tolerance": 0.05,
    "carrier": "auto",
}


@dataclasses.dataclass(frozen=True)
class ReleaseSettings:
    """`bits` and `epsilon` cap the whole upload. `hide` names attributes to keep out of it."""

    kind: str = "indicator"
    bits: Annotated[int, Range(1, 256)] | None = None
    epsilon: Annotated[float, Range(0, 50, above=True)] | None = None
    hide: tuple[str, ...] = ()

    @classmethod
    def variant(cls, values: Mapping[str, Any], key: str) -> tuple[type, dict[str, Any]]:
        """The settings class of the kind that `values` name, and the values for it."""
        kind = str(values.get("kind", cls.kind))
        chosen = RELEASES.find(kind, f"{key}.kind").Settings
        own = {field.name for field in dataclasses.fields(chosen)}
        foreign = (values.keys() & _INERT.keys()) - own
        for name in sorted(foreign):
            if values[name] != _INERT[name]:
                raise SpecprivError(f"{key}.{name} does not apply to kind={kind}.")
        return chosen, {name: value for name, value in values.items() if name not in foreign}
