"""The hierarchical selection model: s_host = s_mean + tau eta_host, with unit normal eta.

The prior is flat in s_mean and in tau^2. At each tau the model is linear, so a Gaussian ladder's
posterior is a mixture of normals over a grid of tau.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse, special

from fastladder.execution.threads import serial_blas
from fastladder.inference.adaptation import MIN_BOUND_DISTANCE_SD, Population, Reparameterisation
from fastladder.inference.closed_form import ClosedForm
from fastladder.inference.priors import Prior
from fastladder.ladder.data.schema import Parameter, Role, get_column_indices
from fastladder.linalg.normal_equations import NormalEquations, Solution
from fastladder.validation import Floats

_TAU_GRID_SIZE = 600
_REFERENCE_TAU = 0.1  # the tau at which the system is solved
_SOFTPLUS_SCALE = 1.0  # times tau's posterior mean; below it, NUTS moves in ln tau
_MIN_QUADRATIC_TERM_SD = 0.1  # in conditional standard deviations, for a unit of eta as tau doubles


def build_mixing_matrix(host_count: int, tau: float) -> Floats:
    """Return the matrix that maps (eta, s_mean) to the hosts' s, (hosts, hosts + 1)."""
    return np.column_stack([tau * np.eye(host_count), np.ones(host_count)])


def to_centred(theta: Floats, host_count: int) -> Floats:
    """Return theta with the hosts' s in place of (eta, s_mean, tau), along the last axis."""
    centred = theta[..., :-2].copy()
    centred[..., -host_count:] = theta[..., -2:-1] + theta[..., -1:] * centred[..., -host_count:]
    return centred


def compute_centring_jacobian(theta: Floats, host_count: int) -> sparse.csr_array:
    """Return the Jacobian of ``to_centred`` at one point, (ndim - 2, ndim)."""
    other_count = len(theta) - host_count - 2
    by_population = np.column_stack(
        [build_mixing_matrix(host_count, theta[-1]), theta[other_count:-2]]
    )
    return sparse.block_diag([sparse.eye_array(other_count), by_population], format="csr")


@serial_blas
def build_reparameterisation(
    parameters: Sequence[Parameter], initial: Solution, prior: Prior
) -> Reparameterisation:
    """Return coordinates in which the other parameters' distribution does not depend on tau.

    The data constrain ``tau eta``. So as tau grows, the conditional posterior of eta narrows, and a
    fixed step size diverges. Whitening at each tau removes that funnel: exactly for a Gaussian
    ladder, and otherwise to the accuracy of the normal approximation ``initial``.
    """
    tau_indices = get_column_indices(parameters, Role.SELECTION_SPREAD)
    if not len(tau_indices):  # tau is fixed
        return Reparameterisation(initial.mean)
    tau_index = int(tau_indices[0])
    reference_tau = initial.mean[tau_index]
    etas = get_column_indices(parameters, Role.SELECTION_DEVIATION)
    is_unit_normal = (prior.mean == 0) & (prior.precision == 1) & np.isinf(prior.bounds).all(axis=1)
    whitened, custom = etas[is_unit_normal[etas]], etas[~is_unit_normal[etas]]
    bound_distances = np.minimum(initial.mean - prior.lower, prior.upper - initial.mean)
    free = np.flatnonzero(bound_distances > MIN_BOUND_DISTANCE_SD * initial.sd)
    free = np.setdiff1d(free, [*etas, tau_index])

    # Marginalise over the free parameters, and condition on those that must keep their bounds.
    precision = np.linalg.inv(initial.covariance)
    free_precision = precision[np.ix_(free, free)]
    regression = -np.linalg.solve(free_precision, precision[free])
    marginal = precision[whitened] + precision[np.ix_(whitened, free)] @ regression
    eigenvalues, modes = np.linalg.eigh(marginal[:, whitened])
    loadings = np.zeros((len(whitened), len(parameters)))
    loadings[:, whitened] = modes.T
    loadings[:, free] = (regression[:, whitened] @ modes).T / reference_tau
    population = Population(
        tau_index,
        whitened,
        precisions=(eigenvalues - 1).clip(0) / reference_tau**2,
        information=eigenvalues * (initial.mean[whitened] @ modes) / reference_tau,
        loadings=loadings,
    )

    # An eta with a user's prior is not whitened, but the free parameters follow tau eta.
    effects = regression[:, custom] ** 2 * free_precision.diagonal()[:, None]
    rows, columns = np.nonzero(effects > _MIN_QUADRATIC_TERM_SD**2)
    quadratic_terms = np.column_stack([free[rows], custom[columns], np.full(len(rows), tau_index)])
    quadratic_coefficients = regression[rows, custom[columns]] / reference_tau
    origin = population.whiten_points(initial.mean)
    origin[etas] = 0.0

    taus, weights = _compute_tau_marginal(population, prior)
    mean_tau = float(weights @ taus)
    scale = _SOFTPLUS_SCALE * mean_tau
    precision = _whiten_precision(precision, population, reference_tau, mean_tau)
    tau_coordinates = taus + scale * np.log(-np.expm1(-taus / scale))
    tau_variance = weights @ (tau_coordinates - weights @ tau_coordinates) ** 2
    precision[tau_index, tau_index] = 1 / (tau_variance + (taus[1] - taus[0]) ** 2)
    covariance = np.linalg.inv(precision)
    return Reparameterisation(
        origin,
        {tau_index: scale},
        quadratic_terms,
        quadratic_coefficients,
        (),
        population,
        covariance,
    )


def _compute_tau_marginal(population: Population, prior: Prior) -> tuple[Floats, Floats]:
    """Return a grid of tau within its bounds, and the marginal posterior's weights on it."""
    lower, upper = prior.bounds[population.tau_index]
    taus = lower + (upper - lower) * (np.arange(_TAU_GRID_SIZE) + 0.5) / _TAU_GRID_SIZE
    means, sds = population.compute_moments(taus[:, None])
    log_likelihoods = np.sum(np.log(sds) + (means / sds) ** 2 / 2, axis=1)
    return taus, special.softmax(np.log(taus) + log_likelihoods)


def _whiten_precision(
    precision: Floats, population: Population, reference_tau: float, tau: float
) -> Floats:
    """Transform theta's ``precision`` at ``reference_tau`` to that of u at ``tau``."""
    indices = population.deviation_indices
    precision = precision.copy()
    precision[indices, indices] += (reference_tau / tau) ** 2 - 1
    sds = population.compute_moments(np.array([tau]))[1]
    jacobian = np.eye(len(precision))
    jacobian[:, indices] = tau * sds * population.loadings.T
    jacobian[indices[:, None], indices] /= reference_tau
    return jacobian.T @ precision @ jacobian


@serial_blas
def compute_exact_mixture(
    host_equations: NormalEquations,
    prior: Prior,
    names: Sequence[str],
    host_names: Sequence[str],
    h0_parameter: str | None,
) -> ClosedForm:
    """Return the posterior of theta, followed by the hosts' s, as a mixture over a grid of tau."""
    host_count = len(host_names)
    ndim = len(names)
    other_count = ndim - host_count - 2
    edges, tau_step = np.linspace(
        prior.lower[-1], prior.upper[-1], _TAU_GRID_SIZE + 1, retstep=True
    )
    taus = edges[1:] - tau_step / 2
    etas = slice(other_count, other_count + host_count)
    to_hosts = build_mixing_matrix(host_count, _REFERENCE_TAU)
    # Another tau only multiplies the precision of the reference's etas, so one basis suits all.
    mean, covariance_sqrt = host_equations.combine_columns(other_count, to_hosts).solve(
        prior, names
    )
    left, singular_values, right = np.linalg.svd(covariance_sqrt[etas])
    covariance_sqrt = covariance_sqrt @ right.T
    rotated_etas = mean[etas] @ left
    ratio = (_REFERENCE_TAU / taus[:, None]) ** 2
    shrinkage = 1 / (1 - singular_values**2 + ratio * singular_values**2)
    log_weights = (
        np.log(taus)
        + np.sum(np.log(ratio * shrinkage) - (ratio - 1) * shrinkage * rotated_etas**2, axis=1) / 2
    )
    means = (
        mean
        - ((ratio - 1) * shrinkage * singular_values * rotated_etas)
        @ covariance_sqrt[:, :host_count].T
    )

    means = np.column_stack([means, taus, means[:, other_count:] @ to_hosts.T])
    covariance_sqrt = np.pad(
        np.vstack([covariance_sqrt, np.zeros(ndim - 1), to_hosts @ covariance_sqrt[other_count:]]),
        ((0, 0), (0, 1)),
    )
    covariance_sqrt[ndim - 1, -1] = tau_step / np.sqrt(12)
    sd_factors = np.ones((_TAU_GRID_SIZE, ndim))
    sd_factors[:, :host_count] = np.sqrt(shrinkage)
    scale_factors = np.ones(means.shape)
    scale_factors[:, etas] = np.sqrt(ratio)
    weights = special.softmax(log_weights)
    return ClosedForm(
        [*names, *host_names],
        weights,
        means * scale_factors,
        covariance_sqrt,
        h0_parameter,
        sd_factors,
        scale_factors,
    )
