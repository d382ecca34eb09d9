"""The ladder as a CosmoSIS module: give this file's path as the module's ``file``.

It reads ``M`` from ``supernova_params`` and ``z`` and ``D_A`` from ``distances``, and writes
``fastladder_like``. Its options are those of the Cobaya likelihood.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from cosmosis.datablock import BlockError, names, option_section
from cosmosis.runtime import LikelihoodPipeline

from fastladder.errors import InputError
from fastladder.options.parsing import parse_boolean
from fastladder.options.variants import split_ini_lists
from fastladder.samplers.cosmology.calibration import Calibration
from fastladder.samplers.cosmology.call_stack import find_caller_variable
from fastladder.samplers.cosmology.compatibility import (
    CompanionLikelihood,
    Labels,
    validate_companion,
    validate_companions,
)
from fastladder.samplers.cosmology.distance_grid import DistanceGrid

_LABELS = Labels(
    magnitude_parameter="supernova_params/M",
    disable_flow_option="hubble_flow = F",
    remove_cepheids_hint="set its include_shoes = F",
    use_magnitude_hint="Use a supernova likelihood that reads it",
)
# A module has no metadata on its data, so known modules are recognised by their file name.
_CEPHEID_MODULE_PATTERN = re.compile(rf"shoes|sh0es|riess|{Path(__file__).stem}")
_INCOMPATIBLE_MODULE_PATTERN = re.compile(r"jla|union|dovekie|des.*[y\d_-]sn|des[_-]?sn|sn_only")
_SUPERNOVA_MODULE_PATTERN = re.compile(r"pantheon|supernova")


@dataclass
class _ModuleState:
    calibration: Calibration
    companions: dict[str, CompanionLikelihood] | None  # by module, until they have been checked
    grid: DistanceGrid | None = None


def _inspect_companion(options: Any, module: str) -> CompanionLikelihood:
    stem = Path(options.get_string(module, "file", default="")).stem.lower()
    has_cepheids = bool(_CEPHEID_MODULE_PATTERN.search(stem))
    if options.has_value(module, "include_shoes"):
        has_cepheids = bool(parse_boolean(options[module, "include_shoes"]))
    is_incompatible = bool(_INCOMPATIBLE_MODULE_PATTERN.search(stem))
    has_supernovae = is_incompatible or bool(_SUPERNOVA_MODULE_PATTERN.search(stem))
    return CompanionLikelihood(f"[{module}]", has_cepheids, has_supernovae, is_incompatible)


def setup(options: Any) -> _ModuleState:
    """Build the likelihood from the module's section of the ini file."""
    *earlier, last = options.get_string("pipeline", "modules").split()
    if last != options["pipeline", "current_module"]:
        raise InputError(
            "List the ladder's module last, so that it can check the others' use of M."
        )
    # Every section inherits the keys of [DEFAULT], which may be meant for other modules.
    inherited_names = {name for _, name in options.keys("_cosmosis_default_section")}
    ignored_names = {"file"} | inherited_names.difference(Calibration.option_names())
    supplied_names = {name for _, name in options.keys(option_section)} - ignored_names
    settings = {name: options[option_section, name] for name in supplied_names}
    calibration = Calibration.from_options(split_ini_lists(settings))
    companions = {module: _inspect_companion(options, module) for module in earlier}
    for companion in companions.values():
        # Only a run shows whether a module reads M.
        best_case = companion._replace(uses_magnitude=companion.has_supernovae)
        validate_companion(best_case, calibration.hubble_flow, _LABELS)
    return _ModuleState(calibration, companions)


def _update_from_access_log(
    companions: dict[str, CompanionLikelihood], block: Any
) -> list[CompanionLikelihood]:
    """Return ``companions``, updated from the log of the supernova parameters that they read."""
    parameters_by_module: dict[str, set[str]] = {}
    module = ""
    for entry in range(block.get_log_count()):
        kind, section, name = block.get_log_entry(entry)[:3]
        if kind == "MODULE-START":
            module = section
        elif kind in ("READ-OK", "READ-DEFAULT") and section == names.supernova_params:
            parameters_by_module.setdefault(module, set()).add(name.lower())
    result = []
    for module, companion in companions.items():
        parameters = parameters_by_module.get(module, set())
        result.append(
            companion._replace(
                has_supernovae=companion.has_supernovae or bool(parameters),
                has_incompatible_magnitudes=companion.has_incompatible_magnitudes
                or not parameters.isdisjoint({"alpha", "beta"}),
                uses_magnitude="m" in parameters,
            )
        )
    return result


def execute(block: Any, config: _ModuleState) -> int:
    """Write the log-likelihood to ``block``, and return the status 0.

    An error in the configuration stops the run. Without ``debug = T``, CosmoSIS would catch it and
    assign -inf to every sample; ``SystemExit`` would escape, but makes its process pools hang.
    """
    try:
        block[names.likelihoods, "fastladder_like"] = _compute_log_likelihood(block, config)
    except InputError, BlockError:
        if (pipeline := find_caller_variable(LikelihoodPipeline.run_results, "self")) is not None:
            pipeline.debug = True
        raise
    return 0


def _compute_log_likelihood(block: Any, config: _ModuleState) -> float:
    calibration = config.calibration
    if config.companions is not None:
        validate_companions(
            _update_from_access_log(config.companions, block), calibration.hubble_flow, _LABELS
        )
        config.companions = None
    distances = None
    if calibration.hubble_flow:
        z = block[names.distances, "z"]
        if config.grid is None or not np.array_equal(config.grid.z, z):
            config.grid = DistanceGrid(z, calibration.redshifts)
        distances = config.grid.interpolate(block[names.distances, "D_A"])
    return calibration.log_likelihood(block[names.supernova_params, "M"], distances)
