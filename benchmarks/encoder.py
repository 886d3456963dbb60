"""Checks the pretrained encoders against PyTorch, and times both in one run.

    pip install ".[benchmark]" && python benchmarks/encoder.py [--sources NAME] [--json]

Both sides go from uint8 pictures to float32 features. They take turns in each round, and the
median round counts. `torch_ms` is PyTorch's best of several batch sizes and memory layouts. A
dispatch has a fixed cost, so a round should fill one, as a data set does: 64 pictures a CPU core.
"""

import argparse
import functools
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import encoder_twins as twins
import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from specpriv_jax.client.sessions import run_session, session_of
from specpriv_jax.common.console import say
from specpriv_jax.engine import devices
from specpriv_jax.models.pretrained.backbones import open_backbone
from specpriv_jax.models.pretrained.features import embed

SIZE, TOLERANCE, BATCHES = 112, 1e-3, (8, 16, 64)
TWINS = {"facebook/dinov2-small": twins.dinov2, "timm/resnet18.a1_in1k": twins.resnet18}


def pictures(count: int) -> np.ndarray:
    """Random squares from the two photos that come with scikit-learn."""
    rng, photos = np.random.default_rng(0), load_sample_images().images
    squares = []
    for index in range(count):
        (left, top), side = rng.integers(0, 150, 2).tolist(), int(rng.integers(SIZE, 270))
        box = (left, top, left + side, top + side)
        squares.append(Image.fromarray(photos[index % 2]).resize((SIZE, SIZE), box=box))
    return np.array(squares)


def milliseconds(work: Callable[[], Any]) -> float:
    time.sleep(0.1)  # lets the last contender's threads stop spinning
    started = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - started)


def measure(source: str, images: np.ndarray, rounds: int) -> dict[str, Any]:
    """Times are for one picture. The check of each contender is also its warm-up."""
    backbone = open_backbone(source, SIZE)
    contenders = {"jax": functools.partial(embed, backbone, images)}
    for layout, network in TWINS[source](source).items():
        for batch in BATCHES:
            contenders[f"{layout}, {batch}"] = functools.partial(twins.run, network, images, batch)
    ours, *theirs = (contender() for contender in contenders.values())
    difference = float(np.abs(np.array(theirs) - ours).max())
    if not difference <= TOLERANCE:
        sys.exit(f"{source} differs from PyTorch's by {difference:.2g}.")
    times = [
        [milliseconds(run) / len(images) for run in contenders.values()] for _ in range(rounds)
    ]
    medians = dict(zip(contenders, np.median(times, axis=0).tolist(), strict=True))
    jax_ms = medians.pop("jax")
    say(f"{source}: {jax_ms:.1f} ms a picture, and {min(medians.values()):.1f} in PyTorch")
    graph = backbone.to_onnx()
    alone = functools.partial(run_session, session_of(graph, source), images[:1])
    return {
        "largest_difference": difference,
        "jax_ms": jax_ms,
        "torch_ms": min(medians.values()),
        "ratio": jax_ms / min(medians.values()),
        "torch_variants_ms": medians,
        "client_graph_mb": len(graph) / 1e6,
        "client_ms": statistics.median(milliseconds(alone) for _ in range(9)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--sources", nargs="+", choices=TWINS, default=TWINS)
    parser.add_argument("--pictures", type=int, default=128, help="In a round.")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    devices.configure_process()
    images = pictures(options.pictures)
    figures = {
        "devices": devices.describe(),
        "torch_threads": twins.threads(),
        **{source: measure(source, images, options.rounds) for source in options.sources},
    }
    print(json.dumps(figures, indent=None if options.json else 1))


if __name__ == "__main__":
    main()
