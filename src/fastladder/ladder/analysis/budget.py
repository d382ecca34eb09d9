"""The contribution of each group of rows to H0: to its variance, and to its value.

With the negative Hessian H at the mode and v = inverse(H) e, the variance of 5 log10 H0 is v.T H v.
H is a sum over the rows, the priors and any added terms, so the variance is too. Two groups share
their covariance equally.

At the mode, 5 log10 H0 depends on the data y as w @ y, with w = inverse(C) X v. By the normal
equations these weights balance at every parameter, so they form a flow from the anchors to H0.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from fastladder.errors import InputError
from fastladder.execution.threads import serial_blas
from fastladder.inference.density import LogDensity
from fastladder.ladder.analysis.hierarchy import build_conditional_models
from fastladder.ladder.analysis.row_removal import (
    FINITE_DIFFERENCE_STEP_SD,
    attach_data_provenance,
    clip_inside_bounds,
    compute_hessian_product,
)
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.schema import SUPERNOVA_ROUTE, Kind, Role
from fastladder.ladder.model.fit import LadderFit
from fastladder.ladder.model.mocks import Mocks
from fastladder.ladder.model.mode_finder import ModeFinder
from fastladder.ladder.model.model import Model
from fastladder.ladder.model.requirements import get_h0_index, require_ladder_fit
from fastladder.ladder.model.structure import Structure
from fastladder.tables.frames import ResultTable
from fastladder.validation import Floats, Mask, as_count
from fastladder_kernels.density import DensityTerm


class BudgetComponent(NamedTuple):
    """A row of the error budget. Rung 0 is for components that belong to no rung."""

    rung: int
    name: str


_PRIOR_COMPONENT = BudgetComponent(0, "constraints and priors")
_ADDED_TERMS_COMPONENT = BudgetComponent(0, "added terms")
_SPREAD_COMPONENT = BudgetComponent(0, "selection spread")


def _group_rows_by_component(ladder: Ladder) -> dict[BudgetComponent, Mask]:
    """Return the row mask of each component. A row belongs to the first one that it matches."""
    hosts = ladder.rows["host"].to_numpy()
    anchors = pd.unique(hosts[ladder.scale_setting_mask])
    in_anchor = ladder.rows["host"].isin(anchors).to_numpy()
    cepheids = ladder.get_row_mask(Kind.CEPHEID)
    indicators = ladder.get_row_mask(Kind.INDICATOR)
    flow = ladder.flow_mask
    routes = ladder.routes
    other_routes = [route for route in pd.unique(routes) if route not in ("", SUPERNOVA_ROUTE)]
    candidates = {
        **{
            BudgetComponent(1, f"anchor {host}"): ladder.scale_setting_mask & (hosts == host)
            for host in anchors
        },
        BudgetComponent(1, "Cepheids in anchors"): cepheids & in_anchor,
        BudgetComponent(1, "other indicators in anchors"): indicators & in_anchor,
        BudgetComponent(2, "Cepheids in other hosts"): cepheids,
        BudgetComponent(2, "other indicators in hosts"): indicators,
        BudgetComponent(2, "depths of groups"): ladder.get_row_mask(Kind.MEMBERSHIP),
        BudgetComponent(2, "calibrator supernovae"): ladder.get_row_mask(Kind.SUPERNOVA) & ~flow,
        **{
            BudgetComponent(2, f"{route} calibrators"): (routes == route) & ~flow
            for route in other_routes
        },
        BudgetComponent(3, "Hubble flow"): ladder.supernova_flow_mask,
        **{BudgetComponent(3, f"{route} flow"): (routes == route) & flow for route in other_routes},
        BudgetComponent(0, "other measurements"): ladder.get_row_mask(Kind.MEASUREMENT),
    }
    groups = {}
    unassigned_mask = np.ones(len(hosts), dtype=bool)
    for component, rows in candidates.items():
        if (rows & unassigned_mask).any():
            groups[component] = rows & unassigned_mask
            unassigned_mask = unassigned_mask & ~rows
    return groups | {_PRIOR_COMPONENT: unassigned_mask}


class _DirectionalHessian:
    """Second derivatives along v, from gradients at one step to either side of the mode."""

    def __init__(self, model: Model) -> None:
        self._likelihood = likelihood = model.likelihood
        index = get_h0_index(model)
        mode, covariance = model.laplace
        self.variance = covariance[index, index]
        self.direction = covariance[index] / np.sqrt(self.variance)  # one sd long
        self._centre = clip_inside_bounds(model, mode)
        endpoints = self._centre + FINITE_DIFFERENCE_STEP_SD * np.array(
            [-self.direction, self.direction]
        )
        self._endpoints = likelihood.coefficients(endpoints)
        self.coefficient_directions = np.array(
            [likelihood.compute_jacobian(endpoint) @ self.direction for endpoint in endpoints]
        )

    def evaluate_gaussian_rows(self) -> Floats:
        """Return each Gaussian row's negative second derivative, and 0 for other rows."""
        noise = self._likelihood.noise
        design = self._likelihood.system.design
        weighted_residuals = noise.conditional.solve(
            self._likelihood.ladder.y[:, None] - design @ self._endpoints.T
        )
        below, above = (weighted_residuals * (design @ self.coefficient_directions.T)).T
        return np.where(
            noise.non_gaussian_mask, 0.0, (below - above) / (2 * FINITE_DIFFERENCE_STEP_SD)
        )

    def evaluate_non_gaussian_rows(self, rows: Mask) -> float:
        if not rows.any():
            return 0.0
        density = LogDensity(
            self._endpoints.shape[1], self._likelihood.system.build_row_terms(rows)
        )
        below, above = np.vecdot(
            density.evaluate_with_gradient(self._endpoints)[1], self.coefficient_directions
        )
        return float(below - above) / (2 * FINITE_DIFFERENCE_STEP_SD)

    def evaluate_terms(self, terms: list[DensityTerm]) -> float:
        density = LogDensity(len(self._centre), terms)
        return float(
            compute_hessian_product(density, self._centre, self.direction) @ self.direction
        )


def decompose_variance(model: Model) -> dict[BudgetComponent, float]:
    """Return each component's term of v.T H v at the mode, in mag^2."""
    likelihood = model.likelihood
    noise = likelihood.noise
    hessian = _DirectionalHessian(model)
    # A shared factor's term, that of its unit normal prior, is assigned to the rows it acts on.
    by_factor = hessian.coefficient_directions[0, likelihood.system.factor_slice] ** 2
    loadings = noise.factors.power(2)
    by_row = hessian.evaluate_gaussian_rows() + loadings @ (by_factor / loadings.sum(axis=0))
    terms = {
        component: by_row[rows].sum()
        + hessian.evaluate_non_gaussian_rows(rows & noise.non_gaussian_mask)
        for component, rows in _group_rows_by_component(model.ladder).items()
    }
    terms[_PRIOR_COMPONENT] += hessian.evaluate_terms([model.prior.make_term()]) - by_factor.sum()
    if likelihood.contribution.terms:
        terms[_ADDED_TERMS_COMPONENT] = hessian.evaluate_terms(likelihood.transform_terms([]))
    return {component: hessian.variance * term for component, term in terms.items()}


def decompose_marginal_variance(fit: LadderFit) -> dict[BudgetComponent, float]:
    """Return ``decompose_variance``, marginalised over any tau by the law of total variance."""
    weights, models = zip(*build_conditional_models(fit), strict=True)
    if len(models) == 1:
        return decompose_variance(models[0])
    conditionals = [decompose_variance(model) for model in models]
    variances = {
        component: float(np.dot(weights, [terms[component] for terms in conditionals]))
        for component in conditionals[0]
    }
    modes = [model.laplace.point[get_h0_index(model)] for model in models]
    return variances | {_SPREAD_COMPONENT: float(np.cov(modes, aweights=weights, ddof=0))}


@serial_blas
def error_budget(fit: LadderFit) -> ResultTable:
    """Return the ``rung``, ``share``, ``variance`` and ``sd`` of each anchor and part of a route.

    The variances sum to that of H0, and rung 0 is for what belongs to no rung. The shares of a
    robust fit are from the Hessian at the mode, so rows far out in a tail can have negative ones.

    The shares of a hierarchical fit are averaged over the posterior of tau, and the row "selection
    spread" is the variance that the uncertainty of tau adds.
    """
    model = require_ladder_fit(fit, "An error budget").model
    parts = decompose_marginal_variance(fit)
    # The posterior variance differs from the Hessian's if tails are heavy or a bound is active.
    share = np.array(list(parts.values())) / sum(parts.values())
    variance = share * fit.h0.sd**2
    rungs, names = zip(*parts, strict=True)
    columns = {
        "rung": rungs,
        "share": share,
        "variance": variance,
        "sd": np.sign(share) * np.sqrt(np.abs(variance)),
    }
    return attach_data_provenance(pd.DataFrame(columns, index=pd.Index(names, name="part")), model)


HOSTS_NODE = "hosts"
LINK_STAGES = (
    "anchor to method",
    "method to hosts",
    "hosts to route",
    "route to route",
    "route to H0",
)
_MIN_LINK_WEIGHT = 1e-4


def _compute_prior_and_term_hessian(model: Model) -> Floats:
    """Return the negative Hessian of the log-prior and any added terms, at the mode."""
    theta, covariance = model.laplace
    density = LogDensity(
        model.ndim, [model.prior.make_term(), *model.likelihood.transform_terms([])]
    )
    point = clip_inside_bounds(model, theta)
    errors = np.sqrt(covariance.diagonal())
    return (
        np.array([compute_hessian_product(density, point, step) for step in np.diag(errors)]).T
        / errors
    )


def _compute_row_weights(model: Model) -> Floats:
    """Return the derivative of 5 log10 H0 with respect to each row's datum, shape (rows,).

    A robust row is treated as Gaussian, with its variance divided by its weight at the mode.
    """
    likelihood = model.likelihood
    system = likelihood.system
    theta, covariance = model.laplace
    point = likelihood.coefficients(theta)
    design = sparse.csr_array(system.design @ likelihood.compute_jacobian(theta))
    variances = system.compute_object_variances(point) / system.compute_weights(
        model.ladder.y, point
    )
    excess = variances - likelihood.noise.transform.mean_variances
    noise = likelihood.noise.add_scatter(
        likelihood.noise.conditional, np.where(likelihood.noise.non_gaussian_mask, excess, 0.0)
    )
    if not likelihood.is_gaussian:
        precision = noise.compute_gram(design) + _compute_prior_and_term_hessian(model)
        unused_mask = precision.diagonal() == 0  # a scatter changes no row's mean
        covariance = np.linalg.inv(precision + np.diag(unused_mask))
    return noise.solve(design @ covariance[get_h0_index(model)])


@serial_blas
def network_links(fit: LadderFit) -> ResultTable:
    """Return each link's ``stage``, its ``from`` and ``to`` nodes, and its ``weight`` in H0.

    A weight is the fraction of that link's error that propagates to H0. The weights of the routes
    to H0 sum to 1, including one link for any priors, terms and host redshifts that constrain H0. A
    link that connects two zero points can have a negative weight. The weights of a hierarchical fit
    are averaged over the posterior of tau.
    """
    model = require_ladder_fit(fit, "The network of links").model
    ladder = model.ladder
    node_weights, models = zip(*build_conditional_models(fit), strict=True)
    weights = np.dot(node_weights, [_compute_row_weights(conditional) for conditional in models])
    hosts = ladder.rows["host"].to_numpy(object)
    methods = ladder.rows.get("method", pd.Series(index=ladder.rows.index)).astype(object)
    methods = methods.where(ladder.get_row_mask(Kind.INDICATOR), "cepheids").to_numpy()
    geometric_mask = ladder.get_row_mask(Kind.ANCHOR) & ladder.get_dependency_mask(Role.DISTANCE)
    distance_mask = ladder.host_distance_mask & ~geometric_mask
    in_anchor = np.isin(hosts, hosts[ladder.scale_setting_mask])
    in_cluster = (
        ladder.get_row_mask(Kind.SUPERNOVA) & (hosts != "") & ~ladder.dependencies.calibrator_mask
    )
    h0_column = ladder.design[:, ladder.columns_of(Role.H0)].sum(axis=1)  # two rungs have no column

    def build_links(
        stage: str, rows: Mask, start: object, end: object, weight: Floats
    ) -> pd.DataFrame:
        return pd.DataFrame({"stage": stage, "from": start, "to": end, "weight": weight})[rows]

    parts = [
        build_links(LINK_STAGES[0], distance_mask & in_anchor, hosts, methods, weights),
        build_links(LINK_STAGES[1], distance_mask & ~in_anchor, methods, HOSTS_NODE, -weights),
        build_links(
            LINK_STAGES[2], ladder.dependencies.calibrator_mask, HOSTS_NODE, ladder.routes, weights
        ),
        build_links(LINK_STAGES[3], in_cluster, SUPERNOVA_ROUTE, ladder.routes, -weights),
        build_links(LINK_STAGES[4], ladder.flow_mask, ladder.routes, "H0", weights * h0_column),
    ]
    remainder = 1 - weights[ladder.flow_mask] @ h0_column[ladder.flow_mask]
    if abs(remainder) > _MIN_LINK_WEIGHT:
        extra_data = model.likelihood.contribution.extra_data
        name = " and ".join([*extra_data, "priors"]) if extra_data else "priors and terms"
        parts.append(
            build_links(LINK_STAGES[4], np.array([True]), name, "H0", np.array([remainder]))
        )
    table = pd.concat(parts).groupby(["stage", "from", "to"], sort=False, as_index=False).sum()
    return attach_data_provenance(table, model)


@serial_blas
def normalised_weights(fit: LadderFit, mocks: int = 200, seed: int = 0) -> ResultTable:
    """Return a row per kind of robust data: its number of ``rows`` and their mean ``weight``.

    This is the normalised weight of Cardona et al. (2017, eq. 2.25). ``clean`` and ``clean_sd`` are
    its mean and sd over ``mocks`` mocks with Gaussian noise, refitted with this model. It is 0.85
    for many rows with fixed errors, higher where parameters absorb the residuals, and as low as
    0.66 with a free scatter.
    """
    model = require_ladder_fit(fit, "Normalising weights").model
    robust = fit.robust_rows
    if not robust.any():
        raise InputError("Normalised weights need robust rows, and this model has none.")
    if model.structure is Structure.HIERARCHICAL:  # the weights are evaluated at a mode
        model = model.vary_on_same_sample(selection="host")
    kinds = model.ladder.rows["kind"][robust]
    kind_indicators = pd.get_dummies(kinds, dtype=float)[kinds.unique()]
    source = Mocks(model.vary_on_same_sample(robust=False))
    mode_finder = ModeFinder(model)
    likelihood = model.likelihood

    def compute_mean_weights(y: Floats, point: Floats) -> Floats:
        weights = likelihood.system.compute_weights(y, likelihood.coefficients(point))[robust]
        return weights @ kind_indicators.to_numpy() / kind_indicators.sum().to_numpy()

    data = (source.draw(1, seed, index) for index in range(as_count("mocks", mocks, minimum=2)))
    clean = np.array([compute_mean_weights(y[0], mode_finder.find_modes(y)[0]) for y in data])
    observed = compute_mean_weights(model.ladder.y, model.laplace.point)
    columns = {"weight": observed, "clean": np.nanmean(clean, 0), "clean_sd": np.nanstd(clean, 0)}
    table = pd.DataFrame(
        {"rows": kind_indicators.sum().astype(int), **columns}, kind_indicators.columns
    )
    return attach_data_provenance(table, fit.model)
