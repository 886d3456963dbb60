import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from support import dataset_of

from specpriv_jax.client.preprocess import Preprocessing
from specpriv_jax.data import arrays, cache
from specpriv_jax.data.splits import split
from specpriv_jax.settings.data import DataConfig


@given(st.integers(0, 1000))
def test_parts_cover_the_data_and_share_nobody(seed):
    people = np.random.default_rng(seed).integers(0, 300, 1000)
    parts = split(dataset_of({"a": people % 2}, people), DataConfig(split_seed=seed))
    assert sorted(np.concatenate(parts)) == list(range(1000))
    np.testing.assert_allclose([*map(len, parts)], [650, 100, 50, 200], atol=25)
    for first, second in itertools.combinations(parts, 2):
        assert not set(people[first]) & set(people[second])


def test_official_test_set_is_kept_and_its_people_leave_training():
    people, official = np.arange(100) % 95, np.arange(100) >= 80
    parts = split(dataset_of({"a": people % 2}, people, official), DataConfig())
    assert parts.test.tolist() == list(range(80, 100))
    assert sorted(np.concatenate(parts[:3])) == list(range(5, 80))


def test_equal_pictures_link_people(tmp_path):
    images = np.uint8([0, 1, 1, 2, 3])[:, None, None] * np.ones((28, 28), np.uint8)
    source = arrays.read({"images": images, "labels": {}, "identities": list("aabbc")})
    cache.write(source, Preprocessing(28, 1), None, tmp_path / "data")
    groups = cache.read(tmp_path / "data").groups
    assert len(set(groups[:4])) == 1
    assert groups[4] != groups[0]
