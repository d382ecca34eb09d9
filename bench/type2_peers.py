"""The standardised candle method in NumPyro, and a line fit with george and emcee."""

import emcee
import george
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.scipy.stats import norm
from numpyro import distributions as dist
from numpyro.infer import NUTS, init_to_value
from scipy import optimize

from fastladder.type2.reduction.lines import LENGTH_PRIOR, LINES, SEARCH_MARGIN, extract_window

SPEED_OF_LIGHT = 299_792.458
_INITIAL_VALUES = {
    "H0": 70.0,
    "M": -17.4,
    "slopes": np.array([3, 0.5, -1.5]),
    "scatters": -np.ones(2),
}
_INITIAL_VALUES |= {"v_mean": 0.7, "c_mean": 0.5, "a_mean": 0.3, "widths": np.full(3, 0.13)}
_INITIAL_VALUES |= {"depth": 18.5, "roll_off": 0.5}


class Population:
    """The 15 parameters of the fiducial model with their priors, and derived quantities."""

    def __init__(self, model):
        sample = numpyro.sample
        self.columns = s = model.likelihood.columns
        self.flow_mask = ~model.sample.calibrator
        self.pivots = model.likelihood.pivots
        h0 = sample("H0", dist.Uniform(0, 200))
        self.magnitude_offset = (
            sample("M", dist.Uniform(-30, 0)) + s.distance - self.flow_mask * 5 * jnp.log10(h0)
        )
        self.slopes = sample("slopes", dist.Uniform(-20, 20).expand([3]))
        scatters = 10 ** sample("scatters", dist.Uniform(-3, 0).expand([2]))
        self.variance = s.variance + jnp.where(self.flow_mask, *scatters) ** 2
        self.means = (
            sample("v_mean", dist.TruncatedCauchy(0.75, 0.15, low=0)),
            sample("c_mean", dist.Cauchy(0, 0.5)),
            sample("a_mean", dist.TruncatedCauchy(0.5, 0.5, low=0)),
        )
        self.widths = sample("widths", dist.HalfNormal(jnp.array([0.15, 0.5, 0.5])))
        self.depth = sample("depth", dist.TruncatedNormal(18.5, 0.5, low=14, high=30))
        self.roll_off = sample("roll_off", dist.TruncatedNormal(0.5, 0.25, low=0.1, high=3))

    def predict_magnitude(self, v, c, a):
        alpha, beta, gamma = self.slopes
        v0, c0, a0 = self.pivots
        return (
            self.magnitude_offset + beta * (c - c0) + gamma * (a - a0) - alpha * jnp.log10(v / v0)
        )

    def compute_log_selection(self):
        alpha, beta, gamma = self.slopes
        slopes = jnp.array([alpha / (self.means[0] * np.log(10)), beta, gamma])
        sd = jnp.sqrt(self.variance + self.roll_off**2 + jnp.sum((slopes * self.widths) ** 2))
        detected = norm.logcdf((self.depth - self.columns.magnitude) / self.roll_off)
        probability = norm.cdf((self.depth - self.predict_magnitude(*self.means)) / sd)
        return self.flow_mask * (detected - jnp.log(probability + 1e-4))


def build_latent_model(model):
    """Return the fiducial model with every supernova's true v, c and a, and its initial values."""
    s = model.likelihood.columns
    colour_coefficient = s.covariance / s.c_variance

    def define_model():
        p = Population(model)
        supports = dist.constraints.positive, dist.constraints.real, dist.constraints.positive
        true = [
            numpyro.sample(k, dist.ImproperUniform(support, (), s.v.shape))
            for k, support in zip("vca", supports, strict=True)
        ]
        expected = p.predict_magnitude(*true) + colour_coefficient * (s.c - true[1])
        log_densities = norm.logpdf(
            s.magnitude, expected, jnp.sqrt(p.variance - colour_coefficient * s.covariance)
        )
        observed = (s.v, s.v_variance), (s.c, s.c_variance), (s.a, s.a_variance)
        for k, (value, noise) in enumerate(observed):
            log_densities += norm.logpdf(true[k], p.means[k], p.widths[k])
            log_densities += norm.logpdf(value, true[k], noise**0.5)
        numpyro.factor("data", jnp.sum(log_densities + p.compute_log_selection()))

    return define_model, _INITIAL_VALUES | {"v": s.v, "c": s.c, "a": s.a}


def build_marginal_model(model):
    """Return the same model with the latent variables integrated out on five nodes."""
    s = model.likelihood.columns
    nodes, weights = (array[:, None] for array in np.polynomial.hermite_e.hermegauss(5))
    observed = np.array([s.v, s.c, s.a])
    noise = np.array([s.v_variance, s.c_variance, s.a_variance])

    def define_model():
        p = Population(model)
        alpha, beta, gamma = p.slopes
        means = jnp.array(p.means)[:, None]
        population_variances = p.widths[:, None] ** 2
        totals = noise + population_variances
        v, _, a = means + population_variances / totals * (
            observed - means
        )  # given what was observed
        v_variance, _, a_variance = population_variances * noise / totals
        coupling = beta * population_variances[1] + s.covariance
        variance = p.variance + beta**2 * population_variances[1] - coupling**2 / totals[1]
        variance += gamma**2 * a_variance
        magnitude = s.magnitude - coupling * (s.c - means[1]) / totals[1]

        def compute_residual(u):
            return magnitude - p.predict_magnitude(u, means[1], a)

        slope = alpha / np.log(10) / v
        shift = slope * v_variance * compute_residual(v) / (variance + slope**2 * v_variance)
        centre = jnp.maximum(v - shift, 0.2 * v)
        width = (1 / v_variance + (slope * v / centre) ** 2 / variance) ** -0.5
        u = jnp.maximum(centre + width * nodes, 1e-6)
        r = compute_residual(u)
        regression_coefficient = gamma * a_variance / variance
        positive = norm.cdf(
            (a + regression_coefficient * r)
            / jnp.sqrt(a_variance * (1 - gamma * regression_coefficient))
        )
        exponent = (nodes**2 - (u - v) ** 2 / v_variance - r**2 / variance) / 2
        largest = jax.lax.stop_gradient(exponent.max(axis=0))
        integral = width * (weights * positive * jnp.exp(exponent - largest)).sum(axis=0)
        log_densities = largest + jnp.log(integral / (2 * np.pi * jnp.sqrt(v_variance * variance)))
        log_densities += norm.logpdf(observed, means, jnp.sqrt(totals)).sum(axis=0)
        numpyro.factor("data", jnp.sum(log_densities + p.compute_log_selection()))

    return define_model, _INITIAL_VALUES


def make_numpyro_runner(density, start, warmup_count, draws, full_dense_mass=False):
    """Return a function that warms up and samples in one compiled loop: (parameters, 1, draws).

    H0 is the first parameter. With the latent variables, a dense metric on the linear parameters is
    six times faster than NumPyro's default, and faster than a fully dense one. Without them,
    ``full_dense_mass`` is better for H0, and slightly worse for the slowest parameter.
    """
    dense = full_dense_mass or [("H0", "M", "slopes")]
    kernel = NUTS(density, dense_mass=dense, init_strategy=init_to_value(values=start))
    initial_state = jax.jit(lambda key: kernel.init(key, warmup_count, None, (), {}))(
        jax.random.key(0)
    )

    def step(state, _):
        state = kernel.sample(state, (), {})
        others = [jnp.atleast_1d(state.z[name]) for name in _INITIAL_VALUES if name != "H0"]
        return state, jnp.concatenate([200 * jax.nn.sigmoid(state.z["H0"])[None], *others])

    loop = jax.jit(lambda state: jax.lax.scan(step, state, length=warmup_count + draws)[1])
    return lambda: np.asarray(loop(initial_state))[warmup_count:].T[:, None]


def fit_line_with_george(spectrum, name, draws=10_000, steps=250):
    """Return three quantiles of the velocity, and the median a/e.

    For speed, it starts eight walkers at the mode, draws all curves from 40 of their positions, and
    evaluates the curves on a 1.5 Angstrom grid, refining each minimum with a parabola.
    """
    line, generator = LINES[name], np.random.default_rng(0)
    pixels = extract_window(spectrum, name, line)
    process = george.GP(1.0 * george.kernels.ExpSquaredKernel(1.0))
    process.compute(pixels.wavelength, pixels.error)

    def compute_log_posterior(log_parameters):
        amplitude, length = np.exp(log_parameters)
        process.set_parameter_vector(2 * log_parameters)
        prior = (
            log_parameters[0]
            - amplitude**2 / 2
            - LENGTH_PRIOR[0] * log_parameters[1]
            - LENGTH_PRIOR[1] / length
        )
        return prior + process.log_likelihood(pixels.flux, quiet=True)

    mode = optimize.minimize(
        lambda log_parameters: -compute_log_posterior(log_parameters),
        np.log([0.3, 40]),
        method="Nelder-Mead",
        tol=0.05,
    ).x
    sampler = emcee.EnsembleSampler(8, 2, compute_log_posterior)
    start = mode + [0.2, 0.05] * generator.standard_normal((8, 2))
    sampler.run_mcmc(emcee.State(start, random_state=np.random.RandomState(0).get_state()), steps)
    grid, curves = np.arange(line.min_wavelength + SEARCH_MARGIN, pixels.wavelength[-1], 1.5), []
    for log_parameters in sampler.get_chain(flat=True, discard=steps // 5, thin=steps * 4 // 25):
        process.set_parameter_vector(2 * log_parameters)
        mean, covariance = process.predict(pixels.flux, grid)
        variances, eigenvectors = np.linalg.eigh(covariance)
        covariance_sqrt = eigenvectors[:, -60:] * np.sqrt(variances[-60:].clip(0))
        curves.append(mean + generator.standard_normal((draws // 40, 60)) @ covariance_sqrt.T)
    curves = np.vstack(curves)
    lowest = curves[:, grid < line.rest_wavelength][:, 1:-1].argmin(axis=1) + 1
    left, middle, right = (curves[np.arange(len(curves)), lowest + k] for k in (-1, 0, 1))
    minima = grid[lowest] + 0.75 * (left - right) / (left - 2 * middle + right)
    velocity = (
        SPEED_OF_LIGHT
        * (line.rest_wavelength**2 - minima**2)
        / (line.rest_wavelength**2 + minima**2)
    )
    return *np.quantile(velocity, [0.1587, 0.5, 0.8413]), np.median(middle / curves.max(axis=1))
