"""Choose the estimator that suits a model's structure."""

import math
from collections.abc import Sequence

from fastladder.execution.threads import serial_blas
from fastladder.ladder.model.model import Model
from fastladder.ladder.model.structure import Structure
from fastladder.ladder.predictive.estimators.base import Estimator, Screen
from fastladder.ladder.predictive.estimators.clipped import DowndateEstimator, RebuildEstimator
from fastladder.ladder.predictive.estimators.hierarchical import (
    HierarchicalEstimator,
    compute_marginal_sd,
)
from fastladder.ladder.predictive.estimators.linear import LinearEstimator
from fastladder.ladder.predictive.estimators.refit import RefitEstimator
from fastladder_kernels.solvers.bfgs import TOLERANCE


def is_linear(*models: Model) -> bool:
    """Return whether each model's mode, on its fitted rows, is an affine function of the data."""
    return all(
        model.structure is Structure.CLOSED_FORM and model.closed_form() is not None
        for model in models
    )


@serial_blas
def build_estimator(
    model: Model,
    names: Sequence[str],
    alternatives: Sequence[Model] = (),
    *,
    tolerance: float = TOLERANCE,
    screen: Screen | None = None,
) -> Estimator:
    """Return the estimator of the parameters ``names`` for ``model`` and its ``alternatives``.

    Parameters
    ----------
    model
        Any ladder model. If it clips, the estimator takes data with all rows and clips them anew.
    names
        The parameters to report. ``LOG_H0`` selects 5 log10 H0.
    alternatives
        Models of the same rows, noise and clipping that contain ``model`` as a special case.
    tolerance, screen
        Options that speed up a ``RefitEstimator``. The other estimators do not use them.
    """
    if threshold := model.options.clip:
        if is_linear(*(member.unclipped for member in (model, *alternatives))):
            return DowndateEstimator(model, names, alternatives, threshold)
        return RebuildEstimator(model, names, alternatives, threshold, build_estimator)
    if any(member.structure is Structure.HIERARCHICAL for member in (model, *alternatives)):
        return HierarchicalEstimator(model, names, alternatives, build_estimator)
    if is_linear(model, *alternatives):
        return LinearEstimator(model, names, alternatives)
    return RefitEstimator(model, names, alternatives, tolerance, screen)


def estimate_sd(model: Model, name: str) -> float:
    """Return the posterior standard deviation of the parameter ``name``, without sampling.

    It is NaN if clipping has removed all the rows that depend on the parameter.
    """
    if name not in model.names:
        return math.nan
    if model.structure is Structure.HIERARCHICAL:
        return compute_marginal_sd(model.with_data(model.ladder.y), name)
    index = model.names.index(name)
    return math.sqrt(model.laplace.covariance[index, index])
