"""One parameter's marginal posterior, far into its tails, by umbrella sampling.

A histogram of draws ends near 4 standard deviations, and a cosmology may shift M_B further. Here
each draw contributes the exact density along a line through it, and additional runs, confined to
windows in the tails, supply the lines that matter there.
"""

import copy
from typing import Any

import numpy as np
from scipy import interpolate, special

from fastladder.execution.threads import serial_blas
from fastladder.inference.fit import Fit
from fastladder.inference.importance import compute_log_mixture
from fastladder.inference.optimisation import Laplace
from fastladder.inference.posterior import Posterior
from fastladder.ladder.model.fit import LadderFit
from fastladder.options.priors import Normal
from fastladder.validation import Floats
from fastladder_kernels.density import DensityTerm

DRAWS_PER_RUN = 6000

# In standard deviations from the mean: where the density is given, where lines are evaluated, and
# where the umbrella windows are centred.
_HALF_WIDTH_SD = 10
_LINE_STEP_SD = 0.25
Z_SCORE_GRID = np.linspace(-_HALF_WIDTH_SD, _HALF_WIDTH_SD, 1001)
_LINE_NODES = np.arange(-_HALF_WIDTH_SD, _HALF_WIDTH_SD + _LINE_STEP_SD, _LINE_STEP_SD)
_WINDOW_CENTRES = np.array([-8.5, -4.5, 4.5, 8.5])
_WINDOW_WIDTH = 0.6


class _UmbrellaPosterior(Posterior[Fit]):
    """A model with a normal prior in place of one parameter's flat one."""

    _fit_type = Fit

    def __init__(self, model: Posterior[Any], index: int, window: Normal) -> None:
        self._model = model
        self.names = model.names
        self.h0_parameter = None
        self.prior = copy.deepcopy(model.prior)
        self.prior.set(index, window)

    @property
    def data_fingerprint(self) -> str:
        return self._model.data_fingerprint

    def _build_likelihood_terms(self) -> list[DensityTerm]:
        return self._model._likelihood.terms

    def _compute_initial_estimate(self) -> Laplace:
        return self._model.laplace

    def _propose_mode_starts(self, mode: Laplace) -> Floats:
        modes = self._model.modes
        return modes.points if modes.is_multimodal else super()._propose_mode_starts(mode)

    def describe(self) -> dict[str, Any]:
        return self._model.describe()


@serial_blas
def estimate_log_marginal(fit: LadderFit, name: str) -> Floats:
    """Return the log density of ``name`` on ``Z_SCORE_GRID``, with a maximum near 0.

    The parameter must have a flat prior.
    """
    model = fit.model
    index = model.names.index(name)
    means, covariance = fit.solution.compute_moments(model.names)
    mean = means[index]
    sd = np.sqrt(covariance[index, index])

    def select_draws(run: Fit) -> Floats:
        theta = run.draws[list(model.names)].to_numpy()
        theta = theta[np.abs(theta[:, index] - mean) < _HALF_WIDTH_SD * sd]
        return theta[np.linspace(0, len(theta) - 1, DRAWS_PER_RUN).astype(int)]

    windows = [Normal(mean + z_score * sd, _WINDOW_WIDTH * sd) for z_score in _WINDOW_CENTRES]
    runs = [
        fit,
        *(
            _UmbrellaPosterior(model, index, window).fit(DRAWS_PER_RUN, fit.seed)
            for window in windows
        ),
    ]
    draws = np.concatenate([select_draws(run) for run in runs])

    # Along a line the other parameters follow this one, except those that are close to a bound.
    direction = covariance[index] / sd
    distance_to_bound = np.minimum(draws - model.prior.lower, model.prior.upper - draws)
    direction[(distance_to_bound < np.abs(direction) * _LINE_STEP_SD).mean(axis=0) > 1e-3] = 0.0
    direction[index] = sd
    origins = draws - np.outer((draws[:, index] - mean) / sd, direction)
    lines = np.array([model.log_posterior(origins + node * direction) for node in _LINE_NODES]).T
    lines = lines[np.isfinite(lines).any(axis=1)]

    biases = np.exp(-(((_LINE_NODES[:, None] - _WINDOW_CENTRES) / _WINDOW_WIDTH) ** 2) / 2)
    biases = np.c_[np.ones(len(_LINE_NODES)), biases]  # the first run has no window
    lines = special.softmax(lines, axis=1)
    # Each line is weighted by its inverse density under the mixture of runs.
    density = np.exp(-compute_log_mixture(np.log(lines @ biases).T, tolerance=1e-5)) @ lines
    is_positive = density > 0
    spline = interpolate.CubicSpline(
        _LINE_NODES[is_positive], np.log(density[is_positive] / density.max())
    )
    return np.nan_to_num(spline(Z_SCORE_GRID, extrapolate=False), nan=-np.inf)
