"""The two Gaussian processes behind a ``DistanceCurve``, and the redshift bins.

``MarginalProcess`` is stationary in ln(1 + z) and averages over a grid of kernels. Its coordinate
does not follow the data, so it widens across a gap, and it reaches z = 0, where it can be anchored
to H0. ``BinnedProcess`` is the paper's: stationary in the coordinate t(z) in which the bins are
evenly spaced, with the kernel of least divergence from the binned sample.
"""

import copy
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg, sparse, special
lazy from scipy.interpolate import BSpline, make_interp_spline

from fastladder.cosmography.distances import REDSHIFT_LIMITS, Cosmology, as_redshifts
from fastladder.cosmography.hubble_diagram import HubbleDiagram
from fastladder.cosmography.kernel_fit import (
    KERNELS,
    SINGULAR_DIVERGENCE,
    DivergenceObjective,
    compress_onto_grid,
    make_kernel,
    validate_kernel_parameters,
)
from fastladder.errors import InputError
from fastladder.gp import GaussianProcess, Kernel, Prediction
from fastladder.linalg.cholesky import Cholesky
from fastladder.validation import Floats, as_count

# The process is that of the coefficients of cubic B-splines, with these knots in ln(1 + z).
_KNOT_SPACING = 0.03
_SPLINE_DEGREE = 3
_KNOTS = _KNOT_SPACING * np.arange(
    -_SPLINE_DEGREE, math.log1p(REDSHIFT_LIMITS[1]) / _KNOT_SPACING + _SPLINE_DEGREE + 1
)
_SPLINE_CENTRES = _KNOTS[2:-2]
# The prior is uniform on this grid. Smaller or smoother deviations would return Lambda-CDM.
AMPLITUDE_GRID = np.geomspace(0.2, 1.6, 5)  # mag
LENGTH_GRID = np.geomspace(0.05, 0.4, 7)  # in ln(1 + z)


def _make_unit_kernel(kernel_name: str, length: float) -> Kernel:
    factory, names = KERNELS[kernel_name]
    values = {"amplitude": 1.0, "length": length, "alpha": 1.0}
    return factory(**{name: values[name] for name in names})


class _FixedLengthPosteriors(NamedTuple):
    """The posteriors at one kernel length. Except in ``eigenvectors``, axis 0 is the amplitude."""

    log_evidence: Floats
    prior_covariances: Floats
    cross_covariances: Floats
    variances: Floats
    eigenvectors: Floats


class MarginalProcess:
    """The process of the residuals about ``cosmology``, whose H0 and Omega_m are also free.

    Call ``with_kernel`` before ``predict``.

    Attributes
    ----------
    parameters
        The posterior geometric means of the kernel's ``amplitude`` and ``length``.
    whitened_lcdm_jacobian
        The derivatives of the whitened data by 5 log10 H0 and Omega_m, shape (rank, 2).
    """

    divergence = None

    def __init__(self, diagram: HubbleDiagram, cosmology: Cosmology) -> None:
        self._cosmology = cosmology
        compressed = diagram.compress(
            self._build_basis(diagram.redshift), diagram.linearise(cosmology)
        )
        self._design = compressed.design
        self._whitened_data = compressed.whitened_data[:, 0]
        self.whitened_lcdm_jacobian = compressed.whitened_data[:, 1:]

    def _build_basis(self, z: Floats) -> sparse.csr_array:
        """Return the B-splines at ``z`` and, last, the modulus's derivative by Omega_m."""
        splines = BSpline.design_matrix(np.log1p(z), _KNOTS, _SPLINE_DEGREE)
        omega_m_column = sparse.csr_array(self._cosmology.compute_modulus_jacobian(z)[:, 1:])
        return sparse.hstack([splines, omega_m_column], "csr")

    def _compute_posteriors(self, kernel_name: str, length: float) -> _FixedLengthPosteriors:
        """Solve for all amplitudes in the eigenbasis that makes the data independent for each."""
        design = self._design
        correlations = linalg.block_diag(_make_unit_kernel(kernel_name, length)(_SPLINE_CENTRES), 0)
        lcdm = linalg.block_diag(np.ones((len(_SPLINE_CENTRES),) * 2), 1)  # 1 mag, and 1 in Omega_m
        noise = np.eye(len(design)) + design @ lcdm @ design.T
        signal, eigenvectors = linalg.eigh(design @ correlations @ design.T, noise)
        variances = 1 + np.outer(AMPLITUDE_GRID**2, signal.clip(0))
        chi2 = ((self._whitened_data @ eigenvectors) ** 2 / variances).sum(axis=1)
        squared_amplitudes = AMPLITUDE_GRID[:, None, None] ** 2
        rotated_design = design.T @ eigenvectors
        return _FixedLengthPosteriors(
            log_evidence=-(chi2 + np.log(variances).sum(axis=1)) / 2,
            prior_covariances=lcdm + squared_amplitudes * correlations,
            cross_covariances=lcdm @ rotated_design
            + squared_amplitudes * (correlations @ rotated_design),
            variances=variances,
            eigenvectors=eigenvectors,
        )

    def _average_posteriors(self, kernel_name: str) -> None:
        """Store the mean and covariance of the evidence-weighted mixture of posteriors."""
        posteriors = [self._compute_posteriors(kernel_name, length) for length in LENGTH_GRID]
        weights = special.softmax([posterior.log_evidence for posterior in posteriors])
        self._gain_matrix = np.zeros(self._design.T.shape)
        second_moment = np.zeros((len(self._gain_matrix),) * 2)
        for amplitude_weights, fixed_length in zip(weights, posteriors, strict=True):
            gains = fixed_length.cross_covariances / fixed_length.variances[:, None]
            means = gains @ (self._whitened_data @ fixed_length.eigenvectors)
            covariances = fixed_length.prior_covariances - gains @ fixed_length.cross_covariances.mT
            second_moment += (
                np.tensordot(amplitude_weights, covariances, 1)
                + (amplitude_weights * means.T) @ means
            )
            self._gain_matrix += (
                np.tensordot(amplitude_weights, gains, 1) @ fixed_length.eigenvectors.T
            )
        self._mean = self._gain_matrix @ self._whitened_data
        self._covariance_sqrt = Prediction(
            self._mean, second_moment - np.outer(self._mean, self._mean)
        ).compute_covariance_sqrt()
        self.parameters = {
            "amplitude": math.exp(weights.sum(axis=0) @ np.log(AMPLITUDE_GRID)),
            "length": math.exp(weights.sum(axis=1) @ np.log(LENGTH_GRID)),
        }

    def with_kernel(self, kernel_name: str, parameters: Mapping[str, float] | None = None) -> Self:
        """Return a copy that averages over the amplitudes and lengths of the named kernel."""
        if parameters:
            raise InputError('Only method="binned" takes fixed parameters; this one averages them.')
        other = copy.copy(self)
        other._average_posteriors(kernel_name)
        return other

    def predict(self, z: Floats) -> Prediction:
        """Predict the modulus residuals at redshifts ``z``, in magnitudes."""
        basis = self._build_basis(z)
        covariance_sqrt = basis @ self._covariance_sqrt
        return Prediction(basis @ self._mean, covariance_sqrt @ covariance_sqrt.T)

    def compute_gain_matrix(self, z: Floats) -> Floats:
        """Return the map from whitened data to the mean at ``z``, for fixed kernel weights."""
        return self._build_basis(z) @ self._gain_matrix

    def compute_weights(self, diagram: HubbleDiagram, z: Floats) -> Floats:
        """Return the map from the moduli of this process's small ``diagram`` to the mean at z."""
        whitening = diagram.compress(
            self._build_basis(diagram.redshift), np.eye(len(diagram))
        ).whitened_data
        return self.compute_gain_matrix(z) @ whitening


MIN_BINS, MAX_BINS = 4, 150
_DEFAULT_BIN_COUNT = 40


class Bins:
    """Redshift bins and their coordinate t(z).

    t is 0, 1, 2, ... at the ``centres``, linear in ln z between them, and extrapolated outside.
    """

    def __init__(self, centres: ArrayLike) -> None:
        self.centres = as_redshifts(centres)
        as_count("The number of bins", len(self), MIN_BINS, MAX_BINS)
        if (np.diff(self.centres) <= 0).any():
            row = np.argmax(np.diff(self.centres) <= 0) + 1
            raise InputError(
                f"The bins' centres must increase, but {self.centres[row]:g} does not."
            )
        self._coordinate_spline = make_interp_spline(
            np.log(self.centres), np.arange(len(self)), k=1
        )

    def __len__(self) -> int:
        return len(self.centres)

    def to_coordinate(self, redshifts: Floats) -> Floats:
        return self._coordinate_spline(np.log(redshifts))

    def average(self, diagram: HubbleDiagram, residuals: Floats) -> Prediction:
        """Return the generalised least-squares mean residual in each bin (the nearest in t)."""
        bin_indices = (
            np.rint(self.to_coordinate(diagram.redshift)).clip(0, len(self) - 1).astype(int)
        )
        if empty := set(range(len(self))) - set(bin_indices.tolist()):
            raise InputError(
                f"The bin at z = {self.centres[min(empty)]:.4g} holds no supernova. Remove that "
                "centre, or give a number of bins."
            )
        membership = sparse.csr_array(
            (np.ones(len(bin_indices)), (np.arange(len(bin_indices)), bin_indices))
        )
        gram = diagram.compute_gram(membership, residuals[:, None])
        precision = Cholesky(gram[:-1, :-1])
        return Prediction(precision.solve(gram[:-1, -1]), precision.invert())


def bin_centres(redshifts: ArrayLike, count: int | None = None, by_number: float = 0.5) -> Floats:
    """Choose the centres of ``count`` bins that follow the supernovae, dropping empty bins.

    The bins are equally wide in a blend of the supernovae's rank and of ln z. With ``by_number``
    at 1 they hold equal numbers, and at 0 they are even in ln z. By default there are 40, or one
    for every ten supernovae if that is fewer. Returns the centres as increasing redshifts.
    """
    x = np.sort(np.log(as_redshifts(redshifts)))
    default_count = min(max(len(x) // 10, 2 * MIN_BINS), _DEFAULT_BIN_COUNT)
    count = as_count("bins", default_count if count is None else count, MIN_BINS, MAX_BINS)
    if not 0 <= by_number <= 1:
        raise InputError(f"by_number must be from 0 to 1, not {by_number}.")
    rank = (np.searchsorted(x, x, "left") + np.searchsorted(x, x, "right")) / (2 * len(x))
    blend = by_number * rank + (1 - by_number) * (x - x[0]) / (np.ptp(x) or 1.0)
    cells = np.unique((blend * count).astype(int).clip(max=count - 1), return_inverse=True)[1]
    centres = np.bincount(cells, x) / np.bincount(cells)
    centres = centres[np.unique(np.searchsorted((centres[1:] + centres[:-1]) / 2, x))]
    if len(centres) < MIN_BINS:
        raise InputError(f"The supernovae have too few distinct redshifts for {MIN_BINS} bins.")
    return np.exp(centres)


def choose_bins(redshifts: Floats, bins: Any) -> Bins:
    """Create ``Bins`` from ``bins``: centres, a bin count, or None for the default count."""
    return Bins(bins if np.ndim(bins) else bin_centres(redshifts, bins))


class BinnedProcess:
    """The process of the residuals about ``cosmology``, with ``MarginalProcess``'s interface."""

    def __init__(
        self, diagram: HubbleDiagram, cosmology: Cosmology, bins: Bins, binned: Prediction
    ) -> None:
        self._bins = bins
        t = bins.to_coordinate(diagram.redshift)
        self._nodes, compressed = compress_onto_grid(
            diagram, t, diagram.linearise(cosmology), len(bins)
        )
        self._design = compressed.design
        self._whitened_data = compressed.whitened_data[:, 0]
        self.whitened_lcdm_jacobian = compressed.whitened_data[:, 1:]
        self.objective = DivergenceObjective(self._nodes, self._design, self._whitened_data, binned)

    def with_kernel(self, kernel_name: str, parameters: Mapping[str, float] | None) -> Self:
        """Return a copy with the named kernel; ``parameters`` are fitted if None."""
        other = copy.copy(self)
        other._fit_kernel(kernel_name, parameters)
        return other

    def _fit_kernel(self, kernel_name: str, parameters: Mapping[str, float] | None) -> None:
        self.parameters = validate_kernel_parameters(
            kernel_name, parameters or self.objective.minimise(kernel_name)
        )
        kernel = make_kernel(kernel_name, self.parameters)
        self.divergence = self.objective(kernel)[0]
        if self.divergence == SINGULAR_DIVERGENCE:
            raise InputError(f"With {self.parameters} the curve is too smooth to fit the bins.")
        self._process = GaussianProcess(
            kernel, self._nodes, np.ones(len(self._design)), self._design
        )

    def predict(self, z: Floats) -> Prediction:
        return self._process.predict(self._whitened_data, self._bins.to_coordinate(z))

    def compute_gain_matrix(self, z: Floats) -> Floats:
        return self._process.compute_prediction_matrix(self._bins.to_coordinate(z))
