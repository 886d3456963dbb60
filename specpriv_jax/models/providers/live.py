"""The part of a provider that is the same for every user's model that can be shown pictures."""

import abc
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from scipy import special

from specpriv_jax.common.console import progress, say
from specpriv_jax.common.files import digest
from specpriv_jax.data.corpus import Corpus
from specpriv_jax.engine.loop import Loop
from specpriv_jax.engine.stage import Results
from specpriv_jax.errors import SpecprivError
from specpriv_jax.models.providers import common
from specpriv_jax.models.providers.base import Classify, Served
from specpriv_jax.models.providers.calling import Composed, Outside, obstacle_to_gradients
from specpriv_jax.models.providers.kept import KeptOutputs
from specpriv_jax.models.providers.own import Own
from specpriv_jax.models.providers.review import CHECK_INPUT
from specpriv_jax.models.providers.view import Layout, View
from specpriv_jax.nets import probing

BEHAVIOUR = f"task model's {probing.ENDING}"
_BATCH_VALUES, _LARGEST_BATCH = 1_300_000, 128  # a batch is 8 photos of 224 pixels
_CHECKED_PHOTOS = 4, 32  # the fewest and the most on which JAX is compared with the model


class Live(Own):
    """A kind says how its model is tried out and run, and how that is done in JAX if it can be."""

    is_probed = True  # whether another model can have the same `name`

    @abc.abstractmethod
    def _layouts(self) -> list[Layout]:
        """The inputs that the model may want, likeliest first."""

    @abc.abstractmethod
    def _run(self, inputs: np.ndarray) -> np.ndarray:
        """The model's outputs (n, outputs) for its float32 inputs."""

    @abc.abstractmethod
    def _in_jax(self) -> tuple[Classify, Any]:
        """`_run` as a hashable function of weights and inputs, and the weights. It may raise."""

    @property
    def can_be_asked(self) -> bool:
        """Whether `ask` works."""
        return True

    def identity(self) -> dict[str, str]:
        """The model's `name` and, where that cannot tell it from another, its behaviour."""
        return {"model": self.name} | ({BEHAVIOUR: self._behaviour} if self._behaviour else {})

    @property
    def view(self) -> View:
        """How it frames a photo and scales its pixels."""
        return self._form[0]

    @property
    def width(self) -> int:
        """How many outputs it has."""
        return self._form[1]

    def fit(self, task: str, corpus: Corpus, loop: Loop, seed: int) -> Results:
        """Records its answers on every original photo, and finds out whether it has gradients."""
        kept = self._kept(corpus)
        self._collect(corpus, kept)
        if self._behaviour and not probing.alike(self._behaviour, self._probe()):
            kept.discard()
            raise SpecprivError("The task model was replaced while it answered. Train again.")
        outputs = kept.read()
        results = self._record(task, corpus, outputs)
        if obstacle := self._obstacle(corpus, outputs):
            say(f"task model: no gradients ({obstacle}), so an imitation stands in where needed.")
        del outputs  # Windows cannot delete a file that is mapped
        kept.discard()
        return results | {"layout": self.view.layout._asdict(), "has_gradients": not obstacle}

    def network(self, framed: bool = False) -> tuple[Classify, Any]:
        """A pure function to logits (n, classes), and its params."""
        head = self._head
        model, weights = self._in_jax() if self.has_gradients else (self._outside(), {})
        return Composed(self.view, model, head, framed), weights

    def ask(self, pictures: np.ndarray) -> np.ndarray:
        """The real model's logits (n, classes) for uint8 pictures as `frame` gives them."""
        parts = [np.empty((0, self.width), np.float32)]
        with progress("asking the task model", len(pictures), delay=10) as bar:
            for batch in common.batches(pictures, self._batch_size):
                parts.append(self._outputs(batch))
                bar.update(len(batch))
        return np.asarray(jax.jit(self._head)(np.concatenate(parts)))

    @functools.cached_property
    def _form(self) -> tuple[View, int]:
        """The view and the width: as stored, or else found by showing the model a grey picture."""
        settings, data, results = self.brief.settings, self.brief.data, self.brief.stage.results
        if self._is_as_stored:
            return View(settings, data, Layout(**results["layout"])), results["width"]
        failures = []
        for layout in self._layouts():
            try:
                view = View(settings, data, layout)
                grey = np.full((2, *view.shape), 128, np.uint8)
                return view, self._run(view.normalise(grey)).shape[1]
            except SpecprivError as failure:
                failures.append(failure)
        raise failures[0]

    @functools.cached_property
    def _behaviour(self) -> str:
        """Empty where the model cannot be asked, or answers at random, or its stage holds none."""
        stage = self.brief.stage
        if not (self.is_probed and self.can_be_asked):
            return ""
        if stage.hash:
            return self._probe() if BEHAVIOUR in stage.custom else ""
        first, second = self._probe(), self._probe()
        return first if probing.alike(first, second) else ""

    def _probe(self) -> str:
        with jax.default_matmul_precision("highest"):
            outputs = self._outputs(probing.pictures(self.view.shape))
        if outputs.min() >= 0 and outputs.max() <= 1:  # probabilities near 0 and 1 all look alike
            outputs = special.logit(outputs.clip(1e-4, 1 - 1e-4))
        return probing.behaviour(outputs)

    @property
    def _is_as_stored(self) -> bool:
        """Whether the stage already knows this model's form, so that it need not be tried out."""
        return self.brief.given is None and self._is_described_as_stored

    @property
    def _is_described_as_stored(self) -> bool:
        stage, settings = self.brief.stage, self.brief.settings
        if "layout" not in stage.results:
            return False
        stored = stage.record["settings"]["task_model"]
        return (
            tuple(stored["size"]) == settings.size and stored["output_name"] == settings.output_name
        )

    @property
    def _batch_size(self) -> int:
        return int(np.clip(_BATCH_VALUES // math.prod(self.view.shape), 1, _LARGEST_BATCH))

    def _outputs(self, pictures: np.ndarray) -> np.ndarray:
        outputs = self._run(self.view.normalise(pictures))
        if outputs.shape[1] != self.width:
            raise SpecprivError(
                f"The task model gave {outputs.shape[1]} outputs for an image, where it gave "
                f"{self.width} before."
            )
        if not np.isfinite(outputs).all():
            raise SpecprivError(f"The task model's outputs are not all finite. {CHECK_INPUT}")
        return outputs

    def _outside(self) -> Classify:
        return Outside(self._run, self.width)

    def _kept(self, corpus: Corpus) -> KeptOutputs:
        """It lies beside the stage, so that it outlasts a change to how the outputs are read."""
        described = (*common.FRAMING, *common.PIXELS, "output_name")
        shown = {name: getattr(self.brief.settings, name) for name in described}
        crop = self.brief.data.crop, self.brief.data.crop_center_y
        form = self.view.layout, self.width
        key = digest([self.name, corpus.dataset.fingerprint, shown, crop, form])
        path = self.brief.stage.folder.with_name(f".answers-{key[:16]}")
        if self.is_probed and not self._behaviour:  # nothing tells whose answers they are
            path.unlink(missing_ok=True)
        return KeptOutputs(path, self.width, self._behaviour)

    def _collect(self, corpus: Corpus, kept: KeptOutputs) -> None:
        """Adds to `kept` the outputs for the photos that it lacks."""
        count, done = len(corpus.dataset.images), len(kept)
        pictures = corpus.originals(self.view.frame, np.arange(done, count))
        with progress("task model's answers", count, initial=done) as bar:
            for batch in common.batches(pictures, self._batch_size):
                kept.append(self._outputs(batch))
                bar.update(len(batch))

    def _obstacle(self, corpus: Corpus, outputs: np.ndarray) -> str | None:
        """Why the model has no gradients, judged on photos from across the range of its answers."""
        if not self.brief.settings.gradients:
            return "task_model.gradients is false"
        ranked = np.argsort(self._answers[:, 0], kind="stable")
        count = int(np.clip(self._batch_size // 2, *_CHECKED_PHOTOS))
        middles = (np.arange(count) + 0.5) * len(ranked) / count
        rows = np.unique(ranked[middles.astype(int)])
        inputs = self.view.normalise(np.stack(list(corpus.originals(self.view.frame, rows))))
        return obstacle_to_gradients(self._in_jax, inputs, outputs[rows], self._tolerance)

    @property
    def _tolerance(self) -> float:
        """How far JAX may be from the model, as a share of its outputs' size."""
        return 1e-3

    def _served(self, model: bytes | Mapping[str, Any], output: str | None, framed: bool) -> Served:
        prepare = functools.partial(self.view.prepare, framed=framed)
        return Served(prepare, model, output, self._head, self.width)
