"""Separated modes in the parameters of users' functions, against exact posteriors."""

import math

import numpy as np
import pytest
from scipy import special, stats

import fastladder as fl


def compute_log_mixture(p, data):
    """Return the log of N(-3, 1) plus an equal mass at ``data[1:]`` with sd ``data[0]``."""
    narrow = -0.5 * np.sum(((p - data[1:]) / data[0]) ** 2) - len(p) * math.log(data[0])
    return np.logaddexp(-0.5 * np.sum((p + 3) ** 2), narrow)


def make_mixture(width, centre, limit=10):
    names = [f"x{k}" for k in range(len(centre))]
    term = fl.Term(compute_log_mixture, names, [width, *centre])
    return fl.TermsPosterior([term], dict.fromkeys(names, fl.Range(-limit, limit)))


@pytest.mark.parametrize(
    ("width", "centre", "limit"),
    [
        (0.05, [5], 10),
        (0.05, [5], 1000),
        (0.05, [6, -7], 10),
        (0.3, [5, -8, 2, 7, -1], 10),
        (0.05, [5] * 10, 10),
    ],
)
def test_search_finds_narrow_mode(width, centre, limit):
    modes = make_mixture(width, centre, limit).modes
    np.testing.assert_allclose(modes.points, [centre, [-3] * len(centre)], atol=1e-2)
    np.testing.assert_allclose(modes.weights, 0.5, atol=0.05)


def test_modes_of_unequal_shape_match_mixture():
    draws = make_mixture(0.05, [5] * 5).fit(4000).draws["x0"]
    cdf = lambda x: (stats.norm.cdf(x, -3, 1) + stats.norm.cdf(x, 5, 0.05)) / 2  # noqa: E731
    assert stats.kstest(draws, cdf).statistic < 0.05
    assert draws[draws > 4].std() == pytest.approx(0.05, rel=0.1)


def test_term_on_ladder_parameter_gives_second_mode(small):
    baseline = fl.Model(small).fit().estimate("5logH0")
    centres = baseline.mean + baseline.sd * np.array([-0.5, 1.0])

    def compute_two_values(p, data):
        return np.logaddexp(
            -0.5 * ((p[0] - data[0]) / 2e-3) ** 2, -0.5 * ((p[0] - data[1]) / 2e-3) ** 2
        )

    model = fl.Model(small, terms=[fl.Term(compute_two_values, "5logH0", centres)])
    upper_fraction = (model.fit(4000).draws["5logH0"] > centres.mean()).mean()
    assert upper_fraction == pytest.approx(special.expit(0.5**2 / 2 - 1 / 2), abs=0.06)


def compute_bump(p, row):
    return p[0] * math.exp(-0.5 * ((row[0] - p[1]) / 0.01) ** 2)


def test_narrow_bump_matches_quadrature():
    """At a fixed location x the model is linear, so the posterior of x is exact on a grid."""
    ladder = fl.simulate_ladder(hosts=6, cepheids=200, seed=1)
    stars = (ladder.rows["kind"] == "cepheid").to_numpy()
    log_period = np.log10(ladder.rows["period"].fillna(1).to_numpy())
    grid = np.linspace(0.5, 2, 3001)
    columns = stars[:, None] * np.exp(-0.5 * ((log_period[:, None] - grid) / 0.01) ** 2)
    lmc_periods = log_period[stars & (ladder.rows["host"] == "lmc").to_numpy()]
    location = np.quantile(lmc_periods, np.random.default_rng(1).uniform(0.1, 0.9))
    ladder = ladder.with_data(ladder.y + 0.5 * columns[:, grid.searchsorted(location)])

    weights = ladder.covariance.variances**-0.5
    basis = np.linalg.qr(ladder.design.toarray() * weights[:, None])[0]
    columns *= weights[:, None]
    columns -= basis @ (basis.T @ columns)
    precision = (columns**2).sum(axis=0) + 0.5**-2
    information = (ladder.y * weights) @ columns
    probabilities = special.softmax((information**2 / precision - np.log(precision)) / 2)

    shift = fl.Shift(compute_bump, ["A", "x"], stars, log_period)
    model = fl.Model(ladder, terms=[shift], priors={"A": fl.Normal(0, 0.5), "x": fl.Range(0.5, 2)})
    assert model.fit(1000).estimate("x").mean == pytest.approx(probabilities @ grid, abs=1e-3)
