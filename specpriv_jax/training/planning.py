"""Resolves a training request into settings and data, and refuses it before any work if bad."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from specpriv_jax.data import cache, sources, splits
from specpriv_jax.data.records import UNKNOWN, Dataset, Splits
from specpriv_jax.errors import SpecprivError, spelled
from specpriv_jax.files import digest
from specpriv_jax.providers.opening import Opened
from specpriv_jax.settings.checks import check_against_labels, check_config
from specpriv_jax.settings.parse import flatten, merge, parse, to_plain
from specpriv_jax.settings.schema import Config
from specpriv_jax.settings.sources import read_preset
from specpriv_jax.store import data as run_data
from specpriv_jax.store.layout import RunFolder
from specpriv_jax.store.stage import StageFolder

_RUN_SETTINGS = ("preset", "seed", "data", "autoencoder")
_TASK_SETTINGS = ("task_model", "indicator", "tuning", "releases", "default_release", "audit")


def resolve(explicit: Mapping[str, Any], basis: RunFolder | None) -> Config:
    """Weakest first: defaults, the preset, what `basis` has stored, and the explicit settings.

    Naming another preset than the stored one is an explicit choice of all its values.
    """
    asked = parse(Config, explicit)
    stored = basis.record["settings"] if basis else {}
    name = asked.preset or stored.get("preset")
    preset = read_preset(name)
    tasks = basis.tasks() if basis else []
    task = spelled(asked.task, tasks) or (tasks[0] if len(tasks) == 1 else preset.get("task"))
    layers = [to_plain(Config()), preset]
    if basis and name == stored.get("preset"):
        if task in tasks:
            stored = {**stored, **basis.task(task).record["settings"]}
            layers = [{**layer, "releases": {}, "audit": {}} for layer in layers]
        complete = to_plain(parse(Config, stored))  # settings newer than the run get defaults
        layers.append({key: complete[key] for key in stored})
    config = parse(Config, merge(*layers, explicit, {"task": task}))
    if config.data.source != run_data.ARRAYS:
        data = dataclasses.replace(config.data, source=sources.absolute(config.data.source))
        config = dataclasses.replace(config, data=data)
    check_config(config)
    return config


def differences(stored: Mapping[str, Any], config: Config) -> list[str]:
    """How `config` departs from the sections that a phase or a run has stored."""
    sections = {key: value for key, value in stored.items() if key != "custom"}
    complete = to_plain(parse(Config, sections))
    before, now = flatten({key: complete[key] for key in sections}), flatten(to_plain(config))
    return [
        f"{key}={now[key]} (trained with {value})"
        for key, value in before.items()
        if key in now and now[key] != value and key != "data.source"
    ]


def refuse_contradictions(
    run: RunFolder, config: Config, custom: Mapping[str, str], imported: Opened | None
) -> None:
    phases = [run.autoencoder, *(run.task(config.task).phases() if config.task else [])]
    found = []
    if _has_finished_work(run):
        found += differences({key: run.record["settings"][key] for key in ("seed", "data")}, config)
    for phase in (phase for phase in phases if phase.hash):
        found += differences(phase.record["settings"], config)
        found += _custom_differences(phase, custom) if phase == run.autoencoder else []
        if imported and phase == run.task(str(config.task)).task_model:
            found += _custom_differences(phase, {"model": imported.network.name})
    if found:
        raise SpecprivError(
            f"{', '.join(dict.fromkeys(found))} contradicts finished work in {run.path}. Start a "
            f"new run that reuses what stays valid: --from {run.path} --out NEW_RUN"
        )


def prepare(
    run: RunFolder,
    basis: RunFolder | None,
    config: Config,
    arrays: Mapping[str, Any] | None,
    imported: Opened | None,
) -> str:
    """Loads and splits the data, checks the task against it, and records both. Returns the task.

    Without a `basis` the source is read as it is now, and not as a run last saw it.
    """
    if arrays is not None:
        folder = run_data.keep_arrays(run, config.data, arrays)
    elif basis is None and config.data.source != run_data.ARRAYS:
        folder = sources.decode(config.data)
    else:
        folder = run_data.locate(basis or run, config.data)
    dataset = cache.read(folder)
    if _has_finished_work(run):
        run_data.require_same(run, dataset, config.data.source)
        parts = run.splits()
    else:
        parts = splits.split(dataset, config.data)
    task, classes = _checked_task(config, dataset, parts, imported)
    _record(run, config, dataset, parts, folder)
    settings = {key: value for key, value in to_plain(config).items() if key in _TASK_SETTINGS}
    run.task(task).write(name=task, classes=classes, settings=settings)
    if config.data.source == run_data.ARRAYS:
        run_data.adopt(run, folder)
    return task


def _has_finished_work(run: RunFolder) -> bool:
    phases = (phase for task in run.tasks() for phase in run.task(task).phases())
    return any(phase.hash for phase in (run.autoencoder, *phases))


def _custom_differences(phase: StageFolder, custom: Mapping[str, str]) -> list[str]:
    stored = phase.record["settings"].get("custom", {})
    return [
        f"{part}={name} (trained with {stored.get(part, 'the built-in one')})"
        for part, name in custom.items()
        if stored.get(part) != name
    ]


def _checked_task(
    config: Config, dataset: Dataset, parts: Splits, imported: Opened | None
) -> tuple[str, tuple[str, ...]]:
    """The task's name and classes."""
    labels = dataset.labels
    task = spelled(config.task, labels)
    if imported:
        task = imported.task_among(labels, task)
    elif not labels:
        raise SpecprivError(
            "The data has no labels. Add a labels.csv or a folder for each class, or pass your "
            "own model as --task-model."
        )
    if task is None and len(labels) != 1:
        raise SpecprivError(f"Choose a task with --task. Known: {', '.join(labels)}.")
    task = task or next(iter(labels))
    known = {name: label.classes for name, label in labels.items()}
    if imported:
        known[task] = imported.align(task, labels.get(task))[0]
    check_against_labels(config, task, {name: len(classes) for name, classes in known.items()})
    hidden = [name for release in config.releases.values() for name in release.hide]
    for name in filter(labels.__contains__, (task, *hidden)):
        for part in ("train", "validation", "test"):
            if len(set(np.unique(labels[name].values[getattr(parts, part)])) - {UNKNOWN}) < 2:
                raise SpecprivError(
                    f"{name} has fewer than two classes in the {part} split, so it can be "
                    "neither learned nor measured."
                )
    return task, known[task]


def _record(run: RunFolder, config: Config, dataset: Dataset, parts: Splits, folder: Path) -> None:
    plain = to_plain(config)
    data = {
        "fingerprint": dataset.fingerprint,
        "cache": folder.name,
        "hash": digest({"fingerprint": dataset.fingerprint, "splits": parts._asdict()}),
    }
    run.write(parts, settings={key: plain[key] for key in _RUN_SETTINGS}, data=data)
