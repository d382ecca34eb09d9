"""The Shirts-Chodera mixture weights."""

import numpy as np
import pytest
from scipy import special, stats

from fastladder.errors import ConvergenceError
from fastladder.inference.importance import compute_log_mixture

CENTRES = np.arange(6.0)[:, None]
WIDTHS = np.geomspace(0.3, 3, 6)[:, None]


@pytest.fixture(scope="module")
def normalised():
    draws = np.random.default_rng(0).normal(CENTRES, WIDTHS, (6, 2000)).ravel()
    return stats.norm.logpdf(draws, CENTRES, WIDTHS)


def test_mixture_recovers_unknown_normalisations(normalised):
    error = compute_log_mixture(normalised + 50 * CENTRES**2) - special.logsumexp(
        normalised, axis=0
    )
    assert np.ptp(error) < 0.08


def test_weights_solve_self_consistent_equations(normalised):
    unnormalised = normalised + 50 * CENTRES**2
    mixture = compute_log_mixture(unnormalised, tolerance=1e-6)
    log_masses = special.logsumexp(unnormalised - mixture, axis=1, keepdims=True)
    assert np.ptp(special.logsumexp(unnormalised - log_masses, axis=0) - mixture) < 1e-5


def test_unconverged_weights_raise(normalised):
    with pytest.raises(ConvergenceError, match="did not converge in 1 steps"):
        compute_log_mixture(normalised, max_steps=1)
