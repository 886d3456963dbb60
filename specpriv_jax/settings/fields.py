"""The ranges that a setting's annotation can carry."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from specpriv_jax.errors import SpecprivError


@dataclass(frozen=True)
class Range:
    low: float
    high: float = math.inf
    above: bool = False  # `low` itself is excluded


Count = Annotated[int, Range(1)]
Seed = Annotated[int, Range(0, 2**31 - 1)]
Width = Annotated[int, Range(1, 8192)]
Positive = Annotated[float, Range(0, above=True)]
Weight = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]
Share = Annotated[float, Range(0, 0.5, above=True)]


def check_layers(name: str, layers: Sequence[int]) -> None:
    """Refuses a list of widths that is empty or absurdly long."""
    if not 1 <= len(layers) <= 6:
        raise SpecprivError(f"{name} must list 1 to 6 layers, not {len(layers)}.")
