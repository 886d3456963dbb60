"""The way to a run's data: decoded and cached, or streamed from its source."""

import dataclasses
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from filelock import FileLock

from specpriv_jax.client.preprocess import Preprocessing
from specpriv_jax.common.console import say
from specpriv_jax.common.files import cache_dir, digest, stamp, writing
from specpriv_jax.data import cache, decoding
from specpriv_jax.data.recognition import NAMES, is_present, recognise
from specpriv_jax.data.records import Dataset, Source, Transform
from specpriv_jax.errors import SpecprivError
from specpriv_jax.settings.data import DataConfig

_SPLIT_SETTINGS = {
    "split",
    "split_seed",
    "test_fraction",
    "validation_fraction",
    "holdout_fraction",
}


def preprocessing_of(config: DataConfig) -> Preprocessing:
    """How a run with these settings prepares photos. Replace `size` for another network."""
    framing = (config.size, config.channels, config.crop, config.crop_center_y)
    return Preprocessing(*framing, config.reader, config.white_level)


def absolute(source: str) -> str:
    """A form of `source` that means the same from any working directory."""
    if source in NAMES or source.startswith("tfds:"):
        return source
    return str(Path(source).expanduser().resolve())


def named_by_user(source: str | Path) -> str:
    """Like `absolute`, but `--data mnist` means a folder of that name where there is one."""
    return str(Path(source).resolve()) if Path(source).exists() else absolute(str(source))


def decode(config: DataConfig) -> Path:
    """The cache folder that holds the source as it is now. It is decoded unless it is there."""
    files, read = recognise(config)
    settings = dataclasses.asdict(config)
    key = {
        "version": cache.VERSION,
        "files": [stamp(file) for file in files if file.exists()],
        "settings": {name: settings[name] for name in settings.keys() - _SPLIT_SETTINGS},
    }
    folder = decoded_dir(digest(key)[:24])
    with writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        held = FileLock(folder.with_suffix(".lock")).acquire()
    with held:
        if folder.exists() and not _is_whole(folder):
            say(f"The decoded copy in {folder} is damaged, so the data is decoded again.")
            shutil.rmtree(folder)
        if not folder.exists():
            cache.write(read(), preprocessing_of(config), config.max_images, folder)
    return folder


def locate(config: DataConfig, cached: str) -> Path:
    """Like `decode`, but a source that is gone gives the cache folder named `cached`."""
    # Reader 1 numbered a TFDS set's labels in an order that cannot be found again.
    is_unrepeatable = config.reader == 1 and config.source.startswith("tfds:")
    if decoded_dir(cached).is_dir() and (is_unrepeatable or not is_present(config.source)):
        return decoded_dir(cached)
    return decode(config)


def originals(
    config: DataConfig,
    dataset: Dataset,
    transform: Transform,
    rows: np.ndarray,
    *,
    source: Source | None = None,
    side: float | None = None,
) -> Iterator[np.ndarray]:
    """Streams `transform(photo)` from the source, for ascending rows of the decoded `dataset`.

    Args:
      config: The settings that `dataset` was decoded with.
      transform: Takes a Pillow image or a uint8 array. A `Preprocessing` gives what a client
        with that preprocessing gets from the same file.
      source: Stands for `config.source`, as one made from arrays does.
      side: What `transform` resizes a photo's shorter side to, so that JPEGs decode faster.
    """
    source = source or open_source(config)
    places = dataset.source_rows
    if places is None:
        places = decoding.spread(source.count, config.max_images)
    if len(places) != len(dataset.images) or places[-1] >= source.count:
        raise SpecprivError(f"The data in {config.source} has changed since it was decoded.")
    preprocessing = preprocessing_of(config)
    items = decoding.items(source, places[rows])
    return (decoding.transformed(item, transform, preprocessing, side) for item in items)


def open_source(config: DataConfig) -> Source:
    """The source's annotations, and a way to its images, without decoding any."""
    return recognise(config).read()


def decoded_dir(key: str) -> Path:
    """The cache folder of that name."""
    return cache_dir() / "decoded" / key


def _is_whole(folder: Path) -> bool:
    try:
        cache.read(folder)
    except SpecprivError:
        return False
    return True
