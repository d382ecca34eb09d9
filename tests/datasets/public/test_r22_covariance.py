"""R22 with the release's covariance, against published solutions of the same matrices.

The expected values are from Perivolaropoulos & Skara's baseline notebook (arXiv:2208.11169),
sprajs/cosmology-revalidation (the determinants) and sudoghut/astrolab (the single anchor).
"""

import numpy as np
import pytest

import fastladder as fl
from fastladder.linalg.covariance import LowRank
from reference import r22 as reference

pytestmark = pytest.mark.public_data("r22", "pantheon_plus")

LOG_DUMMY_VARIANCE = np.log(1e-9)  # of the release's row that the ladder omits


def test_fit_matches_published_solution(r22):
    fit = fl.Model(r22).fit()
    assert fit.h0.q50 == pytest.approx(73.042819, abs=2e-6)
    expected = {
        "mu_m101": (29.15956, 0.03875),
        "mu_n105": (34.49339, 0.11936),
        "mu_n4258": (29.398 - 0.012702, 0.021796),
        "mu_lmc": (18.477 + 0.010084, 0.019406),
        "mu_m31": (24.371373, 0.068684),
        "M_W": (-5.893524, 0.018053),
        "b_W": (-3.285 - 0.013524, 0.014915),
        "Z_W": (-0.216585, 0.045208),
        "M_B": (-19.252917, 0.028899),
        "5logH0": (9.317888, 0.029941),
    }
    for name, moments in expected.items():
        assert fit.estimate(name)[:2] == pytest.approx(moments, abs=1e-5), name


@pytest.mark.parametrize(
    ("excluded_kind", "chi2", "log_determinant"),
    [("", 3552.7593, -8297.7966), ("supernova", 3243.6553, -6826.7757)],
)
def test_chi2_and_determinant_match_published_values(r22, excluded_kind, chi2, log_determinant):
    ladder = r22.subset((r22.rows["kind"] != excluded_kind).to_numpy())
    residuals = ladder.y - ladder.design @ fl.Model(ladder).laplace.point
    assert residuals @ ladder.covariance.solve(residuals) == pytest.approx(chi2, abs=1e-3)
    actual = ladder.covariance.log_determinant + LOG_DUMMY_VARIANCE
    assert actual == pytest.approx(log_determinant, abs=1e-3)


def test_maser_anchor_alone_matches_published_h0(r22):
    """The published fit keeps the Milky Way's prior on Z_W, which ``select(anchors=)`` removes."""
    other_anchors = (r22.rows["kind"] == "anchor") & (r22.rows["name"] != "n4258")
    h0 = fl.Model(r22.subset(~other_anchors.to_numpy())).fit().h0
    assert h0.q50 == pytest.approx(72.42548, abs=1e-4)


def test_blocks_are_detected(r22):
    blocks = r22.covariance.blocks
    assert sorted(len(block.rows) for block in blocks) == [55, 143, 339, 354, 2593]
    assert r22.covariance.independent_mask.sum() == 7
    (low_rank,) = (block for block in blocks if isinstance(block, LowRank))
    assert low_rank.factors.shape == (2593, 39)


def test_robust_split_is_accurate_and_sparse(r22):
    """Stored runs record the number of factors, so a change to it would stop them from resuming."""
    noise = fl.Model(r22, robust=("cepheids", "anchors"), selection="shared").likelihood.noise
    assert noise.robust[r22.star_mask].sum() == reference.CEPHEID_COUNT
    factor_hosts = [amplitude.host for amplitude in noise.amplitudes]
    assert len(factor_hosts) == 39 + 4 + 1 + 1
    assert [factor_hosts.count(host) for host in ("", "m31", "lmc", "smc")] == [1, 4, 1, 1]

    stars = slice(reference.CEPHEID_COUNT)
    expected = reference.read_release().covariance[stars, stars]
    factors, independent_variances = noise.factors[stars], noise.conditional.variances[stars]
    difference = np.diag(independent_variances) + (factors @ factors.T).toarray() - expected
    errors = np.sqrt(expected.diagonal())
    relative_errors = np.abs(difference / errors / errors[:, None]).max(axis=1)
    independent_fractions = independent_variances / errors**2
    is_m31 = (r22.rows["host"][stars] == "m31").to_numpy()
    assert relative_errors[~is_m31].max() < 1e-6
    assert independent_fractions[~is_m31].min() > 0.36
    # M31's small block takes the general split, whose margin is 0.5% of each variance.
    assert relative_errors[is_m31].max() < 0.005


def test_only_a_supplied_covariance_has_a_caution(r22, tmp_path):
    assert not r22.source.caution
    assert not fl.load("r22", covariance=reference.get_matrix_path("c")).source.caution

    covariance = reference.read_release().covariance
    generator = np.random.default_rng(0)
    independent_variances = covariance.diagonal()
    factors = generator.normal(0, 0.1, (len(covariance), 3)) * independent_variances[:, None] ** 0.5
    np.savez(tmp_path / "user.npz", d=independent_variances, F=factors)
    ladder = fl.load("r22", covariance=tmp_path / "user.npz")
    assert "supplied in place of the release's" in ladder.source.caution
    assert "user.npz" in ladder.source.files
    expected = reference.fit_release(
        covariance=np.diag(independent_variances) + factors @ factors.T
    )
    h0 = fl.Model(ladder).fit().h0
    assert (h0.q50, h0.sd) == pytest.approx(expected.h0, abs=1e-4)


@pytest.mark.parametrize("robust", [False, True])
def test_export_is_small_and_gives_the_same_mode(r22, tmp_path, robust):
    copy = fl.load(fl.export(r22, tmp_path))
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 8e6
    assert (copy.design != r22.design).nnz == 0
    actual, expected = (
        fl.Model(ladder, robust=robust, selection="shared") for ladder in (copy, r22)
    )
    assert actual.names == expected.names
    size = len(r22.names)  # the factors' amplitudes have arbitrary signs
    np.testing.assert_allclose(
        actual.laplace.point[:size], expected.laplace.point[:size], atol=1e-6
    )
