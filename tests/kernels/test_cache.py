"""After an upgrade the new kernels run, and the old ones are deleted from the cache."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fastladder_kernels
from fastladder_kernels.maths.hp import LOG_DENSITY_AT_ZERO

# The constant is defined in a different file from the kernel, as most are.
PROBE = """
from fastladder_kernels.runtime.compilation import compile_kernel
from fastladder_kernels.maths.hp import LOG_DENSITY_AT_ZERO

@compile_kernel
def get_value():
    return LOG_DENSITY_AT_ZERO
"""
JOB = """
from fastladder_kernels.probe import get_value
print(get_value(), sum(get_value.stats.cache_hits.values()))
"""
# Version 0.1.0 had its modules at the top of the package, under Numba's own cache.
RELEASED = """
import numba

@numba.njit(cache=True)
def get_value():
    return 1.0
"""
USER_CODE = """
import sys
import numba
from fastladder_kernels.runtime.compilation import compile_c_function, compile_inline

def compile_scaled(factor):
    scaled = compile_inline(lambda x: factor * x)
    def wrapper(x):
        return scaled(x)
    return compile_c_function(wrapper, numba.float64(numba.float64), f"times{factor}")

for compiled in [compile_scaled(int(factor)) for factor in sys.argv[1:]]:
    print(compiled.ctypes(1.0), compiled.cache_hits)
"""


class Installation:
    """A copy of the kernels, upgraded as by pip: the source changes and the cache stays."""

    def __init__(self, directory):
        self.directory = directory
        self.package = directory / "fastladder_kernels"
        self.environment = {**os.environ, "PYTHONPATH": str(directory)}
        self.environment.pop("NUMBA_CACHE_DIR", None)
        source = Path(fastladder_kernels.__file__).parent
        shutil.copytree(source, self.package, ignore=shutil.ignore_patterns("__pycache__"))
        (self.package / "probe.py").write_text(PROBE)

    def run(self, script, *arguments):
        command = [sys.executable, "-B", "-c", script, *arguments]
        result = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return [float(word) for word in result.stdout.split()]

    def list_entries(self):
        return set(self.directory.rglob("*.nb[ic]"))


@pytest.fixture
def installation(tmp_path):
    return Installation(tmp_path)


def test_change_in_imported_file_invalidates_cache(installation):
    assert installation.run(JOB) == [LOG_DENSITY_AT_ZERO, 0]
    assert installation.run(JOB) == [LOG_DENSITY_AT_ZERO, 1]
    old_entries = installation.list_entries()
    with (installation.package / "maths" / "hp.py").open("a") as file:
        file.write("LOG_DENSITY_AT_ZERO = 2.0\n")
    assert installation.run(JOB) == [2.0, 0]
    assert (
        len(installation.list_entries()) == len(old_entries)
        and not installation.list_entries() & old_entries
    )


@pytest.mark.parametrize("shared", [False, True], ids=["in-tree", "NUMBA_CACHE_DIR"])
def test_upgrade_deletes_only_entries_of_old_version(installation, shared):
    if shared:
        installation.environment["NUMBA_CACHE_DIR"] = str(installation.directory / "cache")
    (installation.package / "probe.py").write_text(RELEASED)
    (installation.directory / "neighbour.py").write_text(RELEASED)
    assert installation.run("import neighbour; neighbour.get_value()" + JOB) == [1.0, 0]
    released = {entry for entry in installation.list_entries() if entry.name.startswith("probe")}
    other_entries = installation.list_entries() - released
    assert released and other_entries
    (installation.package / "probe.py").write_text(PROBE)
    assert installation.run(JOB) == [LOG_DENSITY_AT_ZERO, 0]
    assert (
        other_entries < installation.list_entries() and not installation.list_entries() & released
    )


def test_process_running_during_upgrade_saves_nothing(installation):
    upgrade = "import fastladder_kernels.cache as c; open(c.__file__, 'a').write('# newer')"
    assert installation.run(upgrade + JOB) == [LOG_DENSITY_AT_ZERO, 0]
    assert not installation.list_entries()


def test_user_function_is_cached_by_fingerprint(installation):
    assert installation.run(USER_CODE, "2") == [2.0, 0]
    assert installation.run(USER_CODE, "3") == [3.0, 0]
    assert installation.run(USER_CODE, "2", "3") == [2.0, 1, 3.0, 1]
