"""Change or fit the ratio R in the Cepheids' Wesenheit magnitudes, H - R (V - I).

A row's ``colour`` is its V - I, and its ``reddening`` is the R that its magnitude already has.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from fastladder.errors import InputError, format_names
from fastladder.ladder.components.base import Contribution, ModelContext, OptionComponent, Stage
from fastladder.ladder.components.colour_noise import (
    format_colour_warnings,
    get_colour_noise,
    get_row_ratios,
)
from fastladder.ladder.components.parallax_fit import apply_ratio_change, compute_parallax_colours
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.parallaxes import SUMMARY_COLUMN, get_summary_mask
from fastladder.ladder.data.schema import Kind, Parameter, Role
from fastladder.ladder.data.system import append_columns
from fastladder.validation import Floats

_MIN_COLOUR_COUNT = 3  # distinct colours, to separate a host's ratio from its distance
_PER_HOST_REDDENING_WARNING = (
    "With a reddening ratio for each host, H0 depends on the colour at which the ratios make no "
    "difference, which is taken to be the Cepheids' mean."
)


def _get_colours(ladder: Ladder) -> tuple[pd.Series, pd.Series]:
    """Return each row's colour and current ratio, rows that summarise the parallaxes included.

    In a ladder that is conditioned on noisy colours, it is the expected true colour.
    """
    rows = ladder.rows
    if any(name not in rows or rows[name].isna().all() for name in ("colour", "reddening")):
        raise InputError(
            "reddening needs each Cepheid's 'colour', and the ratio that its magnitude has "
            "already. R11, R16 and R22 have both; give your own table the columns colour and "
            "applied_reddening."
        )
    colour = rows["colour"] - get_colour_noise(ladder)
    is_summary = get_summary_mask(rows) & colour.isna()
    if is_summary.any() and "colour" in getattr(ladder.parallaxes, "columns", ()):
        response = compute_parallax_colours(ladder).reindex(ladder.names, fill_value=0.0)
        colour[is_summary] = (ladder.design @ response.to_numpy())[is_summary]
    return colour, get_row_ratios(rows)


def _require_colours(ladder: Ladder, colour: pd.Series, required_mask: np.ndarray) -> None:
    if (missing := required_mask & colour.isna().to_numpy()).any():
        raise InputError(
            f"reddening needs a colour for every Cepheid, and {missing.sum()} rows of "
            f"{format_names(ladder.rows['host'][missing].unique())} have none. Leave those out, as "
            "with drop_anchors or drop_hosts."
        )


def _get_complete_colours(ladder: Ladder) -> tuple[Floats, Floats]:
    """Return the colours and ratios, which every row that depends on M_W must have.

    A change of R for only some stars would depend on the colour at which it is zero.
    """
    colour, ratio = _get_colours(ladder)
    _require_colours(ladder, colour, ladder.get_dependency_mask(Role.CEPHEID_MAGNITUDE))
    return colour.fillna(0.0).to_numpy(), ratio.to_numpy()


def apply_reddening_ratio(ladder: Ladder, ratio: float) -> Ladder:
    """Return the ladder with another R, for its parallaxes too. The errors are unchanged."""
    if not (isinstance(ratio, int | float) and 0 <= ratio <= 3):
        raise InputError(f"reddening is a ratio near 0.4, from 0 to 3, not {ratio!r}.")
    colour, current_ratio = _get_complete_colours(ladder)
    change = (current_ratio - ratio) * colour
    rows = ladder.rows.assign(reddening=np.where(ladder.rows["colour"].notna(), ratio, np.nan))
    if SUMMARY_COLUMN in rows:
        rows[SUMMARY_COLUMN] += change
    stars = ladder.parallaxes
    if stars is not None:
        stars = apply_ratio_change(stars, ratio - np.median(current_ratio))
    return replace(ladder, y=ladder.y + change, rows=rows, parallaxes=stars)


def _build_host_colour_columns(ladder: Ladder) -> tuple[dict[Parameter, Floats], Floats]:
    """Return each host's column, and the rows' current ratio.

    Dust differs from host to host, but a Cepheid's own colour does not. So a host's ratio acts on
    colour about the ladder's mean, and the zero of the colours does not matter.
    """
    colour, ratio = _get_colours(ladder)
    stars = ladder.get_row_mask(Kind.CEPHEID)
    host = ladder.rows["host"]
    colour_counts = colour[stars].groupby(host, sort=False).nunique()
    hosts = colour_counts.index[colour_counts >= _MIN_COLOUR_COUNT]
    if hosts.empty:
        raise InputError(
            f"reddening='host' needs a host with {_MIN_COLOUR_COUNT} different colours."
        )
    _require_colours(ladder, colour, stars & host.isin(hosts).to_numpy())
    excess = (colour - colour[stars].mean()).where(stars, 0.0).to_numpy()
    columns = {
        Parameter(f"R_W_{name}", Role.REDDENING, name): np.where(host == name, excess, 0.0)
        for name in hosts
    }
    return columns, ratio.to_numpy()


def _add_reddening_columns(ladder: Ladder, reddening: str) -> Ladder:
    """Return the ladder with a column of colours for all stars ("free"), or for each "host".

    A fixed column removes the ratio that the data have, so each parameter is a total ratio.
    """
    if len(ladder.columns_of(Role.REDDENING)):
        return ladder
    if reddening == "host":
        columns, current_ratio = _build_host_colour_columns(ladder)
    else:
        colour, current_ratio = _get_complete_colours(ladder)
        columns = {Parameter("R_W", Role.REDDENING): colour}
    offset = {Parameter("R_W_applied", Role.OFFSET): -current_ratio * sum(columns.values())}
    return ladder.with_system(append_columns(ladder.system, columns | offset))


class ReddeningRatio(OptionComponent):
    """The ratio R as a parameter: one for all stars ("free"), or one for each "host"."""

    option = "reddening"
    stage = Stage.COLUMNS

    def transform_ladder(self, ladder: Ladder) -> Ladder:
        return ladder.get_cached(_add_reddening_columns, self.value)

    def build_contribution(self, context: ModelContext) -> Contribution:
        host_warnings = (_PER_HOST_REDDENING_WARNING,) if self.value == "host" else ()
        colour_warnings = context.ladder.get_cached(format_colour_warnings)
        return Contribution(warnings=(*host_warnings, *colour_warnings))
