"""Measures an exported client and server. Memory is read from /proc, so it needs Linux.

    python benchmarks/serving.py BUNDLES [--seconds 60] [--clients 32]

BUNDLES is the `--out` of `specpriv export`. The load comes from this machine, over loopback.
"""

import argparse
import asyncio
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_image

from specpriv_jax.client import Client

_START = """import sys
from specpriv_jax.client import Client
Client(sys.argv[1])
sys.exit("jax" in sys.modules)"""


def jpeg_figures(client: Client) -> dict[str, float]:
    """On a 12-megapixel photo, with a sensor's grain so that the file is as large as a phone's."""
    scene = np.asarray(Image.fromarray(load_sample_image("china.jpg")).resize((4000, 3000)))
    grain = np.random.default_rng(0).normal(0, 4, (3000, 4000, 1))
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "photo.jpg"
        Image.fromarray((scene + grain).clip(0, 255).astype(np.uint8)).save(file, quality=90)
        times = timeit.repeat(lambda: client.protect(file), number=1, repeat=21)
        return {"jpeg_ms": 1000 * statistics.median(times), "jpeg_mb": file.stat().st_size / 1e6}


def client_figures(folder: Path, images: np.ndarray) -> dict[str, float]:
    def start() -> None:
        subprocess.run([sys.executable, "-c", _START, folder], check=True)

    client, remaining = Client(folder), iter(images)
    times = timeit.repeat(lambda: client.protect(next(remaining)), number=1, repeat=len(images))
    return {
        "ready_seconds": statistics.median(timeit.repeat(start, number=1, repeat=5)),
        "image_ms": 1000 * statistics.median(times),
        **jpeg_figures(client),
        "bundle_mb": sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6,
    }


def memory_mb(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(r"VmRSS:\s+(\d+)", status)[0]) * 1024 / 1e6


async def load(port: int, pid: int, uploads: list[bytes], clients: int, seconds: float) -> Any:
    """Each user opens a connection for every request, as separate devices would."""
    head = (
        "POST /v1/predict HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        f"Content-Length: {len(uploads[0])}\r\n\r\n"
    ).encode()
    started, latencies, failures = time.monotonic(), list[float](), list[Any]()

    async def user() -> None:
        while (sent := time.monotonic()) < started + seconds:
            try:
                reader, writer = await asyncio.open_connection("127.0.0.1", port)
                writer.write(head + uploads[len(latencies) % len(uploads)])
                answer = await asyncio.wait_for(reader.read(), 10)
                writer.close()
            except OSError as error:
                answer = repr(error).encode()
            if answer.startswith(b"HTTP/1.1 200") and b'"scores"' in answer:
                latencies.append(time.monotonic() - sent)
            else:
                failures.append(answer)

    users, memory = asyncio.gather(*(user() for _ in range(clients))), []
    for _ in range(6):
        await asyncio.sleep(seconds / 6)
        memory.append(round(memory_mb(pid), 1))
    await users
    return {
        "requests_per_second": len(latencies) / (time.monotonic() - started),
        "errors": len(failures),
        "latency_ms_50_99": (1000 * np.percentile(latencies, [50, 99])).tolist(),
        "memory_mb": memory,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", type=Path)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--clients", type=int, default=32)
    options = parser.parse_args()
    images = np.random.default_rng(0).integers(256, size=(200, 64, 64, 3), dtype=np.uint8)
    with tempfile.TemporaryDirectory() as state:
        os.environ["XDG_STATE_HOME"] = state  # keeps these pictures out of the user's ledger
        figures = client_figures(options.bundles / "client", images)
        uploads = list(map(Client(options.bundles / "client").protect, images))
    program = [sys.executable, "-m", "specpriv_jax", "serve", options.bundles / "server"]
    with subprocess.Popen([*program, "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr is not None
            greeting = server.stderr.readline()
            if not greeting.startswith("Serving"):
                sys.exit(greeting)
            port = int(greeting.rpartition(":")[2])
            figures |= asyncio.run(
                load(port, server.pid, uploads, options.clients, options.seconds)
            )
        finally:
            server.terminate()
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
