"""Lay out a sparse linear system for the kernel in ``rows``, from its sparsity alone."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fastladder_kernels.density import DensityTerm, allocate_aligned_zeros
from fastladder_kernels.maths.noise_distributions import GAUSSIAN, GAUSSIAN_SHAPE, NoiseShape
from fastladder_kernels.matrices.sparse_rows import SparseRows
from fastladder_kernels.runtime.memory import Array
from fastladder_kernels.runtime.simd import WIDTH, pad_size
from fastladder_kernels.terms.rows import SHAPE_OFFSET, evaluate_independent_rows

_MAX_MERGED_ROWS = 2  # a group this small is cheaper in a tile shared with other groups


class RowNoise(NamedTuple):
    """Each row's standard deviation, whether it is robust, and its free scatter."""

    sigma: Array
    robust: Array
    scatter_indices: Array  # the index of each row's log10(s), or -1
    shape: NoiseShape  # of the robust rows


class Tiling(NamedTuple):
    """A term, which stores its data as ``floats[slots] = weights * y``."""

    term: DensityTerm
    slots: Array
    weights: Array


def tile_rows(ndim: int, design: SparseRows, y: Array, noise: RowNoise, residuals: Array) -> Tiling:
    """Pack the rows. Approximate ``residuals`` sort the outliers into as few tiles as possible."""
    sigma, robust, scatter_indices, shape = noise
    families = np.where(robust, shape.family, GAUSSIAN)
    weights = math.sqrt(0.5) / sigma
    slots = np.empty(len(y), dtype=np.int64)
    tiles, constants, headers = [], [], []
    end = WIDTH
    for rows in _merge_small_groups(
        _group_rows(design, families, scatter_indices, np.abs(residuals) / sigma),
        families,
        scatter_indices,
    ):
        first = rows[0]
        columns, block = _extract_dense_block(design, rows)
        is_constant = (block == block[0]).all(axis=0)
        is_varying = ~is_constant

        table = np.zeros((pad_size(len(rows)), 2 + np.count_nonzero(is_varying)))
        table[: len(rows)] = np.column_stack([y[rows], np.ones(len(rows)), block[:, is_varying]])
        table[: len(rows)] *= weights[rows, None]
        tiles.append(table.reshape(-1, WIDTH, table.shape[1]).transpose(0, 2, 1).ravel())
        tile, lane = np.divmod(np.arange(len(rows)), WIDTH)
        slots[rows] = end + tile * WIDTH * table.shape[1] + lane
        end += table.size

        constants.append(block[0, is_constant])
        counts = [
            len(table) // WIDTH,
            families[first],
            scatter_indices[first],
            is_constant.sum(),
            is_varying.sum(),
        ]
        headers.append(np.concatenate([counts, columns[is_constant], columns[is_varying]]))

    floats = allocate_aligned_zeros(end + sum(map(len, constants)))
    floats[0] = np.sum(
        np.where(robust, shape.log_density_at_zero, GAUSSIAN_SHAPE.log_density_at_zero)
        - np.log(sigma)
    )
    floats[SHAPE_OFFSET : SHAPE_OFFSET + 1 + len(shape.parameters)] = shape.power, *shape.parameters
    np.concatenate(tiles + constants, out=floats[WIDTH:])
    integers = np.concatenate([[ndim, len(headers), end], *headers]).astype(np.int64)
    return Tiling(DensityTerm(evaluate_independent_rows, floats, integers), slots, weights)


def _group_rows(
    design: SparseRows, families: Array, scatter_indices: Array, z_scores: Array
) -> Iterator[Array]:
    """Yield the rows that share their columns, noise family and scatter, by ascending z-score."""
    counts = np.diff(design.starts)
    for count in np.unique(counts):
        rows = np.flatnonzero(counts == count)
        keys = [families[rows], scatter_indices[rows]]
        keys += [design.columns[design.starts[rows] + k] for k in range(count)]
        order = np.lexsort([z_scores[rows], *keys])
        changes = np.any([np.diff(key[order]) != 0 for key in keys], axis=0)
        yield from np.split(rows[order], 1 + np.flatnonzero(changes))


def _merge_small_groups(
    groups: Iterable[Array], families: Array, scatter_indices: Array
) -> Iterator[Array]:
    """Yield the groups, with small ones (such as a host's supernova) merged into single tiles."""
    small_groups = defaultdict(list)
    for rows in groups:
        if len(rows) > _MAX_MERGED_ROWS:
            yield rows
        else:
            small_groups[families[rows[0]], scatter_indices[rows[0]]].append(rows)
    for parts in small_groups.values():
        rows = np.concatenate(parts)
        yield from np.split(rows, range(WIDTH, len(rows), WIDTH))


def _extract_dense_block(design: SparseRows, rows: Array) -> tuple[Array, Array]:
    """Return the columns that ``rows`` use, and the dense submatrix of those rows and columns."""
    starts = design.starts[rows]
    counts = design.starts[rows + 1] - starts
    if len(rows) > WIDTH:  # then they all have the same columns
        entries = starts[:, None] + np.arange(counts[0])
        return design.columns[entries[0]], design.values[entries]
    entries = np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)
    columns, dense_indices = np.unique(design.columns[entries], return_inverse=True)
    block = np.zeros((len(rows), len(columns)))
    block[np.repeat(np.arange(len(rows)), counts), dense_indices] = design.values[entries]
    return columns, block
