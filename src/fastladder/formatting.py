"""Format values, data sources, parameter names and galaxy names for display.

The command line's help imports this module, so it must not import NumPy.
"""

import math
import re
from collections.abc import Iterable, Mapping
from html import escape
from typing import Any

from fastladder.errors import format_names
from fastladder.galaxies import MAX_MESSIER_NUMBER
from fastladder.provenance import Source

_DEFAULT_DECIMALS = 4
_ADDITION_HISTORY_KEYS = ("added_rows", "added_distances", "added_routes")


def count_decimals(error: float) -> int:
    """Return the decimals that show two digits of ``error``, or three if the first is 1."""
    if not 0 < error < math.inf:
        return _DEFAULT_DECIMALS
    return max(0, 1 - math.floor(math.log10(error / 2)))


def format_with_error(value: float, error: float, sign: str = " ± ") -> str:
    """Return both rounded to the error: ``73.04 ± 1.04``, ``-19.253 ± 0.027``."""
    decimals = count_decimals(error)
    return f"{value:z.{decimals}f}{sign}{error:.{decimals}f}"


def format_data_lines(data: Source | Mapping[str, Any]) -> list[str]:
    """Return the lines that describe a source, or the ``data`` entry of a run record."""
    source = data if isinstance(data, Source) else Source.from_dict(data)
    label = " (simulated data)" if source.simulated else ""
    lines = [f"Data: {source.name or 'yours'}{label}"]
    for table in source.history.get("columns", ()):
        ignored = (
            f"; ignored {format_names(table['passed_over'], 12)}" if table["passed_over"] else ""
        )
        notes = "".join(f"; {note}" for note in table["notes"])
        lines.append(f"  {table['table']}: used {format_names(table['used'], 12)}{ignored}{notes}")
    if added := [name for key in _ADDITION_HISTORY_KEYS for name in source.history.get(key, ())]:
        lines.append(f"Added to it: {format_names(dict.fromkeys(added))}")
    if source.blinded:
        lines.append("Blinded: H0 and M_B are shifted by a secret amount")
    if hosts := source.history.get("dropped_hosts"):
        lines.append(
            f"Dropped, since the cuts left them no distance: {format_names(hosts, len(hosts))}"
        )
    lines += [
        "Covariate {column}: no value for {missing} of {rows} {kind} rows".format(**entry)
        for entry in source.history.get("unmatched_rows", ())
    ]
    if source.caution:
        lines.append(f"Caution: {source.caution}")
    return lines


def format_record_lines(record: Mapping[str, Any]) -> list[str]:
    """Return the data, robust rows and warnings of a run record or of ``describe()``, as lines."""
    lines = format_data_lines(record.get("data", {}))
    if counts := record.get("robust_rows"):
        parts = [f"{count['robust']} of {count['rows']} {kind}" for kind, count in counts.items()]
        lines.append(f"Robust rows: {', '.join(parts)}")
    elif "robust" in record.get("options", ()):
        lines.append("Robust rows: none")
    return lines + [f"Caution: {warning}" for warning in record.get("cautions", ())]


def render_html_card(title: str, table: str, notes: Iterable[str]) -> str:
    """Return a notebook card. ``table`` is HTML; ``title`` and ``notes`` are unescaped text."""
    notes_html = "<br>".join(map(escape, notes))
    # The classes stop MathJax from reading users' dollar signs.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(title)}</b></p>'
        f"{table}<p>{notes_html}</p></div>"
    )


_LATEX_LABELS = frozendict(
    {"H0": "H_0", "5logH0": r"5\log_{10}H_0", "q0": "q_0", "w0": "w_0", "wa": "w_a"}
)
_GREEK_LETTERS = {"alpha", "beta", "gamma", "eta", "mu", "sigma", "tau", "omega", "Omega"}
_GALAXY_LABELS = frozendict(mw="Milky Way", lmc="LMC", smc="SMC")
_CATALOGUE_LABELS = frozendict(n="NGC", u="UGC", m="Mrk")


def _format_upright(text: str) -> str:
    # Names come from users' tables: nothing in them may act as markup.
    return r"\mathrm{" + r"\,".join(re.findall(r"[A-Za-z0-9.+-]+", text) or ["?"]) + "}"


def format_latex_label(name: str) -> str:
    r"""Return a parameter's LaTeX symbol: ``mu_n4258`` gives ``\mu_{\mathrm{n4258}}``."""
    if name in _LATEX_LABELS:
        return _LATEX_LABELS[name]
    symbol, _, subscript = name.partition("_")
    if symbol in _GREEK_LETTERS:
        symbol = "\\" + symbol
    elif not re.fullmatch("[A-Za-z]", symbol):
        return _format_upright(name)
    return f"{symbol}_{{{_format_upright(subscript)}}}" if subscript else symbol


def format_host_label(host: str) -> str:
    """Return a galaxy's conventional name: ``n4258`` gives ``NGC 4258``. Other names are kept."""
    if host in _GALAXY_LABELS:
        return _GALAXY_LABELS[host]
    if not (match := re.fullmatch(r"(n|u|m|ic|pgc|eso)(\d[\d-]*)([a-z]?)", host)):
        return host
    catalogue, number, letter = match.groups()
    if catalogue == "m" and number.isdigit() and int(number) <= MAX_MESSIER_NUMBER:
        return host.upper()
    return f"{_CATALOGUE_LABELS.get(catalogue, catalogue.upper())} {number}{letter.upper()}"
