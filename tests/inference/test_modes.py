"""Posteriors with separated modes, against quadrature. All the data are simulated."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

import fastladder as fl
from fastladder.inference import nuts
from fastladder.inference.comparison import compute_evidence
from fastladder.inference.multimodal_nuts import MultimodalRun
from fastladder.inference.optimisation import find_mode
from reference.ladder import compute_hp_log_density

INTERCEPT = 0.7127
TRUE_LOG_H0 = 25 + 5 * INTERCEPT - 19.25  # 5 log10 H0
MODULI = {"a1": 29.4, "a2": 18.5, **{f"h{k}": 31 + 0.3 * k for k in range(6)}}
NEGLIGIBLE_ERROR = 1e-3  # of all other rows, so that one direction remains


def make_ladder(
    anchors=((0, NEGLIGIBLE_ERROR),),
    first_stars=((0, NEGLIGIBLE_ERROR),) * 8,
    supernovae=((0, NEGLIGIBLE_ERROR),) * 6,
):
    """Return a ladder. Each argument holds the (offset, error) of some rows; the rest are exact."""
    moduli = {host: mu for host, mu in MODULI.items() if host != "a2" or len(anchors) > 1}
    stars = [
        (host, 10**x, mu - 5.9 - 3.3 * (x - 1) + offset, error)
        for host, mu in moduli.items()
        for rows in [first_stars if host == "a1" else ((0, NEGLIGIBLE_ERROR),) * 20]
        for x, (offset, error) in zip(np.linspace(0.5, 1.8, len(rows)), rows, strict=True)
    ]
    supernova_rows = [
        (f"h{k}", MODULI[f"h{k}"] - 19.25 + offset, error)
        for k, (offset, error) in enumerate(supernovae)
    ]
    distances = [
        (f"a{k}", MODULI[f"a{k}"] + offset, error) for k, (offset, error) in enumerate(anchors, 1)
    ]
    return fl.Ladder.from_tables(
        pd.DataFrame(stars, columns=["host", "period", "magnitude", "error"]),
        pd.DataFrame(supernova_rows, columns=["host", "magnitude", "error"]),
        pd.DataFrame(distances, columns=["host", "modulus", "error"]),
        (INTERCEPT, 1e-4),
        zero_point_error=0,
    )


def make_matrix_ladder(rows, count=1):
    """Return a ladder of ``count`` parameters, each measured by ``rows`` of (value, error)."""
    y, errors = np.tile(rows, (count, 1)).T
    parameters = [fl.Parameter(f"x{k}", fl.Role.USER) for k in range(count)]
    return fl.Ladder.from_matrices(
        y, np.eye(count).repeat(len(rows), axis=0), errors**2, parameters
    )


def compute_grid_posterior(rows, log_noise=compute_hp_log_density):
    """Return a grid of the shift that ``rows`` of (offset, error) measure, and its posterior."""
    offsets, errors = np.transpose(rows)
    grid = np.linspace(-1.5, 1.5, 6001)
    log_density = log_noise((offsets - grid[:, None]) / errors).sum(axis=1)
    weights = np.exp(log_density - log_density.max())
    return grid, weights / weights.sum()


def assert_matches_quadrature(shifts, rows, log_noise=compute_hp_log_density, tolerance=0.04):
    grid, weights = compute_grid_posterior(rows, log_noise)
    cdf = weights.cumsum() - weights / 2
    assert stats.kstest(shifts, lambda x: np.interp(x, grid, cdf))[0] < tolerance


DISCREPANT_ANCHORS = [(0, 0.03), (-0.9, 0.035)]
T8 = stats.t(8).logpdf


@pytest.fixture(scope="module")
def bimodal_model():
    return fl.Model(make_ladder(DISCREPANT_ANCHORS), student=8)


@pytest.fixture(scope="module")
def bimodal_fit(bimodal_model):
    return bimodal_model.fit()


def test_two_discrepant_anchors_match_quadrature(bimodal_fit):
    assert_matches_quadrature(TRUE_LOG_H0 - bimodal_fit.draws["5logH0"], DISCREPANT_ANCHORS, T8)


def test_three_discrepant_rows_match_quadrature():
    rows = [(-0.8, 0.02), (0.0, 0.03), (0.9, 0.025)]
    assert_matches_quadrature(
        fl.Model(make_matrix_ladder(rows), student=6).fit().draws["x0"], rows, stats.t(6).logpdf
    )


def test_search_finds_modes_of_unlabelled_matrices():
    labelled = make_ladder(DISCREPANT_ANCHORS)
    unlabelled = fl.Ladder.from_matrices(labelled.y, labelled.design, labelled.covariance.variances)
    assert_matches_quadrature(
        TRUE_LOG_H0 - fl.Model(unlabelled, student=8).fit().draws["5logH0"], DISCREPANT_ANCHORS, T8
    )


def test_two_populations_in_only_anchor_match_quadrature():
    stars = [(0.0, 0.08), (-1.0, 0.081)] * 20
    fit = fl.Model(make_ladder(first_stars=stars), robust="cepheids").fit()
    assert_matches_quadrature(fit.draws["5logH0"] - TRUE_LOG_H0, stars)
    assert fit.modes()["share"].min() > 0.25


def test_two_calibrator_populations_match_quadrature():
    supernovae = [(0.0, 0.02), (0.7, 0.021)] * 3
    fit = fl.Model(make_ladder(supernovae=supernovae), robust="supernovae").fit()
    assert_matches_quadrature(fit.draws["5logH0"] - TRUE_LOG_H0, supernovae)


def test_two_populations_with_second_anchor_give_three_modes():
    """With a second anchor, each mode treats one population or one anchor as the outlier."""
    anchors, stars = [(0, 0.03), (0, 0.03)], [(0.0, 0.05)] * 20 + [(-1.0, 0.05)] * 21
    shuffled = np.random.default_rng(0).permutation(stars)
    model = fl.Model(make_ladder(anchors, shuffled), robust=True)
    columns = [model.names.index(name) for name in ("mu_a1", "mu_a2")]
    offsets = model.modes.points[:, columns] - [MODULI["a1"], MODULI["a2"]]
    assert {tuple(offset) for offset in offsets.round()} == {(0, 0), (-1, 0), (0, 1)}


def test_modes_of_unequal_width_match_quadrature():
    rows = [(0.0, 0.004), (0.45, 0.05), (0.5, 0.05)]
    model = fl.Model(make_matrix_ladder(rows), student=2, priors={"x0": fl.Range(-1.5, 1.5)})
    assert model.modes.is_multimodal
    assert_matches_quadrature(model.fit(min_ess=4000).draws["x0"], rows, stats.t(2).logpdf)


def test_independent_bimodal_parameters_mix():
    count, rows = 12, [(0.0, 0.02), (1.0, 0.021)]
    model = fl.Model(make_matrix_ladder(rows, count), student=8)
    np.testing.assert_allclose(model.laplace.point, 0, atol=0.01)  # the narrower row, in each
    draws = model.fit().draws
    for name in model.names:
        assert_matches_quadrature(draws[name], rows, T8, tolerance=0.05)
    assert np.abs(draws.corr() - np.eye(count)).max(axis=None) < 0.1


def test_search_finds_highest_mode_from_distant_initial_estimate():
    rows = [(0.0, 0.2)] * 5 + [(1.0, 0.002)] * 2
    model = fl.Model(make_matrix_ladder(rows), robust=True)
    grid, weights = compute_grid_posterior(rows)
    assert model.laplace.point[0] == pytest.approx(grid[weights.argmax()], abs=1e-3)
    assert_matches_quadrature(model.fit().draws["x0"], rows)


def test_optimiser_escapes_saddle():
    anchors = [(0, 0.03), (0.18, 0.03)]
    model = fl.Model(make_ladder(anchors), robust="anchors")
    grid, weights = compute_grid_posterior(anchors)
    for mode in (model.laplace, find_mode(model.density, model.bounds, model.initial_estimate)):
        shift = TRUE_LOG_H0 - mode.point[model.names.index("5logH0")]
        assert abs(shift - 0.09) == pytest.approx(abs(grid[weights.argmax()] - 0.09), abs=1e-3)


def test_fit_reports_modes(bimodal_fit):
    grid, weights = compute_grid_posterior(DISCREPANT_ANCHORS, T8)
    modes = bimodal_fit.modes().sort_values("H0")
    locations = [grid[(weights * side).argmax()] for side in (grid > -0.45, grid < -0.45)]
    np.testing.assert_allclose(modes["5logH0"], TRUE_LOG_H0 - np.array(locations), atol=1e-3)
    assert modes["share"].iloc[0] == pytest.approx(weights[grid > -0.45].sum(), abs=0.03)
    assert "separate modes" in bimodal_fit.notes()[-1]
    assert len(bimodal_fit.statistics()["modes"]) == 2


def test_unimodal_fit_has_one_mode(small):
    model = fl.Model(small, robust=True)
    local_mode = find_mode(model.density, model.bounds, model.initial_estimate)
    np.testing.assert_array_equal(model.laplace.point, local_mode.point)
    assert model.fit(1000).modes()["share"].tolist() == [1.0]


def test_jumps_are_independent_of_threads_and_pickling(bimodal_model):
    copy = pickle.loads(pickle.dumps(bimodal_model))
    expected, actual = bimodal_model.fit(2000, threads=1), copy.fit(2000, threads=3)
    pd.testing.assert_frame_equal(expected.draws, actual.draws, check_exact=True)


def test_initial_points_cover_modes(bimodal_model, bimodal_fit):
    index = bimodal_model.names.index("5logH0")
    view = fl.samplers.Unconstrained(bimodal_model)
    fraction = (bimodal_fit.draws["5logH0"] > TRUE_LOG_H0 + 0.45).mean()
    for points in (bimodal_model.initial_points(200), view.constrain(view.initial_points(200))):
        assert (points[:, index] > TRUE_LOG_H0 + 0.45).mean() == pytest.approx(fraction, abs=0.04)


@pytest.fixture(scope="module")
def one_parameter_model():
    return fl.Model(
        make_matrix_ladder(DISCREPANT_ANCHORS), student=8, priors={"x0": fl.Range(-1.5, 1.5)}
    )


def test_emcee_jumps_between_modes(one_parameter_model):
    assert_matches_quadrature(
        one_parameter_model.fit(sampler="emcee").draws["x0"], DISCREPANT_ANCHORS, T8
    )
    sampler = fl.samplers.emcee_sampler(one_parameter_model)
    sampler.run_mcmc(
        one_parameter_model.laplace.draw(32, one_parameter_model.bounds, np.random.default_rng(0)),
        800,
    )
    assert_matches_quadrature(sampler.get_chain(discard=100).ravel(), DISCREPANT_ANCHORS, T8)


def test_evidence_includes_both_modes(one_parameter_model):
    offsets, errors = np.transpose(DISCREPANT_ANCHORS)
    grid = np.linspace(-1.5, 1.5, 6001)
    likelihood = stats.t(8, offsets, errors).pdf(grid[:, None]).prod(axis=1)
    evidence = compute_evidence(one_parameter_model.fit())
    assert (
        abs(evidence.log - np.log(integrate.simpson(likelihood, x=grid) / 3))
        < 4 * evidence.error
        < 0.2
    )


def test_fit_from_draws_rejects_single_mode(bimodal_model, bimodal_fit):
    theta = bimodal_fit.draws[list(bimodal_model.names)].to_numpy()
    assert bimodal_model.fit_from_draws(theta, "external").h0 == bimodal_fit.h0
    with pytest.raises(fl.ConvergenceError, match=r"separate modes at \(H0 = .*draws of external"):
        bimodal_model.fit_from_draws(
            theta[bimodal_fit.draws["5logH0"] < TRUE_LOG_H0 + 0.45], "external"
        )


@pytest.mark.parametrize("seed", range(3))
def test_convergence_error_lists_unreachable_modes(monkeypatch, seed):
    """NUTS occasionally crosses the barrier of ``DISCREPANT_ANCHORS`` unaided, but not this one."""
    anchors = [(0, 0.01), (-0.9, 0.0101)]
    model = fl.Model(make_ladder(anchors), student=30)
    log_densities = model.log_posterior(np.linspace(*model.modes.points, 21))
    assert log_densities[-1] - log_densities.min() > 40
    monkeypatch.setattr(nuts.nuts, "attach_jump_offsets", lambda chain, _: chain)
    monkeypatch.setattr(MultimodalRun, "_jump_between_modes", lambda *_: None)
    monkeypatch.setattr(nuts, "MAX_VALUES", 4000 * model.ndim)
    with pytest.raises(fl.ConvergenceError, match=r"did not converge.*H0 = 73\.\d.*H0 = 110\.\d"):
        model.fit(1000, seed)
