"""Define the interface that all estimators implement."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from fastladder.ladder.model.model import Model
from fastladder.ladder.model.requirements import require_h0_name
from fastladder.validation import Floats, Mask

LOG_H0 = "5logH0"  # selects 5 log10 H0, whatever name a ladder gives that parameter


class Estimates(NamedTuple):
    """Best-fit values for n data vectors. A failed fit gives NaN.

    Attributes
    ----------
    parameters
        The model's estimates by name, each of shape (n,). A parameter that the model fixes has its
        fixed value, and one that it lacks is 0.
    alternative_parameters
        The same for the alternative models, each of shape (n, alternatives).
    delta_chi2
        Twice each alternative's maximum log-posterior minus twice the model's, without the priors'
        normalising constants, shape (n, alternatives).
    """

    parameters: dict[str, Floats]
    alternative_parameters: dict[str, Floats]
    delta_chi2: Floats

    @classmethod
    def from_arrays(cls, names: Sequence[str], values: Floats, delta_chi2: Floats) -> Estimates:
        """Label ``values``, shape (n, 1 + alternatives, names), in which the model comes first."""
        return cls(
            dict(zip(names, values[:, 0].T, strict=True)),
            dict(zip(names, values[:, 1:].transpose(2, 0, 1), strict=True)),
            delta_chi2,
        )

    def to_array(self) -> Floats:
        """Return the ``values`` of ``from_arrays``."""
        count, alternative_count = self.delta_chi2.shape
        values = np.empty((count, 1 + alternative_count, len(self.parameters)))
        for index, name in enumerate(self.parameters):
            values[:, 0, index] = self.parameters[name]
            values[:, 1:, index] = self.alternative_parameters[name]
        return values

    def add(self, shifts: Floats, delta_chi2: Floats) -> Estimates:
        """Return these estimates plus corrections, which have the shapes of ``from_arrays``."""
        values = self.to_array() + shifts
        return Estimates.from_arrays(list(self.parameters), values, self.delta_chi2 + delta_chi2)

    def stack_parameters(self) -> Floats:
        """Return ``parameters`` as one array, shape (n, names)."""
        return np.column_stack(list(self.parameters.values()))


@dataclass
class AffineMap:
    """The function ``constants + weights @ y``, for ``weights`` of shape (k, rows)."""

    weights: Floats
    constants: Floats

    def __call__(self, data: Floats) -> Floats:
        return self.constants + np.vecdot(data[:, None], self.weights)

    @classmethod
    def stack(cls, maps: Sequence[AffineMap | None]) -> AffineMap | None:
        """Return one map with the outputs of all ``maps``, or None if any of them is None."""
        affine_maps = [affine_map for affine_map in maps if affine_map is not None]
        if len(affine_maps) < len(maps):
            return None
        return cls(
            np.vstack([affine_map.weights for affine_map in affine_maps]),
            np.concatenate([affine_map.constants for affine_map in affine_maps]),
        )


class Estimator(ABC):
    """A function from data vectors, shape (n, rows), to ``Estimates``.

    It fits one model and any number of alternative models that contain it as a special case. It is
    picklable and thread-safe, and a data vector's result does not depend on the rest of its batch.

    Attributes
    ----------
    affine_map
        If not None, the estimates depend on the data only through these projections, which
        ``Mocks.build_projection`` computes without generating data vectors.
    refit_count
        The approximate cost per data vector, in numerical optimisations.
    """

    affine_map: AffineMap | None = None
    refit_count: int = 0

    @abstractmethod
    def __call__(self, data: Floats) -> Estimates:
        """Fit the models to each row of ``data``."""

    def transform_projections(self, projections: Floats) -> Estimates:
        """Return the estimates from the outputs of ``affine_map``, shape (n, k)."""
        raise NotImplementedError(f"{type(self).__name__} has no affine_map.")


class EstimatorFactory(Protocol):
    """The signature of ``build_estimator``, for estimators that delegate to others."""

    def __call__(
        self, model: Model, names: Sequence[str], alternatives: Sequence[Model] = ()
    ) -> Estimator: ...


class CompositeEstimator(Estimator):
    """An estimator that combines the results of others, which share each mock."""

    def __init__(self, parts: Sequence[Estimator]) -> None:
        self._parts = parts
        self.affine_map = AffineMap.stack([part.affine_map for part in parts])
        self.refit_count = sum(part.refit_count for part in parts)

    @abstractmethod
    def combine(self, results: list[Estimates]) -> Estimates:
        """Return the estimates, given the result of each part."""

    def __call__(self, data: Floats) -> Estimates:
        return self.combine([part(data) for part in self._parts])

    def transform_projections(self, projections: Floats) -> Estimates:
        sizes = [len(part.affine_map.weights) for part in self._parts if part.affine_map]
        blocks = np.split(projections, np.cumsum(sizes[:-1], dtype=int), axis=1)
        pairs = zip(self._parts, blocks, strict=True)
        return self.combine([part.transform_projections(block) for part, block in pairs])


type Screen = Callable[[Floats, Floats], Mask]  # data, null modes -> (n, alternatives)


class ParameterSelector:
    """The entries of a model's theta that have the given ``names``.

    Attributes
    ----------
    matrix
        The selection matrix, shape (names, ndim), with a zero row for a fixed or absent parameter.
    fixed_values
        The value of each fixed parameter and 0 for the others, shape (names,).
    """

    def __init__(self, model: Model, names: Sequence[str]) -> None:
        names = [require_h0_name(model) if name == LOG_H0 else name for name in names]
        index_by_name = {name: index for index, name in enumerate(model.names)}
        self._indices = np.array([index_by_name.get(name, 0) for name in names], dtype=int)
        self._is_free = np.array([name in index_by_name for name in names], dtype=float)
        self.fixed_values = np.array([model.likelihood.fixed.get(name, 0.0) for name in names])
        self.matrix = np.zeros((len(names), model.ndim))
        self.matrix[np.arange(len(names)), self._indices] = self._is_free

    def __call__(self, theta: Floats) -> Floats:
        """Return the values, shape (..., names). A theta of NaN gives NaN for fixed ones too."""
        return self.fixed_values + theta[..., self._indices] * self._is_free


def compute_log_posterior_offset(model: Model, origin: Floats) -> float:
    """Return the normalising constants that ``delta_chi2`` excludes from the log-posterior.

    A prior whose logarithm is linear in theta is measured from ``origin``.
    """
    noise = model.likelihood.noise
    log_prior = model.log_prior(origin.clip(*model.bounds.T))
    prior_constant = log_prior + model.prior.compute_chi2(origin) / 2
    # Where shared factors are parameters, the likelihood is normalised without them.
    return prior_constant + (noise.marginal.log_determinant - noise.conditional.log_determinant) / 2
