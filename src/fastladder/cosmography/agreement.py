"""The full, amplitude and shape tests of measured distances, and their calibration on mocks."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, special

from fastladder.cosmography.curve import DistanceCurve
from fastladder.cosmography.distances import LN10, Distances
from fastladder.errors import InputError
from fastladder.execution.threads import ProgressCallback, WorkerPool, serial_blas
from fastladder.gp import Prediction
from fastladder.linalg.cholesky import Cholesky
from fastladder.validation import Floats, as_count, as_seed
from fastladder_kernels.density import pad_array
from fastladder_kernels.maths.random import Purpose
from fastladder_kernels.simulation import agreement as compiled

TEST_NAMES = ("full", "amplitude", "plain_amplitude", "shape")
COMPILED_TEST_NAMES = ("full", "plain_amplitude", "shape")
PLANCK_SOUND_HORIZON = (147.09, 0.26)  # Mpc; Planck 2018


class ChiSquare(NamedTuple):
    """A chi-square statistic and its degrees of freedom."""

    chi2: float
    dof: int

    @property
    def agreement(self) -> float:
        """The probability of a larger chi^2. A value very near 1 indicates overestimated errors."""
        return float(special.chdtrc(self.dof, self.chi2))

    @property
    def tension(self) -> float:
        """The normal deviate, in sigma, whose two-sided tail probability is ``agreement``."""
        if self.agreement > 1e-300:
            return abs(float(special.ndtri(self.agreement / 2)))
        # The probability underflows, so take its logarithm from the tail's leading terms.
        a, x = self.dof / 2, self.chi2 / 2
        log_probability = a * math.log(x) - x - math.lgamma(a) - math.log(x + 1 - a)
        return -float(special.ndtri_exp(log_probability - math.log(2)))


class SoundHorizon(NamedTuple):
    """r_d and its error, in Mpc."""

    mean: float
    sd: float

    def tension(self, other: tuple[float, float] = PLANCK_SOUND_HORIZON) -> float:
        """Return the difference from ``other`` (value and error, Mpc), in combined sigma."""
        return abs(self.mean - other[0]) / math.hypot(self.sd, other[1])


def unpack_chi_squares(values: Floats) -> dict[str, Floats]:
    """Map the kernel's output, shape (..., 3), to the chi-square of each of ``TEST_NAMES``."""
    chi2 = dict(zip(COMPILED_TEST_NAMES, values.T, strict=True))
    # The weighted mean is independent of the differences from it, so the chi-squares add.
    chi2["amplitude"] = np.maximum(chi2["full"] - chi2["shape"], 0)
    return chi2


def compute_chi_squares(differences: Floats, covariance: Floats) -> dict[str, ChiSquare]:
    """Test ``differences`` (n,) against zero, by test name. The shape test needs n > 1."""
    values = np.empty(len(COMPILED_TEST_NAMES))
    count = len(differences)
    compiled.compute_chi_squares(np.array(differences), pad_array(covariance), values)
    chi2 = unpack_chi_squares(values)
    tests = zip(TEST_NAMES, (count, 1, 1, count - 1), strict=True)
    return {name: ChiSquare(float(chi2[name]), dof) for name, dof in tests if dof}


@serial_blas
def compute_weighted_mean(values: Prediction) -> tuple[float, float]:
    """Return the generalised least-squares mean and its standard error."""
    weights = Cholesky(values.covariance).solve(np.ones(len(values.mean)))
    return float(weights @ values.mean / weights.sum()), 1 / math.sqrt(weights.sum())


def compute_unweighted_mean(values: Prediction) -> tuple[float, float]:
    """Return the unweighted mean and its standard error."""
    return float(values.mean.mean()), math.sqrt(values.covariance.mean())


def _summarise_mean(values: Prediction) -> dict[str, float]:
    return dict(zip(("mean", "sd"), compute_unweighted_mean(values), strict=True))


class Agreement:
    """Measured distances compared with those that a ``DistanceCurve`` predicts.

    Distances that need the curve beyond the supernovae are flagged, and excluded from the tests
    unless ``extrapolate`` is set: there the prediction reverts to Lambda-CDM.

    Attributes
    ----------
    distances
        All input distances, tested or not.
    measured, predicted
        The tested distances. For BAO the prediction is D_M in Mpc, and the measurement D_M / r_d.
    table
        A DataFrame of every distance, tested or not, in log10.
    tests
        A ``ChiSquare`` for "full", "amplitude", "plain_amplitude" and, given two distances,
        "shape". The amplitude is the mean difference, weighted by the inverse covariance; the plain
        one, the paper's, is unweighted. BAO has only the shape test, which is the test of ratios.
    """

    @serial_blas
    def __init__(
        self, curve: DistanceCurve, distances: Distances, *, extrapolate: bool = False
    ) -> None:
        if not isinstance(distances, Distances):
            raise InputError(
                "distances must be lenses.time_delay, lenses.lens or BAO distances, not "
                f"{type(distances).__name__}."
            )
        observables = distances.observables
        comoving = curve.predict(observables.redshifts)
        predicted = observables.propagate(Prediction(comoving.mean, comoving.covariance))
        is_extrapolated = comoving.extrapolated.reshape(-1, len(distances)).any(axis=0)
        is_tested = np.asarray(~is_extrapolated | extrapolate)
        if len(undefined := distances.rows["name"][is_tested & np.isnan(predicted.mean)]):
            raise InputError(
                f"The supernovae do not put the source of {undefined.iloc[0]} behind its lens, so "
                "they predict no time-delay distance. Remove that lens."
            )
        self.curve = curve
        self.kind = distances.kind
        self.distances = distances
        self.measured = distances.subset(is_tested)
        self.predicted = Prediction(
            predicted.mean[is_tested], predicted.covariance[is_tested][:, is_tested]
        )
        self.table: pd.DataFrame = distances.rows.assign(
            measured=distances.mean,
            measured_sd=distances.sd,
            predicted=predicted.mean,
            predicted_sd=predicted.sd,
            extrapolated=is_extrapolated,
            tested=is_tested,
        )
        self.tests = compute_chi_squares(*self.differences) if is_tested.any() else {}
        if self.kind == "bao":
            self.tests = {name: test for name, test in self.tests.items() if name == "shape"}
            horizons = 10 ** (predicted.mean - distances.mean)
            errors = horizons * LN10 * np.hypot(distances.sd, predicted.sd)
            self.table = self.table.assign(sound_horizon=horizons, sound_horizon_sd=errors)

    @property
    def differences(self) -> Prediction:
        """Measured minus predicted, with the sum of the covariances."""
        measured, predicted = self.measured, self.predicted
        return Prediction(
            measured.mean - predicted.mean, measured.covariance + predicted.covariance
        )

    @property
    def redshift_dependence(self) -> ChiSquare | None:
        """The test of the measurements alone against a constant; None with fewer than two."""
        if len(self.measured) < 2:
            return None
        return compute_chi_squares(self.measured.mean, self.measured.covariance)["shape"]

    @cached_property
    def sound_horizon(self) -> SoundHorizon | None:
        """The r_d that minimises the chi^2 of BAO distances; None for lenses."""
        if self.kind != "bao" or not len(self.measured):
            return None
        offset, error = compute_weighted_mean(self.differences)
        return SoundHorizon(10**-offset, 10**-offset * LN10 * error)

    @cached_property
    def amplitudes(self) -> dict[str, tuple[float, float]]:
        """The mean of ln(measured / predicted) and its error, by test name; empty for BAO."""
        estimators = {
            "amplitude": compute_weighted_mean,
            "plain_amplitude": compute_unweighted_mean,
        }
        estimates = {
            name: mean(self.differences) for name, mean in estimators.items() if name in self.tests
        }
        return {name: (LN10 * mean, LN10 * sd) for name, (mean, sd) in estimates.items()}

    @cached_property
    def trend(self) -> tuple[float, float] | None:
        """The slope of ln(measured / predicted) in redshift, and its error; None at one z."""
        z = self.measured.rows["redshift"].to_numpy()
        if len(set(z)) < 2:
            return None
        differences, covariance = self.differences
        with serial_blas:
            whitened = Cholesky(covariance).whiten(np.c_[np.ones(len(z)), z, differences])
        weights = LN10 * np.linalg.pinv(whitened[:, :2])[1]
        return float(weights @ whitened[:, 2]), float(np.linalg.norm(weights))

    def ratios(self) -> pd.DataFrame:
        """Tabulate log10 of each tested distance over that at the lowest redshift, with errors."""
        rows = self.measured.rows
        contrast = np.eye(len(rows))
        contrast[:, rows["redshift"].argmin()] -= 1
        for name, distribution in (("measured", self.measured), ("predicted", self.predicted)):
            ratios = Prediction(
                contrast @ distribution.mean, contrast @ distribution.covariance @ contrast.T
            )
            rows = rows.assign(**{name: ratios.mean, f"{name}_sd": ratios.sd})
        return rows

    def to_dict(self) -> dict[str, Any]:
        """Return each test's agreement (None if it does not apply) and its details, for JSON."""
        names = ("shape",) if self.kind == "bao" else TEST_NAMES
        tests = self.tests
        record: dict[str, Any] = {
            name: tests[name].agreement if name in tests else None for name in names
        }
        record["tests"] = {
            name: {**test._asdict(), "tension": test.tension} for name, test in tests.items()
        }
        if len(self.measured):
            record["mean_measured"] = _summarise_mean(
                Prediction(self.measured.mean, self.measured.covariance)
            )
            record["mean_predicted"] = _summarise_mean(self.predicted)
        for name, amplitude in self.amplitudes.items():
            record["tests"][name] |= dict(zip(("mean", "sd"), amplitude, strict=True))
        if self.trend:
            record["trend"] = dict(zip(("mean", "sd"), self.trend, strict=True))
        if dependence := self.redshift_dependence:
            record["redshift_dependence"] = dependence.tension
        return {**record, "rows": self.table.to_dict("records")}

    def __repr__(self) -> str:
        tests = "".join(f", {name} {test.agreement:.1%}" for name, test in self.tests.items())
        return f"<Agreement: {len(self.measured)} {self.kind} distances{tests}>"


MAX_MOCKS = 10**8
MAX_MOCK_DISTANCES = 500
_OPERATIONS_PER_CHUNK = 5 * 10**7  # multiplications, which take a few hundredths of a second
_PURPOSES = frozendict(
    {
        "time_delay": Purpose.TIME_DELAY_MOCKS,
        "lens": Purpose.LENS_MOCKS,
        "bao": Purpose.BAO_MOCKS,
    }
)


class MockTests(NamedTuple):
    """The chi-squares of the mocks and of the data.

    Attributes
    ----------
    chi2, observed
        By test name: the values of the mocks, shape (mocks,), and the value of the data.
    undefined
        The number of mocks that are excluded because they put a source in front of its lens.
    """

    chi2: dict[str, Floats]
    observed: dict[str, float]
    undefined: int

    def p_value(self, test: str) -> float:
        """Return the fraction of mocks with at least the observed chi^2; the data count as one."""
        values = self.chi2[test]
        return (1 + int((values >= self.observed[test]).sum())) / (1 + len(values))

    def p_value_error(self, test: str) -> float:
        """Return the binomial standard error of ``p_value``."""
        p = self.p_value(test)
        return math.sqrt(p * (1 - p) / (1 + len(self.chi2[test])))

    def to_dict(self) -> dict[str, Any]:
        """Return the mock count, the p-values and their errors, for JSON."""
        return {
            "count": len(next(iter(self.chi2.values()))),
            "undefined": self.undefined,
            **{test: self.p_value(test) for test in self.chi2},
            "errors": {test: self.p_value_error(test) for test in self.chi2},
        }


@serial_blas
def _build_experiment(agreement: Agreement) -> compiled.Experiment:
    """Pack the true distances and the covariances that the mock kernel needs."""
    observables = agreement.measured.observables
    noise = agreement.measured.covariance
    sampling_distribution = agreement.curve.compute_sampling_distribution(observables.redshifts)
    measured = observables.propagate(sampling_distribution).mean - observables.offsets
    covariance_sqrt = pad_array(
        linalg.block_diag(
            sampling_distribution.compute_covariance_sqrt(), np.linalg.cholesky(noise)
        ).T
    )
    curve_covariance = agreement.curve.predict(observables.redshifts).covariance
    return compiled.Experiment(
        true_values=np.r_[sampling_distribution.mean, measured],
        covariance_sqrt=covariance_sqrt,
        pairs=observables.pairs,
        curve_covariance=np.ascontiguousarray(curve_covariance),
        noise_covariance=np.ascontiguousarray(noise),
    )


def mock_tests(
    agreement: Agreement,
    mocks: int = 100_000,
    seed: int = 0,
    threads: int | None = None,
    *,
    progress: ProgressCallback | None = None,
) -> MockTests:
    """Repeat the tests on mocks of the supernovae and of the measured distances.

    The true cosmology is the supernovae's best flat Lambda-CDM, and the kernel stays as fitted.
    The chi-square distribution treats the curve's whole covariance as sampling scatter, although
    part of it allows for curves that are less smooth than that cosmology. So these p-values are
    usually smaller than ``ChiSquare.agreement``.

    Parameters
    ----------
    agreement
        The tests to calibrate.
    mocks
        The number of mocks.
    seed, threads
        The result depends on ``seed`` alone, for any number of threads.

    Returns
    -------
    MockTests
        The chi-squares of every mock.
    """
    mocks = as_count("mocks", mocks, maximum=MAX_MOCKS)
    seed = as_seed(seed)
    count = len(agreement.measured)
    if not agreement.tests or count > MAX_MOCK_DISTANCES:
        raise InputError(
            f"Mocks need at least one test, on at most {MAX_MOCK_DISTANCES} distances; there are "
            f"{len(agreement.tests)} tests on {count}."
        )
    experiment = _build_experiment(agreement)
    purpose = _PURPOSES[agreement.kind].value
    values = np.empty((mocks, len(COMPILED_TEST_NAMES)))
    chunk_size = max(1, _OPERATIONS_PER_CHUNK // (count**3 // 6 + 30 * count**2 + 1000))

    def simulate_chunk(chunk: range) -> None:
        workspace = pad_array(experiment.noise_covariance)
        out = values[chunk.start : chunk.stop]
        compiled.simulate_chi_squares(experiment, seed, purpose, chunk.start, workspace, out)

    chunks = [range(start, min(start + chunk_size, mocks)) for start in range(0, mocks, chunk_size)]
    with WorkerPool(threads, progress) as workers:
        workers.map(simulate_chunk, chunks, "Mocks", size=len)
    is_defined = np.isfinite(values[:, 0])
    chi2_by_test = unpack_chi_squares(values[is_defined])
    chi2 = {test: chi2_by_test[test] for test in agreement.tests}
    observed = {name: test.chi2 for name, test in agreement.tests.items()}
    return MockTests(chi2, observed, mocks - int(is_defined.sum()))
