"""The calibrator bootstrap against direct fits of its multisets."""

import itertools
from collections import Counter

import numpy as np
import pandas as pd
import pytest

import fastladder as fl
from fastladder.type2 import Model, Sample
from fastladder.type2.bootstrap import (
    MIN_ESS,
    compute_multinomial_weights,
    count_multisets,
    enumerate_multisets,
)
from fastladder_kernels.solvers.reweighting import BIN_SIZE, compute_weighted_medians


def build_resampled_model(model, counts):
    """Return the model of a table in which each calibrator is repeated ``counts`` times."""
    table = model.sample.table
    calibrators = table[table["calibrator"]]
    rows = pd.concat(
        [table[~table["calibrator"]], calibrators.loc[calibrators.index.repeat(counts)]]
    )
    return model.variant(Sample.from_table(rows.reset_index(drop=True)), pivots=model.pivots)


def test_multisets_and_weights_match_enumeration():
    frequencies = Counter(
        tuple(np.bincount(draw, minlength=4)) for draw in itertools.product(range(4), repeat=4)
    )
    counts = enumerate_multisets(4)
    assert list(map(tuple, counts)) == sorted(frequencies)
    expected = [frequencies[key] / 4**4 for key in sorted(frequencies)]
    np.testing.assert_allclose(compute_multinomial_weights(counts), expected)
    assert count_multisets(12) == 1_352_078


def test_weighted_medians_match_numpy():
    generator = np.random.default_rng(0)
    values = np.sort(generator.standard_normal(64 * BIN_SIZE))
    factors = np.exp(np.outer([0.1, -0.2, 0.05], values) + 0.1 * generator.random((3, len(values))))
    counts, out = enumerate_multisets(3), np.empty((10, 2))
    binned = np.ascontiguousarray(factors.reshape(3, 64, BIN_SIZE).swapaxes(0, 1))
    compute_weighted_medians(binned, np.quantile(values, np.linspace(0, 1, 65)), counts, out)
    for (median, ess), weights in zip(out, np.exp(counts @ np.log(factors)), strict=True):
        expected = np.quantile(values, 0.5, weights=weights, method="inverted_cdf")
        assert median == pytest.approx(expected, abs=0.005)
        assert ess == pytest.approx(weights.sum() ** 2 / (weights @ weights))


@pytest.fixture(scope="module")
def seven_calibrators(sample):
    return fl.type2.bootstrap(Model(sample.select(drop=sample["name"][25:])))


def test_exhaustive_bootstrap_matches_direct_fits(seven_calibrators):
    assert (seven_calibrators.exhaustive, len(seven_calibrators.h0)) == (True, 1716)
    assert seven_calibrators.ess.min() >= MIN_ESS
    generator = np.random.default_rng(0)
    assert seven_calibrators.refitted.any()
    for row in [
        *generator.choice(1716, 5),
        *generator.choice(np.flatnonzero(seven_calibrators.refitted), 3),
    ]:
        direct = (
            build_resampled_model(seven_calibrators.fit.model, seven_calibrators.counts[row])
            .fit(2000)
            .h0
        )
        assert seven_calibrators.h0[row] == pytest.approx(direct.q50, abs=0.3 * direct.sd)
    (original_h0,) = seven_calibrators.h0[(seven_calibrators.counts == 1).all(axis=1)]
    assert original_h0 == pytest.approx(seven_calibrators.fit.h0.q50, abs=0.2)


def test_sampled_multisets_match_reference_sd(sample):
    result = fl.type2.bootstrap(Model(sample), max_multisets=10**6, samples=5000)
    assert (result.exhaustive, len(result.h0)) == (False, 10_000)
    assert result.estimate()[:2] == pytest.approx((72.27, 1.88), abs=0.15)
    assert result.estimate("equal")[:2] == pytest.approx((72.22, 2.53), abs=0.15)


def test_refits_are_independent_of_thread_count(sample):
    model = Model(sample.select(drop=sample["name"][21:]), hierarchical=False)
    one, two = (fl.type2.bootstrap(model, threads=threads) for threads in (1, 2))
    assert one.refitted.all()
    pd.testing.assert_frame_equal(one.table(), two.table(), check_exact=True)


def test_bootstrap_is_exact_for_standardised_magnitudes(table):
    table = table.rename(columns={"m": "standardised_magnitude", "m_err": "magnitude_error"})
    table = table.rename(columns={"z": "redshift", "mu": "modulus", "mu_err": "modulus_error"})[:22]
    table.loc[[19, 20], ["modulus", "modulus_error", "host"]] = 29.5, 0.1, "twin"
    result = fl.type2.bootstrap(Model(Sample.from_table(table)))
    for counts, h0 in zip(result.counts[::3], result.h0[::3], strict=True):
        assert h0 == pytest.approx(build_resampled_model(result.fit.model, counts).fit().h0.q50)


def test_bootstrap_raises_without_calibrators(sample):
    with pytest.raises(fl.InputError, match="has 0 calibrators"):
        fl.type2.bootstrap(Model(sample.select(calibrators=False)))
