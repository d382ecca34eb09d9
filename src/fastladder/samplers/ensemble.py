"""Adapters for the ensemble samplers emcee and zeus."""

from typing import Any

from fastladder.errors import InputError
from fastladder.execution.threads import ProgressCallback
from fastladder.extras import import_extra
from fastladder.inference.ensemble import create_emcee_sampler, resolve_walker_count
from fastladder.inference.fit import Fit
from fastladder.inference.posterior import Posterior


def _resolve_vectorize_option(options: dict[str, Any]) -> dict[str, Any]:
    has_pool = options.get("pool") is not None
    if has_pool and options.get("vectorize"):
        raise InputError(
            "A vectorised sampler ignores its pool: pass vectorize=True or pool, not both."
        )
    return {"vectorize": not has_pool, **options}


def emcee_sampler(
    model: Posterior, walkers: int | None = None, *, seed: int = 0, **options: Any
) -> Any:
    """Return a seeded ``emcee.EnsembleSampler`` of the posterior.

    Parameters
    ----------
    walkers
        The number of walkers. The default depends on ``model.ndim``.
    **options
        Passed to emcee. The sampler is vectorised unless they include a ``pool``.

    Returns
    -------
    emcee.EnsembleSampler
        Start it from ``model.initial_points(sampler.nwalkers)``.
    """
    return create_emcee_sampler(model, walkers, seed, **_resolve_vectorize_option(options))


def zeus_sampler(model: Posterior, walkers: int | None = None, **options: Any) -> Any:
    """Return a ``zeus.EnsembleSampler`` of the posterior; parameters as for ``emcee_sampler``.

    zeus has no seed: it draws from the global generators of NumPy and ``random``.
    """
    return import_extra("zeus").EnsembleSampler(
        resolve_walker_count(model, walkers),
        model.ndim,
        model.log_posterior,
        **_resolve_vectorize_option(options),
    )


def fit_with_emcee[FitType: Fit](
    model: Posterior[FitType],
    draws: int = 10_000,
    seed: int = 0,
    *,
    progress: ProgressCallback | None = None,
) -> FitType:
    """Return ``model.fit(draws, seed, sampler="emcee")``."""
    return model.fit(draws, seed, sampler="emcee", progress=progress)
