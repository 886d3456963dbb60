"""What the server does with an index: it looks up a latent code, or a stored picture."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from scipy import special

from specpriv_jax.engine.feed import Feed
from specpriv_jax.engine.inference import map_rows
from specpriv_jax.engine.loop import Loop, run_phase
from specpriv_jax.nets.lookup import nearest
from specpriv_jax.nets.stack import Stack
from specpriv_jax.phases import codes

if TYPE_CHECKING:
    from specpriv_jax.pipeline.group import Task

Array = jax.Array
_DRAWS, _STEPS = 2048, 150


class Codebook(struct.PyTreeNode):
    """For each index, a latent code to decode, or with a `Lookup` the slot of a picture."""

    entries: Array | np.ndarray  # (codewords, latent) floats, or (codewords,) slots

    def __len__(self) -> int:
        return len(self.entries)

    def restore(self, stack: Stack, indices: Any) -> Array:
        """The pictures in [0, 1] for indices (n,)."""
        entries = jnp.asarray(self.entries)[indices]
        return stack.decode(entries) if stack.lookup is None else stack.lookup.pictures_at(entries)

    def answer(self, stack: Stack, indices: Any) -> Array:
        """The task model's logits (n, classes) on those pictures."""
        entries = jnp.asarray(self.entries)[indices]
        return stack.serve(entries) if stack.lookup is None else stack.lookup.logits_at(entries)


def fit_codebook(task: "Task", wanted: np.ndarray) -> tuple[Codebook, np.ndarray]:
    """A codebook on which the server's scores are `wanted` (codewords, classes), as nearly as
    can be, and the scores that it does get."""
    if (lookup := task.stack.lookup) is not None:
        slots = np.asarray(nearest(lookup.logits, wanted), np.int32)
        return Codebook(slots), special.softmax(np.asarray(lookup.logits)[slots], axis=1)
    entries = _fit_codes(task.stack, wanted, task.seed("codebook"))
    return Codebook(entries), np.exp(_log_scores(task.stack, entries))


def _fit_codes(stack: Stack, wanted: np.ndarray, seed: int) -> np.ndarray:
    """They start from draws of the prior, not from images, so that none is a person's face."""
    count = len(wanted)
    draws = np.random.default_rng(seed).standard_normal((_DRAWS, stack.latent), np.float32)
    fit_of_draws = _log_scores(stack, draws) @ wanted.T
    start = draws[fit_of_draws.argmax(0)]
    columns = {"index": np.arange(count, dtype=np.int32), "values": start, "targets": wanted}
    problem = codes.Problem(stack, start, np.zeros(stack.latent, bool), _STEPS)
    fitted = run_phase(codes, problem, Feed(columns, np.arange(count), count, seed), Loop())
    improved = (_log_scores(stack, fitted) * wanted).sum(1) >= fit_of_draws.max(0)
    return np.where(improved[:, None], fitted, start)


def _log_scores(stack: Stack, z: np.ndarray) -> np.ndarray:
    return special.log_softmax(map_rows(Stack.serve, stack, z), axis=1)
