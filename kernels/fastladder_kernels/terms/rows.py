"""The term for independent rows of a linear system, with robust noise, a free scatter or both.

Rows are stored in *groups* that share their non-zero columns, noise family and scatter (``tiling``
builds them). A column that is constant within a group costs one scalar product; the others are
*varying*. A group is a sequence of *tiles* of eight rows, and a tile holds the vectors
``w y, w, w x_1, ..., w x_k``, with w = 1 / (sigma sqrt 2). Padding has w = 0 and adds nothing.

floats      the normalising constant, the noise shape's power and parameters; the tiles; the values
            of the constant columns
integers    ndim, the group count, the offset of those values; then per group: the tile count, the
            noise family, the index of log10(scatter) or -1, the counts of constant and of varying
            columns, and their indices
"""

import math

from fastladder_kernels.maths.elementary import (
    compute_log_product,
    initialise_product,
    multiply_product,
)
from fastladder_kernels.maths.noise_distributions import (
    CORE_THRESHOLD,
    GAUSSIAN,
    INNER_THRESHOLD,
    SERIES_FAMILY,
    compute_base_and_weight,
    compute_core_loss,
    compute_core_weight,
    compute_inner_loss,
    compute_inner_weight,
)
from fastladder_kernels.runtime.compilation import compile_inline
from fastladder_kernels.runtime.memory import Pointer, allocate_stack, get_address, get_pointer
from fastladder_kernels.runtime.simd import (
    WIDTH,
    Vector,
    broadcast,
    fma,
    is_all_less,
    load,
    store,
    sum_lanes,
)

SHAPE_OFFSET = 1  # index among the floats of the power, which the shape's parameters follow
_HEADER_SIZE, _GROUP_HEADER_SIZE = 3, 5
_LN100 = math.log(100.0)


def evaluate_independent_rows(
    theta: Pointer, gradient: Pointer, floats: Pointer, integers: Pointer
) -> float:
    """Return the rows' normalised log-likelihood, and add its gradient unless that is null."""
    if not get_address(gradient):
        return _sum_groups(theta, gradient, floats, integers, False)
    ndim = integers[0]
    # The lanes are summed once per parameter, not once per group.
    lane_gradient = allocate_stack(ndim * WIDTH)
    for j in range(ndim):
        store(lane_gradient, j * WIDTH, broadcast(0.0))
    value = _sum_groups(theta, lane_gradient, floats, integers, True)
    for j in range(ndim):
        gradient[j] += 2.0 * sum_lanes(load(lane_gradient, j * WIDTH))
    return value


@compile_inline
def _accumulate_gradient(lane_gradient: Pointer, index: int, a: Vector, b: Vector) -> None:
    store(lane_gradient, index * WIDTH, fma(a, b, load(lane_gradient, index * WIDTH)))


@compile_inline
def _sum_inner_tiles(
    theta: Pointer,
    lane_gradient: Pointer,
    tile: Pointer,
    group: Pointer,
    offset: float,
    differentiate: bool,
) -> tuple[int, Vector, Vector]:
    """Sum a group's first tiles four at a time, while they are in the range of the inner series.

    Four independent sums hide each other's latency. Return the number of tiles summed, their loss,
    and their derivative by the offset.
    """
    varying_count = group[4]
    varying = get_pointer(group, _GROUP_HEADER_SIZE + group[3])
    tile_length = (varying_count + 2) * WIDTH
    loss = offset_gradient = broadcast(0.0)
    tile_count = 0
    while tile_count + 4 <= group[0]:
        t0, t1, t2, t3 = (
            tile,
            get_pointer(tile, tile_length),
            get_pointer(tile, 2 * tile_length),
            get_pointer(tile, 3 * tile_length),
        )
        r0 = fma(load(t0, WIDTH), -offset, load(t0, 0))
        r1 = fma(load(t1, WIDTH), -offset, load(t1, 0))
        r2 = fma(load(t2, WIDTH), -offset, load(t2, 0))
        r3 = fma(load(t3, WIDTH), -offset, load(t3, 0))
        for k in range(varying_count):
            column, factor = (k + 2) * WIDTH, -theta[varying[k]]
            r0, r1 = fma(load(t0, column), factor, r0), fma(load(t1, column), factor, r1)
            r2, r3 = fma(load(t2, column), factor, r2), fma(load(t3, column), factor, r3)
        x0, x1, x2, x3 = r0 * r0, r1 * r1, r2 * r2, r3 * r3
        if not (
            is_all_less(x3, INNER_THRESHOLD)
            and is_all_less(x2, INNER_THRESHOLD)
            and is_all_less(x1, INNER_THRESHOLD)
            and is_all_less(x0, INNER_THRESHOLD)
        ):
            break
        first = fma(compute_inner_loss(x0), x0, compute_inner_loss(x1) * x1)
        loss = fma(compute_inner_loss(x2), x2, fma(compute_inner_loss(x3), x3, first)) + loss
        if differentiate:
            weighted_residuals = (
                compute_inner_weight(x0) * r0,
                compute_inner_weight(x1) * r1,
                compute_inner_weight(x2) * r2,
                compute_inner_weight(x3) * r3,
            )
            offset_gradient = _accumulate_tile_products(
                weighted_residuals, get_pointer(tile, WIDTH), tile_length, offset_gradient
            )
            for k in range(varying_count):
                slot = varying[k] * WIDTH
                column = (k + 2) * WIDTH
                store(
                    lane_gradient,
                    slot,
                    _accumulate_tile_products(
                        weighted_residuals,
                        get_pointer(tile, column),
                        tile_length,
                        load(lane_gradient, slot),
                    ),
                )
        tile = get_pointer(tile, 4 * tile_length)
        tile_count += 4
    return tile_count, loss, offset_gradient


@compile_inline
def _accumulate_tile_products(
    residuals: tuple[Vector, ...], column: Pointer, tile_length: int, sums: Vector
) -> Vector:
    """Return ``sums`` plus each of four tiles' weighted ``residuals`` times its column vector."""
    first = fma(residuals[0], load(column, 0), residuals[1] * load(column, tile_length))
    return (
        fma(
            residuals[2],
            load(column, 2 * tile_length),
            fma(residuals[3], load(column, 3 * tile_length), first),
        )
        + sums
    )


@compile_inline
def _sum_groups(
    theta: Pointer, lane_gradient: Pointer, floats: Pointer, integers: Pointer, differentiate: bool
) -> float:
    shape = get_pointer(floats, SHAPE_OFFSET)
    tile = get_pointer(floats, WIDTH)
    constants = get_pointer(floats, integers[2])
    group = get_pointer(integers, _HEADER_SIZE)
    bases = initialise_product()
    variance_ratios = initialise_product()
    loss = magnitude = broadcast(0.0)
    for _ in range(integers[1]):
        family, scatter_index = group[1], group[2]
        constant_count, varying_count = group[3], group[4]
        constant_columns = get_pointer(group, _GROUP_HEADER_SIZE)
        varying_columns = get_pointer(constant_columns, constant_count)
        offset = 0.0
        for k in range(constant_count):
            offset += constants[k] * theta[constant_columns[k]]
        added_variance = (
            2.0 * math.exp(_LN100 * theta[scatter_index]) if scatter_index >= 0 else 0.0
        )
        offset_gradient = scatter_gradient = broadcast(0.0)
        inner_count = 0
        if family == SERIES_FAMILY and scatter_index < 0 and group[0] >= 4:
            inner_count, inner_loss, offset_gradient = _sum_inner_tiles(
                theta, lane_gradient, tile, group, offset, differentiate
            )
            loss += inner_loss
            tile = get_pointer(tile, inner_count * (varying_count + 2) * WIDTH)

        for _ in range(inner_count, group[0]):
            w = load(tile, WIDTH)
            residual = fma(w, -offset, load(tile, 0))
            for k in range(varying_count):
                residual = fma(load(tile, (k + 2) * WIDTH), -theta[varying_columns[k]], residual)
            x = residual * residual
            inverse_ratio = weight = broadcast(1.0)
            if scatter_index >= 0:
                variance_ratio = fma(w * w, added_variance, 1.0)  # in units of sigma^2
                variance_ratios = multiply_product(variance_ratios, variance_ratio)
                magnitude += variance_ratio
                inverse_ratio = 1.0 / variance_ratio
                x *= inverse_ratio
            if family == SERIES_FAMILY and is_all_less(x, INNER_THRESHOLD):
                loss = fma(compute_inner_loss(x), x, loss)
                if differentiate:
                    weight = compute_inner_weight(x)
            elif family == SERIES_FAMILY and is_all_less(x, CORE_THRESHOLD):
                loss = fma(compute_core_loss(x), x, loss)
                if differentiate:
                    weight = compute_core_weight(x)
            elif family == GAUSSIAN:
                loss += x
            else:
                magnitude += x
                base, weight = compute_base_and_weight(family, shape, x, differentiate)
                bases = multiply_product(bases, base)
            if differentiate:
                weighted_residual = weight * residual
                if scatter_index >= 0:
                    weighted_residual *= inverse_ratio
                    scatter_gradient = fma(
                        fma(weight, x, -0.5), 1.0 - inverse_ratio, scatter_gradient
                    )
                offset_gradient = fma(weighted_residual, w, offset_gradient)
                for k in range(varying_count):
                    _accumulate_gradient(
                        lane_gradient,
                        varying_columns[k],
                        weighted_residual,
                        load(tile, (k + 2) * WIDTH),
                    )
            tile = get_pointer(tile, (varying_count + 2) * WIDTH)

        if differentiate:
            for k in range(constant_count):
                _accumulate_gradient(
                    lane_gradient, constant_columns[k], offset_gradient, broadcast(constants[k])
                )
            if scatter_index >= 0:
                _accumulate_gradient(
                    lane_gradient, scatter_index, scatter_gradient, broadcast(0.5 * _LN100)
                )
        constants = get_pointer(constants, constant_count)
        group = get_pointer(varying_columns, varying_count)

    if not sum_lanes(magnitude) < 1e307:  # the products would hide an overflow
        return -math.inf
    tail_loss = floats[SHAPE_OFFSET] * compute_log_product(bases)
    return floats[0] - sum_lanes(loss) - tail_loss - 0.5 * compute_log_product(variance_ratios)
