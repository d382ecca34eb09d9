"""User-defined routes to H0, on noise-free simulated data with Astropy's distances."""

import numpy as np
import pandas as pd
import pytest
from astropy.cosmology import FlatLambdaCDM

import fastladder as fl
from reference import ladder as reference

COSMOLOGY = FlatLambdaCDM(70, 0.3)
Z = np.linspace(0.01, 0.04, 8)
ANCHORS = pd.DataFrame({"host": ["n4258"], "modulus": 29.4, "error": 0.03})
DISTANCES = pd.DataFrame(
    {"host": ["n4258", "a", "b"], "modulus": [29.4, 31.0, 31.5], "error": [0.04, 0.05, 0.06]}
).assign(method="trgb", anchor="n4258")
GROUPS = pd.DataFrame({"group": "cloud", "host": ["b", "c"], "depth": 0.07})
CALIBRATORS = pd.DataFrame({"host": ["a", "c"], "magnitude": [28.0, 28.5], "error": 0.1})
FLOW = pd.DataFrame({"redshift": Z, "magnitude": COSMOLOGY.distmod(Z).value - 3, "error": 0.1})
MASERS = pd.DataFrame({"redshift": Z, "distance": COSMOLOGY.angular_diameter_distance(Z).value})
MASERS["error"] = 0.1 * MASERS["distance"]
TOML = """
anchors = "anchors.csv"
distances = "distances.csv"
groups = "groups.csv"

[indicator.sbf]
calibrators = "calibrators.csv"
flow = "flow.csv"
scatter = 0.05

[direct.masers]
table = "masers.csv"
measure = "angular"

[cluster.cloud]
velocity = [1397, 100]
"""


def build_network(*routes, **changes):
    tables = {"anchors": ANCHORS, "distances": DISTANCES, "groups": GROUPS}
    return fl.Ladder.from_routes(*routes, **tables | changes)


def make_sbf_route(**changes):
    return fl.Indicator("sbf", **{"calibrators": CALIBRATORS, "flow": FLOW} | changes)


def test_indicator_matches_dense_least_squares():
    fit = fl.Model(build_network(make_sbf_route(scatter=0.05))).fit()
    variance = 0.1**2 + 0.05**2
    flow = 1 / np.sum(1 / (variance + (5 * np.log10(1 + 240 / 299_792.458 / Z)) ** 2))
    covariance = np.diag([0.05**2, 0.06**2, 0.07**2, 0.07**2, variance, variance, flow])
    covariance[:2, :2] += 0.03**2 + 0.04**2
    design = [  # a, b, c, the group, M, 5 log10 H0
        [1, 0, 0, 0, 0, 0],
        [0, 1, 0, 0, 0, 0],
        [0, 1, 0, -1, 0, 0],
        [0, 0, 1, -1, 0, 0],
        [1, 0, 0, 0, 1, 0],
        [0, 0, 1, 0, 1, 0],
        [0, 0, 0, 0, 1, -1],
    ]
    y = [31.0, 31.5, 0, 0, 28.0, 28.5, -3 - 5 * np.log10(70)]
    mean, posterior_covariance, _ = reference.solve_least_squares(y, np.array(design), covariance)
    assert fit.estimate("5logH0")[:2] == pytest.approx(
        (mean[-1], posterior_covariance[-1, -1] ** 0.5), abs=2e-5
    )
    assert fit.estimate("M_sbf").mean == pytest.approx(-3, abs=1e-6)


def test_intercept_replaces_flow():
    indicator = make_sbf_route(flow=None, intercept=(np.log10(70) + 3 / 5 - 5, 0.01))
    assert fl.Model(build_network(indicator)).fit().h0.q50 == pytest.approx(70)


@pytest.mark.parametrize(("measure", "stretch"), [("angular", 1), ("luminosity", (1 + Z) ** 2)])
def test_direct_distances_need_no_ladder(measure, stretch):
    table = MASERS.assign(distance=MASERS["distance"] * stretch, error=MASERS["error"] * stretch)
    route = fl.DirectDistances("masers", table, measure=measure, velocity_error=0)
    h0 = fl.Model(fl.Ladder.from_routes(route)).fit().h0
    assert h0.q50 == pytest.approx(70, abs=0.001)
    assert np.log(h0.q84 / h0.q50) == pytest.approx(0.1 / np.sqrt(8))


def test_cluster_distance_comes_from_supernovae(small):
    before = fl.Model(small).fit()
    magnitudes = {"magnitude": [35 + before.estimate("M_B").mean] * 2, "error": 0.1}
    cluster = fl.Cluster("coma", (100 * before.h0.q50, 100), magnitudes)
    after = fl.Model(small.with_routes(cluster)).fit()
    assert after.estimate("mu_coma").mean == pytest.approx(35)
    assert after.h0.q50 == pytest.approx(before.h0.q50)


def test_new_supernova_flow_applies_its_q0_to_other_routes(small):
    masers = fl.DirectDistances("masers", MASERS, measure="angular")
    flow = fl.HubbleFlow(FLOW.assign(magnitude=FLOW["magnitude"] - 16.25), q0=0.0)
    first = small.with_routes(masers).with_hubble_flow(flow)
    second = small.with_hubble_flow(flow).with_routes(masers)
    assert (first.routes == "masers").sum() == 8
    assert fl.Model(first).fit().h0 == pytest.approx(fl.Model(second).fit().h0)


def test_route_is_removed_with_its_last_calibrator():
    ladder = build_network(make_sbf_route(), fl.DirectDistances("masers", MASERS))
    assert "c" in ladder.select(drop_hosts=["b"]).source.history["dropped_hosts"]
    assert set(ladder.select(drop_hosts=["a", "b"]).routes) == {"", "masers"}
    assert set(ladder.select(keep={"route": ["sbf"]}).routes) == {"", "sbf"}


def test_robust_fit_downweights_outlier():
    contaminated = FLOW.assign(magnitude=FLOW["magnitude"] + 3 * (Z[-1] == Z))
    model = fl.Model(build_network(make_sbf_route(flow=contaminated)))
    assert model.fit().h0.q50 < 60
    assert model.variant(robust="candles").fit(2000).h0.q50 == pytest.approx(70, abs=1)


def test_routes_round_trip_through_toml(tmp_path):
    tables = {"anchors": ANCHORS, "distances": DISTANCES, "groups": GROUPS}
    for name, table in (
        tables | {"calibrators": CALIBRATORS, "flow": FLOW, "masers": MASERS}
    ).items():
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    (tmp_path / "ladder.toml").write_text(TOML)
    masers = fl.DirectDistances("masers", MASERS, measure="angular")
    expected = build_network(make_sbf_route(scatter=0.05), masers, fl.Cluster("cloud", (1397, 100)))
    loaded = fl.load(tmp_path)
    assert loaded.fingerprint == expected.fingerprint
    assert "masers.csv" in loaded.source.files
    copy = fl.load(fl.export_ladder(loaded, tmp_path / "copy"))
    for cuts in {}, {"drop": {"route": ["sbf"]}}, {"drop_hosts": ["b"]}:
        fits = [fl.Model(ladder.select(**cuts)).fit().h0 for ladder in (copy, expected)]
        assert fits[0] == pytest.approx(fits[1])


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (
            lambda: build_network(make_sbf_route(), groups=None),
            "row 1, column 'host': 'c' has no distance",
        ),
        (lambda: build_network(make_sbf_route(), make_sbf_route()), "already has the route sbf"),
        (lambda: build_network(make_sbf_route(flow=None)), "either a flow or an intercept"),
        (lambda: build_network(make_sbf_route(scatter=-1)), "scatter of sbf"),
        (lambda: build_network(FLOW), "not DataFrame"),
        (lambda: build_network(), "route"),
        (lambda: build_network(make_sbf_route(), anchors=None), "need anchors"),
        (
            lambda: build_network(make_sbf_route(), groups=GROUPS.assign(host="b")),
            "in a group already",
        ),
        (
            lambda: build_network(fl.DirectDistances("m", MASERS.assign(redshift=3000))),
            "'redshift'",
        ),
        (
            lambda: build_network(fl.DirectDistances("m", MASERS, measure="comoving")),
            "Unknown measure",
        ),
        (
            lambda: build_network(make_sbf_route(), fl.Cluster("coma", (7000, 100), CALIBRATORS)),
            "need calibrators",
        ),
        (
            lambda: build_network(make_sbf_route(), fl.Cluster("coma", (7000, 100))),
            "has no distance",
        ),
    ],
)
def test_invalid_route_raises(action, message):
    with pytest.raises(fl.InputError, match=message):
        action()
