"""An output directory of mocks resumes across versions, and never mixes two runs."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fastladder as fl
from fastladder.execution import resources

RELEASED = Path(__file__).parents[1] / "datasets" / "released" / "17be54d"
NPY_HEADER_BYTES = 128


@pytest.fixture
def released_directory(tmp_path):
    return shutil.copytree(RELEASED / "null", tmp_path / "null")


@pytest.fixture(scope="module")
def model():
    return fl.Model(fl.load(RELEASED / "tables" / "ladder.toml"), selection="shared")


def update_settings(directory, **entries):
    path = directory / "settings.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def list_chunks(directory):
    return sorted(directory.glob("chunks/*.npy"))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def convert_to_format1(directory):
    """Remove what format 1 lacks: checksums, draws, the result and a null test's third column."""
    path = directory / "settings.json"
    settings = json.loads(path.read_text()) | {"format": 1}
    column_count = 2 if settings.pop("columns", None) else None
    path.write_text(json.dumps(settings))
    for filename in ("draws.npy", "result.json"):
        (directory / filename).unlink(missing_ok=True)
    for chunk in list_chunks(directory):
        np.save(chunk, np.load(chunk)[:, :column_count])


def overwrite_bytes(path, position, content):
    with path.open("r+b") as file:
        file.seek(position)
        file.write(content)


def change_first_value(chunk):
    overwrite_bytes(chunk, NPY_HEADER_BYTES, (np.load(chunk)[0, 0] + 0.01).tobytes())


DAMAGE = {
    "zeroed page": lambda chunk: overwrite_bytes(chunk, 4096, bytes(4096)),
    "zeroed header": lambda chunk: overwrite_bytes(chunk, 0, bytes(4096)),
    "corrupt header": lambda chunk: overwrite_bytes(chunk, 20, b"(('"),
    "one value": change_first_value,
    "truncated file": lambda chunk: os.truncate(chunk, 5000),
    "empty file": lambda chunk: os.truncate(chunk, 0),
    "too few mocks": lambda chunk: np.save(chunk, np.load(chunk)[:-1]),
    "single precision": lambda chunk: np.save(chunk, np.load(chunk).astype("f4")),
}


@pytest.mark.parametrize("damaged_index", [0, 2])
@pytest.mark.parametrize(
    ("format_version", "damage"),
    [(3, damage) for damage in DAMAGE]
    + [(1, damage) for damage in DAMAGE if damage != "one value"],
)
def test_resume_recomputes_only_damaged_chunk(
    model, tmp_path, damage, format_version, damaged_index
):
    expected = fl.null_test(model, 3000, chunk=1000, out=tmp_path).delta_h0
    if format_version == 1:
        convert_to_format1(tmp_path)
    chunks = list_chunks(tmp_path)
    DAMAGE[damage](chunks.pop(damaged_index))
    write_times = [chunk.stat().st_mtime_ns for chunk in chunks]
    assert np.array_equal(fl.null_test(model, 3000, out=tmp_path).delta_h0, expected)
    assert [chunk.stat().st_mtime_ns for chunk in chunks] == write_times
    assert np.array_equal(fl.load_mocks(tmp_path).delta_h0, expected)


def test_resume_recomputes_chunk_copied_under_other_name(model, tmp_path):
    expected = fl.null_test(model, 300, chunk=100, out=tmp_path).delta_h0
    shutil.copy(*list_chunks(tmp_path)[1:])
    assert np.array_equal(fl.null_test(model, 300, out=tmp_path).delta_h0, expected)


def test_resume_rejects_other_statistic_or_series(model, tmp_path):
    def return_zero(y):
        return float(y[0] > 100)

    mocks = fl.Mocks(model)
    expected = fl.mock_statistics(mocks, return_zero, 50, out=tmp_path)
    assert (fl.mock_statistics(mocks, return_zero, 50, out=tmp_path) == expected).all()
    for source, statistic in (mocks, np.mean), (fl.Mocks(model.fit()), return_zero):
        with pytest.raises(fl.InputError, match="other settings"):
            fl.mock_statistics(source, statistic, 50, out=tmp_path)


def test_progress_counts_stored_mocks(model, tmp_path):
    fl.null_test(model, 300, chunk=100, out=tmp_path)
    list_chunks(tmp_path)[-1].unlink()
    reports = []
    fl.null_test(model, 300, out=tmp_path, progress=lambda *report: reports.append(report))
    assert reports == [("Mocks", 300, 300)]


def test_run_resumes_after_full_disk(model, tmp_path, monkeypatch):
    fsync = os.fsync

    def fsync_until_full(descriptor):
        if len(list_chunks(tmp_path)) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", fsync_until_full)
        fl.null_test(model, 1000, threads=1, chunk=100, out=tmp_path)
    assert len(list((tmp_path / "chunks").iterdir())) == 3
    resumed = fl.null_test(model, 1000, out=tmp_path)
    assert np.array_equal(resumed.delta_h0, fl.null_test(model, 1000).delta_h0)


def test_resume_rejects_other_settings_and_data(model, tmp_path):
    fl.null_test(model, 100, out=tmp_path)
    perturbed_y = model.ladder.y.copy()
    perturbed_y[0] += 1e-5
    arguments_by_cause = {
        "seed": (model, 100, 1),
        "mocks": (model, 200),
        "selection": (model.variant(selection="host"), 100),
        "sha256": (model.with_data(perturbed_y), 100),
    }
    for cause, arguments in arguments_by_cause.items():
        with pytest.raises(fl.InputError, match=f"other settings.*{cause}"):
            fl.null_test(*arguments, out=tmp_path)


def test_resume_accepts_data_that_differ_in_last_bit(model, tmp_path):
    expected = fl.null_test(model, 100, out=tmp_path).delta_h0
    rounded = model.with_data(np.nextafter(model.ladder.y, np.inf))
    assert np.array_equal(fl.null_test(rounded, 100, out=tmp_path).delta_h0, expected)


def test_resume_rejects_later_format(model, released_directory):
    update_settings(released_directory, format=4)
    with pytest.raises(fl.InputError, match="format 4: upgrade"):
        fl.null_test(model, 3000, out=released_directory)


def test_robust_run_resumes_under_other_blas_kernel(tmp_path):
    """The chains of the two processes differ, wherever OpenBLAS has these kernels."""
    call = (
        "fl.null_test(fl.Model(fl.simulate_ladder(seed=1, hosts=6, cepheids=300, "
        "shared_fraction=0.2), robust=True, selection='shared'), 400, chunk=100, out=out)"
    )
    script = f"import sys, fastladder as fl; out = sys.argv[1]; {call}"
    environment = {**os.environ, "OPENBLAS_CORETYPE": "Nehalem"}
    subprocess.run([sys.executable, "-c", script, tmp_path], env=environment, check=True)
    expected = fl.load_mocks(tmp_path).values
    list_chunks(tmp_path)[2].unlink()
    eval(call, {"fl": fl, "out": tmp_path})
    resumed = fl.load_mocks(tmp_path).values
    assert np.array_equal(resumed[:200], expected[:200])
    np.testing.assert_allclose(resumed, expected, atol=1e-4)


def test_stored_draws_apply_only_to_same_posterior(model, tmp_path):
    robust = model.variant(robust=True)
    expected = fl.mock_statistics(robust.fit(2000), np.mean, 100, chunk=50, out=tmp_path)
    list_chunks(tmp_path)[1].unlink()
    for other_fit in robust.fit(2000, seed=1), robust.variant(student=4).fit(2000):
        with pytest.raises(fl.InputError, match=r"other settings.*generator\.source"):
            fl.mock_statistics(other_fit, np.mean, 100, out=tmp_path)
    longer_fit = robust.fit(3000)
    assert np.array_equal(fl.mock_statistics(longer_fit, np.mean, 100, out=tmp_path), expected)


def test_load_mocks_requires_finished_run(model, tmp_path):
    with pytest.raises(fl.InputError, match="not a directory of mocks"):
        fl.load_mocks(tmp_path)
    fl.null_test(model, 2000, chunk=1000, out=tmp_path)
    DAMAGE["zeroed page"](list_chunks(tmp_path)[0])
    with pytest.raises(fl.InputError, match=r"unfinished or damaged.*000000000000\.npy"):
        fl.load_mocks(tmp_path)


def test_load_mocks_returns_result_of_test(model, tmp_path):
    test = fl.null_test(model, 100, out=tmp_path)
    assert fl.load_mocks(tmp_path).result["p_value"] == test.p_value


def test_results_too_large_for_memory_raise_at_first_chunk(model, monkeypatch):
    monkeypatch.setattr(resources, "get_available_memory", lambda: 10**9)
    with pytest.raises(fl.InputError, match="does not fit in memory"):
        fl.mock_statistics(fl.Mocks(model), lambda y: y, 10**7, vectorized=True)


def test_format1_run_loads_without_model():
    run = fl.load_mocks(RELEASED / "null")
    assert run.settings["seed"] == 0
    assert run.result["p_value"] == pytest.approx(0.181939, abs=1e-6)
    assert run.delta_h0.std() == pytest.approx(run.result["delta_H0"]["sd"], rel=1e-12)


@pytest.mark.parametrize("retained_indices", [[0, 2], []])
def test_unfinished_format1_run_loads_its_mocks_and_resumes(model, tmp_path, retained_indices):
    expected = fl.null_test(model, 300, chunk=100, out=tmp_path).delta_h0
    convert_to_format1(tmp_path)
    for index, chunk in enumerate(list_chunks(tmp_path)):
        if index not in retained_indices:
            chunk.unlink()
    run = fl.load_mocks(tmp_path)
    assert run.indices.tolist() == [k for k in range(300) if k // 100 in retained_indices]
    assert np.array_equal(run.delta_h0, expected[run.indices])
    assert run.result is None and f"{len(run.indices)} of 300 mocks" in repr(run)
    assert np.array_equal(fl.null_test(model, 300, out=tmp_path).delta_h0, expected)


def test_damaged_format1_run_loads_its_intact_mocks(released_directory):
    expected = fl.load_mocks(released_directory).values
    DAMAGE["zeroed page"](list_chunks(released_directory)[0])
    with pytest.warns(UserWarning, match=r"damaged chunks.*000000000000\.npy"):
        run = fl.load_mocks(released_directory)
    assert len(run.values) == 3000 - 4096 // 16
    assert np.array_equal(run.values, expected[run.indices])


def test_format1_user_statistic_may_be_zero(model, tmp_path):
    def run_statistic():
        return fl.mock_statistics(fl.Mocks(model), lambda y: [y[0], 0], 50, out=tmp_path)

    expected = run_statistic()
    convert_to_format1(tmp_path)
    assert np.array_equal(fl.load_mocks(tmp_path).values, expected)
    assert np.array_equal(run_statistic(), expected)


def test_resume_accepts_settings_from_other_version(model, released_directory):
    settings = json.loads((released_directory / "settings.json").read_text())
    del settings["options"]["period_break"]
    data = settings["data"] | {"options": {"seed": 0}}
    update_settings(released_directory, version="0.0.1", data=data, options=settings["options"])
    (chunk,) = list_chunks(released_directory)
    write_time = chunk.stat().st_mtime_ns
    test = fl.null_test(model, 3000, out=released_directory)
    assert test.p_value == pytest.approx(0.181939, abs=1e-6)
    assert chunk.stat().st_mtime_ns == write_time


def test_resume_rejects_new_prior_without_effect(model, released_directory):
    with pytest.raises(fl.InputError, match=r"options\.priors"):
        fl.null_test(model.variant(priors={"s": fl.Range(-9, 9)}), 3000, out=released_directory)


def test_format1_run_with_changed_value_is_read_only(model, released_directory):
    change_first_value(list_chunks(released_directory)[0])
    expected_files = read_files(released_directory)
    with pytest.raises(fl.InputError, match="format 1 and is read-only"):
        fl.null_test(model, 3000, out=released_directory)
    assert read_files(released_directory) == expected_files


def test_robust_format1_run_is_read_only_unless_its_draws_repeat(model, tmp_path):
    robust = model.variant(robust=True)
    expected = fl.null_test(robust, 400, chunk=200, out=tmp_path).delta_h0
    convert_to_format1(tmp_path)
    first_chunk, second_chunk = list_chunks(tmp_path)
    first_values = np.load(first_chunk)
    second_chunk.replace(first_chunk)  # other mocks of the same distribution, as other draws give
    expected_files = read_files(tmp_path)
    with pytest.raises(fl.InputError, match=r"read-only.*load_mocks"):
        fl.null_test(robust, 400, out=tmp_path)
    assert read_files(tmp_path) == expected_files
    assert np.array_equal(fl.load_mocks(tmp_path).delta_h0, expected[200:])
    np.save(first_chunk, first_values)
    assert np.array_equal(fl.null_test(robust, 400, out=tmp_path).delta_h0, expected)


def test_long_format1_run_is_checked_without_full_regeneration(model, tmp_path, monkeypatch):
    monkeypatch.setattr("fastladder.ladder.format1._MAX_SHORT_RUN_BATCHES", 0)
    batch_sizes = []

    def get_first_row(y):
        batch_sizes.append(len(y))
        return y[:, 0]

    def run_statistic():
        options = {"vectorized": True, "chunk": 1280, "out": tmp_path}
        return fl.mock_statistics(fl.Mocks(model), get_first_row, 12_800, **options)

    expected = run_statistic()
    convert_to_format1(tmp_path)
    list_chunks(tmp_path)[5].unlink()
    batch_sizes.clear()
    assert np.array_equal(run_statistic(), expected)
    assert 1280 < sum(batch_sizes) < 2 * 1280
    DAMAGE["zeroed page"](list_chunks(tmp_path)[4])
    with pytest.raises(fl.InputError, match="read-only"):
        run_statistic()
