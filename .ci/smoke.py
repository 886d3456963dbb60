"""From an NNX encoder to a served answer, in the current folder. `versions` runs it."""

import importlib
import pkgutil
import platform
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from support import TINY, serving
from tiny_backbones import write_dinov2

import specpriv_jax
from specpriv_jax.client import Client
from specpriv_jax.deploy.server.app import create_app
from specpriv_jax.models.pretrained.backbones import open_backbone
from specpriv_jax.models.pretrained.features import embed
from specpriv_jax.settings.parse import merge


class Encoder(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.hidden, self.last = nnx.Linear(28**2, 24, rngs=rngs), nnx.Linear(24, 8, rngs=rngs)

    def __call__(self, images: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = 0.1 * self.last(nnx.silu(self.hidden(images.reshape(len(images), -1))))
        return x[:, :4], x[:, 4:]


for module in pkgutil.walk_packages(specpriv_jax.__path__, "specpriv_jax."):
    importlib.import_module(module.name)

settings = merge(TINY, {"autoencoder": {"front_end": "pixels"}})
run = specpriv_jax.train(settings, "run", encoder=Encoder(nnx.Rngs(0)))
specpriv_jax.evaluate(run)
assert list(Path("run").rglob("report.html"))
specpriv_jax.export(run, "service")

images = run.split("test", 16).images
expected = run.classify(run.restore(run.protect(images))).argmax(1)
client = Client("service/client")
with serving(create_app("service/server")) as port:
    labels = [client.predict(image, f"http://127.0.0.1:{port}")["label"] for image in images]
assert labels == [run.classes[index] for index in expected] and len(set(labels)) > 1

backbone = open_backbone(write_dinov2(Path("network")), 28)
assert embed(backbone, images).std(0).min() > 0
backbone.to_onnx()  # it compares onnxruntime's features with JAX's
print(
    f"Passed on Python {platform.python_version()}, JAX {jax.__version__}, NumPy {np.__version__}."
)
