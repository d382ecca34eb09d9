"""Conditioning on data, and the marginal likelihood, for one covariance function."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastladder.execution.threads import serial_blas
from fastladder.gp.kernel import Kernel, as_noise, as_vector
from fastladder.linalg.cholesky import Cholesky
from fastladder.validation import Floats


class Prediction(NamedTuple):
    """A multivariate normal distribution: ``mean`` (n,) and ``covariance`` (n, n)."""

    mean: Floats
    covariance: Floats

    @property
    def sd(self) -> Floats:
        return np.sqrt(self.covariance.diagonal().clip(0))

    def compute_covariance_sqrt(self) -> Floats:
        """Return R such that R R^T is the covariance, which may be singular."""
        eigenvalues, eigenvectors = np.linalg.eigh(self.covariance)
        return eigenvectors * np.sqrt(eigenvalues.clip(0))


class GaussianProcess:
    """A zero-mean process f, observed as ``y = f(x) + noise`` or ``y = design @ f(x) + noise``.

    ``noise`` is a vector of variances or a covariance matrix.
    """

    @serial_blas
    def __init__(
        self, kernel: Kernel, x: ArrayLike, noise: ArrayLike, design: Floats | None = None
    ) -> None:
        self.kernel = kernel
        self.x = as_vector("x", x)
        self._design = design
        signal = self._apply_design(self._apply_design(kernel(self.x)).T)
        self._row_count = len(signal)
        noise = as_noise(noise, self._row_count)
        self._data_covariance = Cholesky(signal + (np.diag(noise) if noise.ndim == 1 else noise))

    def _apply_design(self, values: Floats) -> Floats:
        return values if self._design is None else self._design @ values

    @serial_blas
    def compute_log_likelihood(self, y: ArrayLike) -> float:
        """Return the normalised log marginal likelihood of the observations ``y``."""
        return self._data_covariance.compute_log_density(as_vector("y", y, self._row_count))

    @serial_blas
    def predict(self, y: ArrayLike, targets: ArrayLike) -> Prediction:
        """Return the posterior of the noiseless f at ``targets``, given the observations ``y``."""
        cross_covariance = self._apply_design(self.kernel(self.x, targets))
        whitened_cross = self._data_covariance.whiten(cross_covariance)
        mean = self._data_covariance.whiten(as_vector("y", y, self._row_count)) @ whitened_cross
        return Prediction(mean, self.kernel(targets) - whitened_cross.T @ whitened_cross)

    @serial_blas
    def compute_prediction_matrix(self, targets: ArrayLike) -> Floats:
        """Return the matrix that maps y to the predicted mean, shape (targets, observations)."""
        return self._data_covariance.solve(self._apply_design(self.kernel(self.x, targets))).T
