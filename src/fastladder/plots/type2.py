"""Figures of Type II-P supernovae: their reduction, their samples and their fits."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fastladder.errors import InputError, require_choice
from fastladder.inference.closed_form import QUANTILES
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
    MissingPlotDataError,
    create_figure,
    escape_mathtext,
    require_drawable,
    require_nonempty,
)
from fastladder.provenance import Source
from fastladder.type2 import Bootstrap, LineFit, Measurements, PhaseScan
from fastladder.type2.base_fit import BaseCandleFit
from fastladder.type2.comparisons import LUMINOSITY, get_fit_quantities, read_external_quantities
from fastladder.type2.parameters import Role
from fastladder.type2.reduction.supernova import LINE_BY_TERM

_LINE_LABELS = {"hbeta": r"H$\beta$", "halpha": r"H$\alpha$"}
_QUANTITY_LABELS = {
    "velocity": r"H$\beta$ velocity (km s$^{-1}$)",
    "colour": "Colour (mag)",
    "ae": r"H$\alpha$ a/e",
    LUMINOSITY: "Absolute magnitude",
}
_SAMPLE_STYLES = {"hubble_flow": ("Hubble flow", BLUE), "calibrators": ("Calibrators", ORANGE)}
_PHASE_LABEL = "Rest-frame days after explosion"
_MSE_LABEL = "MSE (mag$^2$)"
_MAX_CALIBRATOR_LABELS = 200
_MAX_PANELS = 60
_TITLE_WIDTH = 42  # characters


def hubble_diagram(fit: BaseCandleFit) -> Figure:
    """Plot standardised magnitudes against distance, with raw and standardised residuals."""
    require_drawable(fit, BaseCandleFit)
    table = fit.residuals()
    provenance = fit.provenance
    (intercept,) = fit.medians.filter([Role.ABSOLUTE_MAGNITUDE.value, Role.INTERCEPT.value])
    figure, (top, bottom) = create_figure(
        2, size=(COLUMN_WIDTH + 1, 5.2), data=provenance["data"], sharex=True, height_ratios=(2, 1)
    )
    x_limits = np.array([table["modulus"].min() - 0.3, table["modulus"].max() + 0.3])
    top.plot(x_limits, x_limits + intercept, color="black", lw=0.8)
    bottom.axhline(0, color="black", lw=0.8)
    if provenance["options"]["terms"]:
        raw_style = {"color": GREY, "ms": 3, "mew": 0.6}
        top.plot(
            table["modulus"],
            table["raw"] + table["modulus"],
            "x",
            label="Unstandardised",
            **raw_style,
        )
        bottom.plot(table["modulus"], table["raw"] - intercept, "x", **raw_style)
    for is_calibrator, rows in table.groupby("calibrator"):
        colour, name = (ORANGE, "Calibrators") if is_calibrator else (BLUE, "Hubble flow")
        style = {"fmt": "s" if is_calibrator else "o", "ms": 3, "elinewidth": 0.6, "color": colour}
        label = f"{name} ({len(rows)}), rms {np.sqrt(np.mean(rows['residual'] ** 2)):.2f} mag"
        top.errorbar(
            rows["modulus"], rows["standardised_magnitude"], rows["error"], label=label, **style
        )
        bottom.errorbar(rows["modulus"], rows["residual"], rows["error"], **style)
    top.legend(fontsize=8, frameon=False)
    if Role.H0.value in fit.medians:
        _, _, low, median, high = fit.h0
        top.set_title(
            f"$H_0 = {median:.1f}^{{+{high - median:.1f}}}_{{-{median - low:.1f}}}$", fontsize=10
        )
    is_calibrated = table["calibrator"].any()
    top.set(ylabel="Standardised magnitude", xlim=x_limits)
    x_label = "Distance modulus" if is_calibrated else r"$5\log_{10}(H_0 d_L$ / km s$^{-1})$"
    bottom.set(xlabel=x_label, ylabel="Residual (mag)")
    return figure


def calibrators(fit: BaseCandleFit) -> Figure:
    """Plot each calibrator's absolute magnitude before and after standardisation.

    The thick bar is its error, and the thin bar includes the intrinsic scatter.
    """
    require_drawable(fit, BaseCandleFit)
    rows = require_nonempty(fit.residuals().query("calibrator"), "calibrators")
    if len(rows) > _MAX_CALIBRATOR_LABELS:
        raise MissingPlotDataError(f"a list of at most {_MAX_CALIBRATOR_LABELS} calibrators")
    provenance = fit.provenance
    magnitude = fit.estimate(Role.ABSOLUTE_MAGNITUDE.value)
    figure, axes = create_figure(
        size=(COLUMN_WIDTH + 1, 1.6 + 0.2 * len(rows)), data=provenance["data"]
    )
    positions = np.arange(len(rows))
    standardised = rows["residual"] + magnitude.q50
    axes.axvspan(magnitude.q16, magnitude.q84, color=BLUE, alpha=0.15, lw=0, label="$M$")
    axes.axvline(magnitude.q50, **GUIDE_LINE_STYLE)
    if provenance["options"]["terms"]:
        axes.plot(rows["raw"], positions, "x", color=GREY, ms=4, mew=0.8, label="Unstandardised")
    total_error = np.hypot(rows["error"], rows["scatter"])
    axes.errorbar(
        standardised, positions, xerr=total_error, fmt="none", color=ORANGE, elinewidth=0.6
    )
    marker_style = {"fmt": "s", "color": ORANGE, "ms": 4, "elinewidth": 1.8}
    axes.errorbar(standardised, positions, xerr=rows["error"], label="Standardised", **marker_style)
    axes.set_yticks(positions, map(escape_mathtext, rows["name"]))
    axes.set(xlabel=_QUANTITY_LABELS[LUMINOSITY], ylim=(len(rows) - 0.4, -0.6))
    axes.legend(fontsize=8, frameon=False, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
    return figure


def distributions(fit: BaseCandleFit, outside: Any = None) -> Figure:
    """Plot histograms of v, c, a and the luminosity, above the CDFs that the K-S tests compare.

    ``outside`` adds an external sample, in any form that ``type2.compare_with`` accepts.
    """
    samples: list[tuple[str, str, Any]] = [
        (*_SAMPLE_STYLES[sample_name], table)
        for sample_name, table in get_fit_quantities(fit).items()
    ]
    names = list(samples[0][2])
    if not names:
        raise MissingPlotDataError("velocities, colours, a/e or calibrators")
    if outside is not None:
        samples.append(("Outside sample", GREEN, read_external_quantities(outside)))
    figure, axes = create_figure(
        2,
        len(names),
        size=(max(PAGE_WIDTH * len(names) / 4, COLUMN_WIDTH), 4.4),
        data=fit.provenance["data"],
        squeeze=False,
        sharex="col",
    )
    legend = {}
    for (top, bottom), name in zip(axes.T, names, strict=True):
        displayed = [
            (label, colour, table[name]) for label, colour, table in samples if name in table
        ]
        edges = np.histogram_bin_edges(np.concatenate([values for *_, values in displayed]), 12)
        for label, colour, values in displayed:
            fractions = np.histogram(values, edges)[0] / len(values)
            top.stairs(fractions, edges, fill=True, color=colour, alpha=0.45)
            legend[label] = bottom.ecdf(values, color=colour, lw=1.2)
        bottom.set_xlabel(_QUANTITY_LABELS[name])
        bottom.xaxis.set_major_locator(MaxNLocator(3))
    axes[0, 0].set_ylabel("Share of the sample")
    axes[1, 0].set_ylabel("Cumulative share")
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=3, frameon=False)
    return figure


def interpolation(measurements: Measurements, name: str) -> Figure:
    """Plot one supernova's measurements against phase, their 68% band and the adopted value."""
    require_drawable(measurements, Measurements)
    reductions = {item.supernova.name: item for item in measurements.reductions}
    require_choice("supernova", name, reductions)
    reduction = reductions[name]
    curves = reduction.interpolate_window()
    if not curves:
        raise InputError(f"No quantity of {name} could be interpolated. {reduction.error_message}")
    figure, axes = create_figure(
        len(curves),
        size=(COLUMN_WIDTH, 1 + 1.5 * len(curves)),
        data=Source(simulated=measurements.simulated),
        sharex=True,
        squeeze=False,
    )
    labels = {line: _QUANTITY_LABELS[term] for term, line in LINE_BY_TERM.items()}
    for panel, (quantity, curve) in zip(axes.flat, curves.items(), strict=True):
        low, median, high = np.quantile(curve.draws, QUANTILES, axis=0)
        panel.fill_between(curve.phases, low, high, color=BLUE, alpha=0.25, lw=0)
        panel.plot(curve.phases, median, color=BLUE, lw=1)
        used = reduction.interpolations[quantity]
        panel.errorbar(*used.points.to_numpy().T, **POINT_STYLE | {"color": "black"})
        if len(used.phases) == 1:
            value, error = used.table["value"], used.table["error"]
            panel.errorbar(used.phases, value, error, fmt="D", color=RED, ms=4)
        panel.set_ylabel(labels.get(quantity, f"{escape_mathtext(quantity)} (mag)"), fontsize=9)
        panel.yaxis.set_inverted(quantity not in labels)
    axes.flat[0].set_title(escape_mathtext(name), fontsize=10)
    axes.flat[-1].set_xlabel(_PHASE_LABEL)
    return figure


def line_fits(fits: LineFit | Sequence[tuple[str, LineFit]], simulated: bool = False) -> Figure:
    """Plot the pixels, 68% band, minimum and masks of each (title, fit) pair in its own panel."""
    fits = [("", fits)] if isinstance(fits, LineFit) else fits
    if not 1 <= len(fits) <= _MAX_PANELS:
        raise InputError(f"`fits` must have 1 to {_MAX_PANELS} line fits; got {len(fits)}.")
    column_count = min(len(fits), 3)
    row_count = math.ceil(len(fits) / column_count)
    size = (min(COLUMN_WIDTH * column_count, PAGE_WIDTH), 0.9 + 2.2 * row_count)
    figure, axes = create_figure(
        row_count, column_count, size=size, data=Source(simulated=simulated), squeeze=False
    )
    for panel, (title, fit) in zip(axes.flat, fits, strict=False):
        low, median, high = np.quantile(fit.curves, QUANTILES, axis=0)
        colour = RED if fit.flags else BLUE
        panel.plot(fit.pixels.wavelength, fit.pixels.flux, color=GREY, lw=0.6)
        for blue, red in fit.masked:
            panel.axvspan(blue, red, color="0.9", lw=0, zorder=0)
        panel.fill_between(fit.wavelength, low, high, color=colour, alpha=0.35, lw=0)
        panel.plot(fit.wavelength, median, color=colour, lw=1)
        panel.axvline(fit.minimum, color=colour, lw=0.8, ls="--")
        text = f"{_LINE_LABELS[fit.line]}: {fit.velocity.q50:.0f} ± {fit.velocity.sd:.0f} km/s"
        if fit.line == "halpha":
            text += f", a/e {fit.ae.q50:.3f} ± {fit.ae.sd:.3f}"
        lines = [*map(escape_mathtext, textwrap.wrap(title, _TITLE_WIDTH)), text, *fit.flags]
        panel.set_title("\n".join(lines), fontsize=8)
    for panel in axes.flat[len(fits) :]:
        panel.set_visible(False)
    figure.supxlabel("Rest wavelength (Å)", fontsize=10)
    figure.supylabel("Scaled flux", fontsize=10)
    return figure


def phase_scan(scan: PhaseScan) -> Figure:
    """Plot H0 (or the intercept), the coefficients, residuals, MSE and counts against phase."""
    table = scan.table
    figure, axes = create_figure(
        5, size=(COLUMN_WIDTH + 1, 9), data=Source(simulated=scan.simulated), sharex=True
    )
    if "H0" in table:
        axes[0].fill_between(
            table.index, table["H0_q16"], table["H0_q84"], color=BLUE, alpha=0.25, lw=0
        )
    panels = {
        H0_LABEL if "H0" in table else "Intercept": {"H0": "", "intercept": ""},
        "Coefficient": {name: rf"$\{name}$" for name in ("alpha", "beta", "gamma")},
        "Residuals' sd (mag)": {"flow_sd": "Hubble flow", "calibrator_sd": "Calibrators"},
        _MSE_LABEL: {"mse": ""},
        "Supernovae": {"hubble_flow": "Hubble flow", "calibrators": "Calibrators"},
    }
    for panel, (label, curves) in zip(axes, panels.items(), strict=True):
        displayed = [name for name in curves if name in table and table[name].any()]
        for name, colour in zip(displayed, (BLUE, ORANGE, RED), strict=False):
            panel.plot(table.index, table[name], ".-", color=colour, ms=4, lw=1, label=curves[name])
        if any(curves[name] for name in displayed):
            panel.legend(fontsize=8, frameon=False, ncols=3)
        panel.set_ylabel(label)
    axes[-1].set(xlabel=_PHASE_LABEL, ylim=(0, None))
    axes[-1].yaxis.set_major_locator(MaxNLocator(5, integer=True))
    return figure


def compare_scans(scans: Mapping[str, PhaseScan]) -> Figure:
    """Plot H0 (or the intercept) and the MSE against phase for up to four labelled scans."""
    if not 1 <= len(scans) <= 4:
        raise InputError(f"`scans` must have 1 to 4 scans; got {len(scans)}.")
    for scan in scans.values():
        require_drawable(scan, PhaseScan)
    simulated = any(scan.simulated for scan in scans.values())
    figure, (top, bottom) = create_figure(
        2, size=(COLUMN_WIDTH + 1, 5), data=Source(simulated=simulated), sharex=True
    )
    is_calibrated = any("H0" in scan.table for scan in scans.values())
    for (label, scan), colour in zip(scans.items(), (BLUE, ORANGE, GREEN, RED), strict=False):
        table = scan.table.reindex(columns=["H0", "H0_q16", "H0_q84", "intercept", "mse"])
        style = {"marker": ".", "color": colour, "ms": 4, "lw": 1}
        top.fill_between(
            table.index, table["H0_q16"], table["H0_q84"], color=colour, alpha=0.2, lw=0
        )
        top.plot(
            table["H0" if is_calibrated else "intercept"], label=escape_mathtext(label), **style
        )
        bottom.plot(table["mse"], **style)
    top.set_ylabel(H0_LABEL if is_calibrated else "Intercept")
    top.legend(fontsize=8, frameon=False, ncols=2)
    bottom.set(xlabel=_PHASE_LABEL, ylabel=_MSE_LABEL, ylim=(0, None))
    return figure


def bootstrap(result: Bootstrap) -> Figure:
    """Plot the median H0 over multisets of calibrators under both weightings, and the posterior."""
    figure, axes = create_figure(data=result.fit.model.sample.source)
    low, high = np.quantile(result.h0, [2e-4, 1 - 2e-4])
    posterior = result.fit.draws["H0"]
    low = min(low, posterior.quantile(2e-3))
    high = max(high, posterior.quantile(1 - 2e-3))
    bins = np.linspace(low - 0.1, high + 0.1, 61)
    for (name, weights), colour in zip(result.weights.items(), (BLUE, ORANGE), strict=True):
        mean, sd = result.estimate(name)[:2]
        label = f"{name.capitalize()} weights: {mean:.1f} ± {sd:.1f}"
        density = np.histogram(result.h0, bins, weights=weights, density=True)[0]
        axes.stairs(density, bins, color=colour, lw=1.4, label=label)
    label = f"The sample's posterior: {result.fit.h0.mean:.1f} ± {result.fit.h0.sd:.1f}"
    density = np.histogram(posterior, bins, density=True)[0]
    axes.stairs(density, bins, fill=True, color=GREY, alpha=0.3, label=label, zorder=0)
    axes.set(xlabel=H0_LABEL, ylabel="Density", ylim=(0, 1.35 * axes.get_ylim()[1]))
    axes.legend(fontsize=8, loc="upper left", framealpha=1, edgecolor="none")
    return figure
