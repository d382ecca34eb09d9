"""The list of built-in components, and the components that a model's options select."""

from collections.abc import Sequence

from fastladder.ladder.components.base import Component, OptionComponent
from fastladder.ladder.components.cepheid_selection import CepheidSelection
from fastladder.ladder.components.colour_noise import ColourNoise
from fastladder.ladder.components.distance_prior import VolumePrior
from fastladder.ladder.components.expansion import ExpansionHistory
from fastladder.ladder.components.milky_way import MilkyWayRung
from fastladder.ladder.components.period_luminosity import PeriodBreak, SeparateSlopes
from fastladder.ladder.components.reddening import ReddeningRatio
from fastladder.ladder.components.resolved_options import ResolvedOptions
from fastladder.ladder.components.row_cuts import ConstraintCut, RejectedRowCut
from fastladder.ladder.components.sample_limits import FlowSelection, HostSelection
from fastladder.ladder.components.user import UserColumns, as_component
from fastladder.ladder.components.velocities import HostRedshifts
from fastladder.ladder.data.ladder import Ladder

# Within a stage, and among the contributions, this is the order of application and so of theta.
BUILT_IN_COMPONENTS: tuple[type[OptionComponent], ...] = (
    RejectedRowCut,
    MilkyWayRung,
    ConstraintCut,
    ColourNoise,
    UserColumns,
    PeriodBreak,
    SeparateSlopes,
    CepheidSelection,
    ExpansionHistory,
    HostRedshifts,
    HostSelection,
    FlowSelection,
    ReddeningRatio,
    VolumePrior,
)


def build_components(
    component_types: Sequence[type[OptionComponent]], options: ResolvedOptions, ladder: Ladder
) -> list[Component]:
    """Return the components of a model of ``ladder``: those of its options, then its ``terms``."""
    components: list[Component] = [
        component
        for component_type in component_types
        if (component := component_type.from_options(options, ladder)) is not None
    ]
    for term in options.terms:
        components.append(as_component(term, ladder))
    return components
