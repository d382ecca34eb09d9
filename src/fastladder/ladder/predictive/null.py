"""The null test: the effect of a model's addition in mocks that do not contain it."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np
from scipy import special

from fastladder.distances import LOG_H0_PER_MAGNITUDE
from fastladder.errors import InputError
from fastladder.execution.checkpoint import save_result
from fastladder.execution.executors import ExecutorLike
from fastladder.execution.runner import MAX_MOCKS, Execution
from fastladder.execution.threads import serial_blas
from fastladder.inference.p_values import format_p_value
from fastladder.ladder.model.fit import LadderFit
from fastladder.ladder.model.mocks import Mocks, require_ladder_model
from fastladder.ladder.model.model import Model
from fastladder.ladder.model.structure import Structure
from fastladder.ladder.predictive.estimators.base import LOG_H0, AffineMap
from fastladder.ladder.predictive.estimators.factory import build_estimator, is_linear
from fastladder.ladder.predictive.estimators.two_step import CorrectedDataEstimator
from fastladder.ladder.predictive.likelihood_ratio import (
    NULL_TEST_COLUMNS,
    LikelihoodRatioStatistic,
    build_mock_source,
    compute_binomial_error,
    compute_upper_tail_p_value,
)
from fastladder.ladder.predictive.nesting import (
    copy_covariance_split,
    require_nested,
    require_same_rows,
)
from fastladder.ladder.predictive.run import compute_h0_shift, resolve_noise_kind, run_mocks
from fastladder.ladder.predictive.stored_noise import restore_robust_kinds
from fastladder.validation import Floats, as_count

# Relative to the estimates' variance. Below it, the addition does not affect H0.
_MIN_SHIFT_VARIANCE_RATIO = 1e-12


class ExactNull(NamedTuple):
    """The null distribution in closed form. Its p-value is for the shift in log H0."""

    mean: float
    sd: float
    p_value: float


@dataclass(frozen=True, repr=False)
class NullTest:
    """The result of ``null_test``. Shifts are of the best-fit H0, in km/s/Mpc.

    Attributes
    ----------
    delta_h0
        For each mock, H0 of the model minus that of the null model; NaN if a refit failed.
    delta_chi2
        For each mock, twice the increase in the maximum log-posterior, without the priors'
        normalising constants. It is empty for a resumed run of format 1, which does not store it.
    observed, observed_chi2
        The same two quantities for the observed data.
    exact
        The shift's distribution in closed form, for Gaussian linear models.
    baseline
        The null model's fit; ``baseline.simulate(n, seed, noise=noise)`` returns the mocks.
    noise
        The kind of noise on the mocks' robust rows.
    """

    delta_h0: Floats
    observed: float
    exact: ExactNull | None
    baseline: LadderFit
    noise: str
    provenance: dict[str, Any]
    delta_chi2: Floats = field(default_factory=lambda: np.empty(0))
    observed_chi2: float = math.nan

    @property
    def failures(self) -> int:
        """The number of mocks whose refit failed."""
        return int(np.isnan(self.delta_h0).sum())

    @property
    def _tail_probability(self) -> float:
        # A failed refit counts in both tails, so that it can only weaken a detection.
        below = np.count_nonzero(self.delta_h0 < self.observed)
        above = np.count_nonzero(self.delta_h0 > self.observed)
        return float(len(self.delta_h0) - max(below, above) + 1) / (len(self.delta_h0) + 1)

    @property
    def p_value(self) -> float:
        """The two-sided p-value: twice the smaller tail beyond the observed shift."""
        return min(2 * self._tail_probability, 1.0)

    @property
    def p_value_error(self) -> float:
        """The Monte Carlo error of ``p_value``."""
        return 2 * compute_binomial_error(self._tail_probability, len(self.delta_h0))

    @property
    def chi2_p_value(self) -> float:
        """The probability of a ``delta_chi2`` of at least ``observed_chi2``."""
        return (
            compute_upper_tail_p_value(self.delta_chi2, self.observed_chi2)
            if len(self.delta_chi2)
            else math.nan
        )

    @property
    def chi2_p_value_error(self) -> float:
        """The Monte Carlo error of ``chi2_p_value``."""
        return compute_binomial_error(self.chi2_p_value, len(self.delta_h0))

    def to_dict(self) -> dict[str, Any]:
        """Return the results and provenance as JSON values."""
        shifts = self.delta_h0[~np.isnan(self.delta_h0)]
        moments = (float(shifts.mean()), float(shifts.std())) if len(shifts) else (None, None)
        return {
            "mocks": len(self.delta_h0),
            "failures": self.failures,
            "noise": self.noise,
            "observed": self.observed,
            "p_value": self.p_value,
            "p_value_error": self.p_value_error,
            "delta_H0": dict(zip(("mean", "sd"), moments, strict=True)),
            "observed_chi2": self.observed_chi2,
            "chi2_p_value": self.chi2_p_value if len(self.delta_chi2) else None,
            "chi2_p_value_error": self.chi2_p_value_error if len(self.delta_chi2) else None,
            "closed_form": self.exact._asdict() if self.exact else None,
            "provenance": self.provenance,
        }

    def format_p_value(self, digits: int = 3, with_error: bool = False) -> str:
        """Return ``p_value`` as "p = 0.12", or as a bound if no mock is beyond the data."""
        error = self.p_value_error if with_error else None
        return format_p_value(
            self.p_value, len(self.delta_h0), error=error, tail_count=2, digits=digits
        )

    def format_chi2_p_value(self, digits: int = 3, with_error: bool = False) -> str:
        """Return ``chi2_p_value`` as "p = 0.12", or as a bound if no mock reaches the data."""
        error = self.chi2_p_value_error if with_error else None
        return format_p_value(self.chi2_p_value, len(self.delta_h0), error=error, digits=digits)

    def __repr__(self) -> str:
        return (
            f"<NullTest: shift {self.observed:+.2f}, {self.format_p_value()}; "
            f"delta chi2 = {self.observed_chi2:.2f}, {self.format_chi2_p_value()}; "
            f"{len(self.delta_h0):,} mocks with {self.noise} noise, {self.failures} failed>"
        )


def _resolve_null_model(model: Model, against: Model | None, two_step: bool) -> Model:
    """Return ``against``, or else ``model`` without its selection terms."""
    likelihood = require_ladder_model(model, "A null test")
    is_hierarchical = model.structure is Structure.HIERARCHICAL
    if two_step and (
        is_hierarchical or model.options.clip or likelihood.fixed or against is not None
    ):
        raise InputError(
            "two_step=True is for shared or per-host selection terms, with no `against`, `clip` "
            "or `fixed`."
        )
    if against is not None:
        require_ladder_model(against, "A null test")
        return against.match_covariate_noise([model])
    if not model.selection_names:
        raise InputError(
            "This needs a model of H0 with selection terms, such as selection='shared', or a "
            "simpler model to test it `against`."
        )
    return model.variant(selection=None)


def _prepare_models(model: Model, against: Model | None, two_step: bool) -> tuple[Model, Model]:
    """Return the null and alternative models, checked to be nested, with one covariance split."""
    null_model = _resolve_null_model(model, against, two_step)
    if model.options.clip != null_model.options.clip:
        raise InputError(
            "`model` and `against` need equal `clip`, to be of the same rows; got "
            f"{model.options.clip} and {null_model.options.clip}."
        )
    if against is not None:
        require_same_rows(model.unclipped, null_model.unclipped)
        require_nested(model.unclipped, null_model.unclipped)
    null_model = copy_covariance_split(null_model, model)
    # Clipping rebuilds the model on fewer rows, which must keep the same split.
    return null_model, copy_covariance_split(model, model) if model.options.clip else model


@serial_blas
def selection_shift(model: Model, *, two_step: bool = False) -> float:
    """Return the best-fit H0 with the model's selection terms minus that without, in km/s/Mpc.

    With ``two_step``, the terms are fitted under the prior flat in modulus and then held fixed,
    which makes the shift independent of the distance prior. That ignores their uncertainty, so it
    is only a diagnostic.
    """
    null_model, alternative = _prepare_models(model, None, two_step)
    statistic = LikelihoodRatioStatistic(null_model, [alternative], two_step=two_step)
    return float(compute_h0_shift(statistic.observed_values))


def _compute_exact_null(
    null_model: Model, model: Model, two_step: bool, mocks: Mocks
) -> ExactNull | None:
    """Return the shift's distribution if both estimates of H0 are lognormal and they differ."""
    if model.options.clip or not is_linear(null_model, model):
        return None
    estimator = (
        CorrectedDataEstimator(null_model, [LOG_H0], model)
        if two_step
        else build_estimator(model, [LOG_H0])
    )
    null_estimator = build_estimator(null_model, [LOG_H0])
    log_h0_map = AffineMap.stack([estimator.affine_map, null_estimator.affine_map])
    if log_h0_map is None:
        return None
    projection = mocks.build_projection(log_h0_map.weights, log_h0_map.constants)
    mean, covariance = projection.compute_moments()
    signs = np.array([1.0, -1.0])
    shift_variance = signs @ covariance @ signs
    if shift_variance <= _MIN_SHIFT_VARIANCE_RATIO * covariance.trace():
        return None
    log_covariance = LOG_H0_PER_MAGNITUDE**2 * covariance
    signed_h0 = signs * np.exp(LOG_H0_PER_MAGNITUDE * mean + log_covariance.diagonal() / 2)
    sd = math.sqrt(signed_h0 @ np.expm1(log_covariance) @ signed_h0)
    z_score = signs @ (log_h0_map(model.ladder.y[None])[0] - mean) / math.sqrt(shift_variance)
    return ExactNull(float(signed_h0.sum()), sd, float(2 * special.ndtr(-abs(z_score))))


@serial_blas
def null_test(
    model: Model,
    mocks: int = 100_000,
    seed: int = 0,
    threads: int | None = None,
    executor: ExecutorLike | None = None,
    *,
    against: Model | None = None,
    two_step: bool = False,
    noise: str | None = None,
    **execution_options: Any,
) -> NullTest:
    """Generate mocks of a null model, and refit each with that model and with ``model``.

    Parameters
    ----------
    model
        The alternative model, which contains the null model as a special case.
    mocks, seed
        The number of mocks, and the seed of their series.
    against
        The null model, of the same rows and noise. Default: ``model`` without selection terms.
    two_step
        See ``selection_shift``.
    noise
        See ``Mocks``. Default: that of the run in ``out``, else "residuals".
    threads, executor, **execution_options
        With ``chunk``, ``out`` and ``progress``: see ``Execution``.

    Returns
    -------
    NullTest
    """
    mocks = as_count("mocks", mocks, maximum=MAX_MOCKS)
    execution = cast(Execution, {"threads": threads, "executor": executor, **execution_options})
    noise = resolve_noise_kind(noise, execution)
    model = restore_robust_kinds(model, execution)
    against = against and restore_robust_kinds(against, execution)
    null_model, alternative = _prepare_models(model, against, two_step)
    statistic = LikelihoodRatioStatistic(null_model, [alternative], two_step=two_step)
    observed = statistic.observed_values
    source = build_mock_source(null_model)
    fit = source.fit(seed=seed, threads=threads, progress=execution.get("progress"))
    series = Mocks(fit, noise=noise)

    provenance = {**fit.provenance, **model.describe(), "two_step": two_step}
    provenance["against"] = None if against is None else against.describe()["options"]
    settings = {**provenance, "test": "null", "columns": NULL_TEST_COLUMNS}
    values = run_mocks(statistic, series, execution, count=mocks, seed=seed, settings=settings)
    delta_chi2_index = NULL_TEST_COLUMNS.index("delta_chi2")
    test = NullTest(
        delta_h0=compute_h0_shift(values),
        observed=float(compute_h0_shift(observed)),
        exact=_compute_exact_null(null_model, alternative, two_step, series),
        baseline=fit,
        noise=series.noise,
        provenance=provenance,
        delta_chi2=values[:, delta_chi2_index:].flatten(),
        observed_chi2=float(observed[delta_chi2_index]),
    )
    save_result(execution.get("out"), test.to_dict())
    return test
