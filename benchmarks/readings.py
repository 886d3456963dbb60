"""Trains the Indicator with the printed lambda and delta under each reading of equation 8.

    python benchmarks/readings.py RUN TASK

Each starts at random and is trained with Adam until it settles, at the paper's batch of 256. The
figures, on validation data, go to readings.json in the task's folder.
"""

import argparse
import dataclasses
import itertools
import json

import numpy as np

from specpriv_jax.engine import devices
from specpriv_jax.engine.loop import Loop
from specpriv_jax.phases import indicator
from specpriv_jax.pipeline.task import Task
from specpriv_jax.releases import carriers, marking, selection
from specpriv_jax.releases.indicator import build
from specpriv_jax.run import task_of
from specpriv_jax.settings.training import IndicatorConfig

PRINTED = IndicatorConfig(learning_rate=0.1, batch_size=256, calibrate=False, start="random")
PSI = (0.3, 0.5, 0.7, 1.0)
STEPS = 100


def measure(task: Task, config: IndicatorConfig) -> dict[str, object]:
    """What each psi marks, and its balanced accuracy on an arbitrary sample as carrier."""
    problem = indicator.Problem(config, task.serving_stack, STEPS)
    beta = marking.fit(task, problem, task.corpus.splits.train, task.seed("indicator"), Loop())
    marked, scores = [selection.by_psi(beta, psi) for psi in PSI], []
    for kept in marked:
        policy = build(kept, task.codes(task.train_rows), None)
        policy = policy.replace(carrier=carriers.make(task, policy, "sample"))
        scores.append(task.score(task.answers(policy.received(task.codes(task.validation_rows)))))
    return {
        "outputs": config.outputs,
        "distance": config.distance,
        "beta": np.abs(beta).tolist(),
        "marked": [len(kept) for kept in marked],
        "balanced_accuracy": scores,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("task")
    options = parser.parse_args()
    devices.configure_process()
    task, found = task_of(options.run, options.task), []
    for outputs, distance in itertools.product(("logits", "probabilities"), ("norm", "batch_norm")):
        choices: dict = {"outputs": outputs, "distance": distance}
        found.append(measure(task, dataclasses.replace(PRINTED, **choices)))
        print(json.dumps({k: v for k, v in found[-1].items() if k != "beta"}), flush=True)
    (task.folder.path / "readings.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main()
