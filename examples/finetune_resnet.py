"""Fine-tunes ResNet-18 in PyTorch on one yes-or-no column of labels.csv, and saves it as ONNX.

    pip install torch timm onnx onnxscript
    python examples/finetune_resnet.py photos Male model.onnx

It stands for a classifier that you already have, and uses nothing of specpriv-jax.
"""

import csv
import sys
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageOps

SIZE, BATCH = 64, 64
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def batch_of(folder: Path, rows: list[dict[str, str]], task: str) -> tuple[torch.Tensor, ...]:
    photos = [
        ImageOps.fit(Image.open(folder / r["file"]).convert("RGB"), (SIZE,) * 2) for r in rows
    ]
    images = torch.from_numpy(np.array(photos)).permute(0, 3, 1, 2) / 255
    return (images - MEAN) / STD, torch.tensor([int(row[task] == "1") for row in rows])


def main(folder: Path, task: str, out: str) -> None:
    torch.manual_seed(0)
    with (folder / "labels.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == "train"]
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=2)
    model = model.to(memory_format=torch.channels_last)
    batches = torch.randperm(len(rows)).split(BATCH)[:-1]
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, len(batches), pct_start=0.1)
    for step, indices in enumerate(batches):
        images, labels = batch_of(folder, [rows[index] for index in indices], task)
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step} of {len(batches)}: loss {loss.item():.3f}", flush=True)
    model = model.to(memory_format=torch.contiguous_format).eval()
    torch.onnx.export(model, (torch.zeros(1, 3, SIZE, SIZE),), out)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
