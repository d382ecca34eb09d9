"""Routes to H0 as rows and columns: indicators with a flow, direct distances, and clusters.

A row with a redshift has the same form as a supernova's in ``HubbleFlow``, whatever its route.
"""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from scipy import sparse

from fastladder.distances import SPEED_OF_LIGHT
from fastladder.errors import InputError, format_names, require_choice
from fastladder.galaxies import normalise_host_name
from fastladder.ladder.data import indicators
from fastladder.ladder.data.extension import (
    build_anchor_system,
    build_calibrator_system,
    require_host_distances,
)
from fastladder.ladder.data.hubble_flow import HubbleFlow, Reduction
from fastladder.ladder.data.schema import (
    H0,
    SUPERNOVA_MAGNITUDE,
    SUPERNOVA_ROUTE,
    Kind,
    Parameter,
    get_kind_mask,
    make_distance_parameter,
    make_magnitude_parameter,
)
from fastladder.ladder.data.system import (
    LinearSystem,
    build_design,
    build_host_design,
    concatenate_systems,
)
from fastladder.linalg.covariance import Covariance
from fastladder.tables.columns import Columns, normalise_column_name
from fastladder.validation import Mask, as_floats

DistanceMeasure = Literal["luminosity", "angular"]

_MAGNITUDES_PER_FRACTION = 5 / math.log(10)
_DIRECT_REDSHIFT_RANGE = (0.001, 0.3)
_DISTANCE_RANGE_MPC = (1.0, 2000.0)
_MAX_VELOCITY_ERROR = 3000.0  # km/s


def _normalise_route_name(name: object) -> str:
    if not (isinstance(name, str) and normalise_column_name(name)):
        raise InputError(f"A route needs a name, not {name!r}.")
    return normalise_column_name(name)


def _parse_measurement(description: str, measurement: Any) -> tuple[float, float]:
    values = as_floats(description, measurement)
    if values.shape != (2,) or not np.isfinite(values).all() or values[1] <= 0:
        raise InputError(
            f"{description} must be a value and its positive error, not {measurement!r}."
        )
    return values[0], values[1]


def _require_between(description: str, value: Any, low: float, high: float) -> None:
    if not (isinstance(value, Real) and low <= float(value) <= high):
        raise InputError(f"{description} must be a number from {low:g} to {high:g}, not {value!r}.")


def _build_single_row(
    value: float, error: float, terms: Sequence[tuple[Parameter, float]], **labels: str
) -> LinearSystem:
    design, parameters = build_design(terms, 1)
    covariance = Covariance(np.array([error**2]))
    return LinearSystem(np.array([value]), design, covariance, parameters, pd.DataFrame([labels]))


def _assign_route(route: str, *parts: LinearSystem) -> LinearSystem:
    system = concatenate_systems(*parts) if len(parts) > 1 else parts[0]
    return system._replace(rows=system.rows.assign(route=route))


@dataclass(frozen=True, eq=False)
class Indicator:
    """A standardised candle, with calibrators in hosts of known distance and a Hubble flow.

    It adds one parameter, its absolute magnitude ``M_<name>``. Where each object has its own from a
    relation, as for Tully-Fisher, subtract that from the magnitudes: the parameter is an offset.

    Attributes
    ----------
    calibrators
        ``host``, ``magnitude`` and ``error``; optionally ``name``.
    flow, covariance, velocity_error
        As the table, covariance and velocity error of a ``HubbleFlow``.
    intercept
        In place of the flow: a and its error, in ``m = 5 log10(H0 d_L) - 5 a``, so that
        ``a + 5 = log10 H0 - M / 5``.
    scatter
        In magnitudes. It is added to the calibrators' errors and, without a covariance, the flow's.
    type_ia
        These are Type Ia supernovae, with the ladder's ``M_B``.
    """

    name: str
    calibrators: Any
    flow: Any = None
    covariance: Any = None
    _: KW_ONLY
    intercept: tuple[float, float] | None = None
    scatter: float = 0.0
    velocity_error: float | None = None
    type_ia: bool = False

    @property
    def route(self) -> str:
        return SUPERNOVA_ROUTE if self.type_ia else _normalise_route_name(self.name)

    def build_system(self, reduction: Reduction) -> LinearSystem:
        """Return the rows of the calibrators, m = mu + M, and then those of the flow."""
        if (self.flow is None) == (self.intercept is None):
            raise InputError(f"{self.name} needs either a flow or an intercept, and not both.")
        _require_between(f"The scatter of {self.name}", self.scatter, 0, 3)
        kind = Kind.SUPERNOVA if self.type_ia else Kind.CANDLE
        magnitude = SUPERNOVA_MAGNITUDE if self.type_ia else make_magnitude_parameter(self.route)
        table = Columns(f"{self.name} calibrators", self.calibrators)
        calibrators = self._add_scatter(build_calibrator_system(table, kind, magnitude))
        return _assign_route(
            self.route, calibrators, self._build_flow_system(kind, magnitude, reduction)
        )

    def condensed(self, reduction: Reduction) -> Indicator:
        """Return a copy whose flow is one intercept. A Gaussian fit keeps its H0, not its chi2."""
        if self.flow is None:
            return self
        flow = self._build_flow_system(Kind.CANDLE, SUPERNOVA_MAGNITUDE, reduction)
        weights = flow.covariance.solve(np.ones(len(flow.y)))
        mean = weights @ flow.y / weights.sum()  # of M - 5 log10 H0
        intercept = (float(-mean / 5 - 5), float(weights.sum() ** -0.5 / 5))
        return replace(self, flow=None, covariance=None, intercept=intercept)

    def _add_scatter(self, system: LinearSystem) -> LinearSystem:
        added_variances = np.full(len(system.y), self.scatter**2)
        return system._replace(covariance=system.covariance.add_diagonal(added_variances))

    def _build_flow_system(
        self, kind: Kind, magnitude: Parameter, reduction: Reduction
    ) -> LinearSystem:
        if self.flow is None:
            a, error = _parse_measurement(f"The intercept of {self.name}", self.intercept)
            labels = {"kind": Kind.CONSTRAINT.value, "host": "", "name": "intercept"}
            return _build_single_row(a + 5, error, [(magnitude, -1 / 5), (H0, 1 / 5)], **labels)
        flow = HubbleFlow(
            self.flow,
            self.covariance,
            q0=reduction.q0,
            j0=reduction.j0,
            velocity_error=self.velocity_error,
        ).build_system()
        flow = flow._replace(parameters=(magnitude, H0), rows=flow.rows.assign(kind=kind.value))
        return self._add_scatter(flow) if self.covariance is None else flow


@dataclass(frozen=True, eq=False)
class DirectDistances:
    """Distances in the Hubble flow that need no calibration, such as those of masers.

    Attributes
    ----------
    table
        ``distance`` and its ``error`` (Mpc), and ``redshift``, corrected for peculiar motion;
        optionally ``name`` and ``redshift_error``.
    measure
        Whether they are "luminosity" distances, or "angular"-diameter ones.
    velocity_error
        The residual peculiar velocity, in km/s.
    """

    name: str
    table: Any
    _: KW_ONLY
    measure: DistanceMeasure = "luminosity"
    velocity_error: float = 240.0

    @property
    def route(self) -> str:
        return _normalise_route_name(self.name)

    def build_system(self, reduction: Reduction) -> LinearSystem:
        """Return one row per distance: 5 log10 d_L - 5 log10(H0 d_L) = -5 log10 H0."""
        require_choice("measure", self.measure, get_args(DistanceMeasure))
        _require_between(
            f"The velocity_error of {self.name}", self.velocity_error, 0, _MAX_VELOCITY_ERROR
        )
        table = Columns(self.name, self.table, units={"error": "Mpc"})
        if not len(table):
            raise InputError(f"{table.source} has no rows.")
        z = table.read_in_range("redshift", *_DIRECT_REDSHIFT_RANGE)
        distance = table.read_in_range("distance", *_DISTANCE_RANGE_MPC)
        relative_errors = table.read_numbers("error", positive=True) / distance
        table.raise_if_any(relative_errors >= 1, "error", "must be smaller than the distance")
        z_error = table.read_optional("redshift_error", 0, 0.01, 0.0)
        relative_redshift_errors = np.hypot(z_error, self.velocity_error / SPEED_OF_LIGHT) / z
        luminosity = distance * (1 + z) ** 2 if self.measure == "angular" else distance
        y = 5 * np.log10(luminosity) + 25 - reduction.compute_modulus(z)
        covariance = Covariance(
            _MAGNITUDES_PER_FRACTION**2 * (relative_errors**2 + relative_redshift_errors**2)
        )
        design, parameters = build_design([(H0, -1.0)], len(y))
        names = table.read_optional_text("name", np.arange(1, len(y) + 1).astype(str))
        rows = pd.DataFrame({"kind": Kind.DIRECT.value, "host": "", "name": names, "redshift": z})
        return _assign_route(self.route, LinearSystem(y, design, covariance, parameters, rows))


@dataclass(frozen=True, eq=False)
class Cluster:
    """A cluster for which H0 times the distance is known, as the fundamental plane gives Coma's.

    Attributes
    ----------
    velocity
        That product and its error, in km/s.
    supernovae
        Those of Type Ia in the cluster, on the ladder's scale: ``magnitude``, ``error`` and
        optionally ``name``.
    modulus
        Any distance modulus from outside the ladder, and its error.
    """

    name: str
    velocity: tuple[float, float]
    supernovae: Any = None
    _: KW_ONLY
    modulus: tuple[float, float] | None = None

    @property
    def route(self) -> str:
        return _normalise_route_name(self.name)

    def build_system(self, reduction: Reduction) -> LinearSystem:
        """Return the row 5 log10(H0 d) + 25 = 5 log10 H0 + mu, and the rows that measure mu."""
        host = normalise_host_name(self.name)
        distance = (make_distance_parameter(host), 1.0)
        velocity, error = _parse_measurement(f"The velocity of {self.name}", self.velocity)
        _require_between(f"The velocity of {self.name}", velocity, 100, 100_000)
        value = 5 * math.log10(velocity) + 25
        error *= _MAGNITUDES_PER_FRACTION / velocity
        labels = {"kind": Kind.DIRECT.value, "host": host, "name": "velocity"}
        parts = [_build_single_row(value, error, [distance, (H0, 1.0)], **labels)]
        if self.supernovae is not None:
            table = Columns(f"{self.name} supernovae", self.supernovae)
            hosts = np.full(len(table), host, dtype=object)
            parts.append(build_calibrator_system(table, Kind.SUPERNOVA, SUPERNOVA_MAGNITUDE, hosts))
        if self.modulus is not None:
            value, error = _parse_measurement(f"The modulus of {self.name}", self.modulus)
            labels = {"kind": Kind.CONSTRAINT.value, "host": host, "name": "modulus"}
            parts.append(_build_single_row(value, error, [distance], **labels))
        return _assign_route(self.route, *parts)


Route = Indicator | DirectDistances | Cluster


def build_group_system(groups: Any) -> LinearSystem:
    """Return one row per member: 0 = mu_host - mu_group, with the group's depth as its error."""
    table = Columns("groups", groups)
    if not len(table):
        raise InputError(f"{table.source} has no rows.")
    hosts = table.read_hosts()
    names = table.read_hosts(column="group")
    table.raise_if_any(pd.Index(hosts).duplicated(), "host", "is in a group already")
    table.raise_if_any(np.isin(hosts, names), "host", "is itself a group")
    member_design, member_parameters = build_host_design(hosts)
    group_design, group_parameters = build_host_design(names)
    return LinearSystem(
        np.zeros(len(hosts)),
        sparse.hstack([member_design, -group_design], format="csr"),
        Covariance(table.read_errors("depth") ** 2),
        (*member_parameters, *group_parameters),
        pd.DataFrame({"kind": Kind.MEMBERSHIP.value, "host": hosts, "name": names}),
    )


def build_first_rungs(anchors: Any, distances: Any) -> list[LinearSystem]:
    """Return the systems of any anchors, and of any host distances relative to them."""
    if anchors is None:
        if distances is not None:
            raise InputError("Host distances need anchors.")
        return []
    geometric = build_anchor_system(Columns("anchors", anchors))
    if distances is None:
        return [geometric]
    table = indicators.read_distances(distances)
    indicators.require_anchors(table, geometric)
    return [geometric, indicators.build_indicator_system(table)]


def _raise_if_duplicate_routes(parts: Sequence[LinearSystem], routes: Sequence[Route]) -> None:
    existing_names = {name for part in parts for name in part.rows.get("route", ())}
    if any(SUPERNOVA_MAGNITUDE in part.parameters for part in parts):
        existing_names.add(SUPERNOVA_ROUTE)
    for route in routes:
        if not isinstance(route, Route):
            kinds = format_names(route_type.__name__ for route_type in get_args(Route))
            raise InputError(f"A route must be one of {kinds}, not {type(route).__name__}.")
        if route.route in existing_names:
            raise InputError(f"The ladder already has the route {route.route}.")
        existing_names.add(route.route)


def _require_cluster_distance(cluster: Cluster, system: LinearSystem) -> None:
    calibrating = (
        get_kind_mask(system.rows, Kind.SUPERNOVA) & (system.rows["host"] != "").to_numpy()
    )
    calibrating &= (system.rows["host"] != normalise_host_name(cluster.name)).to_numpy()
    if cluster.supernovae is not None and not calibrating.any():
        raise InputError(f"The supernovae of {cluster.name} need calibrators of Type Ia.")
    if cluster.supernovae is None and cluster.modulus is None:
        require_host_distances(Columns(cluster.name, {"host": [cluster.name]}), system)


def build_network_system(
    parts: Sequence[LinearSystem], routes: Sequence[Route], groups: Any, reduction: Reduction
) -> LinearSystem:
    """Return ``parts`` with groups and routes. Every calibrator must then have a distance."""
    if not (routes or (groups is not None and any(H0 in part.parameters for part in parts))):
        raise InputError("Give at least one route: an Indicator, DirectDistances or a Cluster.")
    _raise_if_duplicate_routes(parts, routes)
    members = [] if groups is None else [build_group_system(groups)]
    system = concatenate_systems(
        *parts, *members, *(route.build_system(reduction) for route in routes)
    )
    if groups is not None:
        require_host_distances(Columns("groups", groups), system)
    for route in routes:
        if isinstance(route, Indicator):
            require_host_distances(Columns(f"{route.name} calibrators", route.calibrators), system)
        elif isinstance(route, Cluster):
            _require_cluster_distance(route, system)
    return system


def change_reduction(
    system: LinearSystem, flow_mask: Mask, old: Reduction, new: Reduction
) -> LinearSystem:
    """Return ``system`` with the flow rows that have redshifts reduced by ``new``, not ``old``."""
    if "redshift" not in system.rows or old == new:
        return system
    affected_mask = flow_mask & system.rows["redshift"].notna().to_numpy()
    z = system.rows["redshift"].to_numpy(float)[affected_mask]
    y = system.y.copy()
    y[affected_mask] += old.compute_modulus(z) - new.compute_modulus(z)
    return system._replace(y=y)
