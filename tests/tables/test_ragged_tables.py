"""Headerless, aligned and ragged text files load, and shifted cells are never accepted."""

import io

import numpy as np
import pandas as pd
import pytest
from astropy.io import fits
from astropy.table import Table

import fastladder as fl
from fastladder.tables.columns import Columns
from fastladder.tables.matrices import read_matrix
from fastladder.tables.numeric import read_labelled_matrix
from fastladder.tables.reader import read_table

NAMES = ("host", "modulus", "error")
HOSTS = pd.DataFrame(
    {
        "host": ["NGC 4258", "Leo I", "M31"],
        "modulus": [29.4, 22.05, 24.41],
        "site": ["Red Rock", "", "Hill"],
        "error": [0.03, 0.11, 0.05],
    }
)
ROWS = "a 29.4 0.03\nb 22.05 0.11\nc 24.41 0.05\n"
SPACED = f"host modulus error\n{ROWS}"


def format_with_astropy(table_format):
    Table.from_pandas(HOSTS).write(content := io.StringIO(), format=table_format)
    return content.getvalue()


TABLES = {
    "rule under each name": format_with_astropy("ascii.fixed_width_two_line"),
    "reStructuredText": format_with_astropy("ascii.rst"),
    "bars": format_with_astropy("ascii.fixed_width"),
    "aligned": HOSTS.to_string(index=False),
    "aligned with row labels": HOSTS.to_string(),
    "left-aligned under a comment": "# host    modulus  site      error\n"
    "NGC 4258  29.4     Red Rock  0.03\nLeo I     22.05              0.11\n"
    "M31       24.41    Hill      0.05   12345\n",
    "runs of tabs": "host\t\tmodulus\terror\nNGC 4258\t29.4\t0.03\nLeo I\t\t22.05\t0.11\n"
    "M31\t\t24.41\t\t0.05\n",
    "wide gaps": "host  modulus  error\nNGC 4258  29.4  0.03\nLeo I  22.05  0.11\nM31  24.41  0.05",
    "galaxy names with a space": SPACED.replace("a 2", "NGC 4258 2"),
    "name with a space at the end": "error modulus host\n.03 29.4 a\n.11 22.05 Leo I\n.05 24.41 c",
    "extra number in the first row": SPACED.replace("0.03", "0.03 12345"),
    "extra words": SPACED.replace("0.11", "0.11 blended with a star"),
    "extra field in every row": SPACED.replace("\n", " 7.5\n").replace("error 7.5", "error"),
    "extra field after a comma": SPACED.replace(" ", ",").replace("0.11", "0.11,check"),
    "omitted remarks": SPACED.replace("error", "error remark").replace("0.11", "0.11 blended"),
    "omitted counts": SPACED.replace("error", "error count").replace("0.11", "0.11 12"),
    "R's row numbers": "host modulus error\n1 a 29.4 0.03\n2 b 22.05 0.11\n3 c 24.41 0.05\n",
    "SNANA": "NVAR: 3\nVARNAMES: host modulus error\n"
    + "".join(f"SN: {row}\n" for row in ROWS.splitlines())
    + "END:\n",
    "keywords in comments": f"# the modulus and error of each host\n# error host modulus\n{SPACED}"
    "# modulus error underestimated\n",
    "keywords in a title": f"Table 2: modulus and error for each host\nNROWS = 3\n{SPACED}",
    "commented header with commas": f"# columns: host, modulus, error\n{ROWS}",
    "units with spaces": f"# host modulus[mag] error (mag)\n{ROWS}",
    "named row labels": "host modulus error\n"
    + "".join(f"V{row[0]} {row}\n" for row in ROWS.splitlines()),
    "varying extra fields": SPACED.replace("03\n", "03 7\n")
    .replace("11\n", "11 8 9\n")
    .replace("05\n", "05 7\n"),
    "format keywords": f"# \\begin{{tabular}} <VOTABLE> Byte-by-byte Description\n{SPACED}",
    "cells that start with #": "host id modulus error\n" + ROWS.replace(" 2", " #A 2"),
    "percent sign before the header": f"% {SPACED}",
    "row numbers with a gap": "host modulus error\n1 a 29.4 0.03\n2 b 22.05 0.11\n4 c 24.41 0.05",
    "long preamble": "# KEY = 1.5\n" * 900 + SPACED,
}


def read_columns(path, content, **options):
    path.write_text(content)
    return Columns("test", read_table(path, NAMES, **options))


@pytest.mark.parametrize("name", TABLES)
def test_read_table_accepts_aligned_and_ragged_rows(tmp_path, name):
    table = read_columns(tmp_path / "hosts", TABLES[name])
    assert list(table.read_numbers("modulus")) == list(HOSTS["modulus"])
    assert list(table.read_numbers("error")) == list(HOSTS["error"])
    assert table.read_text("host")[1] in ("Leo I", "b")


@pytest.mark.parametrize("name", list(TABLES)[:6])
def test_aligned_cells_keep_spaces_without_required_columns(tmp_path, name):
    (tmp_path / "hosts").write_text(TABLES[name])
    table = fl.read_table(tmp_path / "hosts")
    assert table[["host", "site"]].to_dict("list") == HOSTS[["host", "site"]].to_dict("list")


def test_unnamed_fields_are_reported(tmp_path):
    (tmp_path / "hosts").write_text(TABLES["extra words"])
    assert fl.read_table(tmp_path / "hosts").origin.notes == (
        "ignored the unnamed last fields in rows 3",
    )


@pytest.mark.parametrize(
    "content",
    [
        SPACED.replace("b 22.05", "Leo 1 22.05"),
        SPACED.replace("b 22.05", "Leo I 22.05"),
        SPACED.replace("b 22.05", "b 17.5 22.05"),
        SPACED.replace(" ", ",").replace("0.11", "0,11"),
        SPACED.replace(" ", ",").replace("22.05", "22,05"),
        "host modulus error period\na 29.4 0.03 12.5\nb 0.11 14.5\nc 24.41 0.05 31.5\n",
    ],
    ids=range(6),
)
def test_shifted_or_split_cells_raise(tmp_path, content):
    with pytest.raises(fl.InputError, match=r"row 3: \d fields"):
        read_columns(tmp_path / "hosts", content)


@pytest.mark.parametrize("cell", ["", "n/a", "#DIV/0!", "about 0.4"])
def test_faulty_first_row_without_header_is_not_skipped(tmp_path, cell):
    (tmp_path / "bao").write_text(f"{cell},10.5,a\n0.4,24.5,b\n0.6,15.5,c\n")
    assert list(fl.read_table(tmp_path / "bao")["2"]) == ["10.5", "24.5", "15.5"]


@pytest.mark.parametrize(
    "header", ["# Simulated. wavelength flux error", "# Flux spectrum", "wavelength flux"]
)
def test_read_spectrum_keeps_errors_under_inexact_header(tmp_path, header):
    (tmp_path / "spectrum").write_text(f"{header}\n4001 2 7\n4002 3 8\n4003 4 9\n")
    spectrum = fl.read_spectrum(tmp_path / "spectrum")
    assert (list(spectrum.flux), list(spectrum.error)) == ([2, 3, 4], [7, 8, 9])


def test_read_spectrum_counts_text_columns_in_positions(tmp_path):
    (tmp_path / "spectrum").write_text("a 4001 2 ok 7\na 4002 3 ok 8\na 4003 4 ok 9\n")
    spectrum = fl.read_spectrum(tmp_path / "spectrum", {"wavelength": 2, "flux": 3, "error": 5})
    assert (list(spectrum.flux), list(spectrum.error)) == ([2, 3, 4], [7, 8, 9])


def test_row_of_units_is_applied(tmp_path):
    (tmp_path / "lenses").write_text("name d_dt\n- (Gpc)\na 2.5\nb 3.5\n")
    table = Columns("test", read_table(tmp_path / "lenses", ("name", "d_dt")))
    np.testing.assert_allclose(table.read_numbers("d_dt"), [2500, 3500])


@pytest.mark.parametrize(
    "preamble",
    ["", "# [z] [value at z] [quantity]\n", "# redshift and value of BAO\n", "# redshift value\n"],
)
@pytest.mark.parametrize(
    "row_format", ["{} {:e} {}", "{}\t{:+.2f}\t{}", "{},{},{}", "{:.1E}; {}D0; {}"]
)
def test_load_bao_accepts_headerless_release(tmp_path, preamble, row_format):
    rows = [(0.4, 10.5, "DM_over_rs"), (0.4, 24.5, "DH_over_rs"), (0.6, 15.5, "DM_over_rs")]
    (tmp_path / "bao").write_text(preamble + "\n".join(row_format.format(*row) for row in rows))
    distances = fl.load_bao(tmp_path / "bao", covariance=np.eye(3) * 1e-6)
    np.testing.assert_allclose(10**distances.mean, [10.5, 15.5], rtol=1e-6)


@pytest.mark.parametrize(
    "header",
    ["Dd[Mpc] Ddt[Mpc]", "Dd (Mpc)  Ddt (Mpc)", "Dd, Ddt", "Samples of Ddt\nDd Ddt", ".npy"],
)
def test_load_lenses_accepts_chain_header(tmp_path, header):
    chain = np.linspace([1000, 3000], [1200, 3400], 101)
    path = tmp_path / "chain.npy"
    np.save(path, chain) if header == ".npy" else np.savetxt(path, chain, header=header)
    columns = {"d_lens": 1, "d_dt": 2} if header == ".npy" else None
    table = fl.load_lenses(path, redshifts=(0.5, 1.5), columns=columns).to_table()
    np.testing.assert_allclose(table[["d_lens", "d_dt"]], [[1100, 3200]], rtol=0.003)


MATRIX = pd.DataFrame([[2.0, 1, 0], [1, 3, 0.5], [0, 0.5, 4]])
LABELLED = MATRIX.set_axis(list("abc")).set_axis(list("abc"), axis=1)


@pytest.mark.parametrize(
    "content",
    [
        MATRIX.to_csv(),
        LABELLED.to_csv(),
        LABELLED.to_string(),
        LABELLED[list("cab")].to_csv(index_label="host"),
        LABELLED.to_csv(header=False),
        "My covariance matrix\n3\n" + MATRIX.to_csv(sep=" ", header=False, index=False),
        "# covariance matrix\n3\n" + "\n".join(map(str, MATRIX.to_numpy().ravel())),
    ],
    ids=range(7),
)
def test_read_matrix_accepts_labels_and_titles(tmp_path, content):
    (tmp_path / "matrix").write_text(content)
    np.testing.assert_array_equal(read_matrix(tmp_path / "matrix", 3), MATRIX)


@pytest.mark.parametrize(
    "content",
    [
        "OBJECT = 'SN'\nEXPTIME = 60\nAIRMASS = 1.5\n4001 2\n4002 3\n4003 4\n",
        "4001 2 good\n4002 3 good\n4003 4 good\n",
        "wave flux sky\n4001 2 1.5\n4002 3 ---\n4003 4\n",
        ",wave,flux\n0,4001,2\n1,4002,3\n2,4003,4\n",
        "wave flux\n4001 2\n4002 3 cosmic\n4003 4\n",
    ],
    ids=range(5),
)
def test_read_spectrum_ignores_cells_that_are_not_needed(tmp_path, content):
    (tmp_path / "spectrum").write_text(content)
    spectrum = fl.read_spectrum(tmp_path / "spectrum")
    assert (list(spectrum.wavelength), list(spectrum.flux)) == ([4001, 4002, 4003], [2, 3, 4])


def test_read_labelled_matrix_requires_the_given_names(tmp_path):
    LABELLED.to_csv(tmp_path / "matrix")
    pd.testing.assert_frame_equal(read_labelled_matrix(tmp_path / "matrix", list("cab")), LABELLED)
    assert read_labelled_matrix(tmp_path / "matrix", list("xyz")) is None


CDS_DESCRIPTION = f"""Title: Invented stars
{"=" * 80}
Byte-by-byte Description of file: stars.txt
{"-" * 80}
   Bytes Format Units   Label     Explanations
{"-" * 80}
   1-  5 F5.3   mag     Hmag      Magnitude
   7- 11 F5.3   mag     Kmag      ? Another magnitude
  13- 14 I2     ---     N         Count
{"-" * 80}
"""


@pytest.mark.parametrize("cell", ["  ---", "  ...", ">9.50", "INDEF"])
@pytest.mark.parametrize("table_format", ["cds", "fits"])
def test_catalogue_cell_affects_only_its_column(tmp_path, table_format, cell):
    path = tmp_path / "stars.txt"
    if table_format == "cds":
        path.write_text(f"{CDS_DESCRIPTION}7.250 1.111  3\n6.120 {cell} --\n")
    else:
        columns = [
            fits.Column("Hmag", "F5.3", "mag", array=[7.25, 6.12]),
            fits.Column("Kmag", "F5.3", "mag", array=[1.111, 2.222]),
            fits.Column("N", "I2", array=[3, 77]),
        ]
        fits.TableHDU.from_columns(columns).writeto(path)
        path.write_bytes(path.read_bytes().replace(b"2.22277", cell.encode() + b"--"))
    table = Columns("test", fl.read_table(path))
    assert list(table.read_numbers("hmag")) == [7.25, 6.12]
    np.testing.assert_array_equal(table.coerce_numbers("kmag"), [1.111, np.nan])
    np.testing.assert_array_equal(table.coerce_numbers("n"), [3, np.nan])
