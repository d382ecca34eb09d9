"""The ladder as a Cobaya likelihood. Importing this module imports Cobaya."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastladder.distances import SPEED_OF_LIGHT
from fastladder.errors import InputError
from fastladder.extras import import_extra
from fastladder.options.parsing import parse_boolean
from fastladder.options.values import Boolean
from fastladder.samplers.cosmology.calibration import Calibration
from fastladder.samplers.cosmology.call_stack import find_caller_variable
from fastladder.samplers.cosmology.compatibility import (
    CompanionLikelihood,
    Labels,
    validate_companions,
)
from fastladder.validation import Floats, Integers

import_extra("cobaya")

from cobaya.component import ComponentNotFoundError, get_component_class  # noqa: E402
from cobaya.likelihood import Likelihood  # noqa: E402
from cobaya.likelihoods.base_classes import SN  # noqa: E402
from cobaya.likelihoods.sn.pantheonplusshoes import PantheonPlusShoes  # noqa: E402
from cobaya.post import post  # noqa: E402
from cobaya.theories.cosmo import BoltzmannBase  # noqa: E402
from cobaya.tools import str_to_list  # noqa: E402

_DISTANCE_REQUIREMENT = "angular_diameter_distance"
_LABELS = Labels(
    magnitude_parameter="Mb",
    disable_flow_option="hubble_flow: false",
    remove_cepheids_hint="use sn.pantheonplus",
    use_magnitude_hint="Set its use_abs_mag: true",
)
_MAGNITUDE_PARAMETER = {
    "prior": {"min": -20.0, "max": -18.0},
    "ref": {"dist": "norm", "loc": -19.25, "scale": 0.03},
    "proposal": 0.01,
    "latex": "M_B",
}


class CobayaLadder(Likelihood):
    """``fastladder.samplers.CobayaLadder``: a likelihood of ``Mb`` and the theory's distances.

    Its options are those of ``fastladder.load``, ``Ladder.select``, ``Model`` and ``Calibration``.
    With ``use_abs_mag: false`` it integrates over ``Mb``, as Cobaya's own supernovae do.
    """

    type = "ladder"
    speed = 20_000
    use_abs_mag = True

    @classmethod
    def get_class_options(cls, input_options: Any = None) -> dict[str, Any]:
        options = dict.fromkeys(Calibration.option_names()) | super().get_class_options()
        sampled = _parse_use_abs_mag((input_options or {}).get("use_abs_mag", True))
        return options | {"params": {"Mb": _MAGNITUDE_PARAMETER} if sampled else {}}

    def initialize(self) -> None:
        options = {name: getattr(self, name) for name in Calibration.option_names()}
        self.use_abs_mag = _parse_use_abs_mag(self.use_abs_mag)
        self.calibration = Calibration.from_options(options)
        if not (self.use_abs_mag or self.calibration.hubble_flow):
            raise InputError("With hubble_flow: false the ladder gives Mb alone: keep use_abs_mag.")

    def get_requirements(self) -> dict[str, Any]:
        if not self.calibration.hubble_flow:
            return {}
        return {_DISTANCE_REQUIREMENT: {"z": self.calibration.redshifts}}

    def initialize_with_provider(self, provider: Any) -> None:
        super().initialize_with_provider(provider)
        likelihoods = provider.model.likelihood.items()
        companions = [
            _inspect_companion(name, other) for name, other in likelihoods if other is not self
        ]
        # cobaya.post builds a model of the added likelihoods only, and does not pass on the rest.
        if combined_info := find_caller_variable(post, "out_combined"):
            companions += [
                self._inspect_retained_companion(name, info or {})
                for name, info in combined_info["likelihood"].items()
                if name not in provider.model.likelihood
            ]
        validate_companions(companions, self.calibration.hubble_flow, _LABELS)
        self._redshift_indices = None
        if self.calibration.hubble_flow:
            self._redshift_indices = _find_redshift_indices(provider, self.calibration.redshifts)

    def _inspect_retained_companion(
        self, name: str, info: Mapping[str, Any]
    ) -> CompanionLikelihood:
        """Classify a likelihood of a post-processed chain, from its settings ``info``.

        Its data, which may not be installed, are loaded only for supernovae that Mb calibrates.
        """
        likelihood_class = _resolve_likelihood_class(name, info)
        parameter_names = {*(info.get("input_params") or ()), *(info.get("params") or ())}
        companion = CompanionLikelihood(
            f"The chain's likelihood {name}",
            has_cepheids=_is_cepheid_class(likelihood_class),
            has_supernovae="SN" in str_to_list(info.get("type") or []),
            uses_magnitude=bool(info.get("use_abs_mag", "Mb" in parameter_names)),
        )
        if self.calibration.hubble_flow or not issubclass(likelihood_class, SN):
            return companion
        likelihood = likelihood_class(
            info, name, packages_path=self.packages_path, standalone=False
        )
        return companion._replace(
            has_cepheids=_has_cepheids(likelihood),
            has_incompatible_magnitudes=_has_incompatible_magnitudes(likelihood),
        )

    def logp(self, Mb: float | None = None, **_: Any) -> float:
        if not self.calibration.hubble_flow:
            return self.calibration.log_likelihood(Mb)
        if self._redshift_indices is None:
            distances = self.provider.get_angular_diameter_distance(self.calibration.redshifts)
        else:
            distances = np.asarray(self.provider.get_result(_DISTANCE_REQUIREMENT))[
                self._redshift_indices
            ]
        return self.calibration.log_likelihood(Mb, distances)


def _parse_use_abs_mag(value: Any) -> bool:
    return bool(Boolean().validate("use_abs_mag", parse_boolean(value)))


def _find_redshift_indices(provider: Any, redshifts: Floats) -> Integers | None:
    """Return the indices of ``redshifts`` in the grid of CAMB or CLASS; None for other theories.

    Their own method repeats this search at every call, which takes longer than the likelihood.
    """
    theory = provider.requirement_providers[_DISTANCE_REQUIREMENT]
    method = getattr(type(theory), "get_angular_diameter_distance", None)
    if method is not BoltzmannBase.get_angular_diameter_distance:
        return None
    return theory.collectors[_DISTANCE_REQUIREMENT].z_pool.find_indices(redshifts)


def _has_magnitude_parameter(likelihood: Any) -> bool:
    return "Mb" in likelihood.input_params and getattr(likelihood, "use_abs_mag", True)


def _resolve_likelihood_class(name: str, info: Mapping[str, Any]) -> type:
    """Return the class that ``info`` describes, or ``object`` if it cannot be imported."""
    source = info.get("external") or info.get("class") or name
    if not isinstance(source, str):
        return source if isinstance(source, type) else type(source)
    if "external" in info:  # the source text of a function
        return object
    try:
        return get_component_class(source, "likelihood", info.get("python_path"))
    except ComponentNotFoundError, ImportError:
        return object


def _is_cepheid_class(likelihood_class: type) -> bool:
    return issubclass(likelihood_class, CobayaLadder | PantheonPlusShoes) or any(
        base.__module__.startswith("cobaya.likelihoods.H0.riess")
        for base in likelihood_class.__mro__
    )


def _has_cepheids(likelihood: Any) -> bool:
    return _is_cepheid_class(type(likelihood)) or hasattr(likelihood, "ceph_dist")


def _has_incompatible_magnitudes(supernovae: Any) -> bool:
    if not (hasattr(supernovae, "mag") and hasattr(supernovae, "zcmb")):
        return False
    nearest = np.argsort(supernovae.zcmb)[:10]
    moduli = 25 + 5 * np.log10(SPEED_OF_LIGHT * supernovae.zcmb[nearest] / 70)
    magnitude = np.median(supernovae.mag[nearest] - moduli)
    return getattr(supernovae, "alphabeta_covmat", False) or not -21 < magnitude < -17


def _inspect_companion(name: str, likelihood: Any) -> CompanionLikelihood:
    return CompanionLikelihood(
        name,
        has_cepheids=_has_cepheids(likelihood),
        has_supernovae="SN" in likelihood.type_list,
        has_incompatible_magnitudes=_has_incompatible_magnitudes(likelihood),
        uses_magnitude=_has_magnitude_parameter(likelihood),
    )
