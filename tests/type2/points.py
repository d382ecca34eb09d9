"""Parameter vectors for any Type II-P model, and checks of the density at them."""

import numpy as np
import pytest

from fastladder.inference.density import LogDensity

DEFAULT_PARAMETERS = {
    **{"M": -17.4, "5logH0": 5 * np.log10(70), "alpha": 3.4, "beta": 0.5, "gamma": -1.5},
    **{"log10_scatter": -1.0, "log10_scatter_calibrators": -0.5, "log10_outliers": -1.0},
    **{"velocity_mean": 0.72, "colour_mean": 0.5, "ae_mean": 0.33, "depth": 18.5, "roll_off": 0.5},
    **dict.fromkeys(("velocity_width", "colour_width", "ae_width"), 0.12),
}
DEFAULT_PARAMETERS["intercept"] = DEFAULT_PARAMETERS["M"] - DEFAULT_PARAMETERS["5logH0"] + 25


def make_theta(model, **changes):
    point = DEFAULT_PARAMETERS | changes
    return np.array(
        [point.get(name, point.get(name.removeprefix("calibrator_"), 0.3)) for name in model.names]
    )


def compute_row_log_likelihoods(model, point):
    densities = (
        LogDensity(model.ndim, model.likelihood.build_terms(multiplicity))
        for multiplicity in np.eye(len(model.sample))
    )
    return np.array([density.evaluate(point) for density in densities])


def to_reference_parameters(model, point, row):
    parameters = dict(zip(model.names, point, strict=True))
    if row["calibrator"]:
        parameters |= {
            name.removeprefix("calibrator_"): value
            for name, value in parameters.items()
            if name.startswith("calibrator_")
        }
    parameters["scatter"] = (
        10 ** parameters["log10_scatter_calibrators" if row["calibrator"] else "log10_scatter"]
    )
    parameters |= (
        {"outliers": 10 ** parameters["log10_outliers"]} if "log10_outliers" in parameters else {}
    )
    return parameters | {"H0": 10 ** (parameters["5logH0"] / 5)}


def assert_gradient(model, point):
    steps = 1e-6 * np.eye(model.ndim)
    expected = (model.log_posterior(point + steps) - model.log_posterior(point - steps)) / 2e-6
    value, gradient = model.log_posterior_and_gradient(point)
    assert value == pytest.approx(model.log_posterior(point), rel=1e-13)
    np.testing.assert_allclose(gradient, expected, rtol=1e-5, atol=1e-5)
