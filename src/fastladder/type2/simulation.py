"""Simulated Type II-P samples, and tests of parameter recovery and interval coverage on them."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from fastladder.errors import InputError
from fastladder.execution.threads import ProgressCallback, report_progress
from fastladder.options.type2 import PECULIAR_VELOCITY, TERMS
from fastladder.provenance import Source
from fastladder.type2.model import Model
from fastladder.type2.parameters import Role
from fastladder.type2.sample import Sample, compute_hubble_free_modulus, compute_modulus_error
from fastladder.type2.tables import COVARIANCE_COLUMN, MAX_SUPERNOVAE
from fastladder.validation import Floats, as_count, as_seed
from fastladder_kernels.maths.random import Purpose
from fastladder_kernels.maths.streams import generate_normals

_MAX_BATCHES = 200
_CALIBRATOR_REDSHIFT_RANGE = (0.001, 0.005)


@dataclass(frozen=True)
class Survey:
    """The true parameters of a simulated sample, and its observational errors and limit.

    ``velocity`` (km/s), ``colour`` and ``ae`` are each the population's mean, its standard
    deviation and the error of a measurement. The means are the pivots. Redshifts are triangular,
    peaking at the maximum. A supernova is detected with probability Phi((depth - m) / roll_off).
    """

    h0: float = 70.0
    intercept: float = -1.6
    alpha: float = 3.4
    beta: float = 1.8
    gamma: float = -1.5
    scatter: float = 0.25
    velocity: tuple[float, float, float] = (7100.0, 725.0, 250.0)
    colour: tuple[float, float, float] = (0.5, 0.06, 0.05)
    ae: tuple[float, float, float] = (0.31, 0.13, 0.013)
    redshifts: tuple[float, float] = (0.01, 0.1)
    magnitude_error: float = 0.05
    redshift_error: float = 1e-4
    modulus_error: float = 0.05
    depth: float = 21.0
    roll_off: float = 0.5

    def __post_init__(self) -> None:
        if not 0 < self.redshifts[0] < self.redshifts[1]:
            raise InputError(f"redshifts must be positive and increasing, not {self.redshifts}.")
        if not (self.h0 > 0 and self.roll_off > 0 and self.scatter >= 0):
            raise InputError("h0 and roll_off must be positive, and scatter not negative.")

    @property
    def absolute_magnitude(self) -> float:
        return self.intercept + 5 * math.log10(self.h0) - 25

    @property
    def pivots(self) -> dict[str, float]:
        return {term: getattr(self, term)[0] for term in TERMS}

    @property
    def truth(self) -> dict[str, float]:
        names = ("intercept", "alpha", "beta", "gamma", "scatter")
        return {"H0": self.h0, "M": self.absolute_magnitude} | {k: getattr(self, k) for k in names}


def _simulate_measurements(survey: Survey, distance: Floats, noise: Floats) -> pd.DataFrame:
    """Simulate supernovae at true moduli ``distance``, from standard normal ``noise`` (8+, n)."""
    columns: dict[str, Any] = {COVARIANCE_COLUMN: 0.0, "magnitude_error": survey.magnitude_error}
    true = {}
    intrinsic, measurement, (scatter, photometric) = noise[:3], noise[3:6], noise[6:8]
    for k, term in enumerate(TERMS):
        mean, width, error = getattr(survey, term)
        value = mean + width * intrinsic[k]
        true[term] = value if term == "colour" else abs(value)
        columns |= {term: true[term] + error * measurement[k], f"{term}_error": error}
    pivots = survey.pivots
    magnitude = distance + survey.absolute_magnitude + survey.scatter * scatter
    magnitude -= survey.alpha * np.log10(true["velocity"] / pivots["velocity"])
    magnitude += survey.beta * (true["colour"] - pivots["colour"])
    magnitude += survey.gamma * (true["ae"] - pivots["ae"])
    return pd.DataFrame({"magnitude": magnitude + survey.magnitude_error * photometric, **columns})


def _compute_true_modulus(survey: Survey, redshift: Floats) -> Floats:
    return compute_hubble_free_modulus(redshift) - 5 * math.log10(survey.h0) + 25


def _simulate_hubble_flow(survey: Survey, count: int, seed: int, index: int) -> pd.DataFrame:
    """Simulate batches of supernovae until ``count`` pass the survey's magnitude limit."""
    min_redshift, max_redshift = survey.redshifts
    batches: list[pd.DataFrame] = []
    for batch in range(_MAX_BATCHES):
        noise = generate_normals(
            (seed, Purpose.TYPE2_FLOW.value + batch, index), 11, 2 * count + 100
        )
        redshift_noise, velocity_noise, detection_noise = noise[8:]
        redshift = min_redshift + (max_redshift - min_redshift) * np.sqrt(
            special.ndtr(redshift_noise)
        )
        errors = np.full_like(redshift, survey.redshift_error)
        displacement = compute_modulus_error(redshift, errors, PECULIAR_VELOCITY) * velocity_noise
        table = _simulate_measurements(
            survey, _compute_true_modulus(survey, redshift) + displacement, noise
        )
        table = table.assign(redshift=redshift, redshift_error=errors)
        batches.append(table[table["magnitude"] + survey.roll_off * detection_noise < survey.depth])
        if sum(map(len, batches)) >= count:
            return pd.concat(batches)[:count].assign(depth=survey.depth, roll_off=survey.roll_off)
    raise InputError(f"A depth of {survey.depth} detects too few supernovae at these redshifts.")


def simulate(
    hubble_flow: int = 250,
    calibrators: int = 25,
    *,
    survey: Survey | None = None,
    seed: int = 0,
    index: int = 0,
) -> Sample:
    """Simulate a sample with exactly the noise that the hierarchical model assumes.

    ``hubble_flow`` and ``calibrators`` are the numbers of supernovae. ``index`` numbers the
    independent realisations of one seed.
    """
    survey = survey or Survey()
    seed = as_seed(seed)
    index = as_count("index", index, 0)
    hubble_flow = as_count("hubble_flow", hubble_flow, 0, MAX_SUPERNOVAE)
    calibrators = as_count("calibrators", calibrators, 0, MAX_SUPERNOVAE)
    noise = generate_normals((seed, Purpose.TYPE2_CALIBRATORS.value, index), 10, calibrators)
    redshift_noise, modulus_noise = noise[8:]
    modulus = _compute_true_modulus(
        survey, np.interp(special.ndtr(redshift_noise), (0, 1), _CALIBRATOR_REDSHIFT_RANGE)
    )
    calibrator_table = _simulate_measurements(survey, modulus, noise).assign(
        modulus=modulus + survey.modulus_error * modulus_noise, modulus_error=survey.modulus_error
    )
    table = pd.concat(
        [_simulate_hubble_flow(survey, hubble_flow, seed, index), calibrator_table],
        ignore_index=True,
    )
    table["name"] = [f"simulated-{row + 1}" for row in table.index]
    options = {"hubble_flow": hubble_flow, "calibrators": calibrators, "survey": asdict(survey)}
    source = Source("simulated", options, history={"seed": seed, "index": index})
    return Sample(Sample.from_table(table.assign(simulated=True)).table, source, survey.truth)


def recovery_test(
    realisations: int = 24,
    hubble_flow: int = 250,
    calibrators: int = 0,
    *,
    survey: Survey | None = None,
    seed: int = 0,
    progress: ProgressCallback | None = None,
) -> pd.DataFrame:
    """Fit simulated samples with and without the hierarchy, and compare with the truth.

    Each estimate is the posterior's mode, with the pivots at their true values.

    Returns
    -------
    A row per model and parameter: the ``truth``, the estimates' ``mean`` and ``scatter``, and the
    ``pull``, which is the bias in standard errors of the mean.
    """
    survey = survey or Survey()
    realisations = as_count("realisations", realisations, 2, 10**6)
    estimates = []
    for index in report_progress(range(realisations), "Fitting simulations", progress):
        sample = simulate(hubble_flow, calibrators, survey=survey, seed=seed, index=index)
        for label, hierarchical in (("non-hierarchical", False), ("hierarchical", True)):
            model = Model(sample, hierarchical=hierarchical, scatter="shared", pivots=survey.pivots)
            mode = model.reported(model.laplace.point)
            mode["scatter"] = 10 ** mode[Role.SCATTER.value]
            estimates += [(label, name, float(mode[name])) for name in survey.truth if name in mode]
    table = pd.DataFrame(estimates, columns=["model", "parameter", "value"])
    result = table.groupby(["model", "parameter"], sort=False)["value"].agg(
        mean="mean", scatter="std"
    )
    result.insert(0, "truth", result.index.get_level_values("parameter").map(survey.truth))
    bias = result["mean"] - result["truth"]
    return result.assign(pull=bias / result["scatter"] * math.sqrt(realisations))


_COVERAGE_DRAW_COUNT = 2000


def _compute_coverage_probability(
    survey: Survey,
    hubble_flow: int,
    calibrators: int,
    seed: int,
    index: int,
    options: dict[str, Any],
) -> float:
    """Return the probability that the 68% interval of H0 covers the truth, in one realisation.

    The probability is over the mean of the calibrators' intrinsic scatter, with all other noise
    fixed. That mean is normal, is independent of the rest, and only shifts 5 log10 H0.
    """
    sample = simulate(hubble_flow, calibrators, survey=survey, seed=seed, index=index)
    without_scatter = simulate(
        0, calibrators, survey=replace(survey, scatter=0), seed=seed, index=index
    )
    mean_scatter = np.mean(sample.magnitude[sample.calibrator] - without_scatter.magnitude)
    h0 = Model(sample, **options).fit(_COVERAGE_DRAW_COUNT, seed, threads=1).h0
    interval = 5 * np.log10(np.array([h0.q16, h0.q84]) / survey.h0) - mean_scatter
    return float(np.ptp(special.ndtr(interval * math.sqrt(calibrators) / survey.scatter)))


def coverage_test(
    calibrators: Iterable[int] = (1, 2, 3, 5, 10),
    realisations: int = 100,
    hubble_flow: int = 50,
    *,
    survey: Survey | None = None,
    seed: int = 0,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Measure the ``coverage`` of H0's 68% interval and its ``error``, by calibrator count.

    ``options`` are passed to ``Model``. Each realisation gives a coverage probability instead of
    a binary outcome, so several times fewer realisations are needed.
    """
    survey = survey or Survey()
    if not survey.scatter:
        raise InputError("The coverage test needs a survey with some intrinsic scatter.")
    realisations = as_count("realisations", realisations, 2, 10**6)
    hubble_flow = as_count("hubble_flow", hubble_flow, 1)
    counts = [as_count("calibrators", count, 1) for count in calibrators]
    cases = [(count, index) for count in counts for index in range(realisations)]
    probabilities = [
        _compute_coverage_probability(survey, hubble_flow, count, seed, index, options)
        for count, index in report_progress(cases, "Fitting simulations", progress)
    ]
    by_count = pd.Series(probabilities).groupby(np.repeat(counts, realisations), sort=False)
    return by_count.agg(coverage="mean", error="sem").rename_axis("calibrators")
