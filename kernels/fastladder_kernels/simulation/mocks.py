"""Generate mock data vectors, or linear statistics of them, from counter-based random numbers.

A mock is linear in its *coefficients*: the parameters, then the amplitudes of shared noise factors,
then one noise value per row. The matrix that maps them to data is stored in blocks of 32 rows with
only their non-zero columns, which suits both a sparse design and a dense Cholesky factor. Every
mock undergoes the same operations in the same order, whatever its position in a batch.
"""

import math
from typing import NamedTuple

import numpy as np

from fastladder_kernels.density import allocate_aligned_zeros
from fastladder_kernels.maths.elementary import add_scaled, copy_floats, multiply_vector_matrix
from fastladder_kernels.maths.noise_distributions import NoiseShape, transform_normal_noise
from fastladder_kernels.maths.random import Purpose, fill_normal, fill_uniform
from fastladder_kernels.matrices.sparse_rows import SparseRows
from fastladder_kernels.runtime.compilation import compile_helper, compile_inline, compile_kernel
from fastladder_kernels.runtime.memory import Array, Pointer, get_pointer
from fastladder_kernels.runtime.simd import (
    REGISTER_COUNT,
    WIDTH,
    Vector,
    broadcast,
    fma,
    load,
    store,
    sum_lanes,
)

BLOCK_ROWS = 4 * WIDTH  # rows that share their columns
MOCK_BATCH_SIZE = 4  # mocks that are multiplied together
WORKSPACE_ROWS = 4  # of the buffer, after the mocks' coefficients
Z_SCORE_STEP = 2.0**-8  # between the z-scores of ``MockSpec.noise_quantiles``
# Vectors of a block that are processed at a time: their sums fill half the registers.
_VECTORS_PER_STRIP = REGISTER_COUNT // 2 // MOCK_BATCH_SIZE


class Outliers(NamedTuple):
    """Injected outliers: a fraction of ``rows`` have their noise scaled by a uniform factor."""

    rows: Array  # 1 for an eligible row
    fraction: float
    min_factor: float
    max_factor: float


class Cut(NamedTuple):
    """A selection cut: noise correlates with a latent normal variable below ``threshold``."""

    rows: Array  # 1 where it applies
    threshold: float
    correlation: float  # 0 for no cut


class MockSpec(NamedTuple):
    """The distribution of the coefficients. Row vectors are zero-padded to ``BLOCK_ROWS``."""

    parameter_table: Array  # parameter vectors to choose from, padded
    covariance_sqrt: Array  # transposed square root of the covariance about them, padded; or empty
    noise_start: int  # where the rows' coefficients begin
    scale: Array  # each row's independent standard deviation; 1 in a dense block
    scatter_indices: Array  # its index of log10(scatter) among the parameters, or -1; or empty
    robust: Array  # 0, or for a robust row 1 plus its row of ``noise_quantiles``; or empty
    noise_shape: NoiseShape  # of the robust rows
    noise_quantiles: Array  # tables of abs(noise) by z-score, which override the shape; or empty
    outliers: Outliers
    cut: Cut


class BlockedMatrix(NamedTuple):
    """data = offset + independent_sd * noise + matrix @ coefficients, for standardised noise."""

    offset: Array
    independent_sd: Array  # 0 in a dense block, else the scale
    starts: Array
    columns: Array
    values: Array  # (BLOCK_ROWS // WIDTH, len(columns), WIDTH): contiguous for each vector


def pack_blocked_matrix(
    offset: Array, independent_sd: Array, matrix: SparseRows, column_count: int
) -> BlockedMatrix:
    """Pack ``matrix`` in blocks of rows. ``offset`` and ``independent_sd`` must be padded."""
    rows = np.repeat(np.arange(len(matrix.starts) - 1), np.diff(matrix.starts))
    keys, slots = np.unique(rows // BLOCK_ROWS * column_count + matrix.columns, return_inverse=True)
    values = allocate_aligned_zeros(BLOCK_ROWS // WIDTH, len(keys), WIDTH)
    values[rows % BLOCK_ROWS // WIDTH, slots, rows % WIDTH] = matrix.values
    starts = np.searchsorted(keys // column_count, np.arange(len(offset) // BLOCK_ROWS + 1))
    return BlockedMatrix(offset, independent_sd, starts, keys % column_count, values)


@compile_inline
def _draw_coefficients(
    spec: MockSpec, seed: int, mock: int, out: Pointer, workspace: Pointer
) -> None:
    """Write one mock's coefficients."""
    count = spec.noise_start + len(spec.scale)
    fill_normal((seed, Purpose.MOCK_NOISE.value, mock), count, out)
    _draw_parameters(spec, seed, mock, out, workspace)
    noise = get_pointer(out, spec.noise_start)
    if spec.cut.correlation != 0.0:
        _apply_cut(spec.cut, seed, mock, noise, workspace)
    if len(spec.noise_quantiles):
        _map_noise_quantiles(spec.noise_quantiles, spec.robust, noise)
    elif len(spec.robust):
        stream = (seed, Purpose.MOCK_TAILS.value, mock)
        transform_normal_noise(spec.noise_shape, spec.robust, stream, noise, workspace)
    if spec.outliers.fraction > 0.0:
        _add_outliers(spec.outliers, seed, mock, noise, workspace)
    _add_scatter(spec, out, noise)


@compile_inline
def _draw_parameters(
    spec: MockSpec, seed: int, mock: int, out: Pointer, workspace: Pointer
) -> None:
    """Turn the normal numbers at ``out`` into a draw about a random row of the table."""
    size = spec.parameter_table.shape[1]
    choice = 0
    if len(spec.parameter_table) > 1:
        fill_uniform((seed, Purpose.MOCK_PARAMETERS.value, mock), 1, workspace)
        choice = int(workspace[0] * len(spec.parameter_table))
    centre = get_pointer(spec.parameter_table, choice * size)
    if len(spec.covariance_sqrt):
        multiply_vector_matrix(out, get_pointer(spec.covariance_sqrt, 0), size, size, workspace)
        add_scaled(centre, 1.0, workspace, size, out)
    else:
        copy_floats(centre, size, out)


@compile_helper
def _apply_cut(cut: Cut, seed: int, mock: int, noise: Pointer, workspace: Pointer) -> None:
    """Redraw each row's latent variable until it is below the threshold, and mix it in."""
    row_count = len(cut.rows)
    latent = workspace
    pending = get_pointer(workspace, row_count)
    copy_floats(get_pointer(cut.rows, 0), row_count, pending)
    independent_scale = math.sqrt(1 - cut.correlation * cut.correlation)
    attempt = 0
    finished = False
    while not finished:
        fill_normal((seed, Purpose.MOCK_CUT.value + attempt, mock), row_count, latent)
        attempt += 1
        finished = True
        for i in range(row_count):
            if pending[i] and latent[i] < cut.threshold:
                noise[i] = cut.correlation * latent[i] + independent_scale * noise[i]
                pending[i] = 0.0
            elif pending[i]:
                finished = False


@compile_helper
def _map_noise_quantiles(quantiles: Array, robust: Array, noise: Pointer) -> None:
    """Map the robust rows' normal noise to the symmetric distributions that are tabulated."""
    tables, table_numbers = get_pointer(quantiles, 0), get_pointer(robust, 0)
    length = quantiles.shape[1]
    for i in range(len(robust)):
        if table_numbers[i]:
            step = min(int(abs(noise[i]) / Z_SCORE_STEP), length - 1)
            noise[i] = math.copysign(tables[(int(table_numbers[i]) - 1) * length + step], noise[i])


@compile_helper
def _add_outliers(
    outliers: Outliers, seed: int, mock: int, noise: Pointer, workspace: Pointer
) -> None:
    rows, fraction, min_factor, max_factor = outliers
    fill_uniform((seed, Purpose.MOCK_OUTLIERS.value, mock), len(rows), workspace)
    for i in range(len(rows)):
        if rows[i] and workspace[i] < fraction:  # then workspace / fraction is uniform again
            noise[i] *= min_factor + (max_factor - min_factor) * workspace[i] / fraction


@compile_inline
def _add_scatter(spec: MockSpec, parameters: Pointer, noise: Pointer) -> None:
    """Scale the noise from sigma to sqrt(sigma^2 + scatter^2), with the mock's own scatter."""
    previous_index = -1  # a host's rows are adjacent, and share an exponential
    variance = 0.0
    for i in range(len(spec.scatter_indices)):
        if spec.scatter_indices[i] >= 0:
            if spec.scatter_indices[i] != previous_index:
                previous_index = spec.scatter_indices[i]
                variance = math.exp(math.log(100.0) * parameters[previous_index])
            noise[i] *= math.sqrt(1.0 + variance / (spec.scale[i] * spec.scale[i]))


FourVectors = tuple[Vector, Vector, Vector, Vector]


@compile_inline
def _load_four_vectors(pointer: Pointer, stride: int, count: int) -> FourVectors:
    """Load ``count`` vectors, repeated to make four. LLVM eliminates the duplicated work."""
    return (
        load(pointer, 0),
        load(pointer, 1 % count * stride),
        load(pointer, 2 % count * stride),
        load(pointer, 3 % count * stride),
    )


@compile_inline
def _accumulate_column(sums: FourVectors, column: FourVectors, weight: float) -> FourVectors:
    return (
        fma(column[0], weight, sums[0]),
        fma(column[1], weight, sums[1]),
        fma(column[2], weight, sums[2]),
        fma(column[3], weight, sums[3]),
    )


@compile_inline
def _store_with_noise(
    sums: FourVectors, independent_sd: Pointer, noise: Pointer, out: Pointer
) -> None:
    for k in range(_VECTORS_PER_STRIP):
        store(out, k * WIDTH, fma(load(independent_sd, k * WIDTH), load(noise, k * WIDTH), sums[k]))


@compile_helper
def _multiply_blocked(
    blocked_matrix: BlockedMatrix,
    noise_start: int,
    coefficients: Array,
    out: Array,
    workspace: Pointer,
) -> None:
    """Write the data for each row of ``coefficients``, one strip of four mocks at a time."""
    count, row_count = out.shape
    width = coefficients.shape[1]
    columns = get_pointer(blocked_matrix.columns, 0)
    strip = _VECTORS_PER_STRIP * WIDTH
    vector_stride = blocked_matrix.values.shape[1] * WIDTH
    for row in range(0, row_count, strip):
        block = row // BLOCK_ROWS
        values = get_pointer(blocked_matrix.values, row % BLOCK_ROWS // WIDTH * vector_stride)
        independent_sd = get_pointer(blocked_matrix.independent_sd, row)
        strip_rows = min(strip, row_count - row)
        for first in range(0, count, MOCK_BATCH_SIZE):
            weights = get_pointer(coefficients, first * width)
            a = b = c = d = _load_four_vectors(
                get_pointer(blocked_matrix.offset, row), WIDTH, _VECTORS_PER_STRIP
            )
            for k in range(blocked_matrix.starts[block], blocked_matrix.starts[block + 1]):
                column = _load_four_vectors(
                    get_pointer(values, k * WIDTH), vector_stride, _VECTORS_PER_STRIP
                )
                weight = get_pointer(weights, columns[k])
                a = _accumulate_column(a, column, weight[0])
                b = _accumulate_column(b, column, weight[width])
                c = _accumulate_column(c, column, weight[2 * width])
                d = _accumulate_column(d, column, weight[3 * width])
            # A partial strip or batch goes through the workspace, so as not to overrun ``out``.
            is_full = strip_rows == strip and first + MOCK_BATCH_SIZE <= count
            target = get_pointer(out, first * row_count + row) if is_full else workspace
            stride = row_count if is_full else BLOCK_ROWS
            noise = get_pointer(weights, noise_start + row)
            _store_with_noise(a, independent_sd, noise, target)
            _store_with_noise(
                b, independent_sd, get_pointer(noise, width), get_pointer(target, stride)
            )
            _store_with_noise(
                c, independent_sd, get_pointer(noise, 2 * width), get_pointer(target, 2 * stride)
            )
            _store_with_noise(
                d, independent_sd, get_pointer(noise, 3 * width), get_pointer(target, 3 * stride)
            )
            if not is_full:
                for mock in range(first, min(first + MOCK_BATCH_SIZE, count)):
                    for i in range(strip_rows):
                        out[mock, row + i] = workspace[(mock - first) * BLOCK_ROWS + i]


@compile_kernel
def simulate_mocks(
    spec: MockSpec,
    blocked_matrix: BlockedMatrix,
    seed: int,
    start: int,
    buffer: Array,
    data: Array,
    true_parameters: Array,
) -> None:
    """Fill ``data`` with the mocks from index ``start``, and ``true_parameters`` with theirs.

    ``buffer`` has one row of coefficients per mock of a batch, whose size is a multiple of
    ``MOCK_BATCH_SIZE``, and then ``WORKSPACE_ROWS`` more rows.
    """
    batch = len(buffer) - WORKSPACE_ROWS
    workspace = get_pointer(buffer, batch * buffer.shape[1])
    for first in range(0, len(data), batch):
        count = min(batch, len(data) - first)
        for k in range(count):
            _draw_coefficients(
                spec, seed, start + first + k, get_pointer(buffer, k * buffer.shape[1]), workspace
            )
            for j in range(true_parameters.shape[1]):
                true_parameters[first + k, j] = buffer[k, j]
        _multiply_blocked(
            blocked_matrix, spec.noise_start, buffer, data[first : first + count], workspace
        )


@compile_inline
def _compute_four_dot_products(
    weights: Pointer, vector: Pointer, size: int, count: int, out: Pointer
) -> None:
    """Multiply ``count`` <= 4 rows of ``weights`` by the padded ``vector``, in one pass."""
    last = count - 1
    rows = (
        weights,
        get_pointer(weights, min(1, last) * size),
        get_pointer(weights, min(2, last) * size),
    )
    fourth = get_pointer(weights, last * size)
    a = b = c = d = broadcast(0.0)
    for i in range(0, size, WIDTH):
        x = load(vector, i)
        a, b = fma(load(rows[0], i), x, a), fma(load(rows[1], i), x, b)
        c, d = fma(load(rows[2], i), x, c), fma(load(fourth, i), x, d)
    sums = sum_lanes(a), sum_lanes(b), sum_lanes(c), sum_lanes(d)
    for j in range(count):
        out[j] = sums[j]


@compile_kernel
def project_mocks(
    spec: MockSpec, weights: Array, seed: int, start: int, buffer: Array, out: Array
) -> None:
    """Set ``out[k] = weights @ coefficients`` for mock ``start + k``, without forming its data."""
    count, width = weights.shape
    for k in range(len(out)):
        _draw_coefficients(
            spec, seed, start + k, get_pointer(buffer, 0), get_pointer(buffer, width)
        )
        for j in range(0, count, 4):
            target = get_pointer(out, k * count + j)
            _compute_four_dot_products(
                get_pointer(weights, j * width),
                get_pointer(buffer, 0),
                width,
                min(count - j, 4),
                target,
            )
