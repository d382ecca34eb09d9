"""A small file that expands raises ``InputError`` quickly, even with little memory."""

import gzip
import io
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pytest
from astropy.io import fits

import fastladder as fl
from fastladder.tables import sizes
from fastladder.tables.matrices import read_matrix

READER_SCRIPT = """
import pathlib, resource, sys
import astropy.table, openpyxl, psutil
import fastladder as fl
from fastladder.tables.matrices import read_matrix

readers = {"table": fl.read_table, "spectrum": fl.read_spectrum, "ladder": fl.load}
readers["matrix"] = lambda path: read_matrix(path, 20_000)
cap = psutil.Process().memory_info().vms + 300_000_000
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    try:
        readers[path.name.partition("_")[0]](path)
    except fl.InputError as error:
        print(error)
"""


def repeat_compressed(head, unit, megabytes):
    return gzip.compress(head) + gzip.compress(unit * (10**6 // len(unit))) * megabytes


def make_npy_header(shape, dtype="<f8", write=np.lib.format.write_array_header_1_0):
    write(header := io.BytesIO(), {"descr": dtype, "fortran_order": False, "shape": shape})
    return header.getvalue()


def make_archive(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


def make_workbook(extra_rows):
    workbook = openpyxl.Workbook()
    for row in (["host", "period"], ["a", 10.5], ["b", 20]):
        workbook.active.append(row)
    workbook.save(content := io.BytesIO())
    with zipfile.ZipFile(content) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    end = b"</sheetData>"
    return make_archive({k: member.replace(end, extra_rows + end) for k, member in members.items()})


def make_fits_table_header(row_count):
    header = fits.BinTableHDU.from_columns([fits.Column("period", "D")]).header
    header["NAXIS2"] = row_count
    return (fits.PrimaryHDU().header.tostring() + header.tostring()).encode()


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap is Linux's")
def test_expanding_files_raise_under_memory_limit(tmp_path):
    image_header = fits.Header({"SIMPLE": True, "BITPIX": -64, "NAXIS": 1, "NAXIS1": 10**8})
    version_2_header = make_npy_header((30_000, 30_000), write=np.lib.format.write_array_header_2_0)
    files = {  # by name, the content and the cause
        "table_far.xlsx": (
            make_workbook(b'<row r="1048576"><c r="XFD1048576"><v>1</v></c></row>'),
            "row 1,048,576 and column 16,384",
        ),
        "table_wide.xlsx": (make_workbook(b"<row>" + b"<c/>" * 5_000_000 + b"</row>"), "memory"),
        "table_rows.csv.gz": (repeat_compressed(b"host,period\n", b"a,1\n", 590), "memory"),
        "table_line.csv.gz": (repeat_compressed(b"host,period\n", b"1,", 590), "memory"),
        "table_cell.csv.gz": (repeat_compressed(b"host,period\n", b"a", 590), "memory"),
        "table_rows.fits.gz": (repeat_compressed(make_fits_table_header(10**8), b"\0", 800), "GB"),
        "spectrum_rows.dat.gz": (repeat_compressed(b"", b"1 2\n", 590), "memory"),
        "spectrum_image.fits.gz": (
            repeat_compressed(image_header.tostring().encode(), b"\0", 800),
            "memory",
        ),
        "matrix_list.txt.gz": (repeat_compressed(b"", b"1\n", 590), "memory"),
        "matrix_rows.npy.gz": (repeat_compressed(version_2_header, b"\0", 7200), "30,000 rows"),
        "matrix_strings.npy": (make_npy_header((9,), "|S1000000000"), "memory"),
        "matrix_rows.npz": (make_archive({"C.npy": version_2_header}), "30,000 rows"),
        "ladder_settings.toml": (repeat_compressed(b"", b"#\n", 590), "50 MB"),
    }
    for name, (content, _) in files.items():
        (tmp_path / name).write_bytes(content)
    command = [sys.executable, "-c", READER_SCRIPT, tmp_path]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    for message, name in zip(process.stdout.splitlines(), sorted(files), strict=True):
        assert name in message
        assert files[name][1] in message


def test_fixed_limits_apply_with_any_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(sizes, "has_memory_for", lambda _: True)
    (tmp_path / "rows.gz").write_bytes(repeat_compressed(b"", b"1\n", 590))
    with pytest.raises(fl.InputError, match="limit of 5,100,000 rows"):
        fl.read_table(tmp_path / "rows.gz")
    with pytest.raises(fl.InputError, match="limit of 27,500,000 entries"):
        read_matrix(tmp_path / "rows.gz", 100)


def test_workbook_ignores_distant_empty_cell(tmp_path):
    content = make_workbook(b'<row r="50000"><c r="XFD50000" s="0"/></row>')
    (tmp_path / "stars.xlsx").write_bytes(content)
    assert fl.read_table(tmp_path / "stars.xlsx")["period"].to_dict() == {2: "10.5", 3: "20"}
