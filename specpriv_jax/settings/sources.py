"""Reads settings from presets, YAML files and `KEY=VALUE` flags."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from specpriv_jax.errors import SpecprivError, unknown
from specpriv_jax.settings.parse import merge

MAX_YAML_BYTES = 100_000


def preset_files() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "configs"  # in a wheel; a checkout keeps them beside the package
    folder = folder if folder.is_dir() else package.parent / "configs"
    return {path.stem: path for path in folder.glob("*.yaml")}


def read_preset(name: str | None) -> dict[str, Any]:
    if name is None:
        return {}
    presets = preset_files()
    if name not in presets:
        raise unknown("preset", name, presets)
    return merge(_read_yaml(presets[name]), {"preset": name})


def read_explicit(config: str | Path | Mapping[str, Any]) -> dict[str, Any]:
    """What the user chose: a mapping, a YAML file's content, or just a preset's name."""
    if isinstance(config, Mapping):
        return nest(config)
    path, presets = Path(config), preset_files()
    if str(config) in presets:
        return {"preset": str(config)}
    if path.is_file():
        for name, preset in presets.items():
            if path.read_bytes() == preset.read_bytes():  # configs/mnist.yaml is the preset mnist
                return {"preset": name}
        return nest(_read_yaml(path))
    raise unknown("preset or YAML file", str(config), presets)


def read_flags(flags: Iterable[str]) -> dict[str, Any]:
    values = {}
    for flag in flags:
        key, equals, text = flag.partition("=")
        if not equals or not key.strip():
            raise SpecprivError(f"--set takes KEY=VALUE, such as autoencoder.beta=4, not '{flag}'.")
        values[key.strip()] = _load(text, f"--set {flag}")
    return values


def nest(values: Mapping[str, Any]) -> dict[str, Any]:
    """Expands dotted keys: {"a.b": 1} becomes {"a": {"b": 1}}."""
    layers = []
    for key, value in values.items():
        for part in reversed(str(key).split(".")):
            value = {part: value}
        layers.append(value)
    return merge(*layers)


def _read_yaml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_YAML_BYTES:
        raise SpecprivError(f"{path} is over {MAX_YAML_BYTES:,} bytes: not a settings file.")
    values = _load(path.read_bytes(), str(path))
    if values is not None and not isinstance(values, dict):
        raise SpecprivError(f"{path} must hold 'key: value' pairs.")
    return values or {}


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    None, None, f"'{key.value}' is set twice", key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _load(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise SpecprivError(
            f"{origin} is not valid YAML: {error}\nIt must be 'key: value' lines, indented and "
            "separated with plain spaces (no tabs or no-break spaces), with no ``` around them."
        ) from error
