"""``Model``: a ladder with its components, noise and priors, as a ``Posterior``."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse

from fastladder.errors import InputError, format_names
from fastladder.execution.threads import serial_blas
from fastladder.inference.adaptation import Reparameterisation
from fastladder.inference.closed_form import ClosedForm
from fastladder.inference.density import as_points
from fastladder.inference.evidence import Evidence, compute_grid_evidence, compute_normal_evidence
from fastladder.inference.mode_scan import ScanSpace
from fastladder.inference.modes import Modes
from fastladder.inference.optimisation import Laplace
from fastladder.inference.posterior import Changes, ComparisonInfo, Posterior
from fastladder.ladder.components.base import OptionComponent
from fastladder.ladder.components.colour_noise import COLOUR_NOISE_OFFSET, FixedRatioColourNoise
from fastladder.ladder.components.prepared_ladder import PreparedLadder
from fastladder.ladder.components.registry import BUILT_IN_COMPONENTS
from fastladder.ladder.components.resolved_options import ResolvedOptions, has_rejected_rows
from fastladder.ladder.components.row_cuts import drop_rejected_rows
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.schema import Role, get_column_indices
from fastladder.ladder.model import hierarchy, variation
from fastladder.ladder.model.clipping import clip_outliers
from fastladder.ladder.model.description import describe_model
from fastladder.ladder.model.fit import LadderFit
from fastladder.ladder.model.initialisation import (
    estimate_hierarchical_mode,
    estimate_log_scatters,
    make_initial_point,
    run_irls,
    validate_user_functions,
)
from fastladder.ladder.model.likelihood import Likelihood
from fastladder.ladder.model.mode_candidates import propose_mode_candidates
from fastladder.ladder.model.pipeline import Pipeline
from fastladder.ladder.model.priors import extend_scatter_ranges, fill_ranges
from fastladder.ladder.model.scale_setting import raise_if_unanchored
from fastladder.ladder.model.standard_variants import list_standard_variants
from fastladder.ladder.model.structure import (
    Structure,
    classify_structure,
    is_normal_in_coefficients,
)
from fastladder.linalg.normal_equations import SingularSystemError
from fastladder.options.base import merge_options
from fastladder.options.ladder import Options
from fastladder.validation import Floats, Mask
from fastladder_kernels.density import DensityTerm

# Their priors are part of the method, and not ranges that are only meant to be wide.
_INFORMATIVE_PRIOR_ROLES = (
    Role.FACTOR,
    Role.SCATTER,
    Role.SELECTION_DEVIATION,
    Role.SELECTION_SPREAD,
)
_MIN_UNTRUNCATED_DISTANCE_SD = 5.0  # standard deviations between a normal posterior and any bound
_DEFAULT_OPTIONS = Options()
_DENSITY_ATTRIBUTES = (
    "density",
    "log_likelihood",
    "log_likelihood_and_gradient",
    "log_posterior",
    "log_posterior_and_gradient",
    "log_prior",
    "prior_transform",
)


class Model(Posterior[LadderFit]):
    """The posterior of a ladder. The keywords are the fields of ``Options``.

    Attributes
    ----------
    options, input_ladder
        Exactly what was passed.
    resolved_options
        The options with the defaults that depend on each other, or on the ladder, filled in.
    ladder
        The rows and columns that are fitted, after every component and any clipping.
    parameters
        The name, role and host of each entry of theta.
    layout
        The slices of theta: the ladder's parameters, then those of further physics, the
        amplitudes of shared noise factors, the log10 of free scatters, and the selection terms.
    structure
        The form of the posterior, which selects the algorithms.
    component_types
        The components that options can turn on. A subclass may append its own.

    Examples
    --------
    >>> import fastladder as fl
    >>> fit = fl.Model(fl.load("example"), selection="shared").fit()
    >>> 65 < fit.h0.mean < 80
    True
    """

    _fit_type = LadderFit
    component_types: ClassVar[tuple[type[OptionComponent], ...]] = BUILT_IN_COMPONENTS

    def __init__(self, ladder: Ladder, options: Options = _DEFAULT_OPTIONS, **changes: Any) -> None:
        if not isinstance(ladder, Ladder):
            raise InputError(
                f"Model takes a Ladder, not a {type(ladder).__name__}. fastladder.load opens a "
                "name or a file, and Ladder.from_tables takes tables."
            )
        self._build(ladder, options.replace(**changes) if changes else options)

    def __init_subclass__(cls) -> None:
        if overridden := [
            name for name in _DENSITY_ATTRIBUTES if getattr(cls, name) is not getattr(Model, name)
        ]:
            raise InputError(
                f"{cls.__name__} overrides {format_names(overridden)}, which fits and mocks would "
                "not see: they call compiled code. Use Model(terms=[...]) with a Term or a Shift."
            )

    def _build(
        self,
        ladder: Ladder,
        options: Options,
        optional_names: Collection[str] = (),
        parent: Pipeline | None = None,
    ) -> None:
        """Set up the model. ``parent`` may save work, and never changes the result.

        The priors and fixed values of ``optional_names`` are dropped if the model lacks those.
        """
        self.options = options
        self.input_ladder = ladder
        self.resolved_options = resolved = ResolvedOptions.from_options(options, ladder)
        with serial_blas:
            retained_mask = self._clip_outliers(options.clip) if options.clip else None
            pipeline = Pipeline(ladder, resolved, self.component_types, retained_mask, parent)
            self.likelihood = likelihood = Likelihood(pipeline)
            if options.priors or options.fixed:
                usable = variation.drop_unknown_parameters(
                    options, likelihood.layout, optional_names
                )
                if usable is not options:
                    self._build(ladder, usable, parent=pipeline)
                    return
            self.ladder = likelihood.ladder
            self.layout = likelihood.layout
            self.parameters = likelihood.parameters
            self.names = likelihood.names
            self.h0_parameter = likelihood.h0_parameter
            try:
                self._solve_initial()
            except SingularSystemError as error:
                raise_if_unanchored(self.ladder, error)
                raise

    def _solve_initial(self) -> None:
        """Find the exact solution or an initial estimate, and complete the prior around it."""
        likelihood = self.likelihood
        self.prior = prior = likelihood.build_partial_prior()
        self.structure = classify_structure(likelihood, prior)
        if self.structure is Structure.CLOSED_FORM:
            self._solution = likelihood.equations.solve(prior, self.names)
        else:
            initial_point = make_initial_point(likelihood, prior)
            validate_user_functions(likelihood, prior, initial_point)
            log_scatters = estimate_log_scatters(likelihood, initial_point)
            extend_scatter_ranges(
                prior,
                {k: x for k, x in log_scatters.items() if self.names[k] not in likelihood.priors},
            )
            self._solution = run_irls(likelihood, prior, initial_point)
        self._sd = self._solution.sd
        fill_ranges(prior, likelihood.default_ranges, self._solution.mean, self._sd)

    def _raise_deferred_errors(self) -> None:
        for function in self.likelihood.contribution.user_functions:
            function.raise_deferred_error()

    def variant(self, ladder: Ladder | None = None, **changes: Any) -> Self:
        """Return this model with some options changed, or on other data.

        Whatever is not named is kept, and the result equals the model built directly from the
        merged options. ``priors``, ``fixed`` and ``columns`` merge by name. A ``Term`` or ``Shift``
        replaces one of the same class on the same parameters, and is otherwise added. An empty
        collection clears its option, and ``fixed={"x": None}`` frees one parameter. An inherited
        option that names hosts, rows or parameters which the variant lacks is dropped.

        Parameters
        ----------
        ladder
            In place of ``input_ladder``.
        changes
            Fields of ``Options``, cuts of ``Ladder.select``, and options of ``load`` such as
            ``reddening=0.3``. The data is loaded again for those, with its cuts and blinding.

        Examples
        --------
        >>> import fastladder as fl
        >>> model = fl.Model(fl.load("example"), fixed={"Z_W": 0.0})
        >>> list(model.variant(fixed={"b_W": -3.3}, max_period=60).options.fixed)
        ['Z_W', 'b_W']
        """
        if ladder is None:
            ladder = self.input_ladder
        elif not isinstance(ladder, Ladder):
            raise InputError(f"ladder must be a Ladder or None, not a {type(ladder).__name__}.")
        ladder, option_changes = variation.apply_data_changes(ladder, self.options, changes)
        variation.validate_removed_names(option_changes, self.layout)
        inherited, pipeline = self.options, self.likelihood.pipeline
        if ladder is not self.input_ladder:
            inherited = variation.restrict_options(inherited, pipeline, ladder)
        options = merge_options(inherited, option_changes)
        if isinstance(ladder, PreparedLadder):
            ladder = variation.update_prepared_ladder(ladder, pipeline, inherited, options)
        return self._build_variant(ladder, options, pipeline)

    def _build_variant(
        self, ladder: Ladder, options: Options, parent: Pipeline | None = None
    ) -> Self:
        """Return a model of this class, whose ``__init__`` may take other arguments."""
        model = object.__new__(type(self))
        if type(self) is not Model:  # copy the subclass's own attributes; _build resets the rest
            vars(model).update(
                (name, value)
                for name, value in vars(self).items()
                if not isinstance(getattr(type(self), name, None), cached_property)
            )
        model._build(ladder, options, (*self.options.priors, *self.options.fixed), parent)
        return model

    def apply_changes(self, changes: Changes) -> Self:
        return self.variant(**changes)

    def get_standard_variants(self) -> dict[str, Changes]:
        return list_standard_variants(self.input_ladder, self.options)

    def _get_sample_defaults(self) -> dict[str, Any]:
        """Return the resolved values of the options whose defaults decide the rows."""
        resolved = self.resolved_options
        return {"keep_rejected": resolved.keep_rejected, "milky_way": resolved.milky_way}

    def vary_on_same_sample(self, **changes: Any) -> Self:
        """Return ``variant(**changes)`` with this model's rejected stars and Milky Way rows.

        Their defaults depend on the noise and the distance prior, so a plain variant may differ.
        """
        model = self.variant(**self._get_sample_defaults() | changes)
        is_extended = model.resolved_options.keep_rejected > self.resolved_options.keep_rejected
        if is_extended and self.input_ladder.get_cached(has_rejected_rows):
            return model.variant(self.input_ladder.get_cached(drop_rejected_rows))
        return model

    def match_covariate_noise(self, models: Collection[object]) -> Self:
        """Return this model conditioned on its noisy colours, if any of ``models`` is.

        A model that fits the reddening ratio accounts for ``colour_error``. Its likelihood is
        comparable only with that of a model that does so too.
        """
        is_required = COLOUR_NOISE_OFFSET not in self.ladder.parameters and any(
            isinstance(model, Model) and COLOUR_NOISE_OFFSET in model.ladder.parameters
            for model in models
        )
        return self.variant(terms=[FixedRatioColourNoise()]) if is_required else self

    def without_sample_components(self) -> Self:
        """Return this model without the components for which ``can_redraw_data`` is false."""
        if self.can_redraw_data:
            return self
        pipeline = self.likelihood.pipeline
        options = variation.replace_components(
            self.options, pipeline, lambda component: None if component.sample_key else component
        )
        return self._build_variant(self.input_ladder, options, pipeline)

    @property
    def sample_options(self) -> dict[str, Any]:
        """By name, the options that fit other data than the rows, or model their selection."""
        return {
            component.option: getattr(self.options, component.option)
            for component in self.likelihood.pipeline.components
            if component.sample_key
        }

    @property
    def can_redraw_data(self) -> bool:
        """Whether a mock of the rows is a draw of all the data that the likelihood describes."""
        return not self.sample_options

    def with_data(self, y: Floats) -> Self:
        """Return this model for other data on the rows of ``ladder``, shape (rows,).

        Those rows are final: they are neither clipped nor refitted again.
        """
        return self._with_final_ladder(self.ladder.with_data(y))

    def subset(self, keep: Mask) -> Self:
        """Return this model for the rows of ``ladder`` where ``keep`` is true, without clipping."""
        ladder = self.likelihood.noise.attach_cached_split(self.ladder)
        return self._with_final_ladder(ladder.subset(keep))

    def with_shared_split(self, other: Model) -> Self:
        """Return this model with the split of the covariance that ``other`` has for its rows."""
        ladder = other.likelihood.noise.attach_cached_split(self.ladder, any_design=True)
        return self._with_final_ladder(ladder)

    def _with_final_ladder(self, ladder: Ladder) -> Self:
        """Return this model for ``ladder``, which derives from ``self.ladder``."""
        pipeline = self.likelihood.pipeline
        prepared = pipeline.mark_prepared(ladder)
        options = variation.restrict_options(self.options, pipeline, prepared)
        return self._build_variant(prepared, options.replace(clip=None))

    @cached_property
    def _unclipped_variant(self) -> Self:
        return self.vary_on_same_sample(clip=None)

    @property
    def unclipped(self) -> Self:
        """This model on all the rows that clipping chose from; itself if it is not clipped."""
        return self._unclipped_variant if self.options.clip else self

    @property
    def retained_mask(self) -> Mask:
        """The rows of ``unclipped.ladder`` that are in ``ladder``."""
        mask = self.likelihood.pipeline.retained_mask
        return np.ones(len(self.ladder.y), dtype=bool) if mask is None else mask.copy()

    @property
    def clipping_model(self) -> Self:
        """The model whose residuals decide clipping: Gaussian, with at most one selection term."""
        changes = {"clip": None, "robust": False, "selection": self.options.selection and "shared"}
        options = self.options.replace(**self._get_sample_defaults(), **changes)
        return self._build_variant(self.input_ladder, options)

    def _clip_outliers(self, threshold: float) -> Mask:
        full_model = self.clipping_model

        def compute_pulls(ladder: Ladder) -> Floats:
            is_full = ladder is full_model.ladder
            model = full_model if is_full else full_model._with_final_ladder(ladder)
            system = model.likelihood.system
            point = model.likelihood.coefficients(model.laplace.point)
            variances = system.noise.marginal.variances + system.compute_scatter_variances(point)
            return (ladder.y - system.predict_mean(point)) / np.sqrt(variances)

        return clip_outliers(full_model.ladder, threshold, compute_pulls)

    @property
    def selection_names(self) -> list[str]:
        """The names of the selection terms: ``s``, or one for each host."""
        return self.likelihood.selection_names

    @property
    def design(self) -> sparse.csr_array:
        """The free columns of the ladder and the selection, (rows, coefficients)."""
        return self.likelihood.design

    def _build_likelihood_terms(self) -> list[DensityTerm]:
        return self.likelihood.build_terms()

    @cached_property
    def initial_estimate(self) -> Laplace:
        """The point and covariance from which the search for the mode starts."""
        return Laplace(self._solution.mean.clip(*self.bounds.T), self._solution.covariance)

    def _compute_initial_estimate(self) -> Laplace:
        if self.structure is Structure.HIERARCHICAL:
            return estimate_hierarchical_mode(self.likelihood, self.prior, self.initial_estimate)
        return self.initial_estimate

    @property
    def initial_distribution(self) -> Modes:
        """The samplers' initial distribution. A hierarchical mode lies far from most draws."""
        if self.structure is Structure.HIERARCHICAL and not self.modes.is_multimodal:
            return Modes.from_mode(self.initial_estimate)
        return self.modes

    def make_reparameterisation(self) -> Reparameterisation:
        coordinates = super().make_reparameterisation()
        if self.modes.is_multimodal:
            return coordinates
        if self.structure is Structure.HIERARCHICAL:
            coordinates = hierarchy.build_reparameterisation(
                self.parameters, self._solution, self.prior
            )
        ridges = [
            ridge
            for component in self.likelihood.pipeline.components
            for ridge in component.find_ridges(self.parameters)
        ]
        return replace(coordinates, dependences=ridges)

    @cached_property
    def _is_untruncated(self) -> bool:
        mean = self._solution.mean
        bound_distances_sd = np.minimum(mean - self.prior.lower, self.prior.upper - mean) / self._sd
        if (
            self.structure is Structure.HIERARCHICAL
        ):  # the mixture integrates over tau within its bounds
            bound_distances_sd = bound_distances_sd[
                [parameter.role is not Role.SELECTION_SPREAD for parameter in self.parameters]
            ]
        return bool(bound_distances_sd.min() > _MIN_UNTRUNCATED_DISTANCE_SD)

    @cached_property
    def modes(self) -> Modes:
        """The highest maximum found, and any others of significant mass behind a barrier."""
        if self.structure is Structure.CLOSED_FORM and self._is_untruncated:
            return Modes.from_mode(self._compute_initial_estimate())
        if self.options.distance_prior == "volume" and self.resolved_options.robust:
            self._require_constrained_hosts()
        return super().modes

    def _require_constrained_hosts(self) -> None:
        """Raise if the volume prior's exponential growth outweighs the tails of a host's rows."""
        columns = get_column_indices(self.parameters, Role.DISTANCE)
        columns = columns[self.prior.log_density_slope[columns] > 0]
        farthest = np.tile(self.initial_estimate.point, (len(columns), 1))
        farthest[np.arange(len(columns)), columns] = self.prior.upper[columns]
        log_posterior_changes = self.log_posterior(farthest) - self.log_posterior(
            self.initial_estimate.point
        )
        if hosts := [self.parameters[column].host for column in columns[log_posterior_changes > 0]]:
            raise InputError(
                f"The volume prior outweighs the few robust rows of {format_names(hosts, 4)}, "
                "which would go to the far end of their range. Drop those hosts, keep their rows "
                "Gaussian by naming other kinds in robust, or use the modulus prior."
            )

    def _get_scan_space(self) -> ScanSpace:
        contribution = self.likelihood.contribution
        user_names = {
            name
            for function in contribution.user_functions
            for name in function.user_function.parameters
        }
        indices = [
            index
            for index, (name, role, _) in enumerate(self.parameters)
            if name in user_names or (role is Role.USER and index in self.layout.component_indices)
        ]
        # A linear regression does not hold far along the parameter of a nonlinear mean.
        nonlinear_names = {name for mean in contribution.nonlinear_means for name in mean.names}
        return ScanSpace(indices, [k for k in indices if self.names[k] not in nonlinear_names])

    def _propose_mode_starts(self, mode: Laplace) -> Floats:
        user_indices = [
            index
            for index in self.layout.component_indices
            if self.parameters[index].role is Role.USER
        ]
        user_grid = self.prior.make_axis_grid(mode.point, user_indices)
        return np.vstack([propose_mode_candidates(self.likelihood, mode), user_grid])

    def closed_form(self) -> ClosedForm | None:
        match self.structure:
            case Structure.CLOSED_FORM if self._is_untruncated:
                return ClosedForm.from_normal(self.names, *self._solution, self.h0_parameter)
            case Structure.HIERARCHICAL if self._is_normal_mixture() and self._is_untruncated:
                return hierarchy.compute_exact_mixture(
                    self.likelihood.equations,
                    self.prior,
                    self.names,
                    self.selection_names,
                    self.h0_parameter,
                )
        return None

    def _is_normal_mixture(self) -> bool:
        """Return whether a hierarchical posterior is normal at each value of tau."""
        likelihood = self.likelihood
        has_deviation_prior = any(
            parameter.role is Role.SELECTION_DEVIATION and parameter.name in likelihood.priors
            for parameter in self.parameters
        )
        if likelihood.fixed or has_deviation_prior:
            return False
        return is_normal_in_coefficients(likelihood, self.prior)

    def compute_exact_evidence(self) -> Evidence | None:
        if self.structure is Structure.CLOSED_FORM:
            return compute_normal_evidence(self, *self._solution)
        mixture = self.closed_form()
        return compute_grid_evidence(self, mixture) if mixture else None

    @property
    def row_count(self) -> int:
        return len(self.ladder.y)

    @property
    def data_fingerprint(self) -> str:
        """A SHA-256 of the sorted data and of the components' ``sample_key``.

        It leaves out the columns and the errors, which belong to the model.
        """
        keys = filter(None, (entry.sample_key for entry in self.likelihood.pipeline.components))
        digest = hashlib.sha256(np.sort(self.ladder.y).tobytes())
        digest.update("\n".join(keys).encode())
        return digest.hexdigest()

    def get_comparison_info(self) -> ComparisonInfo:
        prior, layout = self.prior, self.layout
        normal_indices = {*np.flatnonzero(prior.precision), *prior.truncated}
        indices = range(self.ndim)
        return ComparisonInfo(
            prior_row_count=len(normal_indices.intersection(indices[layout.ladder_slice])),
            latent_indices=[k for k in indices[layout.factor_slice] if prior.precision[k]],
            default_range_names=[
                name
                for name, role, _ in self.parameters
                if name not in self.likelihood.priors and role not in _INFORMATIVE_PRIOR_ROLES
            ],
        )

    def reported(self, theta: Floats) -> dict[str, Floats]:
        columns = super().reported(theta)
        if self.structure is Structure.HIERARCHICAL:
            names = self.selection_names
            values = self.likelihood.parameter_map.to_linear_coefficients(theta)[..., -len(names) :]
            columns |= zip(names, np.moveaxis(values, -1, 0), strict=True)
        return columns

    @serial_blas
    def chi2(self, theta: Floats) -> float:
        """Return the residuals' chi-square under the full covariance, whatever the rows' noise.

        A normal prior on one of the ladder's parameters counts as one more row; a Term does not.
        """
        point = as_points("theta", theta, self.ndim, self.names).reshape(self.ndim)
        return self.likelihood.compute_chi2(point) + self.prior.compute_chi2(
            point[self.layout.ladder_slice]
        )

    def describe(self) -> dict[str, Any]:
        return describe_model(self.likelihood, type(self.options))

    def __repr__(self) -> str:
        options = {
            name: getattr(self.resolved_options, name) for name in self.options.get_settings()
        }
        text = ", ".join(
            f"{name}={dict(value) if isinstance(value, Mapping) else value!r}"
            for name, value in options.items()
            if value
        )
        return f"<Model: {len(self.ladder.y)} rows, {self.ndim} parameters, {text}>"
