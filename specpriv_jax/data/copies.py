"""Tells masks and thumbnails from the photos that they were made from."""

import collections
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from specpriv_jax.client import photos
from specpriv_jax.data.cells import words_of
from specpriv_jax.errors import SpecprivError

_THUMBNAILS = {"preview", "thumb", "thumbnail"}
_MASKS = {"annotation", "gt", "groundtruth", "label", "mask", "seg", "segmentation", "trimap"}
_MARKS = frozenset(word + ending for word in _THUMBNAILS | _MASKS for ending in ("", "s"))
_MARK = "|".join(sorted(_MARKS))
_ANY_MARK = re.compile(_MARK, re.IGNORECASE)
_IN_STEM = re.compile(rf"^({_MARK})(?![^\W\d_])|[\W_]({_MARK})([\W_]*\d+)?$")
_PADDING = re.compile(r"^(image|img|photo)?[\W_]*|\.(jpe?g|png)$")  # as in img_1 and 1.png.jpg
_SAMPLE, _FEW_COLOURS, _FLAT_SHARE, _THUMBNAIL_AREA = 5, 16, 0.9, 0.6


def among(root: Path, files: Sequence[Path]) -> set[Path]:
    """The pictures that their path calls masks or thumbnails, and that look the part.

    The name alone will not do, since `mask` and `thumbs_up` may be classes. Pictures that are
    marked alike are judged together, by a few of them and their namesakes elsewhere.
    """
    marks = {file: _mark_of(file.parts[len(root.parts) :]) for file in files}
    depths = {file: len(mark[0]) if mark else -1 for file, mark in marks.items()}
    marked = collections.defaultdict(list)
    by_stem = collections.defaultdict(list)
    for file, mark in marks.items():
        by_stem[_PADDING.sub("", file.stem.lower())].append(file)
        if mark:
            marked[mark].append(file)

    def namesakes(file: Path) -> Iterator[Path]:
        """Those without a mark, but for a folder's further up, such as `mask_dataset`."""
        stem = _PADDING.sub("", _IN_STEM.sub("", file.stem.lower()))
        return (other for other in by_stem.get(stem, ()) if depths[other] < depths[file])

    found: set[Path] = set()
    for (_, word), group in marked.items():
        paired = [file for file in group if any(namesakes(file))]
        sample = paired[:: len(paired) // _SAMPLE + 1]
        verdicts = [_is_made_from(file, namesakes(file), word) for file in sample]
        if 2 * len(paired) >= len(group) and sum(verdicts) >= 0.8 * len(verdicts):
            found.update(group)
    return found


def _mark_of(steps: tuple[str, ...]) -> tuple[tuple[str, ...], str] | None:
    """The folder in which a path says mask or thumbnail, and its word for it."""
    if not _ANY_MARK.search("/".join(steps)):
        return None
    if found := _IN_STEM.search(steps[-1].rpartition(".")[0].lower()):
        return steps[:-1], found[1] or found[2]
    for depth in range(len(steps) - 1, 0, -1):
        words = words_of(steps[depth - 1])
        # A thumbnail is known only by its size, so that word must end its folder's name.
        marks = [w for w in words if w in _MARKS and (w.rstrip("s") in _MASKS or w == words[-1])]
        if marks:
            return steps[:depth], marks[0]
    return None


def _is_made_from(file: Path, namesakes: Iterable[Path], word: str) -> bool:
    """A thumbnail is smaller than its nearest namesake. A mask has few colours, unlike it."""
    original = max(namesakes, key=lambda other: len({*other.parts} & {*file.parts}))
    try:
        (size, is_flat), (full_size, is_also_flat) = _looks(file), _looks(original)
    except SpecprivError:
        return False
    if word.rstrip("s") in _THUMBNAILS:
        return size <= _THUMBNAIL_AREA * full_size
    return is_flat and not is_also_flat


def _looks(file: Path) -> tuple[int, bool]:
    """How many pixels it has, and whether a few colours fill nearly all of it."""
    with photos.opened(file, str(file), photos.NEWEST_VERSION) as image:
        small = image.resize((64, 64), 0).convert("RGB")  # nearest, which mixes no new colours
        counts = sorted(count for count, _ in small.getcolors(64**2) or ())
        return image.width * image.height, sum(counts[-_FEW_COLOURS:]) >= _FLAT_SHARE * 64**2
