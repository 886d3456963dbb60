"""Turns a training request into a run's records, or refuses it before any work or any writing."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from specpriv_jax.common.registry import RELEASES
from specpriv_jax.data import cache, overview, sources, splits
from specpriv_jax.data.records import UNKNOWN, Dataset, Splits
from specpriv_jax.engine.stage import StageFolder
from specpriv_jax.errors import SpecprivError, spelled
from specpriv_jax.models.providers.base import Brief, Given, Provider
from specpriv_jax.pipeline import data as run_data
from specpriv_jax.pipeline.comparing import custom_differences, differences, sections_of
from specpriv_jax.pipeline.group import Supplied, Task
from specpriv_jax.pipeline.layout import RunFolder
from specpriv_jax.pipeline.resolving import resolve
from specpriv_jax.releases.base import LabelFacts
from specpriv_jax.settings.checks import check_against_labels, provider_kind
from specpriv_jax.settings.schema import RELEASE_SECTIONS, RUN_SECTIONS, TASK_SECTIONS, Config


@dataclasses.dataclass(frozen=True)
class Request:
    """What `train` was asked for. `explicit` holds the settings that the user chose."""

    run: RunFolder
    donor: RunFolder | None
    explicit: Mapping[str, Any]
    tasks: Sequence[str]
    supplied: Supplied

    @property
    def basis(self) -> RunFolder | None:
        """The run whose stored settings apply."""
        return self.run if self.run.begun else self.donor


class _Planned(NamedTuple):
    name: str
    classes: tuple[str, ...]
    config: Config


def plan(request: Request) -> tuple[str, Config]:
    """Checks everything, then records the run and its tasks. Returns the task to train."""
    run, basis, asked = request.run, request.basis, _asked_tasks(request)
    if len(asked) > 1:
        if request.supplied.task_model is not None:
            raise SpecprivError(
                "--task-model is one task's model. Train each task with its own first, and then "
                "name them together without it."
            )
        names = [str(name) for name in asked]
        whole = (basis and basis.find_task(names)) or "+".join(names)
        config = resolve({**request.explicit, "task": whole}, basis)
        configs = [_member_config(request, name) for name in names]
    else:
        config = resolve({**request.explicit, "task": asked[0]}, basis)
        configs = [config]
    providers = [_provider(request, member) for member in configs]
    _refuse_contradictions(request, config, configs, providers)
    folder = _decoded(request, config)
    dataset = cache.read(folder)
    members = [_name(dataset, *pair) for pair in zip(configs, providers, strict=True)]
    names = [member.name for member in members]
    if len(set(names)) < len(names):
        raise SpecprivError(f"--task names one task twice: {', '.join(map(str, asked))}.")
    parts = _splits(request, config, dataset, names)
    _check_labels(run, config, dataset, parts, members)

    run.write(parts, sections_of(config, RUN_SECTIONS), dataset.fingerprint, folder.name)
    for member in members:
        settings = sections_of(member.config, TASK_SECTIONS)
        run.task(member.name).write(member.name, member.classes, settings)
    name = names[0]
    if len(members) > 1:
        name = run.find_task(names) or "+".join(names)
        names = run.tasks().get(name, names)  # an upload's order never changes
        run.task(name).write(name, (), sections_of(config, TASK_SECTIONS), names)
    if config.data.source == run_data.ARRAYS:
        run_data.adopt(run, folder)
    return name, config


def model_for(request: Request, task: Task) -> Given | None:
    """The task model that the user gave, or else the one that the donor holds for this task."""
    if request.supplied.task_model is not None or task.folder.task_model.begun:
        return request.supplied.task_model
    return _provider(request, task.config).reopened()


def _asked_tasks(request: Request) -> Sequence[str | None]:
    """The single tasks that are meant. None leaves the choice to the settings or the data."""
    basis = request.basis
    asked = request.tasks or [name for name in [request.explicit.get("task")] if name]
    if basis and (known := basis.find_task([str(name) for name in asked])):
        return basis.tasks()[known]
    return asked or [None]


def _member_config(request: Request, name: str) -> Config:
    """One of several tasks. If it was trained alone before, it keeps its own releases."""
    explicit, basis = {**request.explicit, "task": name}, request.basis
    if basis and basis.find_task(name):
        explicit = {key: value for key, value in explicit.items() if key not in RELEASE_SECTIONS}
    return resolve(explicit, basis)


def _provider(request: Request, config: Config) -> Provider:
    """The task model, reading the run's own stage or, if that has not begun, the donor's."""
    runs = [run for run in (request.run, request.donor) if run]
    stages = [run.task(str(config.task)).task_model for run in runs]
    stage = next((stage for stage in stages if stage.begun), stages[0])
    brief = Brief(config.task_model, config.data, stage, request.supplied.task_model)
    return provider_kind(config)(brief)


def _refuse_contradictions(
    request: Request, config: Config, members: Sequence[Config], providers: Sequence[Provider]
) -> None:
    run, found = request.run, []
    encoder = Task(run, "", request.supplied, config).encoder.plan()
    if run.has_finished_work():
        stored = run.record["settings"]
        found += differences({key: stored[key] for key in ("seed", "data")}, config)
    for stage in _finished(run.stages()):
        found += differences(stage.record["settings"], config)
        if stage == encoder.folder:
            found += custom_differences(stage, encoder.custom)
        else:
            found.append(f"encoder.source={config.encoder.source} (another kind of encoder)")
    for own in (config, *members):
        for stage in _finished(run.task(own.task).stages() if own.task else []):
            found += differences(stage.record["settings"], own)
    for own, provider in zip(members, providers, strict=True):
        if not found and own.task and (stage := run.task(own.task).task_model).hash:
            found += custom_differences(stage, provider.identity())
    if found:
        raise SpecprivError(
            f"{', '.join(dict.fromkeys(found))} contradicts finished work in {run.path}. Start a "
            f"new run that reuses what stays valid: --from {run.path} --out NEW_RUN"
        )


def _finished(stages: Sequence[StageFolder]) -> list[StageFolder]:
    return [stage for stage in stages if stage.hash]


def _decoded(request: Request, config: Config) -> Path:
    """The folder of the decoded data."""
    if isinstance(request.supplied.data, Mapping):
        return run_data.keep_arrays(request.run, config.data, request.supplied.data)
    if request.basis is None and config.data.source != run_data.ARRAYS:
        return sources.decode(config.data)
    return run_data.locate(request.basis or request.run, config.data)


def _splits(request: Request, config: Config, dataset: Dataset, tasks: Sequence[str]) -> Splits:
    """A run keeps its splits, and one that starts from another inherits them with its data."""
    if request.run.has_finished_work():
        run_data.require_same(request.run, dataset, config.data.source)
        return request.run.splits()
    donor = request.donor
    if (
        donor
        and donor.record["data"]["fingerprint"] == dataset.fingerprint
        and not differences({"data": donor.record["settings"]["data"]}, config)
    ):
        return donor.splits()
    return splits.split(dataset, config.data, tasks)


def _name(dataset: Dataset, config: Config, provider: Provider) -> _Planned:
    """One task's name and classes."""
    labels = dataset.labels
    asked = spelled(config.task, labels)
    if asked is not None:
        overview.require_label(dataset, asked)
    name = provider.name_task(labels, asked)
    if name is None and len(labels) != 1:
        raise SpecprivError(f"Choose a task with --task. Known: {', '.join(labels)}.")
    name = name or next(iter(labels))
    return _Planned(name, provider.classes(name, labels.get(name)), config)


def _check_labels(
    run: RunFolder, config: Config, dataset: Dataset, parts: Splits, members: Sequence[_Planned]
) -> None:
    labels, tasks = dataset.labels, [member.name for member in members]
    hidden = [name for release in config.releases.values() for name in release.hide]
    for name in hidden:
        overview.require_label(dataset, name)
    counts = {name: len(label.classes) for name, label in labels.items()}
    counts |= {member.name: len(member.classes) for member in members}
    check_against_labels(config, tasks, counts)
    for name in filter(labels.__contains__, (*tasks, *hidden)):
        for part in ("train", "validation", "test"):
            if len(set(np.unique(labels[name].values[getattr(parts, part)])) - {UNKNOWN}) < 2:
                raise SpecprivError(
                    f"{name} has fewer than two classes in the {part} split, so it can be "
                    "neither learned nor measured."
                )
    known = [labels[task].values[parts.validation] != UNKNOWN for task in tasks if task in labels]
    together = parts.validation[np.all(known, axis=0)] if known else parts.validation
    for task in filter(labels.__contains__, tasks):
        if len(np.unique(labels[task].values[together])) < 2:
            raise SpecprivError(
                f"Too few validation photos are labelled for all of {', '.join(tasks)}, so no "
                "upload can be chosen for them together. Label some photos for every task."
            )
    folder = run.task(run.find_task(tasks) or "")
    for name, release in config.releases.items():
        if folder.release(name).hash:
            continue
        concealed = {attribute: labels[attribute] for attribute in release.hide}
        facts = LabelFacts(len(tasks), concealed, parts._replace(validation=together))
        RELEASES.find(release.kind).check_labels(f"releases.{name}", release, facts)
