"""From a photo to the square uint8 array that the encoder takes, in training and in use."""

import struct
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from specpriv_jax.errors import SpecprivError

MAX_PIXELS = 120_000_000
IMAGE_SUFFIXES = frozenset(
    {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
# Pillow knows more formats, some of which (EPS) start other programs.
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_DAMAGE = (OSError, ValueError, SyntaxError, TypeError, struct.error)  # as Pillow reports it
_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Preprocessing:
    """Cuts a square of `crop` times the shorter side and resizes it to `size` pixels."""

    size: int
    channels: int
    crop: float = 1.0
    crop_center_y: float = 0.5

    def __call__(self, image: Image.Image | np.ndarray) -> np.ndarray:
        """Takes a Pillow image or a uint8 array; returns uint8 of shape (size, size, channels)."""
        return cut(image, (self.size, self.size, self.channels), self.crop, self.crop_center_y)


def cut(
    image: Image.Image | np.ndarray,
    shape: tuple[int, int, int],
    crop: float,
    center_y: float,
    stretch: bool = False,
) -> np.ndarray:
    """Resizes `crop` of the largest box of `shape`'s proportions, or of the whole image."""
    if isinstance(image, np.ndarray):
        image = image[..., None] if image.ndim == 2 else image
        if image.shape == shape and crop == 1:
            return image
        image = Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image)
    image = _opaque_8_bit(image).convert("L" if shape[2] == 1 else "RGB")
    aspect = image.width / image.height if stretch else shape[1] / shape[0]
    height = crop * min(image.height, image.width / aspect)
    width = min(height * aspect, image.width)
    left = (image.width - width) / 2
    top = min(max(center_y * image.height - height / 2, 0), image.height - height)
    box = (left, top, left + width, top + height)
    resized = image.resize((shape[1], shape[0]), Image.Resampling.BICUBIC, box=box)
    return np.asarray(resized).reshape(shape)


def open_image(file: Path | IO[bytes], name: str) -> Image.Image:
    """Decodes a file, upright. Errors call it `name`."""
    too_large = SpecprivError(f"{name} is over the limit of {MAX_PIXELS // 10**6} megapixels.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of sizes under our own limit, and of odd metadata
            with Image.open(file, formats=_FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise too_large
                return _upright(image)
    except Image.DecompressionBombError as error:
        raise too_large from error
    except UnidentifiedImageError as error:
        raise SpecprivError(f"{name} is not an image in {', '.join(_FORMATS)} format.") from error
    except _DAMAGE as error:
        raise SpecprivError(f"{name} cannot be read as an image: {error}") from error


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also rewrites the tags, and fails on any that is malformed."""
    image.load()  # this already turns a TIFF, and drops its tag
    try:
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except _DAMAGE:
        turn = None
    return image.copy() if turn is None else image.transpose(turn)


def _opaque_8_bit(image: Image.Image) -> Image.Image:
    if image.mode == "LAB":  # Pillow converts it to nothing else
        return image.convert("RGB")
    if image.mode.startswith("I"):  # `convert` would clip 16-bit grey instead of scaling it
        return Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.mode == "F":
        return Image.fromarray((np.asarray(image) * 255).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image.convert("RGBA"))
    return image
