"""Add Cepheids, supernovae, anchors and covariates to an existing ladder."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fastladder.errors import InputError, format_names, require_choice
from fastladder.galaxies import GROUND_BASED_HOSTS, MILKY_WAY, normalise_host_name
from fastladder.ladder.data import schema
from fastladder.ladder.data.cuts import RowDependencies, get_supernova_names, normalise_object_name
from fastladder.ladder.data.hubble_flow import HubbleFlow, Reduction
from fastladder.ladder.data.indicators import MODULUS_RANGE
from fastladder.ladder.data.parallaxes import validate_milky_way_stars
from fastladder.ladder.data.row_ids import derive_table_row_ids
from fastladder.ladder.data.schema import Kind, Parameter, Role, get_kind_mask
from fastladder.ladder.data.smc import detach_smc
from fastladder.ladder.data.system import (
    LinearSystem,
    build_design,
    build_host_design,
    concatenate_systems,
    encode_one_hot,
)
from fastladder.ladder.data.tables import APPLIED_COLUMNS, raise_if_unknown_hosts, read_cepheids
from fastladder.linalg.covariance import Covariance, find_nonzero_columns
from fastladder.linalg.structure import factor_covariance
from fastladder.tables.columns import Columns, normalise_column_name
from fastladder.validation import Floats, Mask

_REDDENING_TOLERANCE = 1e-3
_MAX_METALLICITY_OFFSET = 4.0  # dex, about half of that between [O/H] and 12 + log10(O/H)


def _build_row_labels(table: Columns, kind: Kind, hosts: np.ndarray | None = None) -> pd.DataFrame:
    if not len(table):
        raise InputError(f"{table.source} has no rows.")
    hosts = table.read_hosts() if hosts is None else hosts
    names = table.read_optional_text("name")
    return pd.DataFrame(
        {"kind": kind.value, "host": hosts, "name": np.where(names == "", hosts, names)}
    )


def build_calibrator_system(
    table: Columns, kind: Kind, magnitude: Parameter, hosts: np.ndarray | None = None
) -> LinearSystem:
    """Return one row per object: m = mu + M. ``hosts`` overrides the table's column ``host``."""
    rows = _build_row_labels(table, kind, hosts)
    design, parameters = build_host_design(rows["host"], [(magnitude, 1.0)])
    covariance = Covariance(table.read_errors("error") ** 2)
    return LinearSystem(table.read_magnitudes("magnitude"), design, covariance, parameters, rows)


def build_anchor_system(table: Columns) -> LinearSystem:
    """Return one row per geometric distance."""
    rows = _build_row_labels(table, Kind.ANCHOR)
    design, parameters = build_host_design(rows["host"])
    covariance = Covariance(table.read_errors("error") ** 2)
    return LinearSystem(
        table.read_in_range("modulus", *MODULUS_RANGE), design, covariance, parameters, rows
    )


def require_host_distances(table: Columns, system: LinearSystem) -> None:
    """Raise ``InputError`` unless ``system`` gives a distance to each of the table's hosts."""
    located = RowDependencies(system.rows).get_located_mask(np.ones(len(system.y), dtype=bool))
    located_hosts = set(system.rows["host"][located]) - {""}
    located_hosts.update(system.rows["name"][located & get_kind_mask(system.rows, Kind.MEMBERSHIP)])
    raise_if_unknown_hosts(
        table,
        pd.Series(table.read_hosts()),
        located_hosts,
        "has no distance, of its own or from a group",
    )


def _get_used_parameters(system: LinearSystem, row_mask: Mask) -> list[Parameter]:
    """Return the parameters, other than distances, on which the rows in ``row_mask`` depend."""
    used = (
        system.parameters[item]
        for item in find_nonzero_columns(system.design[np.flatnonzero(row_mask)])
    )
    return [item for item in used if item.role is not Role.DISTANCE]


def _append_user_columns(
    new: LinearSystem, table: Columns, old: LinearSystem, similar_mask: Mask
) -> LinearSystem:
    """Return ``new`` with the user's columns that act on the old rows in ``similar_mask``.

    Their values are read from ``table``.
    """
    user_parameters = [
        parameter
        for parameter in _get_used_parameters(old, similar_mask)
        if parameter.role is Role.USER
    ]
    if missing := [
        parameter.name
        for parameter in user_parameters
        if normalise_column_name(parameter.name) not in table
    ]:
        raise InputError(
            f"The ladder's column {format_names(missing)} acts on rows of this kind, so the new "
            f"ones need a value too: add it to {table.source}."
        )
    if not user_parameters:
        return new
    values = [
        (parameter, table.read_numbers(normalise_column_name(parameter.name)))
        for parameter in user_parameters
    ]
    design = sparse.hstack([new.design, build_design(values, len(table))[0]], format="csr")
    return new._replace(design=design, parameters=(*new.parameters, *user_parameters))


def _read_cepheid_rows(table: Columns, old: LinearSystem, reddening: float | None) -> pd.DataFrame:
    """Return the labels of the new stars, with their ``magnitude`` and ``error``."""
    stars = read_cepheids(table, reddening).reset_index(drop=True)
    stars = stars.rename(columns=APPLIED_COLUMNS)
    if "reddening" in stars and "reddening" in old.rows:
        ratios = pd.concat([old.rows["reddening"], stars["reddening"]]).dropna()
        if stars["reddening"].notna().any() and ratios.max() - ratios.min() > _REDDENING_TOLERANCE:
            raise InputError(
                f"{table.source} has Wesenheit magnitudes for another reddening than the ladder's, "
                f"which is {ratios.iloc[0]:g}. Give that as reddening."
            )
    default_names = "new_" + (stars.index + len(old.y)).astype(str)
    names = stars["name"].where(stars["name"] != "", default_names)
    return stars.assign(kind=Kind.CEPHEID.value, host=table.read_hosts(), name=names)


def _validate_metallicities(stars: pd.DataFrame, existing_values: Floats, source: str) -> pd.Series:
    if "metallicity" not in stars:
        raise InputError(f"{source} needs a metallicity, as the ladder's Cepheids have.")
    if (stars["metallicity"] - np.median(existing_values)).abs().max() > _MAX_METALLICITY_OFFSET:
        raise InputError(
            f"{source}: the metallicities are not on the scale of the ladder's, whose median is "
            f"{np.median(existing_values):.2f}. 12 + log(O/H) is about 8.69 more than [O/H]."
        )
    return stars["metallicity"]


def _build_cepheid_columns(
    table: Columns, stars: pd.DataFrame, old: LinearSystem
) -> list[tuple[Parameter, Any]]:
    """Return each parameter of the period-luminosity relation, with the new stars' column."""
    cepheid_mask = get_kind_mask(old.rows, Kind.CEPHEID)
    by_role = {parameter.role: parameter for parameter in _get_used_parameters(old, cepheid_mask)}
    if not {Role.CEPHEID_MAGNITUDE, Role.SLOPE} <= by_role.keys():
        raise InputError(
            "with_cepheids needs a ladder whose Cepheids have the parameters M_W and b_W."
        )
    columns: dict[Role, Any] = {
        Role.CEPHEID_MAGNITUDE: 1.0,
        Role.SLOPE: np.log10(stars["period"]) - 1,
    }
    if Role.METALLICITY in by_role:
        existing_values = old.design[
            :, [old.parameters.index(by_role[Role.METALLICITY])]
        ].toarray()[cepheid_mask]
        columns[Role.METALLICITY] = _validate_metallicities(stars, existing_values, table.source)
    if Role.ZERO_POINT in by_role:
        default_ground_mask = stars["host"].isin(GROUND_BASED_HOSTS)
        columns[Role.ZERO_POINT] = (
            table.read_flags("ground") if "ground" in table else default_ground_mask
        )
    return [(by_role[role], column) for role, column in columns.items()]


def append_cepheids(old: LinearSystem, cepheids: Any, reddening: float | None) -> LinearSystem:
    """Return ``old`` with more Cepheids. See ``Ladder.with_cepheids``."""
    table = Columns("cepheids", cepheids)
    stars = _read_cepheid_rows(table, old, reddening)
    design, parameters = build_host_design(stars["host"], _build_cepheid_columns(table, stars, old))
    has_modulus = any(
        parameter.role is Role.DISTANCE and parameter.host == MILKY_WAY
        for parameter in old.parameters
    )
    validate_milky_way_stars(table, stars, stars["magnitude"].to_numpy(), has_modulus)
    if not has_modulus:
        # Milky Way stars have absolute magnitudes, so they need no modulus.
        retained_mask = [parameter.host != MILKY_WAY for parameter in parameters]
        design = design[:, np.flatnonzero(retained_mask)]
        parameters = tuple(compress(parameters, retained_mask))
    variances = stars.pop("error").to_numpy() ** 2
    covariance = Covariance(variances)
    if "shared_error" in stars:
        shared = stars["shared_error"].to_numpy()
        factors = encode_one_hot(stars["host"])[0] * shared[:, None]
        covariance = factor_covariance(variances - shared**2, factors)
    y = stars.pop("magnitude").to_numpy()
    new = LinearSystem(y, design, covariance, parameters, stars, derive_table_row_ids(y, stars))
    return concatenate_systems(
        old, _append_user_columns(new, table, old, get_kind_mask(old.rows, Kind.CEPHEID))
    )


def _get_type_ia_magnitude(old: LinearSystem) -> Parameter:
    columns = schema.get_column_indices(old.parameters, Role.SUPERNOVA_MAGNITUDE)
    if not len(columns):
        raise InputError("with_supernovae needs a ladder that has the parameter M_B.")
    magnitude: Parameter = old.parameters[columns[0]]
    return magnitude


def append_calibrators(old: LinearSystem, supernovae: Any) -> LinearSystem:
    """Return ``old`` with more calibrators. See ``Ladder.with_supernovae``."""
    table = Columns("supernovae", supernovae)
    new = build_calibrator_system(table, Kind.SUPERNOVA, _get_type_ia_magnitude(old))
    require_host_distances(table, old)
    if "name" in table:
        existing_names = {
            normalise_object_name("supernova", name) for name in get_supernova_names(old.rows)
        } - {""}
        duplicate_mask = np.array(
            [
                normalise_object_name("supernova", name) in existing_names
                for name in table.read_text("name")
            ]
        )
        table.raise_if_any(
            duplicate_mask, "name", "is in the ladder already; drop that supernova first"
        )
    calibrator_mask = get_kind_mask(old.rows, Kind.SUPERNOVA) & (old.rows["host"] != "").to_numpy()
    return concatenate_systems(old, _append_user_columns(new, table, old, calibrator_mask))


def append_hubble_flow(old: LinearSystem, flow: HubbleFlow, reduction: Reduction) -> LinearSystem:
    """Return ``old`` with the rows of ``flow``, reduced with the ladder's own q0 and j0."""
    new = replace(flow, q0=reduction.q0, j0=reduction.j0).build_system()
    flow_mask = get_kind_mask(old.rows, Kind.SUPERNOVA) & (old.rows["host"] == "").to_numpy()
    return concatenate_systems(
        old, _append_user_columns(new, Columns("Hubble flow", flow.table), old, flow_mask)
    )


def merge_anchors(old: LinearSystem, anchors: Any) -> LinearSystem:
    """Return ``old`` with anchors added or replaced. See ``Ladder.with_anchors``."""
    table = Columns("anchors", anchors)
    new = build_anchor_system(table)
    if (new.rows["host"] == "smc").any():
        old = detach_smc(old)
    valid_hosts = {
        parameter.host for parameter in old.parameters if parameter.role is Role.DISTANCE
    }
    raise_if_unknown_hosts(
        table,
        pd.Series(table.read_hosts()),
        valid_hosts,
        "is an unused anchor: the ladder has no modulus for it",
    )
    has_name = table.read_optional_text("name") != ""
    replaced = old.rows["host"].isin(new.rows["host"][~has_name]).to_numpy()
    replaced = replaced | old.rows["name"].map(normalise_host_name).isin(
        new.rows["name"][has_name].map(normalise_host_name)
    )
    keep = ~(np.asarray(replaced) & get_kind_mask(old.rows, Kind.ANCHOR))
    retained = LinearSystem(
        old.y[keep],
        old.design[np.flatnonzero(keep)],
        old.covariance.select_rows(keep),
        old.parameters,
        old.rows[keep],
        old.get_row_ids()[keep],
    )
    return concatenate_systems(retained, new)


def join_covariates(rows: pd.DataFrame, covariates: Any, on: str | Sequence[str]) -> pd.DataFrame:
    """Return ``rows`` with the columns of ``covariates``. See ``Ladder.with_covariates``."""
    table = Columns("covariates", covariates)
    keys = [normalise_column_name(key) for key in ([on] if isinstance(on, str) else on)]
    keyed_rows = rows.assign(supernova=get_supernova_names(rows))
    for key in keys:
        require_choice("column of the rows", key, list(keyed_rows))
    added = [name for name in table.table.columns if name not in keys]
    if not (keys and added):
        raise InputError(f"{table.source} needs columns to join on, and others to add.")
    if duplicates := set(added) & {"supernova", "route", *rows}:
        raise InputError(
            f"The rows already have the column {format_names(sorted(duplicates))}: rename it."
        )

    def build_index(columns: Sequence[Any]) -> pd.MultiIndex:
        keyed = [
            [normalise_object_name(key, name) for name in column]
            for key, column in zip(keys, columns, strict=True)
        ]
        return pd.MultiIndex.from_arrays(keyed)

    for key in keys:
        table.raise_if_any(table.read_text(key) == "", key, "is not a name")
    covariate_index = build_index([table.read_text(key) for key in keys])
    table.raise_if_any(covariate_index.duplicated(), keys[-1], "is in an earlier row too")
    indices = covariate_index.get_indexer(build_index([keyed_rows[key].fillna("") for key in keys]))
    if (indices < 0).all():
        raise InputError(f"{table.source} matches no row of the ladder by {format_names(keys)}.")
    columns = {name: _read_covariate(table, name).reindex(indices).to_numpy() for name in added}
    return rows.assign(**columns)


def _read_covariate(table: Columns, name: str) -> pd.Series:
    """Return a column as numbers if most of its cells are, so that a typo raises; else as text."""
    nonempty_mask = table.get_nonempty_mask(name)
    text = pd.Series(table.read_text(name))
    if pd.to_numeric(text[nonempty_mask], errors="coerce").notna().mean() > 0.5:
        return pd.Series(table.read_optional(name, allow_missing=True))
    return text.where(nonempty_mask)
