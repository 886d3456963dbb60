"""Randomised response on an index: local differential privacy for the whole image."""

import functools
import math
import random
from fractions import Fraction


@functools.lru_cache
def keep_probability(count: int, epsilon: float) -> Fraction:
    """The chance to send the true index rather than a uniform draw from all `count`.

        keep = (e^epsilon - 1) / (e^epsilon - 1 + count)

    The true index is then at most e^epsilon times as likely as any other.
    """
    # Shrinking past the float's rounding error keeps the bound true in exact arithmetic.
    odds = Fraction(math.expm1(epsilon)) * (1 - Fraction(1, 2**48))
    return odds / (odds + count)


def randomise(index: int, count: int, epsilon: float, rng: random.Random | None = None) -> int:
    """Draws from the operating system's generator unless a simulation passes its own `rng`."""
    rng = rng or random.SystemRandom()
    keep = keep_probability(count, epsilon)
    # Whole numbers only: a float draw would round a tiny chance of lying down to none.
    return index if rng.randrange(keep.denominator) < keep.numerator else rng.randrange(count)
