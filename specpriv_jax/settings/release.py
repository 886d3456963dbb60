"""The settings that every kind of release has. A kind adds its own in a subclass."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated

from specpriv_jax.errors import SpecprivError
from specpriv_jax.settings.fields import Range
from specpriv_jax.settings.parse import parse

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


def parse_release(
    kind: type[ReleaseSettings], values: Mapping[str, object], key: str
) -> ReleaseSettings:
    """The settings of a release whose kind has the settings class `kind`."""
    foreign = (values.keys() & _INERT.keys()) - {field.name for field in dataclasses.fields(kind)}
    for name in sorted(foreign):
        if values[name] != _INERT[name]:
            raise SpecprivError(f"{key}.{name} does not apply to kind={values['kind']}.")
    return parse(kind, {name: x for name, x in values.items() if name not in foreign}, key)


def fewest_bits(classes: int) -> int:
    """The bits that it takes to name one of that many classes."""
    return max(1, (classes - 1).bit_length())
