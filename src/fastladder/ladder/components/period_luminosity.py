"""The components that add slopes to the period-luminosity relation. Each adds to ``b_W``."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from fastladder.errors import InputError, require_choice
from fastladder.galaxies import normalise_host_name
from fastladder.ladder.components.base import Contribution, ModelContext, OptionComponent, Stage
from fastladder.ladder.components.resolved_options import ResolvedOptions
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.schema import Parameter, Role


def _get_periods(ladder: Ladder) -> pd.Series:
    if "period" not in ladder.rows:
        raise InputError("Further slopes need a 'period' column in the ladder's rows.")
    return ladder.rows["period"]


def find_removed_hosts(old: Ladder, new: Ladder) -> set[str]:
    """Return the hosts that have rows in ``old`` and none in ``new``."""
    return set(old.rows["host"].unique()) - set(new.rows["host"].unique())


class PeriodBreak(OptionComponent):
    """The slope ``db_W_short``, which applies below ``period_break`` days."""

    option = "period_break"
    stage = Stage.COLUMNS

    def transform_ladder(self, ladder: Ladder) -> Ladder:
        periods = _get_periods(ladder)
        if not periods.min() < self.value < periods.max():
            raise InputError(f"period_break, {self.value} days, must lie among the periods.")
        log_break = math.log10(self.value)
        # The column is zero at ten days, where M_W is defined and constraint rows measure it.
        column = (np.log10(periods) - log_break).clip(upper=0) - min(1 - log_break, 0.0)
        return ladder.with_columns({Parameter("db_W_short", Role.EXTRA_SLOPE): column.fillna(0.0)})


@dataclass(frozen=True)
class SeparateSlopes(OptionComponent):
    """A slope ``db_W_<host>`` for each named host, or for all but the one with the most stars.

    The relations cross at ``log_pivot``, the Cepheids' mean log10 period. At a period outside the
    data, such as ten days for a distant host, a distance would be an extrapolation along the host's
    own slope. The mean is taken before clipping, so that all mocks of a model share it.
    """

    log_pivot: float
    option = "separate_slopes"
    stage = Stage.COLUMNS

    @classmethod
    def from_options(cls, options: ResolvedOptions, ladder: Ladder) -> Self | None:
        if not options.separate_slopes:
            return None
        return cls(options.separate_slopes, float(np.log10(_get_periods(ladder)).mean()))

    def transform_ladder(self, ladder: Ladder) -> Ladder:
        log_periods = np.log10(_get_periods(ladder))
        row_hosts = ladder.rows["host"]
        hosts = list(row_hosts[log_periods.notna()].value_counts().index)
        columns = {}
        for host in hosts[1:] if self.value is True else map(normalise_host_name, self.value):
            require_choice("host in separate_slopes", host, hosts)
            slope = Parameter(f"db_W_{host}", Role.EXTRA_SLOPE, host)
            columns[slope] = (log_periods - self.log_pivot).where(row_hosts == host).fillna(0.0)
        return ladder.with_columns(columns)

    def build_contribution(self, context: ModelContext) -> Contribution:
        warning = (
            "With separate_slopes, H0 depends on the period at which the hosts' relations cross, "
            f"which is the Cepheids' geometric mean, {10**self.log_pivot:.1f} "
            "days. For another pivot, add each host's slope with columns=."
        )
        return Contribution(warnings=(warning,))

    def restrict_to(self, old: Ladder, new: Ladder) -> Self | None:
        if self.value is True:
            return self
        removed = find_removed_hosts(old, new)
        hosts = tuple(host for host in self.value if normalise_host_name(host) not in removed)
        return replace(self, value=hosts) if hosts else None
