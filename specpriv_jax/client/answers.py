"""What a server answered, provided that it is an answer to this release's tasks."""

from collections.abc import Mapping, Sequence
from typing import Any

from specpriv_jax.client.manifest import TaskEntry
from specpriv_jax.errors import SpecprivError

UNKNOWN: Mapping[str, Any] = {"label": None, "unknown": True}  # for a photo that is not sent


def require_count(top_k: int | None) -> None:
    """Called before anything is sent or spent."""
    if top_k is not None and not (hasattr(top_k, "__index__") and top_k >= 1):
        raise SpecprivError(f"--top-k (top_k) must be a whole number from 1, not {top_k!r}.")


def checked(
    reply: Mapping[str, Any], tasks: Sequence[TaskEntry], url: str, top_k: int | None
) -> dict[str, Any]:
    """Only the known fields of the `reply`, with each task's `top_k` best classes if asked for."""
    if len(tasks) == 1:
        return _answer(reply, tasks[0], url, top_k)
    found = reply["answers"] if isinstance(reply.get("answers"), dict) else {}
    return {"answers": {x.name: _answer(found.get(x.name), x, url, top_k) for x in tasks}}


def _answer(found: object, task: TaskEntry, url: str, top_k: int | None) -> dict[str, Any]:
    fields = found if isinstance(found, dict) else {}
    label, scores = fields.get("label"), fields.get("scores", [])
    if label not in task.classes or not _are_scores(scores, len(task.classes)):
        raise SpecprivError(f"{url} did not answer with one of this release's classes.")
    answer = {"label": label, "scores": scores}
    if top_k:
        ranked = sorted(zip(task.classes, scores, strict=True), key=lambda pair: -pair[1])
        answer["top"] = [{"label": name, "score": score} for name, score in ranked[:top_k]]
    return answer


def _are_scores(scores: object, count: int) -> bool:
    if not isinstance(scores, list) or len(scores) != count:
        return False
    return all(isinstance(score, int | float) and abs(score) < 1e300 for score in scores)
