"""Choose the kernel that minimises the process's divergence from the binned supernovae.

The marginal likelihood is unsuitable: residuals about Lambda-CDM look like noise, so it would
shrink the amplitude to zero and return Lambda-CDM.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
lazy from scipy import optimize
lazy from scipy.interpolate import BSpline

from fastladder.cosmography.hubble_diagram import CompressedData, HubbleDiagram
from fastladder.errors import ConvergenceError, InputError, format_names, require_choice
from fastladder.gp import Kernel, Prediction
from fastladder.linalg.cholesky import Cholesky
from fastladder.validation import Floats

_MIN_NODES_PER_BIN = 4
_TARGET_NODE_COUNT = 160
MAX_NODES = 1200
_SPLINE_DEGREE = 5
_CONSTANT_KERNEL_AMPLITUDE = 1.0  # mag; results do not depend on it above 0.3
SINGULAR_DIVERGENCE = 1e6  # bits, where the process is too smooth to have a density at the bins
_REGULARISATION_SD = 1000.0  # mag
_GRADIENT_TOLERANCE = 0.005  # the projected gradient at which a search has converged
_MAX_ATTEMPTS = 5


class _SearchRange(NamedTuple):
    start: float
    low: float
    high: float


_SEARCH_RANGES = frozendict(
    {
        "amplitude": _SearchRange(0.15, 0.02, 5.0),
        # In units of _compute_length_factor. The grid resolves nothing shorter.
        "length": _SearchRange(1.0, 0.5, 30.0),
        "alpha": _SearchRange(1.0, 0.01, 100.0),
    }
)
KERNELS: Mapping[str, tuple[Callable[..., Kernel], tuple[str, ...]]] = frozendict(
    {
        "rational_quadratic": (Kernel.rational_quadratic, ("amplitude", "length", "alpha")),
        "matern92": (Kernel.matern92, ("amplitude", "length")),
        "squared_exponential": (Kernel.squared_exponential, ("amplitude", "length")),
    }
)


def make_kernel(kernel_name: str, parameters: Mapping[str, float]) -> Kernel:
    """Create the named kernel plus the constant that propagates the calibration's error."""
    return KERNELS[kernel_name][0](**parameters) + Kernel.constant(_CONSTANT_KERNEL_AMPLITUDE)


def _compute_length_factor(parameters: Mapping[str, float]) -> float:
    """Return the length over the kernel's correlation width; a small alpha makes it large."""
    return math.sqrt(1 + 0.5 / parameters.get("alpha", math.inf))


def validate_kernel_parameters(
    kernel_name: str, parameters: Mapping[str, float]
) -> dict[str, float]:
    """Return ``parameters`` as floats, or raise ``InputError`` for a wrong name or range."""
    names = KERNELS[kernel_name][1]
    if set(parameters) != set(names):
        raise InputError(
            f"The {kernel_name} kernel takes {format_names(names)}, not {format_names(parameters)}."
        )
    for name in reversed(names):  # alpha first, since it sets the length's limits
        _, low, high = np.multiply(
            _SEARCH_RANGES[name], _compute_length_factor(parameters) if name == "length" else 1
        )
        if not low <= parameters[name] <= high:
            raise InputError(f"{name} must be from {low:g} to {high:g}, not {parameters[name]}.")
    return {name: float(parameters[name]) for name in names}


def compress_onto_grid(
    diagram: HubbleDiagram, t: Floats, data: Floats, bin_count: int
) -> tuple[Floats, CompressedData]:
    """Return a uniform grid that contains the bin centres, and ``data`` compressed onto it.

    Between the nodes the curve is the quintic spline through them.
    """
    nodes_per_bin = max(_MIN_NODES_PER_BIN, _TARGET_NODE_COUNT // max(bin_count, 20))
    first = math.floor(min(t.min(), 0) * nodes_per_bin) - 1
    last = math.ceil(max(t.max(), bin_count - 1) * nodes_per_bin) + 1
    if last - first >= MAX_NODES:
        raise InputError(
            f"The supernovae span {np.ptp(t):.0f} bin widths; the maximum is "
            f"{MAX_NODES // nodes_per_bin}. Choose centres that cover their redshifts."
        )
    nodes = np.arange(first, last + 1) / nodes_per_bin
    order = _SPLINE_DEGREE + 1
    inner = nodes[order // 2 : -order // 2]  # the not-a-knot condition
    knots = np.r_[[nodes[0]] * order, inner, [nodes[-1]] * order]
    compressed = diagram.compress(BSpline.design_matrix(t, knots, _SPLINE_DEGREE), data)
    node_basis = BSpline.design_matrix(nodes, knots, _SPLINE_DEGREE).toarray()
    return nodes, compressed._replace(design=np.linalg.solve(node_basis.T, compressed.design.T).T)


class DivergenceObjective:
    """KL(process at the bins || binned sample) in bits, as a function of the kernel.

    The data are ``whitened_data = design @ f(nodes) + white noise``. Restated as a noisy value at
    each node, they need one factorisation per kernel and no product of full matrices. Nodes
    without supernovae need a finite noise for that, so every node gets an extra measurement of
    zero with error ``_REGULARISATION_SD``. It moves the divergence by under 1e-4 bits, and does
    not enter the curve's predictions.
    """

    def __init__(
        self, nodes: Floats, design: Floats, whitened_data: Floats, binned: Prediction
    ) -> None:
        index = np.arange(len(nodes))
        identity = np.eye(len(nodes))
        information = Cholesky(design.T @ design + identity / _REGULARISATION_SD**2)
        inverse_factor = information.whiten(identity)
        self._node_values = information.solve(whitened_data @ design)
        self._node_noise = inverse_factor.T @ inverse_factor
        self._lags = nodes - nodes[0]
        self._lag_indices = np.abs(index - index[:, None])
        self._bin_indices = np.searchsorted(nodes, np.arange(len(binned.mean)))
        self._binned_mean = binned.mean
        self._binned_cholesky = Cholesky(binned.covariance)
        self._precision = self._binned_cholesky.invert()

    def __call__(self, kernel: Kernel) -> tuple[float, Floats]:
        """Return the divergence, and its gradient by the log parameters of the first summand.

        For a process N(m, S) and a sample N(b, C) in n bins, and in nats,
        2 KL = (m - b)^T C^-1 (m - b) + tr(C^-1 S) - n + ln det C - ln det S.
        """
        bin_indices = self._bin_indices
        bin_count = len(bin_indices)
        prior = kernel(0.0, self._lags)[0][self._lag_indices]
        total_factor = Cholesky(prior + self._node_noise)
        cross = prior[bin_indices]
        whitened = total_factor.whiten(np.vstack([cross, self._node_values]).T)
        gram = whitened[:, :-1].T @ whitened
        mean_difference = gram[:, -1] - self._binned_mean
        covariance = cross[:, bin_indices] - gram[:, :-1]
        try:
            process_factor = Cholesky(covariance)
        except InputError:
            return SINGULAR_DIVERGENCE, np.zeros(3)
        weighted_difference = self._precision @ mean_difference
        twice_divergence = (
            weighted_difference @ mean_difference + np.vdot(self._precision, covariance) - bin_count
        )
        twice_divergence += self._binned_cholesky.log_determinant - process_factor.log_determinant

        # A change dK of the prior moves the mean by H dK w, and the covariance by H dK H^T.
        solved = total_factor.whiten(whitened, transposed=True)
        weights = solved[:, -1]  # w
        response = -solved[:, :-1].T  # H, after the next line adds the identity
        response[np.arange(bin_count), bin_indices] += 1
        precision_difference = self._precision - process_factor.invert()
        entry_gradient = response.T @ (
            precision_difference @ response + np.outer(2 * weighted_difference, weights)
        )
        lag_gradient = np.bincount(self._lag_indices.ravel(), entry_gradient.ravel())
        gradient = kernel.compute_gradients(0.0, self._lags)[0] @ lag_gradient
        return float(twice_divergence) / math.log(4), gradient / math.log(4)

    def minimise(self, kernel_name: str) -> dict[str, float]:
        """Return the optimal parameters. ``alpha`` usually ends on its lower limit."""
        require_choice("kernel", kernel_name, KERNELS)
        names = KERNELS[kernel_name][1]
        start, low, high = np.array([_SEARCH_RANGES[name] for name in names]).T

        def to_parameters(logarithms: Floats) -> dict[str, float]:
            values = dict(zip(names, np.exp(logarithms).clip(low, high).tolist(), strict=True))
            return values | {"length": values["length"] * _compute_length_factor(values)}

        def evaluate_objective(logarithms: Floats) -> tuple[float, Floats]:
            parameters = to_parameters(logarithms)
            value, gradient = self(make_kernel(kernel_name, parameters))
            gradient[2] -= gradient[1] * (1 - _compute_length_factor(parameters) ** -2) / 2
            # The logarithm has the same minimum, and no steep slopes to stall a line search.
            return math.log1p(value), gradient[: len(names)] / (1 + value)

        bounds = optimize.Bounds(np.log(low), np.log(high))
        point = np.log(start)
        for _ in range(_MAX_ATTEMPTS):  # an ill-conditioned search may stop early
            result = optimize.minimize(evaluate_objective, point, jac=True, bounds=bounds)
            point = result.x
            projected_step = np.clip(point - result.jac, bounds.lb, bounds.ub)
            if (
                result.fun < math.log(SINGULAR_DIVERGENCE)
                and np.abs(projected_step - point).max() < _GRADIENT_TOLERANCE
            ):
                return to_parameters(point)
        raise ConvergenceError(
            f"The search for the {kernel_name} kernel's parameters did not converge. Try fewer "
            "bins, another kernel or fixed parameters."
        )
