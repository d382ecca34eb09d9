"""Estimate the parameters of Gaussian linear models by projections of the data."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from scipy import linalg, sparse

from fastladder.ladder.model.model import Model
from fastladder.ladder.predictive.estimators.base import (
    AffineMap,
    Estimates,
    Estimator,
    ParameterSelector,
    compute_log_posterior_offset,
)
from fastladder.ladder.predictive.nesting import find_null_point
from fastladder.validation import Floats

_RANK_TOLERANCE = 1e-7  # in chi-square: a direction that contributes less is rounding error


class LinearEstimator(Estimator):
    """The exact estimator for models whose mode is an affine function of the data."""

    affine_map: AffineMap

    def __init__(
        self, model: Model, names: Sequence[str], alternatives: Sequence[Model] = ()
    ) -> None:
        self._names = names
        maps = [build_parameter_map(member, names) for member in (model, *alternatives)]
        self._eigenvalues = []
        for alternative in alternatives:
            affine_map, eigenvalues = _build_delta_chi2_form(model, alternative)
            maps.append(affine_map)
            self._eigenvalues.append(eigenvalues)
        self.affine_map = cast(AffineMap, AffineMap.stack(maps))

    def __call__(self, data: Floats) -> Estimates:
        return self.transform_projections(self.affine_map(data))

    def transform_projections(self, projections: Floats) -> Estimates:
        shape = len(projections), 1 + len(self._eigenvalues), len(self._names)
        start = shape[1] * shape[2]
        values = projections[:, :start].reshape(shape)
        delta_chi2 = np.empty((len(projections), len(self._eigenvalues)))
        for index, eigenvalues in enumerate(self._eigenvalues):
            end = start + 1 + len(eigenvalues)
            quadratic = np.vecdot(projections[:, start + 1 : end] ** 2, eigenvalues)
            delta_chi2[:, index] = projections[:, start] + quadratic
            start = end
        return Estimates.from_arrays(self._names, values, delta_chi2)


def build_parameter_map(model: Model, names: Sequence[str]) -> AffineMap:
    """Return the map from data to the named parameters at the mode of a linear ``model``."""
    point, covariance = model.laplace
    if not names:
        return AffineMap(np.empty((0, len(model.ladder.y))), np.empty(0))
    selector = ParameterSelector(model, names)
    responses = model.design @ (covariance @ selector.matrix.T)
    weights = np.ascontiguousarray(model.likelihood.noise.marginal.solve(responses).T)
    return AffineMap(weights, selector(point) - weights @ model.ladder.y)


def _build_delta_chi2_form(null_model: Model, alternative: Model) -> tuple[AffineMap, Floats]:
    """Return a map p and eigenvalues such that ``delta_chi2 = p[0] + eigenvalues @ p[1:] ** 2``.

    If the data change by d, and model i has design X, covariance S and best-fit mean m, delta_chi2
    changes by 2 d W (m1 - m0) + d W (X1 S1 X1^T - X0 S0 X0^T) W d, a quadratic form of low rank.
    """
    models = alternative, null_model
    noise = alternative.likelihood.noise.marginal
    origins = find_null_point(alternative, null_model), null_model.laplace.point
    alternative_maximum, null_maximum = (
        model.log_posterior(model.laplace.point) - compute_log_posterior_offset(model, origin)
        for model, origin in zip(models, origins, strict=True)
    )

    design = sparse.hstack([model.design for model in models], format="csr")
    factor = linalg.block_diag(*(np.linalg.cholesky(model.laplace.covariance) for model in models))
    variances, axes = np.linalg.eigh(factor.T @ noise.compute_gram(design) @ factor)
    in_range = variances > _RANK_TOLERANCE
    axes, scales = axes[:, in_range], np.sqrt(variances[in_range])
    signs = np.repeat([1.0, -1.0], [model.ndim for model in models])
    eigenvalues, eigenvectors = np.linalg.eigh((axes * scales).T * signs @ (axes * scales))
    is_nonzero = np.abs(eigenvalues) > _RANK_TOLERANCE
    directions = design @ (factor @ (axes / scales) @ eigenvectors[:, is_nonzero])

    mean, null_mean = (model.likelihood.predict_mean(model.laplace.point) for model in models)
    weights = np.ascontiguousarray(noise.solve(np.c_[2 * (mean - null_mean), directions]).T)
    constants = -weights @ alternative.ladder.y
    constants[0] += 2 * (alternative_maximum - null_maximum)
    return AffineMap(weights, constants), eigenvalues[is_nonzero]
