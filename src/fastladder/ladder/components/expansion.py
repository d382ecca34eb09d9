"""Fit the expansion history along with the ladder.

A flow row was reduced with a reference distance, and its mean gains 5 log10 of the true distance
over that. The ratio to a fiducial universe is smooth in ln(1 + z), so a polynomial through a few
Chebyshev nodes gives it. The rows then gain one column for each node, and a call costs that many
distances, however many supernovae there are.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from numpy.polynomial import chebyshev

from fastladder.distances import (
    DECELERATION,
    MAX_SERIES_REDSHIFT,
    SPEED_OF_LIGHT,
    build_chebyshev_basis,
    compute_hubble_free_distance,
)
from fastladder.errors import InputError
from fastladder.inference.adaptation import QuadraticDependence
from fastladder.ladder.components.base import (
    EMPTY_CONTRIBUTION,
    Contribution,
    ModelContext,
    NonlinearMean,
    OptionComponent,
)
from fastladder.ladder.components.resolved_options import ResolvedOptions
from fastladder.ladder.data.hubble_flow import Reduction
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.schema import Parameter, Role, get_column_indices
from fastladder.linalg.covariance import assemble_sparse
from fastladder.options.priors import Range
from fastladder.validation import Floats, Integers
from fastladder_kernels.runtime.simd import pad_size
from fastladder_kernels.terms.expansion import make_dark_energy_function, make_series_function
from fastladder_kernels.terms.vector_functions import VectorFunction

EXPANSION_PARAMETERS = {
    "q0": ("q0",),
    "lcdm": ("Omega_m",),
    "wcdm": ("Omega_m", "w0"),
    "w0wa": ("Omega_m", "w0", "wa"),
}
_FIDUCIAL_VALUES = {"q0": DECELERATION, "Omega_m": 0.3, "w0": -1.0, "wa": 0.0}
_DEFAULT_PRIORS = {
    "q0": Range(-3.0, 3.0),
    "Omega_m": Range(0.01, 0.99),
    "w0": Range(-3.0, 1.0),
    "wa": Range(-3.0, 2.0),
}
# By the highest redshift: enough for 1e-5 mag. With the offset, they fill SIMD vectors.
_NODE_COUNTS = {0.2: 7, 0.8: 15, 3.0: 23, np.inf: 39}


class _ChebyshevGrid(NamedTuple):
    """Chebyshev nodes in x = ln(1 + z), from 0 to ``end``."""

    end: float
    size: int

    @property
    def x(self) -> Floats:
        return self.end * (1 + chebyshev.chebpts1(self.size)) / 2

    @property
    def _coefficient_matrix(self) -> Floats:
        return np.asarray(np.linalg.inv(build_chebyshev_basis(self.x, self.end, self.size)), float)

    def build_interpolation_matrix(self, x: Floats) -> Floats:
        """Return the matrix from values at the nodes to values at ``x``, (len(x), size)."""
        return build_chebyshev_basis(x, self.end, self.size) @ self._coefficient_matrix

    def build_integration_matrix(self, x: Floats) -> Floats:
        """Return the matrix from values at the nodes to their integrals from 0 to each ``x``."""
        integrals = chebyshev.chebint(self._coefficient_matrix, lbnd=-1, scl=self.end / 2)
        return build_chebyshev_basis(x, self.end, self.size + 1) @ integrals


def _build_series_function(
    nodes: _ChebyshevGrid, z: Floats, j0: float
) -> tuple[VectorFunction, Floats]:
    """Return the function of q0, and the fiducial H0 d_L at ``z`` in km/s."""
    node_redshifts = np.expm1(nodes.x)
    below, middle, above = (
        compute_hubble_free_distance(node_redshifts, q0, j0) for q0 in (-1.0, 0.0, 1.0)
    )
    coefficients = np.array([middle, (above - below) / 2, (above + below) / 2 - middle])
    fiducial = compute_hubble_free_distance(node_redshifts, DECELERATION, j0)
    return make_series_function(coefficients / fiducial), compute_hubble_free_distance(
        z, DECELERATION, j0
    )


def _build_dark_energy_function(
    nodes: _ChebyshevGrid, z: Floats, parameter_count: int
) -> tuple[VectorFunction, Floats]:
    """Return the function of the dark-energy parameters, and the fiducial H0 d_L at ``z`` in km/s.

    H0 D_M / c is the integral of (1 + z) H0 / H over ln(1 + z).
    """
    points = _ChebyshevGrid(nodes.end, pad_size(nodes.size + 1))
    one_plus_z = np.exp(points.x)
    fiducial = (1 + _FIDUCIAL_VALUES["Omega_m"] * (one_plus_z**3 - 1)) ** -0.5
    quadrature = points.build_integration_matrix(nodes.x) * one_plus_z
    function = make_dark_energy_function(
        parameter_count, one_plus_z - 1, quadrature.T / (quadrature @ fiducial)
    )
    comoving = points.build_integration_matrix(np.log1p(z)) @ (one_plus_z * fiducial)
    return function, SPEED_OF_LIGHT * (1 + z) * comoving


def _make_grid(z: Floats) -> _ChebyshevGrid:
    count = next(count for limit, count in _NODE_COUNTS.items() if z.max() <= limit)
    return _ChebyshevGrid(np.log1p(z.max()), count)


def build_expansion_function(
    ladder: Ladder, expansion: str, z: Floats
) -> tuple[VectorFunction, Floats]:
    """Return the function of the parameters, and the matrix from its values to moduli at ``z``.

    The matrix, (len(z), function.size), gives each modulus less that of ``ladder.reduction``.
    """
    nodes = _make_grid(z)
    if expansion == "q0":
        function, fiducial = _build_series_function(nodes, z, ladder.reduction.j0)
    else:
        function, fiducial = _build_dark_energy_function(
            nodes, z, len(EXPANSION_PARAMETERS[expansion])
        )
    offsets = 25 + 5 * np.log10(fiducial) - ladder.reduction.compute_modulus(z)
    return function, np.c_[nodes.build_interpolation_matrix(np.log1p(z)), offsets]


def get_flow_redshifts(ladder: Ladder) -> tuple[Integers, Floats]:
    """Return the indices of the rows that depend on H0 and have a redshift, and those redshifts."""
    if "redshift" not in ladder.rows:
        return np.empty(0, int), np.empty(0)
    z = ladder.rows["redshift"].to_numpy(float)
    rows = np.flatnonzero(ladder.flow_mask & (z > 0))
    return rows, z[rows]


def compute_flow_moduli(ladder: Ladder, coefficients: Floats) -> Floats:
    """Return m - M_B for the flow's supernovae that have redshifts, and NaN elsewhere, (rows,)."""
    moduli = np.full(len(ladder.y), np.nan)
    rows, z = get_flow_redshifts(ladder)
    if ladder.supernova_flow_mask[rows].any():
        magnitude = coefficients[ladder.columns_of(Role.SUPERNOVA_MAGNITUDE)[0]]
        moduli[rows] = ladder.y[rows] + ladder.reduction.compute_modulus(z) - magnitude
    return np.where(ladder.supernova_flow_mask, moduli, np.nan)


class _FlatLcdmReduction(Reduction):
    """A reduction in flat Lambda-CDM with Omega_m = 0.3, which holds at any redshift."""

    def compute_modulus(self, z: Floats) -> Floats:
        return 25 + 5 * np.log10(_build_dark_energy_function(_make_grid(z), z, 1)[1])


def _get_h0_column(ladder: Ladder, rows: Integers) -> Floats:
    """Return the derivatives of the rows' mean by 5 log10 H0, (len(rows), 1)."""
    return ladder.design[:, ladder.columns_of(Role.H0)].toarray()[rows]


def extend_redshift_range(ladder: Ladder) -> Ladder:
    """Return a ladder that needs no ``expansion``: a flow beyond the series uses Lambda-CDM."""
    rows, z = get_flow_redshifts(ladder)
    if not (z > MAX_SERIES_REDSHIFT).any():
        return ladder
    reduction = _FlatLcdmReduction()
    y = ladder.y.copy()
    y[rows] += _get_h0_column(ladder, rows)[:, 0] * (
        reduction.compute_modulus(z) - ladder.reduction.compute_modulus(z)
    )
    return replace(ladder, y=y, reduction=reduction)


def _compute_contribution(ladder: Ladder, expansion: str | None) -> Contribution:
    rows, z = get_flow_redshifts(ladder)
    uses_series = expansion == "q0" or not (
        expansion or isinstance(ladder.reduction, _FlatLcdmReduction)
    )
    if uses_series and (z > MAX_SERIES_REDSHIFT).any():
        raise InputError(
            f"The Hubble flow reaches z = {z.max():.3g}, but the series in q0 holds to "
            f"{MAX_SERIES_REDSHIFT} at most. Set expansion to 'lcdm', 'wcdm' or 'w0wa', or cut "
            f"the flow: keep={{'redshift': (None, {MAX_SERIES_REDSHIFT})}}, or "
            f"--keep redshift=:{MAX_SERIES_REDSHIFT}."
        )
    if expansion is None:
        return EMPTY_CONTRIBUTION
    supernova_mask = ladder.supernova_flow_mask
    if not len(rows) or supernova_mask.sum() > supernova_mask[rows].sum():
        raise InputError(
            "expansion needs the redshift of each row of the Hubble flow, which an intercept does "
            "not have. Use R22, or give the ladder a HubbleFlow."
        )
    function, modulus_matrix = build_expansion_function(ladder, expansion, z)
    block = -_get_h0_column(ladder, rows) * modulus_matrix, rows, np.arange(function.size)
    columns = assemble_sparse([block], (len(ladder.y), function.size))
    names = EXPANSION_PARAMETERS[expansion]
    return Contribution(
        parameters=tuple(Parameter(name, Role.EXPANSION) for name in names),
        priors={name: _DEFAULT_PRIORS[name] for name in names},
        initial_values={name: _FIDUCIAL_VALUES[name] for name in names},
        nonlinear_means=(NonlinearMean(function, names, columns),),
    )


class ExpansionHistory(OptionComponent):
    """The parameters of ``expansion``. With None, it checks that the series holds for the flow."""

    option = "expansion"

    @classmethod
    def from_options(cls, options: ResolvedOptions, ladder: Ladder) -> Self:
        return cls(options.expansion)

    def build_contribution(self, context: ModelContext) -> Contribution:
        return context.ladder.get_cached(_compute_contribution, self.value)

    def restrict_to(self, old: Ladder, new: Ladder) -> Self | None:
        return self if new.flow_mask.any() else None

    def find_ridges(self, parameters: Sequence[Parameter]) -> list[QuadraticDependence]:
        """Return the ridges of dark energy.

        The flow's slope fixes w0 at any Omega_m and wa. Its intercept then fixes H0 at any M_B.
        """
        indices = get_column_indices(parameters, Role.EXPANSION).tolist()
        index_by_name = {parameters[index].name: index for index in indices}
        w0_index = index_by_name.pop("w0", None)
        if w0_index is None or not index_by_name:
            return []
        other_indices = list(index_by_name.values())
        magnitude_indices = get_column_indices(parameters, Role.SUPERNOVA_MAGNITUDE).tolist()
        intercepts = [
            QuadraticDependence(h0_index, [w0_index, *other_indices], magnitude_indices)
            for h0_index in get_column_indices(parameters, Role.H0)
        ]
        return [QuadraticDependence(w0_index, other_indices), *intercepts]
