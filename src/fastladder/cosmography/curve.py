"""Distance against redshift, reconstructed from calibrated supernovae by a Gaussian process.

An H0 calibration fixes the curve only in the limit z = 0; ``Anchor`` applies that constraint.
"""

import copy
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastladder.cosmography.distances import H0_LIMITS, REDSHIFT_LIMITS, Cosmology, as_redshifts
from fastladder.cosmography.hubble_diagram import HubbleDiagram
from fastladder.cosmography.kernel_fit import KERNELS
from fastladder.cosmography.lcdm import FlatLCDM
from fastladder.cosmography.processes import BinnedProcess, Bins, MarginalProcess, choose_bins
from fastladder.errors import InputError, require_choice
from fastladder.execution.threads import serial_blas
from fastladder.gp import Prediction
from fastladder.linalg.structure import as_covariance
from fastladder.validation import Floats, Mask

MAX_ANCHOR_REDSHIFT = 0.1  # a sample needs a supernova at or below it
_LOCAL_REDSHIFT = np.array([REDSHIFT_LIMITS[0]])


class AnchorError(InputError):
    """H0 cannot calibrate these supernovae without a cosmological model."""


def require_nearby_supernova(diagram: HubbleDiagram) -> None:
    """Raise ``AnchorError`` unless a supernova lies at or below ``MAX_ANCHOR_REDSHIFT``."""
    if (min_redshift := diagram.redshift.min()) > MAX_ANCHOR_REDSHIFT:
        raise AnchorError(
            f"These supernovae start at z = {min_redshift:.3g}, so only a cosmological model "
            f"could link them to H0. Add supernovae below z = {MAX_ANCHOR_REDSHIFT}, calibrate by "
            "an absolute magnitude, or assume flat LCDM for that step with "
            'anchor="lcdm" (--anchor lcdm).'
        )


class Anchor(NamedTuple):
    """The curve's residual at z = 0, as ``weights`` times its values at some ``redshifts``.

    ``unexplained_variance`` is the variance of that residual given those values, and
    ``h0_variance`` is the variance of the H0 that replaces it; both are in mag^2.
    """

    redshifts: Floats
    weights: Floats
    unexplained_variance: float
    h0_variance: float

    @classmethod
    def from_diagram(cls, diagram: HubbleDiagram) -> Anchor:
        """Create the anchor of a curve that is defined down to z = 0."""
        return cls(_LOCAL_REDSHIFT, np.ones(1), 0.0, diagram.shared_error**2)

    @classmethod
    def from_bins(
        cls, diagram: HubbleDiagram, cosmology: Cosmology, centres: Floats, binned: Prediction
    ) -> Anchor:
        """Create the anchor of a binned curve, which a ``MarginalProcess`` extends to z = 0."""
        noise = as_covariance(binned.covariance, len(centres))
        sample = HubbleDiagram(centres, cosmology.modulus(centres) + binned.mean, noise)
        process = MarginalProcess(sample, cosmology).with_kernel("rational_quadratic")
        weights = process.compute_weights(sample, _LOCAL_REDSHIFT)[0]
        weights /= weights.sum()  # so that a shift of every modulus cancels exactly
        variance = process.predict(_LOCAL_REDSHIFT).covariance.item()
        unexplained_variance = max(variance - float(weights @ binned.covariance @ weights), 0.0)
        return cls(centres, weights, unexplained_variance, diagram.shared_error**2)

    def subtract(self, values: Floats) -> Floats:
        """Subtract the anchor from the target rows; the last rows are at ``redshifts``."""
        count = len(self.weights)
        return values[:-count] - self.weights @ values[-count:]

    def apply(self, joint: Prediction) -> Prediction:
        """Return the anchored curve, from a ``joint`` prediction at the targets and anchor."""
        covariance = self.subtract(self.subtract(joint.covariance).T)
        return Prediction(
            self.subtract(joint.mean), covariance + self.unexplained_variance + self.h0_variance
        )


_BIN_ERROR_FLOOR = 1e-3  # mag
MAX_TARGET_REDSHIFTS = 5000


class PredictedDistances(NamedTuple):
    """log10 of the comoving distance D_M in Mpc, at each redshift.

    ``extrapolated`` marks redshifts beyond the supernovae, where the curve reverts to Lambda-CDM.
    """

    redshift: Floats
    mean: Floats
    sd: Floats
    covariance: Floats
    extrapolated: Mask


class DistanceCurve:
    """A Gaussian process for the moduli's residuals about their best flat Lambda-CDM.

    Parameters
    ----------
    diagram
        From ``Supernovae.calibrate``.
    kernel
        "rational_quadratic", "matern92" or "squared_exponential".
    method
        "marginal" averages over kernels in ln(1 + z), and needs no bins. "binned" is the paper's:
        the kernel of least divergence from a binned sample. Default: "binned" if the release has
        a published binned sample or ``bins`` or ``parameters`` is set, else "marginal".
    bins
        A number of bins, or their central redshifts. Default: the release's own binned sample if
        there is one, else up to 40 bins that follow the supernovae. A marginal curve uses them
        only to show the data.
    parameters
        A binned curve's ``amplitude`` (mag), ``length`` (bins) and, for the rational quadratic,
        ``alpha``. Default: the values that minimise the divergence from the binned sample.

    Attributes
    ----------
    lcdm
        The ``BestFit`` from which residuals are taken.

    Raises
    ------
    AnchorError
        If H0 is to fix the curve, and no supernova lies at z = 0.1 or below.
    """

    @serial_blas
    def __init__(
        self,
        diagram: HubbleDiagram,
        kernel: str = "rational_quadratic",
        *,
        method: Literal["marginal", "binned"] | None = None,
        bins: int | ArrayLike | None = None,
        parameters: Mapping[str, float] | None = None,
    ) -> None:
        if not isinstance(diagram, HubbleDiagram):
            raise InputError(
                "A distance curve needs calibrated supernovae: call their calibrate()."
            )
        if method is None:
            has_bins = any(option is not None for option in (diagram.binned, bins, parameters))
            method = "binned" if has_bins else "marginal"
        require_choice("method", method, ("marginal", "binned"))
        require_choice("kernel", kernel, KERNELS)
        is_anchored = diagram.calibration is not None and diagram.calibration.anchor == "curve"
        if is_anchored:
            require_nearby_supernova(diagram)
        self.diagram = diagram
        self.method = method
        self.kernel = kernel
        self.lcdm = FlatLCDM(diagram).best_fit()
        if not H0_LIMITS[0] <= self.cosmology.h0 <= H0_LIMITS[1]:
            raise InputError(
                f"The calibrated supernovae imply H0 = {self.cosmology.h0:.3g}. If the table holds "
                "distance moduli instead of magnitudes, calibrate it by H0."
            )
        self._release_binned_diagram = diagram.binned if bins is None else None
        release = self._release_binned_diagram
        self.bins = Bins(release.redshift) if release else choose_bins(diagram.redshift, bins)
        process: MarginalProcess | BinnedProcess
        self._anchor = None
        if method == "marginal":
            process = MarginalProcess(diagram, self.cosmology)
            if is_anchored:
                self._anchor = Anchor.from_diagram(diagram)
        else:
            process = BinnedProcess(diagram, self.cosmology, self.bins, self._binned_residuals)
            if is_anchored:
                centres = self.bins.centres
                self._anchor = Anchor.from_bins(
                    diagram, self.cosmology, centres, self._binned_residuals
                )
        self._process = process.with_kernel(kernel, parameters)

    @serial_blas
    def with_kernel(
        self, kernel: str, parameters: Mapping[str, float] | None = None
    ) -> DistanceCurve:
        """Return the curve of another kernel by the same method, reusing the compressed data."""
        require_choice("kernel", kernel, KERNELS)
        other = copy.copy(self)
        other.kernel = kernel
        other._process = self._process.with_kernel(kernel, parameters)
        return other

    @property
    def cosmology(self) -> Cosmology:
        return self.lcdm.cosmology

    @property
    def local_h0(self) -> tuple[float, float]:
        """The calibration's H0 and error; if it has none, those of the flat Lambda-CDM fit."""
        calibration = self.diagram.calibration
        if calibration and calibration.h0:
            return calibration.h0
        return self.cosmology.h0, self.lcdm.h0_error

    @property
    def release_bins(self) -> bool:
        """Whether the bins are those published with the data release."""
        return self._release_binned_diagram is not None

    @property
    def parameters(self) -> dict[str, float]:
        """The kernel parameters; for a marginal curve, their posterior geometric means."""
        return self._process.parameters

    @property
    def divergence(self) -> float | None:
        """A binned curve's Kullback-Leibler divergence from the binned sample, in bits."""
        return self._process.divergence

    @cached_property
    def _binned_residuals(self) -> Prediction:
        if release := self._release_binned_diagram:
            return Prediction(release.linearise(self.cosmology)[:, 0], release.covariance)
        with serial_blas:
            return self.bins.average(self.diagram, self.diagram.linearise(self.cosmology)[:, 0])

    @property
    def binned(self) -> Prediction:
        """The supernovae's residuals in the bins, on the curve's scale, with their covariance."""
        return Prediction(
            self._binned_residuals.mean + self.anchoring[0], self._binned_residuals.covariance
        )

    @property
    def anchoring(self) -> tuple[float, float]:
        """The shift of the diagram's moduli from anchoring the curve to H0, and its error (mag).

        The error excludes that of H0. Both are 0 if the supernovae were calibrated otherwise.
        """
        if (anchor := self._anchor) is None:
            return 0.0, 0.0
        mean, covariance = self._process.predict(anchor.redshifts)
        variance = float(anchor.weights @ covariance @ anchor.weights) + anchor.unexplained_variance
        return -float(anchor.weights @ mean), math.sqrt(max(variance - anchor.h0_variance, 0.0))

    @serial_blas
    def residuals(self, redshifts: ArrayLike) -> Prediction:
        """Predict the distance modulus minus that of ``cosmology``, in magnitudes."""
        z = as_redshifts(redshifts)
        if len(z) > MAX_TARGET_REDSHIFTS:
            raise InputError(
                f"redshifts has {len(z)} values; the maximum is {MAX_TARGET_REDSHIFTS}."
            )
        if anchor := self._anchor:
            return anchor.apply(self._process.predict(np.r_[z, anchor.redshifts]))
        return self._process.predict(z)

    def predict(self, redshifts: ArrayLike) -> PredictedDistances:
        """Predict log10 D_M (Mpc) at up to 5000 redshifts, without a supernova's scatter."""
        z = as_redshifts(redshifts)
        sample_redshifts = self.diagram.redshift
        residuals = self.residuals(z)
        mean = self.cosmology.log_distance(z) + residuals.mean / 5
        is_extrapolated = (z < sample_redshifts.min()) | (z > sample_redshifts.max())
        return PredictedDistances(
            z, mean, residuals.sd / 5, residuals.covariance / 25, is_extrapolated
        )

    def at_bins(self) -> HubbleDiagram:
        """Return the curve at the bin centres, as data to which a cosmology can be fitted.

        A marginal curve is smooth on the scale of a bin, which makes its covariance singular, so
        each centre gets an independent error of 0.001 mag.
        """
        mean, covariance = self.residuals(self.bins.centres)
        if self.method == "marginal":
            covariance = covariance + _BIN_ERROR_FLOOR**2 * np.eye(len(mean))
        return self._build_binned_diagram(Prediction(mean, covariance))

    def binned_diagram(self) -> HubbleDiagram:
        """Return the binned supernovae on the scale of ``diagram``, as data for a cosmology fit."""
        return self._build_binned_diagram(self._binned_residuals)

    def _build_binned_diagram(self, residuals: Prediction) -> HubbleDiagram:
        z = self.bins.centres
        return HubbleDiagram(
            z,
            self.cosmology.modulus(z) + residuals.mean,
            as_covariance(residuals.covariance, len(z)),
            source=self.diagram.source,
            calibration=self.diagram.calibration,
        )

    @serial_blas
    def compute_sampling_distribution(self, redshifts: ArrayLike) -> Prediction:
        """Return the distribution of the predicted log10 D_M over samples from ``cosmology``.

        The kernel is fixed, and Lambda-CDM is refitted to first order.
        """
        z = as_redshifts(redshifts)
        anchor = self._anchor
        targets = np.r_[z, anchor.redshifts] if anchor else z
        gain = self._process.compute_gain_matrix(targets)
        lcdm_jacobian = self._process.whitened_lcdm_jacobian
        unexplained = self.cosmology.compute_modulus_jacobian(targets) - gain @ lcdm_jacobian
        response = gain + unexplained @ np.linalg.pinv(lcdm_jacobian)
        if anchor:
            h0_response = np.full(len(z), math.sqrt(anchor.h0_variance))
            response = np.column_stack([anchor.subtract(response), h0_response])
        return Prediction(self.cosmology.log_distance(z), response @ response.T / 25)

    def describe(self) -> dict[str, Any]:
        """Return the method, kernel, divergence, bins and anchoring, as JSON values."""
        anchoring = dict(zip(("mean", "sd"), self.anchoring, strict=True))
        return {
            "method": self.method,
            "kernel": self.kernel,
            "parameters": self.parameters,
            "divergence": self.divergence,
            "bins": self.bins.centres.tolist(),
            "anchoring": anchoring if self._anchor else None,
        }

    def __repr__(self) -> str:
        fit = "marginal"
        if self.divergence is not None:
            fit = f"{len(self.bins)} bins, KL = {self.divergence:.3f} bits"
        return f"<DistanceCurve: {len(self.diagram)} supernovae, {self.kernel}, {fit}>"
