"""A spreadsheet's row of totals is not read as data."""

import pytest

import fastladder as fl


def test_summary_row_raises_unless_dropped(tmp_path):
    (tmp_path / "stars").write_text("host,period\na,10.5\nb,20.5\nTotal,31.0\n")
    with pytest.raises(fl.InputError, match="row 4, column 'host': 'Total' is a summary"):
        fl.read_table(tmp_path / "stars")
    assert list(fl.read_table(tmp_path / "stars", drop={"host": "Total"})["host"]) == ["a", "b"]
