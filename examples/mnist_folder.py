"""Saves the first 8,000 of MNIST's training digits as a folder for each class.

python examples/mnist_folder.py MNIST digits
"""

import gzip
import sys
from pathlib import Path

import numpy as np
from PIL import Image

COUNT = 8000


def values(path: Path, header: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)


def main(mnist: Path, out: Path) -> None:
    images = values(mnist / "train-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
    for index, digit in enumerate(values(mnist / "train-labels-idx1-ubyte.gz", 8)[:COUNT]):
        (out / str(digit)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(images[index]).save(out / str(digit) / f"{index}.png")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
