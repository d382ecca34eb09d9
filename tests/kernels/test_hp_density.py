"""The hyper-parameter density's kernel, against mpmath."""

import runpy
from pathlib import Path

import mpmath
import numpy as np
import pytest
from scipy import integrate

import fastladder as fl
from fastladder_kernels.maths import hp


@pytest.fixture(scope="module")
def single_row_model():
    """A model whose log-likelihood at theta is ln g(theta)."""
    ladder = fl.Ladder.from_matrices([0.0], [[1.0]], [1.0])
    return fl.Model(ladder, robust=True, priors={"5logH0": fl.Range(-1e3, 1e3)})


def compute_exact_log_density(chi):
    with mpmath.workdps(50):
        x = mpmath.mpf(chi) ** 2 / 2
        g = (
            mpmath.gammainc(1.5, 0, x, regularized=True) / (2 * x) ** 1.5
            if x
            else mpmath.sqrt(2 / mpmath.pi) / 3
        )
        return float(mpmath.log(g))


def test_log_density_matches_mpmath_from_zero_to_1e100(single_row_model):
    chi = np.r_[0, np.geomspace(1e-100, 1e100, 201), np.linspace(0, 12, 601), np.sqrt(72)]
    actual = single_row_model.log_likelihood(chi[:, None])
    np.testing.assert_allclose(
        actual, [compute_exact_log_density(value) for value in chi], rtol=0, atol=1e-12
    )


def test_density_is_normalised(single_row_model):
    half = integrate.quad(lambda chi: np.exp(single_row_model.log_likelihood([chi])), 0, np.inf)[0]
    assert half == pytest.approx(0.5, abs=1e-9)


@pytest.mark.parametrize(
    ("chi", "weight"),
    [(1e-4, 0.599999999657), (1, 0.565050495628), (3, 0.305939863855), (10, 0.03), (100, 0.0003)],
)
def test_gradient_equals_expected_weight(single_row_model, chi, weight):
    assert -single_row_model.log_posterior_and_gradient([chi])[1][0] / chi == pytest.approx(
        weight, rel=1e-9
    )


def test_overflow_gives_minus_infinity(single_row_model):
    assert single_row_model.log_likelihood([1e200]) == -np.inf


def test_derivation_script_reproduces_coefficients(capsys):
    runpy.run_path(
        str(Path(__file__).parents[2] / "kernels/derive/hp_coefficients.py"), run_name="__main__"
    )
    printed = capsys.readouterr().out
    for name in ("_NUMERATOR", "_DENOMINATOR", "_CORE_SERIES", "_INNER_SERIES"):
        assert f"{name} = {getattr(hp, name)}" in printed
