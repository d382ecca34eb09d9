"""Estimate the parameters of models with sigma clipping, by clipping each data vector anew.

Each model's parameters come from the rows that it retains. Maxima on different rows are not
comparable, so ``delta_chi2`` is on the rows that the null model retains.

Both estimators take data vectors with all the rows of ``model.unclipped``.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from fastladder.errors import FastladderError
from fastladder.ladder.model.clipping import select_unclipped_rows
from fastladder.ladder.model.model import Model
from fastladder.ladder.predictive.estimators.base import (
    Estimates,
    Estimator,
    EstimatorFactory,
    ParameterSelector,
)
from fastladder.ladder.predictive.estimators.linear import LinearEstimator
from fastladder.validation import Floats, Integers, Mask

_DOWNDATE_COST = 16  # per model, in refits
_REBUILD_COST = 1024  # per model, in refits
_MIN_ONE_MINUS_LEVERAGE = 1e-9  # regularises the removal of a row that alone fixes a parameter


class RebuildEstimator(Estimator):
    """The estimator that builds and clips new models for each data vector. It takes any model."""

    def __init__(
        self,
        model: Model,
        names: Sequence[str],
        alternatives: Sequence[Model],
        threshold: float,
        build_estimator: EstimatorFactory,
    ) -> None:
        self._models = [member.unclipped for member in (model, *alternatives)]
        self._names = names
        self._threshold = threshold
        self._build_estimator = build_estimator
        self.refit_count = _REBUILD_COST * len(self._models)

    def __call__(self, data: Floats) -> Estimates:
        values = np.full((len(data), len(self._models), len(self._names)), np.nan)
        delta_chi2 = np.full((len(data), len(self._models) - 1), np.nan)
        for index, y in enumerate(data):
            with suppress(FastladderError):  # the result stays NaN, which counts as a failure
                values[index], delta_chi2[index] = self._fit_vector(y)
        return Estimates.from_arrays(self._names, values, delta_chi2)

    def _fit_vector(self, y: Floats) -> tuple[Floats, Floats]:
        """Return the parameters, shape (models, names), and each alternative's delta_chi2."""
        null_model, *alternatives = (model.with_data(y) for model in self._models)

        def fit_rows(mask: Mask, models: Sequence[Model]) -> tuple[Floats, Floats]:
            subsets = [model.subset(mask) for model in models]
            estimator = self._build_estimator(null_model.subset(mask), self._names, subsets)
            estimates = estimator(y[None, mask])
            return estimates.to_array()[0], estimates.delta_chi2[0]

        null_mask = self._get_retained_mask(null_model)
        values, delta_chi2 = fit_rows(null_mask, alternatives)
        for index, alternative in enumerate(alternatives if self._names else (), 1):
            mask = self._get_retained_mask(alternative)
            if (mask != null_mask).any():
                values[index] = fit_rows(mask, [alternative])[0][1]
        return values, delta_chi2

    def _get_retained_mask(self, model: Model) -> Mask:
        return model.vary_on_same_sample(clip=self._threshold).retained_mask


class _LinearDowndate:
    """A Gaussian linear model, in which removing a row equals giving that row a free offset."""

    def __init__(self, model: Model) -> None:
        point, self._covariance = model.laplace
        self._y = model.ladder.y
        self._noise = model.likelihood.noise.marginal
        self.design = model.design
        self._weighted_design = self._noise.solve_sparse(model.design).toarray()
        self._residuals = self._y - model.likelihood.predict_mean(point)

    def compute_residuals(self, y: Floats) -> tuple[Floats, Floats]:
        """Return the residuals of the fit to all rows of ``y``, and the precision times those."""
        change = y - self._y
        residuals = self._residuals + change
        residuals -= self.design @ (self._covariance @ (change @ self._weighted_design))
        return residuals, self._noise.solve(residuals)

    def remove_rows(
        self, indices: Integers, precision: Floats, weighted_residuals: Floats
    ) -> tuple[Floats, float]:
        """Return the change in theta and the decrease in chi-square without these rows.

        ``precision`` is the block of the inverse covariance at ``indices``.
        """
        responses = self._weighted_design[indices] @ self._covariance
        matrix = precision - responses @ self._weighted_design[indices].T
        matrix += np.diag(_MIN_ONE_MINUS_LEVERAGE * precision.diagonal())
        offsets = np.linalg.solve(matrix, weighted_residuals[indices])
        return -offsets @ responses, float(offsets @ weighted_residuals[indices])


class DowndateEstimator(Estimator):
    """The estimator that corrects linear fits to all rows for the few rows that are clipped."""

    def __init__(
        self, model: Model, names: Sequence[str], alternatives: Sequence[Model], threshold: float
    ) -> None:
        models = [member.unclipped for member in (model, *alternatives)]
        self._unclipped_estimator = LinearEstimator(models[0], names, models[1:])
        self._downdates = [_LinearDowndate(member) for member in models]
        self._selection_matrices = [ParameterSelector(member, names).matrix for member in models]
        self._clipping_downdates = [
            downdate
            if (clipping_model := member.clipping_model).names == member.names
            else _LinearDowndate(clipping_model)
            for member, downdate in zip(models, self._downdates, strict=True)
        ]
        self._name_count = len(names)
        self._threshold = threshold
        self._noise = models[0].likelihood.noise.marginal
        self._inverse_sd = np.where(models[0].ladder.star_mask, self._noise.variances**-0.5, 0.0)
        self.refit_count = _DOWNDATE_COST * len(models)

    def __call__(self, data: Floats) -> Estimates:
        shifts = np.empty((len(data), len(self._downdates), self._name_count))
        decreases = np.empty((len(data), len(self._downdates)))
        for index, y in enumerate(data):
            shifts[index], decreases[index] = self._compute_corrections(y)
        return self._unclipped_estimator(data).add(shifts, decreases[:, 1:] - decreases[:, :1])

    def _clip_rows(self, downdate: _LinearDowndate, y: Floats) -> tuple[Integers, Floats]:
        """Return the indices of the clipped rows and their block of the inverse covariance."""
        residuals, weighted_residuals = downdate.compute_residuals(y)
        clipped = np.empty(0, dtype=np.int64)
        precision_columns = np.empty((len(y), 0))
        while True:
            change, _ = downdate.remove_rows(
                clipped, precision_columns[clipped], weighted_residuals
            )
            z_scores = np.abs(residuals - downdate.design @ change) * self._inverse_sd
            z_scores[clipped] = 0.0
            if z_scores.max() <= self._threshold:
                return clipped, precision_columns[clipped]
            outliers = np.flatnonzero(~select_unclipped_rows(z_scores, self._threshold))
            unit_vectors = np.zeros((len(y), len(outliers)))
            unit_vectors[outliers, np.arange(len(outliers))] = 1.0
            clipped = np.r_[clipped, outliers]
            precision_columns = np.c_[precision_columns, self._noise.solve(unit_vectors)]

    def _compute_corrections(self, y: Floats) -> tuple[Floats, Floats]:
        """Return each model's parameter changes, (models, names), and decrease in chi-square."""
        null_rows = self._clip_rows(self._clipping_downdates[0], y)
        shifts = np.empty((len(self._downdates), self._name_count))
        decreases = np.empty(len(self._downdates))
        for index, downdate in enumerate(self._downdates):
            _, weighted_residuals = downdate.compute_residuals(y)
            change, decreases[index] = downdate.remove_rows(*null_rows, weighted_residuals)
            if index and self._name_count:
                rows = self._clip_rows(self._clipping_downdates[index], y)
                change, _ = downdate.remove_rows(*rows, weighted_residuals)
            shifts[index] = self._selection_matrices[index] @ change
        return shifts, decreases
