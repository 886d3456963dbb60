import hypothesis
import numpy as np
import pytest
from hypothesis import strategies
from scipy import special

from specpriv_jax import SpecprivError
from specpriv_jax.data.records import Label
from specpriv_jax.models.providers import head
from specpriv_jax.settings.task_model import TaskModelConfig

ODDS = np.log(4)


@pytest.mark.parametrize(
    ("kind", "groups", "outputs"),
    [
        ("logits", {}, [5, 5 + ODDS]),
        ("logits", {}, [ODDS]),
        ("softmax", {}, [0.2, 0.8]),
        ("sigmoid", {}, [0.8]),
        ("softmax", {"b": "0,3", "a": "1"}, [0.3, 0.1, 0.5, 0.1]),
        ("softmax", {"yes": "0-1"}, [0.5, 0.3, 0.1, 0.1]),
        ("logits", {"yes": "0-1"}, np.log([5, 3, 1, 1])),
        ("logits", {"yes": "1"}, [9, ODDS, -3]),
        ("sigmoid", {"yes": "1"}, [0.9, 0.8, 0.4]),
        ("sigmoid", {"yes": "1-2"}, [0.9, 0.8, 0.4]),
    ],
)
def test_every_kind_of_output_is_recognised_and_gives_its_probabilities(kind, groups, outputs):
    settings, outputs = TaskModelConfig(groups=groups), np.float32([outputs])
    assert head.kind_of(outputs, settings) == (kind, [])
    read = head.OutputReader(kind, (1, 0), tuple(head.groups_of(settings).values()))
    np.testing.assert_allclose(special.softmax(read(outputs), 1), [[0.8, 0.2]], atol=1e-6)


@hypothesis.given(
    strategies.lists(strategies.tuples(*[strategies.integers(0, 50)] * 2), min_size=1)
)
def test_a_group_is_the_union_of_its_ranges(ranges):
    text = ", ".join(f"{start}-{start + more}" if more else str(start) for start, more in ranges)
    expected = [i for i in range(101) if any(0 <= i - start <= more for start, more in ranges)]
    assert head.groups_of(TaskModelConfig(groups={"True": text})) == {"yes": tuple(expected)}


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"cat": "5-3"}, "must list outputs"),
        ({"cat": "-1"}, "must list outputs"),
        ({"cat": "0-3", "dog": "3"}, "Output 3 is in more than one"),
        ({"cat": "0", "dog": "6"}, "outputs are 0 to 5"),
        ({"cat": "0-5"}, "no output for another class"),
    ],
)
def test_groups_that_do_not_fit_are_refused(groups, message):
    with pytest.raises(SpecprivError, match=message):
        head.check_width(TaskModelConfig(groups=groups), 6)


@pytest.mark.parametrize(
    ("settings", "data", "expected"),
    [
        ({}, ("cat", "dog"), (("cat", "dog"), [0, 1], [0, 1])),
        ({"classes": ("1", "0")}, ("no", "yes"), (("no", "yes"), [1, 0], [0, 1])),
        ({"classes": ("up", "down")}, ("no", "yes"), (("up", "down"), [0, 1], [0, 1])),
        (
            {"classes": ("Dog", "eel", "Cat")},
            ("cat", "dog"),
            (("Dog", "eel", "Cat"), [0, 1, 2], [2, 0]),
        ),
        ({"groups": {"cat": "1"}}, ("cat", "dog"), (("cat", "dog"), [1, 0], [0, 1])),
        ({"groups": {"cat": "1"}}, ("no", "yes"), (("not cat", "cat"), [0, 1], [0, 1])),
    ],
)
def test_outputs_are_matched_to_labels_by_name(settings, data, expected):
    label = Label(np.zeros(0), data)
    names = head.names_of(TaskModelConfig(**settings), label)
    assert head.align(names, len(names) or 2, "pet", label) == expected


def test_a_mistyped_class_is_refused():
    with pytest.raises(SpecprivError, match="Did you mean 'dgo'"):
        head.align(("dgo", "cat"), 2, "pet", Label([], ("cat", "dog")))
