"""Validate a table of supernovae, in native columns or another tool's, and normalise it."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fastladder.errors import InputError, format_names
from fastladder.options.type2 import (
    COMMON_ERROR_LIMITS,
    DEPTH_LIMITS,
    ROLL_OFF_LIMITS,
    TERMS,
    VELOCITY_LIMITS,
)
from fastladder.tables.columns import Columns
from fastladder.validation import Floats, Mask

COVARIANCE_COLUMN = "magnitude_colour_covariance"
STANDARDISED_COLUMN = "standardised_magnitude"
SCCALA_CONVENTIONS_COLUMN = "sccala_conventions"
MAX_SUPERNOVAE = 100_000

HOST_COLUMNS = (
    *("redshift", "redshift_error", "modulus", "modulus_error", "calibrator"),
    *("host", "group", "method", "common_error", "survey", "depth", "roll_off", "simulated"),
)
COLUMNS = (
    *(
        "name",
        STANDARDISED_COLUMN,
        COVARIANCE_COLUMN,
        "phase",
        SCCALA_CONVENTIONS_COLUMN,
        *HOST_COLUMNS,
    ),
    *(name + part for name in ("magnitude", *TERMS) for part in ("", "_error", "_sys")),
)

_MIN_VELOCITY_ERROR = 1.0
VALID_RANGES = frozendict(
    {
        "magnitude": (-25.0, 35.0),
        "colour": (-3.0, 5.0),
        "ae": (-0.5, 2.0),
        "velocity": VELOCITY_LIMITS,
        "absolute_magnitude": (-25.0, -5.0),
    }
)
_REDSHIFT_LIMITS = (0.001, 0.6)  # the series for the distance holds to 0.02 mag
_MAX_ERROR = 5.0
_HOST_REDSHIFT_TOLERANCE = 0.002
_PHASE_TOLERANCE = 0.5  # days


class Dialect(NamedTuple):
    """A table format: its column names, and its notation of errors, velocities and calibrators."""

    column_name_map: dict[str, str]
    error_suffix: str = "_err"
    velocity_unit: str = "km/s"
    calibrator_tag: str = ""  # if any, the part of its group's name that marks a calibrator
    has_sccala_conventions: bool = False

    def translate_column_name(self, name: str) -> str:
        """Return this dialect's name for the native column ``name``."""
        for native_suffix, dialect_suffix in (("_error", self.error_suffix), ("_sys", "_sys")):
            if name.endswith(native_suffix):
                return self.translate_column_name(name.removesuffix(native_suffix)) + dialect_suffix
        return self.column_name_map.get(name, name)


_SHORT_COLUMN_NAMES = {
    "redshift": "z",
    "modulus": "mu",
    "magnitude": "m",
    "velocity": "v",
    "colour": "c",
}
_SCCALA_COLUMN_NAMES = {
    "name": "sn",
    "group": "dataset",
    "redshift": "red",
    "modulus": "mu",
    "magnitude": "mag",
    "velocity": "vel",
    "colour": "col",
    "depth": "m_cut_nom",
    "roll_off": "sig_cut_nom",
    "phase": "epoch",
}
_NATIVE_DIALECT = Dialect({}, "_error")
_DIALECTS = frozendict(
    {  # by the column that identifies each
        "magnitude": _NATIVE_DIALECT,
        STANDARDISED_COLUMN: _NATIVE_DIALECT,
        "mag": Dialect(
            _SCCALA_COLUMN_NAMES,
            velocity_unit="m/s",
            calibrator_tag="CALIB",
            has_sccala_conventions=True,
        ),
        "m": Dialect({**_SHORT_COLUMN_NAMES, "ae": "a"}),
    }
)


def _detect_dialect(table: Any) -> Dialect:
    columns = Columns("supernova", table)
    matches = [name for name in _DIALECTS if name in columns]
    if not matches or {"magnitude", STANDARDISED_COLUMN} <= set(matches):
        raise InputError(
            f"{columns.source} needs one column 'magnitude', or '{STANDARDISED_COLUMN}', or "
            f"Sccala's 'mag'. Its columns are: {format_names(columns.table.columns)}."
        )
    if not 1 <= len(columns) <= MAX_SUPERNOVAE:
        raise InputError(
            f"{columns.source} has {len(columns):,} rows, not 1 to {MAX_SUPERNOVAE:,}."
        )
    return _DIALECTS[matches[0]]


def _get_us_spellings(name: str, dialect: Dialect) -> list[str]:
    us_name = name.replace("colour", "color")
    return [us_name, dialect.translate_column_name(us_name)]


def _read_calibrator_mask(reader: Columns, dialect: Dialect) -> Mask:
    if dialect.calibrator_tag:
        return np.array(
            [dialect.calibrator_tag in group for group in reader.read_text("group")], bool
        )
    return (
        reader.read_flags("calibrator")
        if "calibrator" in reader
        else reader.get_nonempty_mask("modulus")
    )


def _read_systematic_error(reader: Columns, name: str, maximum: float = _MAX_ERROR) -> Floats:
    return reader.read_optional(f"{name}_sys", 0, maximum, 0.0, allow_missing=True)


def _read_velocities(reader: Columns, unit: str) -> dict[str, Floats]:
    """Read the velocities and their total errors, converted from ``unit`` to km/s."""
    minimum, maximum = VELOCITY_LIMITS
    scale = 1000.0 if unit == "m/s" else 1.0
    velocity = reader.read_numbers("velocity") / scale
    message = f"is not a velocity in {unit}, between {minimum * scale:,.0f} and "
    message += f"{maximum * scale:,.0f}; check the unit, or remove the row if it is missing"
    reader.raise_if_any((velocity < minimum) | (velocity > maximum), "velocity", message)
    error = reader.read_numbers("velocity_error") / scale
    is_implausible = (error != 0) & ((error < _MIN_VELOCITY_ERROR) | (error > velocity))
    message = f"is not the error of a velocity in {unit}; check the unit"
    reader.raise_if_any(is_implausible, "velocity_error", message)
    systematic = _read_systematic_error(reader, "velocity", maximum * scale) / scale
    return {"velocity": velocity, "velocity_error": np.hypot(error, systematic)}


def _read_distances(reader: Columns, calibrator: Mask) -> dict[str, Floats]:
    names = ("redshift", "redshift_error", "modulus", "modulus_error")
    columns = {name: np.full(len(calibrator), np.nan) for name in names}
    if not calibrator.all():
        flow = reader.select_rows(~calibrator)
        redshift = flow.read_numbers("redshift")
        low, high = _REDSHIFT_LIMITS
        message = (
            f"is outside {low} to {high}, the Hubble flow's range; a calibrator must be marked"
        )
        flow.raise_if_any((redshift < low) | (redshift > high), "redshift", message)
        columns["redshift"][~calibrator] = redshift
        error = flow.read_optional("redshift_error", 0, 0.1, 0.0, allow_missing=True)
        columns["redshift_error"][~calibrator] = error
    if calibrator.any():
        calibrators = reader.select_rows(calibrator)
        columns["modulus"][calibrator] = calibrators.read_in_range("modulus", 15, 45)
        columns["modulus_error"][calibrator] = calibrators.read_in_range(
            "modulus_error", 0, _MAX_ERROR
        )
    return columns


def _read_host_names(reader: Columns, table: pd.DataFrame) -> np.ndarray:
    if "host" not in reader:
        return reader.read_optional_text("host")
    hosts = np.where(reader.get_nonempty_mask("host"), reader.read_hosts(required=False), "")
    first = table.groupby([hosts, "calibrator"])[["modulus", "redshift"]].transform("first")
    message = "differs from that of another supernova in its host; leave unknown hosts empty"
    for name, tolerance in (("modulus", 1e-6), ("redshift", _HOST_REDSHIFT_TOLERANCE)):
        reader.raise_if_any(
            (hosts != "") & (abs(table[name] - first[name]) > tolerance).to_numpy(), name, message
        )
    return hosts


def _read_labels(reader: Columns, name: str, rows: Mask) -> np.ndarray:
    """Read a label column. Variant spellings raise, since each would get its own parameters."""
    labels = pd.Series(reader.read_optional_text(name), dtype=object)
    keys = labels.str.normalize("NFKC").str.casefold().str.replace(r"[\s_.]", "", regex=True)
    first = labels.groupby([keys, rows]).transform("first")
    reader.raise_if_any(
        rows & (labels != first).to_numpy(), name, "is spelt otherwise in an earlier row"
    )
    return labels.to_numpy()


def _has_observable(reader: Columns, term: str) -> bool:
    """Return whether the column ``term`` holds measurements, and not only placeholders."""
    is_zero = np.isin(reader.read_optional_text(term), ("0", "0.0"))
    return bool((reader.get_nonempty_mask(term) & ~is_zero).any())


def _read_common_errors(reader: Columns, table: pd.DataFrame) -> Floats:
    calibrator = table["calibrator"].to_numpy()
    errors = np.full(len(table), np.nan)
    calibrators = reader.select_rows(calibrator)
    errors[calibrator] = calibrators.read_optional(
        "common_error", *COMMON_ERROR_LIMITS, allow_missing=True
    )
    first = pd.Series(errors).groupby(table["method"]).transform("first").to_numpy()
    message = "differs from that of another calibrator of its method"
    reader.raise_if_any(abs(errors - first) > 1e-9, "common_error", message)
    return np.where(calibrator, first, np.nan)


def _require_single_phase(reader: Columns) -> None:
    phases = pd.Series(reader.coerce_numbers("phase") if "phase" in reader else [np.nan])
    if phases.notna().any():
        median_phase = phases.quantile(interpolation="lower")
        message = f"is not day {median_phase:g}; one fit takes supernovae measured at one phase"
        reader.raise_if_any(
            (abs(phases - median_phase) > _PHASE_TOLERANCE).to_numpy(), "phase", message
        )


def _compute_default_covariance(
    magnitude_error: Floats, colour_error: Floats, calibrator: Mask, correlation: float | None
) -> Floats:
    """Return the covariance of I with V - I: cov(V, I) - var(I), or as ``correlation`` gives.

    The bands are independent where the colour's error allows it. Otherwise they share some error,
    and are assumed to be equally well measured.
    """
    if correlation is not None:
        return np.where(calibrator, 0.0, correlation * magnitude_error * colour_error)
    return np.where(colour_error > magnitude_error, -(magnitude_error**2), -(colour_error**2) / 2)


def read_host_columns(reader: Columns, dialect: Dialect = _NATIVE_DIALECT) -> pd.DataFrame:
    """Read the phase-independent columns: distance, host, group, method and survey limit."""
    calibrator = _read_calibrator_mask(reader, dialect)
    table = pd.DataFrame({"calibrator": calibrator, **_read_distances(reader, calibrator)})
    table["host"] = _read_host_names(reader, table)
    table["group"] = _read_labels(reader, "group", calibrator)
    table["method"] = np.char.lower(reader.read_optional_text("method").astype(str))
    for name, limits in (("depth", DEPTH_LIMITS), ("roll_off", ROLL_OFF_LIMITS)):
        table[name] = np.nan
        table.loc[~calibrator, name] = reader.select_rows(~calibrator).read_optional(
            name, *limits, allow_missing=True
        )
    if reader.has_column("common_error"):
        table["common_error"] = _read_common_errors(reader, table)
    if "survey" in reader and table["depth"].notna().any():
        labels = _read_labels(reader, "survey", ~calibrator)
        table["survey"] = np.where(reader.get_nonempty_mask("survey"), labels, "")
    return table.assign(simulated=reader.read_flags("simulated"))


def normalise_table(
    table: Any, terms: Collection[str] | None, correlation: float | None
) -> pd.DataFrame:
    """Return ``table`` in native columns and units, with systematic errors added in quadrature."""
    dialect = _detect_dialect(table)
    velocity_columns = ("velocity", "velocity_error", "velocity_sys")
    velocity_units = dict.fromkeys(velocity_columns, dialect.velocity_unit)
    reader = Columns("supernova", table, dialect.translate_column_name, units=velocity_units)
    reader = reader.apply_synonyms(
        {name: _get_us_spellings(name, dialect) for name in COLUMNS if "colour" in name}
    )
    _require_single_phase(reader)
    hosts = read_host_columns(reader, dialect)
    if dialect.has_sccala_conventions or reader.read_flags(SCCALA_CONVENTIONS_COLUMN).any():
        hosts[SCCALA_CONVENTIONS_COLUMN] = True
        correlation = 1.0 if correlation is None else correlation
    names = reader.read_optional_text("name")
    names = np.where(names == "", [f"row {row}" for row in reader.table.index], names)
    magnitude = STANDARDISED_COLUMN if STANDARDISED_COLUMN in reader else "magnitude"
    columns = {
        "name": names,
        magnitude: reader.read_in_range(magnitude, *VALID_RANGES["magnitude"]),
    }
    error = reader.read_in_range("magnitude_error", 0, _MAX_ERROR)
    columns["magnitude_error"] = np.hypot(error, _read_systematic_error(reader, "magnitude"))
    if magnitude == STANDARDISED_COLUMN:
        reader.raise_if_any(columns["magnitude_error"] == 0, "magnitude_error", "must be positive")
        terms = ()
    elif terms is None:
        terms = [term for term in TERMS if _has_observable(reader, term)]

    if "velocity" in terms:
        columns |= _read_velocities(reader, dialect.velocity_unit)
    for term in (term for term in ("colour", "ae") if term in terms):
        columns[term] = reader.read_in_range(term, *VALID_RANGES[term])
        term_error = reader.read_in_range(f"{term}_error", 0, _MAX_ERROR)
        columns[f"{term}_error"] = np.hypot(term_error, _read_systematic_error(reader, term))
        if term == "colour":
            default_covariance = _compute_default_covariance(
                error, term_error, hosts["calibrator"].to_numpy(), correlation
            )
            columns[COVARIANCE_COLUMN] = reader.read_optional(
                COVARIANCE_COLUMN, default=default_covariance, allow_missing=True
            )
            max_covariance = 1.001 * columns["magnitude_error"] * columns["colour_error"]
            message = "exceeds the product of the magnitude's and the colour's errors"
            reader.raise_if_any(
                abs(columns[COVARIANCE_COLUMN]) > max_covariance, COVARIANCE_COLUMN, message
            )
        else:
            is_negative = columns["ae"] + 5 * columns["ae_error"] <= 0
            reader.raise_if_any(
                is_negative, "ae", "is a ratio of fluxes, and cannot be this far below 0"
            )
    return pd.DataFrame(columns).join(hosts)
