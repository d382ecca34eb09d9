"""A fit's host distances and rungs, and the figures that show them."""

import io

import numpy as np
import pandas as pd
import pytest

import fastladder as fl
from reference.r22 import get_path


def solve_distances(ladder, row_mask, design=None, y=None):
    """Return the moduli by host and their errors, from dense least squares on some rows."""
    design = (ladder.design.toarray() if design is None else design)[row_mask]
    used = design.any(axis=0)
    weighted = np.linalg.solve(
        ladder.covariance.matrix()[np.ix_(row_mask, row_mask)], design[:, used]
    )
    covariance = np.linalg.inv(design[:, used].T @ weighted)
    mean = covariance @ weighted.T @ (ladder.y if y is None else y)[row_mask]
    table = pd.DataFrame({"mean": mean, "sd": np.sqrt(covariance.diagonal())})
    table.index = np.array(ladder.names)[used]
    return table.filter(like="mu_", axis=0).rename(lambda name: name[3:])


def get_lower_rung_mask(ladder):
    return (ladder.rows["kind"] != "supernova").to_numpy() & ~ladder.flow_mask


def assert_distances(actual, expected, tolerance=1e-7):
    moduli, covariance = actual
    assert list(moduli.index) == list(expected.index)
    np.testing.assert_allclose(moduli, expected["mean"], rtol=0, atol=tolerance)
    np.testing.assert_allclose(np.diag(covariance) ** 0.5, expected["sd"], rtol=0, atol=tolerance)


def test_host_distances_exclude_supernovae_unless_joint(small):
    fit = fl.Model(small).fit()
    assert_distances(fit.host_distances(), solve_distances(small, get_lower_rung_mask(small)))
    assert_distances(fit.host_distances(joint=True), solve_distances(small, small.y == small.y))


def test_robust_distances_are_independent_of_supernovae(small):
    perturbed = small.with_data(
        small.y + 0.5 * (small.rows["host"] == "sim01") * ~get_lower_rung_mask(small)
    )
    first, second = (fl.Model(ladder, robust=True).fit(1000) for ladder in (small, perturbed))
    pd.testing.assert_series_equal(first.host_distances()[0], second.host_distances()[0])


def test_r22_distances_match_table_6(r22):
    table = pd.read_csv(get_path("table6.txt"), sep=r"\s+", skiprows=3, header=None)
    hosts = table[1].str.lower().str.replace(r"(?<=n)0", "", regex=True)
    fit = fl.Model(r22).fit()
    moduli, covariance = fit.host_distances()
    assert_distances((moduli, covariance), solve_distances(r22, get_lower_rung_mask(r22)))
    tolerance = 5.1e-4  # the table has three decimals
    np.testing.assert_allclose(moduli[hosts], table[9], rtol=0, atol=tolerance)
    errors = np.diag(covariance.loc[hosts, hosts]) ** 0.5
    np.testing.assert_allclose(errors, table[10], rtol=0, atol=tolerance)

    host_rungs = fit.rungs().query("host == 'n3147'")
    assert set(host_rungs["host_error"]) == {covariance["n3147"]["n3147"] ** 0.5}
    for panel in (fl.plots.host_distances(fit).axes[0], fl.plots.rungs(fit).axes[1]):
        assert set(panel.lines[0].get_xdata()) == set(moduli[hosts])
    anchors = [label.get_text() for label in fl.plots.rungs(fit).axes[0].get_yticklabels()]
    assert anchors == ["Milky Way\nmw_hst", "Milky Way\nmw_gaia", "NGC 4258", "LMC"]


def test_milky_way_stars_form_one_anchor(r16):
    stars = (r16.rows["host"] == "mw").to_numpy()
    excess = [
        fl.Model(ladder).fit().rungs().query("rung == 'anchor'").set_index("host")["excess"]["mw"]
        for ladder in (r16, r16.with_data(r16.y - 0.1 * stars))
    ]
    assert 0.03 < excess[1] - excess[0] < 0.1  # brighter stars are further away


@pytest.mark.public_data("h0dn")
def test_ladder_without_cepheids_has_figures():
    ladder = fl.load("h0dn")
    fit = fl.Model(ladder).fit()
    assert_distances(fit.host_distances(), solve_distances(ladder, get_lower_rung_mask(ladder)))
    assert list(fl.plots.fit_figures(fit)) == [
        "host_distances",
        "rungs",
        "hubble_diagram",
        "corner",
    ]
    counts = fit.rungs()["rung"].value_counts()
    assert counts["calibrator"] + counts["flow"] == (~get_lower_rung_mask(ladder)).sum()


def test_fixed_values_enter_distances_and_figures(small):
    fixed = {"b_W": -3.0, "mu_lmc": 18.5, "M_B": -19.2}
    fit = fl.Model(small, fixed=fixed).fit()
    design = small.design.toarray()
    columns = [small.names.index(name) for name in fixed]
    y = small.y - design[:, columns] @ list(fixed.values())
    design[:, columns] = 0
    moduli, covariance = fit.host_distances()
    assert (moduli["lmc"], covariance["lmc"].abs().max()) == (18.5, 0)
    free = moduli.drop("lmc"), covariance.drop(index="lmc", columns="lmc")
    assert_distances(free, solve_distances(small, get_lower_rung_mask(small), design, y))

    calibrators = fit.rungs().query("rung == 'calibrator'")
    magnitudes = small.y[~get_lower_rung_mask(small) & ~small.flow_mask]
    np.testing.assert_allclose(calibrators["modulus"], magnitudes + 19.2)
    periods, relation = fl.plots.period_luminosity(fit).axes[0].lines[0].get_data()
    assert np.diff(relation) / np.diff(np.log10(periods)) == pytest.approx(-3.0)


def test_fit_with_fixed_h0_has_figures(small):
    fit = fl.Model(small, fixed={"H0": 70.0}).fit()
    assert {"rungs", "corner"} < set(fl.plots.fit_figures(fit))


def compute_linear_offset(p, row):
    return p[0] * row[0]


def compute_normal_log_density(p, data):
    return -0.5 * ((p[0] - data[0]) / data[1]) ** 2


def test_shift_and_term_match_linear_equivalents(small, tmp_path):
    is_long_period = (small.rows["period"] > 30).to_numpy()
    prior = {"step": fl.Normal(0.2, 0.05)}
    terms = [
        fl.Shift(
            compute_linear_offset,
            ["step"],
            rows=is_long_period,
            data=np.ones((is_long_period.sum(), 1)),
        ),
        fl.Term(compute_normal_log_density, ["5logH0"], data=[9.1, 0.05]),
    ]
    fit = fl.Model(small, terms=terms, priors=prior).fit(2000)
    linear_priors = {**prior, "5logH0": fl.Normal(9.1, 0.05)}
    linear = fl.Model(small, columns={"step": is_long_period * 1.0}, priors=linear_priors).fit()
    for name in ("residual", "selection"):
        np.testing.assert_allclose(fit.residuals()[name], linear.residuals()[name], atol=1e-4)
    np.testing.assert_allclose(fit.host_distances()[0], linear.host_distances()[0], atol=0.01)

    saved = fl.load_fit(fit.save(tmp_path))
    figures = fl.plots.fit_figures(saved)
    assert list(figures) == ["period_luminosity", "host_distances", "rungs", "corner"]
    assert "step" in [panel.get_xlabel() for panel in figures["corner"].axes]


def test_period_luminosity_has_panel_per_host(small):
    fit = fl.Model(small).fit()
    figure = fl.plots.period_luminosity(fit, hosts=["NGC 4258", "lmc"])
    figure.savefig(io.BytesIO())
    assert [panel.get_title() for panel in figure.axes] == ["NGC 4258", "LMC"]
    stars = fit.residuals().query("host == 'lmc' and kind == 'cepheid'")
    periods, magnitudes = figure.axes[1].collections[0].get_offsets().T
    assert list(periods) == list(stars["period"])
    assert magnitudes.mean() == pytest.approx(stars["observed"].mean())
    with pytest.raises(fl.InputError, match="Did you mean 'n4258'"):
        fl.plots.period_luminosity(fit, hosts="n4285")


@pytest.mark.public_data("h0dn")
def test_network_figures_show_every_route():
    ladder = fl.load("h0dn", variant="V00")
    fit = fl.Model(ladder).fit()
    assert_distances(fit.host_distances(), solve_distances(ladder, ladder.routes == ""))
    _, calibrators, flow = fl.plots.rungs(fit).axes[:3]
    assert calibrators.get_legend_handles_labels()[1] == ["SN Ia", "SBF"]
    assert flow.get_legend_handles_labels()[1] == ["SN Ia", "SBF", "Masers"]
