"""Figures that compare supernova distances with those of lenses and BAO."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy import stats

from fastladder.cosmography import BIASES, Agreement, Analysis, DistanceCurve, Lenses, PolynomialFit
from fastladder.cosmography.agreement import PLANCK_SOUND_HORIZON, compute_unweighted_mean
from fastladder.cosmography.analysis import Biases, apply_bias
from fastladder.cosmography.distances import LN10
from fastladder.errors import InputError
from fastladder.gp import Prediction
from fastladder.plots.distance_curve import (
    RESIDUAL_LABEL,
    configure_redshift_axis,
    curve_fidelity,
    distance_curve,
    kernel_comparison,
    lcdm_contours,
    make_redshift_grid,
)
from fastladder.plots.style import (
    BLUE,
    COLUMN_WIDTH,
    GREEN,
    GREY,
    GUIDE_LINE_STYLE,
    ORANGE,
    PAGE_WIDTH,
    POINT_STYLE,
    RED,
    create_figure,
    escape_mathtext,
    require_drawable,
)
from fastladder.provenance import Source
from fastladder.tables.frames import get_source

DISTANCE_SYMBOLS = {"time_delay": r"D_{\Delta t}", "lens": "D_l", "bao": "D_M"}
_TEST_LABELS = {"amplitude": "Weighted", "plain_amplitude": "Plain"}


def _draw_normal_density(axes: Any, mean: float, sd: float, **style: Any) -> None:
    x = np.linspace(mean - 4 * sd, mean + 4 * sd, 200)
    axes.plot(x, stats.norm.pdf(x, mean, sd), **style)


def amplitude_comparison(analysis: Analysis) -> Figure:
    """Plot the amplitude tests, with a column for each kind of lens distance.

    The top row shows the unweighted means of the measured and predicted log distances, and the
    bottom row the mean of their log ratio.
    """
    require_drawable(analysis, Analysis)
    agreements = [item for item in analysis.agreements.values() if item.amplitudes]
    if not agreements:
        raise InputError("This figure needs a tested lens.")
    size = (0.9 * COLUMN_WIDTH * len(agreements), 5.2)
    figure, panels = create_figure(
        2, len(agreements), size=size, data=analysis.source, squeeze=False
    )
    for (top, bottom), agreement in zip(panels.T, agreements, strict=True):
        measured = Prediction(agreement.measured.mean, agreement.measured.covariance)
        _draw_normal_density(top, *compute_unweighted_mean(measured), color=RED, label="Lenses")
        _draw_normal_density(
            top, *compute_unweighted_mean(agreement.predicted), color=BLUE, label="Supernovae"
        )
        symbol = DISTANCE_SYMBOLS[agreement.kind]
        top.set_xlabel(rf"Plain mean of $\log_{{10}}\,{symbol}$ (Mpc)")
        for (name, amplitude), line_style in zip(agreement.amplitudes.items(), "-:", strict=True):
            label = f"{_TEST_LABELS[name]}: {agreement.tests[name].agreement:.1%}"
            _draw_normal_density(bottom, *amplitude, color="k", ls=line_style, label=label)
        bottom.axvline(0, **GUIDE_LINE_STYLE)
        bottom.set_xlabel(rf"Mean of ln(${symbol}$ from lenses / from supernovae)")
        for axes in (top, bottom):
            axes.set(ylim=(0, 1.2 * axes.get_ylim()[1]), yticks=[], ylabel="Density")
            axes.legend(frameon=False, fontsize=8, loc="upper left")
    return figure


def sound_horizons(analysis: Analysis) -> Figure:
    """Plot r_d (Mpc) from each BAO distance and from all tested ones, with Planck's value."""
    require_drawable(analysis, Analysis)
    agreement = analysis.agreements.get("bao")
    if agreement is None or agreement.sound_horizon is None:
        raise InputError("This figure needs a tested BAO distance.")
    figure, axes = create_figure(data=analysis.source)
    for (mean, sd), colour, name in (
        (agreement.sound_horizon, BLUE, "Joint"),
        (PLANCK_SOUND_HORIZON, ORANGE, "Planck"),
    ):
        label = f"{name}: {mean:.2f} ± {sd:.2f}"
        axes.axhspan(mean - sd, mean + sd, color=colour, alpha=0.3, lw=0, label=label)
    for is_extrapolated, rows in agreement.table.groupby("extrapolated"):
        style = {"mfc": "white", "label": "Extrapolated"} if is_extrapolated else {}
        values = rows["redshift"], rows["sound_horizon"], rows["sound_horizon_sd"]
        axes.errorbar(*values, **POINT_STYLE, **style)
    axes.set(xlabel="Redshift", ylabel="$r_d$ (Mpc)")
    axes.margins(0.1)
    figure.legend(frameon=False, fontsize=8, ncols=3, loc="outside lower center")
    return figure


def biased_distances(
    curve: DistanceCurve, lenses: Lenses, biases: Biases = BIASES, *, extrapolate: bool = False
) -> Figure:
    """Plot the ratio of lens distances to ``curve``, before and after each synthetic bias."""
    require_drawable(curve, DistanceCurve)
    require_drawable(lenses, Lenses)
    originals = apply_bias(lenses, {})
    size = (max(PAGE_WIDTH * len(biases) / 4, COLUMN_WIDTH), 0.8 + 2.2 * len(originals))
    subplot_options: dict[str, Any] = {"squeeze": False, "sharex": True, "sharey": "row"}
    source = originals[0].source if originals[0].source.simulated else curve.diagram.source
    figure, panels = create_figure(
        len(originals), len(biases), size=size, data=source, **subplot_options
    )
    for column, (case, bias) in zip(panels.T, biases.items(), strict=True):
        column[0].set_title(escape_mathtext(case.replace("_", " ").capitalize()), fontsize=9)
        column[-1].set_xlabel("Lens redshift")
        for axes, original, biased in zip(column, originals, apply_bias(lenses, bias), strict=True):
            agreement = Agreement(curve, biased, extrapolate=extrapolate)
            rows = agreement.table[agreement.table["tested"]]
            z = rows["redshift"]
            before = original.mean[rows.index] - rows["predicted"]
            after = rows["measured"] - rows["predicted"]
            predicted_sd = LN10 * rows["predicted_sd"]
            axes.vlines(
                z, -predicted_sd, predicted_sd, color=BLUE, lw=5, alpha=0.3, label="Supernovae"
            )
            axes.plot(z, LN10 * before, "x", color=GREY, ms=4, label="As measured")
            style = POINT_STYLE | {"color": RED, "label": "Biased"}
            axes.errorbar(z, LN10 * after, LN10 * rows["measured_sd"], **style)
            axes.axhline(0, **GUIDE_LINE_STYLE)
    for axes, original in zip(panels[:, 0], originals, strict=True):
        axes.set_ylabel(rf"ln(${DISTANCE_SYMBOLS[original.kind]}$ / predicted)")
    handles, labels = panels[0, 0].get_legend_handles_labels()
    figure.legend(handles, labels, frameon=False, fontsize=8, ncols=3, loc="outside lower center")
    return figure


def bias_tensions(table: pd.DataFrame) -> Figure:
    """Plot the tensions (sigma) of ``bias_table``, with a panel for each kind of distance."""
    require_drawable(table, pd.DataFrame)
    kinds = [kind for kind in DISTANCE_SYMBOLS if f"{kind}.full" in table]
    if not kinds:
        raise InputError("This figure needs a tested lens.")
    size = (1.5 + 3 * len(kinds), 1.4 + 0.45 * len(table))
    figure, (panels,) = create_figure(
        1,
        len(kinds),
        size=size,
        data=get_source(table),
        squeeze=False,
        sharex=True,
        sharey=True,
    )
    positions = np.arange(len(table))
    for axes, kind in zip(panels, kinds, strict=True):
        for index, (column, label, marker, colour) in enumerate(
            (
                (f"{kind}.full", "Full", "o", BLUE),
                (f"{kind}.amplitude", "Amplitude", "s", RED),
                (f"{kind}.plain_amplitude", "Plain amplitude", "x", ORANGE),
                (f"{kind}.shape", "Shape", "^", GREEN),
                ("H0" if kind == "time_delay" else None, "$H_0$", "d", "k"),
            )
        ):
            if column in table:
                y = positions + 0.14 * (index - 2)
                axes.plot(table[column], y, marker, color=colour, ms=4, label=label)
        for boundary in positions[1:] - 0.5:
            axes.axhline(boundary, color=GREY, lw=0.3)
        axes.set_xlabel(rf"Tension in ${DISTANCE_SYMBOLS[kind]}$ ($\sigma$)")
    panels[0].set_yticks(
        positions, [escape_mathtext(case).replace("_", " ") for case in table.index]
    )
    panels[0].set_ylim(len(table) - 0.5, -0.5)
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, frameon=False, fontsize=7, ncols=5, loc="outside lower center")
    return figure


_MEASUREMENT_LABELS = {"time_delay": "Lenses", "lens": "Lenses", "bao": "BAO"}
_MAX_LABELS = 10


def hubble_residuals(
    curve: DistanceCurve, degrees: Sequence[int] = (), data: Source | None = None
) -> Figure:
    """Plot the binned residuals (mag) from flat Lambda-CDM, with the curve's 1 and 2 sigma bands.

    ``degrees`` adds the 1 sigma band of a polynomial fit of each degree. ``data`` replaces the
    curve's own source in the figure's label.
    """
    figure, axes = create_figure(size=(PAGE_WIDTH * 0.8, 3.8), data=data or curve.diagram.source)
    z = make_redshift_grid(curve)
    band = curve.residuals(z)
    for sigma, opacity in ((2, 0.15), (1, 0.3)):
        low, high = band.mean - sigma * band.sd, band.mean + sigma * band.sd
        axes.fill_between(z, low, high, color=BLUE, alpha=opacity, linewidth=0)
    axes.plot(z, band.mean, color=BLUE, label=r"Gaussian process, 1 and 2$\sigma$")
    axes.errorbar(
        curve.bins.centres,
        curve.binned.mean,
        curve.binned.sd,
        fmt="k.",
        lw=0.8,
        label="Binned supernovae",
    )
    axes.axhline(0, color=GREY, linewidth=0.6)
    limits = axes.get_ylim()
    for index, degree in enumerate(degrees):
        fit = PolynomialFit(curve, degree).residuals(z)
        colour = (ORANGE, RED, GREEN)[index % 3]
        axes.plot(
            z, fit.mean - fit.sd, "--", color=colour, lw=1, label=rf"Degree {degree}, $\pm1\sigma$"
        )
        axes.plot(z, fit.mean + fit.sd, "--", color=colour, lw=1)
    axes.set(ylim=limits, ylabel=RESIDUAL_LABEL)
    configure_redshift_axis(axes, z)
    axes.legend(frameon=False, fontsize=8, ncols=2, loc="lower center")
    return figure


def _create_agreement_panels(
    analysis: Analysis, min_count: int
) -> tuple[Figure, list[tuple[Any, Agreement]]]:
    """Return a figure, and a panel for each agreement with at least ``min_count`` distances."""
    agreements = [
        agreement
        for agreement in analysis.agreements.values()
        if len(agreement.measured) >= min_count
    ]
    if not agreements:
        raise InputError(f"This figure needs a set of at least {min_count} tested distances.")
    size = (0.85 * COLUMN_WIDTH * len(agreements), 3.7)
    figure, axes = create_figure(1, len(agreements), size=size, data=analysis.source, squeeze=False)
    return figure, list(zip(axes[0], agreements, strict=True))


def distance_comparison(analysis: Analysis) -> Figure:
    """Plot measured against predicted distances (Mpc), with BAO at the best-fit sound horizon."""
    figure, panels = _create_agreement_panels(analysis, 1)
    colours: dict[str, str] = {}  # a lens keeps its colour from panel to panel
    for axes, agreement in panels:
        table = agreement.table.dropna()
        horizon = agreement.sound_horizon
        has_labels = len(table) <= _MAX_LABELS
        for row in table.itertuples():
            x = 10**row.predicted
            y = 10**row.measured * (horizon.mean if horizon else 1)
            x_errors, y_errors = (
                centre * np.abs(10 ** np.array([[-sd], [sd]]) - 1)
                for centre, sd in ((x, row.predicted_sd), (y, row.measured_sd))
            )
            suffix = " (extrapolated)" if row.extrapolated else ""
            label = f" {escape_mathtext(row.name)}{suffix}" if has_labels else None
            colour = colours.setdefault(row.name, f"C{len(colours)}") if has_labels else BLUE
            style = {"color": colour, "mfc": "white" if row.extrapolated else colour}
            axes.errorbar(x, y, y_errors, x_errors, "o", ms=4, lw=0.9, label=label, **style)
        axis_limits = np.array([axes.get_xlim(), axes.get_ylim()])
        limits = axis_limits.min(), axis_limits.max()
        symbol = DISTANCE_SYMBOLS[agreement.kind]
        axes.plot(limits, limits, color=GREY, linewidth=0.7, zorder=0)
        axes.set(xlim=limits, ylim=limits, xlabel=f"${symbol}$ from supernovae (Mpc)")
        scale = f", for $r_d$ = {horizon.mean:.1f} Mpc" if horizon else " (Mpc)"
        axes.set_ylabel(f"${symbol}$ from {'BAO' if horizon else 'lenses'}{scale}")
        axes.xaxis.set_major_locator(MaxNLocator(5))
        if has_labels:
            axes.legend(frameon=False, fontsize=6.5, loc="lower right")
    return figure


def distance_redshift(analysis: Analysis) -> Figure:
    """Plot measured and predicted distances against redshift, with BAO at the best-fit r_d."""
    figure, panels = _create_agreement_panels(analysis, 1)
    for axes, agreement in panels:
        rows = agreement.table[agreement.table["tested"]]
        horizon = agreement.sound_horizon
        shift = np.log10(horizon.mean) if horizon else 0.0
        _draw_measured_and_predicted(
            axes, rows.assign(measured=rows["measured"] + shift), agreement.kind
        )
        if not horizon and len(rows) <= _MAX_LABELS:
            for row in rows.itertuples():
                top = max(row.measured + row.measured_sd, row.predicted + row.predicted_sd)
                style = {"rotation": 90, "ha": "center", "fontsize": 5.5, "color": GREY}
                axes.text(row.redshift, top, f" {escape_mathtext(row.name)}", va="bottom", **style)
            low, high = axes.get_ylim()
            axes.set_ylim(low, high + 0.25 * (high - low))
        scale = f", for $r_d$ = {horizon.mean:.1f} Mpc" if horizon else ""
        axes.set_ylabel(rf"$\log_{{10}}\,{DISTANCE_SYMBOLS[agreement.kind]}$ (Mpc){scale}")
        axes.legend(frameon=False, fontsize=8, loc="lower right")
    return figure


def _draw_measured_and_predicted(axes: Any, rows: pd.DataFrame, kind: str) -> None:
    z = rows["redshift"]
    x_offset = 0.008 * np.ptp(z)
    for column, shift, style, label in (
        ("measured", -x_offset, {"fmt": "o", "color": RED}, _MEASUREMENT_LABELS[kind]),
        ("predicted", x_offset, {"fmt": "s", "color": BLUE}, "Supernovae"),
    ):
        values, errors = rows[column], rows[f"{column}_sd"]
        axes.errorbar(z + shift, values, errors, ms=3.5, lw=0.9, label=label, **style)
    axes.set_xlabel("Redshift")


def distance_ratios(analysis: Analysis) -> Figure:
    """Plot each distance's ratio to that at the lowest redshift, which no calibration affects."""
    figure, panels = _create_agreement_panels(analysis, 2)
    for axes, agreement in panels:
        ratios = agreement.ratios()
        symbol = DISTANCE_SYMBOLS[agreement.kind]
        _draw_measured_and_predicted(axes, ratios, agreement.kind)
        min_redshift = ratios["redshift"].min()
        axes.set_ylabel(rf"$\log_{{10}}\,{symbol}(z) / {symbol}({min_redshift:.3g})$")
        title = f"Shape test: {agreement.tests['shape'].agreement:.1%}"
        axes.legend(frameon=False, fontsize=8, title=title, title_fontsize=8, loc="upper left")
    return figure


def cosmography_figures(analysis: Analysis) -> dict[str, Figure]:
    """Return every figure for which ``analysis`` has the data, by name."""
    curve = analysis.curve
    degrees = [degree for degree in (5, 15) if degree < len(curve.bins)]
    figures = {
        "curve": distance_curve(curve, analysis.source),
        "residuals": hubble_residuals(curve, data=analysis.source),
        "polynomials": hubble_residuals(curve, degrees, analysis.source),
        "kernels": kernel_comparison(curve, analysis.source),
        "fidelity": curve_fidelity(curve, analysis.source),
        "lcdm": lcdm_contours(analysis),
    }
    max_count = max(
        (len(agreement.measured) for agreement in analysis.agreements.values()), default=0
    )
    if max_count >= 1:
        figures["distances"] = distance_comparison(analysis)
        figures["redshifts"] = distance_redshift(analysis)
    if max_count >= 2:
        figures["ratios"] = distance_ratios(analysis)
    if any(agreement.amplitudes for agreement in analysis.agreements.values()):
        figures["amplitudes"] = amplitude_comparison(analysis)
    if any(agreement.sound_horizon for agreement in analysis.agreements.values()):
        figures["sound_horizon"] = sound_horizons(analysis)
    return figures
