"""What a report says of its run without attacking anything."""

import functools
from typing import Any

import numpy as np

from specpriv_jax.auditing import marks
from specpriv_jax.auditing.auditor import Auditor
from specpriv_jax.auditing.methods import releases
from specpriv_jax.auditing.report import conditions
from specpriv_jax.auditing.report.schema import Fields, MethodReport
from specpriv_jax.engine.stage import StageFolder
from specpriv_jax.pipeline.group import TaskGroup
from specpriv_jax.pipeline.layout import TaskFolder
from specpriv_jax.releases.fitted import Release

_QUICK_STABILITY_LATENT = 16


def stages_of(task: TaskGroup) -> dict[str, StageFolder]:
    """The finished stages that the task stands on, by their names in the report."""
    stages = {task.encoder.stage.folder.name: task.encoder.stage}
    for member in task.members:
        stages |= {member.qualified(name, "/"): x for name, x in _within(member.folder).items()}
    stages |= _within(task.folder)
    return {name: stage for name, stage in stages.items() if stage.hash}


def _within(folder: TaskFolder) -> dict[str, StageFolder]:
    return {stage.folder.relative_to(folder.path).as_posix(): stage for stage in folder.stages()}


def of_task(task: TaskGroup) -> Fields:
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
        fields["classes"] = list(task.tasks[0].classes)
    results = [member.folder.task_model.results for member in task.members]
    model_labelled = any(x.name not in task.corpus.dataset.labels for x in task.members)
    if model_labelled or any("warnings" in each for each in results):
        fields["warnings"] = [line for each in results for line in each.get("warnings", [])]
        fields["model_labelled"] = model_labelled
    return fields


def of_release(task: TaskGroup, auditor: Auditor, release: Release) -> MethodReport:
    """`client_alone`, and `policy_bytes` if the policy can be exported."""
    compute = functools.partial(releases.on_the_client, task, auditor.sample, release)
    found = auditor.cache("client", release.key, compute)
    facts: MethodReport = {"client_alone": auditor.utility(found["alone"])["balanced_accuracy"]}
    if found["policy_bytes"] is not None:
        facts["policy_bytes"] = found["policy_bytes"]
    return facts


def of_indicator(task: TaskGroup, auditor: Auditor) -> tuple[dict[str, Any], np.ndarray | None]:
    """The Indicator's section, and its histories where it was trained again."""
    cache, key = auditor.cache, task.folder.indicator.hash
    rows = auditor.sample.rows[auditor.sample.parts.test]
    figures = cache("indicator", key, lambda: marks.describe(task.tasks[0], rows))
    small = len(figures["beta"]) <= _QUICK_STABILITY_LATENT
    if not (auditor.full or small or cache.has("stability", key)):
        return figures, None
    repeated = cache("stability", key, lambda: marks.retrain(task.tasks[0]))
    return figures | {"stability": repeated["figures"]}, repeated["histories"]
