"""``Likelihood``: a ladder model's design, noise and compiled terms, without its prior."""

from collections.abc import Hashable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fastladder.errors import InputError
from fastladder.execution.threads import serial_blas
from fastladder.inference.priors import Prior
from fastladder.inference.user_terms import require_priors
from fastladder.ladder.components.base import Contribution
from fastladder.ladder.components.cepheid_selection import (
    build_selection_columns,
    build_selection_equations,
)
from fastladder.ladder.components.resolved_options import ResolvedOptions
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.schema import Parameter, Role
from fastladder.ladder.data.system import MAX_PARAMETERS, Parameters
from fastladder.ladder.model.design import AugmentedDesign
from fastladder.ladder.model.layout import ParameterLayout
from fastladder.ladder.model.noise import Noise, build_noise
from fastladder.ladder.model.parameters import ParameterMap, resolve_fixed_values
from fastladder.ladder.model.pipeline import Pipeline
from fastladder.ladder.model.priors import build_prior, get_default_ranges
from fastladder.linalg.normal_equations import NormalEquations, make_woodbury_terms
from fastladder.validation import Floats, Integers
from fastladder_kernels.density import DensityTerm
from fastladder_kernels.terms.quadratic import get_gradient_slots

_MAX_SPANNING_COLUMNS = 48
_MAX_DENSE_NONLINEAR_VALUES = 400  # with more, a dense normal matrix is slower than the rows


class DataTerm(NamedTuple):
    """A term and its data's location: ``term.floats[slots]`` is a constant plus ``matrix @ y``."""

    term: DensityTerm
    slots: Integers
    matrix: sparse.csr_array


class Likelihood:
    """The likelihood of a ladder's rows, whose mean is ``system.design @ coefficients(theta)``.

    The analyses and the mocks work with this class; ``Model`` adds the prior and the public API.

    Attributes
    ----------
    ladder
        The final rows and columns.
    options
        The model's resolved options.
    contribution
        The sum of the components' contributions.
    layout
        The order of theta. ``parameters``, ``all_parameters``, ``names`` and ``fixed`` are its own.
    priors
        By parameter name: the ladder's, the components' and the user's.
    h0_parameter
        The name of 5 log10 H0; None if the model lacks it or fixes it.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.ladder = ladder = pipeline.ladder
        self.options = options = pipeline.options
        context = pipeline.build_context()
        self.contribution = context.contribution
        self.selection = self.contribution.selection
        self.priors = context.resolve_priors()
        h0_name = context.get_h0_name()
        self.fixed = resolve_fixed_values(options.fixed, h0_name)
        self.fixed |= ladder.get_cached(_get_offset_coefficients)
        self.h0_parameter = None if h0_name in self.fixed else h0_name
        self._is_gaussian_fixed_variance = not options.robust and not options.scatter
        self.layout = layout = self._build_layout()
        self.parameters, self.all_parameters = layout.parameters, layout.all_parameters
        self.names = layout.names
        self._validate_contribution()

    def _build_layout(self) -> ParameterLayout:
        factors: Parameters = ()
        scatters: Parameters = ()
        if not self._is_gaussian_fixed_variance:
            factors, scatters = self.noise.amplitudes, self.noise.scatter_parameters
        selection = self.selection.population_parameters or self.selection.host_parameters
        if self.contribution.user_functions:
            self._add_user_parameters((*factors, *scatters, *selection))
        return ParameterLayout(
            self.ladder, self.fixed, self.contribution.parameters, factors, scatters, selection
        )

    def _add_user_parameters(self, other_parameters: Parameters) -> None:
        """Create the parameters that a user's function names and that the model lacks."""
        existing = (*self.contribution.parameters, *other_parameters)
        existing_names = {parameter.name for parameter in existing}
        existing_names.update(self.ladder.names, self.selection_names)
        functions = [function.user_function for function in self.contribution.user_functions]
        new_names = require_priors(functions, existing_names, {*self.priors, *self.options.fixed})
        self.contribution += Contribution(tuple(Parameter(name, Role.USER) for name in new_names))

    def _validate_contribution(self) -> None:
        for name, _, _ in self.contribution.parameters:
            if name not in self.priors and name not in self.fixed:
                raise InputError(f"{name} needs a prior, or a fixed value.")
        if self.contribution.nonlinear_means and self._nonlinear_value_count > MAX_PARAMETERS:
            raise InputError(
                f"The Shifts have {self._nonlinear_value_count:,} distinct rows of data, which is "
                f"past the limit of {MAX_PARAMETERS:,}. Round the data, so that rows share their "
                "values."
            )

    @cached_property
    def parameter_map(self) -> ParameterMap:
        return ParameterMap(self.all_parameters, self.fixed, self.selection, self.contribution)

    def build_partial_prior(self) -> Prior:
        """Return the prior without its default ranges."""
        return build_prior(self.ladder, self.layout, self.priors, self.options)

    @property
    def default_ranges(self) -> tuple[Floats, ...]:
        """The result of ``get_default_ranges``, which a ladder's Gaussian linear models share."""
        if not (self._is_gaussian_fixed_variance and self.is_normal) or self.fixed:
            return get_default_ranges(self.parameters)
        key = self.options.selection, self.options.local_selection
        ranges_by_selection = self.ladder.get_cached(_make_range_cache)
        if key not in ranges_by_selection:
            ranges_by_selection[key] = get_default_ranges(self.parameters)
        return ranges_by_selection[key]

    @property
    def is_normal(self) -> bool:
        """Whether, for Gaussian rows, the likelihood is a normal function of the coefficients."""
        return not (
            self.contribution.nonlinear_means
            or self.contribution.terms
            or self.contribution.parameters
        )

    @property
    def is_linear(self) -> bool:
        """Whether the rows are the only term, and their mean is ``offset + design @ theta``."""
        return self.is_normal and not self.contribution.linear_coefficients

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached properties, since a pool sends the model to every worker."""
        return {name: value for name, value in vars(self).items() if name not in vars(Likelihood)}

    @property
    def selection_names(self) -> list[str]:
        return [parameter.name for parameter in self.selection.host_parameters]

    @cached_property
    def selection_design(self) -> sparse.csr_array:
        """The columns of ``selection_names``, (rows, selection terms)."""
        if not self.selection.host_parameters:
            return sparse.csr_array((len(self.ladder.y), 0))
        columns = self.ladder.get_cached(build_selection_columns).columns
        return columns @ sparse.csr_array(self.selection.mixing_matrix)

    @cached_property
    def _full_design(self) -> sparse.csr_array:
        """The columns of the ladder's and the selection's parameters, fixed ones included."""
        return sparse.hstack([self.ladder.design, self.selection_design], format="csr")

    @cached_property
    def _fixed_coefficients(self) -> Floats:
        """The fixed value for each column of ``_full_design``; NaN where it is free."""
        names = (*self.ladder.names, *self.selection_names)
        return np.array([self.fixed.get(name, np.nan) for name in names])

    @cached_property
    def design(self) -> sparse.csr_array:
        """The ladder's columns and the selection columns, less the fixed ones."""
        if not self.fixed:
            return self._full_design
        return self._full_design[:, np.flatnonzero(np.isnan(self._fixed_coefficients))]

    @cached_property
    def offset(self) -> Floats:
        """The fixed columns' part of the rows' mean, (rows,)."""
        return self._full_design @ np.nan_to_num(self._fixed_coefficients)

    def _build_noise(self, options: ResolvedOptions) -> Noise:
        """Build noise whose split of the covariance preserves the fit of every column."""
        means = self.contribution.nonlinear_means
        columns = [self._full_design, *(_build_spanning_columns(mean.columns) for mean in means)]
        return build_noise(self.ladder, options, options.scatter, sparse.hstack(columns, "csr"))

    @cached_property
    def noise(self) -> Noise:
        return self._build_noise(self.options)

    @cached_property
    def per_star_noise(self) -> Noise:
        """The noise with the Cepheids' blocks split, which gives each star's own variance."""
        robust = self.options.robust
        if robust is not True:
            robust = ("cepheids", *(robust or ()))
        return self._build_noise(self.options.override(robust=robust))

    @cached_property
    def system(self) -> AugmentedDesign:
        return AugmentedDesign(self.ladder, self.contribution, self.noise, self.selection_design)

    @property
    def is_gaussian(self) -> bool:
        """Whether every row is Gaussian, with a fixed covariance."""
        return self._is_gaussian_fixed_variance or not self.noise.non_gaussian_mask.any()

    @property
    def _nonlinear_value_count(self) -> int:
        return sum(mean.function.size for mean in self.contribution.nonlinear_means)

    @cached_property
    def _full_equations(self) -> NormalEquations:
        """The normal equations of a Gaussian model, for every coefficient."""
        ladder = self.ladder
        if self._is_gaussian_fixed_variance and not (
            self.contribution.nonlinear_means or self.contribution.parameters
        ):
            if not self.selection.host_parameters:
                return ladder.equations
            group_equations = ladder.get_cached(build_selection_equations)
            return group_equations.combine_columns(len(ladder.names), self.selection.mixing_matrix)
        return NormalEquations.build(
            self.system.design, ladder.y, self.noise.marginal, ladder.reference_point
        )

    @cached_property
    def equations(self) -> NormalEquations:
        """The normal equations of ``design`` with any linear coefficients; needs ``is_normal``."""
        equations = self._full_equations
        if self.contribution.linear_coefficients:
            equations = equations._replace(
                information_vector=equations.information_vector
                + self.parameter_map.log_likelihood_slopes
            )
        return (
            _condition_equations(equations, self._fixed_coefficients) if self.fixed else equations
        )

    @cached_property
    def prior_offset(self) -> Floats:
        """What the distance prior adds to the data, (rows,); zero without a Milky Way refit."""
        return self.pipeline.compute_prior_offset()

    def coefficients(self, theta: Floats) -> Floats:
        """Return the coefficients of ``system.design``, along the last axis."""
        return self.parameter_map.to_coefficients(theta)

    def compute_jacobian(self, theta: Floats) -> sparse.csr_array:
        """Return the coefficients' derivatives at one point, (coefficients, ndim)."""
        return self.parameter_map.compute_jacobian(theta)

    def predict_mean(self, theta: Floats) -> Floats:
        """Return the rows' mean at theta, with the shared factors at zero, (rows,)."""
        return self.system.predict_mean(self.coefficients(theta))

    def transform_terms(self, terms: list[DensityTerm]) -> list[DensityTerm]:
        """Return ``terms`` of the coefficients, plus the components' terms, as terms of theta."""
        return self.parameter_map.transform_terms(terms)

    @serial_blas
    def build_terms(self) -> list[DensityTerm]:
        """Return the compiled terms whose sum is the log-likelihood of theta."""
        if self.is_gaussian and self._nonlinear_value_count > _MAX_DENSE_NONLINEAR_VALUES:
            rows = self.system.design, self.ladder.y, self.noise.marginal
            return self.transform_terms(make_woodbury_terms(*rows, self.ladder.reference_point))
        if self.is_gaussian:
            return self.transform_terms([self._full_equations.make_term()])
        return self.transform_terms(
            [self.system.tiling.term, self.system.gaussian_equations.make_term()]
        )

    @serial_blas
    def build_data_terms(self) -> list[DataTerm]:
        """Return the rows' terms before ``transform_terms``, each with the location of its data.

        With other data written there, they are correct up to a constant.
        """
        if self.is_gaussian:
            weighted = self.noise.marginal.solve_sparse(self.system.design)
            return [_build_quadratic_data_term(self._full_equations, weighted)]
        system, non_gaussian_mask = self.system, self.noise.non_gaussian_mask
        identity = sparse.eye_array(len(non_gaussian_mask), format="csr")
        tiling = system.tiling
        transformed_rows = self.noise.transform.apply(identity)[np.flatnonzero(non_gaussian_mask)]
        data_matrix = sparse.diags_array(tiling.weights) @ transformed_rows
        gaussian_indices = np.flatnonzero(~non_gaussian_mask)
        weighted = self.noise.conditional.select_rows(~non_gaussian_mask).solve_sparse(
            system.design[gaussian_indices]
        )
        return [
            DataTerm(tiling.term, tiling.slots, data_matrix.tocsr()),
            _build_quadratic_data_term(
                system.gaussian_equations, identity[:, gaussian_indices] @ weighted
            ),
        ]

    def compute_chi2(self, theta: Floats) -> float:
        """Return the residuals' chi-square under the full covariance, whatever the rows' noise."""
        point = self.coefficients(theta)
        if self.is_gaussian and self._nonlinear_value_count <= _MAX_DENSE_NONLINEAR_VALUES:
            return self._full_equations.compute_chi2(point)
        residuals = self.ladder.y - self.system.predict_mean(point)
        scatter_variances = self.system.compute_scatter_variances(point)
        covariance = self.noise.add_scatter(self.noise.marginal, scatter_variances)
        return float(residuals @ covariance.solve(residuals))


def _get_offset_coefficients(ladder: Ladder) -> dict[str, float]:
    """Return the coefficient 1 for each column that is a known part of the mean."""
    return {ladder.names[column]: 1.0 for column in ladder.columns_of(Role.OFFSET)}


def _build_spanning_columns(columns: sparse.csr_array) -> sparse.csr_array:
    """Return a nonlinear mean's columns or, if they are many, their sums over runs of neighbours.

    Neighbours have similar data, so those sums span any smooth function of it.
    """
    column_count = columns.shape[1]
    if column_count <= _MAX_SPANNING_COLUMNS:
        return columns
    run_indices = np.arange(column_count) * _MAX_SPANNING_COLUMNS // column_count
    return columns @ sparse.csr_array(
        (np.ones(column_count), (np.arange(column_count), run_indices))
    )


def _make_range_cache(_: Ladder) -> dict[Hashable, tuple[Floats, ...]]:
    return {}


def _condition_equations(equations: NormalEquations, values: Floats) -> NormalEquations:
    """Return the equations of the columns whose value is NaN, with the others fixed at theirs."""
    is_free = np.isnan(values)
    centre = np.where(is_free, equations.centre, values)
    information_vector = equations.information_vector - equations.matrix @ (
        centre - equations.centre
    )
    return equations._replace(
        centre=centre[is_free],
        chi2=equations.compute_chi2(centre),
        information_vector=information_vector[is_free],
        matrix=equations.matrix[np.ix_(is_free, is_free)],
    )


def _build_quadratic_data_term(equations: NormalEquations, weighted: sparse.csr_array) -> DataTerm:
    """Return the term of ``equations``; ``weighted`` is the inverse covariance times the design."""
    column_indices = equations.nonzero_columns
    return DataTerm(
        equations.make_term(),
        get_gradient_slots(len(column_indices)),
        weighted.T.tocsr()[column_indices],
    )
