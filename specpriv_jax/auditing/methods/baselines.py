"""The baselines as methods to audit: filters, Cloak and PAN."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from specpriv_jax.auditing.attacks import heads
from specpriv_jax.auditing.attacks.pixels import as_bytes
from specpriv_jax.auditing.cache import Cache
from specpriv_jax.auditing.methods import cloak, filters, pan
from specpriv_jax.auditing.methods.base import Method, Server, of_pictures
from specpriv_jax.auditing.sample import Sample
from specpriv_jax.engine.feed import Feed
from specpriv_jax.engine.inference import map_rows
from specpriv_jax.engine.loop import Loop, run_phase
from specpriv_jax.nets.classifiers import Cnn
from specpriv_jax.settings.audit import PanWeights
from specpriv_jax.settings.training import OptimizerConfig

CLOAK_WEIGHTS = (0.03, 0.3)
_BATCH, _CHUNK, _IMITATION_WIDTHS = 64, 256, (16, 32, 48, 64)


@dataclasses.dataclass(frozen=True)
class Baselines:
    """Makes each baseline for these `tasks`. PAN hides each of the `private` attributes in turn."""

    sample: Sample
    server: Server
    tasks: Sequence[str]
    private: Sequence[str]
    cache: Cache

    def __iter__(self) -> Iterator[Method]:
        """One at a time, since each holds a picture of every row while it is in use."""
        if self.server.sees_originals:
            yield self._sent_to_server("resized", {}, self.sample.images)
        for change in filters.FILTERS:
            yield self.filtered(change)
        for weight in CLOAK_WEIGHTS:
            yield self.cloaked(weight)
        for private in self.private if len(self.tasks) == 1 else ():  # PAN has one task head
            for weights in self.sample.config.pan.values():
                yield self.adversarial(private, weights)

    @property
    def sent(self) -> int:
        """How many of them send the test images to the task models."""
        return self.server.sees_originals + len(filters.FILTERS) + len(CLOAK_WEIGHTS)

    def filtered(self, change: filters.Filter) -> Method:
        """Noise, a blur or pixelation."""
        params = change.params(self.sample.dataset.images.shape[1:])
        make = functools.partial(filters.filtered, self.sample, change)
        method = self._sent_to_server(change.name, params, make)
        if "values" in params:
            method.facts["upload_bytes"] = params["values"]
        return dataclasses.replace(method, fitted=False, shared=True)

    def cloaked(self, noise_weight: float) -> Method:
        """Cloak, trained against the task models, or imitations where those give no gradients."""
        name = f"cloak_{noise_weight:g}"
        learned = functools.cache(
            lambda: self.cache("cloak", name, lambda: self._train_cloak(name, noise_weight))
        )

        def make(places: np.ndarray) -> np.ndarray:
            images = self.sample.images(places) / np.float32(255)
            generators = [np.random.default_rng(place) for place in places.tolist()]
            draws = np.stack([g.standard_normal(images.shape[1:], np.float32) for g in generators])
            sifted = cloak.sift(learned()["params"], learned()["suppressed"], images, draws)
            return as_bytes(np.asarray(sifted))

        against = "the task model" if self.server.networks else "an imitation"
        return self._sent_to_server(name, {"noise_weight": noise_weight, "against": against}, make)

    def adversarial(self, private: str, weights: PanWeights) -> Method:
        """PAN. It answers with its own task head."""
        sample, values = self.sample, dataclasses.astuple(weights)
        name = f"pan_{private}_{'_'.join(f'{value:g}' for value in values)}"

        @functools.cache
        def outputs() -> tuple[np.ndarray, np.ndarray]:
            trained = self._train_pan(name, private, values)
            return map_rows(pan.apply, trained, sample.dataset.images, sample.rows)

        epochs = sample.config.pan_epochs
        params = {"hides": private, "weights": dataclasses.asdict(weights), "epochs": epochs}
        method = of_pictures(sample, name, [name, values], params, lambda at: outputs()[0][at])
        return dataclasses.replace(method, answers=lambda: outputs()[1][sample.parts.test, None])

    def _sent_to_server(
        self, name: str, params: dict[str, Any], make: Callable[[np.ndarray], np.ndarray]
    ) -> Method:
        sample, ask = self.sample, self.server.ask

        def in_chunks(places: np.ndarray) -> np.ndarray:
            parts = np.split(places, range(_CHUNK, len(places), _CHUNK))
            return np.concatenate([make(part) for part in parts])

        everything = functools.cache(lambda: in_chunks(np.arange(len(sample.rows))))
        method = of_pictures(sample, name, name, params, lambda places: everything()[places])
        if ask is None:
            return method
        test = sample.places(sample.parts.test)
        return dataclasses.replace(method, answers=lambda: ask(in_chunks(test)))

    def _train_cloak(self, name: str, noise_weight: float) -> dict[str, Any]:
        sample, rows = self.sample, self.sample.rows[self.sample.parts.train]
        models, weights = zip(*(self.server.networks or self._imitations), strict=True)
        answers = np.zeros((len(sample.dataset.images), len(models)), np.int32)
        answers[rows] = self.server.answers(rows)
        columns = {"images": sample.dataset.images, "answers": answers}
        feed = Feed(columns, rows, _BATCH, seed=0, balance=answers[rows, 0])
        nothing = np.zeros(sample.dataset.images.shape[1:], bool)
        steps = math.ceil(sample.config.cloak_steps / 2)
        first = cloak.Problem(steps, models, weights, np.float32(noise_weight), nothing, np.True_)
        params = run_phase(cloak, first, feed, Loop(f"{name}: noise"))
        suppressed = np.asarray(cloak.deviations(params) > cloak.SUPPRESSED_ABOVE)
        second = first.replace(suppressed=suppressed, learns_noise=np.False_)
        params = run_phase(cloak, second, feed, Loop(f"{name}: constants"), params)
        return {"params": params, "suppressed": suppressed}

    @functools.cached_property
    def _imitations(self) -> Sequence[tuple[Callable[[Any, jax.Array], jax.Array], Any]]:
        """For each task, a small CNN that learns the task model's answers."""
        sample, places = self.sample, self.sample.places(self.sample.parts.train)
        images, found = sample.images(places), []
        optimizer = OptimizerConfig("muon", 4e-3, weight_decay=0.05)
        for task, answers in zip(
            self.tasks, self.server.answers(sample.rows[places]).T, strict=True
        ):
            classes = len(sample.labels[task].classes)
            labels = np.eye(classes, dtype=np.float32)[answers]
            network = Cnn(_IMITATION_WIDTHS, classes)
            problem = heads.problem(network, optimizer, sample.config.cnn_steps, labels)
            feed = Feed({"inputs": images, "targets": labels}, places, _BATCH, seed=0)
            params = run_phase(heads, problem, feed, Loop(f"imitation of {task}"), images[:1])
            found.append((heads.scores, (problem, params)))
        return found

    def _train_pan(self, name: str, private: str, weights: tuple[float, ...]) -> tuple[Any, Any]:
        sample, config = self.sample, self.sample.config
        task, hidden = (sample.dataset.labels[label] for label in (self.tasks[0], private))
        rows = np.setdiff1d(sample.splits.train, sample.rows[sample.parts.validation])
        rows = rows[(task.values[rows] >= 0) & (hidden.values[rows] >= 0)]
        counts = np.bincount(hidden.values[rows], minlength=len(hidden.classes))
        problem = pan.Problem(
            pan.Network(config.pan_width, len(task.classes), len(hidden.classes)),
            math.ceil(config.pan_epochs * len(rows) / _BATCH),
            np.array(weights, np.float32),
            (counts.mean() / np.maximum(counts, 1)).astype(np.float32),
        )
        images = sample.dataset.images
        columns = {"images": images, "task": task.values, "private": hidden.values}
        feed = Feed(columns, rows, _BATCH, seed=0, balance=task.values[rows])
        folder = self.cache.path("pan", [name, weights])
        loop = Loop(name, folder and folder.with_suffix(""))
        return problem, run_phase(pan, problem, feed, loop, np.asarray(images[:1]))
