"""Compare a null model with alternative models by their likelihood ratio, on data and on mocks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastladder.errors import ConvergenceError
from fastladder.execution.job import BatchFunction
from fastladder.ladder.model.mocks import Mocks
from fastladder.ladder.model.model import Model
from fastladder.ladder.predictive.estimators.base import LOG_H0, Estimates
from fastladder.ladder.predictive.estimators.factory import build_estimator
from fastladder.ladder.predictive.estimators.two_step import TwoStepEstimator
from fastladder.ladder.predictive.run import EstimatorStatistic, MockStatistic
from fastladder.ladder.predictive.screening import RefitScreen
from fastladder.validation import Floats

NULL_TEST_COLUMNS = ("5logH0", "5logH0_against", "delta_chi2")
_SCAN_REFIT_TOLERANCE = 1e-5  # also bounds the error of a mock's delta_chi2
_CHI2_TIE_TOLERANCE = 1e-5  # an optimiser finds a delta_chi2 of zero only to this precision


def _tabulate_null_test(estimates: Estimates) -> Floats:
    """Return ``NULL_TEST_COLUMNS`` for the only alternative."""
    log_h0, null_log_h0 = estimates.alternative_parameters[LOG_H0], estimates.parameters[LOG_H0]
    return np.column_stack([log_h0, null_log_h0, estimates.delta_chi2])


@dataclass
class _ScanTabulator:
    selected_index: int

    def __call__(self, estimates: Estimates) -> Floats:
        delta_chi2 = estimates.delta_chi2
        return np.column_stack([delta_chi2.max(axis=1), delta_chi2[:, self.selected_index]])


class LikelihoodRatioStatistic(MockStatistic):
    """The fits of ``null_model`` and of ``alternative_models``, which contain it.

    All models have the same rows, noise and clipping, and may be of any structure.

    Parameters
    ----------
    amplitude_name
        For a scan, the name of the one column that each alternative adds. A mock's columns are then
        its largest delta_chi2, and that of the alternative that fits the observed data best.
        Without it there is one alternative, and the columns are ``NULL_TEST_COLUMNS``.
    two_step
        If True, H0 of an alternative comes from a ``TwoStepEstimator``.

    Attributes
    ----------
    estimator
        The estimator of 5 log10 H0 and of any amplitude.
    """

    def __init__(
        self,
        null_model: Model,
        alternative_models: Sequence[Model],
        *,
        amplitude_name: str | None = None,
        two_step: bool = False,
    ) -> None:
        self._null_model = null_model
        self._alternative_models = alternative_models
        self._amplitude_name = amplitude_name
        names = [LOG_H0, amplitude_name] if amplitude_name else [LOG_H0]
        build = TwoStepEstimator if two_step else build_estimator
        self.estimator = build(null_model, names, alternative_models)

    @cached_property
    def observed(self) -> Estimates:
        """The estimates for the observed data, with n = 1."""
        estimates = self.estimator(self._null_model.unclipped.ladder.y[None].copy())
        if np.isnan(estimates.to_array()).any() or np.isnan(estimates.delta_chi2).any():
            raise ConvergenceError("The search for the mode failed on the observed data.")
        return estimates

    @cached_property
    def observed_values(self) -> Floats:
        """The columns for the observed data, shape (columns,)."""
        return self._mock_statistic.tabulate(self.observed)[0]

    @cached_property
    def _mock_statistic(self) -> EstimatorStatistic:
        if self._amplitude_name is None:
            return EstimatorStatistic(self.estimator, _tabulate_null_test)
        null_model, alternatives = self._null_model, self._alternative_models
        best_index = int(self.observed.delta_chi2.argmax())
        screen = None
        if RefitScreen.supports_model(null_model):
            screen = RefitScreen(null_model, alternatives, self._amplitude_name, best_index)
        estimator = build_estimator(
            null_model, (), alternatives, tolerance=_SCAN_REFIT_TOLERANCE, screen=screen
        )
        return EstimatorStatistic(estimator, _ScanTabulator(best_index))

    def __call__(self, data: Floats) -> Floats:
        """Return the columns, shape (n, columns), for ``data`` of shape (n, rows)."""
        return self._mock_statistic(data)

    def bind_mocks(self, mocks: Mocks) -> BatchFunction:
        return self._mock_statistic.bind_mocks(mocks)

    def estimate_cost(self, mocks: Mocks) -> int:
        return self._mock_statistic.estimate_cost(mocks)


def build_mock_source(null_model: Model) -> Model:
    """Return the model whose posterior generates the mocks of ``null_model``.

    Mocks of a clipped model need every row, outliers included, so they come from a robust fit.
    """
    if not null_model.options.clip:
        return null_model
    unclipped = null_model.unclipped
    return unclipped.vary_on_same_sample(robust=unclipped.resolved_options.robust or "cepheids")


def compute_upper_tail_p_value(delta_chi2: Floats, observed: float) -> float:
    """Return the fraction of values that reach ``observed``, which counts as one of them.

    A failed refit, which is NaN, counts as reaching it.
    """
    exceedance_count = np.count_nonzero(~(delta_chi2 < observed - _CHI2_TIE_TOLERANCE))
    return float(exceedance_count + 1) / (len(delta_chi2) + 1)


def compute_binomial_error(probability: float, mock_count: int) -> float:
    """Return the standard error of ``probability``, estimated from ``mock_count`` mocks."""
    return math.sqrt(probability * (1 - probability) / mock_count)
