"""Resolve the options of a Type II-P model against a sample."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fastladder.errors import InputError, require_choice
from fastladder.options.priors import Normal, Range
from fastladder.options.type2 import Options
from fastladder.type2.sample import Sample, as_terms
from fastladder.validation import Floats, Integers


class CommonError(NamedTuple):
    """An error, in magnitudes, shared by the moduli of ``rows``; ``label`` is their method."""

    label: str
    rows: Integers
    error: float


def resolve_common_errors(
    sample: Sample, common_error: float | Mapping[str, float] | None
) -> tuple[CommonError, ...]:
    """Return the errors that ``common_error`` sets, for all calibrators or by method.

    A method that it does not name takes the value in the table's ``common_error`` column.
    """
    calibrator_rows = np.flatnonzero(sample.calibrator)
    if common_error is not None and not isinstance(common_error, Mapping):
        return (
            (CommonError("", calibrator_rows, float(common_error)),)
            if common_error and len(calibrator_rows)
            else ()
        )
    methods = sample["method"][calibrator_rows]
    errors = {}
    if "common_error" in sample.table:
        table_errors = sample.table["common_error"].iloc[calibrator_rows].groupby(methods).max()
        errors = table_errors.dropna().to_dict()
    common_error = common_error or {}
    if not common_error.keys() >= set(methods):  # else an unused name belongs to cut rows
        for method in common_error:
            require_choice("calibrators' method", method, sample.methods)
    errors |= common_error
    default_label = "others" if sample.methods else ""
    return tuple(
        CommonError(
            method or default_label, calibrator_rows[methods == method], float(errors[method])
        )
        for method in dict.fromkeys(methods)
        if errors.get(method)
    )


MAX_SURVEYS = 20
SCCALA_DEPTH = 18.5
DEFAULT_ROLL_OFF = 0.5
_MAX_DEPTH_DEFICIT = 3.0  # mag: six standard deviations of the depth's prior


class SurveyLimit(NamedTuple):
    """A survey's supernovae, and the centres of the priors on its depth and roll-off.

    ``depth_offsets`` is the depth of each supernova's field minus ``depth``, in magnitudes.
    ``is_assumed`` marks a depth that neither the options nor the table supplied.
    """

    label: str
    rows: Integers
    depth: float
    roll_off: float
    depth_offsets: Floats
    is_assumed: bool = False

    def format_parameter_name(self, parameter: str) -> str:
        return f"{parameter}_{self.label}" if self.label else parameter

    def compute_depth_deficit(self, sample: Sample) -> float:
        """Return the median magnitude minus the faintest one that such a survey could yield."""
        median = np.median(sample.magnitude[self.rows] - self.depth_offsets)
        return float(median - self.depth - self.roll_off * (1 + 3 / math.sqrt(len(self.rows))))

    def validate_depth(self, sample: Sample) -> None:
        """Reject an implausible depth. A slightly bright one passes, to test the prior."""
        if self.compute_depth_deficit(sample) > (0 if self.is_assumed else _MAX_DEPTH_DEFICIT):
            median = np.median(sample.magnitude[self.rows])
            raise InputError(
                f"Half of the survey's supernovae are fainter than magnitude {median:.1f}, so its "
                f"depth cannot be near {self.depth:g}. Give its depth, as an option or a column, "
                "or turn selection off."
            )


def _get_survey_labels(flow: pd.DataFrame) -> pd.Series:
    """Return the ``survey`` of each row. Among unnamed rows, each depth is a separate survey."""
    names = flow["survey"] if "survey" in flow else pd.Series("", flow.index)
    depths = flow["depth"].map("{:g}".format)
    if depths[names == ""].nunique() > MAX_SURVEYS:  # these are the depths of fields
        return names
    return names.where(names != "", depths)


def _build_survey_limit(label: str, rows: pd.DataFrame, roll_off: float | None) -> SurveyLimit:
    depth = float(rows["depth"].mean())
    if roll_off is None:
        roll_off = np.nan_to_num(rows["roll_off"].mean(), nan=DEFAULT_ROLL_OFF)
    depth_offsets = rows["depth"].to_numpy() - depth
    return SurveyLimit(label, rows.index.to_numpy(), depth, float(roll_off), depth_offsets)


def resolve_survey_limits(
    sample: Sample, depth: float | None, roll_off: float | None
) -> tuple[SurveyLimit, ...]:
    """Return a limit for each survey that has a depth. A ``depth`` merges all surveys into one."""
    flow = sample.table.reset_index(drop=True)[~sample.calibrator]
    if flow.empty:
        return ()
    if depth is not None:
        return (_build_survey_limit("", flow.assign(depth=depth), roll_off),)
    if sample.sccala_conventions:
        mean = np.nan_to_num(flow["depth"].mean(), nan=SCCALA_DEPTH)
        limit = _build_survey_limit("", flow.assign(depth=mean), roll_off)
        return (limit._replace(is_assumed=bool(flow["depth"].isna().all())),)
    if "survey" in flow:  # a survey's depth may be written once
        survey_depths = (
            flow.groupby("survey")["depth"].transform("mean").where(flow["survey"] != "")
        )
        flow = flow.assign(depth=flow["depth"].fillna(survey_depths))
    flow = flow.dropna(subset="depth")
    if flow.empty:
        return ()
    surveys = flow.groupby(_get_survey_labels(flow), sort=False)
    if len(surveys) > MAX_SURVEYS:
        raise InputError(
            f"The Hubble flow has {len(surveys)} surveys; the maximum is {MAX_SURVEYS}."
        )
    has_multiple_surveys = len(surveys) > 1
    return tuple(
        _build_survey_limit(str(label) if has_multiple_surveys else "", rows, roll_off)
        for label, rows in surveys
    )


# With fewer calibrators the scatter is consistent with zero, and H0's interval is too narrow.
MIN_SEPARATE_SCATTER_COUNT = 10


class ResolvedOptions(NamedTuple):
    """The options as they apply to one sample, with every default filled in."""

    terms: tuple[str, ...]
    hierarchical: bool
    limits: tuple[SurveyLimit, ...]
    scatter: str | None  # None for standardised magnitudes, whose errors include it
    own_scatter: tuple[str, ...]  # the groups of calibrators that have a separate scatter
    common_errors: tuple[CommonError, ...]
    split: bool
    outliers: bool
    share_hosts: bool
    pivots: dict[str, float]
    peculiar_velocity: float

    @property
    def selection(self) -> bool:
        return bool(self.limits)

    def to_dict(self) -> dict[str, Any]:
        """Return the options as JSON values."""
        surveys = [
            {"label": label, "count": len(rows), "depth": depth, "roll_off": roll_off}
            for label, rows, depth, roll_off, *_ in self.limits
        ]
        return self._asdict() | {
            "terms": list(self.terms),
            "selection": self.selection,
            "limits": surveys,
            "own_scatter": list(self.own_scatter),
            "common_errors": {error.label or "all": error.error for error in self.common_errors},
            "pivots": dict(self.pivots),
        }


def resolve_options(options: Options, sample: Sample) -> ResolvedOptions:
    """Resolve ``options`` for ``sample``. Raise ``InputError`` for any that cannot apply to it."""
    hierarchical = options.hierarchical and not sample.standardised
    for name, is_requested in (("selection", options.selection), ("outliers", options.outliers)):
        if is_requested and not hierarchical:
            raise InputError(
                f"'{name}' needs a hierarchical fit of magnitudes not yet standardised."
            )
    if options.split and (sample.standardised or not sample.measures_h0):
        raise InputError("'split' needs calibrators and a Hubble flow, not yet standardised.")
    terms = sample.terms if options.terms is None else as_terms(options.terms)
    means = {term: sample.get_observable(term).mean() for term in terms}
    selection = hierarchical if options.selection is None else options.selection
    return ResolvedOptions(
        terms=terms,
        hierarchical=hierarchical,
        limits=_resolve_limits(options, sample) if selection else (),
        scatter=None if sample.standardised else options.scatter,
        own_scatter=_select_separate_scatter_groups(options, sample),
        common_errors=resolve_common_errors(sample, options.common_error),
        split=options.split,
        outliers=options.outliers,
        share_hosts=options.share_hosts,
        pivots={term: float(options.pivots.get(term, means[term])) for term in terms},
        peculiar_velocity=float(options.peculiar_velocity),
    )


def _resolve_limits(options: Options, sample: Sample) -> tuple[SurveyLimit, ...]:
    limits = resolve_survey_limits(sample, options.depth, options.roll_off)
    prior = options.priors.get("depth")
    if not limits and isinstance(prior, Normal | Range):  # the prior supplies a depth
        centre = prior.mean if isinstance(prior, Normal) else (prior.low + prior.high) / 2
        limits = resolve_survey_limits(sample, centre, options.roll_off)
    is_requested = options.selection or options.roll_off is not None
    if is_requested and not limits and not sample.calibrator.all():
        raise InputError("Selection needs the survey's depth. Give it, as an option or a column.")
    for limit in limits:
        if limit.format_parameter_name("depth") not in options.priors:
            limit.validate_depth(sample)
    return limits


def _select_separate_scatter_groups(options: Options, sample: Sample) -> tuple[str, ...]:
    if sample.standardised or options.scatter == "shared":
        return ()
    sizes = pd.Series(sample["group"][sample.calibrator]).value_counts(sort=False)
    if options.scatter == "auto" and sample.measures_h0 and not sample.sccala_conventions:
        sizes = sizes[sizes >= MIN_SEPARATE_SCATTER_COUNT]
    return tuple(sizes.index)
