"""Tables, matrices and spectra share one tokenizer, so they accept and reject the same text."""

import numpy as np
import pytest

import fastladder as fl
from fastladder.tables.columns import Columns
from fastladder.tables.matrices import read_matrix
from fastladder.tables.reader import read_headerless, read_table

HEADER = "wavelength,flux,error\n"
BODY = "4000.5,-1.5,0.25\n4001.5,2e-1,0.5\n4002.5,3,0.75\n"
VALUES = np.array([[4000.5, -1.5, 0.25], [4001.5, 0.2, 0.5], [4002.5, 3, 0.75]])
NAMES = ("wavelength", "flux", "error")


def read_as_table(path):
    table = Columns("test", read_table(path, NAMES))
    return np.column_stack([table.read_numbers(name) for name in NAMES])


def read_as_spectrum(path):
    spectrum = fl.read_spectrum(path)
    return np.column_stack([spectrum.wavelength, spectrum.flux, spectrum.error])


READERS = pytest.mark.parametrize(
    "read", [read_as_table, read_as_spectrum, lambda path: read_matrix(path, 3)]
)
TEXT_FORMATS = {
    "plain": str,
    "spaces after commas": lambda text: text.replace(",", ", "),
    "spaces": lambda text: text.replace(",", "   "),
    "bars": lambda text: text.replace(",", " | "),
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs and decimal commas": lambda text: text.replace(",", "\t").replace(".", ","),
    "BOM and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "title and empty rows": lambda text: "Run 2,,\n\n" + text.replace("\n", "\n,,\n\n"),
    "comments": lambda text: "# 1 2 3\n" + text.replace("\n", "\n# 4 5 6\n"),
    "separators at the ends": lambda text: text.replace("\n", ",\n"),
    "typeset minus": lambda text: text.replace("-1.5", "\N{MINUS SIGN}1.5"),
    "quoted": lambda text: "\n".join('"' + line.replace(",", '","') + '"' for line in text.split()),
}


@pytest.fixture
def write_file(tmp_path):
    def save(text):
        (tmp_path / "data.txt").write_bytes(text.encode())
        return tmp_path / "data.txt"

    return save


@READERS
@pytest.mark.parametrize("text_format", TEXT_FORMATS)
def test_readers_accept_text_format_variants(write_file, read, text_format):
    np.testing.assert_array_equal(
        read(write_file(TEXT_FORMATS[text_format](HEADER + BODY))), VALUES
    )


@READERS
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("2e-1", "oops", "row 3, column .*'oops'"),
        ("0.25", "oops", "row 2, column .*'oops'"),
        ("2e-1", "", "row 3, column"),
        ("2e-1,", "", "row 3: 2 fields"),
    ],
)
def test_readers_report_position_of_invalid_row(write_file, read, old, new, message):
    with pytest.raises(fl.InputError, match=rf"data\.txt, {message}"):
        read(write_file(HEADER + BODY.replace(old, new)))


def test_read_headerless_keeps_line_numbers(write_file):
    table = read_headerless(write_file("# a\n# b\nx 1\n\ny\t2\n"), ("name", "value"))
    assert table["name"].to_dict() == {3: "x", 5: "y"}


def test_read_optional_handles_absent_empty_and_misspelt_columns():
    table = Columns("test", {"Depth": ["20", "n/a", ""], "rolloff": 1.0})
    assert list(table.read_optional("absent", default=2)) == [2, 2, 2]
    assert list(table.read_optional("depth", 14, 30, 0, allow_missing=True)) == [20, 0, 0]
    with pytest.raises(fl.InputError, match="row 1, column 'depth'"):
        table.read_optional("depth")
    with pytest.raises(fl.InputError, match="rename the column 'rolloff' to 'roll_off'"):
        table.read_optional("roll_off")
