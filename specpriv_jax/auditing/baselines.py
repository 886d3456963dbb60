"""The noise and PAN baselines as methods to audit."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from specpriv_jax.auditing import noise, pan, pixels
from specpriv_jax.auditing.auditor import Auditor
from specpriv_jax.auditing.subject import Method, Subject
from specpriv_jax.engine.feed import Feed
from specpriv_jax.engine.inference import map_rows
from specpriv_jax.engine.loop import Loop, run_phase
from specpriv_jax.nets.stack import Stack
from specpriv_jax.settings.audit import PanWeights

_PAN_BATCH = 64


def methods(auditor: Auditor, stack: Stack) -> Iterator[Method]:
    """One at a time, since each holds a picture of every row while it is in use."""
    for baseline in noise.BASELINES:
        yield noisy(auditor.subject, stack, baseline)
    for private in auditor.private:
        for weights in auditor.subject.config.pan.values():
            yield _adversarial(auditor, private, weights)


def noisy(subject: Subject, stack: Stack, baseline: noise.Noise) -> Method:
    size, test = subject.dataset.images[0].size, subject.places(subject.parts.test)
    everything = functools.cache(lambda: baseline.pictures(subject, np.arange(len(subject.rows))))
    method = _from_pictures(
        subject, baseline.name, baseline.name, baseline.params(size), everything
    )
    return dataclasses.replace(
        method,
        answers=lambda: map_rows(Stack.classify, stack, baseline.pictures(subject, test)).argmax(1),
        shared=True,
    )


def _from_pictures(subject: Subject, name: str, key: Any, params: Any, everything: Any) -> Method:
    def pictures(places: np.ndarray) -> np.ndarray:
        return everything()[places]

    return Method(
        name,
        key,
        params,
        subject.dataset.images[0].size,
        lambda: pixels.fit(subject, pictures).scores,
        pictures=pictures,
        kind="baseline",
        from_pixels=True,
    )


def _adversarial(auditor: Auditor, private: str, weights: PanWeights) -> Method:
    subject, config, values = auditor.subject, auditor.subject.config, dataclasses.astuple(weights)
    name = f"pan_{private}_{'_'.join(f'{value:g}' for value in values)}"
    key = [name, config.pan_epochs, config.pan_width]

    @functools.cache
    def outputs() -> tuple[np.ndarray, np.ndarray]:
        labels = [subject.dataset.labels[label] for label in (str(auditor.task), private)]
        rows = subject.splits.train
        rows = rows[(labels[0].values[rows] >= 0) & (labels[1].values[rows] >= 0)]
        counts = np.bincount(labels[1].values[rows], minlength=len(labels[1].classes))
        problem = pan.Problem(
            pan.Network(config.pan_width, *(len(label.classes) for label in labels)),
            math.ceil(config.pan_epochs * len(rows) / _PAN_BATCH),
            np.array(values, np.float32),
            np.float32(counts.mean() / np.maximum(counts, 1)),
        )
        images = subject.dataset.images
        columns = {"images": images, "task": labels[0].values, "private": labels[1].values}
        feed = Feed(columns, rows, _PAN_BATCH, seed=0, balance=labels[0].values[rows])
        folder = auditor.memo.path("pan", key)
        loop = Loop(name, folder and folder.with_suffix(""))
        params = run_phase(pan, problem, feed, loop, np.asarray(images[:1]))
        return map_rows(pan.apply, (problem, params), images, subject.rows)

    params = {"hides": private, "weights": dataclasses.asdict(weights), "epochs": config.pan_epochs}
    method = _from_pictures(subject, name, key, params, lambda: outputs()[0])
    return dataclasses.replace(method, answers=lambda: outputs()[1][subject.parts.test])
