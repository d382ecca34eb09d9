"""``compare`` accepts models of the same data only, within and between all families."""

from itertools import combinations

import numpy as np
import pytest

import fastladder as fl
from fastladder import type2
from fastladder.cosmography import FlatLCDM

X_PRIOR = {"x": fl.Range(-10, 10)}


def compute_normal_log_density(p, data):
    return -0.5 * ((p[0] - data) ** 2).sum()


def make_terms_model(*data_sets, priors=X_PRIOR):
    terms = [fl.Term(compute_normal_log_density, "x", data) for data in data_sets]
    return fl.TermsPosterior(terms, priors)


@pytest.fixture(scope="module")
def models(small):
    """Models by name, no two of which have the same data."""
    sample = type2.simulate(20, 5)
    lenses = fl.load_lenses("example")
    supernovae = fl.load_supernovae("example")
    first_lenses = np.arange(len(lenses.time_delay)) < 3
    return {
        "ladder": fl.Model(small),
        "cut ladder": fl.Model(small.select(max_period=60)),
        "ladder with other values": fl.Model(small.with_data(small.y + 0.01)),
        "Type II-P": type2.Model(sample),
        "cut Type II-P": type2.Model(sample.select(drop=sample.table["name"].iloc[0])),
        "Type II-P with other values": type2.Model(type2.simulate(20, 5, seed=7)),
        "time delays": FlatLCDM(lenses.time_delay),
        "cut time delays": FlatLCDM(lenses.time_delay.subset(first_lenses)),
        "time delays with other values": FlatLCDM(lenses.time_delay.biased(1.05)),
        "lens distances": FlatLCDM(lenses.lens),
        "supernovae": FlatLCDM(supernovae.calibrate(h0=(73.0, 1.0))),
        "recalibrated supernovae": FlatLCDM(supernovae.calibrate(h0=(68.0, 1.0))),
        "terms": make_terms_model([1.0, 3.0]),
        "terms with other values": make_terms_model([1.0, 4.0]),
        "terms with added data": make_terms_model([1.0, 3.0], [2.0]),
        "terms without data": make_terms_model(()),
    }


def test_compare_rejects_every_pair_of_data_sets(models):
    for first, second in combinations(models, 2):
        with pytest.raises(fl.InputError, match=f"'{second}' and '{first}' do not fit the same"):
            fl.compare({name: models[name] for name in (first, second)})


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("ladder", {"robust": True, "selection": "shared"}),
        ("Type II-P", {"scatter": "shared"}),
        ("time delays", {"omega_m": fl.Range(0.2, 0.4)}),
        ("supernovae", {"h0": fl.Range(50, 100)}),
        ("terms", {"priors": {"x": fl.Normal(0, 1)}}),
    ],
)
def test_fingerprint_is_independent_of_options(models, name, changes):
    assert models[name].variant(**changes).data_fingerprint == models[name].data_fingerprint


def test_terms_fingerprint_ignores_order_and_terms_without_data():
    expected = make_terms_model([1.0, 3.0], [2.0]).data_fingerprint
    assert make_terms_model([2.0], (), [1.0, 3.0]).data_fingerprint == expected


def test_compare_ranks_terms_of_the_same_data():
    widths = {"narrow": 20, "wide": 80}
    models = {
        name: make_terms_model([1.0, 3.0], priors={"x": fl.Range(-width / 2, width / 2)})
        for name, width in widths.items()
    }
    table = fl.compare(models, draws=4000)
    for name, width in widths.items():
        expected = -1 + np.log(np.sqrt(np.pi) / width)
        assert table["log_evidence"][name] == pytest.approx(expected, abs=0.02)
    assert table[["chi2", "bic"]].isna().all(axis=None)
