"""Empty caches and read-only directories, as on a cluster."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import fastladder as fl
import fastladder_data
import fastladder_kernels

JOB = """
import numpy as np
import fastladder as fl

model = fl.Model(fl.simulate_ladder(hosts=2, cepheids=40))
print(model.log_posterior(model.prior_transform(np.full(model.ndim, 0.4))), fl.__file__)
"""
WARMUP = """
from fastladder.cli.maintenance import compile_all_kernels

try:
    compile_all_kernels()
except fl.FastladderError as error:
    print(error)
"""


@pytest.fixture(scope="module")
def expected(run_python):
    return run_python(JOB).split()[0]


def test_four_processes_fill_one_empty_cache(run_python, expected, tmp_path):
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda _: run_python(JOB, env=environment), range(4)))
    assert {output.split()[0] for output in outputs} == {expected}
    later = run_python(JOB, env={**environment, "NUMBA_DEBUG_CACHE": "1"})
    assert expected in later and "data loaded" in later and "data saved" not in later


def test_model_runs_with_read_only_install_and_home(run_python, expected, tmp_path):
    for package in (fl, fastladder_kernels, fastladder_data):
        source, ignore = Path(package.__file__).parent, shutil.ignore_patterns("__pycache__")
        shutil.copytree(source, tmp_path / source.name, ignore=ignore)
    # Permissions do not stop root, so a file blocks every possible cache directory.
    directories = [tmp_path, *(path for path in tmp_path.rglob("*") if path.is_dir())]
    for blocked in (tmp_path / "home", *(directory / "__pycache__" for directory in directories)):
        blocked.touch()
    for directory in directories:
        directory.chmod(0o555)
    original_paths = set(tmp_path.rglob("*"))
    environment = {**os.environ, "HOME": str(tmp_path / "home"), "PYTHONPATH": str(tmp_path)}
    for name in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME"):
        environment.pop(name, None)
    output = run_python(JOB + WARMUP, env=environment, cwd=tmp_path)
    value, location = output.split()[:2]
    assert "Set NUMBA_CACHE_DIR" in output
    assert value == expected and Path(location).is_relative_to(tmp_path)
    assert set(tmp_path.rglob("*")) == original_paths
