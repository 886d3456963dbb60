"""The part of a provider that is the same for every task model that is made here."""

import abc
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from specpriv_jax.data.corpus import Corpus
from specpriv_jax.data.records import Label
from specpriv_jax.engine.inference import map_rows
from specpriv_jax.errors import SpecprivError, unknown
from specpriv_jax.models.providers.base import Classify, Given, Served
from specpriv_jax.models.providers.framing import Framing

_PROBES = 4


class Made(Framing):
    """A JAX classifier that learns one of the data's labels. A kind adds `check` and `fit`."""

    has_gradients = True
    can_be_asked = True

    @abc.abstractmethod
    def network(self, framed: bool = False) -> tuple[Classify, Any]:
        """A pure function to logits (n, classes), and its params."""

    @staticmethod
    def claims(given: Given) -> bool:
        """Never: it is chosen by name."""
        return False

    def identity(self) -> dict[str, str]:
        """Empty, since the settings say all."""
        return {}

    def reopened(self) -> Given | None:
        """None, since nothing was passed."""
        return None

    def name_task(self, labels: Mapping[str, Label], asked: str | None) -> str | None:
        """`asked`, which must be a label."""
        if not labels:
            raise SpecprivError(
                "The data has no labels. Add a labels.csv or a folder for each class, or pass "
                "your own model as --task-model."
            )
        if asked is not None and asked not in labels:
            raise unknown("task", asked, labels)
        return asked

    def classes(self, task: str, label: Label | None) -> tuple[str, ...]:
        """The label's own classes."""
        if label is None:
            raise SpecprivError(f"The data has no label '{task}' to learn from.")
        return label.classes

    def ask(self, pictures: np.ndarray) -> np.ndarray:
        """Its logits (n, classes) for uint8 pictures as `frame` gives them."""
        return map_rows(*self.network(framed=True), pictures)

    def truth(self, task: str, corpus: Corpus) -> Label:
        """The label that it learned."""
        return corpus.dataset.labels[task]

    def export(self, framed: bool = False) -> Served | None:
        """The network as a graph from pictures in [0, 1] to logits."""
        from specpriv_jax.models.onnx_io.conversion import to_onnx

        def prepare(images: jax.Array) -> jax.Array:
            return self.view.prepare(images, framed)

        probes = np.random.default_rng(0).random((_PROBES, *self.picture_shape), np.float32)
        network, params = self.network(framed=True)
        classify = functools.partial(network, params)
        graph, logits = to_onnx(classify, probes, ("inputs", "outputs"))
        return Served(prepare, graph, None, lambda outputs: outputs, logits.shape[1])
