"""``Pipeline``: a model's components, applied to its input ladder in one fixed order."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from fastladder.errors import InputError
from fastladder.ladder.components.base import Component, ModelContext, OptionComponent, Stage
from fastladder.ladder.components.prepared_ladder import AppliedComponents, PreparedLadder
from fastladder.ladder.components.registry import build_components
from fastladder.ladder.components.resolved_options import ResolvedOptions
from fastladder.ladder.data.ladder import Ladder
from fastladder.validation import Floats, Mask


class Pipeline:
    """The steps from an input ladder to the rows and columns that a model fits.

    The order is: cuts and added data, row transforms, sigma clipping, and then columns. So every
    column is evaluated on the final rows.

    Parameters
    ----------
    input_ladder, options
        The model's own.
    component_types
        The classes of component that ``options`` can turn on.
    retained_mask
        Which of the transformed rows survive clipping; None keeps all.
    parent
        Another pipeline. If it gives the same ladder, this one shares that and its caches.

    Attributes
    ----------
    ladder
        The final rows and columns.
    applied_components
        The components that have changed ``ladder``: see ``PreparedLadder``.
    """

    ladder: Ladder
    applied_components: AppliedComponents

    def __init__(
        self,
        input_ladder: Ladder,
        options: ResolvedOptions,
        component_types: Sequence[type[OptionComponent]],
        retained_mask: Mask | None = None,
        parent: Pipeline | None = None,
    ) -> None:
        self.input_ladder = input_ladder
        self.options = options
        self.component_types = component_types
        self.retained_mask = retained_mask
        self.components = build_components(component_types, options, input_ladder)
        transforms = self._get_transforms()
        if transforms and parent is not None and self._has_same_result(parent, transforms):
            self.ladder, self.applied_components = parent.ladder, parent.applied_components
            return
        self.ladder = input_ladder
        self.applied_components = (
            input_ladder.applied_components if isinstance(input_ladder, PreparedLadder) else {}
        )
        if transforms or retained_mask is not None:
            self._apply_transforms(transforms)

    @cached_property
    def components(self) -> list[Component]:
        """The components, which are built again after unpickling."""
        return build_components(self.component_types, self.options, self.input_ladder)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the components: only ``options`` can pickle a user's functions."""
        return {name: value for name, value in vars(self).items() if name != "components"}

    def _get_transforms(self) -> list[Component]:
        return [component for component in self.components if component.stage]

    def _has_same_result(self, parent: Pipeline, transforms: list[Component]) -> bool:
        return (
            parent.input_ladder is self.input_ladder
            and parent.retained_mask is self.retained_mask
            and are_same_components(parent._get_transforms(), transforms)
        )

    def _apply_transforms(self, transforms: list[Component]) -> None:
        pending = [entry for entry in transforms if entry.key not in self.applied_components]
        for stage in Stage:
            if stage is Stage.COLUMNS and self.retained_mask is not None:
                self.ladder = self.ladder.subset(self.retained_mask)
            for component in pending:
                if component.stage is stage:
                    self._apply_transform(component)

    def _apply_transform(self, component: Component) -> None:
        before = self.ladder
        self.ladder = component.transform_ladder(before)
        if self.ladder is before:
            return
        if component.stage is not Stage.ROWS and len(self.ladder.y) != len(before.y):
            raise InputError(
                f"{type(component).__name__} changed the number of rows from {len(before.y)} to "
                f"{len(self.ladder.y)}, so its `stage` must be Stage.ROWS."
            )
        names = self.applied_components.get(component.key, ())
        if component.stage is Stage.COLUMNS:
            names += tuple(self.ladder.names[len(before.names) :])
        self.applied_components = {**self.applied_components, component.key: names}

    def build_context(self) -> ModelContext:
        """Return the final ladder with the sum of every component's contribution."""
        context = ModelContext(self.ladder, self.options)
        for component in self.components:
            context.contribution += component.build_contribution(context)
        return context

    def mark_prepared(self, ladder: Ladder) -> PreparedLadder:
        """Return ``ladder``, which derives from ``self.ladder``, as the input of another model."""
        return PreparedLadder.from_ladder(ladder, self.applied_components)

    def compute_prior_offset(self) -> Floats:
        """Return what the distance prior adds to each row's datum, (rows,), in magnitudes.

        It is non-zero where a row summarises a fit under that prior, as after a Milky Way refit.
        """
        if self.options.distance_prior == "modulus":
            return np.zeros(len(self.ladder.y))
        options = self.options.override(distance_prior="modulus")
        reference = Pipeline(
            self.input_ladder, options, self.component_types, self.retained_mask, self
        )
        return self.ladder.y - reference.ladder.y


def are_same_components(first: Sequence[Component], second: Sequence[Component]) -> bool:
    """Return whether two lists hold equal components; a user's are compared by identity."""
    return len(first) == len(second) and all(
        one is other or (isinstance(one, OptionComponent) and one == other)
        for one, other in zip(first, second, strict=True)
    )
