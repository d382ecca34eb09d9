"""The initial point of a ladder whose rows leave some directions to its terms.

In an inverse ladder the rows measure only M_B - 5 log10 H0, and a ``Term`` sets the scale. The
least-squares point is then arbitrary along that direction, and may lie where the term overflows.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from fastladder.errors import InputError
from fastladder.inference.density import LogDensity
from fastladder.inference.priors import Prior
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.schema import Kind, Role, Trait, get_trait_mask
from fastladder.ladder.data.tables import NO_ANCHOR_MESSAGE
from fastladder.ladder.model.likelihood import Likelihood
from fastladder.linalg.normal_equations import NormalEquations
from fastladder.validation import Floats, Integers

_FALLBACK_HALF_WIDTH = 100.0  # for a parameter whose role has no default range
_MIN_RANGE_PRECISION_FRACTION = 0.1  # above this, the rows constrain a direction only weakly
_SEARCH_OFFSETS = np.linspace(-6.0, 6.0, 1201)  # in standard deviations of the default ranges
_SWEEP_COUNT = 4  # of the coordinate search, if there are several directions
_MIN_LOG_DENSITY_DECREASE = 1.0  # from the maximum to both ends of a constrained direction


class TermScale(NamedTuple):
    """The result of ``find_term_scale``.

    Attributes
    ----------
    point
        Theta at the maximum along the weakly constrained directions.
    pivot_indices
        One parameter per direction. Fixing these keeps a solution at that maximum.
    precision
        That of the default ranges along the directions, (ndim, ndim). It keeps the normal
        equations regular for a term that has no second derivative.
    """

    point: Floats
    pivot_indices: Integers
    precision: Floats


def find_term_scale(
    likelihood: Likelihood, prior: Prior, equations: NormalEquations, terms: LogDensity
) -> TermScale | None:
    """Maximise the posterior along the directions that the rows' ``equations`` barely constrain.

    Return None if there is no such direction that ``terms`` or the normal priors constrain. Raise
    ``InputError`` if one is constrained by nothing.
    """
    range_mean, range_precision = _get_range_moments(likelihood)
    directions = _find_weak_directions(likelihood, prior, equations, range_precision)
    if not directions.shape[1]:
        return None
    normal_prior = prior.as_normal()

    def compute_log_density(points: Floats) -> Floats:
        offsets = points - equations.centre
        return (
            terms.evaluate(points)
            + np.vecdot(offsets, equations.information_vector - offsets @ equations.matrix / 2)
            - (points - normal_prior.mean) ** 2 @ normal_prior.precision / 2
        )

    def scan_direction(point: Floats, direction: Floats) -> tuple[Floats, bool]:
        """Return the best point on a line, and whether the density decreases to both ends."""
        points = point + np.outer(_SEARCH_OFFSETS, direction)
        values = compute_log_density(points)
        if values.max() > values[[0, -1]].max() + _MIN_LOG_DENSITY_DECREASE:
            return points[values.argmax()], True
        return point, False

    point = equations.centre + directions @ (
        (range_mean - equations.centre) * range_precision @ directions
    )
    if directions.shape[1] > 1:
        for direction in np.tile(directions.T, (_SWEEP_COUNT, 1)):
            point = scan_direction(point, direction)[0]
        directions = _rotate_to_principal_axes(directions, point, terms)
    is_constrained = np.zeros(directions.shape[1], dtype=bool)
    for index, direction in enumerate(directions.T):
        point, is_constrained[index] = scan_direction(point, direction)

    loadings = range_precision[:, None] * directions[:, is_constrained]
    precision = loadings @ loadings.T
    # The rank test omits the terms, whose finite differences are never exactly singular.
    equations._replace(matrix=equations.matrix + precision).solve(normal_prior, likelihood.names)
    if not is_constrained.any():
        return None
    pivots = linalg.qr(loadings.T, mode="r", pivoting=True)[1]
    return TermScale(point, pivots[: is_constrained.sum()], precision)


def raise_if_unanchored(ladder: Ladder, error: InputError) -> None:
    """Replace the ``error`` of a singular system if its hosts' distances have no anchor."""
    has_anchor = get_trait_mask(ladder.rows, Trait.SETS_SCALE) | ladder.get_row_mask(Kind.DIRECT)
    has_hosts = ladder.get_row_mask(Kind.CEPHEID).any() and len(ladder.columns_of(Role.DISTANCE))
    if has_hosts and not has_anchor.any():
        raise InputError(f"{NO_ANCHOR_MESSAGE} {error}") from None


def _get_range_moments(likelihood: Likelihood) -> tuple[Floats, Floats]:
    """Return the mean and precision of a uniform distribution on each default range."""
    lower, upper, _ = likelihood.default_ranges
    lower, upper = np.where(
        lower < upper, [lower, upper], [[-_FALLBACK_HALF_WIDTH], [_FALLBACK_HALF_WIDTH]]
    )
    return (lower + upper) / 2, 12 / (upper - lower) ** 2


def _find_weak_directions(
    likelihood: Likelihood, prior: Prior, equations: NormalEquations, range_precision: Floats
) -> Floats:
    """Return directions, (ndim, n), orthonormal under ``range_precision``, at fixed components."""
    prior_precision = prior.precision.copy()
    prior_precision[likelihood.layout.ladder_slice] = 0.0  # the reference point ignores these
    free = np.delete(np.arange(len(prior_precision)), likelihood.layout.component_indices)
    if not len(free):
        return np.empty((len(prior_precision), 0))
    total = equations.matrix + np.diag(prior_precision + range_precision)
    fractions, vectors = linalg.eigh(
        np.diag(range_precision[free]),
        total[np.ix_(free, free)],
        subset_by_value=(_MIN_RANGE_PRECISION_FRACTION, np.inf),
    )
    directions = np.zeros((len(total), len(fractions)))
    directions[free] = vectors / np.sqrt(fractions)
    return directions


def _rotate_to_principal_axes(directions: Floats, point: Floats, terms: LogDensity) -> Floats:
    """Return ``directions`` rotated so that a combination that ``terms`` ignore is one of them."""
    steps = (_SEARCH_OFFSETS[1] - _SEARCH_OFFSETS[0]) * directions.T
    above, below = (terms.evaluate_with_gradient(point + sign * steps)[1] for sign in (1, -1))
    hessian = (below - above) @ directions
    return directions @ np.linalg.eigh(hessian + hessian.T)[1]
