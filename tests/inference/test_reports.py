"""How fits are reported: warnings, command output, notebooks and LaTeX."""

import json

import numpy as np
import pandas as pd
import pytest

import fastladder as fl
from fastladder.formatting import format_host_label, format_with_error

COMMANDS = {
    "fit": ["--draws", 1000],
    "influence": [],
    "null": ["--mocks", 200],
    "check": ["--mocks", 200, "--replicas", 50],
    "variants": [],
}


@pytest.fixture(scope="module")
def clean_ladder():
    return fl.simulate_ladder(seed=3, hosts=4, cepheids=120, outliers=0, selection=0)


@pytest.fixture(scope="module")
def contaminated_ladder(clean_ladder):
    """A ladder in which every tenth star is offset by ten standard deviations."""
    outliers = clean_ladder.star_mask & (np.arange(len(clean_ladder.y)) % 10 == 0)
    return clean_ladder.with_data(
        clean_ladder.y + 10 * outliers * np.sqrt(clean_ladder.covariance.variances)
    )


@pytest.fixture
def run_command(cli, contaminated_ladder, tmp_path):
    ladder = fl.export(contaminated_ladder, tmp_path)
    (tmp_path / "list.toml").write_text('[[variant]]\nname = "short"\nmax_period = 70\n')

    def invoke(command, *flags):
        list_flags = ["--list", tmp_path / "list.toml"] if command == "variants" else []
        result = cli(command, ladder, *COMMANDS[command], *list_flags, *flags)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return invoke


def test_poor_gaussian_fit_has_warning(clean_ladder, contaminated_ladder):
    fit = fl.Model(contaminated_ladder).fit()
    dof = len(contaminated_ladder.y) - len(contaminated_ladder.names)
    expected = f"chi2 = {fit.chi2:.0f} for {dof} degrees of freedom"
    for text in (repr(fit), fit._repr_html_(), fit.to_dict()["misfit"]):
        assert expected in text
    assert "misfit" not in fl.Model(clean_ladder).fit().to_dict()
    assert not fl.Model(contaminated_ladder, robust=True).fit(1000).misfit


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_report_poor_fit_and_robust_rows(run_command, contaminated_ladder, command):
    gaussian = run_command(command)
    assert "Poor fit" in gaussian
    assert "Robust rows: none" in gaussian
    assert "Poor fit" in run_command(command, "--json")
    robust = run_command(command, "--robust")
    star_count = contaminated_ladder.star_mask.sum()
    assert f"Robust rows: {star_count} of {star_count} cepheid" in robust
    assert "Poor fit" not in robust


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_accept_cuts_priors_and_fixed_values(run_command, command):
    flags = [
        "--max-period",
        80,
        "--anchors",
        "lmc",
        "--priors",
        "Z_W=0+-0.1",
        "--fixed",
        "b_W=-3.3",
    ]
    record = json.loads(run_command(command, *flags, "--json"))["provenance"]
    assert record["data"]["cuts"] == [{"max_period": 80, "anchors": ["lmc"]}]
    assert record["options"]["fixed"] == {"b_W": -3.3}
    assert "Z_W" in record["options"]["priors"]


def test_fit_command_prints_hosts_on_request(run_command):
    assert "mu_lmc" not in run_command("fit")
    assert "mu_lmc" in run_command("fit", "--hosts")


def test_commands_print_model_warnings(run_command, monkeypatch):
    describe = fl.Model.describe
    monkeypatch.setattr(
        fl.Model, "describe", lambda model: describe(model) | {"cautions": ["Test warning."]}
    )
    for command in ("fit", "influence", "variants"):
        assert "Caution: Test warning." in run_command(command)


def test_failed_variant_gets_note_and_misspelt_one_raises(clean_ladder):
    model = fl.Model(clean_ladder)
    changes = {"no anchors": {"drop_anchors": ["lmc", "n4258"]}, "valid": {"max_period": 70}}
    table = fl.variants(model, changes)
    assert list(table["q50"].notna()) == [True, False, True]
    assert "anchor" in table["note"]["no anchors"]
    assert "anchor" in fl.latex_table(table)
    for misspelt in ({"max_perod": 70}, {"selection": "shard"}, {"anchors": ["lcm"]}):
        with pytest.raises(fl.InputError, match="Variant 'typo': Unknown"):
            fl.variants(model, {"typo": misspelt})
    with pytest.raises(fl.InputError, match="draws must be"):
        fl.variants(model, {}, draws=-1)


def test_host_dropped_by_cut_is_reported(clean_ladder):
    stars = clean_ladder.rows.query("kind == 'cepheid' and host == 'sim01'")
    ladder = clean_ladder.subset(~clean_ladder.rows.index.isin(stars.index[stars["period"] < 25]))
    table = fl.variants(fl.Model(ladder), {"short": {"max_period": 25}})
    assert "The cuts dropped sim01" in table["note"]["short"]
    assert "no distance: sim01" in fl.Model(ladder.select(max_period=25)).fit()._repr_html_()


def test_compare_noise_rejects_other_families():
    with pytest.raises(fl.InputError, match="needs a ladder's Model"):
        fl.compare_noise(fl.type2.Model(fl.type2.simulate(20, 5)))


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (73.0432, 1.0391, "73.04 ± 1.04"),
        (-19.25312, 0.02712, "-19.253 ± 0.027"),
        (-0.001, 5.31, "0.0 ± 5.3"),
        (4512.3, 321.0, "4512 ± 321"),
        (1.5, 0.0, "1.5000 ± 0.0000"),
    ],
)
def test_value_is_rounded_to_its_error(value, error, text):
    assert format_with_error(value, error) == text


def test_host_labels_use_catalogue_names():
    hosts = ["n105", "u9391", "m101", "m1337", "mw", "n5194a", "mine"]
    labels = ["NGC 105", "UGC 9391", "M101", "Mrk 1337", "Milky Way", "NGC 5194A", "mine"]
    assert list(map(format_host_label, hosts)) == labels


def test_notebook_representations_have_tables_and_images(clean_ladder):
    fit = fl.Model(clean_ladder, columns={"<b>": clean_ladder.rows["period"].fillna(0) / 100}).fit()
    assert len(repr(fit.h0)) < 60
    assert f"<td>{fit.h0.rounded()['mean']}</td>" in fit.h0._repr_html_()
    assert "<th>&lt;b&gt;</th>" in fit._repr_html_()
    assert "<th>cepheid</th>" in clean_ladder._repr_html_()
    assert fl.plots.host_distances(fit)._repr_png_().startswith(b"\x89PNG")


def test_latex_table_accepts_every_result(clean_ladder):
    fit = fl.Model(clean_ladder).fit()
    moduli, covariance = fit.host_distances()
    tables = [fit.summary(), fit.residuals(), fit.rungs(), fit.mode, moduli, covariance]
    tables += [fl.error_budget(fit), fl.leave_one_out(fit.model), fl.influence(fit.model)]
    for table in tables:
        lines = [line for line in fl.latex_table(table).splitlines() if line.endswith(r"\\")]
        body = [line for line in lines if "multicolumn" not in line]
        assert len(body) == len(table) + 1
        assert len({line.count(" & ") for line in body}) == 1
        assert "nan" not in "".join(body)


def test_latex_table_joins_value_and_error():
    table = pd.DataFrame(
        {"H0": [73.0432], "H0_sd": [1.0391], "dof": [12], "p": [2.5e-7], "ok": [True], "x": [None]},
        index=["50% & $"],
    )
    row = r"50\% \& \$ & $73.04 \pm 1.04$ & $12$ & $2.5 \times 10^{-7}$ & yes & -- \\"
    assert row in fl.latex_table(table)


def test_gaussian_variant_of_r11_omits_rejected_rows(r11):
    table = fl.variants(fl.Model(r11, robust=True), {"Gaussian": {"robust": False}}, draws=1000)
    assert list(table["rows"]) == [len(r11.y), len(r11.y) - r11.rejected.sum()]
    assert r11.rejected.any()
