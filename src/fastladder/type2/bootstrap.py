"""The calibrator bootstrap: the distribution of the median H0 under resampled calibrators.

A resample is a multiset of n calibrators taken from n, stored as a row of counts. With the pivots
fixed, its posterior is the prior, times the Hubble flow's likelihood, times each calibrator's
likelihood to the power of its count. Short chains on some multisets are pooled, and the pool is
reweighted to all the others. Multisets with a low effective sample size get a new pool, and the
last few get a chain each.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import special

from fastladder.distances import LOG_H0_PER_MAGNITUDE
from fastladder.errors import ConvergenceError, InputError, require_choice
from fastladder.execution.threads import ProgressCallback, WorkerPool, serial_blas
from fastladder.inference.chains import Chains
from fastladder.inference.closed_form import QUANTILES, Estimate
from fastladder.inference.density import LogDensity
from fastladder.inference.importance import compute_log_mixture
from fastladder.inference.nuts import CHAIN_COUNT
from fastladder.type2.model import CandleFit, Model, require_type2_model
from fastladder.type2.parameters import COEFFICIENT_ROLES, Role
from fastladder.validation import Floats, Mask, as_count
from fastladder_kernels.density import DensityTerm
from fastladder_kernels.solvers import nuts
from fastladder_kernels.solvers.metric import pack_metric
from fastladder_kernels.solvers.reweighting import BIN_SIZE, compute_weighted_medians

type Counts = NDArray[np.int16]


def count_multisets(size: int) -> int:
    """Return the number of multisets of ``size`` elements taken from ``size``."""
    return math.comb(2 * size - 1, size)


def enumerate_multisets(size: int) -> Counts:
    """Return all rows of ``size`` counts that sum to ``size``, in lexicographic order."""

    @cache
    def enumerate_compositions(total: int, part_count: int) -> Counts:
        if part_count == 1:
            return np.full((1, 1), total, dtype=np.int16)
        tails = (
            enumerate_compositions(total - first, part_count - 1) for first in range(total + 1)
        )
        return np.vstack([np.insert(tail, 0, first, axis=1) for first, tail in enumerate(tails)])

    return enumerate_compositions(size, size)


def compute_multinomial_weights(counts: Counts) -> Floats:
    """Return the probability of each row of ``counts`` under resampling with replacement."""
    size = counts.shape[1]
    log_factorial = special.gammaln(np.arange(size + 1) + 1)
    log_permutations = log_factorial[size] - sum(log_factorial[column] for column in counts.T)
    return np.exp(log_permutations - size * math.log(size))


def draw_multisets(size: int, count: int, generator: np.random.Generator) -> Counts:
    """Draw ``count`` multinomial rows, then ``count`` uniform over multisets: (2 count, size)."""
    probabilities = np.vstack(
        [np.full((count, size), 1 / size), generator.dirichlet(np.ones(size), count)]
    )
    return generator.multinomial(size, probabilities).astype(np.int16)


MIN_ESS = 200  # the median's Monte Carlo error is then under a tenth of the posterior's width
_POOLED_CHAIN_COUNT = 256
_DRAWS_PER_CHAIN = 128
_WARMUP_ITERATIONS = 100
_REFIT_DRAW_LIMITS = (1000, 8000)
_MAX_DIRECT_REFITS = 128  # up to this many, a chain each is cheaper than another pool
_REWEIGHT_BATCH_SIZE = 1024  # multisets per call of the kernel
_ROWS_PER_CALL = 50_000  # supernovae times iterations


class Resampler:
    """An estimator of the median 5 log10 H0 of multisets, given the fit of the full sample."""

    def __init__(self, fit: CandleFit, workers: WorkerPool) -> None:
        model = fit.model
        self._model = model
        self._seed = fit.seed
        self._workers = workers
        (self._h0_index,) = model.likelihood.get_column_indices(Role.H0)
        self._initial_points = fit.draws[list(model.names)].to_numpy()
        cholesky_factor = np.linalg.cholesky(np.cov(self._initial_points.T))
        self._metric = pack_metric(cholesky_factor, np.linalg.inv(cholesky_factor), model.bounds)
        flow_terms = model.likelihood.build_terms(np.where(model.sample.calibrator, 0.0, 1.0))
        self._fixed_terms = [model.prior.make_term(), *flow_terms]
        self._next_chain_index = CHAIN_COUNT  # the fit used the lower indices

    def _build_calibrator_terms(self, counts: ArrayLike) -> list[DensityTerm]:
        multiplicity = np.zeros(len(self._model.sample))
        multiplicity[self._model.sample.calibrator] = counts
        return self._model.likelihood.build_terms(multiplicity)

    def _run_chain(self, chain_index: int, counts: Counts, length: int) -> Floats:
        """Sample one multiset's posterior with the full sample's metric: (length, ndim)."""
        ndim = self._model.ndim
        density = LogDensity(ndim, self._fixed_terms + self._build_calibrator_terms(counts))
        draws = np.empty((length, ndim))
        chain = nuts.create_chain(
            self._seed,
            chain_index,
            self._initial_points[37 * chain_index % len(self._initial_points)],
        )
        nuts.reset_tuning(chain, 0.3)
        nuts.advance_chain(density.handle, self._metric, 0, True, chain, draws[:_WARMUP_ITERATIONS])
        nuts.reset_tuning(chain, nuts.get_tuned_step(chain))
        batch_size = max(_ROWS_PER_CALL // len(self._model.sample), 1)
        for start in range(0, length, batch_size):
            batch = draws[start : start + batch_size]
            nuts.advance_chain(
                density.handle, self._metric, _WARMUP_ITERATIONS + start, False, chain, batch
            )
        return draws

    def _map_multisets(
        self, stage: str, counts: Counts, function: Callable[[int, Counts], Any]
    ) -> Floats:
        """Call ``function(chain_index, row)`` for each row, with an unused chain index."""
        tasks = enumerate(counts, self._next_chain_index)
        self._next_chain_index += len(counts)
        return np.array(self._workers.map(lambda task: function(*task), tasks, stage))

    def _build_pool(self, sampled: Counts) -> tuple[Floats, Floats]:
        """Return the kernel's factors and bin edges, from a chain per ``sampled`` multiset.

        A draw's weight under any counts is the product of its factors to those powers, since each
        of the n factors is a calibrator's likelihood over the n-th root of the pool's density.
        """
        ndim = self._model.ndim
        calibrator_count = sampled.shape[1]
        chains = self._map_multisets(
            "Drawing a pool", sampled, partial(self._run_chain, length=_DRAWS_PER_CHAIN)
        )
        theta = chains.reshape(-1, ndim)
        densities = (
            LogDensity(ndim, self._build_calibrator_terms(row)) for row in np.eye(calibrator_count)
        )
        log_factors = np.array(
            self._workers.map(
                lambda density: density.evaluate(theta), densities, "Evaluating the pool"
            )
        )
        log_factors -= compute_log_mixture(sampled @ log_factors) / calibrator_count
        log_factors -= special.logsumexp(log_factors, axis=1, b=1 / len(theta), keepdims=True)
        order = theta[:, self._h0_index].argsort(kind="stable")
        factors = (
            np.exp(log_factors[:, order]).reshape(calibrator_count, -1, BIN_SIZE).swapaxes(0, 1)
        )
        edges = np.quantile(theta[:, self._h0_index], np.linspace(0, 1, len(factors) + 1))
        return np.ascontiguousarray(factors), edges

    def _reweight(self, sampled: Counts, counts: Counts) -> Floats:
        """Return the median and effective sample size for each row of ``counts``: (rows, 2)."""
        factors, edges = self._build_pool(sampled)
        out = np.empty((len(counts), 2))
        batches = (
            slice(start, start + _REWEIGHT_BATCH_SIZE)
            for start in range(0, len(counts), _REWEIGHT_BATCH_SIZE)
        )
        self._workers.map(
            lambda batch: compute_weighted_medians(factors, edges, counts[batch], out[batch]),
            batches,
            "Reweighting",
        )
        return out

    def _refit(self, chain_index: int, counts: Counts, length: int) -> tuple[float, float]:
        """Return one multiset's median and ESS, lengthening its chain until ``MIN_ESS``."""
        for draw_count in (length, 4 * length, 16 * length, 64 * length):
            h0 = self._run_chain(chain_index, counts, draw_count // 2 * 2)[:, self._h0_index]
            ess = Chains(["H0"], h0.reshape(1, 2, -1), 0, 0).diagnostics["ess"].item()
            if ess >= MIN_ESS:
                return float(np.median(h0)), ess
        raise ConvergenceError(f"The fit of the calibrator counts {counts} did not converge.")

    def compute_medians(self, counts: Counts) -> tuple[Floats, Floats, Mask]:
        """Return the medians, their effective sample sizes, and the mask of refitted rows."""
        median, ess = np.empty((2, len(counts)))
        refitted = np.zeros(len(counts), dtype=bool)
        generator = np.random.default_rng(self._seed)
        pending = np.arange(len(counts))
        while len(pending) > _MAX_DIRECT_REFITS:
            candidates = np.resize(pending, max(len(pending), _POOLED_CHAIN_COUNT))
            sampled = generator.permutation(candidates)[:_POOLED_CHAIN_COUNT]
            median[pending], ess[pending] = self._reweight(counts[sampled], counts[pending]).T
            is_accepted = (ess[pending] >= MIN_ESS) & (
                ess[pending] <= _POOLED_CHAIN_COUNT * _DRAWS_PER_CHAIN
            )
            pending = pending[~is_accepted]
            refitted[pending] = True
            if is_accepted.sum() < _MAX_DIRECT_REFITS / 4:
                break
        if len(pending):
            length = int(
                np.clip(
                    _MAX_DIRECT_REFITS * _REFIT_DRAW_LIMITS[0] // len(pending), *_REFIT_DRAW_LIMITS
                )
            )
            refit = partial(self._refit, length=length)
            median[pending], ess[pending] = self._map_multisets(
                "Refitting", counts[pending], refit
            ).T
            refitted[pending] = True
        return median, ess, refitted


MAX_MULTISETS = 2_000_000  # twelve calibrators have 1,352,078
MAX_CALIBRATORS = 200


@dataclass(frozen=True, repr=False)
class Bootstrap:
    """The result of ``bootstrap``. The arrays have a row per multiset.

    Attributes
    ----------
    fit
        The fit of the original sample.
    counts
        The multiplicity of each calibrator, in the order of ``names``.
    h0, ess
        The posterior median, and its effective sample size (infinite for a closed form).
    refitted
        Whether new chains were run, because the first reweighting failed or was skipped.
    weights
        "multinomial" is the ordinary bootstrap. "equal" counts each multiset once, as Sccala does,
        which widens the spread by about sqrt(2 n / (n + 1)).
    exhaustive
        Whether these are all the multisets. If not, each weighting has a random half of the rows.
    """

    fit: CandleFit
    counts: Counts
    h0: Floats
    ess: Floats
    refitted: Mask
    weights: dict[str, Floats]
    exhaustive: bool

    @property
    def names(self) -> list[str]:
        """The names of the calibrators."""
        sample = self.fit.model.sample
        return list(sample["name"][sample.calibrator])

    def estimate(self, weights: str = "multinomial") -> Estimate:
        """Summarise the distribution of the median H0 over multisets, under these ``weights``."""
        require_choice("weights", weights, self.weights)
        probabilities = self.weights[weights]
        mean = np.average(self.h0, weights=probabilities)
        sd = np.sqrt(np.average((self.h0 - mean) ** 2, weights=probabilities))
        quantiles = np.quantile(self.h0, QUANTILES, weights=probabilities, method="inverted_cdf")
        return Estimate(*map(float, (mean, sd, *quantiles)))

    def errors(self) -> dict[str, float]:
        """Return the errors of H0 in km/s/Mpc, by source, and their "total" in quadrature.

        "calibrators" is the resampled error. Resampling misses the error of the "hubble_flow", and
        any error "common" to the calibrators' distances.
        """
        mean, sd = self.estimate()[:2]
        per_magnitude = LOG_H0_PER_MAGNITUDE * mean
        flow, common = _compute_fixed_errors(self.fit)
        errors = {"calibrators": sd, "hubble_flow": per_magnitude * flow}
        errors["common"] = per_magnitude * common
        return errors | {"total": math.hypot(*errors.values())}

    def summary(self) -> pd.DataFrame:
        """Tabulate mean, sd, q16, q50 and q84, with a row per weighting."""
        index = pd.Index(self.weights, name="weights")
        return pd.DataFrame(map(self.estimate, index), index=index)

    def table(self) -> pd.DataFrame:
        """Tabulate each calibrator's count, H0, ess, refitted and both weights, by multiset."""
        columns = {"H0": self.h0, "ess": self.ess, "refitted": self.refitted}
        columns |= {f"{name}_weight": weights for name, weights in self.weights.items()}
        return pd.concat(
            [pd.DataFrame(self.counts, columns=self.names), pd.DataFrame(columns)], axis=1
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the summary and provenance, as JSON values."""
        summary = self.summary().to_dict("index")
        return {
            "H0": summary["multinomial"],
            "H0_equal_weights": summary["equal"],
            "errors": self.errors(),
            "fit_H0": self.fit.h0._asdict(),
            "calibrators": self.names,
            "multisets": len(self.h0),
            "exhaustive": self.exhaustive,
            "refitted": int(self.refitted.sum()),
            "min_ess": float(self.ess.min()) if self.fit.sampled else None,
            "provenance": self.fit.provenance,
        }

    def __repr__(self) -> str:
        h0 = f"{self.estimate().mean:.2f} ± {self.errors()['total']:.2f}"
        return f"<Bootstrap: H0 = {h0}, with the Hubble flow's error; {len(self.h0):,} multisets>"


def _compute_fixed_errors(fit: CandleFit) -> tuple[float, float]:
    """Return the errors of 5 log10 H0 from the Hubble flow and from the common errors.

    The first is that of the Hubble flow's intercept for a supernova like the mean calibrator.
    """
    likelihood = fit.model.likelihood
    theta = fit.draws[list(fit.model.names)].to_numpy()
    (h0_index,) = likelihood.get_column_indices(Role.H0)
    flow_names = likelihood.groups[0].names
    linear_indices = [
        likelihood.index[flow_names[role]]
        for role in (Role.ABSOLUTE_MAGNITUDE, *COEFFICIENT_ROLES)
        if role in flow_names
    ]
    mean_calibrator = likelihood.build_design_matrix()[fit.model.sample.calibrator].mean(axis=0)
    intercept = theta[:, linear_indices] @ mean_calibrator[linear_indices] - theta[:, h0_index]
    bias_indices = likelihood.get_column_indices(Role.MODULUS_BIAS)
    covariances = np.cov(theta.T)[h0_index, bias_indices]
    return float(intercept.std()), math.sqrt(
        covariances**2 @ fit.model.prior.precision[bias_indices]
    )


def _apply_shared_error(sums: Floats, error: float) -> Floats:
    """Rescale the rows sum(w) and sum(w x) for values that also share ``error``."""
    return sums / (1 + sums[0] * error**2)


def _compute_weighted_means(model: Model, counts: Counts) -> Floats:
    """Return 5 log10 H0 by multiset, for standardised magnitudes.

    It is the calibrators' weighted mean minus that of the Hubble flow. A host's supernovae, of
    weights w, are averaged first. With the error e that they share, their mean has the weight
    sum(w) / (1 + e^2 sum(w)). Hosts with a common error are merged likewise.
    """
    columns = model.likelihood.columns
    is_calibrator = model.sample.calibrator
    absolute = columns.magnitude - columns.distance
    weight = 1 / columns.variance
    summands = np.array([weight, weight * absolute])
    hosts = np.where(
        model.likelihood.host_offset_indices < 0,
        -1 - np.arange(len(is_calibrator)),
        model.likelihood.host_offset_indices,
    )
    by_host = {}
    for host in np.unique(hosts[is_calibrator]):
        rows = is_calibrator & (hosts == host)
        sums = summands[:, rows] @ counts[:, hosts[is_calibrator] == host].T
        by_host[host] = _apply_shared_error(sums, columns.shared_error[rows].mean())
    total = np.zeros((2, len(counts)))
    for _, shared_rows, error in model.form.common_errors:
        host_sums = [by_host.pop(host) for host in np.unique(hosts[shared_rows]) if host in by_host]
        total += _apply_shared_error(sum(host_sums, np.zeros_like(total)), error)
    total_weight, weighted_sum = sum(by_host.values(), total)
    return weighted_sum / total_weight - np.average(
        absolute[~is_calibrator], weights=weight[~is_calibrator]
    )


@serial_blas
def bootstrap(
    model: Model,
    seed: int = 0,
    threads: int | None = None,
    *,
    max_multisets: int = MAX_MULTISETS,
    samples: int = 20_000,
    progress: ProgressCallback | None = None,
) -> Bootstrap:
    """Estimate the median H0 for every multiset of n calibrators from n, with fixed pivots.

    Parameters
    ----------
    max_multisets
        Above this count, each weighting uses ``samples`` random multisets. The default admits
        twelve calibrators.

    Returns
    -------
    Bootstrap
        The median H0 (km/s/Mpc) and the weights of each multiset.
    """
    require_type2_model(model, "The bootstrap")
    calibrator_count = int(model.sample.calibrator.sum())
    if not (model.h0_parameter and 2 <= calibrator_count <= MAX_CALIBRATORS):
        raise InputError(
            f"The bootstrap needs a Hubble flow and 2 to {MAX_CALIBRATORS} calibrators. This "
            f"sample has {calibrator_count} calibrators among {len(model.sample)} supernovae."
        )
    if model.sample.standardised and model.options.priors:
        raise InputError("The bootstrap of standardised magnitudes takes no priors.")
    samples = as_count("samples", samples, 100, 20_000_000 // calibrator_count)
    multiset_limit = as_count("max_multisets", max_multisets, 0, 6_000_000)
    fit = model.fit(seed=seed, threads=threads, progress=progress)
    if exhaustive := count_multisets(calibrator_count) <= multiset_limit:
        counts = enumerate_multisets(calibrator_count)
        weights = (
            compute_multinomial_weights(counts),
            np.full(len(counts), 1 / len(counts)),
        )
    else:
        counts = draw_multisets(calibrator_count, samples, np.random.default_rng([fit.seed, 1]))
        weights = np.repeat([1 / samples, 0], samples), np.repeat([0, 1 / samples], samples)
    if model.sample.standardised:
        medians = _compute_weighted_means(model, counts)
        ess = np.full(len(counts), np.inf)
        refitted = np.zeros(len(counts), dtype=bool)
    else:
        with WorkerPool(threads, progress) as workers:
            medians, ess, refitted = Resampler(fit, workers).compute_medians(counts)
    named_weights = dict(zip(("multinomial", "equal"), weights, strict=True))
    h0 = np.exp(LOG_H0_PER_MAGNITUDE * medians)
    return Bootstrap(fit, counts, h0, ess, refitted, named_weights, exhaustive)
