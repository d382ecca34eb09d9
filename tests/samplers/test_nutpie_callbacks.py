"""The callbacks that nutpie receives, called as it calls them. These tests need no nutpie."""

import numpy as np
import pytest

from fastladder.samplers import Unconstrained
from fastladder.samplers.gradient import build_nutpie_arguments


@pytest.fixture(scope="module")
def arguments(robust):
    return build_nutpie_arguments(robust)


def test_density_callback_returns_log_density_and_gradient(robust, arguments):
    unconstrained, callback = Unconstrained(robust), arguments["make_logp_fn"]()

    def compute_log_density(z):
        return robust.log_posterior(unconstrained.constrain(z)) + unconstrained.log_jacobian(z)

    steps = 1e-4 * np.eye(arguments["ndim"])
    for z in unconstrained.initial_points(3):
        z.setflags(write=False)
        value, gradient = callback(z)
        expected = (compute_log_density(z + steps) - compute_log_density(z - steps)) / 2e-4
        assert isinstance(value, float) and gradient.dtype == np.float64
        assert value == pytest.approx(compute_log_density(z), abs=1e-8)
        np.testing.assert_allclose(gradient, expected, atol=1e-5)
    assert callback(np.full(robust.ndim, np.nan))[0] == -np.inf


def test_expand_callback_matches_declared_trace_layout(robust, arguments):
    z = arguments["make_initial_point_fn"](0)
    columns = arguments["make_expand_fn"](1, 2, 0)(z)
    assert list(columns) == arguments["expanded_names"]
    assert [column.dtype for column in columns.values()] == arguments["expanded_dtypes"]
    assert [column.shape for column in columns.values()] == arguments["expanded_shapes"]
    theta = [columns[name] for name in robust.names]
    np.testing.assert_array_equal(theta, Unconstrained(robust).constrain(z))
    assert columns["H0"] == pytest.approx(10 ** (columns["5logH0"] / 5))


def test_initial_point_callback_accepts_unsigned_64_bit_seed(robust, arguments):
    make_initial_point = arguments["make_initial_point_fn"]
    point = make_initial_point(2**64 - 1)
    assert point.shape == (robust.ndim,)
    assert np.isfinite(arguments["make_logp_fn"]()(point)[0])
    np.testing.assert_array_equal(point, make_initial_point(2**64 - 1))
    assert not np.array_equal(point, make_initial_point(1))
