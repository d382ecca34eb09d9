"""Refit a ladder's Milky Way rung from its parallaxes, with their offset as a parameter.

The rung has two forms. R22 summarises its parallaxes in a few rows, which a fit to
``Ladder.parallaxes`` supersedes. A user's table has one row for each star.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse

from fastladder.distances import LOG_H0_PER_MAGNITUDE as _LOG_DISTANCE_PER_MAGNITUDE
from fastladder.errors import InputError, format_names
from fastladder.ladder.components.base import (
    EMPTY_CONTRIBUTION,
    Contribution,
    ModelContext,
    OptionComponent,
    Stage,
)
from fastladder.ladder.components.parallax_fit import (
    DISTANCE_PRIOR_SLOPES,
    PARALLAX_OFFSET_SD,
    MilkyWayFit,
    compute_likelihood_colours,
    fit_parallax_likelihood,
)
from fastladder.ladder.components.parallax_fit import fit_milky_way as fit_milky_way
from fastladder.ladder.components.resolved_options import (
    MILKY_WAY_REFIT_ANCHOR,
    ResolvedOptions,
    has_parallax_stars,
)
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.parallaxes import (
    SUMMARY_COLUMN,
    get_parallax_star_mask,
    get_summary_mask,
    record_summary_data,
)
from fastladder.ladder.data.row_ids import make_row_ids
from fastladder.ladder.data.schema import (
    CEPHEID_MAGNITUDE,
    METALLICITY,
    PARALLAX_OFFSET,
    Kind,
    Role,
)
from fastladder.ladder.data.system import LinearSystem, append_columns, concatenate_systems
from fastladder.linalg.covariance import Covariance
from fastladder.linalg.structure import as_covariance
from fastladder.validation import Floats, Integers, Mask

_GAIA_ROW, _HST_ROW, _METALLICITY_ROW, _SLOPE_ROW = "mw_gaia", "mw_hst", "mw_metallicity", "slope"
_R22_ROWS = (_GAIA_ROW, _HST_ROW, _METALLICITY_ROW, _SLOPE_ROW, MILKY_WAY_REFIT_ANCHOR)
_MIN_NOMINAL_SLOPE_SD = 1.0  # R22's is 10; a narrower constraint is information, and is retained


class _SupersededRows(NamedTuple):
    """The rows that a fit to ``Ladder.parallaxes`` supersedes.

    Attributes
    ----------
    indices_by_parameter
        The row that takes the fit's M_W and, unless it was cut, the one that takes its Z_W.
    mask
        Those rows, and the others that the fit makes redundant.
    """

    indices_by_parameter: dict[str, int]
    mask: Mask


def _find_superseded_rows(ladder: Ladder, anchor_names: Collection[str]) -> _SupersededRows | None:
    """Return None if the ladder has no anchor in ``anchor_names``, as after a cut of Gaia.

    In a ladder without R22's names, all of the Milky Way's summaries are superseded.
    """
    names = ladder.rows["name"]
    mask = get_summary_mask(ladder.rows)
    anchor_mask = mask & ladder.get_dependency_mask(Role.CEPHEID_MAGNITUDE)
    if names[mask | ~ladder.measured_mask].isin(_R22_ROWS).any():
        mask &= names.isin(_R22_ROWS).to_numpy()
        anchor_mask &= names.isin(anchor_names).to_numpy()
    if not anchor_mask.any():
        return None
    variances = ladder.covariance.variances
    indices = {CEPHEID_MAGNITUDE.name: int(np.where(anchor_mask, variances, np.inf).argmin())}
    metallicity_mask = mask & ~anchor_mask & ladder.get_dependency_mask(Role.METALLICITY)
    if metallicity_mask.any():
        indices[METALLICITY.name] = int(metallicity_mask.argmax())
    is_slope = ladder.get_row_mask(Kind.CONSTRAINT) & (names == _SLOPE_ROW).to_numpy()
    return _SupersededRows(indices, mask | (is_slope & (variances > _MIN_NOMINAL_SLOPE_SD**2)))


def _get_row_system(ladder: Ladder, indices: Integers) -> LinearSystem:
    """Return the rows at ``indices`` without their correlations, and with every column."""
    return LinearSystem(
        ladder.y[indices],
        ladder.design[indices],
        Covariance(ladder.covariance.variances[indices]),
        ladder.parameters,
        ladder.rows.iloc[indices],
        ladder.row_ids[indices],
    )


def _build_offset_row(ladder: Ladder, name: str) -> LinearSystem:
    """Return a row that measures ``parallax_offset`` as 0 +- ``PARALLAX_OFFSET_SD``.

    It is in mas, so it has no host: a user's column on the Milky Way's magnitudes must omit it.
    """
    return LinearSystem(
        np.zeros(1),
        sparse.eye_array(1, format="csr"),
        Covariance(np.full(1, PARALLAX_OFFSET_SD**2)),
        (PARALLAX_OFFSET,),
        pd.DataFrame({"kind": [Kind.CONSTRAINT.value], "host": "", "name": name}),
        make_row_ids(
            1, np.array(list(name.encode())), ladder.row_ids[get_summary_mask(ladder.rows)]
        ),
    )


def _replace_summaries(
    ladder: Ladder, superseded: _SupersededRows, fit: MilkyWayFit, has_offset: bool
) -> Ladder:
    """Return ``ladder`` with the fit's data and covariance in its last rows.

    Those keep their ids, labels and columns, and any change to their data since they were loaded.
    """
    names = list(superseded.indices_by_parameter)
    ladder = replace(ladder, rows=record_summary_data(ladder.rows, ladder.y))
    system = _get_row_system(ladder, np.array(list(superseded.indices_by_parameter.values())))
    if has_offset:
        names.append(PARALLAX_OFFSET.name)
        system = concatenate_systems(system, _build_offset_row(ladder, PARALLAX_OFFSET.name))
    values = fit.mode[names].to_numpy()
    system = system._replace(
        y=values + np.nan_to_num(system.y - system.rows[SUMMARY_COLUMN].to_numpy()),
        covariance=as_covariance(fit.covariance.loc[names, names], len(names)),
        rows=system.rows.assign(**{SUMMARY_COLUMN: values}),
    )
    retained = _get_row_system(ladder, np.flatnonzero(~superseded.mask))._replace(
        covariance=ladder.covariance.select_rows(~superseded.mask)
    )
    joined = ladder.with_system(concatenate_systems(retained, system))
    # A user's column on a superseded row alone is empty now, and ``subset`` removes it.
    is_complete = len(np.unique(joined.design.indices)) == len(joined.parameters)
    return joined if is_complete else joined.subset(np.ones(len(joined.y), dtype=bool))


def with_milky_way(ladder: Ladder, fit: MilkyWayFit) -> Ladder:
    """Return ``ladder`` with the fit's (M_W, Z_W) in place of the rows that summarise parallaxes.

    The anchor is named "mw_refit", and models keep it as it is. Single stars are retained.
    """
    superseded = _find_superseded_rows(ladder, (_GAIA_ROW, MILKY_WAY_REFIT_ANCHOR))
    if superseded is None:
        raise InputError(
            f"The ladder has no anchor '{_GAIA_ROW}' for the fit to replace. Call with_milky_way "
            "before any cut that removes it."
        )
    ladder = _replace_summaries(ladder, superseded, fit, has_offset=False)
    is_anchor = ladder.rows.index == len(ladder.y) - len(superseded.indices_by_parameter)
    names = ladder.rows["name"].astype(object).mask(is_anchor, MILKY_WAY_REFIT_ANCHOR)
    return replace(ladder, rows=ladder.rows.assign(name=names))


def _refit_summaries(ladder: Ladder, distance_prior: str) -> Ladder:
    if ladder.parallaxes is None or not (superseded := _find_superseded_rows(ladder, [_GAIA_ROW])):
        return ladder
    fit = ladder.get_cached(fit_parallax_likelihood, distance_prior)
    refitted = _replace_summaries(ladder, superseded, fit, has_offset=True)
    if "colour" not in ladder.parallaxes or "colour" not in ladder.rows:
        return refitted
    names = [*superseded.indices_by_parameter, PARALLAX_OFFSET.name]
    colours = compute_likelihood_colours(ladder, distance_prior)[names]
    colour = np.r_[refitted.rows["colour"].to_numpy(float)[: -len(names)], colours]
    return replace(refitted, rows=refitted.rows.assign(colour=colour))


class _StarCorrections(NamedTuple):
    """The effect of integrating out each star's distance, for the rows in ``mask``.

    Attributes
    ----------
    magnitude, variance
        Added to the absolute magnitude and to its variance.
    offset_column
        The derivative of the row's mean by the offset, in mag / mas.
    offset_slope
        The derivative by the offset of the log prior density of the star's parallax, per mas.
    """

    mask: Mask
    magnitude: Floats
    variance: Floats
    offset_column: Floats
    offset_slope: Floats


def _compute_star_corrections(ladder: Ladder, distance_prior: str) -> _StarCorrections:
    """Return the mean and variance of each modulus, to fourth order in the fractional error.

    The prior on a true parallax is a power law. Its mean is the Lutz-Kelker correction.
    """
    mask = get_parallax_star_mask(ladder.rows)
    parallax, error = ladder.rows.loc[mask, ["parallax", "parallax_error"]].to_numpy(float).T
    power = 1 + DISTANCE_PRIOR_SLOPES[distance_prior] / _LOG_DISTANCE_PER_MAGNITUDE
    variance = (error / parallax) ** 2
    log_distance = (power + 0.5) * variance + (6 * power**2 + 10 * power + 3) / 4 * variance**2
    return _StarCorrections(
        mask,
        magnitude=-log_distance / _LOG_DISTANCE_PER_MAGNITUDE,
        variance=(3 * power + 2.5) * (variance / _LOG_DISTANCE_PER_MAGNITUDE) ** 2,
        offset_column=-1 / (_LOG_DISTANCE_PER_MAGNITUDE * parallax),
        offset_slope=-power / parallax,
    )


def _refit_stars(ladder: Ladder, distance_prior: str) -> Ladder:
    if not has_parallax_stars(ladder):
        return ladder
    corrections = _compute_star_corrections(ladder, distance_prior)
    magnitude, variance, column = np.zeros((3, len(ladder.y)))
    magnitude[corrections.mask] = corrections.magnitude
    variance[corrections.mask] = corrections.variance
    column[corrections.mask] = corrections.offset_column
    system = ladder.system._replace(
        y=ladder.y + magnitude, covariance=ladder.covariance.add_diagonal(variance)
    )
    return ladder.with_system(append_columns(system, {PARALLAX_OFFSET: column}))


def _refit_milky_way(ladder: Ladder, distance_prior: str) -> Ladder:
    if PARALLAX_OFFSET in ladder.parameters:  # the final ladder of another model
        return ladder
    refitted = _refit_summaries(_refit_stars(ladder, distance_prior), distance_prior)
    if refitted is ladder or PARALLAX_OFFSET.name in refitted.priors:
        return refitted
    # The default prior is an external measurement, so it is a row, which mocks draw again.
    prior_row = _build_offset_row(ladder, "parallax_offset_prior")
    return refitted.with_system(concatenate_systems(refitted.system, prior_row))


def _build_release_contribution(ladder: Ladder) -> Contribution:
    if not has_parallax_stars(ladder):
        return EMPTY_CONTRIBUTION
    corrections = _compute_star_corrections(ladder, "modulus")
    weights = 1 / ladder.covariance.variances[corrections.mask]
    warning = (
        f"The parallaxes of {len(weights)} Milky Way Cepheids are inverted directly, with no "
        "offset. milky_way='refit' fits parallax_offset, and applies a mean Lutz-Kelker correction "
        f"of {np.average(corrections.magnitude, weights=weights):.3f} mag."
    )
    return Contribution(warnings=(warning,))


def _build_refit_contribution(ladder: Ladder, distance_prior: str) -> Contribution:
    coefficients = {}
    if has_parallax_stars(ladder):
        slopes = _compute_star_corrections(ladder, distance_prior).offset_slope
        coefficients[PARALLAX_OFFSET.name] = float(slopes.sum())
    unchanged_mask = ladder.parallax_summary_mask & ladder.measured_mask
    names = set(ladder.rows["name"][unchanged_mask]) - {MILKY_WAY_REFIT_ANCHOR}
    if (ladder.rows["name"] == PARALLAX_OFFSET.name).any():
        names = names - {_GAIA_ROW} if _GAIA_ROW in names else set()
    warning = (
        f"The Milky Way's anchor {format_names(sorted(map(str, names)))} is used as published: the "
        "ladder has no parallaxes from which to refit it under the distance prior."
    )
    return Contribution(linear_coefficients=coefficients, warnings=(warning,) if names else ())


@dataclass(frozen=True)
class MilkyWayRung(OptionComponent):
    """Refits the rows that rest on parallaxes, if ``milky_way`` is "refit". Others are retained."""

    distance_prior: str
    option = "milky_way"
    stage = Stage.ROWS

    @classmethod
    def from_options(cls, options: ResolvedOptions, ladder: Ladder) -> Self | None:
        return cls(options.milky_way, options.distance_prior) if options.milky_way else None

    def transform_ladder(self, ladder: Ladder) -> Ladder:
        if self.value != "refit":
            return ladder
        if not _has_parallaxes(ladder) and PARALLAX_OFFSET not in ladder.parameters:
            raise InputError(
                "milky_way='refit', but this ladder has no Milky Way parallaxes. R22 has them; "
                "give your own Cepheids the columns parallax and parallax_error."
            )
        return ladder.get_cached(_refit_milky_way, self.distance_prior)

    def build_contribution(self, context: ModelContext) -> Contribution:
        if self.value != "refit":
            return context.ladder.get_cached(_build_release_contribution)
        return context.ladder.get_cached(_build_refit_contribution, self.distance_prior)

    def restrict_to(self, old: Ladder, new: Ladder) -> Self | None:
        return None if _has_parallaxes(old) and not _has_parallaxes(new) else self


def _has_parallaxes(ladder: Ladder) -> bool:
    return ladder.parallaxes is not None or ladder.get_cached(has_parallax_stars)
