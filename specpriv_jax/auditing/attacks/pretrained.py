"""Pictures as pretrained networks see them."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from sklearn.decomposition import PCA

from specpriv_jax.auditing.attacks import pixels
from specpriv_jax.auditing.sample import Sample
from specpriv_jax.common.console import progress
from specpriv_jax.data.corpus import Corpus
from specpriv_jax.models.pretrained.backbones import open_backbone
from specpriv_jax.models.pretrained.features import embed, features_of
from specpriv_jax.settings.data import DataConfig

_CHUNK, _COMPONENTS = 256, 64


class Lens(NamedTuple):
    """One frozen network.

    Attributes:
      key: Names its weights and its size.
      shape: The height, width and channels of its input.
      embed: From uint8 pictures of that shape to features (n, width).
      originals: The features (places, width) of the sample's original photos.
    """

    key: object
    shape: tuple[int, int, int]
    embed: Callable[[np.ndarray], np.ndarray]
    originals: Callable[[], np.ndarray]


def named_lenses(sample: Sample, corpora: Sequence[Corpus], framing: DataConfig) -> list[Lens]:
    """The network that `audit.encoder` names, if it is set. `corpora` hold the sample's rows."""
    if sample.config.encoder is None:
        return []
    backbone = open_backbone(sample.config.encoder, sample.config.size)
    lens = Lens(
        [backbone.fingerprint, backbone.size],
        (backbone.size, backbone.size, 3),
        functools.partial(embed, backbone),
        lambda: np.concatenate([features_of(backbone, x, framing) for x in corpora])[sample.rows],
    )
    return [lens]


@dataclasses.dataclass(frozen=True)
class Lenses:
    """One or more networks, whose features lie side by side."""

    sample: Sample
    lenses: Sequence[Lens]

    @functools.cached_property
    def originals(self) -> np.ndarray:
        """The features (places, width) of the original photos."""
        return np.hstack([lens.originals() for lens in self.lenses])

    @functools.cached_property
    def components(self) -> np.ndarray:
        """The leading principal components of the first network's features of the originals."""
        features = self.lenses[0].originals()
        train = features[self.sample.parts.train]
        analysis = PCA(min(_COMPONENTS, *train.shape), random_state=0).fit(train)
        return analysis.transform(features)

    def of_pictures(self, pictures: Callable[[np.ndarray], np.ndarray], name: str) -> np.ndarray:
        """The features (places, width) of `pictures(places)`. Equal ones are embedded once."""
        count, slots, slot_of_place = len(self.sample.rows), dict[bytes, int](), []
        blocks, fresh = [], []
        with progress(f"features of {name}", count, delay=10) as bar:
            for start in range(0, count, _CHUNK):
                for picture in pictures(np.arange(start, min(start + _CHUNK, count))):
                    content = hashlib.sha256(picture.tobytes()).digest()
                    if content not in slots:
                        slots[content] = len(slots)
                        fresh.append(picture.copy())
                    slot_of_place.append(slots[content])
                if fresh and (len(fresh) >= _CHUNK or start + _CHUNK >= count):
                    batch, fresh = np.stack(fresh), []
                    each = [lens.embed(pixels.resized(batch, lens.shape)) for lens in self.lenses]
                    blocks.append(np.hstack(each))
                    bar.update(len(slot_of_place) - bar.n)
        return np.concatenate(blocks)[slot_of_place]
