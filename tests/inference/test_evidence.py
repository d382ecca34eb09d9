"""Bridge sampling of robust models, against quadrature of independently written densities."""

import numpy as np
import pytest
from scipy import integrate, special, stats

import fastladder as fl
from fastladder.inference.evidence import estimate_bridge_evidence
from reference.ladder import compute_hp_log_density

X = np.linspace(-1, 1, 7)
SIGMA = np.array([0.1, 0.2, 0.1, 0.3, 0.1, 0.2, 0.1])
# Simulated: a line, with outliers of 6 and 4 sigma.
Y = 0.5 + 0.3 * X + SIGMA * np.array([0.4, -1.1, 6.0, 0.7, -0.2, -4.0, 0.9])
NOISE = {
    "hyper-parameters": ({"robust": True}, compute_hp_log_density),
    "student": ({"student": 3}, stats.t(3).logpdf),
}


def compute_log_integral(log_density, first, second):
    """Integrate over a rectangle by Simpson's rule. The density's last axis is for the rows."""
    a, b = np.linspace(*first, 201), np.linspace(*second, 201)
    values = np.exp(log_density(a[:, None, None], b[None, :, None]))
    return np.log(integrate.simpson(integrate.simpson(values, x=b), x=a))


def make_ladder(**columns):
    design = np.column_stack(list(columns.values()))
    parameters = [fl.Parameter(name, fl.Role.USER) for name in columns]
    return fl.Ladder.from_matrices(Y, design, SIGMA**2, parameters)


@pytest.mark.parametrize(("options", "log_noise"), NOISE.values(), ids=NOISE)
def test_evidence_of_truncated_line_matches_quadrature(options, log_noise):
    def compute_log_joint(intercept, slope):
        rows = log_noise((Y - intercept - slope * X) / SIGMA) - np.log(SIGMA)
        prior = stats.uniform(0.45, 1.55).logpdf(intercept) + stats.norm(0, 0.5).logpdf(slope)
        return (rows.sum(axis=-1, keepdims=True) + prior)[..., 0]

    priors = {"intercept": fl.Range(0.45, 2), "slope": fl.Normal(0, 0.5)}
    model = fl.Model(make_ladder(intercept=np.ones(7), slope=X), priors=priors, **options)
    expected = compute_log_integral(compute_log_joint, (0.45, 2), (-2, 2))
    assert estimate_bridge_evidence(model.fit(40_000)).log == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(("options", "log_noise"), NOISE.values(), ids=NOISE)
def test_evidence_with_free_scatter_matches_quadrature(options, log_noise):
    def compute_log_joint(mean, log_scatter):
        sigma = np.hypot(SIGMA, 10**log_scatter)
        rows = log_noise((Y - mean) / sigma) - np.log(sigma)
        return rows.sum(axis=-1) - np.log(4 * 2)

    priors = {"mean": fl.Range(-2, 2), "log_scatter": fl.Range(-2, 0)}
    model = fl.Model(make_ladder(mean=np.ones(7)), scatter="free", priors=priors, **options)
    expected = compute_log_integral(compute_log_joint, (-2, 2), (-2, 0))
    assert estimate_bridge_evidence(model.fit(40_000)).log == pytest.approx(expected, abs=0.02)


def compute_hyperparameter_density(z_score):
    """Return a normal density of precision alpha, averaged over alpha in (0, 1)."""
    return special.hyp1f1(1.5, 2.5, -(z_score**2) / 2) * 2 / 3 / np.sqrt(2 * np.pi)


@pytest.mark.parametrize(
    ("options", "density"),
    [({"robust": True}, compute_hyperparameter_density), ({"student": 4}, stats.t(4).pdf)],
    ids=["hyper-parameters", "Student's t"],
)
def test_evidence_of_mean_matches_quadrature(options, density):
    y = np.array([9.3, 9.35, 9.28, 9.42, 9.31, 9.9, 9.25])  # one is an outlier
    sigma = np.array([0.05, 0.08, 0.05, 0.1, 0.06, 0.05, 0.07])
    low, high = 8.0, 11.0
    ladder = fl.Ladder.from_matrices(y, np.ones((len(y), 1)), sigma**2)
    model = fl.Model(ladder, priors={"5logH0": fl.Range(low, high)}, **options)
    grid = np.linspace(low, high, 6001)
    likelihood = (density((y - grid[:, None]) / sigma) / sigma).prod(axis=1)
    expected = np.log(integrate.simpson(likelihood, x=grid) / (high - low))
    assert estimate_bridge_evidence(model.fit()).log == pytest.approx(expected, abs=0.01)
