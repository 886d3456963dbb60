"""Knows a user's code by what it gives on fixed probes, since its name outlives an edit.

A *behaviour* is a short text of numbers. Two are compared with a tolerance, so that a run still
opens on a device that rounds otherwise.
"""

import zlib
from collections.abc import Mapping
from typing import TypeVar

import jax
import numpy as np
from jax.typing import ArrayLike

Tree = TypeVar("Tree")
ENDING = "behaviour"  # of each key, in a stage's `custom`, whose value is one
_TOLERANCE = 5e-3  # of the outputs' size; TF32 and half precision stay below it
_DIRECTIONS = 4


def pictures(shape: tuple[int, ...], count: int = 8) -> np.ndarray:
    """uint8 (count, *shape): pictures of nobody, of varied colour, brightness and detail."""
    generator, (height, width, channels) = np.random.RandomState(0), shape
    rows, columns = np.arange(height) * 4 // height, np.arange(width) * 4 // width
    colours = generator.uniform(30, 225, (count, 1, 1, channels))
    patches = generator.normal(0, 50, (count, 4, 4, channels))[:, rows][:, :, columns]
    grain = generator.normal(0, 15, (count, *shape))
    return (colours + patches + grain).clip(0, 255).astype(np.uint8)


def codes(latent: int, count: int = 64) -> np.ndarray:
    """float32 (count, latent), from small to large."""
    normal = np.random.RandomState(0).standard_normal((count, latent))
    return (normal * np.geomspace(0.2, 3, count)[:, None]).astype(np.float32)


def weights(shapes: Tree) -> Tree:
    """Made-up weights for a tree of shapes, under which every layer passes its input on."""

    def leaf(path: jax.tree_util.KeyPath, like: jax.ShapeDtypeStruct) -> np.ndarray:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        normal = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(like.shape)
        if len(like.shape) > 1:
            return (normal / np.sqrt(np.prod(like.shape[:-1]))).astype(like.dtype)
        is_offset = name.endswith(("bias", "mean"))  # anything else may be a scale or a variance
        return np.asarray(0.1 * normal if is_offset else np.exp(0.1 * normal), like.dtype)

    return jax.tree_util.tree_map_with_path(leaf, shapes)


def behaviour(*outputs: ArrayLike) -> str:
    """For each array, its length as a vector and its extent along a few fixed directions."""
    parts = []
    for output in outputs:
        flat = np.nan_to_num(np.asarray(output, np.float64), posinf=0, neginf=0).ravel()
        directions = np.random.RandomState(1).standard_normal((_DIRECTIONS, len(flat)))
        parts.append(" ".join(f"{x:.5g}" for x in (np.linalg.norm(flat), *directions @ flat)))
    return "; ".join(parts)


def alike(first: str, second: str) -> bool:
    """Whether two behaviours differ only by rounding. A damaged one is like no other."""
    try:
        a, b = (np.array([x.split() for x in text.split(";")], float) for text in (first, second))
    except ValueError:
        return False
    return a.shape == b.shape and bool((np.abs(a - b) <= _TOLERANCE * a[:, :1]).all())


def changed(stored: Mapping[str, str], given: Mapping[str, str]) -> list[str]:
    """The keys under which `given` code is not the `stored`. A run may hold no behaviour."""

    def is_same(key: str) -> bool:
        if key.endswith(ENDING):
            return key not in stored or alike(stored[key], given[key])
        return stored.get(key) == given[key]

    return [key for key in given if not is_same(key)]
