"""Toy spectra and light curves that pass through a simulated sample's values at day 30."""

import numpy as np
import pandas as pd

from fastladder.distances import SPEED_OF_LIGHT
from fastladder.errors import InputError
from fastladder.options.type2 import TERMS
from fastladder.type2.reduction.interpolation import Explosion
from fastladder.type2.reduction.lines import LINES
from fastladder.type2.reduction.spectrum import Spectrum
from fastladder.type2.reduction.supernova import Epoch, Supernova
from fastladder.type2.sample import Sample
from fastladder.type2.simulation import simulate
from fastladder.validation import Floats, as_seed
from fastladder_kernels.maths.random import Purpose
from fastladder_kernels.maths.streams import generate_normals

_REFERENCE_PHASE = 30.0
_SPECTRUM_PHASES = np.array([23.0, 28.0, 35.0, 43.0, 52.0])
_PHOTOMETRY_PHASES = np.arange(21.0, 60.0, 3.0)
_WAVELENGTH = np.arange(4400.0, 6800.0, 3.0)
_FLUX_ERROR = 0.01
_MAGNITUDE_ERROR = 0.02
_EXPLOSION_ERROR = 1.0  # days
_COPIED_COLUMNS = ("redshift", "redshift_error", "modulus", "modulus_error", "depth", "roll_off")


def simulate_spectrum(velocity: float, ae: float, noise: Floats) -> Spectrum:
    """Simulate a flat continuum with Gaussian troughs at ``velocity`` (km/s), and emission."""

    def evaluate_profile(centre: float) -> Floats:
        return np.exp(-0.5 * ((_WAVELENGTH - centre) / 28) ** 2)

    shift = np.sqrt((SPEED_OF_LIGHT - velocity) / (SPEED_OF_LIGHT + velocity))
    beta, alpha = LINES["hbeta"].rest_wavelength, LINES["halpha"].rest_wavelength
    trough_flux = min(2 * ae, 0.7)  # the peak's flux is this over a/e
    flux = 1 - 0.4 * evaluate_profile(beta * shift) + 0.2 * evaluate_profile(beta + 10)
    flux += (trough_flux - 1) * evaluate_profile(alpha * shift) + (
        trough_flux / ae - 1
    ) * evaluate_profile(alpha + 10)
    return Spectrum(_WAVELENGTH, flux + _FLUX_ERROR * noise, np.full(len(flux), _FLUX_ERROR))


def _simulate_supernova(row: pd.Series, seed: int, index: int) -> Supernova:
    stream = seed, Purpose.TYPE2_SPECTRA.value, index
    noise = generate_normals(stream, len(_SPECTRUM_PHASES) + 1, len(_WAVELENGTH))
    redshift = np.nan_to_num(row["redshift"], nan=0.003)
    explosion_mjd = 60_000.0 + 20 * index
    spectra = []
    for k, phase in enumerate(_SPECTRUM_PHASES + 0.7 * noise[-1, : len(_SPECTRUM_PHASES)]):
        velocity = row["velocity"] * np.exp((_REFERENCE_PHASE - phase) / 70)
        spectrum = simulate_spectrum(
            velocity, row["ae"] * np.exp((_REFERENCE_PHASE - phase) / 80), noise[k]
        )
        spectra.append(
            Epoch(explosion_mjd + phase * (1 + redshift), spectrum, f"{row['name']}_{k + 1}")
        )
    phase_offsets = _PHOTOMETRY_PHASES - _REFERENCE_PHASE
    mjd = explosion_mjd + _PHOTOMETRY_PHASES * (1 + redshift)
    true_magnitudes = np.r_[
        row["magnitude"] + row["colour"] + 0.012 * phase_offsets,
        row["magnitude"] + 0.003 * phase_offsets,
    ]
    photometry = {"mjd": np.tile(mjd, 2), "band": np.repeat(["V", "I"], len(mjd))}
    photometry["magnitude"] = (
        true_magnitudes + _MAGNITUDE_ERROR * noise[-1, -len(true_magnitudes) :]
    )
    return Supernova(
        row["name"],
        redshift,
        Explosion(
            explosion_mjd + _EXPLOSION_ERROR * noise[-1, len(_SPECTRUM_PHASES)], _EXPLOSION_ERROR
        ),
        spectra,
        pd.DataFrame(photometry).assign(magnitude_error=_MAGNITUDE_ERROR),
        {**row[list(_COPIED_COLUMNS)], "simulated": True},
    )


def simulate_observations(sample: Sample | None = None, seed: int = 0) -> list[Supernova]:
    """Simulate raw data for each supernova of ``sample``; by default 18, and 12 calibrators.

    The spectra are only for trying the tools: they are not flux-calibrated, and model no physics.
    """
    seed = as_seed(seed)
    sample = sample or simulate(18, 12, seed=seed)
    if sample.terms != TERMS:
        raise InputError("Raw data can be simulated only for a sample with v, c and a/e.")
    table = sample.table.assign(ae=sample["ae"].clip(0.03))
    return [_simulate_supernova(row, seed, index) for index, row in table.iterrows()]
