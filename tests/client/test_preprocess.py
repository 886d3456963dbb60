import io
import itertools
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from specpriv_jax import SpecprivError
from specpriv_jax.client.preprocess import Preprocessing, open_image


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return io.BytesIO(file.getvalue())


def test_crop_takes_the_requested_square():
    pixels = np.random.default_rng(0).integers(0, 256, (100, 56, 3), np.uint8)
    cut = Preprocessing(28, 3, crop=0.5, crop_center_y=0.6)(pixels)
    np.testing.assert_array_equal(cut, pixels[46:74, 14:42])


@pytest.mark.parametrize(
    ("image", "kind", "expected"),
    [
        (Image.fromarray(np.full((30, 40), 100 * 257, np.uint16)), "PNG", (100, 100, 100)),
        (Image.new("RGBA", (30, 40), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("CMYK", (30, 40), (0, 255, 255, 0)), "TIFF", (255, 0, 0)),
        (Image.new("RGB", (300, 7), (0, 0, 255)).convert("P"), "GIF", (0, 0, 255)),
    ],
)
def test_colour_modes(image, kind, expected):
    pixels = Preprocessing(28, 3)(open_image(saved(image, kind), "photo"))
    np.testing.assert_array_equal(pixels, np.full((28, 28, 3), expected))


def test_lab_becomes_grey():
    lab = saved(Image.new("RGB", (30, 40), (90, 90, 90)).convert("LAB"), "TIFF")
    np.testing.assert_allclose(Preprocessing(28, 1)(open_image(lab, "photo")), 90, atol=1)


def tagged(kind, orientation):
    exif = Image.Exif()
    exif.update({0x0112: orientation, 0x010F: "Maker", 0x011A: 72.0})
    pixels = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype="u1")
    return saved(Image.fromarray(pixels), kind, exif=exif).getvalue()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_exif_rotation_is_applied(kind):
    for orientation in range(1, 9):
        content = tagged(kind, orientation)
        upright = open_image(io.BytesIO(content), "photo")
        assert upright.size == ((8, 6) if orientation < 5 else (6, 8))
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
        np.testing.assert_array_equal(upright, expected)


def test_a_malformed_tag_does_not_stop_the_rotation():
    content = tagged("JPEG", 6).replace(b"\x01\x0f\x00\x02", b"\x01\x1b\x00\x02")
    assert content != tagged("JPEG", 6)  # the maker's name is now a resolution
    assert open_image(io.BytesIO(content), "photo").size == (6, 8)


@pytest.mark.parametrize("kind", ["JPEG", "TIFF", "WEBP"])
def test_a_damaged_file_is_read_or_named(kind):
    whole, outcomes = tagged(kind, 6), set()
    for place, value in itertools.product(range(len(whole)), (2, 5)):
        try:
            open_image(io.BytesIO(whole[:place] + bytes([value]) + whole[place + 1 :]), "photo")
            outcomes.add("read")
        except SpecprivError as error:
            outcomes.add(str(error).split()[0])
    assert outcomes == {"read", "photo"}


def test_bad_files_are_named():
    whole = saved(Image.effect_noise((64, 64), 50)).getvalue()
    header = b"IHDR" + struct.pack(">II", 12000, 12000) + whole[24:29]
    huge = whole[:12] + header + struct.pack(">I", zlib.crc32(header)) + whole[33:]
    cases = {b"hello": "is not an image", whole[:200]: "cannot be read", huge: "is over the limit"}
    for content, message in cases.items():
        with pytest.raises(SpecprivError, match=f"photo {message}"):
            open_image(io.BytesIO(content), "photo")


def test_client_and_help_do_not_import_jax():
    program = """
import sys, specpriv_jax.client.preprocess, specpriv_jax.client.wire, specpriv_jax.cli
try:
    specpriv_jax.cli.main(["train", "--help"])
finally:
    assert "jax" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "--from" in result.stdout
