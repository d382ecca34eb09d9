"""Commands in new processes: their time with a cold and a warm cache, and their memory."""

import os
import subprocess
import sys
import time

import pytest

from timing import Runner, restrict_cores

PRINT_PEAK_MEMORY = (
    "\nprint(next(line for line in open('/proc/self/status') if 'VmHWM' in line).split()[1])"
)
COMMANDS = {  # and their limits in seconds
    "--help": 0.3,
    "fit r16 --robust": 3,
    "fit": None,
    "fit --robust --selection shared": None,
    "null --mocks 1e6": 5,
    "check": None,
    "variants": None,
    "influence": None,
}


def run_python(*arguments, **environment):
    command, environment = [sys.executable, *arguments], {**os.environ, **environment}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)


@pytest.mark.public_data("r16")
@pytest.mark.parametrize("command", COMMANDS)
def test_warm(compare_speed, is_untimed, command):
    arguments = command.split() + ["--help"] * (is_untimed and command != "fit r16 --robust")
    runner = Runner("fastladder", lambda: run_python("-m", "fastladder", *arguments))
    compare_speed(f"`fastladder {command}`, 2 cores", runner, cores=2, limit=COMMANDS[command])


@pytest.mark.parametrize("command", ["fit", "fit --robust", "null --robust --mocks 100"])
def test_compilation(measure, is_untimed, tmp_path, command):
    if is_untimed and command != "fit":
        pytest.skip("one compilation shows that this works")
    times, notices = [], []
    with restrict_cores(2):
        for _ in range(2):
            start_time = time.perf_counter()
            result = run_python("-m", "fastladder", *command.split(), NUMBA_CACHE_DIR=str(tmp_path))
            times.append(time.perf_counter() - start_time)
            notices.append(result.stderr.count("Compiling"))
    assert notices == [1, 0]
    measure(f"Compiling for `fastladder {command}`", times[0] - times[1], "s", 30)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize(
    ("job", "code", "limit"),
    [
        (
            "10⁶ Cepheids in 1000 hosts, simulated and evaluated",
            "model = fl.Model(fl.simulate_ladder(cepheids=size, hosts=1000), robust=True)\n"
            "point = model.initial_estimate.point\n"
            "assert model.log_posterior_and_gradient(point)[0] > -1e9",
            1000,
        ),
        (
            "10⁶ Gaussian null mocks",
            "fl.null_test(fl.Model(fl.load(), selection='shared'), size)",
            500,
        ),
    ],
)
def test_peak_memory(measure, is_untimed, job, code, limit):
    size = 10**4 if is_untimed else 10**6
    script = f"import fastladder as fl\nsize = {size}\n{code}{PRINT_PEAK_MEMORY}"
    if not is_untimed:
        run_python("-c", script)  # compiling takes memory of its own
    measure(f"Peak memory: {job}", int(run_python("-c", script).stdout) / 1000, "MB", limit)
