"""``Model``, the standardised candle method as a ``Posterior``, and its ``CandleFit``."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fastladder.errors import InputError, require_choice
from fastladder.inference.closed_form import ClosedForm
from fastladder.inference.fit import Fit, SummaryRow
from fastladder.inference.importance import ParameterRoles
from fastladder.inference.optimisation import Laplace
from fastladder.inference.posterior import Changes, Posterior
from fastladder.options.base import get_declarations, merge_options
from fastladder.options.type2 import TERMS, Cuts, Options
from fastladder.type2.assumptions import collect_warnings, describe_assumptions
from fastladder.type2.base_fit import BaseCandleFit
from fastladder.type2.likelihood import Likelihood
from fastladder.type2.parameters import CLASSICAL, COEFFICIENT_ROLES, WIDTH_ROLES, Role
from fastladder.type2.priors import build_prior, compute_initial_estimate, fit_linear_parameters
from fastladder.type2.resolution import resolve_options
from fastladder.type2.sample import Sample, as_names
from fastladder.type2.variant_changes import iterate_cuts, iterate_option_changes
from fastladder.validation import Floats, as_floats, select_by_names
from fastladder_kernels.density import DensityTerm


def build_residual_table(likelihood: Likelihood, theta: Floats) -> pd.DataFrame:
    """Return the table of ``CandleFit.residuals`` at ``theta``, shape (ndim,)."""
    columns = likelihood.columns
    contributions = likelihood.build_design_matrix() * theta
    coefficient_indices = likelihood.get_column_indices(*COEFFICIENT_ROLES)
    standardised = columns.magnitude - contributions[:, coefficient_indices].sum(axis=1)
    alpha, beta, gamma = (likelihood.gather_parameter(role, theta) for role in COEFFICIENT_ROLES)
    variance = (
        columns.variance
        + columns.shared_error**2
        + beta**2 * columns.c_variance
        + gamma**2 * columns.a_variance
    )
    variance += (alpha / (columns.v * math.log(10))) ** 2 * columns.v_variance
    modulus = columns.distance - likelihood.gather_parameter(Role.H0, theta)
    modulus -= likelihood.gather_parameter(Role.MODULUS_BIAS, theta)
    (zero_point,) = theta[likelihood.get_column_indices(Role.ABSOLUTE_MAGNITUDE, Role.INTERCEPT)]
    return likelihood.sample.table[["name", "calibrator", "redshift"]].assign(
        modulus=modulus,
        standardised_magnitude=standardised,
        error=np.sqrt(variance),
        scatter=10 ** likelihood.gather_parameter(Role.SCATTER, theta, default=-np.inf),
        residual=standardised - modulus - zero_point,
        raw=columns.magnitude - modulus,
        **{term: likelihood.sample[term] for term in likelihood.sample.terms},
    )


def summarise_residuals(residuals: pd.DataFrame) -> dict[str, Any]:
    """Return the row count and the scatter of ``residuals``. One row has no standard deviation."""
    has_scatter = len(residuals) > 1
    return {
        "count": len(residuals),
        "mse": float((residuals["residual"] ** 2).mean()),
        "residual_sd": float(residuals["residual"].std()) if has_scatter else None,
        "raw_sd": float(residuals["raw"].std()) if has_scatter else None,
    }


_LINEAR_ROLES = (
    Role.ABSOLUTE_MAGNITUDE,
    Role.INTERCEPT,
    Role.H0,
    Role.MODULUS_BIAS,
    *COEFFICIENT_ROLES,
)
_SCALE_ROLES = (*WIDTH_ROLES, Role.SCATTER, Role.ROLL_OFF)
_MAX_WIDTH_RELATIVE_ERROR = 0.2  # of a population's width, for importance sampling
_MAX_SHARP_ROLL_OFF = 2.0  # magnitudes: a roll-off this wide is affected by its upper bound
_MIN_BOUND_DISTANCE_SD = 5.0  # standard deviations between a normal posterior and any bound
_TITLES = frozendict({TERMS: "extended", CLASSICAL: "classical", (): "no standardisation"})
_CITATION = (
    "An improved standardization framework for Type II-P supernovae using a hierarchical Bayesian "
    "approach (the paper of the Sccala toolkit)"
)


class CandleFit(BaseCandleFit, Fit):
    """A ``Fit`` with the standardisation residual of each supernova.

    Its residuals and chi2 are evaluated at the parameters' medians.
    """

    model: Model

    @cached_property
    def medians(self) -> pd.Series:
        """The medians of the parameters, in the order of theta."""
        return pd.Series({name: self.estimate(name).q50 for name in self.model.names})

    @cached_property
    def _residuals(self) -> pd.DataFrame:
        return self.model.residuals(self.medians.to_numpy())

    def residuals(self) -> pd.DataFrame:
        """Tabulate each supernova's residual, from its observed v, c, a and median coefficients.

        ``residual`` is ``standardised_magnitude`` minus the model. ``error`` includes the
        distance's error but not the intrinsic ``scatter``. ``raw`` is the magnitude minus the
        distance, before any standardisation. The observed v, c and a follow.
        """
        return self._residuals.copy()

    @cached_property
    def chi2(self) -> float:
        """``model.chi2`` at the medians."""
        return self.model.chi2(self.medians.to_numpy())

    @property
    def mse(self) -> float:
        """The mean squared residual over all supernovae, in mag^2."""
        return float((self._residuals["residual"] ** 2).mean())

    def quality(self) -> dict[str, dict[str, Any]]:
        """Return the count and the scatter of the "hubble_flow" and of the "calibrators".

        ``malmquist_bias`` is the approximate bias that an unmodelled magnitude limit would cause:
        the variance after standardisation over the standard deviation before.
        """
        summaries = {
            "calibrators" if calibrator else "hubble_flow": summarise_residuals(rows)
            for calibrator, rows in self._residuals.groupby("calibrator")
        }
        if self.model.form.terms and (flow := summaries.get("hubble_flow")):
            raw_sd, residual_sd = flow["raw_sd"], flow["residual_sd"]
            flow["malmquist_bias"] = residual_sd**2 / raw_sd if residual_sd and raw_sd else None
        return summaries

    @cached_property
    def shaped_by_bounds(self) -> list[str]:
        """The parameters that a bound shapes, except a roll-off at its minimum (a sharp limit)."""
        roll_offs = set(self.model.likelihood.get_parameter_names(Role.ROLL_OFF))
        roll_offs -= set(self.model.options.priors)
        sharp_names = {name for name in roll_offs if self.estimate(name).q84 < _MAX_SHARP_ROLL_OFF}
        return [name for name in super().shaped_by_bounds if name not in sharp_names]

    def statistics(self) -> dict[str, Any]:
        family_statistics = {"mse": self.mse, "chi2": self.chi2, "pivots": self.model.pivots}
        return {**super().statistics(), **family_statistics, **self.quality()}

    def summarise_standardisation(self) -> SummaryRow:
        """Return the Hubble flow's median coefficients, the residual scatters and the MSE."""
        names = [role.value for role in (Role.INTERCEPT, *COEFFICIENT_ROLES)]
        row: SummaryRow = self.medians.filter(names).to_dict()
        quality = self.quality()
        for subsample, column in (("hubble_flow", "flow_sd"), ("calibrators", "calibrator_sd")):
            row[column] = quality.get(subsample, {}).get("residual_sd") or np.nan
        return row | {"mse": self.mse}

    def summarise_variant(self) -> SummaryRow:
        return super().summarise_variant() | self.summarise_standardisation()


def _require_sample(sample: object) -> Sample:
    if not isinstance(sample, Sample):
        raise InputError(f"Model takes a Sample, not {type(sample)}: use Sample.from_table.")
    return sample


class Model(Posterior[CandleFit]):
    """m = M + distance - alpha log10(v / v0) + beta (c - c0) + gamma (a - a0), with scatter.

    With calibrators and a Hubble flow, theta starts with M and 5 log10 H0. With the Hubble flow
    alone it starts with the ``intercept``, M - 5 log10 H0 + 25. In theta, velocities are in
    10,000 km/s. Standardised magnitudes have no other parameters but their hosts' offsets.

    Parameters
    ----------
    options, **changes
        An ``Options``, or any of its fields as keywords: terms, hierarchical, selection, scatter,
        common_error, split, outliers, share_hosts, pivots, depth, roll_off, peculiar_velocity and
        priors.

    Examples
    --------
    >>> import fastladder as fl
    >>> fit = fl.type2.Model(fl.type2.simulate()).fit()
    >>> 60 < fit.h0.q50 < 80
    True
    """

    _fit_type = CandleFit

    def __init__(self, sample: Sample, options: Options | None = None, **changes: Any) -> None:
        self.sample = _require_sample(sample)
        if not isinstance(options, Options | None):
            raise InputError(f"options must be a type2.Options or None; got {options!r}.")
        self.options = (options or Options()).replace(**changes)
        self.form = resolve_options(self.options, sample)
        self.likelihood = Likelihood(sample, self.form)
        self.names = tuple(self.likelihood.roles)
        self.h0_parameter = Role.H0.value if sample.measures_h0 else None
        self.prior = build_prior(self.likelihood, self.options.priors)

    def variant(self, sample: Sample | None = None, **changes: Any) -> Model:
        """Return this model with some options changed, or on another sample.

        Options that ``changes`` does not name are kept. ``priors`` merge by name, and an empty
        mapping clears them. An inherited prior is dropped with its parameter, and an inherited
        ``common_error`` with its method.

        Parameters
        ----------
        sample
            Default: this model's sample.
        **changes
            Any fields of ``Options``, and any cuts of ``Sample.select``.
        """
        cuts = {name: changes.pop(name) for name in get_declarations(Cuts) if name in changes}
        sample = _require_sample(self.sample if sample is None else sample)
        if cuts:
            sample = sample.select(**cuts)
        options = merge_options(self.options, changes)
        return Model(sample, self._restrict_options(options, sample, changes))

    def _restrict_options(self, options: Options, sample: Sample, changes: Changes) -> Options:
        """Remove from ``options`` the entries for methods and parameters that a variant loses."""
        if isinstance(options.common_error, Mapping):
            removed_methods = set(self.sample.methods) - set(sample.methods)
            errors = {
                method: error
                for method, error in options.common_error.items()
                if method not in removed_methods
            }
            options = options.replace(common_error=errors)
        if not self.options.priors:
            return options
        removed_names = (
            set(self.names) - Likelihood(sample, resolve_options(options, sample)).roles.keys()
        )
        if not sample.measures_h0:
            removed_names.add("H0")
        # A prior that ``changes`` gives for a missing parameter stays, and raises an error.
        removed_names -= set(changes.get("priors") or ())
        priors = {
            name: prior for name, prior in options.priors.items() if name not in removed_names
        }
        return options.replace(priors=priors)

    def apply_changes(self, changes: Changes) -> Model:
        for name in changes:
            require_choice(
                "cut or option", name, [*get_declarations(Cuts), *get_declarations(Options)]
            )
        return self.variant(**changes)

    def get_standard_variants(self, without: str | Iterable[str] = ()) -> dict[str, Model]:
        """Build the models of ``type2.standard_variants``, by name."""
        models = {"fiducial": self}
        for name, changes in iterate_option_changes(self.likelihood):
            models[name] = self.variant(**changes)
        for name, cuts in iterate_cuts(self.likelihood, as_names(without)):
            try:
                sample = self.sample.select(**cuts)
            except InputError:
                if "drop" in cuts:
                    raise
                continue  # the calibrators and the Hubble flow have no range in common
            if len(sample) < len(self.sample) and sample.measures_h0 == self.sample.measures_h0:
                models[name] = self.variant(sample)
        return models

    @property
    def data_fingerprint(self) -> str:
        """A digest of the sample, and of the observables that the likelihood treats as data.

        A hierarchical likelihood is a density of the magnitudes and of each term's observable. A
        non-hierarchical one is a density of the magnitudes alone.
        """
        options = self.form
        parts = (self.sample.fingerprint, *(options.terms if options.hierarchical else ()))
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()

    @property
    def row_count(self) -> int:
        return len(self.sample)

    @property
    def pivots(self) -> dict[str, float]:
        """v0 (km/s), c0 and a0, by term."""
        return dict(self.form.pivots)

    def residuals(self, theta: Floats) -> pd.DataFrame:
        """Return the table of ``CandleFit.residuals`` at ``theta``, shape (ndim,)."""
        theta = as_floats("theta", select_by_names("theta", theta, self.names))
        if theta.shape != (self.ndim,):
            raise InputError(f"theta must have shape ({self.ndim},), not {theta.shape}.")
        return build_residual_table(self.likelihood, theta)

    def chi2(self, theta: Floats) -> float:
        """Return the sum of the squared residuals, each over its squared error plus scatter."""
        rows = self.residuals(theta)
        return float((rows["residual"] ** 2 / (rows["error"] ** 2 + rows["scatter"] ** 2)).sum())

    def _build_likelihood_terms(self) -> list[DensityTerm]:
        return self.likelihood.build_terms()

    def _compute_initial_estimate(self) -> Laplace:
        return compute_initial_estimate(self.likelihood, self.prior)

    def closed_form(self) -> ClosedForm | None:
        if not self.sample.standardised:
            return None
        mean, covariance = fit_linear_parameters(self.likelihood, self.prior)
        distance_to_bound = np.minimum(mean - self.prior.lower, self.prior.upper - mean)
        if (distance_to_bound < _MIN_BOUND_DISTANCE_SD * np.sqrt(np.diag(covariance))).any():
            return None
        cholesky_factor = np.linalg.cholesky(covariance).astype(float)
        return ClosedForm.from_normal(self.names, mean, cholesky_factor, self.h0_parameter)

    def _get_importance_roles(self) -> ParameterRoles | None:
        if not self._supports_importance_sampling():
            return None
        return ParameterRoles(
            self.likelihood.get_column_indices(*_LINEAR_ROLES),
            self.likelihood.get_column_indices(*_SCALE_ROLES),
        )

    def _supports_importance_sampling(self) -> bool:
        """Return whether the posterior should be unimodal and free of funnels.

        A fitted proposal needs both. A population that may be very narrow leaves its coefficient
        unconstrained, and a supernova that may be an outlier creates a second mode.
        """
        if self.sample.standardised or self.form.outliers:
            return False
        point, covariance = self.laplace
        is_constrained = np.sqrt(covariance.diagonal()) < _MAX_WIDTH_RELATIVE_ERROR * point
        return bool(is_constrained[self.likelihood.get_column_indices(*WIDTH_ROLES)].all())

    def describe(self) -> dict[str, Any]:
        source = self.sample.source
        priors = {name: repr(prior) for name, prior in self.options.priors.items()}
        data = source.to_dict() | {"sha256": self.sample.fingerprint, "simulated": source.simulated}
        return {
            "options": self.form.to_dict() | {"priors": priors},
            "data": data,
            "roles": {name: role.value for name, role in self.likelihood.roles.items()},
            "assumptions": describe_assumptions(self.sample, self.form),
            "cautions": collect_warnings(self.sample, self.form),
            "cite": [_CITATION, *source.credit],
        }

    @property
    def title(self) -> str:
        """A short description of the model."""
        if self.sample.standardised:
            return "standardised magnitudes"
        options = self.form
        features = {
            _TITLES.get(options.terms, " and ".join(options.terms)): True,
            "hierarchical": options.hierarchical,
            "non-hierarchical": not options.hierarchical,
            "magnitude selection": options.selection,
            "split populations": options.split,
            "outlier mixture": options.outliers,
        }
        return ", ".join(label for label, is_present in features.items() if is_present)

    def __repr__(self) -> str:
        return f"<Model: {len(self.sample)} supernovae, {self.ndim} parameters, {self.title}>"


def require_type2_model(model: object, caller_name: str) -> None:
    """Raise ``InputError``, naming ``caller_name``, unless ``model`` is a Type II-P model."""
    if not isinstance(model, Model):
        model_type = type(model)
        raise InputError(
            f"{caller_name} needs a model of Type II-P supernovae, not a {model_type.__module__}."
            f"{model_type.__name__}."
        )
