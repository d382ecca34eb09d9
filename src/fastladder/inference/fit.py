"""``Fit``: a model together with its posterior distribution."""

import math
from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fastladder.errors import InputError, require_choice
from fastladder.inference.base_fit import BaseFit
from fastladder.inference.chains import Chains
from fastladder.inference.closed_form import ClosedForm, Estimate
from fastladder.inference.containers import convert_to_arviz, convert_to_getdist
from fastladder.inference.target import Target
from fastladder.provenance import make_run_record
from fastladder.validation import Floats

type SummaryRow = dict[str, Any]  # one row of a table of fits, by column

_BOUND_MARGIN_SD = 0.25  # a draw within this many standard deviations is near a bound
_MAX_NEAR_BOUND_FRACTION = 2e-4


def _get_mode_column(name: str, parameter_names: Collection[str]) -> str:
    """Return the column of ``Fit.modes`` for a parameter, which may have a reserved name."""
    if name in ("mode", "share"):
        name += "_"
        while name in parameter_names:
            name += "_"
    return name


def _build_modes_table(fractions: Floats, locations: dict[str, Floats]) -> pd.DataFrame:
    columns = {_get_mode_column(name, locations): values for name, values in locations.items()}
    return pd.DataFrame({"share": fractions, **columns}).rename_axis("mode")


class Fit(BaseFit):
    """A posterior distribution, exact or sampled, as ``model.fit()`` returns it.

    Attributes
    ----------
    model
        The model that was fitted.
    solution
        The exact posterior, or the chains.
    """

    def __init__(self, model: Target, solution: ClosedForm | Chains, draws: int, seed: int):
        self.model = model
        self.solution = solution
        self.seed = seed
        self._draw_count = draws

    @property
    def sampled(self) -> bool:
        return isinstance(self.solution, Chains)

    @property
    def divergences(self) -> int:
        return self.solution.divergences if isinstance(self.solution, Chains) else 0

    def estimate(self, name: str) -> Estimate:
        derived_names = ["H0"] if self.model.h0_parameter else []
        valid_names = dict.fromkeys([*derived_names, *self.solution.names])
        if name == "H0" and name not in valid_names:
            raise InputError("This model does not fit H0: it is fixed, or no data measure it.")
        require_choice("parameter", name, valid_names)
        return self.solution.estimate(name)

    def summary(self) -> pd.DataFrame:
        return self.solution.summarise()

    @cached_property
    def draws(self) -> pd.DataFrame:
        """Equally weighted draws of the parameters and H0, with the chains concatenated."""
        if isinstance(self.solution, Chains):
            return pd.DataFrame(self.solution.pooled_draws.T, columns=self.solution.names)
        theta = self.solution.draw(self._draw_count, self.seed)[:, : self.model.ndim]
        return pd.DataFrame(self.model.reported(theta.clip(*self.model.bounds.T)))

    @cached_property
    def point(self) -> Floats:
        """Theta at the highest mode or, for draws with ``departures``, their mean: (ndim,)."""
        if self.departures:
            return self.draws[list(self.model.names)].to_numpy().mean(axis=0)
        return self.model.laplace.point

    @cached_property
    def mode(self) -> pd.Series:
        """The parameters, and H0, at ``point``: where the density of theta is highest."""
        return pd.Series(self.model.reported(self.point), dtype=float)

    def modes(self) -> pd.DataFrame:
        model = self.model
        if self.departures or not model.modes.is_multimodal:
            return _build_modes_table(np.ones(1), model.reported(self.point[None]))
        nearest = model.modes.find_nearest(self.draws[list(model.names)].to_numpy())
        fractions = np.bincount(nearest, minlength=len(model.modes.maxima)) / len(nearest)
        return _build_modes_table(fractions, model.reported(model.modes.points))

    @cached_property
    def chi2(self) -> float:
        """``model.chi2`` at the mode."""
        return self.model.chi2(self.point)

    def residuals(self) -> pd.DataFrame:
        return self.model.residuals(self.point)

    def simulate(self, n: int, seed: int = 0, start: int = 0) -> Floats:
        """Return the posterior-predictive mocks ``start`` to ``start + n``, shape (n, rows)."""
        raise self.model.make_unsupported_error("posterior-predictive mocks")

    @cached_property
    def shaped_by_bounds(self) -> list[str]:
        """The parameters whose draws reach the bounds of their prior.

        Their mean and sd depend on those bounds; their quantiles do so much less.
        """
        if not self.sampled:
            return []
        theta = self.draws[list(self.model.names)].to_numpy()
        lower, upper = self.model.bounds.T
        lower[self.model.prior.triangular_indices] = -np.inf  # their bound of zero is not a choice
        sd = theta.std(axis=0)
        bound_distance_sd = np.minimum(theta - lower, upper - theta) / sd
        near_fraction = (bound_distance_sd < _BOUND_MARGIN_SD).mean(axis=0)
        # In a long tail, even a few draws near a bound affect the variance.
        has_long_tail = np.abs(theta - theta.mean(axis=0)).max(axis=0) > 8 * sd
        is_affected = (near_fraction > _MAX_NEAR_BOUND_FRACTION) | (
            has_long_tail & (bound_distance_sd.min(axis=0) < 4 * _BOUND_MARGIN_SD)
        )
        names = np.array(self.model.names)[is_affected].tolist()
        return ["H0" if name == self.model.h0_parameter else name for name in names]

    def statistics(self) -> dict[str, Any]:
        if not isinstance(self.solution, Chains):
            return {"method": "closed form"}
        statistics = {
            "method": self.solution.method,
            "draws": self.solution.pooled_draws.shape[1],
            "divergences": self.divergences,
            "min_ess": float(self.solution.diagnostics["ess"].min()),
            "max_r_hat": float(self.solution.diagnostics["r_hat"].max()),
            "shaped_by_bounds": self.shaped_by_bounds,
        }
        if self.departures:
            statistics["departures"] = list(self.departures)
        elif self.model.modes.is_multimodal:
            names = self.model.get_discriminating_parameters()
            columns = ["share", *(_get_mode_column(name, self.mode.index) for name in names)]
            statistics["modes"] = self.modes()[columns].to_dict("records")
        return statistics

    @property
    def provenance(self) -> dict[str, Any]:
        return make_run_record(self.seed, **self.model.describe())

    def summarise_variant(self) -> SummaryRow:
        """Return this fit's row in the table of ``variants``.

        It has the estimate of H0, if the model fits H0, then ``rows``, ``chi2`` and ``note``. A
        family extends it with further columns.
        """
        estimate = self.h0._asdict() if self.model.h0_parameter else {}
        notes = ["The prior's bounds shape H0."] if "H0" in self.shaped_by_bounds else []
        if estimate and self.h0.has_long_tails:
            notes.append("H0 has long tails: quote q16, q50 and q84.")
        row_count = self.model.row_count
        return {
            **estimate,
            "rows": row_count,
            "chi2": math.nan if row_count is None else self.chi2,
            "note": " ".join(notes),
        }

    @property
    def _chain_count(self) -> int:
        return self.solution.values.shape[1] if isinstance(self.solution, Chains) else 1

    def to_arviz(self) -> Any:
        """Return the draws as ArviZ 0.23's ``InferenceData`` or ArviZ 1's ``DataTree``."""
        return convert_to_arviz(self.model, self.draws, self._chain_count)

    def to_getdist(self) -> Any:
        """Return the draws as GetDist's ``MCSamples``, with labels and the priors' bounds."""
        return convert_to_getdist(self.model, self.draws, self._chain_count)
