"""Weighted medians of one set of draws, under many products of powers of their factors."""

import numpy as np

from fastladder_kernels.runtime.compilation import compile_inline, compile_kernel
from fastladder_kernels.runtime.memory import Array, Pointer, get_pointer
from fastladder_kernels.runtime.simd import WIDTH, Vector, broadcast, fma, load, store, sum_lanes

BIN_SIZE = 128  # draws; the powers that neighbouring multisets use then stay in the L1 cache


@compile_inline
def _sum_bin(powers: Pointer, rows: Pointer, count: int, squares: Vector) -> tuple[float, Vector]:
    """Return one bin's sum of the product of some ``rows`` of ``powers``, and of its square."""
    sums = broadcast(0.0)
    for start in range(0, BIN_SIZE, 4 * WIDTH):
        a = b = c = d = broadcast(1.0)
        for k in range(count):
            row = get_pointer(powers, rows[k] + start)
            a, b = a * load(row, 0), b * load(row, WIDTH)
            c, d = c * load(row, 2 * WIDTH), d * load(row, 3 * WIDTH)
        sums += (a + b) + (c + d)
        squares += fma(a, a, b * b) + fma(c, c, d * d)
    return sum_lanes(sums), squares


@compile_kernel
def compute_weighted_medians(factors: Array, edges: Array, counts: Array, out: Array) -> None:
    """Fill ``out[k]`` with the median and Kish's effective size under prod(factors ** counts[k]).

    ``factors`` has shape (bins, factors, ``BIN_SIZE``), for draws in ascending order, and ``edges``
    holds the values between the bins. Within a bin the weight is taken as uniform.
    """
    bin_count, (multiset_count, factor_count), max_power = len(factors), counts.shape, counts.max()
    buffer = np.empty((factor_count * max_power + 1) * BIN_SIZE)
    rows, row_counts = (
        np.empty((multiset_count, factor_count), np.int64),
        np.zeros(multiset_count, np.int64),
    )
    for k in range(multiset_count):
        for j in range(factor_count):
            if counts[k, j]:
                rows[k, row_counts[k]] = (j * max_power + counts[k, j] - 1) * BIN_SIZE
                row_counts[k] += 1

    cumulative, squares = (
        np.zeros((bin_count + 1, multiset_count)),
        np.zeros(multiset_count * WIDTH),
    )
    for b in range(bin_count):
        # On a cache line. Taken inside the loop, since a pointer does not keep its array alive.
        powers = get_pointer(buffer, -np.int64(buffer.ctypes.data) % 64 // 8)
        for j in range(factor_count):
            for i in range(0, BIN_SIZE, WIDTH):
                power = factor = load(get_pointer(factors, (b * factor_count + j) * BIN_SIZE), i)
                for n in range(max_power):
                    store(powers, (j * max_power + n) * BIN_SIZE + i, power)
                    power *= factor
        for k in range(multiset_count):
            multiset_squares = get_pointer(squares, k * WIDTH)
            mass, updated = _sum_bin(
                powers,
                get_pointer(rows, k * factor_count),
                row_counts[k],
                load(multiset_squares, 0),
            )
            cumulative[b + 1, k] = cumulative[b, k] + mass
            store(multiset_squares, 0, updated)

    for k in range(multiset_count):
        half, low, high = cumulative[bin_count, k] / 2, 0, bin_count
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if cumulative[middle, k] < half else (low, middle)
        fraction = (half - cumulative[low, k]) / (cumulative[high, k] - cumulative[low, k])
        out[k, 0] = edges[low] + fraction * (edges[high] - edges[low])
        out[k, 1] = 4 * half * half / squares[k * WIDTH : (k + 1) * WIDTH].sum()
