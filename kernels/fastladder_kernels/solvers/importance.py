"""Draw from a copula proposal, and resample the draws by their importance weights.

A draw starts as Student-t noise, of which some components set the scale of the others, as a
scatter sets the error of a mean. Correlating it gives *z-scores*. A piecewise-linear map takes each
z-score to a coordinate, and a matrix takes the coordinates to theta.
"""

import math
from typing import NamedTuple

from fastladder_kernels.density import evaluate_log_density
from fastladder_kernels.maths.elementary import dot, multiply_vector_matrix
from fastladder_kernels.maths.normal import exp
from fastladder_kernels.maths.random import BLOCK_SIZE, Stream, fill_normal, fill_uniform
from fastladder_kernels.runtime.compilation import compile_helper, compile_kernel
from fastladder_kernels.runtime.memory import (
    Array,
    Pointer,
    allocate_stack,
    as_float_pointer,
    get_pointer,
)
from fastladder_kernels.runtime.simd import WIDTH, load, pad_size, store, sum_lanes

DEGREES_OF_FREEDOM = 2 * BLOCK_SIZE  # each uniform number of a block gives two degrees
SCALE_CLIP_LIMIT = 2.0  # where a component's effect on the others' scale saturates
_MAX_PROPOSALS_PER_DRAW = 1000  # then the last row repeats, which the diagnostics detect
KNOT_COUNT = 11  # of each piecewise-linear map; they are z-scores, centred on zero
KNOT_SPACING = 0.5


class Proposal(NamedTuple):
    """A copula proposal. The centre and the matrices, which multiply row vectors, are padded."""

    log_determinant: float  # of ``cholesky_factor``
    log_scale: Array  # noise = t exp(log_scale + clip(t) @ scale_coefficients)
    scale_coefficients: Array
    centre: Array  # z_scores = centre + noise @ cholesky_factor
    cholesky_factor: Array
    marginal_maps: Array  # (ndim, KNOT_COUNT + 1, 3): each piece's intercept, slope and ln slope
    basis: Array  # theta = coordinates @ basis


@compile_helper
def _draw_proposal(handle: int, proposal: Proposal, stream: Stream, workspace: Pointer) -> float:
    """Write theta to ``workspace``; return ln(density / proposal), up to a constant."""
    seed, purpose, index = stream
    ndim = len(proposal.marginal_maps)
    size = len(proposal.centre)
    z_scores = get_pointer(workspace, size)
    noise = get_pointer(z_scores, size)
    uniform = get_pointer(noise, size + BLOCK_SIZE)
    fill_normal(stream, ndim, noise)
    fill_uniform((seed, purpose + 1, index), BLOCK_SIZE, uniform)
    for i in range(ndim, size):
        noise[i] = 0.0

    # Student's t is a normal vector divided by sqrt(chi2 / DEGREES_OF_FREEDOM).
    product = 1.0
    for i in range(BLOCK_SIZE):
        product *= uniform[i]
    chi2 = -2.0 * math.log(product)
    scale = math.sqrt(DEGREES_OF_FREEDOM / chi2)
    distance = dot(noise, noise, size) / chi2
    log_weight = proposal.log_determinant + 0.5 * (DEGREES_OF_FREEDOM + ndim) * math.log(
        1.0 + distance
    )

    # Each transformation adds its ln Jacobian to the weight.
    for i in range(size):
        workspace[i] = min(max(scale * noise[i], -SCALE_CLIP_LIMIT), SCALE_CLIP_LIMIT)
    multiply_vector_matrix(
        workspace, get_pointer(proposal.scale_coefficients, 0), ndim, size, z_scores
    )
    for i in range(0, size, WIDTH):
        log_scale = load(z_scores, i) + load(get_pointer(proposal.log_scale, 0), i)
        store(noise, i, load(noise, i) * exp(log_scale))
        log_weight += sum_lanes(log_scale)
    multiply_vector_matrix(noise, get_pointer(proposal.cholesky_factor, 0), ndim, size, z_scores)
    for i in range(ndim):
        z_score = proposal.centre[i] + scale * z_scores[i]
        knot = int(min(max(z_score * (1 / KNOT_SPACING) + (KNOT_COUNT + 1) / 2, 0.0), KNOT_COUNT))
        piece = get_pointer(proposal.marginal_maps, 3 * (i * (KNOT_COUNT + 1) + knot))
        z_scores[i] = piece[0] + piece[1] * z_score
        log_weight += piece[2]
    multiply_vector_matrix(z_scores, get_pointer(proposal.basis, 0), ndim, size, workspace)
    return log_weight + evaluate_log_density(handle, workspace, as_float_pointer(0))


@compile_kernel
def advance_chain(
    handle: int, proposal: Proposal, stream: Stream, log_quota: float, state: Array, out: Array
) -> int:
    """Fill the rows of ``out`` with theta and its ln weight; return the stream's next index.

    This is streaming systematic resampling: a row is written each time that the cumulative weight
    passes a multiple of the quota. ``state`` holds the last proposal's row, and then the number of
    its copies that are pending. If ``log_quota`` is NaN, each proposal is written once.
    """
    seed, purpose, index = stream
    ndim = len(proposal.marginal_maps)
    workspace = allocate_stack(3 * pad_size(ndim) + 2 * BLOCK_SIZE)
    pending_copies = state[ndim + 1]
    for row in range(len(out)):
        for _ in range(_MAX_PROPOSALS_PER_DRAW):
            if pending_copies >= 1.0:
                break
            log_weight = _draw_proposal(handle, proposal, (seed, purpose, index), workspace)
            index += 1
            pending_copies += 1.0 if math.isnan(log_quota) else math.exp(log_weight - log_quota)
            if pending_copies >= 1.0:
                for i in range(ndim):
                    state[i] = workspace[i]
                state[ndim] = log_weight
        pending_copies = max(pending_copies - 1.0, 0.0)
        for i in range(ndim + 1):
            out[row, i] = state[i]
    state[ndim + 1] = pending_copies
    return index
