"""Grids of example images: the overview, inversions, and the paper's figures 6, 7 and 11."""

import io
from typing import NamedTuple

import numpy as np
from PIL import Image

from specpriv_jax.auditing.auditor import Auditor
from specpriv_jax.auditing.methods import RunMethods
from specpriv_jax.release.indicator import IndicatorPolicy

_TRAVERSED, _CARRIERS, _GAP, _SIDE = 6, 3, 2, 96


class Gallery(NamedTuple):
    title: str
    note: str
    rows: dict[str, np.ndarray]  # uint8 images, by the row's name


def png(rows: list[np.ndarray]) -> bytes:
    """The rows as one picture, enlarged without smoothing."""
    grid = np.stack(rows).repeat(3 // rows[0].shape[-1], axis=-1)
    zoom = max(1, _SIDE // grid.shape[2])
    grid = grid.repeat(zoom, axis=2).repeat(zoom, axis=3)
    grid = np.pad(grid, ((0, 0), (0, 0), (0, _GAP), (0, _GAP), (0, 0)), constant_values=255)
    file = io.BytesIO()
    Image.fromarray(np.vstack([np.hstack(row) for row in grid])).save(file, "PNG")
    return file.getvalue()


def of_indicator(auditor: Auditor, methods: RunMethods, policy: IndicatorPolicy) -> list[Gallery]:
    means, original = methods.sample.mean[auditor.shown], auditor.subject.images(auditor.shown)
    train = methods.sample.mean[auditor.subject.parts.train]

    def onto(carrier: np.ndarray) -> np.ndarray:
        moved = policy.replace(carrier=carrier)
        return methods.pictures(np.asarray(moved.latent(moved.from_means(means))))

    traversals = {}
    for dimension in policy.kept[:_TRAVERSED]:
        z = np.tile(means[0], (len(means), 1))
        low, high = np.quantile(train[:, dimension], (0.01, 0.99))
        z[:, dimension] = np.linspace(low, high, len(z))
        traversals[f"dimension {dimension}"] = methods.pictures(z)
    carriers = {"original": original, "others zeroed": onto(np.zeros_like(means[0]))}
    carriers |= {f"sample carrier {i + 1}": onto(z) for i, z in enumerate(train[:_CARRIERS])}
    galleries = [
        Gallery(
            "Traversals of the marked dimensions",
            "One image's code, with one kept dimension moved across its range (figure 6).",
            traversals,
        ),
        Gallery(
            "The kept dimensions on other carriers",
            "The rest set to zero (figure 7), or taken from a training image (figure 11). The "
            "upload, and so what leaks, is the same in every row.",
            carriers,
        ),
    ]
    return [gallery for gallery in galleries if gallery.rows]
