"""Photos in memory, small models of them, and a way to fit a provider without a run."""

import jax
import numpy as np
import onnx
import onnx.parser

from specpriv_jax.data.corpus import Corpus
from specpriv_jax.data.records import Annotations, Dataset, Label, Splits
from specpriv_jax.engine.loop import Loop
from specpriv_jax.engine.stage import StageFolder
from specpriv_jax.models.providers.base import Brief
from specpriv_jax.settings.data import DataConfig
from specpriv_jax.settings.parse import to_plain
from specpriv_jax.settings.task_model import TaskModelConfig

DATA = DataConfig(size=32, channels=3)
COUNT = 150
_COLOURS = np.random.default_rng(0).integers(0, 256, (COUNT, 2, 2, 3), np.uint8)
PHOTOS = _COLOURS.repeat(16, 1).repeat(16, 2)
MEANS = PHOTOS.mean((1, 2)) / 255  # each channel's
REDDER = MEANS[:, 0] - MEANS[:, 2]
ROWS = np.arange(COUNT)
NAMES = [f"{row:03}.png" for row in ROWS]


def corpus_of(classes=("blue", "red"), values=REDDER > 0):
    labels = {"hue": Label(np.int32(values), classes)}
    annotations = Annotations(labels, official_test=ROWS >= 130)
    dataset = Dataset(PHOTOS, annotations, ROWS, "colours", NAMES)
    splits = Splits(*np.split(ROWS, [90, 125, 130]))
    return Corpus(dataset, splits, "key", lambda transform, rows: map(transform, PHOTOS[rows]))


def provider_of(kind, folder, given=None, **settings):
    return kind(Brief(TaskModelConfig(**settings), DATA, StageFolder(folder / "stage"), given))


def opened(kind, folder, given=None, **settings):
    return provider_of(kind, folder, given, **settings).open()


def identity_of(kind, folder, given=None, **settings):
    return provider_of(kind, folder, given, **settings).plan("hue", corpus_of, 0).custom


def fitted(kind, folder, given=None, corpus=None, **settings):
    """The task model of a finished stage, by the steps that the pipeline takes."""
    provider, corpus = provider_of(kind, folder, given, **settings), corpus or corpus_of()
    kind.check(TaskModelConfig(**settings))
    provider.name_task(corpus.dataset.labels, "hue")
    stage = provider.plan("hue", lambda: corpus, 0)
    stored = {"task_model": to_plain(TaskModelConfig(**settings)), "custom": stage.custom}
    stage.folder.begin(stored, {})
    stage.folder.finish(stage.build(Loop(folder=stage.folder.folder)), 0)
    return provider.open()


def classes_of(kind, folder, corpus=None, **settings):
    labels = (corpus or corpus_of()).dataset.labels
    return provider_of(kind, folder, **settings).name_task(labels, "hue")[1]


def margins(logits):
    return np.diff(logits)[:, 0]


def gradient_of(model):
    """Of the first photo's margin, summed over each channel."""
    network, params = model.network(False)
    photo = np.float32(PHOTOS[:1] / 255)
    return jax.jit(jax.grad(lambda x: jax.numpy.diff(network(params, x)).sum()))(photo).sum(
        (0, 1, 2)
    )


def write_graph(
    path, body, signature="(float[N,3,32,32] x) => (float[N,M] y)", opset=17, **weights
):
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": {opset}]> g {signature} {{{body}}}'
    )
    for name, value in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    onnx.save(model, path)
    return path
