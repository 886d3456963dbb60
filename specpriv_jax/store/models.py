"""Reads a run's trained networks and releases back from its checkpoints."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from specpriv_jax.client.wire import UploadFormat
from specpriv_jax.errors import SpecprivError, unknown
from specpriv_jax.nets.autoencoder import Autoencoder
from specpriv_jax.nets.classifiers import Classifier
from specpriv_jax.nets.stack import Stack
from specpriv_jax.providers.adapter import Imported, View
from specpriv_jax.providers.opening import MODEL_FILE, open_network
from specpriv_jax.release.indicator import IndicatorPolicy
from specpriv_jax.release.record import Policy, Release
from specpriv_jax.release.tuned import Quantiser, TunedPolicy
from specpriv_jax.settings.parse import parse
from specpriv_jax.settings.schema import Config
from specpriv_jax.store.layout import RunFolder, TaskFolder
from specpriv_jax.store.stage import StageFolder


def describe_custom(thing: Any) -> str:
    """Names a researcher's module or function, with a module's plain-valued fields."""
    if isinstance(thing, functools.partial):
        return f"{describe_custom(thing.func)}{thing.args}{thing.keywords}"
    if not isinstance(thing, nn.Module):
        return getattr(thing, "__name__", type(thing).__name__)
    fields = ((f.name, getattr(thing, f.name)) for f in dataclasses.fields(thing))
    plain = [f"{k}={v!r}" for k, v in fields if all(map(np.isscalar, jax.tree.leaves(v) or [None]))]
    return f"{type(thing).__name__}({', '.join(plain)})"


@dataclasses.dataclass(frozen=True)
class Models:
    """One task of a run. Each part is read when first used, and refused if it is stale."""

    run: RunFolder
    task: str
    encoder: nn.Module | None = None
    decoder: nn.Module | None = None
    task_model: Callable | None = None  # where the run was trained with a JAX function

    @property
    def folder(self) -> TaskFolder:
        return self.run.task(self.task)

    @functools.cached_property
    def config(self) -> Config:
        settings = {**self.run.record["settings"], **self.folder.record["settings"]}
        return parse(Config, {**settings, "task": self.task})

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.folder.record["classes"])

    @property
    def autoencoder(self) -> Autoencoder:
        data = self.config.data
        return Autoencoder(
            self.config.autoencoder, data.size, data.channels, self.encoder, self.decoder
        )

    @functools.cached_property
    def stack(self) -> Stack:
        stored = self.current(self.run.autoencoder).record["settings"].get("custom", {})
        for part in ("encoder", "decoder"):
            given = getattr(self, part) and describe_custom(getattr(self, part))
            if stored.get(part) != given:
                raise SpecprivError(
                    f"{self.run.path} was trained with the {part} {stored.get(part, 'built in')}, "
                    f"not {given or 'the built-in one'}. A run stores no code: pass your own "
                    f"module as {part}=... from Python."
                )
        phase = self.current(self.folder.task_model)
        classifier: Any
        if self.config.task_model.imported:
            classifier = self._imported(phase)
            weights = classifier.network.weights
        else:
            classifier = Classifier(self.config.task_model, len(self.classes))
            weights = {**phase.params(), "offsets": np.array(phase.results["offsets"], np.float32)}
        return Stack(self.autoencoder, classifier, self.run.autoencoder.params(), weights)

    @functools.cached_property
    def raw_logits(self) -> np.ndarray | None:
        """An imported model's logits on every original photo. None for a model trained here."""
        imported = self.config.task_model.imported
        return self.current(self.folder.task_model).params()["answers"] if imported else None

    def _imported(self, phase: StageFolder) -> Imported:
        results, settings, file = phase.results, self.config.task_model, phase.folder / MODEL_FILE
        if settings.architecture == "onnx":
            network = open_network(file, describe_custom)
            if network.name != results["model"]:
                raise SpecprivError(f"{file} is damaged: it is not the model that was imported.")
        elif self.task_model and describe_custom(self.task_model) == results["model"]:
            network = open_network(self.task_model, describe_custom)
        else:
            raise SpecprivError(
                f"{self.run.path} was trained with the function {results['model']} as its task "
                "model. A run stores no code: pass it as task_model=... from Python."
            )
        view = View.of(network, settings, self.config.data)
        return Imported(network, view, results["output"], tuple(results["order"]))

    @functools.cached_property
    def beta(self) -> np.ndarray:
        return self.current(self.folder.indicator).params()

    def release(self, name: str | None = None) -> Release:
        name = self.config.default_release if name is None else name
        if name not in self.config.releases:
            raise unknown("release", name, self.config.releases)
        config, phase = self.config.releases[name], self.current(self.folder.release(name))
        arrays, results = phase.params(), phase.results
        policy: Policy
        if config.kind == "tuned":
            student = self.current(self.folder.tuning(config.hide)).params()
            codebook = arrays.pop("codebook")
            policy = TunedPolicy(student, Quantiser(len(self.classes), **arrays), codebook)
        else:
            radices = None if results["radices"] is None else tuple(results["radices"])
            policy = IndicatorPolicy(kept=tuple(results["kept"]), radices=radices, **arrays)
        name_of_policy = bytes.fromhex(results["policy_hash"])
        wire = UploadFormat(name_of_policy, policy.length, policy.radices, config.epsilon)
        return Release(name, config, policy, wire, results)

    def current(self, phase: StageFolder) -> StageFolder:
        """The phase, provided that it is finished and built on what the run holds now."""
        again = f"Run `specpriv train` on {self.run.path} again"
        if not phase.hash:
            raise SpecprivError(f"{phase.folder} is not finished. {again} to finish it.")
        phases = [self.run.autoencoder, *self.folder.phases()]
        present = {self.run.record["data"]["hash"], *(other.hash for other in phases)}
        for name, value in phase.record["built_on"].items():
            if value not in present:
                raise SpecprivError(f"{phase.folder} is stale: its {name} has changed. {again}.")
        return phase
