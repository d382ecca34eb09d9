"""The priors of the standardised candle method, and the initial estimate of its mode."""

import math
from collections.abc import Mapping

import numpy as np

from fastladder.distances import LOG_H0_PER_MAGNITUDE
from fastladder.errors import InputError, require_choice
from fastladder.execution.threads import serial_blas
from fastladder.inference.optimisation import Laplace
from fastladder.inference.priors import Prior, Truncated, convert_h0_range
from fastladder.options.priors import Normal, Range
from fastladder.options.type2 import DEPTH_LIMITS, ROLL_OFF_LIMITS
from fastladder.type2.likelihood import Group, Likelihood
from fastladder.type2.parameters import COEFFICIENT_ROLES, OBSERVABLES, Role

type _PriorSpec = Range | Normal | Truncated

_MAX_MEAN_VELOCITY_RATIO = 1.4  # times the mean observed velocity
# The populations have wide limits because some samplers need finite ones.
_DEFAULT_PRIORS: Mapping[Role, _PriorSpec] = frozendict(
    {
        Role.ABSOLUTE_MAGNITUDE: Range(-30, 0),
        Role.INTERCEPT: Range(-30, 10),
        Role.H0: Range(0, 5 * math.log10(200)),
        **dict.fromkeys(COEFFICIENT_ROLES, Range(-20, 20)),
        Role.SCATTER: Range(-3, 0),
        Role.VELOCITY_MEAN: Truncated(0.75, 0.15, 0, 100, is_cauchy=True),
        Role.COLOUR_MEAN: Truncated(0, 0.5, -100, 100, is_cauchy=True),
        Role.AE_MEAN: Truncated(0.5, 0.5, 0, 100, is_cauchy=True),
        Role.VELOCITY_WIDTH: Truncated(0, 0.15, 0, 1.5),
        Role.COLOUR_WIDTH: Truncated(0, 0.5, 0, 5),
        Role.AE_WIDTH: Truncated(0, 0.5, 0, 5),
        Role.OUTLIERS: Range(-5, -0.2),
        Role.HOST_OFFSET: Normal(0, 1),
    }
)


def build_prior(likelihood: Likelihood, user_priors: Mapping[str, Normal | Range]) -> Prior:
    """Return the prior: ``user_priors`` where given, else the default for each role."""
    group_priors = _build_group_priors(likelihood)
    specs = {
        name: group_priors.get(name) or _DEFAULT_PRIORS[role]
        for name, role in likelihood.roles.items()
    }
    h0 = Role.H0.value
    for name, spec in (_build_mean_velocity_prior(likelihood) | dict(user_priors)).items():
        if name == "H0" and h0 in specs:
            name, spec = h0, convert_h0_range(spec)
        require_choice("parameter in priors", name, specs)
        specs[name] = _resolve_user_prior(name, spec, specs[name])
    prior = Prior.from_priors(list(specs.values()))
    if isinstance(specs.get(h0), Range) and not likelihood.sample.standardised:
        prior.log_density_slope[likelihood.index[h0]] = LOG_H0_PER_MAGNITUDE  # flat in H0 itself
    return prior


def _build_group_priors(likelihood: Likelihood) -> dict[str, _PriorSpec]:
    """Return the priors that follow from each survey's nominal limit and each common error."""
    priors: dict[str, _PriorSpec] = {}
    for _, names, limit, common_error in likelihood.groups:
        if limit:
            priors[names[Role.DEPTH]] = Truncated(limit.depth, 0.5, *DEPTH_LIMITS)
            priors[names[Role.ROLL_OFF]] = Truncated(limit.roll_off, 0.25, *ROLL_OFF_LIMITS)
        if common_error:
            priors[names[Role.MODULUS_BIAS]] = Normal(0, common_error)
    return priors


def _build_mean_velocity_prior(likelihood: Likelihood) -> dict[str, Normal | Range]:
    """Return a range that keeps the population's mean velocity near the observed ones.

    The detection probability is linearised about that mean. Far above the data it is much too
    small, which in small samples creates a spurious mode, often the highest.
    """
    if not (likelihood.options.selection and "velocity" in likelihood.options.terms):
        return {}
    observed = likelihood.columns.v
    mean_velocity = max(observed.mean(), observed[~likelihood.sample.calibrator].mean())
    return {Role.VELOCITY_MEAN.value: Range(0, _MAX_MEAN_VELOCITY_RATIO * mean_velocity)}


def _resolve_user_prior(name: str, user_prior: object, default: _PriorSpec) -> _PriorSpec:
    """Validate ``user_prior``. A truncated ``default`` has physical limits, which are kept."""
    if not isinstance(user_prior, Normal | Range):
        raise InputError(f"The prior of {name} must be a Normal or a Range, not {user_prior!r}.")
    if not isinstance(default, Truncated):
        return user_prior
    values = (
        [user_prior.mean] if isinstance(user_prior, Normal) else [user_prior.low, user_prior.high]
    )
    if min(values) < default.low or max(values) > default.high:
        raise InputError(f"The prior of {name} must lie within {default.low} to {default.high}.")
    if isinstance(user_prior, Normal):
        return Truncated(user_prior.mean, user_prior.sd, default.low, default.high)
    return default._replace(low=user_prior.low, high=user_prior.high)


_INITIAL_SCATTER = 0.25


@serial_blas
def fit_linear_parameters(likelihood: Likelihood, prior: Prior) -> Laplace:
    """Fit the linear parameters under their priors; exact for standardised magnitudes."""
    columns = likelihood.columns
    variance = columns.variance
    precision = prior.precision
    centre = np.where(precision > 0, prior.mean, np.nan_to_num(prior.bounds).mean(axis=1))
    if not likelihood.sample.standardised:
        variance = variance + _INITIAL_SCATTER**2
        # Each range, as a normal of its variance, regularises a fit with few supernovae.
        precision = precision + 12 / (prior.upper - prior.lower) ** 2
    weights = 1 / variance
    design = likelihood.build_design_matrix()
    covariance = np.linalg.inv(design.T * weights @ design + np.diag(precision))
    information_vector = (
        design.T @ (weights * (columns.magnitude - columns.distance)) + precision * centre
    )
    return Laplace(covariance @ information_vector, covariance)


def _estimate_nonlinear_parameters(
    likelihood: Likelihood, group: Group
) -> dict[Role, tuple[float, float]]:
    """Return an initial value and error for each nonlinear parameter of ``group``, by role."""
    calibrator = likelihood.sample.calibrator
    rows = np.flatnonzero(calibrator == calibrator[group.rows[0]])  # a group may have one row
    sqrt_count = math.sqrt(len(rows))
    estimates = {
        Role.SCATTER: (math.log10(_INITIAL_SCATTER), 0.5 / sqrt_count),
        Role.OUTLIERS: (-2.0, 1.0),
    }
    if group.limit:
        estimates[Role.DEPTH] = group.limit.depth, 0.3
        estimates[Role.ROLL_OFF] = group.limit.roll_off, 0.15
    for term, observable in OBSERVABLES.items():
        values, _ = likelihood.get_observations(term)
        width = max(values[rows].std(), 0.03)
        estimates[observable.mean] = max(values[rows].mean(), 0.01), width / sqrt_count
        estimates[observable.width] = width, width / sqrt_count
    return estimates


def compute_initial_estimate(likelihood: Likelihood, prior: Prior) -> Laplace:
    """Return an approximate mode and covariance, from which the optimiser starts."""
    point, covariance = fit_linear_parameters(likelihood, prior)
    for group in reversed(likelihood.groups):  # the Hubble flow sets shared parameters
        for role, (value, error) in _estimate_nonlinear_parameters(likelihood, group).items():
            if role in group.names:
                k = likelihood.index[group.names[role]]
                point[k] = value
                covariance[k, k] = error**2
    return Laplace(point, covariance)
