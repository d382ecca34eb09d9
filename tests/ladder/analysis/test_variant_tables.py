"""Cuts, kinds of noise and blinding, in models and in tables of variants."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fastladder as fl
from fastladder.inference.evidence import estimate_bridge_evidence
from reference import ladder as reference


@pytest.fixture(scope="module")
def independent(small):
    return reference.replace_covariance(small, small.covariance.variances)


@pytest.mark.parametrize(
    ("cuts", "query"),
    [
        ({"min_period": 8, "max_period": 60}, "period < 8 or period >= 60"),
        ({"keep": {"metallicity": (-0.3, 0.1)}}, "metallicity < -0.3 or metallicity > 0.1"),
        ({"drop": {"period": (None, 9), "host": "SIM03"}}, "period <= 9 or host == 'sim03'"),
        ({"drop_supernovae": ["SN sim02"]}, "kind == 'supernova' and host == 'sim02'"),
        ({"drop_anchors": "NGC 4258"}, "kind == 'anchor' and host == 'n4258'"),
    ],
)
def test_cuts_remove_expected_rows(small, cuts, query):
    np.testing.assert_array_equal(small.select(**cuts).y, small.y[~small.rows.eval(query)])


@pytest.mark.parametrize(
    ("cuts", "message"),
    [
        ({"keep": {"metalicity": (0, 1)}}, "Did you mean 'metallicity'"),
        ({"drop_supernovae": ["sim2"]}, "Did you mean 'sim02'"),
        ({"keep": {"period": (60, 10)}}, "low <= high"),
        ({"drop_host": ["lmc"]}, "Did you mean 'drop_hosts'"),
    ],
)
def test_invalid_cut_raises(small, cuts, message):
    with pytest.raises(fl.InputError, match=message):
        small.select(**cuts)


def test_added_slopes_and_columns_recover_injected_values(small):
    log_period, host = np.log10(small.rows["period"]), small.rows["host"]
    column = np.cos(np.arange(len(small.y)))
    short = (log_period - 1.2).clip(upper=0) + 0.2  # zero at ten days, where M_W is defined
    added = 0.3 * short - 0.2 * (log_period - log_period.mean()) * (host == "sim01")
    options = {"period_break": 10**1.2, "separate_slopes": ["sim01"], "columns": {"mine": column}}
    before, after = (
        fl.Model(ladder, **options).fit().mode
        for ladder in (small, small.with_data(small.y + added.fillna(0) + 0.1 * column))
    )
    change = (after - before).round(8)
    assert change[change != 0].to_dict() == {"mine": 0.1, "db_W_short": 0.3, "db_W_sim01": -0.2}
    assert fl.Model(small, separate_slopes=True).ndim == len(small.names) + 7


def test_clipping_removes_only_outliers():
    clean = fl.simulate_ladder(seed=2, hosts=8, cepheids=70)
    y = clean.y.copy()
    y[[1, 30]] += 15, -4
    model = fl.Model(clean.with_data(y), clip=3.5)
    np.testing.assert_array_equal(model.ladder.y, np.delete(y, [1, 30]))


def test_student_likelihood_and_mocks_match_scipy(independent):
    model = fl.Model(independent, student=4)
    theta, sigma = model.initial_points(1)[0], np.sqrt(independent.covariance.variances)
    residuals, robust = independent.y - independent.design @ theta, model.likelihood.noise.robust
    terms = np.where(
        robust, stats.t.logpdf(residuals, 4, scale=sigma), stats.norm.logpdf(residuals, scale=sigma)
    )
    assert model.log_likelihood(theta) == pytest.approx(terms.sum(), rel=1e-11)
    differences = reference.compute_central_differences(model.log_posterior, theta, 1e-6)
    np.testing.assert_allclose(
        model.log_posterior_and_gradient(theta)[1], differences, rtol=1e-5, atol=1e-5
    )
    data = fl.Mocks(model, truth=dict(zip(model.names, theta, strict=True))).draw(300)
    assert (
        stats.kstest(
            ((data - independent.design @ theta) / sigma)[:, robust].ravel(), stats.t(4).cdf
        ).pvalue
        > 1e-3
    )


def test_bridge_evidence_matches_exact_evidence():
    # No outliers: each would separate Student's t from the Gaussian by chi^4 / (4 nu).
    clean = fl.simulate_ladder(seed=1, hosts=6, cepheids=300, shared_fraction=0.2)
    nearly_gaussian = fl.Model(clean, student=9e5).fit()
    assert estimate_bridge_evidence(nearly_gaussian).log == pytest.approx(
        fl.Model(clean).log_evidence, abs=0.02
    )


def test_compare_noise_prefers_true_noise(independent):
    model = fl.Model(independent)
    for truth, options in {"Gaussian": {}, "hyper-parameters": {"robust": True}}.items():
        table = fl.compare_noise(model.with_data(fl.Mocks(model.variant(**options)).draw(1)[0]))
        assert table["log_evidence"].idxmax() == truth
        assert list(table["log_evidence"].isna()) == [False, True, False, False]


def test_variants_equal_direct_refits(small):
    table = fl.variants(fl.Model(small, selection="shared"))
    refit = fl.Model(small.select(anchors=["lmc"]), selection="shared").fit()
    assert table["q50"]["anchor lmc only"] == pytest.approx(refit.h0.q50)
    assert table["shift"]["no selection term"] == pytest.approx(
        -fl.selection_shift(fl.Model(small, selection="shared"))
    )
    assert table["q50"].notna().all()
    assert "Gaussian" not in table.index


def test_cli_variants_reads_list_and_escapes_names(cli, small, tmp_path):
    ladder, list_path = fl.export_ladder(small, tmp_path), tmp_path / "variants.toml"
    list_path.write_text(
        '[[variant]]\nname = "=50% & $x_1"\nmax_period = 50\npriors.Z_W = { mean = 0, sd = 0.1 }\n'
    )
    rows = json.loads(
        cli("variants", ladder, "--list", list_path, "--json", "--out", tmp_path / "out").stdout
    )["variants"]
    refit = fl.Model(small.select(max_period=50), priors={"Z_W": fl.Normal(0, 0.1)}).fit()
    assert rows[1]["q50"] == pytest.approx(refit.h0.q50)
    assert r"=50\% \& \$x\_1 &" in (tmp_path / "out" / "variants.tex").read_text()
    assert pd.read_csv(tmp_path / "out" / "variants.csv")["variant"][1] == "'=50% & $x_1"
    list_path.write_text('[[variant]]\nname = "typo"\nmax_perod = 50\n')
    assert "Did you mean 'max_period'" in cli("variants", ladder, "--list", list_path).stderr


def test_variant_note_names_dropped_host(cli, small, tmp_path):
    host = small.rows["host"][small.rows["period"].idxmax()]
    removed = (small.rows["host"] == host) & (small.rows["period"] < 60)
    path = fl.export_ladder(small.subset(~removed.to_numpy()), tmp_path)
    rows = json.loads(cli("variants", path, "--json").stdout)["variants"]
    (row,) = [row for row in rows if f"The cuts dropped {host}." in row["note"]]
    assert row["variant"] == "periods under 60 days"
    refit = fl.Model(small.select(drop_hosts=[host], max_period=60)).fit()
    assert row["q50"] == pytest.approx(refit.h0.q50)


@pytest.mark.parametrize("labelled", [True, False])
def test_blinding_shifts_only_h0_and_luminosity(small, labelled):
    ladder = small if labelled else fl.Ladder.from_matrices(small.y, small.design, small.covariance)
    unblinded, blind, repeated, other = (
        fl.Model(ladder.blinded(s) if s else ladder).fit() for s in (None, "a", "a", "b")
    )
    change = (blind.summary()["mean"] - unblinded.summary()["mean"]).round(9).to_numpy()
    assert not change[:-3].any()
    assert 0 < abs(change[-2]) <= 0.25
    assert change[-3] == change[-2]
    assert blind.h0 == repeated.h0 != other.h0
    assert blind.chi2 == pytest.approx(unblinded.chi2)


def test_blinded_output_omits_secret_and_shifted_data(cli, small, tmp_path):
    path = fl.export_ladder(small, tmp_path / "ladder")
    text = cli("fit", path, "--blind", "swordfish", "--out", tmp_path / "out").stdout
    assert "Blinded" in text
    assert "Simulated with" not in text
    assert not any(b"swordfish" in file.read_bytes() for file in (tmp_path / "out").iterdir())
    observed = pd.read_csv(tmp_path / "out" / "residuals.csv")["observed"]
    np.testing.assert_allclose(
        observed, np.where(small.rows["kind"] == "supernova", np.nan, small.y)
    )
    assert (
        "calibrator"
        not in cli("check", path, "--blind", "swordfish", "--mocks", 100, "--replicas", 50).stdout
    )
    assert (
        "not exported"
        in cli("data", "export", path, tmp_path / "copy", "--blind", "swordfish").stderr
    )


def test_cli_influence_reports_hosts_rows_and_budget(cli):
    record = json.loads(cli("influence", "--json").stdout)
    assert (len(record["host"]), len(record["row"])) == (37, 3170)
    assert sum(part["share"] for part in record["budget"].values()) == pytest.approx(1)
