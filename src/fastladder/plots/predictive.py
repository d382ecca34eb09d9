"""Figures of the predictive tests."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats

from fastladder.errors import InputError
from fastladder.ladder.predictive.checks import PredictiveChecks
from fastladder.ladder.predictive.null import NullTest
from fastladder.ladder.predictive.scan import Scan
from fastladder.plots.style import (
    BLUE,
    GREY,
    H0_LABEL,
    ORANGE,
    PAGE_WIDTH,
    RED,
    FigureSet,
    create_figure,
    escape_mathtext,
    require_drawable,
)
from fastladder.validation import Floats

_MIN_EXCEEDANCE_COUNT = 10  # a level is drawn only if this many mocks exceed it
_MAX_COLUMNS = 5
_DELTA_CHI2_LABEL = r"$\Delta\chi^2$"
_TITLES = {"none": "No selection", "host": "Selection per host"}
_HISTOGRAM_STYLE: dict[str, Any] = {
    "bins": 60,
    "density": True,
    "histtype": "stepfilled",
    "alpha": 0.55,
}
_LEGEND_STYLE = {"frameon": False, "fontsize": 8}


def null_distribution(test: NullTest) -> Figure:
    """Plot the mocks' shifts of H0, the closed form if there is one, and the observed shift."""
    require_drawable(test, NullTest)
    figure, axes = create_figure(data=test.provenance["data"])
    shifts = test.delta_h0[~np.isnan(test.delta_h0)]
    axes.hist(shifts, color=BLUE, label=f"{len(shifts):,} mocks", **_HISTOGRAM_STYLE)
    if test.exact:
        grid = np.linspace(shifts.min(), shifts.max(), 200)
        axes.plot(
            grid, stats.norm.pdf(grid, *test.exact[:2]), "k", linewidth=0.8, label="closed form"
        )
    axes.axvline(test.observed, color=RED, label=f"data, ${test.format_p_value(2)}$")
    axes.set(xlabel=r"$\Delta H_0$ (km s$^{-1}$ Mpc$^{-1}$)", ylabel="Density")
    figure.legend(loc="outside lower center", ncols=3, **_LEGEND_STYLE)
    return figure


def _draw_delta_chi2(axes: Axes, delta_chi2: Floats, observed: float, p_value_text: str) -> None:
    delta_chi2 = delta_chi2[~np.isnan(delta_chi2)]
    axes.hist(
        delta_chi2, color=BLUE, log=True, label=f"{len(delta_chi2):,} mocks", **_HISTOGRAM_STYLE
    )
    axes.axvline(observed, color=RED, label=f"data, ${p_value_text}$")
    axes.set(xlabel=_DELTA_CHI2_LABEL, ylabel="Density")
    axes.legend(loc="upper right", fontsize=8)


def null_gains(test: NullTest) -> Figure:
    """Plot the mocks' distribution of delta chi-square, and the observed value."""
    require_drawable(test, NullTest)
    if not len(test.delta_chi2):
        raise InputError("`test` was resumed from a directory that stores no delta_chi2.")
    figure, axes = create_figure(data=test.provenance["data"])
    _draw_delta_chi2(axes, test.delta_chi2, test.observed_chi2, test.format_chi2_p_value(2))
    return figure


def scan(result: Scan, label: str = "x") -> Figure:
    """Plot delta chi-square, the amplitude and H0 along a scan, and the mocks' maxima.

    Grey lines mark the maximum delta chi-square that 5% and 0.27% of the mocks exceed. ``label``
    names the scanned variable.
    """
    require_drawable(result, Scan)
    table = result.table.sort_index()
    figure, axes = create_figure(2, 2, size=(PAGE_WIDTH, 6.0), data=result.provenance["data"])
    (statistic, mocks), (amplitude, h0) = axes
    statistic.plot(table["delta_chi2"], color=BLUE, marker=".", markersize=3)
    best_label = f"best, local ${result.format_local_p_value(2)}$"
    statistic.plot(result.best, result.observed_chi2, "o", color=RED, label=best_label)
    max_delta_chi2 = result.largest_chi2[~np.isnan(result.largest_chi2)]
    for probability, line_style in (0.05, "--"), (0.0027, ":"):
        if probability * len(max_delta_chi2) >= _MIN_EXCEEDANCE_COUNT:
            level = np.quantile(max_delta_chi2, 1 - probability)
            statistic.axhline(
                level, color=GREY, linestyle=line_style, label=f"global $p = {probability:g}$"
            )
    statistic.set(
        xlabel=escape_mathtext(label),
        ylabel=_DELTA_CHI2_LABEL,
        ylim=(0, 1.4 * statistic.get_ylim()[1]),
    )
    statistic.legend(loc="upper left", **_LEGEND_STYLE)

    _draw_delta_chi2(mocks, max_delta_chi2, result.observed_chi2, result.format_global_p_value(2))
    mocks.set_xlabel(f"Greatest {_DELTA_CHI2_LABEL}")
    low, high = table["amplitude"] - table["sd"], table["amplitude"] + table["sd"]
    amplitude.fill_between(table.index, low, high, color=BLUE, alpha=0.3, linewidth=0)
    amplitude.plot(table["amplitude"], color=BLUE)
    amplitude.axhline(0, color=GREY, linewidth=0.8)
    amplitude.set(xlabel=escape_mathtext(label), ylabel="Amplitude")
    h0.plot(table["H0"], color=BLUE)
    h0.set(xlabel=escape_mathtext(label), ylabel=H0_LABEL)
    return figure


def predictive_magnitudes(checks: PredictiveChecks) -> Figure:
    """Plot each class's histogram of magnitudes over the 95% band of the replicas' histograms."""
    require_drawable(checks, PredictiveChecks)
    panels = [
        (f"{_TITLES[model]}: count", name, replication)
        for model, replication in checks.replications.items()
        for name in replication.histograms
    ]
    column_count = min(len(checks.replications["none"].histograms), _MAX_COLUMNS)
    row_count = math.ceil(len(panels) / column_count)
    size = 0.6 + 2.5 * column_count, 0.4 + 2.2 * row_count
    figure, axes = create_figure(
        row_count, column_count, size=size, data=checks.provenance["data"], squeeze=False
    )
    last_label = None
    for panel, (label, name, replication) in zip(axes.flat, panels, strict=False):
        edges, counts, band = replication.histograms[name]
        panel.stairs(
            band[2], edges, baseline=band[0], fill=True, color=BLUE, alpha=0.4, label="replicas"
        )
        panel.stairs(counts, edges, color="black", label="data")
        panel.locator_params(axis="x", nbins=4)
        panel.set_title(
            rf"{escape_mathtext(name)}: ${replication.means['deviation'][name]:+.1f}\sigma$",
            fontsize=9,
        )
        if label != last_label:
            panel.set_ylabel(label)
        last_label = label
    for panel in axes.flat[len(panels) :]:
        panel.set_visible(False)
    axes[0, 0].legend(**_LEGEND_STYLE)
    figure.supxlabel("Magnitude", fontsize=10)
    return figure


def predictive_chi2(checks: PredictiveChecks) -> Figure:
    """Plot the chi-square of the replicas and of the data, about the same posterior draws."""
    require_drawable(checks, PredictiveChecks)
    panel_count = len(checks.replications)
    size = PAGE_WIDTH * panel_count / 2, 3.4
    data = checks.provenance["data"]
    figure, (axes,) = create_figure(
        1, panel_count, size=size, data=data, sharex=True, squeeze=False
    )
    for panel, (model, replication) in zip(axes, checks.replications.items(), strict=True):
        for column, colour in (("replica", BLUE), ("data", ORANGE)):
            limits = replication.chi2[column].quantile([0, 0.95 if checks.noise == "model" else 1])
            panel.hist(
                replication.chi2[column],
                range=tuple(limits),
                color=colour,
                label=column,
                **_HISTOGRAM_STYLE,
            )
        panel.set(xlabel=r"$\chi^2$", ylabel="Density")
        panel.set_title(_TITLES[model], fontsize=10)
    axes[0].legend(**_LEGEND_STYLE)
    return figure


def selection_amplitude(checks: PredictiveChecks) -> Figure:
    """Plot each Cepheid's fitted selection term against its error, for the data and replicas."""
    require_drawable(checks, PredictiveChecks)
    if (test := checks.amplitude) is None:
        raise InputError("This ladder has no Cepheids that selection could act on.")
    figure, axes = create_figure(size=(5.4, 3.8), data=checks.provenance["data"])
    style = {"linewidths": 0, "rasterized": True}
    replicas = (test.replicas[test.groups] * test.errors).to_numpy()
    errors = np.broadcast_to(test.errors, replicas.shape)
    axes.scatter(errors, replicas, s=1, color="#cccccc", label="replicas, no selection", **style)
    observed = test.observed[test.groups] * test.errors
    axes.scatter(test.errors, observed, s=4, color=BLUE, label="data", **style)
    axes.axhline(0, color=GREY, linewidth=0.8)
    axes.set(xlabel=r"Error $\sigma$ (mag)", ylabel=r"Selection term $s\,\sigma$ (mag)")
    axes.legend(markerscale=3, loc="upper left", **_LEGEND_STYLE)
    return figure


def check_figures(checks: PredictiveChecks) -> FigureSet:
    """Return a figure for each of the four predictive checks, by name."""
    figures = {"magnitudes": predictive_magnitudes(checks), "chi2": predictive_chi2(checks)}
    if checks.null:
        figures["null"] = null_distribution(checks.null)
        figures["amplitude"] = selection_amplitude(checks)
    return FigureSet(figures)
