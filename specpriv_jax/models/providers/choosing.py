"""A user's model that may have several outputs, of which one is the task's scores."""

from collections.abc import Callable, Mapping, Sequence

from specpriv_jax.common.console import say
from specpriv_jax.data.corpus import Corpus
from specpriv_jax.data.records import Label
from specpriv_jax.engine.records import Results
from specpriv_jax.engine.stage import Stage
from specpriv_jax.models.onnx_io.runtime import Offer, choose_scores
from specpriv_jax.models.providers import common, head, own
from specpriv_jax.models.providers.base import Brief
from specpriv_jax.models.providers.live import Live
from specpriv_jax.settings.parse import to_plain


class MultiOutput(Live):
    """It chooses by the task's classes, once. A finished stage keeps what was chosen for it."""

    def __init__(self, brief: Brief) -> None:
        super().__init__(brief)
        self._label: Callable[[], Label | None] = lambda: None
        self._remark, self._is_naming = "", False

    def name_task(
        self, labels: Mapping[str, Label], asked: str | None
    ) -> tuple[str, tuple[str, ...]]:
        self._label = lambda: labels.get(own.task_name(labels, asked))
        self._is_naming = True
        return super().name_task(labels, asked)

    def plan(self, task: str, corpus: Callable[[], Corpus], seed: int) -> Stage:
        self._label = lambda: corpus().dataset.labels.get(task)
        return super().plan(task, corpus, seed)

    @property
    def _is_finished(self) -> bool:
        """Whether the stage was finished with this model, and is not about to be made anew."""
        stage, now = self.brief.stage, to_plain(self.brief.settings)
        if not stage.hash or self.name != stage.custom.get("model"):
            return False
        # While a task is named, the stage may be that of a run with other settings.
        stored = stage.record["settings"]["task_model"]
        described = (*common.FRAMING, *common.PIXELS, *common.OUTPUTS)
        return not self._is_naming or all(
            stored.get(key, now[key]) == now[key] for key in described
        )

    @property
    def _is_as_stored(self) -> bool:
        return super()._is_as_stored and self._is_finished

    def _choose(self, offers: Sequence[Offer], named: int = 0) -> str:
        """The scores among the outputs. `named` is how many classes the model itself names."""
        if len(offers) == 1:
            return offers[0].name
        settings = self.brief.settings
        groups = head.groups_of(settings).values()
        label = None if groups or settings.classes else self._label()
        counts = {len(settings.classes)} if settings.classes else {named}
        counts = (counts | {len(label.classes) if label else 0}) - {0}

        def fits(width: int) -> bool:
            return width > max(map(max, groups)) if groups else max(width, 2) in counts

        chosen = choose_scores(offers, fits if groups or counts else None)
        self._remark = (
            f"task model: of its {len(offers)} outputs, {chosen!r} is taken as the scores."
        )
        return chosen

    def _fit(self, task: str, corpus: Corpus) -> Results:
        results = super()._fit(task, corpus)
        if self._remark:
            say(f"{self._remark} task_model.output_name picks another.")
        return results
