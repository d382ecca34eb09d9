"""An exported ladder reloads unchanged, in whatever format a spreadsheet has saved it since."""

import csv

import numpy as np
import pandas as pd
import pytest
from astropy.io import fits
from astropy.table import Table

import fastladder as fl
from fastladder.tables.matrices import read_covariance
from reference import ladder as reference


def assert_same_fit(first, second, **options):
    summaries = [
        fl.Model(ladder, **options).fit(1000).summary()[["mean", "sd"]]
        for ladder in (first, second)
    ]
    pd.testing.assert_frame_equal(*summaries, check_like=True, rtol=1e-7)


@pytest.fixture
def directory(small, tmp_path):
    return fl.export_ladder(small, tmp_path).parent


def test_export_round_trip_keeps_fit(small, directory, tmp_path):
    assert_same_fit(small, fl.load(directory), selection="host")
    assert fl.load(directory).truth == small.truth
    dense = reference.replace_covariance(small, reference.perturb_covariance(small, 0.1))
    assert_same_fit(dense, fl.load(fl.export_ladder(dense, tmp_path / "dense")), selection="host")


@pytest.mark.parametrize("name", ["r11", "r16", "r22"])
def test_public_ladders_round_trip(request, tmp_path, name):
    ladder = request.getfixturevalue(name)
    copy = fl.load(fl.export_ladder(ladder, tmp_path))
    assert (copy.scatter, copy.priors) == (ladder.scatter, ladder.priors)
    assert (copy.parameters, copy.magnitude_system) == (ladder.parameters, ladder.magnitude_system)
    if name == "r22":
        pd.testing.assert_frame_equal(copy.parallaxes, ladder.parallaxes, check_dtype=False)
    assert_same_fit(ladder, copy, scatter=0, selection="host", distance_prior="volume")


@pytest.mark.public_data("h0dn")
def test_multi_anchor_distances_are_merged_again_after_round_trip(tmp_path):
    ladder = fl.load("h0dn")
    copy = fl.load(fl.export_ladder(ladder, tmp_path))
    cut = {"drop_anchors": ["n4258"]}
    np.testing.assert_allclose(copy.select(**cut).y, ladder.select(**cut).y, atol=1e-12)


def test_export_never_overwrites(small, directory):
    (directory / "cepheids.csv").write_text("mine")
    with pytest.raises(fl.InputError, match="already exists"):
        fl.export_ladder(small, directory)
    assert (directory / "cepheids.csv").read_text() == "mine"


TEXT_FORMATS = {
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces and comments": lambda text: "# host list\n# " + text.replace(",", "   ") + "# end\n",
    "BOM and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "title and empty rows": lambda text: "My Cepheids,,\n\n" + text.replace("\n", "\n,,,\n\n"),
    "capitals and units": lambda text: text.upper().replace("PERIOD", " Period (days)"),
    "quoted": lambda text: "\n".join('"' + line.replace(",", '","') + '"' for line in text.split()),
    "NGC spelt out": lambda text: text.replace("n4258", "NGC 4258"),
}


@pytest.mark.parametrize("text_format", TEXT_FORMATS)
def test_load_accepts_text_format_variants(small, directory, text_format):
    path = directory / "cepheids.csv"
    path.write_bytes(TEXT_FORMATS[text_format](path.read_text()).encode())
    assert_same_fit(small, fl.load(directory))


@pytest.mark.parametrize("form", ["fits", "ecsv", "mrt", "csv", "cds"])
def test_load_accepts_astropy_formats_with_column_map(small, directory, form):
    table, path = (
        Table.read(directory / "cepheids.csv"),
        directory / f"stars.{form.replace('cds', 'dat')}",
    )
    table.rename_columns(["host", "period"], ["Field", "Per"])
    table.write(path, format=f"ascii.{form.replace('cds', 'mrt')}".replace("ascii.fits", "fits"))
    if form == "cds":  # the column description is in a separate ReadMe
        lines = path.read_text().replace("table.dat", path.name).splitlines(keepends=True)
        (directory / "ReadMe").write_text("".join(lines[: -len(table)]))
        path.write_text("".join(lines[-len(table) :]))
    settings = directory / "ladder.toml"
    names = '[columns.cepheids]\nhost = "Field"\nperiod = "Per"\n'
    settings.write_text(settings.read_text().replace("cepheids.csv", path.name) + names)
    assert_same_fit(small, fl.load(settings))


@pytest.mark.parametrize("host", ["1015", "NA", "nan", "=1+1", "1e3"])
def test_host_names_round_trip_as_text(directory, tmp_path, host):
    for path in directory.glob("*.csv"):
        path.write_text(path.read_text().replace("sim01", host))
    ladder = fl.load(directory)
    assert ladder.names[0] == f"mu_{host.lower()}"
    exported_path = fl.export_ladder(ladder, tmp_path / "again")
    assert fl.load(exported_path).names == ladder.names
    with (exported_path.parent / "supernovae.csv").open() as file:
        assert not any(cell.startswith("=") for row in csv.reader(file) for cell in row)


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        (
            "supernovae.csv",
            "0.12,sim02",
            "oops,sim02",
            "supernovae.csv, row 3, column 'error': 'oops'",
        ),
        ("supernovae.csv", "0.12,sim02", "0,12,sim02", "supernovae.csv, row 3: 5 fields"),
        ("cepheids.csv", "name\nsim01,", "name\nsim1,", "row 2, column 'host'.*is it sim01"),
        ("supernovae.csv", "\nsim02,", "\n#N/A,", "row 3, column 'host'"),
        ("anchors.csv", "modulus", "distance", "anchors.csv needs one column 'modulus'"),
        ("ladder.toml", "intercept", "intercepts", "Did you mean 'intercept'"),
        ("ladder.toml", '"anchors.csv"', "anchors.csv", "not valid TOML"),
    ],
)
def test_load_error_names_file_row_and_column(directory, file, old, new, message):
    (directory / file).write_text((directory / file).read_text().replace(old, new))
    with pytest.raises(fl.InputError, match=message):
        fl.load(directory)


WRITERS = {
    "c.fits": fits.writeto,
    "c.npy": np.save,
    "c.npz": lambda path, matrix: np.savez(path, d=np.ones(5), F=np.full((5, 1), 0.5)),
    "c.csv": lambda path, matrix: np.savetxt(path, matrix, delimiter=","),
    "c.txt": lambda path, matrix: path.write_text(
        "Run 2, mag^2\n\n"
        + "\n".join(";".join(f'"{x}"' for x in row) for row in matrix).replace(".", ",")
    ),
    "c.cov": lambda path, matrix: np.savetxt(path, np.r_[5, matrix.ravel()]),
}


@pytest.mark.parametrize("name", WRITERS)
def test_read_covariance_accepts_format_and_rejects_wrong_size(tmp_path, name):
    matrix, path = np.eye(5) + 0.25, tmp_path / name
    WRITERS[name](path, matrix)
    np.testing.assert_allclose(read_covariance(path, 5).matrix(), matrix)
    with pytest.raises(fl.InputError, match=name):
        read_covariance(path, 6)
