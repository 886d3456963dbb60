"""Finds the few values, bytes, bits or pairs of them in an upload that bear on the labels."""

from collections.abc import Callable

import numpy as np

from specpriv_jax.auditing.attacks.base import (
    FEW_VALUES,
    WIDE,
    Reading,
    Standardiser,
    centred,
    chunks,
    count_distinct,
)
from specpriv_jax.data.splits import subsample

_BINS, _MOST_ROWS, _MORE_THAN_VALUES = 8, 8000, 1.25
_EACH_COLUMN, _EACH_READING = 4, 96  # the most that are kept
_PAIR_ROWS, _PAIR_WIDTH, _PAIR_PRODUCTS = 4000, 6000, 5e10


def readings(
    values: np.ndarray, payload: np.ndarray, labels: np.ndarray, part: slice
) -> list[Reading]:
    """What a search of the rows `part` finds in values (places, width) and their uint8 payload.

    A pair gives the product of its two members in standard units.
    """
    in_values, in_bytes = count_distinct(values[part]), count_distinct(payload[part])
    if max(in_values, in_bytes) <= FEW_VALUES:
        return [Reading("bytes", payload, "searched")] if in_bytes > in_values else []
    rows = subsample(np.arange(part.start, part.stop), _MOST_ROWS)
    labels = labels[rows]

    def scan(matrix: np.ndarray, measure: Callable, probes: int) -> np.ndarray:
        parts = chunks(matrix.shape[1], probes * len(rows))
        return np.concatenate([measure(matrix[rows, part], labels) for part in parts])

    of_values, of_bytes = scan(values, strengths, 1), scan(payload, strengths, 1)
    of_bytes *= of_bytes > _MORE_THAN_VALUES * of_values.max(0)  # an exponent repeats its value
    telling_bytes = _strongest(of_bytes)
    picked = np.hstack([values[:, _strongest(of_values)], payload[:, telling_bytes]])
    columns = [picked, _bits(payload, _strongest(scan(payload, _bit_strengths, 8)))]
    few, paired = subsample(np.arange(len(rows)), _PAIR_ROWS), []
    if _can_pair(values.shape[1], labels[few]):
        paired.append(values[:, _pairs(values[rows[few]], labels[few])])
    if _can_pair(8 * payload.shape[1], labels[few]):
        bits = np.unpackbits(payload[rows[few]], axis=1)
        paired.append(_bits(payload, _pairs(bits, labels[few])))
    for members in filter(np.size, paired):
        scaled = Standardiser(members[part])(members)
        columns.append(scaled[:, ::2] * scaled[:, 1::2])
    found = [Reading("searched", np.hstack(columns, dtype=np.float64), "searched")]
    if values.shape[1] > WIDE or len(telling_bytes):  # the non-linear attackers have not seen these
        found.append(Reading("picked", picked))
    return [reading for reading in found if reading.numbers.size]


def strengths(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(width, columns): how clearly each value bears on each column, as a z-score.

    It is the best of the value's own correlation, and that of its lying in each of a few
    quantiles. The quantiles find a secret in a value's size, or behind outliers.
    """
    targets = _unit(centred(labels))
    scaled = Standardiser(values)(values)
    found = _correlations(scaled, targets)
    edges = np.quantile(scaled[:: 1 + len(scaled) // 1000], np.arange(1, _BINS) / _BINS, axis=0)
    bins = np.zeros(scaled.shape, np.uint8)
    for edge in edges:
        bins += scaled > edge
    for index in range(_BINS):
        found = np.maximum(found, _correlations((bins == index).astype(np.float32), targets))
    return found


def _bit_strengths(payload: np.ndarray, labels: np.ndarray) -> np.ndarray:
    bits = np.unpackbits(payload, axis=1).astype(np.float32)
    return _correlations(bits, _unit(centred(labels)))


def _unit(targets: np.ndarray) -> np.ndarray:
    return (targets / (np.linalg.norm(targets, axis=0) + 1e-12)).astype(np.float32)


def _correlations(probes: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """|correlation| * sqrt(rows) of each probe with each centred target of unit length."""
    variances = np.einsum("rk,rk->k", probes, probes) / len(probes) - probes.mean(0) ** 2
    spreads = np.sqrt(np.where(variances > 1e-6, variances, np.inf))
    return np.abs(probes.T @ targets) / spreads[:, None]


def _strongest(found: np.ndarray) -> np.ndarray:
    """The candidates that stand out from the noise of so many tries, each column's best first."""
    ranked = np.argsort(-found, axis=0, kind="stable")[:_EACH_COLUMN]
    scores = np.take_along_axis(found, ranked, 0)
    clear = scores > np.sqrt(2 * np.log(_BINS * len(found)))
    in_order = []
    for candidates, score, kept in zip(ranked, scores, clear, strict=True):
        in_order += candidates[kept][np.argsort(-score[kept], kind="stable")].tolist()
    return np.array(list(dict.fromkeys(in_order))[:_EACH_READING], int)


def _can_pair(width: int, labels: np.ndarray) -> bool:
    return 2 <= width <= _PAIR_WIDTH and width**2 * labels.size <= _PAIR_PRODUCTS


def _pairs(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """End to end, each column's two values whose product follows it most clearly, if any do."""
    scaled = Standardiser(values)(values).clip(-3, 3)
    threshold, pairs = np.sqrt(4 * np.log(values.shape[1]) + 8), {}
    for target in _unit(centred(labels)).T:
        products = np.abs((scaled * target[:, None]).T @ scaled)
        np.fill_diagonal(products, 0)
        if products.max() > threshold:
            pairs[divmod(int(products.argmax()), len(products))] = products.max()
    clearest = sorted(pairs, key=pairs.__getitem__, reverse=True)[:_EACH_READING]
    return np.array(clearest, int).ravel()


def _bits(payload: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The bits at `places`, in the order of `np.unpackbits`."""
    return payload[:, places // 8] >> (7 - places % 8).astype(np.uint8) & 1
