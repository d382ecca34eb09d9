"""The columns that R22's rows get from the release's tables and from Pantheon+."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fastladder as fl
from reference.r22 import FLOW_ROWS, fit_release, read_release

pytestmark = pytest.mark.public_data("r22", "pantheon_plus")


def test_only_flow_rows_have_redshifts(r22):
    np.testing.assert_array_equal(r22.rows["redshift"].notna(), r22.flow_mask)
    assert r22.rows["redshift"].dropna().between(0.023, 0.15).sum() == 277
    redshifts, weights = r22.flow_sample()
    expected = np.linalg.inv(read_release().covariance[np.ix_(FLOW_ROWS, FLOW_ROWS)]).sum(axis=0)
    np.testing.assert_allclose(weights, expected / expected.sum(), atol=1e-9)
    assert weights @ redshifts == pytest.approx(r22.reduction.redshift, abs=1e-4)


def test_redshift_cut_keeps_calibrators(r22):
    far = r22.select(keep={"redshift": (0.06, None)})
    assert (far.flow_mask.sum(), len(r22.y) - len(far.y)) == (74, 277 - 74)
    h0 = fl.Model(far).fit().h0
    row_mask = np.r_[np.ones(FLOW_ROWS[0], bool), r22.rows["redshift"].dropna() >= 0.06]
    assert (h0.q50, h0.sd) == pytest.approx(fit_release(row_mask=row_mask).h0, abs=1e-4)


@pytest.mark.public_data("r22_hosts")
def test_host_rows_have_host_redshift_and_position(r22):
    expected = pd.read_csv(Path(os.environ["FASTLADDER_DATA"], "r22_hosts", "hosts.csv"))
    names = ["host_ra", "host_dec", "host_redshift", "host_redshift_error", "host_velocity"]
    actual = r22.rows.dropna(subset=names).drop_duplicates(["host", *names])
    assert len(actual) == 37
    assert r22.rows["host_redshift"].notna().sum() == 2150 + 77
    np.testing.assert_allclose(actual[names], expected.iloc[:, 2:7], atol=1e-9)


def test_star_positions_are_near_host_positions(r22):
    rows = r22.rows.dropna(subset="host_dec")
    assert (rows["dec"] - rows["host_dec"]).abs().max() < 0.15
    assert r22.rows["ra"][r22.rows["kind"] == "supernova"].notna().all()
    assert r22.rows["dec"][r22.rows["host"] == "lmc"].max() < -65


def test_export_keeps_row_columns(r22, tmp_path):
    ladder = r22.select(min_period=40, drop_hosts=["m31"])
    reloaded = fl.load(fl.export(ladder, tmp_path / "r22"))
    names = ["redshift", "colour", "reddening", "ra", "host_redshift"]
    pd.testing.assert_frame_equal(reloaded.rows[names], ladder.rows[names])
    pd.testing.assert_series_equal(reloaded.parallaxes["colour"], ladder.parallaxes["colour"])


def test_unknown_flow_raises_with_suggestion():
    with pytest.raises(fl.InputError, match="Did you mean 'pantheon_plus'"):
        fl.load("r22", flow="pantheonplus")


def test_inverse_covariance_raises():
    with pytest.raises(fl.InputError, match="If it is the inverse"):
        fl.load("r22", covariance=1 / read_release().covariance.diagonal())


def test_metallicity_prior_can_be_removed(r22):
    without_row = fl.Model(r22.subset((r22.rows["name"] != "mw_metallicity").to_numpy())).fit()
    without_prior = fl.Model(r22, priors={"Z_W": None}).fit()
    assert without_prior.estimate("Z_W") == pytest.approx(without_row.estimate("Z_W"))
    assert without_prior.estimate("Z_W").sd > 1.05 * fl.Model(r22).fit().estimate("Z_W").sd
