"""Vectorisation of the hot loops, and the HP kernel's speed relative to the arithmetic limit."""

import platform
import re

import numba
import numpy as np
import pytest

import fastladder as fl
from fastladder_kernels.maths import hp, random
from fastladder_kernels.runtime.memory import FLOAT_POINTER, INTEGER_POINTER
from fastladder_kernels.runtime.simd import REGISTER_COUNT, WIDTH, broadcast, fma, sum_lanes
from fastladder_kernels.terms import quadratic, rows
from timing import Runner

TERM = FLOAT_POINTER, FLOAT_POINTER, FLOAT_POINTER, INTEGER_POINTER
HOT_LOOPS = {
    "HP rows": (rows.evaluate_independent_rows, TERM),
    "quadratic form": (quadratic._evaluate_quadratic, TERM),
    "normals": (
        lambda seed, out: random.fill_normal((seed, 0, 0), 4096, out),
        (numba.int64, FLOAT_POINTER),
    ),
}
# Per tile: three for the residual, then its square and the short polynomial.
OPERATIONS = 3 + 1 + len(hp._INNER_SERIES) + 1
CHAINS = 10 if REGISTER_COUNT > 10 else 5


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 assembly")
@pytest.mark.parametrize("name", HOT_LOOPS)
def test_vectorised(measure, name):
    function, signature = HOT_LOOPS[name]
    assembly = numba.njit(signature, error_model="numpy")(function).inspect_asm(signature)
    kinds = re.findall(r"\bv(?:fn?m(?:add|sub)\d+|mul|div)([ps])d\b", assembly)
    assert kinds.count("p") > 3 * kinds.count("s")
    measure(
        f"Vector fraction of multiplications and divisions: {name}",
        100 * kinds.count("p") / len(kinds),
        "%",
    )


@numba.njit
def multiply_and_add(x, count):
    """Run as many independent multiply-add chains as fit in registers, at the peak rate."""
    a, b, c, d, e = (
        broadcast(x),
        broadcast(x + 1),
        broadcast(x + 2),
        broadcast(x + 3),
        broadcast(x + 4),
    )
    f, g, h, i, j = a * a, b * b, c * c, d * d, e * e
    for _ in range(count // CHAINS):
        a, b, c, d, e = fma(a, x, x), fma(b, x, x), fma(c, x, x), fma(d, x, x), fma(e, x, x)
        if CHAINS == 10:
            f, g, h, i, j = fma(f, x, x), fma(g, x, x), fma(h, x, x), fma(i, x, x), fma(j, x, x)
    return sum_lanes(a + b + c + d + e + f + g + h + i + j)


def test_arithmetic_limit(compare_speed):
    model = fl.Model(fl.simulate_ladder(), robust=True)
    points = model.initial_points(128)
    count = len(points) * OPERATIONS * len(model.ladder.y) // WIDTH
    compare_speed(
        "HP log-posterior against the processor's limit",
        Runner(
            "fastladder",
            lambda: model.log_posterior(points),
            lambda values: np.isfinite(values).all(),
            128,
        ),
        Runner("its multiply-adds alone", lambda: multiply_and_add(0.5, count), np.isfinite, 128),
        unit="point",
    )
