import functools
import subprocess
import sys
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from specpriv_jax.nets.custom import describe, matches


class Holder(nn.Module):
    width: int = 3
    part: Any = None


class Layers(nnx.Module):
    def __init__(self, seed, width=3, rate=0.5, mask=(1, 0)):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.Sequential(
            nnx.Linear(2, width, rngs=rngs),
            nnx.BatchNorm(width, rngs=rngs),
            nnx.Dropout(rate, rngs=rngs),
        )
        self.mask = jnp.array(mask)


def scaled(factor, images):
    return factor * images


def things():
    changed_in_the_middle = np.zeros(5000)
    changed_in_the_middle[2500] = 1
    parts = [None, (), np.zeros(5000), changed_in_the_middle, nn.relu, nn.silu, object()]
    parts += [nn.Dense(2), nn.Dense(3), nn.Dense(3, use_bias=False), Holder(part=np.ones(1))]
    parts += [[np.ones(1)] * 40 + [last] for last in (np.ones(1), np.zeros(1))]
    return [
        *(Holder(part=part) for part in parts),
        Layers(0),
        Layers(0, width=4),
        Layers(0, rate=0.1),
        Layers(0, mask=(0, 1)),
        functools.partial(scaled, np.zeros(5000)),
        functools.partial(scaled, changed_in_the_middle),
        functools.partial(scaled, lambda: 0),
    ]


def test_a_description_matches_its_own_thing_made_again_and_no_other():
    stored, again = [describe(thing) for thing in things()], things()
    found = [[matches(description, thing) for thing in again] for description in stored]
    np.testing.assert_array_equal(found, np.eye(len(stored), dtype=bool))
    assert not any("0x" in description for description in stored)


def test_an_nnx_modules_weights_and_mode_do_not_count():
    other = Layers(1)
    other.eval()
    assert describe(other) == describe(Layers(0))


@pytest.mark.parametrize(
    ("stored", "thing"),
    [
        ("scaled", scaled),
        ("scaled(2,){}", functools.partial(scaled, 2)),
        ("Holder(width=3)", Holder()),
        ("Holder(width=3)", Holder(part=np.ones(2))),
        ("Holder(width=5, part=[1, 2], name='a')", Holder(5, [1, 2], name="a")),
    ],
)
def test_descriptions_in_released_runs_still_match(stored, thing):
    assert matches(stored, thing)
    assert not matches(stored, Holder(4))


def test_nnx_is_imported_only_by_those_who_use_it():
    program = (
        "import sys; from specpriv_jax.nets import custom; from specpriv_jax.phases import "
        "autoencoder, tuning; custom.describe(len); sys.exit('flax.nnx' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
