"""What a report says of its run without attacking anything."""

import functools
from typing import Any

import numpy as np

from specpriv_jax.auditing import marks as indicator
from specpriv_jax.auditing.auditor import Auditor
from specpriv_jax.auditing.methods import releases
from specpriv_jax.auditing.report import conditions
from specpriv_jax.auditing.report.schema import Fields, MethodReport
from specpriv_jax.engine.stage import StageFolder
from specpriv_jax.pipeline.group import Task
from specpriv_jax.releases.fitted import Release

_QUICK_STABILITY_LATENT = 16


def stages_of(task: Task) -> dict[str, StageFolder]:
    """The finished stages that the task stands on, by their names in the report."""
    stages = {task.encoder.stage.folder.name: task.encoder.stage}
    for owner in dict.fromkeys((*task.members, task)):
        for stage in owner.folder.stages():
            name = stage.folder.relative_to(owner.folder.path).as_posix()
            stages[name if owner is task else f"{owner.name}/{name}"] = stage
    return {name: stage for name, stage in stages.items() if stage.hash}


def of_task(task: Task) -> Fields:
    """The task's settings, splits, stages and warnings."""
    stages = stages_of(task)
    fields: Fields = {
        "task": task.name,
        "seed": task.config.seed,
        "splits": {part: len(rows) for part, rows in task.corpus.splits._asdict().items()},
        "default_release": task.config.default_release,
        "training_seconds": {name: stage.record["seconds"] for name, stage in stages.items()},
        "built_on": {name: str(stage.hash) for name, stage in stages.items()},
        "settings": conditions.of_task(task),
    }
    if known := {name: stage.trained_with for name, stage in stages.items() if stage.trained_with}:
        fields["trained_with"] = known
    if len(task.members) == 1:
        fields["classes"] = list(task.classes)
    results = [member.provider_stage.results for member in task.members]
    if task.model_labelled or any("warnings" in each for each in results):
        fields["warnings"] = [line for each in results for line in each.get("warnings", [])]
        fields["model_labelled"] = task.model_labelled
    return fields


def of_release(task: Task, auditor: Auditor, release: Release) -> MethodReport:
    """`client_alone`, and `policy_bytes` if the policy can be exported."""
    compute = functools.partial(releases.on_the_client, task, auditor.sample, release)
    found = auditor.cache("client", release.key, compute)
    facts: MethodReport = {"client_alone": auditor.utility(found["alone"])["balanced_accuracy"]}
    if found["policy_bytes"] is not None:
        facts["policy_bytes"] = found["policy_bytes"]
    return facts


def of_indicator(task: Task, auditor: Auditor) -> tuple[dict[str, Any], np.ndarray | None]:
    """The Indicator's section, and its histories where it was trained again."""
    cache, key = auditor.cache, task.folder.indicator.hash
    rows = auditor.sample.rows[auditor.sample.parts.test]
    figures = cache("indicator", key, lambda: indicator.describe(task, rows))
    small = len(figures["beta"]) <= _QUICK_STABILITY_LATENT
    if not (auditor.full or small or cache.has("stability", key)):
        return figures, None
    repeated = cache("stability", key, lambda: indicator.retrain(task))
    return figures | {"stability": repeated["figures"]}, repeated["histories"]
