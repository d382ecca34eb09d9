"""``ResolvedOptions``: a model's options, with every default that depends on others filled in."""

import pickle
from typing import Any, Self

lazy import cloudpickle

from fastladder.errors import InputError
from fastladder.ladder.components.prepared_ladder import PreparedLadder
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.parallaxes import get_parallax_star_mask
from fastladder.ladder.data.schema import PARALLAX_OFFSET
from fastladder.options.ladder import DISTRIBUTION_OPTIONS, Options

MILKY_WAY_REFIT_ANCHOR = "mw_refit"  # the name of the anchor row from with_milky_way


class ResolvedOptions(Options):
    """The fields of ``Options`` as a model applies them to one ladder.

    Attributes
    ----------
    robust
        True if a distribution such as ``student`` is set and the user named no kinds of row.
    keep_rejected
        True if a robust or clipped model has a ladder with rejected stars.
    milky_way
        "release" or "refit" if the ladder has parallaxes. It is "refit" under the volume prior, and
        if ``priors`` or ``fixed`` names ``parallax_offset``.
    scatter
        The ladder's own if the user gave None.
    """

    @classmethod
    def from_options(cls, options: Options, ladder: Ladder) -> Self:
        """Resolve ``options`` for a model of ``ladder``."""
        robust = options.robust
        for name in DISTRIBUTION_OPTIONS:
            robust = robust or getattr(options, name) is not None
        keeps_outliers = bool(robust or options.clip) or isinstance(ladder, PreparedLadder)
        resolved = object.__new__(cls)  # the values are valid, and __init__ is slow
        vars(resolved).update(
            vars(options),
            robust=robust,
            keep_rejected=options.keep_rejected
            or (keeps_outliers and ladder.get_cached(has_rejected_rows)),
            milky_way=options.milky_way or _get_default_milky_way(ladder, options),
            scatter=ladder.scatter if options.scatter is None else options.scatter,
        )
        return resolved

    def override(self, **values: Any) -> Self:
        """Return a copy with ``values``, which are neither validated nor resolved."""
        return _restore_options(type(self), vars(self) | values)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_options, (type(self), cloudpickle.dumps(vars(self)))


def _restore_options[Resolved: ResolvedOptions](
    cls: type[Resolved], values: dict[str, Any]
) -> Resolved:
    options = object.__new__(cls)
    vars(options).update(values)
    return options


def _unpickle_options(cls: type[ResolvedOptions], state: bytes) -> ResolvedOptions:
    return _restore_options(cls, pickle.loads(state))


def has_rejected_rows(ladder: Ladder) -> bool:
    """Return whether the data's authors left any row out of their own Gaussian fit."""
    return bool(ladder.rejected.any())


def _is_milky_way_refitted(ladder: Ladder) -> bool:
    return bool((ladder.rows["name"][ladder.scale_setting_mask] == MILKY_WAY_REFIT_ANCHOR).any())


def has_parallax_stars(ladder: Ladder) -> bool:
    """Return whether any row is a Milky Way Cepheid with its own parallax."""
    return "parallax" in ladder.rows and bool(get_parallax_star_mask(ladder.rows).any())


def _is_parallax_offset_requested(ladder: Ladder, options: Options) -> bool:
    """Return whether ``parallax_offset`` has a prior or a value, and is not the user's own."""
    name = PARALLAX_OFFSET.name
    if name not in options.priors and name not in options.fixed:
        return False
    term_names = (entry for term in options.terms for entry in getattr(term, "parameters", ()))
    return name not in {*ladder.names, *options.columns, *term_names}


def _get_default_milky_way(ladder: Ladder, options: Options) -> str | None:
    is_volume = options.distance_prior == "volume"
    has_stars = ladder.get_cached(has_parallax_stars)
    if not (is_volume or has_stars or ladder.parallaxes is not None):
        return None
    if ladder.get_cached(_is_milky_way_refitted):
        if not has_stars:
            return None
    elif is_volume and ladder.parallaxes is None and ladder.parallax_summary_mask.any():
        raise InputError(
            "The volume prior must reach the Milky Way's Cepheids too, but this ladder holds only "
            "their result, and not their parallaxes. Give from_matrices the parallaxes, or leave "
            "those rows as they are with milky_way='release'."
        )
    elif ladder.parallaxes is None and not has_stars:
        return None
    has_offset = PARALLAX_OFFSET in ladder.parameters
    is_refit = is_volume or has_offset or _is_parallax_offset_requested(ladder, options)
    return "refit" if is_refit else "release"
