"""Figures of merit, in NumPy."""

import numpy as np
from scipy import optimize, special


def accuracy(truth: np.ndarray, predicted: np.ndarray) -> float:
    return float(np.mean(truth == predicted))


def balanced_accuracy(truth: np.ndarray, predicted: np.ndarray) -> float:
    """The mean recall of the classes that occur in `truth`."""
    return float(
        np.mean([np.mean(predicted[truth == value] == value) for value in np.unique(truth)])
    )


def majority_rate(truth: np.ndarray) -> float:
    return float(np.bincount(truth).max() / len(truth))


def balancing_offsets(logits: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Offsets to the logits that minimise log loss with every class weighted equally."""
    counts = np.bincount(truth, minlength=logits.shape[1])
    if counts.min() == 0:
        return np.zeros(logits.shape[1], np.float32)
    weights, targets = 1 / counts[truth] / len(counts), np.eye(len(counts))[truth]
    ridge = 1 / counts.min()  # few examples justify only a small correction

    def loss(offsets: np.ndarray) -> tuple[float, np.ndarray]:
        log_p = special.log_softmax(logits + offsets, axis=1)
        value = -weights @ (targets * log_p).sum(1) + ridge * offsets @ offsets / 2
        return value, weights @ (np.exp(log_p) - targets) + ridge * offsets

    return optimize.minimize(loss, np.zeros(len(counts)), jac=True).x.astype(np.float32)


def weighted_auc(positive: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The ROC AUC under each row of `weights`, ties counting half; NaN where a class is absent."""
    order = np.argsort(scores, kind="stable")
    starts = np.flatnonzero(np.r_[True, scores[order][1:] != scores[order][:-1]])
    stops = np.r_[starts[1:], len(order)]
    is_positive = positive[order].astype(bool)
    negatives = np.zeros((len(weights), (~is_positive).sum() + 1), weights.dtype)
    np.cumsum(weights[:, order[~is_positive]], axis=1, out=negatives[:, 1:])
    before = np.r_[0, np.cumsum(~is_positive)]
    tie = np.repeat(np.arange(len(starts)), stops - starts)[is_positive]
    beaten = (negatives[:, before[starts[tie]]] + negatives[:, before[stops[tie]]]) / 2
    positives = weights[:, order[is_positive]]
    with np.errstate(invalid="ignore"):
        return (positives * beaten).sum(1) / (positives.sum(1) * negatives[:, -1])


def auc(positive: np.ndarray, scores: np.ndarray) -> float:
    return float(weighted_auc(positive, scores, np.ones((1, len(scores))))[0])


def con_diff(confidence: np.ndarray, reference: np.ndarray) -> float:
    """Equation 9: the mean difference in the attacker's class-0 probability. It can cancel."""
    return float(np.mean(confidence - reference))


def abs_con_diff(confidence: np.ndarray, reference: np.ndarray) -> float:
    return float(np.mean(np.abs(confidence - reference)))


def dis_shift(predicted: np.ndarray, reference: np.ndarray) -> float:
    """Equation 10: how often the attacker's class differs from its class on the reference."""
    return float(np.mean(predicted != reference))


def l2_distance(images: np.ndarray, originals: np.ndarray) -> float:
    """The mean of ||x' - x|| / (values in an image), for pixels in [0, 1]."""
    differences = (images - originals).reshape(len(images), -1)
    return float(np.linalg.norm(differences, axis=1).mean() / differences.shape[1])


def mutual_information_gap(means: np.ndarray, factors: np.ndarray, bins: int = 20) -> float:
    """MIG (Chen et al. 2018) of posterior means in equal-width bins, over the varying factors."""
    binned = [np.digitize(z, np.histogram_bin_edges(z, bins)[1:-1]) for z in means.T]
    gaps = []
    for factor in factors.T:
        if (entropy := _entropy(factor)) > 0:
            shared = [_entropy(z) + entropy - _entropy(factor * bins + z) for z in binned]
            best, second = sorted([*shared, 0.0], reverse=True)[:2]
            gaps.append((best - second) / entropy)
    return float(np.mean(gaps))


def jaccard(first: set[int], second: set[int]) -> float:
    return len(first & second) / len(first | second) if first or second else 1.0


def _entropy(values: np.ndarray) -> float:
    return float(special.entr(np.unique(values, return_counts=True)[1] / len(values)).sum())
