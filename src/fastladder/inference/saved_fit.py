"""``SavedFit``: a fit that was read from its directory, with tables and a record but no model."""

import math
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any, NoReturn

import pandas as pd

from fastladder.errors import InputError, require_choice
from fastladder.inference.base_fit import BaseFit
from fastladder.inference.closed_form import Estimate, SampledEstimate

_NON_STATISTIC_KEYS = ("H0", "parameters", "provenance")


class MissingModelError(InputError, AttributeError):
    """A member that needs the model was requested from a ``SavedFit``.

    It is an ``AttributeError``, so ``hasattr`` and ``getattr`` with a default do not raise.
    """


def raise_if_saved(fit: object) -> None:
    """Raise ``MissingModelError``, which states the remedy, if ``fit`` is a ``SavedFit``."""
    if isinstance(fit, SavedFit):
        _raise_missing_model(fit)


def _raise_missing_model(fit: SavedFit) -> NoReturn:
    raise MissingModelError(
        "A saved fit holds its tables, but not its model. Build the model again, and fit it or "
        "call model.fit_from_draws(saved.draws[list(model.names)], 'saved')."
    )


class SavedFit(BaseFit):
    """The result of ``load_fit``, with every member of a ``Fit`` that does not need the model.

    Attributes
    ----------
    record
        The fit's ``to_dict()``.
    tables
        Every table in the directory, by the stem of its file name.
    figures
        The path of every figure in the directory, by its stem.
    omitted
        For each of the family's tables that is absent, the reason.
    """

    def __init__(
        self,
        record: dict[str, Any],
        tables: dict[str, pd.DataFrame],
        figures: dict[str, Path],
        omitted: Mapping[str, str],
    ) -> None:
        self.record = record
        self.tables = tables
        self.figures = figures
        self.omitted = omitted
        self.seed = record["provenance"]["seed"]
        self.departures = list(record.get("departures", ()))

    # The members of ``Fit`` that need the model.
    model = solution = point = simulate = to_arviz = to_getdist = property(_raise_missing_model)

    def table(self, name: str) -> pd.DataFrame:
        """Return a copy of ``tables[name]``, or raise ``InputError`` if it is absent."""
        if name not in self.tables:
            reason = self.omitted.get(name, "")
            raise InputError(f"This saved fit has no table of {name}. {reason}".strip())
        return self.tables[name].copy()

    def collect_tables(self) -> tuple[dict[str, pd.DataFrame], dict[str, str]]:
        return dict(self.tables), dict(self.omitted)

    @property
    def sampled(self) -> bool:
        return "r_hat" in self.tables["summary"]

    @property
    def divergences(self) -> int:
        return int(self.record.get("divergences", 0))

    @property
    def shaped_by_bounds(self) -> list[str]:
        return list(self.record.get("shaped_by_bounds", ()))

    @property
    def misfit(self) -> str:
        return str(self.record.get("misfit", ""))

    @property
    def chi2(self) -> float:
        if "chi2" not in self.record:
            raise InputError("This saved fit has no chi-square.")
        return float(self.record["chi2"])

    @property
    def draws(self) -> pd.DataFrame:
        return self.tables["draws"]

    @property
    def mode(self) -> pd.Series:
        return self.table("mode")["mode"].rename_axis(None).rename(None)

    @property
    def provenance(self) -> dict[str, Any]:
        return dict(deepcopy(self.record["provenance"]))

    def summary(self) -> pd.DataFrame:
        return self.table("summary").rename_axis(None)

    def estimate(self, name: str) -> Estimate:
        summary = self.tables["summary"]
        require_choice("parameter", name, list(summary.index))
        values = summary.loc[name, list(Estimate._fields)]
        return SampledEstimate.from_values(values, self.statistics().get("draws", math.inf))

    def modes(self) -> pd.DataFrame:
        return self.table("modes")

    def residuals(self) -> pd.DataFrame:
        return self.table("residuals")

    def statistics(self) -> dict[str, Any]:
        return {
            key: value for key, value in self.to_dict().items() if key not in _NON_STATISTIC_KEYS
        }

    def to_dict(self) -> dict[str, Any]:
        return deepcopy(self.record)
