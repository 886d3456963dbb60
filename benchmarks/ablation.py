"""Compares autoencoders for faces at equal training time, on validation data.

    python benchmarks/ablation.py RUNS/celeba RUNS/ablation [--seconds 60]

The first run supplies the data, the task models and every setting that a variant leaves alone.
"""

import argparse
import dataclasses
import json
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import specpriv_jax
from specpriv_jax.engine import devices
from specpriv_jax.engine.feed import Feed
from specpriv_jax.engine.loop import Loop, initialise
from specpriv_jax.phases import autoencoder
from specpriv_jax.pipeline.task import Task
from specpriv_jax.run import task_of
from specpriv_jax.settings.parse import merge, parse, to_plain
from specpriv_jax.settings.training import AutoencoderConfig

TASK = "Male"
VARIANTS: dict[str, dict[str, Any]] = {
    "spectrum input, spectral loss": {},
    "pixel input, spectral loss": {"front_end": "pixels"},
    "spectrum input, pixel loss": {"reconstruction": "pixel"},
    "spectrum input, spectral loss, GAN": {"gan": {"weight": 0.1}},
    "the same, with feature loss 1e5": {"gan": {"weight": 0.1, "features": 1e5}},
    "the same, with feature loss 1e6": {"gan": {"weight": 0.1, "features": 1e6}},
}
_TIMED_STEPS = 10


def short_run(base: Task, changes: dict[str, Any]) -> Callable[[], Any]:
    config = parse(AutoencoderConfig, merge(to_plain(base.config.autoencoder), changes))
    model = dataclasses.replace(base.stack.autoencoder, config=config)
    rows, statistics = base.corpus.splits.train, base.stack.autoencoder_params["front_end"]
    problem = autoencoder.Problem(model, statistics, len(rows), _TIMED_STEPS)
    feed = Feed({"images": base.dataset.images}, rows, config.batch_size, 0)
    state = initialise(autoencoder.init, problem, 0)
    return lambda: Loop().run(autoencoder.step, problem, state, feed, _TIMED_STEPS)


def steps_within(base: Task, seconds: float) -> list[int]:
    """For each variant. They take turns, and the first round, which compiles, is the slowest."""
    runs = [short_run(base, changes) for changes in VARIANTS.values()]
    times = np.min([[timeit.timeit(run, number=1) for run in runs] for _ in range(3)], axis=0)
    return [round(seconds * _TIMED_STEPS / taken) for taken in times.tolist()]


def measure(source: Path, out: Path, changes: dict[str, Any], steps: int) -> dict[str, Any]:
    base = task_of(source, TASK)
    overrides = {
        "autoencoder": {**changes, "max_steps": steps, "epochs": 1000},
        "releases": dict.fromkeys(base.config.releases)
        | {"indicator": {"count": 16, "carrier": "fitted"}},
        "default_release": "indicator",
    }
    specpriv_jax.train({}, out, task=TASK, from_run=source, overrides=overrides)
    variant = task_of(out, TASK)
    results, whole = variant.release().results, {}
    codes = variant.codes(variant.validation_rows)
    for task in base.run.tasks():
        other = task_of(out, task)
        whole[task] = other.score(other.answers(codes))
    originals = base.dataset.images[variant.validation_rows[:512]] / 255
    error = np.mean((variant.stack.decode(codes[:512]) - originals) ** 2)  # type: ignore[arg-type]
    return {
        "steps": steps,
        "psnr": float(-10 * np.log10(error)),
        "all_dimensions": whole,
        "sixteen_dimensions": {TASK: results["validation_balanced_accuracy"]},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seconds", type=float, default=60)
    arguments = parser.parse_args()
    devices.configure_process()
    arguments.out.mkdir(parents=True, exist_ok=True)
    timed = arguments.out / "steps.json"  # kept, so that a resumed variant has the same schedule
    if not timed.exists():
        base = task_of(arguments.source, TASK)
        timed.write_text(json.dumps(steps_within(base, arguments.seconds)))
    variants = {}
    for index, (name, steps) in enumerate(
        zip(VARIANTS, json.loads(timed.read_text()), strict=True)
    ):
        out = arguments.out / f"variant-{index}"
        variants[name] = measure(arguments.source, out, VARIANTS[name], steps)
    report = {"seconds": arguments.seconds, "variants": variants}
    (arguments.out / "ablation.json").write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
