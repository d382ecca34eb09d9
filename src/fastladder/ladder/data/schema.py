"""The roles of a ladder's parameters, the kinds of its rows, and the masks that they define.

Code tests a role or a trait, never a name. So a new type of parameter is one more ``Role``, and a
new type of row is one more ``Kind`` with its entry in ``_TRAITS_BY_KIND``.
"""

from collections.abc import Iterable
from enum import Enum, Flag, StrEnum, auto
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from fastladder.errors import require_choice
from fastladder.galaxies import MILKY_WAY
from fastladder.tables.columns import Columns
from fastladder.validation import Mask


class Role(Enum):
    """The meaning of a parameter. The values are stored in files, so they must not change."""

    DISTANCE = "distance"  # the modulus of a host, a group or a cluster
    H0 = "h0"  # 5 log10 H0
    CEPHEID_MAGNITUDE = "cepheid_magnitude"  # absolute, at ten days
    SLOPE = "slope"  # with log10 period
    METALLICITY = "metallicity"  # the slope with [O/H]
    ZERO_POINT = "zero_point"  # from the ground to HST
    SERIES_ZERO_POINT = "series_zero_point"  # of one indicator, as one source applied it
    SUPERNOVA_MAGNITUDE = "supernova_magnitude"  # absolute, of Type Ia
    CANDLE_MAGNITUDE = "candle_magnitude"  # absolute, of any other indicator with a flow
    EXTRA_SLOPE = "extra_slope"  # added to the slope, for some of the Cepheids
    REDDENING = "reddening"  # the ratio R of the Wesenheit magnitude
    PARALLAX_OFFSET = "parallax_offset"  # added to every Milky Way parallax, in mas
    EXPANSION = "expansion"  # q0, Omega_m, w0 or wa
    VELOCITY_DISPERSION = "velocity_dispersion"  # of hosts, in km/s
    BULK_FLOW = "bulk_flow"  # one component, in km/s
    OFFSET = "offset"  # a known part of the mean: a model fixes it at 1
    FACTOR = "factor"  # the amplitude of noise that rows share
    SCATTER = "scatter"  # log10 of an intrinsic scatter
    SELECTION = "selection"
    SELECTION_DEVIATION = "selection_deviation"  # a host's, from the mean, in units of the spread
    SELECTION_MEAN = "selection_mean"
    SELECTION_SPREAD = "selection_spread"
    USER = "user"  # no special treatment, whatever its name


class Parameter(NamedTuple):
    """A column of the design. ``host`` is the galaxy that it belongs to, if there is one."""

    name: str
    role: Role
    host: str = ""


H0 = Parameter("5logH0", Role.H0)
CEPHEID_MAGNITUDE = Parameter("M_W", Role.CEPHEID_MAGNITUDE)
SLOPE = Parameter("b_W", Role.SLOPE)
METALLICITY = Parameter("Z_W", Role.METALLICITY)
ZERO_POINT = Parameter("zp", Role.ZERO_POINT)
SUPERNOVA_MAGNITUDE = Parameter("M_B", Role.SUPERNOVA_MAGNITUDE)
PARALLAX_OFFSET = Parameter("parallax_offset", Role.PARALLAX_OFFSET)
SUPERNOVA_ROUTE = "sn_ia"


def make_distance_parameter(host: str) -> Parameter:
    """Return the parameter ``mu_<host>``, a distance modulus."""
    return Parameter(f"mu_{host}", Role.DISTANCE, host)


def make_zero_point_parameter(series: str) -> Parameter:
    """Return the parameter ``zp_<series>``, the zero point of a series of distances."""
    return Parameter(f"zp_{series}", Role.SERIES_ZERO_POINT)


def make_magnitude_parameter(route: str) -> Parameter:
    """Return the parameter ``M_<route>``, the absolute magnitude of a route's candle."""
    return Parameter(f"M_{route}", Role.CANDLE_MAGNITUDE)


def get_column_indices(parameters: Iterable[Parameter], *roles: Role) -> np.ndarray:
    """Return the indices of the parameters that have any of ``roles``."""
    return np.flatnonzero([parameter.role in roles for parameter in parameters])


class Kind(StrEnum):
    """The type of a row. The ``kind`` column of a ladder's rows holds the values, as strings."""

    CEPHEID = "cepheid"
    SUPERNOVA = "supernova"  # Type Ia: a calibrator, or in the Hubble flow
    ANCHOR = "anchor"  # a geometric distance
    INDICATOR = "indicator"  # a host's distance by another method
    CANDLE = "candle"  # of any other indicator: a calibrator, or in its flow
    DIRECT = "direct"  # a distance compared with a redshift, with no calibrator
    MEMBERSHIP = "membership"  # a host lies in the group that the row's name gives
    CONSTRAINT = "constraint"  # external information on the parameters
    MEASUREMENT = "measurement"  # a row of unlabelled matrices


class Trait(Flag):
    """A property that follows from a row's kind."""

    MEASURED = auto()  # may be an outlier
    STAR = auto()  # may have intrinsic scatter, or be clipped
    LOCATES_HOST = auto()  # measures its host's distance
    SETS_SCALE = auto()  # does so independently of the ladder


_TRAITS_BY_KIND = {
    Kind.CEPHEID: Trait.MEASURED | Trait.STAR | Trait.LOCATES_HOST,
    Kind.SUPERNOVA: Trait.MEASURED,
    Kind.ANCHOR: Trait.MEASURED | Trait.LOCATES_HOST | Trait.SETS_SCALE,
    Kind.INDICATOR: Trait.MEASURED | Trait.LOCATES_HOST,
    Kind.CANDLE: Trait.MEASURED,
    Kind.DIRECT: Trait.MEASURED,
    Kind.MEMBERSHIP: Trait(0),
    Kind.CONSTRAINT: Trait(0),
    Kind.MEASUREMENT: Trait.MEASURED | Trait.STAR,
}


def get_kind_mask(rows: pd.DataFrame, *kinds: Kind) -> Mask:
    """Return the mask of the rows of any of ``kinds``."""
    return rows["kind"].isin([kind.value for kind in kinds]).to_numpy()


def get_trait_mask(rows: pd.DataFrame, trait: Trait) -> Mask:
    """Return the mask of the rows with ``trait``.

    All Milky Way rows set the scale, since they are based on parallaxes.
    """
    mask = get_kind_mask(rows, *(kind for kind in Kind if trait in _TRAITS_BY_KIND[kind]))
    if trait is Trait.SETS_SCALE:
        return mask | (rows["host"] == MILKY_WAY).to_numpy()
    return mask


class MagnitudeSystem(StrEnum):
    """The band in which supernovae's peak magnitudes are given, or a fitter's own scale."""

    B = "B"
    V = "V"
    J = "J"
    H = "H"
    SALT3 = "SALT3"
    CSP = "CSP"
    BAYESN = "BAYESN"  # gives moduli, so that the absolute magnitude is near zero

    @classmethod
    def from_name(cls, name: object) -> MagnitudeSystem:
        """Return the system called ``name``, ignoring case and surrounding spaces."""
        band = str(name).strip().upper()
        require_choice("magnitude_system", band, [system.value for system in cls])
        return cls(band)


class LadderLabels:
    """The base class of ``Ladder`` that selects rows by kind and columns by role."""

    design: sparse.csr_array
    parameters: tuple[Parameter, ...]
    rows: pd.DataFrame

    @cached_property
    def names(self) -> list[str]:
        """The parameters' names, in the order of the design's columns."""
        return [parameter.name for parameter in self.parameters]

    @cached_property
    def h0_parameter(self) -> str | None:
        """The name of the parameter that is 5 log10 H0."""
        return self.get_parameter_name(Role.H0)

    def columns_of(self, *roles: Role) -> np.ndarray:
        """Return the indices of the parameters that have any of ``roles``."""
        return get_column_indices(self.parameters, *roles)

    def get_parameter_name(self, role: Role) -> str | None:
        """Return the name of the first parameter with ``role``, or None."""
        return next(
            (parameter.name for parameter in self.parameters if parameter.role is role), None
        )

    def get_row_mask(self, *kinds: Kind) -> Mask:
        """Return the mask of the rows of any of ``kinds``."""
        return get_kind_mask(self.rows, *kinds)

    def get_dependency_mask(self, *roles: Role) -> Mask:
        """Return the mask of the rows whose mean depends on a parameter with any of ``roles``."""
        indicator = np.zeros(len(self.parameters))
        indicator[self.columns_of(*roles)] = 1.0
        return np.asarray(abs(self.design) @ indicator > 0)

    @property
    def star_mask(self) -> Mask:
        """The rows that may have intrinsic scatter, or be clipped."""
        return get_trait_mask(self.rows, Trait.STAR)

    @property
    def measured_mask(self) -> Mask:
        """The rows that are not constraints."""
        return get_trait_mask(self.rows, Trait.MEASURED)

    @property
    def scale_setting_mask(self) -> Mask:
        """The anchors, and the Milky Way's rows."""
        return get_trait_mask(self.rows, Trait.SETS_SCALE)

    @property
    def host_distance_mask(self) -> Mask:
        """The rows that measure their host's distance."""
        return get_trait_mask(self.rows, Trait.LOCATES_HOST)

    @cached_property
    def flow_mask(self) -> Mask:
        """The rows that depend on H0: every route's Hubble flow, or its intercept."""
        return self.get_dependency_mask(Role.H0)

    @cached_property
    def supernova_flow_mask(self) -> Mask:
        """The Hubble flow of Type Ia supernovae alone, or its intercept."""
        return self.flow_mask & (self.routes == SUPERNOVA_ROUTE)

    @cached_property
    def routes(self) -> np.ndarray:
        """Each row's route to H0, such as "sn_ia" or "sbf"; "" for the rungs that routes share."""
        supernovae = self.get_row_mask(Kind.SUPERNOVA) | self.flow_mask
        default_routes = np.array(["", SUPERNOVA_ROUTE], dtype=object)[supernovae.astype(int)]
        if "route" not in self.rows:
            return default_routes
        explicit_routes = self.rows["route"].to_numpy(object, na_value="")
        return np.where(explicit_routes == "", default_routes, explicit_routes)

    @cached_property
    def rejected(self) -> Mask:
        """The rows that the data's authors left out of their own Gaussian fit, as R11 did."""
        if "rejected" not in self.rows:
            return np.zeros(len(self.rows), dtype=bool)
        return Columns("rows", self.rows[["rejected"]]).read_flags("rejected")

    @property
    def field_distance_indices(self) -> np.ndarray:
        """The columns that a prior on distances acts on. A group's members follow their group."""
        members = set(self.rows["host"][self.get_row_mask(Kind.MEMBERSHIP)])
        columns = self.columns_of(Role.DISTANCE)
        return columns[[self.parameters[column].host not in members for column in columns]]

    @property
    def parallax_summary_mask(self) -> Mask:
        """The rows that measure the Cepheids' absolute magnitude directly, as two of R22's do.

        Each summarises a fit to parallaxes, so a prior on distances cannot act on its stars.
        """
        other_roles = set(Role) - {Role.CEPHEID_MAGNITUDE}
        magnitude_only_mask = self.get_dependency_mask(
            Role.CEPHEID_MAGNITUDE
        ) & ~self.get_dependency_mask(*other_roles)
        milky_way_anchor_mask = (
            self.get_row_mask(Kind.ANCHOR) & (self.rows["host"] == MILKY_WAY).to_numpy()
        )
        return (magnitude_only_mask & ~self.get_row_mask(Kind.CEPHEID)) | (
            milky_way_anchor_mask & ~self.get_dependency_mask(Role.DISTANCE)
        )
