"""Recognises what `data.source` names, and returns it decoded."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from specpriv_jax.client.finding import images_under
from specpriv_jax.client.preprocess import Preprocessing
from specpriv_jax.data import cache, celeba, download, dsprites, mnist, sprites, tfds
from specpriv_jax.data import folder as photos
from specpriv_jax.data.records import Source
from specpriv_jax.errors import SpecprivError
from specpriv_jax.files import cache_dir, digest
from specpriv_jax.settings.data import DataConfig

OWN_FOLDER = "<folder>"  # the `folder` preset's source, until --data names one
NAMES = ("sprites", "mnist", "dsprites", "celeba", OWN_FOLDER)


def preprocessing_of(config: DataConfig) -> Preprocessing:
    return Preprocessing(config.size, config.channels, config.crop, config.crop_center_y)


def absolute(source: str) -> str:
    """A form of `source` that means the same from any working directory."""
    if source in NAMES or source.startswith("tfds:"):
        return source
    return str(Path(source).expanduser().resolve())


def named_by_user(source: str | Path) -> str:
    """Like `absolute`, but `--data mnist` means a folder of that name where there is one."""
    return str(Path(source).resolve()) if Path(source).exists() else absolute(str(source))


def decode(config: DataConfig) -> Path:
    """The cache folder that holds the source, decoding it unless it is there and unchanged."""
    files, read = _recognise(config)
    preprocessing = preprocessing_of(config)
    key = {
        "version": cache.VERSION,
        "files": [(str(f), f.stat().st_size, f.stat().st_mtime_ns) for f in files if f.exists()],
        "source": config.source,
        "preprocessing": dataclasses.asdict(preprocessing),
        "limit": config.max_images,
    }
    folder = decoded_dir(digest(key)[:24])
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            cache.write(read(), preprocessing, config.max_images, folder)
    return folder


def open_source(config: DataConfig) -> Source:
    return _recognise(config)[1]()


def decoded_dir(key: str) -> Path:
    return cache_dir() / "decoded" / key


def _recognise(config: DataConfig) -> tuple[list[Path], Callable[[], Source]]:
    """The files whose change invalidates the cache, and the reader."""
    source = config.source
    if source == OWN_FOLDER:
        raise SpecprivError("Name your folder of images with --data.")
    if source == "sprites":
        return [], lambda: sprites.read(config.size, config.max_images or sprites.COUNT)
    if source.startswith("tfds:"):
        folder = tfds.locate(source.removeprefix("tfds:"))
        return sorted(folder.iterdir()), lambda: tfds.read(folder)
    if source == "celeba":
        path = download.download_dir(source)
        if not celeba.locate(path):
            raise SpecprivError(celeba.instructions(path))
    else:
        path = download.fetch(source) if source in download.OFFICIAL else Path(source)
    if not path.exists():
        raise SpecprivError(f"The data source {path} does not exist.")
    if path.is_file() and path.suffix.lower() == ".npz":
        return [path], lambda: dsprites.read(path)
    folder = path if path.is_dir() else path.parent
    for root in (folder, folder.parent) if folder.name == "img_align_celeba" else (folder,):
        if celeba.find_table(root, celeba.ATTRIBUTES):
            return celeba.locate(root), lambda: celeba.read(root)  # noqa: B023
    if table := photos.find_table(path):
        files = images_under(folder)
        return [table, *files], lambda: photos.read_table(table, files)
    if celeba.locate(folder):
        return [], lambda: celeba.read(folder)  # which says what is lacking
    if any(file.exists() for file in mnist.locate(folder)):
        return mnist.locate(folder), lambda: mnist.read(folder)
    archives = sorted(path.glob("*.npz"))
    if len(archives) == 1:
        return archives, lambda: dsprites.read(archives[0])
    if archives:
        names = ", ".join(archive.name for archive in archives)
        raise SpecprivError(f"{path} holds several archives ({names}); pass one of them as --data.")
    if files := images_under(path):
        return files, lambda: photos.read_folders(path, files)
    raise SpecprivError(
        f"{path} is not a known kind of data. Expected a folder of images, MNIST's IDX files, a "
        f"dSprites .npz, or CelebA's images with {celeba.ATTRIBUTES}.txt."
    )
