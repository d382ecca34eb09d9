"""Forecast the error of H0 with planned rows that are not yet measured."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fastladder.errors import ConvergenceError, InputError
from fastladder.execution.threads import serial_blas
from fastladder.ladder.analysis.bounded_normal import LogH0Estimate
from fastladder.ladder.analysis.posterior_errors import (
    DEFAULT_DRAW_COUNT,
    ErrorSampling,
    estimate_with_posterior_error,
)
from fastladder.ladder.analysis.row_removal import attach_data_provenance
from fastladder.ladder.data.hubble_flow import HubbleFlow
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.row_ids import find_row_indices
from fastladder.ladder.data.schema import Kind, Role
from fastladder.ladder.data.system import MAX_ROWS
from fastladder.ladder.model.mocks import require_ladder_model
from fastladder.ladder.model.model import Model
from fastladder.ladder.model.structure import Structure
from fastladder.tables.columns import Columns
from fastladder.tables.frames import ResultTable
from fastladder.validation import Floats, Mask, as_count

_PLACEHOLDER_MAGNITUDE = 30.0  # passes validation, and is replaced by the model's prediction
_MIN_DRAWS_PER_MOCK = 2000
_MEASURED_COLUMN = "measured_already"  # a column that marks the old rows


def _expand_planned_rows(description: str, plan: Any, **defaults: float) -> pd.DataFrame:
    """Return ``plan`` with each line repeated ``count`` times, and any missing ``defaults``."""
    table = Columns(description, plan)
    counts = table.read_optional("count", 1, MAX_ROWS, 1.0)
    table.raise_if_any(counts % 1 > 0, "count", "is not a whole number")
    if counts.sum() > MAX_ROWS:
        raise InputError(f"{table.source} plans more than the limit of {MAX_ROWS:,} rows.")
    missing = {name: value for name, value in defaults.items() if not table.has_column(name)}
    return table.table.assign(**missing).iloc[np.repeat(np.arange(len(table)), counts.astype(int))]


def _add_planned_rows(ladder: Ladder, part: str, plan: Any) -> Ladder:
    if part == "cepheids":
        stars = ladder.rows[ladder.get_row_mask(Kind.CEPHEID)].filter(["period", "metallicity"])
        return ladder.with_cepheids(
            _expand_planned_rows(part, plan, magnitude=_PLACEHOLDER_MAGNITUDE, **stars.median())
        )
    if part == "anchors":
        return ladder.with_anchors(_expand_planned_rows(part, plan, modulus=_PLACEHOLDER_MAGNITUDE))
    if part == "distances":
        return ladder.with_distances(
            _expand_planned_rows(part, plan, modulus=_PLACEHOLDER_MAGNITUDE)
        )
    if part == "supernovae":
        return ladder.with_supernovae(
            _expand_planned_rows(part, plan, magnitude=_PLACEHOLDER_MAGNITUDE)
        )
    table = _expand_planned_rows(part, plan, magnitude=_PLACEHOLDER_MAGNITUDE)
    return ladder.with_supernovae(HubbleFlow(table, magnitude_system=ladder.magnitude_system))


def _predict_linear_mean(model: Model, ladder: Ladder) -> Floats:
    """Return ``ladder.design`` times the model's mode, with a new host at the median distance."""
    point = model.likelihood.coefficients(model.laplace.point)
    fitted = dict(zip(model.ladder.names, point, strict=False))
    median_modulus = np.median(point[model.ladder.columns_of(Role.DISTANCE)])
    values = [
        fitted.get(name, median_modulus if role is Role.DISTANCE else 0.0)
        for name, role, _ in ladder.parameters
    ]
    return ladder.design @ np.array(values)


def _predict_planned_rows(model: Model, ladder: Ladder, planned_mask: Mask) -> Floats:
    """Return the planned rows' mean at the model's mode, including the effect of its components.

    A parameter that only planned rows have takes its value from their linear mean in ``ladder.y``.
    """
    extended = model.unclipped.variant(ladder)
    mode = dict(zip(model.names, model.laplace.point, strict=True))
    initial_values = zip(extended.names, extended.initial_estimate.point, strict=True)
    theta = np.array([mode.get(name, value) for name, value in initial_values])
    indices = find_row_indices(ladder.row_ids[planned_mask], extended.ladder.row_ids)
    return extended.likelihood.predict_mean(theta)[indices]


def _has_constant_relative_error(model: Model) -> bool:
    """Return whether the posterior is normal, so that the sd of log H0 is independent of y."""
    is_linear = model.structure is Structure.CLOSED_FORM and model.unclipped is model
    return is_linear and model.closed_form() is not None


def _generate_mock_ladders(model: Model, ladder: Ladder, count: int, seed: int) -> list[Ladder]:
    """Return ``ladder`` with the planned rows predicted, plus noise if H0's error depends on it."""
    planned_mask = ladder.rows[_MEASURED_COLUMN].isna().to_numpy()
    y = np.where(planned_mask, _predict_linear_mean(model, ladder), ladder.y)
    ladder = replace(ladder, y=y, rescaled=None)
    is_clipped = model.unclipped is not model
    if _has_constant_relative_error(model):
        return [ladder]
    y = y.copy()
    y[planned_mask] = _predict_planned_rows(model, ladder, planned_mask)
    if model.likelihood.is_gaussian and not (
        is_clipped or model.structure is Structure.HIERARCHICAL
    ):
        return [replace(ladder, y=y)]
    errors = np.where(planned_mask, np.sqrt(ladder.covariance.variances), 0.0)
    generator = np.random.default_rng(seed)
    return [
        replace(ladder, y=y + errors * generator.standard_normal(len(errors))) for _ in range(count)
    ]


def _estimate_or_raise(model: Model, sampling: ErrorSampling) -> LogH0Estimate:
    estimate = estimate_with_posterior_error(model, sampling)
    if np.isnan(estimate.h0_sd):
        raise ConvergenceError(estimate.note)
    return estimate


def _compute_relative_error(model: Model, ladders: list[Ladder], sampling: ErrorSampling) -> float:
    """Return the mean of H0's posterior sd over H0 for ``ladders``, which share the draws."""
    draws = max(sampling.draws // len(ladders), min(sampling.draws, _MIN_DRAWS_PER_MOCK))
    estimates = [  # distinct seeds, so that the Monte Carlo errors average out
        _estimate_or_raise(
            model.variant(ladder), sampling._replace(draws=draws, seed=sampling.seed ^ index)
        )
        for index, ladder in enumerate(ladders)
    ]
    return float(np.mean([estimate.h0_sd / estimate.h0 for estimate in estimates]))


@serial_blas
def forecast(
    model: Model,
    *,
    cepheids: Any = None,
    anchors: Any = None,
    distances: Any = None,
    supernovae: Any = None,
    flow: Any = None,
    mocks: int = 10,
    draws: int = DEFAULT_DRAW_COUNT,
    seed: int = 0,
    threads: int | None = None,
) -> ResultTable:
    """Return the error of H0 now, and as each table of planned rows is added to those before it.

    The tables are those of ``Ladder.with_cepheids``, ``with_anchors``, ``with_distances``,
    ``with_supernovae`` and ``HubbleFlow``, without magnitudes or moduli. A column ``count`` repeats
    a line. Cepheids with no ``period`` or ``metallicity`` get the ladder's medians.

    The columns are the number of ``rows``, the posterior ``sd`` of H0 (km/s/Mpc), and that in
    ``percent``. For a robust, clipped or hierarchical model, ``sd`` is the mean over ``mocks`` sets
    of planned rows with Gaussian noise. If it has no closed form, it is sampled with ``draws``,
    ``seed`` and ``threads``.

    >>> import fastladder as fl
    >>> plan = {"host": ["n4258"], "error": [0.01]}
    >>> list(fl.forecast(fl.Model(fl.load("example")), anchors=plan).index)
    ['now', 'with anchors']
    """
    require_ladder_model(model, "A forecast")
    parts = {
        "cepheids": cepheids,
        "anchors": anchors,
        "distances": distances,
        "supernovae": supernovae,
        "flow": flow,
    }
    plans = {part: plan for part, plan in parts.items() if plan is not None}
    if not plans:
        raise InputError("A forecast needs at least one table of planned rows.")
    count = as_count("mocks", mocks)
    sampling = ErrorSampling.from_arguments(as_count("draws", draws), seed, threads)
    current = _estimate_or_raise(model, sampling)
    ladder = model.input_ladder
    source = replace(ladder.source, blinded=False)  # planned rows take any offset from the fit
    ladder = replace(ladder, rows=ladder.rows.assign(**{_MEASURED_COLUMN: True}), source=source)
    table = {"now": (len(ladder.y), current.h0_sd / current.h0)}
    for part, plan in plans.items():
        ladder = _add_planned_rows(ladder, part, plan)
        mock_ladders = _generate_mock_ladders(model, ladder, count, sampling.seed)
        relative_error = _compute_relative_error(model, mock_ladders, sampling)
        table[f"with {part}"] = (len(ladder.y), relative_error)
    result = pd.DataFrame(table.values(), pd.Index(table, name="plan"), ["rows", "sd"])
    fraction = result["sd"]
    return attach_data_provenance(
        result.assign(sd=current.h0 * fraction, percent=100 * fraction), model
    )
