"""Estimate H0 with the selection terms fitted first and then held fixed."""

from collections.abc import Sequence

import numpy as np

from fastladder.ladder.model.model import Model
from fastladder.ladder.predictive.estimators.base import (
    AffineMap,
    CompositeEstimator,
    Estimates,
    Estimator,
)
from fastladder.ladder.predictive.estimators.factory import build_estimator
from fastladder.validation import Floats


class CorrectedDataEstimator(Estimator):
    """The fit of ``null_model`` after subtracting ``model``'s selection terms from the data.

    The terms are fitted under the distance prior that is flat in modulus.
    """

    def __init__(self, null_model: Model, names: Sequence[str], model: Model) -> None:
        self._selection_design = model.likelihood.selection_design
        self._prior_offset = model.likelihood.prior_offset
        flat_model = model.vary_on_same_sample(distance_prior="modulus")
        self._selection_estimator = build_estimator(flat_model, model.selection_names)
        self._estimator = build_estimator(null_model, names)
        self.refit_count = self._selection_estimator.refit_count + self._estimator.refit_count
        selection_map, null_map = self._selection_estimator.affine_map, self._estimator.affine_map
        if selection_map and null_map:
            weights = null_map.weights
            weights = weights - weights @ self._selection_design @ selection_map.weights
            constants = null_map(self._subtract_selection(np.zeros((1, weights.shape[1]))))[0]
            self.affine_map = AffineMap(weights, constants)

    def _subtract_selection(self, data: Floats) -> Floats:
        terms = self._selection_estimator(data - self._prior_offset).stack_parameters()
        return np.ascontiguousarray(data - terms @ self._selection_design.T)

    def __call__(self, data: Floats) -> Estimates:
        return self._estimator(self._subtract_selection(data))

    def transform_projections(self, projections: Floats) -> Estimates:
        return self._estimator.transform_projections(projections)


class TwoStepEstimator(CompositeEstimator):
    """The usual estimator, with the alternatives' parameters from ``CorrectedDataEstimator``."""

    def __init__(self, model: Model, names: Sequence[str], alternatives: Sequence[Model]) -> None:
        corrected = [CorrectedDataEstimator(model, names, member) for member in alternatives]
        super().__init__([build_estimator(model, names, alternatives), *corrected])

    def combine(self, results: list[Estimates]) -> Estimates:
        joint, *corrected = results
        alternative_parameters = {
            name: np.column_stack([result.parameters[name] for result in corrected])
            for name in joint.parameters
        }
        return joint._replace(alternative_parameters=alternative_parameters)
