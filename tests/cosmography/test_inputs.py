"""The calibration of supernovae, and the reading of users' tables."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastladder as fl
from fastladder import load_bao, load_lenses, load_supernovae
from fastladder.cosmography import FlatLCDM, Lenses, Supernovae, bao_distances
from fastladder.cosmography.distances import build_bao_table

LENSES = """name,z_lens,z_source,d_dt,d_dt_plus,d_dt_minus,d_lens,d_lens_plus,d_lens_minus
0012,0.6,1.4,5100,300,240,1200,180,150
B,0.3,0.7,2100,100,80,,,
C,0.4,1.7,,,,1100,200,170
"""
BAO = "0.4 10.5 DM_over_rs\n0.4 24.0 DH_over_rs\n0.7 17.5 DM_over_rs\n"
BAO_COVARIANCE = np.array([[0.04, -0.02, 0.01], [-0.02, 0.3, 0.0], [0.01, 0.0, 0.09]])


@pytest.fixture
def write(tmp_path):
    def save(text, name="table.csv"):
        (tmp_path / name).write_text(text, encoding="utf-8", newline="")
        return tmp_path / name

    return save


@pytest.fixture
def table(simulated):
    sample = simulated.supernovae
    columns = {"redshift": sample.redshift, "magnitude": sample.magnitude, "error": 0.15}
    return pd.DataFrame({**columns, "host_modulus": sample.host_modulus})


def format_single_column(matrix):
    return "\n".join(map(str, [len(matrix), *matrix.ravel()]))


def test_fit_recovers_calibration_h0(simulated):
    diagram = simulated.supernovae.calibrate(h0=(68.0, 2.0))
    assert FlatLCDM(diagram).best_fit().cosmology.h0 == pytest.approx(68.0)
    assert diagram.shared_error == pytest.approx(5 * 2 / 68 / np.log(10))


def test_host_calibration_matches_marginalised_magnitude(simulated):
    sample, diagram = simulated.supernovae, simulated.supernovae.calibrate()
    flow, precision = np.isnan(sample.host_modulus), np.linalg.inv(sample.noise.matrix())
    weights = precision.sum(axis=0)
    marginal = precision - np.outer(weights, weights) / weights.sum()
    chi2 = []
    for cosmology in ((70, 0.3), (75, 0.2), (68, 0.5)):
        moduli = fl.cosmography.Cosmology(*cosmology).modulus(sample.redshift)
        joint = sample.magnitude - np.where(flow, moduli, sample.host_modulus)
        residuals = diagram.modulus - moduli[flow]
        chi2.append(
            joint @ marginal @ joint - residuals @ np.linalg.solve(diagram.covariance, residuals)
        )
    assert np.ptp(chi2) < 1e-6


def test_fit_magnitude_is_used_only_in_same_system(simulated, small):
    fit = fl.Model(small, selection="shared").fit()
    shared = simulated.supernovae.calibrate(fit).calibration
    assert (shared.by, shared.magnitude) == ("M_B", fit.estimate("M_B")[:2])
    other_system = replace(simulated.supernovae, ladders=())
    assert_allclose(
        other_system.calibrate(fit).modulus, other_system.calibrate(h0=fit.h0[:2]).modulus
    )
    assert_allclose(
        other_system.calibrate(fit.to_dict()).modulus, other_system.calibrate(fit).modulus
    )


def test_selection_terms_propagate_to_sound_horizon(simulated, small):
    fits = [fl.Model(small, selection=selection).fit() for selection in (None, "shared")]
    curves = [fl.cosmography.DistanceCurve(simulated.supernovae.calibrate(fit)) for fit in fits]
    before, after = (fl.cosmography.Agreement(c, simulated.bao).sound_horizon.mean for c in curves)
    assert after / before == pytest.approx(fits[0].h0.q50 / fits[1].h0.q50, rel=1e-4)
    assert abs(after / before - 1) > 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"h0": (0.7, 0.01)}, "h0 must be a value from 20"),
        ({"h0": 70}, "and its error"),
        ({"h0": (70, -1)}, "and its error"),
        ({"magnitude": (19.3, 0.03)}, "magnitude must be"),
        ({"h0": (70, 1), "magnitude": (-19.3, 0.03)}, "only one"),
        ({"fit": (70, 1)}, "Pass numbers as h0"),
    ],
)
def test_invalid_calibration_raises_input_error(simulated, options, message):
    with pytest.raises(fl.InputError, match=message):
        simulated.supernovae.calibrate(**options)


def test_single_column_covariances_are_read(table, write):
    path, systematics = write(table.to_csv(index=False)), np.full((len(table),) * 2, 1e-4)
    total = systematics + 0.15**2 * np.eye(len(table))
    for option, matrix in (("systematics", systematics), ("covariance", total)):
        sample = load_supernovae(
            path, **{option: write(format_single_column(matrix), "matrix.txt")}
        )
        assert_allclose(sample.noise.matrix(), total)
        assert_allclose(sample.host_modulus, table["host_modulus"])
        assert set(sample.source.files) == {"table.csv", "matrix.txt"}
    with pytest.raises(fl.InputError, match="only systematics"):
        load_supernovae(path, covariance=systematics)
    with pytest.raises(fl.InputError, match="not both"):
        load_supernovae(path, covariance=total, systematics=systematics)
    with pytest.raises(fl.InputError, match="must have shape"):
        load_supernovae(path, systematics=np.eye(3))


def test_heliocentric_correction_skips_calibrators(table):
    moving = table.assign(heliocentric_redshift=(1 + table["redshift"]) * 1.001 - 1)
    change = Supernovae.from_table(moving).magnitude - table["magnitude"]
    assert_allclose(change, -5 * np.log10(1.001) * table["host_modulus"].isna(), atol=1e-12)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("redshift", 0, "row 52, column 'redshift'"),
        ("magnitude", 99.99, "row 52, column 'magnitude'"),
        ("error", 0, "row 52, column 'error'"),
        ("host_modulus", 99, "row 52, column 'host_modulus'"),
        ("host_moduls", 31, "rename the column 'host_moduls'"),
    ],
)
def test_invalid_supernova_error_names_cell(table, write, column, value, message):
    table = table.rename(columns={"host_modulus": column} if column not in table else {})
    table.loc[50, column] = value
    with pytest.raises(fl.InputError, match=message):
        load_supernovae(write(table.to_csv(index=False)))


def test_moduli_accept_h0_calibration_but_not_magnitude(table):
    sample = Supernovae.from_table(table.drop(columns="host_modulus"))
    moduli = replace(sample, magnitude=sample.magnitude + 19.3)
    assert_allclose(moduli.calibrate().modulus, sample.calibrate().modulus, atol=1e-6)
    with pytest.raises(fl.InputError, match="imply H0"):
        fl.cosmography.DistanceCurve(moduli.calibrate(magnitude=(-19.3, 0.03)))


@pytest.mark.parametrize(
    "text",
    [
        LENSES,
        LENSES.replace(",", ";").replace(".", ",").replace("\n", "\r\n").replace("240", "-240"),
    ],
)
def test_lens_may_omit_either_distance(write, text):
    lenses = load_lenses(write(text))
    assert lenses.time_delay.rows["name"].tolist() == ["0012", "B"]
    assert lenses.lens.rows["name"].tolist() == ["0012", "C"]
    assert lenses.time_delay.mean[0] == pytest.approx(np.log10(5400 * 4860) / 2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.3,0.7", "0.7,0.3", "row 3, column 'z_source'"),
        ("2100,100,80", "2.1,0.1,0.08", "row 3, column 'd_dt'.* in Mpc"),
        ("2100,100,80", "2100,,80", "row 3, column 'd_dt_plus'"),
        ("2100,100,80", "2100,2200,2020", "row 3, column 'd_dt_plus'.* percentile"),
        ("2100,100,80", "2100,100,0", "row 3, column 'd_dt_minus'"),
        ("2100,100,80", ",,", "row 3, column 'name'.* no distance"),
        ("C,", "B,", "row 4, column 'name'.* twice"),
        ("C,", "Total,", "row 4, column 'name'.* summary"),
        ("d_lens_minus", "other", "needs one column 'd_lens_minus'"),
    ],
)
def test_invalid_lens_error_names_cell(write, old, new, message):
    with pytest.raises(fl.InputError, match=message):
        load_lenses(write(LENSES.replace(old, new)))


@pytest.mark.parametrize("header", ["", "# [z] [value] [quantity]\n", "redshift value quantity\n"])
def test_bao_rows_are_selected_by_label(write, header):
    bao = load_bao(
        write(header + BAO), covariance=write(format_single_column(BAO_COVARIANCE), "c.txt")
    )
    assert_allclose(10**bao.mean, [10.5, 17.5])
    scale = np.log(10) * np.array([10.5, 17.5])
    assert_allclose(bao.covariance * np.outer(scale, scale), BAO_COVARIANCE[::2, ::2])


def test_bao_units_and_labels_are_validated(write):
    path = write("redshift,value,error\n0.4,1500,25\n")
    assert 10 ** load_bao(path, fiducial=150).mean == pytest.approx(10)
    with pytest.raises(fl.InputError, match=r"row 2.* give the fiducial"):
        load_bao(path)
    with pytest.raises(fl.InputError, match="leave out the fiducial"):
        load_bao(write(BAO), covariance=BAO_COVARIANCE, fiducial=150)
    with pytest.raises(fl.InputError, match="row 2, column 'quantity'"):
        load_bao(write(BAO.replace("DH_over_rs", "MD_over_rs")), covariance=BAO_COVARIANCE)
    with pytest.raises(fl.InputError, match="row 3, column 'value'"):
        load_bao(write(BAO.replace("17.5", "n/a")), covariance=BAO_COVARIANCE)
    with pytest.raises(fl.InputError, match=r"row 3, column 'redshift'.* twice"):
        load_bao(write("redshift,value,error\n0.4,10.5,0.2\n0.4,24,0.5\n"))
    with pytest.raises(fl.InputError, match="a covariance, or a column 'error'"):
        load_bao(write(BAO))


def test_loaders_validate_names_and_options():
    with pytest.raises(fl.InputError, match=r"neither a file nor a data set \(h0licow, tdcosmo"):
        load_lenses("holicow")
    with pytest.raises(fl.InputError, match="covariance cannot be set for example"):
        load_supernovae("example", covariance=np.eye(2))


def test_tables_survive_round_trip(simulated, write):
    sample = simulated.supernovae
    rebuilt = Supernovae.from_table(sample.to_table(), sample.noise.matrix())
    assert_allclose(rebuilt.calibrate().modulus, sample.calibrate().modulus)
    pairs = [(simulated.bao, bao_distances(*build_bao_table(simulated.bao)))]
    for lenses in (simulated.lenses, load_lenses(write(LENSES))):
        read = Lenses.from_table(lenses.to_table())
        pairs += [(lenses.time_delay, read.time_delay), (lenses.lens, read.lens)]
    for before, after in pairs:
        assert after.rows.equals(before.rows)
        assert_allclose(after.mean, before.mean)
        assert_allclose(after.covariance, before.covariance)


def test_provenance_reproduces_simulation(simulated):
    reproduced = fl.simulate_cosmography(**simulated.bao.source.options)
    assert_allclose(reproduced.supernovae.magnitude, simulated.supernovae.magnitude)
    assert_allclose(reproduced.lenses.lens.mean, simulated.lenses.lens.mean)
