"""Build a ladder's linear system from tables of Cepheids, supernovae and anchors."""

import difflib
import math
import re
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fastladder.errors import InputError, format_names
from fastladder.galaxies import GROUND_BASED_HOSTS, MILKY_WAY
from fastladder.ladder.data import parallaxes, schema
from fastladder.ladder.data.row_ids import derive_table_row_ids
from fastladder.ladder.data.schema import Kind, Parameter, get_kind_mask
from fastladder.ladder.data.system import LinearSystem, validate_system_size
from fastladder.linalg.covariance import Covariance
from fastladder.linalg.structure import factor_covariance
from fastladder.tables.columns import Columns, normalise_column_name
from fastladder.validation import Floats, as_floats

DEFAULT_REDDENING = 0.386  # R in H - R (V - I): Fitzpatrick's law with R_V = 3.3, as in SH0ES
REQUIRED_CEPHEID_COLUMNS = ("host", "period", "magnitude", "error")
OPTIONAL_CEPHEID_COLUMNS = (
    "log_period",
    "metallicity",
    "shared_error",
    "colour",
    "colour_error",
    "applied_reddening",
    *parallaxes.PARALLAX_SYNONYMS,
    *parallaxes.APPLIED_PARALLAX_COLUMNS,
    "rejected",
    "name",
)
# By column of a table: that of a ladder's rows. Each records what the magnitudes already include.
APPLIED_COLUMNS = {"applied_reddening": "reddening", **parallaxes.APPLIED_PARALLAX_COLUMNS}

_V_MINUS_I_NAMES = ("v_i", "f555w_f814w", "(v_i)")
_COLUMN_SYNONYMS = {
    "log_period": ("logp", "log_p", "log10p", "log10_p", "logper", "log_per", "logperiod", "log"),
    "metallicity": (
        *("[o/h]", "o/h", "oh", "o_h", "logoh", "log_oh", "logo/h", "12+log", "12_+_log"),
        *("metal", "metal_8.69", "[fe/h]", "fe/h", "feh", "fe_h", "[m/h]"),
    ),
    "colour": ("color", *_V_MINUS_I_NAMES),
    "colour_error": (
        *("color_error", "colour_err", "color_err", "e_colour", "e_color"),
        *("e_v_i", "v_i_error", "v_i_err", "sigma_v_i", "sig_v_i"),
    ),
    **parallaxes.PARALLAX_SYNONYMS,
}
# Used only to find the header, in which log_period can replace period.
CEPHEID_HEADER_SYNONYMS = {
    **_COLUMN_SYNONYMS,
    "period": ("log_period", *_COLUMN_SYNONYMS["log_period"]),
}

_H_BAND_PATTERN = re.compile(r"(m_?)?(h|f160w)(_?mag)?")
_WESENHEIT_PATTERN = re.compile(r".*wesenheit.*|(m_?)?(h\^?)?w(_?[hivjk]+|\^h)?(_?mag)?")
_BAND_PATTERN = re.compile(r"(m_?)?([ubvrijhkgzy]s?|f\d{3}[wml]p?)(_?mag)?")
_COLOUR_RANGE = (-1.0, 6.0)
_NOISY_COLOUR_RANGE = (-4.0, 9.0)  # for colours that have errors; it still excludes sentinels
_MAX_COLOUR_ERROR = 3.0


def _read_periods(table: Columns) -> Floats:
    """Return the periods in days, from the column ``period`` or ``log_period``."""
    name = "log_period" if "log_period" in table and "period" not in table else "period"
    if (
        name == "log_period"
        or normalise_column_name(table.get_heading(name)) in CEPHEID_HEADER_SYNONYMS["period"]
    ):
        return 10 ** table.read_in_range(name, -1.5, 3.0)
    periods = table.read_numbers("period", positive=True)
    if periods.max() < 2.5:
        raise InputError(
            f"{table.source}, column 'period': no value is above 2.5, so these look like "
            "logarithms. If they are, call the column log_period."
        )
    return periods


def _infer_reddening(table: Columns) -> float | None:
    """Return the R that the headings imply, or None for magnitudes that are Wesenheit already."""
    if "colour" not in table or "applied_reddening" in table:
        return None
    band = normalise_column_name(table.get_heading("magnitude"))
    if (
        _H_BAND_PATTERN.fullmatch(band)
        and normalise_column_name(table.get_heading("colour")) in _V_MINUS_I_NAMES
    ):
        return DEFAULT_REDDENING
    if _WESENHEIT_PATTERN.fullmatch(band) or not (
        table.is_user_selected("colour") or _BAND_PATTERN.fullmatch(band)
    ):
        return None
    raise InputError(
        f"{table.source} has the colour '{table.get_heading('colour')}', but no reddening is set. "
        f"Set reddening to R in magnitude - R colour ({DEFAULT_REDDENING} for H and V - I), or to "
        f"0 if '{table.get_heading('magnitude')}' is a Wesenheit magnitude already."
    )


def _accept_missing_colour(table: Columns, reddening: float, applied: Floats) -> None:
    """Raise ``InputError`` unless the magnitudes are Wesenheit already, and so need no colour."""
    heading = table.get_heading("magnitude")
    if (applied == reddening).all():
        return
    if not (
        _WESENHEIT_PATTERN.fullmatch(normalise_column_name(heading)) and np.isnan(applied).all()
    ):
        raise InputError(
            f"{table.source} needs one column 'colour' to apply reddening = {reddening:g} to "
            f"'{heading}'. Name it in the table's columns setting or, if '{heading}' includes that "
            f"reddening already, give fill = {{ applied_reddening = {reddening:g} }}."
        )
    table.add_note(f"{heading} is a Wesenheit magnitude, so reddening {reddening:g} is not applied")


def _compute_wesenheit_columns(table: Columns, reddening: float | None) -> dict[str, Floats]:
    magnitude = table.read_magnitudes("magnitude")
    if reddening is None:
        reddening = _infer_reddening(table)
    if not reddening and "colour" not in table:
        return {"magnitude": magnitude}
    low, high = _NOISY_COLOUR_RANGE if "colour_error" in table else _COLOUR_RANGE
    applied = table.read_optional("applied_reddening", 0, 10, np.nan, allow_missing=True)
    if reddening is None or (reddening == 0 and "applied_reddening" not in table):
        colour = table.coerce_numbers("colour")  # unused here, so an invalid cell is no error
        colour = np.where((colour >= low) & (colour <= high), colour, np.nan)
        if np.isnan(applied).all() and np.isfinite(colour).any():
            table.mark_unused("colour")
            table.add_note(f"{table.get_heading('colour')} is stored, but no reddening is applied")
        return {"magnitude": magnitude, "colour": colour, "applied_reddening": applied}
    if not 0 <= reddening <= 10:
        raise InputError(f"reddening must be from 0 to 10, not {reddening}.")
    if "colour" not in table:
        _accept_missing_colour(table, reddening, applied)
        return {"magnitude": magnitude, "applied_reddening": applied}
    colour = table.read_in_range("colour", low, high)
    if "applied_reddening" in table:
        problem = "does not say what reddening is in the magnitude, so no other can be set"
        table.raise_if_any(np.isnan(applied), "applied_reddening", problem)
    elif _WESENHEIT_PATTERN.fullmatch(normalise_column_name(table.get_heading("magnitude"))):
        raise InputError(
            f"{table.source}: '{table.get_heading('magnitude')}' is a Wesenheit magnitude already. "
            "To change its reddening, give the current one as fill = { applied_reddening = R }."
        )
    table.add_note(f"Wesenheit magnitudes with reddening {reddening:g}")
    return {
        "magnitude": magnitude - (reddening - np.nan_to_num(applied)) * colour,
        "colour": colour,
        "applied_reddening": np.full(len(table), reddening),
    }


def has_colours(cepheids: Any) -> bool:
    """Return whether a table of Cepheids has a column of colours, under any of its names."""
    return "colour" in Columns("cepheids", cepheids).apply_synonyms(_COLUMN_SYNONYMS)


def read_cepheids(table: Columns, reddening: float | None = None) -> pd.DataFrame:
    """Return the validated columns other than ``host``. The function is idempotent.

    Periods are in days. ``reddening`` is R in the Wesenheit magnitude, ``magnitude - R colour``.
    """
    if not len(table):
        raise InputError(f"{table.source} has no rows.")
    table = table.apply_synonyms(_COLUMN_SYNONYMS)
    columns = {
        "name": table.read_optional_text("name"),
        **_compute_wesenheit_columns(table, reddening),
    }
    columns["error"] = table.read_errors("error")
    columns |= parallaxes.apply_parallaxes(table, columns["magnitude"], columns["error"])
    if "colour" in columns and "colour_error" in table:
        columns["colour_error"] = table.read_optional(
            "colour_error", 0, _MAX_COLOUR_ERROR, allow_missing=True
        )
    columns["period"] = _read_periods(table)
    if table.has_column("metallicity"):
        columns["metallicity"] = table.read_in_range("metallicity", -5, 12)
    if table.has_column("shared_error"):
        columns["shared_error"] = table.read_numbers("shared_error")
        too_large = np.abs(columns["shared_error"]) >= columns["error"]
        table.raise_if_any(too_large, "shared_error", "must be smaller than the total in 'error'")
    if "rejected" in table:
        columns["rejected"] = table.read_flags("rejected")
    return pd.DataFrame(columns, index=table.table.index)


NO_ANCHOR_MESSAGE = (
    "The ladder has no anchor, so nothing sets its distance scale. It needs a host of known "
    "distance, or Milky Way Cepheids."
)


def _read_measurements(table: Columns, kind: Kind, value_column: str) -> pd.DataFrame:
    validate_system_size(len(table), 0)
    hosts = table.read_hosts()
    names = table.read_optional_text("name")
    names = np.where(names == "", hosts, names)
    measured = {"y": table.read_magnitudes(value_column), "error": table.read_errors("error")}
    return pd.DataFrame({"kind": kind.value, "host": hosts, "name": names, **measured})


def build_cepheid_rows(table: Columns, hosts: Any, reddening: float | None = None) -> pd.DataFrame:
    """Return the rows of a ladder for the Cepheids in ``table``, with ``y`` and ``error``."""
    validate_system_size(len(table), 0)
    stars = read_cepheids(table, reddening).reset_index(drop=True)
    stars = stars.rename(columns={"magnitude": "y", **APPLIED_COLUMNS})
    stars.insert(0, "host", hosts)
    stars.insert(0, "kind", Kind.CEPHEID.value)
    return stars


def format_unused_distance_warning(rows: pd.DataFrame) -> str:
    """Return a warning about hosts whose only row is one indicator's distance, or ""."""
    isolated_mask = (
        get_kind_mask(rows, Kind.INDICATOR) & ~rows["host"].duplicated(keep=False).to_numpy()
    )
    if not isolated_mask.any():
        return ""
    return (
        f"The distance to {format_names(rows['host'][isolated_mask])} has no effect, since no "
        "other row has that host. If it has another name there, use the table's aliases setting."
    )


def _build_constraint_rows(intercept: Any, zero_point_error: float) -> pd.DataFrame:
    values = as_floats("intercept", intercept)
    if values.shape != (2,) or not np.isfinite(values).all() or values[1] <= 0:
        raise InputError(f"intercept must be a value and its positive error, not {intercept!r}.")
    rows = [("intercept", values[0] + 5, values[1])]  # a + 5 = (5 log10 H0 - M_B) / 5
    if zero_point_error:
        rows.append(("zero_point", 0.0, zero_point_error))
    table = pd.DataFrame(rows, columns=["name", "y", "error"])
    return table.assign(kind=Kind.CONSTRAINT.value, host="")


def raise_if_unknown_hosts(
    table: Columns, hosts: pd.Series, valid_hosts: set[str], problem: str
) -> None:
    """Raise ``InputError``, with the closest match, if any of ``hosts`` is not valid."""
    unknown_mask = ~hosts.isin(valid_hosts).to_numpy()
    if unknown_mask.any():
        matches = difflib.get_close_matches(hosts[unknown_mask].iloc[0], sorted(valid_hosts), n=1)
        hint = f"; is it {matches[0]}?" if matches else ""
        table.raise_if_any(unknown_mask, "host", problem + hint)


def build_system(
    cepheids: Any,
    supernovae: Any,
    anchors: Any,
    intercept: Any,
    zero_point_error: float,
    indicator_hosts: set[str],
) -> LinearSystem:
    """Return the system of ``Ladder.from_tables``.

    ``indicator_hosts`` are the hosts that will get distances from other indicators.
    """
    if not (isinstance(zero_point_error, Real) and 0 <= zero_point_error < math.inf):
        raise InputError(f"zero_point_error must be zero or positive, not {zero_point_error}.")
    if anchors is None or not len(anchors):
        anchors = {"host": [], "modulus": [], "error": []}
    supernova_table = Columns("supernovae", supernovae)
    anchor_table = Columns("anchors", anchors)
    stars = pd.DataFrame({"host": []})
    if cepheids is not None or not indicator_hosts:
        star_table = Columns("cepheids", cepheids)
        stars = build_cepheid_rows(star_table, star_table.read_hosts())
    calibrators = _read_measurements(supernova_table, Kind.SUPERNOVA, "magnitude")
    distances = _read_measurements(anchor_table, Kind.ANCHOR, "modulus")
    if calibrators.empty:
        raise InputError(f"{supernova_table.source} has no rows, so H0 cannot be measured.")
    cepheid_hosts = set(stars["host"].unique())
    anchor_hosts = set(distances["host"])
    problem = "has no distance: no Cepheids and no anchor"
    raise_if_unknown_hosts(
        supernova_table,
        calibrators["host"],
        cepheid_hosts | anchor_hosts | indicator_hosts,
        problem,
    )
    problem = "is an unused anchor: it has no Cepheids and no supernova"
    raise_if_unknown_hosts(
        anchor_table,
        distances["host"],
        cepheid_hosts | indicator_hosts | {*calibrators["host"]},
        problem,
    )
    if len(stars):  # a host's only star has no effect on the fit, so its name may be misspelt
        valid_hosts = {
            *stars["host"][stars["host"].duplicated()].unique(),
            *calibrators["host"],
            MILKY_WAY,
        }
        problem = "has this one Cepheid and no other data"
        raise_if_unknown_hosts(
            star_table, stars["host"], valid_hosts | anchor_hosts | indicator_hosts, problem
        )
    if MILKY_WAY in cepheid_hosts:
        parallaxes.validate_milky_way_stars(
            star_table, stars, stars["y"].to_numpy(), MILKY_WAY in anchor_hosts
        )
    if not anchor_hosts and MILKY_WAY not in cepheid_hosts:
        raise InputError(NO_ANCHOR_MESSAGE)
    if cepheid_hosts.isdisjoint(GROUND_BASED_HOSTS):
        zero_point_error = 0.0

    parts = [stars, calibrators, distances, _build_constraint_rows(intercept, zero_point_error)]
    rows = pd.concat([part for part in parts if len(part)], ignore_index=True)
    numbers = rows.groupby("host", sort=False).cumcount().to_numpy()
    numerals = np.array([str(k + 1) for k in range(numbers.max() + 1)], dtype=object)
    rows["name"] = rows["name"].mask(rows["name"] == "", numerals[numbers])
    codes, hosts = pd.factorize(rows["host"])
    validate_system_size(len(rows), len(hosts))
    hosts_without_modulus = {""} if MILKY_WAY in anchor_hosts else {"", MILKY_WAY}
    design, parameters = _build_table_design(
        rows, codes, hosts, hosts_without_modulus, zero_point_error > 0
    )

    variances = rows.pop("error").to_numpy() ** 2
    if "shared_error" in rows:
        shared = rows["shared_error"].fillna(0.0).to_numpy()
        factors = sparse.csr_array((shared, (np.arange(len(rows)), codes)))
        covariance = factor_covariance(variances - shared**2, factors)
    else:
        covariance = Covariance(variances)
    y = rows.pop("y").to_numpy()
    return LinearSystem(y, design, covariance, parameters, rows, derive_table_row_ids(y, rows))


def _build_table_design(
    rows: pd.DataFrame,
    codes: np.ndarray,
    hosts: pd.Index,
    hosts_without_modulus: set[str],
    has_zero_point: bool,
) -> tuple[sparse.csr_array, tuple[Parameter, ...]]:
    """Return the design and its parameters: the hosts' moduli, then those that hosts share."""
    star = get_kind_mask(rows, Kind.CEPHEID)
    constraint = get_kind_mask(rows, Kind.CONSTRAINT)
    intercept = constraint & (rows["name"] == "intercept").to_numpy()
    columns = {}
    if star.any():
        columns[schema.CEPHEID_MAGNITUDE] = star
        columns[schema.SLOPE] = np.log10(rows["period"].fillna(10.0).to_numpy()) - 1
    if "metallicity" in rows:
        columns[schema.METALLICITY] = rows["metallicity"].fillna(0.0).to_numpy()
    if has_zero_point:
        from_ground = star & hosts.isin(GROUND_BASED_HOSTS)[codes]
        columns[schema.ZERO_POINT] = from_ground | (constraint & ~intercept)
    supernova = get_kind_mask(rows, Kind.SUPERNOVA)
    columns[schema.SUPERNOVA_MAGNITUDE] = np.where(intercept, -1 / 5, supernova)
    columns[schema.H0] = np.where(intercept, 1 / 5, 0.0)
    host_indices = np.flatnonzero(~hosts.isin(hosts_without_modulus))
    membership = sparse.csr_array((np.ones(len(rows)), (np.arange(len(rows)), codes)))[
        :, host_indices
    ]
    shared_design = sparse.csr_array(np.column_stack(list(columns.values())))
    parameters = (*map(schema.make_distance_parameter, hosts[host_indices]), *columns)
    return sparse.hstack([membership, shared_design], format="csr"), parameters
