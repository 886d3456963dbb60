"""A new kind of release in one file: a random projection of the code.

python examples/random_projection.py runs/demo     # adds it to the demo's run, and audits it
"""

import dataclasses
import sys
from typing import Any, ClassVar, Self

import jax
import numpy as np

import specpriv_jax
from specpriv_jax import Policy, ReleaseSettings, SpecprivError, Task


@dataclasses.dataclass(frozen=True)
class ProjectionSettings(ReleaseSettings):
    """What `releases.NAME` takes, beside `kind`."""

    width: int = 4


class RandomProjection(Policy):
    """The client uploads `codes @ matrix`. The server makes its best linear guess at the code."""

    Settings: ClassVar[type[ReleaseSettings]] = ProjectionSettings

    matrix: np.ndarray  # (latent, width)
    inverse: np.ndarray  # (width, latent)
    offset: np.ndarray  # (latent,)

    @classmethod
    def check(cls, key: str, settings: ProjectionSettings, config: Any) -> None:
        """Refuses bad settings before anything is trained."""
        super().check(key, settings, config)
        if not 1 <= settings.width <= 1024:
            raise SpecprivError(f"{key}.width must be 1 to 1024, not {settings.width}.")

    @classmethod
    def fit(cls, task: Task, name: str, settings: ProjectionSettings) -> tuple[Self, dict]:
        """Draws the matrix, and fits the way back by least squares on training codes."""
        codes = task.codes(task.train_rows)
        generator = np.random.default_rng(task.seed(name))
        matrix = generator.standard_normal((codes.shape[1], settings.width), np.float32)
        centre = codes.mean(0)
        inverse = np.linalg.lstsq((codes - centre) @ matrix, codes - centre, rcond=1e-4)[0]
        return cls(matrix, inverse, centre - centre @ matrix @ inverse), {}

    @property
    def length(self) -> int:
        """How many values an upload holds."""
        return self.matrix.shape[1]

    def protect(self, codes: jax.Array) -> jax.Array:
        """The client: codes (n, latent) to values (n, width)."""
        return codes @ self.matrix

    def latent(self, values: jax.Array) -> jax.Array:
        """The server: values (n, width) to the codes (n, latent) that it decodes."""
        return values @ self.inverse + self.offset[None]


specpriv_jax.register_release("random_projection", RandomProjection)

if __name__ == "__main__":
    settings = {"releases.random": {"kind": "random_projection", "width": 4}}
    run = specpriv_jax.train("sprites", sys.argv[1], overrides=settings)
    found = specpriv_jax.evaluate(run)["methods"]["random"]
    print(f"Balanced accuracy {found['balanced_accuracy']:.3f}, {found['upload_bytes']} bytes.")
