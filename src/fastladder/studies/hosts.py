"""Host selection and the two-rung ladder, after Desmond et al. and Stiskalek et al. (2025)."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fastladder.datasets.simulated_hosts import HostSample, HostSurvey
from fastladder.distances import SPEED_OF_LIGHT, compute_hubble_free_distance
from fastladder.errors import ConvergenceError, InputError
from fastladder.execution.threads import ProgressCallback, serial_blas
from fastladder.inference.density import LogDensity
from fastladder.inference.optimisation import BfgsOptimiser
from fastladder.ladder.components.velocities import HostVelocities, compute_unit_vectors
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.model.model import Model
from fastladder.ladder.model.parameters import ParameterMap
from fastladder.ladder.model.requirements import get_h0_index
from fastladder.ladder.predictive.estimators.factory import build_estimator
from fastladder.options.limits import MagnitudeLimit, RedshiftLimit, Unlimited, Velocities
from fastladder.provenance import Source
from fastladder.studies.comparison import (
    UNKNOWN_CAUSE,
    Comparison,
    Printed,
    SampledValue,
    compare_value,
    estimate_statistic,
    load_published,
    load_r22,
)
from fastladder.validation import Floats, as_count, as_seed

# With a known dispersion, the value of a redshift limit changes only a constant.
_ASSUMED_LIMITS = {
    "flat": None,
    "volume": Unlimited(),
    "magnitude": MagnitudeLimit(),
    "redshift": RedshiftLimit(cz=15_000),
}
_ANTITHETIC_PAIR_COUNT = 64  # per posterior
_HESSIAN_STEP = 1e-4  # mag
_MAX_SIMULATED_VALUES = 10**7  # mocks times hosts


def _iterate_mock_densities(model: Model, data: Floats, redshifts: Floats) -> Iterator[LogDensity]:
    """Yield each mock's log-likelihood, up to a constant, for a Gaussian model with velocities."""
    likelihood, ladder = model.likelihood, model.ladder
    velocities = HostVelocities(ladder, model.resolved_options.velocities)
    equations = likelihood.equations
    weighted_design = ladder.covariance.solve_sparse(likelihood.system.design)
    information_vectors = equations.information_vector + (data - ladder.y) @ weighted_design
    for information_vector, observed in zip(information_vectors, redshifts, strict=True):
        term = velocities.build_term(velocities.data._replace(observed=observed))
        contribution = replace(likelihood.contribution, terms=(term,))
        parameter_map = ParameterMap(likelihood.parameters, {}, likelihood.selection, contribution)
        yield LogDensity(
            model.ndim,
            parameter_map.transform_terms(
                [equations._replace(information_vector=information_vector).make_term()]
            ),
        )


def _estimate_moments_with_redshifts(
    models: Sequence[Model], data: Floats, redshifts: Floats, generator: np.random.Generator
) -> Floats:
    """Return the posterior mean and sd of 5 log10 H0, shape (2, models, mocks).

    The mean is from importance sampling, since the mode is biased, and the sd from the Hessian. The
    first model has flat priors and the others add only linear terms, so one mode serves them all.
    """
    flat_model = models[0]
    h0_index = get_h0_index(flat_model)
    linear_coefficients = np.array(
        [model.likelihood.parameter_map.log_likelihood_slopes for model in models]
    )
    host_count = len(redshifts[0])
    steps = _HESSIAN_STEP * np.vstack([np.zeros(flat_model.ndim), np.eye(flat_model.ndim)])
    unbounded = np.tile([-np.inf, np.inf], (flat_model.ndim, 1))
    moments = np.empty((2, len(models), len(data)))
    for mock, density in enumerate(_iterate_mock_densities(flat_model, data, redshifts)):
        start = flat_model.laplace.point.copy()
        start[:host_count] += (data[mock] - flat_model.ladder.y)[:host_count]
        mode, converged = BfgsOptimiser(density, unbounded, flat_model.laplace.covariance)(start)
        if not converged:
            raise ConvergenceError(f"The search for the mode of mock {mock} did not converge.")
        gradients = density.evaluate_with_gradient(mode + steps)[1]
        covariance_sqrt = np.linalg.inv(
            np.linalg.cholesky((gradients[0] - gradients[1:]) / _HESSIAN_STEP)
        )
        normals = generator.standard_normal((_ANTITHETIC_PAIR_COUNT, flat_model.ndim))
        whitened = np.vstack([normals, -normals])
        points = (mode + linear_coefficients @ covariance_sqrt.T @ covariance_sqrt)[
            :, None
        ] + whitened @ covariance_sqrt
        log_weights = density.evaluate(points.reshape(-1, flat_model.ndim)).reshape(len(models), -1)
        log_weights += (
            np.vecdot(points, linear_coefficients[:, None]) + np.vecdot(whitened, whitened) / 2
        )
        weights = np.exp(log_weights - log_weights.max(axis=1, keepdims=True))
        moments[0, :, mock] = np.average(points[..., h0_index], axis=1, weights=weights)
        moments[1, :, mock] = np.linalg.norm(covariance_sqrt[:, h0_index])
    return moments


def _estimate_moments_without_redshifts(models: Sequence[Model], data: Floats) -> Floats:
    """Return the closed-form posterior mean and sd of 5 log10 H0, shape (2, models, mocks)."""
    moments = np.empty((2, len(models), len(data)))
    for index, model in enumerate(models):
        name = str(model.h0_parameter)
        moments[0, index] = build_estimator(model, [name])(data).parameters[name]
        moments[1, index] = model.fit().estimate(name).sd
    return moments


@serial_blas
def host_recovery(
    host_limit: Any, *, rungs: int = 2, mocks: int = 2000, seed: int = 0, **survey: Any
) -> pd.DataFrame:
    """Simulate surveys under ``host_limit``, as ``simulate_hosts`` does, and fit each in four ways.

    The rows are "flat" in modulus, the "volume" prior alone, and the "magnitude" and "redshift"
    limits. ``bias`` is the mean error of 5 log10 H0 in magnitudes, with its ``bias_error``, and
    ``coverage`` is the fraction of mocks within one standard deviation of the true value.

    ``rungs=2`` retains the calibrators, and fits the redshifts with normal velocities of the true
    dispersion. ``rungs=3`` uses no host redshifts, and therefore no redshift limit.
    """
    host_survey = HostSurvey(host_limit, **survey)
    if rungs not in (2, 3):
        raise InputError(f"rungs must be 2 or 3, not {rungs!r}.")
    mocks = as_count("mocks", mocks, 2, _MAX_SIMULATED_VALUES // host_survey.hosts)
    generator = np.random.default_rng(as_seed(seed))
    samples, data = host_survey.draw(mocks, generator)
    ladder = host_survey.build_ladder(HostSample(*(field[0] for field in samples)), data[0])
    ladder = replace(ladder, source=Source("simulated hosts", simulated=True))
    assumed_limits: Mapping[str, Any] = _ASSUMED_LIMITS
    if rungs == 2:
        flat_model = Model(ladder.two_rungs(calibrators=True), velocities=host_survey.dispersion)
        models = [flat_model.variant(host_limit=limit) for limit in assumed_limits.values()]
        means, sds = _estimate_moments_with_redshifts(
            models, data[:, ~ladder.flow_mask], samples.cz, generator
        )
    else:
        assumed_limits = {
            name: limit for name, limit in _ASSUMED_LIMITS.items() if name != "redshift"
        }
        models = [Model(ladder, host_limit=limit) for limit in assumed_limits.values()]
        means, sds = _estimate_moments_without_redshifts(models, data)
    errors = means - host_survey.five_log_h0
    columns = {
        "bias": errors.mean(axis=1),
        "bias_error": errors.std(axis=1, ddof=1) / np.sqrt(mocks),
        "coverage": (np.abs(errors) < sds).mean(axis=1),
    }
    return pd.DataFrame(columns, pd.Index(list(assumed_limits), name="fitted"))


_HOSTS_BEYOND_LIMIT = ["n105", "n976"]
_MAGNITUDE_LIMITED_HOST_COUNT = 18  # in the "mixed" model
_QUANTITIES = ("H0", "H0_sd", "sigma_v")
_DRAW_COUNT = 50_000
_MOCK_COUNT = 2000
_REFERENCE_NOTE = "A reference value from a separate implementation, not from a paper."
_SIMULATED_NOTE = f"{_REFERENCE_NOTE} It has as many mocks, and so the same Monte Carlo error."
_SAMPLED_NOTE = f"{_REFERENCE_NOTE} Its Monte Carlo error, from importance sampling, is included."
_MISSING_FIELDS_NOTE = "Needs a three-dimensional map of density and velocity."


def compare_simulations(seed: int = 0) -> Iterator[Comparison]:
    """Yield the bias and coverage of each model, on surveys with a sharp limit."""
    reference = load_published("hosts")["simulated"]
    surveys = {"magnitude": MagnitudeLimit(width=0), "redshift": RedshiftLimit(width=0)}
    for rungs in (2, 3):
        for survey, limit in surveys.items():
            table = host_recovery(limit, rungs=rungs, mocks=_MOCK_COUNT, seed=seed)
            for fitted, values in reference[str(rungs)][survey].items():
                bias, bias_error, coverage = table.loc[fitted, ["bias", "bias_error", "coverage"]]
                coverage_error = math.sqrt(coverage * (1 - coverage) / _MOCK_COUNT)
                computed = {
                    "bias": SampledValue(bias, bias_error),
                    "coverage": SampledValue(coverage, coverage_error),
                }
                for (quantity, sampled), value in zip(computed.items(), values, strict=True):
                    name = f"simulated.{rungs}-rungs.{survey}.fitted-{fitted}.{quantity}"
                    yield compare_value(
                        name, value, sampled, _SIMULATED_NOTE, published_error=sampled.error
                    )


def build_velocity_covariance(ladder: Ladder) -> pd.DataFrame:
    """Return a test covariance: a flow of 200 km/s with a correlation length of 2000 km/s."""
    hosts = ladder.host_redshifts()
    units = compute_unit_vectors(hosts["ra"].to_numpy(), hosts["dec"].to_numpy()).T
    positions = units * SPEED_OF_LIGHT * hosts[["redshift"]].to_numpy()
    separations = np.linalg.norm(positions[:, None] - positions, axis=2)
    matrix = 200**2 * (units @ units.T) * np.exp(-separations / 2000)
    return pd.DataFrame(matrix, hosts.index, hosts.index)


def build_velocity_models(ladder: Ladder) -> dict[str, Velocities]:
    """Return the study's velocity models, by name."""
    return {
        "fixed": Velocities(250),
        "free": Velocities(),
        "corrected": Velocities(corrections=True),
        "student": Velocities(corrections=True, student=4),
        "bulk-flow": Velocities(bulk_flow=True),
        "covariance": Velocities(covariance=build_velocity_covariance(ladder)),
        "three-rungs": Velocities(corrections=True),
    }


def _build_model(ladder: Ladder, velocities: str, limit: str) -> Model:
    magnitude_limited_hosts = ladder.host_redshifts().index[:_MAGNITUDE_LIMITED_HOST_COUNT]
    limits = {
        "flat": None,
        "volume": Unlimited(),
        "magnitude": MagnitudeLimit(),
        "redshift": RedshiftLimit(),
        "both": [MagnitudeLimit(), RedshiftLimit()],
        "mixed": [MagnitudeLimit(hosts=magnitude_limited_hosts), RedshiftLimit()],
    }
    if velocities != "three-rungs":
        ladder = ladder.two_rungs(calibrators=limit in ("magnitude", "both", "mixed"))
    return Model(
        ladder, host_limit=limits[limit], velocities=build_velocity_models(ladder)[velocities]
    )


def _compute_mean(values: Floats, weights: Floats) -> float:
    return float(np.average(values, weights=weights))


def _compute_sd(values: Floats, weights: Floats) -> float:
    return math.sqrt(_compute_mean((values - _compute_mean(values, weights)) ** 2, weights))


def estimate_moments(
    model: Model, flat_dispersion: bool = False, **run_options: Any
) -> list[SampledValue]:
    """Return the mean and sd of H0, and the mean of ``sigma_v`` if it is free.

    ``flat_dispersion`` reweights the draws to a prior flat in ``sigma_v``.
    """
    draws = model.fit(_DRAW_COUNT, **run_options).draws
    weights = draws["sigma_v"] if flat_dispersion else np.ones(len(draws))
    statistics = [(_compute_mean, "H0"), (_compute_sd, "H0"), (_compute_mean, "sigma_v")]
    return [
        estimate_statistic(statistic, draws[name], weights)
        for statistic, name in statistics
        if name in draws
    ]


def _fit_without_velocities(ladder: Ladder) -> dict[str, float]:
    """Return H0, its sd and chi2 by least squares, where each redshift fixes mu + 5 log10 H0."""
    z = ladder.host_redshifts()["redshift"]
    moduli, covariance = Model(ladder).fit().host_distances()
    estimates = (
        25 + 5 * np.log10(compute_hubble_free_distance(z.to_numpy())) - moduli[z.index].to_numpy()
    )
    precision = np.linalg.inv(covariance.loc[z.index, z.index])
    mean = np.average(estimates, weights=precision.sum(axis=0))
    h0 = 10 ** (mean / 5)
    return {
        "H0": h0,
        "H0_sd": h0 * np.log(10) / 5 / np.sqrt(precision.sum()),
        "chi2": (estimates - mean) @ precision @ (estimates - mean),
    }


def _fit_candel_model(ladder: Ladder, limit: str, **run_options: Any) -> list[SampledValue]:
    """Return the moments under a prior flat in H0.

    The magnitude limit uses each host's brightest row, and a prior flat in ``sigma_v``.
    """
    by_magnitude = limit == "magnitude"
    ladder = ladder.two_rungs(calibrators=by_magnitude)
    rows = ladder.rows.assign(y=ladder.y).query("kind == 'supernova'")
    fainter = rows.index.difference(rows.groupby("host")["y"].idxmin())
    ladder = ladder.subset(~ladder.rows.index.isin(fainter))
    model = Model(ladder, host_limit=limit, velocities=Velocities(), h0_prior="linear")
    return estimate_moments(model, flat_dispersion=by_magnitude, **run_options)


def _compare_values(
    name: str,
    values: Sequence[Printed],
    computed: Sequence[SampledValue | float] | None,
    note: str,
    published_errors: Sequence[float] = (0, 0, 0),
    **options: Any,
) -> Iterator[Comparison]:
    """Compare ``values``, which are in the order of ``_QUANTITIES`` and may stop early."""
    for index, value in enumerate(values):
        yield compare_value(
            f"{name}.{_QUANTITIES[index]}",
            value,
            computed[index] if computed else None,
            note,
            published_error=float(published_errors[index]),
            **options,
        )


def _compare_release_fits(ladder: Ladder | None, note: str) -> Iterator[Comparison]:
    for name, entry in load_published("hosts")["release"].items():
        options = {key: value for key, value in entry.items() if key not in _QUANTITIES}
        values = [entry[key] for key in _QUANTITIES if key in entry]
        h0 = Model(ladder, **options).fit().h0 if ladder else None
        yield from _compare_values(f"release.{name}", values, [h0.q50, h0.sd] if h0 else None, note)


def _compare_redshift_fits(
    ladder: Ladder | None, warning: str, **run_options: Any
) -> Iterator[Comparison]:
    reference = load_published("hosts")
    note = f"{_SAMPLED_NOTE} {warning}".strip()
    for velocities, by_limit in reference["velocities"].items():
        for limit, entry in by_limit.items():
            moments = (
                estimate_moments(_build_model(ladder, velocities, limit), **run_options)
                if ladder
                else None
            )
            name = f"velocities.{velocities}.{limit}"
            yield from _compare_values(name, entry["figures"], moments, note, entry["errors"])
    without_velocities: Mapping[str, float] = _fit_without_velocities(ladder) if ladder else {}
    note = f"{_REFERENCE_NOTE} {warning}".strip()
    for name, value in reference["motionless"].items():
        yield compare_value(f"motionless.{name}", value, without_velocities.get(name), note)
    for limit, entry in reference["published"].items():
        yield from _compare_values(
            f"candel.{limit}",
            entry["figures"],
            _fit_candel_model(ladder, limit, **run_options) if ladder else None,
            f"{entry['note']} {warning}".strip(),
            cause=entry.get("cause", UNKNOWN_CAUSE),
            same_setup=entry.get("same_setup", True),
        )


def reproduce(
    seed: int = 0,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
    covariance: Any = None,
) -> list[Comparison]:
    """Return the study's comparisons. ``covariance`` replaces R22's own."""
    ladder, warning = load_r22(covariance)
    within_limit = ladder.select(drop_hosts=_HOSTS_BEYOND_LIMIT) if ladder else None
    fields = load_published("hosts")["fields"]
    return [
        *compare_simulations(seed),
        *_compare_release_fits(ladder, f"{_REFERENCE_NOTE} {warning}".strip()),
        *_compare_redshift_fits(
            within_limit, warning, seed=seed, threads=threads, progress=progress
        ),
        *(
            compare_value(f"{name}.H0", value, None, _MISSING_FIELDS_NOTE)
            for name, value in fields.items()
        ),
    ]
