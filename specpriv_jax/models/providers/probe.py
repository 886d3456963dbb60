"""A task model for a user who has none: a linear layer on a frozen pretrained network."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from scipy import special

from specpriv_jax.common import metrics
from specpriv_jax.common.console import progress, say
from specpriv_jax.data.corpus import Corpus
from specpriv_jax.data.records import Label
from specpriv_jax.engine.loop import Loop
from specpriv_jax.engine.stage import Results
from specpriv_jax.errors import SpecprivError
from specpriv_jax.models.pretrained.backbones import Backbone, absolute, open_backbone
from specpriv_jax.models.pretrained.features import embed, features_of
from specpriv_jax.models.providers import common
from specpriv_jax.models.providers.base import Classify
from specpriv_jax.models.providers.made import Made
from specpriv_jax.models.providers.view import Layout, View, sides
from specpriv_jax.settings.task_model import TaskModelConfig

Array = jax.Array
Layer = dict[str, np.ndarray]  # a `kernel` (features, classes) and a `bias` (classes,)
SIZE = 224
_PENALTIES = (1.0, 1e-1, 1e-2, 1e-3, 1e-4)  # on half the squared weights, beside the mean loss
_ABSENT_BIAS = -30.0  # below the others, for a class that the training data lacks


@dataclasses.dataclass(frozen=True)
class _Network:
    view: View
    backbone: Backbone
    framed: bool

    def __call__(self, params: Any, images: Array) -> Array:
        features = self.backbone(params["backbone"], self.view.prepare(images, self.framed))
        return _logits(params, features)


class Probe(Made):
    """The network is `task_model.source`. The stage holds the layer, and the answers."""

    trains = False
    sees_originals = True

    @staticmethod
    def check(settings: TaskModelConfig) -> None:
        """Of the settings that describe a model, it takes only one `size`."""
        if len(settings.size) > 1:
            raise SpecprivError("task_model.size must be one number for a probe.")
        foreign = [*common.FRAMING, *common.PIXELS, *common.OUTPUTS]
        foreign.remove("size")
        common.refuse_changes(settings, foreign, "with --task-model")

    def identity(self) -> dict[str, str]:
        """The network's weights, wherever they were read from."""
        return {"weights": self._backbone.fingerprint}

    def classes(self, task: str, label: Label | None) -> tuple[str, ...]:
        """The label's classes, once the network is found to be usable."""
        if not self._backbone.has_gradients:
            raise SpecprivError("task_model.source must be a network that runs in JAX.")
        return super().classes(task, label)

    @functools.cached_property
    def view(self) -> View:
        """A colour square, cropped as the data is."""
        return View(
            self.brief.settings, self.brief.data, Layout(*sides(self.brief.settings, SIZE), 3)
        )

    def fit(self, task: str, corpus: Corpus, loop: Loop, seed: int) -> Results:
        """Fits the layer with each penalty, and keeps the best on validation data."""
        say(f"task model: a linear layer on {self.brief.settings.source}.")
        features = features_of(self._backbone, corpus, self.brief.data)
        truth, classes = corpus.dataset.labels[task]
        train = common.labelled(corpus.splits.train, truth)
        held = common.labelled(corpus.splits.validation, truth)
        layers = _fit_layers(features[train], truth[train], len(classes))
        merits = [_merit(_logits(layer, features[held]), truth[held]) for layer in layers]
        best = merits.index(max(merits))
        self.brief.stage.save({**layers[best], "answers": _logits(layers[best], features)})
        score = merits[best][0]
        say(f"task model: balanced accuracy {score:.3f} on validation data.")
        return {
            "source": absolute(self.brief.settings.source),
            "penalty": _PENALTIES[best],
            "validation_balanced_accuracy": score,
        }

    def network(self, framed: bool = False) -> tuple[Classify, Any]:
        """A pure function to logits (n, classes), and its params."""
        backbone, stored = self._same_backbone(), self._stored
        params = {"backbone": backbone.params, "kernel": stored["kernel"], "bias": stored["bias"]}
        return _Network(self.view, backbone, framed), params

    def ask(self, pictures: np.ndarray) -> np.ndarray:
        """Its logits (n, classes) for uint8 pictures as `frame` gives them."""
        stream = progress("asking the task model", len(pictures), iterable=pictures, delay=10)
        return _logits(self._stored, embed(self._same_backbone(), stream))

    def answers(self, corpus: Corpus, rows: np.ndarray) -> np.ndarray:
        """Its stored logits (rows, classes) on the original photos."""
        return self._stored["answers"][rows]

    @functools.cached_property
    def _stored(self) -> dict[str, np.ndarray]:
        return self.brief.stage.params()

    @functools.cached_property
    def _backbone(self) -> Backbone:
        stage, source = self.brief.stage, self.brief.settings.source
        if stage.hash and stage.record["settings"]["task_model"].get("source") == source:
            source = stage.results.get("source", source)  # good from any working directory
        return open_backbone(source, self.picture_shape[0])

    def _same_backbone(self) -> Backbone:
        if self.identity() != self.brief.stage.custom:
            raise SpecprivError(
                f"{self.brief.settings.source} holds other weights than those that the task model "
                f"in {self.brief.stage.folder} was fitted on."
            )
        return self._backbone


def _logits(layer: Any, features: Any) -> Any:
    logits = features @ layer["kernel"] + layer["bias"][None]
    return logits - logits.mean(1, keepdims=True)


def _fit_layers(features: np.ndarray, truth: np.ndarray, classes: int) -> list[Layer]:
    """A class-balanced logistic regression on features (n, width) for each of the penalties."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    scaler = StandardScaler()
    scaled = scaler.fit_transform(features)
    model = LogisticRegression(class_weight="balanced", max_iter=2000, warm_start=True)
    layers = []
    for penalty in progress("linear layer", len(_PENALTIES), iterable=_PENALTIES, delay=10):
        model.set_params(C=1 / (penalty * len(truth))).fit(scaled, truth)
        weights = model.coef_.T / scaler.scale_[:, None]
        offsets = model.intercept_ - scaler.mean_ @ weights
        kernel = np.zeros((features.shape[1], classes), np.float32)
        bias = np.full(classes, _ABSENT_BIAS, np.float32)
        bias[model.classes_] = 0
        scored = model.classes_[-len(offsets) :]  # of two classes, only the second has weights
        kernel[:, scored], bias[scored] = weights, offsets
        layers.append({"kernel": kernel, "bias": bias})
    return layers


def _merit(logits: np.ndarray, truth: np.ndarray) -> tuple[float, float]:
    """The balanced accuracy and, to break its ties, the balanced log likelihood."""
    likelihoods = special.log_softmax(logits, axis=1)[np.arange(len(truth)), truth]
    likelihood = np.average(likelihoods, weights=1 / np.bincount(truth)[truth])
    return metrics.balanced_accuracy(truth, logits.argmax(1)), float(likelihood)
