"""Derive the inputs of the mock generator from a model: true parameters and residual quantiles."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from fastladder.distances import LOG_H0_PER_MAGNITUDE
from fastladder.errors import InputError, format_names, require_choice
from fastladder.inference.closed_form import ClosedForm
from fastladder.inference.fit import Fit
from fastladder.inference.optimisation import Laplace
from fastladder.inference.target import Target
from fastladder.ladder.data.schema import Role
from fastladder.ladder.model.likelihood import Likelihood
from fastladder.validation import Floats, Integers, as_floats, require_finite
from fastladder_kernels.simulation.mocks import Z_SCORE_STEP

_MIN_RESIDUAL_COUNT = 30  # normal quantiles pad a smaller sample to this size
_MAX_LEVERAGE = 0.5  # above it, a residual reflects the fit more than the noise
_HALF_NORMAL_MEDIAN = 0.6745  # the median absolute value of a standard normal variable
_MAX_Z_SCORE = 6.0
_ROW_BATCH_SIZE = 4096


class TrueParameters(NamedTuple):
    """The mocks' coefficients: a row of ``table`` plus ``covariance_sqrt`` times N(0, I)."""

    table: Floats
    covariance_sqrt: Floats = np.empty((0, 0))


def get_mean_columns(likelihood: Likelihood) -> Integers:
    """Return the indices of the system's columns without the shared factors, which are noise."""
    system = likelihood.system
    return np.delete(np.arange(system.design.shape[1]), system.factor_slice)


def get_true_parameter_names(likelihood: Likelihood) -> list[str]:
    """Return the names of the leading ``get_mean_columns``. Non-linear means follow, unnamed."""
    names = list(likelihood.parameter_map.linear_names)
    del names[likelihood.system.factor_slice]
    return names


def get_posterior_true_parameters(fit: Fit, likelihood: Likelihood) -> TrueParameters:
    """Return the posterior of ``fit``: exactly if it is normal, and otherwise as its draws."""
    columns = get_mean_columns(likelihood)
    solution = fit.solution
    if not (isinstance(solution, ClosedForm) and len(solution.weights) == 1):
        theta = fit.draws[list(fit.model.names)].to_numpy()
        return TrueParameters(likelihood.coefficients(theta)[:, columns])
    covariance_sqrt = np.zeros((len(columns), len(columns)))
    covariance_sqrt[:, : fit.model.ndim] = (
        likelihood.compute_jacobian(solution.means[0])[columns] @ solution.covariance_sqrt
    )
    return TrueParameters(likelihood.coefficients(solution.means)[:, columns], covariance_sqrt)


def resolve_true_parameters(
    model: Target, likelihood: Likelihood, truth: Mapping[str, float] | None
) -> TrueParameters:
    """Return the one coefficient vector that ``truth`` specifies, as documented in ``Mocks``."""
    names = get_true_parameter_names(likelihood)
    values = (
        _get_simulated_truth(likelihood)
        if truth is None
        else _validate_supplied_truth(model, likelihood, truth, names)
    )
    is_complete = values.keys() >= set(names)
    theta = np.zeros(model.ndim) if is_complete else model.laplace.point.copy()
    for index, name in enumerate(model.names):
        theta[index] = values.get(name, theta[index])
    coefficients = likelihood.coefficients(theta)[get_mean_columns(likelihood)]
    for name in values.keys() & likelihood.selection_names:  # not in a hierarchical theta
        coefficients[names.index(name)] = values[name]
    if not np.isfinite(coefficients).all():
        raise InputError("The model's mean is not finite at this `truth`.")
    return TrueParameters(coefficients[None])


def _get_simulated_truth(likelihood: Likelihood) -> dict[str, Any]:
    """Return a simulated ladder's truth, with its one selection term repeated for each host."""
    values = dict(likelihood.ladder.truth or {})
    if not values:
        return values
    return dict.fromkeys(likelihood.selection_names, values.get("s", 0.0)) | values


def _validate_supplied_truth(
    model: Target, likelihood: Likelihood, truth: Mapping[str, float], names: list[str]
) -> dict[str, Any]:
    values = dict(truth)
    for name, value in values.items():
        require_choice("parameter in truth", name, {*names, *model.names, "H0"})
        require_finite(f"The truth's {name}", np.atleast_1d(as_floats("truth", value)))
    if "H0" in values and (h0 := find_h0_name(likelihood)):
        if values["H0"] <= 0:
            raise InputError(f"The truth's H0 must be positive, not {values['H0']}.")
        log_h0 = math.log(values["H0"]) / LOG_H0_PER_MAGNITUDE
        if abs(values.setdefault(h0, log_h0) - log_h0) > 1e-9:
            raise InputError(f"The truth's H0 and {h0} disagree. Pass only one of them in `truth`.")
    fixed = likelihood.fixed
    if conflicting_names := [
        name for name in fixed if abs(values.get(name, fixed[name]) - fixed[name]) > 1e-9
    ]:
        raise InputError(
            f"The model fixes {format_names(conflicting_names)} at a value other than that in "
            "`truth`. Make the mocks from a model in which it is free."
        )
    if values.keys() >= set(names) - {*likelihood.selection_names, *fixed}:
        return dict.fromkeys(likelihood.selection_names, 0.0) | values
    return values


def find_h0_name(likelihood: Likelihood) -> str | None:
    """Return the name of 5 log10 H0, free or fixed, or None if the model has no H0."""
    return next((name for name, role, _ in likelihood.all_parameters if role is Role.H0), None)


def compute_standardised_residuals(likelihood: Likelihood, laplace: Laplace) -> Floats:
    """Return r / (sigma sqrt(1 - h)) for each robust object, at the mode and given the factors.

    An object is a row of ``heavy_tail_mask``: a supernova counts once, as its mean.

    The leverage h is the fraction of a row's variance that the fit absorbs. A row with h above
    ``_MAX_LEVERAGE`` has NaN.
    """
    system, y = likelihood.system, likelihood.ladder.y
    transform = likelihood.noise.transform
    rows = np.flatnonzero(likelihood.noise.heavy_tail_mask)
    point = likelihood.coefficients(laplace.point)
    variances = system.compute_object_variances(point)[rows]
    residuals = transform.apply(y - system.design @ point)[rows]

    jacobian = transform.apply(system.design)[rows] @ likelihood.compute_jacobian(laplace.point)
    batches = (
        jacobian[start : start + _ROW_BATCH_SIZE] for start in range(0, len(rows), _ROW_BATCH_SIZE)
    )
    fitted_variances = np.concatenate(
        [batch.multiply(batch @ laplace.covariance).sum(axis=1) for batch in batches]
    )
    weights = (
        likelihood.noise.distribution.precision_at_mode * system.compute_weights(y, point)[rows]
    )
    leverage = weights * fitted_variances / variances
    return residuals / np.sqrt(variances * np.where(leverage < _MAX_LEVERAGE, 1 - leverage, np.nan))


def build_residual_tables(likelihood: Likelihood, laplace: Laplace) -> tuple[Floats, Floats]:
    """Return ``MockSpec.robust`` and ``MockSpec.noise_quantiles``, with a table per kind of row.

    Outliers among the Cepheids imply none among the anchors, so kinds share only their scale.
    """
    robust = likelihood.noise.heavy_tail_mask
    absolute_residuals = np.abs(compute_standardised_residuals(likelihood, laplace))
    valid_mask = ~np.isnan(absolute_residuals)
    scale = (
        np.median(absolute_residuals[valid_mask]) / _HALF_NORMAL_MEDIAN
        if valid_mask.sum() >= _MIN_RESIDUAL_COUNT
        else 1.0
    )
    codes, kinds = pd.factorize(likelihood.ladder.rows["kind"][robust])
    tables = [
        _tabulate_residual_quantiles(absolute_residuals[valid_mask & (codes == code)], scale)
        for code in range(len(kinds))
    ]
    table_numbers = np.zeros(len(robust))
    table_numbers[robust] = codes + 1
    return table_numbers, np.array(tables)


def _tabulate_residual_quantiles(absolute_residuals: Floats, scale: float) -> Floats:
    """Return quantiles on a grid of z. Normal quantiles of ``scale`` pad a small sample."""
    missing_count = max(_MIN_RESIDUAL_COUNT - len(absolute_residuals), 0)
    normal = scale * special.ndtri(
        0.5 + 0.5 * (np.arange(missing_count) + 0.5) / max(missing_count, 1)
    )
    sample = np.sort(np.r_[absolute_residuals, normal])
    z_scores = np.arange(Z_SCORE_STEP / 2, _MAX_Z_SCORE, Z_SCORE_STEP)
    probabilities = special.erf(z_scores / np.sqrt(2))
    return sample[(probabilities * len(sample)).astype(int)]
