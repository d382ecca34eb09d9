"""H0 from subsets of a ladder's rows: subsets of its calibrators, and fast Gaussian fits."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from fastladder.distances import LOG_H0_PER_MAGNITUDE
from fastladder.errors import InputError, require_choice
from fastladder.execution.threads import ProgressCallback, report_progress, serial_blas
from fastladder.inference.closed_form import ClosedForm, Estimate
from fastladder.inference.priors import Prior
from fastladder.ladder.analysis.posterior_errors import (
    DEFAULT_DRAW_COUNT,
    ErrorSampling,
    RemovalEstimator,
)
from fastladder.ladder.analysis.row_removal import attach_data_provenance
from fastladder.ladder.data.cuts import get_supernova_names, match_row_names
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.schema import Kind
from fastladder.ladder.model.mocks import require_ladder_model
from fastladder.ladder.model.model import Model
from fastladder.linalg.covariance import compute_weighted_gram
from fastladder.linalg.normal_equations import NormalEquations
from fastladder.tables.frames import ResultTable
from fastladder.validation import Floats, Mask, as_count, as_seed

_MAX_SUBSETS = 1_000_000


class GaussianFit(NamedTuple):
    """The result of ``fit_row_subset``."""

    h0: Estimate
    chi2: float
    dof: int


def fit_row_subset(ladder: Ladder, row_mask: Mask, y: Floats) -> GaussianFit:
    """Fit ``y[row_mask]`` by least squares under flat priors; the rows must be independent."""
    assert not ladder.covariance.blocks
    weights = np.where(row_mask, 1 / ladder.covariance.variances, 0.0)
    matrix = compute_weighted_gram(ladder.design, weights)
    columns = np.flatnonzero(matrix.diagonal())
    names = [ladder.names[column] for column in columns]
    information_vector = (ladder.design.T @ (weights * y))[columns]
    equations = NormalEquations(
        np.zeros(len(columns)), math.nan, information_vector, matrix[columns][:, columns], 0.0
    )
    solution = equations.solve(Prior(len(columns)), names)
    point = np.zeros(len(matrix))
    point[columns] = solution.mean
    chi2 = float(weights @ (y - ladder.design @ point) ** 2)
    h0 = ClosedForm.from_normal(names, *solution, ladder.h0_parameter).estimate("H0")
    return GaussianFit(h0, chi2, int(row_mask.sum()) - len(columns))


def _draw_subsets(names: np.ndarray, count: int, size: Any, seed: int) -> dict[Any, list[str]]:
    if size is None:
        raise InputError("Random subsets need a size: pass `size`, the calibrators per subset.")
    size = as_count("size", size, maximum=len(names))
    generator = np.random.default_rng(as_seed(seed))
    selections = (generator.choice(len(names), size, replace=False) for _ in range(count))
    return {number: list(names[np.sort(indices)]) for number, indices in enumerate(selections)}


def _validate_subsets(subsets: Any, size: Any) -> dict[Any, list[str]]:
    if size is not None:
        raise InputError(f"`size` applies only to random subsets; got size={size!r} with a list.")
    members = {}
    for label, names in subsets.items() if isinstance(subsets, Mapping) else enumerate(subsets):
        is_collection = isinstance(names, Iterable) and not isinstance(names, str)
        members[label] = list(names) if is_collection else []  # an iterator can be read only once
        if not members[label]:
            raise InputError(
                f"The subset {label!r} must be a non-empty list of names; got {names!r}."
            )
    return members


@serial_blas
def calibrator_subsets(
    model: Model,
    subsets: int | Mapping[str, Iterable[str]] | Iterable[Iterable[str]] = 1000,
    *,
    size: int | None = None,
    by: Literal["supernova", "host"] = "supernova",
    draws: int = DEFAULT_DRAW_COUNT,
    seed: int = 0,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
) -> ResultTable:
    """Return H0 with only some of the Type Ia calibrators; their hosts retain all other rows.

    ``subsets`` lists the names that each subset retains, or is a number of random subsets of
    ``size``. Names are of supernovae or, with ``by="host"``, of their hosts. The table has ``H0``
    and its ``sd``, as in ``leave_one_out``, its ``shift`` from the full fit, and the ``members``.
    ``shift_sd`` is the standard deviation of the shift under noise alone, and ``pull`` their ratio.
    ``draws`` and ``threads`` are as in ``leave_one_out``, and a ``note`` explains a missing ``sd``.

    >>> import fastladder as fl
    >>> len(fl.calibrator_subsets(fl.Model(fl.load("example")), 5, size=10))
    5
    """
    require_ladder_model(model, "`calibrator_subsets`")
    require_choice("by", by, ("supernova", "host"))
    estimator = RemovalEstimator(model, ErrorSampling.from_arguments(draws, seed, threads))
    ladder = model.ladder
    rows = np.flatnonzero(ladder.dependencies.calibrator_mask & ladder.get_row_mask(Kind.SUPERNOVA))
    if not len(rows):
        raise InputError("The ladder's rows name no Type Ia calibrators with their hosts.")
    all_labels = get_supernova_names(ladder.rows) if by == "supernova" else ladder.rows["host"]
    labels = np.asarray(all_labels, dtype=object)[rows]
    if isinstance(subsets, Iterable):
        members = _validate_subsets(subsets, size)
        retained_masks = [match_row_names(by, names, labels) for names in members.values()]
    else:
        count = as_count("subsets", subsets, maximum=_MAX_SUBSETS)
        members = _draw_subsets(pd.unique(labels), count, size, seed)
        retained_masks = [np.isin(labels, names) for names in members.values()]
    full_estimate = estimator.estimate_with_all_rows()
    estimates = [
        full_estimate if mask.all() else estimator.estimate_without(rows[~mask])
        for mask in report_progress(retained_masks, "Subsets", progress)
    ]
    value, sd, h0_sd = np.array([estimate[:3] for estimate in estimates]).reshape(-1, 3).T
    h0 = np.exp(LOG_H0_PER_MAGNITUDE * value)
    # For nested samples, the variance of the shift is the difference of the two variances.
    shift_sd = np.sqrt(np.where(sd > full_estimate.sd, sd**2 - full_estimate.sd**2, np.nan))
    columns = {
        "H0": h0,
        "sd": h0_sd,
        "shift": h0 - full_estimate.h0,
        "shift_sd": h0 * LOG_H0_PER_MAGNITUDE * shift_sd,
        "pull": (value - full_estimate.value) / shift_sd,
        "members": [" ".join(map(str, names)) for names in members.values()],
        "note": [estimate.note for estimate in estimates],
    }
    return attach_data_provenance(
        pd.DataFrame(columns, pd.Index(list(members), name="subset")), model
    )
