"""The memory layout of a group of Type II supernovae that share their parameters.

The floats are a header and then one block of columns per eight supernovae. The integers are a
header, the index in theta of each slot's parameter (-1 if the model omits it), and then for each
supernova the index of its host's distance offset (-1 if it has none).
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fastladder_kernels.density import allocate_aligned_zeros
from fastladder_kernels.runtime.compilation import compile_inline
from fastladder_kernels.runtime.memory import Array, Pointer, get_pointer
from fastladder_kernels.runtime.simd import (
    WIDTH,
    Vector,
    broadcast,
    load,
    pad_size,
    store,
    sum_lanes,
)
from fastladder_kernels.terms.candle_integral import MAX_NODES, build_quadrature_rule

LN10 = math.log(10.0)

# A slot for each parameter of a group. H0 is 5 log10 H0; SCATTER and OUTLIERS are log10 in theta.
SLOT_COUNT = 15
INTERCEPT, H0, SLOPE, BETA, GAMMA, SCATTER = range(6)
V_MEAN, C_MEAN, A_MEAN, V_WIDTH, C_WIDTH, A_WIDTH, DEPTH, ROLL_OFF, OUTLIERS = range(6, SLOT_COUNT)

# A dropped observable equals its population's mean, with this variance: its density is then 1.
UNIT_VARIANCE = 1 / (2 * math.pi)
# By slot, the value of a parameter that the model omits.
_DEFAULT_VALUES = (
    0.0,
    0.0,
    0.0,
    0.0,
    0.0,
    -math.inf,
    1.0,
    1.0,
    1.0,
    0.0,
    0.0,
    0.0,
    0.0,
    1.0,
    -math.inf,
)

BLOCK_COUNT, NODE_COUNT, HAS_SHARED_ERRORS, INDICES = range(4)
_HOST_INDICES = INDICES + SLOT_COUNT
_PIVOTS = 0  # of ln v, c and a
OUTLIER_VARIANCES = 3  # of v, c and a
HERMITE_RULE = WIDTH
LEGENDRE_RULE = HERMITE_RULE + 2 * MAX_NODES
_HEADER_SIZE = LEGENDRE_RULE + 2 * MAX_NODES


class Supernovae(NamedTuple):
    """Columns, as arrays when packed and as ``Vector`` when read. Velocities are in 10⁴ km/s."""

    multiplicity: Vector  # 1, except in the padding and in the bootstrap
    magnitude: Vector
    distance: Vector  # the modulus, with 5 log10 H0 left out in the Hubble flow
    variance: Vector  # of magnitude minus distance, less what is shared with the host
    shared_error: Vector
    v: Vector
    v_variance: Vector
    c: Vector
    c_variance: Vector
    covariance: Vector  # of magnitude and colour
    a: Vector
    a_variance: Vector


_COLUMN_COUNT = len(Supernovae._fields)


class Parameters(NamedTuple):
    """The true magnitude is ``intercept + distance - slope ln v + beta c + gamma a``."""

    intercept: float
    slope: float
    beta: float
    gamma: float
    scatter_variance: float
    v_mean: float
    c_mean: float
    a_mean: float
    v_width: float
    c_width: float
    a_width: float
    depth: float
    roll_off: float


def pack_supernovae(
    supernovae: Supernovae, hosts: Array, indices: Mapping[int, int], pivots: Array, nodes: int
) -> tuple[Array, Array]:
    """Return the floats and integers of a term.

    ``indices`` maps a slot to its index in theta, and ``pivots`` are those of v, c and a.
    """
    count = len(hosts)
    rows = np.minimum(np.arange(pad_size(count)), count - 1)  # the last row fills the last block
    columns = np.array(supernovae, dtype=float)[:, rows]
    columns[0, count:] = 0.0
    floats = allocate_aligned_zeros(_HEADER_SIZE + columns.size)
    floats[_PIVOTS:OUTLIER_VARIANCES] = math.log(pivots[0]), pivots[1], pivots[2]
    for k, coefficient in enumerate((SLOPE, BETA, GAMMA)):
        floats[OUTLIER_VARIANCES + k] = 1.0 if coefficient in indices else UNIT_VARIANCE
    floats[HERMITE_RULE:LEGENDRE_RULE] = build_quadrature_rule(nodes, wide=False)
    floats[LEGENDRE_RULE:_HEADER_SIZE] = build_quadrature_rule(MAX_NODES, wide=True)
    floats[_HEADER_SIZE:] = columns.reshape(_COLUMN_COUNT, -1, WIDTH).swapaxes(0, 1).ravel()
    header = [len(rows) // WIDTH, nodes, (hosts >= 0).any()]
    integers = np.r_[header, [indices.get(slot, -1) for slot in range(SLOT_COUNT)], hosts[rows]]
    return floats, integers.astype(np.int64)


@compile_inline
def read_block(floats: Pointer, block: int) -> Supernovae:
    """Return the columns of the eight supernovae in ``block``."""
    data = get_pointer(floats, _HEADER_SIZE + block * _COLUMN_COUNT * WIDTH)
    return Supernovae(
        load(data, 0),
        load(data, WIDTH),
        load(data, 2 * WIDTH),
        load(data, 3 * WIDTH),
        load(data, 4 * WIDTH),
        load(data, 5 * WIDTH),
        load(data, 6 * WIDTH),
        load(data, 7 * WIDTH),
        load(data, 8 * WIDTH),
        load(data, 9 * WIDTH),
        load(data, 10 * WIDTH),
        load(data, 11 * WIDTH),
    )


@compile_inline
def _read_parameter(theta: Pointer, integers: Pointer, slot: int) -> float:
    index = integers[INDICES + slot]
    return theta[index] if index >= 0 else _DEFAULT_VALUES[slot]


@compile_inline
def read_parameters(theta: Pointer, floats: Pointer, integers: Pointer) -> Parameters:
    """Return the group's parameters, with H0 and the pivots absorbed in the intercept."""
    slope = _read_parameter(theta, integers, SLOPE) / LN10
    beta = _read_parameter(theta, integers, BETA)
    gamma = _read_parameter(theta, integers, GAMMA)
    intercept = _read_parameter(theta, integers, INTERCEPT) - _read_parameter(theta, integers, H0)
    pivots = get_pointer(floats, _PIVOTS)
    return Parameters(
        intercept + slope * pivots[0] - beta * pivots[1] - gamma * pivots[2],
        slope,
        beta,
        gamma,
        math.exp(2 * LN10 * _read_parameter(theta, integers, SCATTER)),
        _read_parameter(theta, integers, V_MEAN),
        _read_parameter(theta, integers, C_MEAN),
        _read_parameter(theta, integers, A_MEAN),
        _read_parameter(theta, integers, V_WIDTH),
        _read_parameter(theta, integers, C_WIDTH),
        _read_parameter(theta, integers, A_WIDTH),
        _read_parameter(theta, integers, DEPTH),
        _read_parameter(theta, integers, ROLL_OFF),
    )


@compile_inline
def clear_slots(sums: Pointer) -> None:
    for slot in range(SLOT_COUNT):
        store(sums, slot * WIDTH, broadcast(0.0))


@compile_inline
def add_to_slot(sums: Pointer, slot: int, derivative: Vector) -> None:
    store(sums, slot * WIDTH, load(sums, slot * WIDTH) + derivative)


@compile_inline
def gather_host_offsets(
    theta: Pointer, integers: Pointer, block: int, workspace: Pointer
) -> Vector:
    """Return each supernova's shared distance error, in standard deviations."""
    if not integers[HAS_SHARED_ERRORS]:
        return broadcast(0.0)
    for lane in range(WIDTH):
        index = integers[_HOST_INDICES + block * WIDTH + lane]
        workspace[lane] = theta[index] if index >= 0 else 0.0
    return load(workspace, 0)


@compile_inline
def add_to_hosts(
    gradient: Pointer, integers: Pointer, block: int, by_offset: Vector, workspace: Pointer
) -> None:
    """Add each supernova's derivative ``by_offset`` to the gradient of its host's offset."""
    store(workspace, 0, by_offset)
    for lane in range(WIDTH):
        index = integers[_HOST_INDICES + block * WIDTH + lane]
        if index >= 0:
            gradient[index] += workspace[lane]


@compile_inline
def add_to_gradient(
    gradient: Pointer, floats: Pointer, integers: Pointer, p: Parameters, sums: Pointer
) -> None:
    """Turn the slots, which are derivatives by ``Parameters``, into derivatives by theta."""
    for slot in range(SLOT_COUNT):  # each total overwrites floats that are already read
        sums[slot] = sum_lanes(load(sums, slot * WIDTH))
    by_intercept = sums[INTERCEPT]
    pivots = get_pointer(floats, _PIVOTS)
    sums[H0] = -by_intercept
    sums[SLOPE] = (sums[SLOPE] + by_intercept * pivots[0]) / LN10
    sums[BETA] -= by_intercept * pivots[1]
    sums[GAMMA] -= by_intercept * pivots[2]
    sums[SCATTER] *= 2 * LN10 * p.scatter_variance
    for slot in range(SLOT_COUNT):
        if integers[INDICES + slot] >= 0:
            gradient[integers[INDICES + slot]] += sums[slot]
