"""Figures of a ladder fit at its mode. They use only its tables, so they accept a saved fit."""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from fastladder.errors import FastladderError, InputError, require_choice
from fastladder.formatting import format_host_label, format_latex_label
from fastladder.galaxies import normalise_host_name
from fastladder.ladder.data.schema import Kind, Role, get_kind_mask
from fastladder.ladder.model.base_fit import BaseLadderFit
from fastladder.plots.posterior import corner
from fastladder.plots.rungs import host_distances, rungs
from fastladder.plots.style import (
    BLUE,
    COLUMN_WIDTH,
    GUIDE_LINE_STYLE,
    ORANGE,
    POINT_STYLE,
    RED,
    FigureSet,
    MissingPlotDataError,
    create_figure,
    escape_mathtext,
    require_drawable,
    require_nonempty,
)

_RESIDUAL_BIN_COUNT = 12
_MIN_ROWS_FOR_BINNING = 100


def _bin_residuals(flow: pd.DataFrame) -> tuple[pd.Series, ...]:
    """Return each bin's median redshift, weighted mean residual and error.

    Bins are equal in ln z, and the error ignores correlations.
    """
    bins = pd.cut(np.log(flow["redshift"]), _RESIDUAL_BIN_COUNT, labels=False)
    weights = flow["weight"] / flow["sigma"] ** 2
    totals = weights.groupby(bins).sum()
    means = (weights * flow["residual"]).groupby(bins).sum() / totals
    return flow["redshift"].groupby(bins).median(), means, totals**-0.5


def _format_best_fit(fit: BaseLadderFit) -> str:
    table = fit.parameters()
    expansion = table["mode"][table["role"] == Role.EXPANSION.value]
    values = {**fit.mode.filter(["H0"]), **expansion}
    return "\n".join(
        f"${format_latex_label(name)} = {value:.3g}$" for name, value in values.items()
    )


def hubble_diagram(fit: BaseLadderFit) -> Figure:
    """Plot the Hubble flow's distance moduli against redshift, with the best fit and residuals."""
    require_drawable(fit, BaseLadderFit)
    rows = fit.residuals().reindex(columns=["redshift", "modulus", "residual", "sigma", "weight"])
    flow = require_nonempty(rows.dropna().sort_values("redshift"), "a Hubble flow with redshifts")
    z = flow["redshift"].to_numpy()
    figure, (top, bottom) = create_figure(
        2,
        size=(COLUMN_WIDTH + 1, 4.8),
        data=fit.provenance["data"],
        sharex=True,
        height_ratios=(2, 1),
    )
    is_binned = len(flow) >= _MIN_ROWS_FOR_BINNING
    style = (
        POINT_STYLE | {"ms": 1.5, "elinewidth": 0.3, "alpha": 0.35} if is_binned else POINT_STYLE
    )
    top.errorbar(z, flow["modulus"], flow["sigma"], **style)
    top.plot(z, flow["modulus"] - flow["residual"], color="black", linewidth=0.8, zorder=3)
    top.text(0.04, 0.95, _format_best_fit(fit), transform=top.transAxes, va="top")
    top.set_ylabel("Distance modulus (mag)")
    bottom.errorbar(z, flow["residual"], flow["sigma"], **style)
    bottom.axhline(0, **GUIDE_LINE_STYLE)
    if is_binned:
        bottom.errorbar(
            *_bin_residuals(flow), fmt="s", color=ORANGE, ms=3.5, zorder=3, label="Binned"
        )
        bottom.legend(loc="upper right", fontsize=8)
    bottom.set(xscale="log", xlabel="Redshift", ylabel="Residual (mag)")
    bottom.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    bottom.xaxis.set_major_formatter(FormatStrFormatter("%g"))
    bottom.xaxis.set_minor_formatter(NullFormatter())
    return figure


_WEIGHT_CLASSES = {  # label: (minimum weight, colour)
    "weight 1": (1.0, BLUE),
    "0.1 to 1": (0.1, ORANGE),
    "0.01 to 0.1": (0.01, RED),
    "below 0.01": (0.0, "black"),
}
_STAR_STYLE = {"s": 5, "linewidths": 0, "alpha": 0.7, "rasterized": True}
_MAX_PANELS = 60


def _create_fit_figure(fit: BaseLadderFit, *shape: int, **options: Any) -> tuple[Figure, Any]:
    return create_figure(*shape, data=fit.provenance["data"], **options)


def _get_shared_parameter(fit: BaseLadderFit, role: Role) -> float | None:
    """Return the mode of the shared parameter with ``role``, or its median if no mode was saved."""
    table = fit.parameters()
    modes = table["mode"][(table["role"] == role.value) & (table["host"] == "")]
    return float(modes.fillna(fit.summary()["q50"]).iloc[0]) if len(modes) else None


def _get_cepheid_rows(fit: BaseLadderFit) -> pd.DataFrame:
    """Return the Cepheid rows, with the shared period-luminosity ``relation`` at each period."""
    require_drawable(fit, BaseLadderFit)
    rows = fit.residuals()
    slope = _get_shared_parameter(fit, Role.SLOPE)
    requirement = "Cepheids with periods, and their slope"
    if slope is None or "period" not in rows:
        raise MissingPlotDataError(requirement)
    stars = require_nonempty(
        rows[get_kind_mask(rows, Kind.CEPHEID) & rows["period"].notna()], requirement
    )
    zero_point = _get_shared_parameter(fit, Role.CEPHEID_MAGNITUDE) or 0.0
    return stars.assign(relation=zero_point + slope * (np.log10(stars["period"]) - 1))


def _scatter_by_weight(panel: Any, stars: pd.DataFrame, values: pd.Series) -> None:
    for label, (min_weight, colour) in _WEIGHT_CLASSES.items():
        in_class = stars[stars["weight"] >= min_weight]
        stars = stars[stars["weight"] < min_weight]
        if len(in_class):
            legend_label = f"{label} ({len(in_class):,})"
            panel.scatter(
                in_class["period"],
                values[in_class.index],
                color=colour,
                label=legend_label,
                **_STAR_STYLE,
            )


def _draw_relation(panel: Any, stars: pd.DataFrame, offset: float = 0.0) -> None:
    relation = stars["relation"] + offset
    _scatter_by_weight(panel, stars, relation + stars["residual"])
    end_indices = stars["period"].agg(["idxmin", "idxmax"])
    panel.plot(stars["period"][end_indices], relation[end_indices], color="black", linewidth=0.8)
    panel.set_xscale("log")
    panel.xaxis.set_major_formatter("{x:g}")
    panel.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    panel.xaxis.set_minor_formatter(NullFormatter())
    panel.invert_yaxis()


def period_luminosity(fit: BaseLadderFit, hosts: bool | str | Iterable[str] = False) -> Figure:
    """Plot all Cepheids at one distance and metallicity, and their residuals, coloured by weight.

    ``hosts=True``, or host names, gives a panel per host, with its stars at their own distance.
    """
    stars = _get_cepheid_rows(fit)
    if hosts is not False:
        return _plot_host_panels(fit, stars, hosts)
    figure, (top, bottom) = _create_fit_figure(
        fit, 2, size=(6.4, 5.2), sharex=True, height_ratios=(3, 2)
    )
    _draw_relation(top, stars)
    top.set_ylabel("Wesenheit magnitude")
    if stars["robust"].any():
        top.legend(frameon=False, markerscale=2.5, fontsize=8, loc="lower right")
    _scatter_by_weight(bottom, stars, stars["residual"] / stars["sigma"])
    bottom.axhline(0, **GUIDE_LINE_STYLE)
    bottom.set(xlabel="Period (days)", ylabel="Residual / error")
    bottom.invert_yaxis()
    return figure


def _add_weight_legend(figure: Figure) -> None:
    handles = [
        Line2D([], [], color=colour, label=label, marker="o", markersize=4, linestyle="")
        for label, (_, colour) in _WEIGHT_CLASSES.items()
    ]
    figure.legend(handles=handles, loc="outside right center", frameon=False, fontsize=8)


def _plot_host_panels(fit: BaseLadderFit, stars: pd.DataFrame, requested: Any) -> Figure:
    hosts = valid_hosts = list(stars["host"].unique())
    if requested is not True:
        hosts = [
            normalise_host_name(name)
            for name in ([requested] if isinstance(requested, str) else requested)
        ]
    for host in hosts:
        require_choice("host of Cepheids", host, valid_hosts)
    if not 1 <= len(hosts) <= _MAX_PANELS:
        raise InputError(
            f"`hosts` must select 1 to {_MAX_PANELS} hosts; got {len(hosts)}. Pass their names."
        )
    column_count = min(math.ceil(math.sqrt(len(hosts))), 6)
    row_count = math.ceil(len(hosts) / column_count)
    size = (max(COLUMN_WIDTH, 0.6 + 2 * column_count), max(3.0, 0.6 + 1.5 * row_count))
    figure, axes = _create_fit_figure(
        fit, row_count, column_count, size=size, squeeze=False, sharex=True
    )
    for panel, host in zip(axes.flat, hosts, strict=False):
        host_stars = stars[stars["host"] == host]
        _draw_relation(panel, host_stars, (host_stars["predicted"] - host_stars["relation"]).mean())
        panel.set_title(escape_mathtext(format_host_label(host)), fontsize=9)
    for panel in axes.flat[len(hosts) :]:
        panel.set_visible(False)
    for panel in axes.flat[max(len(hosts) - column_count, 0) : len(hosts)]:
        panel.tick_params(labelbottom=True)
    if stars["robust"].any():
        _add_weight_legend(figure)
    figure.supxlabel("Period (days)", fontsize=10)
    figure.supylabel("Wesenheit magnitude", fontsize=10)
    return figure


def weight_histogram(fit: BaseLadderFit) -> Figure:
    """Plot a histogram of the robust rows' effective weights for each kind of row."""
    require_drawable(fit, BaseLadderFit)
    rows = require_nonempty(fit.residuals().query("robust"), "robust rows")
    figure, axes = _create_fit_figure(fit)
    edges = np.geomspace(min(rows["weight"].min() * 0.999, 0.1), 1, 25)
    for kind, weights in rows.groupby("kind", sort=False)["weight"]:
        axes.hist(weights, edges, histtype="step", label=f"{kind}: mean {weights.mean():.2f}")
    axes.set(xscale="log", yscale="log", xlabel="Effective weight", ylabel="Rows")
    axes.legend(frameon=False, fontsize=8, loc="upper left")
    return figure


def selection_terms(fit: BaseLadderFit) -> Figure:
    """Plot each host's selection parameter with its 68% interval."""
    require_drawable(fit, BaseLadderFit)
    table = fit.parameters().join(fit.summary(), how="inner")
    terms = require_nonempty(table[table["role"] == Role.SELECTION.value], "selection terms")
    labels = [escape_mathtext(format_host_label(host) or "shared") for host in terms["host"]]
    figure, axes = _create_fit_figure(fit, size=(max(COLUMN_WIDTH, 1 + 0.19 * len(terms)), 3.6))
    errors = [terms["q50"] - terms["q16"], terms["q84"] - terms["q50"]]
    axes.errorbar(range(len(terms)), terms["q50"], errors, **POINT_STYLE)
    axes.axhline(0, **GUIDE_LINE_STYLE)
    axes.set_xticks(range(len(terms)), labels, rotation=90)
    axes.set_ylabel("Selection parameter $s$")
    if fit.significance is not None:
        axes.set_title(f"$Z = {fit.significance:+.2f}$", fontsize=10, loc="left")
    return figure


# Each raises a FastladderError if the fit has no data for it.
_FIT_PLOT_FUNCTIONS = (
    period_luminosity,
    weight_histogram,
    host_distances,
    rungs,
    hubble_diagram,
    selection_terms,
    corner,
)


def fit_figures(fit: BaseLadderFit) -> dict[str, Figure]:
    """Return every figure for which ``fit`` has the rows, by name."""
    require_drawable(fit, BaseLadderFit)
    figures = FigureSet()
    for plot in _FIT_PLOT_FUNCTIONS:
        with suppress(FastladderError):
            figures[plot.__name__] = plot(fit)
    return figures
