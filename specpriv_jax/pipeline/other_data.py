"""A run's tasks with other data in place of the test split. All that was fitted stays as it is."""

import contextlib
import dataclasses
import functools
import itertools
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

from specpriv_jax.common.console import say
from specpriv_jax.data import arrays, cache, joining, likeness, sources
from specpriv_jax.data.corpus import Corpus
from specpriv_jax.data.records import UNKNOWN, Splits
from specpriv_jax.errors import SpecprivError, listed, spelled
from specpriv_jax.models.encoders.base import EncoderBrief, RunEncoder, encoder_kind
from specpriv_jax.pipeline.group import Member, TaskGroup
from specpriv_jax.settings.data import DataConfig

_FEWEST, _ASKED_AT_ONCE = 10, 256  # images


@contextlib.contextmanager
def tested_on(own: TaskGroup, given: object) -> Iterator[TaskGroup]:
    """The group, tested on what is `given`: a path, a name, arrays, or None for its own split."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        yield own if given is None else _OnOtherData(own, given, Path(scratch, "data"))


class _OnOtherData(TaskGroup):
    """Its rows are the run's own, and then the other data's."""

    def __init__(self, own: TaskGroup, given: object, scratch: Path) -> None:
        super().__init__(own.run, own.name, own.supplied)
        for member in own.members:
            if member.model.ask is None:
                raise SpecprivError(
                    f"The task model of {member.name} is a table of recorded answers, so it has "
                    "none for other test data. Train a run on a folder that holds both sets of "
                    "photos, with answers for all, and the new ones as its test split."
                )
        other = _read(self.config.data, given, scratch)
        warnings = _judge_labels(own, other)
        self.corpora, self.corpus = (own.corpus, other), joining.joined(own.corpus, other)
        brief = EncoderBrief(self.config, self.run.path, lambda: other, self.supplied.parts)
        self.encoder, self._other_encoder = own.encoder, encoder_kind(self.config)(brief)
        for member in self.members:
            _ask(member, other)
        count, name = len(other.dataset.images), other.key[:12]
        if copies := _copies(own.corpus, other):
            warnings.append(
                f"{copies:,} of the {count:,} test images are, or closely resemble, images that "
                "the run or its attackers were trained on, so accuracy and leaks may look too high."
            )
        self.report_folder = self.folder.path / "test-data" / name
        self.test_data = {"hash": name, "copies": copies, "warnings": warnings}

    def encoded(
        self, compute: Callable[[RunEncoder, np.ndarray], np.ndarray], rows: np.ndarray
    ) -> np.ndarray:
        """Each corpus has an encoder of its own, so that its cached features serve."""
        start, order = len(self.corpora[0].dataset.images), np.argsort(rows, kind="stable")
        first, second = np.split(rows[order], [(rows < start).sum()])
        shares = (self.encoder, first), (self._other_encoder, second - start)
        found = [compute(encoder, share) for encoder, share in shares if len(share)]
        return np.concatenate(found)[np.argsort(order)]


def _read(config: DataConfig, given: object, scratch: Path) -> Corpus:
    """All of the data, cropped and resized as the run's own."""
    config, source = dataclasses.replace(config, max_images=None, tables=(), split_values=()), None
    if isinstance(given, Mapping):
        source = arrays.read(given, config)
        cache.write(source, sources.preprocessing_of(config), None, scratch)
    elif isinstance(given, str | Path):
        config = dataclasses.replace(config, source=sources.named_by_user(given))
    else:
        raise SpecprivError("test_data must be a path or a mapping with 'images' and 'labels'.")
    dataset = cache.read(scratch if source else sources.decode(config))
    for note in dataset.notes:
        say(note)
    if (count := len(dataset.images)) < _FEWEST:
        raise SpecprivError(f"The test data has {count} image(s); it needs at least {_FEWEST}.")
    originals = functools.partial(sources.originals, config, dataset, source=source)
    splits = Splits(*np.split(np.arange(count), [0, 0, 0]))
    return Corpus(dataset, splits, dataset.fingerprint, originals)


def _judge_labels(own: TaskGroup, other: Corpus) -> list[str]:
    """Refuses data that cannot score a task. Returns warnings about the other labels."""
    tasks, warnings = [member.name for member in own.members], []
    for name, label in own.corpus.dataset.labels.items():
        values, strange = joining.matched(other.dataset, name, label.classes)
        fault = f"The test data's {name} has classes that the run's lacks: {listed(strange)}."
        if name in tasks and strange:
            raise SpecprivError(f"{fault} Rename them to {listed(label.classes)}, or remove them.")
        if name in tasks and len({*values.tolist()} - {UNKNOWN}) < 2:
            raise SpecprivError(
                f"The test data needs the label {name}, with at least two of its classes "
                f"({listed(label.classes)}). Its labels: {listed(other.dataset.labels) or 'none'}."
            )
        if strange:
            warnings.append(f"{fault} Those images count as unlabelled for it.")
    known, found = (
        [*x.dataset.labels, *x.dataset.annotations.numbers] for x in (own.corpus, other)
    )
    if new := [name for name in found if spelled(name, known) not in known]:
        warnings.append(f"The run's own data lacks {listed(new)}, so that is not measured.")
    return warnings


def _ask(member: Member, other: Corpus) -> None:
    """Adds the answers on the other originals to a model that has stored those on the run's own."""
    model, rows = member.model, other.splits.test
    if model.answers is None or model.ask is None:
        return
    where = ", at its address," if model.is_remote else ""
    say(f"Asking the task model of {member.name}{where} about {len(rows):,} test photos.")
    pictures, answers = other.originals(model.view.frame, rows), [model.answers]
    while batch := list(itertools.islice(pictures, _ASKED_AT_ONCE)):
        answers.append(model.ask(np.stack(batch)))
    member.model = dataclasses.replace(model, answers=np.concatenate(answers))


def _copies(own: Corpus, other: Corpus) -> int:
    seen = np.sort(np.concatenate([own.splits.train, own.splits.validation, own.splits.holdout]))
    sketches = (likeness.sketch(own.dataset.images[row]) for row in seen)
    return int(likeness.copies(map(likeness.sketch, other.dataset.images), sketches).sum())
