"""The ``sd`` of forecasts, of leaving out and of subsets is that of the posterior."""

import numpy as np
import pytest
from scipy import integrate, stats

import fastladder as fl
from fastladder.ladder.analysis import posterior_errors
from fastladder.ladder.analysis.bounded_normal import summarise_bounded_normal

ANCHOR_PLAN = {"host": ["n4258"], "error": [0.01]}


def integrate_h0_sd(ladder, name, low, high):
    """Return H0's sd with ``name`` in a range, by quadrature over the unbounded posterior."""
    model = fl.Model(ladder)
    indices = [model.names.index(name), model.names.index("5logH0")]
    mean, covariance = model.laplace.point[indices], model.laplace.covariance[indices][:, indices]
    x = np.linspace(low, high, 20_001)
    density = stats.norm.pdf(x, mean[0], covariance[0, 0] ** 0.5)
    slope = covariance[0, 1] / covariance[0, 0]
    log_means = np.log(10) / 5 * (mean[1] + slope * (x - mean[0]))
    log_variance = (np.log(10) / 5) ** 2 * (covariance[1, 1] - slope * covariance[0, 1])
    norm, first, second = (
        integrate.simpson(density * np.exp(k * log_means + k**2 * log_variance / 2), x=x)
        for k in range(3)
    )
    return np.sqrt(second / norm - (first / norm) ** 2)


@pytest.mark.parametrize(
    ("name", "low", "high"), [("H0", 68, 76), ("H0", 50, 62), ("M_B", -19.3, -19.25)]
)
def test_errors_under_one_range_match_quadrature(small, name, low, high):
    model = fl.Model(small, priors={name: fl.Range(low, high)})
    limits = ("5logH0", *5 * np.log10([low, high])) if name == "H0" else (name, low, high)
    hosts = ["sim01", "sim02"]
    row = fl.leave_one_out(model, "anchor").loc["lmc"]
    assert row["sd"] == pytest.approx(
        integrate_h0_sd(small.select(drop_anchors=["lmc"]), *limits), rel=1e-5
    )
    mode = model.variant(drop_anchors=["lmc"]).fit(100).mode["H0"]
    assert row["H0"] == pytest.approx(mode, abs=1e-3)
    assert fl.calibrator_subsets(model, [hosts], by="host")["sd"][0] == pytest.approx(
        integrate_h0_sd(small.select(keep={"supernova": hosts}), *limits), rel=1e-5
    )
    assert fl.forecast(model, anchors=ANCHOR_PLAN)["sd"]["now"] == pytest.approx(
        integrate_h0_sd(small, *limits), rel=1e-5
    )


def test_range_that_cuts_only_the_subset_is_applied(small):
    log_h0 = fl.Model(small).fit().estimate("5logH0")
    limits = log_h0.mean + 5.1 * log_h0.sd * np.array([-1, 1])
    model = fl.Model(small, priors={"5logH0": fl.Range(*limits)})
    assert not model.fit().sampled
    assert fl.calibrator_subsets(model, [["sim01"]])["sd"][0] == pytest.approx(
        integrate_h0_sd(small.select(keep={"supernova": ["sim01"]}), "5logH0", *limits), rel=1e-5
    )


def test_two_active_ranges_have_no_closed_form():
    bounds = np.array([[0.0, 1.0], [0.0, 1.0]])
    assert summarise_bounded_normal(np.zeros(2), np.eye(2), bounds, 0) is None


@pytest.mark.public_data("r22")
def test_r22_forecast_under_range(r22):
    for low, high in (70, 76), (60, 70):
        table = fl.forecast(fl.Model(r22, priors={"H0": fl.Range(low, high)}), anchors=ANCHOR_PLAN)
        expected = integrate_h0_sd(r22, "5logH0", *5 * np.log10([low, high]))
        assert table["sd"]["now"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"robust": "cepheids", "student": 4, "distance_prior": "volume"},
        {"priors": {"H0": fl.Range(68, 76), "Z_W": fl.Range(-0.3, 0)}},
    ],
    ids=["robust", "two ranges"],
)
def test_reweighted_error_matches_direct_fit(monkeypatch, options):
    model = fl.Model(fl.simulate_ladder(hosts=12, cepheids=200), **options)
    estimator = posterior_errors.RemovalEstimator(
        model, posterior_errors.ErrorSampling(10_000, 0, 1)
    )
    monkeypatch.delattr(posterior_errors, "_sample_error")  # so that only reweighting can pass
    removed_mask = (model.ladder.rows["host"] == "sim02").to_numpy()
    estimate = estimator.estimate_without(np.flatnonzero(removed_mask))
    expected = model.subset(~removed_mask).fit(30_000, seed=1).h0.sd
    assert estimate.h0_sd == pytest.approx(expected, rel=0.04)


def test_error_without_robust_anchor_equals_direct_fit(small):
    model = fl.Model(small, robust=True, student=4)
    table = fl.leave_one_out(model, "anchor", draws=2000, seed=3)
    retained_mask = small.get_retained_mask(drop_anchors=["lmc"])
    assert table["sd"]["lmc"] == pytest.approx(model.subset(retained_mask).fit(2000, 3).h0.sd)
    assert fl.leave_one_out(model, "anchor", draws=0)["sd"].isna().all()


def test_long_tails_get_note_with_interval(small):
    notes = fl.leave_one_out(fl.Model(small, robust="anchors"), "anchor")["note"]
    assert notes.str.contains("68% of H0 is within").any()
