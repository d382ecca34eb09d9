"""Simulated universes, each with a full reanalysis. Run this file for the manual's table."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import integrate

from fastladder.cosmography import Agreement, DistanceCurve, Supernovae, mock_tests
from fastladder.datasets.simulated import simulate_cosmography

H0, H0_ERROR = 72.0, 0.36  # small, so that it does not hide the curve's own error
TARGET_REDSHIFTS = np.array([0.05, 0.2, 0.4, 0.7, 1.0, 1.4])
_REDSHIFT_GRID = np.linspace(0, 2.5, 5001)


def make_log_distance_function(w0, wa, bump=0.0):
    """Return log10 D_M as a function of redshift, with ``bump`` magnitudes added at z = 0.6."""
    growth = (1 + _REDSHIFT_GRID) ** (3 * (1 + w0 + wa)) * np.exp(
        -3 * wa * _REDSHIFT_GRID / (1 + _REDSHIFT_GRID)
    )
    rate = H0 * np.sqrt(0.32 * (1 + _REDSHIFT_GRID) ** 3 + 0.68 * growth)
    comoving = integrate.cumulative_trapezoid(299792.458 / rate, _REDSHIFT_GRID, initial=0)

    def compute_log_distance(z):
        extra = bump * np.exp(-(((z - 0.6) / 0.25) ** 2))
        return np.log10(np.interp(z, _REDSHIFT_GRID, comoving)) + extra / 5

    return compute_log_distance


EVOLVING_DARK_ENERGY = make_log_distance_function(-0.75, -0.86)
CASES = {  # the truth, and the redshifts without supernovae
    "LCDM": (make_log_distance_function(-1, 0), (0, 0)),
    "w0 = -0.75, wa = -0.86": (EVOLVING_DARK_ENERGY, (0, 0)),
    "bump": (make_log_distance_function(-1, 0, bump=0.08), (0, 0)),
    "gap": (EVOLVING_DARK_ENERGY, (0.1, 0.9)),
    "from z = 0.08": (EVOLVING_DARK_ENERGY, (0, 0.08)),
}
_SURVEY = simulate_cosmography(supernovae=1000, lenses=8)
_NOISE_CHOLESKY_FACTOR = np.linalg.cholesky(_SURVEY.supernovae.noise.matrix())


def simulate_supernovae(truth, missing=(0, 0), generator=None):
    """Simulate supernovae outside the redshift range ``missing``; noiseless without a generator."""
    sample = _SURVEY.supernovae
    z = sample.redshift
    retained = np.isnan(sample.host_modulus) & ((z < missing[0]) | (z > missing[1]))
    magnitude = 5 * (truth(z) + np.log10(1 + z)) + 25 - 19.25
    if generator:
        magnitude += _NOISE_CHOLESKY_FACTOR @ generator.standard_normal(len(z))
    return Supernovae(
        z[retained],
        magnitude[retained],
        sample.noise.select_rows(retained),
        sample.host_modulus[retained],
    )


def _simulate_distances(truth, generator):
    lenses, bao = _SURVEY.lenses.time_delay, _SURVEY.bao
    lens_distance, source_distance = (
        10 ** truth(lenses.rows[z].to_numpy()) for z in ("redshift", "source_redshift")
    )
    true_means = (
        np.log10(lens_distance * source_distance / (source_distance - lens_distance)),
        truth(bao.rows["redshift"].to_numpy()) - 2.15,
    )
    return [
        replace(distances, mean=generator.normal(mean, distances.sd))
        for distances, mean in zip((lenses, bao), true_means, strict=True)
    ]


def run_simulations(case, count, anchor=None, method=None):
    """Return the curve's errors and pulls at ``TARGET_REDSHIFTS``, and both kinds of p-value."""
    truth, missing = CASES[case]
    generator = np.random.default_rng(list(CASES).index(case))
    errors, pulls, chi2_p_values, mock_p_values = [], [], [], []
    for seed in range(count):
        h0 = generator.normal(H0, H0_ERROR), H0_ERROR
        diagram = simulate_supernovae(truth, missing, generator).calibrate(h0=h0, anchor=anchor)
        curve = DistanceCurve(diagram, method=method)
        predicted = curve.predict(TARGET_REDSHIFTS)
        errors.append(np.log(10) * (predicted.mean - truth(TARGET_REDSHIFTS)))
        pulls.append((predicted.mean - truth(TARGET_REDSHIFTS)) / predicted.sd)
        agreements = [
            Agreement(curve, distances, extrapolate=True)
            for distances in _simulate_distances(truth, generator)
        ]
        mocks = [mock_tests(agreement, 400, seed, threads=1) for agreement in agreements]
        chi2_p_values.append(
            [test.agreement for agreement in agreements for test in agreement.tests.values()]
        )
        mock_p_values.append([result.p_value(test) for result in mocks for test in result.chi2])
    return map(np.array, (errors, pulls, chi2_p_values, mock_p_values))


def _summarise_simulations(errors, pulls, chi2_p_values, mock_p_values):
    max_bias = max(errors.mean(axis=0), key=abs)
    fractions = {"largest bias": max_bias, "68% covers": (abs(pulls) < 1).mean()}
    for name, p in (("chi2", chi2_p_values), ("mocks", mock_p_values)):
        fractions |= {f"lenses, {name}": (p[:, :-1] < 0.05).mean()}
        fractions |= {f"BAO, {name}": (p[:, -1] < 0.05).mean()}
    return fractions


if __name__ == "__main__":
    rows = {case: _summarise_simulations(*run_simulations(case, 400)) for case in CASES}
    for case in ("w0 = -0.75, wa = -0.86", "gap"):
        rows[f"{case}; binned, lcdm"] = _summarise_simulations(
            *run_simulations(case, 400, "lcdm", "binned")
        )
    print((100 * pd.DataFrame(rows).T).round(1).to_string())
