"""Distances from other indicators, and the Hubble flow from redshifts."""

import numpy as np
import pandas as pd
import pytest
from astropy.cosmology import FlatLambdaCDM
from scipy import linalg

import fastladder as fl
from reference import h0dn_peer
from reference import ladder as reference

DISTANCES = pd.DataFrame(
    [
        ("n4258", 29.40, 0.04, "trgb"),
        ("sim01", 31.80, 0.05, "trgb"),
        ("sim02", 33.30, 0.06, "trgb"),
        ("n4258", 29.40, 0.03, "ceph_jwst"),
        ("sim01", 31.75, 0.07, "ceph_jwst"),
    ],
    columns=["host", "modulus", "error", "method"],
).assign(anchor="NGC 4258")


@pytest.fixture(scope="module")
def h0dn():
    return fl.load("h0dn")


def fit_h0_median_and_error(ladder):
    h0 = fl.Model(ladder).fit().h0
    return h0.q50, h0.q84 - h0.q50


def test_errors_are_shared_by_anchor_and_by_method():
    supernovae = {"host": ["sim01", "sim02"], "magnitude": [12.5, 14.1], "error": 0.1}
    anchors = pd.DataFrame({"host": ["n4258"], "modulus": 29.4, "error": 0.032})
    fit = fl.Model(
        fl.Ladder.from_tables(None, supernovae, anchors, (0.714, 0.002), distances=DISTANCES)
    ).fit()
    shared = 0.032**2 + linalg.block_diag(np.full((2, 2), 0.04**2), 0.03**2)
    covariance = linalg.block_diag(
        shared + np.diag([0.05, 0.06, 0.07]) ** 2, np.diag([0.1, 0.1, 0.01]) ** 2
    )
    design = [[1, 0, 0, 0], [0, 1, 0, 0], [1, 0, 0, 0], [1, 0, 1, 0], [0, 1, 1, 0], [0, 0, -1, 1]]
    mean, posterior_covariance, _ = reference.solve_least_squares(
        [31.8, 33.3, 31.75, 12.5, 14.1, 25 + 5 * 0.714], np.array(design), covariance
    )
    assert fit.estimate("5logH0")[:2] == pytest.approx(
        (mean[-1], posterior_covariance[-1, -1] ** 0.5)
    )


def test_with_distances_extends_cepheid_ladder(small):
    joined = small.with_distances(DISTANCES)
    assert joined.names.count("mu_n4258") == 1
    assert fl.Model(joined).fit().h0.sd < fl.Model(small).fit().h0.sd
    assert fl.Model(joined, robust=True).fit(1000).robust_rows[-5:].all()
    np.testing.assert_allclose(
        fl.Model(joined.select(drop={"kind": "indicator"})).fit().h0, fl.Model(small).fit().h0
    )


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (DISTANCES, "already holds the distances of ceph_jwst, trgb"),
        (DISTANCES[3:].assign(method="Cepheids"), "count them twice"),
        (DISTANCES[1:3].assign(method="mira"), "no row of its own"),
        (DISTANCES.assign(method="mira"), "in an earlier row"),
        (DISTANCES[1:3].assign(method="mira", anchor="sim01"), "no anchor distance for sim01"),
    ],
)
def test_with_distances_rejects_invalid_table(small, table, message):
    with pytest.raises(fl.InputError, match=message):
        small.with_distances(DISTANCES).with_distances(table)


def simulate_flow():
    """Return a noiseless flow, from Astropy's distances for H0 = 70 and M_B = -19.25."""
    z, velocity = np.linspace(0.02, 0.1, 30), 300 * np.cos(np.arange(30))
    observed = (1 + z) * (1 + velocity / 299_792.458) - 1
    distance = FlatLambdaCDM(70, 0.3).comoving_distance(z).value * (1 + observed + 0.001)
    columns = {
        "redshift": observed,
        "heliocentric_redshift": observed + 0.001,
        "peculiar_velocity": velocity,
    }
    return pd.DataFrame(columns).assign(magnitude=5 * np.log10(distance) + 25 - 19.25, error=0.1)


def test_hubble_flow_recovers_h0(small):
    covariance = 0.01 * np.eye(30) + 0.002
    ladder = small.with_hubble_flow(fl.HubbleFlow(simulate_flow(), covariance, velocity_error=200))
    flow = ladder.flow_mask
    np.testing.assert_allclose(ladder.y[flow], -19.25 - 5 * np.log10(70), atol=3e-4)
    motion = 5 / np.log(10) * 200 / (299_792.458 * np.linspace(0.02, 0.1, 30))
    np.testing.assert_allclose(
        ladder.covariance.select_rows(flow).matrix(), covariance + np.diag(motion**2), rtol=0.02
    )
    assert ladder.select(keep={"redshift": (0.05, None)}).flow_mask.sum() == 19
    coasting = small.with_hubble_flow(fl.HubbleFlow(simulate_flow(), covariance, q0=0, j0=0))
    assert fl.Model(coasting).fit().h0.q50 < fl.Model(ladder).fit().h0.q50 - 0.8


def test_load_reads_distances_and_flow(small, tmp_path):
    path = fl.export_ladder(small, tmp_path)
    DISTANCES.to_csv(tmp_path / "distances.csv", index=False)
    simulate_flow().to_csv(tmp_path / "flow.csv", index=False)
    added = 'distances = "distances.csv"\nhubble_flow = "flow.csv"\nq0 = -0.5\n'
    lines = path.read_text().split("intercept = [")
    path.write_text(added + lines[0] + lines[1].partition("]")[2])
    expected = small.with_distances(DISTANCES).with_hubble_flow(
        fl.HubbleFlow(simulate_flow(), q0=-0.5)
    )
    assert fit_h0_median_and_error(fl.load(path)) == pytest.approx(
        fit_h0_median_and_error(expected)
    )
    copy = fl.load(fl.export_ladder(expected, tmp_path / "copy"))
    cut = {"keep": {"redshift": (0.05, None), "method": "trgb"}}
    assert fit_h0_median_and_error(copy.select(**cut)) == pytest.approx(
        fit_h0_median_and_error(expected.select(**cut))
    )


@pytest.mark.public_data("h0dn")
def test_h0dn_matches_published_baseline(h0dn):
    assert fit_h0_median_and_error(h0dn) == pytest.approx((73.4534, 0.8643), abs=0.005)
    assert fl.Model(h0dn).fit().estimate("M_B")[:2] == pytest.approx((-19.252, 0.024), abs=0.001)


@pytest.mark.public_data("h0dn")
@pytest.mark.parametrize("name", [*h0dn_peer.SELECTIONS, "all"])
def test_h0dn_matches_h0dn_package(h0dn, tmp_path, name):
    pytest.importorskip("h0_constrainer")
    cuts, settings = h0dn_peer.SELECTIONS.get(name, ({}, {"host_exclude_list": ""}))
    ladder = fl.load("h0dn-all") if name == "all" else h0dn.select(**cuts)
    expected = h0dn_peer.solve(h0dn_peer.write_settings(tmp_path / "h0dn.ini", settings))
    assert fit_h0_median_and_error(ladder) == pytest.approx(expected, abs=0.005)


@pytest.mark.public_data("h0dn")
def test_r22_accepts_distances_other_than_its_cepheids(r22):
    table = fl.h0dn_distances()
    with pytest.raises(fl.InputError, match="count them twice"):
        r22.with_distances(table)
    assert fl.Model(r22.with_distances(table[table["method"] != "ceph_hst"])).fit().h0.sd < 1.0
