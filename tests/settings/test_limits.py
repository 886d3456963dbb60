import pytest
from hypothesis import given
from hypothesis import strategies as st

from specpriv_jax import SpecprivError
from specpriv_jax.settings.sources import nest, read_explicit, read_flags


def doubling(first, later):
    return (
        f"[&a0 {first}, "
        + ", ".join(f"&a{n + 1} " + later.replace("*", f"*a{n}") for n in range(9))
        + "]"
    )


ABSURD = {
    "lists": doubling("[x]", "[*, *, *, *, *, *, *, *]"),
    "merges": doubling("{k: 1}", "{<<: [*, *, *, *, *, *, *, *]}"),
    "long-text": doubling("x" * 50_000, "[*, *]"),
    "itself": "&a {b: *a}",
    "merges-itself": "&a {<<: *a}",
    "brackets": "[" * 5000 + "]" * 5000,
    "decimal": "9" * 5000,
    "hexadecimal": "0x" + "f" * 5000,
    "unhashable-key": "{[a]: 1}",
    "null-character": r'"a\0"',
    "half-a-character": r'"\ud800"',
    "no-character": r'"\U99999999"',
    **{tag: f"!!{tag} x" for tag in ("int", "bool", "float", "map", "binary", "python/name:id")},
}


@pytest.mark.parametrize("shape", ABSURD)
def test_an_absurd_value_gets_one_short_message(shape, tmp_path):
    (tmp_path / "a.yaml").write_text(f"seed: {ABSURD[shape]}")
    with pytest.raises(SpecprivError) as from_file:
        read_explicit(tmp_path / "a.yaml")
    with pytest.raises(SpecprivError) as from_flag:
        nest(read_flags([f"seed={ABSURD[shape]}"]))
    assert max(len(str(each.value)) for each in (from_file, from_flag)) < 1500


def test_absurd_mappings_from_python_are_refused():
    itself, wide = {}, [1]
    itself["data"] = itself
    for _ in range(12):
        wide = [wide] * 10
    for values in (itself, {"seed": wide}, {"a." * 5000: 1}, {"a." * 100: 1}, {"seed": 10**5000}):
        with pytest.raises(SpecprivError):
            read_explicit(values)


def test_anchors_work_and_dates_and_ratios_are_text(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "a: {x: &one {k: 1, m: 2}, y: &two {<<: *one, k: 3}}\nb: {<<: *two}\nb.m: 4\n"
        "c: [2024-13-45, 2024-05-01, 16:9]"
    )
    assert read_explicit(tmp_path / "a.yaml") == {
        "a": {"x": {"k": 1, "m": 2}, "y": {"k": 3, "m": 2}},
        "b": {"k": 3, "m": 4},
        "c": ["2024-13-45", "2024-05-01", "16:9"],
    }


PIECES = [*"[]{},?=-.\n", ": ", "&a ", "*a ", "<<", "0x_", "1:2", "!!int ", "!!timestamp ", "''"]


@given(st.lists(st.sampled_from(PIECES), max_size=12))
def test_any_text_is_read_or_refused(pieces):
    try:
        assert list(nest(read_flags(["seed=" + "".join(pieces)]))) == ["seed"]
    except SpecprivError as error:
        assert "--set seed" in str(error)
