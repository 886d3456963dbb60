"""The client: from a photo to an upload, and from an upload to the server's answer."""

import weakref
from pathlib import Path
from typing import Any

import numpy as np

from specpriv_jax.client import manifest as manifests
from specpriv_jax.client.bundle import MANIFEST, Bundle
from specpriv_jax.client.ledger import Ledger, photo_key
from specpriv_jax.client.manifest import ENCODER, POLICY, Manifest, TaskEntry
from specpriv_jax.client.preprocess import Photo
from specpriv_jax.client.sessions import Session, run_session, session_of
from specpriv_jax.client.transport import Transport
from specpriv_jax.errors import SpecprivError


class Client:
    """Opens an exported `client/` folder, and refuses it if its uploads exceed the caps.

    The graphs only propose values. This package's own code packs and randomises them, so the
    caps hold whatever the graphs do.

    Args:
      bundle: The folder.
      max_bits: The most bits that one upload may carry.
      max_epsilon: The largest epsilon to accept. A release without one is then refused.
      policy: Another release on the folder's encoder: its policy.json, or a server that offers it.
      ledger: Counts what each photo has spent, and makes its repeated uploads the same bytes.
    """

    def __init__(
        self,
        bundle: str | Path,
        *,
        max_bits: int | None = None,
        max_epsilon: float | None = None,
        policy: str | Path | None = None,
        ledger: Ledger | None = None,
    ) -> None:
        opened = Bundle.open(bundle, "client")
        self._transport, self._ledger = Transport(), ledger
        weakref.finalize(self, self._transport.close)
        manifest, self._policy = self._open_policy(opened, policy)
        self._format, self._tasks = manifest.upload, manifest.tasks
        self.tasks = {task.name: task.classes for task in manifest.tasks}
        self.classes = manifest.tasks[0].classes
        self.bits = self._format.bits
        self.epsilon = self._format.epsilon
        if max_bits is not None and not self.bits <= max_bits:
            raise SpecprivError(
                f"This release uploads {self.bits} bit(s), over your limit of {max_bits}. "
                "Nothing was sent."
            )
        if max_epsilon is not None and not (self.epsilon and self.epsilon <= max_epsilon):
            has = f"epsilon {self.epsilon:g}" if self.epsilon else "no epsilon"
            raise SpecprivError(
                f"This release has {has}, and your limit is {max_epsilon:g}. Nothing was sent."
            )
        assert manifest.preprocessing  # a client's manifest has it
        self._preprocessing = manifest.preprocessing
        # Only a pretrained network is large enough to gain from every core.
        self._encoder = opened.graph(ENCODER, threads=0 if self._policy else 1)
        size, channels = self._preprocessing.size, self._preprocessing.channels
        if _inputs(self._encoder) != [("images", [size, size, channels])]:
            raise SpecprivError(f"{opened.folder / ENCODER} does not take {MANIFEST}'s images.")
        codes = [("codes", self._encoder.get_outputs()[0].shape[1:])]
        if self._policy and _inputs(self._policy) != codes:
            raise SpecprivError(f"The policy does not take the codes of {opened.folder / ENCODER}.")

    def encode(self, photo: Photo) -> np.ndarray:
        """The values to upload, before any randomising. An array must be uint8."""
        found = run_session(self._encoder, self._preprocessing(photo)[None])
        return (self._policy.run(None, {"codes": found})[0] if self._policy else found)[0]

    def protect(self, photo: Photo) -> bytes:
        """The upload. Without a ledger, each call under epsilon spends epsilon again."""

        def pack() -> bytes:
            return self._format.pack(self.encode(photo))

        return self._ledger.upload(photo_key(photo), self._format, pack) if self._ledger else pack()

    def send(
        self, upload: bytes, url: str, *, timeout: float = 10, retries: int = 2
    ) -> dict[str, Any]:
        """The server's {"label", "scores"}; for several tasks, {"answers": {task: one of those}}.

        A retry sends the same bytes. The connection stays open for the next upload. A bearer
        token is read from `SPECPRIV_TOKEN`.
        """
        self._format.unpack(upload)  # nothing but an upload can leave through here
        reply = self._transport.post(url, upload, timeout, retries)
        if len(self._tasks) == 1:
            return _answer(reply, self._tasks[0], url)
        found = reply["answers"] if isinstance(reply.get("answers"), dict) else {}
        return {"answers": {x.name: _answer(found.get(x.name), x, url) for x in self._tasks}}

    def predict(
        self, photo: Photo, url: str, *, timeout: float = 10, retries: int = 2
    ) -> dict[str, Any]:
        """`protect`, then `send`."""
        return self.send(self.protect(photo), url, timeout=timeout, retries=retries)

    def _open_policy(
        self, bundle: Bundle, source: str | Path | None
    ) -> tuple[Manifest, Session | None]:
        """The release's manifest, and its graph if that is apart from the encoder."""
        own = bundle.manifest
        if source is None:
            return own, bundle.graph(POLICY, threads=1) if POLICY in own.files else None
        if "://" in str(source):
            content = self._transport.policy(str(source), timeout=10, retries=2)
        else:
            with Path(source).expanduser().open("rb") as file:
                content = file.read(manifests.MAX_POLICY_BYTES)
        manifest, graph = manifests.read_policy(content, f"The policy from {source}")
        same_encoder = manifest.files.get(ENCODER) == own.files.get(ENCODER)
        if not same_encoder or manifest.preprocessing != own.preprocessing:
            raise SpecprivError(
                f"The policy from {source} is for another encoder than {bundle.folder} holds. "
                "Fetch its whole client folder."
            )
        return manifest, session_of(graph, f"the policy from {source}", threads=1)


def _inputs(session: Session) -> list[tuple[str, list[int]]]:
    return [(x.name, x.shape[1:]) for x in session.get_inputs()]


def _answer(found: object, task: TaskEntry, url: str) -> dict[str, Any]:
    """One task's answer, provided that it is one."""
    fields = found if isinstance(found, dict) else {}
    label, scores = fields.get("label"), fields.get("scores")
    if label not in task.classes or not _are_scores(scores, len(task.classes)):
        raise SpecprivError(f"{url} did not answer with one of this release's classes.")
    return {"label": label, "scores": scores}


def _are_scores(scores: object, count: int) -> bool:
    if not isinstance(scores, list) or len(scores) != count:
        return False
    return all(isinstance(score, int | float) and abs(score) < 1e300 for score in scores)
