"""The task model's phase for an imported model: it records the answers on the original photos."""

import itertools
from typing import Any

import jax
import numpy as np
from scipy import optimize

from specpriv_jax import metrics
from specpriv_jax.console import progress, say
from specpriv_jax.data.records import UNKNOWN
from specpriv_jax.engine.inference import map_rows
from specpriv_jax.errors import SpecprivError
from specpriv_jax.files import write_bytes
from specpriv_jax.providers.adapter import Function, Imported
from specpriv_jax.providers.opening import MODEL_FILE, Opened
from specpriv_jax.store import data as run_data
from specpriv_jax.training.context import Context
from specpriv_jax.training.stages import Results

_CHUNK_VALUES = 50_000_000
_CHECK = "Check its normalisation: task_model.mean, std, scale and channel_order."
_NEAR_CHANCE = 0.2  # of the way from chance to perfect


def import_task_model(context: Context, opened: Opened, arrays: Any = None) -> Results:
    """`arrays` are the user's, where the data came as arrays."""
    models, dataset = context.models, context.source
    label = dataset.labels.get(models.task)
    classes, order, places = opened.align(models.task, label)
    outputs, warnings = _outputs(context, opened, arrays), list[str]()
    kind = _output_kind(outputs, opened.view.config.output, warnings)
    logits = np.asarray(
        jax.jit(Imported(opened.network, opened.view, kind, tuple(order)).logits)(outputs)
    )
    phase = models.folder.task_model
    if not isinstance(opened.network, Function):
        write_bytes(phase.folder / MODEL_FILE, opened.network.model.SerializeToString())
    phase.save({"answers": logits})
    answers, rows, score = logits.argmax(1), context.splits.validation, 1.0
    if label is None:
        say(f"The data has no label '{models.task}', so accuracy means agreement with the model.")
        if len(np.unique(answers)) == 1:
            warnings.append(
                f"The task model answers '{classes[answers[0]]}' to every image. {_CHECK}"
            )
    else:
        rows = rows[label.values[rows] != UNKNOWN]
        truth = np.array(places)[label.values[rows]]
        score = metrics.balanced_accuracy(truth, answers[rows])
        say(f"task model: balanced accuracy {score:.3f} on validation data.")
        warnings += _near_chance(truth, answers[rows], len(classes))
    if dataset.annotations.official_test is None or context.config.data.split == "random":
        warnings.append(
            "The task model may have been trained on the test images, which flatters every "
            "accuracy. Mark the images that it has not seen in a `split` column."
        )
    for warning in warnings:
        say(f"Warning: {warning}")
    return {
        "model": opened.network.name,
        "output": kind,
        "order": order,
        "label_classes": places,
        "validation_balanced_accuracy": score,
        "warnings": warnings,
    }


def _outputs(context: Context, opened: Opened, arrays: Any) -> np.ndarray:
    view, dataset = opened.view, context.source
    pictures = run_data.originals(context.models.run, context.config.data, view.cut, arrays)
    size, parts = max(1, _CHUNK_VALUES // (view.height * view.width * view.channels)), []

    def run(weights: Any, images: jax.Array) -> jax.Array:
        return opened.network(weights, view.normalise(images))

    with progress("task model's answers", len(dataset.images)) as bar:
        while chunk := list(itertools.islice(pictures, size)):
            parts.append(map_rows(run, opened.network.weights, np.stack(chunk)))
            bar.update(len(chunk))
    outputs = np.concatenate(parts)
    if not np.isfinite(outputs).all():
        raise SpecprivError(f"The task model's outputs are not all finite. {_CHECK}")
    return outputs


def _output_kind(outputs: np.ndarray, asked: str, warnings: list[str]) -> str:
    found = "logits"
    if outputs.min() >= 0 and outputs.max() <= 1:
        summing = np.allclose(outputs.sum(1), 1, atol=1e-3)
        found = "sigmoid" if outputs.shape[1] == 1 else "softmax" if summing else "logits"
    if asked == "logits" != found:
        warnings.append(f"task_model.output is logits, but the outputs look like a {found}'s.")
    elif asked not in ("auto", found):
        raise SpecprivError(
            f"task_model.output is {asked}, but the outputs are not probabilities. If the model "
            f"ends before its {asked}, use logits."
        )
    return found if asked == "auto" else asked


def _near_chance(truth: np.ndarray, answers: np.ndarray, classes: int) -> list[str]:
    chance, score = 1 / len(np.unique(truth)), metrics.balanced_accuracy(truth, answers)
    margin = _NEAR_CHANCE * (1 - chance)
    if score > chance + margin:
        return []
    confusion = np.zeros((classes, classes))
    np.add.at(confusion, (answers, truth), 1 / np.bincount(truth)[truth])
    renamed = optimize.linear_sum_assignment(confusion, maximize=True)[1]
    best = metrics.balanced_accuracy(truth, renamed[answers])
    advice = f"{_CHECK} Check also the order of task_model.classes."
    if best > chance + 2 * margin:
        advice = f"In another class order it would score {best:.2f}: set task_model.classes."
    return [
        f"The task model is near or below chance on your raw images (balanced accuracy "
        f"{score:.2f}, chance {chance:.2f}). {advice}"
    ]
