"""Figures of each rung of a ladder against the distances from the rungs below it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from fastladder.distances import LOG_H0_PER_MAGNITUDE
from fastladder.formatting import format_host_label
from fastladder.ladder.model.base_fit import BaseLadderFit
from fastladder.plots.style import (
    BLUE,
    COLUMN_WIDTH,
    GREEN,
    GREY,
    GUIDE_LINE_STYLE,
    H0_LABEL,
    ORANGE,
    PAGE_WIDTH,
    POINT_STYLE,
    RED,
    create_figure,
    escape_mathtext,
    require_drawable,
    require_nonempty,
)

_MAX_HOST_LABELS = 60
_SMALL_MARKER_THRESHOLD = 100  # points
_RASTERISE_THRESHOLD = 1000
_ROUTE_STYLES = {
    "sn_ia": ("SN Ia", BLUE),
    "sbf": ("SBF", GREEN),
    "tf": ("Tully-Fisher", GREY),
    "sn_ii": ("SN II", RED),
    "masers": ("Masers", "#CC79A7"),
    "epm": ("EPM", "#56B4E9"),
    "coma": ("Coma", ORANGE),
}


def _group_by_route(rows: pd.DataFrame) -> Iterator[tuple[pd.DataFrame, dict[str, Any]]]:
    """Yield each route's rows and plot style, largest first so that it hides no other route."""
    counts = rows["route"].value_counts() if len(rows) else {}
    for route, count in counts.items():
        name, colour = _ROUTE_STYLES.get(route, (escape_mathtext(route), "black"))
        style = {**POINT_STYLE, "color": colour, "label": name}
        if count > _SMALL_MARKER_THRESHOLD:
            style |= {"ms": 2, "elinewidth": 0.3}
        if count > _RASTERISE_THRESHOLD:
            style |= {"ms": 1, "elinewidth": 0, "alpha": 0.4, "rasterized": True}
        yield rows[rows["route"] == route], style


def _add_route_legend(panel: Any) -> None:
    if len(panel.containers) > 1:
        panel.legend(fontsize=7, frameon=False)


def _draw_anchors(panel: Any, rows: pd.DataFrame) -> None:
    labels = rows["host"].map(format_host_label)
    labels = labels.mask(labels.duplicated(keep=False), labels + "\n" + rows["name"].astype(str))
    panel.errorbar(rows["excess"], range(len(rows)), xerr=rows["error"], **POINT_STYLE)
    panel.axvline(0, **GUIDE_LINE_STYLE)
    panel.locator_params(axis="x", nbins=3)
    panel.set_yticks(range(len(rows)), map(escape_mathtext, labels))
    panel.set(xlabel="Geometric less fitted\nmodulus (mag)", ylim=(max(len(rows), 1) - 0.5, -0.5))


def _draw_calibrators(panels: Any, rows: pd.DataFrame) -> None:
    top, bottom = panels
    for route_rows, style in _group_by_route(rows):
        errors = route_rows["error"], route_rows["host_error"]
        top.errorbar(route_rows["host_modulus"], route_rows["modulus"], *errors, **style)
        bottom.errorbar(route_rows["host_modulus"], route_rows["excess"], *errors, **style)
    if len(rows):
        top.axline((rows["host_modulus"].mean(),) * 2, slope=1, **GUIDE_LINE_STYLE)
    _add_route_legend(top)
    bottom.axhline(0, **GUIDE_LINE_STYLE)
    top.set_ylabel("Calibrator's modulus (mag)")
    top.tick_params(labelbottom=False)
    bottom.sharex(top)
    bottom.set(xlabel="Host's modulus, without supernovae (mag)", ylabel="Difference")


def _annotate_hosts(panel: Any, rows: pd.DataFrame) -> None:
    """Label hosts evenly along the top in order of distance, with a line to each highest point."""
    hosts = rows.groupby("host")[["host_modulus", "modulus"]].max().sort_values("host_modulus")
    for index, (host, point) in enumerate(hosts.iterrows()):
        panel.annotate(
            escape_mathtext(format_host_label(str(host))),
            tuple(point),
            ((index + 0.5) / len(hosts), 1.02),
            textcoords="axes fraction",
            arrowprops={
                "arrowstyle": "-",
                "relpos": (0.5, 0),
                **GUIDE_LINE_STYLE,
                "linewidth": 0.2,
            },
            rotation=90,
            ha="center",
            va="bottom",
            fontsize=6.5,
        )


def _draw_h0_band(panel: Any, fit: BaseLadderFit, is_single_row: bool) -> None:
    """Draw the fit's 68% interval: behind a single row, or in front of many."""
    h0 = fit.h0
    style = {"alpha": 0.3, "zorder": 0} if is_single_row else {"alpha": 0.6, "zorder": 3}
    panel.axhspan(h0.q16, h0.q84, color=ORANGE, linewidth=0, **style)
    if is_single_row:
        panel.set_ylim(h0.q16 - h0.sd, h0.q84 + h0.sd)
    panel.text(0.03, 0.03, "Band: the whole fit, 68%", transform=panel.transAxes, fontsize=7)


def _draw_flow(panels: Any, rows: pd.DataFrame, fit: BaseLadderFit) -> None:
    top, bottom = panels
    has_redshift = rows["redshift"].notna() if "redshift" in rows else pd.Series(False, rows.index)
    by_redshift = has_redshift.mean() > 0.5
    if by_redshift:
        rows = rows[has_redshift].assign(x=rows["redshift"])
        suffix = (
            f" ({(~has_redshift).sum()} without one not shown)" if not has_redshift.all() else ""
        )
        bottom.set_xlabel(f"Redshift{suffix}")
    else:
        rows = rows.assign(x=np.arange(len(rows)) + 1)
        bottom.set_xlabel("Row of the flow")
    for route_rows, style in _group_by_route(rows):
        errors = route_rows["H0"] * LOG_H0_PER_MAGNITUDE * route_rows["error"]
        top.errorbar(route_rows["x"], route_rows["H0"], errors, **style)
        bottom.errorbar(route_rows["x"], route_rows["excess"], route_rows["error"], **style)
    _add_route_legend(top)
    if "H0" in fit.summary().index:
        _draw_h0_band(top, fit, is_single_row=len(rows) == 1)
    top.set_ylabel(H0_LABEL)
    top.tick_params(labelbottom=False)
    bottom.axhline(0, **GUIDE_LINE_STYLE)
    bottom.sharex(top)
    bottom.set_ylabel("Residual (mag)")
    if len(rows) == 1 and not by_redshift:
        bottom.set(xticks=[], xlabel="The Hubble diagram's intercept")


def host_distances(fit: BaseLadderFit) -> Figure:
    """Plot each calibrator's distance modulus against its host's from ``fit.host_distances()``."""
    require_drawable(fit, BaseLadderFit)
    rows = require_nonempty(
        fit.rungs().query("rung == 'calibrator'"), "calibrators in hosts with a distance"
    )
    figure, panels = create_figure(
        2, size=(COLUMN_WIDTH + 1.5, 5.6), data=fit.provenance["data"], height_ratios=(3, 1)
    )
    _draw_calibrators(panels, rows)
    if rows["host"].nunique() <= _MAX_HOST_LABELS:
        _annotate_hosts(panels[0], rows)
    return figure


def rungs(fit: BaseLadderFit) -> Figure:
    """Plot ``fit.rungs()``: the anchors, calibrators against their hosts, and the flow's H0."""
    require_drawable(fit, BaseLadderFit)
    table = fit.rungs()
    flow = require_nonempty(table.query("rung == 'flow'"), "Hubble-flow rows")
    figure, axes = create_figure(
        2,
        3,
        size=(PAGE_WIDTH + 1, 4.2),
        data=fit.provenance["data"],
        height_ratios=(3, 1),
        width_ratios=(1, 2, 2),
    )
    axes[1, 0].remove()
    axes[0, 0].set_subplotspec(axes[0, 0].get_gridspec()[:, 0])
    _draw_anchors(axes[0, 0], table.query("rung == 'anchor'"))
    _draw_calibrators(axes[:, 1], table.query("rung == 'calibrator'"))
    _draw_flow(axes[:, 2], flow, fit)
    for panel, title in zip(axes[0], ("Anchors", "Calibrators", "Hubble flow"), strict=True):
        panel.set_title(title, fontsize=10)
    return figure
