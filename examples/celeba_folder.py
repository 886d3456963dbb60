"""Unpacks CelebA into what an engineer would have: a folder of photos with a labels.csv.

python examples/celeba_folder.py CELEBA photos
"""

import csv
import random
import sys
import zipfile
from pathlib import Path


def rows_of(table: Path) -> list[list[str]]:
    return [line.split() for line in table.read_text().splitlines()]


def main(celeba: Path, out: Path) -> None:
    _, attributes, *rows = rows_of(celeba / "list_attr_celeba.txt")
    labels = {row[0]: row[1:] for row in rows}
    people = {row[0]: row[1] for row in rows_of(celeba / "identity_CelebA.txt")}
    out.mkdir(parents=True, exist_ok=True)
    with (
        zipfile.ZipFile(celeba / "img_align_celeba.zip") as archive,
        (out / "labels.csv").open("w", newline="") as file,
    ):
        table = csv.writer(file)
        table.writerow(["file", "identity", "split", *attributes])
        for member in sorted(archive.namelist()):
            if (name := Path(member).name) in labels:
                (out / name).write_bytes(archive.read(member))
                chance = random.Random(people[name])  # all of a person's photos share a split
                split = chance.choices(["train", "validation", "test"], [7, 1, 2])[0]
                table.writerow([name, people[name], split, *labels[name]])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
