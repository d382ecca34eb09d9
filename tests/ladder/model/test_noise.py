"""Robust noise preserves the covariance, as shared factors."""

import numpy as np
import pytest

import fastladder as fl
from reference import ladder as reference


def solve_factor_form(model):
    """Return the ladder parameters' mean and sd, with explicit amplitudes and Gaussian rows."""
    design, rank = model.likelihood.system.design.toarray(), len(model.likelihood.noise.amplitudes)
    priors = np.eye(model.ndim)[model.likelihood.system.factor_slice]
    covariance = np.eye(len(design) + rank)
    covariance[:-rank, :-rank] = model.likelihood.noise.conditional.matrix()
    mean, posterior_covariance, _ = reference.solve_least_squares(
        np.r_[model.ladder.y, np.zeros(rank)], np.vstack([design, priors]), covariance
    )
    indices = [k for k, name in enumerate(model.names) if not name.startswith("factor_")]
    return mean[indices], np.sqrt(posterior_covariance.diagonal())[indices]


@pytest.mark.parametrize(
    ("form", "tolerance"), [("factors", 1e-7), ("dense", 0.01), ("nearly", 0.01)]
)
def test_gaussian_factor_form_equals_closed_form(small, form, tolerance):
    matrix = reference.perturb_covariance(small, 1e-3 if form == "nearly" else 0)
    ladder = small if form == "factors" else reference.replace_covariance(small, matrix)
    model = fl.Model(ladder, robust=True, selection="shared")
    expected = model.variant(robust=False).fit().summary()[:-1]
    mean, sd = solve_factor_form(model)
    assert (
        np.abs([mean - expected["mean"], sd - expected["sd"]])
        < tolerance * expected["sd"].to_numpy()
    ).all()
    assert model.likelihood.noise.robust[ladder.rows["kind"] == "cepheid"].all()


def test_nearly_low_rank_covariance_gives_same_robust_fit(small):
    perturbed = reference.replace_covariance(small, reference.perturb_covariance(small, 1e-3))
    expected, actual = (
        fl.Model(ladder, robust=True, selection="shared").fit().h0 for ladder in (small, perturbed)
    )
    assert expected.q50 == pytest.approx(actual.q50, abs=0.06 * expected.sd)


def test_volume_prior_keeps_anchors_gaussian(small):
    model = fl.Model(small, robust=True, distance_prior="volume")
    assert not model.likelihood.noise.robust[small.rows["kind"] == "anchor"].any()
    with pytest.raises(fl.InputError, match="improper"):
        model.variant(robust="anchors")


def test_r22_factor_form_equals_closed_form(r22):
    model = fl.Model(r22, robust=("cepheids", "anchors"), selection="shared")
    expected = model.variant(robust=False).fit().summary()[:-1][["mean", "sd"]].T.to_numpy()
    np.testing.assert_allclose(solve_factor_form(model), expected, atol=1e-7)
    assert model.fit(2000).statistics()["robust_rows"]["cepheid"]["robust"] == 3130

    # The supernovae's split omits loadings that shift an estimate by 0.003 sd or less (rms).
    model = model.variant(robust=True)
    assert model.likelihood.noise.robust[r22.measured_mask].all()
    assert (np.abs(solve_factor_form(model) - expected) < 0.01 * expected[1]).all()


def test_robust_intervals_have_nominal_coverage(small):
    robust = fl.Model(small, robust=True, selection="shared")
    uncontaminated = fl.recovery_test(robust, fl.Mocks(robust), 200)
    outliers = fl.Mocks(robust, noise="gaussian", inject=fl.Injection(outliers=0.05))
    contaminated = fl.recovery_test(robust, outliers, 200)
    assert uncontaminated.failures == contaminated.failures == 0
    assert uncontaminated.coverage == pytest.approx(0.68, abs=0.07)
    assert contaminated.coverage >= 0.61


def test_normalised_weights_match_expectation_without_outliers():
    ladder = fl.simulate_ladder(seed=3, hosts=6, cepheids=2000)
    fixed, free = (
        fl.normalised_weights(fl.Model(data, robust=True, scatter=scatter).fit(1000), 40).loc[
            "cepheid"
        ]
        for data, scatter in (
            (ladder, None),
            (reference.replace_covariance(ladder, ladder.covariance.variances / 100), "free"),
        )
    )
    assert fixed["clean"] == pytest.approx(0.849, abs=0.01)
    assert fixed["weight"] == pytest.approx(fixed["clean"], abs=3 * fixed["clean_sd"])
    assert free["clean"] < 0.75
