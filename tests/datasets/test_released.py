"""Files of earlier releases open completely. Expected values are from released/README.md."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fastladder as fl

FORMAT_1 = Path(__file__).parent / "released" / "17be54d"
FORMAT_2 = FORMAT_1.with_name("7035790")
# By directory: the command, its options, and the key and value of its p-value.
FORMAT_2_RUNS = {
    "null": ("null", ["--mocks", 3000], "p_value", 0.1819),
    "null_robust": ("null", ["--robust", "--mocks", 1000], "p_value", 0.0659),
    "scan": ("scan", ["--grid", "8:50:10", "--mocks", 2000], "global_p_value", 0.9825),
}


def read_record(directory, filename="run.json"):
    return json.loads((directory / filename).read_text())


def iterate_key_paths(entry, parent_keys=()):
    """Yield the path of keys to every entry of nested dictionaries."""
    for key, value in entry.items() if isinstance(entry, dict) else ():
        yield (*parent_keys, key)
        yield from iterate_key_paths(value, (*parent_keys, key))


def split_into_two_chunks(directory):
    """Rewrite a format-2 run's only chunk as two, as docs/clusters.md specifies them."""
    values = np.load(directory / "chunks" / "000000000000.npy")
    chunk_size = len(values) // 2
    settings = read_record(directory, "settings.json") | {"chunk": chunk_size}
    (directory / "settings.json").write_text(json.dumps(settings))
    for start in (0, chunk_size):
        path = directory / "chunks" / f"{start:012}.npy"
        np.save(path, values[start : start + chunk_size])
        content = path.read_bytes()
        path.write_bytes(content + hashlib.sha256(path.name.encode() + content).digest())


@pytest.mark.parametrize(
    "directory", [FORMAT_1 / "tables", FORMAT_1 / "matrices", FORMAT_2 / "tables"]
)
def test_exported_ladder_gives_released_h0(directory):
    ladder = fl.load(directory)
    assert fl.Model(ladder).fit().h0.q50 == pytest.approx(73.770408, abs=1e-6)
    assert ladder.parameters == fl.load(FORMAT_1 / "tables").parameters


def test_exported_hubble_flow_gives_released_mode():
    model = fl.Model(fl.load(FORMAT_2 / "matrices"), expansion="lcdm")
    log_h0 = model.laplace.point[model.names.index("5logH0")]
    assert 10 ** (log_h0 / 5) == pytest.approx(75.7715, abs=1e-4)


def test_type2_table_loads_unchanged():
    path = FORMAT_1 / "type2" / "table.csv"
    sample = fl.load_type2(path)
    assert (len(sample), sample.calibrator.sum(), sample.simulated) == (30, 12, True)
    expected = pd.read_csv(path).select_dtypes(float).dropna(axis=1, how="all")
    pd.testing.assert_frame_equal(sample.table[expected.columns], expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("directory", "expected_h0"),
    [
        (FORMAT_1 / "fit", (74.060, 5.308)),
        (FORMAT_2 / "fit", (72.00, 5.33)),
        (FORMAT_2 / "type2_fit", (74.36, 2.42)),
    ],
)
def test_saved_fit_loads_every_table(directory, expected_h0):
    fit = fl.load_fit(directory)
    assert (fit.h0.mean, fit.h0.sd) == pytest.approx(expected_h0, abs=5e-3)
    for path in directory.glob("*.csv"):
        assert len(fit.table(path.stem)) == len(pd.read_csv(path))


@pytest.mark.parametrize("name", FORMAT_2_RUNS)
def test_format2_run_loads_every_mock(name):
    _, options, key, p_value = FORMAT_2_RUNS[name]
    run = fl.load_mocks(FORMAT_2 / name)
    assert run.result[key] == pytest.approx(p_value, abs=5e-5)
    assert len(run.values) == options[-1]
    if name != "scan":
        expected = pd.read_csv(FORMAT_2 / name / "delta_H0.csv")["delta_H0"]
        np.testing.assert_allclose(run.delta_h0, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("missing", ["only chunk", "one of two chunks"])
@pytest.mark.parametrize("name", FORMAT_2_RUNS)
def test_format2_run_resumes_with_missing_chunk(cli, tmp_path, name, missing):
    command, options, key, p_value = FORMAT_2_RUNS[name]
    directory = shutil.copytree(FORMAT_2 / name, tmp_path / name)
    if missing == "one of two chunks":
        split_into_two_chunks(directory)
    *retained_paths, missing_path = sorted(directory.glob("chunks/*.npy"))
    missing_path.unlink()
    write_times = [path.stat().st_mtime_ns for path in retained_paths]

    result = cli(command, FORMAT_2 / "tables", *options, "--out", directory, "--json")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)[key] == pytest.approx(p_value, abs=5e-5)
    assert [path.stat().st_mtime_ns for path in retained_paths] == write_times
    actual, expected = fl.load_mocks(directory).values, fl.load_mocks(FORMAT_2 / name).values
    # Rounding moves the point at which a robust refit stops.
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 if "robust" in name else 1e-8)
    expected_keys = set(iterate_key_paths(read_record(FORMAT_2 / name)))
    assert expected_keys <= set(iterate_key_paths(read_record(directory)))


def test_format1_run_resumes_from_its_chunks(cli, tmp_path):
    directory = shutil.copytree(FORMAT_1 / "null", tmp_path / "null")
    chunk_path = directory / "chunks" / "000000000000.npy"
    write_time = chunk_path.stat().st_mtime_ns
    result = cli("null", FORMAT_1 / "tables", "--mocks", 3000, "--out", directory, "--json")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["p_value"] == pytest.approx(0.181939, abs=1e-6)
    assert chunk_path.stat().st_mtime_ns == write_time
    # Each row is a difference of two exponentials near 80, whose last bit (1.4e-14) depends on the
    # processor's instruction set.
    actual, expected = (
        np.loadtxt(path / "delta_H0.csv", str, delimiter=",")
        for path in (directory, FORMAT_1 / "null")
    )
    np.testing.assert_array_equal(actual[0], expected[0])
    np.testing.assert_allclose(
        actual[1:].astype(float), expected[1:].astype(float), rtol=0, atol=8 * np.spacing(80.0)
    )
    expected_keys = set(iterate_key_paths(read_record(FORMAT_1 / "null")))
    assert expected_keys <= set(iterate_key_paths(read_record(directory)))


def test_seed_reproduces_released_mocks():
    model = fl.Model(fl.load(FORMAT_1 / "tables"), selection="shared")
    expected = pd.read_csv(FORMAT_1 / "null" / "delta_H0.csv")["delta_H0"]
    np.testing.assert_allclose(fl.null_test(model, mocks=3000).delta_h0, expected, atol=1e-8)


def test_new_fit_directory_has_all_format1_content(cli, tmp_path):
    result = cli("fit", FORMAT_1 / "tables", "--robust", "--draws", 2000, "--out", tmp_path)
    assert result.returncode == 0, result.stderr
    old, new = read_record(FORMAT_1 / "fit"), read_record(tmp_path)
    assert set(iterate_key_paths(old)) <= set(iterate_key_paths(new))
    assert new["provenance"]["data"].pop("columns")
    assert new["provenance"]["data"] == old["provenance"]["data"]
    for path in (FORMAT_1 / "fit").glob("*.csv"):
        assert set(pd.read_csv(path)) <= set(pd.read_csv(tmp_path / path.name))
    # Another processor may draw other samples, so allow four errors of two runs' difference.
    error = 5.308 * np.sqrt(2 / old["H0"]["ess"])
    assert new["H0"]["mean"] == pytest.approx(74.060, abs=4 * error)
    assert new["H0"]["sd"] == pytest.approx(5.308, abs=4 * error)
