"""``ParameterLayout``: the order of a ladder model's parameters in theta."""

from collections.abc import Mapping
from itertools import accumulate

import numpy as np

from fastladder.errors import InputError, format_names
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.schema import Parameter
from fastladder.ladder.data.system import Parameters, validate_system_size
from fastladder.validation import Integers


class ParameterLayout:
    """The free parameters of a model, in five consecutive slices of theta.

    Attributes
    ----------
    parameters, names
        The entries of theta.
    all_parameters
        The same with the fixed parameters, in the same order.
    fixed
        The values of the fixed parameters, by name.
    ladder_slice
        The coefficients of the ladder's columns, the components' columns included.
    component_slice
        The other parameters of the components.
    factor_slice, scatter_slice
        The amplitudes of the shared noise factors, and the log10 of the free scatters.
    selection_slice
        The Cepheid selection terms or, in a hierarchical model, their population's parameters.
    """

    def __init__(
        self,
        ladder: Ladder,
        fixed: Mapping[str, float],
        components: Parameters,
        factors: Parameters,
        scatters: Parameters,
        selection: Parameters,
    ) -> None:
        added = (*components, *factors, *scatters, *selection)
        self.fixed = fixed
        self.all_parameters: tuple[Parameter, ...] = (*ladder.parameters, *added)
        self.parameters = self.all_parameters
        self.names = (*ladder.names, *[parameter.name for parameter in added])
        validate_system_size(0, len(self.names))
        if added and len(set(self.names)) < len(self.names):
            duplicates = {name for name in self.names if self.names.count(name) > 1}
            raise InputError(
                f"The model needs the names {format_names(duplicates)}: rename those columns."
            )
        self._groups = [ladder.parameters, components, factors, scatters, selection]
        if fixed:
            self._groups = [
                tuple(parameter for parameter in group if parameter.name not in fixed)
                for group in self._groups
            ]
            self.parameters = sum(self._groups, ())
            self.names = tuple(parameter.name for parameter in self.parameters)
            if not self.names:
                raise InputError("Every parameter is fixed, so there is nothing to fit.")

    def _get_slice(self, group_index: int) -> slice:
        edges = list(accumulate(map(len, self._groups[: group_index + 1]), initial=0))
        return slice(*edges[-2:])

    @property
    def ladder_slice(self) -> slice:
        return slice(0, len(self._groups[0]))

    @property
    def component_slice(self) -> slice:
        return self._get_slice(1)

    @property
    def factor_slice(self) -> slice:
        return self._get_slice(2)

    @property
    def scatter_slice(self) -> slice:
        return self._get_slice(3)

    @property
    def selection_slice(self) -> slice:
        return self._get_slice(4)

    @property
    def component_indices(self) -> Integers:
        """The indices in theta that ``component_slice`` covers."""
        return np.arange(len(self.names))[self.component_slice]
