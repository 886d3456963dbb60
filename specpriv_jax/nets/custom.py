"""Describes a researcher's module or function, since a run stores no code.

A description is the same in every process. It covers names, fields and nested modules, but not
the body of any function.
"""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from specpriv_jax.common.files import digest
from specpriv_jax.nets.pure import is_nnx

_LONGEST = 300  # characters; what follows them is replaced by its hash
_HASH_DIGITS = 16
_MODE_SWITCHES = ("deterministic", "use_running_average")  # what NNX's `train()` and `eval()` set


def describe(thing: object) -> str:
    """A line that tells `thing` from others. An NNX module's weights count only by their shapes."""
    text = _text(thing, ())
    if len(text) <= _LONGEST:
        return text
    return f"{text[:_LONGEST]}... #{digest(text)[:_HASH_DIGITS]}"


def matches(stored: str, thing: object) -> bool:
    """Whether a run that holds the description `stored` was trained with `thing`."""
    return stored in (describe(thing), _plain_fields_only(thing))


def _text(value: Any, parents: tuple[int, ...]) -> str:
    """`parents` are the identities of what holds `value`, so that a cycle ends."""
    if id(value) in parents:
        return "..."
    inner = functools.partial(_text, parents=(*parents, id(value)))
    if isinstance(value, enum.Enum | np.dtype | range | slice):
        return str(value)
    if value is None or np.isscalar(value):
        return repr(value)
    if is_nnx(value, "Variable"):
        shapes = [np.shape(leaf) for leaf in jax.tree.leaves(value)]
        return f"{type(value).__name__}{shapes}"
    if isinstance(value, np.ndarray | jax.Array):
        return _array(value)
    if isinstance(value, functools.partial):
        keywords = [f"{name}={inner(item)}" for name, item in sorted(value.keywords.items())]
        return f"partial({', '.join([*map(inner, (value.func, *value.args)), *keywords])})"
    if isinstance(value, Mapping):
        entries = sorted(f"{inner(key)}: {inner(item)}" for key, item in value.items())
        return f"{{{', '.join(entries)}}}"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(inner, value)))}}}"
    if isinstance(value, tuple | list) or is_nnx(value, "List"):
        return f"({', '.join(map(inner, value))})"
    fields = _fields(value)
    if fields is None:
        return _name(value)
    named = [f"{name}={inner(field)}" for name, field in fields.items()]
    return f"{type(value).__name__}({', '.join(named)})"


def _array(array: np.ndarray | jax.Array) -> str:
    if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return f"array{list(array.shape)}#{digest(array)[:_HASH_DIGITS]}"


def _fields(value: object) -> dict[str, object] | None:
    """What a module or a dataclass was made from. None for any other object."""
    if is_nnx(value, "Module"):
        attributes = sorted(vars(value).items())
        fields = {name: item for name, item in attributes if not name.startswith("_pytree__")}
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        return None
    if isinstance(value, nn.Module):
        del fields["parent"]
        if value.name is None:
            del fields["name"]
    if type(value).__module__.startswith("flax."):
        return _chosen(type(value), fields)
    return fields


def _chosen(layer: type, fields: dict[str, object]) -> dict[str, object]:
    """Leaves out the defaults of one of Flax's own layers, to which each release adds more."""
    arguments = inspect.signature(layer.__init__).parameters  # type: ignore[misc]

    def is_default(name: str, value: object) -> bool:
        default = arguments[name].default if name in arguments else None
        return _text(value, ()) == _text(default, ())

    return {
        name: value
        for name, value in fields.items()
        if name not in _MODE_SWITCHES and not is_default(name, value)
    }


def _name(thing: object) -> str:
    return getattr(thing, "__name__", type(thing).__name__)


def _plain_fields_only(thing: object) -> str:
    """The description in runs of version 0.1, which omits arrays, nested modules and None."""
    if isinstance(thing, functools.partial):
        return f"{_plain_fields_only(thing.func)}{thing.args}{thing.keywords}"
    if not isinstance(thing, nn.Module):
        return _name(thing)
    plain = []
    for field in dataclasses.fields(thing):
        value = getattr(thing, field.name)
        leaves = jax.tree.leaves(value)
        if leaves and all(map(np.isscalar, leaves)):
            plain.append(f"{field.name}={value!r}")
    return f"{type(thing).__name__}({', '.join(plain)})"
