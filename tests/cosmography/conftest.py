import pytest

from fastladder.cosmography import DistanceCurve
from fastladder.datasets.simulated import simulate_cosmography
from reference import cosmography as reference


@pytest.fixture(scope="session")
def simulated():
    return simulate_cosmography(seed=3, supernovae=150, lenses=5)


@pytest.fixture(scope="session")
def curve(simulated):
    """The distance curve by the paper's binned method."""
    diagram = simulated.supernovae.calibrate(h0=(72.0, 1.0), anchor="lcdm")
    return DistanceCurve(diagram, method="binned")


@pytest.fixture(scope="session")
def dense_process(curve):
    diagram = curve.diagram
    return reference.DenseProcess(
        diagram.redshift, diagram.modulus, diagram.covariance, curve.bins.centres
    )
