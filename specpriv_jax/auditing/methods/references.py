"""The two ends that every method lies between: the image itself, and the task's answer alone."""

from collections.abc import Callable

import numpy as np

from specpriv_jax.auditing.attacks.pixels import PixelBasis
from specpriv_jax.auditing.attacks.pretrained import Pretrained
from specpriv_jax.auditing.methods.base import Method, one_hot
from specpriv_jax.auditing.sample import Sample

RAW, LABEL_ONLY = "raw", "label_only"
Lazy = Callable[[], np.ndarray]


def raw(
    sample: Sample,
    basis: Callable[[], PixelBasis],
    pretrained: Pretrained | None,
    answers: Lazy | None = None,
) -> Method:
    """The image, and all that the pretrained networks make of the original photo."""
    return Method(
        RAW,
        RAW,
        {"params": {}, "upload_bytes": sample.dataset.images[0].size},
        lambda: basis().scores,
        features=(lambda: pretrained.originals) if pretrained else None,
        answers=answers,
        pictures=sample.images,
        fitted=False,
        shared=True,
    )


def label_only(sample: Sample, classes: Lazy, *, from_image: bool) -> Method:
    """The floor: an upload of nothing but the classes (places, tasks)."""
    return Method(
        LABEL_ONLY,
        LABEL_ONLY,
        {"params": {}},
        lambda: one_hot(classes()),
        answers=lambda: classes()[sample.parts.test],
        from_image=from_image,
    )
