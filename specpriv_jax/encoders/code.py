"""From a pretrained network's features and a picture's low frequencies to a code, without labels.

Each is reduced to its principal components. They are whitened together, and the leading ones are
rotated towards independent factors, as the paper's total correlation term does for its VAE.
"""

import warnings
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg
from sklearn.decomposition import PCA, FastICA
from sklearn.exceptions import ConvergenceWarning

from specpriv_jax.settings.schema import EncoderConfig

_ROWS_PER_COMPONENT = 3  # with fewer, whitening only amplifies the sample's accidents


class Code(NamedTuple):
    """code = [features @ feature_axes, spectra @ spectrum_axes] @ mixing + bias"""

    feature_axes: np.ndarray  # (features, components)
    spectrum_axes: np.ndarray  # (spectrum values, components)
    mixing: np.ndarray  # (latent, latent)
    bias: np.ndarray  # (latent,)

    def __call__(self, features: Any, spectra: Any) -> Any:
        """The codes (n, latent). It takes NumPy's arrays and JAX's."""
        split = self.feature_axes.shape[1]
        from_features = features @ self.feature_axes @ self.mixing[:split]
        return from_features + spectra @ self.spectrum_axes @ self.mixing[split:] + self.bias[None]


def fit(features: np.ndarray, spectra: np.ndarray, config: EncoderConfig, seed: int) -> Code:
    """A code of mean 0 and identity covariance on these training rows."""
    most = max(2, len(features) // _ROWS_PER_COMPONENT)
    share = min(1, most / (config.features + config.spectrum))
    feature_axes = _principal_axes(features, int(share * config.features), seed)
    spread = spectra.std(0)
    gains = (spread + 1e-3 * spread.max() + 1e-12) ** -config.whitening
    spectrum_axes = gains[:, None] * _principal_axes(
        spectra * gains[None], int(share * config.spectrum), seed
    )
    components = np.hstack([features @ feature_axes, spectra @ spectrum_axes]).astype(np.float64)
    centre = components.mean(0)
    mixing = _whitening(components - centre[None])
    count = min(config.rotated, feature_axes.shape[1])
    if count > 1:
        white = (components - centre[None]) @ mixing[:, :count]
        mixing[:, :count] = mixing[:, :count] @ _independent_axes(white, seed)
    parts = (feature_axes, spectrum_axes, mixing, -centre @ mixing)
    return Code(*(part.astype(np.float32) for part in parts))


def _principal_axes(rows: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Up to `count` axes, as columns, each scaled to give unit variance."""
    count = int(np.clip(count, 1, min(rows.shape)))
    with np.errstate(invalid="ignore"):  # pictures that are all alike explain no variance
        found = PCA(count, random_state=seed).fit(rows)
    spread = np.sqrt(found.explained_variance_)
    varies = spread > 1e-4 * spread[0]  # the rest is rounding
    varies[0] = True
    return found.components_[varies].T / np.maximum(spread[varies], 1e-6)[None]


def _whitening(centred: np.ndarray) -> np.ndarray:
    """A triangular matrix, so that each component keeps only what the earlier ones lack."""
    identity = np.eye(centred.shape[1])
    covariance = centred.T @ centred / len(centred) + 1e-3 * identity
    return linalg.solve_triangular(linalg.cholesky(covariance), identity)


def _independent_axes(white: np.ndarray, seed: int) -> np.ndarray:
    """The orthogonal matrix that ICA finds, starting from the principal axes."""
    start = np.eye(white.shape[1])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # Gaussian directions never settle
        found = FastICA(whiten=False, w_init=start, max_iter=100, random_state=seed).fit(white)
    return found.components_.T
