"""The releases' own files, unedited, as a user would pass them."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import fastladder as fl
from fastladder.ladder.data.schema import Kind

CASES = Path(__file__).parent / "cases"


def get_public_path(name):
    return Path(os.environ["FASTLADDER_DATA"], name).as_posix()


def write_and_load_ladder(directory, settings):
    (directory / "anchors.csv").write_text("host,modulus,error\nn4258,29.387,0.0568\n")
    common = 'anchors = "anchors.csv"\nintercept = [0.71273, 0.00176]\n'
    (directory / "ladder.toml").write_text(common + settings)
    return fl.load(directory)


@pytest.mark.public_data("r16")
def test_load_reads_both_tables_in_r16_file(tmp_path):
    file = get_public_path("r16/R16_table4.out")
    settings = f"""
        reddening = 0.39
        cepheids = "{file}"
        supernovae = {{ file = "{file}", lines = [39, 59] }}
        columns.supernovae = {{ magnitude = "m_B^0", error = "err" }}
        columns.cepheids = {{ host = "Field", magnitude = "m_H", error = "sigma_tot" }}
    """
    with pytest.raises(fl.InputError, match=r"absolute magnitudes.*15 rows"):
        write_and_load_ladder(tmp_path, settings)
    ladder = write_and_load_ladder(tmp_path, settings + 'drop.cepheids.host = "Galaxy"')
    rows = [line.split() for line in Path(file).read_text().splitlines()[70:]]
    expected = [float(row[6]) - 0.39 * float(row[5]) for row in rows if row[0] != "Galaxy"]
    np.testing.assert_allclose(ladder.y[ladder.get_row_mask(Kind.CEPHEID)], expected)
    assert ladder.get_row_mask(Kind.SUPERNOVA).sum() == 19


@pytest.mark.public_data("r22")
def test_r22_latex_table_matches_data_vector(tmp_path):
    ladder = write_and_load_ladder(
        tmp_path,
        f"""
        cepheids.file = "{get_public_path("r22/table2.tex")}"
        cepheids.aliases = {{ N105A = "N0105", N976A = "N0976" }}
        supernovae = "{get_public_path("r22/table6.txt")}"
        columns.supernovae = {{ magnitude = 4, error = 5 }}
        columns.cepheids = {{ host = "Field", period = "P", magnitude = "F160W", error = 9 }}
        """,
    )
    vector = fl.read_table(get_public_path("r22/Table_E1.txt")).iloc[:, 2:].to_numpy(float)
    assert len(vector) == ladder.get_row_mask(Kind.CEPHEID).sum() == 3130
    wesenheit = vector[:2150, 0] - 3.285 * vector[:2150, 2]  # the supernovae's hosts
    np.testing.assert_allclose(ladder.y[:2150], wesenheit, atol=0.02)


@pytest.mark.public_data("pantheon", "pantheon_plus")
def test_load_supernovae_reads_pantheon_releases():
    table = get_public_path("pantheon/lcparam_DS17f.txt")
    binned = fl.load_supernovae(table, systematics=get_public_path("pantheon/sys_DS17f.txt"))
    np.testing.assert_array_equal(binned.magnitude, np.loadtxt(table, usecols=4))
    plus = fl.load_supernovae(
        get_public_path("pantheon_plus/Pantheon+SH0ES.dat"), keep={"zHD": (0.01, 3)}
    )
    assert (len(plus), np.isfinite(plus.host_modulus).sum()) == (1657, 77)


@pytest.mark.public_data("pantheon_plus")
def test_full_pantheon_plus_flow_is_cut_to_flagged_rows(small, tmp_path):
    path = fl.export(small, tmp_path)
    release = get_public_path("pantheon_plus/Pantheon+SH0ES")
    tables = "".join(f'{key} = "{key}.csv"\n' for key in ("cepheids", "supernovae", "anchors"))
    flow = f'hubble_flow = "{release}.dat"\nflow_covariance = "{release}_STAT+SYS.cov"'
    path.write_text(tables + flow)
    ladder = fl.load(path)
    flagged = np.loadtxt(f"{release}.dat", skiprows=1, usecols=14) == 1
    redshifts = np.loadtxt(f"{release}.dat", skiprows=1, usecols=2)[flagged]
    np.testing.assert_allclose(ladder.rows["redshift"][ladder.flow_mask], redshifts)
    assert len(redshifts) == 277


@pytest.mark.public_data("sn2")
def test_load_type2_reads_journal_light_curves(tmp_path):
    directory = shutil.copytree(CASES / "photometry_limits", tmp_path / "raw")
    (directory / "type2.toml").write_text(
        f"""
        [[photometry]]
        file = "{get_public_path("sn2/photometry/SN2017eaw_photometry_apjab1136f2.txt")}"
        [[photometry]]
        file = "{get_public_path("sn2/photometry/sn1999em_UBVRI_leonard02.txt")}"
        columns = {{ mjd = 1, magnitude = 2 }}
        fill = {{ band = "U", magnitude_error = 0.02 }}
        add.mjd = 51480
        drop.magnitude = 99
        """
    )
    points = fl.load_type2_folder(directory)[0].photometry.groupby("band").first()
    assert list(points.index) == ["B", "I", "R", "U", "Unfilt", "V"]
    assert list(points.loc["V"]) == [57889.434, 12.99, 0.02]
    assert list(points.loc["U"]) == [51481, 13.03, 0.02]


@pytest.mark.public_data("sn2", "r11")
@pytest.mark.parametrize(
    ("file", "rows", "column", "first"),
    [
        ("r11/Riess2.txt", 569, "Period", 13.0),
        ("sn2/tables/A14_param_apj493838t6_ascii.txt", 116, "m_max_error", 0.21),
        ("sn2/tables/Gutierrez_2017_apjaa8f52t8_ascii.txt", 23, "Epoch", 4),
        ("sn2/tables/Gutierrez_Velocities_day_50_ascii.txt", 105, "vel_error", 710),
    ],
)
def test_read_table_reads_journal_table(file, rows, column, first):
    table = fl.read_table(get_public_path(file))
    assert (len(table), float(table.iloc[0, list(table).index(column)])) == (rows, first)


@pytest.mark.public_data("h0dn")
def test_network_export_round_trips(tmp_path):
    network = fl.load("h0dn", variant="V99")
    copy = fl.load(fl.export(network, tmp_path))
    assert copy.parameters == network.parameters
    assert fl.Model(copy).fit().h0.mean == pytest.approx(fl.Model(network).fit().h0.mean)
