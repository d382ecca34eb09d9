"""Check that an analysis was given the kind of model or fit that it requires."""

from fastladder.errors import InputError
from fastladder.inference.saved_fit import raise_if_saved
from fastladder.ladder.model.fit import LadderFit
from fastladder.ladder.model.mock_inputs import find_h0_name
from fastladder.ladder.model.model import Model


def require_ladder_fit(fit: object, task: str) -> LadderFit:
    """Return ``fit``, or raise an ``InputError`` naming ``task`` unless it is a ladder's fit."""
    raise_if_saved(fit)
    if not isinstance(fit, LadderFit):
        raise InputError(f"{task} needs the fit of a ladder's Model, not a {type(fit).__name__}.")
    return fit


def get_h0_index(model: Model) -> int:
    """Return the index of 5 log10 H0 in theta. Raise ``InputError`` if it is fixed or absent."""
    if not model.h0_parameter:
        raise InputError("This needs a model that fits H0, but `model` fixes or lacks it.")
    return model.names.index(model.h0_parameter)


def require_h0_name(model: Model) -> str:
    """Return the name of 5 log10 H0, free or fixed. Raise ``InputError`` if it is absent."""
    if (name := find_h0_name(model.likelihood)) is None:
        raise InputError("This needs a ladder with H0, but `model` has no such parameter.")
    return name
