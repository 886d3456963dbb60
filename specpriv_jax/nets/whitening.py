"""Whitening that keeps the order of the columns."""

import numpy as np
from scipy import linalg


def whitening(centred: np.ndarray) -> np.ndarray:
    """The matrix that gives centred rows (n, columns) an identity covariance.

    It is triangular, so each column keeps only what the earlier ones lack.
    """
    identity = np.eye(centred.shape[1])
    covariance = centred.T @ centred / len(centred) + 1e-3 * identity
    return linalg.solve_triangular(linalg.cholesky(covariance), identity)
