"""Inverse ladders, in which a ``Term`` sets the distance scale. All the data are simulated."""

import numpy as np
import pytest

import fastladder as fl

INTERCEPT, INTERCEPT_ERROR = -28.55, 0.01  # M_B - 5 log10 H0
MAGNITUDE = fl.Parameter("M_B", fl.Role.SUPERNOVA_MAGNITUDE)


@pytest.fixture(scope="module")
def flow():
    parameters = [MAGNITUDE, fl.Parameter("5logH0", fl.Role.H0)]
    return fl.Ladder.from_matrices([INTERCEPT], [[1.0, -1.0]], [INTERCEPT_ERROR**2], parameters)


def compute_ruler_term(p, data):
    """Return the log-likelihood of a measurement of c / (H0 r_d), as from BAO."""
    return -0.5 * ((299792.458 / 10 ** (p[0] / 5) / p[1] - data[0]) / data[1]) ** 2


def compute_h0_term(p, data):
    return -0.5 * ((10 ** (p[0] / 5) - data[0]) / data[1]) ** 2


RULER = fl.Term(compute_ruler_term, ["5logH0", "r_d"], [29.7, 0.2])
RULER_PRIOR = {"r_d": fl.Normal(147.09, 0.26)}


@pytest.mark.parametrize(
    "prior", [None, fl.Range(-20, -19), fl.Normal(-19.3, 5), fl.Normal(-19.3, 0.5)], ids=str
)
def test_standard_ruler_sets_scale(flow, prior):
    model = fl.Model(flow, terms=[RULER], priors=RULER_PRIOR | ({"M_B": prior} if prior else {}))
    np.testing.assert_allclose(10 ** (model.bounds[1] / 5), [30, 150])
    fit = model.fit(4000)
    h0 = 299792.458 / 29.7 / 147.09
    assert fit.h0.mean == pytest.approx(h0, abs=0.05)
    assert fit.h0.sd == pytest.approx(h0 * np.hypot(0.2 / 29.7, 0.26 / 147.09), rel=0.07)
    assert fit.estimate("M_B").mean == pytest.approx(INTERCEPT + 5 * np.log10(h0), abs=0.002)


@pytest.mark.parametrize("options", [{}, {"robust": True}, {"selection": "shared"}], ids=str)
def test_term_sets_scale_of_ladder_without_anchors(small, options):
    term = fl.Term(compute_h0_term, "5logH0", [67.4, 0.5])
    priors = {"s": fl.Normal(0, 0.5)} if "selection" in options else {}
    h0 = fl.Model(small.select(anchors=[]), terms=[term], priors=priors, **options).fit(4000).h0
    assert h0.mean == pytest.approx(67.4, abs=0.06)
    assert h0.sd == pytest.approx(0.5, rel=0.07)


def test_term_without_second_derivative_sets_scale(flow):
    term = fl.Term(lambda p, data: -abs(p[0] + 19.4) / 0.02, "M_B")
    magnitude = fl.Model(flow, terms=[term]).fit().estimate("M_B")
    assert magnitude.mean == pytest.approx(-19.4, abs=0.003)
    assert magnitude.sd == pytest.approx(0.02 * np.sqrt(2), rel=0.1)


def test_term_that_leaves_scale_free_raises(flow):
    term = fl.Term(lambda p, data: -0.5 * ((p[0] - p[1] + 28.5) / 0.1) ** 2, ["M_B", "5logH0"])
    with pytest.raises(fl.InputError, match="cannot fix 5logH0, M_B"):
        fl.Model(flow, terms=[term])
