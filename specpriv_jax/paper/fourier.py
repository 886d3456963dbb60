"""The Fourier front end: decorrelate colour, transform, drop the high band, flatten the rest.

The transform hides nothing. It cuts redundancy, so that the networks behind it are smaller and
see detail and background at comparable scales.

Images have shape (n, size, size, channels), and coefficients (n, channels, 2 band - 1, band).
"""

import chex
import jax
import jax.numpy as jnp
from jax import Array

from specpriv_jax.errors import SpecprivError
from specpriv_jax.nets.layers import as_float

Statistics = dict[str, Array]


@jax.jit
def fit(images: Array) -> Statistics:
    """The mean image, the principal colour axes and each axis's power spectrum."""
    chex.assert_rank(images, 4)
    images = as_float(images)
    mean = images.mean(0)
    centred = images - mean[None]
    colours = centred.reshape(-1, images.shape[-1])
    axes = jnp.linalg.eigh(colours.T @ colours)[1][:, ::-1]
    spectra = transform({"axes": axes}, centred)
    return {"mean": mean, "axes": axes, "power": (spectra.real**2 + spectra.imag**2).mean(0)}


def transform(statistics: Statistics, images: Array) -> Array:
    """The orthonormal half spectrum, of shape (count, channels, size, size // 2 + 1)."""
    planes = jnp.einsum("nhwc,cd->ndhw", as_float(images), statistics["axes"])
    return jnp.fft.rfft2(planes, norm="ortho")


def gains(statistics: Statistics, band: int, exponent: float) -> Array:
    """(power + floor)^(-exponent / 2), scaled to leave the data's total variance as it is.

    The floor is the brightness power at the band's edge. It keeps near-empty bins, which hold
    mostly compression noise, from being amplified without bound.
    """
    power = statistics["power"]
    floor = power[0, band // 2 + 1, band] + 1e-5 * power.max() + 1e-12
    gain = (power + floor) ** (-exponent / 2)
    return gain * jnp.sqrt((power.sum() + 1e-12) / ((gain**2 * power).sum() + 1e-12))


def low_band(spectra: Array, band: int) -> Array:
    """The frequencies below `band` cycles an image: 2 band - 1 rows and `band` columns."""
    return jnp.concatenate([spectra[..., :band, :band], spectra[..., 1 - band :, :band]], axis=-2)


def spectrum(
    images: Array, statistics: Statistics | None = None, band: int = 8, whitening: float = 1.0
) -> Array:
    """The front end: the images' complex coefficients below `band` cycles an image.

    With the `statistics` of `fit`, they are centred, decorrelated in colour, flattened as far as
    `whitening` (0 to 1) says, and have a mean square of 1 on that data. Without, they are plain.
    """
    chex.assert_rank(images, 4)
    images, most = as_float(images), min(images.shape[1:3]) // 2
    if not 2 <= band <= most:
        raise SpecprivError(f"band must be from 2 to {most} at this size, not {band}.")
    if statistics is None:
        return low_band(transform({"axes": jnp.eye(images.shape[3])}, images), band)
    spectra = transform(statistics, images - statistics["mean"][None])
    return low_band(spectra, band) * scale(statistics, band, whitening)[None]


def synthesise(statistics: Statistics, coefficients: Array, band: int, whitening: float) -> Array:
    """The inverse of `spectrum`, up to the dropped high band."""
    spectra = coefficients / scale(statistics, band, whitening)[None]
    planes = _inverse(spectra, statistics["mean"].shape[0])
    return jnp.einsum("ndhw,cd->nhwc", planes, statistics["axes"]) + statistics["mean"][None]


def as_image(coefficients: Array) -> Array:
    """The band transformed back at 2 band pixels a side, since bins do not suit convolutions."""
    return _inverse(coefficients, 2 * coefficients.shape[-1]).transpose(0, 2, 3, 1)


def as_vector(coefficients: Array) -> Array:
    """The real parts and then the imaginary ones, of shape (n, 2 channels (2 band - 1) band)."""
    flat = coefficients.reshape(len(coefficients), -1)
    return jnp.concatenate([flat.real, flat.imag], axis=1)


def from_vector(vector: Array, band: int) -> Array:
    """The inverse of `as_vector`."""
    real, imaginary = jnp.split(vector, 2, axis=1)
    return jax.lax.complex(real, imaginary).reshape(len(vector), -1, 2 * band - 1, band)


def scale(statistics: Statistics, band: int, whitening: float) -> Array:
    """What `spectrum` multiplies each bin by, of shape (channels, 2 band - 1, band)."""
    flattening = low_band(gains(statistics, band, whitening), band)
    return flattening * loss_unit(statistics, band, whitening)


def loss_unit(statistics: Statistics, band: int, whitening: float) -> Array:
    """The size in `spectrum`'s output of one unit of the spectrum weighted by `gains`."""
    weighted = gains(statistics, band, whitening) ** 2 * statistics["power"]
    return jax.lax.rsqrt(low_band(weighted, band).mean() + 1e-12)


def pixel_spread(statistics: Statistics) -> Array:
    """What the `pixels` front end divides by."""
    return jnp.sqrt(statistics["power"].mean() + 1e-8)


def _inverse(coefficients: Array, size: int) -> Array:
    """The planes (n, channels, size, size) whose low band is `coefficients`, and the rest zero."""
    count, channels, rows, band = coefficients.shape
    gap = jnp.zeros((count, channels, size - rows, band), coefficients.dtype)
    full = jnp.concatenate([coefficients[:, :, :band], gap, coefficients[:, :, band:]], axis=2)
    # Column 0 of a real image's spectrum is Hermitian. FFT libraries differ on input that is not.
    column = full[..., :1]
    column = (column + jnp.roll(column[:, :, ::-1], 1, axis=2).conj()) / 2
    full = jnp.concatenate([column, full[..., 1:]], axis=3)
    return jnp.fft.irfft2(full, s=(size, size), norm="ortho")
