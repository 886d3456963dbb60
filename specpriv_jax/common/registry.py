"""The kinds of encoder, task model and release. A new kind is one module and one line here."""

import importlib.metadata
import pkgutil
from collections.abc import Iterator
from typing import TYPE_CHECKING, Generic, TypeVar

from specpriv_jax.errors import SpecprivError, unknown

if TYPE_CHECKING:
    from specpriv_jax.models.encoders.base import Encoder
    from specpriv_jax.models.providers.base import Provider
    from specpriv_jax.releases.base import ReleaseKind

T = TypeVar("T")


class Registry(Generic[T]):
    """Kinds by name. One given as `module:Class` is imported when it is first used.

    Installed packages add theirs as entry points of `group`.
    """

    def __init__(self, group: str, kinds: dict[str, str]) -> None:
        self._group = group
        self._kinds: dict[str, str | T] = dict(kinds)

    def __iter__(self) -> Iterator[str]:
        return iter(self._kinds)

    def add(self, name: str, kind: T) -> None:
        """Adds a kind, or replaces one that was added before, as a rerun notebook cell does."""
        if isinstance(self._kinds.get(name), str):
            raise SpecprivError(f"The kind '{name}' is built in or installed. Choose another name.")
        self._kinds[name] = kind

    def is_built_in(self, name: str) -> bool:
        """Whether the kind's code is this package's own."""
        return str(self._kinds.get(name)).startswith("specpriv_jax.")

    def find(self, name: str, setting: str = "kind") -> T:
        """The kind of that name. An error calls the name a value of `setting`."""
        if name not in self._kinds:
            for installed in importlib.metadata.entry_points(group=self._group):
                self._kinds.setdefault(installed.name, installed.value)
        if name not in self._kinds:
            raise unknown(f"value of {setting}", name, self._kinds)
        kind = self._kinds[name]
        return pkgutil.resolve_name(kind) if isinstance(kind, str) else kind


ENCODERS: "Registry[type[Encoder]]" = Registry(
    "specpriv_jax.encoders",
    {
        "autoencoder": "specpriv_jax.models.encoders.autoencoder:Trained",
        "pretrained": "specpriv_jax.models.encoders.pretrained:Pretrained",
    },
)
PROVIDERS: "Registry[type[Provider]]" = Registry(
    "specpriv_jax.providers",
    {
        "cnn": "specpriv_jax.models.providers.trained:Trained",
        "resnet18": "specpriv_jax.models.providers.trained:Trained",
        "function": "specpriv_jax.models.providers.function:Function",
        "onnx": "specpriv_jax.models.providers.graph:OnnxModel",
        "probe": "specpriv_jax.models.providers.probe:Probe",
        "recorded": "specpriv_jax.models.providers.recorded:Recorded",
        "remote": "specpriv_jax.models.providers.remote:Remote",
    },
)
RELEASES: "Registry[ReleaseKind]" = Registry(
    "specpriv_jax.releases",
    {
        "indicator": "specpriv_jax.releases.indicator:IndicatorPolicy",
        "tuned": "specpriv_jax.releases.tuned:TunedPolicy",
        "projected": "specpriv_jax.releases.projected:ProjectedPolicy",
        "scrubbed": "specpriv_jax.releases.scrubbed:ScrubbedPolicy",
    },
)


def register_release(name: str, kind: "ReleaseKind") -> None:
    """Makes `kind: NAME` a kind of release in this process. See docs/extending.md."""
    RELEASES.add(name, kind)
