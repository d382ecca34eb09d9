import os
from pathlib import Path
from typing import ClassVar

import cobaya
import numpy as np
import pytest
from cobaya.likelihoods.base_classes import SN
from cobaya.theory import Theory
from cobaya.yaml import yaml_load
from scipy import optimize

import fastladder as fl
from reference.cosmology import compute_angular_diameter_distance

LADDER = "fastladder.samplers.CobayaLadder"
REDSHIFTS = np.linspace(0.02, 0.2, 30)
MAGNITUDES = (
    5 * np.log10((1 + REDSHIFTS) ** 2 * compute_angular_diameter_distance(REDSHIFTS, 72)) + 5.75
)


class FlatTheory(Theory):
    params: ClassVar = {"H0": None, "omegam": None}

    def get_can_provide(self):
        return ["angular_diameter_distance"]

    def calculate(self, state, want_derived=True, **params):
        state["cosmology"] = params["H0"], params["omegam"]

    def get_angular_diameter_distance(self, z):
        return compute_angular_diameter_distance(z, *self.current_state["cosmology"])


def build_info(likelihood, **params):
    h0 = {"prior": {"min": 55, "max": 90}, "ref": 73, "proposal": 0.5}
    return {
        "theory": {"flat": FlatTheory},
        "likelihood": likelihood,
        "params": {"H0": h0, "omegam": 0.3, **params},
        "stop_at_error": True,
    }


@pytest.fixture(autouse=True)
def install_empty_data_directory(tmp_path, monkeypatch):
    """Create the directory that Cobaya's supernova likelihoods require even with other files."""
    directory = tmp_path / "data" / "sn_data"
    directory.mkdir(parents=True)
    (directory / "version.dat").write_text(SN.install_options["github_release"])
    monkeypatch.setenv("COBAYA_PACKAGES_PATH", str(tmp_path))


@pytest.fixture
def supernovae(tmp_path):
    """Settings for Cobaya's own Pantheon+ likelihoods, on simulated files with M_B = -19.25."""

    def write(offset=0.0, **options):
        table = np.c_[MAGNITUDES + offset, REDSHIFTS, REDSHIFTS, REDSHIFTS < 0.03, 0 * REDSHIFTS]
        header = "zhd zhel is_calibrator ceph_dist m_b_corr"
        np.savetxt(tmp_path / "sn.dat", np.roll(table, -1, axis=1), header=header, comments="")
        np.savetxt(tmp_path / "sn.cov", 0.01 * np.eye(len(table)).ravel())
        (tmp_path / "sn.dataset").write_text("data_file = sn.dat\nmag_covmat_file = sn.cov\n")
        return {"dataset_file": str(tmp_path / "sn.dataset"), **options}

    return write


def find_best_fit(model):
    names = list(model.parameterization.sampled_params())
    start = [{"H0": 73.0, "Mb": -19.25}[name] for name in names]
    options = {"xatol": 1e-5, "fatol": 1e-8}
    result = optimize.minimize(
        lambda x: -model.logpost(x), start, method="Nelder-Mead", options=options
    )
    return dict(zip(names, result.x, strict=True))


def test_chain_from_yaml_matches_closed_form_and_resumes(example, tmp_path):
    likelihood = yaml_load(f"{LADDER}:\n  data: example\n  selection: shared\n")
    mcmc = {"seed": 1, "max_samples": 2000, "Rminus1_stop": 0, "learn_proposal_Rminus1_max": 30}
    info = build_info(likelihood) | {"sampler": {"mcmc": mcmc}, "output": str(tmp_path / "chain")}
    cobaya.run(info)
    mcmc["max_samples"] = 4000
    samples = cobaya.run(info, resume=True)[1].samples(skip_samples=0.2, to_getdist=True)
    fit = fl.Model(example, selection="shared").fit()
    for parameter, exact in [("H0", fit.h0), ("Mb", fit.estimate("M_B"))]:
        assert samples.mean(parameter) == pytest.approx(exact.mean, abs=0.2 * exact.sd)
        assert samples.std(parameter) == pytest.approx(exact.sd, rel=0.15)


def test_robust_ladder_is_read_from_file(tiny, tmp_path):
    fl.export_ladder(tiny, tmp_path / "ladder")
    options = {"data": str(tmp_path / "ladder"), "robust": ["cepheids"]}
    estimate = find_best_fit(cobaya.get_model(build_info({LADDER: options})))
    expected = fl.Model(tiny, robust="cepheids").fit().h0
    assert estimate["H0"] == pytest.approx(expected.q50, abs=0.06 * expected.sd)


def test_every_setting_is_an_option(example):
    assert {*fl.samplers.Calibration.option_names()} < {*fl.samplers.CobayaLadder.get_defaults()}
    options = yaml_load(
        "data: example\nperiod_break: 20\nkeep: {metallicity: [-0.4, null]}\n"
        "priors: {Z_W: {mean: 0.1, sd: 0.05}}"
    )
    estimate = cobaya.get_model(build_info({LADDER: options})).likelihood[LADDER].calibration
    ladder = example.select(keep={"metallicity": (-0.4, None)})
    expected = fl.Model(ladder, period_break=20, priors={"Z_W": fl.Normal(0.1, 0.05)}).fit()
    assert estimate.mean == pytest.approx(expected.estimate("M_B").mean, abs=1e-12)


def test_camb_gives_the_distances(example):
    info = build_info({LADDER: {"data": "example"}})
    info["theory"] = {"camb": {"path": "global"}}
    info["params"] = {"H0": info["params"]["H0"], "ombh2": 0.0224, "omch2": 0.2}
    model = cobaya.get_model(info)
    flat_model = cobaya.get_model(
        build_info({LADDER: {"data": "example"}}, omegam=0.22304 / 0.7**2)
    )
    point = {"H0": 70.0, "Mb": -19.3}
    assert model.loglike(point)[0] == pytest.approx(
        flat_model.loglike(point)[0], abs=5e-3
    )  # radiation
    assert model.loglike(point)[0] < -1


def test_flow_redshifts_are_located_in_shared_grid(tiny, tmp_path):
    table = {"redshift": REDSHIFTS, "magnitude": MAGNITUDES, "error": np.full(30, 0.1)}
    path = fl.export(tiny.with_hubble_flow(fl.HubbleFlow(table)), tmp_path / "ladder")
    info = build_info({LADDER: {"data": str(path)}})
    info["theory"] = {"camb": {"path": "global"}}
    info["params"] = {"H0": 70.0, "ombh2": 0.0224, "omch2": 0.2}
    model = cobaya.get_model(info)
    expected = model.loglike({"Mb": -19.3})[0]
    model.add_requirements({"angular_diameter_distance": {"z": [0.001, 0.05, 1.0]}})
    assert model.loglike({"Mb": -19.3}, cached=False)[0] == pytest.approx(expected, abs=1e-3)


def test_supernova_likelihood_propagates_mb_to_h0(supernovae):
    companion = supernovae(use_abs_mag=True)
    ladder = {"data": "example", "hubble_flow": False}
    model = cobaya.get_model(build_info({"sn.pantheonplus": companion, LADDER: ladder}))
    first, second = (model.loglikes({"H0": 72, "Mb": m})[0][0] for m in (-19.25, -19.35))
    assert (first, second) == pytest.approx((0, -len(REDSHIFTS) / 2))
    estimate, magnitude = find_best_fit(model), model.likelihood[LADDER].calibration.mean
    assert estimate["Mb"] == pytest.approx(magnitude, abs=1e-4)
    assert estimate["H0"] == pytest.approx(72 * 10 ** ((magnitude + 19.25) / 5), abs=0.005)


@pytest.fixture
def pantheon_plus(tmp_path):
    """Settings for Cobaya's own likelihoods, on the release's files."""
    directory = Path(os.environ["FASTLADDER_DATA"], "pantheon_plus")
    (tmp_path / "sn.dataset").write_text(
        f"data_file = {directory}/Pantheon+SH0ES.dat\n"
        f"mag_covmat_file = {directory}/Pantheon+SH0ES_STAT+SYS.cov\n"
    )
    return {"dataset_file": str(tmp_path / "sn.dataset")}


@pytest.mark.public_data("r22", "pantheon_plus")
@pytest.mark.parametrize("use_abs_mag", [True, False])
def test_likelihood_matches_pantheon_plus_shoes(r22, pantheon_plus, use_abs_mag):
    """Under CAMB. The peer gets R22's host distances in place of its own table's."""
    info = {
        "theory": {"camb": {"path": "global", "extra_args": {"dark_energy_model": "ppf"}}},
        "params": {"ombh2": 0.0224}
        | {name: {"prior": {"min": -99, "max": 99}} for name in ("H0", "omch2", "w", "wa")},
        "stop_at_error": True,
    }
    points = [
        {"H0": 73.5, "omch2": 0.157, "w": -1.0, "wa": 0.0, "Mb": -19.25},
        {"H0": 67.4, "omch2": 0.120, "w": -1.0, "wa": 0.0, "Mb": -19.44},
        {"H0": 76.0, "omch2": 0.100, "w": -0.7, "wa": -1.5, "Mb": -19.15},
        {"H0": 70.0, "omch2": 0.200, "w": -1.4, "wa": 0.5, "Mb": -19.30},
    ]
    if use_abs_mag:
        info["params"]["Mb"] = {"prior": {"min": -20, "max": -18}}
    else:
        points = [
            {key: value for key, value in full_point.items() if key != "Mb"}
            for full_point in points
        ]
    ladder_options = {"data": "r22", "flow": "pantheon_plus"}
    models = [
        cobaya.get_model(info | {"likelihood": {name: options | {"use_abs_mag": use_abs_mag}}})
        for name, options in [(LADDER, ladder_options), ("sn.pantheonplusshoes", pantheon_plus)]
    ]
    peer = models[1].likelihood["sn.pantheonplusshoes"]
    stars = r22.subset((r22.rows["kind"] != "supernova").to_numpy())
    moduli = fl.Model(stars).fit().mode
    rows = fl.load("r22", flow="pantheon_plus").rows
    hosts = rows["host"][(rows["kind"] == "supernova") & (rows["host"] != "")]
    np.testing.assert_allclose(moduli["mu_" + hosts], peer.ceph_dist[peer.is_calibrator], atol=2e-3)
    peer.ceph_dist[peer.is_calibrator] = moduli["mu_" + hosts]
    chi2 = -2 * np.array([[model.loglike(point)[0] for point in points] for model in models])
    assert np.ptp(chi2[1]) > 30
    assert np.ptp(chi2[0] - chi2[1]) < 0.01


@pytest.mark.public_data("r22", "pantheon_plus")
def test_r22_with_pantheon_plus(pantheon_plus):
    """Compare with Cobaya's Pantheon+SH0ES, which keeps the covariance that a companion drops."""
    companion = pantheon_plus | {"use_abs_mag": True}
    ladder = {"data": "r22", "hubble_flow": False}
    model = cobaya.get_model(
        build_info({"sn.pantheonplus": companion, LADDER: ladder}, omegam=0.334)
    )
    magnitude = {"prior": {"min": -20, "max": -18}}
    joint = build_info({"sn.pantheonplusshoes": companion}, omegam=0.334, Mb=magnitude)
    expected = find_best_fit(cobaya.get_model(joint))["H0"]
    assert find_best_fit(model)["H0"] == pytest.approx(expected, abs=0.3)  # its error is 1.0


@pytest.mark.parametrize(
    ("name", "options", "hubble_flow", "message"),
    [
        ("sn.pantheonplus", {}, False, "does not use Mb"),
        ("sn.pantheonplus", {"use_abs_mag": True}, True, "both count the Hubble-flow"),
        ("sn.pantheonplus", {"use_abs_mag": True, "offset": 19.25}, False, "standardised B-band"),
        ("sn.pantheonplusshoes", {"use_abs_mag": True}, False, "already holds Cepheid"),
        ("H0.riess2020", None, True, "already holds Cepheid"),
        ("one", None, False, "no other likelihood uses Mb"),
    ],
)
def test_incompatible_companion_is_rejected(supernovae, name, options, hubble_flow, message):
    companion = None if options is None else supernovae(**options)
    info = build_info({name: companion, LADDER: {"data": "example", "hubble_flow": hubble_flow}})
    with pytest.raises(fl.InputError, match=message):
        cobaya.get_model(info)


def run_short_chain(likelihood, output_prefix=None):
    """Return the settings and the samples of a chain of H0 and Mb."""
    magnitude = {"prior": {"min": -20, "max": -18}, "ref": -19.25, "proposal": 0.01}
    info = build_info(likelihood | {"one": None}, Mb=magnitude)
    mcmc = {"seed": 1, "max_samples": 8, "measure_speeds": False}
    info, sampler = cobaya.run(info | {"sampler": {"mcmc": mcmc}}, output=output_prefix)
    return info, sampler.samples()


@pytest.mark.parametrize("is_on_disk", [False, True])
@pytest.mark.parametrize(
    ("name", "options", "hubble_flow", "message"),
    [
        ("sn.pantheonplus", {}, True, "both count the Hubble-flow"),
        ("sn.pantheonplus", {}, False, "does not use Mb"),
        ("sn.pantheonplus", {"use_abs_mag": True, "offset": 19.25}, False, "standardised B-band"),
        ("sn.pantheonplusshoes", {}, True, "already holds Cepheid"),
        ("H0.riess2020", None, True, "already holds Cepheid"),
    ],
)
def test_post_rejects_incompatible_likelihood_of_chain(
    supernovae, tmp_path, name, options, hubble_flow, message, is_on_disk
):
    prefix = str(tmp_path / "chain") if is_on_disk else None
    companion = None if options is None else supernovae(**options)
    info, samples = run_short_chain({name: companion}, prefix)
    ladder = {"data": "example", "hubble_flow": hubble_flow}
    post = {"suffix": "ladder", "add": {"likelihood": {LADDER: ladder}}}
    with pytest.raises(fl.InputError, match=f"chain's likelihood {name} .*{message}"):
        if is_on_disk:
            cobaya.post({"output": prefix, "post": post})
        else:
            cobaya.post(info | {"post": post}, samples)


@pytest.mark.parametrize("replaces_supernovae", [False, True])
def test_post_accepts_compatible_chain(supernovae, example, replaces_supernovae):
    info, samples = run_short_chain({"sn.pantheonplus": supernovae(use_abs_mag=True)})
    post = {
        "add": {"likelihood": {LADDER: {"data": "example", "hubble_flow": replaces_supernovae}}},
        "remove": {"likelihood": ["sn.pantheonplus"] if replaces_supernovae else []},
    }
    (result,) = cobaya.post(info | {"post": post}, samples)[1].samples()
    calibration = fl.samplers.Calibration(fl.Model(example), hubble_flow=replaces_supernovae)
    h0, magnitude, chi2 = result.data.iloc[0][["H0", "Mb", f"chi2__{LADDER}"]]
    distances = None
    if replaces_supernovae:
        distances = compute_angular_diameter_distance(calibration.redshifts, h0, 0.3)
    assert chi2 == pytest.approx(-2 * calibration.log_likelihood(magnitude, distances))


def test_r11_is_rejected(r11):
    with pytest.raises(fl.InputError, match="V band"):
        cobaya.get_model(build_info({LADDER: {"data": "r11"}}))


def test_documented_example_runs(documented, example):
    info = yaml_load(documented("yaml")) | {"stop_at_error": True}
    info["theory"]["camb"] = {"path": "global"}
    info["sampler"]["mcmc"] = {"seed": 0, "max_samples": 150}
    samples = cobaya.run(info)[1].samples(skip_samples=0.3)
    exact = fl.Model(example, selection="shared").fit().h0
    assert samples["H0"].mean() == pytest.approx(exact.mean, abs=2 * exact.sd)
