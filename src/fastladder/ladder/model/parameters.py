"""``ParameterMap``: the map from theta to the coefficients of a model's columns.

It has three steps, and most models need none: fixed values are inserted; a population's parameters
are replaced by its hosts' selection terms; and the values of any nonlinear means are appended,
starting at the next multiple of the SIMD width.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from scipy import sparse

from fastladder.errors import InputError, require_choice
from fastladder.ladder.components.base import Contribution, SelectionTerms
from fastladder.ladder.data.schema import Parameter
from fastladder.ladder.model import hierarchy
from fastladder.validation import Floats, Integers
from fastladder_kernels.density import Density, DensityTerm
from fastladder_kernels.runtime.simd import WIDTH, pad_size
from fastladder_kernels.terms.quadratic import make_quadratic_term
from fastladder_kernels.terms.transforms import make_gather_term, make_hierarchy_term
from fastladder_kernels.terms.vector_functions import VectorFunctionSet, make_nonlinear_mean_term


class ParameterMap:
    """The map for ``parameters``, which include the fixed ones and end with the selection's.

    Attributes
    ----------
    free_indices
        The indices of theta's entries in ``parameters``.
    linear_names
        The coefficients that precede the values of the nonlinear means.
    """

    def __init__(
        self,
        parameters: Sequence[Parameter],
        fixed: Mapping[str, float],
        selection: SelectionTerms,
        contribution: Contribution,
    ) -> None:
        self.parameters = parameters
        self._contribution = contribution
        self._host_count = len(selection.host_parameters) if selection.population_parameters else 0
        names = [parameter.name for parameter in parameters]
        self._fixed_values = np.array([fixed.get(name, np.nan) for name in names])
        self.free_indices: Integers = np.flatnonzero(np.isnan(self._fixed_values))
        other_count = len(names) - len(selection.population_parameters)
        self.linear_names = names[:other_count] + [
            parameter.name for parameter in selection.host_parameters[: self._host_count]
        ]
        for _, used_names, *_ in (*contribution.nonlinear_means, *contribution.terms):
            for name in used_names:
                require_choice("parameter for a Term or Shift", name, self.linear_names)

    def _get_indices(self, names: Sequence[str]) -> list[int]:
        return [self.linear_names.index(name) for name in names]

    @cached_property
    def _vector_functions(self) -> VectorFunctionSet:
        means = self._contribution.nonlinear_means
        return VectorFunctionSet(
            [mean.function for mean in means], [self._get_indices(mean.names) for mean in means]
        )

    @property
    def _has_fixed(self) -> bool:
        return len(self.free_indices) < len(self._fixed_values)

    @property
    def is_identity(self) -> bool:
        """Whether the coefficients are theta itself."""
        return not (self._has_fixed or self._host_count or self._contribution.nonlinear_means)

    @property
    def is_affine(self) -> bool:
        """Whether ``compute_jacobian`` is the same everywhere."""
        return not (self._host_count or self._contribution.nonlinear_means)

    def insert_fixed_values(self, theta: Floats) -> Floats:
        """Return theta with the fixed values inserted along the last axis."""
        if not self._has_fixed:
            return theta
        point = np.tile(self._fixed_values, (*theta.shape[:-1], 1))
        point[..., self.free_indices] = theta
        return point

    def to_linear_coefficients(self, theta: Floats) -> Floats:
        """Return the coefficients of ``linear_names``, along the last axis."""
        point = self.insert_fixed_values(theta)
        return hierarchy.to_centred(point, self._host_count) if self._host_count else point

    def to_coefficients(self, theta: Floats) -> Floats:
        """Return the coefficients of every column, along the last axis."""
        point = self.to_linear_coefficients(theta)
        if not self._contribution.nonlinear_means:
            return point
        rows = point.reshape(-1, point.shape[-1])
        padding = np.zeros((len(rows), -rows.shape[1] % WIDTH))
        return np.hstack([rows, padding, self._vector_functions.compute_values(rows)]).reshape(
            *point.shape[:-1], -1
        )

    def compute_jacobian(self, theta: Floats) -> sparse.csr_array:
        """Return the coefficients' derivatives at one point, (coefficients, ndim)."""
        linear_block = sparse.eye_array(len(self._fixed_values), format="csr")[:, self.free_indices]
        if self._host_count:
            linear_block = (
                hierarchy.compute_centring_jacobian(
                    self.insert_fixed_values(theta), self._host_count
                )
                @ linear_block
            )
        if not self._contribution.nonlinear_means:
            return linear_block.tocsr()
        jacobians = self._vector_functions.compute_jacobians(self.to_linear_coefficients(theta))
        padding = sparse.csr_array((-linear_block.shape[0] % WIDTH, len(theta)))
        nonlinear_blocks = [
            sparse.csr_array(jacobian.T) @ linear_block[indices]
            for jacobian, indices in zip(jacobians, self._vector_functions.indices, strict=True)
        ]
        return sparse.vstack([linear_block, padding, *nonlinear_blocks], format="csr")

    @property
    def log_likelihood_slopes(self) -> Floats:
        """The components' linear coefficients in the log-likelihood, by ``linear_names``."""
        slopes = np.zeros(len(self.linear_names))
        slopes[self._get_indices([*self._contribution.linear_coefficients])] = [
            *self._contribution.linear_coefficients.values()
        ]
        return slopes

    def transform_terms(self, terms: list[DensityTerm]) -> list[DensityTerm]:
        """Return ``terms`` of the coefficients, plus the components' terms, as terms of theta."""
        size = len(self.linear_names)
        if terms and self._contribution.nonlinear_means:
            inner = Density(pad_size(size) + self._vector_functions.width, terms)
            terms = [make_nonlinear_mean_term(inner, size, self._vector_functions)]
        terms = [*terms, *self._build_contribution_terms()]
        if self._host_count:
            terms = [make_hierarchy_term(Density(size, terms), self._host_count)]
        if self._has_fixed:
            sources = np.full(len(self._fixed_values), -1)
            sources[self.free_indices] = np.arange(len(self.free_indices))
            inner = Density(len(self._fixed_values), terms)
            terms = [make_gather_term(inner, sources, np.nan_to_num(self._fixed_values))]
        return terms

    def _build_contribution_terms(self) -> list[DensityTerm]:
        terms = [
            make_gather_term(Density(len(names), [term]), self._get_indices(names))
            for term, names in self._contribution.terms
        ]
        if self._contribution.linear_coefficients:
            indices = np.flatnonzero(self.log_likelihood_slopes)
            zero_precision = np.zeros((len(indices), len(indices)))
            terms.append(
                make_quadratic_term(
                    indices,
                    np.zeros(len(indices)),
                    0,
                    self.log_likelihood_slopes[indices],
                    zero_precision,
                )
            )
        return terms


def resolve_fixed_values(fixed: Mapping[str, float], h0_parameter: str | None) -> dict[str, float]:
    """Return ``fixed`` with a value of "H0" converted to one of 5 log10 H0."""
    values = dict(fixed)
    if h0_parameter and "H0" in values:
        if h0_parameter in values:
            raise InputError(f"Fix either H0 or {h0_parameter}, not both.")
        values[h0_parameter] = 5 * math.log10(values.pop("H0"))
    return values
