"""Estimate the parameters of robust or non-linear models by numerical optimisation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastladder.ladder.model.mode_finder import ModeFinder, get_gaussian_covariance
from fastladder.ladder.model.model import Model
from fastladder.ladder.predictive.estimators.base import (
    Estimates,
    Estimator,
    ParameterSelector,
    Screen,
    compute_log_posterior_offset,
)
from fastladder.ladder.predictive.nesting import (
    find_null_point,
    get_shared_indices,
    make_starting_points,
)
from fastladder.validation import Floats, Integers
from fastladder_kernels.solvers.bfgs import TOLERANCE

_SCREENING_SPEEDUP = 16  # alternatives per refit that a screen leaves, at best


class _ModelFitter:
    """One model's optimiser, whose maximum log-posterior is comparable with the other models'."""

    def __init__(
        self,
        model: Model,
        names: Sequence[str],
        origin: Floats,
        tolerance: float,
        include_gaussian_term: bool,
    ) -> None:
        self.mode_finder = ModeFinder.build_for_mocks(model, tolerance)
        self.selector = ParameterSelector(model, names)
        self._log_posterior_offset = compute_log_posterior_offset(model, origin)
        self._gaussian_data = None
        if include_gaussian_term:
            mask = ~model.likelihood.noise.non_gaussian_mask
            covariance = get_gaussian_covariance(model.likelihood)
            self._gaussian_data = mask, model.ladder.y[mask], covariance

    def __call__(self, data: Floats, starts: Floats) -> tuple[Floats, Floats]:
        """Return the modes, shape (n, ndim), and the log-posterior at each, shape (n,)."""
        modes, maxima = self.mode_finder.maximise(data, starts)
        if self._gaussian_data:
            mask, y, covariance = self._gaussian_data
            # One vector at a time, so that the last bits do not depend on the batch.
            maxima -= [change @ covariance.solve(change) / 2 for change in data[:, mask] - y]
        return modes, maxima - self._log_posterior_offset


class _Alternative(NamedTuple):
    fitter: _ModelFitter
    starting_points: Floats  # (starts, ndim)
    shared_indices: Integers  # in its theta, of the parameters that the null model also has
    null_indices: Integers  # the same parameters in the null model's theta
    shared_bounds: Floats  # (2, shared parameters)


class RefitEstimator(Estimator):
    """The estimator that searches for each data vector's mode.

    The searches of the ``alternatives`` start from the mode of ``model`` and stop at ``tolerance``
    (see ``ModeFinder``). An alternative that ``screen`` excludes for a data vector has NaN
    parameters and a ``delta_chi2`` of -inf.
    """

    def __init__(
        self,
        model: Model,
        names: Sequence[str],
        alternatives: Sequence[Model] = (),
        tolerance: float = TOLERANCE,
        screen: Screen | None = None,
    ) -> None:
        self._names = names
        self._screen = screen
        # The term that ``ModeFinder.maximise`` omits cancels if the Gaussian rows are the same.
        null_mask = model.likelihood.noise.non_gaussian_mask
        masks_differ = any(
            (alternative.likelihood.noise.non_gaussian_mask != null_mask).any()
            for alternative in alternatives
        )
        self._fitter = _ModelFitter(model, names, model.laplace.point, TOLERANCE, masks_differ)
        self._alternatives = []
        for alternative in alternatives:
            null_point = find_null_point(alternative, model)
            fitter = _ModelFitter(alternative, names, null_point, tolerance, masks_differ)
            starts = make_starting_points(alternative, null_point)
            indices, null_indices = get_shared_indices(alternative, model)
            bounds = alternative.bounds[indices].T
            self._alternatives.append(_Alternative(fitter, starts, indices, null_indices, bounds))
        search_count = sum(len(alternative.starting_points) for alternative in self._alternatives)
        self.refit_count = 2 + search_count // _SCREENING_SPEEDUP if screen else 1 + search_count

    def __call__(self, data: Floats) -> Estimates:
        null_modes, null_maxima = self._fitter(data, self._fitter.mode_finder.initial_point)
        values = np.full((len(data), 1 + len(self._alternatives), len(self._names)), np.nan)
        values[:, 0] = self._fitter.selector(null_modes)
        delta_chi2 = np.full((len(data), len(self._alternatives)), -np.inf)
        refit_mask = self._screen(data, null_modes) if self._screen else None
        for index, alternative in enumerate(self._alternatives):
            selected = slice(None) if refit_mask is None else np.flatnonzero(refit_mask[:, index])
            shared_values = null_modes[selected][:, None, alternative.null_indices]
            starts = np.tile(alternative.starting_points, (len(shared_values), 1, 1))
            starts[..., alternative.shared_indices] = shared_values.clip(*alternative.shared_bounds)
            modes, maxima = alternative.fitter(data[selected], starts)
            values[selected, 1 + index] = alternative.fitter.selector(modes)
            delta_chi2[selected, index] = 2 * (maxima - null_maxima[selected])
        return Estimates.from_arrays(self._names, values, delta_chi2)
