"""Cosmography as its paper states it: dense matrices, SciPy's quadrature, no compression."""

from functools import partial

import numpy as np
from scipy import integrate, interpolate, linalg, optimize, special, stats

KERNEL_NAMES = ("squared_exponential", "matern92", "rational_quadratic")


def compute_comoving_distance(z, h0, omega_m):
    z = np.asarray(z, dtype=float)

    def evaluate_integrand(u):
        return z / np.sqrt(omega_m * (1 + u * z) ** 3 + 1 - omega_m)

    return (
        299792.458
        / h0
        * integrate.fixed_quad(lambda u: evaluate_integrand(u[:, None]).T, 0, 1, n=40)[0]
    )


def compute_modulus(z, h0, omega_m):
    return 5 * np.log10((1 + z) * compute_comoving_distance(z, h0, omega_m)) + 25


def fit_lcdm(z, y, cholesky_factor):
    """Fit H0 and Omega_m, given the covariance's lower Cholesky factor."""

    def whiten_residuals(theta):
        return linalg.solve_triangular(
            cholesky_factor, y - compute_modulus(z, *theta), lower=True, check_finite=False
        )

    return optimize.least_squares(
        whiten_residuals, [70, 0.3], x_scale=[70, 1], method="lm", ftol=1e-13
    ).x


def compute_bin_coordinate(z, centres):
    x, knots = np.log(z), np.log(centres)
    segment = np.clip(np.searchsorted(knots, x) - 1, 0, len(knots) - 2)
    return segment + (x - knots[segment]) / np.diff(knots)[segment]


def evaluate_kernel(kernel_name, parameters, lags):
    x = np.abs(lags) / parameters[1]
    if kernel_name == "squared_exponential":
        correlation = np.exp(-x * x / 2)
    elif kernel_name == "matern92":
        s = 3 * x
        correlation = (1 + s * (1 + s * (3 / 7 + s * (2 / 21 + s / 105)))) * np.exp(-s)
    else:
        correlation = (1 + x * x / (2 * parameters[2])) ** -parameters[2]
    return parameters[0] ** 2 * correlation + 1


def _condition_gaussian(total, cross, data, prior):
    cholesky_factor = linalg.cholesky(total, lower=True, overwrite_a=True, check_finite=False)
    whitened = linalg.solve_triangular(
        cholesky_factor, np.c_[cross, data], lower=True, check_finite=False
    )
    return whitened[:, -1] @ whitened[:, :-1], prior - whitened[:, :-1].T @ whitened[:, :-1]


class DenseProcess:
    """The binned process, which factorises a matrix of the sample's size for every kernel."""

    def __init__(self, z, y, covariance, centres, binned=None):
        """Fit Lambda-CDM and bin the residuals, unless ``binned`` gives moduli and covariance."""
        self.covariance, self.centres = covariance, centres
        self.cholesky_factor = linalg.cholesky(covariance, lower=True, check_finite=False)
        self.cosmology = fit_lcdm(z, y, self.cholesky_factor)
        self.t, self.residuals = (
            compute_bin_coordinate(z, centres),
            y - compute_modulus(z, *self.cosmology),
        )
        if binned is None:
            membership = np.eye(len(centres))[np.rint(self.t).clip(0, len(centres) - 1).astype(int)]
            weighted = linalg.cho_solve((self.cholesky_factor, True), membership)
            self.binned_covariance = np.linalg.inv(membership.T @ weighted)
            self.binned = self.binned_covariance @ weighted.T @ self.residuals
        else:
            self.binned = binned[0] - compute_modulus(centres, *self.cosmology)
            self.binned_covariance = binned[1]
        self._precision = np.linalg.inv(self.binned_covariance)
        self._constant = np.linalg.slogdet(self.binned_covariance)[1] - len(centres)
        self.prepare()

    def prepare(self):
        self.lags = np.subtract.outer(self.t, self.t)

    def condition(self, k, targets):
        cross, prior = k(self.t[:, None] - targets), k(targets[:, None] - targets)
        return _condition_gaussian(k(self.lags) + self.covariance, cross, self.residuals, prior)

    def compute_divergence(self, kernel_name, parameters):
        bins = np.arange(float(len(self.centres)))
        mean, covariance = self.condition(partial(evaluate_kernel, kernel_name, parameters), bins)
        difference = self.binned - mean
        nats = (
            difference @ self._precision @ difference
            + np.sum(self._precision * covariance)
            + self._constant
        )
        return (nats - np.linalg.slogdet(covariance)[1]) / (2 * np.log(2))

    def fit(self, kernel_name):
        count = 3 if kernel_name == "rational_quadratic" else 2
        start, bounds = np.log([0.15, 1, 1]), np.log([(0.02, 5), (0.5, 30), (0.01, 100)])
        result = optimize.minimize(
            lambda x: self.compute_divergence(kernel_name, np.exp(x)),
            start[:count],
            bounds=bounds[:count],
            options={"eps": 1e-6},  # the default step is lost in the divergence's rounding
        )
        return np.exp(result.x)

    def predict_log_distance(self, kernel_name, parameters, z):
        k = partial(evaluate_kernel, kernel_name, parameters)
        mean, covariance = self.condition(k, compute_bin_coordinate(z, self.centres))
        return np.log10(compute_comoving_distance(z, *self.cosmology)) + mean / 5, covariance / 25


class CompressedProcess(DenseProcess):
    """The same process, with the data projected onto a grid once by a QR factorisation."""

    def prepare(self):
        first, last = np.floor(4 * self.t.min()) - 1, np.ceil(4 * self.t.max()) + 1
        self.grid = np.arange(first, last + 1) / 4
        weights = interpolate.make_interp_spline(self.grid, np.eye(len(self.grid)), k=5)(self.t)
        whitened = linalg.solve_triangular(
            self.cholesky_factor, np.c_[weights, self.residuals], lower=True
        )
        upper = linalg.qr(whitened, mode="r", check_finite=False)[0][: len(self.grid)]
        self.upper_factor, self.whitened_data = np.ascontiguousarray(upper[:, :-1]), upper[:, -1]

    def condition(self, k, targets):
        on_grid = linalg.toeplitz(k(self.grid - self.grid[0]))
        if np.isin(targets, self.grid).all():
            nodes = np.searchsorted(self.grid, targets)
            cross, prior = on_grid[:, nodes], on_grid[nodes][:, nodes]
        else:
            cross, prior = k(self.grid[:, None] - targets), k(targets[:, None] - targets)
        total = self.upper_factor @ on_grid @ self.upper_factor.T + np.eye(len(self.upper_factor))
        return _condition_gaussian(total, self.upper_factor @ cross, self.whitened_data, prior)


def predict_marginal(z, y, covariance, cosmology, kernel_name, amplitudes, lengths, targets):
    """Return the residuals' mean and covariance, from a dense process per amplitude and length."""
    h0, omega_m = cosmology
    all_redshifts = np.r_[z, targets]
    knots = 0.03 * np.arange(-3, 84)
    splines = interpolate.BSpline.design_matrix(np.log1p(all_redshifts), knots, 3).toarray()
    above, below = (compute_modulus(all_redshifts, h0, omega_m + step) for step in (1e-5, -1e-5))
    derivative = (above - below) / 2e-5
    residuals, n = y - compute_modulus(z, h0, omega_m), len(z)
    log_evidences, means, covariances = [], [], []
    for amplitude in amplitudes:
        for length in lengths:
            k = evaluate_kernel(
                kernel_name, (amplitude, length, 1), knots[2:-2, None] - knots[2:-2]
            )
            prior = splines @ k @ splines.T + np.outer(derivative, derivative)
            total = prior[:n, :n] + covariance
            log_evidences.append(stats.multivariate_normal.logpdf(residuals, cov=total))
            mean, posterior_covariance = _condition_gaussian(
                total, prior[:n, n:], residuals, prior[n:, n:]
            )
            means.append(mean)
            covariances.append(posterior_covariance)
    weights = special.softmax(log_evidences)
    between = np.cov(means, rowvar=False, aweights=weights, ddof=0)
    return weights @ means, np.tensordot(weights, covariances, 1) + between


def propagate_time_delays(log_distances, covariance):
    """Propagate log10 D_M at the lenses, then their sources, to D_dt. Leading axes are mocks."""
    lens_distance, source_distance = np.split(10**log_distances, 2, axis=-1)
    identity = np.eye(lens_distance.shape[-1])
    derivatives = (
        source_distance / (source_distance - lens_distance),
        -lens_distance / (source_distance - lens_distance),
    )
    jacobian = np.concatenate(
        [derivative[..., None] * identity for derivative in derivatives], axis=-1
    )
    return np.log10(
        lens_distance * source_distance / (source_distance - lens_distance)
    ), jacobian @ covariance @ jacobian.mT


def _compute_paper_chi_squares(differences, covariance, reference=0):
    """Return the full, unweighted amplitude and shape chi-squares."""
    identity = np.eye(differences.shape[-1])
    average = np.full((1, len(identity)), 1 / len(identity))
    contrasts = np.delete(identity - identity[reference], reference, axis=0)

    def compute_chi2(matrix):
        values = differences @ matrix.T
        solved = np.linalg.solve(matrix @ covariance @ matrix.T, values[..., None])
        return np.vecdot(values, solved[..., 0])

    return compute_chi2(identity), compute_chi2(average), compute_chi2(contrasts)


def compute_chi_squares(differences, covariance, reference=0):
    """Return the full, weighted amplitude, unweighted amplitude and shape chi^2: (..., 4)."""
    full, average, kernel_name = _compute_paper_chi_squares(differences, covariance, reference)
    weights = np.linalg.solve(covariance, np.ones(differences.shape[-1]))
    weighted = np.vecdot(weights, differences) ** 2 / weights.sum(axis=-1)
    return np.stack([full, weighted, average, kernel_name], axis=-1)


def compute_lens_log_likelihood(distances, h0, omega_m):
    z = distances.rows["redshift"].to_numpy()
    lens_distance = compute_comoving_distance(z, h0, omega_m)
    if distances.kind == "lens":
        predicted = lens_distance / (1 + z)
    else:
        source_distance = compute_comoving_distance(
            distances.rows["source_redshift"].to_numpy(), h0, omega_m
        )
        predicted = lens_distance * source_distance / (source_distance - lens_distance)
    return stats.norm.logpdf(distances.mean, np.log10(predicted), distances.sd).sum()


def simulate_time_delay_chi_squares(agreement, count, generator):
    """Return the chi-squares of ``count`` mocks, shape (count, 4)."""
    measured, curve = agreement.measured, agreement.curve
    z = np.r_[measured.rows["redshift"], measured.rows["source_redshift"]]
    (truth, scatter), curve_covariance = (
        curve.compute_sampling_distribution(z),
        curve.predict(z).covariance,
    )
    log_distances = generator.multivariate_normal(truth, scatter, count, method="eigh")
    predicted, covariance = propagate_time_delays(log_distances, curve_covariance)
    lenses = generator.normal(
        propagate_time_delays(truth, curve_covariance)[0], measured.sd, predicted.shape
    )
    full, average, kernel_name = _compute_paper_chi_squares(
        lenses - predicted, covariance + measured.covariance
    )
    return np.stack([full, full - kernel_name, average, kernel_name], axis=-1)
