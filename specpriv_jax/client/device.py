"""The client: from a photo to an upload, and from an upload to the server's answer."""

import contextlib
import dataclasses
import functools
import math
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from specpriv_jax.client import answers
from specpriv_jax.client import manifest as manifests
from specpriv_jax.client.bundle import MANIFEST, Bundle
from specpriv_jax.client.concepts import Ids, values_of, withheld_places
from specpriv_jax.client.confinement import POLICY_LIMITS, ConfinedGraph, encoder_limits
from specpriv_jax.client.ledger import Allowance, Ledger, photo_key
from specpriv_jax.client.manifest import ENCODER, POLICY, Manifest
from specpriv_jax.client.meanings import OF_CONCEPTS, Explanation, Meanings
from specpriv_jax.client.preprocess import Photo
from specpriv_jax.client.transport import Transport, origin
from specpriv_jax.client.wire import UploadFormat
from specpriv_jax.errors import SpecprivError

UNFAMILIAR = "It is unlike the photos that this client was made for, so nothing is sent."


class UnfamiliarPhotoError(SpecprivError):
    """The client was exported with `--unknown`, and gives no upload for this photo."""


class Client:
    """Opens an exported `client/` folder, and refuses it if its uploads exceed the caps.

    The graphs only propose values, from processes of their own. This package's own code packs and
    randomises them, so the caps hold whatever the graphs do.

    Args:
      bundle: The folder.
      max_bits: The most bits that one upload may carry. By default, the folder's own.
      max_epsilon: The largest epsilon to accept. By default, the folder's own. A release without
        one counts as infinite.
      policy: Another release on the folder's encoder: its policy.json, or a server that offers it.
      ledger: Counts what each photo has spent, and makes its repeated uploads the same bytes. By
        default, a release with an epsilon uses the one in the user's state folder.
      withhold: The ids of concepts that are always sent as absent.
      server: The URL that `SPECPRIV_TOKEN` belongs to. No other server is sent it. Without this,
        it goes with every upload, and never with the request for a policy.
      plain_http: Allows HTTP without TLS off loopback.
      timeout: Seconds for each network wait while fetching `policy`.
      retries: How many more times to ask for it.
    """

    def __init__(
        self,
        bundle: str | Path,
        *,
        max_bits: int | None = None,
        max_epsilon: float | None = None,
        policy: str | Path | None = None,
        ledger: Ledger | None = None,
        withhold: Ids = None,
        server: str | None = None,
        plain_http: bool = False,
        timeout: float = 10,
        retries: int = 2,
    ) -> None:
        self._transport = Transport(server, plain_http)
        weakref.finalize(self, self._transport.close)
        if server:
            self._transport.check(server)
        opened = Bundle.open(bundle, "client")
        manifest, name = opened.manifest.plain(), str(opened.folder / POLICY)
        read_policy = functools.partial(opened.read, POLICY)
        if policy is not None:
            name = f"The policy from {policy}"
            manifest, graph = _offer(opened, self._fetch(policy, timeout, retries), name)
            read_policy = functools.partial(bytes, graph)
        self._format, self._tasks = manifest.upload, manifest.tasks
        self.tasks = {task.name: task.classes for task in manifest.tasks}
        self.classes = manifest.tasks[0].classes
        self.bits = self._format.bits
        self.epsilon = self._format.epsilon
        most_epsilon = _require_within_caps(self._format, opened.format, max_bits, max_epsilon)
        self._withheld = withheld_places(withhold, manifest.concepts, manifest.dictionary)
        self._folder, self._is_installed = opened.folder, manifest == opened.manifest.plain()
        self._unknown = opened.manifest.unknown  # a policy has no say in which photos are sent
        self._ledger = ledger or (Ledger() if self.epsilon else None)
        self._allowance = None
        if is_url(policy) and most_epsilon < math.inf:
            self._allowance = Allowance("{}://{}:{}".format(*origin(str(policy))), most_epsilon)
        assert manifest.preprocessing  # a client's manifest has it
        self._preprocessing = manifest.preprocessing
        self._dictionary, self._concepts, self._policy = (
            manifest.dictionary,
            manifest.concepts,
            None,
        )
        if POLICY in manifest.files:
            self._policy = ConfinedGraph(read_policy, name, POLICY_LIMITS, threads=1)
        self._encoder = self._open_encoder(opened)

    def encode(self, photo: Photo) -> np.ndarray:
        """The values to upload, before any randomising. An array must be uint8."""
        values = np.array(self._values(photo, self._code(photo)[0]))
        values[self._withheld] = 0
        return values

    def protect(self, photo: Photo) -> bytes:
        """The upload. One photo and one policy give the same bytes again, under epsilon too.

        Raises `UnfamiliarPhotoError` for a photo that has none.
        """
        return self._upload(photo, spends=True)

    def explain(self, photo: Photo) -> Explanation:
        """What `predict` would send, byte for byte, and what that says. It spends no total."""
        file = str(photo) if isinstance(photo, str | Path) else None
        try:
            upload = self._upload(photo, spends=False)
        except UnfamiliarPhotoError:
            return Explanation(
                file=file, upload=None, values=[], meaning=UNFAMILIAR, concepts=[], unknown=True
            )
        values, meanings = self._format.unpack(upload).tolist(), self._meanings
        meaning = OF_CONCEPTS if self._concepts else meanings.of_values(values)
        if self.epsilon:
            meaning += f" It is randomised at epsilon {self.epsilon:g}, so it may be untrue."
        return {
            "file": file,
            "upload": upload.hex(),
            "values": values,
            "meaning": meaning,
            "concepts": [
                meanings.of_concept(concept, values[at], at in self._withheld)
                for at, concept in enumerate(self._concepts or ())
            ],
        }

    def send(
        self,
        upload: bytes,
        url: str,
        *,
        timeout: float = 10,
        retries: int = 2,
        top_k: int | None = None,
    ) -> dict[str, Any]:
        """The server's {"label", "scores"}; for several tasks, {"answers": {task: one of those}}.

        `top_k` adds "top", that many of the best classes as {"label", "score"}. A retry sends the
        same bytes. The connection stays open for the next upload. A bearer token is read from
        `SPECPRIV_TOKEN`.
        """
        answers.require_count(top_k)
        self._format.unpack(upload)  # nothing but an upload can leave through here
        reply = self._transport.post(url, self._withholding(upload), timeout, retries)
        return answers.checked(reply, self._tasks, url, top_k)

    def predict(
        self,
        photo: Photo,
        url: str,
        *,
        timeout: float = 10,
        retries: int = 2,
        top_k: int | None = None,
    ) -> dict[str, Any]:
        """`protect`, then `send`. An unfamiliar photo gets {"label": None, "unknown": True}."""
        answers.require_count(top_k)
        try:
            upload = self.protect(photo)
        except UnfamiliarPhotoError:
            return dict(answers.UNKNOWN)
        return self.send(upload, url, timeout=timeout, retries=retries, top_k=top_k)

    def _code(self, photo: Photo) -> tuple[np.ndarray, bool]:
        """What the encoder gives a policy, and whether the photo is familiar."""
        image = self._preprocessing(photo)
        with _naming(photo):
            found = self._encoder(image)
        if not self._unknown:
            return found, True
        return found[:-1], bool(np.all(found[-1:] <= self._unknown.above))

    def _values(self, photo: Photo, code: np.ndarray) -> np.ndarray:
        with _naming(photo):
            if self._concepts:
                if len(code) < self._dictionary:
                    raise SpecprivError(f"{ENCODER} does not give {MANIFEST}'s concepts.")
                return values_of(self._concepts, code[-self._dictionary :])
            return self._policy(code) if self._policy else code

    def _upload(self, photo: Photo, spends: bool) -> bytes:
        form, ledger, (code, is_familiar) = self._format, self._ledger, self._code(photo)
        if not is_familiar:
            with _naming(photo):
                raise UnfamiliarPhotoError(UNFAMILIAR)
        pack = functools.partial(form.pack, self._values(photo, code))
        with _naming(photo):
            if not ledger:
                whole = pack()
            elif spends:
                whole = ledger.upload(photo_key(photo), form, pack, self._allowance, self._concepts)
            else:
                whole = ledger.draft(photo_key(photo), form, pack, self._concepts)
        return self._withholding(whole)

    def _withholding(self, upload: bytes) -> bytes:
        """Blanks the withheld values last of all, so that every choice of them shares one draw.

        The draw's other values are either all true or all uniform, whatever the withheld ones are.
        """
        if not self._withheld:
            return upload
        values = self._format.unpack(upload)
        values[self._withheld] = 0
        return dataclasses.replace(self._format, epsilon=None).pack(values)

    @functools.cached_property
    def _meanings(self) -> Meanings:
        """Another policy shares the installed one's dictionary, and nothing else."""
        found = Meanings.read(self._folder)
        return found if self._is_installed else Meanings(found.folder, concepts=found.concepts)

    def _fetch(self, source: str | Path, timeout: float, retries: int) -> bytes:
        if is_url(source):
            return self._transport.policy(str(source), timeout, retries)
        try:
            with Path(source).expanduser().open("rb") as file:
                return file.read(manifests.MAX_POLICY_BYTES + 1)
        except OSError as error:
            raise SpecprivError(f"The policy {source} cannot be read: {error.strerror}.") from error

    def _open_encoder(self, bundle: Bundle) -> ConfinedGraph:
        path, side = bundle.folder / ENCODER, self._preprocessing.size
        encoder = ConfinedGraph(
            functools.partial(bundle.read, ENCODER),
            str(path),
            encoder_limits(bundle.size(ENCODER), side),
            # Only a pretrained network gains from every core.
            threads=0 if self._policy or self._concepts else 1,
        )
        if encoder.inputs != [["images", [side, side, self._preprocessing.channels]]]:
            raise SpecprivError(f"{path} does not take {MANIFEST}'s images.")
        codes = [["codes", shape] for _, shape in encoder.outputs]
        if self._unknown:
            codes = [[name, [n - 1 for n in shape if isinstance(n, int)]] for name, shape in codes]
        if self._policy and self._policy.inputs != codes:
            raise SpecprivError(f"The policy does not take the codes of {path}.")
        return encoder


def is_url(source: str | Path | None) -> bool:
    """Whether a `policy` is to be fetched."""
    return "://" in str(source)


def _offer(bundle: Bundle, content: bytes, name: str) -> tuple[Manifest, bytes]:
    """A policy file's manifest and graph, provided that they are for the bundle's encoder."""
    offered, graph = manifests.read_policy(content, name)
    manifest, own = offered.plain(), bundle.manifest.plain()
    same_encoder = manifest.files.get(ENCODER) == own.files.get(ENCODER)
    same_ends = (manifest.preprocessing, manifest.dictionary) == (own.preprocessing, own.dictionary)
    if not same_encoder or not same_ends:
        raise SpecprivError(
            f"{name} is for another encoder than {bundle.folder} holds. Fetch its whole client "
            "folder."
        )
    return manifest, graph


def _require_within_caps(
    form: UploadFormat, installed: UploadFormat, max_bits: int | None, max_epsilon: float | None
) -> float:
    """A cap that the user did not set is the installed release's. Gives the cap on epsilon."""
    bits = installed.bits if max_bits is None else max_bits
    epsilon = (installed.epsilon or math.inf) if max_epsilon is None else max_epsilon
    if not form.bits <= bits:
        has, cap, is_users = f"uploads {form.bits} bit(s)", str(bits), max_bits is not None
        option = f"--max-bits {form.bits} (in Python, max_bits=)"
    elif not (form.epsilon or math.inf) <= epsilon:
        has = f"has epsilon {form.epsilon:g}" if form.epsilon else "has no epsilon"
        option = f"--max-epsilon {form.epsilon or math.inf} (in Python, max_epsilon=)"
        cap, is_users = f"{epsilon:g}", max_epsilon is not None
    else:
        return epsilon
    if is_users:
        raise SpecprivError(f"This release {has}, and your limit is {cap}. Nothing was sent.")
    raise SpecprivError(
        f"This policy {has}, where the installed one keeps to {cap}. Nothing was sent. To allow "
        f"it, pass {option}."
    )


@contextlib.contextmanager
def _naming(photo: Photo) -> Iterator[None]:
    """Puts a file's name before the message of an error within."""
    try:
        yield
    except SpecprivError as error:
        if isinstance(photo, str | Path):
            error.args = (f"{photo}: {error}",)
        raise
