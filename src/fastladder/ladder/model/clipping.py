"""Iterative sigma clipping of Cepheids."""

from collections.abc import Callable

import numpy as np

from fastladder.errors import InputError
from fastladder.ladder.data.ladder import Ladder
from fastladder.validation import Floats, Mask


def select_unclipped_rows(z_scores: Floats, threshold: float) -> Mask:
    """Return the mask ``z_scores <= max(threshold, z_scores.max() / 2)`` for one iteration.

    Only the worst rows go at once, since an extreme outlier drags the fit from its neighbours.
    """
    return z_scores <= max(threshold, z_scores.max() / 2)


def clip_outliers(
    ladder: Ladder, threshold: float, compute_pulls: Callable[[Ladder], Floats]
) -> Mask:
    """Refit and remove stars until none has a pull beyond ``threshold``; return the rows kept.

    ``compute_pulls`` fits a subset of ``ladder``, and returns each residual over its error.
    """
    if not threshold >= 1:
        raise InputError(f"clip is a number of standard deviations, at least 1, not {threshold}.")
    retained_mask = np.ones(len(ladder.y), dtype=bool)
    while True:
        z_scores = np.where(ladder.star_mask, np.abs(compute_pulls(ladder)), 0.0)
        if z_scores.max() <= threshold:
            return retained_mask
        is_retained = select_unclipped_rows(z_scores, threshold)
        retained_mask[retained_mask] = is_retained
        ladder = ladder.subset(is_retained)
