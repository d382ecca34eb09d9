"""A ladder model's prior: the distance and H0 priors, the user's, and wide default ranges."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from fastladder.distances import LOG_H0_PER_MAGNITUDE
from fastladder.errors import InputError
from fastladder.inference.priors import AnyPrior, Prior
from fastladder.ladder.components.base import VOLUME_PRIOR_SLOPE
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.schema import Parameter, Role, get_column_indices
from fastladder.ladder.model.layout import ParameterLayout
from fastladder.options.ladder import Options
from fastladder.options.priors import Normal, Range
from fastladder.validation import Floats

_PRIORS_BY_ROLE: dict[Role, Normal | Range] = {
    Role.FACTOR: Normal(0.0, 1.0),
    Role.SELECTION_DEVIATION: Normal(0.0, 1.0),
    Role.SCATTER: Range(-3.0, 0.3),  # log10(scatter): 0.001 to 2 mag
    Role.SELECTION_SPREAD: Range(0.0, 1.5),
}
_DEFAULT_RANGES = {
    Role.H0: (5 * math.log10(30), 5 * math.log10(150)),
    Role.DISTANCE: (10, 45),
    Role.CEPHEID_MAGNITUDE: (-20, 10),
    Role.SLOPE: (-5, -1),
    Role.METALLICITY: (-3, 3),
    Role.ZERO_POINT: (-2, 2),
    Role.SUPERNOVA_MAGNITUDE: (-23, -16),
    Role.REDDENING: (-1, 2),
    Role.SELECTION: (-10, 10),
    Role.SELECTION_MEAN: (-10, 10),
}
_RANGE_MARGIN_SD, _FALLBACK_RANGE_MARGIN_SD = 12, 100  # in standard deviations
_SCATTER_MARGIN_DEX = 0.6  # from the initial estimate of a scatter to its default upper bound


def build_prior(
    ladder: Ladder,
    layout: ParameterLayout,
    priors: Mapping[str, AnyPrior],
    options: Options,
) -> Prior:
    """Return the prior without its default ranges, which ``fill_ranges`` adds after a first fit.

    Entries of ``priors`` that name no free parameter are ignored.
    """
    parameters = layout.parameters
    prior = Prior(len(parameters))
    if options.distance_prior == "volume":
        field_names = {ladder.names[column] for column in ladder.field_distance_indices}
        prior.log_density_slope[[parameter.name in field_names for parameter in parameters]] = (
            VOLUME_PRIOR_SLOPE
        )
    if options.h0_prior == "linear":
        prior.log_density_slope[get_column_indices(parameters, Role.H0)] = LOG_H0_PER_MAGNITUDE
    for index in range(layout.ladder_slice.stop, len(parameters)):
        role = parameters[index].role
        if role is Role.SELECTION:  # the most frequent role; this shortcut saves microseconds
            continue
        if role in _PRIORS_BY_ROLE:
            prior.set(index, _PRIORS_BY_ROLE[role])
        if role is Role.SELECTION_SPREAD:
            prior.triangular_indices.append(index)
        if role is Role.VELOCITY_DISPERSION:
            prior.log_uniform_indices.append(index)
    for index, (name, role, _) in enumerate(parameters if priors else ()):
        if (selected_prior := priors.get(name)) is None:
            continue
        if role is Role.SELECTION_SPREAD and not (
            isinstance(selected_prior, Range) and selected_prior.low >= 0
        ):
            raise InputError(
                f"{name} takes a Range that starts at 0 or above, not {selected_prior}."
            )
        if (
            role is Role.VELOCITY_DISPERSION
            and isinstance(selected_prior, Range)
            and selected_prior.low <= 0
        ):
            raise InputError(f"{name} takes a Range that starts above 0, not {selected_prior}.")
        prior.set(index, selected_prior)
    return prior


def extend_scatter_ranges(prior: Prior, log_scatters: Mapping[int, float]) -> None:
    """Raise upper bounds, in place, so that none cuts the ``log_scatters`` estimated by index."""
    for index, log_scatter in log_scatters.items():
        prior.upper[index] = max(prior.upper[index], log_scatter + _SCATTER_MARGIN_DEX)


def get_default_ranges(parameters: Sequence[Parameter]) -> tuple[Floats, ...]:
    """Return the default lower and upper bounds, and their minimum distance from a fit in sd."""
    ranges = [_DEFAULT_RANGES.get(parameter.role, (np.inf, -np.inf)) for parameter in parameters]
    lower, upper = np.array(ranges, dtype=float).T
    return lower, upper, np.where(lower < upper, _RANGE_MARGIN_SD, _FALLBACK_RANGE_MARGIN_SD)


def fill_ranges(prior: Prior, default_ranges: tuple[Floats, ...], mean: Floats, sd: Floats) -> None:
    """Set a range, in place, for each parameter that has no prior yet.

    It is the default for the parameter's role, widened if necessary so that it never cuts the fit.
    """
    lower, upper, margin = default_ranges
    is_unset = prior.lower == prior.upper
    half_width = margin * sd
    np.minimum(lower, mean - half_width, out=prior.lower, where=is_unset)
    np.maximum(upper, mean + half_width, out=prior.upper, where=is_unset)
