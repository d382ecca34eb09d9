"""Flat Lambda-CDM without radiation, fitted to supernovae or to lenses."""

import hashlib
import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.polynomial import chebyshev
from numpy.typing import ArrayLike
from scipy import special
lazy from scipy import optimize

from fastladder.cosmography.distances import Cosmology, Distances, Observables
from fastladder.cosmography.hubble_diagram import HubbleDiagram
from fastladder.distances import LOG_H0_PER_MAGNITUDE
from fastladder.errors import InputError
from fastladder.execution.threads import serial_blas
from fastladder.inference.closed_form import ClosedForm
from fastladder.inference.fit import Fit
from fastladder.inference.optimisation import Laplace
from fastladder.inference.posterior import Changes, Posterior
from fastladder.inference.priors import Prior, convert_h0_range
from fastladder.linalg.cholesky import Cholesky
from fastladder.options.base import merge_options
from fastladder.options.cosmography import DEFAULT_H0_RANGE, Options
from fastladder.options.priors import Range
from fastladder.validation import Floats, as_floats, select_by_names
from fastladder_kernels.density import DensityTerm
from fastladder_kernels.maths.distances import make_flat_lcdm_term

_LENS_OMEGA_M_RANGE = Range(0.05, 0.5)
_SUPERNOVA_OMEGA_M_RANGE = Range(0.01, 1.0)
_CHEBYSHEV_NODE_COUNT = 24
_MAX_LEAVE_ONE_OUT_LENSES = 50
_OMEGA_M_CELL_COUNT = 1000


class BestFit(NamedTuple):
    """The minimum of chi^2, with errors from the Hessian there."""

    cosmology: Cosmology
    h0_error: float
    omega_m_error: float
    chi2: float

    def to_dict(self) -> dict[str, Any]:
        return {
            "H0": {"mean": self.cosmology.h0, "sd": self.h0_error},
            "Omega_m": {"mean": self.cosmology.omega_m, "sd": self.omega_m_error},
            "chi2": self.chi2,
        }


class _WhitenedSystem(NamedTuple):
    """chi^2 = chi2_offset + |data - design @ observables|^2, and the covariance's ln det."""

    observables: Observables
    design: Floats
    data: Floats
    chi2_offset: float
    log_determinant: float


def _build_supernova_system(diagram: HubbleDiagram) -> _WhitenedSystem:
    """Compress the supernovae onto the distances at ``_CHEBYSHEV_NODE_COUNT`` redshifts.

    Any cosmology's modulus differs from another's by a smooth function of ln(1 + z). Its values at
    the Chebyshev nodes determine it to 1e-8 mag, so only those distances are computed.
    """
    reference = Cosmology(70.0, 0.3)
    x = np.log1p(diagram.redshift)
    nodes = chebyshev.chebpts1(_CHEBYSHEV_NODE_COUNT)
    node_basis = chebyshev.chebvander(nodes, len(nodes) - 1)
    basis = chebyshev.chebvander(2 * x / x.max() - 1, len(nodes) - 1)
    residuals = diagram.modulus - reference.modulus(diagram.redshift)
    compressed_design, whitened_data, chi2_offset = diagram.compress(basis, residuals[:, None])
    observables = Observables(np.expm1(x.max() * (1 + nodes) / 2))
    design = 5 * compressed_design @ np.linalg.inv(node_basis)
    log_distances = reference.predict_observables(observables)
    data = whitened_data[:, 0] + design @ log_distances
    return _WhitenedSystem(observables, design, data, chi2_offset.item(), diagram.log_determinant)


def _build_lens_system(distances: Distances) -> _WhitenedSystem:
    if distances.kind == "bao":
        raise InputError("BAO distances have no H0 without a sound horizon. Fit lenses instead.")
    noise = Cholesky(distances.covariance)
    design = noise.whiten(np.eye(len(distances)))
    data = noise.whiten(distances.mean)
    return _WhitenedSystem(distances.observables, design, data, 0.0, noise.log_determinant)


def _make_cosmology(theta: ArrayLike) -> Cosmology:
    point = as_floats("theta", select_by_names("theta", theta, FlatLCDM.names))
    if point.shape != (2,) or not (abs(point[0]) < 100 and 0 <= point[1] <= 1):
        raise InputError(f"theta must be 5 log10 H0 and an Omega_m from 0 to 1, not {theta!r}.")
    return Cosmology(10 ** (point[0] / 5), point[1])


class FlatLCDM(Posterior[Fit]):
    """The posterior of ``5logH0`` and ``Omega_m``, under priors flat in H0 and in Omega_m.

    Parameters
    ----------
    data
        Calibrated supernovae, or one kind of lens distance.
    h0
        The range of H0. Default: 10 to 400 km/s/Mpc.
    omega_m
        The range of Omega_m. Default: 0.01 to 1 for supernovae; 0.05 to 0.5 for lenses, where the
        range affects H0.
    """

    names = ("5logH0", "Omega_m")
    h0_parameter = "5logH0"
    _fit_type = Fit

    @serial_blas
    def __init__(
        self,
        data: HubbleDiagram | Distances,
        *,
        h0: Range = DEFAULT_H0_RANGE,
        omega_m: Range | None = None,
    ) -> None:
        self.options = Options(h0=h0, omega_m=omega_m)
        if isinstance(data, HubbleDiagram):
            self._system = _build_supernova_system(data)
            omega_m_range = self.options.omega_m or _SUPERNOVA_OMEGA_M_RANGE
        elif isinstance(data, Distances):
            self._system = _build_lens_system(data)
            omega_m_range = self.options.omega_m or _LENS_OMEGA_M_RANGE
        else:
            raise InputError(
                "data must be supernovae.calibrate(...), lenses.time_delay or lenses.lens, not "
                f"{type(data).__name__}."
            )
        self.data = data
        self._ranges = {"H0": self.options.h0, "Omega_m": omega_m_range}
        self.prior = Prior.from_priors([convert_h0_range(self.options.h0), omega_m_range])
        self.prior.log_density_slope[0] = LOG_H0_PER_MAGNITUDE
        self._h0_jacobian = -self._system.design.sum(axis=1) / 5

    def variant(self, data: HubbleDiagram | Distances | None = None, **changes: Any) -> FlatLCDM:
        """Return this model with other ``data``, ``h0`` or ``omega_m``, keeping the rest."""
        options = merge_options(self.options, changes)
        return FlatLCDM(self.data if data is None else data, h0=options.h0, omega_m=options.omega_m)

    def get_standard_variants(self) -> dict[str, Changes]:
        """Return the other default range of Omega_m and, for few lenses, each leave-one-out."""
        variants: dict[str, Changes] = {
            f"Omega_m from {limits.low:g} to {limits.high:g}": {"omega_m": limits}
            for limits in (_LENS_OMEGA_M_RANGE, _SUPERNOVA_OMEGA_M_RANGE)
            if limits != self._ranges["Omega_m"]
        }
        data = self.data
        if isinstance(data, Distances) and 1 < len(data) <= _MAX_LEAVE_ONE_OUT_LENSES:
            names = data.rows["name"].to_numpy()
            variants |= {f"without {name}": {"data": data.subset(names != name)} for name in names}
        return variants

    @property
    def data_fingerprint(self) -> str:
        """A digest of the kind of data, their redshifts and their values, in any row order."""
        data = self.data
        if isinstance(data, HubbleDiagram):
            kind, rows = "supernovae", np.c_[data.redshift, data.modulus]
        else:
            kind, rows = data.kind, np.c_[data.rows.filter(like="redshift"), data.mean]
        sorted_rows = rows[np.lexsort(rows.T)].astype(float)
        return hashlib.sha256(kind.encode() + sorted_rows.tobytes()).hexdigest()

    @property
    def row_count(self) -> int:
        return len(self.data)

    @serial_blas
    def chi2(self, theta: ArrayLike) -> float:
        """Return the chi^2 at ``theta`` = (5 log10 H0, Omega_m), with the full covariance."""
        cosmology = _make_cosmology(theta)
        system = self._system
        whitened_residuals = system.data - system.design @ cosmology.predict_observables(
            system.observables
        )
        return float(system.chi2_offset + whitened_residuals @ whitened_residuals)

    def residuals(self, theta: ArrayLike) -> pd.DataFrame:
        """Tabulate a row per supernova, in magnitudes of modulus, or per lens, in log10 Mpc.

        ``residual`` is ``observed`` minus ``predicted``. ``sigma`` is the square root of the
        covariance's diagonal, so for supernovae it includes the calibration's error.
        """
        cosmology = _make_cosmology(theta)
        data = self.data
        if isinstance(data, HubbleDiagram):
            rows = pd.DataFrame({"redshift": data.redshift, "observed": data.modulus})
            predicted = cosmology.modulus(data.redshift)
        else:
            rows = data.rows.assign(observed=data.mean)
            predicted = cosmology.predict_observables(data.observables)
        residual = rows["observed"] - predicted
        return rows.assign(predicted=predicted, residual=residual, sigma=data.sd)

    def _build_likelihood_terms(self) -> list[DensityTerm]:
        observables, design, data, chi2_offset, log_determinant = self._system
        constant = -(chi2_offset + log_determinant + len(self.data) * math.log(2 * math.pi)) / 2
        data = data - design @ observables.offsets
        return [
            make_flat_lcdm_term(constant, observables.quadrature, observables.pairs, design, data)
        ]

    def _compute_chi2_profile(self, omega_m: ArrayLike) -> tuple[Floats, Floats]:
        """Return the optimal 5 log10 H0 and the chi^2 there, for each value of ``omega_m``."""
        system = self._system
        jacobian = self._h0_jacobian
        residuals = (
            system.data - system.observables.evaluate_flat_lcdm(omega_m)[0] @ system.design.T
        )
        best_log_h0 = residuals @ jacobian / (jacobian @ jacobian)
        return best_log_h0, system.chi2_offset + (
            (residuals - np.outer(best_log_h0, jacobian)) ** 2
        ).sum(axis=1)

    @cached_property
    def _least_squares(self) -> tuple[Laplace, float]:
        low, high = self.bounds[1]
        omega_m = optimize.minimize_scalar(
            lambda value: self._compute_chi2_profile(value)[1][0],
            bounds=(low, high),
            options={"xatol": 1e-8},
        ).x
        best_log_h0, chi2 = self._compute_chi2_profile(omega_m)
        omega_m_jacobian = (
            self._system.design @ self._system.observables.evaluate_flat_lcdm(omega_m)[1][0]
        )
        jacobian = np.array([self._h0_jacobian, omega_m_jacobian])
        # The range of Omega_m bounds its error where the data do not.
        precision = jacobian @ jacobian.T + np.diag([0, 1 / (high - low) ** 2])
        return Laplace(np.r_[best_log_h0, omega_m], np.linalg.inv(precision)), float(chi2[0])

    def _compute_initial_estimate(self) -> Laplace:
        return self._least_squares[0]

    @serial_blas
    def best_fit(self) -> BestFit:
        """Return the least-squares H0 (km/s/Mpc) and Omega_m, their errors and the chi^2."""
        (point, covariance), chi2 = self._least_squares
        h0 = 10 ** (point[0] / 5)
        errors = np.sqrt(covariance.diagonal())
        cosmology = Cosmology(float(h0), float(point[1]))
        return BestFit(
            cosmology, float(h0 * LOG_H0_PER_MAGNITUDE * errors[0]), errors[1].item(), chi2
        )

    @serial_blas
    def closed_form(self) -> ClosedForm | None:
        """Return the posterior as a mixture over a grid in Omega_m, or None if ``h0`` cuts it.

        At fixed Omega_m, 5 log10 H0 is exactly normal.
        """
        point, covariance = self._compute_initial_estimate()
        lower, upper = self.bounds[0]
        half_width = 20 * math.sqrt(covariance[1, 1])
        span = np.clip([point[1] - half_width, point[1] + half_width], *self.bounds[1])
        edges, width = np.linspace(span[0], span[1], _OMEGA_M_CELL_COUNT + 1, retstep=True)
        omega_m = edges[1:] - width / 2
        sd = (self._h0_jacobian @ self._h0_jacobian) ** -0.5
        best_log_h0, chi2 = self._compute_chi2_profile(omega_m)
        means = (
            best_log_h0 + LOG_H0_PER_MAGNITUDE * sd**2
        )  # shifted by the prior's log-density slope
        weights = special.softmax(LOG_H0_PER_MAGNITUDE * best_log_h0 - chi2 / 2)
        if weights @ special.ndtr(np.maximum(lower - means, means - upper) / sd) > 1e-7:
            return None
        covariance_sqrt = np.diag([sd, width / math.sqrt(12)])
        return ClosedForm.from_normal(
            self.names, np.c_[means, omega_m], covariance_sqrt, self.h0_parameter, weights
        )

    def describe(self) -> dict[str, Any]:
        options = {name: [limits.low, limits.high] for name, limits in self._ranges.items()}
        return {"options": options, "data": self.data.source.to_dict()}

    def __repr__(self) -> str:
        return f"<FlatLCDM: {self.data!r}>"
