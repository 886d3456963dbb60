import dataclasses
import errno
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from specpriv_jax import SpecprivError
from specpriv_jax.client.preprocess import Preprocessing
from specpriv_jax.data import arrays, cache, mnist, sources
from specpriv_jax.settings.data import DataConfig


@pytest.fixture
def config(tmp_path):
    """Forty photos whose shade is their number. The third is unreadable."""
    root = tmp_path / "photos"
    root.mkdir()
    for shade in range(40):
        Image.new("L", (28, 28), shade).save(root / f"{shade:02}.bmp")
    (root / "02.bmp").write_text("not a picture")
    rows = (f"{n:02}.bmp,{n % 2},{n + 18},{'NA' if n < 9 else n // 2},P{n // 4}" for n in range(40))
    (root / "labels.csv").write_text("\n".join(["file,ill,age,identity,patient_id", *rows]))
    return DataConfig(str(root), 28, reader=2)


def test_originals_are_those_of_the_asked_rows(config, monkeypatch):
    config = dataclasses.replace(config, max_images=20)
    dataset, rows, opened = cache.read(sources.decode(config)), np.array([0, 1, 18]), []
    real = Preprocessing.open
    monkeypatch.setattr(Preprocessing, "open", lambda *given: opened.append(1) or real(*given))
    found = list(sources.originals(config, dataset, Preprocessing(50, 1), rows))
    assert [picture[49, 49, 0] for picture in found] == [0, 4, 39] and len(opened) == 3
    assert [dataset.names[row] for row in rows] == ["00.bmp", "04.bmp", "39.bmp"]
    assert dataset.annotations.numbers["age"][rows].tolist() == [18, 22, 57]
    assert "1 unreadable" in dataset.notes[-1]


def test_originals_of_arrays(tmp_path):
    images = np.arange(39, dtype=np.uint8)[:, None, None] * np.ones((5, 7), np.uint8)
    source, config = arrays.read({"images": images, "labels": {}}), DataConfig(max_images=20)
    cache.write(source, sources.preprocessing_of(config), 20, tmp_path / "data")
    dataset = cache.read(tmp_path / "data")
    found = sources.originals(config, dataset, np.asarray, np.array([1, 19]), source=source)
    np.testing.assert_array_equal(list(found), images[[2, 38]])


def test_an_edit_is_noticed_though_size_and_time_are_kept(config, tmp_path):
    first, path = sources.decode(config), tmp_path / "photos/00.bmp"
    before = path.stat()
    Image.new("L", (28, 28), 200).save(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cache.read(sources.locate(config, first.name)).images[0, 0, 0, 0] == 200
    shutil.rmtree(config.source)
    assert sources.locate(config, first.name) == first
    with pytest.raises(SpecprivError, match="does not exist"):
        sources.locate(config, "deleted")


def test_an_edited_measurement_changes_the_fingerprint(config, tmp_path):
    before, path = cache.read(sources.decode(config)), tmp_path / "photos/labels.csv"
    path.write_text(path.read_text().replace(",57,", ",99,"))
    assert cache.read(sources.decode(config)).fingerprint != before.fingerprint


@pytest.mark.parametrize("name", ["images.bin", "annotations.npz", "dataset.json"])
@pytest.mark.parametrize(
    "damage",
    [lambda x: x[: len(x) // 2], lambda x: x[:59] + b"\xff" * 31 + x[90:], lambda x: b"{}"],
    ids=["cut", "garbled", "replaced"],
)
def test_a_damaged_cache_is_named_and_decoded_again(config, name, damage):
    folder = sources.decode(config)
    pixels = np.array(cache.read(folder).images)
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(SpecprivError, match="is damaged"):
        cache.read(folder)
    np.testing.assert_array_equal(cache.read(sources.decode(config)).images, pixels)


def test_a_full_disk_leaves_no_half_decoded_data(config, tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setenv("SPECPRIV_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(np, "savez", full)
    with pytest.raises(SpecprivError, match="No space left"):
        sources.decode(config)
    assert not list(tmp_path.rglob("images.bin"))


def test_the_first_reader_gives_the_fingerprints_that_stored_runs_hold(config, tmp_path):
    def fingerprint():
        return cache.read(sources.decode(dataclasses.replace(config, reader=1))).fingerprint[:16]

    root = tmp_path / "photos"
    assert fingerprint() == "0994a4adf9e9a04b"
    (root / "labels.csv").rename(root / "metadata.csv")
    for number, place in enumerate(["train/cat", "train/dog", "test/Cat", "test/dog"]):
        (root / place).mkdir(parents=True)
        (root / f"1{number}.bmp").rename(root / place / "1.bmp")
    Image.new("RGB", (28, 28)).save(root / "test/dog/2.avif")
    assert fingerprint() == "829f4511c3a7f436"


@pytest.mark.parametrize("change", ["arrives", "leaves", "swapped"])
def test_originals_never_come_from_other_rows(config, tmp_path, change):
    root = tmp_path / "photos"
    (root / "labels.csv").unlink()
    dataset = cache.read(sources.decode(config))
    if change != "arrives":
        (root / "39.bmp").unlink()
    if change != "leaves":
        Image.new("L", (28, 28), 200).save(root / "0.bmp")
    with pytest.raises(SpecprivError, match="has changed"):
        list(sources.originals(config, dataset, np.asarray, np.arange(5)))


def test_an_unreadable_arrival_is_harmless_and_an_edit_midway_is_refused(config, tmp_path):
    root = tmp_path / "photos"
    (root / "labels.csv").unlink()
    dataset = cache.read(sources.decode(config))
    (root / "0.bmp").write_text("still arriving")
    stream = sources.originals(config, dataset, np.asarray, np.array([2, 3]))
    assert next(stream)[0, 0] == 3
    Image.new("L", (30, 30), 200).save(root / "04.bmp")
    with pytest.raises(SpecprivError, match="has changed"):
        next(stream)


def test_only_sprites_and_digits_are_nobodys_photos(config, tmp_path):
    def is_built_in(source):
        chosen = DataConfig(str(source), 28, max_images=20)
        return sources.is_built_in(chosen, cache.read(sources.decode(chosen)))

    for name, shade in (("strokes", 0), ("photos-as-idx", 120)):
        (tmp_path / name).mkdir()
        images = np.full((12, 28, 28), shade, np.uint8)
        images[:, 10] = 255
        for file, array in zip(mnist.FILES, [images, np.arange(12) % 2] * 2, strict=True):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (tmp_path / name / file).write_bytes(header + array.astype(np.uint8).tobytes())
    assert is_built_in("sprites") and is_built_in(tmp_path / "strokes")
    assert not is_built_in(config.source) and not is_built_in(tmp_path / "photos-as-idx")
