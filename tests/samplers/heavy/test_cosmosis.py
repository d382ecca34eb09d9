import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cosmosis.datablock import BlockError
from cosmosis.runtime import LikelihoodPipeline

import fastladder as fl
from fastladder.samplers import COSMOSIS_MODULE, Calibration
from reference.cosmology import compute_angular_diameter_distance

THEORY = f"""
import sys
sys.path.append({str(Path(__file__).parents[2])!r})
import numpy as np
from reference.cosmology import compute_angular_diameter_distance

def setup(options):
    return np.arange(0, 2.5, options.get_double("module_options", "step", default=0.05))

def execute(block, z):
    block["distances", "z"] = z
    block["distances", "D_A"] = compute_angular_diameter_distance(z, 100 * block["cosmology", "h0"])
    return 0
"""
SUPERNOVAE = """
import math

def execute(block):
    intercept = 5 * math.log10(block["cosmology", "h0"] / 0.72) - block["supernova_params", "M"]
    block["likelihoods", "sn_like"] = -(((intercept - 19.25) / 0.01) ** 2) / 2
    return 0
"""
UNSTANDARDISED = """
def execute(block):
    block["likelihoods", "raw_like"] = block["supernova_params", "M"] * block.get_double(
        "supernova_params", "alpha", 0.14
    )
    return 0
"""
MODULI = """
def execute(block):
    block["likelihoods", "moduli_like"] = 0.0
    return 0
"""


@pytest.fixture
def ini(tmp_path):
    """Write a pipeline, with more lines for any of its sections."""

    def write(modules="flat ladder", **extra_lines):
        (tmp_path / "flat_theory.py").write_text(THEORY)
        (tmp_path / "toy_supernovae.py").write_text(SUPERNOVAE)
        (tmp_path / "raw.py").write_text(UNSTANDARDISED)
        (tmp_path / "des_y5_sn_likelihood.py").write_text(MODULI)
        (tmp_path / "des_y3_bao.py").write_text(MODULI)
        (tmp_path / "values.ini").write_text(
            "[cosmology]\nh0 = 0.66 0.73 0.81\n[supernova_params]\nM = -19.45 -19.25 -19.0\n"
        )
        sections = {
            "DEFAULT": "folder = shared by all sections",
            "runtime": "sampler = grid\nverbosity = quiet",
            "grid": "nsample_dimension = 60",
            "output": f"filename = {tmp_path}/grid.txt",
            "pipeline": f"modules = {modules}\nvalues = {tmp_path}/values.ini",
            "flat": f"file = {tmp_path}/flat_theory.py",
            "sn": f"file = {tmp_path}/toy_supernovae.py",
            "raw": f"file = {tmp_path}/raw.py",
            "des": f"file = {tmp_path}/des_y5_sn_likelihood.py",
            "bao": f"file = {tmp_path}/des_y3_bao.py",
            "ladder": f"file = {COSMOSIS_MODULE}\ndata = example",
        }
        text = "".join(
            f"[{name}]\n{body}\n{extra_lines.get(name, '')}\n" for name, body in sections.items()
        )
        (tmp_path / "params.ini").write_text(text)
        return str(tmp_path / "params.ini")

    return write


def test_command_matches_closed_form(ini, example, tmp_path):
    subprocess.run([Path(sys.executable).with_name("cosmosis"), ini()], check=True, timeout=100)
    h, *_, log_posterior = np.loadtxt(tmp_path / "grid.txt").T
    weights = np.exp(log_posterior - log_posterior.max())
    exact = fl.Model(example, h0_prior="linear").fit().h0  # the grid is flat in h
    assert 100 * np.average(h, weights=weights) == pytest.approx(exact.mean, abs=0.01)
    assert 100 * np.sqrt(np.cov(h, aweights=weights, ddof=0)) == pytest.approx(exact.sd, rel=0.01)


def test_options_apply_and_coarse_grid_is_interpolated(ini, example):
    ladder = "selection = shared\ndrop_hosts = sim01 sim02\nmax_period = 60\nredshift = 0.04"
    pipeline = LikelihoodPipeline(ini(ladder=ladder, flat="step = 0.1"))
    model = fl.Model(
        example.select(max_period=60, drop_hosts=["sim01", "sim02"]), selection="shared"
    )
    distance = compute_angular_diameter_distance(0.04, 72)
    expected = Calibration(model, redshift=0.04).log_likelihood(-19.25, distance)
    assert pipeline.likelihood([0.72, -19.25])[0] == pytest.approx(expected, abs=0.05)


@pytest.mark.public_data("r22", "pantheon_plus")
def test_pantheon_plus_is_compared_at_every_redshift(ini):
    path = Path(ini("flat bao ladder", ladder="flow = pantheon_plus"))
    path.write_text(path.read_text().replace("data = example", "data = r22"))
    pipeline = LikelihoodPipeline(str(path))
    calibration = pipeline.modules[-1].data.calibration
    assert calibration.redshifts[-1] > 2
    for h, magnitude in [(0.735, -19.25), (0.68, -19.42)]:
        distances = compute_angular_diameter_distance(calibration.redshifts, 100 * h)
        expected = calibration.log_likelihood(magnitude, distances)
        assert pipeline.likelihood([h, magnitude])[0] == pytest.approx(expected, abs=0.005)


def test_entries_are_separated_by_spaces(ini, example):
    ladder = "priors = Z_W=0.1+-0.05 b_W=-5:-2\nkeep = metallicity=-0.4:\nrobust = F"
    priors = {"Z_W": fl.Normal(0.1, 0.05), "b_W": fl.Range(-5, -2)}
    expected = fl.Model(example.select(keep={"metallicity": (-0.4, None)}), priors=priors).fit()
    result = LikelihoodPipeline(ini(ladder=ladder)).modules[-1].data.calibration
    assert result.mean == pytest.approx(expected.estimate("M_B").mean, abs=1e-12)


def test_supernova_module_replaces_hubble_flow(ini, example):
    pipeline = LikelihoodPipeline(
        ini("sn ladder", ladder="hubble_flow = F", sn="include_shoes = F")
    )
    expected = Calibration(fl.Model(example), hubble_flow=False).log_likelihood(-19.27) - 2
    assert pipeline.likelihood([0.72, -19.27])[0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("modules", "extra_lines", "message"),
    [
        ("flat sn ladder", {}, "would both count"),
        ("flat des ladder", {}, "would both count"),
        ("flat raw ladder", {"ladder": "hubble_flow = F"}, "standardised B-band"),
        ("flat sn des ladder", {"ladder": "hubble_flow = F"}, "standardised B-band"),
        ("flat bao ladder", {"ladder": "hubble_flow = F"}, "no other likelihood uses"),
        ("sn ladder", {"sn": "include_shoes = T"}, "already holds Cepheid"),
        ("flat ladder sn", {}, "module last"),
        ("flat ladder", {"ladder": "robsut = T"}, "Did you mean 'robust'"),
        ("flat ladder", {"flat": "step = 0.25"}, "more points"),
        ("flat ladder", {"flat": "step = 0.25", "pipeline": "debug = T"}, "more points"),
    ],
)
def test_incompatible_pipeline_is_rejected(ini, modules, extra_lines, message):
    with pytest.raises(fl.InputError, match=message):
        LikelihoodPipeline(ini(modules, **extra_lines)).posterior([0.72, -19.25])


def test_missing_distances_stop_the_run(ini):
    with pytest.raises(BlockError, match="distances"):
        LikelihoodPipeline(ini("ladder")).posterior([0.72, -19.25])


def test_rejection_stops_command_with_process_pool(ini):
    # The grid sampler's workers read a global variable, which only a fork passes on.
    script = (
        "import multiprocessing; multiprocessing.set_start_method('fork'); "
        "from cosmosis.main import main; raise SystemExit(main())"
    )
    command = [sys.executable, "-c", script, "--smp", "2", ini("flat raw ladder")]
    process = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert process.returncode == 1
    assert "would both count" in process.stderr.splitlines()[-1]


def test_documented_example_runs(ini, documented, example, monkeypatch):
    monkeypatch.setenv("FASTLADDER_MODULE", COSMOSIS_MODULE)
    path = Path(ini())
    path.write_text(path.read_text().partition("[ladder]")[0] + documented("ini"))
    mode = fl.Model(example, selection="shared").fit().mode
    value = LikelihoodPipeline(str(path)).likelihood([mode["H0"] / 100, mode["M_B"]])[0]
    assert value == pytest.approx(0, abs=1e-3)
