"""The change in H0 if each row, or each group of rows, is removed in turn.

Given the other rows, row i is one independent datum ``(P y)_i / P_ii``, with the design
``(P X)_i / P_ii`` and the variance ``1 / P_ii``, where P is the inverse covariance. Removing it
changes the Hessian by a matrix of rank one.
"""

import math
from contextlib import suppress

import numpy as np
import pandas as pd
from scipy import sparse

from fastladder.distances import LOG_H0_PER_MAGNITUDE
from fastladder.errors import ConvergenceError, InputError, require_choice
from fastladder.execution.threads import ProgressCallback, report_progress, serial_blas
from fastladder.inference.density import LogDensity
from fastladder.ladder.analysis.bounded_normal import LogH0Estimate
from fastladder.ladder.analysis.hierarchy import compute_median_shifts
from fastladder.ladder.analysis.posterior_errors import (
    DEFAULT_DRAW_COUNT,
    ErrorSampling,
    RemovalEstimator,
)
from fastladder.ladder.analysis.row_removal import (
    FINITE_DIFFERENCE_STEP_SD,
    MIN_ONE_MINUS_LEVERAGE,
    attach_data_provenance,
    estimate_log_h0,
    get_removable_mask,
    make_refitter,
)
from fastladder.ladder.data.cuts import get_supernova_names
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.model.mocks import require_ladder_model
from fastladder.ladder.model.model import Model
from fastladder.ladder.model.requirements import get_h0_index
from fastladder.ladder.model.structure import Structure
from fastladder.linalg.covariance import to_sparse_rows
from fastladder.tables.frames import ResultTable
from fastladder.validation import Floats, Integers, Mask
from fastladder_kernels.terms.tiling import RowNoise, tile_rows

# Removing a row of higher leverage may change the shape of a posterior that is not normal.
_MAX_NON_NORMAL_LEVERAGE = 0.5
_ROW_BATCH_SIZE = 256
_MAX_NEWTON_ITERATIONS = 20
_STEP_TOLERANCE_SD = 1e-3  # the error that remains after such a step is far smaller


class _InfluenceSolver:
    """Newton's method for a batch of rows, each with the full fit's Hessian less its own term.

    One step is exact for a normal posterior.
    """

    def __init__(self, model: Model) -> None:
        likelihood = model.likelihood
        noise = likelihood.noise.conditional
        design = likelihood.system.design
        self._model = model
        self._h0_index = get_h0_index(model)
        self._is_normal = likelihood.is_linear and model.closed_form() is not None
        self._mode = model.laplace.point if self._is_normal else _refine_mode(model)
        self._robust_mask = likelihood.noise.robust
        # In units of each row's error, given the others.
        errors = noise.compute_precision_diagonal() ** -0.5
        weighted_design = sparse.diags_array(errors) @ noise.solve_sparse(design)
        self._design = (weighted_design @ likelihood.compute_jacobian(self._mode)).tocsr()
        residuals = model.ladder.y - design @ likelihood.coefficients(self._mode)
        self._residuals = errors * noise.solve(residuals)
        nonlinear_mask = (
            abs(weighted_design[:, len(likelihood.parameter_map.linear_names) :]).sum(axis=1) > 0
        )
        self.eligible_mask: Mask = (
            get_removable_mask(model) & ~nonlinear_mask & (likelihood.noise.scatter_indices < 0)
        )
        self.eligible_mask &= ~likelihood.noise.transform.grouped_mask
        self.eligible_mask &= ~(
            self._robust_mask & model.ladder.scale_setting_mask & ~model.ladder.star_mask
        )
        self._robust_density = (
            _build_standard_row_density(model) if self._robust_mask.any() else None
        )

    def _compute_row_gradients(self, rows: Integers, residuals: Floats) -> Floats:
        """Return the derivative of each row's log-density with respect to its mean."""
        if self._robust_density is None:
            return residuals
        robust_gradients = -self._robust_density.evaluate_with_gradient(residuals[:, None])[1][:, 0]
        return np.where(self._robust_mask[rows], robust_gradients, residuals)

    def compute_shifts(self, rows: Integers) -> Floats:
        """Return the shift of 5 log10 H0 without each of ``rows``; NaN if a refit is required."""
        covariance = self._model.laplace.covariance
        sparse_design = self._design[rows]
        design = sparse_design.toarray()
        responses = sparse_design @ covariance
        residuals = self._residuals[rows]
        below, above = (
            self._compute_row_gradients(rows, residuals + step)
            for step in (-FINITE_DIFFERENCE_STEP_SD, FINITE_DIFFERENCE_STEP_SD)
        )
        second_derivatives = (
            (above - below) / (2 * FINITE_DIFFERENCE_STEP_SD)
            if self._robust_density
            else np.ones(len(rows))
        )
        leverage = np.vecdot(design, responses)
        one_minus_leverage = 1 - second_derivatives * leverage
        has_low_leverage = (
            one_minus_leverage > MIN_ONE_MINUS_LEVERAGE
            if self._is_normal
            else leverage < _MAX_NON_NORMAL_LEVERAGE
        )
        one_minus_leverage = np.where(
            has_low_leverage & (one_minus_leverage > 0), one_minus_leverage, np.nan
        )
        offsets = (
            responses
            * (-self._compute_row_gradients(rows, residuals) / one_minus_leverage)[:, None]
        )
        if self._is_normal:
            return offsets[:, self._h0_index]

        shifts = np.full(len(rows), np.nan)
        active = np.flatnonzero(np.isfinite(one_minus_leverage))
        for _ in range(_MAX_NEWTON_ITERATIONS):
            if not len(active):
                break
            values, gradients = self._model.density.evaluate_with_gradient(
                self._mode + offsets[active]
            )
            new_residuals = residuals[active] - np.vecdot(design[active], offsets[active])
            gradients -= (
                design[active] * self._compute_row_gradients(rows[active], new_residuals)[:, None]
            )
            corrections = (
                np.vecdot(gradients, responses[active])
                * second_derivatives[active]
                / one_minus_leverage[active]
            )
            steps = (
                gradients @ covariance + responses[active] * corrections[:, None]
            )  # Sherman-Morrison
            offsets[active] += steps
            in_bounds = np.isfinite(values)
            converged = in_bounds & (np.vecdot(steps, gradients) < _STEP_TOLERANCE_SD**2)
            shifts[active[converged]] = offsets[active[converged], self._h0_index]
            active = active[in_bounds & ~converged]
        return shifts


def _refine_mode(model: Model) -> Floats:
    """Refine the mode by Newton steps, since most shifts are near the optimiser's tolerance."""
    mode, covariance = model.laplace
    for _ in range(2):
        candidate = mode + covariance @ model.density.evaluate_with_gradient(mode)[1]
        if not model.density.evaluate(candidate) >= model.density.evaluate(mode) - 1e-9:
            break
        mode = candidate
    return mode


def _build_standard_row_density(model: Model) -> LogDensity:
    """Return the log-density of a robust row's standardised residual."""
    one = np.ones(1)
    noise = RowNoise(one, one > 0, np.array([-1]), model.likelihood.noise.distribution.shape)
    design = to_sparse_rows(sparse.eye_array(1, format="csr"))
    return LogDensity(1, [tile_rows(1, design, 0 * one, noise, 0 * one).term])


def _compute_newton_shifts(model: Model, progress: ProgressCallback | None) -> Floats:
    shifts = np.full(len(model.ladder.y), np.nan)
    if not get_removable_mask(model).any():
        return shifts
    solver = _InfluenceSolver(model)
    eligible_indices = np.flatnonzero(solver.eligible_mask)
    for start in range(0, len(eligible_indices), _ROW_BATCH_SIZE):
        rows = eligible_indices[start : start + _ROW_BATCH_SIZE]
        shifts[rows] = solver.compute_shifts(rows)
        if progress:
            progress("Rows", start + len(rows), len(eligible_indices))
    return shifts


@serial_blas
def influence(model: Model, progress: ProgressCallback | None = None) -> ResultTable:
    """Return the ladder's rows, with the ``shift`` of H0 (km/s/Mpc) if that row alone is removed.

    The shift is of the best-fit H0 or, for a hierarchical model, of the posterior median. That is
    exact for a Gaussian linear hierarchy. Any other hierarchy is sampled once and reweighted for
    each row, or sampled again for a row of high leverage, so its shifts have a Monte Carlo error.

    The rows of a clipped model are those that it retains, and they are not clipped again. ``shift``
    is NaN for a row without which H0 cannot be fitted.
    """
    require_ladder_model(model, "`influence`")
    if model.structure is Structure.HIERARCHICAL:
        h0_name = model.names[get_h0_index(model)]
        fit = model.fit()
        log_h0 = fit.estimate(h0_name).q50
        shifts = np.where(get_removable_mask(model), compute_median_shifts(fit, progress), np.nan)
    else:
        log_h0 = estimate_log_h0(model).value
        shifts = _compute_newton_shifts(model, progress)
    estimate_without = make_refitter(model)
    for row in report_progress(np.flatnonzero(np.isnan(shifts)), "Refits", progress):
        with suppress(InputError, ConvergenceError):
            shifts[row] = estimate_without(np.array([row])).value - log_h0
    h0 = math.exp(LOG_H0_PER_MAGNITUDE * log_h0)
    table = model.ladder.rows.assign(shift=h0 * np.expm1(LOG_H0_PER_MAGNITUDE * shifts))
    return attach_data_provenance(table, model)


_DEFAULT_GROUPINGS = ("anchor", "host", "supernova", "route", "method", "source")


def _get_group_labels(ladder: Ladder, by: str) -> np.ndarray:
    """Return each row's group label, or "" if it has none."""
    rows = ladder.rows
    hosts = rows["host"].to_numpy()
    if by == "host":
        calibrators = (ladder.routes != "") & ~ladder.flow_mask
        calibrating_hosts = {*hosts[calibrators], *ladder.host_redshifts().index}
        return np.where(rows["host"].isin(calibrating_hosts), hosts, "")
    if by == "route":
        return ladder.routes
    if by == "anchor":
        return np.where(ladder.scale_setting_mask, hosts, "")
    if by == "supernova":
        return get_supernova_names(rows)
    if by not in rows:
        return np.full(len(rows), "")
    if pd.api.types.is_float_dtype(rows[by]):
        raise InputError(f"`by` must be a column of labels; {by!r} has floating-point values.")
    return rows[by].astype(object).where(rows[by].notna(), "").astype(str).to_numpy()


def list_groupings(ladder: Ladder) -> list[str]:
    """Return the default values of ``by`` for which ``ladder`` has a group that can be removed."""
    min_counts = {"route": 2, "method": 2, "source": 2}  # removing the only one leaves no ladder
    return [
        by
        for by in _DEFAULT_GROUPINGS
        if len({*_get_group_labels(ladder, by)} - {""}) >= min_counts.get(by, 1)
    ]


def _group_row_indices(ladder: Ladder, by: str) -> dict[str, Integers]:
    codes, names = pd.factorize(_get_group_labels(ladder, by))
    indices = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    groups = dict(zip(map(str, names), indices, strict=True))
    groups.pop("", None)
    if not groups:
        raise InputError(f"The ladder's rows name no {by} to leave out.")
    return groups


def _include_dependent_rows(ladder: Ladder, by: str, name: str, rows: Integers) -> Integers:
    """Return ``rows`` with any distances and calibrators that depend on those rows alone."""
    if by in ("host", "supernova"):
        return rows
    if by == "anchor":
        return np.flatnonzero(~ladder.get_retained_mask(drop_anchors=[name]))
    return np.flatnonzero(~ladder.get_retained_mask(drop={by: [name]}))


@serial_blas
def leave_one_out(
    model: Model,
    by: str = "host",
    progress: ProgressCallback | None = None,
    *,
    draws: int = DEFAULT_DRAW_COUNT,
    seed: int = 0,
    threads: int | None = None,
) -> ResultTable:
    """Return H0 without each calibrating "host", "anchor", "supernova" or "route" in turn.

    ``by`` may also be any column of labels in the ladder's rows, such as "method" or "source".

    The columns are the count of ``rows`` removed, ``H0``, its ``sd``, its ``shift``, and a ``note``
    if the other rows cannot be fitted. H0 is at the mode or, for a hierarchical model, the
    posterior median. A clipped model's rows are not clipped again.

    ``sd`` is the posterior's, as in a fit. If it has no closed form, it is sampled with ``draws``,
    ``seed`` and ``threads``; ``draws=0`` skips that sampling and gives NaN.
    """
    require_ladder_model(model, "`leave_one_out`")
    ladder = model.ladder
    require_choice("by", by, list(dict.fromkeys([*_DEFAULT_GROUPINGS, *ladder.rows])))
    estimator = RemovalEstimator(model, ErrorSampling.from_arguments(draws, seed, threads))
    full_h0 = estimator.full_estimate.h0
    table = {}
    for name, removed_indices in report_progress(
        ladder.get_cached(_group_row_indices, by).items(), "Leaving out", progress
    ):
        try:
            removed_indices = _include_dependent_rows(ladder, by, name, removed_indices)
            estimate = estimator.estimate_without(removed_indices)
        except (InputError, ConvergenceError) as error:
            estimate = LogH0Estimate(math.nan, math.nan, note=str(error))
        h0 = estimate.h0
        table[name] = (len(removed_indices), h0, estimate.h0_sd, h0 - full_h0, estimate.note)
    columns = ["rows", "H0", "sd", "shift", "note"]
    return attach_data_provenance(
        pd.DataFrame(table.values(), pd.Index(table, name=by), columns), model
    )
