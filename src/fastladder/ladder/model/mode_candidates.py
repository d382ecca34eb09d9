"""Starting points from which to search a ladder with robust rows for further modes.

In another mode, rows that are outliers here are fitted, and rows that are fitted here are outliers.
That needs a small or inconsistent group of rows which alone constrains some direction: an anchor,
the calibrators, or a host's stars. Each candidate shifts one group onto some of its outliers, or
leaves out a small group that is fitted only at the expense of the others.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from fastladder.inference.optimisation import Laplace
from fastladder.ladder.data.schema import Parameter, Role, get_column_indices
from fastladder.ladder.model.likelihood import Likelihood
from fastladder.validation import Floats, Integers

_OUTLIER_Z_THRESHOLD = 2.0  # within this, a row's log-density is concave or nearly so
_OUTLIER_QUANTILES = np.array([1, 3, 5, 7]) / 8  # the outliers on each side that a trial fits
_MAX_LOG_LIKELIHOOD_LOSS = 20.0  # other rows cannot compensate for a group's larger loss
_MAX_GROUP_ROWS = 3  # the other rows can make outliers of a group this small
_MAX_GROUP_LEVERAGE = 0.95
_DISTANCE_PREFERENCE_FACTOR = 10.0  # a host's distance can move far at the cost of a row or two
_INFLUENCE_Z_THRESHOLD = 1.0  # the change in a group's residual, were it left out of the fit


class _GroupShifts(NamedTuple):
    """Trials, in which a group's predictions change by the shift times its weights."""

    groups: Integers
    shifts: Floats


def propose_mode_candidates(likelihood: Likelihood, mode: Laplace) -> Floats:
    """Return points from which to search for other modes, (n, ndim)."""
    if likelihood.is_gaussian or not likelihood.noise.robust.any():
        return np.empty((0, len(mode.point)))
    system, y = likelihood.system, likelihood.ladder.y
    rows = np.flatnonzero(likelihood.noise.robust)
    point = likelihood.coefficients(mode.point)
    sigma = np.sqrt(system.compute_independent_variances(point))[rows]
    z_scores = (y - system.design @ point)[rows] / sigma
    design = system.design[rows] @ likelihood.compute_jacobian(mode.point)

    whitening = sparse.diags_array(1 / sigma)
    group_weights = (_build_group_weights(likelihood, rows, design) @ whitening).tocsr()
    group_weights.eliminate_zeros()
    power, degrees_of_freedom = likelihood.noise.distribution.student_approximation
    trials = _select_group_shifts(group_weights, z_scores, power, degrees_of_freedom)
    small_groups = np.flatnonzero(
        np.isin(np.diff(group_weights.indptr), range(1, _MAX_GROUP_ROWS + 1))
    )

    # Each row of a group has its weight in reweighted least squares at the current mode.
    selected_weights = group_weights[np.r_[trials.groups, small_groups]]
    robust_weights = selected_weights @ sparse.diags_array(
        2 * power / (degrees_of_freedom + z_scores**2)
    )
    precisions = robust_weights.multiply(selected_weights).sum(axis=1)
    means = (sparse.diags_array(1 / precisions) @ robust_weights @ whitening @ design).tocsr()
    joint_steps = _compute_joint_steps(means, mode.covariance)
    trial_count = len(trials.groups)
    single_steps = _compute_single_parameter_steps(
        means[:trial_count].toarray(), mode.covariance, likelihood.parameters
    )

    # Without a group, its residual r would grow to r / (1 - leverage).
    leverages = (precisions * means.multiply(means @ mode.covariance).sum(axis=1))[trial_count:]
    leverages = leverages.clip(max=_MAX_GROUP_LEVERAGE)
    released_residuals = (robust_weights @ z_scores / precisions)[trial_count:] / (1 - leverages)
    is_influential = (
        np.abs(released_residuals) * np.sqrt(precisions[trial_count:]) * leverages
        > _INFLUENCE_Z_THRESHOLD
    )
    steps = [
        joint_steps[:trial_count] * trials.shifts[:, None],
        single_steps * trials.shifts[:, None],
        (joint_steps[trial_count:] * -(released_residuals * leverages)[:, None])[is_influential],
    ]
    return mode.point + np.concatenate(steps)


def _compute_joint_steps(means: sparse.csr_array, covariance: Floats) -> Floats:
    """Return the steps that raise each of the linear ``means`` by one, as all parameters follow."""
    directions = means @ covariance
    variances = means.multiply(directions).sum(axis=1)[:, None]
    return np.divide(directions, variances, out=np.zeros_like(directions), where=variances > 0)


def _compute_single_parameter_steps(
    means: Floats, covariance: Floats, parameters: Sequence[Parameter]
) -> Floats:
    """Return steps that raise each mean by one through the single parameter of lowest cost."""
    steps = np.zeros_like(means)
    if len(means):
        inverse_costs = means**2 / np.linalg.inv(covariance).diagonal()
        inverse_costs[:, get_column_indices(parameters, Role.DISTANCE)] *= (
            _DISTANCE_PREFERENCE_FACTOR
        )
        best_columns = inverse_costs.argmax(axis=1)
        entries = np.arange(len(means)), best_columns
        steps[entries] = np.divide(1, means[entries], out=steps[entries], where=means[entries] != 0)
    return steps


def _build_group_weights(
    likelihood: Likelihood, rows: Integers, design: sparse.csr_array
) -> sparse.csr_array:
    """Return each group's weight on each of the ``rows``, (groups, rows).

    The groups are each kind of row in each host; each kind as a whole; and the rows of each
    parameter that is not a host's distance or noise. The Hubble flow is kept apart from the rest.
    """
    table = likelihood.ladder.rows
    kinds = pd.factorize(table["kind"])[0][rows]
    hosts = pd.factorize(table["host"])[0][rows]
    has_no_host = (table["host"] == "").to_numpy()[rows]
    hosts[has_no_host] = (
        hosts.max() + 1 + _label_sparsity_patterns(design[np.flatnonzero(has_no_host)])
    )
    in_flow = abs(design[:, get_column_indices(likelihood.parameters, Role.H0)]).sum(axis=1) > 0
    # A single supernova of the flow determines no parameter.
    by_host = np.where(in_flow, -1, hosts * (kinds.max() + 1) + kinds)
    local_indices = get_column_indices(likelihood.parameters, Role.DISTANCE, Role.FACTOR)
    shared_columns = design[:, np.setdiff1d(np.arange(design.shape[1]), local_indices)].T
    by_parameter = [shared_columns.multiply(mask) for mask in (in_flow, ~in_flow)]
    groups = [
        _build_membership_matrix(by_host),
        _build_membership_matrix(2 * kinds + in_flow),
        *by_parameter,
    ]
    return sparse.vstack(groups, format="csr")


def _label_sparsity_patterns(design: sparse.csr_array) -> Integers:
    """Return a label that is equal for rows that depend on the same parameters."""
    keys = np.random.default_rng(0).integers(2**48, size=design.shape[1])
    return pd.factorize((design != 0) @ keys)[0]


def _build_membership_matrix(labels: Integers) -> sparse.csr_array:
    """Return the indicator matrix of every label but -1, (distinct labels, rows)."""
    rows = np.flatnonzero(labels >= 0)
    names, groups = np.unique(labels[rows], return_inverse=True)
    return sparse.csr_array((np.ones(len(rows)), (groups, rows)), (len(names), len(labels)))


def _propose_group_shifts(group_weights: sparse.csr_array, z_scores: Floats) -> _GroupShifts:
    """Return the shifts that would fit a few typical outliers on each side of each group."""
    entries = group_weights.tocoo()
    is_outlier = np.abs(z_scores[entries.col]) > _OUTLIER_Z_THRESHOLD
    shifts = z_scores[entries.col[is_outlier]] / entries.data[is_outlier]
    groups = entries.row[is_outlier]
    sides = 2 * groups + (shifts > 0)
    order = np.lexsort((shifts, sides))
    _, starts, counts = np.unique(sides[order], return_index=True, return_counts=True)
    selected = order[
        np.unique(starts[:, None] + (counts[:, None] * _OUTLIER_QUANTILES).astype(int))
    ]
    return _GroupShifts(groups[selected], shifts[selected])


def _select_group_shifts(
    group_weights: sparse.csr_array, z_scores: Floats, power: float, degrees_of_freedom: float
) -> _GroupShifts:
    """Return the trials at which a group's likelihood is high, and higher than halfway there."""
    trials = _propose_group_shifts(group_weights, z_scores)
    trial_weights = group_weights[trials.groups]
    steps = trial_weights.data * trials.shifts.repeat(np.diff(trial_weights.indptr))
    initial_z_scores = z_scores[trial_weights.indices]

    def compute_log_likelihoods(fraction: float) -> Floats:
        losses = np.log1p((initial_z_scores - fraction * steps) ** 2 / degrees_of_freedom)
        return -power * np.add.reduceat(losses, trial_weights.indptr[:-1])

    shifted = compute_log_likelihoods(1.0)
    is_promising = (shifted > compute_log_likelihoods(0.0) - _MAX_LOG_LIKELIHOOD_LOSS) & (
        shifted > compute_log_likelihoods(0.5)
    )
    return _GroupShifts(trials.groups[is_promising], trials.shifts[is_promising])
