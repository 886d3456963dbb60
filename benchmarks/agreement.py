"""Compares the ONNX client with `specpriv protect` on the test images of a run.

    python benchmarks/agreement.py RUN TASK

For each release it prints how often the two uploads get the same answer, and their largest gap.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from specpriv_jax.release.record import protect
from specpriv_jax.training.context import Context

import specpriv_jax
from specpriv_jax.client import Client
from specpriv_jax.data import cache, sources
from specpriv_jax.deploy.pipeline import Pipeline
from specpriv_jax.engine import devices
from specpriv_jax.engine.inference import map_rows
from specpriv_jax.run import models_of


def compare(context: Context, name: str, out: Path) -> dict[str, float]:
    models, test = context.models, context.splits.test
    specpriv_jax.export(models.run.path, out, task=models.task, release=name, force=True)
    client, server, data = Client(out / "client"), Pipeline(out / "server"), context.config.data
    photos = cache.pictures(sources.open_source(data), lambda photo: photo, data.max_images)
    wanted = set(test.tolist())
    ours = np.stack([client.encode(photo) for i, (_, photo) in enumerate(photos) if i in wanted])
    policy = models.release(name).policy
    theirs = map_rows(protect, (context.stack, policy), context.dataset.images, test)
    served = np.concatenate([server(part) for part in np.array_split(ours, len(ours) // 32 + 1)])
    return {
        "images": len(test),
        "same_answer": float(np.mean(served.argmax(1) == context.answers(policy.latent(theirs)))),
        "largest_gap": float(np.abs(ours - theirs).max()),
    }


def main(run: str, task: str) -> None:
    devices.configure_process()
    context = Context.open(models_of(run, task))
    for name in ("indicator", "tuned"):
        with tempfile.TemporaryDirectory() as out:
            print(json.dumps({name: compare(context, name, Path(out))}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
