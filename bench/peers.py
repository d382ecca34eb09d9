"""Optimised implementations of the ladder in NumPy, SciPy and JAX."""

import math

import numpy as np
from scipy import special
from scipy.linalg import blas, lapack

import fastladder as fl

_MIN_ABS_CHI = 1e-2  # below it the erf form loses precision, and ln g = ln g(0) - 0.3 chi^2


def solve_normal_equations(gram, information_vector):
    """Return the means and standard errors, calling LAPACK directly to avoid SciPy's overhead."""
    inverse_factor = lapack.dtrtri(
        lapack.dpotrf(gram.T, lower=True)[0], lower=True, overwrite_c=True
    )[0]
    return inverse_factor.dot(information_vector).dot(inverse_factor), np.sqrt(
        np.vecdot(inverse_factor.T, inverse_factor.T)
    )


def solve_whitened(design, y):
    return solve_normal_equations(design.T @ design, design.T @ y)


def _whiten(covariance, columns):
    cholesky_factor = lapack.dpotrf(covariance.T, lower=True, clean=False)[0]
    return blas.dtrsm(1, cholesky_factor, columns.T, side=1, lower=True, trans_a=True).T


def fit_dense(y, design, covariance):
    whitened = _whiten(covariance, np.column_stack([design, y]))
    return solve_whitened(whitened[:, :-1], whitened[:, -1])


def fit_block_diagonal(y, design, covariance):
    """Return the means and standard errors, factorising each diagonal block separately."""
    first_nonzero = (covariance != 0).argmax(axis=1)
    lowest_column = np.minimum.accumulate(first_nonzero[::-1])[::-1]
    starts = np.flatnonzero(lowest_column == np.arange(len(y)))
    columns = np.column_stack([design, y])
    whitened = columns / np.sqrt(covariance.diagonal())[:, None]
    for start, stop in zip(starts, [*starts[1:], len(y)], strict=True):
        if stop > start + 1:
            whitened[start:stop] = _whiten(covariance[start:stop, start:stop], columns[start:stop])
    return solve_whitened(whitened[:, :-1], whitened[:, -1])


def make_whitened_nuts(log_density, centre, covariance, draws):
    """Return a compiled run of NumPyro's NUTS, in coordinates whitened by ``covariance``."""
    import jax
    import numpyro

    cholesky_factor = np.linalg.cholesky(covariance)
    initialise, step = numpyro.infer.hmc.hmc(
        lambda whitened: -log_density(centre + cholesky_factor @ whitened)
    )
    warmup_count = 150  # only the step size is adapted

    @jax.jit
    def run_chain(key):
        state = initialise(
            0 * centre, warmup_count, step_size=0.4, adapt_mass_matrix=False, rng_key=key
        )
        points = jax.lax.scan(
            lambda state, _: (new := step(state), new.z), state, length=warmup_count + draws
        )[1]
        return centre + points[warmup_count:] @ cholesky_factor.T

    return lambda: np.asarray(run_chain(jax.random.key(0)))


def _compute_robust_density(xp, erf, chi):
    """Return the HP density g at the clamped ``chi``, and the two terms that its derivative needs.

    A ``where`` after the logarithm, instead of the clamp, makes JAX several times slower.
    """
    clamped = xp.maximum(xp.abs(chi), _MIN_ABS_CHI)
    square = clamped * clamped
    gaussian_term = math.sqrt(2 / math.pi) * xp.exp(-0.5 * square)
    return (erf(clamped * math.sqrt(0.5)) / clamped - gaussian_term) / square, square, gaussian_term


class ReferenceLadder:
    """A model's rows as whitened arrays, for independent rows with fixed errors.

    Each row has at most one distance modulus, so that part of the design is an index lookup, which
    is faster than a matrix product.
    """

    def __init__(self, model):
        ladder, prior = model.ladder, model.prior
        assert not ladder.covariance.blocks and model.ndim == len(ladder.names)
        self.robust_mask = model.likelihood.noise.robust
        self.sigma = np.sqrt(ladder.covariance.variances)
        self.y, self.design = ladder.y, ladder.design.toarray()
        self.host_count = len(ladder.columns_of(fl.Role.DISTANCE))  # they come first
        order = np.argsort(~self.robust_mask, kind="stable")
        self.robust_count, self.order = int(self.robust_mask.sum()), order
        design, scale = self.design[order], 1 / self.sigma[order]
        self.host_indices, self.host_scale = (
            np.c_[design[:, : self.host_count], 0 * scale].argmax(1) % max(self.host_count, 1),
            design[:, : self.host_count].sum(1) * scale,
        )
        self.shared_design = np.ascontiguousarray(design[:, self.host_count :].T * scale)
        self.whitened_design = np.ascontiguousarray(design.T * scale)
        self.whitened_y = self.y[order] * scale
        self.lower, self.upper = model.bounds.T
        self.mean, self.precision = prior.mean, prior.precision
        normal = self.precision > 0
        masses = np.r_[
            (self.upper - self.lower)[~normal], np.sqrt(2 * np.pi / self.precision[normal])
        ]
        gaussian_rows = len(self.y) - self.robust_count
        self.constant = (
            -np.log(np.r_[masses, self.sigma]).sum() - gaussian_rows * math.log(2 * math.pi) / 2
        )

    def _compute_residuals(self, theta, whitened):
        return (
            whitened
            - theta[self.host_indices] * self.host_scale
            - theta[self.host_count :] @ self.shared_design
        )

    def _compute_row_log_density(self, residuals):
        """Return the unnormalised log-density of the last axis, and the HP density's terms."""
        chi, gaussian_residuals = (
            residuals[..., : self.robust_count],
            residuals[..., self.robust_count :],
        )
        g, square, _ = tail = _compute_robust_density(np, special.erf, chi)
        clamp_correction = 0.3 * (square.sum(axis=-1) - np.vecdot(chi, chi))
        return np.log(g).sum(axis=-1) + clamp_correction - 0.5 * np.vecdot(
            gaussian_residuals, gaussian_residuals
        ), tail

    def _compute_prior_and_constant(self, theta):
        return self.constant - 0.5 * ((theta - self.mean) ** 2 @ self.precision)

    def log_posterior(self, theta):
        if (theta < self.lower).any() or (theta > self.upper).any():
            return -np.inf
        return self._compute_row_log_density(self._compute_residuals(theta, self.whitened_y))[
            0
        ] + self._compute_prior_and_constant(theta)

    def value_and_gradient(self, theta, whitened):
        scores = self._compute_residuals(theta, whitened)
        value, (g, square, gaussian_term) = self._compute_row_log_density(scores)
        scores[: self.robust_count] *= (3 - gaussian_term / g) / square
        by_host = np.bincount(self.host_indices, scores * self.host_scale, self.host_count)[
            : self.host_count
        ]
        gradient = np.concatenate([by_host, self.shared_design @ scores])
        return value + self._compute_prior_and_constant(theta), gradient - self.precision * (
            theta - self.mean
        )

    def compute_jax_log_posterior(self, theta, product=False):
        """Return the log-posterior; ``product`` selects a matrix product, for batches."""
        import jax.numpy as jnp

        if product:
            residuals = self.whitened_y - theta @ self.whitened_design
        else:
            residuals = self._compute_residuals(theta, self.whitened_y)
        is_in_bounds = jnp.all((theta >= self.lower) & (theta <= self.upper))
        return jnp.where(
            is_in_bounds,
            self._compute_jax_row_log_density(residuals) + self._compute_prior_and_constant(theta),
            -jnp.inf,
        )

    def _compute_jax_row_log_density(self, residuals):
        rest = residuals[self.robust_count :]
        return _make_jax_robust_log_density()(residuals[: self.robust_count]).sum() - 0.5 * (
            rest @ rest
        )


def _make_jax_robust_log_density():
    """Return ln g with an analytic derivative, which is faster than automatic differentiation."""
    import jax
    import jax.numpy as jnp
    from jax.scipy.special import erf

    def compute_value_and_derivative(chi):
        g, square, gaussian_term = _compute_robust_density(jnp, erf, chi)
        return jnp.log(g) + 0.3 * (square - chi * chi), chi * (gaussian_term / g - 3) / square

    @jax.custom_jvp
    def compute_log_density(chi):
        return compute_value_and_derivative(chi)[0]

    @compute_log_density.defjvp
    def _(points, tangents):
        value, derivative = compute_value_and_derivative(*points)
        return value, derivative * tangents[0]

    return compute_log_density
