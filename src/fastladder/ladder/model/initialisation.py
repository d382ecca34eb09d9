"""The initial estimate of a posterior that has no closed form: a normal approximation."""

import numpy as np
import pandas as pd
from scipy import sparse

from fastladder.errors import InputError
from fastladder.inference.density import LogDensity
from fastladder.inference.optimisation import Laplace
from fastladder.inference.priors import Prior
from fastladder.ladder.data.schema import Role, get_column_indices
from fastladder.ladder.model.likelihood import Likelihood
from fastladder.ladder.model.scale_setting import find_term_scale
from fastladder.linalg.normal_equations import NormalEquations, Solution
from fastladder.validation import Floats, Integers

_MIN_INITIAL_SCATTER = 0.05
_INITIAL_POPULATION_SD = 0.1
_MEDIAN_CHI2 = 0.455
_INITIAL_SD_BY_ROLE = {Role.SCATTER: 0.3, Role.SELECTION_SPREAD: 0.1}
_MAX_IRLS_ITERATIONS = 100
_IRLS_TOLERANCE_SD = 0.3  # standard deviations
_TEST_POINT_COUNT, _TEST_POINT_JITTER = 32, 0.01
_HESSIAN_STEP_SD = 1e-4  # for the terms' Hessian, in a parameter's conditional errors


def make_initial_point(likelihood: Likelihood, prior: Prior) -> Floats:
    """Return the ladder's reference point with the components' initial values, (ndim,)."""
    ladder, initial_values = likelihood.ladder, likelihood.contribution.initial_values
    point = np.zeros(len(likelihood.parameter_map.parameters))
    point[: len(ladder.names)] = ladder.reference_point
    theta = point[likelihood.parameter_map.free_indices]
    theta[get_column_indices(likelihood.parameters, Role.SELECTION_SPREAD)] = _INITIAL_POPULATION_SD
    for index in likelihood.layout.component_indices:
        lower, upper = prior.lower[index], prior.upper[index]
        centre = prior.mean[index] if prior.precision[index] else (lower + upper) / 2
        requested = initial_values.get(likelihood.names[index], centre)
        theta[index] = requested if lower < requested < upper else centre
    return theta


def validate_user_functions(likelihood: Likelihood, prior: Prior, initial_point: Floats) -> None:
    """Raise if a user's function fails near ``initial_point``, or within the new priors."""
    if not likelihood.contribution.user_functions:
        return
    generator = np.random.default_rng(0)
    points = initial_point + _TEST_POINT_JITTER * generator.standard_normal(
        (_TEST_POINT_COUNT, len(initial_point))
    )
    for index in likelihood.layout.component_indices:
        if prior.precision[index]:
            points[:, index] = generator.normal(
                prior.mean[index], prior.precision[index] ** -0.5, _TEST_POINT_COUNT
            )
        else:
            points[:, index] = generator.uniform(
                prior.lower[index], prior.upper[index], _TEST_POINT_COUNT
            )
    parameter_map = likelihood.parameter_map
    values = pd.DataFrame(
        parameter_map.to_linear_coefficients(np.vstack([initial_point, points])),
        columns=parameter_map.linear_names,
    )
    for function in likelihood.contribution.user_functions:
        function.validate_at(values[list(function.user_function.parameters)].to_numpy())


def estimate_log_scatters(likelihood: Likelihood, theta: Floats) -> dict[int, float]:
    """Return log10 scatters by index in theta: the median of squared residual less variance."""
    indices = get_column_indices(likelihood.parameters, Role.SCATTER).tolist()
    if not indices:
        return {}
    noise = likelihood.noise
    residuals = likelihood.ladder.y - likelihood.system.design @ likelihood.coefficients(theta)
    excess = pd.Series(residuals**2 / _MEDIAN_CHI2 - noise.conditional.variances)
    medians = excess.groupby(noise.scatter_indices).median().loc[0:].to_numpy()
    log_scatters = np.log10(medians.clip(_MIN_INITIAL_SCATTER**2)) / 2
    by_name = dict(zip(noise.scatter_names, log_scatters.tolist(), strict=True))
    return {index: by_name[likelihood.names[index]] for index in indices}


def _linearise_model(likelihood: Likelihood, theta: Floats) -> tuple[sparse.csr_array, Floats]:
    """Return the design and data of the linear model that matches this one at theta."""
    design, y = likelihood.system.design, likelihood.ladder.y
    if likelihood.parameter_map.is_identity:
        return design, y
    is_varied = np.ones(len(theta))
    is_varied[get_column_indices(likelihood.parameters, Role.SELECTION_SPREAD)] = 0.0
    jacobian = (
        design @ (likelihood.compute_jacobian(theta) @ sparse.diags_array(is_varied))
    ).tocsr()
    return jacobian, y - design @ likelihood.coefficients(theta) + jacobian @ theta


def _add_terms_to_equations(equations: NormalEquations, terms: LogDensity) -> NormalEquations:
    """Return ``equations`` with the terms' gradient and the concave part of their Hessian."""
    gradient = terms.evaluate_with_gradient(equations.centre)[1]
    steps = _HESSIAN_STEP_SD / np.sqrt(equations.matrix.diagonal().clip(1.0))
    gradient_changes = gradient - terms.evaluate_with_gradient(equations.centre + np.diag(steps))[1]
    indices = np.flatnonzero(gradient_changes.any(axis=0))
    block = np.ix_(indices, indices)
    precision = (gradient_changes / steps[:, None])[block]
    eigenvalues, eigenvectors = np.linalg.eigh((precision + precision.T) / 2)
    equations.matrix[block] += eigenvectors * eigenvalues.clip(0) @ eigenvectors.T
    return equations._replace(information_vector=equations.information_vector + gradient)


def _condition_mean(solution: Solution, fixed_indices: Integers, theta: Floats) -> Solution:
    """Return ``solution`` with its mean conditioned on ``theta[fixed_indices]``."""
    if not len(fixed_indices):
        return solution
    covariance_sqrt = solution.covariance_sqrt
    whitened_step = np.linalg.lstsq(
        covariance_sqrt[fixed_indices], (theta - solution.mean)[fixed_indices]
    )[0]
    return Solution(solution.mean + covariance_sqrt @ whitened_step, covariance_sqrt)


def run_irls(likelihood: Likelihood, prior: Prior, theta: Floats) -> Solution:
    """Run iteratively reweighted least squares from ``theta``, which is robust to outliers.

    The scatters, a population's sd and the components' parameters keep their values, and so does a
    scale that only the terms set: the search for the mode, which checks its steps, moves those.
    """
    system, noise, component_indices = (
        likelihood.system,
        likelihood.noise,
        likelihood.layout.component_indices,
    )
    theta = theta.copy()
    if not np.isfinite(likelihood.coefficients(theta)).all():
        description = ", ".join(
            f"{likelihood.names[index]} = {theta[index]:g}" for index in component_indices
        )
        raise InputError(
            f"A Shift is not finite where the fit starts ({description or 'the ladder'})."
        )
    for index, log_scatter in estimate_log_scatters(likelihood, theta).items():
        theta[index] = np.clip(log_scatter, prior.lower[index], prior.upper[index])
    added_precisions = np.array(
        [
            _INITIAL_SD_BY_ROLE.get(parameter.role, np.inf) ** -2
            for parameter in likelihood.parameters
        ]
    )
    added_precisions[component_indices] = 12 / (prior.upper - prior.lower)[component_indices] ** 2
    terms = None
    if likelihood.contribution.terms or likelihood.contribution.linear_coefficients:
        terms = LogDensity(len(theta), likelihood.transform_terms([]))

    variances = system.compute_independent_variances(likelihood.coefficients(theta))
    inflation = np.ones(len(variances))

    def build_equations(centre: Floats) -> NormalEquations:
        added_variances = variances * inflation - noise.conditional.variances
        covariance = noise.conditional.add_diagonal(
            np.where(noise.non_gaussian_mask, added_variances, 0.0)
        )
        equations = NormalEquations.build(*_linearise_model(likelihood, centre), covariance, centre)
        equations.matrix[np.diag_indices(len(centre))] += added_precisions
        return equations

    fixed_indices, scale = component_indices, None
    if terms and likelihood.contribution.terms:
        scale = find_term_scale(likelihood, prior, build_equations(theta), terms)
    if scale:
        theta, fixed_indices = scale.point, np.r_[component_indices, scale.pivot_indices]
    for _ in range(_MAX_IRLS_ITERATIONS):
        equations = build_equations(theta)
        if scale:
            equations.matrix[:] += scale.precision
        if terms:
            equations = _add_terms_to_equations(equations, terms)
        solution = _condition_mean(
            equations.solve(prior.as_normal(), likelihood.names), fixed_indices, theta
        )
        residuals = likelihood.ladder.y - system.design @ likelihood.coefficients(solution.mean)
        if not np.isfinite(residuals).all():  # the step left a nonlinear mean's domain
            return Solution(theta, solution.covariance_sqrt)
        steps_sd = np.abs(solution.mean - theta) / solution.sd
        theta = solution.mean
        if not noise.robust.any() or (inflation.max() > 1 and steps_sd.max() < _IRLS_TOLERANCE_SD):
            break
        # 3 / (5 + chi^2) has the hyper-parameter's expected weight at both extremes.
        inflation[noise.robust] = (5 + (residuals**2 / variances)[noise.robust]) / 3
    return solution


def estimate_hierarchical_mode(
    likelihood: Likelihood, prior: Prior, initial_estimate: Laplace
) -> Laplace:
    """Return an initial estimate of a hierarchical model's mode, with tau at its upper bound.

    With the hosts' terms fixed, a larger tau shrinks their deviations and raises the density. So
    the mode lies at the end of a curved ridge, far from most of the mass.
    """
    theta = initial_estimate.point.copy()
    tau_indices = get_column_indices(likelihood.parameters, Role.SELECTION_SPREAD)
    theta[tau_indices] = prior.upper[tau_indices]
    solution = run_irls(likelihood, prior, theta)
    return Laplace(solution.mean.clip(*prior.bounds.T), solution.covariance)
