"""The Local Distance Network: as published, against its own package, and corrected."""

import json

import numpy as np
import pytest

import fastladder as fl
from reference.network_peer import H0dnRunner

pytestmark = pytest.mark.public_data("h0dn")

FLOWS = ("sn_ia", "sbf", "tf", "sn_ii")
EQUIVALENT_SETTINGS = {
    "velocities": (
        {"velocities": {"sn_ia": "2mrs", "sbf": "cmb", "masers": "cf3", "epm": "cmb"}},
        {"sn1a_vp": "2mrs", "sbf_v": "cmb", "vcorr_mm": "CF3", "vcorr_epm": "CMB"},
    ),
    "redshifts": (
        {"redshifts": dict.fromkeys(FLOWS, (0.015, 0.05))},
        {"zmin_hf": "0.015", "zmax_hf": "0.05"}
        | {f"z_range_{flow}": "True" for flow in ("sn1a", "sbf", "tf", "sn2")},
    ),
    "expansion": (
        {"q0": -0.3, "j0": 0.5, "velocity_error": 300, "velocity_errors": {"sbf": 275}}
        | {"plane_error": 0.05},
        {"q0": "-0.3", "j0": "0.5", "vpec_error": "300", "sbf_vpec_error": "275"}
        | {"sigma_mag_fp": "0.05"},
    ),
    "intercept": (
        {"intercepts": {"sn_ii": (0.2, 0.01)}},
        {"sn2_hf": "", "alpha_sn2": "0.2", "alpha_sn2_error": "0.01"},
    ),
    "one host on one anchor": (
        {"drop_distances": ["b25", "N1365&LMC", "source:CCHP&*jwst"]},
        {"host_exclude_list": "b25, N1365&LMC, source:CCHP&*jwst"},
    ),
}


def summarise_variant(variant, **options):
    """Return H0, its upper error, chi2 and dof, with each flow as one row as in the package."""
    ladder = fl.load("h0dn", variant={**variant, "condensed": True}, **options)
    fit = fl.Model(ladder).fit()
    return [fit.h0.q50, fit.h0.q84 - fit.h0.q50, fit.chi2, len(ladder.y) - len(ladder.names)]


@pytest.fixture
def package(tmp_path, monkeypatch):
    pytest.importorskip("h0_constrainer")
    package = H0dnRunner(tmp_path, monkeypatch)
    package.cache_readers()
    return package


@pytest.fixture(scope="module")
def full_network():
    return fl.load("h0dn", variant="V99")


def test_all_43_variants_match_package(package):
    table = fl.studies.network_variants(as_published=True)
    assert list(table.index) == list(package.variants)
    assert len(table) == 43
    actual = table.assign(error=table["q84"] - table["q50"])[["q50", "error", "chi2", "dof"]]
    expected = [package.solve(package.write_settings(name)) for name in table.index]
    np.testing.assert_allclose(actual.to_numpy(float), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", EQUIVALENT_SETTINGS)
def test_other_settings_match_package(package, name):
    settings, package_settings = EQUIVALENT_SETTINGS[name]
    expected = package.solve(package.write_settings("V99", **package_settings))
    assert summarise_variant({"base": "V99", **settings}, as_published=True) == pytest.approx(
        expected, abs=1e-6
    )


@pytest.mark.parametrize(
    ("name", "h0", "error", "chi2", "dof"),
    [
        ("V00", 73.5581, 0.8107, 118.448, 119),
        ("V13", 73.8568, 1.8282, 11.438, 23),
        ("V99", 74.0052, 0.7048, 320.938, 245),
    ],
)
def test_corrected_variants_match_reference(name, h0, error, chi2, dof):
    """The expected values are from a separate NumPy implementation of the correct formulae."""
    actual = summarise_variant({"base": name})
    assert actual[:2] == pytest.approx([h0, error], abs=0.002)
    assert actual[2:] == pytest.approx([chi2, dof], abs=0.01)


@pytest.mark.parametrize(("name", "change"), [("V22", -13), ("V23", -10), ("V25", 2)])
def test_correction_removes_calibrators_from_flow_and_restores_misspelt_hosts(name, change):
    corrected, published = (
        fl.load("h0dn", variant=name, as_published=flag) for flag in (False, True)
    )
    assert (corrected.routes == "sn_ia").sum() - (published.routes == "sn_ia").sum() == change


def test_variant_table_matches_direct_fits():
    table = fl.studies.network_variants()
    for name in "V00", "V12", "V20", "V28", "V98c", "O1":
        fit = fl.Model(fl.load("h0dn", variant=name.lower())).fit()
        assert tuple(table.loc[name, list(fit.h0._fields)]) == pytest.approx(fit.h0, rel=1e-9)


def test_supernova_route_matches_reference():
    for options in {}, {"as_published": True}:
        h0 = fl.Model(fl.load("h0dn", **options)).fit().h0
        assert (h0.q50, h0.q84 - h0.q50) == pytest.approx((73.4534, 0.8643), abs=0.002)


def test_tully_fisher_flow_has_no_dense_block(full_network):
    assert ((full_network.routes == "tf") & full_network.flow_mask).sum() == 3432
    assert max(len(block.rows) for block in full_network.covariance.blocks) <= 277


def test_cuts_remove_dependent_routes(full_network):
    baseline = fl.load("h0dn", variant="V00")
    cut = baseline.select(drop={"method": ["trgb_hst", "trgb_jwst"]})
    assert set(cut.routes) == {"", "sn_ia", "masers"}
    expected = fl.Model(fl.load("h0dn", variant="V09")).fit().h0
    assert fl.Model(cut).fit().h0 == pytest.approx(expected)
    assert "coma" not in full_network.select(drop={"route": ["sn_ia"]}).routes


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ("V100", "Unknown variant"),
        ({"drop_distances": ["host:N4258"]}, "gives the error that they share"),
        ({"routes": ["coma", "sbf"]}, "needs Type Ia supernovae"),
        ({"base": "V03", "supernovae": "csp"}, "on the scale of Pantheon"),
        ({"velocities": {"masers": "cf4"}}, "Did you mean 'cf3'"),
        ({"base": "V05", "velocities": {"epm": "group"}}, "Unknown velocities for epm"),
        ({"redshifts": {"tf": [0.01, 0.03]}}, "would do nothing"),
        ({"redshifts": {"sbf": [0.2, 0.3]}}, "has no redshift"),
        ({"redshifts": {"sbf": 0.2}}, "must be a range"),
        ({"redshifts": [0.01, 0.03]}, "a table by route"),
        ({"drop_calibrators": ["N9999"]}, "nothing matches n9999"),
        ({"routes": ["sbf"], "drop_distances": ["*trgb*"]}, "no route"),
        ({"route": ["sbf"]}, "Did you mean 'routes'"),
    ],
)
def test_invalid_variant_raises(variant, message):
    with pytest.raises(fl.InputError, match=message):
        fl.load("h0dn", variant=variant)


def test_links_balance_and_equal_h0_response(full_network):
    fit = fl.Model(full_network).fit()
    links = fl.network_links(fit)
    by_stage = links.groupby("stage")["weight"].sum()
    to_h0 = links[links["to"] == "H0"].set_index("from")["weight"]
    assert to_h0.sum() == pytest.approx(1)
    calibrated = 1 - to_h0["masers"] - to_h0["epm"]
    stages = ["anchor to method", "method to hosts", "hosts to route"]
    assert list(by_stage[stages]) == pytest.approx([calibrated] * 3)
    moved = full_network.with_data(full_network.y - 0.1 * (full_network.routes == "masers"))
    shift = 5 * np.log10(fl.Model(moved).fit().h0.q50 / fit.h0.q50)
    assert shift == pytest.approx(0.1 * to_h0["masers"])
    labels = {text.get_text() for text in fl.plots.network(fit).axes[0].texts}
    assert {"n4258", "trgb_jwst", "tf", "coma", f"{100 * to_h0['epm']:.1f}%"} <= labels


def test_blinding_shifts_every_route_equally(full_network):
    unblinded, blind = (
        fl.Model(ladder).fit() for ladder in (full_network, full_network.blinded("secret"))
    )
    assert blind.chi2 == pytest.approx(unblinded.chi2)
    assert abs(blind.h0.q50 - unblinded.h0.q50) > 0.1


def test_network_commands(cli, tmp_path):
    run = cli("variants", "h0dn", "--as-published", "--json", "--out", tmp_path / "all")
    rows = json.loads(run.stdout)["variants"]
    assert len(rows) == 43
    assert rows[0]["q50"] == pytest.approx(73.4988, abs=1e-4)
    assert (tmp_path / "all" / "variants.png").is_file()

    rows = json.loads(cli("reproduce", "network", "--json").stdout)["rows"]
    assert {row["status"] for row in rows} == {"agrees"}
    assert rows[0]["mended"] == pytest.approx(73.558, abs=0.001)

    (tmp_path / "mine.toml").write_text('base = "V13"\nroutes = ["masers"]\n')
    run = cli("network", "h0dn", "--variant", tmp_path / "mine.toml", "--json")
    assert json.loads(run.stdout)["links"] == [
        {"stage": "route to H0", "from": "masers", "to": "H0", "weight": pytest.approx(1)}
    ]


def test_changes_apply_to_every_compatible_variant():
    table = fl.studies.network_variants({"drop_anchors": ["lmc"]})
    assert table.at["V00", "q50"] == pytest.approx(summarise_variant({"base": "V11"})[0])
    assert "lmc" in table.at["V13", "note"]
