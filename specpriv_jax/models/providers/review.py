"""Judges a user's model by its answers on the original photos, before anything is built on it."""

import numpy as np
from scipy import optimize, stats

from specpriv_jax.common import metrics
from specpriv_jax.common.console import say
from specpriv_jax.data.corpus import Corpus
from specpriv_jax.errors import SpecprivError
from specpriv_jax.models.providers.common import labelled
from specpriv_jax.models.providers.head import Alignment
from specpriv_jax.settings.data import DataConfig

CHECK_INPUT = "Check its normalisation: task_model.mean, std, scale and channel_order."
_NEAR_CHANCE = 0.2  # of the way from chance to perfect
_FALSE_ALARMS = 1e-3  # the chance of finding the outputs in another order when they are not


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
        truth, splits = np.array(alignment.places)[label.values], corpus.splits
        rows = labelled(np.concatenate([splits.train, splits.validation]), label.values)
        names = label.classes if len(label.classes) == len(alignment.classes) else alignment.classes
        _require_order(truth[rows], answers[rows], names, alignment.order)
        rows = labelled(splits.validation, label.values)
        score = metrics.balanced_accuracy(truth[rows], answers[rows])
        say(f"task model: balanced accuracy {score:.3f} on validation data.")
        chance = 1 / len(np.unique(truth[rows]))
        if score <= chance + _NEAR_CHANCE * (1 - chance):
            warnings.append(
                f"The task model is near or below chance on your raw images (balanced accuracy "
                f"{score:.2f}, chance {chance:.2f}). {CHECK_INPUT}"
            )
    if corpus.dataset.annotations.official_test is None or data.split == "random":
        warnings.append(
            "The task model may have been trained on the test images, which flatters every "
            "accuracy. Mark the images that it has not seen in a `split` column."
        )
    return score, warnings


def _require_order(
    truth: np.ndarray, answers: np.ndarray, names: tuple[str, ...], order: list[int]
) -> None:
    """Refuses a model whose answers clearly fit the labels better under other names.

    `order` gives the model's output for each class. A class is renamed only where that makes it
    right on most of its photos, so a model that merely confuses two classes passes.
    """
    counts = np.zeros((len(names), len(names)))
    np.add.at(counts, (answers, truth), 1)
    recalls = counts / counts.sum(0).clip(1)
    classes, renamed = optimize.linear_sum_assignment(recalls + 0.01 * np.eye(len(names)), True)
    moved = renamed != classes
    mended = moved & (recalls[classes, renamed] > 0.5)
    gained, lost = counts[classes, renamed][mended].sum(), counts.diagonal()[moved].sum()
    tries = len(names) * (len(names) - 1) / 2
    if gained < 2 * lost or stats.binom.cdf(lost, gained + lost, 0.5) * tries > _FALSE_ALARMS:
        return
    first = int(mended.argmax())
    by_output = ",".join(names[renamed[index]] for index in np.argsort(order))
    raise SpecprivError(
        f"The task model's outputs are in another class order than was assumed: it answers "
        f"'{names[first]}' for most photos that are labelled '{names[renamed[first]]}'. By the "
        f"labels, its order is task_model.classes={by_output}. Set that, or correct the groups or "
        "the recorded answers that name its classes."
    )
