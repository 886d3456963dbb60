"""Runs the paper's Indicator on a run's concepts, and adds releases that send what it marks.

    python benchmarks/marked_concepts.py RUN TASK

Each concept's score stands for a dimension of the code. As on any code without a decoder, the
Indicator works through a linear imitation of the task model. The release `marked-N` sends the N
concepts that it finds most needed, and only their levels are searched for.
"""

import argparse

import numpy as np

import specpriv_jax
from specpriv_jax.engine import devices
from specpriv_jax.engine.feed import Feed
from specpriv_jax.engine.loop import Loop, run_phase
from specpriv_jax.models.encoders.pretrained import LOG_VARIANCE
from specpriv_jax.phases import indicator
from specpriv_jax.pipeline.run import group_of
from specpriv_jax.releases import imitation, selection
from specpriv_jax.releases.base import Task
from specpriv_jax.releases.responders import Stored

COUNTS = (1, 4)


def ranked_concepts(task: Task) -> list[int]:
    """Every concept, the most needed first."""
    directions, rows = task.dictionary().directions, task.train_rows
    directions = directions / (task.codes(rows) @ directions).std(0)[None]
    scores, held = (task.codes(x) @ directions for x in (rows, task.validation_rows))
    head = imitation.best(task, scores, task.logits(rows), held)
    reader = Stored(*head, pictures=np.zeros(0), logits=np.zeros(0))  # only its imitation is used
    config, seed = task.config.indicator, task.seed("indicator")
    columns = {"mean": scores, "log_variance": np.full_like(scores, LOG_VARIANCE)}
    problem = indicator.Problem(config, reader, config.steps(len(rows)))
    problem = indicator.calibrated(problem, scores, columns["log_variance"], seed)[0]
    feed = Feed(columns, np.arange(len(rows)), config.batch_size, seed)
    return selection.by_psi(run_phase(indicator, problem, feed, Loop()), np.inf)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("run", "task"):
        parser.add_argument(name)
    options = parser.parse_args()
    devices.configure_process()
    ranked = ranked_concepts(group_of(options.run, options.task).tasks[0])
    releases = {
        f"marked-{count}": {"kind": "concepts", "concepts": ranked[:count], "bits": count}
        for count in COUNTS
    }
    specpriv_jax.train({"releases": releases}, options.run, task=options.task)


if __name__ == "__main__":
    main()
