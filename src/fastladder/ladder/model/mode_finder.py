"""Find a model's posterior mode for many data vectors without rebuilding the model."""

import numpy as np
from scipy import sparse

from fastladder.inference.optimisation import Laplace
from fastladder.ladder.model.likelihood import Likelihood
from fastladder.ladder.model.model import Model
from fastladder.ladder.model.structure import Structure
from fastladder.linalg.covariance import Covariance, to_sparse_rows
from fastladder.validation import Floats
from fastladder_kernels.density import Density, allocate_aligned_zeros, pad_array
from fastladder_kernels.runtime.simd import WIDTH, pad_size
from fastladder_kernels.solvers import bfgs, refit

_HESSIAN_STEP_SD = 1e-4  # in conditional standard deviations
_FAR_TAIL_Z_SCORE = 1e4  # at which a robust row contributes nothing to the Hessian
_POINT_BATCH_SIZE = 32


def get_initial_estimate(model: Model) -> Laplace:
    """Return the starting point and covariance of refits.

    With a free scatter this is not the mode, where a scatter of zero has a vanishing gradient.
    """
    return model.initial_estimate if model.likelihood.noise.scatter_parameters else model.laplace


class ModeFinder:
    """A BFGS search for the mode of ``model`` under other data. Threads may share it.

    ``tolerance`` bounds the squared distance to the mode, in standard deviations.
    """

    def __init__(self, model: Model, tolerance: float = bfgs.TOLERANCE) -> None:
        likelihood = model.likelihood
        self.initial_point, covariance = get_initial_estimate(model)
        if likelihood.noise.scatter_parameters:
            tolerance = bfgs.REFINED_TOLERANCE
        self._search_settings = refit.SearchSettings(
            pad_array(covariance), pad_array(model.bounds.T), tolerance
        )
        self._prior_term = model.prior.make_term()
        self._transform_terms = likelihood.parameter_map.transform_terms
        self._user_functions = likelihood.contribution.user_functions

        # The floats of all data-dependent terms share one array, which the kernel overwrites for
        # each data vector. Its last entry is the constant that the terms' values omit.
        parts = likelihood.build_data_terms()
        padded_floats = [pad_array(part.term.floats) for part in parts]
        offsets = np.cumsum([0, *map(len, padded_floats[:-1])])
        parts_with_offsets = list(zip(parts, offsets, strict=True))
        self._floats = np.concatenate([*padded_floats, np.zeros(WIDTH)])
        self._data_terms = [(part.term, offset) for part, offset in parts_with_offsets]
        term_slots = [offset + part.slots for part, offset in parts_with_offsets]
        slots = np.concatenate([*term_slots, [len(self._floats) - 1]])
        matrices = [part.matrix for part in parts] + [_compute_data_gradient(likelihood)]
        matrix = sparse.vstack(matrices, format="csr")
        intercepts = self._floats[slots] - matrix @ model.ladder.y
        self._loader = refit.pack_loader(self._floats, slots, intercepts, to_sparse_rows(matrix))

    @classmethod
    def build_for_mocks(cls, model: Model, tolerance: float = bfgs.TOLERANCE) -> ModeFinder:
        """Return a finder that is faster for data whose noise is independent of the model's data.

        The Hessian of the observed data is one random draw. Starting from the mocks' expected
        Hessian saves about one iteration.
        """
        finder = cls(model, tolerance)
        if model.structure is Structure.ROBUST_LINEAR:
            covariance = pad_array(finder._estimate_expected_covariance(model))
            finder._search_settings = finder._search_settings._replace(covariance=covariance)
        return finder

    def _estimate_expected_covariance(self, model: Model) -> Floats:
        """Return the covariance at the mode if each robust row had the mean second derivative."""
        likelihood = model.likelihood
        noise = likelihood.noise
        point, covariance = model.laplace
        steps = _HESSIAN_STEP_SD / np.sqrt(np.linalg.inv(covariance).diagonal())
        if (point + steps > model.bounds[:, 1]).any():
            return covariance
        points = np.vstack([point, point + np.diag(steps)])
        predicted = likelihood.system.design @ likelihood.coefficients(point)

        def compute_precision(z_score: float) -> Floats:
            y = predicted + z_score * np.sqrt(noise.conditional.variances)
            data = np.tile(np.where(noise.robust, y, model.ladder.y), (_POINT_BATCH_SIZE, 1))
            batches = np.split(points, range(_POINT_BATCH_SIZE, len(points), _POINT_BATCH_SIZE))
            gradients = np.vstack(
                [self.compute_gradients(data[: len(batch)], batch) for batch in batches]
            )
            matrix = (gradients[0] - gradients[1:]) / steps[:, None]
            return (matrix + matrix.T) / 2

        gaussian_precision = compute_precision(_FAR_TAIL_Z_SCORE)
        robust_precision = compute_precision(0.0) - gaussian_precision
        # This fraction makes tr(covariance @ precision) equal ndim, as it is for the data.
        fraction = model.ndim - np.vdot(covariance, gaussian_precision)
        fraction /= np.vdot(covariance, robust_precision)
        return np.linalg.inv(gaussian_precision + np.clip(fraction, 0.2, 1.0) * robust_precision)

    def _make_local_density(self, data: Floats) -> tuple[Density, Floats, Floats]:
        """Return a density, its floats and a workspace that no other thread uses."""
        floats = pad_array(self._floats)
        terms = [term._replace(floats=floats[offset:]) for term, offset in self._data_terms]
        density = Density(
            len(self.initial_point), [self._prior_term, *self._transform_terms(terms)]
        )
        return density, floats, refit.allocate_workspace(density.ndim, data.shape[1], self._loader)

    def compute_gradients(self, data: Floats, points: Floats) -> Floats:
        """Return the gradient of each data vector's log-posterior at its point, shape (n, ndim)."""
        density, floats, workspace = self._make_local_density(data)
        padded_points = pad_array(points)
        gradients = allocate_aligned_zeros(*padded_points.shape)
        refit.compute_gradients(
            density.handle, floats, self._loader, workspace, data, padded_points, gradients
        )
        return gradients[: len(data), : density.ndim]

    def find_modes(self, data: Floats) -> Floats:
        """Return each data vector's mode, shape (n, ndim), or NaN where the search fails."""
        return self.maximise(data, self.initial_point)[0]

    def maximise(self, data: Floats, starts: Floats) -> tuple[Floats, Floats]:
        """Return each data vector's best mode from ``starts``, (..., starts, ndim), and its value.

        The value is the log-posterior plus d W d / 2, where d is the change in the Gaussian rows'
        data and W is their precision. Both are NaN where every search fails.
        """
        ndim = len(self.initial_point)
        density, floats, workspace = self._make_local_density(data)
        start_count = np.atleast_2d(starts).shape[-2]
        points = allocate_aligned_zeros(len(data), start_count, pad_size(ndim))
        points[..., :ndim] = starts
        maxima = np.empty((len(data), start_count))
        settings = self._search_settings
        refit.refit_batch(
            density.handle, floats, self._loader, settings, workspace, data, points, maxima
        )
        for function in self._user_functions:
            function.raise_deferred_error()
        best = np.arange(len(data)), np.where(np.isnan(maxima), -np.inf, maxima).argmax(axis=1)
        modes = points[best][:, :ndim]
        modes[np.isnan(maxima[best])] = np.nan
        return modes, maxima[best]


def _compute_data_gradient(likelihood: Likelihood) -> sparse.csr_array:
    """Return d(log-likelihood of the Gaussian rows)/dy at the reference point, shape (1, rows)."""
    ladder = likelihood.ladder
    gaussian_mask = ~likelihood.noise.non_gaussian_mask
    residuals = ladder.y - ladder.design @ ladder.reference_point
    gradient = np.zeros(len(gaussian_mask))
    gradient[gaussian_mask] = -get_gaussian_covariance(likelihood).solve(residuals[gaussian_mask])
    return sparse.csr_array(gradient[None])


def get_gaussian_covariance(likelihood: Likelihood) -> Covariance:
    """Return the covariance of the rows outside ``noise.non_gaussian_mask``."""
    noise = likelihood.noise
    if likelihood.is_gaussian:
        return noise.marginal
    return noise.conditional.select_rows(~noise.non_gaussian_mask)
