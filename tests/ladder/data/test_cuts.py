"""Which rows a cut applies to, and which dependent rows it removes."""

import numpy as np
import pandas as pd
import pytest

import fastladder as fl

FLOW = pd.DataFrame(
    {"name": ["a", "b", "c"], "redshift": [0.03, 0.05, 0.09], "magnitude": [16.28, 17.43, 18.77]}
).assign(error=0.12)


def get_hosts(ladder):
    return set(ladder.rows["host"]) - {""}


def test_series_is_aligned_by_index(small):
    values = small.rows["metallicity"].fillna(0) ** 2
    expected = small.with_columns({"x": values.to_numpy()}).fingerprint
    assert small.with_columns({"x": values.sort_values()}).fingerprint == expected
    assert small.with_columns({"x": lambda rows: values[::-1]}).fingerprint == expected
    assert small.with_data(pd.Series(small.y)[::-1]).fingerprint == small.fingerprint
    keep = small.rows["host"] != "sim01"
    assert small.subset(keep[::-1]).fingerprint == small.subset(keep.to_numpy()).fingerprint
    for misaligned in values[:-1], values.set_axis(values.index + 1):
        with pytest.raises(fl.InputError, match="read by its index"):
            fl.Model(small, columns={"x": misaligned})


def test_host_cut_keeps_named_anchors(small):
    cut = small.select(keep={"host": ["sim01", "sim02", "lmc"]}, anchors=["lmc", "n4258"])
    assert get_hosts(cut) == {"sim01", "sim02", "lmc", "n4258"}
    others = sorted(get_hosts(small) - get_hosts(cut))
    assert cut.fingerprint == small.select(drop_hosts=others).fingerprint


@pytest.mark.parametrize("column", ["supernova", "name"])
def test_name_cut_applies_separately_to_calibrators_and_flow(small, column):
    ladder = small.with_hubble_flow(fl.HubbleFlow(FLOW))
    supernovae = ladder.rows["kind"] == "supernova"
    calibrators = list(ladder.rows["name"][supernovae & ~ladder.flow_mask])

    def get_retained_supernovae(names):
        rows = ladder.select(keep={column: names}).rows
        assert (rows["kind"] != "supernova").sum() == (~supernovae).sum()
        return list(rows["name"][rows["kind"] == "supernova"])

    assert get_retained_supernovae(calibrators[:1]) == [calibrators[0], "a", "b", "c"]
    assert get_retained_supernovae(["b"]) == [*calibrators, "b"]
    assert get_retained_supernovae([calibrators[0], "b"]) == [calibrators[0], "b"]


def test_period_cut_drops_and_reports_empty_host(small):
    shortest = small.rows[small.rows["host"].str.startswith("sim")].groupby("host")["period"].min()
    host = shortest.idxmax()
    period = shortest.max()
    cut = small.select(max_period=period)
    assert host in cut.source.history["dropped_hosts"]
    assert host not in get_hosts(cut)
    named = small.select(max_period=period, drop_hosts=cut.source.history["dropped_hosts"])
    assert named.fingerprint == cut.fingerprint
    assert "dropped_hosts" not in named.source.history
    assert np.isfinite(fl.Model(cut).fit().h0.sd)


@pytest.mark.public_data("h0dn")
def test_anchor_cut_drops_host_measured_only_against_it():
    distances = fl.h0dn_distances().query("method == 'ceph_hst' and source == 'R22'")
    anchors = distances[distances["host"] == distances["anchor"]].assign(error=0.03)
    calibrators = {"host": ["n4151", "n1365"], "magnitude": [11.8, 12.0], "error": 0.1}
    ladder = fl.Ladder.from_tables(None, calibrators, anchors, (0.7, 0.01), distances=distances)
    assert ladder.select(drop_anchors=["n4258"]).source.history["dropped_hosts"][0] == "n4151"


@pytest.mark.public_data("r11")
def test_r11_flags_rejected_stars():
    ladder = fl.load("r11")
    assert ladder.rejected.sum() == 125 + 77
    assert not ladder.rejected[ladder.rows["host"].isin(["lmc", "mw"])].any()
    gaussian = fl.Model(ladder)
    assert len(gaussian.ladder.y) == 725 - 202
    assert gaussian.fit().h0.q50 == pytest.approx(74.9, abs=0.15)
    assert len(fl.Model(ladder, robust=True).ladder.y) == 725
