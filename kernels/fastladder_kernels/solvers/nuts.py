"""The No-U-Turn sampler (Hoffman & Gelman 2014), multinomial as in Betancourt (2017).

Trajectories reflect off the bounds, which needs no change of variables and so keeps a nearly linear
model nearly linear. Between trajectories a chain may jump from one mode to another. A *state* is
five padded vectors, named by the offsets below, and then its log-density.
"""

import math
from typing import NamedTuple

import numpy as np

from fastladder_kernels.density import allocate_aligned_zeros, evaluate_log_density, pad_array
from fastladder_kernels.maths.elementary import add_scaled, copy_floats, dot
from fastladder_kernels.maths.random import BLOCK_SIZE, Purpose, Stream, fill_normal, fill_uniform
from fastladder_kernels.runtime.compilation import compile_helper, compile_kernel
from fastladder_kernels.runtime.memory import (
    Array,
    Pointer,
    as_float_pointer,
    as_integer_pointer,
    get_pointer,
)
from fastladder_kernels.runtime.simd import WIDTH, pad_size
from fastladder_kernels.solvers.metric import (
    Metric,
    copy_covariance_row,
    draw_momentum,
    multiply_by_covariance,
)

_MAX_DEPTH = 10
_POSITION, _GRADIENT, _ACCELERATION, _MOMENTUM, _VELOCITY = range(5)
# The tuning: the step size, then the state of dual averaging (Hoffman & Gelman, algorithm 5).
_STEP, _ITERATIONS, _MEAN_ERROR, _SHRINKAGE_POINT, _MEAN_LOG_STEP = range(5)
_MAX_ENERGY_ERROR = 1000.0  # a larger error is a divergence
_MAX_REFLECTIONS = 100
_TARGET_ACCEPTANCE = 0.8
_GOLDEN_RATIO = 0.6180339887498949  # its multiples, modulo 1, fill the unit interval evenly
# Seven such steps pass half a period, and not a whole one, after which a U-turn would be missed.
_MAX_MATCHED_STEP = 0.7
_JUMPS_PER_DRAW = 32

_MetricPointers = tuple[Pointer, Pointer, bool]  # a ``Metric``, as pointers


class Chain(NamedTuple):
    """The state that a chain keeps between calls of ``advance_chain``."""

    seed: int
    chain_index: int
    position: Array  # padded
    tuning: Array
    workspace: Array
    jump_offsets: Array  # padded rows: the offsets between modes


def create_chain(seed: int, chain_index: int, position: Array) -> Chain:
    """Return a chain at ``position``, shape (ndim,). Call ``reset_tuning`` before advancing it."""
    size = pad_size(len(position))
    workspace = allocate_aligned_zeros(
        (24 + 2 * _MAX_DEPTH) * size + (1 << _MAX_DEPTH) + 4 * BLOCK_SIZE
    )
    return Chain(
        seed, chain_index, pad_array(position), np.zeros(5), workspace, np.zeros((0, size))
    )


def attach_jump_offsets(chain: Chain, offsets: Array) -> Chain:
    """Return ``chain`` with jump proposals of plus or minus each row of ``offsets``."""
    return chain._replace(jump_offsets=pad_array(offsets)[: len(offsets)])


def reset_tuning(chain: Chain, step: float) -> None:
    """Restart dual averaging from the step size ``step``."""
    chain.tuning[:] = 0.0
    chain.tuning[_STEP] = step
    chain.tuning[_SHRINKAGE_POINT] = math.log(2.0 * step)
    chain.tuning[_MEAN_LOG_STEP] = math.log(step)


def get_tuned_step(chain: Chain) -> float:
    """Return the step size that dual averaging has converged to."""
    return math.exp(chain.tuning[_MEAN_LOG_STEP])


@compile_helper
def _update_position(
    state: Pointer, metric: _MetricPointers, ndim: int, size: int, time: float, workspace: Pointer
) -> bool:
    """Drift for ``time``, reflecting off the bounds; return False after too many reflections."""
    momentum, velocity = get_pointer(state, _MOMENTUM * size), get_pointer(state, _VELOCITY * size)
    floats, pattern, _ = metric
    lower = floats
    upper = get_pointer(lower, size)
    for _ in range(_MAX_REFLECTIONS):
        bound_index = -1
        free_time = time
        for i in range(ndim):
            end = state[i] + free_time * velocity[i]
            if end < lower[i] or end > upper[i]:
                bound_index = i
                free_time = (min(max(end, lower[i]), upper[i]) - state[i]) / velocity[i]
        add_scaled(state, free_time, velocity, size, state)
        if bound_index < 0:
            return True
        state[bound_index] = min(max(state[bound_index], lower[bound_index]), upper[bound_index])
        # An elastic reflection reverses this component of the velocity, and keeps the energy.
        copy_covariance_row(floats, pattern, size, bound_index, workspace)
        impulse = -2.0 * velocity[bound_index] / workspace[bound_index]
        momentum[bound_index] += impulse
        add_scaled(velocity, impulse, workspace, size, velocity)
        time -= free_time
    return False


@compile_helper
def _evaluate_state(
    handle: int, state: Pointer, metric: _MetricPointers, ndim: int, size: int
) -> None:
    """Set the log-density, gradient and acceleration at the state's position."""
    gradient = get_pointer(state, _GRADIENT * size)
    state[5 * size] = evaluate_log_density(handle, state, gradient)
    floats, pattern, _ = metric
    multiply_by_covariance(
        floats, pattern, ndim, size, gradient, get_pointer(state, _ACCELERATION * size)
    )


@compile_helper
def _compute_step_times(step: float, is_matched: bool) -> tuple[float, float]:
    """Return the duration of each of a leapfrog step's two kicks, and of the drift between them.

    A rotation by h is three shears, of tan(h / 2), sin(h) and tan(h / 2). With those durations the
    only error comes from the posterior's difference from the metric's normal distribution, so
    high-dimensional models keep long steps.
    """
    if is_matched:
        return math.tan(0.5 * step), math.sin(step)
    return 0.5 * step, step


@compile_helper
def _update_momentum(state: Pointer, size: int, time: float) -> None:
    # Momentum and velocity are adjacent, as are the gradient and acceleration that change them.
    motion = get_pointer(state, _MOMENTUM * size)
    add_scaled(motion, time, get_pointer(state, _GRADIENT * size), 2 * size, motion)


@compile_helper
def _compute_energy(state: Pointer, size: int) -> float:
    kinetic = dot(get_pointer(state, _MOMENTUM * size), get_pointer(state, _VELOCITY * size), size)
    return 0.5 * kinetic - state[5 * size]


@compile_helper
def _is_u_turn(momentum_sum: Pointer, velocity: Pointer, state: Pointer, size: int) -> bool:
    """Return whether either end of a trajectory segment moves against its ``momentum_sum``."""
    return (
        dot(momentum_sum, velocity, size) <= 0.0
        or dot(momentum_sum, get_pointer(state, _VELOCITY * size), size) <= 0.0
    )


@compile_helper
def _run_transition(
    handle: int,
    metric: _MetricPointers,
    size: int,
    step: float,
    stream: Stream,
    workspace: Pointer,
) -> tuple[float, int, bool]:
    """Replace the state at ``workspace``; return the acceptance, step count and divergence flag."""
    ndim = as_integer_pointer(handle)[0]
    seed, purpose, index = stream
    state_size = 5 * size + WIDTH
    selected = workspace
    candidate = get_pointer(selected, state_size)  # the draw from the newest subtree
    front = get_pointer(candidate, state_size)
    back = get_pointer(front, state_size)
    momentum_sum = get_pointer(back, state_size)  # momenta over the whole trajectory
    subtree_sum = get_pointer(momentum_sum, size)
    segment_sum = get_pointer(subtree_sum, size)
    # For each level: the summed momenta and the velocity at the start of its subtree.
    checkpoints = get_pointer(segment_sum, size)
    random = get_pointer(checkpoints, 2 * size * _MAX_DEPTH)

    fill_normal((seed, purpose, index), ndim, random)
    floats, pattern, is_matched = metric
    draw_momentum(floats, pattern, ndim, size, random, get_pointer(selected, _MOMENTUM * size))
    copy_floats(selected, state_size, front)
    copy_floats(selected, state_size, back)
    copy_floats(get_pointer(selected, _MOMENTUM * size), size, momentum_sum)
    initial_energy = _compute_energy(selected, size)
    weight = 1.0
    acceptance_sum = 0.0
    step_count = 0

    for depth in range(_MAX_DEPTH):
        fill_uniform((seed, purpose + 1 + depth, index), 2 + (1 << depth), random)
        forward = random[0] < 0.5
        state, other = (front, back) if forward else (back, front)
        kick, drift = _compute_step_times(step if forward else -step, is_matched)
        subtree_weight = 0.0
        for i in range(size):
            subtree_sum[i] = 0.0
        for leaf in range(1 << depth):
            _update_momentum(state, size, kick)
            is_valid = _update_position(state, metric, ndim, size, drift, segment_sum)
            _evaluate_state(handle, state, metric, ndim, size)
            _update_momentum(state, size, kick)
            step_count += 1
            error = _compute_energy(state, size) - initial_energy
            if not (is_valid and error < _MAX_ENERGY_ERROR):
                return acceptance_sum / step_count, step_count, True
            leaf_weight = math.exp(min(-error, 600.0))
            acceptance_sum += min(leaf_weight, 1.0)
            subtree_weight += leaf_weight
            if random[2 + leaf] * subtree_weight <= leaf_weight:
                copy_floats(state, state_size, candidate)
            # Mark the start of each subtree, and test it for a U-turn at its last leaf.
            for level in range(1, depth + 1):
                if leaf & ((1 << level) - 1):
                    break
                copy_floats(subtree_sum, size, get_pointer(checkpoints, 2 * level * size))
                copy_floats(
                    get_pointer(state, _VELOCITY * size),
                    size,
                    get_pointer(checkpoints, (2 * level + 1) * size),
                )
            add_scaled(subtree_sum, 1.0, get_pointer(state, _MOMENTUM * size), size, subtree_sum)
            for level in range(1, depth + 1):
                if (leaf + 1) & ((1 << level) - 1):
                    break
                add_scaled(
                    subtree_sum, -1.0, get_pointer(checkpoints, 2 * level * size), size, segment_sum
                )
                if _is_u_turn(
                    segment_sum, get_pointer(checkpoints, (2 * level + 1) * size), state, size
                ):
                    return acceptance_sum / step_count, step_count, False
        # Biased progressive sampling, which favours the new half of the trajectory.
        if random[1] * weight < subtree_weight:
            copy_floats(candidate, state_size, selected)
        weight += subtree_weight
        add_scaled(momentum_sum, 1.0, subtree_sum, size, momentum_sum)
        if _is_u_turn(momentum_sum, get_pointer(other, _VELOCITY * size), state, size):
            break
    return acceptance_sum / step_count, step_count, False


@compile_helper
def _try_mode_jumps(
    handle: int, jumps: Pointer, count: int, size: int, stream: Stream, state: Pointer
) -> bool:
    """Make Metropolis moves by plus or minus the offsets between modes; return whether any moved.

    Unlike draws from a mixture, they combine: k hosts of two modes each need k offsets, not 2^k.
    """
    seed, purpose, index = stream
    trial = get_pointer(state, 5 * size + WIDTH)
    random = get_pointer(trial, size)
    attempt_count = min(count, _JUMPS_PER_DRAW)
    fill_uniform((seed, purpose + 1 + _MAX_DEPTH, index), 2 * attempt_count, random)
    moved = False
    for k in range(attempt_count):
        offset = get_pointer(jumps, (index * attempt_count + k) % count * size)
        add_scaled(state, 1.0 if random[2 * k] < 0.5 else -1.0, offset, size, trial)
        value = evaluate_log_density(handle, trial, as_float_pointer(0))
        if value - state[5 * size] > math.log(random[2 * k + 1]):
            copy_floats(trial, size, state)
            state[5 * size] = value
            moved = True
    return moved


@compile_helper
def _adapt_step(tuning: Pointer, acceptance: float, is_matched: bool) -> None:
    """Update the dual averaging, with Hoffman & Gelman's t0 = 10, gamma = 0.05, kappa = 0.75."""
    tuning[_ITERATIONS] += 1.0
    count = tuning[_ITERATIONS]
    tuning[_MEAN_ERROR] += (_TARGET_ACCEPTANCE - acceptance - tuning[_MEAN_ERROR]) / (count + 10.0)
    log_step = tuning[_SHRINKAGE_POINT] - math.sqrt(count) * tuning[_MEAN_ERROR] / 0.05
    if is_matched:
        log_step = min(log_step, math.log(_MAX_MATCHED_STEP))
    tuning[_MEAN_LOG_STEP] += (log_step - tuning[_MEAN_LOG_STEP]) * count**-0.75
    tuning[_STEP] = math.exp(log_step)


@compile_kernel
def advance_chain(
    handle: int, metric: Metric, first: int, adapt: bool, chain: Chain, draws: Array
) -> tuple[int, int]:
    """Fill ``draws`` with iterations from ``first``; return the step and divergence counts."""
    ndim = draws.shape[1]
    size = len(chain.position)
    workspace = get_pointer(chain.workspace, 0)
    copy_floats(get_pointer(chain.position, 0), size, workspace)
    metric_pointers = (
        get_pointer(metric.floats, 0),
        get_pointer(metric.pattern, 0),
        metric.is_matched,
    )
    _evaluate_state(handle, workspace, metric_pointers, ndim, size)
    total_steps = divergences = 0
    for k in range(len(draws)):
        stream = (chain.seed, Purpose.NUTS.value * (chain.chain_index + 1), first + k)
        # Varying the step keeps trajectories from closing on themselves in a Gaussian posterior.
        step = chain.tuning[_STEP] * (0.9 + 0.2 * ((first + k) * _GOLDEN_RATIO % 1.0))
        acceptance, step_count, diverged = _run_transition(
            handle, metric_pointers, size, step, stream, workspace
        )
        total_steps += step_count
        if diverged:
            divergences += 1
        jumps = chain.jump_offsets
        if len(jumps) and _try_mode_jumps(
            handle, get_pointer(jumps, 0), len(jumps), size, stream, workspace
        ):
            _evaluate_state(handle, workspace, metric_pointers, ndim, size)
        for i in range(ndim):
            draws[k, i] = workspace[i]
        if adapt:
            _adapt_step(get_pointer(chain.tuning, 0), acceptance, metric.is_matched)
    for i in range(ndim):
        chain.position[i] = workspace[i]
    return total_steps, divergences
