"""Adapters for dynesty, nautilus and UltraNest, which take the likelihood and prior separately.

Each uses the model's proper prior, which its ``priors`` option changes, unless ``prior_transform``
is passed. Other keyword arguments go to the sampler.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastladder.extras import import_extra
from fastladder.inference.density import LogDensity
from fastladder.inference.posterior import Posterior
from fastladder.validation import Floats, as_seed
from fastladder_kernels.terms.transforms import make_floored_term

type PriorTransform = Callable[[Floats], Floats]


def dynesty_sampler(
    model: Posterior,
    *,
    prior_transform: PriorTransform | None = None,
    dynamic: bool = False,
    seed: int = 0,
    **options: Any,
) -> Any:
    """Return a ``dynesty.NestedSampler``, or a ``DynamicNestedSampler`` if ``dynamic``.

    ``prior_transform`` receives one point of the unit cube, shape (ndim,).
    """
    dynesty = import_extra("dynesty")
    sampler = dynesty.DynamicNestedSampler if dynamic else dynesty.NestedSampler
    options = {"rstate": np.random.default_rng(as_seed(seed)), **options}
    transform = prior_transform or model.prior_transform
    return sampler(model.log_likelihood, transform, model.ndim, **options)


def nautilus_sampler(
    model: Posterior,
    *,
    prior_transform: PriorTransform | None = None,
    seed: int = 0,
    **options: Any,
) -> Any:
    """Return a vectorised ``nautilus.Sampler``. ``prior_transform`` receives shape (n, ndim)."""
    options = {"vectorized": True, "pass_dict": False, "seed": as_seed(seed), **options}
    transform = prior_transform or model.prior_transform
    sampler = import_extra("nautilus").Sampler
    return sampler(transform, model.log_likelihood, n_dim=model.ndim, **options)


def ultranest_sampler(
    model: Posterior, *, prior_transform: PriorTransform | None = None, **options: Any
) -> Any:
    """Return a vectorised ``ultranest.ReactiveNestedSampler``.

    ``prior_transform`` receives shape (n, ndim). UltraNest rejects -inf, so the likelihood returns
    values below -1e100 instead, which increase towards the mode. UltraNest has no seed: it draws
    from NumPy's global generator.
    """
    sampler = import_extra("ultranest").ReactiveNestedSampler
    transform = prior_transform or model.prior_transform
    options = {"vectorized": True, **options}
    return sampler(list(model.names), make_floored_likelihood(model), transform, **options)


def make_floored_likelihood(model: Posterior) -> Callable[[Floats], Any]:
    """Return the log-likelihood, with a finite floor that increases towards the mode."""
    mode, covariance = model.laplace
    floored = make_floored_term(model._likelihood, mode, np.sqrt(covariance.diagonal()))
    return LogDensity(model.ndim, [floored]).evaluate
