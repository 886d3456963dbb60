"""The types of nested arrays, whose shape no annotation can give."""

from typing import Any

import jax
import numpy as np

PyTree = Any  # arrays in any nesting that JAX can flatten
Params = dict[str, PyTree]  # a network's weights, or several networks', by name
Arrays = jax.Array | np.ndarray  # one array, on a device or on the host
