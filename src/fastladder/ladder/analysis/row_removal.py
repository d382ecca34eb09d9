"""Estimate H0 without some rows from the full fit, without building a new model.

The rows' terms are subtracted from the log-posterior, which is valid for robust rows too since they
are independent given the shared factors. A normal posterior is downdated; any other is maximised.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import lapack

from fastladder.inference.density import LogDensity
from fastladder.inference.optimisation import Laplace
from fastladder.ladder.analysis.bounded_normal import (
    LogH0Estimate,
    summarise_bounded_normal,
    summarise_normal,
)
from fastladder.ladder.model.model import Model
from fastladder.ladder.model.requirements import get_h0_index
from fastladder.ladder.model.structure import Structure
from fastladder.linalg.covariance import extract_dense_rows, to_sparse_rows
from fastladder.linalg.normal_equations import DowndateCalculator
from fastladder.tables.frames import ResultTable
from fastladder.validation import Floats, Integers, Mask
from fastladder_kernels.density import Density, DensityTerm, pad_array
from fastladder_kernels.solvers import bfgs
from fastladder_kernels.terms.quadratic import make_quadratic_term
from fastladder_kernels.terms.transforms import make_negation_term

FINITE_DIFFERENCE_STEP_SD = 1e-3
MIN_ONE_MINUS_LEVERAGE = 1e-7  # below this, the row alone determines some parameter
_MAX_CONDITION_NUMBER = 1e8
# If H0 or its variance changes by more than this, the posterior may have another mode, or none.
_MAX_H0_SHIFT_SD = 1.0
_MAX_VARIANCE_RATIO = 4.0
# If more of the robust calibrators are removed, former outliers may determine the mode.
_MAX_REMOVED_CALIBRATOR_FRACTION = 0.25
_MAX_CG_ITERATIONS = 50
_VARIANCE_RTOL = 1e-9
_UNBOUNDED = (-np.inf, np.inf)


class LikelihoodChange(NamedTuple):
    """The effect of removing some rows on the likelihood.

    Attributes
    ----------
    evaluate_log_ratio
        The change in the log-likelihood, up to a constant, at theta of shape (n, ndim).
    unused_mask
        The parameters on which no remaining row depends.
    """

    evaluate_log_ratio: Callable[[Floats], Floats]
    unused_mask: Mask


def _solve_without_bounds(model: Model) -> Laplace:
    """Return the mean and covariance of a ``CLOSED_FORM`` model, before its ranges cut it."""
    if model.closed_form() is not None:
        return model.laplace
    solution = model.likelihood.equations.solve(model.prior, model.names)
    return Laplace(solution.mean, solution.covariance)


def estimate_log_h0(
    model: Model, draws: int = 10_000, seed: int = 0, threads: int | None = None
) -> LogH0Estimate:
    """Return the estimate at the mode, with the posterior's errors if they have a closed form.

    A hierarchical model gets the posterior's median and errors, from ``model.fit(draws, ...)``.
    """
    index = get_h0_index(model)
    if model.structure is Structure.HIERARCHICAL:
        fit = model.fit(draws, seed, threads)
        estimate = fit.estimate(model.names[index])
        return LogH0Estimate(estimate.q50, estimate.sd, fit.h0.sd)
    if model.structure is Structure.CLOSED_FORM and (
        exact := summarise_bounded_normal(*_solve_without_bounds(model), model.bounds, index)
    ):
        return exact
    mode, covariance = model.laplace
    return LogH0Estimate(mode[index], math.sqrt(covariance[index, index]))


def attach_data_provenance(table: pd.DataFrame, model: Model) -> ResultTable:
    """Return ``table`` labelled with the data source and options of ``model``."""
    return ResultTable.from_run_record(table, model.describe())


def _get_separable_mask(model: Model) -> Mask:
    """Return the mask of rows whose removal changes no other term of the posterior."""
    # A model of the sample's selection, or of other data, depends on the hosts and supernovae.
    if not model.can_redraw_data or model.likelihood.contribution.linear_coefficients:
        return model.ladder.star_mask
    if model.ladder.rescaled is None:
        return np.ones(len(model.ladder.y), dtype=bool)
    return ~model.ladder.merged_mask


def get_removable_mask(model: Model) -> Mask:
    """Return the mask of separable rows without which the mode is near that of the full fit."""
    if model.modes.is_multimodal:  # removing any row but a star may change the best mode
        return model.ladder.star_mask
    return _get_separable_mask(model)


class RowRemoval:
    """The ways to remove rows from a model: an update of the full fit, or a new model."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._removable_mask = get_removable_mask(model)
        self._separable_mask = _get_separable_mask(model)
        self._has_regular_mode = model.structure is not Structure.HIERARCHICAL

    @cached_property
    def _solver(self) -> _RowRemovalSolver:
        return _RowRemovalSolver(self._model)

    def update_estimate(self, removed_indices: Integers) -> LogH0Estimate | None:
        """Return the estimate from the full fit, or None if a new model is required."""
        if self._has_regular_mode and self._removable_mask[removed_indices].all():
            return self._solver(removed_indices)
        return None

    def build_likelihood_change(self, removed_indices: Integers) -> LikelihoodChange | None:
        """Return the change by which to reweight the full fit's draws, or None if it is invalid."""
        if self._has_regular_mode and self._separable_mask[removed_indices].all():
            return self._solver.build_likelihood_change(removed_indices)
        return None

    def build_reduced_model(self, removed_indices: Integers) -> Model:
        """Return a new model of the rows that are not in ``removed_indices``."""
        return self._model.subset(~np.isin(np.arange(len(self._model.ladder.y)), removed_indices))


def make_refitter(model: Model) -> Callable[[Integers], LogH0Estimate]:
    """Return a function that estimates H0 without given rows, by a full refit only if required."""
    removal = RowRemoval(model)

    def estimate_without(removed_indices: Integers) -> LogH0Estimate:
        return removal.update_estimate(removed_indices) or estimate_log_h0(
            removal.build_reduced_model(removed_indices)
        )

    return estimate_without


def clip_inside_bounds(model: Model, point: Floats) -> Floats:
    """Return the nearest point at which a finite-difference step stays within the bounds."""
    lower, upper = model.bounds.T
    margin = 2 * FINITE_DIFFERENCE_STEP_SD * np.sqrt(model.laplace.covariance.diagonal())
    return point.clip(lower + margin, upper - margin)


def compute_hessian_product(density: LogDensity, point: Floats, direction: Floats) -> Floats:
    """Return the negative Hessian at ``point`` times ``direction``, which is about one sd long."""
    step = FINITE_DIFFERENCE_STEP_SD * direction
    below, above = density.evaluate_with_gradient(np.array([point - step, point + step]))[1]
    return (below - above) / (2 * FINITE_DIFFERENCE_STEP_SD)


class _RowRemovalSolver:
    """Estimates H0 without given rows from the full fit; returns None if a refit is required."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._h0_index = get_h0_index(model)
        self._likelihood = likelihood = model.likelihood
        self._noise = likelihood.noise
        self._is_normal = likelihood.is_linear and model.structure is Structure.CLOSED_FORM
        self._is_truncated = self._is_normal and model.closed_form() is None
        self._expansion = _solve_without_bounds(model) if self._is_normal else model.laplace
        self._mode_coefficients = likelihood.coefficients(self._expansion.point)
        design = likelihood.system.design
        self._design_rows = to_sparse_rows(design)
        residuals = model.ladder.y - design @ self._mode_coefficients
        self._downdate_calculator = DowndateCalculator(self._noise.conditional, design, residuals)
        self._row_counts = np.bincount(
            design.indices[design.data != 0], minlength=len(self._mode_coefficients)
        )
        self._row_counts[likelihood.system.scatter_slice] = self._count_rows_per_scatter(
            self._noise.scatter_indices
        )
        self._row_counts[
            self._row_counts == 0
        ] = -1  # no removal can make these coefficients unused
        contribution = likelihood.contribution
        nonlinear_names = {name for mean in contribution.nonlinear_means for name in mean.names}
        nonlinear_names |= {name for term in contribution.terms for name in term.names}
        self._nonlinear_indices = np.flatnonzero(
            [name in nonlinear_names for name in likelihood.parameter_map.linear_names]
        )
        # A new model widens its default ranges as required, so only the user's can cut it.
        self._has_user_range = np.isfinite(model.bounds).any(axis=1) & [
            name in likelihood.priors for name in model.names
        ]
        self._default_bounds = np.where(self._has_user_range[:, None], _UNBOUNDED, model.bounds).T
        self._reported_indices = np.union1d(np.flatnonzero(self._has_user_range), self._h0_index)
        self._reported_covariance = self._expansion.covariance[
            np.ix_(self._reported_indices, self._reported_indices)
        ]
        self._free_indices = likelihood.parameter_map.free_indices
        self._theta_indices = np.full(len(self._mode_coefficients), -1)
        self._theta_indices[self._free_indices] = np.arange(model.ndim)

    def __call__(self, removed_indices: Integers) -> LogH0Estimate | None:
        unused_mask = self._find_unused_parameters(removed_indices)
        if unused_mask is None:
            return None
        if self._is_normal:
            estimate = self._solve_by_downdate(removed_indices, unused_mask)
            if estimate or not self._is_truncated:
                return estimate
        return self._solve_by_optimisation(removed_indices, unused_mask)

    def build_likelihood_change(self, removed_indices: Integers) -> LikelihoodChange | None:
        unused_mask = self._find_unused_parameters(removed_indices)
        # Without a robust anchor, H0 has longer tails than the full posterior's draws cover.
        if unused_mask is None or self._robust_anchor_mask[removed_indices].any():
            return None
        removal = self._build_removal_term(removed_indices)
        # The transform adds the components' terms to both, so the difference is the removal's.
        changed, unchanged = (
            LogDensity(self._model.ndim, self._likelihood.transform_terms(terms))
            for terms in ([removal], [])
        )
        return LikelihoodChange(
            lambda theta: changed.evaluate(theta) - unchanged.evaluate(theta), unused_mask
        )

    def _find_unused_parameters(self, removed_indices: Integers) -> Mask | None:
        """Return the parameters with no rows left, or None if a new model would differ more."""
        unused_mask = self._count_rows_per_coefficient(removed_indices) == self._row_counts
        nonlinear_means = self._likelihood.contribution.nonlinear_means
        if unused_mask[self._nonlinear_indices].any() or any(
            mean.columns[removed_indices].nnz == mean.columns.nnz for mean in nonlinear_means
        ):
            return None
        unused_mask = unused_mask[self._free_indices]
        return None if unused_mask[self._h0_index] else unused_mask

    def _count_rows_per_coefficient(self, rows: Integers) -> Integers:
        """Return the number of ``rows`` that depend on each coefficient."""
        counts = np.zeros(len(self._mode_coefficients), dtype=np.int64)
        columns, entries = extract_dense_rows(self._design_rows, rows, len(counts))
        counts[columns] = (entries != 0).sum(axis=0)
        if self._noise.scatter_parameters:
            counts[self._likelihood.system.scatter_slice] = self._count_rows_per_scatter(
                self._noise.scatter_indices[rows]
            )
        return counts

    def _count_rows_per_scatter(self, scatter_indices: Integers) -> Integers:
        return np.bincount(scatter_indices + 1, minlength=len(self._noise.scatter_parameters) + 1)[
            1:
        ]

    def _solve_by_downdate(
        self, removed_indices: Integers, unused_mask: Mask
    ) -> LogH0Estimate | None:
        """Return the estimate for a normal posterior, by Woodbury's identity."""
        mode, covariance = self._expansion
        columns, matrix, gradient = self._downdate_calculator(removed_indices)
        indices = self._theta_indices[columns]
        if not (free := indices >= 0).all():
            indices, matrix, gradient = indices[free], matrix[np.ix_(free, free)], gradient[free]
        if not len(indices):
            return None
        # A parameter with no rows left is independent of the others, so it keeps its variance.
        is_unused = unused_mask[indices]
        matrix[is_unused, is_unused] = 0.0
        responses = covariance[indices]
        capacitance = np.eye(len(indices)) - matrix @ responses[:, indices]
        reported = self._reported_indices
        reported_responses = responses[:, reported]
        right_hand_sides = np.concatenate([gradient[:, None], matrix @ reported_responses], axis=1)
        factors, _, steps, failed = lapack.dgesv(capacitance, right_hand_sides)
        if failed or not lapack.dgecon(factors, 1.0)[0] > 1 / _MAX_CONDITION_NUMBER:
            return None
        mean = mode - steps[:, 0] @ responses
        marginal = self._reported_covariance + steps[:, 1:].T @ reported_responses
        lower, upper = self._default_bounds
        if (
            not marginal.diagonal().min() > 0
            or ((mean < lower) | (mean > upper))[~unused_mask].any()
        ):
            return None
        if not self._has_user_range.any():
            return summarise_normal(mean[self._h0_index], marginal.item())
        is_bounded = (self._has_user_range & ~unused_mask)[reported, None]
        bounds = np.where(is_bounded, self._model.bounds[reported], _UNBOUNDED)
        return summarise_bounded_normal(
            mean[reported], marginal, bounds, int(np.searchsorted(reported, self._h0_index))
        )

    @cached_property
    def _non_gaussian_mask(self) -> Mask:
        return self._noise.non_gaussian_mask

    @cached_property
    def _robust_anchor_mask(self) -> Mask:
        return self._noise.robust & self._model.ladder.scale_setting_mask

    @cached_property
    def _robust_calibrator_mask(self) -> Mask:
        return self._noise.robust & self._model.ladder.dependencies.calibrator_mask

    @cached_property
    def _has_multi_parameter_mean(self) -> bool:
        """Whether a non-linear mean below the flow has a location that the calibrators may move."""
        rows = np.flatnonzero(~self._model.ladder.flow_mask)
        means = self._likelihood.contribution.nonlinear_means
        return any(len(mean.names) > 1 and mean.columns[rows].nnz for mean in means)

    @cached_property
    def _data_terms(self) -> list[DensityTerm]:
        terms = [part.term for part in self._likelihood.build_data_terms()]
        return Density(len(self._mode_coefficients), terms).terms  # aligned once

    @cached_property
    def _prior_term(self) -> DensityTerm:
        return self._model.prior.make_term()

    @cached_property
    def _precision(self) -> Floats:
        return np.asarray(np.linalg.inv(self._model.laplace.covariance), dtype=float)

    @cached_property
    def _search_arguments(self) -> tuple[Floats, Floats, Floats]:
        model = self._model
        return (
            pad_array(model.laplace.covariance),
            pad_array(model.bounds.T),
            bfgs.allocate_workspace(model.ndim),
        )

    def _build_removal_term(self, removed_indices: Integers) -> DensityTerm:
        """Return minus the rows' log-likelihood given the others, as a term of the coefficients."""
        likelihood = self._likelihood
        is_non_gaussian = self._non_gaussian_mask[removed_indices]
        removed_terms = []
        if is_non_gaussian.any():
            rows = np.zeros(len(self._non_gaussian_mask), dtype=bool)
            rows[removed_indices[is_non_gaussian]] = True
            removed_terms += likelihood.system.build_row_terms(rows)
        if not is_non_gaussian.all():
            columns, matrix, gradient = self._downdate_calculator(removed_indices[~is_non_gaussian])
            removed_terms.append(
                make_quadratic_term(
                    columns, self._mode_coefficients[columns], 0.0, gradient, matrix
                )
            )
        return make_negation_term(Density(len(self._mode_coefficients), removed_terms))

    def _build_density(self, removed_indices: Integers, unused_mask: Mask) -> LogDensity:
        """Return the posterior without the rows, with unused parameters pinned at their mode."""
        likelihood = self._likelihood
        removal = self._build_removal_term(removed_indices)
        terms = [self._prior_term, *likelihood.transform_terms([*self._data_terms, removal])]
        if len(unused_indices := np.flatnonzero(unused_mask)):
            hessian = np.diag(self._precision[unused_indices, unused_indices])
            mode = self._model.laplace.point[unused_indices]
            terms.append(
                make_quadratic_term(
                    unused_indices, mode, 0.0, np.zeros(len(unused_indices)), hessian
                )
            )
        return LogDensity(self._model.ndim, terms)

    def _solve_by_optimisation(
        self, removed_indices: Integers, unused_mask: Mask
    ) -> LogH0Estimate | None:
        """Return the estimate for any other posterior, by BFGS from the full fit's mode."""
        if self._robust_anchor_mask[removed_indices].any():  # the mode may move to another anchor
            return None
        if (
            self._robust_calibrator_mask[removed_indices].sum()
            > _MAX_REMOVED_CALIBRATOR_FRACTION * self._robust_calibrator_mask.sum()
        ):
            return None
        if (
            self._has_multi_parameter_mean
            and self._model.ladder.dependencies.calibrator_mask[removed_indices].any()
        ):
            return None
        full_value = self._model.laplace.point[self._h0_index]
        full_variance = self._model.laplace.covariance[self._h0_index, self._h0_index]
        density = self._build_density(removed_indices, unused_mask)
        theta = pad_array(self._model.laplace.point)
        if not bfgs.maximise_density(density.handle, theta, *self._search_arguments):
            return None
        value = theta[self._h0_index]
        variance = self._compute_h0_variance(density, theta[: density.ndim])
        is_near = (
            abs(value - full_value) < _MAX_H0_SHIFT_SD * math.sqrt(full_variance)
            and variance < _MAX_VARIANCE_RATIO * full_variance
        )
        return LogH0Estimate(value, math.sqrt(variance)) if is_near else None

    def _compute_h0_variance(self, density: LogDensity, point: Floats) -> float:
        """Return H0's entry of the inverse Hessian by conjugate gradients, or infinity on failure.

        The Hessian is that of the full fit, with its allowance for ranges, plus the change.
        """
        model = self._model
        mode, covariance = model.laplace
        full_mode = clip_inside_bounds(model, mode)
        new_mode = clip_inside_bounds(model, point)
        residual = np.zeros(model.ndim)
        residual[self._h0_index] = 1.0
        direction = covariance[self._h0_index]
        residual_norm = direction[self._h0_index]
        variance = 0.0
        for _ in range(_MAX_CG_ITERATIONS):
            product = self._precision @ direction
            length = math.sqrt(direction @ product)
            product += length * compute_hessian_product(density, new_mode, direction / length)
            product -= length * compute_hessian_product(
                model.density, full_mode, direction / length
            )
            if not direction @ product > 0:
                break
            step_size = residual_norm / (direction @ product)
            variance += step_size * residual_norm
            residual -= step_size * product
            preconditioned = covariance @ residual
            previous_norm, residual_norm = residual_norm, residual @ preconditioned
            if residual_norm < _VARIANCE_RTOL * variance:
                return float(variance)
            direction = preconditioned + residual_norm / previous_norm * direction
        return math.inf
