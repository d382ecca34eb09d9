"""Simulated data sets with known true parameters: ladders, supernovae, lenses and BAO."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from fastladder.cosmography.distances import (
    MAX_DISTANCES,
    Cosmology,
    Distances,
    Observables,
    bao_distances,
)
from fastladder.cosmography.lenses import Lenses
from fastladder.cosmography.supernovae import MAX_SUPERNOVAE, MIN_SUPERNOVAE, Supernovae
from fastladder.errors import InputError
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.schema import make_distance_parameter
from fastladder.ladder.data.system import MAX_ROWS
from fastladder.linalg.structure import factor_covariance
from fastladder.provenance import Source
from fastladder.validation import as_count, as_seed

_TRUE_PARAMETERS = {"M_W": -5.89, "b_W": -3.3, "Z_W": -0.2, "M_B": -19.25}
_ANCHORS = {"n4258": (29.4, 0.032), "lmc": (18.48, 0.026)}  # modulus and error
_ANCHOR_CEPHEID_FRACTION = 0.15  # of all Cepheids, per anchor
_MAX_NOISE_MAG = 12.0  # validation would reject a larger outlier as a placeholder value
_SUPERNOVA_ERROR = 0.12
_INTERCEPT_ERROR = 0.0018


def simulate_ladder(
    *,
    seed: int = 0,
    h0: float = 72.0,
    hosts: int = 37,
    cepheids: int = 3130,
    outliers: float = 0.0,
    selection: float = 0.0,
    shared_fraction: float = 0.0,
) -> Ladder:
    """Simulate a ladder, anchored on analogues of NGC 4258 and the LMC.

    Parameters
    ----------
    hosts
        The number of galaxies that have Cepheids and one supernova each.
    cepheids
        The total number of Cepheids.
    outliers
        The fraction of Cepheids whose independent noise is 2 to 10 times the quoted error.
    selection
        Cepheids beyond the LMC are fainter by this multiple of their error.
    shared_fraction
        The fraction of each Cepheid's error that is common to its host.

    Returns
    -------
    Ladder
        Its ``truth`` has the true parameters. ``simulate_ladder(**ladder.source.options)``
        reproduces it.
    """
    seed = as_seed(seed)
    generator = np.random.default_rng(seed)
    hosts = as_count("hosts", hosts, maximum=4900)
    cepheids = as_count("cepheids", cepheids, minimum=3 * hosts + 20, maximum=MAX_ROWS - 5000)
    if not (0 <= outliers <= 1 and 0 <= shared_fraction < 1 and 0 < h0 < math.inf):
        raise InputError(
            "`outliers` must be in [0, 1], `shared_fraction` in [0, 1) and `h0` positive; "
            f"got {outliers}, {shared_fraction} and {h0}."
        )
    names = np.array([*(f"sim{index + 1:02}" for index in range(hosts)), *_ANCHORS], dtype=object)
    anchor_moduli, anchor_errors = np.transpose(list(_ANCHORS.values()))
    moduli = np.r_[generator.uniform(30.0, 33.5, hosts), anchor_moduli]
    richness = generator.lognormal(0.0, 0.8, hosts)
    host_fractions = np.r_[
        (1 - 2 * _ANCHOR_CEPHEID_FRACTION) * richness / richness.sum(),
        [_ANCHOR_CEPHEID_FRACTION] * 2,
    ]
    counts = 3 + generator.multinomial(cepheids - 3 * len(names), host_fractions)
    host = np.repeat(np.arange(len(names)), counts)

    # Farther hosts show only their longer periods, and crowding grows with distance.
    is_distant = names[host] != "lmc"
    excess_modulus = np.clip(moduli[host] - 28.5, 0, None)
    log_period = 0.5 + 0.14 * excess_modulus + generator.beta(2, 3, cepheids)
    crowding = 0.35 * generator.lognormal(0.0, 0.35, cepheids) * 10 ** (0.5 * (1.4 - log_period))
    error = np.hypot(0.08, np.where(is_distant, crowding, 0.0))
    metallicity = np.where(is_distant, generator.normal(-0.05, 0.12, cepheids), -0.29)
    is_outlier = generator.random(cepheids) < outliers
    independent_noise = generator.standard_normal(cepheids) * math.sqrt(1 - shared_fraction**2)
    independent_noise *= np.where(is_outlier, generator.uniform(2, 10, cepheids), 1.0)
    shared_noise = shared_fraction * generator.standard_normal(len(names))[host]
    relation = (
        _TRUE_PARAMETERS["M_W"]
        + _TRUE_PARAMETERS["b_W"] * (log_period - 1)
        + _TRUE_PARAMETERS["Z_W"] * metallicity
    )
    noise = error * (independent_noise + shared_noise + np.where(is_distant, selection, 0.0))
    stars = pd.DataFrame(
        {
            "host": names[host],
            "period": 10**log_period,
            "magnitude": moduli[host] + relation + noise.clip(-_MAX_NOISE_MAG, _MAX_NOISE_MAG),
            "error": error,
            "metallicity": metallicity,
        }
    )
    if shared_fraction:
        stars["shared_error"] = shared_fraction * error

    peak_magnitudes = generator.normal(moduli[:hosts] + _TRUE_PARAMETERS["M_B"], _SUPERNOVA_ERROR)
    supernovae = {"host": names[:hosts], "magnitude": peak_magnitudes, "error": _SUPERNOVA_ERROR}
    measured = generator.normal(anchor_moduli, anchor_errors)
    anchors = pd.DataFrame({"host": names[hosts:], "modulus": measured, "error": anchor_errors})
    five_log_h0 = 5 * math.log10(h0)
    intercept = generator.normal((five_log_h0 - _TRUE_PARAMETERS["M_B"] - 25) / 5, _INTERCEPT_ERROR)
    ladder = Ladder.from_tables(stars, supernovae, anchors, (intercept, _INTERCEPT_ERROR))
    truth = {
        make_distance_parameter(name).name: float(mu)
        for name, mu in zip(names, moduli, strict=True)
    }
    truth |= {**_TRUE_PARAMETERS, "5logH0": five_log_h0, "H0": h0, "s": selection}
    options = {
        "seed": seed,
        "h0": float(h0),
        "hosts": hosts,
        "cepheids": cepheids,
        "outliers": float(outliers),
        "selection": float(selection),
        "shared_fraction": float(shared_fraction),
    }
    return replace(ladder, truth=truth, source=Source("simulated", options, simulated=True))


_SUPERNOVA_MAGNITUDE = -19.25
_CALIBRATOR_COUNT = 30
# Cumulative fraction of the sample: redshift.
_REDSHIFT_QUANTILES = {0.0: 0.01, 0.18: 0.1, 0.7: 0.4, 0.97: 0.95, 1.0: 2.2}
_ZERO_POINT_ERROR = 0.015  # mag, of each survey
_LENS_ERRORS = {"d_dt": 0.06, "d_lens": 0.18}
_BAO_REDSHIFTS = np.array([0.4, 0.55, 0.7, 0.95, 1.3])
_BAO_ERROR = 0.012


class SimulatedCosmography(NamedTuple):
    supernovae: Supernovae
    lenses: Lenses
    bao: Distances


def simulate_cosmography(
    *,
    seed: int = 0,
    h0: float = 72.0,
    omega_m: float = 0.3,
    sound_horizon: float = 140.0,
    supernovae: int = 1000,
    lenses: int = 8,
) -> SimulatedCosmography:
    """Simulate supernovae, lenses and BAO in one flat Lambda-CDM cosmology.

    ``supernovae`` and ``lenses`` are counts, and ``sound_horizon`` is in Mpc. The supernovae
    include calibrators and have M_B = -19.25, as in a simulated ladder.
    """
    if not (20 <= h0 <= 200 and 0 <= omega_m <= 1 and 50 < sound_horizon < 300):
        raise InputError(
            "`h0` must be from 20 to 200, `omega_m` from 0 to 1 and `sound_horizon` from 50 to "
            f"300 Mpc; got {h0}, {omega_m} and {sound_horizon}."
        )
    cosmology = Cosmology(h0, omega_m)
    streams = np.random.default_rng(as_seed(seed)).spawn(3)
    truth = {
        "H0": h0,
        "Omega_m": omega_m,
        "sound_horizon": sound_horizon,
        "M_B": _SUPERNOVA_MAGNITUDE,
    }
    supernovae = as_count("supernovae", supernovae, MIN_SUPERNOVAE, MAX_SUPERNOVAE)
    lenses = as_count("lenses", lenses, maximum=MAX_DISTANCES)
    options = {
        "seed": seed,
        "h0": h0,
        "omega_m": omega_m,
        "sound_horizon": sound_horizon,
        "supernovae": supernovae,
        "lenses": lenses,
    }
    source = Source("simulated", options, simulated=True).set_history(truth=truth)
    sample = _simulate_supernovae(cosmology, supernovae, streams[0])
    table = _simulate_lenses(cosmology, lenses, streams[1])
    ratios = 10 ** cosmology.log_distance(_BAO_REDSHIFTS) / sound_horizon
    ratios *= streams[2].lognormal(0.0, _BAO_ERROR, len(ratios))
    bao = {"redshift": _BAO_REDSHIFTS, "value": ratios, "error": _BAO_ERROR * ratios}
    return SimulatedCosmography(
        replace(sample, ladders=("example", "simulated"), source=source),
        Lenses.from_table(table, source),
        bao_distances(bao, source=source),
    )


def _simulate_supernovae(
    cosmology: Cosmology, count: int, generator: np.random.Generator
) -> Supernovae:
    fractions, limits = list(_REDSHIFT_QUANTILES), list(_REDSHIFT_QUANTILES.values())
    quantiles = (np.arange(count) + generator.random(count)) / count
    flow = np.exp(np.interp(quantiles, fractions, np.log(limits)))
    z = np.r_[generator.uniform(0.002, 0.01, _CALIBRATOR_COUNT), flow]
    survey = np.searchsorted(limits[1:-1], z)
    error = 0.12 + 0.05 * z
    factors = _ZERO_POINT_ERROR * np.eye(len(limits) - 1)[survey]
    modulus = cosmology.modulus(z)
    noise = generator.normal(0.0, error) + factors @ generator.standard_normal(factors.shape[1])
    table = {
        "redshift": z,
        "magnitude": modulus + _SUPERNOVA_MAGNITUDE + noise,
        "host_modulus": np.where(np.arange(len(z)) < _CALIBRATOR_COUNT, modulus, np.nan),
    }
    return Supernovae.from_table(table, factor_covariance(error**2, factors))


def _simulate_lenses(
    cosmology: Cosmology, count: int, generator: np.random.Generator
) -> pd.DataFrame:
    z_lens = generator.uniform(0.25, 0.8, count)
    z_source = generator.uniform(z_lens + 0.4, 1.8)
    names = [f"sim{index + 1:02}" for index in range(count)]
    table = pd.DataFrame({"name": names, "z_lens": z_lens, "z_source": z_source})
    kinds = {"d_dt": Observables(z_lens, z_source), "d_lens": Observables(z_lens, angular=True)}
    for column, error in _LENS_ERRORS.items():
        true_distance = (
            10 ** kinds[column].evaluate_flat_lcdm(cosmology.omega_m)[0][0] / cosmology.h0
        )
        table[column] = median = true_distance * generator.lognormal(0.0, error, count)
        table[f"{column}_plus"] = median * np.expm1(error)
        table[f"{column}_minus"] = -median * np.expm1(-error)
    return table
