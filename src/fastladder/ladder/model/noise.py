"""Each row's noise in a model: Gaussian or robust, with a fixed or a free intrinsic scatter."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NoReturn, cast

import numpy as np
import pandas as pd
from scipy import sparse

from fastladder.errors import InputError, format_names, require_choice
from fastladder.galaxies import normalise_host_name
from fastladder.inference.noise_distributions import NoiseDistribution, select_distribution
from fastladder.ladder.components.resolved_options import ResolvedOptions
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.schema import Kind, Parameter, Role
from fastladder.ladder.model.block_splits import (
    BlockSplit,
    find_light_curve_groups,
    split_dense_block,
    split_low_rank_block,
)
from fastladder.linalg.covariance import (
    CachedSplit,
    Covariance,
    Dense,
    LowRank,
    Split,
    stack_sparse_columns,
)
from fastladder.linalg.row_groups import (
    GroupTransform,
    RowGroup,
    add_object_variances,
    merge_into_blocks,
)
from fastladder.options.ladder import ROBUST_KINDS, Scatter
from fastladder.validation import Floats, Integers, Mask

SUPERNOVA_SCATTER_KEY = "supernovae"  # in a dict of scatters, beside the Cepheids' hosts


@dataclass
class Noise:
    """The rows' noise once the shared factors' amplitudes are parameters.

    Attributes
    ----------
    marginal
        The ladder's covariance with any fixed scatter added.
    conditional
        The same, given the amplitudes. Robust rows and rows of free scatter are independent in it,
        except that the light curves of one supernova are correlated with each other.
    transform
        The map from those light curves to their mean and contrasts, which are independent. The
        heavy tail and the scatter act on the mean.
    factors
        Shape (rows, factors), with standard normal priors on their amplitudes.
    robust
        The mask of the rows that have ``distribution``.
    scatter_indices
        Each row's index in ``scatter_parameters``, or -1.
    splits
        The splits of the dense blocks, keyed by their index in the covariance's blocks.
    """

    marginal: Covariance
    conditional: Covariance
    transform: GroupTransform
    factors: sparse.csr_array
    amplitudes: tuple[Parameter, ...]
    robust: Mask
    scatter_indices: Integers
    scatter_parameters: tuple[Parameter, ...]
    distribution: NoiseDistribution
    splits: Mapping[int, Split]

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return (*self.amplitudes, *self.scatter_parameters)

    @property
    def scatter_names(self) -> list[str]:
        return [parameter.name for parameter in self.scatter_parameters]

    @property
    def non_gaussian_mask(self) -> Mask:
        """The mask of the rows whose log-likelihood is not a fixed quadratic form."""
        return self.robust | (self.scatter_indices >= 0)

    @property
    def heavy_tail_mask(self) -> Mask:
        """The mask of the rows of ``transform`` that have ``distribution``."""
        return self.robust & ~self.transform.contrast_mask

    @property
    def transformed_scatter_indices(self) -> Integers:
        """``scatter_indices`` for the rows of ``transform``."""
        return np.where(self.transform.contrast_mask, -1, self.scatter_indices)

    def add_scatter(self, covariance: Covariance, variances: Floats) -> Covariance:
        """Return ``covariance`` plus ``variances``, (rows,), common to a supernova's rows."""
        return add_object_variances(covariance, variances, self.transform.mean_indices)

    def marginalise_factors(self) -> Noise:
        """Return this noise with the whole covariance as ``conditional``, and no factors."""
        transform = GroupTransform((), self.marginal.variances)
        return replace(
            self, conditional=self.marginal, transform=transform, factors=self.factors[:, :0]
        )

    def compute_scatter_variances(self, log_scatter: Floats) -> Floats:
        """Return the variance, in mag^2, that the free scatters add to each row."""
        return np.r_[100.0**log_scatter, 0.0][self.scatter_indices]

    def attach_cached_split(self, ladder: Ladder, any_design: bool = False) -> Ladder:
        """Return ``ladder`` with this noise's splits attached, so that its subsets reuse them.

        A model with further columns computes a new split, unless ``any_design`` is true, which
        gives two models identical noise.
        """
        if not self.splits:
            return ladder
        blocks = list(ladder.covariance.blocks)
        for block_index, split in self.splits.items():
            attached = split._replace(design=None) if any_design else split
            blocks[block_index] = CachedSplit.from_block(cast(Dense, blocks[block_index]), attached)
        return replace(ladder, covariance=Covariance(ladder.covariance.variances, blocks))

    def describe(self, ladder: Ladder) -> dict[str, Any]:
        """Return the robust row counts, the factor rank and the split's relative variance error.

        ``gaussian_rows`` has the first and last index of each run of rows that are not robust.
        """
        if not self.non_gaussian_mask.any():
            return {}
        grouped = pd.Series(self.robust).groupby(ladder.rows["kind"].to_numpy(), sort=False)
        edges = np.flatnonzero(np.diff(np.r_[True, self.robust, True])).reshape(-1, 2)
        variances = self.conditional.variances + self.factors.power(2).sum(axis=1)
        error = np.abs(variances / self.marginal.variances - 1).max()
        return {
            "robust_rows": {
                kind: {"robust": int(rows.sum()), "rows": len(rows)} for kind, rows in grouped
            },
            "gaussian_rows": (edges - [0, 1]).tolist(),
            "factor_rank": len(self.amplitudes),
            "variance_error": round(float(error), 4),
        }


def _get_requested_robust_mask(ladder: Ladder, options: ResolvedOptions) -> Mask:
    robust, has_volume_prior = options.robust, options.distance_prior == "volume"
    if not robust:
        return np.zeros(len(ladder.y), dtype=bool)
    requested = ladder.measured_mask.copy()
    if isinstance(robust, tuple):
        if has_volume_prior and "anchors" in robust:
            raise InputError(
                "Robust anchors cannot be combined with distance_prior='volume': that prior grows "
                "faster than their power-law tails decay, so the posterior is improper. Remove "
                "'anchors' from robust."
            )
        kinds = ladder.rows["kind"]
        for name in robust:
            if not (kinds == ROBUST_KINDS[name]).any():
                raise InputError(f"robust includes {name!r}, but the ladder has no such rows.")
        requested &= kinds.isin([ROBUST_KINDS[name] for name in robust]).to_numpy()
    if has_volume_prior:
        is_anchor_distance = (ladder.rows["host"] == ladder.rows.get("anchor")).to_numpy()
        # On a flow row both are empty, and so equal.
        is_anchor_distance = is_anchor_distance & ladder.host_distance_mask
        requested &= ~(ladder.scale_setting_mask | is_anchor_distance)
    return requested


def _resolve_row_scatter(
    ladder: Ladder, scatter: Scatter
) -> tuple[Floats, Integers, list[Parameter]]:
    """Return each row's fixed variance and free-scatter index, and the scatter parameters."""
    if scatter is None:
        return np.zeros(len(ladder.y)), np.full(len(ladder.y), -1), []
    stars = ladder.star_mask
    codes, hosts = pd.factorize(ladder.rows["host"][stars])
    names = [f"log_scatter_{host}".rstrip("_") for host in hosts]
    row_codes = np.full(len(ladder.y), -1)
    row_codes[stars] = codes
    if isinstance(scatter, Mapping):
        by_host: dict[str, Any] = {
            normalise_host_name(host): value for host, value in scatter.items()
        }
        if scatter is not ladder.scatter:  # the ladder's default may name hosts that were cut
            for host in by_host:
                require_choice("host in scatter", host, [*hosts, SUPERNOVA_SCATTER_KEY])
        default = None if isinstance(ladder.scatter, Mapping) else ladder.scatter
        settings = [by_host.get(host, default) for host in hosts]
        if by_host.get(SUPERNOVA_SCATTER_KEY) is not None:
            supernova_mask = ladder.get_row_mask(Kind.SUPERNOVA)
            if supernova_mask.any():
                row_codes[supernova_mask] = len(settings)
                settings.append(by_host[SUPERNOVA_SCATTER_KEY])
                names.append(f"log_scatter_{SUPERNOVA_SCATTER_KEY}")
            elif scatter is not ladder.scatter:
                raise InputError(
                    f"scatter includes {SUPERNOVA_SCATTER_KEY!r}, but the ladder has no such rows."
                )
    else:
        settings = [scatter] * len(hosts)
    for value in settings:
        if value not in (None, "free") and not (
            isinstance(value, Real) and 0 <= float(value) < math.inf
        ):
            raise InputError(f"scatter must be 'free' or a magnitude of 0 or more, not {value!r}.")
    is_free = np.array([value == "free" for value in settings], dtype=bool)
    fixed_variances = np.array([v**2 if isinstance(v, Real) else 0.0 for v in (*settings, None)])
    free_indices = np.r_[np.where(is_free, np.cumsum(is_free) - 1, -1), -1]
    scatters = [
        Parameter(name, Role.SCATTER, host)
        for name, host, value in zip(names, [*hosts, ""], settings, strict=False)
        if value == "free"
    ]
    return fixed_variances[row_codes], free_indices[row_codes], scatters


def _raise_unsplittable(ladder: Ladder, rows: Integers, robust: Mask, is_free: Mask) -> NoReturn:
    """Raise ``InputError`` for a block whose ``rows`` have no split, and name the remedy."""
    kinds = ladder.rows["kind"]
    block_kinds = kinds[rows].unique()
    if is_free[rows].any():
        request, remedy = "have a free scatter", "Give them a fixed value in scatter="
    else:
        other_kinds = set(kinds[robust]) - set(block_kinds)
        names = tuple(name for name, kind in ROBUST_KINDS.items() if kind in other_kinds)
        request, remedy = "be robust", f"To fit them as Gaussian, pass robust={names or False!r}"
    raise InputError(
        f"The correlated {format_names(block_kinds)} rows {format_names(rows, 3)} cannot "
        f"{request}: their covariance does not split into independent noise and shared factors. "
        f"{remedy}."
    )


def _make_amplitude_parameters(
    factors: sparse.csc_array, hosts: np.ndarray
) -> tuple[Parameter, ...]:
    counts: Counter[str] = Counter()
    result = []
    for rows in np.split(factors.indices, factors.indptr[1:-1])[: factors.shape[1]]:
        factor_hosts = set(hosts[rows])
        host = factor_hosts.pop() if len(factor_hosts) == 1 else ""
        counts[host] += 1
        suffix = f"_{counts[host]}" if counts[host] > 1 else ""
        result.append(Parameter(f"factor_{host or 'shared'}{suffix}", Role.FACTOR, host))
    return tuple(result)


def build_noise(
    ladder: Ladder, options: ResolvedOptions, scatter: Scatter, design: sparse.csr_array
) -> Noise:
    """Return the noise of the rows of ``ladder``.

    ``design`` has every column of the rows' mean, since a split preserves their Gaussian fit.
    """
    robust = _get_requested_robust_mask(ladder, options)
    fixed_variances, free_indices, scatters = _resolve_row_scatter(ladder, scatter)
    is_free = free_indices >= 0
    non_gaussian_mask = robust | is_free
    supernova_mask = ladder.get_row_mask(Kind.SUPERNOVA)
    supernova_variances = np.where(supernova_mask, fixed_variances, 0.0)
    star_variances = fixed_variances - supernova_variances
    unscattered = ladder.covariance.add_diagonal(star_variances)  # but for the stars
    block_splits: dict[int, BlockSplit] = {}
    block_order = np.argsort([len(block.rows) for block in unscattered.blocks], kind="stable")
    for block_index in block_order.tolist():
        block = unscattered.blocks[block_index]
        if not non_gaussian_mask[block.rows].any():
            continue
        is_grouped = bool((non_gaussian_mask & supernova_mask)[block.rows].any())
        block_splits[block_index] = (
            split_low_rank_block(ladder, block, is_grouped)
            if isinstance(block, LowRank)
            else split_dense_block(ladder, block_index, block, design, star_variances, is_grouped)
        ) or _raise_unsplittable(ladder, block.rows, robust, is_free)
    marginal = _add_supernova_scatter(ladder, unscattered, supernova_variances)

    variances = marginal.variances.copy()
    groups, factor_parts = [], []
    for block_index, split in block_splits.items():
        rows = marginal.blocks[block_index].rows
        variances[rows] = split.variances + supernova_variances[rows]
        factor_parts.append((split.factors, rows))
        groups += [
            RowGroup(group.rows, group.matrix + supernova_variances[group.rows[0]])
            for group in split.groups
        ]
    unsplit_blocks = [marginal.blocks[index] for index in block_order if index not in block_splits]
    conditional = Covariance(variances, [*unsplit_blocks, *merge_into_blocks(groups)])
    factors = stack_sparse_columns(factor_parts, len(variances))
    return Noise(
        marginal=marginal,
        conditional=conditional,
        transform=GroupTransform(groups, conditional.variances),
        factors=factors,
        amplitudes=_make_amplitude_parameters(factors.tocsc(), ladder.rows["host"].to_numpy()),
        robust=robust,
        scatter_indices=free_indices,
        scatter_parameters=tuple(scatters),
        distribution=select_distribution(options),
        splits={index: entry.split for index, entry in block_splits.items() if entry.split},
    )


def _add_supernova_scatter(ladder: Ladder, covariance: Covariance, variances: Floats) -> Covariance:
    """Return ``covariance`` plus ``variances``, (rows,), common to each supernova's rows."""
    if not variances.any():
        return covariance
    object_indices = np.arange(len(variances))
    for block in covariance.blocks:
        if variances[block.rows].any():
            for indices in find_light_curve_groups(ladder, block):
                object_indices[block.rows[indices]] = block.rows[indices[0]]
    return add_object_variances(covariance, variances, object_indices)
