"""The stage that makes a `Lookup`: an imitation of the task model, and pictures to hand it."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from specpriv_jax.client.finding import find_images
from specpriv_jax.common.console import progress, say
from specpriv_jax.data.sources import preprocessing_of
from specpriv_jax.data.splits import subsample
from specpriv_jax.engine.loop import Loop
from specpriv_jax.engine.records import Results
from specpriv_jax.engine.stage import Stage, StageFolder
from specpriv_jax.errors import SpecprivError
from specpriv_jax.nets.lookup import nearest
from specpriv_jax.pipeline.synthesis import synthesise
from specpriv_jax.pipeline.task import Task
from specpriv_jax.releases.imitation import fitting_rows

MAX_GALLERY_FILES = 2000
_SLOTS, _MOST_LEVELS = 16, 5  # classes share the slots as levels of confidence
_MOST_SYNTHETIC, _ASKED_AT_ONCE = 128, 64


class Pictures(NamedTuple):
    """uint8 pictures as the task model takes them, and its logits on each."""

    pixels: np.ndarray
    logits: np.ndarray


def stage(task: Task, folder: StageFolder) -> Stage:
    """How the task's `Lookup` is made."""
    return Stage("lookup", folder, functools.partial(_build, task, folder), ("seed", "gallery"))


def wanted_scores(teacher: np.ndarray) -> np.ndarray:
    """Typical probabilities (slots, classes): for each class that the task model ever answers,
    the mean of all its answers of that class, and of equal shares of them by confidence."""
    answers = teacher.argmax(1)
    present = np.unique(answers)
    levels = int(np.clip(_SLOTS // len(present), 1, _MOST_LEVELS))
    wanted = []
    for answer in present:
        own = teacher[answers == answer]
        by_confidence = own[np.argsort(own[:, answer])]
        shares = np.array_split(by_confidence, levels - 1) if levels > 2 else []
        wanted += [share.mean(0) for share in (own, *shares) if len(share)]
    return np.array(wanted, np.float32)


def _build(task: Task, folder: StageFolder, loop: Loop) -> Results:
    head, provider = task.imitation, task.provider
    wanted = wanted_scores(task.teacher(fitting_rows(task)))
    if task.config.gallery.source is not None:
        found, origin = _public(task, Path(task.config.gallery.source), wanted), "public"
    elif provider.has_gradients and len(wanted) <= _MOST_SYNTHETIC:
        found, origin = _synthetic(task, wanted), "synthetic"
        reached = found.logits.argmax(1)
        if missed := sorted(set(wanted.argmax(1)) - set(reached)):
            names = ", ".join(task.classes[index] for index in missed)
            say(f"No synthetic picture makes the task model answer {names}; a photo stands in.")
            photos = _training(task, wanted[np.isin(wanted.argmax(1), missed)])
            found = Pictures(*map(np.concatenate, zip(found, photos, strict=True)))
            origin = "training"
    else:
        found, origin = _training(task, wanted), "training"
    folder.save({**head._asdict(), "pictures": found.pixels, "logits": found.logits})
    say(f"The server chooses among {len(found.logits)} {origin} pictures.")
    return {"pictures": origin, "slots": len(found.logits)}


def _synthetic(task: Task, wanted: np.ndarray) -> Pictures:
    provider = task.provider
    classify, params = provider.network(framed=True)
    pixels = synthesise(classify, params, provider.picture_shape, wanted, task.seed("pictures"))
    return Pictures(pixels, provider.ask(pixels))


def _training(task: Task, wanted: np.ndarray) -> Pictures:
    """Training photos, chosen by their answers, which are known already."""
    provider, rows = task.provider, fitting_rows(task)
    rows = rows[np.unique(nearest(task.teacher_logits(rows), wanted))]
    if provider.sees_originals:
        pixels = np.stack(list(task.corpus.originals(provider.frame, rows)))
    else:
        pixels = np.asarray(task.corpus.dataset.images[rows])
    return Pictures(pixels, task.teacher_logits(rows))


def _public(task: Task, folder: Path, wanted: np.ndarray) -> Pictures:
    """Pictures from the provider's own folder. Only the best so far are held in memory."""
    provider, preprocessing = task.provider, preprocessing_of(task.config.data)
    if not provider.can_be_asked:
        raise SpecprivError(
            "gallery.source needs a task model that can answer for new pictures. A server for "
            "recorded answers ships no picture at all, so leave it unset."
        )
    files = find_images([folder])
    files = [files[index] for index in subsample(np.arange(len(files)), MAX_GALLERY_FILES)]
    say(f"Showing the task model {len(files):,} pictures from {folder}.")
    best = None
    with progress("gallery", len(files)) as bar:
        for start in range(0, len(files), _ASKED_AT_ONCE):
            framed = []
            for file in files[start : start + _ASKED_AT_ONCE]:
                try:
                    framed.append(provider.frame(preprocessing.open(file, str(file))))
                except SpecprivError as error:
                    say(f"Skipped: {error}")
                bar.update()
            if framed:
                pool = Pictures(np.stack(framed), provider.ask(np.stack(framed)))
                if best is not None:
                    pool = Pictures(*map(np.concatenate, zip(best, pool, strict=True)))
                chosen = np.unique(nearest(pool.logits, wanted))
                best = Pictures(pool.pixels[chosen], pool.logits[chosen])
    if best is None:
        raise SpecprivError(f"None of the pictures in gallery.source, {folder}, could be read.")
    return best
