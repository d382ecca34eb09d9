"""A flow with redshifts under a theory's distances, and users' terms on the flow."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import special

import fastladder as fl
from fastladder.linalg.structure import as_covariance
from fastladder.samplers import Calibration
from fastladder.samplers.cosmology.distance_grid import DistanceGrid
from reference import expansion as reference

REDSHIFTS = np.geomspace(0.02, 1.5, 80).round(3).repeat(2)
NOISE = 0.1 * np.random.default_rng(1).standard_normal(len(REDSHIFTS))
MAGNITUDES = reference.compute_modulus(REDSHIFTS, 72.0) - 19.25 + NOISE
THEORIES = {
    "smooth": lambda z: reference.compute_comoving_distance(z, 0.45, -0.8, 0.5) / 70 / (1 + z),
    "a step": lambda z: (
        reference.compute_comoving_distance(z) / 72 / (1 + z) * np.where(z > 0.052, 1.03, 1.0)
    ),
    "a spike": lambda z: (
        reference.compute_comoving_distance(z)
        / 74
        / (1 + z)
        * np.where(np.isclose(z, REDSHIFTS[30]), 1.05, 1.0)
    ),
    "fiducial": lambda z: reference.compute_comoving_distance(z) / 72 / (1 + z),
}


@pytest.fixture(scope="module")
def ladder(tiny):
    """With an error that the calibrators share with the nearer half of the flow."""
    table = pd.DataFrame({"redshift": REDSHIFTS, "magnitude": MAGNITUDES, "error": 0.1})
    ladder = tiny.with_hubble_flow(fl.HubbleFlow(table, velocity_error=0))
    rows = ladder.rows
    shared = 0.04 * ((rows["kind"] == "supernova") & ~(rows["redshift"] > 0.2)).to_numpy()
    matrix = ladder.covariance.matrix() + np.outer(shared, shared)
    return fl.Ladder.from_matrices(ladder.y, ladder.design, matrix, ladder.parameters, rows)


def compute_profile_likelihood(ladder, magnitude, theory):
    """Return -chi^2 / 2 maximised over the other parameters: the marginal, up to a constant."""
    design = ladder.design.toarray()
    y = ladder.y.copy()
    y[ladder.flow_mask] = MAGNITUDES - 25 - 5 * np.log10((1 + REDSHIFTS) ** 2 * theory(REDSHIFTS))
    y -= magnitude * design[:, ladder.names.index("M_B")]
    nuisance_mask = [name not in ("M_B", "5logH0") for name in ladder.names]
    whitening = np.linalg.inv(np.linalg.cholesky(ladder.covariance.matrix()))
    return -np.linalg.lstsq(whitening @ design[:, nuisance_mask], whitening @ y)[1][0] / 2


@pytest.mark.parametrize("columns", [{}, {"step": lambda rows: rows["redshift"] > 0.3}], ids=len)
def test_gaussian_ladder_is_exact_for_any_theory(ladder, columns):
    model = fl.Model(ladder, expansion="wcdm", columns=columns)
    calibration = Calibration(model)
    np.testing.assert_allclose(calibration.redshifts, np.unique(REDSHIFTS))
    differences = [
        calibration.log_likelihood(magnitude, theory(calibration.redshifts))
        - compute_profile_likelihood(model.ladder, magnitude, theory)
        for theory in THEORIES.values()
        for magnitude in (-19.4, -19.2)
    ]
    assert np.ptp(differences) < 1e-3


@pytest.mark.parametrize("robust", ["cepheids", False])
def test_magnitude_is_integrated_out(ladder, robust):
    calibration = Calibration(fl.Model(ladder, expansion="lcdm", robust=robust))
    magnitudes = np.linspace(-20, -18.5, 1501)
    differences = []
    for theory in THEORIES.values():
        distances = theory(calibration.redshifts)
        values = [calibration.log_likelihood(point, distances) for point in magnitudes]
        differences.append(special.logsumexp(values) - calibration.log_likelihood(None, distances))
    assert np.ptp(differences) < 1e-3


@pytest.mark.parametrize(("robust", "shared_error"), [("cepheids", 0), (True, 0), (True, 0.04)])
def test_robust_ladder_recovers_joint_fit(tiny, robust, shared_error):
    outliers = 1.5 * (np.arange(len(REDSHIFTS)) % 40 == 39) * (robust is True)
    magnitudes = reference.compute_modulus(REDSHIFTS, 72.0, 0.4) - 19.25 + NOISE + outliers
    table = pd.DataFrame({"redshift": REDSHIFTS, "magnitude": magnitudes, "error": 0.1})
    ladder = tiny.with_hubble_flow(fl.HubbleFlow(table, velocity_error=0))
    if shared_error:
        shared = shared_error * (ladder.rows["redshift"] < 0.2).to_numpy()
        matrix = ladder.covariance.matrix() + np.outer(shared, shared)
        ladder = replace(ladder, covariance=as_covariance(matrix, len(matrix)))
    model = fl.Model(ladder, expansion="lcdm", robust=robust)
    calibration, fit = Calibration(model), model.fit(20_000)
    z = calibration.redshifts
    grid = {"Omega_m": np.linspace(0.15, 0.7, 56), "H0": np.geomspace(55, 95, 60)}
    distances = [
        reference.compute_comoving_distance(z, point) / (1 + z) for point in grid["Omega_m"]
    ]
    table = [[calibration.log_likelihood(None, d / h0) for h0 in grid["H0"]] for d in distances]
    for axis, (name, values) in enumerate(grid.items()):
        weights, expected = special.softmax(table).sum(axis=1 - axis), fit.estimate(name)
        assert weights @ values == pytest.approx(expected.mean, abs=0.1 * expected.sd)
        sd = np.sqrt(np.cov(values, aweights=weights, ddof=0))
        assert sd == pytest.approx(expected.sd, rel=0.06)


def test_robust_flow_with_user_column_is_rejected(tiny):
    table = pd.DataFrame({"redshift": REDSHIFTS, "magnitude": MAGNITUDES, "error": 0.1})[:40]
    ladder = tiny.with_hubble_flow(fl.HubbleFlow(table))
    model = fl.Model(ladder, robust=True, columns={"step": lambda rows: rows["redshift"] > 0.03})
    with pytest.raises(fl.InputError, match="can be robust only if"):
        Calibration(model)


def test_deep_flow_requires_every_distance(ladder, tmp_path):
    settings = {"data": str(fl.export(ladder, tmp_path / "ladder"))}
    calibration = Calibration.from_options(settings)
    with pytest.raises(fl.InputError, match="D_A at each of the"):
        calibration.log_likelihood(-19.25, 300.0)
    assert calibration.log_likelihood(-19.25, 0 * calibration.redshifts) == -np.inf
    with pytest.raises(fl.InputError, match="remove 'expansion'"):
        Calibration.from_options(settings | {"expansion": "lcdm"})
    with pytest.raises(fl.InputError, match="flow within z"):
        Calibration.from_options(settings | {"redshift": 0.05})


def test_distance_grid_accepts_any_order():
    grid = np.linspace(2.3, 0, 47)
    redshifts = np.geomspace(0.01, 2.26, 50)
    theory = THEORIES["smooth"]
    interpolated = DistanceGrid(grid, redshifts).interpolate(theory(grid))
    np.testing.assert_allclose(interpolated, theory(redshifts), rtol=5e-6)  # 1e-5 mag
    with pytest.raises(fl.InputError, match=r"from z = 0.01 to 2.26"):
        DistanceGrid(grid[5:], redshifts)


def add_step(p, row):
    return p[0]


def constrain_h0(p, data):
    return -0.5 * (p[0] - 9.2) ** 2


def select_distant_rows(rows):
    return rows["redshift"] > 0.05


STEP_PRIOR = {"priors": {"step": fl.Normal(0, 0.15)}}
FLOW_TERMS = {
    "a column": {"columns": {"step": select_distant_rows}, **STEP_PRIOR},
    "a fixed column": {"columns": {"step": select_distant_rows}, "fixed": {"step": 0.1}},
    "a Shift": {"terms": [fl.Shift(add_step, "step", select_distant_rows)], **STEP_PRIOR},
    "a Term": {"terms": [fl.Term(constrain_h0, "5logH0")]},
}


@pytest.fixture(scope="module")
def nearby(ladder):
    return ladder.select(keep={"redshift": (None, 0.15)})


@pytest.fixture(scope="module")
def supernovae(nearby):
    return replace(fl.load_supernovae("example"), ladders=(nearby.source.name or None,))


@pytest.mark.parametrize("options", FLOW_TERMS.values(), ids=FLOW_TERMS)
def test_user_term_on_flow_prevents_m_b_calibration(nearby, supernovae, options):
    model = fl.Model(nearby, **options)
    with pytest.raises(fl.InputError, match=r"(step|constrain_h0).* on its Hubble flow"):
        Calibration(model, hubble_flow=False)
    fit = model.fit(1000)
    for result in (fit, fit.to_dict()):
        with pytest.raises(fl.InputError, match=r"(step|constrain_h0).* on its Hubble flow"):
            supernovae.calibrate(result)


def test_terms_outside_flow_allow_m_b_calibration(nearby, supernovae):
    columns = {"long": lambda rows: rows["period"] > 30}
    model = fl.Model(nearby, columns=columns, expansion="q0")
    fit = model.fit(1000)
    assert supernovae.calibrate(fit).calibration.magnitude == pytest.approx(fit.estimate("M_B")[:2])
    assert Calibration(model, hubble_flow=False).sd == pytest.approx(
        fit.estimate("M_B").sd, rel=0.1
    )
    legacy_record = {key: value for key, value in fit.to_dict().items() if key != "flow_terms"}
    with pytest.raises(fl.InputError, match="long"):  # such a record does not say where it acts
        supernovae.calibrate(legacy_record)
