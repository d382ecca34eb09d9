"""Clusters on loopback, and runs that are killed, give results identical to a local run."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import (
    Executor,
    InterpreterPoolExecutor,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
)
from multiprocessing import get_context
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import fastladder as fl

MPI_SCRIPT = """
import sys
import numpy as np
from mpi4py.futures import MPIPoolExecutor
import fastladder as fl

if __name__ == "__main__":
    with MPIPoolExecutor() as pool:
        model = fl.Model(fl.load(sys.argv[1]), selection="shared")
        np.save(sys.argv[2], fl.null_test(model, 20_000, executor=pool, chunk=500).delta_h0)
"""
USER_SCRIPT = """
def average_first_stars(y):
    return y[:STARS].mean()

STARS = 20
"""


@pytest.fixture(scope="module")
def ladder_path(small, tmp_path_factory):
    return fl.export_ladder(small, tmp_path_factory.mktemp("ladder"))


@pytest.fixture(scope="module")
def model(ladder_path):
    return fl.Model(fl.load(ladder_path), selection="shared")


@pytest.fixture(scope="module")
def expected(model):
    return fl.null_test(model, 20_000, threads=1).delta_h0


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A scheduler and two ``dask worker`` processes. The last tests that use them kill them."""
    distributed = pytest.importorskip("distributed")
    directory = tmp_path_factory.mktemp("dask")
    address_file = str(directory / "scheduler.json")
    loopback_options = [
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
    ]

    def start_dask(*arguments):
        command = [sys.executable, "-m", "dask", *arguments, "--scheduler-file", address_file]
        return subprocess.Popen(
            [*command, *loopback_options], cwd=directory, stderr=subprocess.DEVNULL
        )

    scheduler = start_dask("scheduler", "--port", "0")
    workers = [start_dask("worker", "--nthreads", "1", "--no-nanny") for _ in range(2)]
    try:
        with distributed.Client(scheduler_file=address_file, timeout=120) as client:
            client.wait_for_workers(2, timeout=120)
            yield SimpleNamespace(client=client, scheduler=scheduler, workers=workers)
    finally:
        for process in (*workers, scheduler):
            process.kill()
            process.wait()


class CountingExecutor:
    """An executor that counts the tasks that include the job."""

    def __init__(self, executor):
        self.executor = executor
        self.jobs_sent = 0

    def submit(self, function, token, pickled_job, chunk):
        self.jobs_sent += pickled_job is not None
        return self.executor.submit(function, token, pickled_job, chunk)


def make_kill_callback(process, after):
    """Return a ``progress`` callback that kills ``process`` once ``after`` mocks are done."""
    running = [process]

    def report_progress(stage, done, _total):
        if stage == "Mocks" and done > after and running:
            running.pop().kill()

    return report_progress


def test_dask_receives_job_once_per_worker(cluster, model, expected):
    executor = CountingExecutor(cluster.client.get_executor(pure=False))
    assert (fl.null_test(model, 20_000, executor=executor, chunk=500).delta_h0 == expected).all()
    assert 1 <= executor.jobs_sent <= 4  # of 40 tasks: one may go to a worker that has it already


def test_null_command_runs_robust_refits_on_dask(cluster, cli, ladder_path):
    arguments = "null", ladder_path, "--robust", "--mocks", 500, "--json"
    on_cluster = cli(*arguments, "--scheduler", cluster.client.scheduler.address)
    assert json.loads(on_cluster.stdout) == json.loads(cli(*arguments).stdout)


def test_dask_runs_statistic_from_main_script(cluster, model, monkeypatch):
    script = {"__name__": "__main__"}
    exec(USER_SCRIPT, script)
    statistic = script["average_first_stars"]
    monkeypatch.setattr(sys.modules["__main__"], "average_first_stars", statistic, raising=False)
    mocks = fl.Mocks(model)
    values = fl.mock_statistics(mocks, statistic, 200, executor=cluster.client.get_executor())
    assert (values == fl.mock_statistics(mocks, statistic, 200)).all()


def test_dask_client_is_an_executor(cluster, model, expected):
    assert (fl.null_test(model, 20_000, executor=cluster.client).delta_h0 == expected).all()


def test_dask_runs_statistic_as_this_process_has_it(cluster, model, tmp_path, monkeypatch):
    (tmp_path / "local_statistics.py").write_text(USER_SCRIPT)
    monkeypatch.syspath_prepend(tmp_path)
    module = __import__("local_statistics")
    module.STARS = 5
    mocks = fl.Mocks(model)
    values = fl.mock_statistics(mocks, module.average_first_stars, 20, executor=cluster.client)
    assert values == pytest.approx(mocks.draw(20, 0)[:, :5].mean(axis=1), rel=1e-12)


def test_package_missing_on_workers_raises(cluster, model, tmp_path, monkeypatch):
    directory = tmp_path / "site-packages"
    directory.mkdir()
    (directory / "only_here.py").write_text(USER_SCRIPT)
    monkeypatch.syspath_prepend(directory)
    statistic = __import__("only_here").average_first_stars
    with pytest.raises(fl.InputError, match=r"worker cannot import.*only_here"):
        fl.mock_statistics(fl.Mocks(model), statistic, 10, executor=cluster.client.get_executor())


def test_run_survives_killed_dask_worker(cluster, model, expected):
    execution = {"executor": cluster.client.get_executor(), "chunk": 500}
    test = fl.null_test(
        model, 20_000, progress=make_kill_callback(cluster.workers[0], 2000), **execution
    )
    assert cluster.workers[0].wait(10)
    assert (test.delta_h0 == expected).all()


def test_killed_scheduler_raises_and_run_resumes(cluster, model, expected, tmp_path):
    execution = {"executor": cluster.client.get_executor(), "chunk": 500, "out": tmp_path}
    with pytest.raises(fl.FastladderError, match="scheduler may have stopped"):
        fl.null_test(
            model, 20_000, progress=make_kill_callback(cluster.scheduler, 2000), **execution
        )
    assert 4 < len(list(tmp_path.glob("chunks/*.npy"))) < 40
    assert (fl.null_test(model, 20_000, out=tmp_path).delta_h0 == expected).all()


@pytest.mark.parametrize("executor_class", [ProcessPoolExecutor, ThreadPoolExecutor])
def test_shut_down_executor_raises(model, executor_class):
    pool = executor_class(1)
    pool.shutdown()
    with pytest.raises(fl.FastladderError, match=f"{executor_class.__name__}.*takes no more tasks"):
        fl.null_test(model, 100, executor=pool)


def test_thread_pool_matches_local_run(model, expected):
    with ThreadPoolExecutor(2) as pool:
        assert (fl.null_test(model, 20_000, executor=pool, chunk=500).delta_h0 == expected).all()


@pytest.mark.parametrize(
    ("executor", "message"),
    [
        (InterpreterPoolExecutor(1), "InterpreterPoolExecutor, whose subinterpreters"),
        (ProcessPoolExecutor, "ProcessPoolExecutor, but is the class"),
        (4, "int, which has no method submit"),
        (Executor(), "Executor, which does not implement submit"),
        (SimpleNamespace(submit=lambda *_: 0), "SimpleNamespace, whose submit returns int"),
    ],
)
def test_unusable_executor_is_named(model, executor, message):
    with pytest.raises(fl.InputError, match=message):
        fl.null_test(model, 100, executor=executor)


def test_unpicklable_statistic_raises(model):
    lock = threading.Lock()
    with pytest.raises(fl.InputError, match="cannot be sent to workers"):
        fl.mock_statistics(fl.Mocks(model), lambda _: lock.locked(), 10, executor=Executor())


def test_run_survives_broken_process_pool(model, expected):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        kill = make_kill_callback(psutil.Process(pool.submit(os.getpid).result()), 0)
        with pytest.warns(UserWarning, match="executor broke"):
            test = fl.null_test(model, 20_000, executor=pool, chunk=500, progress=kill)
    assert (test.delta_h0 == expected).all()


@pytest.mark.skipif(not shutil.which("mpiexec"), reason="needs mpiexec")
def test_mpi_matches_local_run(ladder_path, expected, tmp_path):
    pytest.importorskip("mpi4py")
    (tmp_path / "job.py").write_text(MPI_SCRIPT)
    python = [sys.executable, "-m", "mpi4py.futures"]
    command = ["mpiexec", "-n", "3", *python, "job.py", ladder_path, "out.npy"]
    environment = {
        **os.environ,
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "OMPI_MCA_btl": "self,vader",
    }
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=300)
    assert (np.load(tmp_path / "out.npy") == expected).all()


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGKILL"])
def test_interrupted_command_resumes(cli, ladder_path, tmp_path, signal_name):
    arguments = ["null", str(ladder_path), "--robust", "--mocks", "2e4", "--threads", "1", "--json"]
    command = [sys.executable, "-m", "fastladder", *arguments, "--out", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while not (chunks := list(tmp_path.glob("chunks/*.npy"))):
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(getattr(signal, signal_name))
        assert "Traceback" not in process.communicate()[1]
    assert not (tmp_path / "run.json").exists()
    write_time = chunks[0].stat().st_mtime_ns
    assert cli(*arguments, "--out", tmp_path).stdout == cli(*arguments).stdout != ""
    assert chunks[0].stat().st_mtime_ns == write_time
