"""``PreparedLadder``: a model's final rows and columns, as the input of another model."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from itertools import compress
from typing import Self

import numpy as np

from fastladder.ladder.data.ladder import Ladder

type AppliedComponents = Mapping[str, tuple[str, ...]]


@dataclass(frozen=True, eq=False, repr=False)
class PreparedLadder(Ladder):
    """A ladder that components have transformed already, so that none is applied twice.

    ``Model.with_data`` and ``Model.subset`` build their models on one.

    Attributes
    ----------
    applied_components
        By ``Component.key``, the names of the columns that the component appended.
    """

    applied_components: AppliedComponents = field(default_factory=dict)

    @classmethod
    def from_ladder(cls, ladder: Ladder, applied_components: AppliedComponents) -> Self:
        """Return ``ladder`` with a record of the components that were applied to it."""
        values = {entry.name: getattr(ladder, entry.name) for entry in fields(Ladder)}
        if applied_components:
            values["load_record"] = None  # a reload would not repeat the components
        return cls(**values, applied_components=applied_components)

    def drop_component_columns(self) -> Ladder:
        """Return these rows without the components' columns, which a model then builds again."""
        added_names = {name for names in self.applied_components.values() for name in names}
        if not added_names:
            return self
        is_retained = [name not in added_names for name in self.names]
        return replace(
            self,
            design=self.design[:, np.flatnonzero(is_retained)],
            parameters=tuple(compress(self.parameters, is_retained)),
            applied_components={
                key: names for key, names in self.applied_components.items() if not names
            },
        )
