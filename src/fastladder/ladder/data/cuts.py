"""Select a ladder's rows by cuts, and remove the rows that depend on those that are cut."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from fastladder.errors import InputError, require_choice
from fastladder.galaxies import normalise_host_name
from fastladder.ladder.data.hubble_flow import get_two_rung_mask
from fastladder.ladder.data.schema import (
    SUPERNOVA_ROUTE,
    Kind,
    Trait,
    get_kind_mask,
    get_trait_mask,
)
from fastladder.options.base import validate_options
from fastladder.options.loading import Cuts
from fastladder.tables.selection import match_values, parse_range
from fastladder.validation import Integers, Mask

_CATEGORY_COLUMNS = ("kind", "route")  # columns that classify every row
_OBJECT_NAME_COLUMNS = ("name", "supernova")  # columns that name individual objects
_CASELESS_COLUMNS = ("host", "anchor", *_CATEGORY_COLUMNS, *_OBJECT_NAME_COLUMNS)


def normalise_cuts(cuts: Mapping[str, Any]) -> dict[str, Any]:
    """Return the cuts that are set, as JSON values: every collection becomes a list."""

    def to_json_value(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: to_json_value(item) for key, item in value.items()}
        if isinstance(value, Iterable) and not isinstance(value, str):
            return list(map(to_json_value, value))
        return value.item() if isinstance(value, np.generic) else value

    active_cuts = {
        name: to_json_value(value)
        for name, value in validate_options(Cuts, cuts, "cut").items()
        if value is not None and value is not False
    }
    if "keep_calibrators" in active_cuts and "two_rungs" not in active_cuts:
        raise InputError("keep_calibrators requires two_rungs=True.")
    return active_cuts


def normalise_object_name(object_type: str, name: object) -> str:
    """Return the canonical form of a name. A "supernova" also loses its prefix "SN"."""
    return (
        normalise_host_name(name).removeprefix("sn")
        if object_type == "supernova"
        else normalise_host_name(name)
    )


def match_row_names(object_type: str, names: Any, *columns: Any) -> Mask:
    """Return the mask of the rows in which any of ``columns`` holds one of ``names``.

    Raise ``UnknownNameError`` for a name that occurs in no row.
    """
    normalise = partial(normalise_object_name, object_type)
    requested_names = {normalise(name) for name in (names if isinstance(names, list) else [names])}
    match_mask = np.zeros(len(columns[0]), dtype=bool)
    valid_names: set[str] = set()
    for column in columns:
        codes, distinct = pd.factorize(column)
        keys = [*map(normalise, distinct), ""]
        valid_names.update(keys)
        match_mask |= np.array([key in requested_names for key in keys])[codes]
    for name in sorted(requested_names):
        require_choice(object_type, name, sorted(valid_names - {""}))
    return match_mask


def _match_column(rows: pd.DataFrame, name: str, criterion: Any) -> tuple[Mask, Mask]:
    """Return the masks of the rows that have a value in a column, and that match ``criterion``."""
    require_choice("column of the rows", name, list(dict.fromkeys([*rows, "supernova"])))
    column = pd.Series(get_supernova_names(rows)) if name == "supernova" else rows[name]
    if name == "colour":  # an anchor may carry its stars' mean colour, but is not one of them
        column = column.mask(get_kind_mask(rows, Kind.ANCHOR))
    has_value = (column.notna() & (column != "")).to_numpy()
    is_numeric = pd.api.types.is_float_dtype(column)
    if name in _CASELESS_COLUMNS and not is_numeric:
        return has_value, match_row_names(name, criterion, column)
    numbers = column.to_numpy(float) if is_numeric else np.full(len(column), np.nan)
    if is_numeric and (bounds := parse_range(name, [name], criterion, numbers)):
        return has_value, column.between(*bounds).to_numpy()
    if is_numeric and (numbers[has_value] % 1).any():
        raise InputError(f"A cut on {name} is a range (low, high); got {criterion!r}.")
    cells = column.astype(str).where(has_value, "").to_numpy(object)
    return has_value, match_values(name, [name], criterion, cells, numbers, ~has_value)


def get_supernova_names(rows: pd.DataFrame) -> np.ndarray:
    """Return each row's supernova, or "". Several light curves may share one."""
    names = rows["supernova"].fillna("") if "supernova" in rows else ""
    names = np.where(names == "", rows["name"].astype(str), names)
    return np.where(get_kind_mask(rows, Kind.SUPERNOVA), names, "")


def _match_anchor_names(rows: pd.DataFrame, names: Any) -> Mask:
    hosts = rows["host"].where(get_trait_mask(rows, Trait.SETS_SCALE))
    return match_row_names(
        "anchor", names, hosts, rows["name"].where(get_kind_mask(rows, Kind.ANCHOR))
    )


def _evaluate_keep_cut(rows: pd.DataFrame, column: str, criterion: Any) -> tuple[Mask, Mask]:
    """Return the masks of the rows to which ``keep`` applies in ``column``, and that pass it.

    A cut that names calibrators does not apply to the Hubble flow, and vice versa. A cut that names
    objects does not apply to other kinds of object.
    """
    applicable_mask, match_mask = _match_column(rows, column, criterion)
    if (
        column in _CATEGORY_COLUMNS
        or pd.api.types.is_float_dtype(rows.get(column))
        or not match_mask.any()
    ):
        return applicable_mask, match_mask
    in_flow = (rows["host"] == "").to_numpy()
    if column not in _OBJECT_NAME_COLUMNS:
        return applicable_mask & (~in_flow | match_mask[in_flow].any()), match_mask
    categories = pd.DataFrame(
        {"kind": rows["kind"], "route": rows.get("route", ""), "flow": in_flow}
    )
    category_has_match = (
        pd.Series(match_mask).groupby([categories[key] for key in categories]).transform("any")
    )
    return applicable_mask & category_has_match.to_numpy(), match_mask


def _apply_column_cuts(rows: pd.DataFrame, cuts: Mapping[str, Any], cut: str) -> Mask:
    """Return the mask of the rows that pass ``cuts[cut]``, where ``cut`` is "keep" or "drop"."""
    keep = np.ones(len(rows), dtype=bool)
    for column, criterion in cuts[cut].items():
        if cut == "drop":
            keep &= ~np.logical_and(*_match_column(rows, column, criterion))
            continue
        applicable_mask, pass_mask = _evaluate_keep_cut(rows, column, criterion)
        if column == "host" and "anchors" in cuts:  # an anchor needs its host's other rows
            anchor_hosts = rows["host"][_match_anchor_names(rows, cuts["anchors"])]
            pass_mask = pass_mask | rows["host"].isin(anchor_hosts).to_numpy()
        keep &= ~applicable_mask | pass_mask
    return keep


def get_period_mask(rows: pd.DataFrame, cuts: Mapping[str, Any]) -> Mask:
    """Return the mask of the rows that pass ``min_period`` and ``max_period``."""
    keep = np.ones(len(rows), dtype=bool)
    for name in cuts.keys() & {"min_period", "max_period"}:
        has_period, is_longer = _match_column(rows, "period", [cuts[name], None])
        keep &= ~has_period | (is_longer if name == "min_period" else ~is_longer)
    return keep


def get_cut_mask(
    rows: pd.DataFrame, cuts: Mapping[str, Any], apply_period_cuts: bool = True
) -> Mask:
    """Return the mask of the rows that pass normalised ``cuts``, ignoring dependencies."""
    keep = get_period_mask(rows, cuts if apply_period_cuts else {})
    for name, value in cuts.items():
        if name in ("keep", "drop"):
            keep &= _apply_column_cuts(rows, cuts, name)
        elif name == "anchors":
            keep &= ~get_trait_mask(rows, Trait.SETS_SCALE) | _match_anchor_names(rows, value)
        elif name == "drop_anchors":
            keep &= ~_match_anchor_names(rows, value)
        elif name == "drop_hosts":
            keep &= ~match_row_names("host", value, rows["host"])
        elif name == "two_rungs":
            keep &= get_two_rung_mask(rows, "keep_calibrators" in cuts)
        elif name == "drop_supernovae":
            keep &= ~match_row_names("supernova", value, get_supernova_names(rows))
    return keep


def _expand_mask_by_code(codes: Integers, mask: Mask) -> Mask:
    """Return the mask of the rows that share their code with a row in ``mask``."""
    is_selected_code = np.zeros(codes.max() + 2, dtype=bool)
    is_selected_code[codes[mask]] = True
    return is_selected_code[codes]


class RowDependencies:
    """The dependencies among a ladder's rows, by host, group, distance series and route.

    ``rescaled`` is the ladder's: it gives the anchors against which each host was measured.
    """

    def __init__(self, rows: pd.DataFrame, rescaled: pd.DataFrame | None = None) -> None:
        hosts = rows["host"].to_numpy(object)
        names = rows["name"].to_numpy(object)
        self.membership_mask = get_kind_mask(rows, Kind.MEMBERSHIP)
        self.indicator_mask = get_kind_mask(rows, Kind.INDICATOR)
        self.anchor_mask = get_kind_mask(rows, Kind.ANCHOR)
        self.reference_mask = self.indicator_mask & (
            hosts == np.asarray(rows.get("anchor", ""), object)
        )
        self._cepheid_mask = get_kind_mask(rows, Kind.CEPHEID)
        self._direct_mask = get_kind_mask(rows, Kind.DIRECT)
        self._host_distance_mask = get_trait_mask(rows, Trait.LOCATES_HOST)

        codes, self._host_names = pd.factorize(
            np.r_[hosts, np.where(self.membership_mask, names, "")]
        )
        self._host_codes, self._group_codes = np.split(codes, 2)
        self._series_codes = pd.factorize(np.where(self.indicator_mask, names, ""))[0]
        routes = np.asarray(rows.get("route", [""] * len(rows)), object)
        self._route_codes, self._route_names = pd.factorize(routes)
        self._type_ia_mask = self.get_route_mask([SUPERNOVA_ROUTE])

        has_host = hosts != ""
        self._flow_mask = ~has_host & (routes != "")
        self._cluster_mask = _expand_mask_by_code(self._host_codes, self._direct_mask & has_host)
        self._candle_mask = get_kind_mask(rows, Kind.SUPERNOVA, Kind.CANDLE) & has_host
        self.calibrator_mask = self._candle_mask & ~self._cluster_mask
        self._anchor_pairs = self._find_anchor_pairs(names, hosts, rescaled)

    def _find_anchor_pairs(
        self, names: np.ndarray, hosts: np.ndarray, rescaled: pd.DataFrame | None
    ) -> Integers:
        """Return the row indices of ``rescaled``'s hosts and of their anchors, shape (2, n)."""
        if rescaled is None:
            return np.empty((2, 0), dtype=np.int64)
        row_by_key = {(names[row], hosts[row]): row for row in np.flatnonzero(self.indicator_mask)}
        entries = zip(*(rescaled[key].tolist() for key in ("name", "host", "anchor")), strict=True)
        pairs = [
            (row_by_key[series, host], row_by_key[series, anchor])
            for series, host, anchor in entries
            if (series, host) in row_by_key and (series, anchor) in row_by_key
        ]
        return np.array(pairs, dtype=np.int64).reshape(-1, 2).T

    def get_route_mask(self, names: Collection[str]) -> Mask:
        """Return the mask of the rows of the routes ``names``."""
        return np.array([route in names for route in self._route_names])[self._route_codes]

    def _drop_unanchored_indicators(self, keep: Mask) -> Mask:
        """Remove each indicator distance whose anchors have all been removed."""
        keep = keep & (
            ~self.reference_mask | _expand_mask_by_code(self._host_codes, keep & self.anchor_mask)
        )
        keep &= ~self.indicator_mask | _expand_mask_by_code(
            self._series_codes, keep & self.reference_mask
        )
        measured, references = self._anchor_pairs
        keep[np.setdiff1d(measured, measured[keep[references]])] = False
        return keep

    def get_located_mask(self, keep: Mask) -> Mask:
        """Return the mask of the rows whose host, or its group, has a distance within ``keep``."""
        has_distance = np.zeros(len(self._host_names), dtype=bool)
        has_distance[self._host_codes[keep & self._host_distance_mask]] = True
        members = keep & self.membership_mask
        has_distance[self._group_codes[members & has_distance[self._host_codes]]] = True
        has_distance[self._host_codes[members & has_distance[self._group_codes]]] = True
        return has_distance[self._host_codes]

    def _drop_orphaned_anchors(self, keep: Mask) -> Mask:
        """Remove each anchor whose host had Cepheids and now has no other row."""
        had_stars = _expand_mask_by_code(self._host_codes, self._cepheid_mask)
        in_use = _expand_mask_by_code(self._host_codes, keep & ~self.anchor_mask)
        return keep & ~(self.anchor_mask & had_stars & ~in_use)

    def _drop_uncalibrated_routes(self, keep: Mask) -> Mask:
        """Remove each flow with no calibrator left, and each cluster with no distance left."""
        calibrated = _expand_mask_by_code(self._route_codes, keep & self.calibrator_mask)
        uncalibrated = _expand_mask_by_code(self._route_codes, self.calibrator_mask) & ~calibrated
        if not (keep & self.calibrator_mask & self._type_ia_mask).any():
            uncalibrated |= self._cluster_mask & self._candle_mask
        retained_mask = keep & ~uncalibrated
        retained_mask &= (
            ~self._cluster_mask
            | _expand_mask_by_code(self._host_codes, retained_mask & ~self._direct_mask)
            | self.get_located_mask(retained_mask)
        )
        return (
            retained_mask if (retained_mask & (self._flow_mask | self._direct_mask)).any() else keep
        )

    def drop_orphaned_rows(self, selected_mask: Mask) -> Mask:
        """Return ``selected_mask`` without the rows whose dependencies it removes.

        Raise ``InputError`` if no calibrator is left. Anchors may all go: a Term can set the scale.
        """
        keep = self._drop_orphaned_anchors(self._drop_unanchored_indicators(selected_mask))
        unlocated_mask = self.get_located_mask(np.ones_like(keep)) & ~self.get_located_mask(keep)
        keep = self._drop_uncalibrated_routes(
            keep & ~(unlocated_mask & (self.calibrator_mask | self.membership_mask))
        )
        if (selected_mask & self.calibrator_mask).any() and not (
            keep & (self.calibrator_mask | self._direct_mask)
        ).any():
            raise InputError("This selection leaves no calibrator in a host that has a distance.")
        return keep

    def find_dropped_hosts(self, selected_mask: Mask, keep: Mask) -> list[str]:
        """Return the hosts that have rows in ``selected_mask`` and none in ``keep``."""
        dropped_mask = selected_mask & ~_expand_mask_by_code(self._host_codes, keep)
        return [
            host for host in self._host_names[pd.unique(self._host_codes[dropped_mask])] if host
        ]

    def drop_unused_groups(self, keep: Mask) -> Mask:
        """Return ``keep`` without the groups in which no member has a calibrator."""
        calibrating = _expand_mask_by_code(self._host_codes, keep & self.calibrator_mask)
        return keep & (
            ~self.membership_mask
            | _expand_mask_by_code(self._group_codes, keep & self.membership_mask & calibrating)
        )

    def drop_unused_hosts(self, keep: Mask) -> Mask:
        """Return ``keep`` without the distances of hosts that have no calibrator and no group."""
        needed = _expand_mask_by_code(
            self._host_codes, keep & (self.calibrator_mask | self.membership_mask)
        )
        return keep & (~self.indicator_mask | self.reference_mask | needed)

    def drop_unused_anchors(self, keep: Mask) -> Mask:
        """Return ``keep`` without the series that have no host left, and the unused anchors."""
        measuring = _expand_mask_by_code(
            self._series_codes, keep & self.indicator_mask & ~self.reference_mask
        )
        keep = keep & (~self.reference_mask | measuring)
        return keep & (
            ~self.anchor_mask | _expand_mask_by_code(self._host_codes, keep & ~self.anchor_mask)
        )
