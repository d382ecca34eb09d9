"""Input over a size limit raises at once, even with little memory; Ctrl-C stops long jobs."""

import select
import signal
import subprocess
import sys
import time

import psutil
import pytest

OVERSIZED_INPUT_SCRIPT = """
import pathlib, resource, sys
import numpy as np, psutil
from astropy.io import fits
from fastladder.tables.matrices import read_covariance
import fastladder as fl

model = fl.Model(fl.load("example"))
fit = model.fit()
fit.simulate(1)
cap = psutil.Process().memory_info().vms + 400_000_000
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))

build_ladder = fl.Ladder.from_matrices

def make_ones(*shape):
    return np.broadcast_to(1.0, shape)

with open(sys.argv[1], "wb") as sparse_file:
    sparse_file.truncate(10**10)
matrix_file = pathlib.Path(sys.argv[1]).with_name("covariance.fits")
header = fits.Header(dict(SIMPLE=True, BITPIX=-64, NAXIS=2, NAXIS1=30_000, NAXIS2=30_000))
with matrix_file.open("wb") as sparse_file:
    sparse_file.write(header.tostring().encode())
    sparse_file.truncate(2880 + 8 * 30_000**2)
for attempt in (
    lambda: build_ladder(make_ones(6_000_000), make_ones(6_000_000, 500), make_ones(6_000_000)),
    lambda: build_ladder(make_ones(100_000), make_ones(100_000, 6000), make_ones(100_000)),
    lambda: build_ladder(make_ones(30_000), make_ones(30_000, 1), make_ones(30_000, 30_000)),
    lambda: read_covariance(matrix_file, 30_000),
    lambda: fl.load(sys.argv[1]),
    lambda: model.fit(draws=10**9),
    lambda: fit.simulate(100_000),
    lambda: fl.null_test(model.variant(selection="shared"), 10**9),
):
    try:
        attempt()
    except fl.InputError as error:
        print(error)
"""

LONG_JOBS = {
    "sampling": "model.fit(2_000_000, threads=1)",
    "null test": "fl.null_test(gaussian, 10**7, threads=1)",
    "one large chunk": "fl.null_test(gaussian, 10**7, threads=1, chunk=10**7)",
    "robust null test": "fl.null_test(model, 10**7, threads=1, progress=progress)",
    "batch": "model.log_posterior(np.broadcast_to(model.laplace.point, (10**8, model.ndim)))",
}
JOB_RUNNER_SCRIPT = """
import sys
import numpy as np
import fastladder as fl

def progress(stage, *_):
    if stage == "Mocks":
        announce()

model = fl.Model(fl.load("example"), robust=True, selection="shared")
gaussian = model.variant(robust=False)
fl.null_test(model, 10), fl.null_test(gaussian, 10), model.log_posterior(model.laplace.point[None])
for job in sys.stdin:
    pending = ["started"]
    announce = lambda: pending and print(pending.pop(), flush=True)
    try:
        if "progress" not in job:
            announce()
        eval(job)
        print("finished", flush=True)
    except KeyboardInterrupt:
        print("interrupted", flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap is Linux's")
def test_oversized_input_raises_under_memory_limit(tmp_path):
    command = [sys.executable, "-c", OVERSIZED_INPUT_SCRIPT, tmp_path / "ladder.toml"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    causes = (
        "rows exceeds",
        "parameters exceeds",
        "matrix of 30,000",
        "30,000 rows exceeds",
        "MB for text",
        "draws must",
        "not fit",
        "mocks must",
    )
    for line, cause in zip(lines, causes, strict=True):
        assert cause in line


@pytest.fixture(scope="module")
def interpreter():
    """One process, with its kernels loaded, that runs each job that it receives."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", JOB_RUNNER_SCRIPT], **pipes) as process:
        yield process
        process.kill()


def get_cpu_time(process):
    times = psutil.Process(process.pid).cpu_times()
    return times.user + times.system


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
@pytest.mark.parametrize("name", LONG_JOBS)
def test_ctrl_c_stops_job_within_two_seconds(interpreter, name):
    """Seconds of the job's own processor time, which other work on the machine does not stretch.

    On one thread that is its wall time on an idle machine, unless it sleeps or hangs.
    """
    print(LONG_JOBS[name], file=interpreter.stdin, flush=True)
    assert interpreter.stdout.readline() == "started\n"
    start_cpu_time = get_cpu_time(interpreter) + 0.4
    while get_cpu_time(interpreter) < start_cpu_time:
        assert not select.select([interpreter.stdout], [], [], 0.02)[0], "the job ended by itself"
    max_cpu_time = get_cpu_time(interpreter) + 2.0
    deadline = time.monotonic() + 60
    interpreter.send_signal(signal.SIGINT)
    while not select.select([interpreter.stdout], [], [], 0.02)[0]:
        if get_cpu_time(interpreter) > max_cpu_time or time.monotonic() > deadline:
            interpreter.kill()
            pytest.fail("The job continued after Ctrl-C.")
    assert interpreter.stdout.readline() == "interrupted\n"
