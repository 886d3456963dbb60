"""Records an ImageNet model's answers, cat or dog, on the pets, as a provider might hand them over.

python benchmarks/record_answers.py MODEL.onnx PETS ANSWERS.csv
"""

import csv
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from scipy.special import logsumexp, softmax

from specpriv_jax.client.sessions import run_session, session_of

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
GROUPS = {"cat": slice(281, 286), "dog": slice(151, 269)}


def main() -> None:
    model, pets, out = map(Path, sys.argv[1:])
    session = session_of(model.read_bytes(), model.name)
    with (pets / "labels.csv").open(newline="") as labels, out.open("w", newline="") as answers:
        writer = csv.writer(answers)
        writer.writerow(["file", *GROUPS])
        for row in csv.DictReader(labels):
            with Image.open(pets / row["file"]) as photo:
                pixels = np.asarray(ImageOps.fit(photo.convert("RGB"), (224, 224))) / 255
            batch = ((pixels - MEAN) / STD).transpose(2, 0, 1)[None].astype(np.float32)
            logits = run_session(session, batch)[0]
            grouped = [logsumexp(logits[outputs]) for outputs in GROUPS.values()]
            writer.writerow([row["file"], *softmax(grouped)])


if __name__ == "__main__":
    main()
