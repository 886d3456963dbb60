"""Times training steps through the product's loop, beside PyTorch where it is installed.

    pip install ".[benchmark]" && python benchmarks/train_step.py [--json]

The contenders take turns in each round, and the median round counts. `torch_ms` is PyTorch's best.
"""

import argparse
import importlib.util
import json
import math
import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import step_cases as cases

from specpriv_jax.console import say
from specpriv_jax.engine import devices
from specpriv_jax.engine.loop import Loop
from specpriv_jax.nets.stack import Stack
from specpriv_jax.phases import autoencoder, indicator
from specpriv_jax.settings.training import RuntimeConfig

_SIDE = 2048


def seconds(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def race(contenders: dict[str, Any], rounds: int) -> dict[str, float]:
    """Milliseconds a step, after one round to warm up."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, contender in contenders.items():
            time.sleep(0.1)  # lets the last contender's threads stop spinning
            times[name].append(1000 * seconds(contender.run) / contender.steps)
    say(", ".join(f"{k}: {min(v[1:]):.1f} to {max(v[1:]):.1f} ms" for k, v in times.items()))
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def matmul_gflops() -> float:
    x = devices.replicate(np.ones((_SIDE, _SIDE), np.float32), tuple(jax.local_devices()))
    multiply = jax.pmap(lambda a: a @ a, devices.AXIS)
    best = min(seconds(lambda: multiply(x).block_until_ready()) for _ in range(8))
    return 2 * _SIDE**3 * len(x) / best / 1e9


def require_equal(name: str, ours: list[float], theirs: list[float], precision: str) -> None:
    exact = precision == "float32" and jax.default_backend() == "cpu"  # GPUs round products
    pairs = zip(ours, theirs, strict=True)
    if not all(math.isclose(a, b, rel_tol=1e-3 if exact else 5e-2) for a, b in pairs):
        sys.exit(f"{name} is not the same computation: JAX gives {ours}, and PyTorch {theirs}.")


def reference_twins(case: cases.Case, data: np.ndarray, precision: str) -> dict[str, Any]:
    """Each is checked over two steps, so that the gradient and the update count too."""
    from torch_twins import ReferenceStep

    key, state, losses = jax.random.key(0), case.state, []
    noise = jax.random.normal(jax.random.split(key, 3)[0], (cases.BATCH, cases.REFERENCE.latent))
    for _ in range(2):
        batch = {"images": data[: cases.BATCH]}
        state, metrics = jax.jit(autoencoder.step)(case.problem, state, batch, key)
        losses.append(float(metrics["loss"]))
    twins = {}
    for name in ("default_layout", "channels_last", "compiled"):
        twin = ReferenceStep(case, data, precision, name != "default_layout", name == "compiled")
        try:
            theirs = [twin.loss_on_first_batch(noise) for _ in losses]
        except RuntimeError as error:  # torch.compile needs a C++ compiler
            say(f"PyTorch, {name}, is left out: {str(error).splitlines()[0]}")
            continue
        require_equal(name, losses, theirs, precision)
        twins[name] = twin
    return twins


def indicator_twins(case: cases.Case, data: np.ndarray, precision: str) -> dict[str, Any]:
    from torch_twins import AlgorithmOne

    key, problem = jax.random.key(0), case.problem
    mean, log_variance = jax.jit(Stack.encode)(problem.stack, data[: problem.config.batch_size])
    batch = {"mean": mean, "log_variance": log_variance}
    metrics = jax.jit(indicator.step)(problem, case.state, batch, key)[1]
    noise = jax.random.normal(jax.random.split(key)[0], mean.shape)
    twins = {
        name: AlgorithmOne(case, data, precision, name == "channels_last")
        for name in ("direct", "channels_last")
    }
    for name, twin in twins.items():
        theirs = [twin.loss_on_first_batch(noise), twin.distance.item()]
        require_equal(name, [float(metrics[k]) for k in ("loss", "distance")], theirs, precision)
    return twins


def measure(precision: str, steps: int, rounds: int) -> dict[str, Any]:
    has_torch = importlib.util.find_spec("torch") is not None
    loop = Loop(runtime=RuntimeConfig(precision=precision))  # type: ignore[arg-type]
    data = cases.images(cases.BATCH * steps)
    reference = cases.vae(cases.REFERENCE, data, steps, loop)
    first, second = seconds(reference.run), seconds(reference.run)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    twins = reference_twins(reference, data, precision) if has_torch else {}
    times = race({"jax": reference, **twins}, rounds)
    ours, rate = times.pop("jax"), matmul_gflops()
    # Twenty epochs, as in the paper. The cost of a step does not depend on the number of images.
    few = data[: cases.BATCH * max(steps // 10, 1)]
    phase, pooled = (
        cases.indicator_phase(reference, few, 20 * len(few) // 64, pool, loop)
        for pool in (None, len(few))
    )
    twins = indicator_twins(phase, few, precision) if has_torch else {}
    marking = race({"jax": phase, "pooled": pooled, **twins}, rounds)
    full = cases.vae(cases.FULL, data, steps, loop)
    resnet = cases.classifier(cases.RESNET, data, max(steps // 5, 1), loop)
    return {
        "devices": devices.describe(),
        "precision": precision,
        "jax_ms": ours,
        "torch_ms": min(times.values(), default=None),
        "torch_variants_ms": times,
        "matmul_gflops": rate,
        "share_of_matmul_rate": cases.reference_flops() / ours / 1e6 / rate,
        "compile_seconds": first - second,
        "peak_memory_mb": peak / 1e6,
        "indicator_ms": marking.pop("jax"),
        "indicator_pooled_ms": marking.pop("pooled"),
        "indicator_torch_ms": marking,
        **race({"tcvae_gan_ms": full, "resnet18_ms": resnet}, min(rounds, 2)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--precision", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--steps", type=int, help="In a round: 10 on a CPU, otherwise 200.")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    devices.configure_process()
    jax.config.update("jax_enable_compilation_cache", False)  # compiling is one of the figures
    steps = options.steps or (10 if jax.default_backend() == "cpu" else 200)
    figures = measure(options.precision, steps, options.rounds)
    print(json.dumps(figures, indent=None if options.json else 1))


if __name__ == "__main__":
    main()
