"""Format any result table as a LaTeX ``tabular``."""

import math
from numbers import Integral, Real
from typing import Any

import pandas as pd

from fastladder.errors import InputError
from fastladder.formatting import count_decimals, format_with_error
from fastladder.tables.frames import get_source

_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
        **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"},
        **{"[": "{[}", "*": "{*}", "\n": " "},  # at the start of a row, these would join the \\
    }
)
_HEADINGS = {
    "H0": "$H_0$ (km/s/Mpc)",
    "q50": "Median",
    "chi2": r"$\chi^2$",
    "delta_chi2": r"$\Delta\chi^2$",
    "log_evidence": r"$\ln Z$",
    "r_hat": r"$\hat R$",
    "sd": "SD",
    **{name: name.upper() for name in ("aic", "bic", "dof", "ess", "mse")},
}
# A column ``sd`` belongs to the first of these that the table has.
_SD_VALUE_COLUMNS = ("mean", "H0", "amplitude", "modulus")
_ONE_DECIMAL_COLUMNS = ("chi2", "delta_chi2", "aic", "bic", "log_evidence")
_QUANTILE_COLUMNS = ["q16", "q50", "q84"]
_MISSING_CELL = "--"


def _escape_text(value: object) -> str:
    parts = value if isinstance(value, tuple) else (value,)
    return ", ".join(map(str, parts)).translate(_ESCAPES)


def _format_heading(name: Any) -> str:
    words = str(name).replace("_", " ")
    return _HEADINGS.get(name) or _escape_text(words.capitalize() if words.islower() else words)


def _format_cell(value: Any, name: Any) -> str:
    if pd.api.types.is_bool(value):
        return "yes" if value else "no"
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return _MISSING_CELL
    if not isinstance(value, Real):
        return _escape_text(value)
    number = float(value)
    if math.isinf(number):
        return r"$\infty$" if number > 0 else r"$-\infty$"
    if name in _ONE_DECIMAL_COLUMNS:
        return f"${number:z.1f}$"
    if isinstance(value, Integral) or abs(number) >= 1000:
        return f"${number:.0f}$"
    digits, _, exponent = f"{number:z.4g}".partition("e")
    return rf"${digits} \times 10^{{{int(exponent)}}}$" if exponent else f"${digits}$"


def _format_cell_with_error(value: float, error: float, name: Any) -> str:
    if not (math.isfinite(value) and 0 < error < math.inf):
        return _format_cell(value, name)
    return "$" + format_with_error(value, error, r" \pm ") + "$"


def _format_interval(low: float, middle: float, high: float, decimals: int | None = None) -> str:
    if math.isnan(middle):
        return _MISSING_CELL
    spec = f"z.{count_decimals((high - low) / 2) if decimals is None else decimals}f"
    return f"${middle:{spec}}^{{+{high - middle:{spec}}}}_{{-{middle - low:{spec}}}}$"


def _format_variant_columns(table: pd.DataFrame) -> list[tuple[str, list[str]]]:
    medians = [
        _format_interval(low, middle, high, 2)
        for low, middle, high in table[_QUANTILE_COLUMNS].to_numpy(float)
    ]
    shifts = [_MISSING_CELL if math.isnan(shift) else f"${shift:+.2f}$" for shift in table["shift"]]
    evidence = _format_columns(table.filter(["log_evidence", "log_evidence_error"]))
    return [(_HEADINGS["H0"], medians), ("Shift", shifts), *evidence]


def _format_columns(table: pd.DataFrame) -> list[tuple[str, list[str]]]:
    """Return each heading with its cells. An error or interval is merged with its value."""
    sd_value_column = next((name for name in _SD_VALUE_COLUMNS if name in table), None)
    cells = {}
    merged_names: set[Any] = set()
    for name, values in table.items():
        bound_names = ["q16", "q84"] if name == "q50" else [f"{name}_q16", f"{name}_q84"]
        error_names = [f"{name}_sd", f"{name}_error", *(["sd"] if name == sd_value_column else [])]
        error = next((candidate for candidate in error_names if candidate in table), None)
        is_numeric = pd.api.types.is_float_dtype(values)
        if is_numeric and set(bound_names) <= set(table):
            rows = table[[bound_names[0], name, bound_names[1]]].to_numpy(float)
            cells[name] = [_format_interval(*row) for row in rows]
            merged_names.update(bound_names)
        elif is_numeric and error:
            pairs = table[[name, error]].to_numpy(float)
            cells[name] = [_format_cell_with_error(value, sd, name) for value, sd in pairs]
            merged_names.add(error)
        else:
            cells[name] = [_format_cell(value, name) for value in values]
    return [
        (_format_heading(name), column)
        for name, column in cells.items()
        if name not in merged_names
    ]


def _get_data_labels(table: pd.DataFrame) -> list[str]:
    source = get_source(table)
    flags = {"simulated": source.simulated, "blinded": source.blinded}
    labels = [label for label, applies in flags.items() if applies]
    if source.caution:
        labels.append(source.caution.partition(". ")[0])
    return labels


def latex_table(table: pd.DataFrame | pd.Series) -> str:
    """Format a table as a LaTeX ``tabular`` that needs no package.

    Parameters
    ----------
    table
        Any table that fastladder returns. A value is merged with its error or 68% interval and
        rounded to it, and notes become footnotes. Of a table of ``variants``, only the median, the
        shift and any evidence are shown.

    Returns
    -------
    str
        The LaTeX source. A footer says whether the data are simulated or blinded.
    """
    if not isinstance(table, pd.DataFrame | pd.Series):
        raise InputError(f"latex_table takes a DataFrame or Series, not {type(table).__name__}.")
    table = table.to_frame(table.name or "value") if isinstance(table, pd.Series) else table
    notes = table["note"].fillna("") if "note" in table else pd.Series("", table.index)
    if {*_QUANTILE_COLUMNS, "shift"} <= set(table):
        columns = _format_variant_columns(table)
    else:
        columns = _format_columns(table.drop(columns="note", errors="ignore"))
    if table.index.name or not isinstance(table.index, pd.RangeIndex) or not columns:
        columns.insert(
            0, (_format_heading(table.index.name or ""), list(map(_escape_text, table.index)))
        )
    marks = {note: f"[{k}]" for k, note in enumerate(filter(None, notes.unique()), 1)}
    headings = [heading for heading, _ in columns]
    rows = [list(row) for row in zip(*(cells for _, cells in columns), strict=True)]
    for row, note in zip(rows, notes, strict=True):
        row[-1] += f" {marks[note]}" if note else ""
    footer = [f"{mark} {_escape_text(note)}" for note, mark in marks.items()]
    if labels := _get_data_labels(table):
        footer.append(f"Data: {_escape_text('; '.join(labels))}")
    lines = [
        rf"\begin{{tabular}}{{l{'r' * (len(columns) - 1)}}}",
        r"\hline",
        " & ".join(headings) + r" \\",
        r"\hline",
        *(" & ".join(row) + r" \\" for row in rows),
        r"\hline",
        *(rf"\multicolumn{{{len(columns)}}}{{p{{0.8\linewidth}}}}{{{line}}} \\" for line in footer),
    ]
    return "\n".join([*lines, r"\end{tabular}", ""])
