"""``compare`` against closed forms, and the validation of external draws, on simulated data."""

import numpy as np
import pytest
from scipy import integrate, optimize, stats

import fastladder as fl
from fastladder import cosmography
from fastladder.inference.comparison import compute_evidence
from fastladder.inference.evidence import estimate_bridge_evidence
from reference.ladder import compute_hp_log_density, solve_least_squares

X = np.linspace(-0.5, 1, 9)
SIGMA = np.array([0.1, 0.2, 0.1, 0.3, 0.1, 0.2, 0.1, 0.15, 0.1])
Y = 0.5 + 0.3 * X + SIGMA * np.array([0.4, -1.1, 1.6, 0.7, -0.2, -1.4, 0.9, 0.1, -0.6])
DESIGN = np.column_stack([np.ones(9), X])


def make_ladder(columns=2):
    return fl.Ladder.from_matrices(Y, DESIGN[:, :columns], SIGMA**2, ["a", "b"][:columns])


def compute_log_evidence(a_range, b_range, log_noise=stats.norm.logpdf):
    """Return the line's log evidence under two ranges, by Simpson's rule."""
    a, b = np.linspace(*a_range, 401), np.linspace(*b_range, 401)
    z_scores = (Y - a[:, None, None] - b[:, None] * X) / SIGMA
    values = (log_noise(z_scores) - np.log(SIGMA)).sum(axis=-1)
    integral = integrate.simpson(integrate.simpson(np.exp(values - values.max()), x=b), x=a)
    return np.log(integral / np.ptp(a) / np.ptp(b)) + values.max()


def test_evidence_with_normal_priors_is_marginal_density():
    priors = {"a": fl.Normal(0, 1), "b": fl.Normal(0.1, 0.5)}
    models = {"flat": fl.Model(make_ladder(1), priors={"a": priors["a"]})}
    models["line"] = fl.Model(make_ladder(), priors=priors)
    table = fl.compare(models)
    for columns, row in enumerate(table.itertuples(), 1):
        design = DESIGN[:, :columns]
        covariance = np.diag(SIGMA**2) + design * [1, 0.25][:columns] @ design.T
        expected = stats.multivariate_normal(design @ [0, 0.1][:columns], covariance).logpdf(Y)
        assert (row.log_evidence, row.log_evidence_error) == (pytest.approx(expected), 0)
        deviance = (
            solve_least_squares(Y, design, np.diag(SIGMA**2))[2]
            + np.log(2 * np.pi * SIGMA**2).sum()
        )
        assert row.aic == pytest.approx(deviance + 2 * columns)
        assert row.bic == pytest.approx(deviance + np.log(9) * columns)
        assert (row.parameters, row.dof, row.note) == (columns, 9, "")  # each prior is a row


@pytest.mark.parametrize(
    ("a", "b"),
    [((-1, 2), (0.3, 0.35)), ((-1, 2), (1.5, 1.6)), ((0.5, 0.6), (0, 0.3)), ((1, 1.1), (1, 1.2))],
    ids=["narrow", "far in a tail", "two narrow", "two far in tails"],
)
def test_evidence_is_exact_for_narrow_ranges(a, b):
    model = fl.Model(make_ladder(), priors={"a": fl.Range(*a), "b": fl.Range(*b)})
    assert model.log_evidence == pytest.approx(compute_log_evidence(a, b), abs=1e-4)
    assert model.compute_exact_evidence().error < 1e-4


def test_hierarchical_evidence_matches_quadrature(small):
    priors = {
        name: fl.Normal(mean, 1.0)
        for name, mean in zip(small.names, small.reference_point, strict=True)
    }
    model = fl.Model(small, selection="hierarchical", priors=priors | {"s_mean": fl.Normal(0, 0.5)})
    design, hosts = np.split(model.design.toarray(), [len(priors)], axis=1)
    common = hosts.sum(axis=1)
    fixed = small.covariance.matrix() + design @ design.T + 0.25 * np.outer(common, common)
    taus = np.linspace(0, 1.5, 61)
    residuals = small.y - design @ small.reference_point
    values = []
    for tau in taus:
        cholesky_factor = np.linalg.cholesky(fixed + tau**2 * hosts @ hosts.T)
        normal = stats.multivariate_normal(cov=stats.Covariance.from_cholesky(cholesky_factor))
        values.append(normal.logpdf(residuals))
    weights = np.exp(values - np.max(values)) * 2 * taus / 1.5**2
    expected = np.log(integrate.simpson(weights, x=taus)) + np.max(values)
    assert model.log_evidence == pytest.approx(expected, abs=2e-3)


def test_bridge_error_matches_scatter_over_seeds():
    ranges = {"a": fl.Range(0.45, 2), "b": fl.Range(-2, 2)}
    model = fl.Model(make_ladder(), robust=True, priors=ranges)
    expected = compute_log_evidence((0.45, 2), (-2, 2), compute_hp_log_density)
    logs, errors = np.transpose([compute_evidence(model.fit(2000, seed)) for seed in range(30)])
    assert 0.6 < np.sqrt(np.mean(((logs - expected) / errors) ** 2)) < 1.5
    assert errors.max() < 0.05


def test_bridge_is_accurate_in_high_dimensions():
    model = fl.Model(fl.simulate_ladder(hosts=300, cepheids=3000))
    evidence = estimate_bridge_evidence(model.fit(2000))
    assert abs(evidence.log - model.log_evidence) < 4 * evidence.error < 0.2


def test_compare_uses_union_of_default_ranges():
    gaussian, robust = fl.Model(make_ladder()), fl.Model(make_ladder(), robust=True)
    assert not np.allclose(gaussian.bounds, robust.bounds)
    table = fl.compare({"gaussian": gaussian, "robust": robust})
    widths = np.ptp(np.hstack([gaussian.bounds, robust.bounds]), axis=1)
    for name, log_noise in (("gaussian", stats.norm.logpdf), ("robust", compute_hp_log_density)):
        expected = compute_log_evidence((-1, 2), (-2, 2), log_noise) + np.log(12 / widths.prod())
        assert table["log_evidence"][name] == pytest.approx(expected, abs=0.03)


def test_compare_applies_user_range_to_all_models():
    ranges = {"a": fl.Range(0.45, 0.6), "b": fl.Range(-2, 2)}
    table = fl.compare(
        {"default": fl.Model(make_ladder()), "bounded": fl.Model(make_ladder(), priors=ranges)}
    )
    np.testing.assert_allclose(table["log_evidence"], compute_log_evidence((0.45, 0.6), (-2, 2)))
    assert "range that another model gives a, b" in table["note"]["default"]


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ({"fixed": {"b": 0.0}}, "not every model has b"),
        ({"priors": {"b": fl.Normal(0, 1)}}, "on b"),
    ],
)
def test_compare_omits_evidence_under_default_range(other, reason):
    table = fl.compare({"free": fl.Model(make_ladder()), "other": fl.Model(make_ladder(), **other)})
    assert table["log_evidence"].isna().tolist() == [True, False]
    assert reason in table["note"]["free"]
    assert table[["aic", "bic", "chi2"]].notna().all(axis=None)


def test_compare_integrates_out_latent_parameters(small):
    gaussian = fl.Model(small)
    nearly_gaussian = fl.Model(small, student=900_000)
    assert nearly_gaussian.ndim > gaussian.ndim
    table = fl.compare({"gaussian": gaussian, "nearly": nearly_gaussian})
    assert table["parameters"].tolist() == [gaussian.ndim] * 2
    for column in ("H0", "chi2", "dof", "aic", "bic", "log_evidence"):
        assert table[column]["nearly"] == pytest.approx(table[column]["gaussian"], abs=0.1)


def test_robust_aic_uses_maximum_likelihood():
    model = fl.Model(make_ladder(), robust=True, priors={"b": fl.Normal(0, 0.05)})
    optimum = optimize.minimize(
        lambda p: -2 * (compute_hp_log_density((Y - DESIGN @ p) / SIGMA) - np.log(SIGMA)).sum(),
        [0.5, 0.3],
    )
    assert fl.compare({"only": model})["aic"]["only"] == pytest.approx(optimum.fun + 4, abs=1e-5)


def test_flat_lcdm_evidence_matches_prior_average():
    model = cosmography.FlatLCDM(fl.load_lenses("example").time_delay)
    row = fl.compare({"lcdm": model}).iloc[0]
    points = model.prior_transform(stats.qmc.Sobol(model.ndim, seed=0).random(2**14))
    expected = np.log(np.exp(model.log_likelihood(points)).mean())
    assert abs(row["log_evidence"] - expected) < 4 * row["log_evidence_error"] < 0.1


def test_compare_rejects_invalid_models(small):
    model = fl.Model(small)
    with pytest.raises(fl.InputError, match="'clipped' and 'all' do not fit the same data"):
        fl.compare({"all": model, "clipped": model.variant(clip=3)})
    with pytest.raises(fl.InputError, match="selection limits"):
        fl.compare({"all": model, "limited": model.variant(host_limit=fl.MagnitudeLimit())})
    with pytest.raises(fl.InputError, match="'fit' is a LadderFit"):
        fl.compare({"fit": model.fit()})
    with pytest.raises(fl.InputError, match="models by name"):
        fl.compare([model])


@pytest.mark.parametrize("options", [{}, {"robust": True, "scatter": "free"}])
def test_fit_from_matching_draws_keeps_mode(small, options):
    model = fl.Model(small, priors={"b_W": fl.Range(-3.3, -3.2)}, **options)
    fit = model.fit_from_draws(model.fit(4000).draws[list(model.names)], "external")
    assert not fit.departures
    np.testing.assert_array_equal(fit.point, model.laplace.point)


@pytest.mark.parametrize("shift", [-0.15, 0.0], ids=["moved", "only narrowed"])
def test_fit_from_mismatched_draws_uses_their_mean(small, shift):
    base = fl.Model(small)
    mean, sd = base.fit().estimate("5logH0")[:2]
    constrained = base.variant(priors={"5logH0": fl.Normal(mean + shift, sd / 2)}).fit()
    with pytest.warns(UserWarning, match="do not follow this model's density, in 5logH0"):
        fit = base.fit_from_draws(constrained.draws[list(base.names)], "external")
    assert fit.mode["H0"] == pytest.approx(constrained.mode["H0"], abs=0.05)
    assert fit.chi2 == pytest.approx(base.chi2(constrained.point), abs=0.1)
    tolerance = 5 * constrained.summary()["sd"].drop("H0").max() / np.sqrt(len(constrained.draws))
    np.testing.assert_allclose(
        *(result.residuals()["residual"] for result in (fit, constrained)), atol=tolerance
    )
    assert "do not follow" in fit.notes()[-1]
    with pytest.raises(fl.InputError, match="give no evidence"):
        estimate_bridge_evidence(fit)


def test_fit_from_constant_draws_warns(small):
    model = fl.Model(small)
    with pytest.warns(UserWarning, match="have not converged"):
        model.fit_from_draws(np.tile(model.laplace.point, (8, 1)), "stuck")
