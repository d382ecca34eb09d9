"""The text that ``fastladder cosmography`` prints."""

import math

lazy import pandas as pd

from fastladder.cli.output import format_table
from fastladder.errors import format_names
from fastladder.formatting import format_data_lines
from fastladder.provenance import Source
lazy from fastladder.cosmography import (
    Analysis,
    BestFit,
    DistanceCurve,
    Forecast,
    HubbleDiagram,
)
lazy from fastladder.cosmography.hubble_diagram import Calibration
lazy from fastladder.inference.p_values import format_p_value

_TITLE_BY_KIND = {
    "time_delay": "Time-delay distances, log10 Mpc",
    "lens": "Lenses' angular diameter distances, log10 Mpc",
    "bao": "BAO: log10 D_M / r_d measured, log10 D_M predicted, r_d in Mpc",
}
_MAX_DISPLAYED_ROWS = 20
_MAX_CHI2_RATIO = 4  # with 18 degrees of freedom, the false-alarm rate is 1 in 2000


def format_analysis(analysis: Analysis) -> list[str]:
    curve = analysis.curve
    tables = (
        table
        for input_source in analysis.sources.values()
        for table in input_source.history.get("columns", ())
    )
    unique_tables = {
        table["table"]: table for table in tables
    }  # both kinds of lens distance share one table
    source = analysis.source.set_history(columns=list(unique_tables.values()))
    lines = format_lcdm_fit(curve.diagram, curve.lcdm, source) + _format_curve(curve)
    for kind, agreement in analysis.agreements.items():
        lines += _format_agreement(analysis, kind)
        if horizon := agreement.sound_horizon:
            lines.append(
                f"Sound horizon: {horizon.mean:.2f} ± {horizon.sd:.2f} Mpc, "
                f"{horizon.tension():.2f} sigma from Planck's"
            )
    return lines


def format_forecast(forecast: Forecast) -> str:
    return (
        "\nForecast: {lenses} time delays of {precision:.1%} would show, at {sigma:g} sigma, a "
        "bias of {constant:.1%} (perfect ones: {floor:.1%}; by the plain mean: "
        "{plain_constant:.1%}) or a slope of {slope:.2f} per unit redshift"
    ).format(**forecast._asdict())


def format_bias_table(table: pd.DataFrame) -> list[str]:
    by_test = table.T.rename_axis(columns=None)
    return ["\nTensions in sigma, with the paper's made-up biases", format_table(by_test, 2)]


def _format_calibration(calibration: Calibration) -> str:
    magnitude = "{:.3f} ± {:.3f}".format(*calibration.magnitude)
    origin = "" if calibration.fit is None else " of the fit"
    if calibration.by == "H0" and calibration.h0:
        h0, error = calibration.h0
        model = " in flat LCDM" if calibration.anchor else ""
        return f"H0 = {h0:.2f} ± {error:.2f}{origin}, so M_B = {magnitude}{model}"
    if calibration.by == "M_B":
        return f"the M_B{origin}, {magnitude}"
    return f"their calibrators: M_B = {magnitude}"


def format_lcdm_fit(diagram: HubbleDiagram, best: BestFit, source: Source) -> list[str]:
    lines = format_data_lines(source)
    if truth := diagram.source.history.get("truth"):
        lines.append("Simulated with H0 = {H0:g} and r_d = {sound_horizon:g} Mpc".format(**truth))
    if diagram.calibration:
        calibration = _format_calibration(diagram.calibration)
        lines.append(f"{len(diagram):,} supernovae, calibrated by {calibration}")
    (h0, omega_m), h0_error, omega_m_error, chi2 = best
    degrees_of_freedom = len(diagram) - 2
    if not degrees_of_freedom / _MAX_CHI2_RATIO < chi2 < degrees_of_freedom * _MAX_CHI2_RATIO:
        lines.append(
            f"Caution: a chi2 of {chi2:.3g} for {degrees_of_freedom} degrees of freedom means that "
            "the errors or the covariance do not belong to these data, or that the data are far "
            "from LCDM"
        )
    return [
        *lines,
        f"In flat LCDM: H0 = {h0:.2f} ± {h0_error:.2f}, Omega_m = {omega_m:.3f} ± "
        f"{omega_m_error:.3f}, chi2 = {chi2:.1f}",
    ]


def _format_curve(curve: DistanceCurve) -> list[str]:
    lines = []
    calibration = curve.diagram.calibration
    if calibration and calibration.anchor == "curve":
        shift = "{:+.3f} ± {:.3f}".format(*curve.anchoring)
        lines.append(f"Anchored to H0 at z = 0, with no model: the moduli move by {shift} mag")
    parameters = ", ".join(f"{name} {value:.3g}" for name, value in curve.parameters.items())
    if curve.method == "marginal":
        return [*lines, f"Kernel: {curve.kernel}, averaged over its parameters (near {parameters})"]
    lines.append(
        f"Kernel: {curve.kernel} ({parameters}), {curve.divergence:.3f} bits from the "
        f"{len(curve.bins)} bins"
    )
    if not curve.release_bins:
        lines.append("Caution: these tests depend on the bins; those of --method marginal do not")
    return lines


def _format_agreement(analysis: Analysis, kind: str) -> list[str]:
    agreement = analysis.agreements[kind]
    mocks = analysis.mocks.get(kind)
    table = agreement.table.set_index("name").rename_axis(None)
    displayed_table = table.drop(columns=["extrapolated", "tested"]).head(_MAX_DISPLAYED_ROWS)
    lines = [
        f"\n{_TITLE_BY_KIND[kind]}",
        format_table(displayed_table, sound_horizon=".2f", sound_horizon_sd=".2f"),
    ]
    if len(table) > _MAX_DISPLAYED_ROWS:
        lines.append(f"and {len(table) - _MAX_DISPLAYED_ROWS} more, which --json and --out give")
    if table["extrapolated"].any():
        treatment = (
            "tested all the same" if table["tested"].all() else "not tested (see --extrapolate)"
        )
        names = format_names(table.index[table["extrapolated"]])
        lines.append(f"Beyond the supernovae, and {treatment}: {names}")
    for name, test in agreement.tests.items():
        mock_text = ""
        if mocks:
            mock_text = f"; in mocks {format_p_value(mocks.p_value(name), len(mocks.chi2[name]))}"
        amplitude_text = ""
        if amplitude := agreement.amplitudes.get(name):
            amplitude_text = f"; lenses {math.expm1(amplitude[0]):+.1%} ± {amplitude[1]:.1%}"
        lines.append(
            f"  {name.replace('_', ' '):<15}  chi2 = {test.chi2:6.2f} for {test.dof}, agreement "
            f"{test.agreement:5.1%} ({test.tension:.2f} sigma){mock_text}{amplitude_text}"
        )
    if mocks and mocks.undefined:
        lines.append(f"{mocks.undefined:,} mocks put a source before its lens, and are left out")
    if kind in analysis.lcdm:
        h0 = analysis.lcdm[kind].h0
        lines.append(
            f"In flat LCDM these give H0 = {h0.mean:.2f} ± {h0.sd:.2f}, "
            f"{analysis.h0_tension(kind):.2f} sigma from the calibration's"
        )
    return lines
