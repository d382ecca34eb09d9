"""nutpie, PyMC and ArviZ."""

import os
import re
import subprocess
import sys
from pathlib import Path

import arviz
import numpy as np
import pymc
import pytest

from fastladder.samplers import for_pytensor, nutpie_model, pymc_model


def get_theta(trace, model):
    posterior = trace["posterior"]
    np.testing.assert_allclose(posterior["H0"], 10 ** (posterior["5logH0"] / 5))
    return np.stack([posterior[name] for name in model.names], axis=-1)


def test_nutpie_matches_default_fit(robust, assert_agrees):
    nutpie = pytest.importorskip("nutpie", reason="nutpie has no Python 3.15 wheel")
    trace = nutpie.sample(nutpie_model(robust), chains=2, cores=1, seed=1, progress_bar=False)
    assert_agrees(robust, get_theta(trace, robust), ess=1500)


def test_pymc_matches_default_fit(robust, assert_agrees):
    with pymc_model(robust):
        trace = pymc.sample(800, tune=300, chains=2, cores=2, random_seed=1, progressbar=False)
    assert_agrees(robust, get_theta(trace, robust), ess=1000)


def test_manual_pymc_example_runs_as_script(tmp_path):
    """With four CPUs PyMC defaults to worker processes, each of which imports the script."""
    page = (Path(__file__).parents[3] / "docs" / "samplers.md").read_text(encoding="utf-8")
    setup, *examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    example = next(example for example in examples if "pymc.sample" in example)
    script = tmp_path / "example.py"
    script.write_text(f"{setup}{example}print(trace['posterior']['H0'].shape)\n")
    environment = {**os.environ, "PYTHON_CPU_COUNT": "4"}
    result = subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[-1] == "(2, 500)"


def test_likelihood_combines_with_pymc_priors(robust):
    mode = robust.laplace.point
    with pymc.Model() as model:
        theta = pymc.Normal("theta", mode, 2.0, shape=robust.ndim)
        pymc.Potential("ladder", 3 * for_pytensor(robust.log_likelihood_and_gradient)(theta))
    point = robust.initial_points(1)[0]
    expected = 3 * robust.log_likelihood_and_gradient(point)[1] - (point - mode) / 4
    np.testing.assert_allclose(model.compile_dlogp()({"theta": point}), expected)


@pytest.mark.parametrize(("name", "chains"), [("gaussian", 1), ("robust", 4)])
def test_to_arviz_exports_chains(name, chains, request):
    model = request.getfixturevalue(name)
    fit = model.fit(4000)
    data = fit.to_arviz()
    assert dict(data["posterior"].sizes) == {
        "chain": chains,
        "draw": len(fit.draws) // chains,
    }
    theta = get_theta(data, model).reshape(-1, model.ndim)
    np.testing.assert_array_equal(theta, fit.draws[list(model.names)])
    np.testing.assert_array_equal(np.ravel(data["sample_stats"]["lp"]), model.log_posterior(theta))
    if fit.sampled:
        assert float(arviz.ess(data)["H0"]) == pytest.approx(fit.summary()["ess"]["H0"], rel=0.01)
