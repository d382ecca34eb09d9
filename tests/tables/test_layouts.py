"""Tables, matrices and spectra in astronomers' layouts. No row is dropped silently."""

import gzip
import io
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from astropy.io import fits
from astropy.table import Table
from hypothesis import given, settings
from hypothesis import strategies as st

import fastladder as fl
from fastladder.datasets.settings import read_variants
from fastladder.galaxies import normalise_host_name
from fastladder.tables.columns import Columns
from fastladder.tables.matrices import read_matrix
from fastladder.tables.numbers import normalise_numbers
from fastladder.tables.reader import read_table, write_table

NAMES = ("host", "magnitude", "error")
STARS = pd.DataFrame({"host": ["n1", "n2", "n3"], "magnitude": [12.5, -3.25, 14], "error": 0.125})
CSV = STARS.to_csv(index=False, lineterminator="\n")
HEADER, _, BODY = CSV.partition("\n")


def write_and_read_table(path, content, **options):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    table = Columns("test", read_table(path, NAMES, **options))
    return pd.DataFrame(
        {"host": table.read_text("host")} | {k: table.read_numbers(k) for k in NAMES[1:]}
    )


def make_workbook(**sheets):
    with pd.ExcelWriter(content := io.BytesIO(), engine="openpyxl") as writer:
        for name, table in sheets.items():
            table.to_excel(writer, sheet_name=name, index=False, startrow=2, startcol=1)
    return content.getvalue()


def encode_with_astropy(format):
    Table.from_pandas(STARS).write(content := io.BytesIO(), format=format)
    return content.getvalue()


LAYOUTS = {
    "joined": f"{HEADER}\nn1,12.5,0.125\n\ufeff{HEADER}\nn2,-3.25,0.125\nn3,14,0.125",
    "joined in another order": f"# {HEADER}\nn1,12.5,0.125\n# error,host,magnitude\n.125,n2,-3.25\n"
    f"{HEADER}\nn3,14,.125",
    "units and a rule": f"{HEADER}\n,mag,mag\n----,---,---\n{BODY}",
    "no units": f"{HEADER}\n-,-,\n{BODY}",
    "units among spaces": "host magnitude (mag) error (mag)\n=====\n" + BODY.replace(",", " "),
    "a comment that names the columns": f"{HEADER}\n# host, magnitude, error, in mag, all\n{BODY}",
    "a longer header": f"#{HEADER},bias\n{BODY}".replace(",", " "),
    "remarks after rows": CSV.replace(",", " ").replace("125\n", "125 # good\n"),
    "markdown": "|host|magnitude|error|\n|:--|---|--:|\n|"
    + BODY.replace(",", "|").replace("\n", "|\n|"),
    "a journal's": "Table 1\nHost\tmagnitude\t\n\t(mag)\t\nn1\t12.5 +or- 0.125\t\n"
    "n2\t-3.25(0.125)\t\nn3\t14 ± 0.125\t\nNote. 3 stars.\na Blended.\n",
    "tabular": r"""\begin{table}\caption{A \& B}\begin{tabular}{l@{ }rr}\toprule
        \textbf{Host} & magnitude$^a$ & error \\ & \multicolumn{2}{c}{(mag)} \\ \hline
        n1 & $12.5$\tablenotemark{b} & 0.125 \\ n2 & $-$3.25 & $1.25\times10^{-1}$ \\[2pt]
        % n9 & 1 & 1 \\
        \multicolumn{1}{l}{n3} & \phn14 &
        0.125
        \end{tabular}\end{table}""",
    "workbook": make_workbook(notes=pd.DataFrame({"about": ["stars"]}), stars=STARS),
    "fits": encode_with_astropy("fits"),
    "votable": encode_with_astropy("votable"),
}


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_read_table_accepts_layout(tmp_path, layout, compress):
    content = LAYOUTS[layout]
    content = compress(content if isinstance(content, bytes) else content.encode())
    names = {"error": "magnitude_error"} if layout == "a journal's" else {}
    table = write_and_read_table(
        tmp_path / "stars", content, names=names | {"magnitude": "magnitude"}
    )
    pd.testing.assert_frame_equal(table, STARS, check_dtype=False)


def test_read_table_selects_columns_by_position_without_header(tmp_path):
    table = write_and_read_table(
        tmp_path / "stars", f"My stars\n{BODY}", names={"host": 1, "magnitude": 2, "error": "3"}
    )
    pd.testing.assert_frame_equal(table, STARS, check_dtype=False)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (BODY + CSV, "row 1: this looks like data"),
        (CSV + "host,magnitude,error,name\nn4,1,1,a", "row 5: a second header"),
        (CSV.replace("n1", '"n1').replace("n3", 'n3"'), "row 2: a quotation mark"),
        (CSV.replace(HEADER, "Gal,m,dm"), 'Its columns are: Gal, m, dm. .*host = "its name"'),
        (gzip.compress(CSV.encode())[:-9], "truncated"),
        (make_workbook(one=STARS, other=STARS), "one, other. Choose one with the setting sheet"),
    ],
    ids=range(6),
)
def test_read_table_rejects_ambiguous_content(tmp_path, content, message):
    with pytest.raises(fl.InputError, match=message):
        write_and_read_table(tmp_path / "stars", content)


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (
            ["1.5D+02", "1.5d-1", "+.5", "\N{EN DASH}2", "$-3$", "-0.29}"],
            [150, 0.15, 0.5, -2, -3, -0.29],
        ),
        (
            ["2\N{MULTIPLICATION SIGN}10⁻³", "2 x 10^3", "1\xa0234,5", "1.234,5"],
            [2e-3, 2e3, 1234.5, 1234.5],
        ),
        (["1,234", "999.5", "1,234.5"], [1234, 999.5, 1234.5]),
        (["1,234", "0,5"], [1.234, 0.5]),
    ],
)
def test_normalise_numbers_accepts_notations(cells, numbers):
    assert list(map(float, normalise_numbers(cells, ";"))) == numbers


NON_DATA_LINES = ["HEADER", "# HEADER", "", "-----", "# a remark", "A title", "(mag)"]
IDENTIFIERS = [
    "#1",
    "#27",
    "#A",
    "# 3",
    "a",
    "NA",
    "7",
    "Note",
    "d",
    "(x)",
    "name",
    '"',
    "---",
    "%",
]


@settings(max_examples=400, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from(IDENTIFIERS), min_size=1, max_size=6),
    st.lists(st.tuples(st.integers(0, 7), st.sampled_from(NON_DATA_LINES)), max_size=3),
    st.sampled_from(",;\t| "),
    st.sampled_from(["{}.5", "{}.5D0", "{}.5e0"]),
)
def test_read_table_keeps_or_reports_every_row(
    tmp_path_factory, identifiers, extra_lines, separator, number_format
):
    header = separator.join(["name", *NAMES])
    rows = [[name, "n1", number_format.format(k), "0.1"] for k, name in enumerate(identifiers)]
    lines = [header, *map(separator.join, rows)]
    data = set(lines[1:])
    for index, line in extra_lines:
        lines.insert(index, line.replace("HEADER", header))
    path = tmp_path_factory.getbasetemp() / "property.txt"
    path.write_text("\n".join(lines))
    try:
        table = read_table(path, NAMES)
        magnitudes = Columns("test", table).read_numbers("magnitude")
    except fl.InputError:
        return
    reported = " ".join(table.origin.notes).replace(",", "").split()
    missing = [k for k, line in enumerate(lines, 1) if line in data and k not in table.index]
    assert all(lines[k - 1].startswith("#") and str(k) in reported for k in missing)
    assert len(set(magnitudes)) == len(rows) - len(missing)


def test_read_table_keeps_numbered_ids_and_reports_commented_rows(tmp_path):
    (tmp_path / "a").write_text(f"name,{HEADER}\n#1,n1,1,1\nV2,n1,2,1\n#V3,n1,3,1\n#4,n1,4,1")
    table = read_table(tmp_path / "a", NAMES)
    assert list(table["name"]) == ["#1", "V2", "#4"]
    assert table.origin.notes == ("rows commented out: 4",)


@pytest.mark.parametrize("first", ["4000 ?", "4OOO 1.5", "? 1.5", "4000", "4000.5", "4000 1.5D0"])
def test_read_spectrum_does_not_skip_malformed_first_row(tmp_path, first):
    (tmp_path / "x").write_text(f"{first}\n4001 2\n4002 3\n4003 4\n")
    if "D" in first:
        assert fl.read_spectrum(tmp_path / "x").flux[0] == 1.5
    else:
        with pytest.raises(fl.InputError, match=r"row [12]"):
            fl.read_spectrum(tmp_path / "x")


MATRIX = np.array([[2.0, 1, 0], [1, 3, 0.5], [0, 0.5, 4]]) / 100
UPPER = np.triu_indices(3)
MATRICES = {
    "c.txt": lambda path: np.savetxt(path, MATRIX, header="3", comments=""),
    "c.txt.gz": lambda path: np.savetxt(path, np.r_[3, MATRIX[UPPER]]),
    "c.fits.gz": lambda path: fits.writeto(path, MATRIX),
    "c.npz": lambda path: np.savez(path, nsn=[3], cov=MATRIX[UPPER]),
    "inverse.npz": lambda path: np.savez(path, inv_cov=np.linalg.inv(MATRIX)),
    "c.xlsx": lambda path: pd.DataFrame(MATRIX).to_excel(path, header=False, index=False),
}


@pytest.mark.parametrize("name", MATRICES)
def test_read_matrix_accepts_format(tmp_path, name):
    MATRICES[name](tmp_path / name)
    np.testing.assert_allclose(read_matrix(tmp_path / name, 3), MATRIX, atol=1e-15)


def test_load_reads_text_matrices_and_detects_inverse(small, tmp_path):
    covariance = small.covariance.matrix()
    labelled = small.rows[["kind"]].assign(Data=small.y)
    labelled.to_csv(tmp_path / "y.txt", sep="\t", index=False)
    np.savetxt(tmp_path / "L.txt", small.design.toarray().T)
    np.save(tmp_path / "inverse.npy", np.linalg.inv(covariance))
    (tmp_path / "q.txt").write_text("\n".join(small.names))
    files = 'y = "y.txt"\ndesign = "L.txt"\nparameters = "q.txt"\n{} = "inverse.npy"'
    (tmp_path / "ladder.toml").write_text(files.format("inverse_covariance"))
    h0 = [fl.Model(ladder).fit().h0 for ladder in (small, fl.load(tmp_path))]
    assert [h0[1].mean, h0[1].sd] == pytest.approx([h0[0].mean, h0[0].sd], rel=1e-5)
    (tmp_path / "ladder.toml").write_text(files.format("covariance"))
    with pytest.raises(fl.InputError, match=r"chi2 of .* give it as inverse_covariance"):
        fl.load(tmp_path)


def test_export_keeps_zero_point_error(small, tmp_path):
    directory = fl.export(small, tmp_path / "one").parent
    for path in directory.glob("*.csv"):
        path.write_text(path.read_text().replace("n4258", "lmc"))
    ladder = fl.load(directory, zero_point_error=0.03)
    assert fl.load(fl.export(ladder, tmp_path / "two")).fingerprint == ladder.fingerprint


@pytest.mark.parametrize("name", ["Fe/H", "logOH", "metal", "[O/H]", "12+log(O/H)"])
def test_load_accepts_metallicity_synonym(small, tmp_path, name):
    path = fl.export(small, tmp_path)
    before = fl.load(path).fingerprint
    stars = tmp_path / "cepheids.csv"
    stars.write_text(stars.read_text().replace("metallicity", name))
    assert fl.load(path).fingerprint == before
    path.write_text(path.read_text() + '[columns.cepheids]\nmetallicity = ""\n')
    assert "Z_W" not in fl.load(path).names


def test_normalise_host_name_unifies_aliases():
    assert {normalise_host_name(name) for name in ("M 106", "Messier106", "NGC4258")} == {"n4258"}
    assert normalise_host_name("NGC 5457") == normalise_host_name("M101") == "m101"
    assert normalise_host_name("Mrk 66") != normalise_host_name("M66")
    assert normalise_host_name("Mrk 1337") == normalise_host_name("M1337")


def test_read_spectrum_accepts_sdss_eso_and_iraf_fits(tmp_path):
    flux = np.arange(1.0, 6.0)
    vacuum = 6564.614 * 10 ** (1e-4 * np.arange(5))  # from H-alpha, which is 6562.80 in air
    Table({"flux": flux, "loglam": np.log10(vacuum), "ivar": [4, 4, 0, 4, 4]}).write(
        tmp_path / "sdss.fits"
    )
    sdss = fl.read_spectrum(tmp_path / "sdss.fits")
    assert sdss.wavelength[0] == pytest.approx(6562.80, abs=0.01)
    assert (list(sdss.flux), set(sdss.error)) == ([1, 2, 4, 5], {0.5})

    vectors = {"WAVE": [500 + flux], "FLUX": [flux], "ERR": [flux / 10]}
    Table(vectors, units={"WAVE": "nm"}).write(tmp_path / "eso.fits")
    cards = {"CRVAL1": 5030, "CRPIX1": 3, "CD1_1": 10, "BANDID1": "spectrum - background fit"}
    cards |= {"BANDID2": "background - background fit", "BANDID3": "sigma - background fit"}
    fits.writeto(
        tmp_path / "iraf.fits", np.array([[flux], [flux + 7], [flux / 10]]), fits.Header(cards)
    )
    for name in ("eso.fits", "iraf.fits"):
        spectrum = fl.read_spectrum(tmp_path / name)
        actual = spectrum.wavelength, spectrum.flux, spectrum.error
        np.testing.assert_allclose(actual, [5000 + 10 * flux, flux, flux / 10])


def test_read_spectrum_selects_unnamed_columns_by_position(tmp_path):
    (tmp_path / "x").write_text("4001 2 9 4\n4002 3 9 4\n4003 4 9 4\n")
    with pytest.raises(fl.InputError, match="wavelength = 1"):
        fl.read_spectrum(tmp_path / "x")
    spectrum = fl.read_spectrum(tmp_path / "x", {"wavelength": 1, "flux": 2, "variance": 4})
    assert list(spectrum.error) == [2, 2, 2]


@pytest.mark.parametrize("fill", [{"host": "a"}, {"band": ["V"]}])
def test_fill_rejects_existing_column_or_list(tmp_path, fill):
    (tmp_path / "a").write_text(CSV)
    with pytest.raises(fl.InputError, match="fill"):
        fl.read_table(tmp_path / "a", fill=fill)


def test_load_accepts_routes_without_ladder(tmp_path):
    (tmp_path / "a.csv").write_text("D,error,redshift\n100,1,0.0240\n100,1,0.0242\n")
    settings = '[direct.masers]\ntable = { file = "a.csv", columns = { distance = "D" } }\n'
    (tmp_path / "ladder.toml").write_text(settings)
    assert fl.Model(fl.load(tmp_path)).fit().h0.q50 == pytest.approx(0.0241 * 2998, rel=0.03)
    (tmp_path / "ladder.toml").write_text("intercept = [0.7, 0.1]\n" + settings)
    with pytest.raises(fl.InputError, match="routes, which take no intercept"):
        fl.load(tmp_path)


@pytest.mark.parametrize("row", [2, 3])
def test_read_spectrum_reports_spreadsheet_error_cell(tmp_path, row):
    lines = ["wavelength,flux", "4001,2", "4002,3", "4003,4", "4004,5"]
    lines[row - 1] = "#DIV/0!,1.5"
    (tmp_path / "x").write_text("\n".join(lines))
    with pytest.raises(fl.InputError, match=f"row {row}, column 1: '#DIV/0!'"):
        fl.read_spectrum(tmp_path / "x")


def test_read_spectrum_accepts_text_columns_and_ignores_prose_comment(tmp_path):
    (tmp_path / "x").write_text("wave flux good err\n4001 2 yes 4\n4002 9 no 5\n4003 4 no 6\n")
    assert list(fl.read_spectrum(tmp_path / "x").error) == [4, 5, 6]
    (tmp_path / "x").write_text("# flux against wavelength\n4001 2 4\n4002 3 6\n4003 4 5\n")
    assert list(fl.read_spectrum(tmp_path / "x").wavelength) == [4001, 4002, 4003]
    (tmp_path / "x").write_text("# flux calibrated wavelength\n4001 2 4\n4002 3 6\n4003 4 5\n")
    with pytest.raises(fl.InputError, match="not in order"):
        fl.read_spectrum(tmp_path / "x")


def test_write_table_round_trips_name_with_comment_mark(tmp_path):
    write_table(STARS.assign(host=["n1", "#a", "# b"]), tmp_path / "a")
    assert list(read_table(tmp_path / "a", NAMES)["host"]) == ["n1", "#a", "# b"]


@pytest.mark.parametrize("tabular", [True, False])
def test_export_keeps_host_redshifts(small, tmp_path, tabular):
    ladder = small.with_host_redshifts({"host": ["sim01", "sim02"], "zCMB": [0.004, 0.007]})
    copy = fl.load(fl.export(replace(ladder, tabular=tabular), tmp_path))
    pd.testing.assert_frame_equal(copy.host_redshifts(), ladder.host_redshifts())


def test_read_variants_resolves_covariance_path_relative_to_file(tmp_path):
    (tmp_path / "v.csv").write_text("host,n1,n2\nn1,4,1\nn2,1,9\n")
    (tmp_path / "a.toml").write_text('[[variant]]\nname = "a"\nvelocities.covariance = "v.csv"')
    matrix = read_variants(tmp_path / "a.toml")["a"]["velocities"].covariance
    np.testing.assert_array_equal(matrix, [[4, 1], [1, 9]])
