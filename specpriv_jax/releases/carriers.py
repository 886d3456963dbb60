"""The code that fills in what an upload of a few dimensions leaves out, and pictures of it."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from specpriv_jax.engine.feed import Feed
from specpriv_jax.engine.inference import map_rows
from specpriv_jax.engine.loop import Loop, run_phase
from specpriv_jax.nets.stack import Stack
from specpriv_jax.phases import codes
from specpriv_jax.releases.base import Gallery

if TYPE_CHECKING:
    from specpriv_jax.pipeline.group import Task
    from specpriv_jax.releases.indicator import IndicatorPolicy

_STEPS, _BATCH = 80, 64
_TRAVERSED, _SAMPLES_SHOWN = 6, 3


def make(task: "Task", policy: "IndicatorPolicy", name: str) -> np.ndarray:
    """The carrier (latent,) called `prior`, `sample` or `fitted`."""
    means = task.codes(task.train_rows)
    prior = np.zeros_like(means[0])
    if name == "prior":
        return prior
    if name == "sample":
        return np.random.default_rng(task.seed("sample")).choice(means)
    teacher = task.teacher(task.train_rows)
    columns = {
        "index": np.zeros(len(means), np.int32),
        "values": policy.received(means),
        "targets": teacher,
    }
    feed = Feed(
        columns, np.arange(len(means)), _BATCH, task.seed("carrier"), balance=teacher.argmax(1)
    )
    kept = np.isin(np.arange(len(prior)), policy.kept)
    return run_phase(
        codes, codes.Problem(task.serving_stack, prior[None], kept, _STEPS), feed, Loop()
    )[0]


def galleries(task: "Task", policy: "IndicatorPolicy", rows: np.ndarray) -> list[Gallery]:
    """The paper's figures 6, 7 and 11, for those rows of the data."""
    means, train = task.codes(rows), task.codes(task.train_rows)

    def pictures(z: np.ndarray) -> np.ndarray:
        return map_rows(_decode_bytes, task.stack, z)

    def onto(carrier: np.ndarray) -> np.ndarray:
        return pictures(policy.replace(carrier=carrier).received(means))

    traversals = {}
    for dimension in policy.kept[:_TRAVERSED]:
        z = np.tile(means[0], (len(means), 1))
        low, high = np.quantile(train[:, dimension], (0.01, 0.99))
        z[:, dimension] = np.linspace(low, high, len(z))
        traversals[f"dimension {dimension}"] = pictures(z)
    moved = {
        "original": np.asarray(task.dataset.images[rows]),
        "others zeroed": onto(np.zeros_like(means[0])),
    }
    for number, carrier in enumerate(train[:_SAMPLES_SHOWN], start=1):
        moved[f"sample carrier {number}"] = onto(carrier)
    found = [
        Gallery(
            "Traversals of the marked dimensions",
            "One image's code, with one kept dimension moved across its range (figure 6).",
            traversals,
        ),
        Gallery(
            "The kept dimensions on other carriers",
            "The rest set to zero (figure 7), or taken from a training image (figure 11). The "
            "upload, and so what leaks, is the same in every row.",
            moved,
        ),
    ]
    return [gallery for gallery in found if gallery.rows]


def _decode_bytes(stack: Stack, z: jax.Array) -> jax.Array:
    return (stack.decode(z) * 255).round().astype(jnp.uint8)
