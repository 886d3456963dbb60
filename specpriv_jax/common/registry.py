"""Kinds by name: of encoder, of task model and of release."""

import importlib.metadata
import pkgutil
from collections.abc import Iterator
from typing import Generic, TypeVar

from specpriv_jax.errors import SpecprivError, unknown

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
