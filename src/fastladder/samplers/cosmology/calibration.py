"""A ladder reduced to the likelihood that a cosmological fit needs, for Cobaya and CosmoSIS."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from fastladder.datasets.settings import (
    build_model,
    load_ladder,
    select_supplied,
    split_settings,
)
from fastladder.distances import compute_hubble_free_distance
from fastladder.errors import InputError, format_names, require_choice
from fastladder.ladder.components.expansion import extend_redshift_range, get_flow_redshifts
from fastladder.ladder.data.schema import MagnitudeSystem, Role
from fastladder.ladder.model.fit import list_user_flow_terms
from fastladder.ladder.model.model import Model
from fastladder.ladder.model.structure import Structure
from fastladder.options.base import get_declarations
from fastladder.options.calibration import CalibrationOptions
from fastladder.options.variants import get_setting_declarations
from fastladder.samplers.cosmology.flow_shape import FlowShape, RobustFlow
from fastladder.samplers.cosmology.marginal import (
    DRAWS_PER_RUN,
    Z_SCORE_GRID,
    estimate_log_marginal,
)
from fastladder.validation import Floats

_MAX_SINGLE_DISTANCE_REDSHIFT = 0.3  # of a flow that is compared at a single distance
_MAGNITUDES_PER_LOG_DISTANCE = 5 / math.log(10)
_HERMITE_NODES, _HERMITE_WEIGHTS = special.roots_hermitenorm(16)
_LOG_HERMITE_WEIGHTS = np.log(_HERMITE_WEIGHTS / _HERMITE_WEIGHTS.sum())


class _Quadratic(NamedTuple):
    """A quadratic log-likelihood in the z-score of M_B under the ladder's posterior."""

    value: float
    gradient: float
    precision: float

    def evaluate(self, z_score: Any) -> Any:
        return self.value + z_score * (self.gradient - self.precision * z_score / 2)


class Calibration:
    """A ladder's likelihood of the supernovae's M_B and of the cosmology, all else marginalised.

    For a Gaussian ladder it is exact. For any other it is the sampled posterior of M_B, tails
    included, times a normal distribution of 5 log10 H0 given M_B. A flow with redshifts is
    compared with the theory at each of them, which replaces any ``expansion``.

    Parameters
    ----------
    hubble_flow
        False removes the rows that depend on H0, leaving a likelihood of M_B alone to go with
        another supernova likelihood. That drops their covariance with the calibrators.
    redshift, q0
        One redshift at which to compare the whole flow with the theory, and the deceleration that
        was assumed in reducing it to H0. A ladder with an intercept takes SH0ES's.

    Attributes
    ----------
    mean, sd
        The posterior mean and standard deviation of M_B.
    redshifts
        The redshifts at which the theory's distances are required, in ascending order.
    redshift
        The flow's mean redshift, weighted by each row's effect on H0.
    """

    def __init__(
        self,
        model: Model,
        *,
        hubble_flow: bool = True,
        redshift: float | None = None,
        q0: float | None = None,
        seed: int = 0,
    ) -> None:
        options = CalibrationOptions(hubble_flow=hubble_flow, redshift=redshift, q0=q0, seed=seed)
        hubble_flow, redshift, q0 = options.hubble_flow, options.redshift, options.q0
        _validate_model(model)
        if model.options.expansion:
            model = model.variant(extend_redshift_range(model.input_ladder), expansion=None)
        _validate_flow_options(model, hubble_flow, redshift, q0)
        self.hubble_flow = hubble_flow
        self.redshift = _compute_effective_redshift(model) if redshift is None else redshift
        reduction = model.ladder.reduction
        self._reduction = reduction if q0 is None else reduction._replace(q0=q0)

        model = model if hubble_flow else _remove_hubble_flow(model)
        fit = model.fit(DRAWS_PER_RUN, options.seed)
        mean, covariance = fit.solution.compute_moments(model.names)
        index = model.names.index(model.ladder.get_parameter_name(Role.SUPERNOVA_MAGNITUDE))
        self.mean = float(mean[index])
        self.sd = math.sqrt(covariance[index, index])
        self.redshifts = np.empty(0)
        self._flow_shape: FlowShape | None = None
        self._robust_flow: RobustFlow | None = None
        if hubble_flow:
            h0 = model.names.index(model.h0_parameter)
            self._h0_mean = float(mean[h0])
            self._h0_slope = float(covariance[index, h0] / self.sd)  # per sd of M_B
            self._h0_sd = math.sqrt(covariance[h0, h0] - self._h0_slope**2)  # given M_B
            self._initialise_flow(model, redshift)
        # The log ratio of the density to a normal one; constant beyond ``Z_SCORE_GRID``.
        self._log_density_correction = None
        if fit.sampled or model.structure is Structure.HIERARCHICAL:
            self._log_density_correction = (
                estimate_log_marginal(fit, model.names[index]) + Z_SCORE_GRID**2 / 2
            )

    def _initialise_flow(self, model: Model, redshift: float | None) -> None:
        ladder = model.ladder
        row_redshifts = np.full(len(ladder.y), self.redshift)
        if redshift is None:
            rows, flow_redshifts = get_flow_redshifts(ladder)
            row_redshifts[rows] = flow_redshifts
        self.redshifts, redshift_indices = np.unique(
            row_redshifts[ladder.flow_mask], return_inverse=True
        )
        z = self.redshifts
        # 5 log10 of H0 times the angular-diameter distances that the ladder's rows assume.
        self._assumed_log_distances = self._reduction.compute_modulus(z) - 25 - 10 * np.log10(1 + z)
        is_independent = ladder.covariance.independent_mask[ladder.flow_mask].all()
        if len(z) > 1 and is_independent and model.likelihood.noise.robust[ladder.flow_mask].any():
            self._robust_flow = RobustFlow(model, redshift_indices)
        elif len(z) > 1:
            self._flow_shape = FlowShape(model, z, redshift_indices)

    @classmethod
    def option_names(cls) -> tuple[str, ...]:
        """Return the keys of a configuration file: the data, cuts and all options."""
        return ("data", *get_setting_declarations(), *get_declarations(CalibrationOptions))

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Calibration:
        """Build a calibration from settings named in ``option_names``. None selects the default."""
        for name in options:
            require_choice("option", name, cls.option_names())
        if options.get("data") is None:
            raise InputError("Set 'data' to r16, r22, a ladder.toml, or example (simulated).")
        if split_settings(options).options.get("expansion") is not None:
            raise InputError("The theory code gives the expansion history: remove 'expansion'.")
        model = build_model(options, extend_redshift_range(load_ladder(options)))
        supplied = select_supplied(options, get_declarations(CalibrationOptions))
        return cls(model, **CalibrationOptions.parse(supplied))

    def apparent_h0(self, distance: float) -> float:
        """Return the H0 that the ladder would report, given D_A in Mpc at ``redshift``."""
        luminosity = compute_hubble_free_distance(
            self.redshift, self._reduction.q0, self._reduction.j0
        )
        return luminosity / (1 + self.redshift) ** 2 / distance

    def _compute_apparent_log_h0(self, distance: ArrayLike | None) -> Floats | None:
        """Return the apparent 5 log10 H0 at each redshift, or None for invalid distances."""
        distances = np.asarray(distance, dtype=float)
        is_single_distance = (
            distance is not None
            and distances.ndim == 0
            and self.redshifts[-1] <= _MAX_SINGLE_DISTANCE_REDSHIFT
        )
        if not is_single_distance and distances.shape != self.redshifts.shape:
            raise InputError(
                "With hubble_flow, log_likelihood needs the distance too: D_A at each of the "
                f"{len(self.redshifts)} redshifts."
            )
        if not 0 < distances.min() <= distances.max() < math.inf:
            return None
        if is_single_distance:
            return np.full(len(self.redshifts), 5 * math.log10(self.apparent_h0(float(distances))))
        return self._assumed_log_distances - _MAGNITUDES_PER_LOG_DISTANCE * np.log(distances)

    def _approximate_flow_likelihood(self, apparent: Floats) -> _Quadratic:
        """Return the flow's log-likelihood, or its normal approximation if the flow is robust."""
        value = slope = 0.0
        if self._flow_shape:
            level, value, by_magnitude = self._flow_shape(apparent)
            value += by_magnitude * (self.mean - self._flow_shape.best_fit[0])
            slope = by_magnitude * self.sd
        else:
            level = (
                self._robust_flow.compute_weighted_mean(apparent)
                if self._robust_flow
                else float(apparent[0])
            )
        pull = (level - self._h0_mean) / self._h0_sd
        pull_derivative = self._h0_slope / self._h0_sd
        return _Quadratic(
            value - pull * pull / 2,
            slope + pull * pull_derivative,
            pull_derivative * pull_derivative,
        )

    def _compute_non_gaussian_correction(
        self, z_scores: Any, flow: _Quadratic, apparent: Any
    ) -> Any:
        correction = (
            0.0
            if self._log_density_correction is None
            else np.interp(z_scores, Z_SCORE_GRID, self._log_density_correction)
        )
        if self._robust_flow:
            exact = self._robust_flow.compute_log_likelihood(
                self.mean + self.sd * z_scores, apparent
            )
            correction = correction + exact - flow.evaluate(z_scores)
        return correction

    def log_likelihood(self, magnitude: float | None, distance: ArrayLike | None = None) -> float:
        """Return the log-likelihood, up to a constant.

        Parameters
        ----------
        magnitude
            M_B. None integrates over it.
        distance
            D_A in Mpc at ``redshifts``; required with the Hubble flow. For a flow within z = 0.3,
            one distance at ``redshift`` suffices if the theory has the shape that the ladder
            assumes.
        """
        flow, apparent = _Quadratic(0.0, 0.0, 0.0), None
        if self.hubble_flow:
            if (apparent := self._compute_apparent_log_h0(distance)) is None:
                return -math.inf
            flow = self._approximate_flow_likelihood(apparent)
        normal = _Quadratic(flow.value, flow.gradient, flow.precision + 1)
        if magnitude is None:
            mode = normal.gradient / normal.precision
            value = normal.evaluate(mode)
            if self._log_density_correction is not None:
                z_scores = mode + _HERMITE_NODES / math.sqrt(normal.precision)
                correction = self._compute_non_gaussian_correction(z_scores, flow, apparent)
                value += np.logaddexp.reduce(_LOG_HERMITE_WEIGHTS + correction)
        elif math.isfinite(magnitude):
            z_score = (magnitude - self.mean) / self.sd
            value = normal.evaluate(z_score) + self._compute_non_gaussian_correction(
                z_score, flow, apparent
            )
        else:
            return -math.inf
        return float(value) if math.isfinite(value) else -math.inf


def _validate_model(model: Model) -> None:
    if not isinstance(model, Model):
        raise InputError(
            "Only a ladder's model, fl.Model(ladder), calibrates Type Ia supernovae. "
            f"This is a {type(model).__module__}.{type(model).__name__}."
        )
    ladder = model.ladder
    if ladder.magnitude_system is not MagnitudeSystem.B:
        raise InputError(
            f"This ladder's supernova magnitudes are in the {ladder.magnitude_system} band, so "
            "they do not calibrate the B-band Mb. Use r16 or r22."
        )
    magnitude = ladder.get_parameter_name(Role.SUPERNOVA_MAGNITUDE)
    if magnitude is None:
        raise InputError("The ladder needs the supernovae's absolute magnitude, M_B.")
    constrained_names = {*model.likelihood.priors, *model.likelihood.fixed}
    is_constrained = not constrained_names.isdisjoint({magnitude, ladder.h0_parameter})
    if is_constrained or model.options.h0_prior != "log":
        raise InputError(
            "The priors of M_B and H0 belong to the cosmological fit: remove them from the ladder."
        )


def _validate_flow_options(
    model: Model, hubble_flow: bool, redshift: float | None, q0: float | None
) -> None:
    if hubble_flow and not model.ladder.flow_mask.any():
        raise InputError("The ladder has no Hubble-flow rows: set hubble_flow to false.")
    if not hubble_flow and (terms := list_user_flow_terms(model.likelihood)):
        raise InputError(
            f"The model has {format_names(terms)} on its Hubble flow, so M_B alone does not "
            "calibrate other supernovae. Keep hubble_flow true."
        )
    if (redshift, q0) != (None, None) and (
        get_flow_redshifts(model.ladder)[1] > _MAX_SINGLE_DISTANCE_REDSHIFT
    ).any():
        raise InputError(
            f"redshift and q0 are for a Hubble flow within z = {_MAX_SINGLE_DISTANCE_REDSHIFT}."
        )


def _compute_effective_redshift(model: Model) -> float:
    """Return the mean redshift of the Hubble flow, weighted by each row's effect on H0.

    These weights differ from those of the intercept if the flow is correlated with the calibrators.
    """
    ladder = model.ladder
    rows, redshifts = get_flow_redshifts(ladder)
    if not len(rows) or not model.h0_parameter:
        return ladder.reduction.redshift
    columns = model.layout.ladder_slice
    covariance = model.laplace.covariance[columns, model.names.index(model.h0_parameter)]
    weights = ladder.covariance.solve(model.design[:, columns] @ covariance)
    row_redshifts = np.full(len(ladder.y), ladder.reduction.redshift)
    row_redshifts[rows] = redshifts
    return float(np.average(row_redshifts[ladder.flow_mask], weights=weights[ladder.flow_mask]))


def _remove_hubble_flow(model: Model) -> Model:
    if not model.ladder.flow_mask.any():
        return model
    ladder = model.input_ladder
    return model.variant(ladder.subset(~ladder.flow_mask))
