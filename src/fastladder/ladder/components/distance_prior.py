"""The component that validates and documents the volume prior on distances."""

from typing import Self

from fastladder.errors import InputError
from fastladder.ladder.components.base import Contribution, ModelContext, OptionComponent
from fastladder.ladder.components.cepheid_selection import SELECTION_CITATION
from fastladder.ladder.components.resolved_options import ResolvedOptions
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.schema import Role

_UNMODELLED_SELECTION_WARNING = (
    "The volume prior, with no model of how hosts were chosen, lowers H0 in every simulation of a "
    "limited sample. host_limit= models that choice."
)


class VolumePrior(OptionComponent):
    """The requirements, warning and citation of ``distance_prior="volume"``.

    Its density is no part of the likelihood: ``build_prior`` adds that.
    """

    option = "distance_prior"

    @classmethod
    def from_options(cls, options: ResolvedOptions, ladder: Ladder) -> Self | None:
        return cls("volume") if options.distance_prior == "volume" else None

    def build_contribution(self, context: ModelContext) -> Contribution:
        if not len(context.ladder.columns_of(Role.DISTANCE)):
            raise InputError("The volume prior needs distance moduli: name those columns 'mu_...'.")
        warnings = () if context.options.host_limit else (_UNMODELLED_SELECTION_WARNING,)
        return Contribution(warnings=warnings, citations=(SELECTION_CITATION,))
