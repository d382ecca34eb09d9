"""Marginal likelihoods over a grid of hyperparameters, and curves drawn from their mixture."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from fastladder.execution.threads import serial_blas
from fastladder.gp.kernel import Kernel, as_noise, as_vector
from fastladder.linalg.cholesky import Cholesky, make_not_positive_definite_error
from fastladder.validation import Floats, Integers, as_floats

_LOG_TWO_PI = math.log(2 * math.pi)
_MAX_BATCH_VALUES = 2**18  # curve values per batch: about the size of the CPU cache


class _DiagonalNoise:
    """Noise that is given as variances."""

    def __init__(self, variances: Floats) -> None:
        is_valid = np.isfinite(variances) & (variances > 0)
        if not is_valid.all():
            raise make_not_positive_definite_error(int(is_valid.argmin()))
        self._sd = np.sqrt(variances)
        self.log_determinant = 2 * float(np.log(self._sd).sum())

    def whiten(self, values: Floats) -> Floats:
        return (values.T / self._sd).T


def _factorise_noise(noise: ArrayLike, row_count: int) -> Cholesky | _DiagonalNoise:
    values = as_noise(noise, row_count)
    return _DiagonalNoise(values) if values.ndim == 1 else Cholesky(values)


class _Regression:
    """``y = amplitude * features @ w + noise``, w standard normal, solved for every amplitude.

    All arguments are whitened. ``constant_column`` is the design column of a constant with a flat
    prior, or None for a zero mean.
    """

    def __init__(self, features: Floats, y: Floats, constant_column: Floats | None) -> None:
        self._constant_fit = None
        if constant_column is not None:
            weights = constant_column / (constant_column @ constant_column)
            mean = weights @ y
            feature_means = weights @ features
            self._constant_fit = mean, feature_means, (constant_column @ constant_column) ** -0.5
            y = y - constant_column * mean
            features = features - np.outer(constant_column, feature_means)
        # Not the normal equations: the cubic kernel's variances span sixteen decades.
        left_vectors, self._singular_values, self._right_singular_vectors = np.linalg.svd(
            features, full_matrices=False
        )
        self._projections = y @ left_vectors
        self._residual_chi2 = float(np.sum((y - left_vectors @ self._projections) ** 2))

    def compute_deviance(self, amplitudes: Floats) -> Floats:
        """Return chi^2 plus the log-determinant of the whitened covariance, for each amplitude."""
        variances = 1 + np.outer(amplitudes, self._singular_values) ** 2
        terms = self._projections**2 / variances + np.log(variances)
        return self._residual_chi2 + terms.sum(axis=1)

    def draw_weights(
        self, amplitudes: Floats, generator: np.random.Generator
    ) -> tuple[Floats, Floats]:
        """Draw ``amplitude * w``, shape (amplitudes, features), and the constant (amplitudes,)."""
        prior = generator.standard_normal((len(amplitudes), self._right_singular_vectors.shape[1]))
        signal = np.outer(amplitudes, self._singular_values)
        # The data change the prior draw only along the right singular vectors.
        projected_prior = prior @ self._right_singular_vectors.T
        variances = 1 + signal**2
        posterior = signal * self._projections / variances + projected_prior / np.sqrt(variances)
        weights = amplitudes[:, None] * (
            prior + (posterior - projected_prior) @ self._right_singular_vectors
        )
        if self._constant_fit is None:
            return weights, np.zeros(len(weights))
        mean, feature_means, sd = self._constant_fit
        return weights, generator.normal(mean - weights @ feature_means, sd)


class HyperparameterGrid:
    """``y = amplitude * f(x) + noise`` for each of several noises, kernels of f and amplitudes.

    One decomposition for each noise and kernel serves every amplitude, so amplitudes are cheap.

    Parameters
    ----------
    kernels
        Usually one kind of kernel at unit amplitude and several lengths.
    noises
        Each is a vector of variances or a matrix. Extra white noise, or a second kernel that is
        excluded from the curves, goes here.
    free_mean
        Add a constant with a flat prior of unit density. It is part of the curves.

    Attributes
    ----------
    log_likelihood
        The normalised marginal likelihood, of shape (noises, kernels, amplitudes).
    """

    @serial_blas
    def __init__(
        self,
        x: ArrayLike,
        y: ArrayLike,
        noises: Sequence[ArrayLike],
        kernels: Sequence[Kernel],
        amplitudes: ArrayLike,
        *,
        free_mean: bool = False,
    ) -> None:
        self.x = as_vector("x", x)
        self.y = as_vector("y", y, len(self.x))
        self.kernels = list(kernels)
        self.amplitudes = as_vector("amplitudes", amplitudes)
        self._has_free_mean = free_mean
        self._noises = [_factorise_noise(noise, len(self.x)) for noise in noises]
        features = [kernel.compute_features(self.x) for kernel in self.kernels]
        stacked_features = np.hstack(features)
        column_ends = np.cumsum([block.shape[1] for block in features])
        deviance = np.empty((len(self._noises), len(self.kernels), len(self.amplitudes)))
        for noise, row in zip(self._noises, deviance, strict=True):
            data, constant_column = self._whiten_data(noise)
            for k, whitened in enumerate(
                np.hsplit(noise.whiten(stacked_features), column_ends[:-1])
            ):
                row[k] = _Regression(whitened, data, constant_column).compute_deviance(
                    self.amplitudes
                )
            row += noise.log_determinant + len(data) * _LOG_TWO_PI
            if constant_column is not None:
                row += math.log(constant_column @ constant_column) - _LOG_TWO_PI
        self.log_likelihood = -deviance / 2

    def _whiten_data(self, noise: Cholesky | _DiagonalNoise) -> tuple[Floats, Floats | None]:
        """Return the whitened data and the whitened constant column (None for a zero mean)."""
        constant_column = noise.whiten(np.ones(len(self.y))) if self._has_free_mean else None
        return noise.whiten(self.y), constant_column

    def draw_cells(
        self, log_prior: ArrayLike, count: int, generator: np.random.Generator
    ) -> Integers:
        """Draw (noise, kernel, amplitude) indices from the posterior, shape (count, 3).

        ``log_prior`` is each cell's log prior *mass*, and broadcasts against ``log_likelihood``.
        """
        log_posterior = self.log_likelihood + as_floats("log_prior", log_prior)
        mass = np.exp(log_posterior - log_posterior.max()).ravel()
        cells = generator.choice(len(mass), count, p=mass / mass.sum())
        return np.column_stack(np.unravel_index(cells, log_posterior.shape))

    def draw_curves(
        self, cells: Integers, targets: ArrayLike, generator: np.random.Generator
    ) -> Iterator[tuple[Integers, Floats]]:
        """Draw one noiseless posterior curve for each row of ``cells``, in batches.

        Yields the row indices and their curves at the targets, shape (rows, targets).
        """
        points = np.r_[self.x, as_vector("targets", targets)]
        observed_count = len(self.x)
        batch_size = max(_MAX_BATCH_VALUES // len(points), 1)
        for k in np.unique(cells[:, 1]):
            rows = np.flatnonzero(cells[:, 1] == k)
            features = self.kernels[k].compute_features(points)
            weights = self._draw_weights(cells[rows], features[:observed_count], generator)
            basis = np.vstack([features[observed_count:].T, np.ones(len(points) - observed_count)])
            for start in range(0, len(rows), batch_size):
                with serial_blas:
                    curves = weights[start : start + batch_size] @ basis
                yield rows[start : start + batch_size], curves

    @serial_blas
    def _draw_weights(
        self, cells: Integers, features: Floats, generator: np.random.Generator
    ) -> Floats:
        """Draw the feature weights and, in the last column, the constant: (cells, features + 1)."""
        weights = np.empty((len(cells), features.shape[1] + 1))
        for j in np.unique(cells[:, 0]):
            noise = self._noises[j]
            rows = cells[:, 0] == j
            regression = _Regression(noise.whiten(features), *self._whiten_data(noise))
            amplitudes = self.amplitudes[cells[rows, 2]]
            weights[rows, :-1], weights[rows, -1] = regression.draw_weights(amplitudes, generator)
        return weights
