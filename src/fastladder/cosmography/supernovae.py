"""A sample of standardised supernovae, and the calibration of its absolute magnitude."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from fastladder.cosmography.distances import H0_LIMITS, REDSHIFT_LIMITS, as_measurement
from fastladder.cosmography.hubble_diagram import Calibration, HubbleDiagram
from fastladder.cosmography.lcdm import FlatLCDM
from fastladder.distances import LOG_H0_PER_MAGNITUDE
from fastladder.errors import InputError, format_names, require_choice
from fastladder.execution.threads import serial_blas
from fastladder.inference.base_fit import BaseFit
from fastladder.linalg.cholesky import Cholesky
from fastladder.linalg.covariance import Covariance
from fastladder.linalg.structure import as_covariance
from fastladder.provenance import Source
from fastladder.tables.columns import Columns
from fastladder.tables.matrix_checks import align_covariance
from fastladder.tables.supernova_columns import (
    read_host_moduli,
    read_supernova_errors,
    resolve_supernova_columns,
    validate_covariance_scale,
)
from fastladder.validation import Floats, as_floats

DEFAULT_H0 = (74.03, 1.42)  # Riess et al. 2019
MIN_SUPERNOVAE, MAX_SUPERNOVAE = 20, 10**6
_MAGNITUDE_LIMITS = (5.0, 52.0)  # wide enough for distance moduli


@dataclass(frozen=True, eq=False)
class Supernovae:
    """Apparent magnitudes against redshift. Make one with ``load_supernovae`` or ``from_table``.

    Attributes
    ----------
    magnitude
        Except in calibrators, as if the heliocentric redshift were ``redshift``.
    host_modulus
        The host's distance modulus for a calibrator, else NaN. Its error is in ``noise``.
    binned
        The release's published binned sample, if it has one.
    fiducial_magnitude
        The absolute magnitude that corresponds to H0 = 70, if the release fixes one.
    ladders
        The ladders, by name, whose M_B is in this sample's magnitude system.
    """

    redshift: Floats
    magnitude: Floats
    noise: Covariance
    host_modulus: Floats
    binned: Supernovae | None = None
    fiducial_magnitude: float | None = None
    ladders: tuple[str, ...] = ()
    source: Source = field(default_factory=Source)

    @classmethod
    def from_table(
        cls, table: Any, covariance: Any = None, *, systematics: Any = None
    ) -> Supernovae:
        """Read the columns ``redshift`` (CMB frame), ``magnitude`` and ``error``.

        ``heliocentric_redshift`` is optional, and so is ``host_modulus``, which is filled in for
        calibrators only. The column names of Pantheon, Pantheon+, DES and Union3 are accepted too.

        Parameters
        ----------
        covariance
            The total covariance, which replaces ``error``.
        systematics
            A covariance to which the squares of ``error`` are added.
        """
        columns = resolve_supernova_columns("supernovae", table, moduli=True)
        z = columns.read_in_range("redshift", *REDSHIFT_LIMITS)
        magnitude = columns.read_in_range("magnitude", *_MAGNITUDE_LIMITS)
        host_moduli = read_host_moduli(columns)
        if not MIN_SUPERNOVAE <= (count := np.isnan(host_moduli).sum()) <= MAX_SUPERNOVAE:
            raise InputError(
                f"{columns.source} has {count} supernovae besides calibrators; a distance curve "
                f"takes {MIN_SUPERNOVAE} to {MAX_SUPERNOVAE:,}."
            )
        heliocentric = columns.read_optional(
            "heliocentric_redshift", -0.01, REDSHIFT_LIMITS[1], default=z
        )
        frame_ratio = (1 + heliocentric) / (1 + z)
        columns.raise_if_any(
            abs(frame_ratio - 1) > 0.02, "heliocentric_redshift", "is far from 'redshift'"
        )
        magnitude = np.where(
            np.isnan(host_moduli), magnitude - 5 * np.log10(frame_ratio), magnitude
        )
        return cls(z, magnitude, _build_covariance(columns, covariance, systematics), host_moduli)

    def to_table(self) -> pd.DataFrame:
        """Return the table for ``from_table``, to be passed with ``covariance=self.noise``."""
        return pd.DataFrame(
            {
                "redshift": self.redshift,
                "magnitude": self.magnitude,
                "error": np.sqrt(self.noise.variances),
                "host_modulus": self.host_modulus,
            }
        )

    def __len__(self) -> int:
        return len(self.redshift)

    def __repr__(self) -> str:
        return f"<Supernovae: {len(self)} rows, {np.isfinite(self.host_modulus).sum()} calibrators>"

    @serial_blas
    def calibrate(
        self,
        fit: BaseFit | Mapping[str, Any] | None = None,
        *,
        h0: tuple[float, float] | None = None,
        magnitude: tuple[float, float] | None = None,
        anchor: Literal["curve", "lcdm"] | None = None,
    ) -> HubbleDiagram:
        """Return distance moduli, whose covariance includes the calibration's error.

        Give at most one of the first three. With none, a sample that has calibrators uses them,
        and any other takes H0 = 74.03 ± 1.42.

        Parameters
        ----------
        fit
            Any fastladder fit, or its ``to_dict()``. Its M_B is used if its ladder is among
            ``ladders``, else its H0. M_B is rejected if a user term acts on that ladder's
            Hubble flow, since the term would be missing from these supernovae.
        h0
            A value in km/s/Mpc and its error.
        magnitude
            The absolute magnitude, in this sample's system, and its error.
        anchor
            What an H0 fixes: the distance "curve" as z goes to 0, or the sample's flat "lcdm" fit.
            Default: the curve, unless the sample has a ``fiducial_magnitude``. The moduli
            themselves are on the scale of that fit, or of that magnitude, either way.
        """
        if sum(option is not None for option in (fit, h0, magnitude)) > 1:
            raise InputError("Calibrate by only one of fit, h0 and magnitude.")
        if anchor is not None:
            require_choice("anchor", anchor, ("curve", "lcdm"))
        provenance = fitted_h0 = None
        if fit is not None:
            provenance, fitted_h0, magnitude = _read_fit_calibration(fit, self.ladders)
            h0 = fitted_h0
        if magnitude is not None:
            magnitude = as_measurement("magnitude", magnitude, -25.0, -12.0)
            return self._apply_calibration(Calibration("M_B", magnitude, fitted_h0, provenance))
        if h0 is None and np.isfinite(self.host_modulus).any():
            return self._calibrate_from_hosts()
        value, error = as_measurement("h0", DEFAULT_H0 if h0 is None else h0, *H0_LIMITS)
        if anchor is None and self.fiducial_magnitude is None:
            anchor = "curve"
        fiducial = None if anchor == "lcdm" else self.fiducial_magnitude
        absolute = (fiducial or self._magnitude_at_h0_70) + 5 * math.log10(value / 70)
        magnitude = absolute, error / value / LOG_H0_PER_MAGNITUDE
        return self._apply_calibration(
            Calibration("H0", magnitude, (value, error), provenance, anchor)
        )

    @cached_property
    def _flow_diagram(self) -> HubbleDiagram:
        """The supernovae that are not calibrators, for an absolute magnitude of zero."""
        is_flow = np.isnan(self.host_modulus)
        return HubbleDiagram(
            self.redshift[is_flow], self.magnitude[is_flow], self.noise.select_rows(is_flow)
        )

    @cached_property
    def _magnitude_at_h0_70(self) -> float:
        """The absolute magnitude for which the flat Lambda-CDM fit gives H0 = 70."""
        return 5 * math.log10(70 / FlatLCDM(self._flow_diagram).best_fit().cosmology.h0)

    def _apply_calibration(self, calibration: Calibration) -> HubbleDiagram:
        absolute, error = calibration.magnitude
        return replace(
            self._flow_diagram,
            modulus=self._flow_diagram.modulus - absolute,
            shared_error=error,
            binned=self.binned._apply_calibration(calibration) if self.binned else None,
            source=self.source.set_history(calibration=calibration.to_dict()),
            calibration=calibration,
        )

    def _calibrate_from_hosts(self) -> HubbleDiagram:
        """Marginalise a flat prior on M exactly, with the calibrators' correlations to the rest."""
        matrix = self.noise.matrix()
        is_flow = np.isnan(self.host_modulus)
        calibrator_factor = Cholesky(matrix[~is_flow][:, ~is_flow])
        cross = calibrator_factor.whiten(matrix[~is_flow][:, is_flow])
        absolutes = calibrator_factor.whiten((self.magnitude - self.host_modulus)[~is_flow])
        ones = calibrator_factor.whiten(np.ones(len(cross)))
        variance = 1 / (ones @ ones)
        absolute = variance * (ones @ absolutes)
        response = 1 - ones @ cross  # of each modulus to M, conditional on the calibrators
        modulus = self.magnitude[is_flow] - absolute - (absolutes - absolute * ones) @ cross
        covariance = matrix[is_flow][:, is_flow] - cross.T @ cross
        covariance += variance * np.outer(response, response)
        calibration = Calibration("calibrators", (float(absolute), math.sqrt(variance)))
        return HubbleDiagram(
            self.redshift[is_flow],
            modulus,
            as_covariance(covariance, len(modulus)),
            source=self.source.set_history(calibration=calibration.to_dict()),
            calibration=calibration,
        )


def _read_fit_calibration(
    fit: BaseFit | Mapping[str, Any], ladders: tuple[str, ...]
) -> tuple[dict[str, Any], Any, Any]:
    """Return the provenance, H0 and M_B of ``fit``. M_B is None in another magnitude system."""
    summary = fit.to_dict() if isinstance(fit, BaseFit) else fit
    try:
        provenance = summary["provenance"]
        h0 = summary["H0"]["mean"], summary["H0"]["sd"]
        absolute = summary["parameters"].get("M_B")
        data = provenance.get("data", {})
        has_same_system = absolute and data.get("name") in ladders
        magnitude = (absolute["mean"], absolute["sd"]) if has_same_system else None
    except KeyError, TypeError, IndexError, AttributeError:
        raise InputError(
            "fit must be a fit with an H0, or its to_dict(). Pass numbers as h0 or magnitude."
        ) from None
    # A record that does not list the flow's terms may have any of its added columns there.
    terms = summary.get("flow_terms", data.get("added_columns"))
    if has_same_system and terms:
        raise InputError(
            f"This fit has {format_names(terms)} on its Hubble flow, so its M_B alone does not "
            f"calibrate other supernovae. Give its H0, h0=({h0[0]:.2f}, {h0[1]:.2f}), or a "
            "magnitude that allows for the term."
        )
    return provenance, h0, magnitude


def _build_covariance(columns: Columns, covariance: Any, systematics: Any) -> Covariance:
    row_count = len(columns)
    if covariance is not None and systematics is not None:
        raise InputError("Give either the total covariance or the systematics, not both.")
    covariance = align_covariance(columns, covariance)
    systematics = align_covariance(columns, systematics)
    for matrix in (covariance, systematics):
        if matrix is not None:
            validate_covariance_scale(
                columns, matrix, matrix is covariance, "the inverse covariance"
            )
    if covariance is not None:
        return as_covariance(covariance, row_count)
    variances = read_supernova_errors(columns) ** 2
    return add_systematics(variances, np.zeros(row_count) if systematics is None else systematics)


def add_systematics(variances: Floats, systematics: Any) -> Covariance:
    """Return the covariance ``diag(variances) + systematics``."""
    row_count = len(variances)
    if isinstance(systematics, Covariance):
        return as_covariance(systematics, row_count).add_diagonal(variances)
    total = as_floats("systematics", systematics).copy()
    if total.shape == (row_count, row_count):
        total[np.diag_indices(row_count)] += variances
    elif total.shape == (row_count,):
        total += variances
    return as_covariance(total, row_count)
