"""Compare models of the same data by chi-square, information criteria and evidence."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fastladder.errors import ConvergenceError, InputError, format_names
from fastladder.execution.threads import ProgressCallback, report_progress, serial_blas
from fastladder.inference.density import LogDensity
from fastladder.inference.evidence import Evidence, estimate_bridge_evidence
from fastladder.inference.fit import Fit
from fastladder.inference.optimisation import BfgsOptimiser
from fastladder.inference.posterior import Posterior
from fastladder.inference.user_terms import Term
from fastladder.options.ladder import Options
from fastladder.options.priors import Range
from fastladder.provenance import Source
from fastladder.tables.frames import ResultTable
from fastladder_kernels.terms.priors import make_prior_term

_COLUMNS = (
    *("H0", "H0_sd", "parameters", "chi2", "dof", "aic", "bic"),
    *("log_evidence", "log_evidence_error", "note"),
)


def compute_evidence(fit: Fit) -> Evidence:
    """Return the evidence under the model's priors: exact if possible, else by bridge sampling."""
    exact = fit.model.compute_exact_evidence() if isinstance(fit.model, Posterior) else None
    return exact or estimate_bridge_evidence(fit)


class ComparisonEntry(NamedTuple):
    """A model under the common ranges, the notes on them, and whether its evidence is defined."""

    model: Posterior
    notes: list[str]
    has_evidence: bool


def apply_common_ranges(models: Mapping[Any, Posterior]) -> dict[Any, ComparisonEntry]:
    """Return each model with a common range for every default-range parameter that all share.

    It is the range that the user gave any of the models; else the union of their default ranges.
    """
    default_names = {
        key: model.get_comparison_info().default_range_names for key, model in models.items()
    }
    priors = {
        key: {name: _get_prior_range(model, k) for k, name in enumerate(model.names)}
        for key, model in models.items()
    }
    entries = {}
    for key, model in models.items():
        ranges = {}
        unshared, conflicting, adopted = [], [], []
        for name in default_names[key]:
            if any(name not in by_name for by_name in priors.values()):
                unshared.append(name)
                continue
            user_ranges = {
                priors[other][name] for other in models if name not in default_names[other]
            }
            if None in user_ranges or len(user_ranges) > 1:
                conflicting.append(name)
                continue
            if user_ranges:
                adopted.append(name)
            candidates = user_ranges or {by_name[name] for by_name in priors.values()}
            spans = list(filter(None, candidates))
            ranges[name] = Range(min(span.low for span in spans), max(span.high for span in spans))
        notes = _format_range_notes(unshared, conflicting, adopted)
        entries[key] = ComparisonEntry(
            model.with_ranges(ranges), notes, not (unshared or conflicting)
        )
    return entries


def _get_prior_range(model: Posterior, index: int) -> Range | None:
    """Return the prior of parameter ``index`` if it is a ``Range``, else None."""
    prior = model.prior
    if prior.precision[index] or index in prior.truncated:
        return None
    return Range(prior.lower[index], prior.upper[index])


def _format_range_notes(
    unshared: list[str], conflicting: list[str], adopted: list[str]
) -> list[str]:
    sentences = [
        (
            unshared,
            "No evidence: not every model has {}, so a Bayes factor would depend on an arbitrary "
            "default range. Give a prior of your own, with priors=.",
        ),
        (
            conflicting,
            "No evidence: another model has a prior on {}, where this one has an arbitrary "
            "default range. Give it a prior of your own too, with priors=.",
        ),
        (adopted, "Fitted under the range that another model gives {}."),
    ]
    return [sentence.format(format_names(names, 4)) for names, sentence in sentences if names]


@serial_blas
def _maximise_log_likelihood(model: Posterior, latent: Sequence[int]) -> float:
    """Return the maximum within the bounds, with ``latent`` integrated out by Laplace's method."""
    latent = list(latent)
    precision, zero_slopes = np.zeros((2, model.ndim))
    precision[latent] = model.prior.precision[latent]
    latent_prior = make_prior_term(
        0.0, model.bounds, model.prior.mean, precision, zero_slopes, np.array([])
    )
    density = LogDensity(model.ndim, [latent_prior, *model._likelihood.terms])
    optimiser = BfgsOptimiser(density, model.bounds, model.laplace.covariance)
    maximum = max(density.evaluate(optimiser(start)[0]) for start in model.modes.points)
    if not latent:
        return float(maximum)
    latent_precision = np.linalg.inv(model.laplace.covariance)[np.ix_(latent, latent)]
    return float(
        maximum + (np.log(precision[latent]).sum() - np.linalg.slogdet(latent_precision)[1]) / 2
    )


def _count_added_terms(model: Posterior) -> Counter[tuple[Any, ...]]:
    """Return the ``Term``s that a model adds to its rows, by function, parameters and data."""
    options = getattr(model, "options", None)
    return Counter(
        (term.compiled.snapshot.fingerprint, term.parameters, term.data.shape, term.data.tobytes())
        for term in (options.terms if isinstance(options, Options) else ())
        if isinstance(term, Term)
    )


def _omit_criteria(row: dict[str, Any], reference_key: Any) -> dict[str, Any]:
    """Return ``row`` without the values that include a likelihood of other data."""
    note = (
        f"No evidence, AIC or BIC: this model and {reference_key!r} hold different Terms, which "
        "count as data. Give every model the same Terms, and vary `fixed` or `priors`."
    )
    return row | {"aic": math.nan, "bic": math.nan, "note": f"{note} {row['note']}".strip()}


def _build_comparison_row(
    entry: ComparisonEntry, draws: int, seed: int, threads: int | None
) -> dict[str, Any]:
    model = entry.model
    info = model.get_comparison_info()
    notes = list(entry.notes)
    parameter_count = model.ndim - len(info.latent_indices)
    row: dict[str, Any] = {"parameters": parameter_count}
    try:
        deviance = -2 * _maximise_log_likelihood(model, info.latent_indices)
        row["aic"] = deviance + 2 * parameter_count
        if row_count := model.row_count:
            row["bic"] = deviance + parameter_count * math.log(row_count)
            row["chi2"] = model.chi2(model.laplace.point)
            row["dof"] = row_count + info.prior_row_count - parameter_count
        fit = model.fit(draws, seed, threads)
        if model.h0_parameter:
            row["H0"], row["H0_sd"] = fit.h0[:2]
        if entry.has_evidence:
            row["log_evidence"], row["log_evidence_error"] = compute_evidence(fit)
        if model.modes.is_multimodal:
            notes.append(f"Separate modes at {model.format_modes()}.")
        if fit.misfit:
            notes.append(fit.misfit)
    except ConvergenceError as error:
        notes.append(str(error))
    return row | {"note": " ".join(notes)}


def _require_same_data(models: Mapping[Any, Posterior]) -> None:
    (first_key, first_model), *others = models.items()
    fingerprint = first_model.data_fingerprint
    for key, model in others:
        if model.data_fingerprint != fingerprint:
            raise InputError(
                f"{key!r} and {first_key!r} do not fit the same data, so their likelihoods cannot "
                "be compared. Cuts, clipping, keep_rejected, a refitted Milky Way, velocities and "
                "selection limits change the rows or how they were selected. So do another "
                "calibration, a hierarchical Type II-P model's terms, and the data of a "
                "TermsPosterior. Use fastladder.variants to tabulate such fits."
            )


def compare(
    models: Mapping[Any, Posterior],
    *,
    draws: int = 10_000,
    seed: int = 0,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
) -> pd.DataFrame:
    """Fit models of the same data, and tabulate their goodness of fit and evidence.

    Parameters that all the models share get common ranges. A model with any other parameter has
    an evidence only if the user gave that parameter a prior; otherwise its ``note`` says so.
    A ``Term`` counts as data, so a ladder's model whose terms differ from the first model's has no
    evidence, AIC or BIC.

    Parameters
    ----------
    models
        The models by name. They must have equal ``data_fingerprint``.
    draws, seed, threads, progress
        As for ``Posterior.fit``.

    Returns
    -------
    DataFrame
        A row per model, with ``H0`` and ``H0_sd``; the number of ``parameters``; ``chi2`` at the
        mode and its ``dof``; ``aic`` and ``bic``; the natural ``log_evidence`` and its numerical
        ``log_evidence_error``; and a ``note``.

    Examples
    --------
    >>> import fastladder as fl
    >>> base = fl.Model(fl.load("example"))
    >>> shared = base.variant(selection="shared", priors={"s": fl.Normal(0, 0.5)})
    >>> fl.compare({"base": base, "shared": shared})["parameters"].diff().tolist()
    [nan, 1.0]
    """
    if not (isinstance(models, Mapping) and models):
        raise InputError('compare takes models by name, such as {"base": base, "new": new}.')
    for key, model in models.items():
        if not isinstance(model, Posterior):
            raise InputError(f"compare takes models, but {key!r} is a {type(model).__name__}.")
    _require_same_data(models)
    models = {key: model.match_covariate_noise(models.values()) for key, model in models.items()}
    entries = apply_common_ranges(models)
    reference_key = next(iter(models))
    reference_terms = _count_added_terms(models[reference_key])
    rows = []
    for key in report_progress(models, "Models", progress):
        entry = entries.pop(key)
        is_comparable = _count_added_terms(models[key]) == reference_terms
        entry = entry._replace(has_evidence=entry.has_evidence and is_comparable)
        row = _build_comparison_row(entry, draws, seed, threads)
        rows.append(row if is_comparable else _omit_criteria(row, reference_key))
    table = pd.DataFrame(rows, pd.Index(list(models), name="model"), _COLUMNS)
    source = Source.from_dict(next(iter(models.values())).describe().get("data", {}))
    return ResultTable.from_source(table, source)
