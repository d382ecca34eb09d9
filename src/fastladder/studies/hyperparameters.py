"""Cardona, Kunz & Pettorino (2017): its 79 ladder fits and its toy experiments (section 2.2)."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from decimal import Decimal
from functools import cache, partial
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fastladder.datasets.loading import load
from fastladder.errors import DataUnavailableError, require_choice
from fastladder.execution.threads import ProgressCallback, WorkerPool
from fastladder.galaxies import MILKY_WAY
from fastladder.inference.base_fit import systematic_error
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.schema import Kind, Parameter, Role, get_column_indices, get_kind_mask
from fastladder.ladder.model.fit import LadderFit
from fastladder.ladder.model.model import Model
from fastladder.ladder.model.single_galaxy import single_galaxy
from fastladder.options.priors import Normal, Range
from fastladder.studies.comparison import (
    Comparison,
    SampledValue,
    compare_value,
    estimate_statistic,
    load_published,
)
from fastladder.validation import Floats, as_count, as_seed

EFFECTIVE_DRAWS = 10_000

# The authors' program pairs R11's supernovae with hosts by position, and the two orders differ.
_SWAPPED_HOST_PAIRS = (("n3370", "n3982"), ("n5584", "n4038"))
_SCATTER_RANGE = Range(-3.0, -0.7)  # of log10(scatter / mag)
_HOST_RANGE = Range(20, 40)
_ANCHOR_RANGES = {"n4258": Range(20, 30), "lmc": Range(0, 40), "m31": Range(0, 40)}


class FitCase(NamedTuple):
    """A fit of the paper, and whether its supernovae are swapped, as in ``paper_model``."""

    fit: str
    swapped: bool = False


@cache
def load_published_fits() -> pd.DataFrame:
    """Return a row of text per fit, with its set-up and its published results."""
    with files("fastladder_data").joinpath("hyperparameter_fits.csv").open() as file:
        return pd.read_csv(file, comment="#", dtype=str, na_filter=False).set_index("fit")


def has_long_tails(fit: str) -> bool:
    """Return whether one robust anchor sets the scale, so that H0 has its power-law tails."""
    setup = load_published_fits().loc[fit]
    anchors = setup["anchors"].split()
    return "anchors" in setup["robust"].split() and len(anchors) == 1 and anchors != [MILKY_WAY]


def _swap_supernovae(ladder: Ladder) -> Ladder:
    rows = ladder.rows
    supernovae = rows.reset_index()[ladder.get_row_mask(Kind.SUPERNOVA)].set_index("host")["index"]
    order = rows.index.to_numpy(copy=True)
    for pair in _SWAPPED_HOST_PAIRS:
        order[supernovae[list(pair)]] = supernovae[list(pair[::-1])]
    return Ladder.from_matrices(
        ladder.y[order],
        ladder.design,
        ladder.covariance.variances[order],
        ladder.parameters,
        rows,
        magnitude_system=ladder.magnitude_system,
    )


def _build_priors(ladder: Ladder, setup: pd.Series) -> dict[str, Range | Normal]:
    priors: dict[str, Range | Normal] = {
        parameter.name: _ANCHOR_RANGES.get(parameter.host, _HOST_RANGE)
        for parameter in ladder.parameters
        if parameter.role is Role.DISTANCE
    }
    priors["H0"] = Range(55, int(setup["H0_max"]))
    priors["b_W"] = Range(-3.5, -2.5)
    priors["Z_W"] = Normal(0.0, float(setup["Z_W_prior"])) if setup["Z_W_prior"] else Range(-2, 1)
    priors["M_W"] = Range(-8 if setup["data"] == "r11" else -10, 1)
    return priors


def _build_scatters(ladder: Ladder, setup: pd.Series) -> dict[str, str | float]:
    scatters: dict[str, str | float] = {}
    for host in ladder.rows["host"][ladder.get_row_mask(Kind.CEPHEID)].unique():
        if value := setup.get(f"{host}_scatter", setup["host_scatter"]):
            scatters[host] = value if value == "free" else float(value)
    return scatters


def paper_model(fit: str | int, swapped: bool = False) -> Model:
    """Return the model of one of the paper's fits, such as 44 or "13l".

    With ``swapped``, two pairs of R11's supernovae are assigned to each other's hosts, as they were
    for the published values. That is incorrect, and serves only to reproduce those values.
    """
    require_choice("fit", str(fit), list(load_published_fits().index))
    setup = load_published_fits().loc[str(fit)]
    ladder = load(setup["data"], reddening=float(setup["reddening"]), zero_point_error=0)
    if swapped and setup["data"] == "r11":
        ladder = _swap_supernovae(ladder)
    ladder = ladder.select(
        max_period=float(setup["max_period"]),
        drop_hosts=setup["drop_hosts"].split(),
        anchors=setup["anchors"].split(),
    )
    robust = setup["robust"].split()
    if not ladder.get_row_mask(Kind.ANCHOR).any():
        robust = [kind for kind in robust if kind != "anchors"]
    model = Model(
        ladder,
        robust=robust,
        h0_prior="linear",
        keep_rejected=True,
        priors=_build_priors(ladder, setup),
        scatter=_build_scatters(ladder, setup),
    )
    return _apply_paper_scatter_range(model)


def _apply_paper_scatter_range(model: Model) -> Model:
    """Return ``model`` with the paper's prior on each free scatter, which ends at 0.2 mag."""
    names = [name for name, role, _ in model.parameters if role is Role.SCATTER]
    return model.variant(priors=dict.fromkeys(names, _SCATTER_RANGE)) if names else model


def fit_cases(
    cases: Iterable[FitCase],
    seed: int = 0,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
    min_ess: Callable[[FitCase], int] = lambda _: EFFECTIVE_DRAWS,
) -> dict[FitCase, LadderFit]:
    """Fit ``paper_model(*case)`` for each case, to ``min_ess(case)`` effective draws of H0."""

    def fit_case(case: FitCase) -> LadderFit:
        return paper_model(*case).fit(seed=seed, threads=1, min_ess=min_ess(case))

    cases = list(cases)
    with WorkerPool(threads, progress) as workers:
        return dict(zip(cases, workers.map(fit_case, cases, "Fits"), strict=True))


_NEGLIGIBLE_ERROR = 1e-3  # the quoted error if the scatter is free


def _estimate_mean(values: Floats, robust: bool, free: bool) -> dict[str, float]:
    variances = np.full(len(values), _NEGLIGIBLE_ERROR**2 if free else 1.0)
    design = np.ones((len(values), 1))
    model = Model(
        Ladder.from_matrices(values, design, variances, [Parameter("mean", Role.USER)]),
        robust=robust,
        scatter="free" if free else None,
        priors={"log_scatter": Range(-1, 1)} if free else None,
    )
    point, covariance = model.laplace
    return {
        "mean": point[0],
        "error": math.sqrt(covariance[0, 0] * len(values)),
        "sigma": 10 ** point[1] if free else 1.0,
        "weight": model.likelihood.system.compute_weights(values, point).mean()
        if robust
        else math.nan,
    }


def toy_experiments(n: int = 1_000_000, seed: int = 0) -> pd.DataFrame:
    """Estimate the mean of ``n`` simulated unit normal values, clean and contaminated.

    Contamination multiplies a tenth of them by 2 to 10. Each row is a sample, a likelihood ("hp" or
    "gaussian") and a sigma ("fixed" at 1, or "free"). It has the best ``mean`` and ``sigma``, the
    mean's posterior ``error`` in units of 1 / sqrt(n), and the normalised ``weight``.
    """
    n = as_count("n", n, 1000, 10**7)
    generator = np.random.default_rng(as_seed(seed))
    clean = generator.standard_normal(n)
    factors = np.where(np.arange(n) < n // 10, generator.uniform(2, 10, n), 1.0)
    samples = {"clean": clean, "contaminated": clean * factors}
    cases = itertools.product(samples, ("hp", "gaussian"), ("fixed", "free"))
    rows = {
        f"{sample}-{likelihood}-{sigma}": _estimate_mean(
            samples[sample], likelihood == "hp", sigma == "free"
        )
        for sample, likelihood, sigma in cases
    }
    return pd.DataFrame.from_dict(rows, orient="index")


type FitsByCase = Mapping[FitCase, LadderFit]

_SWAPPED_NOTE = (
    "As published: the supernovae of n3370 and n3982, and of n5584 and n4038, are on each other's "
    "hosts."
)
_JOINED_BY_NAME_NOTE = (
    "Supernovae joined to their hosts by name: the right pairing, but not the paper's."
)
_TOY_NOTE = (
    "Simulated data. The paper's sample has the same size, and so the same Monte Carlo error."
)
_CHAIN_CAUSE = (
    "The cause is not established. The Monte Carlo error of the paper's chains is unknown, and is "
    "not in the tolerance."
)
_WEIGHT_CAUSE = (
    "The cause is not established. The paper takes the weights at the best draw of a chain, and "
    "fastladder at the posterior's maximum."
)
_TOY_SIZE = 1_000_000
_TOY_REPLICATE_SIZE = 2000
_TOY_REPLICATE_COUNT = 32
_SYSTEMATIC_FITS = range(40, 56)
_BASELINE_CASE = FitCase("44")


def list_cases() -> list[FitCase]:
    """Return every fit with supernovae joined by name, and the R11 fits as published too."""
    data = load_published_fits()["data"]
    by_name = [FitCase(fit) for fit in data.index]
    return by_name + [FitCase(fit, swapped=True) for fit in data.index[data == "r11"]]


def get_min_ess(case: FitCase) -> int:
    """Return the required ESS of H0, which depends on the set-up and never on the result."""
    if case == _BASELINE_CASE:
        return 8 * EFFECTIVE_DRAWS  # the quoted result
    if has_long_tails(case.fit):
        return 4 * EFFECTIVE_DRAWS  # tails double the Monte Carlo error of the sd
    return EFFECTIVE_DRAWS


def _get_fit_as_published(fits: FitsByCase, name: str) -> tuple[LadderFit, str]:
    swapped = FitCase(name, swapped=True)
    return (fits[swapped], _SWAPPED_NOTE) if swapped in fits else (fits[FitCase(name)], "")


def _estimate_moments(fit: LadderFit, name: str) -> tuple[SampledValue, SampledValue]:
    """Return the posterior mean and sd of the parameter ``name``."""
    if fit.statistics()["method"] == "closed form":
        estimate = fit.estimate(name)
        return SampledValue(estimate.mean), SampledValue(estimate.sd)
    return estimate_statistic(np.mean, fit.draws[name]), estimate_statistic(np.std, fit.draws[name])


_compare_posterior = partial(compare_value, cause=_CHAIN_CAUSE)


def _compare_ladder_fit(fits: FitsByCase, name: str) -> Iterator[Comparison]:
    paper = load_published_fits().loc[name]
    fit, note = _get_fit_as_published(fits, name)
    pairings = {"": (fit, note)}
    if FitCase(name, swapped=True) in fits:
        pairings[".by-name"] = (fits[FitCase(name)], _JOINED_BY_NAME_NOTE)
    for suffix, (paired_fit, pairing_note) in pairings.items():
        for key, moment in zip(("H0", "H0_sd"), _estimate_moments(paired_fit, "H0"), strict=True):
            yield _compare_posterior(
                f"fit-{name}{suffix}.{key}",
                Decimal(paper[key]),
                moment,
                pairing_note,
                same_setup=not suffix,
            )
    for key in ("M_W", "b_W", "Z_W"):
        mean, _ = _estimate_moments(fit, key)
        yield _compare_posterior(f"fit-{name}.{key}", Decimal(paper[key]), mean, note)
    if paper["weight"]:
        rows = fit.residuals()
        weight = rows["weight"][get_kind_mask(rows, Kind.CEPHEID)].mean()
        yield compare_value(
            f"fit-{name}.weight", Decimal(paper["weight"]), weight, note, cause=_WEIGHT_CAUSE
        )


def _estimate_systematic(fits: FitsByCase) -> SampledValue:
    """Return ``systematic_error`` of the paper's variants, with the means' errors propagated."""
    variants = [fits[FitCase(str(name))] for name in _SYSTEMATIC_FITS]
    means, errors = np.transpose([_estimate_moments(fit, "H0")[0] for fit in variants])
    systematic = systematic_error(variants)
    gradient = (means - means.mean()) / (len(means) * systematic)
    return SampledValue(systematic, float(np.linalg.norm(gradient * errors)))


def _estimate_tension(fit: LadderFit, h0: float, error: float, systematic: float) -> SampledValue:
    """Return ``fit.tension(h0, error, systematic)`` with its Monte Carlo error."""
    sampled = estimate_statistic(
        lambda draws: (draws.mean() - h0) / math.hypot(draws.std(), error, systematic),
        fit.draws["H0"],
    )
    return sampled._replace(value=fit.tension(h0, error, systematic))


def _compare_summary_values(fits: FitsByCase, paper: dict[str, Any]) -> Iterator[Comparison]:
    for table, entry in paper["distances"].items():
        fit, note = _get_fit_as_published(fits, entry["fit"])
        for host, value in entry["moduli"].items():
            modulus = estimate_statistic(np.mean, fit.draws[f"mu_{host}"] - fit.draws["mu_n4258"])
            yield _compare_posterior(f"{table}.{host}", value, modulus, note)
    systematic = _estimate_systematic(fits)
    yield _compare_posterior("systematic", paper["systematic"], systematic)
    for other in paper["tensions"]:
        h0, error = float(other["h0"]), float(other["error"])
        tension = _estimate_tension(fits[_BASELINE_CASE], h0, error, systematic.value)
        yield _compare_posterior(f"tension-with-{h0}", other["sigmas"], tension)


def compare_galaxy_fits(
    paper: dict[str, Any], seed: int, threads: int | None
) -> Iterator[Comparison]:
    """Yield the comparisons of the period-luminosity relations of single galaxies."""
    ladder = load("r11", zero_point_error=0)
    for name, entry in paper["galaxies"].items():
        stars = ladder.subset(ladder.rows["period"].between(*entry.get("periods", (0, 205))))
        options = {key: entry[key] for key in ("metallicity", "robust") if key in entry}
        model = single_galaxy(stars, entry["host"], keep_rejected=True, **options)
        fit = _apply_paper_scatter_range(model).fit(4 * EFFECTIVE_DRAWS, seed, threads)
        compare_quantity = partial(
            _compare_posterior, note=entry.get("note", ""), circular=entry.get("circular", False)
        )
        for key in ("A", "b_W"):
            mean, sd = _estimate_moments(fit, key)
            yield compare_quantity(f"{name}.{key}", entry[key][0], mean)
            yield compare_quantity(f"{name}.{key}_sd", entry[key][1], sd)
        (column,) = get_column_indices(model.parameters, Role.SCATTER)
        scatter = estimate_statistic(np.mean, 10 ** fit.draws[model.names[column]])
        yield compare_quantity(f"{name}.scatter", entry["scatter"], scatter)


def _estimate_toy_errors(seed: int) -> pd.DataFrame:
    """Return the toys' standard errors, from small replicates scaled as 1 / sqrt(sample size)."""
    seeds = np.random.SeedSequence(seed).generate_state(_TOY_REPLICATE_COUNT).tolist()
    replicates = pd.concat([toy_experiments(_TOY_REPLICATE_SIZE, child) for child in seeds])
    return replicates.groupby(level=0).std() * math.sqrt(_TOY_REPLICATE_SIZE / _TOY_SIZE)


def _compare_toy_experiments(paper: dict[str, Any], seed: int) -> Iterator[Comparison]:
    toys, errors = toy_experiments(_TOY_SIZE, seed), _estimate_toy_errors(seed)
    for case, entry in paper["toys"].items():
        for key, value in entry.items():
            toy = SampledValue(toys.at[case, key], errors.at[case, key])
            yield compare_value(
                f"toy.{case}.{key}", value, toy, _TOY_NOTE, published_error=toy.error
            )


def build_comparisons(
    fits: FitsByCase, seed: int = 0, threads: int | None = None
) -> list[Comparison]:
    """Return every row of the study, given the fits of all of ``list_cases()``."""
    paper = load_published("hyperparameters")
    return [
        *(row for name in load_published_fits().index for row in _compare_ladder_fit(fits, name)),
        *_compare_summary_values(fits, paper),
        *compare_galaxy_fits(paper, seed, threads),
        *_compare_toy_experiments(paper, seed),
    ]


def reproduce(
    seed: int = 0, threads: int | None = None, progress: ProgressCallback | None = None
) -> list[Comparison]:
    """Return the study's comparisons. Without the public data, only the toy experiments run."""
    try:
        fits = fit_cases(list_cases(), seed, threads, progress, get_min_ess)
    except DataUnavailableError as error:
        means = load_published_fits()["H0"].map(Decimal).items()
        missing = [compare_value(f"fit-{name}.H0", h0, None, str(error)) for name, h0 in means]
        return missing + list(_compare_toy_experiments(load_published("hyperparameters"), seed))
    return build_comparisons(fits, seed, threads)
