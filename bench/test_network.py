"""The 43 variants of the Local Distance Network, against the collaboration's package."""

import subprocess
import sys

import pytest

from fastladder.datasets.public.h0dn_routes import NetworkFiles
from fastladder.studies.network import fit_gaussian_variants
from reference.network_peer import H0dnRunner
from timing import Runner


@pytest.mark.public_data("h0dn")
def test_all_variants(compare_speed, is_untimed, tmp_path, monkeypatch):
    """Both sides read the files into memory before the timing starts."""
    package = H0dnRunner(tmp_path, monkeypatch)
    names = list(package.variants)[: 3 if is_untimed else None]
    paths = [package.write_settings(name) for name in names]
    files = NetworkFiles()
    package.cache_readers()
    compare_speed(
        "43 variants of H0DN, files read once on both sides",
        Runner(
            "fastladder",
            lambda: fit_gaussian_variants(files, as_published=True),
            lambda table: table["q50"][names],
        ),
        Runner(
            "h0dn",
            lambda: [package.solve(path)[0] for path in paths],
            target=10,
            speedup_source="algebra",
        ),
        unit="table",
        atol=1e-6,
    )


@pytest.mark.public_data("h0dn")
def test_command(compare_speed):
    command = [sys.executable, "-m", "fastladder", "variants", "h0dn"]
    runner = Runner("fastladder", lambda: subprocess.run(command, capture_output=True, check=True))
    compare_speed("`fastladder variants h0dn`, 2 cores", runner, cores=2, limit=3)
