"""A task model that is trained here on the data's labels: `cnn` and `resnet18`."""

import functools
from typing import Any

import numpy as np

from specpriv_jax.common import metrics
from specpriv_jax.common.console import say
from specpriv_jax.data.corpus import Corpus
from specpriv_jax.engine.feed import Feed
from specpriv_jax.engine.inference import map_rows
from specpriv_jax.engine.loop import Loop, run_phase
from specpriv_jax.engine.stage import Results
from specpriv_jax.errors import SpecprivError
from specpriv_jax.models.providers import common
from specpriv_jax.models.providers.base import Classify
from specpriv_jax.models.providers.made import Made
from specpriv_jax.models.providers.view import Layout, View
from specpriv_jax.nets.classifiers import Classifier
from specpriv_jax.phases import task_model
from specpriv_jax.settings.task_model import TaskModelConfig


class Trained(Made):
    """A classifier of the decoded images. Its `network` takes only their size."""

    trains = True
    sees_originals = False

    @staticmethod
    def check(settings: TaskModelConfig) -> None:
        """Refuses the settings that describe a user's model."""
        if not 1 <= len(settings.widths) <= 6:
            raise SpecprivError(
                f"task_model.widths must list 1 to 6 layers, not {len(settings.widths)}."
            )
        foreign = (*common.FRAMING, *common.PIXELS, *common.OUTPUTS)
        common.refuse_changes(settings, foreign, "with --task-model")

    @functools.cached_property
    def view(self) -> View:
        """It sees the decoded images as they are."""
        data = self.brief.data
        return View(self.brief.settings, data, Layout(data.size, data.size, data.channels))

    def fit(self, task: str, corpus: Corpus, loop: Loop, seed: int) -> Results:
        """Trains on class-balanced batches, and then balances the thresholds on validation data."""
        settings, images = self.brief.settings, corpus.dataset.images
        truth, classes = corpus.dataset.labels[task]
        rows = common.labelled(corpus.splits.train, truth)
        model = Classifier(settings, len(classes))
        problem = task_model.Problem(model, images.shape[1:], settings.steps(len(rows)))
        columns = {"images": images, "labels": truth}
        feed = Feed(columns, rows, settings.batch_size, seed, balance=truth[rows])
        params = run_phase(task_model, problem, feed, loop)
        # A rare class's few images are memorised, which moves the threshold against it on new ones.
        rows = common.labelled(corpus.splits.validation, truth)
        logits = map_rows(model, params, images, rows)
        offsets = metrics.balancing_offsets(logits, truth[rows])
        score = metrics.balanced_accuracy(truth[rows], (logits + offsets).argmax(1))
        say(f"task model: balanced accuracy {score:.3f} on validation data.")
        return {"offsets": offsets.tolist(), "validation_balanced_accuracy": score}

    def network(self, framed: bool = False) -> tuple[Classify, Any]:
        """The `Classifier` and its params."""
        return self._network

    @functools.cached_property
    def _network(self) -> tuple[Classifier, dict[str, Any]]:
        stage = self.brief.stage
        offsets = np.array(stage.results["offsets"], np.float32)
        return Classifier(self.brief.settings, len(offsets)), {**stage.params(), "offsets": offsets}

    def answers(self, corpus: Corpus, rows: np.ndarray) -> np.ndarray:
        """Its logits (rows, classes) on the decoded images."""
        return map_rows(*self._network, corpus.dataset.images, rows)
