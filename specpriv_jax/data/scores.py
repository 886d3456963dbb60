"""Decides which columns of a table hold a model's answers, by the rules in docs/data.md."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from specpriv_jax.data import cells, measurements
from specpriv_jax.errors import listed

Columns = Mapping[str, Sequence[str]]
Numbers = Mapping[str, np.ndarray]  # (rows,), or (rows, length) for lists, with NaN for unknown
# The words of headings that say what a column holds, and so name no class.
_SCORE = r"p|prob[as]?|probabilit(?:y|ies)|scores?|logits?|conf|confidences?|outputs?"
_PREDICTED = r"pred(?:s|icted|ictions?)?|top|max"
_CLASS = r"class|labels?|category|index|idx|target|y|name|id"
_RECORD = r"true|truth|correct|split|fold|epoch|loss|entropy|margin|time|latency|ms"
_AFFIX = rf"(?:{_SCORE}|pred(?:s|icted)?|class|label)"
_AFFIXED = re.compile(rf"\W*(?:{_AFFIX}[\W_]+?)+(-?[^\W_].*?)\)?|(.+?)[\W_]+{_AFFIX}", re.I)


class UnclearError(ValueError):
    """The columns allow no reading, or more than one."""


class AnswerColumns(NamedTuple):
    """The headings that hold the answers."""

    scores: Sequence[str] = ()  # one for each class, or a single one, or one of lists
    winner: str | None = None  # of the winning class; then `scores` is its probability, if given


def choose(columns: Columns, numbers: Numbers, is_listed: bool) -> AnswerColumns:
    """`numbers` are the columns that are not words. `is_listed` says that the user chose all."""
    if not is_listed:
        columns = {name: own for name, own in columns.items() if not _counts_rows(own)}
    plain = {name: numbers[name] for name in columns if name in numbers and numbers[name].ndim == 1}
    winners = _winners(columns, numbers)
    if is_listed and len(plain) == len(columns) > 1 and not winners:
        return AnswerColumns(list(plain))
    if several := _list_of_scores(columns, numbers) or _probabilities(plain):
        return _unless_ranked(several, numbers)
    rest = [name for name in plain if name not in winners and not _is_record(name, plain[name])]
    if len(_marked(rest)) > 1:
        rest = _marked(rest)
    if len(rest) > 1:
        _require_logits({name: plain[name] for name in rest})
        return _unless_ranked(rest, numbers)
    if len(winners) == 1 and (is_listed or not any(map(_names_a_class, rest))):
        return AnswerColumns(rest, winners[0])
    if rest and (_marked(rest) or not winners):
        if empty := [name for name in columns if not any(columns[name])]:
            raise UnclearError(f"the column {empty[0]} is empty, and may be a class")
        return AnswerColumns(rest)
    found = listed([*winners, *rest])
    raise UnclearError(f"any of {found} could hold them" if found else "no column holds them")


def class_in(heading: str) -> str:
    """`dog` for `prob_dog`, `P(dog)` or `dog score`."""
    found = _AFFIXED.fullmatch(heading)
    return found[1] or found[2] if found else heading


def _has(heading: str, *patterns: str) -> list[bool]:
    """For each word of the heading, whether it is one of these."""
    return [bool(re.fullmatch("|".join(patterns), word)) for word in cells.words_of(heading)]


def _names_a_class(heading: str) -> bool:
    """True of `dog`, `prob_dog` and `prob_3`, but not of `confidence` or `top1_prob`."""
    is_numbered = class_in(heading).lstrip("-").isdecimal()
    return is_numbered or not all(_has(heading, _SCORE, _PREDICTED, _CLASS, _RECORD))


def _marked(headings: Iterable[str]) -> list[str]:
    """Those that name a class and say that they are its score."""
    return [name for name in headings if _names_a_class(name) and any(_has(name, _SCORE, "pred"))]


def _is_whole(values: np.ndarray) -> bool:
    return not (np.abs(values - values.round()) > 1e-9).any()


def _is_record(heading: str, values: np.ndarray) -> bool:
    """Whether the numbers were only written down beside the answers, as a true label is."""
    if _names_a_class(heading):
        return False
    return any(_has(heading, _RECORD)) or (_is_whole(values) and not any(_has(heading, _SCORE)))


def _counts_rows(column: Sequence[str]) -> bool:
    known = list(filter(None, column))
    return len(set(known)) == len(known) > measurements.FEW and all(map(str.isdecimal, known))


def _winners(columns: Columns, numbers: Numbers) -> list[str]:
    """The columns of classes. Those that say they are predicted come before the others."""
    found = []
    for name, column in columns.items():
        values = set(map(cells.canonical, set(column)))
        if name in numbers:
            is_headed = all(_has(name, _PREDICTED, _CLASS) or [False])
            # Alone under a class's name, 0 and 1 are its probability.
            is_alone = len(columns) == 1 and len(values) <= measurements.FEW
            is_class = is_headed or (is_alone and not values <= {"0", "1", ""})
            is_class &= numbers[name].ndim == 1 and _is_whole(numbers[name])
        else:
            is_class = not any(cell.endswith("]") for cell in values)
        is_record = len(columns) > 1 and any(_has(name, _RECORD, _SCORE))
        if is_class and not is_record and 1 < len(values) <= measurements.FEW + len(column) // 2:
            found.append(name)
    found = [name for name in found if any(_has(name, _PREDICTED))] or found
    named = [name for name in found if name not in numbers]
    rows = set(zip(*(columns[name] for name in found), strict=True))
    tell_the_same = all(len(set(columns[name])) == len(rows) for name in found)
    return named if len(named) == 1 and tell_the_same else found


def _list_of_scores(columns: Columns, numbers: Numbers) -> list[str]:
    lists = [name for name in columns if name in numbers and numbers[name].ndim > 1]
    lists = [name for name in lists if len(columns) == 1 or any(_has(name, _SCORE, _PREDICTED))]
    if len(lists) > 1:
        raise UnclearError(f"any of {listed(lists)} could hold them")
    return lists


def _probabilities(plain: Numbers) -> list[str]:
    """The columns that add up to 1 or to 100 in every row, if there are such."""
    classes = list(filter(_names_a_class, plain))
    fractional = [name for name in classes if not _is_whole(plain[name])]
    for group, total in itertools.product((classes, _marked(plain), fractional, plain), (1, 100)):
        names = [name for name in group if not ((plain[name] < 0) | (plain[name] > total)).any()]
        if len(names) > 1 and _add_up(np.column_stack([plain[name] for name in names]) / total):
            return names
    return []


def _add_up(shares: np.ndarray) -> bool:
    """Whether each row's sum is 1, but for the rounding of its terms."""
    steps = (10.0**-places for places in range(1, 5) if _is_whole(shares * 10**places))
    rounding = np.clip(next(steps, 0) * shares.shape[1] / 2, 0.01, 0.1) + 1e-9
    return not (np.abs(shares.sum(1) - 1) > rounding).any()


def _require_logits(scores: Numbers) -> None:
    """Nothing proves that numbers are logits, so refuse any column that does not look the part."""
    for name, values in scores.items():
        if len(scores) == 2 and np.nanmin(values) == np.nanmax(values):  # the other's reference
            continue
        if _is_whole(values) or np.nanmin(values) >= 0 or not _names_a_class(name):
            raise UnclearError(
                f"{listed(scores)} do not add up to 1, and {name} may or may not be a logit"
            )
    if len(set(map(class_in, scores))) < len(scores):
        raise UnclearError(f"{listed(scores)} have several kinds of score")


def _unless_ranked(names: Sequence[str], numbers: Numbers) -> AnswerColumns:
    """Nameless scores that always fall are the best, the second best and so on."""
    is_nameless = len(names) == 1 or all(class_in(name).isdecimal() for name in names)
    if is_nameless and not (np.diff(np.column_stack([numbers[n] for n in names])) > 0).any():
        raise UnclearError(f"{listed(names)} may be ranked, and not in the classes' order")
    return AnswerColumns(names)
