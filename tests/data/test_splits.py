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


@given(st.lists(st.integers(3, 40), min_size=2, max_size=6), st.integers(0, 99), st.integers(1, 3))
def test_small_classes_reach_every_split(people_by_class, seed, photos_each):
    values = np.repeat(range(len(people_by_class)), people_by_class).repeat(photos_each)
    people = np.arange(len(values)) // photos_each
    dataset = dataset_of({"other": people % 2, "task": values}, people)
    parts = split(dataset, DataConfig(split_seed=seed, reader=2), ["task"])
    assert sorted(np.concatenate(parts)) == list(range(len(values)))
    for rows in (parts.train, parts.validation, parts.test):
        assert set(values[rows]) == set(values)
    assert sum(len(set(people[rows])) for rows in parts) == len(set(people))
    assert abs(len(parts.test) - 0.2 * len(values)) <= photos_each * len(people_by_class)


def test_large_classes_are_split_as_by_the_first_reader():
    dataset = dataset_of({"a": np.arange(400) % 2}, np.arange(400))
    np.testing.assert_equal(split(dataset, DataConfig(reader=2)), split(dataset, DataConfig()))
