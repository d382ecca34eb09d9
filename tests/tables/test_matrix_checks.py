"""A covariance is checked against its table. The supernovae are simulated."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastladder as fl
from fastladder.cosmography.supernovae import Supernovae

REDSHIFTS = np.linspace(0.02, 0.9, 60)
ERRORS = np.random.default_rng(0).permutation(np.geomspace(0.08, 0.3, 60))
TABLE = pd.DataFrame(
    {
        "name": [f"sim{k}" for k in range(60)],
        "redshift": REDSHIFTS,
        "magnitude": 43.2 + 5 * np.log10(REDSHIFTS),
        "error": ERRORS,
    }
)
SYSTEMATICS = 0.04**2 * np.exp(-np.abs(REDSHIFTS - REDSHIFTS[:, None]))
TOTAL = np.diag(ERRORS**2) + SYSTEMATICS


@pytest.mark.parametrize("scale", [1.0, 0.5])
@pytest.mark.parametrize("keep", [None, {"redshift": (0.5, None)}])
def test_table_in_another_order_raises(tmp_path, scale, keep):
    TABLE[::-1].to_csv(tmp_path / "table.csv", index=False)
    with pytest.raises(fl.InputError, match="not in the order of its covariance"):
        fl.load_supernovae(tmp_path / "table.csv", covariance=scale * TOTAL, keep=keep)


def test_two_swapped_rows_raise():
    order = np.arange(60)
    order[[ERRORS.argmin(), ERRORS.argmax()]] = ERRORS.argmax(), ERRORS.argmin()
    with pytest.raises(fl.InputError, match="not in the order of its covariance"):
        Supernovae.from_table(TABLE.assign(error=TOTAL.diagonal() ** 0.5).iloc[order], TOTAL)


def test_labelled_covariance_is_reordered():
    labelled = pd.DataFrame(TOTAL, TABLE["name"], TABLE["name"])
    sample = Supernovae.from_table(TABLE[::-1], labelled)
    assert_allclose(sample.noise.matrix(), TOTAL[::-1, ::-1], atol=1e-12)
    with pytest.raises(fl.InputError, match="is read by its labels"):
        Supernovae.from_table(TABLE.assign(name=TABLE["name"] + "x"), labelled)


def test_total_covariance_passed_as_systematics_raises():
    with pytest.raises(fl.InputError, match="counted twice"):
        Supernovae.from_table(TABLE, systematics=TOTAL)


@pytest.mark.parametrize("matrix", [SYSTEMATICS, 0.01 * np.eye(60), np.outer(ERRORS, ERRORS)])
def test_systematics_of_any_size_are_added(matrix):
    sample = Supernovae.from_table(TABLE, systematics=matrix)
    assert_allclose(sample.noise.variances, ERRORS**2 + matrix.diagonal())
