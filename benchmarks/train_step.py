"""Times training steps through the product's loop, beside PyTorch where it is installed.

    pip install ".[benchmark]" && python benchmarks/train_step.py [--cases resnet18] [--json]

Each PyTorch variant must first give our losses over two steps, so that the gradient and the update
count too. The contenders then take turns in each round, and the median round counts. `torch_ms` is
PyTorch's best variant, and `ratio` is our time over that.
"""

import argparse
import importlib.util
import json
import math
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import step_cases as cases

from specpriv_jax.common.console import say
from specpriv_jax.engine import devices
from specpriv_jax.engine.loop import Loop
from specpriv_jax.settings.training import RuntimeConfig

CASES = ("reference", "indicator", "tcvae_gan", "resnet18")
VARIANTS = ("default_layout", "channels_last", "compiled", "cuda_graph", "compiled_cuda_graph")
_CHECKED_STEPS = 2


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


def matmul_gflops(precision: str) -> float:
    """The best rate of all devices together on large square matrices."""
    side = 2048 if jax.default_backend() == "cpu" else 8192
    x = devices.replicate(np.ones((side, side), precision), tuple(jax.local_devices()))
    multiply = jax.pmap(lambda a: a @ a, devices.AXIS)
    best = min(seconds(lambda: multiply(x).block_until_ready()) for _ in range(8))
    return 2 * side**3 * len(x) / best / 1e9


def checked_twins(name: str, case: cases.Case, variants: list[str]) -> dict[str, Any]:
    """PyTorch's variants of a case. It exits if one of them computes something else."""
    import torch_twins

    exact = case.loop.runtime.precision == "float32" and jax.default_backend() == "cpu"
    tolerance = 1e-3 if exact else 5e-2  # GPUs round products
    ours = [case.mean_metrics(steps + 1) for steps in range(_CHECKED_STEPS)]
    twins = {}
    for label, variant in torch_twins.VARIANTS.items():
        if label not in variants:
            continue
        twin = torch_twins.TWINS[name](case, variant)
        try:
            theirs = [twin.metrics_on(*case.draws(step)) for step in range(_CHECKED_STEPS)]
        except RuntimeError as error:
            if not variant.compiled:  # torch.compile needs a C++ compiler
                raise
            say(f"PyTorch, {label}, is left out: {str(error).splitlines()[0]}")
            continue
        for steps, means in enumerate(ours, 1):
            for metric in theirs[0]:
                mean = statistics.fmean(metrics[metric] for metrics in theirs[:steps])
                if not math.isclose(means[metric], mean, rel_tol=tolerance):
                    sys.exit(
                        f"{name}, {label}, is not the same computation: over {steps} steps its "
                        f"mean {metric} is {means[metric]} in JAX, and {mean} in PyTorch."
                    )
        twins[label] = twin
    return twins


def contenders_of(name: str, steps: int, loop: Loop) -> dict[str, cases.Case]:
    """Ours, as `jax`. A dispatch has a fixed cost, so `steps` should fill one, as in training."""
    if name == "indicator":  # the cost of a step does not depend on the number of images
        count = cases.BATCH * max(steps // 10, 1)
        plain, pooled = (cases.indicator_phase(count, pool, loop) for pool in (False, True))
        return {"jax": plain, "pooled": pooled}
    if name == "resnet18":
        return {"jax": cases.classifier(cases.RESNET, steps, loop)}
    return {"jax": cases.vae(cases.REFERENCE if name == "reference" else cases.FULL, steps, loop)}


def measure(name: str, options: argparse.Namespace, rate: float) -> dict[str, Any]:
    """One case's figures. `rate` is the machine's, in GFLOP/s."""
    loop = Loop(runtime=RuntimeConfig(precision=options.precision))
    contenders = contenders_of(name, options.steps, loop)
    case = contenders["jax"]
    first, second = seconds(case.run), seconds(case.run)
    figures: dict[str, Any] = {"compile_seconds": first - second}
    if name == options.cases[0]:  # after that, PyTorch's memory would count as well
        unit = 1 if sys.platform == "darwin" else 1024
        figures["peak_memory_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
    has_torch = importlib.util.find_spec("torch") is not None
    twins = checked_twins(name, case, options.variants) if has_torch and options.variants else {}
    times = race(contenders | twins, options.rounds)
    figures |= {f"{label}_ms": times.pop(label) for label in contenders}
    figures["share_of_matmul_rate"] = case.flops() / figures["jax_ms"] / 1e6 / rate
    if times:
        best = min(times.values())
        figures |= {"torch_ms": best, "ratio": figures["jax_ms"] / best, "torch_variants_ms": times}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--variants", nargs="*", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--precision", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--steps", type=int, help="In a round: 10 on a CPU, otherwise 200.")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU
    devices.configure_process()
    jax.config.update("jax_enable_compilation_cache", False)  # compiling is one of the figures
    options.steps = options.steps or (10 if jax.default_backend() == "cpu" else 200)
    rate = matmul_gflops(options.precision)
    figures = {"devices": devices.describe(), "precision": options.precision, "matmul_gflops": rate}
    figures |= {name: measure(name, options, rate) for name in options.cases}
    print(json.dumps(figures, indent=None if options.json else 1))


if __name__ == "__main__":
    main()
