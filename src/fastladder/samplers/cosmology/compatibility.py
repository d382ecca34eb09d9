"""Check that the other likelihoods of a Cobaya or CosmoSIS fit are compatible with the ladder."""

from collections.abc import Sequence
from typing import NamedTuple

from fastladder.errors import InputError


class CompanionLikelihood(NamedTuple):
    """Another likelihood of the same fit.

    Attributes
    ----------
    has_incompatible_magnitudes
        It holds distance moduli (DES, Union3), or magnitudes yet to be standardised (JLA).
    """

    name: str
    has_cepheids: bool = False
    has_supernovae: bool = False
    has_incompatible_magnitudes: bool = False
    uses_magnitude: bool = False


class Labels(NamedTuple):
    """One framework's name of the parameter M_B, and its wording of the remedies."""

    magnitude_parameter: str
    disable_flow_option: str
    remove_cepheids_hint: str
    use_magnitude_hint: str


def validate_companion(companion: CompanionLikelihood, hubble_flow: bool, labels: Labels) -> None:
    """Raise ``InputError`` if data would count twice, or if M_B cannot calibrate ``companion``."""
    name = companion.name
    if companion.has_cepheids:
        raise InputError(
            f"{name} already holds Cepheid distances, which the ladder would count twice. Remove "
            f"it, or {labels.remove_cepheids_hint}. R22 with the flow pantheon_plus "
            "replaces Pantheon+SH0ES."
        )
    if not (companion.has_supernovae or companion.uses_magnitude):
        return
    if hubble_flow:
        raise InputError(
            f"{name} and the ladder would both count the Hubble-flow supernovae. Remove it, or "
            f"set {labels.disable_flow_option} for the ladder."
        )
    if companion.has_incompatible_magnitudes:
        raise InputError(
            f"{name} does not hold standardised B-band magnitudes, so the ladder's "
            f"{labels.magnitude_parameter} does not calibrate it. Use Pantheon+ or Pantheon."
        )
    if not companion.uses_magnitude:
        raise InputError(
            f"{name} does not use {labels.magnitude_parameter}, so the ladder cannot calibrate it. "
            f"{labels.use_magnitude_hint}."
        )


def validate_companions(
    companions: Sequence[CompanionLikelihood], hubble_flow: bool, labels: Labels
) -> None:
    """Validate each of ``companions``, and raise ``InputError`` if M_B would calibrate nothing."""
    for companion in companions:
        validate_companion(companion, hubble_flow, labels)
    if not (hubble_flow or any(companion.uses_magnitude for companion in companions)):
        raise InputError(
            f"With {labels.disable_flow_option} the ladder constrains {labels.magnitude_parameter} "
            f"alone, and no other likelihood uses {labels.magnitude_parameter}. "
            "Add a supernova likelihood that does."
        )
