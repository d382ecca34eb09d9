"""Gaussian processes of one coordinate.

``GaussianProcess`` holds one covariance function. ``HyperparameterGrid`` holds many, and draws
curves with the hyperparameters marginalised.
"""

from fastladder.gp.grid import HyperparameterGrid
from fastladder.gp.kernel import Kernel
from fastladder.gp.process import GaussianProcess, Prediction

__all__ = ["GaussianProcess", "HyperparameterGrid", "Kernel", "Prediction"]
