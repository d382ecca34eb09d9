"""The Hubble flow's likelihood of the shape of a theory's distances, beyond their mean level.

Let v be the theory's apparent 5 log10 H0 at each distinct redshift, less the ladder's best fit. It
is a level, the weighted mean, plus a shape s. Given M_B and the level, the shape adds

    s . (gradient - response @ offsets) - s . P s / 2

to the log-likelihood. The offsets are those of M_B and the level from their best fit, and P is the
flow's precision with the ladder's other parameters marginalised. For a Gaussian ladder this is
exact; for any other, it takes those parameters to be normal about their mode.

An independent robust flow may be small and far from normal in the shape, so it is evaluated row by
row. A correlated one has shared factors to marginalise, so it is expanded about the mode. Its rows'
terms beyond second order are then added, with the parameters at their linear response to s.

A few polynomials span a smooth shape, for which s . P s is a short sum of squares. The remainder is
measured at every call, and the full product is evaluated if the remainder exceeds a tolerance.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, eigsh

from fastladder.distances import build_chebyshev_basis
from fastladder.errors import InputError
from fastladder.execution.threads import serial_blas
from fastladder.ladder.data.schema import Role
from fastladder.ladder.model.fit import list_user_flow_terms
from fastladder.ladder.model.likelihood import Likelihood
from fastladder.ladder.model.model import Model
from fastladder.linalg.covariance import find_nonzero_columns
from fastladder.validation import Floats, Integers, Mask

_POLYNOMIAL_COUNT = 16
_CHI2_TOLERANCE = 1e-3  # the maximum truncation error in chi^2
_EIGENVALUE_RTOL = 1e-11  # relative to the largest eigenvalue of the polynomials' information
_DIFFERENCE_STEP_SD = 1e-3


class _RowExpansion:
    """The log-likelihood of the rows in ``row_mask``, to second order in their mean at ``point``.

    ``row_mask`` holds whole blocks of the covariance given the shared factors.
    """

    def __init__(self, likelihood: Likelihood, point: Floats, row_mask: Mask) -> None:
        noise, system = likelihood.noise, likelihood.system
        residuals = (likelihood.ladder.y - system.design @ point)[row_mask]
        self._gaussian_mask = ~noise.non_gaussian_mask[row_mask]
        self._covariance = noise.conditional.select_rows(row_mask & ~noise.non_gaussian_mask)
        rows = np.flatnonzero(row_mask & noise.non_gaussian_mask)
        scatter_variances = system.compute_scatter_variances(point) * ~noise.transform.contrast_mask
        sigma = np.sqrt(noise.transform.variances + scatter_variances)[rows]
        transform = noise.transform.matrix[rows][:, np.flatnonzero(row_mask)]
        whitening = sparse.diags_array(1 / sigma) @ transform
        self._whitening = whitening
        self._z_scores = whitening @ residuals
        self._heavy_tail_mask = noise.heavy_tail_mask[rows]
        self._distribution = noise.distribution
        self.is_quadratic = not self._heavy_tail_mask.any()
        steps = _DIFFERENCE_STEP_SD * np.c_[[-1.0, 0.0, 1.0]]
        below, centre, above = self._compute_log_densities(self._z_scores + steps)
        self._log_density = centre.sum()
        curvatures = (2 * centre - below - above) / _DIFFERENCE_STEP_SD**2
        slopes = (below - above) / (2 * _DIFFERENCE_STEP_SD)
        self._derivatives = slopes, curvatures
        self._precision = (whitening.T @ sparse.diags_array(curvatures) @ whitening).tocsr()
        self.gradient = whitening.T @ slopes
        self.gradient[self._gaussian_mask] = self._covariance.solve(residuals[self._gaussian_mask])

    def _compute_log_densities(self, z_scores: Floats) -> Floats:
        chi2 = z_scores**2
        return np.where(
            self._heavy_tail_mask, self._distribution.compute_log_density(chi2), -chi2 / 2
        )

    def compute_remainder(self, mean_changes: Floats) -> float:
        """Return the log-likelihood's terms beyond second order in ``mean_changes``, (rows,)."""
        slopes, curvatures = self._derivatives
        steps = self._whitening @ mean_changes
        change = self._compute_log_densities(self._z_scores - steps).sum() - self._log_density
        return float(change - steps @ (slopes - curvatures * steps / 2))

    def apply_precision(self, values: Floats) -> Floats:
        """Return the negative Hessian times ``values``, shape (rows, ...)."""
        result = self._precision @ values
        result[self._gaussian_mask] = self._covariance.solve(values[self._gaussian_mask])
        return result


class FlowShape:
    """The log-likelihood of the shape, in the normal approximation.

    ``redshift_indices`` holds the index in ``redshifts`` of each of the ladder's flow rows.

    Attributes
    ----------
    best_fit
        M_B and 5 log10 H0 at the mode.
    """

    @serial_blas
    def __init__(self, model: Model, redshifts: Floats, redshift_indices: Integers) -> None:
        likelihood, ladder = model.likelihood, model.ladder
        system, mode = likelihood.system, model.laplace
        point = likelihood.coefficients(mode.point)
        calibration_indices = [
            model.names.index(ladder.get_parameter_name(role))
            for role in (Role.SUPERNOVA_MAGNITUDE, Role.H0)
        ]
        self.best_fit = mode.point[calibration_indices]

        # Only the flow matters, and the rows that are correlated with it.
        noise = likelihood.noise.conditional
        correlated_mask = ladder.flow_mask.copy()
        for block in noise.blocks:
            correlated_mask[block.rows] = correlated_mask[block.rows].any()
        self._rows = _RowExpansion(likelihood, point, correlated_mask)
        h0_column = ladder.design[:, ladder.columns_of(Role.H0)].toarray()[correlated_mask, 0]
        entries = h0_column[h0_column != 0], (np.flatnonzero(h0_column), redshift_indices)
        self._redshift_design = sparse.csr_array(entries, (len(h0_column), len(redshifts)))

        gradient = self._redshift_design.T @ self._rows.gradient
        jacobian = system.design[np.flatnonzero(correlated_mask)] @ likelihood.compute_jacobian(
            mode.point
        )
        used_columns = find_nonzero_columns(jacobian)
        self._jacobian = jacobian[:, used_columns].toarray()
        self._coupling = self._project_rows(self._jacobian)
        covariance = mode.covariance
        self._response = covariance[np.ix_(used_columns, used_columns)] @ self._coupling.T
        regression = np.linalg.solve(
            covariance[np.ix_(calibration_indices, calibration_indices)],
            covariance[calibration_indices],
        ).T
        self._conditional_covariance = (covariance - regression @ covariance[calibration_indices])[
            np.ix_(used_columns, used_columns)
        ]
        response = self._coupling @ regression[used_columns]

        weights = self._apply_precision(np.ones(len(redshifts)))
        weights /= weights.sum()
        linear = np.c_[gradient, response]
        linear -= np.outer(weights, linear.sum(axis=0))  # orthogonal to the level
        basis = self._build_orthonormal_basis(np.log1p(redshifts), weights)
        # The level and the polynomials' amplitudes, which rebuild a smooth v; then linear terms.
        self._projection = np.c_[weights, self._apply_precision(basis), linear].T.copy()
        self._basis = np.c_[np.ones(len(redshifts)), basis].T.copy()
        self._tolerance = _CHI2_TOLERANCE / self._compute_max_eigenvalue()

    def _project_rows(self, by_row: Floats) -> Floats:
        return self._redshift_design.T @ self._rows.apply_precision(by_row)

    def _apply_precision(self, values: Floats) -> Floats:
        marginalised = self._coupling @ (self._conditional_covariance @ (self._coupling.T @ values))
        return self._project_rows(self._redshift_design @ values) - marginalised

    def _build_orthonormal_basis(self, x: Floats, weights: Floats) -> Floats:
        """Return polynomials in ``x`` that are orthonormal under P and have zero weighted mean."""
        basis = build_chebyshev_basis(x, x.max(), _POLYNOMIAL_COUNT)[:, 1:]
        basis = basis - weights @ basis
        information, eigenvectors = np.linalg.eigh(basis.T @ self._apply_precision(basis))
        is_constrained = information > _EIGENVALUE_RTOL * max(information[-1], 1.0)
        return basis @ (eigenvectors[:, is_constrained] / np.sqrt(information[is_constrained]))

    def _compute_max_eigenvalue(self) -> float:
        count = self._redshift_design.shape[1]
        precision = LinearOperator((count, count), self._apply_precision, dtype=float)
        start = np.random.default_rng(0).standard_normal(count)
        return float(eigsh(precision, 1, v0=start, tol=0.01, return_eigenvectors=False)[0])

    def __call__(self, apparent: Floats) -> tuple[float, float, float]:
        """Return the level, and the shape term's value and derivative in M_B.

        ``apparent`` is 5 log10 H0 at each redshift. The value is at the M_B of ``best_fit``.
        """
        offsets = apparent - self.best_fit[1]
        sums = self._projection @ offsets
        amplitudes = sums[1:-3]
        shape_term, by_magnitude, by_level = sums[-3:].tolist()
        level = float(sums[0])
        remainder = offsets - sums[:-3] @ self._basis
        chi2 = amplitudes @ amplitudes
        if remainder @ remainder > self._tolerance:
            chi2 += remainder @ self._apply_precision(remainder)
        if not self._rows.is_quadratic:
            absorbed = self._jacobian @ (self._response @ offsets)
            shape_term += self._rows.compute_remainder(self._redshift_design @ offsets - absorbed)
        return (
            self.best_fit[1] + level,
            float(shape_term - by_level * level - chi2 / 2),
            -by_magnitude,
        )


class RobustFlow:
    """A flow whose rows are independent and robust, and depend on M_B and the theory alone."""

    def __init__(self, model: Model, redshift_indices: Integers) -> None:
        ladder, noise = model.ladder, model.likelihood.noise
        flow_mask = ladder.flow_mask
        supported_mask = noise.robust & ladder.supernova_flow_mask
        if not supported_mask[flow_mask].all() or list_user_flow_terms(model.likelihood):
            raise InputError(
                "Under a theory's distances, an uncorrelated Hubble flow can be robust only if it "
                "holds supernovae alone, with no user-defined terms. Pass robust='cepheids', or "
                "compare the whole flow at one 'redshift'."
            )
        self._distribution = noise.distribution
        self._redshift_indices = redshift_indices
        point = model.likelihood.coefficients(model.laplace.point)
        sigma = np.sqrt(model.likelihood.system.compute_independent_variances(point)[flow_mask])
        self._y = ladder.y[flow_mask] / sigma
        design = ladder.design[np.flatnonzero(flow_mask)]
        self._magnitude_column, self._h0_column = (
            design[:, ladder.columns_of(role)].toarray()[:, 0] / sigma
            for role in (Role.SUPERNOVA_MAGNITUDE, Role.H0)
        )
        self._weights = np.bincount(redshift_indices, self._h0_column**2) / np.sum(
            self._h0_column**2
        )
        mode_residuals = (ladder.y - model.likelihood.predict_mean(model.laplace.point))[
            flow_mask
        ] / sigma
        self._best_log_likelihood = self._distribution.compute_log_density(mode_residuals**2).sum()

    def compute_weighted_mean(self, apparent: Floats) -> float:
        """Return the weighted mean of ``apparent``, which is 5 log10 H0 at each redshift."""
        return float(self._weights @ apparent)

    def compute_log_likelihood(self, magnitudes: Floats, apparent: Floats) -> Floats:
        """Return the log-likelihood at each M_B, relative to that at the ladder's mode."""
        residuals = self._y - self._h0_column * apparent[self._redshift_indices]
        residuals = residuals - np.multiply.outer(magnitudes, self._magnitude_column)
        return (
            self._distribution.compute_log_density(residuals**2).sum(axis=-1)
            - self._best_log_likelihood
        )
