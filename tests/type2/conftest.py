from pathlib import Path

import pandas as pd
import pytest

import fastladder as fl


@pytest.fixture(scope="session")
def fixture_path():
    """18 simulated supernovae in the Hubble flow and 12 calibrators, also fitted with Stan."""
    return Path(__file__).with_name("simulated_fixture.csv")


@pytest.fixture
def table(fixture_path):
    return pd.read_csv(fixture_path, comment="#")


@pytest.fixture(scope="session")
def sample(fixture_path):
    return fl.type2.Sample.from_table(pd.read_csv(fixture_path, comment="#"))


@pytest.fixture(scope="session")
def fiducial(sample):
    return fl.type2.Model(sample).fit(draws=40_000)
