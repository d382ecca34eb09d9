"""The data set "h0dn" as ladders: its Type Ia supernova route, or a variant of the network.

Each variant is a subset of the rows of a full ladder that many variants share.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fastladder.datasets.catalogue import make_dataset_source
from fastladder.datasets.public.h0dn_routes import (
    NetworkFiles,
    RouteBuilder,
    read_anchors,
    read_host_distances,
)
from fastladder.datasets.public.h0dn_variants import (
    PatternMatcher,
    Variant,
    load_layouts,
    read_variant,
)
from fastladder.errors import InputError
from fastladder.execution.threads import serial_blas
from fastladder.galaxies import normalise_host_name
from fastladder.ladder.data import indicators
from fastladder.ladder.data.extension import build_anchor_system
from fastladder.ladder.data.hubble_flow import HubbleFlow, Reduction
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.routes import Indicator, build_group_system
from fastladder.ladder.data.schema import SUPERNOVA_ROUTE, Kind, MagnitudeSystem
from fastladder.ladder.data.system import LinearSystem, concatenate_systems
from fastladder.provenance import Source
from fastladder.tables.columns import Columns
from fastladder.validation import Floats, Integers, Mask

AS_PUBLISHED_WARNING = (
    "As published, with known faults. They are kept only to recover the collaboration's figures."
)


class _HostDistances(NamedTuple):
    """A file of host distances: its validated ``table``, and the ``system`` of it and its anchors.

    For each line of the table, ``row_indices`` gives its row in ``system``, and
    ``reference_indices`` the line that links its series to its anchor.
    """

    table: pd.DataFrame
    matcher: PatternMatcher
    system: LinearSystem
    row_indices: Integers
    reference_indices: Integers
    multi_anchor_rows: pd.DataFrame

    def select_multi_anchor_rows(self, line_mask: Mask) -> pd.DataFrame:
        """Return the lines in ``line_mask`` whose series has several anchors in the full table."""
        return self.multi_anchor_rows[line_mask[self.multi_anchor_rows.index]]


class NetworkBuilder:
    """Builds variants from the collaboration's files, and caches the systems that they share.

    ``routes`` are built for every variant, whether it uses them or not, which increases sharing.
    """

    def __init__(
        self, as_published: bool, files: NetworkFiles | None = None, routes: Sequence[str] = ()
    ) -> None:
        self._as_published = as_published
        self._files = files or NetworkFiles()
        self._routes = tuple(routes)
        self._cache: dict[Hashable, Any] = {}

    def _get_cached[Result](
        self, key: Hashable, build: Callable[..., Result], *arguments: Any
    ) -> Result:
        if key not in self._cache:
            self._cache[key] = build(*arguments)
        result: Result = self._cache[key]
        return result

    @staticmethod
    def _get_distance_file(variant: Variant) -> str:
        return "host_data" if variant.metallicity else "host_data_nomet"

    def _get_distances(self, variant: Variant) -> _HostDistances:
        file = self._get_distance_file(variant)
        return self._get_cached(file, self._read_distances, file)

    def _read_distances(self, file: str) -> _HostDistances:
        raw_table = read_host_distances(self._files, file, self._as_published)
        table = indicators.read_distances(raw_table)
        # Without a metallicity term, only the SMC's rows include its part of a host's error.
        table["error"] = table.groupby(["name", "host"])["error"].transform("first")
        anchors = build_anchor_system(Columns("anchors", read_anchors(self._files, raw_table)))
        system = concatenate_systems(indicators.build_indicator_system(table), anchors)
        series, hosts, anchor = (table[key].tolist() for key in ("name", "host", "anchor"))
        labels = zip(system.rows["name"].tolist(), system.rows["host"].tolist(), strict=True)
        row_by_label = {label: row for row, label in enumerate(labels)}
        line_by_key = {
            key: line for line, key in enumerate(zip(series, hosts, anchor, strict=True))
        }
        return _HostDistances(
            table,
            PatternMatcher({key: raw_table[key] for key in ("host", "method", "anchor", "source")}),
            system,
            np.array([row_by_label[label] for label in zip(series, hosts, strict=True)]),
            np.array([line_by_key[key] for key in zip(series, anchor, anchor, strict=True)]),
            indicators.select_multi_anchor_series(table),
        )

    def _build_route_systems(self, variant: Variant, route: str) -> list[LinearSystem]:
        """Return the system of ``route``, preceded by that of its groups if it has any."""
        reduction = Reduction(variant.q0, variant.j0)
        route_data = RouteBuilder(self._files, variant, self._as_published).build_route(route)
        if variant.condensed and isinstance(route_data, Indicator):
            route_data = route_data.condensed(reduction)
        layout = variant.get_layout(route)
        if "groups" not in layout:
            return [route_data.build_system(reduction)]
        groups = self._files.read_table(layout["files"]["groups"], layout["groups"])
        return [build_group_system(groups), route_data.build_system(reduction)]

    def _build_full_ladder(
        self, variant: Variant, routes: Sequence[str]
    ) -> tuple[Ladder, PatternMatcher]:
        """Return the uncut ladder of all distances and ``routes``, and its calibrators' matcher."""
        distances = self._get_distances(variant)
        systems = [distances.system]
        for route in routes:
            systems += self._get_cached(
                variant.get_route_key(route), self._build_route_systems, variant, route
            )
        ladder = Ladder(
            *concatenate_systems(*systems),
            MagnitudeSystem(variant.get_layout(SUPERNOVA_ROUTE)["magnitude_system"]),
            Reduction(variant.q0, variant.j0),
        )
        calibrators = ladder.rows[ladder.dependencies.calibrator_mask]
        return ladder, PatternMatcher({key: calibrators[key] for key in ("host", "name")})

    def _select_distances(self, variant: Variant) -> Mask:
        """Return the mask of the lines of the distance table that pass the variant's patterns."""
        distances = self._get_distances(variant)
        for name in variant.user_keys & {"drop_distances", "keep_distances"}:
            distances.matcher.require_matches(name, getattr(variant, name))
        line_mask = distances.matcher.get_retained_mask(
            variant.drop_distances, variant.keep_distances
        )
        if (unreferenced_mask := line_mask & ~line_mask[distances.reference_indices]).any():
            series, anchor = distances.table[["name", "anchor"]].iloc[unreferenced_mask.argmax()]
            raise InputError(
                f"These cuts keep distances of {series} on {anchor}, but not that anchor's row, "
                f"which gives the error that they share. Keep it, or cut anchor:{anchor}."
            )
        return line_mask

    def _select_rows(
        self, variant: Variant, full_ladder: Ladder, calibrators: PatternMatcher, line_mask: Mask
    ) -> Mask:
        dependencies = full_ladder.dependencies
        row_mask = dependencies.get_route_mask(["", *variant.routes])
        distances = self._get_distances(variant)
        row_mask[distances.row_indices] = False
        row_mask[distances.row_indices[line_mask]] = True
        for name in variant.user_keys & {"drop_calibrators", "keep_calibrators"}:
            calibrators.require_matches(
                name, getattr(variant, name), row_mask[dependencies.calibrator_mask]
            )
        calibrator_mask = calibrators.get_retained_mask(
            variant.drop_calibrators, variant.keep_calibrators
        )
        row_mask[dependencies.calibrator_mask] &= calibrator_mask
        has_groups = any("groups" in variant.get_layout(route) for route in variant.routes)
        if not (has_groups and variant.groups):
            row_mask &= ~dependencies.membership_mask
        return row_mask

    def _drop_unused_rows(self, variant: Variant, full_ladder: Ladder, row_mask: Mask) -> Mask:
        """Remove unused groups, then calibrators and their flows, then hosts and anchors."""
        dependencies = full_ladder.dependencies
        row_mask = dependencies.drop_unused_groups(row_mask)
        row_mask = dependencies.drop_orphaned_rows(
            row_mask & (~dependencies.calibrator_mask | dependencies.get_located_mask(row_mask))
        )
        if not (row_mask & dependencies.calibrator_mask).any():
            row_mask &= ~dependencies.get_route_mask(
                [SUPERNOVA_ROUTE, *load_layouts()["indicators"]]
            )
        if not (row_mask & full_ladder.flow_mask).any():
            raise InputError("These cuts leave no route to H0.")
        if not variant.idle_hosts:
            row_mask = dependencies.drop_unused_hosts(row_mask)
        for cluster, layout in load_layouts()["clusters"].items():
            if cluster in variant.routes and not (row_mask & full_ladder.supernova_flow_mask).any():
                raise InputError(
                    f"{cluster} needs Type Ia supernovae: the route {SUPERNOVA_ROUTE}."
                )
            if (
                not self._as_published
                and (row_mask & dependencies.get_route_mask([layout["modulus_from"]])).any()
            ):
                row_mask &= ~(
                    dependencies.get_route_mask([cluster])
                    & full_ladder.get_row_mask(Kind.CONSTRAINT)
                )
        return dependencies.drop_unused_anchors(row_mask)

    def _resolve_variant(self, variant: Variant) -> tuple[Ladder, Mask, Mask]:
        """Return the full ladder, and the variant's masks of its rows and of the distance table."""
        routes = self._routes or variant.routes
        key = (variant.metallicity, *map(variant.get_route_key, routes))
        full_ladder, calibrators = self._get_cached(key, self._build_full_ladder, variant, routes)
        line_mask = self._select_distances(variant)
        row_mask = self._select_rows(variant, full_ladder, calibrators, line_mask)
        return full_ladder, self._drop_unused_rows(variant, full_ladder, row_mask), line_mask

    def _merge_moduli(self, distances: _HostDistances, row_mask: Mask, line_mask: Mask) -> Floats:
        system = distances.system
        y = system.y.copy()
        y[row_mask] = indicators.merge_moduli(
            distances.select_multi_anchor_rows(line_mask), system.rows[row_mask], y[row_mask]
        )
        return y

    def select_variant_rows(self, variant: Variant) -> tuple[Ladder, Mask, Floats]:
        """Return the full ladder, the variant's row mask, and ``y`` as ``build_ladder`` sets it."""
        full_ladder, row_mask, line_mask = self._resolve_variant(variant)
        distances = self._get_distances(variant)
        row_count = len(distances.system.y)
        merged_lines = (line_mask & row_mask[distances.row_indices])[
            distances.multi_anchor_rows.index
        ]
        merged_rows = np.isin(
            np.arange(row_count), distances.row_indices[distances.multi_anchor_rows.index]
        )
        key = ("merged", variant.metallicity, merged_lines.tobytes())
        moduli = self._get_cached(
            key, self._merge_moduli, distances, row_mask[:row_count] & merged_rows, line_mask
        )
        return full_ladder, row_mask, np.concatenate([moduli, full_ladder.y[row_count:]])

    def make_source(self, variants: Sequence[Variant], **options: Any) -> Source:
        """Return the ``Source`` that lists the files and credit of ``variants``."""
        names = ["anchors", *map(self._get_distance_file, variants)]
        credit = []
        for variant in variants:
            for layout in map(variant.get_layout, variant.routes):
                names += layout["files"].values()
                credit += layout["credit"]
        files = {name: self._files.public_files[name] for name in names}
        source = make_dataset_source("h0dn", files, **options, as_published=self._as_published)
        warning = AS_PUBLISHED_WARNING if self._as_published else ""
        return replace(source, credit=(*source.credit, *dict.fromkeys(credit)), caution=warning)

    @serial_blas
    def build_ladder(self, variant: Variant, request: Any) -> Ladder:
        """Return the ladder of ``variant``. Its source records ``request``, the user's argument."""
        full_ladder, row_mask, line_mask = self._resolve_variant(variant)
        rescaled = self._get_distances(variant).select_multi_anchor_rows(line_mask)
        source = self.make_source([variant], variant=request)
        ladder = replace(full_ladder, rescaled=rescaled, source=source).subset(row_mask)
        return replace(ladder, rescaled=indicators.collect_multi_anchor_series(rescaled))


def _normalise_host_names(distances: pd.DataFrame) -> pd.DataFrame:
    return distances.assign(
        **{name: distances[name].map(normalise_host_name) for name in ("host", "anchor")}
    )


def h0dn_distances() -> pd.DataFrame:
    """Return H0DN's host distances, less four duplicates, for ``Ladder.with_distances``."""
    return _normalise_host_names(
        read_host_distances(NetworkFiles(), "host_data", exact_names=False)
    )


def load_supernova_route(baseline: bool) -> Ladder:
    """Return the Type Ia route.

    As in H0DN, a host is retained only if its distance and its supernova use the same host name.
    """
    files = NetworkFiles()
    sample = load_layouts()["supernovae"]["pantheon_plus"]
    layout = load_layouts()[sample["layout"]]
    file_names = sample["files"]
    distances = _normalise_host_names(read_host_distances(files, "host_data", exact_names=True))
    if baseline:
        unused_mask = distances["method"].str.contains("jagb|mira") | (distances["source"] == "B25")
        distances = distances[~(unused_mask | (distances["anchor"] == "smc"))]
    supernovae = pd.DataFrame(files.read_table(file_names["calibrators"], layout["calibrators"]))
    hosts = supernovae["host"].map(normalise_host_name)
    reference_mask = distances["host"] == distances["anchor"]
    velocities = {"peculiar_velocity": layout["velocities"]["2m++"]}
    table = files.read_table(file_names["flow"], layout["flow"] | velocities)
    covariance = files.read_matrix(file_names["covariance"], len(table["name"]))
    ladder = Ladder.from_tables(
        None,
        supernovae[hosts.isin(distances["host"])],
        pd.DataFrame(read_anchors(files, distances)),
        hubble_flow=HubbleFlow(table, covariance, velocity_error=240.0),
        distances=distances[reference_mask | distances["host"].isin(hosts)],
    )
    source_files = {
        name: files.public_files[name] for name in ("anchors", "host_data", *file_names.values())
    }
    source = make_dataset_source("h0dn", source_files, baseline=baseline)
    return replace(ladder, source=replace(source, credit=(*source.credit, *sample["credit"])))


def load_h0dn(variant: Any = None, as_published: bool = False) -> Ladder:
    """Return the ladder of ``variant``; by default the baseline's Type Ia route alone."""
    if variant is None and not as_published:
        return load_supernova_route(baseline=True)
    request = {"routes": [SUPERNOVA_ROUTE]} if variant is None else variant
    return NetworkBuilder(bool(as_published)).build_ladder(*read_variant(request))
