"""The parameter roles and observables of the standardised candle method."""

from enum import Enum
from typing import NamedTuple


class Role(Enum):
    """The role of a parameter, in the order of theta.

    The value is the parameter's name if only one parameter has the role.
    """

    ABSOLUTE_MAGNITUDE = "M"
    INTERCEPT = "intercept"  # M - 5 log10 H0 + 25, which replaces both without calibrators
    H0 = "5logH0"
    ALPHA = "alpha"
    BETA = "beta"
    GAMMA = "gamma"
    SCATTER = "log10_scatter"
    VELOCITY_MEAN = "velocity_mean"
    COLOUR_MEAN = "colour_mean"
    AE_MEAN = "ae_mean"
    VELOCITY_WIDTH = "velocity_width"
    COLOUR_WIDTH = "colour_width"
    AE_WIDTH = "ae_width"
    DEPTH = "depth"
    ROLL_OFF = "roll_off"
    OUTLIERS = "log10_outliers"
    MODULUS_BIAS = "modulus_bias"  # the common overestimate of some calibrators' moduli, in mag
    HOST_OFFSET = "offset"  # a shared distance error, in standard deviations


class Observable(NamedTuple):
    """The parameter roles of a standardising term, and the model's unit in table units."""

    coefficient: Role
    mean: Role
    width: Role
    unit: float = 1.0


OBSERVABLES = frozendict(
    {
        "velocity": Observable(Role.ALPHA, Role.VELOCITY_MEAN, Role.VELOCITY_WIDTH, unit=1e4),
        "colour": Observable(Role.BETA, Role.COLOUR_MEAN, Role.COLOUR_WIDTH),
        "ae": Observable(Role.GAMMA, Role.AE_MEAN, Role.AE_WIDTH),
    }
)
CLASSICAL = ("velocity", "colour")
COEFFICIENT_ROLES = tuple(observable.coefficient for observable in OBSERVABLES.values())
WIDTH_ROLES = tuple(observable.width for observable in OBSERVABLES.values())
