"""Percival (2026): selection effects and distance priors in the SH0ES ladder."""

import math
from typing import Any

import numpy as np

from fastladder.execution.threads import ProgressCallback
from fastladder.ladder.components.milky_way import fit_milky_way, with_milky_way
from fastladder.ladder.components.truncation import TruncatedBivariate
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.model.model import Model
from fastladder.ladder.model.structure import Structure
from fastladder.ladder.predictive.checks import predictive_checks
from fastladder.ladder.predictive.null import null_test, selection_shift
from fastladder.studies.comparison import (
    UNKNOWN_CAUSE,
    Comparison,
    SampledValue,
    compare_value,
    estimate_statistic,
    load_published,
    load_r22,
)

_TOY_VARIANCE = 0.143  # mag^2
# The choice of rows to replicate was inferred from the paper's row count.
_CIRCULAR_QUANTITIES = ("predictive.chi2.replicas",)
_VARIANTS: dict[str, dict[str, Any]] = {
    "shared": {"selection": "shared"},
    "host": {"selection": "host"},
    "local": {"selection": "host", "local_selection": True},
    "hierarchical": {"selection": "hierarchical"},
}


def _compute_values_for_prior(model: Model, **run_options: Any) -> dict[str, Any]:
    """Return the values by name. A shift is of the median H0, from ``model`` without selection."""
    baseline = model.fit()
    values: dict[str, Any] = {"H0": baseline.h0.q50}
    fits = {name: model.variant(**options).fit() for name, options in _VARIANTS.items()}
    for name, fit in fits.items():
        values[f"{name}.shift"] = fit.h0.q50 - baseline.h0.q50
        if fit.model.structure is not Structure.HIERARCHICAL:
            values[f"{name}.Z"] = abs(fit.significance or 0.0)
            values[f"{name}.chi2-fall"] = baseline.chi2 - fit.chi2
    corrections = fits["host"].residuals()["selection"]
    weights = np.where(corrections != 0, 1 / model.ladder.covariance.variances, 0.0)
    null = null_test(fits["shared"].model, **run_options)
    return values | {
        "shared.s": fits["shared"].estimate("s").mean,
        "host.correction": -float(np.average(corrections, weights=weights)),
        "hierarchical.tau": fits["hierarchical"].estimate("tau").mean,
        "two-step.shift": selection_shift(fits["shared"].model, two_step=True),
        "null.mean": estimate_statistic(np.mean, null.delta_h0),
        "null.sd": estimate_statistic(np.std, null.delta_h0),
        "null.data-sigmas": estimate_statistic(
            lambda shifts: abs(null.observed - shifts.mean()) / shifts.std(), null.delta_h0
        ),
    }


def _compute_values(ladder: Ladder, **run_options: Any) -> dict[str, Any]:
    release = Model(ladder).fit().h0
    values: dict[str, Any] = {"release.H0": release.q50, "release.H0_sd": release.sd}
    model = Model(ladder, milky_way="refit")
    # The paper's chi-square is of the pair (M_W, Z_W), with the parallax offset marginalised.
    paper_models = {
        prior: Model(with_milky_way(ladder, fit_milky_way(ladder, prior)), distance_prior=prior)
        for prior in ("modulus", "volume")
    }
    for prior, paper_model in paper_models.items():
        prior_values = _compute_values_for_prior(model.variant(distance_prior=prior), **run_options)
        prior_values["chi2"] = paper_model.fit().chi2
        values |= {f"{prior}.{name}": value for name, value in prior_values.items()}
    for name, change in {
        "H0": "volume.shift",
        "shared.Z": "shared.Z-rise",
        "two-step.shift": "two-step.prior-coupling",
    }.items():
        values[change] = values[f"volume.{name}"] - values[f"modulus.{name}"]
    replications = predictive_checks(paper_models["modulus"], mocks=1, **run_options).replications
    for name, replication in replications.items():
        deviation = abs(replication.means["deviation"].iloc[0])
        # The standard error of (observed - mean) / sd, for the mean and sd of normal replicas.
        error = math.sqrt((1 + deviation**2 / 2) / len(replication.chi2))
        values[f"predictive.{name}.deviation"] = SampledValue(deviation, error)
    chi2 = replications["none"].chi2
    return values | {
        "predictive.chi2.replicas": estimate_statistic(np.mean, chi2["replica"]),
        "predictive.chi2.data": estimate_statistic(np.mean, chi2["data"]),
    }


def reproduce(
    seed: int = 0,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
    covariance: Any = None,
) -> list[Comparison]:
    """Return the study's comparisons. ``covariance`` replaces R22's own."""
    published = load_published("selection")
    cut = TruncatedBivariate(alpha=1.2, rho=0.5)
    toy = {"offset": -cut.mean * _TOY_VARIANCE**0.5, "mean-minus-median": cut.median - cut.mean}
    rows = [
        compare_value(f"toy.{name}", value, toy[name]) for name, value in published["toy"].items()
    ]
    ladder, note = load_r22(covariance)
    values = (
        _compute_values(ladder, seed=seed, threads=threads, progress=progress) if ladder else {}
    )
    causes = {name: entry["text"] for entry in published["causes"] for name in entry["figures"]}
    for name, value in published["ladder"].items():
        if value == []:
            unpublished_note = f"No published value to compare with. {note}".strip()
            rows.append(compare_value(name, None, values.get(name), unpublished_note))
        else:
            cause, circular = causes.get(name, UNKNOWN_CAUSE), name in _CIRCULAR_QUANTITIES
            rows.append(
                compare_value(name, value, values.get(name), note, cause=cause, circular=circular)
            )
    return rows
