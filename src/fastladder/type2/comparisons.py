"""Tests of whether the calibrators, the Hubble flow and other samples are one population."""

from functools import cache
from typing import Any

import numpy as np
import pandas as pd
lazy from scipy import stats

from fastladder.errors import InputError, format_names
from fastladder.inference.saved_fit import raise_if_saved
from fastladder.options.type2 import TERMS
from fastladder.tables.columns import Columns
from fastladder.type2.base_fit import BaseCandleFit
from fastladder.type2.model import CandleFit
from fastladder.type2.sample import Sample
from fastladder.type2.tables import VALID_RANGES
from fastladder.validation import Floats, Mask, as_count, as_seed
from fastladder_kernels.maths.random import Purpose
from fastladder_kernels.maths.streams import generate_normals

LUMINOSITY = "luminosity"  # the unstandardised absolute magnitude
QUANTITY_COLUMNS = (*TERMS, "absolute_magnitude")  # the column names in an external sample


def _compute_ks_tests(values: Floats, is_calibrator: Mask) -> Floats:
    """Return D and the exact two-sided p-value for each row of ``values``: (rows, 2)."""
    order = values.argsort(axis=1)
    # The difference of the empirical CDFs, times both counts so that it is an integer.
    cdf_differences = np.where(is_calibrator, (~is_calibrator).sum(), -is_calibrator.sum())[
        order
    ].cumsum(axis=1)
    is_last_tie = np.diff(np.take_along_axis(values, order, 1), append=np.inf) > 0
    statistics = np.where(is_last_tie, abs(cdf_differences), 0).max(axis=1)

    @cache
    def run_test(statistic: int) -> tuple[float, float]:  # the exact p-value depends on D alone
        row = values[np.argmax(statistics == statistic)]
        return tuple(stats.ks_2samp(row[is_calibrator], row[~is_calibrator], method="exact"))

    return np.array([run_test(statistic) for statistic in statistics])


def _require_candle_fit(fit: object) -> None:
    if not isinstance(fit, BaseCandleFit):
        raise InputError(f"A comparison needs a fit of Type II-P supernovae, not {fit!r}.")


def get_fit_quantities(fit: BaseCandleFit) -> dict[str, pd.DataFrame]:
    """Return v, c, a and, given distances, the luminosity, for "hubble_flow" and "calibrators"."""
    _require_candle_fit(fit)
    table = fit.residuals().rename(columns={"raw": LUMINOSITY})
    names = [*TERMS, LUMINOSITY] if table["calibrator"].any() else list(TERMS)
    return {
        "calibrators" if calibrator else "hubble_flow": rows.filter(names)
        for calibrator, rows in table.groupby("calibrator")
    }


def read_external_quantities(external: Any) -> dict[str, Floats]:
    """Read those of ``QUANTITY_COLUMNS`` that a ``Sample`` or table has, without empty cells."""
    reader = Columns("outside", external.table if isinstance(external, Sample) else external)
    reader = reader.apply_synonyms({"colour": ["color"]})
    quantities = {}
    for name, column in zip((*TERMS, LUMINOSITY), QUANTITY_COLUMNS, strict=True):
        values = reader.read_optional(column, *VALID_RANGES[column], allow_missing=True)
        if np.isfinite(values).any():
            quantities[name] = values[np.isfinite(values)]
    if not quantities:
        raise InputError(
            f"{reader.source} needs one of the columns {format_names(QUANTITY_COLUMNS)}."
        )
    return quantities


def compare_with(fit: BaseCandleFit, outside: Any) -> pd.DataFrame:
    """Run Kolmogorov-Smirnov tests of the Hubble flow and the calibrators against other data.

    Parameters
    ----------
    fit
        A fit of Type II-P supernovae, which may be a saved one.
    outside
        A ``Sample``, or a table with any of velocity (km/s), colour, ae and absolute_magnitude, at
        the fit's phase and in its bands.

    Returns
    -------
    pandas.DataFrame
        A row per sample and quantity, with both counts and means, ``D`` and the two-sided
        ``p_value``, which is exact for up to 10,000 supernovae.
    """
    external = read_external_quantities(outside)
    rows = []
    for subsample, table in get_fit_quantities(fit).items():
        for name in table.columns.intersection(list(external)):
            fit_values = table[name].to_numpy()
            external_values = external[name]
            test = stats.ks_2samp(fit_values, external_values)
            rows.append(
                (
                    subsample,
                    name,
                    len(fit_values),
                    fit_values.mean(),
                    len(external_values),
                    external_values.mean(),
                    *test[:2],
                )
            )
    if not rows:
        raise InputError(
            f"The outside sample has {format_names(external)}, and the fit has none of them."
        )
    columns = ["count", "mean", "outside_count", "outside_mean", "D", "p_value"]
    index = ["sample", "quantity"]
    return pd.DataFrame(rows, columns=index + columns).set_index(index)


def compare_samples(fit: CandleFit, draws: int = 1000, seed: int = 0) -> pd.DataFrame:
    """Run two-sample Kolmogorov-Smirnov tests of the calibrators against the Hubble flow.

    Returns
    -------
    pandas.DataFrame
        A row for each observable and for the ``luminosity``, which is the unstandardised absolute
        magnitude at the fit's median H0. The columns are both means, ``D``, the exact ``p_value``,
        and ``perturbed_p_value``: its median over ``draws`` copies of the data with added noise
        of the size of their errors.
    """
    raise_if_saved(fit)
    _require_candle_fit(fit)
    sample = fit.model.sample
    if not sample.measures_h0:
        raise InputError("A comparison needs both calibrators and a Hubble flow.")
    seed = as_seed(seed)
    draws = as_count("draws", draws, 1, max(100_000_000 // len(sample), 1000))
    data = fit.model.likelihood.columns
    is_calibrator = sample.calibrator
    quantities = {term: (sample[term], sample[f"{term}_error"]) for term in sample.terms}
    quantities[LUMINOSITY] = (
        fit.residuals()["raw"].to_numpy(),
        np.sqrt(data.variance + data.shared_error**2),
    )
    rows = {}
    for k, (name, (values, errors)) in enumerate(quantities.items()):
        noise = generate_normals((seed, Purpose.TYPE2_PERTURBATIONS.value, k), draws, len(values))
        tests = _compute_ks_tests(np.vstack([values, values + errors * noise]), is_calibrator)
        rows[name] = (
            values[~is_calibrator].mean(),
            values[is_calibrator].mean(),
            *tests[0],
            np.median(tests[1:, 1]),
        )
    columns = ["hubble_flow_mean", "calibrator_mean", "D", "p_value", "perturbed_p_value"]
    return pd.DataFrame.from_dict(rows, orient="index", columns=columns).rename_axis("quantity")
