"""Words for concepts, from the labels that go with them."""

from typing import NamedTuple

import numpy as np

from specpriv_jax.data.records import UNKNOWN, Dataset

NO_CAPTION = "No label goes with it."
_FEWEST = 10  # people who have a trait, and photos that have it with the concept
# A caption names a trait whose correlation with the concept is this high, this many standard
# errors, and over half of the highest.
_LEAST_CORRELATION, _STANDARD_ERRORS, _MOST_TRAITS = 0.2, 4.5, 3
_CLASS_ERRORS, _MOST_CLASSES = 3, 6
_LIST_MERIT = 0.8  # "cat" says more than a list of breeds that fits a little better


class Trait(NamedTuple):
    """What can be said of a photo: any of some exclusive `words`, after the `lead`."""

    lead: str
    words: list[str]
    has: np.ndarray  # float32 (photos, words)
    known: np.ndarray  # float32 (photos,)


def traits(dataset: Dataset, rows: np.ndarray) -> list[Trait]:
    """Those of the data's labels, for those rows. A class of few people is never named."""
    found = []

    def add(lead: str, columns: dict[str, np.ndarray], known: np.ndarray) -> None:
        people = dataset.groups[rows]
        if words := [x for x, has in columns.items() if len(np.unique(people[has])) >= _FEWEST]:
            has = np.stack([columns[word] for word in words], axis=1)
            found.append(Trait(lead, words, has.astype(np.float32), known.astype(np.float32)))

    for name, label in dataset.labels.items():
        values, lead, words = label.values[rows], f"{name}: ", label.classes
        if words == ("no", "yes"):
            lead, words = "", (f"not {name}", name)
        add(lead, {word: values == at for at, word in enumerate(words)}, values != UNKNOWN)
    for name, numbers in dataset.annotations.numbers.items():
        values = numbers[rows]
        if (known := ~np.isnan(values)).any():
            low, high = np.nanpercentile(values, (25, 75))
            add("", {f"low {name}": values <= low}, known)
            add("", {f"high {name}": values >= high}, known)
    return found


def captions(on: np.ndarray, said: list[Trait]) -> list[str]:
    """For each column of `on` (photos, concepts), the traits that are most correlated with it."""
    on = on.T.astype(np.float32)
    found: list[list[tuple[float, str]]] = [[] for _ in on]
    for trait in said:
        both, shown = (on @ trait.has).astype(float), (on @ trait.known).astype(float)
        having, total = trait.has.sum(0, float)[None], float(trait.known.sum())
        # A broad concept takes in several classes, so all that stand out count as one trait.
        each = _correlation(both, shown[:, None], having, total)
        members = (each * total**0.5 >= _CLASS_ERRORS) & (both >= _FEWEST)
        both, having = (both * members).sum(1), (having * members).sum(1)
        joint = _correlation(both, shown, having, total)
        for at in np.flatnonzero(joint >= max(_LEAST_CORRELATION, _STANDARD_ERRORS / total**0.5)):
            words = [trait.words[x] for x in np.argsort(-each[at]) if members[at, x]]
            more = f" and {len(words) - _MOST_CLASSES} more" if len(words) > _MOST_CLASSES else ""
            inside, outside = both[at] / shown[at], (having[at] - both[at]) / (total - shown[at])
            named = trait.lead + ", ".join(words[:_MOST_CLASSES]) + more
            merit = joint[at] * (_LIST_MERIT if len(words) > 1 else 1)
            found[at].append((merit, f"{named} ({inside:.0%} against {outside:.0%})"))
    best = (sorted(own, reverse=True)[:_MOST_TRAITS] for own in found)
    return ["; ".join(x for r, x in own if r > own[0][0] / 2) or NO_CAPTION for own in best]


def _correlation(
    both: np.ndarray, first: np.ndarray, second: np.ndarray, total: float
) -> np.ndarray:
    """Of two events, from how many of `total` photos have each, and both."""
    spread = np.sqrt(first * (total - first) * second * (total - second))
    return (both * total - first * second) / np.maximum(spread, 1)
