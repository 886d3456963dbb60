"""What a run's concepts look like: captions from the labels, and pictures of nobody in the data.

Neither changes an upload, so no stage stores them.
"""

import functools
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from specpriv_jax.client.finding import find_images
from specpriv_jax.client.preprocess import cut
from specpriv_jax.common.console import say
from specpriv_jax.data.likeness import any_copy, sketch
from specpriv_jax.data.sources import preprocessing_of
from specpriv_jax.data.splits import subsample
from specpriv_jax.deploy.captions import Trait, captions, traits
from specpriv_jax.engine.inference import map_rows
from specpriv_jax.errors import SpecprivError
from specpriv_jax.nets.dictionary import LADDER
from specpriv_jax.nets.layers import as_float
from specpriv_jax.nets.stack import Stack
from specpriv_jax.pipeline.group import TaskGroup
from specpriv_jax.pipeline.lookup import holds_training_photos

_FEWEST_IN_POOL, _MOST_IN_MEAN = 100, 400  # people
# The share of its photos' variance that a mean keeps is 0.13 on aligned faces, and 0.02 on pets.
_LEAST_CONTRAST, _PROBED_CONCEPTS = 0.05, 40
_STRONGEST = 3  # percent
_ROWS, _GALLERY_FILES, _SIDE = 20_000, 500, 128


class Examples(NamedTuple):
    """Pictures, and how far each lies along every concept."""

    pictures: np.ndarray  # uint8 (n, side, side, channels)
    scores: np.ndarray  # (n, concepts), on the scale of the dictionary's thresholds


class Depictions:
    """Each part is computed when it is first asked for, from training rows."""

    def __init__(self, group: TaskGroup) -> None:
        self.group, self.dictionary = group, group.dictionary
        self.names = {int(concept): x for concept, x in group.config.concept_names.items()}
        if strangers := [concept for concept in self.names if concept >= self.dictionary.size]:
            raise SpecprivError(
                f"concept_names names {strangers[0]}, an unknown concept. The run's dictionary has "
                f"the concepts 0 to {self.dictionary.size - 1}. Remove it with train --set "
                f"concept_names.{strangers[0]}=null."
            )

    def captions(self, level: int) -> list[str]:
        """For each concept, the labels that go with reaching that level of it."""
        return captions(self._scores > self.dictionary.thresholds[None, :, level - 1], self._traits)

    @functools.cached_property
    def at_strongest(self) -> list[str]:
        """The `captions` of each concept's extreme, which tell broad concepts apart."""
        return self.captions(LADDER.index(_STRONGEST) + 1)

    def means(self, concept: int, level: int | None = None) -> dict[str, np.ndarray]:
        """Mean pictures of the photos that are `off` and `on` at a level, and of the `strongest`.

        Each is left out if it would be of few people, and all are if the photos are not aligned.
        """
        if not self._is_aligned:
            return {}
        pools = self._pools(concept, level)
        return {
            x: self._some(concept, x, pool).mean(0).round().astype(np.uint8) for x, pool in pools
        }

    @functools.cached_property
    def gallery(self) -> Examples | None:
        """Pictures of `gallery.source`, unless any is a photo of the data."""
        member = next((x for x in self.group.members if x.config.gallery.source), None)
        if member is None:
            return None
        folder, encoder = Path(str(member.config.gallery.source)), self.group.encoder
        try:
            files = find_images([folder])
        except SpecprivError as error:
            say(f"No picture of gallery.source shows the concepts: {error}")
            return None
        framing, inputs, pictures, sketches = preprocessing_of(member.config.data), [], [], []
        for index in subsample(np.arange(len(files)), _GALLERY_FILES):
            try:
                photo = framing.open(files[index], str(files[index]))
            except SpecprivError as error:
                say(f"Skipped: {error}")
                continue
            inputs.append(encoder.preprocessing(photo))
            pictures.append(cut(photo, (_SIDE, _SIDE, 3), framing.crop, framing.crop_center_y))
            sketches += [sketch(photo), sketch(framing(photo))]
        if not inputs:
            return None
        # The folder may have changed since training compared it with the original photos.
        thumbnails = map(sketch, self.group.dataset.images)
        if holds_training_photos(member) or any_copy(sketches, thumbnails):
            say(f"gallery.source, {folder}, holds photos of the data, so it shows no concept.")
            return None
        codes = map_rows(_codes, member.stack, np.stack(inputs), description="gallery")
        return Examples(np.stack(pictures), codes @ self.dictionary.directions)

    def _pools(self, concept: int, level: int | None) -> list[tuple[str, np.ndarray]]:
        """The people from whom each mean is drawn. Without a level, the weaker half is `off`."""
        order = self._people[np.argsort(-self._scores[self._people, concept])]
        pools = {"off": order[len(order) // 2 :]}
        if level is not None:
            on = self._scores[order, concept] > self.dictionary.thresholds[concept, level - 1]
            pools = {"off": order[~on], "on": order[on]}
        pools["strongest"] = order[: max(_FEWEST_IN_POOL, _STRONGEST * len(order) // 100)]
        return [(name, pool) for name, pool in pools.items() if len(pool) >= _FEWEST_IN_POOL]

    def _some(self, concept: int, name: str, pool: np.ndarray) -> np.ndarray:
        """A random half. Two means of nearly the same people would show those who differ."""
        seed = self.group.config.seed_for(f"mean {name} {concept} {len(pool)}")
        rows = self._rows[subsample(pool, min(len(pool) // 2, _MOST_IN_MEAN), seed)]
        return np.asarray(self.group.dataset.images[rows], np.float32)

    @functools.cached_property
    def _is_aligned(self) -> bool:
        """Whether a typical concept's mean keeps its photos' shapes, and is not a smear."""
        if len(self._people) < 2 * _FEWEST_IN_POOL:
            return False
        kept = []
        for concept in subsample(np.arange(self.dictionary.size), _PROBED_CONCEPTS):
            photos = self._some(concept, *self._pools(concept, None)[-1])
            contrast = photos.mean(0).var((0, 1)).mean() / max(photos.var((1, 2)).mean(), 1)
            kept.append(contrast - 1 / len(photos))  # which unrelated photos would keep
        return bool(np.median(kept) > _LEAST_CONTRAST)

    @functools.cached_property
    def _rows(self) -> np.ndarray:
        return subsample(self.group.corpus.splits.train, _ROWS)

    @functools.cached_property
    def _scores(self) -> np.ndarray:
        return self.group.posterior(self._rows)[0] @ self.dictionary.directions

    @functools.cached_property
    def _people(self) -> np.ndarray:
        """The places among `_rows` of one photo of each person."""
        return np.unique(self.group.dataset.groups[self._rows], return_index=True)[1]

    @functools.cached_property
    def _traits(self) -> list[Trait]:
        return traits(self.group.dataset, self._rows)


def _codes(stack: Stack, pictures: jax.Array) -> jax.Array:
    return stack.encode(as_float(pictures))[0]
