"""The default range of a free scatter, on simulated data."""

import numpy as np
import pytest

import fastladder as fl


def make_ladder(scatter):
    y = np.random.default_rng(0).normal(0, np.hypot(scatter, 0.1), 60)
    parameters = [fl.Parameter("mean", fl.Role.USER)]
    return fl.Ladder.from_matrices(y, np.ones((60, 1)), np.full(60, 0.01), parameters)


@pytest.mark.parametrize("scatter", [0.15, 0.6, 5.0])
def test_free_scatter_matches_unbounded_quadrature(scatter):
    ladder = make_ladder(scatter)
    grid = np.linspace(-3, 3, 6001)
    variances = 0.01 + 100**grid
    log_density = -59 / 2 * np.log(variances) - 60 * ladder.y.var() / variances / 2
    weights = np.exp(log_density - log_density.max())
    fit = fl.Model(ladder, scatter="free").fit()
    expected_sd = np.sqrt(np.average(variances, weights=weights) / 60)
    assert fit.estimate("mean").sd == pytest.approx(expected_sd, rel=0.05)
    assert fit.estimate("log_scatter").mean == pytest.approx(
        np.average(grid, weights=weights), abs=0.01
    )


def test_user_range_of_scatter_is_not_extended():
    model = fl.Model(make_ladder(5.0), scatter="free", priors={"log_scatter": fl.Range(-3, -0.7)})
    assert model.bounds[model.names.index("log_scatter")].tolist() == [-3, -0.7]
