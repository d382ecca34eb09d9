"""Figures of the distance curve: its data, its kernels and its flat Lambda-CDM fit."""

from contextlib import suppress
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter

from fastladder.cosmography import Analysis, DistanceCurve, Distances, FlatLCDM, HubbleDiagram
from fastladder.cosmography.kernel_fit import KERNELS
from fastladder.errors import ConvergenceError
from fastladder.gp import Prediction
from fastladder.plots.style import (
    BLUE,
    COLUMN_WIDTH,
    GREEN,
    GREY,
    GUIDE_LINE_STYLE,
    H0_LABEL,
    ORANGE,
    PAGE_WIDTH,
    RED,
    create_figure,
    require_drawable,
)
from fastladder.provenance import Source
from fastladder.validation import Floats

RESIDUAL_LABEL = r"$\mu - \mu_{\Lambda\mathrm{CDM}}$ (mag)"
_KERNEL_LABELS = {
    "rational_quadratic": "Rational quadratic",
    "matern92": "Matérn 9/2",
    "squared_exponential": "Squared exponential",
}
_LENS_LABELS = {"time_delay": "Time-delay distances", "lens": "Lens distances"}
_MAX_POINTS = 5000
_CONTOUR_GRID_SIZE = 90


def make_redshift_grid(curve: DistanceCurve, count: int = 600) -> Floats:
    """Return ``count`` log-spaced redshifts that span the curve's supernovae."""
    return np.geomspace(curve.diagram.redshift.min(), curve.diagram.redshift.max(), count)


def configure_redshift_axis(axes: Any, z: Floats) -> None:
    """Make the x axis a logarithmic redshift axis from ``z[0]`` to ``z[-1]``."""
    axes.set(xscale="log", xlim=z[[0, -1]], xlabel="Redshift")
    axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))


def distance_curve(curve: DistanceCurve, data: Source | None = None) -> Figure:
    """Plot at most 5000 calibrated supernovae with the curve, above their residuals (mag)."""
    require_drawable(curve, DistanceCurve)
    diagram = curve.diagram
    figure, (top, bottom) = create_figure(
        2,
        size=(PAGE_WIDTH * 0.8, 5),
        data=data or diagram.source,
        sharex=True,
        height_ratios=(3, 2),
    )
    displayed = slice(None, None, 1 + (len(diagram) - 1) // _MAX_POINTS)
    redshifts = diagram.redshift[displayed]
    moduli = diagram.modulus[displayed] + curve.anchoring[0]
    z = make_redshift_grid(curve)
    band = curve.residuals(z)
    lcdm = curve.cosmology.modulus
    for axes, points, line in (
        (top, moduli, band.mean + lcdm(z)),
        (bottom, moduli - lcdm(redshifts), band.mean),
    ):
        axes.plot(redshifts, points, ".", color=GREY, ms=2, alpha=0.6, label="Supernovae")
        axes.fill_between(z, line - band.sd, line + band.sd, color=BLUE, alpha=0.4, lw=0, zorder=3)
        axes.plot(z, line, color=BLUE, lw=1, label=r"Gaussian process, $\pm1\sigma$", zorder=3)
    top.set_ylabel(r"$\mu$ (mag)")
    top.legend(frameon=False, fontsize=8)
    bottom.set_ylabel(RESIDUAL_LABEL)
    configure_redshift_axis(bottom, z)
    return figure


def kernel_comparison(curve: DistanceCurve, data: Source | None = None) -> Figure:
    """Plot the curve and its error (mag) for each kernel whose optimisation converges."""
    require_drawable(curve, DistanceCurve)
    figure, (top, bottom) = create_figure(
        2, size=(PAGE_WIDTH * 0.8, 5), data=data or curve.diagram.source, sharex=True
    )
    z = make_redshift_grid(curve)
    binned = curve.binned
    top.errorbar(curve.bins.centres, binned.mean, binned.sd, fmt=".", color=GREY, lw=0.6)
    bottom.plot(curve.bins.centres, binned.sd, ".", color=GREY, label="Binned supernovae")
    for kernel, colour, line_style in zip(
        KERNELS, (BLUE, ORANGE, GREEN), ("-", "--", ":"), strict=True
    ):
        with suppress(ConvergenceError):
            kernel_curve = curve if kernel == curve.kernel else curve.with_kernel(kernel)
            band = kernel_curve.residuals(z)
            divergence_label = (
                "" if kernel_curve.divergence is None else f", {kernel_curve.divergence:.2f} bits"
            )
            top.plot(z, band.mean, line_style, color=colour, lw=1.2)
            bottom.plot(
                z,
                band.sd,
                line_style,
                color=colour,
                label=_KERNEL_LABELS[kernel] + divergence_label,
            )
    top.set_ylabel(RESIDUAL_LABEL)
    bottom.set(ylabel="Error (mag)", ylim=(0, None))
    bottom.legend(frameon=False, fontsize=8, ncols=2)
    configure_redshift_axis(bottom, z)
    return figure


def _compute_correlations(values: Prediction) -> Floats:
    return values.covariance / np.outer(values.sd, values.sd)


def curve_fidelity(curve: DistanceCurve, data: Source | None = None) -> Figure:
    """Plot the curve's means, errors and correlations against those of the binned supernovae."""
    require_drawable(curve, DistanceCurve)
    figure, (top, bottom) = create_figure(
        2, 2, size=(PAGE_WIDTH * 0.8, 5.6), data=data or curve.diagram.source, height_ratios=(2, 3)
    )
    z = curve.bins.centres
    predicted = curve.residuals(z)
    binned = curve.binned
    for axes, values, reference, label in (
        (top[0], (predicted.mean - binned.mean) / binned.sd, 0, "(Curve - bin) / bin's error"),
        (top[1], predicted.sd / binned.sd, 1, "Curve's error / bin's error"),
    ):
        axes.plot(z, values, "o", color=BLUE, ms=3)
        axes.axhline(reference, **GUIDE_LINE_STYLE)
        axes.set_ylabel(label, fontsize=9)
        configure_redshift_axis(axes, z[[0, -1]] * (0.8, 1.25))
    for axes, prediction, title in zip(
        bottom, (binned, predicted), ("Binned", "Curve"), strict=True
    ):
        image = axes.imshow(
            _compute_correlations(prediction), vmin=-1, vmax=1, cmap="RdBu_r", origin="lower"
        )
        axes.set(xlabel="Bin", ylabel="Bin")
        axes.set_title(title, fontsize=9)
    figure.colorbar(image, ax=bottom, label="Correlation", shrink=0.9)
    return figure


def _draw_contours(axes: Any, data: HubbleDiagram | Distances, label: str, **style: Any) -> None:
    """Draw the contours that enclose 68% and 95% of the flat Lambda-CDM posterior of ``data``."""
    model = FlatLCDM(data)
    (h0_mode, omega_m_mode), h0_error, omega_m_error, _ = model.best_fit()
    h0 = h0_mode * np.exp(np.linspace(-5, 5, _CONTOUR_GRID_SIZE) * h0_error / h0_mode)
    omega_m_limits = np.clip(omega_m_mode + np.array([-5, 5]) * omega_m_error, *model.bounds[1])
    omega_m = np.linspace(omega_m_limits[0], omega_m_limits[1], _CONTOUR_GRID_SIZE)
    points = np.stack(np.meshgrid(5 * np.log10(h0), omega_m, indexing="ij"), axis=-1)
    log_likelihoods = np.reshape(
        model.log_likelihood(points.reshape(-1, 2)), (_CONTOUR_GRID_SIZE, _CONTOUR_GRID_SIZE)
    )
    density = np.exp(log_likelihoods - log_likelihoods.max())
    mass = density * h0[:, None]  # cell width is proportional to H0
    order = np.argsort(density, axis=None)
    cumulative_mass = np.cumsum(mass.ravel()[order]) / mass.sum()
    levels = np.interp([0.05, 0.32], cumulative_mass, density.ravel()[order])
    axes.contour(
        omega_m, h0, density, levels, colors=style["color"], linestyles=style["ls"], linewidths=1.2
    )
    axes.plot([], [], label=label, **style)


def lcdm_contours(analysis: Analysis) -> Figure:
    """Plot flat Lambda-CDM contours from the supernovae, their bins, the curve and the lenses."""
    require_drawable(analysis, Analysis)
    curve = analysis.curve
    panel_count = 2 if analysis.lcdm else 1
    size = (COLUMN_WIDTH * 0.9 * panel_count, 3.9)
    figure, (panels,) = create_figure(
        1, panel_count, size=size, data=analysis.source, squeeze=False
    )
    _draw_contours(panels[0], curve.diagram, "All supernovae", color=BLUE, ls="-")
    _draw_contours(panels[0], curve.binned_diagram(), "Binned", color=ORANGE, ls="--")
    _draw_contours(panels[0], curve.at_bins(), "Gaussian process", color=GREEN, ls=":")
    for kind, colour in zip(analysis.lcdm, (RED, ORANGE), strict=False):
        distances = analysis.agreements[kind].distances
        _draw_contours(panels[1], distances, _LENS_LABELS[kind], color=colour, ls="-")
    if analysis.lcdm:
        _draw_contours(panels[1], curve.diagram, "Supernovae", color=BLUE, ls="-")
    for axes in panels:
        vertices = np.vstack(
            [path.vertices for collection in axes.collections for path in collection.get_paths()]
        )
        low, high = vertices.min(axis=0), vertices.max(axis=0)
        margin = 0.06 * (high - low)
        axes.set_xlim(low[0] - margin[0], high[0] + margin[0])
        axes.set_ylim(low[1] - margin[1], high[1] + 5 * margin[1])  # space for the legend
        axes.set(xlabel=r"$\Omega_m$", ylabel=H0_LABEL)
        axes.legend(frameon=False, fontsize=8, loc="upper right")
    return figure
