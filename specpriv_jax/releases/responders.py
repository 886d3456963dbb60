"""The server's half: from codes, or from a codebook's entries, to pictures and the model's answers.

`Decoding` runs the decoder and the task model. `Stored` serves where there is no decoder or the
model has no gradients: it picks one of a few pictures whose real answers are known.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from scipy import special

from specpriv_jax.engine.feed import Feed
from specpriv_jax.engine.inference import map_rows
from specpriv_jax.engine.loop import Loop, run_phase
from specpriv_jax.engine.trees import Arrays
from specpriv_jax.nets.stack import Stack
from specpriv_jax.phases import codes

_DRAWS, _STEPS = 2048, 150
_OTHER_CLASS = 4.0  # more than any squared distance between two sets of probabilities


class Response(NamedTuple):
    """What the server makes of a batch of uploads. Each part is computed when it is called."""

    pictures: Callable[[], Array]  # in [0, 1]: what it hands its model
    logits: Callable[[], Array]  # (n, classes): the model's answers on those


class Codebook(NamedTuple):
    """Entries for `Responder.to_entries`, and the probabilities that the model gives on each."""

    entries: np.ndarray
    scores: np.ndarray
    advice: str  # what to try where a class is not reached
    warnings: list[str]


class Responder(Protocol):
    """One task's server, as a pytree of pure functions."""

    @property
    def place(self) -> int:
        """Which of the tasks that share an upload it serves."""

    @property
    def decodes(self) -> bool:
        """Whether a picture is made from its code. Otherwise it is stored as the model takes it."""

    @property
    def latent(self) -> int:
        """How many dimensions a code has."""

    @property
    def imitation(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The kernel and the bias of a linear imitation of the model, if it holds one."""

    def serve(self, z: Array) -> Array:
        """The logits for codes (n, latent), or an imitation of them, in a differentiable form."""

    def to_codes(self, z: Array) -> Response:
        """The response to codes (n, latent)."""

    def to_entries(self, entries: Array) -> Response:
        """The response to a batch of a `codebook`'s entries."""

    def codebook(self, wanted: np.ndarray, seed: int) -> Codebook:
        """Entries on which the model gives the `wanted` probabilities, as nearly as can be."""

    def using(self, stack: Stack) -> Self:
        """The same with other networks."""


class Decoding(struct.PyTreeNode):
    """The decoder, and then the task model. An entry is a code."""

    stack: Stack
    place: int = struct.field(pytree_node=False, default=0)
    decodes, imitation = True, None

    @property
    def latent(self) -> int:
        return self.stack.latent

    def serve(self, z: Array) -> Array:
        return self.stack.serve(z)

    def to_codes(self, z: Array) -> Response:
        return Response(lambda: self.stack.decode(z), lambda: self.stack.serve(z))

    def to_entries(self, entries: Array) -> Response:
        return self.to_codes(entries)

    def codebook(self, wanted: np.ndarray, seed: int) -> Codebook:
        """The codes start from draws of the prior, not from images, so that none is a face."""
        count = len(wanted)
        draws = np.random.default_rng(seed).standard_normal((_DRAWS, self.latent), np.float32)
        fit_of_draws = self._log_scores(draws) @ wanted.T
        start = draws[fit_of_draws.argmax(0)]
        columns = {"index": np.arange(count, dtype=np.int32), "values": start, "targets": wanted}
        problem = codes.Problem(self, start, np.zeros(self.latent, bool), _STEPS)
        fitted = run_phase(codes, problem, Feed(columns, np.arange(count), count, seed), Loop())
        improved = (self._log_scores(fitted) * wanted).sum(1) >= fit_of_draws.max(0)
        entries = np.where(improved[:, None], fitted, start)
        scores, advice = np.exp(self._log_scores(entries)), "Train the networks longer."
        error = np.abs(scores - wanted).max()
        warnings = [f"Its scores are up to {error:.2f} away from their calibration."]
        return Codebook(entries, scores, advice, warnings if error > 0.05 else [])

    def using(self, stack: Stack) -> Self:
        return self.replace(stack=stack)

    def _log_scores(self, z: np.ndarray) -> np.ndarray:
        return special.log_softmax(map_rows(Stack.serve, self.stack, z), axis=1)


class Stored(struct.PyTreeNode):
    """Pictures with the model's real answers. An entry is a picture's slot.

    A linear imitation of the model reads a code, and leads to the picture with the nearest scores.
    """

    kernel: Arrays  # (latent, classes)
    bias: Arrays  # (classes,)
    pictures: Arrays  # uint8 (slots, height, width, channels)
    logits: Arrays  # (slots, classes)
    place: int = struct.field(pytree_node=False, default=0)
    decodes = False

    @property
    def latent(self) -> int:
        return len(self.kernel)

    @property
    def imitation(self) -> tuple[np.ndarray, np.ndarray]:
        return np.asarray(self.kernel), np.asarray(self.bias)

    def serve(self, z: Array) -> Array:
        return z @ self.kernel + self.bias[None]

    def to_codes(self, z: Array) -> Response:
        return self.to_entries(nearest(self.logits, jax.nn.softmax(self.serve(z))))

    def to_entries(self, entries: Array) -> Response:
        return Response(
            lambda: jnp.asarray(self.pictures)[entries] / jnp.float32(255),
            lambda: jnp.asarray(self.logits)[entries],
        )

    def codebook(self, wanted: np.ndarray, seed: int) -> Codebook:
        slots = np.asarray(nearest(self.logits, wanted), np.int32)
        scores = special.softmax(np.asarray(self.logits)[slots], axis=1)
        return Codebook(slots, scores, "Name a folder with such pictures as gallery.source.", [])

    def using(self, stack: Stack) -> Self:
        return self


class ImitatedStack(Stack):
    """The networks of a task whose server is `Stored`, so that phases get its imitation."""

    stored: Stored

    def decode(self, z: Array) -> Array:
        return self.stored.to_codes(z).pictures()

    def serve(self, z: Array) -> Array:
        return self.stored.serve(z)


def nearest(logits: Arrays, wanted: Arrays) -> Array:
    """For `wanted` probabilities (n, classes), the rows (n,) of `logits` that have the same class
    and the nearest scores."""
    scores = jax.nn.softmax(logits)
    closeness = 2 * wanted @ scores.T - (scores**2).sum(1)[None]
    differs = wanted.argmax(1)[:, None] != scores.argmax(1)[None]
    return (closeness - jnp.where(differs, _OTHER_CLASS, 0)).argmax(1)


def pictures_of(responder: Responder, z: np.ndarray) -> np.ndarray:
    """The uint8 pictures for any number of codes."""
    return map_rows(_picture_bytes, responder, z)


def _picture_bytes(responder: Responder, z: Array) -> Array:
    return (responder.to_codes(z).pictures() * 255).round().astype(jnp.uint8)
