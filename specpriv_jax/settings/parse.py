"""Turns plain values into checked settings, and back."""

import contextlib
import dataclasses
import json
import math
import reprlib
import types
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from specpriv_jax.errors import SpecprivError, unknown
from specpriv_jax.settings.fields import Range

T = TypeVar("T")


class UnknownSettingError(SpecprivError):
    """`key` is the setting's dotted name."""

    key = ""


def parse(cls: type[T], values: Any, prefix: str = "") -> T:
    """Builds the dataclass `cls` from a mapping. Errors name the setting as `prefix.key`."""
    hints = get_type_hints(cls, include_extras=True)
    arguments = {}
    for key, value in section(values, prefix).items():
        if key not in hints:
            known = (_join(prefix, name) for name in hints)
            error = UnknownSettingError(*unknown("setting", _join(prefix, key), known).args)
            error.key = _join(prefix, key)
            raise error
        arguments[key] = _coerce(hints[key], value, _join(prefix, key))
    return cls(**arguments)


def to_plain(settings: Any) -> dict[str, Any]:
    """The inverse of `parse`, in JSON's types."""
    return json.loads(json.dumps(dataclasses.asdict(settings)))


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merges nested mappings; later layers win."""
    merged: dict[str, Any] = {}
    for layer in layers:
        _merge_into(merged, layer)
    return merged


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one, with dotted keys."""
    flat = {}
    for key, value in values.items():
        name = _join(prefix, key)
        flat.update(flatten(value, name) if isinstance(value, Mapping) else {name: value})
    return flat


def _merge_into(merged: dict[str, Any], layer: Mapping[str, Any]) -> None:
    for key, value in layer.items():
        if isinstance(value, Mapping):
            if not isinstance(merged.get(key), dict):
                merged[key] = {}
            _merge_into(merged[key], value)
        else:
            merged[key] = value


def _join(prefix: str, key: Any) -> str:
    return f"{prefix}.{key}" if prefix else str(key)


def section(values: object, name: str) -> Mapping[Any, Any]:
    """`values`, provided that they are a mapping."""
    if not isinstance(values, Mapping):
        found = reprlib.repr(values)
        raise SpecprivError(f"{name} is a section and takes 'key: value' pairs, not {found}.")
    return values


def _coerce(hint: Any, value: Any, name: str) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, types.UnionType):
        return None if value is None else _coerce(arguments[0], value, name)
    if origin is Annotated:
        return _within(arguments[1], _coerce(arguments[0], value, name), name)
    if origin is Literal:
        for choice in arguments:
            if str(choice) == str(value):
                return choice
        raise unknown(f"value of {name}", str(value), map(str, arguments))
    if origin is tuple:
        if isinstance(value, str):
            value = [item.strip() for item in value.split(",") if item.strip()]
        items = value if isinstance(value, list | tuple) else [value]
        if arguments[0] is str:
            items = [as_name(item) if isinstance(item, bool) else item for item in items]
        return tuple(_coerce(arguments[0], item, name) for item in items)
    if origin is dict:  # null removes an entry that a weaker layer defined
        entries = section(value, name).items()
        return {
            as_name(key): _entry(arguments[1], item, _join(name, key))
            for key, item in entries
            if item is not None
        }
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return parse(hint, value, name)
    return _scalar(hint, value, name)


def as_name(value: object) -> str:
    """YAML reads the names no and yes as false and true."""
    return ("no", "yes")[value] if isinstance(value, bool) else str(value)


def _entry(hint: Any, value: Any, name: str) -> Any:
    """One value of a mapping. Where text is wanted, a list stands for its items with commas."""
    if hint is str and isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    return _coerce(hint, value, name)


def _scalar(kind: Any, value: Any, name: str) -> Any:
    if kind is bool and isinstance(value, bool):
        return value
    if kind is not bool and value is not None and not isinstance(value, bool | list | Mapping):
        if kind is str:
            return str(value)
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            number = float(value)  # PyYAML reads 1e-3 as a string
            if math.isfinite(number) and (kind is float or number.is_integer()):
                return kind(number)
    wanted = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text"}
    raise SpecprivError(f"{name} must be {wanted[kind]}, not {reprlib.repr(value)}.")


def _within(limits: Range, value: float, name: str) -> float:
    if limits.low <= value <= limits.high and not (limits.above and value == limits.low):
        return value
    low = f"{'above' if limits.above else 'at least'} {limits.low}"
    high = f" and at most {limits.high}" if math.isfinite(limits.high) else ""
    raise SpecprivError(f"{name} must be {low}{high}, not {value}.")
