"""Type II-P supernovae as standardised candles: from spectra and light curves to H0."""

from fastladder.options.type2 import Options
from fastladder.type2.bootstrap import Bootstrap, bootstrap
from fastladder.type2.comparisons import compare_samples, compare_with
from fastladder.type2.model import CandleFit, Model
from fastladder.type2.parameters import CLASSICAL
from fastladder.type2.reduction.interpolation import Explosion, Interpolation, interpolate
from fastladder.type2.reduction.lines import LineFit, fit_line
from fastladder.type2.reduction.measurement import Measurements, PhaseScan, measure, phase_scan
from fastladder.type2.reduction.simulation import simulate_observations
from fastladder.type2.reduction.spectrum import Passband, Spectrum
from fastladder.type2.reduction.supernova import Epoch, Supernova
from fastladder.type2.sample import Sample
from fastladder.type2.simulation import Survey, coverage_test, recovery_test, simulate
from fastladder.type2.variants import standard_variants, variants

__all__ = [
    "CLASSICAL",
    "Bootstrap",
    "CandleFit",
    "Epoch",
    "Explosion",
    "Interpolation",
    "LineFit",
    "Measurements",
    "Model",
    "Options",
    "Passband",
    "PhaseScan",
    "Sample",
    "Spectrum",
    "Supernova",
    "Survey",
    "bootstrap",
    "compare_samples",
    "compare_with",
    "coverage_test",
    "fit_line",
    "interpolate",
    "measure",
    "phase_scan",
    "recovery_test",
    "simulate",
    "simulate_observations",
    "standard_variants",
    "variants",
]
