"""Tables and arrays are read with the bytes, units and labels that they declare."""

import astropy.units as u
import numpy as np
import pandas as pd
import pytest
from astropy.io import fits
from astropy.table import QTable, Table
from numpy.testing import assert_allclose

import fastladder as fl
from fastladder.tables.columns import Columns
from fastladder.validation import as_floats

PERIODS = np.tile([8.0, 15.0, 30.0, 60.0], 3)
MODULI = np.repeat([0.0, 29.4, 32.5], 4)
STARS = pd.DataFrame(
    {
        "host": np.repeat(["MW", "N4258", "N1309"], 4),
        "period": PERIODS,
        "magnitude": MODULI - 5.9 - 3.3 * (np.log10(PERIODS) - 1),
        "error": 0.1,
    }
)
SUPERNOVAE = {"host": ["N1309"], "magnitude": [13.25], "error": [0.12]}
ANCHORS = {"host": ["N4258"], "modulus": [29.4], "error": [0.03]}


def build_ladder(stars):
    return fl.Ladder.from_tables(stars, SUPERNOVAE, ANCHORS, (0.714, 0.002))


def assert_equal_ladders(actual, expected):
    assert actual.names == expected.names
    assert_allclose(actual.y, expected.y)
    assert_allclose(actual.design.toarray(), expected.design.toarray(), atol=1e-12)
    assert_allclose(actual.covariance.variances, expected.covariance.variances)


def make_table_in_other_units():
    table = QTable.from_pandas(STARS)
    table["period"] = 24 * PERIODS * u.h
    table["error"] = np.full(12, 100.0) * u.mmag
    return table


@pytest.mark.parametrize(
    "read",
    [
        Table.read,
        fits.getdata,
        fl.read_table,
        lambda path: dict(QTable.read(path).columns),
        lambda path: fl.read_table(path, keep={"period": (5, 70)}),
    ],
)
def test_fits_table_keeps_hosts_and_units(tmp_path, read):
    make_table_in_other_units().write(tmp_path / "stars.fits")
    assert_equal_ladders(build_ladder(read(tmp_path / "stars.fits")), build_ladder(STARS))


@pytest.mark.parametrize(("suffix", "file_format"), [("ecsv", "ascii.ecsv"), ("xml", "votable")])
def test_renamed_column_keeps_unit(tmp_path, suffix, file_format):
    table = make_table_in_other_units()
    table.rename_column("period", "P")
    table.write(path := tmp_path / f"stars.{suffix}", format=file_format)
    for stars in (
        fl.read_table(path, columns={"period": "P"}),
        fl.read_table(path).rename(columns={"P": "period"}),
    ):
        assert_equal_ladders(build_ladder(stars), build_ladder(STARS))


@pytest.mark.parametrize(
    "stars",
    [
        STARS.set_index("host"),
        STARS.to_records(index=False),
        STARS.assign(host=STARS["host"].str.encode("ascii")),
        STARS.assign(period=pd.to_timedelta(PERIODS, unit="D")),
        STARS.assign(period=24 * PERIODS).rename(columns={"period": "Period (hours)"}),
        STARS.rename(columns={"magnitude": "magnitude (H)", "error": "error (total)"}),
        dict(STARS) | {"magnitude": STARS["magnitude"][::-1]},
        dict(STARS) | {"magnitude": STARS["magnitude"].to_numpy() * u.ABmag},
        dict(STARS) | {"error": [100 * u.mmag] * 12},
        dict(STARS.drop(columns="period")) | {"logP": np.log10(24 * PERIODS) * u.dex(u.h)},
    ],
)
def test_in_memory_table_gives_same_ladder(stars):
    assert_equal_ladders(build_ladder(stars), build_ladder(STARS))


@pytest.mark.parametrize(("name", "unit"), [("magnitude", "Jy"), ("error", "%"), ("period", "km")])
def test_incompatible_unit_raises_unless_setting_overrides_it(tmp_path, name, unit):
    table = Table.from_pandas(STARS, units={name: u.Unit(unit)})
    with pytest.raises(fl.InputError, match=f"column '{name}': its unit '{unit}'"):
        build_ladder(table)
    table.write(tmp_path / "stars.ecsv")
    stars = fl.read_table(tmp_path / "stars.ecsv", units={name: ""})
    assert_equal_ladders(build_ladder(stars), build_ladder(STARS))


def test_units_setting_applies_before_add_and_cuts(tmp_path):
    STARS.assign(error=90).to_csv(tmp_path / "stars.csv", index=False)
    stars = fl.read_table(
        tmp_path / "stars.csv", units={"error": "mmag"}, add={"error": 0.01}, keep={"error": (0, 1)}
    )
    assert_equal_ladders(build_ladder(stars), build_ladder(STARS))


def test_unit_in_heading_is_converted_once(tmp_path):
    stars = STARS.assign(period=24 * PERIODS).rename(columns={"period": "period [h]"})
    stars.to_csv(tmp_path / "stars.csv", index=False)
    table = fl.read_table(tmp_path / "stars.csv", keep={"period": (5, 70)})
    for copy in (table, pd.DataFrame(table)):
        assert_equal_ladders(build_ladder(copy), build_ladder(STARS))


def test_columns_convert_distances_velocities_and_dates():
    table = {
        "d_dt": [2.0] * u.Gpc,
        "velocity_error": [500.0] * u.m / u.s,
        "mjd": pd.to_datetime(["2000-01-01T12:00"]),
    }
    columns = Columns("test", table)
    assert_allclose([columns.read_numbers(name)[0] for name in table], [2000, 0.5, 51544.5])


@pytest.mark.parametrize(
    "heading", ["redshift (2019)", "error (dex)", "period (a)", "mjd (+5e4 d)"]
)
def test_note_in_brackets_is_not_a_unit(heading):
    assert Columns("test", {heading: [0.1]}).read_numbers(heading.split()[0]) == [0.1]


def test_log_posterior_reads_parameters_by_label(small):
    model = fl.Model(small)
    mode = model.fit().mode[list(model.names)]
    for theta in (mode[::-1], dict(mode[::-1])):
        assert model.log_posterior(theta) == model.log_posterior(mode.to_numpy())
    with pytest.raises(fl.InputError, match="has none for M_B"):
        model.log_posterior(mode.rename({"M_B": "M"}))


def test_as_floats_converts_or_rejects_quantity():
    assert_allclose(as_floats("covariance", [1e4] * u.mmag**2), [0.01])
    assert_allclose(as_floats("velocity", (7e6 * u.m / u.s, 300 * u.km / u.s)), [7000, 300])
    with pytest.raises(fl.InputError, match="offset has the unit 'kpc'"):
        as_floats("offset", [1.0] * u.kpc)


def test_from_matrices_reads_pandas_objects_by_label():
    expected = build_ladder(STARS.assign(error=np.linspace(0.1, 0.2, 12)))
    labels = [f"row{k}" for k in range(len(expected.y))]
    design = pd.DataFrame(expected.design.toarray(), labels, list(expected.names))
    covariance = pd.DataFrame(expected.covariance.matrix(), labels, labels)
    actual = fl.Ladder.from_matrices(
        pd.Series(expected.y, labels),
        design.iloc[::-1, ::-1],
        covariance.sort_index(),
        expected.names,
    )
    assert_equal_ladders(actual, expected)
