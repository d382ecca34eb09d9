"""Fixtures that the tests and the benchmarks share."""

import os
from pathlib import Path

import pytest

if os.environ.get("FASTLADDER_DATA"):  # tests change the working directory
    os.environ["FASTLADDER_DATA"] = str(Path(os.environ["FASTLADDER_DATA"]).resolve())


def _require_data(*names):
    """Return the data directory. Skip if it is not set, and fail if a data set is missing."""
    if not os.environ.get("FASTLADDER_DATA"):
        pytest.skip(f"needs the public data ({', '.join(names)}): set FASTLADDER_DATA")
    directory = Path(os.environ["FASTLADDER_DATA"])
    for name in names:
        assert (directory / name).is_dir(), f"FASTLADDER_DATA has no directory {name}"
    return directory


def pytest_runtest_setup(item):
    for marker in item.iter_markers("public_data"):
        _require_data(*marker.args)


@pytest.fixture(scope="session")
def example():
    import fastladder as fl

    return fl.load("example")


@pytest.fixture(scope="session")
def r11():
    """As in the hyper-parameter paper's fit 29, but joined by name."""
    import fastladder as fl

    _require_data("r11")
    return fl.load("r11", zero_point_error=0)


@pytest.fixture(scope="session")
def r16():
    """As in the hyper-parameter paper's fit 44."""
    import fastladder as fl

    _require_data("r16")
    return fl.load("r16", reddening=0.47, zero_point_error=0)


@pytest.fixture(scope="session")
def r22():
    import fastladder as fl

    _require_data("r22")
    return fl.load("r22")
