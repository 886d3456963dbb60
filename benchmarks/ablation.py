"""Compares autoencoders for faces at equal training time, on validation data.

    python benchmarks/ablation.py RUNS/celeba RUNS/ablation [--seconds 30]

The first run supplies the data, the task models and every setting that a variant leaves alone.
"""

import argparse
import dataclasses
import json
import time
from pathlib import Path
from typing import Any

import numpy as np

import specpriv_jax
from specpriv_jax.data import cache
from specpriv_jax.engine import devices
from specpriv_jax.engine.feed import Feed
from specpriv_jax.engine.loop import Loop
from specpriv_jax.phases import autoencoder
from specpriv_jax.settings.parse import merge, parse, to_plain
from specpriv_jax.settings.schema import AutoencoderConfig
from specpriv_jax.store import data as run_data
from specpriv_jax.store.layout import RunFolder
from specpriv_jax.store.models import Models
from specpriv_jax.training.context import Context
from specpriv_jax.training.stages import run_phase

TASK = "Male"
VARIANTS: dict[str, dict[str, Any]] = {
    "spectrum input, spectral loss": {},
    "pixel input, spectral loss": {"front_end": "pixels"},
    "spectrum input, pixel loss": {"reconstruction": "pixel"},
    "spectrum input, spectral loss, GAN": {"gan": {"weight": 0.1}},
}
_TIMED_STEPS = 10


def context_of(run: Path, task: str) -> Context:
    models = Models(RunFolder.existing(run), task)
    dataset = cache.read(run_data.locate(models.run, models.config.data))
    return Context(models, dataset, models.run.splits())


def seconds_per_step(base: Context, changes: dict[str, Any]) -> float:
    config = parse(AutoencoderConfig, merge(to_plain(base.config.autoencoder), changes))
    model = dataclasses.replace(base.stack.autoencoder, config=config)
    rows, statistics = base.splits.train, base.stack.autoencoder_params["front_end"]
    problem = autoencoder.Problem(model, statistics, len(rows), _TIMED_STEPS)
    feed = Feed({"images": base.dataset.images}, rows, config.batch_size, 0)
    run_phase(autoencoder, problem, feed, Loop())  # compiles
    started = time.perf_counter()
    run_phase(autoencoder, problem, feed, Loop())
    return (time.perf_counter() - started) / _TIMED_STEPS


def measure(source: Path, out: Path, changes: dict[str, Any], seconds: float) -> dict[str, Any]:
    base = context_of(source, TASK)
    timed = out.with_suffix(".steps")  # kept, so that a resumed variant has the same schedule
    if not timed.exists():
        timed.write_text(str(round(seconds / seconds_per_step(base, changes))))
    overrides = {
        "autoencoder": {**changes, "max_steps": int(timed.read_text()), "epochs": 1000},
        "releases": dict.fromkeys(base.config.releases)
        | {"indicator": {"count": 16, "carrier": "fitted"}},
        "default_release": "indicator",
    }
    specpriv_jax.train({}, out, task=TASK, from_run=source, overrides=overrides)
    variant = context_of(out, TASK)
    results, whole = variant.models.release().results, {}
    for task in base.models.run.tasks():
        other = context_of(out, task)
        whole[task] = other.score(other.answers(variant.validation.mean))
    originals = base.dataset.images[variant.validation.rows[:512]] / 255
    error = np.mean((variant.stack.decode(variant.validation.mean[:512]) - originals) ** 2)  # type: ignore[arg-type]
    return {
        "steps": int(timed.read_text()),
        "psnr": float(-10 * np.log10(error)),
        "all_dimensions": whole,
        "sixteen_dimensions": {TASK: results["validation_balanced_accuracy"]},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seconds", type=float, default=30)
    arguments = parser.parse_args()
    devices.configure_process()
    arguments.out.mkdir(parents=True, exist_ok=True)
    variants = {
        name: measure(arguments.source, arguments.out / f"variant-{i}", changes, arguments.seconds)
        for i, (name, changes) in enumerate(VARIANTS.items())
    }
    report = {"seconds": arguments.seconds, "variants": variants}
    (arguments.out / "ablation.json").write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
