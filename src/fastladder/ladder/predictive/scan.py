"""Scan a family of added columns, and correct the best one's p-value for the search."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import Placeholder, partial
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from fastladder.distances import LOG_H0_PER_MAGNITUDE
from fastladder.errors import InputError
from fastladder.execution.checkpoint import save_result
from fastladder.execution.executors import ExecutorLike
from fastladder.execution.job import BatchFunction
from fastladder.execution.runner import MAX_MOCKS, Execution
from fastladder.execution.threads import serial_blas
from fastladder.inference.p_values import format_p_value
from fastladder.ladder.model.mocks import Mocks, compute_weighted_sum, require_ladder_model
from fastladder.ladder.model.model import Model
from fastladder.ladder.predictive.estimators.base import LOG_H0, ParameterSelector
from fastladder.ladder.predictive.estimators.factory import estimate_sd, is_linear
from fastladder.ladder.predictive.likelihood_ratio import (
    LikelihoodRatioStatistic,
    build_mock_source,
    compute_binomial_error,
    compute_upper_tail_p_value,
)
from fastladder.ladder.predictive.nesting import compute_mean_jacobian, copy_covariance_split
from fastladder.ladder.predictive.run import MockStatistic, resolve_noise_kind, run_mocks
from fastladder.ladder.predictive.stored_noise import restore_robust_kinds
from fastladder.validation import Floats, Mask, as_count, as_floats, require_finite
from fastladder_kernels.simulation.scans import (
    ZScoreDistribution,
    pack_z_score_distribution,
    simulate_squared_z_scores,
)

MAX_GRID_SIZE = 2000
_AMPLITUDE_NAME = "scan_amplitude"
# Of a column's information. Below it, the column is a combination of the model's own columns.
_MIN_INDEPENDENT_FRACTION = 1e-8
_RANK_TOLERANCE = 1e-10  # of the z-scores' variance

type ColumnFunction = Callable[[pd.DataFrame, float], ArrayLike]


@dataclass(frozen=True, repr=False)
class Scan:
    """The result of ``scan``.

    Attributes
    ----------
    table
        By x: the column's best-fit ``amplitude`` and its ``sd``, the improvement ``delta_chi2``,
        and the best-fit ``H0``. A column that the model already contains has NaN.
    local_p_value
        The probability of the observed ``delta_chi2`` at the ``best`` x, had that x been chosen in
        advance. It is exact for a Gaussian linear model, and comes from the mocks for any other.
    largest_chi2
        For each mock, its largest ``delta_chi2`` at any x; NaN if a refit failed.
    noise
        The kind of noise on the mocks' robust rows.
    is_local_p_value_exact
        Whether ``local_p_value`` is exact, and so can be below the resolution of the mocks.
    """

    table: pd.DataFrame
    local_p_value: float
    largest_chi2: Floats
    noise: str
    provenance: dict[str, Any]
    is_local_p_value_exact: bool = False

    @property
    def best(self) -> float:
        """The x with the largest ``delta_chi2``."""
        return float(self.table["delta_chi2"].idxmax())

    @property
    def observed_chi2(self) -> float:
        """The ``delta_chi2`` at ``best``."""
        return float(self.table["delta_chi2"].max())

    @property
    def failures(self) -> int:
        """The number of mocks for which a refit failed."""
        return int(np.isnan(self.largest_chi2).sum())

    @property
    def global_p_value(self) -> float:
        """The probability of at least ``observed_chi2`` at any x."""
        return compute_upper_tail_p_value(self.largest_chi2, self.observed_chi2)

    @property
    def global_p_value_error(self) -> float:
        """The Monte Carlo error of ``global_p_value``."""
        return compute_binomial_error(self.global_p_value, len(self.largest_chi2))

    def to_dict(self) -> dict[str, Any]:
        """Return the results and provenance as JSON values."""
        table = self.table.reset_index()
        return {
            "mocks": len(self.largest_chi2),
            "failures": self.failures,
            "noise": self.noise,
            "best": self.best,
            "observed_chi2": self.observed_chi2,
            "local_p_value": self.local_p_value,
            "global_p_value": self.global_p_value,
            "global_p_value_error": self.global_p_value_error,
            "table": table.astype(object).where(table.notna(), None).to_dict("records"),
            "provenance": self.provenance,
        }

    def format_local_p_value(self, digits: int = 3) -> str:
        """Return ``local_p_value`` as "p = 0.12", or as a bound if it is at its floor."""
        mock_count = None if self.is_local_p_value_exact else len(self.largest_chi2)
        return format_p_value(self.local_p_value, mock_count, digits=digits)

    def format_global_p_value(self, digits: int = 3, with_error: bool = False) -> str:
        """Return ``global_p_value`` as "p = 0.12", or as a bound if no mock reaches the data."""
        error = self.global_p_value_error if with_error else None
        mock_count = len(self.largest_chi2)
        return format_p_value(self.global_p_value, mock_count, error=error, digits=digits)

    def __repr__(self) -> str:
        return (
            f"<Scan: delta chi2 = {self.observed_chi2:.2f} at {self.best:g}, local "
            f"{self.format_local_p_value()}, global {self.format_global_p_value()} from "
            f"{len(self.largest_chi2):,} mocks with {self.noise} noise, {self.failures} failed>"
        )


class _ScanPlan(NamedTuple):
    """The fits to the observed data, each of shape (columns,), and the statistic of the mocks."""

    amplitude: Floats
    sd: Floats
    delta_chi2: Floats
    log_h0: Floats
    statistic: MockStatistic  # the largest delta_chi2, and that of the best observed column
    exact_local_p_value: float | None = None


def _evaluate_columns(model: Model, column: ColumnFunction, grid: Floats) -> Floats:
    """Return the column for each x of ``grid``, shape (rows, grid)."""
    rows = model.ladder.rows
    columns = np.empty((len(rows), len(grid)))
    for index, x in enumerate(grid.tolist()):
        description = f"The column at x = {x:g}"
        result = column(rows.copy(deep=False), x)
        if isinstance(result, pd.Series) and rows.index.isin(result.index).all():
            result = result.loc[rows.index]
        values = as_floats(description, result)
        if values.shape != (len(rows),):
            raise InputError(
                f"{description} needs a number for each of the {len(rows)} rows, not shape "
                f"{values.shape}."
            )
        columns[:, index] = require_finite(description, values)
        model.ladder.require_covariates(description, partial(column, Placeholder, x), values)
    return columns


def _get_identifiable_mask(model: Model, columns: Floats) -> Mask:
    """Return which ``columns`` the model's unconstrained parameters cannot reproduce."""
    noise = model.likelihood.noise.marginal
    jacobian = compute_mean_jacobian(model, model.laplace.point).tocsr()
    precision = noise.compute_gram(jacobian) + np.diag(model.prior.precision)
    scale = np.sqrt(np.where(precision.diagonal() > 0, precision.diagonal(), 1.0))
    weighted = noise.solve(columns)
    cross = (jacobian.T @ weighted) / scale[:, None]
    regression = np.linalg.lstsq(precision / np.outer(scale, scale), cross, rcond=1e-13)[0]
    information = np.vecdot(columns.T, weighted.T)
    independent_information = information - np.vecdot(cross.T, regression.T)
    return independent_information > _MIN_INDEPENDENT_FRACTION * information


@dataclass
class _ZScoreStatistic(MockStatistic):
    """The statistic of a linear scan, which draws each mock's z-scores and no data vector."""

    distribution: ZScoreDistribution
    column_count: int
    selected_index: int

    def __call__(self, count: int, seed: int, start: int) -> Floats:
        values = np.empty((count, 2))
        simulate_squared_z_scores(self.distribution, self.selected_index, seed, start, values)
        return values

    def bind_mocks(self, mocks: Mocks) -> BatchFunction:
        return self

    def estimate_cost(self, mocks: Mocks) -> int:
        return 64 + self.column_count**2 // 32


def _prepare_linear_scan(model: Model, columns: Floats) -> _ScanPlan:
    """Solve a Gaussian linear scan without building the alternative models.

    Each delta_chi2 is the square of a z-score, the amplitude over its error, which is linear in y.
    """
    likelihood, y = model.likelihood, model.ladder.y
    noise = likelihood.noise.marginal
    point, covariance = model.laplace
    mean = likelihood.predict_mean(point)
    weighted = noise.solve(columns)
    responses = covariance @ (model.design.T @ weighted)  # of theta, to each column in the data
    residual_columns = columns - model.design @ responses
    weights = noise.solve(residual_columns)
    sd = np.vecdot(columns.T, weights.T) ** -0.5
    z_scores = sd * ((y - mean) @ weighted)
    amplitudes = z_scores * sd
    log_h0 = ParameterSelector(model, [LOG_H0])(point - (responses * amplitudes).T)[:, 0]

    # The mocks' parameters come from the posterior, and affect the z-scores under normal priors.
    jacobian = model.design.T @ weights
    null_mean = z_scores + sd * ((mean + likelihood.prior_offset - y) @ weights)
    null_covariance = residual_columns.T @ weights + jacobian.T @ covariance @ jacobian
    null_covariance *= np.outer(sd, sd)
    variances, axes = np.linalg.eigh(null_covariance)
    # The symmetric square root does not depend on the signs or order of the eigenvectors.
    covariance_sqrt = axes * np.sqrt(np.where(variances > _RANK_TOLERANCE, variances, 0.0)) @ axes.T

    best = int(np.argmax(z_scores**2))
    limits = np.array([-1, 1]) * null_mean[best] - abs(z_scores[best])
    local_p_value = special.ndtr(limits / math.sqrt(null_covariance[best, best])).sum()
    distribution = pack_z_score_distribution(null_mean, covariance_sqrt)
    statistic = _ZScoreStatistic(distribution, len(sd), best)
    return _ScanPlan(amplitudes, sd, z_scores**2, log_h0, statistic, float(local_p_value))


def _prepare_general_scan(model: Model, columns: Floats) -> _ScanPlan:
    """Build an alternative model for each column, and fit all to the observed data."""
    # The input rows of this model are the rows of ``columns``.
    null_model = model.unclipped.with_data(model.unclipped.ladder.y)
    null_model = copy_covariance_split(null_model, null_model)
    if model.options.clip:
        null_model = null_model.vary_on_same_sample(clip=model.options.clip)
    alternatives = [null_model.variant(columns={_AMPLITUDE_NAME: column}) for column in columns.T]
    statistic = LikelihoodRatioStatistic(null_model, alternatives, amplitude_name=_AMPLITUDE_NAME)
    observed = statistic.observed
    return _ScanPlan(
        amplitude=observed.alternative_parameters[_AMPLITUDE_NAME][0],
        sd=np.array([estimate_sd(alternative, _AMPLITUDE_NAME) for alternative in alternatives]),
        delta_chi2=observed.delta_chi2[0],
        log_h0=observed.alternative_parameters[LOG_H0][0],
        statistic=statistic,
    )


def _validate_grid(grid: ArrayLike) -> Floats:
    values = require_finite("grid", as_floats("grid", grid))
    if values.ndim != 1 or not 0 < len(values) <= MAX_GRID_SIZE:
        raise InputError(
            f"`grid` must be 1 to {MAX_GRID_SIZE:,} numbers; got shape {values.shape}."
        )
    return values


@serial_blas
def scan(
    model: Model,
    column: ColumnFunction,
    grid: ArrayLike,
    mocks: int = 100_000,
    seed: int = 0,
    threads: int | None = None,
    executor: ExecutorLike | None = None,
    *,
    noise: str | None = None,
    **execution_options: Any,
) -> Scan:
    """Add one column to ``model`` for each x of ``grid``, and fit the data and the model's mocks.

    Parameters
    ----------
    model
        The null model. Hierarchical and clipped models are fitted as in ``null_test``.
    column
        ``column(rows, x)`` returns the change in each row's mean for a unit amplitude. ``rows`` is
        ``model.ladder.rows``, with the clipped rows too if the model clips.
    grid
        The values of x.
    mocks, seed, noise, threads, executor, **execution_options
        See ``null_test``.

    Returns
    -------
    Scan

    Examples
    --------
    >>> import fastladder as fl
    >>> def step(rows, x):
    ...     return rows["period"] > x
    >>> result = fl.scan(fl.Model(fl.load("example")), step, range(10, 60, 2), mocks=10_000)
    >>> result.local_p_value < result.global_p_value
    True
    """
    require_ladder_model(model, "A scan")
    if not callable(column):
        raise InputError(f"`column` must be a function of the rows and x; got {column!r}.")
    mocks = as_count("mocks", mocks, maximum=MAX_MOCKS)
    execution = cast(Execution, {"threads": threads, "executor": executor, **execution_options})
    noise = resolve_noise_kind(noise, execution)
    model = restore_robust_kinds(model, execution)
    x_values = _validate_grid(grid)
    columns = _evaluate_columns(model.unclipped, column, x_values)
    identifiable_mask = _get_identifiable_mask(model.unclipped, columns)
    if not identifiable_mask.any():
        raise InputError(
            "At every x of `grid`, `column` is zero or one that the model holds already."
        )

    has_closed_form = is_linear(model) and not model.options.clip
    prepare_scan = _prepare_linear_scan if has_closed_form else _prepare_general_scan
    plan = prepare_scan(model, columns[:, identifiable_mask])
    fits = {
        "amplitude": plan.amplitude,
        "sd": plan.sd,
        "delta_chi2": plan.delta_chi2,
        "H0": np.exp(LOG_H0_PER_MAGNITUDE * plan.log_h0),
    }
    table = pd.DataFrame(np.nan, pd.Index(x_values, name="x"), list(fits))
    table.iloc[identifiable_mask] = np.column_stack(list(fits.values()))

    source = build_mock_source(model)
    fit = source.fit(seed=seed, threads=threads, progress=execution.get("progress"))
    series = Mocks(fit, noise=noise)
    provenance = {**fit.provenance, **model.describe(), "grid": x_values.tolist()}
    settings = {**provenance, "test": "scan", "column_sum": compute_weighted_sum(columns)}
    largest_chi2, selected_chi2 = run_mocks(
        plan.statistic, series, execution, count=mocks, seed=seed, settings=settings
    ).T
    local_p_value = plan.exact_local_p_value
    if local_p_value is None:
        local_p_value = compute_upper_tail_p_value(selected_chi2, plan.delta_chi2.max())
    is_exact = plan.exact_local_p_value is not None
    result = Scan(table, local_p_value, largest_chi2.copy(), series.noise, provenance, is_exact)
    save_result(execution.get("out"), result.to_dict())
    return result
