"""Skip the refits of a robust scan that cannot give a mock's largest delta_chi2.

At the mode without a column, its score g predicts a delta_chi2 of g^2 sd^2. The true value differs
because a mock's Hessian is not the data's: by a relative error below 1 / sqrt(n), for a column that
n robust rows constrain. So only the columns within several such errors of the best need refits.
"""

from collections.abc import Sequence

import numpy as np

from fastladder.ladder.model.mode_finder import ModeFinder
from fastladder.ladder.model.model import Model
from fastladder.ladder.model.structure import Structure
from fastladder.ladder.predictive.nesting import get_shared_indices
from fastladder.options.priors import Normal
from fastladder.validation import Floats, Mask

_MARGIN_FACTOR = 4.0  # in relative errors, on either side
_MIN_EFFECTIVE_ROWS = 30  # with fewer, there may be modes that the Hessian does not predict
_MEAN_RELATIVE_PRECISION = 0.5  # of a robust row on average, relative to a Gaussian one
_COLUMN_BATCH_SIZE = 32
_NONZERO_FILL_VALUE = 1e-100  # keeps a host's rows together: the kernel groups rows by their zeros


def _estimate_relative_error(model: Model, amplitude_index: int) -> float:
    """Return 1 / sqrt(n), from each robust row's fraction of the amplitude's information."""
    likelihood = model.likelihood
    point, covariance = model.laplace
    # One standard deviation of the amplitude, with the other parameters at their conditional means.
    step = covariance[amplitude_index] / np.sqrt(covariance[amplitude_index, amplitude_index])
    change = likelihood.system.design @ (likelihood.compute_jacobian(point) @ step)
    fractions = _MEAN_RELATIVE_PRECISION * change**2 / likelihood.noise.conditional.variances
    return float(np.linalg.norm(fractions[likelihood.noise.robust]))


class _ScoreEvaluator:
    """One model with many added columns, whose gradient gives all their scores at once."""

    def __init__(self, null_model: Model, columns: Sequence[Floats], name_prefix: str) -> None:
        by_name = {f"{name_prefix}_{index}": column for index, column in enumerate(columns)}
        model = null_model.variant(
            columns={
                name: np.where(column == 0, _NONZERO_FILL_VALUE, column)
                for name, column in by_name.items()
            },
            priors={
                name: Normal(0.0, 1 / np.abs(column).max()) for name, column in by_name.items()
            },
        )
        self._mode_finder = ModeFinder(model)
        self._indices, self._null_indices = get_shared_indices(model, null_model)
        self._bounds = model.bounds.T
        self._amplitude_indices = [model.names.index(name) for name in by_name]

    def __call__(self, data: Floats, null_modes: Floats) -> Floats:
        points = np.zeros((len(data), self._bounds.shape[1]))
        points[:, self._indices] = null_modes[:, self._null_indices]
        gradients = self._mode_finder.compute_gradients(data, points.clip(*self._bounds))
        return gradients[:, self._amplitude_indices]


class RefitScreen:
    """A ``Screen`` for ``alternatives`` that each add one column, ``amplitude_name``.

    The alternative at ``selected_index`` is always refitted.
    """

    def __init__(
        self,
        null_model: Model,
        alternatives: Sequence[Model],
        amplitude_name: str,
        selected_index: int,
    ) -> None:
        columns, variances, relative_errors = [], [], []
        for model in alternatives:
            column_index = model.ladder.names.index(amplitude_name)
            columns.append(model.ladder.design[:, [column_index]].toarray()[:, 0])
            index = model.names.index(amplitude_name)
            variances.append(model.laplace.covariance[index, index])
            relative_errors.append(_estimate_relative_error(model, index))
        self._score_evaluators = [
            _ScoreEvaluator(null_model, columns[start : start + _COLUMN_BATCH_SIZE], amplitude_name)
            for start in range(0, len(columns), _COLUMN_BATCH_SIZE)
        ]
        self._variances = np.array(variances)
        self._margins = np.exp(_MARGIN_FACTOR * np.minimum(relative_errors, 1.0))
        self._always_refit_mask = np.array(relative_errors) > _MIN_EFFECTIVE_ROWS**-0.5
        self._always_refit_mask[selected_index] = True

    @staticmethod
    def supports_model(null_model: Model) -> bool:
        """Return whether the margins hold: robust linear rows that are the same in every mock."""
        is_unclipped = null_model.unclipped is null_model
        return null_model.structure is Structure.ROBUST_LINEAR and is_unclipped

    def __call__(self, data: Floats, null_modes: Floats) -> Mask:
        """Return which alternatives each data vector needs refitted, shape (n, alternatives)."""
        scores = np.hstack([evaluator(data, null_modes) for evaluator in self._score_evaluators])
        predicted = scores**2 * self._variances
        lower_bound = (predicted / self._margins).max(axis=1, keepdims=True)
        return self._always_refit_mask | (predicted * self._margins >= lower_bound)
