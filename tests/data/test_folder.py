import numpy as np
import pytest
from hypothesis import given, strategies
from PIL import Image

from specpriv_jax import SpecprivError
from specpriv_jax.data import cache, cells, sources, splits
from specpriv_jax.settings.data import DataConfig

TABLE = "file,Smiling,pet\na.png,1,cat\nb.png,0,\nc.png,,dog\n"


def save(folder, *names):
    for shade, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (30 + shade, 40), shade).save(folder / name, "PNG")


def load(folder):
    return cache.read(sources.decode(DataConfig(source=str(folder), size=28)))


def labels_of(dataset):
    return {
        name.lower(): [label.classes[v].lower() if v >= 0 else None for v in label.values]
        for name, label in dataset.labels.items()
    }


@pytest.mark.parametrize(
    "content",
    [
        TABLE.encode("utf-8-sig"),
        TABLE.replace(",", "\t").encode("utf-16"),
        TABLE.replace(",", ";").replace("\n", "\r\n").encode(),
        f"Café photos, by file,\n\n{TABLE}\n,,\n".encode("cp1252"),
        TABLE.upper().encode(),
        b"pet, Image ID, Smiling\n dog ,c,N/A\nCat,a,Yes\n,b,no\n",
        b",path,Smiling,pet\n0,.\\photos\\a.png,1.0,cat\n1,./b.png,-1.0\n2,c.png,,dog\n3,c,,Dog",
    ],
)
def test_tables_are_read_as_people_save_them(tmp_path, content):
    save(tmp_path, "photos/a.png", "photos/b.png", "photos/c.png")
    (tmp_path / "Labels.csv").write_bytes(content)
    assert labels_of(load(tmp_path)) == {
        "smiling": ["yes", "no", None],
        "pet": ["cat", None, "dog"],
    }


@given(
    strategies.lists(strategies.integers(-3, 12) | strategies.none()),
    strategies.sampled_from(["d", "+.1f", ".18e"]),
)
def test_numbers_keep_their_order_and_empty_cells_are_unknown(numbers, style):
    numbers = [*numbers, 2]
    label = cells.label_of(["" if number is None else format(number, style) for number in numbers])
    assert [None if v < 0 else int(label.classes[v]) for v in label.values] == numbers
    assert list(label.classes) == sorted(label.classes, key=int)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,pet\na.png,cat", "column named path, file"),
        ("file,pet\n", "no rows"),
        ("file,pet,Pet\na.png,cat,dog", "two columns named 'pet'"),
        ("file,pet\na.png,cat,dog", "line 2, has 3 cells"),
        ('file,pet\na.png,"cat\nb.png,dog', "not a valid table"),
        ("file,pet\na.png,cat\n\na.png,dog", "lines 2 and 4, with different values of pet"),
        ("file,split\na.png,later", "line 2: split must be"),
        ("file,pet\nb.png,cat", "could be"),
        ("file,pet\n../outside.png,cat", "No listed image was found"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, text, message):
    save(tmp_path, "outside.png", "data/a.png", "data/x/b.png", "data/y/b.png")
    (tmp_path / "data/labels.csv").write_text(text)
    with pytest.raises(SpecprivError, match=message):
        load(tmp_path / "data")


def test_unreadable_files_are_named_and_the_rest_keep_their_labels(tmp_path, capsys):
    save(tmp_path, "a.png", "c.png")
    (tmp_path / "b.png").write_bytes((tmp_path / "a.png").read_bytes()[:50])
    (tmp_path / "labels.csv").write_text(TABLE + "gone.png,1,cat\n")
    dataset = load(tmp_path)
    assert labels_of(dataset)["pet"] == ["cat", "dog"]
    assert dataset.images[:, 0, 0, 0].tolist() == [0, 1]
    said = capsys.readouterr().err
    assert "b.png" in said and "gone.png" in said


def test_a_folder_for_each_class(tmp_path):
    save(tmp_path, "train/dog/1.PNG", "train/cat/x/1.png", "val/dog/1.png", "val/.thumbs/1.png")
    (tmp_path / "train/.DS_Store").write_text("")
    dataset = load(tmp_path)
    assert labels_of(dataset) == {"class": ["cat", "dog", "dog"]}
    assert dataset.annotations.official_test.tolist() == [False, False, True]


def test_a_split_column_is_kept_and_no_person_crosses_it(tmp_path):
    parts = ["test"] * 3 + ["Val"] * 3 + ["train"] * 6
    people = ["ann", "", "", "bo", "", "", "Ann", "bo", "", "", "", ""]
    names = [f"{index:02}.png" for index in range(12)]
    save(tmp_path, *names)
    rows = map(",".join, zip(names, people, parts, strict=True))
    (tmp_path / "labels.csv").write_text("\n".join(["file,identity,split", *rows]))
    found = splits.split(load(tmp_path), DataConfig(holdout_fraction=0))
    for rows, expected in zip(found, ([8, 9, 10, 11], [3, 4, 5], [], [0, 1, 2]), strict=True):
        np.testing.assert_array_equal(rows, expected)
