"""Audits only a run's `tuned` release, the raw image and the floor, as `specpriv evaluate` would.

    python benchmarks/hiding.py RUN

It writes RUN/hiding.json, and skips the report's other methods and curves to save time.
"""

import json
import sys
from pathlib import Path

from specpriv_jax.store.models import Models
from specpriv_jax.training.context import Context

from specpriv_jax.auditing.evaluation import Evaluation
from specpriv_jax.engine import devices
from specpriv_jax.store.layout import RunFolder


def main(run: Path) -> None:
    devices.configure_process()
    evaluation = Evaluation(Context.open(Models(RunFolder.existing(run), "Young")))
    tuned = evaluation.methods.release(evaluation.methods.releases["tuned"])
    audited = (*evaluation.references(), tuned)
    methods = {m.name: evaluation.auditor.measure(m)["figures"] for m in audited}
    (run / "hiding.json").write_text(json.dumps({"methods": methods}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
