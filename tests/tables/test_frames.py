"""Input and result tables keep their origin through ordinary pandas operations."""

import pickle

import pandas as pd
import pytest

import fastladder as fl
from fastladder.provenance import Source
from fastladder.tables.column_log import ColumnLog
from fastladder.tables.columns import Columns
from fastladder.tables.frames import ResultTable, get_source
from fastladder.tables.reader import read_table

SIMULATED = Source("example", simulated=True)
OPERATIONS = {
    "slice": lambda table: table.iloc[1:],
    "assign": lambda table: table.assign(extra=1.0),
    "sort": lambda table: table.sort_index(ascending=False).copy(),
    "concat": lambda table: pd.concat([table.iloc[:1], table.iloc[1:]]),
    "pickle": lambda table: pickle.loads(pickle.dumps(table)),
}


@pytest.fixture
def result():
    return ResultTable.from_source(pd.DataFrame({"H0": [73.0, 72.0], "source": "a"}), SIMULATED)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "stars.csv"
    path.write_text("host,mag,remark\nlmc,12.1,a\nlmc,oops,b\n")
    return path


@pytest.mark.parametrize("operation", [*OPERATIONS.values(), lambda table: table["H0"]])
def test_result_table_keeps_source(result, operation):
    changed = operation(result)
    assert get_source(changed) == SIMULATED
    assert "Data: simulated" in fl.latex_table(changed)


def test_result_table_source_is_distinct_from_column(result):
    assert result["source"].tolist() == ["a", "a"]
    assert get_source(pd.DataFrame(result)) == Source()


def test_concat_of_different_sources_has_no_source(result):
    other = ResultTable.from_source(result, Source("r22"))
    assert get_source(pd.concat([other, result])) == Source()


def test_result_table_round_trips_run_record(result):
    record = {"data": {"name": "r22", "blinded": True}, "options": {"robust": True}}
    assert ResultTable.from_run_record(result, record).iloc[:1].to_run_record() == record


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_error_names_file_row_and_heading(path, operation):
    table = operation(fl.read_table(path, columns={"magnitude": "mag"}))
    assert isinstance(table, pd.DataFrame)
    assert not table.attrs
    with pytest.raises(fl.InputError, match=r"stars\.csv, row 3, column 'mag': 'oops'"):
        Columns("cepheids", table).read_numbers("magnitude")


def test_column_log_records_only_tables_read_with_it(path):
    column_log = ColumnLog()
    Columns("cepheids", read_table(path, ["host"], column_log=column_log).iloc[:1]).read_numbers(
        "mag"
    )
    Columns("cepheids", read_table(path, ["host"])).read_hosts()
    assert column_log.get_entries() == [
        {"table": "stars.csv", "used": ["mag"], "passed_over": ["host", "remark"], "notes": []}
    ]
