"""An output directory has one writer, survives a kill, and shows any damage to its files."""

import errno
import hashlib
import itertools
import json
import multiprocessing
import os
import shutil
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import fastladder as fl
from fastladder import output_directory

RELEASED = Path(__file__).parents[1] / "datasets" / "released"
requires_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@pytest.fixture(scope="module")
def models():
    model = fl.Model(fl.load(RELEASED / "7035790" / "tables"), selection="shared")
    return model, model.variant(selection="host")


@pytest.fixture(scope="module")
def fits(models):
    return [model.fit(100) for model in models]


@pytest.fixture(scope="module")
def saved_directory(fits, tmp_path_factory):
    return fits[0].save(tmp_path_factory.mktemp("fit"))


def start_process(function, *arguments):
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    return process


def get_exit_code(process):
    process.join(60)
    return process.exitcode


def kill_current_process(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def copy_directory(source, destination):
    return shutil.copytree(source, destination, copy_function=shutil.copyfile)


def test_running_test_locks_its_directory(models, fits, tmp_path, monkeypatch):
    monkeypatch.setattr(output_directory, "LOCK_TIMEOUT_SECONDS", 0)
    errors = []

    def start_other_writers(*_):
        with ThreadPoolExecutor(1) as pool:
            errors.append(pool.submit(fl.null_test, models[0], 100, out=tmp_path).exception())
            errors.append(pool.submit(fits[0].save, tmp_path).exception())

    fl.null_test(models[0], 100, out=tmp_path, progress=start_other_writers)
    assert [type(error) for error in errors] == [fl.WriteError] * 2
    assert "locked by another run" in str(errors[0])
    assert {path.name for path in tmp_path.iterdir()} == {"settings.json", "chunks", "result.json"}


@requires_fork
@pytest.mark.parametrize("operation", ["null_test", "save"])
def test_exactly_one_of_two_processes_writes(models, fits, tmp_path, operation):
    expected_shifts = [fl.null_test(model, 400).delta_h0 for model in models]
    barrier = multiprocessing.get_context("fork").Barrier(2)

    def write(index, directory):
        barrier.wait()
        try:
            if operation == "save":
                fits[index].save(directory)
            else:
                fl.null_test(models[index], 400, chunk=100, out=directory)
        except fl.InputError:
            raise SystemExit(2) from None

    for directory in (tmp_path / name for name in "abc"):
        processes = [start_process(write, index, directory) for index in (0, 1)]
        exit_codes = list(map(get_exit_code, processes))
        assert sorted(exit_codes) == [0, 2]
        index = exit_codes.index(0)
        if operation == "save":
            assert fl.load_fit(directory).h0 == fits[index].h0
        else:
            np.testing.assert_allclose(fl.load_mocks(directory).delta_h0, expected_shifts[index])


@requires_fork
def test_killed_run_releases_its_lock(models, tmp_path):
    def run_until_killed():
        fl.null_test(models[0], 400, chunk=100, out=tmp_path, progress=kill_current_process)

    expected = fl.null_test(models[0], 400).delta_h0
    assert get_exit_code(start_process(run_until_killed)) == -signal.SIGKILL
    assert np.array_equal(fl.null_test(models[0], 400, out=tmp_path).delta_h0, expected)
    assert not list(tmp_path.rglob(".*"))


@requires_fork
def test_kill_during_save_leaves_complete_fit_or_reusable_directory(fits, tmp_path):
    def save_until_killed(directory, step_count):
        counter = itertools.count()
        replace = Path.replace

        def replace_or_kill(source, destination):
            if next(counter) == step_count:
                kill_current_process()
            replace(source, destination)
            if next(counter) == step_count:
                kill_current_process()

        Path.replace = replace_or_kill
        fits[0].save(directory)

    file_count = len(list(fits[0].save(tmp_path / "complete").iterdir()))
    for step_count in (0, 1, file_count, 2 * file_count - 2, 2 * file_count - 1):
        directory = tmp_path / str(step_count)
        directory.mkdir()
        (directory / "notes.txt").write_text("the user's file")
        process = start_process(save_until_killed, directory, step_count)
        assert get_exit_code(process) == -signal.SIGKILL
        if step_count == 2 * file_count - 1:
            fl.export(fits[0].model.ladder, directory)  # the next writer keeps a complete fit
            assert fl.load_fit(directory).h0 == fits[0].h0
        else:
            assert fl.load_fit(fits[1].save(directory)).h0 == fits[1].h0
        assert (directory / "notes.txt").exists() and not list(directory.glob(".*"))


def test_save_keeps_existing_file_of_same_name(fits, tmp_path):
    (tmp_path / "summary.csv").write_text("the user's file")
    with pytest.raises(fl.InputError, match=r"summary\.csv already exists"):
        fits[0].save(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["the user's file"]


@pytest.mark.parametrize(
    ("owner", "name", "successful_call_count", "error_number"),
    [
        (os, "fsync", 2, errno.ENOSPC),
        (Path, "replace", 2, errno.ENOSPC),
        (Path, "write_text", 0, errno.EDQUOT),
        (tempfile, "mkdtemp", 0, errno.EROFS),
    ],
)
def test_failed_save_raises_write_error_and_leaves_no_file(
    fits, tmp_path, monkeypatch, owner, name, successful_call_count, error_number
):
    function, counter = getattr(owner, name), itertools.count()

    def call_or_fail(*arguments, **options):
        if next(counter) >= successful_call_count:
            raise OSError(error_number, os.strerror(error_number))
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, call_or_fail)
    with pytest.raises(fl.WriteError, match=os.strerror(error_number)) as raised:
        fits[0].save(tmp_path)
    assert raised.value.errno == error_number and str(tmp_path) in str(raised.value)
    assert not list(tmp_path.iterdir())


def test_unusable_path_raises_write_error(models, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(fl.WriteError, match="Cannot write to"):
        fl.null_test(models[0], 100, out=tmp_path / "file" / "run")
    with pytest.raises(fl.WriteError, match="Cannot write to"):
        fl.export(models[0].ladder, tmp_path / "file")


def test_resumed_command_keeps_fit_in_its_directory(cli, models, fits, tmp_path):
    fl.null_test(models[0], 100, out=tmp_path)
    fits[0].save(tmp_path)
    result = cli("null", RELEASED / "7035790" / "tables", "--mocks", 100, "--out", tmp_path)
    assert "run.json already exists" in result.stderr
    assert fl.load_fit(tmp_path).h0 == fits[0].h0


@pytest.mark.parametrize("filename", ["chunks/000000000200.npy", "result.json", "settings.json"])
def test_file_from_other_run_is_detected(models, tmp_path, filename):
    first_directory, second_directory = tmp_path / "first", tmp_path / "second"
    expected = fl.null_test(models[0], 300, chunk=100, out=first_directory)
    fl.null_test(models[1], 300, chunk=100, out=second_directory)
    shutil.copy(second_directory / filename, first_directory / filename)
    with pytest.raises(fl.InputError, match="damaged"):
        fl.load_mocks(first_directory)
    if filename != "settings.json":
        fl.null_test(models[0], 300, out=first_directory)
        run = fl.load_mocks(first_directory)
        assert np.array_equal(run.delta_h0, expected.delta_h0)
        assert run.result == json.loads(json.dumps(expected.to_dict()))


def test_format2_run_recomputes_chunk_of_other_run(models, tmp_path, monkeypatch):
    monkeypatch.setattr("fastladder.execution.checkpoint.CHECKPOINT_FORMAT", 2)
    expected = fl.null_test(models[0], 300, chunk=100, out=tmp_path / "first").delta_h0
    fl.null_test(models[1], 300, chunk=100, out=tmp_path / "second")
    monkeypatch.undo()
    shutil.copy(tmp_path / "second/chunks/000000000200.npy", tmp_path / "first/chunks")
    write_time = (tmp_path / "first/chunks/000000000100.npy").stat().st_mtime_ns
    assert np.array_equal(fl.null_test(models[0], 300, out=tmp_path / "first").delta_h0, expected)
    assert (tmp_path / "first/chunks/000000000100.npy").stat().st_mtime_ns == write_time


def test_chunk_checksum_follows_documented_format(models, tmp_path):
    fl.null_test(models[0], 100, out=tmp_path)
    settings = json.loads((tmp_path / "settings.json").read_text())
    del settings["version"]
    text = json.dumps(settings, sort_keys=True, separators=(",", ":"))
    prefix = hashlib.sha256(text.encode()).hexdigest() + "000000000000.npy"
    content = (tmp_path / "chunks" / "000000000000.npy").read_bytes()
    assert hashlib.sha256(prefix.encode() + content[:-32]).digest() == content[-32:]


def test_flipped_bit_or_truncation_of_any_file_is_detected(saved_directory, tmp_path):
    directory = copy_directory(saved_directory, tmp_path / "fit")
    generator = np.random.default_rng(0)
    for path in sorted(directory.iterdir()):
        content = path.read_bytes()
        damaged_contents = [content[:-3]]
        for position in generator.integers(len(content), size=60 if path.suffix == ".json" else 3):
            damaged_contents.append(bytearray(content))
            damaged_contents[-1][position] ^= 1
        for damaged_content in damaged_contents:
            path.write_bytes(damaged_content)
            if path.suffix == ".json" and is_same_json(damaged_content, content):
                continue  # a 17th digit that rounds to the same float
            with pytest.raises(fl.InputError):
                fl.load_fit(directory)
        path.write_bytes(content)


def is_same_json(damaged_content, content):
    try:
        return json.loads(damaged_content) == json.loads(content)
    except ValueError:
        return False


@pytest.mark.parametrize(("old", "new"), [('"format": 3', '"format": 2'), ('"folder"', '"golder"')])
def test_damaged_record_does_not_open_as_earlier_format(saved_directory, tmp_path, old, new):
    path = copy_directory(saved_directory, tmp_path / "fit") / "run.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(fl.InputError, match="damaged"):
        fl.load_fit(path.parent)


def test_fit_opens_after_conversion_of_line_ends(fits, saved_directory, tmp_path):
    for path in saved_directory.iterdir():
        (tmp_path / path.name).write_text(path.read_text(), newline="\r\n")
    assert fl.load_fit(tmp_path).h0 == fits[0].h0


@pytest.mark.parametrize(
    "key_path",
    [
        "folder.omitted",
        "folder.family",
        "folder.tables.draws",
        "folder.tables.mode.rows",
        "provenance.seed",
        "method",
        "min_ess",
    ],
)
def test_missing_key_of_format2_fit_is_named(tmp_path, key_path):
    path = copy_directory(RELEASED / "7035790" / "fit", tmp_path / "fit") / "run.json"
    entry = record = json.loads(path.read_text())
    *parent_keys, key = key_path.split(".")
    for parent_key in parent_keys:
        entry = entry[parent_key]
    del entry[key]
    path.write_text(json.dumps(record))
    with pytest.raises(fl.InputError, match=rf"run\.json is damaged.*'{key}' is missing"):
        fl.load_fit(path.parent)


@pytest.mark.parametrize(
    ("filename", "damage", "message"),
    [
        ("mode.csv", lambda text: text[:-9], "last line is truncated"),
        ("draws.csv", lambda text: text[:-9], "last line is truncated"),
        ("summary.csv", lambda text: text.replace("\nH0,7", "\nH0,6"), "the mean of H0"),
    ],
)
def test_damage_to_format2_fit_is_detected(tmp_path, filename, damage, message):
    path = copy_directory(RELEASED / "7035790" / "fit", tmp_path / "fit") / filename
    path.write_text(damage(path.read_text()))
    with pytest.raises(fl.InputError, match=message):
        fl.load_fit(path.parent)
