"""Describe what a Type II-P model assumes of selection, scatter and distances."""

from collections.abc import Iterator

from fastladder.errors import format_names
from fastladder.type2.resolution import ResolvedOptions
from fastladder.type2.sample import Sample


def _describe_selection(sample: Sample, options: ResolvedOptions) -> Iterator[str]:
    for limit in options.limits:
        survey = f" of survey {limit.label}" if limit.label else ""
        origin = ", which Sccala assumes" if limit.is_assumed else ""
        yield (
            f"Selection: modelled for {len(limit.rows)} supernovae{survey}, about a depth of "
            f"{limit.depth:.4g}{origin}"
        )
    flow_count = int((~sample.calibrator).sum())
    unlimited_count = flow_count - sum(len(limit.rows) for limit in options.limits)
    if unlimited_count and not sample.standardised:
        scope = f" for {unlimited_count} supernovae with no depth" if options.limits else ""
        yield f"Selection: not modelled{scope}, so the Hubble flow is taken as complete"


def _describe_scatter(sample: Sample, options: ResolvedOptions) -> Iterator[str]:
    if sample.measures_h0 and options.scatter:
        groups = sample["group"][sample.calibrator]
        shared_count = sum(group not in options.own_scatter for group in groups)
        if shared_count:
            yield f"Scatter: {shared_count} of {len(groups)} calibrators share the Hubble flow's"
        else:
            yield "Scatter: the calibrators have their own"


def _describe_common_errors(sample: Sample, options: ResolvedOptions) -> Iterator[str]:
    if not sample.calibrator.any():
        return
    prefix = "Error common to the calibrators' distances"
    if not options.common_errors:
        yield f"{prefix}: none given, so the result leaves it out"
        return
    parts = [f"{error.error:g} mag for {error.label or 'all'}" for error in options.common_errors]
    remaining_count = sample.calibrator.sum() - sum(
        len(error.rows) for error in options.common_errors
    )
    if remaining_count:
        parts.append(f"none for the other {remaining_count}")
    yield f"{prefix}: {format_names(parts, len(parts))}"


def describe_assumptions(sample: Sample, options: ResolvedOptions) -> list[str]:
    """Return one line for each assumption on selection, scatter and the calibrators' distances."""
    return [
        *_describe_selection(sample, options),
        *_describe_scatter(sample, options),
        *_describe_common_errors(sample, options),
    ]


def collect_warnings(sample: Sample, options: ResolvedOptions) -> list[str]:
    """Return a warning for each survey whose depth prior conflicts with its magnitudes."""
    return [
        f"The supernovae are too faint for a depth of {limit.depth:.4g}, so its prior pulls "
        "against the data"
        for limit in options.limits
        if limit.compute_depth_deficit(sample) > 0
    ]
