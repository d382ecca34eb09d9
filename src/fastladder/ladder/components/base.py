"""``Component``, the protocol of all physics in a ladder's model, and what a component returns."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy import sparse

from fastladder.errors import InputError
from fastladder.inference.adaptation import QuadraticDependence
from fastladder.inference.priors import AnyPrior, convert_h0_prior, require_prior
from fastladder.inference.user_terms import BoundUserFunction
from fastladder.ladder.components.resolved_options import ResolvedOptions
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.schema import Parameter, Role
from fastladder.options.priors import Normal, Range
from fastladder.validation import Floats
from fastladder_kernels.density import DensityTerm
from fastladder_kernels.terms.vector_functions import VectorFunction

VOLUME_PRIOR_SLOPE = 0.6 * math.log(10)  # of ln(r^2 dr), per magnitude of distance modulus


class NonlinearMean(NamedTuple):
    """A summand of the rows' mean: ``columns`` times ``function`` of the parameters ``names``."""

    function: VectorFunction
    names: tuple[str, ...]
    columns: sparse.csr_array


class NamedTerm(NamedTuple):
    """A compiled summand of the log-likelihood, as a function of the parameters ``names``."""

    term: DensityTerm
    names: tuple[str, ...]


class SelectionTerms(NamedTuple):
    """The Cepheid selection parameters, which end theta.

    Attributes
    ----------
    host_parameters
        The coefficients of the selection columns.
    mixing_matrix
        How those columns combine the columns of the Cepheid groups, (groups, host_parameters).
    population_parameters
        In a hierarchical model, the parameters that replace ``host_parameters`` in theta.
    """

    host_parameters: tuple[Parameter, ...] = ()
    mixing_matrix: Floats = np.empty((0, 0))
    population_parameters: tuple[Parameter, ...] = ()


NO_SELECTION = SelectionTerms()


@dataclass(frozen=True)
class Contribution:
    """What a component adds to the likelihood. It may refer to any parameter of the model.

    Attributes
    ----------
    parameters
        The new parameters.
    priors
        Default priors by name. A new parameter without one needs the user's prior.
    initial_values
        Where the search for the mode starts; the default is the centre of the prior.
    nonlinear_means, terms
        Summands of the rows' mean, and of the log-likelihood.
    linear_coefficients
        By name, c in a summand ``c * parameter`` of the log-likelihood. It keeps a closed form.
    selection
        The Cepheid selection parameters.
    extra_data
        Labels of the data that ``terms`` fit, beyond the ladder's rows.
    warnings, citations
        Text for every result of the model.
    user_functions
        The users' functions in ``nonlinear_means`` and ``terms``. The model validates them, and
        creates any parameter of theirs that it lacks.
    """

    parameters: tuple[Parameter, ...] = ()
    priors: Mapping[str, Normal | Range] = field(default_factory=dict)
    initial_values: Mapping[str, float] = field(default_factory=dict)
    nonlinear_means: tuple[NonlinearMean, ...] = ()
    terms: tuple[NamedTerm, ...] = ()
    linear_coefficients: Mapping[str, float] = field(default_factory=dict)
    selection: SelectionTerms = NO_SELECTION
    extra_data: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    citations: tuple[str, ...] = ()
    user_functions: tuple[BoundUserFunction, ...] = ()

    def __add__(self, other: Contribution) -> Contribution:
        if other is EMPTY_CONTRIBUTION:
            return self
        if self is EMPTY_CONTRIBUTION:
            return other
        linear_coefficients = dict(self.linear_coefficients)
        for name, coefficient in other.linear_coefficients.items():
            linear_coefficients[name] = linear_coefficients.get(name, 0.0) + coefficient
        return Contribution(
            parameters=self.parameters + other.parameters,
            priors={**self.priors, **other.priors},
            initial_values={**self.initial_values, **other.initial_values},
            nonlinear_means=self.nonlinear_means + other.nonlinear_means,
            terms=self.terms + other.terms,
            linear_coefficients=linear_coefficients,
            selection=other.selection if other.selection.host_parameters else self.selection,
            extra_data=self.extra_data + other.extra_data,
            warnings=tuple(dict.fromkeys(self.warnings + other.warnings)),
            citations=tuple(dict.fromkeys(self.citations + other.citations)),
            user_functions=self.user_functions + other.user_functions,
        )


EMPTY_CONTRIBUTION = Contribution()


class ModelContext:
    """The state of a model under construction, which ``build_contribution`` may read.

    Attributes
    ----------
    ladder
        The final rows and columns.
    options
        The model's resolved options.
    contribution
        The sum of the earlier components' contributions.
    """

    def __init__(self, ladder: Ladder, options: ResolvedOptions) -> None:
        self.ladder = ladder
        self.options = options
        self.contribution = EMPTY_CONTRIBUTION
        self._cache: dict[Callable[..., Any], Any] = {}

    def get_cached[Result](self, function: Callable[[ModelContext], Result]) -> Result:
        """Return ``function(self)``, computed once for all the components that share it."""
        if function not in self._cache:
            self._cache[function] = function(self)
        result: Result = self._cache[function]
        return result

    def get_h0_name(self) -> str | None:
        """Return the name of 5 log10 H0, be it the ladder's parameter or a component's."""
        added = self.contribution.parameters
        return self.ladder.h0_parameter or next(
            (parameter.name for parameter in added if parameter.role is Role.H0), None
        )

    def resolve_priors(self) -> dict[str, AnyPrior]:
        """Return the priors by name: the ladder's, then the components', then the user's.

        None removes a prior, and a prior on "H0" is converted to one on 5 log10 H0.
        """
        priors = {**self.ladder.priors, **self.contribution.priors, **self.options.priors}
        h0_name = self.get_h0_name()
        resolved: dict[str, AnyPrior] = {}
        for name, prior in priors.items():
            if prior is None:
                resolved.pop(h0_name if name == "H0" and h0_name else name, None)
            elif name == "H0" and h0_name:
                resolved[h0_name] = convert_h0_prior(require_prior(name, prior))
            else:
                resolved[name] = require_prior(name, prior)
        return resolved


class Stage(IntEnum):
    """When a component's ``transform_ladder`` runs. Sigma clipping comes just before COLUMNS."""

    ROWS = 1  # removes or adds rows
    TRANSFORMS = 2  # changes the rows' data, covariance or labels
    COLUMNS = 3  # appends columns, and leaves the rows as they are


class Component:
    """One piece of physics in a ladder's model. Every method has a default that does nothing.

    Pass an instance in ``Model(terms=[...])``, or subclass ``OptionComponent`` to give it an
    option of its own. A component is an immutable value, such as a frozen dataclass. The model
    runs every ``transform_ladder`` in the order of ``stage``, then every ``build_contribution``.

    Attributes
    ----------
    stage
        When ``transform_ladder`` runs; None if the component does not change the ladder.
    option
        The option that holds the component.

    Examples
    --------
    >>> import fastladder as fl
    >>> class QuadraticSlope(Component):
    ...     stage = Stage.COLUMNS
    ...
    ...     def transform_ladder(self, ladder):
    ...         log_period = np.log10(ladder.rows["period"]) - 1
    ...         return ladder.with_columns({"c_W": log_period.fillna(0.0) ** 2})
    >>> fl.Model(fl.load("example"), terms=[QuadraticSlope()]).names[-1]
    'c_W'
    """

    stage: ClassVar[Stage | None] = None
    option: ClassVar[str] = "terms"

    def __init_subclass__(cls) -> None:
        if cls.stage is None and cls.transform_ladder is not Component.transform_ladder:
            raise InputError(
                f"{cls.__name__} defines transform_ladder, so it must set `stage` to Stage.ROWS, "
                "Stage.TRANSFORMS or Stage.COLUMNS."
            )

    @property
    def key(self) -> str:
        """The name under which a ``PreparedLadder`` records that this component was applied."""
        return f"{type(self).__module__}.{type(self).__qualname__}"

    @property
    def sample_key(self) -> str:
        """A label if the component fits other data than the rows, or models their selection.

        Mocks of the rows cannot redraw such data, and models with different labels have
        likelihoods that cannot be compared. The default is "".
        """
        return ""

    def transform_ladder(self, ladder: Ladder) -> Ladder:
        """Return ``ladder`` with this component's rows, data or columns."""
        return ladder

    def build_contribution(self, context: ModelContext) -> Contribution:
        """Return the parameters, priors and terms that this component adds to the likelihood."""
        return EMPTY_CONTRIBUTION

    def restrict_to(self, old: Ladder, new: Ladder) -> Self | None:
        """Return this component for a variant on ``new``, or None if it has nothing to act on."""
        return self

    def find_ridges(self, parameters: Sequence[Parameter]) -> list[QuadraticDependence]:
        """Return the curved degeneracies among the free ``parameters``, for NUTS to straighten."""
        return []

    def get_option_value(self) -> Any:
        """Return this component as the value of ``option``, or as an element of ``terms``."""
        return self

    def describe(self) -> dict[str, Any] | None:
        """Return this component's entry in a result's ``terms``, as JSON values.

        None means that the record has it already, as an option or as a user's function.
        """
        settings = {name: repr(value) for name, value in vars(self).items()}
        return {"component": type(self).__qualname__, "settings": settings}


@dataclass(frozen=True)
class OptionComponent(Component):
    """A component that the field ``option`` of ``Options`` turns on, with that field's ``value``.

    A model looks for the classes in its ``component_types``.
    """

    value: Any

    @classmethod
    def from_options(cls, options: ResolvedOptions, ladder: Ladder) -> Self | None:
        """Return the component for a model of the input ``ladder``, or None if it is off."""
        value = getattr(options, cls.option)
        return cls(value) if value else None

    def get_option_value(self) -> Any:
        return self.value

    def describe(self) -> None:
        return None
