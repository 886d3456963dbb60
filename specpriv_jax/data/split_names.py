"""The names that people give to the parts of a data set, in folders and in tables."""

import re
from collections.abc import Sequence

import numpy as np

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
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    stems = (re.sub(r"(dataset|set|data|images|imgs)$", "", word) for word in words)
    parts = {_WORDS[stem] for stem in stems if stem in _WORDS}
    return parts.pop() if len(parts) == 1 else None


def held_out(parts: Sequence[int | None]) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The test and validation masks. A single held-out part serves as the test set."""
    test, validation = (np.array([part == held for part in parts]) for held in (TEST, VALIDATION))
    if test.any():
        return test, validation if validation.any() else None
    return validation if validation.any() else None, None
