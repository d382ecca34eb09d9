"""Heavy tails and intrinsic scatter on correlated supernovae with several light curves each."""

import numpy as np
import pytest

import fastladder as fl
from fastladder.ladder.analysis.hierarchy import _compute_row_log_densities
from fastladder.ladder.model.mode_finder import ModeFinder
from reference import ladder as ladder_reference
from reference import light_curves as reference

FREE_SCATTER = {"supernovae": "free"}
FORMS = ["dense", "factors"]


@pytest.fixture(scope="module")
def sample():
    """With one calibrator, of three light curves, 1.5 mag too faint."""
    sample = reference.simulate_sample()
    return sample._replace(y=sample.y + 1.5 * sample.membership[:, 2])


@pytest.fixture(scope="module")
def model(sample):
    return fl.Model(sample.build_ladder(), robust="supernovae")


def compute_h0_mode(model):
    return model.reported(model.laplace.point)["H0"]


def build_split_matrix(model):
    noise = model.likelihood.noise
    return noise.conditional.matrix() + (noise.factors @ noise.factors.T).toarray()


@pytest.mark.parametrize("scatter", [None, 0.07, "free"])
def test_likelihood_equals_reference(sample, scatter):
    ladder = sample.build_ladder("factors")
    model = fl.Model(ladder, robust="supernovae", scatter={"supernovae": scatter})
    for theta in model.initial_points(3):
        residuals = sample.y - model.likelihood.system.design @ theta
        sd = 10 ** theta[-1] if scatter == "free" else scatter or 0.0
        expected = reference.compute_log_likelihood(sample, residuals, sd)
        assert model.log_likelihood(theta) == pytest.approx(expected, abs=1e-7)


def test_dense_covariance_gives_posterior_of_gibbs_sampler(sample, model):
    expected = reference.sample_log_h0(sample)
    fit = model.fit(4000)
    actual = fit.estimate("5logH0")
    assert actual.q50 == pytest.approx(np.median(expected), abs=0.15 * expected.std())
    assert actual.sd == pytest.approx(expected.std(), rel=0.07)
    weights = fit.residuals().query("kind == 'supernova'").groupby("supernova")["weight"]
    assert (weights.nunique() == 1).all()
    assert weights.first().idxmin() == "sn2x"
    assert weights.first().min() < 0.02
    assert fl.error_budget(fit)["share"].sum() == pytest.approx(1)


def test_split_preserves_gaussian_fit_with_column_that_differs_between_light_curves(model):
    model = model.variant(columns={"offset": lambda rows: rows["survey"] == 1})
    expected, actual = (
        ladder_reference.solve_least_squares(model.ladder.y, model.design.toarray(), matrix)
        for matrix in (model.ladder.covariance.matrix(), build_split_matrix(model))
    )
    sd = np.sqrt(expected[1].diagonal())
    assert (np.abs(actual[0] - expected[0]) < 0.01 * sd).all()
    np.testing.assert_allclose(np.sqrt(actual[1].diagonal()), sd, rtol=0.003)


@pytest.mark.parametrize("kind", ["supernova", "anchor"])
def test_fit_is_continuous_in_correlation(sample, kind):
    is_first = ~sample.rows.duplicated(["kind", "host", "supernova"]).to_numpy()
    ladder = sample.build_ladder().subset(is_first)
    shared_sd = np.sqrt(ladder.covariance.variances) * (ladder.rows["kind"] == kind).to_numpy()
    modes = []
    for correlation in (0.0, 1e-3):
        matrix = np.outer(shared_sd, shared_sd) * correlation
        np.fill_diagonal(matrix, ladder.covariance.variances)
        model = fl.Model(ladder_reference.replace_covariance(ladder, matrix), robust=True)
        assert model.likelihood.noise.robust.all()
        modes.append(compute_h0_mode(model))
    assert modes[1] == pytest.approx(modes[0], abs=0.03)


def test_weakly_correlated_rows_of_one_name_are_separate_supernovae(sample):
    is_first = ~sample.rows.duplicated(["kind", "host", "supernova"]).to_numpy()
    ladder = sample._replace(rows=sample.rows.assign(supernova="flow")).build_ladder()
    assert not fl.Model(ladder.subset(is_first), robust=True).likelihood.noise.transform.groups


def test_supernovae_without_independent_noise_raise_with_remedy(sample):
    shared = np.random.default_rng(0).normal(size=(len(sample.y), 100))
    ladder = sample._replace(factors=30 * shared * sample.membership.any(axis=1)[:, None])
    ladder = ladder._replace(rows=sample.rows.assign(supernova="")).build_ladder()
    with pytest.raises(fl.InputError, match=r"supernova rows .* pass robust=\('anchors',\)"):
        fl.Model(ladder, robust=True)
    with pytest.raises(fl.InputError, match="cannot have a free scatter"):
        fl.Model(ladder, scatter=FREE_SCATTER)


@pytest.mark.parametrize("form", FORMS)
def test_fixed_scatter_is_common_to_light_curves(sample, form):
    model = fl.Model(sample.build_ladder(form), scatter={"supernovae": 0.2})
    matrix = sample.matrix + 0.2**2 * sample.membership @ sample.membership.T
    mean, covariance, _ = ladder_reference.solve_least_squares(sample.y, sample.design, matrix)
    np.testing.assert_allclose(model.laplace.point, mean, atol=1e-6)
    np.testing.assert_allclose(model.laplace.covariance, covariance, atol=1e-8)


def test_free_scatter_matches_quadrature():
    sample = reference.simulate_sample(intrinsic_sd=0.25)
    fit = fl.Model(sample.build_ladder(), scatter=FREE_SCATTER).fit(2000)
    grid = np.linspace(-1.0, -0.3, 50)
    log_densities = []
    for log_scatter in grid:
        matrix = sample.matrix + 100**log_scatter * sample.membership @ sample.membership.T
        _, covariance, chi2 = ladder_reference.solve_least_squares(sample.y, sample.design, matrix)
        log_determinant = np.linalg.slogdet(matrix)[1] - np.linalg.slogdet(covariance)[1]
        log_densities.append(-(chi2 + log_determinant) / 2)
    weights = np.exp(log_densities - np.max(log_densities))
    actual = fit.estimate("log_scatter_supernovae")
    assert actual.mean == pytest.approx(np.average(grid, weights=weights), abs=0.15 * actual.sd)
    assert actual.sd == pytest.approx(np.cov(grid, aweights=weights, ddof=0) ** 0.5, rel=0.1)
    assert len(fit.host_distances()[0]) == reference.HOST_COUNT  # refitted without supernovae
    with pytest.raises(fl.InputError, match="no such rows"):
        fl.Model(fit.model.ladder.two_rungs(), scatter=FREE_SCATTER)


def test_mocks_have_heavy_tails_and_scatter_on_means_only(sample):
    model = fl.Model(sample.build_ladder("factors"), robust="supernovae", scatter=FREE_SCATTER)
    mocks = fl.Mocks(model, truth={"log_scatter_supernovae": np.log10(0.3)})
    data, mean = mocks.draw_with_mean(4000)
    rows = np.flatnonzero(sample.membership[:, 2])
    difference = np.eye(len(sample.y))[rows[0]] - np.eye(len(sample.y))[rows[1]]
    expected_sd = np.sqrt(difference @ sample.matrix @ difference)
    assert np.std((data - mean) @ difference) == pytest.approx(expected_sd, rel=0.05)
    weights, variances = reference.collapse_light_curves(sample)
    z_scores = (data - mean) @ weights.T / np.sqrt(variances + 0.3**2)
    generator = np.random.default_rng(0)
    expected = generator.standard_normal(10**6) / np.sqrt(generator.random(10**6))
    np.testing.assert_allclose(
        np.quantile(np.abs(z_scores), [0.5, 0.95]), np.quantile(np.abs(expected), [0.5, 0.95]), 0.03
    )


def test_refit_of_mock_equals_direct_fit(model):
    data = fl.Mocks(model, noise="residuals").draw(2)
    for y, mode in zip(data, ModeFinder(model).find_modes(data), strict=True):
        expected = compute_h0_mode(model.with_data(y))
        assert model.reported(mode)["H0"] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("form", FORMS)
def test_influence_of_light_curve_equals_refit(sample, form):
    model = fl.Model(sample.build_ladder(form), robust="supernovae")
    shifts = fl.influence(model)["shift"].to_numpy()
    for row in np.flatnonzero(sample.membership[:, [1, 2, 3, 5, 14]].any(axis=1)):
        expected = compute_h0_mode(model.subset(np.arange(len(shifts)) != row))
        assert shifts[row] == pytest.approx(expected - compute_h0_mode(model), abs=0.004)


def test_density_of_light_curve_given_others_equals_likelihood_ratio(sample):
    model = fl.Model(sample.build_ladder(), robust="supernovae", scatter=FREE_SCATTER)
    theta = model.initial_points(4)
    precisions = model.likelihood.noise.conditional.compute_precision_diagonal()
    actual = _compute_row_log_densities(model, theta, precisions)
    for row in np.flatnonzero(sample.membership[:, [1, 2, 15]].any(axis=1)):
        reduced = model.subset(np.arange(len(sample.y)) != row)
        expected = model.log_likelihood(theta) - reduced.log_likelihood(theta)
        assert np.ptp(actual[:, row] - expected) < 1e-6


@pytest.mark.public_data("r22")
@pytest.mark.parametrize(
    ("flow", "expected_h0"),
    [(None, (72.72, 72.61)), ("pantheon_plus", (73.14, 73.05))],
)
def test_outlying_calibrator_does_not_move_r22(flow, expected_h0):
    """The expected values are those of an independent prototype, which splits in another way."""
    ladder = fl.load("r22", flow=flow).select(keep={"redshift": (0.0233, 0.15)})
    is_supernova = (ladder.rows["kind"] == "supernova").to_numpy()
    outlier = 1.5 * (is_supernova & (ladder.rows["host"] == "n3447"))
    clean = fl.Model(ladder, robust=True)
    assert clean.likelihood.noise.robust[ladder.measured_mask].all()
    supernova_count = ladder.rows["supernova"][is_supernova].nunique()
    assert clean.likelihood.noise.heavy_tail_mask[is_supernova].sum() == supernova_count
    for model, median in zip(
        (clean, clean.with_data(ladder.y + outlier)), expected_h0, strict=True
    ):
        assert model.fit(6000).h0.q50 == pytest.approx(median, abs=0.15)
