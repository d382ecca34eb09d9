"""Supernovae against time-delay lenses and BAO, assuming flat space and no cosmological model.

>>> import fastladder as fl
>>> curve = fl.cosmography.DistanceCurve(fl.load_supernovae("example").calibrate())
>>> result = fl.cosmography.analyse(curve, fl.load_lenses("example"), fl.load_bao("example"))
"""

from fastladder.cosmography.agreement import (
    Agreement,
    ChiSquare,
    MockTests,
    SoundHorizon,
    mock_tests,
)
from fastladder.cosmography.analysis import (
    BIASES,
    Analysis,
    Forecast,
    PolynomialFit,
    analyse,
    bias_table,
    forecast_bias,
)
from fastladder.cosmography.curve import AnchorError, DistanceCurve, PredictedDistances
from fastladder.cosmography.distances import Cosmology, Distances, bao_distances
from fastladder.cosmography.hubble_diagram import HubbleDiagram
from fastladder.cosmography.lcdm import BestFit, FlatLCDM
from fastladder.cosmography.lenses import Lenses, log_normal
from fastladder.cosmography.processes import bin_centres
from fastladder.cosmography.supernovae import Supernovae

__all__ = [
    "BIASES",
    "Agreement",
    "Analysis",
    "AnchorError",
    "BestFit",
    "ChiSquare",
    "Cosmology",
    "DistanceCurve",
    "Distances",
    "FlatLCDM",
    "Forecast",
    "HubbleDiagram",
    "Lenses",
    "MockTests",
    "PolynomialFit",
    "PredictedDistances",
    "SoundHorizon",
    "Supernovae",
    "analyse",
    "bao_distances",
    "bias_table",
    "bin_centres",
    "forecast_bias",
    "log_normal",
    "mock_tests",
]
