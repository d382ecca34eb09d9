import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fastladder as fl

collect_ignore = ["heavy"]  # .ci/samplers installs their dependencies and runs them


@pytest.fixture(scope="session")
def tiny():
    """A simulated ladder of nine parameters, for samplers that are slow in high dimensions."""
    return fl.simulate_ladder(seed=2, hosts=2, cepheids=120, outliers=0.03)


@pytest.fixture(scope="session")
def gaussian(tiny):
    """A closed-form model with priors of every kind, about 12 sd wide on each side."""
    summary = fl.Model(tiny).fit().summary().drop("H0")
    priors = {
        name: fl.Range(row["mean"] - 11 * row["sd"], row["mean"] + 13 * row["sd"])
        for name, row in summary.iterrows()
    }
    return fl.Model(tiny, h0_prior="linear", priors=priors | {"Z_W": fl.Normal(0.0, 0.25)})


@pytest.fixture(scope="session")
def robust(tiny):
    return fl.Model(tiny, robust="cepheids", priors={"Z_W": fl.Normal(0.0, 0.25)})


@pytest.fixture(scope="session")
def complex_model(small):
    """A model with every kind of term and prior, and a mode on a bound."""
    return fl.Model(
        small, robust=True, selection="hierarchical", distance_prior="volume", scatter="free"
    )


@pytest.fixture(scope="session")
def assert_agrees():
    """A function that asserts that draws of effective size ``ess`` match the model's fit."""

    def check(model, theta, ess):
        theta = np.reshape(theta, (-1, model.ndim))
        expected = model.fit(20_000).summary().loc[list(model.names)]
        error = 4.5 * np.sqrt(1 / ess + 1 / expected.get("ess", np.inf))
        np.testing.assert_array_less(abs(theta.mean(0) - expected["mean"]), error * expected["sd"])
        np.testing.assert_array_less(abs(theta.std(0) - expected["sd"]), error * expected["sd"])

    return check


@pytest.fixture(scope="session")
def run_python():
    """A function that runs a script in a new process and returns its output."""

    def run(script, *arguments, **options):
        command = [sys.executable, "-c", script, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


@pytest.fixture(scope="session")
def documented():
    """A function that returns the manual's example in a language, such as "yaml"."""
    page = (Path(__file__).parents[2] / "docs" / "samplers.md").read_text(encoding="utf-8")
    return lambda language: re.search(f"```{language}\n(.*?)```", page, re.DOTALL)[1]
