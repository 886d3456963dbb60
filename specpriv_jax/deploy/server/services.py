"""The bundles that one server answers for. An upload's policy hash says which one it is for."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from specpriv_jax.client.bundle import Bundle
from specpriv_jax.client.manifest import POLICY_FILE
from specpriv_jax.client.wire import HEADER_BYTES, VERSION
from specpriv_jax.deploy.server.batching import Batcher
from specpriv_jax.deploy.server.pipeline import Pipeline
from specpriv_jax.errors import SpecprivError


class Service:
    """One server bundle, loaded."""

    def __init__(self, bundle: Bundle, plain_http: bool) -> None:
        self.format, self.tasks = bundle.format, bundle.manifest.tasks
        self.policy = bundle.read(POLICY_FILE) if POLICY_FILE in bundle.manifest.files else None
        self._cuts = np.cumsum([len(task.classes) for task in self.tasks])[:-1]
        self._batcher = Batcher(Pipeline(bundle.folder, plain_http))

    async def scores(self, values: np.ndarray) -> list[np.ndarray]:
        """Each task's probabilities, for one upload's values."""
        return np.split(await self._batcher(values), self._cuts)


class Services:
    """The first folder is the `current` one, and also answers for any other with its hash."""

    def __init__(self, folders: Sequence[str | Path], plain_http: bool) -> None:
        chosen: dict[bytes, Bundle] = {}
        for bundle in (Bundle.open(folder, "server") for folder in folders):
            first = chosen.setdefault(bundle.format.policy_hash, bundle)
            if _promise(first) != _promise(bundle):
                raise SpecprivError(
                    f"{first.folder} and {bundle.folder} have one policy hash, but differ in their "
                    "uploads or classes. Serve one of them."
                )
        self.by_hash = {key: Service(bundle, plain_http) for key, bundle in chosen.items()}
        self.current = next(iter(self.by_hash.values()))

    def of(self, upload: bytes) -> Service | None:
        """None for another policy's upload. What has no header is the current one's to refuse."""
        if len(upload) < HEADER_BYTES or upload[0] != VERSION:
            return self.current
        return self.by_hash.get(upload[1:HEADER_BYTES])


def _promise(bundle: Bundle) -> object:
    """What a client of the bundle relies on."""
    return bundle.format, [(task.name, task.classes) for task in bundle.manifest.tasks]
