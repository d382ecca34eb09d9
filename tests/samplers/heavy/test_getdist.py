"""The export to GetDist."""

import numpy as np
import pytest

import fastladder as fl


def test_to_getdist_exports_chains_labels_and_bounds(robust):
    fit = robust.fit(4000)
    samples = fit.to_getdist()
    assert (samples.mean("H0"), samples.std("H0")) == pytest.approx(fit.h0[:2])
    assert len(samples.getSeparateChains()) == 4
    assert samples.getParamNames().parWithName("H0").isDerived
    assert samples.getParamNames().parWithName("H0").label == "H_0"
    limits = samples.getLower("H0"), samples.getUpper("H0")
    assert limits == pytest.approx(10 ** (robust.bounds[-1] / 5))
    assert samples.getLower("Z_W") is None
    theta = samples.samples[:, : robust.ndim]
    np.testing.assert_array_equal(samples.loglikes, -robust.log_posterior(theta))


def test_to_getdist_replaces_invalid_name_characters():
    ladder = fl.Ladder.from_matrices([1.0, 9.3], np.eye(2), [0.01, 0.01], ["my slope*", "5logH0"])
    assert fl.Model(ladder).fit().to_getdist().mean("my_slope_") == pytest.approx(1, abs=0.01)
