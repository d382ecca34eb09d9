"""The record of a ladder's model in every result: its options, data, warnings and citations."""

from collections.abc import Mapping
from typing import Any

from fastladder.ladder.model.likelihood import Likelihood
from fastladder.options.ladder import Options

_LADDER_CITATION = "Riess et al. 2022, ApJL 934, L7 (the ladder as a linear system)"


def _to_json_value(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_to_json_value, value))
    if isinstance(value, Mapping):
        return dict(value)
    return value.to_dict() if hasattr(value, "to_dict") else value


def _describe_options(likelihood: Likelihood, options_type: type[Options]) -> dict[str, Any]:
    options = likelihood.options
    record = {name: _to_json_value(getattr(options, name)) for name in options_type.get_settings()}
    names = {parameter.name for parameter in likelihood.all_parameters}
    priors = {name: repr(prior) for name, prior in likelihood.priors.items() if name in names}
    removed_priors = {name: "None" for name, prior in options.priors.items() if prior is None}
    record["priors"] = priors | removed_priors
    terms = [function.describe() for function in likelihood.contribution.user_functions]
    terms += filter(None, (component.describe() for component in likelihood.pipeline.components))
    return record | {"terms": terms} if terms else record


def describe_model(likelihood: Likelihood, options_type: type[Options]) -> dict[str, Any]:
    """Return the record as JSON values, with the resolved fields of ``options_type``."""
    ladder, options = likelihood.ladder, likelihood.options
    data = {"sha256": ladder.fingerprint, "simulated": ladder.truth is not None}
    record: dict[str, Any] = {
        "options": _describe_options(likelihood, options_type),
        "data": ladder.source.to_dict() | data,
    }
    warnings = list(likelihood.contribution.warnings)
    citations = [_LADDER_CITATION]
    if options.robust or options.scatter:
        record |= likelihood.noise.describe(ladder)
    if options.robust:
        citations += likelihood.noise.distribution.citations
    if warnings:
        record["cautions"] = warnings
    record["cite"] = [*citations, *likelihood.contribution.citations, *ladder.source.credit]
    return record
