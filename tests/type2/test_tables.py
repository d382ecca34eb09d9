"""Valid and invalid tables, in native columns and in Sccala's."""

import numpy as np
import pandas as pd
import pytest

import fastladder as fl
from fastladder.tables.reader import write_table

NUMERIC_COLUMNS = ["magnitude", "velocity", "velocity_error", "colour", "ae", "redshift", "modulus"]
NUMERIC_COLUMNS += ["magnitude_colour_covariance"]


@pytest.fixture
def sccala(table):
    names = {"m": "mag", "c": "col", "v": "vel", "a": "ae", "z": "red"}
    names |= {
        f"{short_name}_err": f"{sccala_name}_err" for short_name, sccala_name in names.items()
    }
    table = table.drop(columns="sccala_conventions")
    table = table.rename(columns=names).assign(SN=[f"SN{k}" for k in table.index], epoch=30)
    table["dataset"] = np.where(table.pop("calibrator"), "TRGB_CALIB", "calib-free survey")
    table[["vel", "vel_err"]] *= 1000
    return table.assign(mag_sys=0.0, col_sys=0.0, vel_sys=0.0, ae_sys=0.0)


@pytest.fixture
def load(tmp_path):
    def save_and_load(table, **options):
        table.to_csv(tmp_path / "table.csv")
        return fl.load_type2(tmp_path / "table.csv", **options)

    return save_and_load


def test_sccala_file_loads_unchanged(sccala, load, sample):
    loaded = load(sccala)
    pd.testing.assert_frame_equal(loaded.table[NUMERIC_COLUMNS], sample.table[NUMERIC_COLUMNS])
    assert (loaded.calibrator.sum(), loaded["name"][0]) == (12, "SN0")


def test_sccala_systematics_and_limit_are_read(sccala, load):
    loaded = load(sccala.assign(mag_sys=0.015, vel_sys=50_000, m_cut_nom=19.0, sig_cut_nom=0.3))
    first = loaded.table.iloc[0]
    assert (first["magnitude_error"], first["velocity_error"]) == pytest.approx((0.025, 130))
    assert first["magnitude_colour_covariance"] == pytest.approx(0.02 * 0.03)
    (limit,) = fl.type2.Model(loaded).form.limits
    assert (limit.depth, limit.roll_off) == pytest.approx((19.0, 0.3))


def test_sccala_conventions_survive_export(sccala, load, tmp_path):
    (limit,) = fl.type2.Model(load(sccala.assign(m_cut_nom=[18, 22] * 15))).form.limits
    assert (limit.depth, limit.depth_offsets.any()) == (20, False)
    small_sample = load(sccala[:20])
    for sample in (small_sample, fl.load_type2(fl.export(small_sample, tmp_path / "again"))):
        model = fl.type2.Model(sample)
        assert model.form.limits[0].depth == 18.5
        assert "log10_scatter_calibrators" in model.names
    with pytest.raises(fl.InputError, match=r"depth cannot be near 18\.5"):
        fl.type2.Model(load(sccala.assign(mag=sccala["mag"] + 2)))


def test_mixed_phases_are_rejected(sccala, table, load):
    with pytest.raises(fl.InputError, match="row 2, column 'phase': '43' is not day 30"):
        load(table.assign(phase=[43] + [30] * 29))
    with pytest.raises(fl.InputError, match="row 31, column 'epoch'"):
        load(sccala.assign(epoch=[30] * 29 + [43]))
    assert len(load(table.assign(phase=[30.2, np.nan] + [30] * 28))) == 30


def test_placeholders_are_ignored(sccala, load):
    sccala.loc[:17, ["mu", "mu_err"]] = np.nan
    sccala.loc[18:, "red"] = -1
    assert load(sccala.assign(ae=0.0, ae_err=0.0)).terms == fl.type2.CLASSICAL
    assert load(sccala.assign(ae=-99), terms=fl.type2.CLASSICAL).terms == fl.type2.CLASSICAL


def test_native_table_survives_round_trip(tmp_path):
    sample = fl.type2.simulate(8, 3)
    sample.table.loc[0, "name"] = "=1+1"
    write_table(sample.table, tmp_path / "table.csv")
    reloaded = fl.load_type2(tmp_path / "table.csv")
    assert (reloaded.fingerprint, reloaded.simulated) == (sample.fingerprint, True)


def test_spreadsheet_export_is_read(tmp_path, sample):
    table = sample.table.drop(columns="calibrator").rename(
        columns=lambda c: c.replace("colour", "color") if c.startswith("colour") else c
    )
    table = table.rename(
        columns={"velocity": "Velocity (km/s)", "magnitude_error": "Magnitude error"}
    )
    text = "My sample\n\n" + table.to_csv(sep=";", decimal=",", index=False)
    (tmp_path / "table.csv").write_text(text, encoding="utf-8-sig", newline="\r\n")
    pd.testing.assert_frame_equal(
        fl.load_type2(tmp_path / "table.csv").table[NUMERIC_COLUMNS], sample.table[NUMERIC_COLUMNS]
    )


def test_covariance_is_read_per_row(table, load):
    table.loc[[0, 20], "magnitude_colour_covariance"] = -4e-4
    loaded = load(table, correlation=0.5)["magnitude_colour_covariance"]
    assert loaded[[0, 1, 20, 21]] == pytest.approx([-4e-4, 0.5 * 0.02 * 0.03, -4e-4, 0])


@pytest.mark.parametrize(
    ("column", "factor", "message"),
    [("vel", 1e-3, "not a velocity in m/s"), ("vel_err", 1e-3, "error of a velocity in m/s")],
)
def test_sccala_file_rejects_km_per_second(sccala, load, column, factor, message):
    with pytest.raises(fl.InputError, match=f"row 2, column '{column}'.*{message}"):
        load(sccala.assign(**{column: sccala[column] * factor}))


@pytest.mark.parametrize(
    ("row", "column", "value", "message"),
    [
        (3, "v", 7.12e6, "not a velocity in km/s"),
        (3, "v", 0.712, "not a velocity in km/s"),
        (3, "v_err", 180_000, "error of a velocity in km/s"),
        (3, "m", 99.99, "is outside"),
        (3, "c_err", -0.1, "is outside"),
        (3, "a", np.nan, "not a finite number"),
        (3, "a", -0.3, "ratio of fluxes"),
        (3, "z", 0, "a calibrator must be marked"),
        (20, "mu", 0, "is outside"),
        (20, "calibrator", 2, "neither 1 nor 0"),
        (3, "magnitude_colour_covariance", 0.01, "exceeds the product"),
    ],
)
def test_invalid_cell_error_names_row_and_column(table, load, row, column, value, message):
    table = table.astype(float)
    table.loc[row, column] = value
    with pytest.raises(
        fl.InputError, match=f"table.csv, row {row + 2}, column '{column}'.*{message}"
    ):
        load(table)


def test_invalid_tables_raise_input_error(table, load):
    with pytest.raises(fl.InputError, match="needs one column 'v_err'"):
        load(table.drop(columns="v_err"))
    with pytest.raises(fl.InputError, match="rename the column 'rolloff' to 'roll_off'"):
        load(table.assign(rolloff=0.3))
    with pytest.raises(fl.InputError, match="has 0 rows"):
        load(table[:0])
    with pytest.raises(fl.InputError, match="another supernova in its host"):
        load(table.assign(host="anonymous"))
    with pytest.raises(fl.InputError, match="row 31, column 'group': 'trgb' is spelt otherwise"):
        load(table.assign(group=["TRGB"] * 29 + ["trgb"]))
    with pytest.raises(fl.InputError, match="neither a file nor a data set"):
        fl.load_type2("absent.csv")
    with pytest.raises(fl.InputError, match="Unknown supernova 'row 99'"):
        load(table).select(drop="row 99")
