"""The types of nested arrays, whose shape no annotation can give."""

from typing import Any

PyTree = Any  # arrays in any nesting that JAX can flatten
Params = dict[str, PyTree]  # a network's weights, or several networks', by name
