"""Injection and recovery: a model's bias, coverage and power on mocks with known parameters."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack

import numpy as np
import pandas as pd

from fastladder.distances import LOG_H0_PER_MAGNITUDE
from fastladder.errors import ConvergenceError, InputError, require_choice
from fastladder.execution.checkpoint import save_result
from fastladder.execution.job import BatchFunction
from fastladder.execution.runner import Execution
from fastladder.execution.threads import serial_blas
from fastladder.ladder.components.cepheid_selection import compute_significance
from fastladder.ladder.model.fit import LadderFit
from fastladder.ladder.model.mocks import Mocks, Projection, require_ladder_model
from fastladder.ladder.model.model import Model
from fastladder.ladder.model.parameters import resolve_fixed_values
from fastladder.ladder.predictive.estimators.factory import is_linear
from fastladder.ladder.predictive.estimators.linear import build_parameter_map
from fastladder.ladder.predictive.run import MockStatistic, run_mocks
from fastladder.validation import Floats

type TestedParameters = str | Sequence[str] | Mapping[str, float] | None

_RESULT_COLUMNS = ("true", "q16", "q50", "q84", "significance")
_DETECTION_Z_THRESHOLD = 1.959963984540054  # two-sided 5%
_DRAW_COUNT = 2000
_FIT_COST = 2**23  # in rows


@dataclass(frozen=True, repr=False)
class Recovery:
    """The result of ``recovery_test``.

    Attributes
    ----------
    table
        A row per mock: the ``true`` H0, the posterior's ``q16``, ``q50`` and ``q84``, and the
        tested parameters' ``significance``. A fit that failed has NaN.
    noise
        The kind of noise on the mocks' robust rows: see ``Mocks``.
    """

    table: pd.DataFrame
    noise: str

    @property
    def failures(self) -> int:
        """The number of mocks whose fit failed."""
        return int(self.table["q50"].isna().sum())

    @property
    def bias(self) -> float:
        """The mean of median minus true H0, in km/s/Mpc."""
        return float((self.table["q50"] - self.table["true"]).mean())

    @property
    def scatter(self) -> float:
        """The standard deviation of median minus true H0: sqrt(mocks) times the bias's error."""
        return float((self.table["q50"] - self.table["true"]).std())

    @property
    def coverage(self) -> float:
        """The fraction of all mocks whose central 68.27% interval contains the true H0."""
        return float(self.table["true"].between(self.table["q16"], self.table["q84"]).mean())

    @property
    def power(self) -> float:
        """The fraction of all mocks whose tested parameters are significant at 5%; NaN if none."""
        z_scores = self.table["significance"]
        return (
            float((z_scores.abs() > _DETECTION_Z_THRESHOLD).mean())
            if z_scores.notna().any()
            else math.nan
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the summary statistics as JSON values."""
        summary = {name: getattr(self, name) for name in ("bias", "scatter", "coverage", "power")}
        values = {name: None if math.isnan(value) else value for name, value in summary.items()}
        return {"mocks": len(self.table), "failures": self.failures, "noise": self.noise, **values}

    def __repr__(self) -> str:
        return (
            f"<Recovery: bias {self.bias:+.2f}, scatter {self.scatter:.2f}, coverage "
            f"{self.coverage:.1%}, power {self.power:.1%}; {len(self.table):,} mocks with "
            f"{self.noise} noise, {self.failures} failed>"
        )


@dataclass
class _SampledRecovery(MockStatistic):
    """A full fit of each mock. ``model`` has the mocks' rows, which ``clip`` then clips anew."""

    model: Model
    null_values: dict[str, float]
    clip: float | None

    def bind_mocks(self, mocks: Mocks) -> BatchFunction:
        return partial(self._fit_mocks, mocks)

    def estimate_cost(self, mocks: Mocks) -> int:
        return _FIT_COST

    def _compute_significance(self, fit: LadderFit) -> float:
        if not self.null_values:
            return math.nan if fit.significance is None else fit.significance
        mean, covariance = fit.solution.compute_moments([*self.null_values])
        return compute_significance(mean - [*self.null_values.values()], covariance)

    def _fit_mocks(self, mocks: Mocks, count: int, seed: int, start: int) -> Floats:
        data, true_parameters = mocks.draw_with_truth(count, seed, start)
        values = np.full((count, len(_RESULT_COLUMNS)), np.nan)
        true_log_h0 = true_parameters[:, mocks.names.index(str(self.model.h0_parameter))]
        values[:, 0] = np.exp(LOG_H0_PER_MAGNITUDE * true_log_h0)
        for index, y in enumerate(data):
            try:
                model = self.model.with_data(y)
                if self.clip:
                    model = model.vary_on_same_sample(clip=self.clip)
                fit = model.fit(_DRAW_COUNT, seed=start + index, threads=1)
                h0 = fit.h0
                values[index, 1:] = h0.q16, h0.q50, h0.q84, self._compute_significance(fit)
            except ConvergenceError:
                continue  # the row stays NaN, which counts as a failure
        return values


class _ClosedFormRecovery(MockStatistic):
    """A Gaussian linear model, whose errors do not depend on the data.

    Three projections of a mock suffice: the true 5 log10 H0, its median, and the significance.
    """

    _TRUE, _MEDIAN, _SIGNIFICANCE = range(3)

    def __init__(self, model: Model, null_values: dict[str, float]) -> None:
        self._h0_name = str(model.h0_parameter)
        names = [self._h0_name, *null_values]
        parameter_map = build_parameter_map(model, names)
        indices = [model.names.index(name) for name in names]
        covariance = model.laplace.covariance[np.ix_(indices, indices)]
        self._sd = math.sqrt(covariance[0, 0])
        mixing = np.zeros((3, len(names)))
        mixing[self._MEDIAN, 0] = 1.0
        if null_values:
            weights = np.linalg.solve(covariance[1:, 1:], np.ones(len(null_values)))
            mixing[self._SIGNIFICANCE, 1:] = weights / math.sqrt(weights.sum())
        self._weights = mixing @ parameter_map.weights
        self._constants = mixing @ (parameter_map.constants - [0.0, *null_values.values()])
        if not null_values:
            self._constants[self._SIGNIFICANCE] = np.nan

    def bind_mocks(self, mocks: Mocks) -> BatchFunction:
        projection = mocks.build_projection(self._weights, self._constants)
        projection.weights[self._TRUE, mocks.names.index(self._h0_name)] = 1.0
        return partial(self._project_mocks, projection)

    def estimate_cost(self, mocks: Mocks) -> int:
        return mocks.rows

    def _project_mocks(self, projection: Projection, count: int, seed: int, start: int) -> Floats:
        true, median, significance = projection(count, seed, start).T
        log_h0 = np.column_stack([true, median - self._sd, median, median + self._sd])
        return np.column_stack([np.exp(LOG_H0_PER_MAGNITUDE * log_h0), significance])


def _resolve_null_values(model: Model, parameter: TestedParameters) -> dict[str, float]:
    """Return the value that a detection rejects, for each tested parameter."""
    if isinstance(parameter, str):
        parameter = [parameter]
    values = parameter if isinstance(parameter, Mapping) else dict.fromkeys(parameter or (), 0.0)
    null_values = resolve_fixed_values(values, model.h0_parameter)
    for name in null_values:
        require_choice("parameter", name, {*model.names, *model.selection_names})
    return null_values


def _match_source_rows(model: Model, source: Mocks) -> Model:
    """Return ``model`` without clipping, on its rows before or after it, as ``source`` has them."""
    unclipped_count, clipped_count = len(model.unclipped.ladder.y), len(model.ladder.y)
    if source.rows == unclipped_count:
        return model.unclipped
    if source.rows == clipped_count:
        return model.with_data(model.ladder.y)
    counts = f"{unclipped_count:,}"
    if clipped_count != unclipped_count:
        counts += f" before clipping and {clipped_count:,} after it"
    raise InputError(
        f"`source` and `model` must be of the same ladder, but `source` has {source.rows:,} rows "
        f"and `model` has {counts}."
    )


@serial_blas
def recovery_test(
    model: Model,
    source: Mocks,
    mocks: int = 200,
    seed: int = 0,
    *,
    parameter: TestedParameters = None,
    **execution: Unpack[Execution],
) -> Recovery:
    """Fit ``model`` to each mock, to measure the bias and coverage of H0 and the detection power.

    A Gaussian linear model takes microseconds per mock. Any other is fitted in full, in tenths of
    a second.

    Parameters
    ----------
    model
        The model to test. If it clips, each mock is clipped anew.
    source
        Mocks of any model of the same rows, with any ``Injection``. For a clipped ``model`` they
        may have all rows, or the retained rows as ``Mocks(model)`` has.
    mocks, seed
        The number of mocks, and the seed of their series.
    parameter
        The parameter whose power to report: a name, to test it against 0, or ``{name: value}``.
        Several are tested by their weighted mean. Default: the selection terms.
    **execution
        See ``Execution``.

    Returns
    -------
    Recovery
    """
    require_ladder_model(model, "A test of recovery")
    if not isinstance(source, Mocks):
        raise InputError(f"`source` must be Mocks, not a {type(source).__name__}.")
    if not model.can_redraw_data:
        raise InputError(
            "Mocks keep these hosts' distances and redshifts, so they cannot test a model of how "
            "hosts were chosen. fastladder.studies.host_recovery draws new hosts."
        )
    if model.h0_parameter not in source.names:
        raise InputError("`model` must fit H0, and `source` must be of the same ladder.")
    settings = {**model.describe(), "test": "recovery"}
    clip = model.options.clip
    model = _match_source_rows(model, source)
    null_values = _resolve_null_values(model, parameter)
    settings["tested"] = repr(null_values)
    statistic: MockStatistic = _SampledRecovery(model, null_values, clip)
    if is_linear(model) and not clip:
        selection_names = [name for name in model.selection_names if name in model.names]
        statistic = _ClosedFormRecovery(model, null_values or dict.fromkeys(selection_names, 0.0))
    values = run_mocks(statistic, source, execution, count=mocks, seed=seed, settings=settings)
    recovery = Recovery(pd.DataFrame(values, columns=list(_RESULT_COLUMNS)), source.noise)
    save_result(execution.get("out"), recovery.to_dict())
    return recovery
