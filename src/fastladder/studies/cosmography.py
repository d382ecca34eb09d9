"""Pandey, Raveri & Jain: Pantheon against six lenses and BOSS, with no cosmological model."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from fastladder.cosmography import (
    BIASES,
    Agreement,
    DistanceCurve,
    Distances,
    FlatLCDM,
    bao_distances,
)
from fastladder.cosmography.agreement import compute_chi_squares
from fastladder.cosmography.analysis import apply_bias
from fastladder.datasets.loading import load_bao, load_lenses, load_supernovae
from fastladder.distances import SPEED_OF_LIGHT
from fastladder.errors import DataUnavailableError
from fastladder.execution.threads import ProgressCallback
from fastladder.studies.comparison import UNKNOWN_CAUSE, Comparison, compare_value, load_published

type NamedValues = Iterator[tuple[str, float]]

_CEPHEID_H0 = (74.03, 1.42)
_TRGB_H0 = (69.8, 2.5)  # the statistical and systematic errors, 0.8 and 1.7, added linearly
_PLANCK_H0 = (67.36, 0.54)
_LOCAL_H0_BY_CASE = {"original": _CEPHEID_H0, "trgb": _TRGB_H0} | dict.fromkeys(BIASES, _CEPHEID_H0)
_PUBLISHED_TEST_NAMES = {"full": "full", "plain_amplitude": "amplitude", "shape": "shape"}
_DR14_REDSHIFT = 0.72
_DR14_SOUND_HORIZON = 147.78
_DR14_VOLUME_DISTANCE = (2377.0, 60.0)  # Mpc; Bautista et al. 2018, arXiv:1712.08064
_DR14_INFERRED_DISTANCE = (2665.0, 106.0)  # the D_M that gives the paper's own r_d there


def reproduce(
    seed: int = 0, threads: int | None = None, progress: ProgressCallback | None = None
) -> list[Comparison]:
    """Return the study's comparisons. No value is sampled, so the arguments have no effect."""
    published = load_published("cosmography")
    computed = dict(_compute_lens_values())
    with suppress(DataUnavailableError):
        supernovae = load_supernovae("pantheon")
        curves = {h0: DistanceCurve(supernovae.calibrate(h0=h0)) for h0 in (_CEPHEID_H0, _TRGB_H0)}
        computed.update(_compute_joint_values(curves))
        computed.update(_compute_sound_horizon_values(curves[_CEPHEID_H0]))
    rows = []
    notes, causes = published["notes"], published["causes"]
    for name, (value, *keys) in published["figures"].items():
        rows.append(
            compare_value(
                name,
                value,
                computed.get(name),
                " ".join(notes[key] for key in keys if key in notes),
                cause=" ".join(causes[key] for key in keys if key in causes) or UNKNOWN_CAUSE,
                circular=any(key in published["circular"] for key in keys),
                same_setup=not any(key in published["other_setup"] for key in keys),
            )
        )
    return rows


def _load_lens_sets(case: str) -> list[Distances]:
    return apply_bias(load_lenses("h0licow"), BIASES.get(case, {}))


def _summarise_distances(
    name: str, distances: Distances, mean: Any, covariance: Any
) -> NamedValues:
    rows = zip(distances.rows["name"], mean, np.sqrt(covariance.diagonal()), strict=True)
    for lens, value, sd in [*rows, ("mean", mean.mean(), math.sqrt(covariance.mean()))]:
        yield f"{distances.kind}.{lens}.{name}", value
        yield f"{distances.kind}.{lens}.{name}_sd", sd


def _compute_lens_values() -> NamedValues:
    original = _load_lens_sets("original")
    for distances in original:
        yield from _summarise_distances("measured", distances, distances.mean, distances.covariance)
        dependence = compute_chi_squares(distances.mean, distances.covariance)["shape"]
        yield f"{distances.kind}.redshift_dependence", dependence.tension
        h0 = FlatLCDM(distances).fit().h0
        yield f"lcdm.{distances.kind}.H0", h0.mean
        yield f"lcdm.{distances.kind}.H0.sd", h0.sd
        yield f"lcdm.{distances.kind}.H0.percent_error", 100 * h0.sd / h0.mean
    for case, local_h0 in _LOCAL_H0_BY_CASE.items():
        fit = FlatLCDM(_load_lens_sets(case)[0]).fit()
        yield f"tension.{case}.H0", abs(fit.tension(*local_h0))
        yield f"tension.{case}.planck", abs(fit.tension(*_PLANCK_H0))
    factors = 10 ** (_load_lens_sets("redshift_dependent")[1].mean - original[1].mean)
    yield "bias.lens.mean_percent", 100 * np.abs(factors - 1).mean()


def _compute_joint_values(curves: dict[tuple[float, float], DistanceCurve]) -> NamedValues:
    best_fit = curves[_CEPHEID_H0].lcdm
    yield "lcdm.supernovae.H0", best_fit.cosmology.h0
    yield "lcdm.supernovae.H0.sd", best_fit.h0_error
    yield "lcdm.supernovae.Omega_m", best_fit.cosmology.omega_m
    yield "lcdm.supernovae.Omega_m.sd", best_fit.omega_m_error
    for case, local_h0 in _LOCAL_H0_BY_CASE.items():
        prefix = "" if case == "original" else f"{case}."
        for distances in _load_lens_sets(case):
            agreement = Agreement(curves[local_h0], distances)
            if case == "original":
                yield from _summarise_distances("predicted", distances, *agreement.predicted)
            for test_name, published_name in _PUBLISHED_TEST_NAMES.items():
                test = agreement.tests[test_name]
                yield f"tension.{case}.{distances.kind}.{published_name}", test.tension
                yield f"{prefix}{distances.kind}.{published_name}", 100 * test.agreement


def _make_dr14_distances(distance: float, error: float) -> Distances:
    table = {"redshift": [_DR14_REDSHIFT], "value": [distance], "error": [error]}
    return bao_distances(table, fiducial=_DR14_SOUND_HORIZON)


def _make_published_dr14_distances() -> Distances:
    """Return D_M from D_V^3 = z D_M^2 c / H, at the fiducial H0 = 67.6 and Omega_m = 0.31."""
    volume, error = _DR14_VOLUME_DISTANCE
    z = _DR14_REDSHIFT
    hubble_distance = SPEED_OF_LIGHT / (67.6 * math.sqrt(0.31 * (1 + z) ** 3 + 0.69))
    distance = math.sqrt(volume**3 / (z * hubble_distance))
    return _make_dr14_distances(distance, 1.5 * distance * error / volume)


def _compute_sound_horizon_values(curve: DistanceCurve) -> NamedValues:
    dr12 = load_bao("dr12")
    for row in Agreement(curve, dr12.joined(_make_published_dr14_distances())).table.itertuples():
        yield f"sound_horizon.z{row.redshift}", row.sound_horizon
        yield f"sound_horizon.z{row.redshift}.sd", row.sound_horizon_sd
    for name, distances in {
        "dr12": dr12,
        "with_dr14": dr12.joined(_make_dr14_distances(*_DR14_INFERRED_DISTANCE)),
    }.items():
        agreement = Agreement(curve, distances)
        yield f"bao.{name}.shape", 100 * agreement.tests["shape"].agreement
        if horizon := agreement.sound_horizon:
            yield f"sound_horizon.{name}", horizon.mean
            yield f"sound_horizon.{name}.sd", horizon.sd
            yield f"sound_horizon.{name}.tension", horizon.tension()
