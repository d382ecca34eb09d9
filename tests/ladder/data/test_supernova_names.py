"""Rows are light curves of one supernova exactly when their names say so."""

import numpy as np
import pandas as pd
import pytest

import fastladder as fl
from fastladder.datasets.public.pantheon_plus import read_release


@pytest.fixture(scope="module")
def flow():
    generator = np.random.default_rng(0)
    z = generator.uniform(0.02, 0.1, 40)
    magnitudes = 5 * np.log10(299792.458 / 72 * z * (1 + 0.775 * z)) + 5.75
    noise = 0.12 * generator.standard_normal(len(z))
    return pd.DataFrame({"redshift": z, "magnitude": magnitudes + noise, "error": 0.12})


def join_flows(ladder, first, *others):
    ladder = ladder.with_hubble_flow(fl.HubbleFlow(first))
    for table in others:
        ladder = ladder.with_supernovae(fl.HubbleFlow(table))
    return ladder


def count_light_curves(ladder):
    return fl.leave_one_out(fl.Model(ladder), "supernova")["rows"]


@pytest.mark.parametrize("flow_limit", ["magnitude", "unlimited"])
def test_joined_unnamed_flows_equal_one_table(small, flow, flow_limit):
    joined = join_flows(small, flow[:10], flow[10:30], flow[30:])
    expected = fl.Model(join_flows(small, flow), flow_limit=flow_limit).fit().h0
    assert fl.Model(joined, flow_limit=flow_limit).fit().h0 == pytest.approx(expected)
    assert (count_light_curves(joined) == 1).all()


def test_default_names_stay_distinct_after_cut(small, flow):
    ladder = join_flows(small, flow[:10]).select(drop_supernovae=["flow_3"])
    assert (count_light_curves(ladder.with_supernovae(fl.HubbleFlow(flow[10:]))) == 1).all()


def test_calibrator_name_does_not_match_row_number(small, flow):
    calibrator = {"host": ["sim01"], "magnitude": 13.0, "error": 0.12, "name": "sn1"}
    ladder = join_flows(small.with_supernovae(calibrator), flow)
    assert len(ladder.select(drop_supernovae=["sn1"]).y) == len(ladder.y) - 1


def test_spellings_of_one_name_are_one_supernova(small, flow):
    first, second = flow[:2].assign(name=["2005ir", "a"]), flow[:1].assign(name="SN 2005ir")
    counts = count_light_curves(join_flows(small, first, second))
    assert (counts["2005ir"], counts["a"]) == (2, 1)


def test_one_name_at_two_redshifts_raises(small, flow):
    first, second = (flow[:1].assign(name="7", redshift=z) for z in (0.03, 0.08))
    with pytest.raises(fl.InputError, match=r"'7' and redshift 0.08, .* has redshift 0.03"):
        join_flows(small, first, second)


@pytest.mark.public_data("pantheon_plus")
def test_pantheon_plus_has_one_name_per_supernova():
    assert (read_release().groupby(["ra", "dec", "redshift"])["supernova"].nunique() == 1).all()


@pytest.mark.public_data("r22", "pantheon_plus")
def test_either_name_drops_both_light_curves(r22):
    ladder = r22.reload(flow="pantheon_plus")
    for cuts in {"drop_supernovae": ["2005ir"]}, {"drop": {"supernova": "7876"}}:
        removed_names = ladder.rows["name"][~ladder.get_retained_mask(**cuts)]
        assert set(removed_names) == {"7876_1", "2005ir_5"}
