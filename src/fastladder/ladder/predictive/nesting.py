"""Check that one model contains another as a special case, and locate that case in its theta."""

from typing import NoReturn

import numpy as np
from scipy import sparse

from fastladder.errors import InputError
from fastladder.inference.user_terms import Term
from fastladder.ladder.data.schema import Role
from fastladder.ladder.model.mock_inputs import get_mean_columns
from fastladder.ladder.model.mode_finder import get_initial_estimate
from fastladder.ladder.model.model import Model
from fastladder.validation import Floats, Integers

_EQUALITY_RTOL = 1e-9
_MATCH_CHI2_TOLERANCE = 1e-8  # chi-square between two means at which the search for a match ends
_MAX_NESTED_CHI2 = 0.5  # chi-square below which the data cannot distinguish two means
_MAX_GAUSS_NEWTON_STEPS = 30
_DAMPING = 1e-10  # relative to each parameter's information
_PROBE_STEP_SD = 5.0
_MIN_INFORMATION_RATIO = 1e-3  # relative to the mode: below it, a parameter is unidentified
_STARTS_PER_PARAMETER = 12  # for each unidentified parameter, up to three
_PRIOR_HALF_WIDTH_SD = 2.5  # the range of starting points under a normal prior
# The alternative may represent these through its noise or its per-host terms.
_IMPLICIT_ROLES = (Role.FACTOR, Role.SCATTER, Role.SELECTION_SPREAD)
_VELOCITY_ROLES = (Role.VELOCITY_DISPERSION, Role.BULK_FLOW)
_MATCHING_OPTIONS = ("distance_prior", "h0_prior", "milky_way")


def _raise_not_nested(reason: str) -> NoReturn:
    raise InputError(
        f"`model` must contain `against` as a special case, but {reason}. "
        "fastladder.compare ranks models that are not nested."
    )


def require_same_rows(model: Model, null_model: Model) -> None:
    """Raise ``InputError`` unless both models have equal data, covariance and robust rows.

    The intrinsic scatters must also be equal, except for those that only ``model`` fits.
    """
    for option in sorted({*model.sample_options, *null_model.sample_options}):
        if model.sample_options.get(option) != null_model.sample_options.get(option):
            raise InputError(
                f"Both models need the same {option}: mocks keep these hosts, so they cannot test "
                "how hosts were chosen. fastladder.studies.host_recovery draws new hosts."
            )
    for option in _MATCHING_OPTIONS:
        value = getattr(model.resolved_options, option)
        null_value = getattr(null_model.resolved_options, option)
        if value != null_value:
            _raise_not_nested(f"their {option} differs: {value!r} and {null_value!r}")
    ladder, null_ladder = model.ladder, null_model.ladder
    probe = np.cos(np.arange(len(ladder.y)))
    if not (
        len(ladder.y) == len(null_ladder.y)
        and _is_close(ladder.y, null_ladder.y)
        and _is_close(ladder.covariance.solve(probe), null_ladder.covariance.solve(probe))
    ):
        raise InputError(
            "`model` and `against` must be of the same rows, with the same data and covariance. "
            f"These differ; they have {len(ladder.y):,} and {len(null_ladder.y):,} rows."
        )
    noise, null_noise = model.likelihood.noise, null_model.likelihood.noise
    if (noise.robust != null_noise.robust).any():
        _raise_not_nested(
            f"their robust rows differ: {noise.robust.sum():,} and {null_noise.robust.sum():,}"
        )
    if noise.distribution != null_noise.distribution:
        _raise_not_nested(
            f"their noise distributions differ: {noise.distribution} and {null_noise.distribution}"
        )
    fixed_mask = noise.scatter_indices < 0
    variances, null_variances = noise.marginal.variances, null_noise.marginal.variances
    if (
        not _is_close(variances[fixed_mask], null_variances[fixed_mask])
        or (null_noise.scatter_indices[fixed_mask] >= 0).any()
    ):
        _raise_not_nested("it fixes the intrinsic scatter at other values")


def _is_close(reference: Floats, values: Floats) -> bool:
    tolerance = _EQUALITY_RTOL * np.abs(reference).max(initial=0.0)
    return bool(np.allclose(reference, values, rtol=0.0, atol=tolerance))


def require_nested(model: Model, null_model: Model) -> None:
    """Raise ``InputError`` unless ``model`` reproduces every mean of ``null_model``, and differs.

    A prior or a ``Term`` only constrains a model, so either may have one that the other lacks.
    """
    likelihood, null_likelihood = model.likelihood, null_model.likelihood
    for name, role, _ in likelihood.all_parameters:
        if role in _VELOCITY_ROLES and (
            likelihood.fixed.get(name) != null_likelihood.fixed.get(name)
            or likelihood.priors.get(name) != null_likelihood.priors.get(name)
        ):
            raise InputError(f"Mocks hold the hosts' redshifts as observed, so cannot test {name}.")
    point, covariance = null_model.laplace
    affects_mean = abs(compute_mean_jacobian(null_model, point)).sum(axis=0) > 0
    for index, (name, role, _) in enumerate(null_model.parameters):
        if name in model.names or role in _IMPLICIT_ROLES:
            continue
        step = _PROBE_STEP_SD * covariance[index] / np.sqrt(covariance[index, index])
        probe = np.clip(point + step, *null_model.bounds.T)
        if not affects_mean[index] or _match_mean(model, null_model, probe)[1] > _MAX_NESTED_CHI2:
            _raise_not_nested(
                f"it cannot represent the parameter {name!r}. Pass the larger model as `model`"
            )
    if _match_mean(model, null_model, point)[1] > _MAX_NESTED_CHI2:
        _raise_not_nested("no parameters within its priors give the best fit of `against`")
    added_count = _count_free_parameters(model) - _count_free_parameters(null_model)
    if added_count < 0:
        _raise_not_nested("it has fewer parameters. Pass the larger model as `model`")
    if added_count == 0 and _get_constraints(model) == _get_constraints(null_model):
        _raise_not_nested("it adds no parameter, prior or term")


def _count_free_parameters(model: Model) -> int:
    return sum(parameter.role is not Role.FACTOR for parameter in model.parameters)


def _get_constraints(model: Model) -> tuple[object, ...]:
    """Return comparable descriptions of the priors and the added log-densities."""
    contribution = model.likelihood.contribution
    user_terms = [
        function.describe()
        for function in contribution.user_functions
        if isinstance(function.user_function, Term)
    ]
    term_names = [term.names for term in contribution.terms]
    return model.likelihood.priors, term_names, contribution.linear_coefficients, user_terms


def copy_covariance_split(model: Model, source: Model) -> Model:
    """Return ``model`` with the split of a dense covariance that ``source`` has before clipping.

    Maximum log-posteriors are comparable only under the same split.
    """
    noise = source.unclipped.likelihood.noise
    if not (noise.splits and model.unclipped.likelihood.noise.splits):
        return model
    # Unlike ``Model.with_shared_split``, this keeps the distance prior's offset for the mocks.
    return model.variant(noise.attach_cached_split(model.input_ladder, any_design=True))


def get_shared_indices(model: Model, null_model: Model) -> tuple[Integers, Integers]:
    """Return the indices of the common parameters in the theta of each model."""
    null_index_by_name = {name: index for index, name in enumerate(null_model.names)}
    pairs = [
        (index, null_index_by_name[name])
        for index, name in enumerate(model.names)
        if name in null_index_by_name
    ]
    indices, null_indices = np.array(pairs, dtype=np.int64).reshape(-1, 2).T
    return indices, null_indices


def find_null_point(model: Model, null_model: Model) -> Floats:
    """Return the theta of ``model`` that reproduces the best fit of ``null_model``."""
    return _match_mean(model, null_model, null_model.laplace.point)[0]


def compute_mean_jacobian(model: Model, theta: Floats) -> sparse.csr_array:
    """Return the derivative of the rows' mean at ``theta``, shape (rows, ndim)."""
    likelihood = model.likelihood
    columns = get_mean_columns(likelihood)
    return likelihood.system.design[:, columns] @ likelihood.compute_jacobian(theta)[columns]


def _initialise_match(model: Model, null_model: Model, null_theta: Floats) -> Floats:
    """Start added parameters where most have no effect: at zero, or at the null's fixed value."""
    lower, upper = model.bounds.T
    estimate = get_initial_estimate(model).point
    fixed = null_model.likelihood.fixed
    indices, null_indices = get_shared_indices(model, null_model)
    for theta in np.where((lower < 0) & (upper > 0), 0.0, estimate), estimate.copy():
        theta[:] = [fixed.get(name, value) for name, value in zip(model.names, theta, strict=True)]
        theta[indices] = null_theta[null_indices]
        theta = theta.clip(lower, upper)
        if np.isfinite(model.likelihood.predict_mean(theta)).all():
            break
    return theta


def _match_mean(model: Model, null_model: Model, null_theta: Floats) -> tuple[Floats, float]:
    """Return the theta whose mean is nearest to that of ``null_theta``, and their chi-square.

    The search is by Gauss-Newton steps with backtracking.
    """
    target = null_model.likelihood.predict_mean(null_theta)
    covariance = model.likelihood.noise.marginal

    def compute_chi2(theta: Floats) -> tuple[float, Floats]:
        residuals = target - model.likelihood.predict_mean(theta)
        if not np.isfinite(residuals).all():
            return np.inf, residuals
        weighted = covariance.solve(residuals)
        return float(residuals @ weighted), weighted

    theta = _initialise_match(model, null_model, null_theta)
    chi2, weighted = compute_chi2(theta)
    for _ in range(_MAX_GAUSS_NEWTON_STEPS):
        if not _MATCH_CHI2_TOLERANCE < chi2 < np.inf:
            break
        jacobian = compute_mean_jacobian(model, theta).tocsr()
        matrix = covariance.compute_gram(jacobian)
        damping = np.where(matrix.diagonal() > 0, _DAMPING * matrix.diagonal(), 1.0)
        step = np.linalg.solve(matrix + np.diag(damping), weighted @ jacobian)
        for length in 0.5 ** np.arange(12):
            trial = np.clip(theta + length * step, *model.bounds.T)
            trial_chi2, trial_weighted = compute_chi2(trial)
            if trial_chi2 < chi2 - _MATCH_CHI2_TOLERANCE:
                break
        else:
            break
        theta, chi2, weighted = trial, trial_chi2, trial_weighted
    return theta, chi2


def make_starting_points(model: Model, null_point: Floats) -> Floats:
    """Return copies of ``null_point`` that cover the priors of its unidentified parameters.

    The location of a step is unidentified while its height is zero, and noise then has a mode at
    every location. One search from the observed location would favour the observed data.

    Returns
    -------
    numpy.ndarray
        Shape (starts, ndim).
    """
    weights = 1 / model.ladder.covariance.variances
    null_information, mode_information = (
        weights @ compute_mean_jacobian(model, theta).power(2)
        for theta in (null_point, model.laplace.point)
    )
    unidentified = np.flatnonzero(null_information < _MIN_INFORMATION_RATIO * mode_information)
    if not len(unidentified):
        return null_point[None]
    count = _STARTS_PER_PARAMETER * min(len(unidentified), 3)
    # A lattice that is uniform in the first parameter, with irrational strides in the others.
    strides = np.r_[1 / count, np.cbrt(2 + np.arange(len(unidentified) - 1) * np.pi)]
    unit_points = np.outer(np.arange(count) + 0.5, strides) % 1
    lower, upper = model.bounds[unidentified].T
    has_normal_prior = np.isinf(lower)
    prior_mean = model.prior.mean[unidentified][has_normal_prior]
    prior_precision = model.prior.precision[unidentified][has_normal_prior]
    half_width = _PRIOR_HALF_WIDTH_SD / np.sqrt(prior_precision)
    lower[has_normal_prior] = prior_mean - half_width
    upper[has_normal_prior] = prior_mean + half_width
    points = np.tile(null_point, (count, 1))
    points[:, unidentified] = lower + (upper - lower) * unit_points
    return points
