"""Estimate the parameters of models whose selection terms come from a population.

The joint mode of such a model is not a useful estimate, because it lies at the upper bound of the
population's standard deviation tau. So the hosts' terms are integrated out, which is exact for
Gaussian rows and Laplace's approximation for robust ones.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from fastladder.errors import InputError, format_names
from fastladder.ladder.model.model import Model
from fastladder.ladder.model.structure import Structure
from fastladder.ladder.predictive.estimators.base import (
    CompositeEstimator,
    Estimates,
    EstimatorFactory,
    ParameterSelector,
)
from fastladder.options.priors import Normal
from fastladder.validation import Floats

_TAU_GRID_SIZE = 151
_SHARED_SELECTION_NAME = "s"


def _build_shared_model(model: Model, mean_name: str) -> Model:
    """Return ``model`` at tau = 0, where the population's mean is a shared selection term."""
    changes: dict[str, Any] = {
        option: {_SHARED_SELECTION_NAME: values[mean_name]}
        for option, values in (("priors", model.options.priors), ("fixed", model.options.fixed))
        if mean_name in values
    }
    return model.variant(selection="shared", **changes)


def _build_per_host_model(model: Model) -> Model:
    """Return ``model`` with independent terms, whose unit normal priors keep them identifiable."""
    priors = dict.fromkeys(model.selection_names, Normal(0.0, 1.0))
    return model.variant(selection="host", priors=priors)


class _TauGridPosterior(NamedTuple):
    """The posterior on the grid of tau, relative to the model at tau = 0."""

    weights: Floats  # (n, taus)
    shifts: Floats  # of the conditional mean of each parameter, (n, names, taus)
    delta_chi2: Floats  # at the best tau, (n,)


class PopulationIntegrator:
    """The integral over a hierarchical model's selection terms and their population.

    It takes the mode of the per-host model. Along each eigenvector of the terms' covariance, the
    likelihood is exp(b s - a s^2 / 2). Against a population N(mu u, tau^2), with
    f = 1 / (1 + a tau^2), it integrates to sqrt(f) exp(f (tau^2 b^2 + 2 mu u b - a mu^2 u^2) / 2),
    and s has the mean f (mu u + tau^2 b).
    """

    def __init__(self, model: Model, per_host_model: Model, names: Sequence[str]) -> None:
        population = [entry.name for entry in model.likelihood.selection.population_parameters]
        *deviation_names, mean_name, tau_name = population
        fixed = model.likelihood.fixed
        if constrained := sorted({*fixed, *model.options.priors}.intersection(deviation_names)):
            raise InputError(
                f"Refits of a hierarchical model integrate over {format_names(constrained)}. "
                "Remove those names from `priors` and `fixed`."
            )
        if integrated := sorted({*population, *model.selection_names}.intersection(names)):
            raise InputError(
                f"Refits of a hierarchical model integrate over {format_names(integrated)}, so "
                "`names` cannot include them."
            )

        # The grid starts with an extra tau = 0, the reference for all differences.
        if tau_name in fixed:
            taus = np.array([0.0, fixed[tau_name]])
            self._tau_prior_weights = np.ones(1)
        else:
            lower, upper = model.bounds[model.names.index(tau_name)]
            taus = np.r_[0.0, np.linspace(lower, upper, _TAU_GRID_SIZE)]
            trapezoid_weights = np.r_[0.5, np.ones(_TAU_GRID_SIZE - 2), 0.5]
            self._tau_prior_weights = taus[1:] * trapezoid_weights  # flat in tau^2
        prior_mean, prior_precision = 0.0, 0.0
        if mean_name in fixed:
            self._mean_bounds = np.full(2, fixed[mean_name])
        else:
            index = model.names.index(mean_name)
            prior_mean, prior_precision = model.prior.mean[index], model.prior.precision[index]
            self._mean_bounds = model.bounds[index]

        covariance = per_host_model.laplace.covariance
        hosts = [per_host_model.names.index(name) for name in model.selection_names]
        variances, axes = np.linalg.eigh(covariance[np.ix_(hosts, hosts)])
        self._eigenvectors = np.ascontiguousarray(axes.T)
        self._precisions = 1 / variances
        selection_matrix = ParameterSelector(per_host_model, names).matrix
        covariance_rows = selection_matrix @ covariance
        # The regression of the named parameters on the terms, along the eigenvectors.
        self._regression = covariance_rows[:, hosts] @ axes / variances
        self._conditional_variances = (
            np.vecdot(covariance_rows, selection_matrix) - self._regression**2 @ variances
        )

        a = np.maximum(self._precisions - 1, 0.0)  # without the unit normal priors
        self._u = self._eigenvectors.sum(axis=1)
        self._tau_squared = taus**2
        self._f = 1 / (1 + np.outer(self._tau_squared, a))
        self._responses = self._f * self._regression[:, None]  # (names, taus, hosts)
        self._mean_precision = self._f @ (a * self._u**2) + prior_precision
        self._mean_prior_information = prior_precision * prior_mean

    def _compute_posterior(self, terms: Floats) -> _TauGridPosterior:
        f, u, precision = self._f, self._u, self._mean_precision
        b = np.vecdot(terms[:, None], self._eigenvectors)[:, None] * self._precisions
        information = np.vecdot(b, f * u) + self._mean_prior_information
        mu = np.clip(information / precision, *self._mean_bounds)
        delta_chi2 = self._tau_squared * np.vecdot(b**2, f) + np.log(f).sum(axis=1)
        delta_chi2 += mu * (2 * information - precision * mu)
        means = mu[:, None] * (self._responses @ u)
        means += self._tau_squared * np.vecdot(b[:, None], self._responses)

        mean_sd = precision[1:] ** -0.5 if np.ptp(self._mean_bounds) else 1.0
        with np.errstate(divide="ignore"):
            log_weights = delta_chi2[:, 1:] / 2 + np.log(self._tau_prior_weights * mean_sd)
        return _TauGridPosterior(
            special.softmax(log_weights, axis=1),
            means[..., 1:] - means[..., :1],
            delta_chi2[:, 1:].max(axis=1) - delta_chi2[:, 0],
        )

    def compute_corrections(self, terms: Floats) -> tuple[Floats, Floats]:
        """Return the changes from tau = 0 in the posterior means, (n, names), and in delta_chi2.

        ``terms`` are the per-host model's best-fit selection terms, shape (n, hosts).
        """
        weights, shifts, delta_chi2 = self._compute_posterior(terms)
        return np.vecdot(weights[:, None], shifts), delta_chi2

    def compute_sd(self, terms: Floats) -> Floats:
        """Return the posterior standard deviations, (names,), for ``terms`` of shape (hosts,)."""
        (weights,), (shifts,), _ = self._compute_posterior(terms[None])
        variances = self._tau_squared * np.vecdot(self._responses, self._regression[:, None])
        if np.ptp(self._mean_bounds):
            variances += (self._responses @ self._u) ** 2 / self._mean_precision
        deviations = shifts - (shifts @ weights)[:, None]
        return np.sqrt(self._conditional_variances + (variances[:, 1:] + deviations**2) @ weights)


def compute_marginal_sd(model: Model, name: str) -> float:
    """Return the posterior standard deviation of a hierarchical ``model``'s parameter ``name``."""
    per_host_model = _build_per_host_model(model)
    terms = ParameterSelector(per_host_model, model.selection_names)(per_host_model.laplace.point)
    return float(PopulationIntegrator(model, per_host_model, [name]).compute_sd(terms)[0])


class HierarchicalEstimator(CompositeEstimator):
    """The estimator for models of which at least one is hierarchical.

    It fits each hierarchical model at tau = 0 and with per-host terms, and corrects the first fit
    with the second. The parameters are then posterior means, and ``delta_chi2`` is at the best
    population.
    """

    def __init__(
        self,
        model: Model,
        names: Sequence[str],
        alternatives: Sequence[Model],
        build_estimator: EstimatorFactory,
    ) -> None:
        self._names = names
        models = [model, *alternatives]
        self._integrators: dict[int, PopulationIntegrator] = {}  # by index in ``models``
        per_host_estimators = []
        for index, member in enumerate(models):
            if member.structure is Structure.HIERARCHICAL:
                per_host_model = _build_per_host_model(member)
                self._integrators[index] = PopulationIntegrator(member, per_host_model, names)
                per_host_estimators.append(build_estimator(per_host_model, member.selection_names))
                mean_name = member.likelihood.selection.population_parameters[-2].name
                models[index] = _build_shared_model(member, mean_name)
        super().__init__([build_estimator(models[0], names, models[1:]), *per_host_estimators])

    def combine(self, results: list[Estimates]) -> Estimates:
        shared, *per_host_results = results
        count, alternative_count = shared.delta_chi2.shape
        shifts = np.zeros((count, 1 + alternative_count, len(self._names)))
        increments = np.zeros((count, 1 + alternative_count))
        for (index, integrator), result in zip(
            self._integrators.items(), per_host_results, strict=True
        ):
            terms = result.stack_parameters()
            shifts[:, index], increments[:, index] = integrator.compute_corrections(terms)
        return shared.add(shifts, increments[:, 1:] - increments[:, :1])
