"""R22's ladder with Pantheon+, against independent NumPy fits and the release itself."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fastladder as fl
from fastladder.samplers import Calibration
from reference import expansion as reference

pytestmark = pytest.mark.public_data("r22", "pantheon_plus")


@pytest.fixture(scope="module")
def ladder():
    return fl.load("r22", flow="pantheon_plus")


@pytest.fixture(scope="module")
def release():
    """The Pantheon+SH0ES table and precision matrix, as its own likelihood uses them."""
    directory = Path(os.environ["FASTLADDER_DATA"], "pantheon_plus")
    table = pd.read_csv(directory / "Pantheon+SH0ES.dat", sep=r"\s+")
    matrix = pd.read_csv(directory / "Pantheon+SH0ES_STAT+SYS.cov").to_numpy().reshape(1701, 1701)
    retained_mask = ((table["zHD"] > 0.01) | (table["IS_CALIBRATOR"] == 1)).to_numpy()
    return table[retained_mask], np.linalg.inv(matrix[np.ix_(retained_mask, retained_mask)])


def test_study_matches_reference_fits_but_not_published_posterior(cli):
    rows = json.loads(cli("reproduce", "expansion", "--json").stdout)
    table = pd.DataFrame(rows["rows"]).set_index("name")
    assert len(table) == 36
    differing = dict.fromkeys(["brout.H0", "brout.H0_sd", "brout.Omega_m"], "differs")
    assert table["status"][table["status"] != "agrees"].to_dict() == differing
    for quantity in ("H0", "H0_sd", "Omega_m", "Omega_m_sd"):
        assert table.at[f"brout.{quantity}", "computed"] == table.at[f"lcdm.{quantity}", "computed"]


def test_cepheid_errors_are_subtracted_from_calibrator_covariance(ladder):
    supernovae = (ladder.rows["kind"] == "supernova").to_numpy()
    assert (supernovae.sum(), ladder.flow_mask.sum()) == (1657, 1580)
    matrix = ladder.covariance.select_rows(supernovae).matrix()
    assert np.linalg.eigvalsh(matrix)[0] == pytest.approx(7.3e-4, abs=1e-5)
    assert np.abs(matrix[:77, 77:]).max() > 1e-3


def test_covariance_larger_than_pantheon_plus_raises(r22):
    # The release has one more row than the ladder: index 3210, which pins a dummy parameter.
    indices = np.delete(np.arange(3492), 3210)
    inflated = np.eye(3492)
    inflated[np.ix_(indices, indices)] = 4 * r22.covariance.matrix()
    with pytest.raises(fl.InputError, match="larger errors than it holds"):
        fl.load("r22", covariance=inflated, flow="pantheon_plus")


def test_gaussian_ladder_equals_pantheon_plus_shoes_likelihood(ladder, release):
    """This also holds for a step in the distances, which no polynomial can represent."""
    table, precision = release
    stars = ladder.subset((ladder.rows["kind"] != "supernova").to_numpy())
    moduli = fl.Model(stars).fit().mode
    hosts = ladder.rows.dropna(subset="supernova").set_index("name")["host"]
    calibrator_mask = (table["IS_CALIBRATOR"] == 1).to_numpy()
    names = (table["CID"] + "_" + table["IDSURVEY"].astype(str))[calibrator_mask]
    fitted_moduli = moduli["mu_" + hosts[names]].to_numpy()
    # The release's moduli equal the fit's to 0.0012.
    np.testing.assert_allclose(fitted_moduli, table["CEPH_DIST"][calibrator_mask], atol=0.0015)
    calibration = Calibration(fl.Model(ladder, expansion="lcdm"))

    def compute_difference(magnitude, h0, step, *cosmology):
        def compute_distance(z):
            return (
                reference.compute_comoving_distance(z, *cosmology)
                / h0
                / (1 + z)
                * np.where(z > 0.1, step, 1)
            )

        z = table["zHD"].to_numpy()
        modulus = 25 + 5 * np.log10((1 + z) * (1 + table["zHEL"].to_numpy()) * compute_distance(z))
        modulus[calibrator_mask] = fitted_moduli
        residuals = table["m_b_corr"].to_numpy() - magnitude - modulus
        log_likelihood = calibration.log_likelihood(
            magnitude, compute_distance(calibration.redshifts)
        )
        return residuals @ precision @ residuals + 2 * log_likelihood

    differences = [
        compute_difference(-19.25, 73.5, 1.0, 0.33),
        compute_difference(-19.44, 67.4, 1.0, 0.315),
        compute_difference(-19.1, 80.0, 1.0, 0.1, -2.0, 1.5),
        compute_difference(-19.3, 70.0, 1.0, 0.8, -0.3, -2.5),
        compute_difference(-19.25, 73.5, 1.02, 0.33),
        compute_difference(-19.25, 73.5, 1.0001, 0.33),
    ]
    assert np.ptp(differences) < 2e-3


def test_robust_cepheids_and_dark_energy_are_fitted_together(ladder):
    fit = fl.Model(ladder, robust=("cepheids", "anchors"), expansion="w0wa").fit(4000)
    assert fit.robust_rows[ladder.rows["kind"] == "cepheid"].all()
    assert fit.summary()["r_hat"].max() < 1.02
    # Outliers among the Cepheids change H0, but not the shape of the Hubble diagram.
    gaussian = fl.Model(ladder, expansion="w0wa").fit(4000)
    for name in ("Omega_m", "w0", "wa"):
        expected = gaussian.estimate(name)
        assert fit.estimate(name).mean == pytest.approx(expected.mean, abs=0.2 * expected.sd)
