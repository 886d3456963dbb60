"""The names that people give to the parts of a data set, in folders and in tables."""

import re
from collections.abc import Sequence
from pathlib import PurePath

import numpy as np

from specpriv_jax.data.cells import words_of

TRAIN, VALIDATION, TEST, UNLABELLED = range(4)
_PLAIN = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}
_WORDS = {
    **_PLAIN,
    "trainval": TRAIN,
    **dict.fromkeys(("validate", "validating", "eval", "evaluation"), VALIDATION),
    "holdout": TEST,
    **dict.fromkeys(("pred", "predict", "prediction", "unlabeled", "unlabelled"), UNLABELLED),
}


def plain_split(name: str) -> int | None:
    """The part that a name such as `Train` or `val` means."""
    return _PLAIN.get(name.casefold())


def split_within(name: str) -> int | None:
    """The part that one word of a name such as `seg_train`, `TestSet` or `val2017` means."""
    parts = {_WORDS[stem] for stem in _stems(name) if stem in _WORDS}
    return parts.pop() if len(parts) == 1 else None


def of_table(path: PurePath) -> int | None:
    """The part that a table is for, by its name or else by its folder's."""
    part = split_within(path.stem)
    return split_within(path.parent.name) if part is None else part


def rest_of(name: str) -> tuple[str, ...]:
    """The words of a name besides its part's: equal for `seg_train` and `seg_test`."""
    return tuple(stem for stem in _stems(name) if stem and stem not in _WORDS)


def held_out(parts: Sequence[int | None]) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The test and validation masks. A single held-out part serves as the test set."""
    test, validation = (np.array([part == held for part in parts]) for held in (TEST, VALIDATION))
    if test.any():
        return test, validation if validation.any() else None
    return validation if validation.any() else None, None


def _stems(name: str) -> list[str]:
    return [re.sub(r"(dataset|set|data|images|imgs)$", "", word) for word in words_of(name)]
