"""Audits LEACE (Belrose et al. 2023) on a run's code, as the baseline for `kind: scrubbed`.

    python benchmarks/leace.py RUN TASK[,TASK...] HIDDEN

LEACE is the least change to the code after which no linear classifier finds the attribute. Its
figures go to leace.json beside the task's report.json, in the same form.
"""

import argparse
import json

import numpy as np

from specpriv_jax.auditing.auditor import Examination
from specpriv_jax.auditing.evaluation import auditor_of, references_of
from specpriv_jax.auditing.methods.base import Method
from specpriv_jax.auditing.methods.releases import reconstruction, server_of
from specpriv_jax.auditing.report.page import Report
from specpriv_jax.auditing.tally import Tally, examine
from specpriv_jax.engine import devices
from specpriv_jax.pipeline.run import group_of


def eraser(codes: np.ndarray, hidden: np.ndarray) -> np.ndarray:
    """The matrix (latent, latent) that erases columns (n, classes) from codes (n, latent).

    It is the oblique projection along the codes' covariance with the columns.
    """
    centred = codes.astype(np.float64) - codes.mean(0)
    along = centred.T @ (hidden - hidden.mean(0))
    regression = np.linalg.lstsq(centred.T @ centred, along, rcond=None)[0]
    return np.eye(codes.shape[1]) - regression @ np.linalg.pinv(along.T @ regression) @ along.T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("run", "tasks", "hidden"):
        parser.add_argument(name)
    options = parser.parse_args()
    devices.configure_process()
    task = group_of(options.run, options.tasks.split(","))
    auditor = auditor_of(task, {}, full=False)
    hidden = task.tasks[0].columns([options.hidden])
    rows = task.corpus.splits.train[(hidden[task.corpus.splits.train] >= 0).all(1)]
    erased = (
        task.tasks[0].codes(auditor.sample.rows) @ eraser(task.tasks[0].codes(rows), hidden[rows])
    ).astype("f4")
    leace = Method("leace", None, {"params": {}}, lambda: erased, hide=(options.hidden,))
    references = references_of(auditor, server_of(task.tasks, may_contact=False))
    tally = Tally(auditor)
    for method in (*references, reconstruction(task, auditor.sample), leace):
        tally.results[method.name] = examine(Examination(auditor, method))
    (task.folder.path / "leace.json").write_text(json.dumps(Report.of(tally.report())))


if __name__ == "__main__":
    main()
