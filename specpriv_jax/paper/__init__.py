"""The paper's method as pure functions and Linen modules, which know no run, task or folder.

docs/method.md leads from each equation to its function. Images have a batch axis, and are uint8 or
floats in [0, 1].
"""

from specpriv_jax.nets.classifiers import Classifier
from specpriv_jax.nets.stack import Stack
from specpriv_jax.paper import fourier, gan, indicator, vae
from specpriv_jax.paper.autoencoder import Autoencoder
from specpriv_jax.paper.fourier import spectrum
from specpriv_jax.paper.indicator import keep, splice, variance_bias
from specpriv_jax.paper.networks import Decoder, Discriminator, Encoder

__all__ = [
    "Autoencoder",
    "Classifier",
    "Decoder",
    "Discriminator",
    "Encoder",
    "Stack",
    "fourier",
    "gan",
    "indicator",
    "keep",
    "spectrum",
    "splice",
    "vae",
    "variance_bias",
]
