"""The settings of a variant of the H0DN network: its routes, samples, cuts and velocities."""

import fnmatch
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fastladder.distances import DECELERATION, JERK
from fastladder.errors import InputError, format_names, require_choice
from fastladder.ladder.data.cuts import normalise_object_name
from fastladder.ladder.data.schema import SUPERNOVA_ROUTE
from fastladder.options.parsing import read_toml
from fastladder.validation import Mask
from fastladder_data import load_settings

BASELINE = "V00"


@cache
def load_layouts() -> dict[str, Any]:
    """Return the column layout of each of the collaboration's files."""
    return load_settings("network")


@dataclass(frozen=True)
class Variant:
    """The settings of a variant, which the manual's page on the network describes.

    ``user_keys`` names the settings that the user supplied, whose patterns must each match a row.
    """

    description: str = ""
    routes: tuple[str, ...] = ()
    supernovae: str = "pantheon_plus"
    metallicity: bool = True
    drop_distances: tuple[str, ...] = ()
    keep_distances: tuple[str, ...] = ()
    drop_calibrators: tuple[str, ...] = ()
    keep_calibrators: tuple[str, ...] = ()
    idle_hosts: bool = False
    groups: bool = True
    velocities: Mapping[str, str] = field(default_factory=dict)
    redshifts: Mapping[str, Any] = field(default_factory=dict)
    intercepts: Mapping[str, Any] = field(default_factory=dict)
    scatter: Mapping[str, float] = field(default_factory=dict)
    velocity_errors: Mapping[str, float] = field(default_factory=dict)
    velocity_error: float = 240.0
    q0: float = DECELERATION
    j0: float = JERK
    plane_error: float = 0.0371
    correlated: bool = True
    condensed: bool = False
    user_keys: frozenset[str] = frozenset()

    def get_layout(self, route: str) -> dict[str, Any]:
        """Return the column layout of the files of ``route``."""
        layouts = load_layouts()
        if route == SUPERNOVA_ROUTE:
            sample = layouts["supernovae"][self.supernovae]
            return {**layouts[sample["layout"]], **sample}
        return dict({**layouts["indicators"], **layouts["direct"], **layouts["clusters"]}[route])

    def get_route_key(self, route: str) -> tuple[Any, ...]:
        """Return a cache key of all settings on which the uncut rows of ``route`` depend."""
        by_route = (self.velocities, self.redshifts, self.intercepts, self.scatter)
        supernova_settings = (self.supernovae, self.correlated) if route == SUPERNOVA_ROUTE else ()
        shared = (self.q0, self.j0, self.plane_error, self.condensed)
        velocity_error = self.velocity_errors.get(route, self.velocity_error)
        return (
            route,
            velocity_error,
            *supernova_settings,
            *shared,
            *(repr(setting.get(route)) for setting in by_route),
        )


_DEFAULT_VARIANT = Variant()
_SETTING_NAMES = [name for name in vars(_DEFAULT_VARIANT) if name != "user_keys"]
_SETTING_TYPES: tuple[tuple[type, Any, str], ...] = (
    (bool, bool, "true or false"),
    (float, Real, "a number"),
    (str, str, "text"),
    (tuple, list | tuple | str, "a list of names"),
    (dict, Mapping, "a table by route"),
)


def list_routes() -> tuple[str, ...]:
    """Return the names of all routes."""
    layouts = load_layouts()
    return SUPERNOVA_ROUTE, *layouts["indicators"], *layouts["direct"], *layouts["clusters"]


def _parse_setting(name: str, value: Any) -> Any:
    require_choice("setting of a variant", name, _SETTING_NAMES)
    default = getattr(_DEFAULT_VARIANT, name)
    _, accepted_type, description = next(
        item for item in _SETTING_TYPES if isinstance(default, item[0])
    )
    if not isinstance(value, accepted_type):
        raise InputError(f"A variant's {name} must be {description}, not {value!r}.")
    if isinstance(default, tuple):
        return tuple(str(item).lower() for item in ([value] if isinstance(value, str) else value))
    if isinstance(default, dict):
        return {str(route).lower(): item for route, item in value.items()}
    return value.lower() if name == "supernovae" else value


def _apply_changes(base: Variant, changes: Mapping[str, Any]) -> Variant:
    return replace(base, **{name: _parse_setting(name, value) for name, value in changes.items()})


@cache
def load_named_variants() -> dict[str, Variant]:
    """Return the collaboration's 43 variants, by name."""
    settings = load_settings("network_variants")
    baseline = _apply_changes(_DEFAULT_VARIANT, settings[BASELINE])
    return {name: _apply_changes(baseline, changes) for name, changes in settings.items()}


def _get_named_variant(name: object) -> Variant:
    canonical_name = {key.lower(): key for key in load_named_variants()}.get(
        str(name).lower(), name
    )
    require_choice("variant of the network", canonical_name, load_named_variants())
    return load_named_variants()[str(canonical_name)]


def _validate_route_settings(variant: Variant) -> None:
    """Raise ``InputError`` if a per-route setting names a route to which it does not apply."""
    indicators = [SUPERNOVA_ROUTE, *load_layouts()["indicators"]]
    with_redshifts = [*indicators, *load_layouts()["direct"]]
    routes_by_setting = dict.fromkeys(
        ("velocities", "redshifts", "velocity_errors"), with_redshifts
    )
    routes_by_setting |= dict.fromkeys(("intercepts", "scatter"), indicators)
    for name in variant.user_keys & routes_by_setting.keys():
        present = [route for route in routes_by_setting[name] if route in variant.routes]
        if unused_routes := getattr(variant, name).keys() - set(present):
            raise InputError(
                f"A variant's {name} for {format_names(sorted(unused_routes))} would do "
                f"nothing. In this variant they apply to: {format_names(present) or 'no route'}."
            )
    for name in "velocities", "redshifts":
        if unused_routes := getattr(variant, name).keys() & variant.intercepts.keys():
            raise InputError(
                f"{format_names(sorted(unused_routes))} has an intercept, and so takes no {name}."
            )


def _validate_variant(variant: Variant) -> Variant:
    if not variant.routes:
        raise InputError(f"A variant needs routes, from: {format_names(list_routes())}.")
    for route in variant.routes:
        require_choice("route", route, list_routes())
    require_choice("sample of supernovae", variant.supernovae, load_layouts()["supernovae"])
    _validate_route_settings(variant)
    if not (abs(variant.q0) < 3 and abs(variant.j0) < 10 and 0 < variant.plane_error < 3):
        raise InputError("A variant needs |q0| < 3, |j0| < 10 and 0 < plane_error < 3.")
    clusters = set(variant.routes) & load_layouts()["clusters"].keys()
    if clusters and variant.supernovae != _DEFAULT_VARIANT.supernovae:
        raise InputError(
            f"The supernovae of {format_names(clusters)} are on the scale of Pantheon+, so "
            f"they cannot be combined with the sample {variant.supernovae}."
        )
    return replace(variant, routes=tuple(dict.fromkeys(variant.routes)))


def read_variant(request: Any) -> tuple[Variant, Any]:
    """Return the variant, and the form of ``request`` to record in its source.

    ``request`` is a variant's name, or a mapping or TOML file of changes to its ``base``.
    """
    if isinstance(request, os.PathLike) or str(request).lower().endswith(".toml"):
        request = read_toml(Path(request))
    if not isinstance(request, Mapping):
        return _get_named_variant(request), request
    changes = {str(key).lower(): value for key, value in request.items()}
    base = _get_named_variant(changes.pop("base", BASELINE))
    variant = _apply_changes(base, {"description": "", **changes})
    return _validate_variant(replace(variant, user_keys=frozenset(changes))), dict(request)


class PatternMatcher:
    """Matches case-insensitive wildcard patterns against entire fields of text columns.

    ``a&b`` matches the rows that both patterns match, and ``source:R22`` names its field.
    """

    def __init__(self, columns: Mapping[str, Iterable[str]]) -> None:
        self._factorised_columns = {
            name: pd.factorize(np.asarray(column, object)) for name, column in columns.items()
        }
        self._name_variants = {
            name: [
                (str(value).lower(), normalise_object_name("supernova", value))
                for value in unique_values
            ]
            for name, (_, unique_values) in self._factorised_columns.items()
        }
        self._row_count = len(next(iter(self._factorised_columns.values()))[0])
        self._mask_cache: dict[str, Mask] = {}

    def _match_field(self, field: str, pattern: str) -> Mask:
        require_choice("field", field, self._factorised_columns)
        name_pairs = self._name_variants[field]
        if set(pattern).isdisjoint("*?["):
            pattern_key = normalise_object_name("supernova", pattern)
            matches = [key == pattern_key for _, key in name_pairs]
        else:
            names = set(fnmatch.filter([name for pair in name_pairs for name in pair], pattern))
            matches = [not names.isdisjoint(pair) for pair in name_pairs]
        return np.array(matches)[self._factorised_columns[field][0]]

    def _match_pattern(self, pattern: str) -> Mask:
        if pattern not in self._mask_cache:
            mask = np.ones(self._row_count, dtype=bool)
            for part in pattern.split("&"):
                field, _, text = (item.strip() for item in part.rpartition(":"))
                fields = [field] if field else self._factorised_columns
                mask &= np.any([self._match_field(item, text) for item in fields], axis=0)
            self._mask_cache[pattern] = mask
        return self._mask_cache[pattern]

    def get_retained_mask(self, drop: Iterable[str], keep: Iterable[str]) -> Mask:
        """Return the mask of rows that match nothing in ``drop``, and ``keep`` unless empty."""
        keep_masks = [self._match_pattern(pattern) for pattern in keep]
        mask = np.any(keep_masks, axis=0) if keep_masks else np.ones(self._row_count, dtype=bool)
        for pattern in drop:
            mask &= ~self._match_pattern(pattern)
        return mask

    def require_matches(
        self, setting: str, patterns: Iterable[str], row_mask: Mask | bool = True
    ) -> None:
        """Raise ``InputError`` unless every pattern matches a row in ``row_mask``."""
        if unmatched := [
            pattern for pattern in patterns if not (self._match_pattern(pattern) & row_mask).any()
        ]:
            raise InputError(f"In {setting}, nothing matches {format_names(unmatched)}.")
