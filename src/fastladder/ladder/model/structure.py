"""``Structure``: the mathematical form of a model, which selects the algorithms that fit it."""

from enum import Enum, auto

from fastladder.inference.priors import Prior
from fastladder.ladder.model.likelihood import Likelihood


class Structure(Enum):
    """The form of a ladder's posterior.

    Attributes
    ----------
    CLOSED_FORM
        Normal, apart from the prior's bounds: one linear solve gives it.
    ROBUST_LINEAR
        A linear mean and heavy-tailed rows of fixed scale: reweighted least squares finds a mode.
    HIERARCHICAL
        The selection terms come from a population, whatever the other options are.
    GENERAL
        Any other: it needs a general optimiser.
    """

    CLOSED_FORM = auto()
    ROBUST_LINEAR = auto()
    HIERARCHICAL = auto()
    GENERAL = auto()


def is_normal_in_coefficients(likelihood: Likelihood, prior: Prior) -> bool:
    """Return whether the linear coefficients' posterior is normal, apart from its bounds."""
    return likelihood.is_gaussian and likelihood.is_normal and not prior.truncated


def classify_structure(likelihood: Likelihood, prior: Prior) -> Structure:
    """Return the structure of the posterior that ``likelihood`` and ``prior`` define."""
    if likelihood.selection.population_parameters:
        return Structure.HIERARCHICAL
    if is_normal_in_coefficients(likelihood, prior):
        return Structure.CLOSED_FORM
    if likelihood.is_linear and not (likelihood.is_gaussian or likelihood.noise.scatter_parameters):
        return Structure.ROBUST_LINEAR
    return Structure.GENERAL
