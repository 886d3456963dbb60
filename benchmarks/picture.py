"""Draws the README's picture from the run that `specpriv demo` makes.

python benchmarks/picture.py runs/demo
"""

import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

import specpriv_jax

OUT = Path(__file__).parents[1] / "docs" / "overview.png"
RELEASES = {"indicator": "what the task needs", "tuned": "only a class"}


def show(row: list[Axes], title: str, images: np.ndarray) -> None:
    """Fills a row with its title and grey pictures in [0, 1]."""
    row[0].text(1, 0.5, title, ha="right", va="center")
    for cell, image in zip(row[1:], images, strict=True):
        cell.imshow(image[..., 0], cmap="gray", vmin=0, vmax=1, interpolation="nearest")


def main(folder: str) -> None:
    """Uses the first two test sprites of each class, whatever the releases make of them."""
    test = specpriv_jax.load(folder).split("test")
    labels = test.labels["x_position"]
    images = np.concatenate([test.images[labels == x][:2] for x in np.unique(labels)])
    figure = Figure((8.4, 3.4), layout="constrained")
    figure.suptitle("The task: how far to the right is the sprite?", fontsize=11)
    rows = figure.subplots(
        5, len(images) + 1, width_ratios=[3.8] + [1] * len(images), height_ratios=[3, 1, 3, 1, 3]
    )
    for cell in rows.flat:
        cell.set_axis_off()
    show(rows[0], "The original", images / 255)
    for (name, sends), texts, pictures in zip(
        RELEASES.items(), rows[1::2], rows[2::2], strict=True
    ):
        run = specpriv_jax.load(folder, release=name)
        sent = np.stack([run.from_bytes(run.to_bytes(x)) for x in run.protect(jnp.asarray(images))])
        texts[0].text(1, 0.5, f"Upload: {sends}", ha="right", va="center", weight="bold")
        for cell, values in zip(texts[1:], sent, strict=True):
            cell.text(0.5, 0.5, " ".join(f"{x:.2g}" for x in values), ha="center", va="center")
        show(pictures, "What the server sees", np.asarray(run.restore(jnp.asarray(sent))))
    figure.savefig(OUT, dpi=100)
    Image.open(OUT).convert("L").save(OUT, optimize=True)


if __name__ == "__main__":
    main(sys.argv[1])
