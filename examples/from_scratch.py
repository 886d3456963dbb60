"""The whole paper in a loop of one's own, under pmap on all devices, with no run folder.

    JAX_NUM_CPU_DEVICES=4 python examples/from_scratch.py

The pictures are discs, and the task is to say on which side of the middle one lies.
"""

from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import specpriv_jax
from specpriv_jax import paper
from specpriv_jax.phases import autoencoder, indicator, task_model

SIZE, PSI, DEVICES = 28, 1.0, jax.local_device_count()
CHANGES = {"autoencoder.latent": 6, "autoencoder.hidden": [64], "autoencoder.gan.weight": 0.01}


def discs(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """uint8 images (count, SIZE, SIZE, 1), and whether each disc is on the right."""
    low, high = (6, 6, 3), (21, 21, 5)
    x, y, radius = np.random.default_rng(seed).uniform(low, high, (count, 3)).T[..., None, None]
    rows, columns = np.mgrid[:SIZE, :SIZE][:, None]
    pixels = np.clip(radius - np.hypot(columns - x, rows - y), 0, 1)
    return (255 * pixels[..., None]).astype(np.uint8), (x.ravel() > 13.5).astype(np.int32)


def train(phase: ModuleType, problem: Any, **columns: Any) -> Any:
    """Each device draws its part of every batch from its own share of the examples."""

    def on_each_device(share: dict[str, jax.Array]) -> Any:
        def update(state: Any, key: jax.Array) -> Any:
            rows_key, step_key = jax.random.split(key)
            rows = jax.random.randint(rows_key, (64 // DEVICES,), 0, 1024)
            batch = {name: column[rows] for name, column in share.items()}
            return phase.step(problem, state, batch, step_key, axis_name="devices")

        keys = jax.random.split(jax.random.key(0), problem.steps + 1)
        return jax.lax.scan(update, phase.init(problem, keys[0]), keys[1:])[0].params

    shares = {name: x.reshape(DEVICES, 1024, *x.shape[1:]) for name, x in columns.items()}
    return jax.device_get(jax.pmap(on_each_device, "devices", out_axes=None)(shares))


config = specpriv_jax.configure("sprites", CHANGES)
(images, labels), (test_images, test_labels) = discs(1024 * DEVICES, seed=0), discs(1000, seed=1)

# Section 3.2: a beta-TCVAE on the Fourier front end, refined by a GAN. It sees no labels.
model = paper.Autoencoder(config.autoencoder, SIZE, channels=1)
coding = autoencoder.Problem(
    model,
    paper.fourier.fit(images),
    dataset_size=len(images),
    steps=600,
    optimizer=optax.adam(optax.cosine_decay_schedule(1e-2, 600)),
    discriminator=paper.Discriminator(widths=(4, 8)),
    discriminator_optimizer=optax.adam(1e-3, b1=0.5),
)
model_params = train(autoencoder, coding, images=images)

# The provider's task model learns from raw images, and is then frozen.
classifier = paper.Classifier(config.task_model, classes=2)
classifying = task_model.Problem(classifier, images.shape[1:], 100, optimizer=optax.adamw(3e-3))
classifier_params = train(task_model, classifying, images=images, labels=labels)
stack = paper.Stack(model, classifier, model_params, classifier_params)

# Section 3.3: the Indicator finds the dimensions on which the task model tolerates no noise.
mean, log_variance = jax.device_get(jax.jit(stack.encode)(images))
marking = indicator.Problem(config.indicator, stack, steps=60, optimizer=optax.adam(0.03))
marking = indicator.calibrated(marking, mean, log_variance)[0]
mask = paper.keep(train(indicator, marking, mean=mean, log_variance=log_variance), PSI)

# Section 3.4: the client uploads only those, and the server lays them onto a carrier.
carrier = mean[0]
codes = jax.jit(stack.encode)(test_images)[0]
answers = jax.jit(stack.serve)(paper.splice(codes, carrier, mask)).argmax(1)
print(f"Devices: {DEVICES}")
print(f"Kept {mask.sum()} of {len(mask)} dimensions: {jnp.flatnonzero(mask)}")
print(f"Accuracy: {(answers == test_labels).mean():.3f}")
