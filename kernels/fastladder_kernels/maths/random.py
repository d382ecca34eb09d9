"""Counter-based random numbers: Philox 4x32-10 (Salmon et al. 2011) on ``Vector``.

A *stream* is ``(seed, purpose, index)``. Its numbers are a pure function of it and of their
position, so any draw or mock can be made alone, on any thread or worker.
"""

import math
from enum import IntEnum, unique

from fastladder_kernels.maths.elementary import evaluate_polynomial, log
from fastladder_kernels.runtime.compilation import compile_helper, compile_inline
from fastladder_kernels.runtime.memory import Pointer
from fastladder_kernels.runtime.simd import (
    WIDTH,
    Vector,
    broadcast,
    cast_bits,
    get_lane_indices,
    load,
    sqrt,
    store,
)

BLOCK_SIZE = 2 * WIDTH  # numbers per call of the generator
Stream = tuple[int, int, int]
_PhiloxState = tuple[Vector, Vector, Vector, Vector, int, int]  # the counters and the key

_LOW_WORD_MASK = 0xFFFFFFFF
_ONE_BITS = 1023 << 52
_SIGN_MASK = -(1 << 63)
# sin(pi t / 2) / t and cos(pi t / 2) in powers of t^2: to rounding for |t| <= 1/2
_SINE_SERIES = tuple(
    (-1) ** k * (math.pi / 2) ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(8)
)
_COSINE_SERIES = tuple(
    (-1) ** k * (math.pi / 2) ** (2 * k) / math.factorial(2 * k) for k in range(9)
)


@unique
class Purpose(IntEnum):
    """Every use of the generator. Each owns the 32-bit range from its value up to the next.

    Changing a value changes the results of a seed, and stored runs of mocks would not resume. Put
    ``.value`` in a stream: Numba would give the member a type of its own.
    """

    MOCK_NOISE = 0
    MOCK_PARAMETERS = 1
    MOCK_TAILS = 2
    MOCK_OUTLIERS = 3
    SCAN_SCORES = 4
    NUTS = 1 << 8  # 256 per chain: the momentum, then one per doubling of the trajectory
    MOCK_CUT = 1 << 20  # one per round of rejection
    TIME_DELAY_MOCKS = 1 << 25
    LENS_MOCKS = TIME_DELAY_MOCKS + 1
    BAO_MOCKS = TIME_DELAY_MOCKS + 2
    TYPE2_SPECTRA = 1 << 26
    TYPE2_PERTURBATIONS = 1 << 27
    IMPORTANCE = 1 << 28  # two per chain: normal and uniform numbers
    TYPE2_CALIBRATORS = 1 << 29
    TYPE2_FLOW = 1 << 30  # one per batch of candidates


@compile_inline
def _run_five_rounds(state: _PhiloxState) -> _PhiloxState:
    a, b, c, d, key_low, key_high = state
    for _ in range(5):  # the upper 32 bits are arbitrary, and no result depends on them
        first = (a & _LOW_WORD_MASK) * 0xD2511F53
        second = (c & _LOW_WORD_MASK) * 0xCD9E8D57
        a, b, c, d = (second >> 32) ^ (b ^ key_low), second, (first >> 32) ^ (d ^ key_high), first
        key_low, key_high = key_low + 0x9E3779B9, key_high + 0xBB67AE85
    return a, b, c, d, key_low, key_high


@compile_inline
def run_philox(a: Vector, b: Vector, c: Vector, d: Vector, seed: int) -> tuple[Vector, Vector]:
    """Encrypt four 32-bit counters with a 64-bit key; return the result as two 64-bit words."""
    # For AVX2, LLVM would not unroll one loop of ten.
    a, b, c, d, _, _ = _run_five_rounds(_run_five_rounds((a, b, c, d, seed, seed >> 32)))
    return (a << 32) | (b & _LOW_WORD_MASK), (c << 32) | (d & _LOW_WORD_MASK)


@compile_inline
def _generate_words(stream: Stream, block: int) -> tuple[Vector, Vector]:
    seed, purpose, index = stream
    position = get_lane_indices() + block * WIDTH
    return run_philox(position, broadcast(purpose), broadcast(index), broadcast(index >> 32), seed)


@compile_inline
def _to_uniform(word: Vector) -> Vector:
    """Map the top 52 bits to the midpoints of a grid on (0, 1)."""
    return cast_bits((word >> 12) | _ONE_BITS) - (1.0 - 2.0**-53)


@compile_inline
def _apply_box_muller(exponential: Vector, second: Vector) -> tuple[Vector, Vector]:
    # An angle within 45 degrees of the diagonal covers one quadrant; two low bits give the signs.
    radius = sqrt(exponential)
    t = _to_uniform(second) - 0.5
    sine = t * evaluate_polynomial(_SINE_SERIES, t * t)
    cosine = evaluate_polynomial(_COSINE_SERIES, t * t)
    x = cast_bits(radius * (cosine - sine)) ^ (second << 63)
    y = cast_bits(radius * (cosine + sine)) ^ ((second << 62) & _SIGN_MASK)
    return cast_bits(x), cast_bits(y)


@compile_inline
def round_up_to_blocks(count: int) -> int:
    """Return the buffer length that ``count`` random numbers need."""
    return (count + BLOCK_SIZE - 1) // BLOCK_SIZE * BLOCK_SIZE


@compile_helper
def fill_uniform(stream: Stream, count: int, out: Pointer) -> None:
    """Write the stream's first ``round_up_to_blocks(count)`` numbers, uniform on (0, 1)."""
    for start in range(0, count, BLOCK_SIZE):
        first, second = _generate_words(stream, start // BLOCK_SIZE)
        store(out, start, _to_uniform(first))
        store(out, start + WIDTH, _to_uniform(second))


@compile_helper
def fill_normal(stream: Stream, count: int, out: Pointer) -> None:
    """Write the stream's first ``round_up_to_blocks(count)`` numbers, standard normal."""
    # In one pass the chain of dependent steps is too long for the processor to overlap blocks.
    for start in range(0, count, BLOCK_SIZE):
        first, second = _generate_words(stream, start // BLOCK_SIZE)
        store(out, start, cast_bits(first))
        store(out, start + WIDTH, cast_bits(second))
    for start in range(0, count, BLOCK_SIZE):
        store(out, start, 0.0 - log(_to_uniform(cast_bits(load(out, start)))))
    for start in range(0, count, BLOCK_SIZE):
        x, y = _apply_box_muller(load(out, start), cast_bits(load(out, start + WIDTH)))
        store(out, start, x)
        store(out, start + WIDTH, y)
