"""Adapters that pass any ``Posterior`` to third-party samplers and optimisers.

Each adapter imports its package when it is called, and returns that package's own object.
"""

from pathlib import Path

from fastladder.samplers.cosmology.calibration import Calibration
from fastladder.samplers.ensemble import emcee_sampler, fit_with_emcee, zeus_sampler
from fastladder.samplers.gradient import for_jax, for_pytensor, nutpie_model, pymc_model
from fastladder.samplers.nested import dynesty_sampler, nautilus_sampler, ultranest_sampler
from fastladder.samplers.optimisers import Objective, minimize, minuit
from fastladder.samplers.unconstrained import Unconstrained

# A subclass of Cobaya's Likelihood: access raises MissingExtraError if Cobaya is not installed.
lazy from fastladder.samplers.cosmology.cobaya_ladder import CobayaLadder  # noqa: F401

COSMOSIS_MODULE = str(Path(__file__).parent / "cosmology" / "cosmosis_module.py")

__all__ = [
    "COSMOSIS_MODULE",
    "Calibration",
    "Objective",
    "Unconstrained",
    "dynesty_sampler",
    "emcee_sampler",
    "fit_with_emcee",
    "for_jax",
    "for_pytensor",
    "minimize",
    "minuit",
    "nautilus_sampler",
    "nutpie_model",
    "pymc_model",
    "ultranest_sampler",
    "zeus_sampler",
]


def __dir__() -> list[str]:
    """Omit ``CobayaLadder``, so that ``help`` and ``inspect.getmembers`` work without Cobaya."""
    return [name for name in globals() if name != "CobayaLadder"]
