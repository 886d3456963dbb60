"""A dry run: every check of `train`, and its walk through the stages, on a copy of the run."""

import dataclasses
import tempfile
from pathlib import Path

import yaml

from specpriv_jax.engine.stage import Stage, StageFolder
from specpriv_jax.pipeline import deriving, offers, planning
from specpriv_jax.pipeline.group import Member, TaskGroup
from specpriv_jax.pipeline.layout import RunFolder
from specpriv_jax.pipeline.runner import Parents, Runner, objection
from specpriv_jax.settings.parse import to_plain
from specpriv_jax.settings.schema import Config


def rehearse(request: planning.Request) -> str:
    """The resolved settings as YAML, with a comment on what would become of each stage."""
    request.run.require_usable()
    planned = planning.plan(request)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        run = RunFolder(Path(scratch))
        planned.record(run)
        group = TaskGroup(run, planned.name, request.supplied)
        if request.run.begun:  # a task model that is finished is not asked again
            models = [request.run.task(member.name).task_model for member in group.members]
            deriving.copy_stages(request.run, run, models)
        for member in group.members:
            member.given = planning.model_for(request, member)
        again = planning.to_refit(request, planned.name)
        offered, runtime = offers.offered(group.config, request.explicit), planned.config.runtime
        rehearsal = _Rehearsal(group, runtime, offered=offered, again=again, request=request)
        rehearsal.run()
    settings = to_plain(planned.config) | {"task": planned.name}
    lines = [f"# {ascii(path)[1:-1]}: {fate}" for path, fate in rehearsal.fates.items()]
    return "\n".join([yaml.safe_dump(settings, sort_keys=False), *lines])


@dataclasses.dataclass(frozen=True)
class _Rehearsal(Runner):
    """Takes each finished stage that would stay, and only notes the others."""

    request: planning.Request = dataclasses.field(kw_only=True)
    fates: dict[str, str] = dataclasses.field(default_factory=dict)

    def _ensure(self, config: Config, stage: Stage, parents: Parents) -> Parents:
        path = self._place_of(stage).as_posix()
        if path not in self.fates:
            self.fates[path] = self._fate(path, config, stage, parents)
        return {stage.name: str(stage.folder.hash)}

    def _fate(self, path: str, config: Config, stage: Stage, parents: Parents) -> str:
        own, donor = self.request.run, self.request.donor
        for run in [] if path in self.again else filter(None, (own, donor)):
            found = StageFolder(run.path / path)
            if not found.begun or objection(found, config, stage, parents):
                continue
            if found.hash:
                if not stage.folder.begun:
                    found.copy_to(stage.folder.folder)
                return "finished" if run is own else "would be copied"
            if run is own:
                return "would resume"
        return "would run"

    def _lookup_of(self, member: Member) -> StageFolder | None:
        """Whether a user's model has gradients is known only once its stage has run."""
        is_known = member.folder.task_model.hash or not self.group.encoder.decodes
        return member.lookup_stage if is_known else None

    def _announce(self, name: str) -> None:
        """Nothing was fitted."""
