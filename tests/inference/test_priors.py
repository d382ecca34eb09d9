"""The density and quantile function of each kind of prior, against SciPy."""

import numpy as np
from scipy import stats

from fastladder.inference.density import LogDensity
from fastladder.inference.priors import Prior, Truncated
from fastladder.options.priors import Normal, Range


def test_prior_matches_scipy_for_every_kind():
    prior = Prior.from_priors(
        [
            Normal(1, 2),
            Range(-1, 3),
            Truncated(0.5, 2, -1, 4),
            Truncated(1, 0.5, 0, 9, is_cauchy=True),
            Range(0, 2),
            Range(1, 3),
        ]
    )
    prior.triangular_indices.append(4)
    prior.log_density_slope[5] = -0.5
    cauchy = stats.cauchy(1, 0.5)
    mass = cauchy.cdf(9) - cauchy.cdf(0)
    distributions = {
        0: stats.norm(1, 2),
        1: stats.uniform(-1, 4),
        2: stats.truncnorm(-0.75, 1.75, 0.5, 2),
        4: stats.triang(1, 0, 2),
        5: stats.truncexpon(1, 1, 2),
    }

    def compute_expected(theta):
        partial_sum = sum(
            distribution.logpdf(theta[..., k]) for k, distribution in distributions.items()
        )
        return partial_sum + cauchy.logpdf(theta[..., 3]) - np.log(mass)

    unit = np.random.default_rng(0).uniform(0.01, 0.99, (20, 6))
    theta = prior.make_transform().transform(unit)
    for k, distribution in distributions.items():
        np.testing.assert_allclose(distribution.cdf(theta[:, k]), unit[:, k])
    np.testing.assert_allclose((cauchy.cdf(theta[:, 3]) - cauchy.cdf(0)) / mass, unit[:, 3])
    value, gradient = LogDensity(6, [prior.make_term()]).evaluate_with_gradient(theta)
    np.testing.assert_allclose(value, compute_expected(theta))
    steps = 1e-6 * np.eye(6)
    differences = (
        compute_expected(theta[:, None] + steps) - compute_expected(theta[:, None] - steps)
    ) / 2e-6
    np.testing.assert_allclose(gradient, differences, atol=1e-6)
