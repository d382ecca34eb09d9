"""The components that remove rows: rejected stars, and constraints that the user disabled."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fastladder.ladder.components.base import OptionComponent, Stage
from fastladder.ladder.components.resolved_options import ResolvedOptions, has_rejected_rows
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.schema import PARALLAX_OFFSET


class RejectedRowCut(OptionComponent):
    """Removes the stars that the data's authors rejected, unless ``keep_rejected`` is true."""

    option = "keep_rejected"
    stage = Stage.ROWS

    @classmethod
    def from_options(cls, options: ResolvedOptions, ladder: Ladder) -> Self | None:
        is_active = not options.keep_rejected and ladder.get_cached(has_rejected_rows)
        return cls(False) if is_active else None

    def transform_ladder(self, ladder: Ladder) -> Ladder:
        return ladder.get_cached(drop_rejected_rows)


def drop_rejected_rows(ladder: Ladder) -> Ladder:
    """Return ``ladder`` without the rows of its mask ``rejected``."""
    return ladder.subset(~ladder.rejected)


@dataclass(frozen=True)
class ConstraintCut(OptionComponent):
    """Removes the constraint rows that depend only on a parameter whose prior is None.

    Any prior on ``parallax_offset`` replaces its default one, which is such a row. ``value`` has
    the names of those parameters.
    """

    option = "priors"
    stage = Stage.ROWS

    @classmethod
    def from_options(cls, options: ResolvedOptions, ladder: Ladder) -> Self | None:
        if not options.priors:
            return None
        names = tuple(
            name
            for name, prior in options.priors.items()
            if prior is None or name == PARALLAX_OFFSET.name
        )
        return cls(names) if names else None

    @property
    def key(self) -> str:
        return f"{super().key}{self.value}"

    def transform_ladder(self, ladder: Ladder) -> Ladder:
        names = [name for name in self.value if name in ladder.names]
        return ladder.get_cached(_drop_constraints, *names) if names else ladder


def _drop_constraints(ladder: Ladder, *names: str) -> Ladder:
    design = ladder.design
    named_columns = design[:, [ladder.names.index(name) for name in names]]
    has_single_parameter = (np.diff(design.indptr) == 1) & (np.diff(named_columns.indptr) == 1)
    # The row with the offset's own name is the parallaxes' measurement of it.
    is_data = ladder.measured_mask | (ladder.rows["name"] == PARALLAX_OFFSET.name).to_numpy()
    removed_mask = has_single_parameter & ~is_data
    return ladder.subset(~removed_mask) if removed_mask.any() else ladder
