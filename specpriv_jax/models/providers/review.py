"""Judges a user's model by its answers on the original photos, before anything is built on it."""

import numpy as np
from scipy import optimize

from specpriv_jax.common import metrics
from specpriv_jax.common.console import say
from specpriv_jax.data.corpus import Corpus
from specpriv_jax.models.providers.common import labelled
from specpriv_jax.models.providers.head import Alignment
from specpriv_jax.settings.data import DataConfig

CHECK_INPUT = "Check its normalisation: task_model.mean, std, scale and channel_order."
_NEAR_CHANCE = 0.2  # of the way from chance to perfect


def review(
    answers: np.ndarray, task: str, alignment: Alignment, corpus: Corpus, data: DataConfig
) -> tuple[float, list[str]]:
    """The balanced accuracy on validation data of a class for each image, and any warnings."""
    label, score, warnings = corpus.dataset.labels.get(task), 1.0, []
    if label is None:
        say(f"The data has no label '{task}', so accuracy means agreement with the model.")
        if len(np.unique(answers)) == 1:
            only = alignment.classes[answers[0]]
            warnings.append(f"The task model answers '{only}' to every image. {CHECK_INPUT}")
    else:
        rows = labelled(corpus.splits.validation, label.values)
        truth = np.array(alignment.places)[label.values[rows]]
        score = metrics.balanced_accuracy(truth, answers[rows])
        say(f"task model: balanced accuracy {score:.3f} on validation data.")
        warnings += _near_chance(truth, answers[rows], len(alignment.classes))
    if corpus.dataset.annotations.official_test is None or data.split == "random":
        warnings.append(
            "The task model may have been trained on the test images, which flatters every "
            "accuracy. Mark the images that it has not seen in a `split` column."
        )
    return score, warnings


def _near_chance(truth: np.ndarray, answers: np.ndarray, classes: int) -> list[str]:
    """A warning if the answers are useless, which says whether another class order would do."""
    chance, score = 1 / len(np.unique(truth)), metrics.balanced_accuracy(truth, answers)
    margin = _NEAR_CHANCE * (1 - chance)
    if score > chance + margin:
        return []
    confusion = np.zeros((classes, classes))
    np.add.at(confusion, (answers, truth), 1 / np.bincount(truth)[truth])
    _, renamed = optimize.linear_sum_assignment(confusion, maximize=True)
    best = metrics.balanced_accuracy(truth, renamed[answers])
    advice = f"{CHECK_INPUT} Check also the order of task_model.classes."
    if best > chance + 2 * margin:
        advice = f"In another class order it would score {best:.2f}: set task_model.classes."
    return [
        f"The task model is near or below chance on your raw images (balanced accuracy "
        f"{score:.2f}, chance {chance:.2f}). {advice}"
    ]
