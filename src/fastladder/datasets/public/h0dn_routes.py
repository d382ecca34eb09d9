"""Read the H0DN collaboration's files into ``Route`` objects, corrected or as published."""

import math
import re
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from fastladder.datasets.catalogue import get_public_files
from fastladder.datasets.public.h0dn_variants import Variant, load_layouts
from fastladder.distances import SPEED_OF_LIGHT, compute_hubble_free_distance
from fastladder.errors import InputError, require_choice
from fastladder.galaxies import normalise_host_name
from fastladder.ladder.data.routes import Cluster, DirectDistances, Indicator, Route
from fastladder.ladder.data.schema import SUPERNOVA_ROUTE
from fastladder.tables.matrices import read_matrix
from fastladder.validation import Floats, Mask

type ColumnArrays = dict[str, np.ndarray]

_TEXT_COLUMNS = ("host", "name", "group", "method", "anchor", "source")
_HEADER_FIRST_FIELDS = ("Host", "SN")
_DISTANCE_COLUMNS = {"host": 1, "modulus": 2, "error": 3, "method": 4, "anchor": 5, "source": 6}


def select_rows(table: ColumnArrays, row_mask: Mask) -> ColumnArrays:
    """Return the rows of ``table`` in ``row_mask``."""
    return {name: column[row_mask] for name, column in table.items()}


class NetworkFiles:
    """The files of the data set "h0dn", by name without suffix. Each is parsed once."""

    def __init__(self) -> None:
        self.public_files = get_public_files("h0dn")
        self._column_cache: dict[str, list[tuple[str, ...]]] = {}
        self._matrix_cache: dict[str, Floats] = {}

    def _read_columns(self, file: str) -> list[tuple[str, ...]]:
        """Return as many columns as the shortest row has, since some rows end with remarks."""
        if file not in self._column_cache:
            text = self.public_files[file].fetch().read_text(encoding="utf-8").replace(";", "#")
            rows = (line.partition("#")[0].split() for line in text.splitlines())
            data = (row for row in rows if row and row[0] not in _HEADER_FIRST_FIELDS)
            self._column_cache[file] = list(zip(*data, strict=False))
        return self._column_cache[file]

    def read_numbers(self, file: str, column: int) -> Floats:
        """Return the numbers in ``column``, counted from 1."""
        return np.array(self._read_columns(file)[column - 1], dtype=float)

    def read_table(self, file: str, layout: Mapping[str, Any]) -> ColumnArrays:
        """Return the columns that ``layout`` numbers. A list of columns is added in quadrature."""
        table: ColumnArrays = {}
        for name, column in layout.items():
            if name in _TEXT_COLUMNS:
                table[name] = np.array(self._read_columns(file)[column - 1], dtype=object)
            elif isinstance(column, list):
                table[name] = np.linalg.norm(
                    [self.read_numbers(file, number) for number in column], axis=0
                )
            else:
                table[name] = self.read_numbers(file, column)
        if "absolute" in table:
            table["magnitude"] = table["magnitude"] - table.pop("absolute")
        return table

    def read_matrix(self, file: str, row_count: int) -> Floats:
        """Return the matrix in ``file``, shape (row_count, row_count)."""
        if file not in self._matrix_cache:
            self._matrix_cache[file] = np.asarray(
                read_matrix(self.public_files[file].fetch(), row_count)
            )
        return self._matrix_cache[file]


def resolve_galaxy_names(raw_names: np.ndarray, exact_names: bool) -> np.ndarray:
    """Return one name per galaxy; with ``exact_names``, two where the tables spell it two ways."""
    names = load_layouts()["names"]
    replacements = (
        {name: f"{name}_apart" for name in names["apart"]} if exact_names else names["same"]
    )
    return np.array([replacements.get(name, name) for name in raw_names], dtype=object)


def read_host_distances(files: NetworkFiles, file: str, exact_names: bool) -> pd.DataFrame:
    """Return a table for ``Ladder.with_distances``. Only ``exact_names`` retains duplicate rows."""
    table = files.read_table(file, _DISTANCE_COLUMNS)
    if not exact_names:
        duplicates = load_layouts()["names"]["repeats"]
        pairs = zip(table["host"], table["source"], strict=True)
        table = select_rows(table, np.array([list(pair) not in duplicates for pair in pairs]))
    return pd.DataFrame(table | {"host": resolve_galaxy_names(table["host"], exact_names)})


def read_anchors(files: NetworkFiles, distances: pd.DataFrame) -> ColumnArrays:
    """Return the modulus that ``distances`` assumes for each anchor, with its geometric error."""
    errors = files.read_table("anchors", {"host": 1, "error": 3})
    error_by_host = dict(
        zip(map(normalise_host_name, errors["host"]), errors["error"], strict=True)
    )
    references = distances[distances["host"] == distances["anchor"]].drop_duplicates("host")
    hosts = references["host"].to_numpy(object)
    return {
        "host": hosts,
        "modulus": references["modulus"].to_numpy(),
        "error": np.array([error_by_host[normalise_host_name(host)] for host in hosts]),
    }


_ANCHOR_WITHOUT_MODULUS = "N4258"  # the package frees it as a host, so its calibrator adds nothing


def _compute_doppler_redshift(velocity: Floats) -> Floats:
    return np.sqrt((SPEED_OF_LIGHT + velocity) / (SPEED_OF_LIGHT - velocity)) - 1


def _compute_doppler_velocity(z: Floats) -> Floats:
    return SPEED_OF_LIGHT * ((1 + z) ** 2 - 1) / ((1 + z) ** 2 + 1)


def _compute_angular_distance_series(z: Floats, q0: float, j0: float) -> Floats:
    """Return H0 times the angular-diameter distance (km/s), to third order in z."""
    series = 1 - (3 + q0) * z / 2 + (11 + 7 * q0 + 3 * q0**2 - j0) * z**2 / 6
    return SPEED_OF_LIGHT * z * series


def _normalise_supernova_name(name: str) -> str:
    return re.sub(r"^asassn-?", "asas", name.lower().removeprefix("sn"))


class RouteBuilder:
    """Builds the routes of one variant from the files."""

    def __init__(self, files: NetworkFiles, variant: Variant, as_published: bool) -> None:
        self._files = files
        self._variant = variant
        self._as_published = as_published

    def build_route(self, route: str) -> Route:
        layout = self._variant.get_layout(route)
        if route in load_layouts()["clusters"]:
            return self._build_cluster(route, layout)
        if route in load_layouts()["direct"]:
            return self._build_direct_distances(route, layout)
        return self._build_indicator(route, layout)

    def _get_velocity_error(self, route: str) -> float:
        return self._variant.velocity_errors.get(route, self._variant.velocity_error)

    def _compute_redshifts(
        self, route: str, layout: dict[str, Any], file: str, table: ColumnArrays
    ) -> Floats:
        """Return the redshifts, corrected with the variant's velocity model for ``route``."""
        columns = layout["velocities"]
        velocity_model = str(self._variant.velocities.get(route, next(iter(columns)))).lower()
        require_choice(f"velocities for {route}:", velocity_model, columns)
        if not columns[velocity_model]:
            return table["redshift"]
        values = self._files.read_numbers(file, columns[velocity_model])
        if layout["they_are"] == "peculiar":
            shift = (
                _compute_doppler_redshift(values) if self._as_published else values / SPEED_OF_LIGHT
            )
            return (1 + table["redshift"]) / (1 + shift) - 1
        return values if layout["they_are"] == "redshifts" else values / SPEED_OF_LIGHT

    def _get_redshift_mask(self, route: str, z: Floats) -> Mask:
        limits = self._variant.redshifts.get(route, (0, math.inf))
        if not (np.shape(limits) == (2,) and all(isinstance(limit, Real) for limit in limits)):
            raise InputError(f"`redshifts` of {route} must be a range [low, high]; got {limits!r}.")
        mask: Mask = (limits[0] <= z) & (z <= limits[1])
        if not mask.any():
            raise InputError(
                f"The flow of {route} has no redshift from {limits[0]} to {limits[1]}."
            )
        return mask

    def _build_direct_distances(self, route: str, layout: dict[str, Any]) -> DirectDistances:
        file = layout["files"]["table"]
        table = self._files.read_table(file, layout["table"])
        z = table["redshift"] = self._compute_redshifts(route, layout, file, table)
        table["error"] = (np.abs(table.pop("below")) + np.abs(table.pop("above"))) / 2
        measurement_error = table.pop("velocity_error", layout.get("velocity_error", 0.0))
        table["redshift_error"] = np.broadcast_to(measurement_error / SPEED_OF_LIGHT, len(z))
        if self._as_published and layout["measure"] == "angular":  # it truncates the series
            q0, j0 = self._variant.q0, self._variant.j0
            ratio = (
                compute_hubble_free_distance(z, q0, j0)
                / (1 + z) ** 2
                / _compute_angular_distance_series(z, q0, j0)
            )
            table |= {name: table[name] * ratio for name in ("distance", "error")}
        table = select_rows(table, self._get_redshift_mask(route, z))
        velocity_error = self._get_velocity_error(route)
        return DirectDistances(
            route, table, measure=layout["measure"], velocity_error=velocity_error
        )

    def _build_cluster(self, route: str, layout: dict[str, Any]) -> Cluster:
        velocity = layout["h0"] * layout["megaparsecs"]
        error = velocity * self._variant.plane_error * math.log(10) / 5
        supernovae = self._files.read_table(layout["files"]["supernovae"], layout["supernovae"])
        modulus = (5 * math.log10(layout["megaparsecs"]) + 25, layout["modulus_error"])
        return Cluster(route, (velocity, error), supernovae, modulus=modulus)

    def _build_indicator(self, route: str, layout: dict[str, Any]) -> Indicator:
        calibrators = self._files.read_table(layout["files"]["calibrators"], layout["calibrators"])
        calibrators = select_rows(calibrators, calibrators["host"] != _ANCHOR_WITHOUT_MODULUS)
        calibrators["host"] = resolve_galaxy_names(calibrators["host"], self._as_published)
        scatter = self._variant.scatter.get(route, layout.get("scatter", 0.0))
        options: dict[str, Any] = {"scatter": scatter, "type_ia": route == SUPERNOVA_ROUTE}
        if route in self._variant.intercepts:
            return Indicator(
                route, calibrators, intercept=self._variant.intercepts[route], **options
            )
        flow, covariance = self._read_flow(route, layout, scatter)
        row_mask = self._get_redshift_mask(route, flow["redshift"])
        if not self._as_published and "name" in calibrators:
            calibrator_names = set(map(_normalise_supernova_name, calibrators["name"]))
            row_mask &= [
                _normalise_supernova_name(name) not in calibrator_names for name in flow["name"]
            ]
        covariance = covariance[np.ix_(*[row_mask] * covariance.ndim)]
        velocity_error = 0.0 if self._as_published else self._get_velocity_error(route)
        flow = select_rows(flow, row_mask)
        return Indicator(
            route, calibrators, flow, covariance, velocity_error=velocity_error, **options
        )

    def _read_flow(
        self, route: str, layout: dict[str, Any], scatter: float
    ) -> tuple[ColumnArrays, Floats]:
        """Return the flow's table and its covariance matrix or variances.

        As published, the variances include peculiar velocities.
        """
        files = layout["files"]
        published_settings = layout["as_published"] if self._as_published else {}
        columns = layout["flow"] | {
            name: published_settings[name] for name in published_settings.keys() & layout["flow"]
        }
        flow = self._files.read_table(files["flow"], columns)
        flow["redshift"] = self._compute_redshifts(route, layout, files["flow"], flow)
        if "covariance" not in files:
            covariance = flow["error"] ** 2 + scatter**2
        else:
            covariance = self._files.read_matrix(files["covariance"], len(flow["name"]))
            covariance = covariance if self._variant.correlated else covariance.diagonal()
        if not self._as_published:
            return flow, covariance
        velocity = self._apply_published_errors(flow, published_settings)
        velocity_variance = (5 * np.log10(1 + self._get_velocity_error(route) / velocity)) ** 2
        return flow, covariance + (
            np.diag(velocity_variance) if covariance.ndim == 2 else velocity_variance
        )

    def _apply_published_errors(
        self, flow: ColumnArrays, published_settings: dict[str, Any]
    ) -> Floats:
        """Modify ``flow`` to reproduce the package's reduction; return its velocities (km/s)."""
        z = flow["redshift"]
        velocity = SPEED_OF_LIGHT * z
        if published_settings.get("doppler") == "velocity":
            return _compute_doppler_velocity(z)
        if published_settings.get("doppler") == "redshift":
            flow["redshift"] = _compute_doppler_redshift(velocity)
            flow["magnitude"] = flow["magnitude"] + 5 * np.log10(flow["redshift"] / z)
        if published_settings.get("linear"):
            distance = compute_hubble_free_distance(z, self._variant.q0, self._variant.j0)
            flow["magnitude"] = flow["magnitude"] + 5 * np.log10(distance / velocity)
        return velocity
