"""Map the unit cube to independent priors."""

import math

from numba import types

from fastladder_kernels.runtime.compilation import (
    INPUT_MATRIX_TYPE,
    INPUT_VECTOR_TYPE,
    OUTPUT_MATRIX_TYPE,
    OUTPUT_VECTOR_TYPE,
    compile_entry_point,
    compile_inline,
)
from fastladder_kernels.runtime.memory import Array, Pointer, as_float_pointer, get_pointer

UNIFORM, NORMAL, CAUCHY, EXPONENTIAL, TRIANGULAR, NORMAL_H0, LOG_UNIFORM = map(float, range(7))

# Wichura 1988, Applied Statistics 37, 477 (AS 241): numerators and denominators, highest power
# first, for the centre, the tails and the far tails. The relative error is about 1e-16.
# fmt: off
_CENTRE_COEFFICIENTS = (
    (2509.0809287301227, 33430.575583588128, 67265.770927008701, 45921.953931549871,
     13731.693765509461, 1971.5909503065514, 133.14166789178438, 3.3871328727963666),
    (5226.4952788528546, 28729.085735721943, 39307.895800092711, 21213.794301586596,
     5394.1960214247511, 687.18700749205791, 42.313330701600911, 1.0),
)
_TAIL_COEFFICIENTS = (
    (7.7454501427834141e-4, 2.2723844989269185e-2, 0.24178072517745061, 1.2704582524523684,
     3.6478483247632046, 5.7694972214606914, 4.6303378461565453, 1.4234371107496836),
    (1.0507500716444168e-9, 5.4759380849953449e-4, 1.5198666563616457e-2, 0.14810397642748007,
     0.68976733498510000, 1.6763848301838038, 2.0531916266377588, 1.0),
)
_FAR_TAIL_COEFFICIENTS = (
    (2.0103343992922881e-7, 2.7115555687434876e-5, 1.2426609473880784e-3, 2.6532189526576123e-2,
     0.29656057182850489, 1.7848265399172913, 5.4637849111641144, 6.6579046435011038),
    (2.0442631033899398e-15, 1.4215117583164459e-7, 1.8463183175100547e-5, 7.8686913114561326e-4,
     1.4875361290850615e-2, 0.13692988092273581, 0.59983220655588794, 1.0),
)
# fmt: on


@compile_inline
def _evaluate_rational(coefficients: tuple[tuple[float, ...], ...], x: float) -> float:
    numerator = denominator = 0.0
    for k in range(8):
        numerator, denominator = (
            numerator * x + coefficients[0][k],
            denominator * x + coefficients[1][k],
        )
    return numerator / denominator


@compile_inline
def _compute_normal_quantile(p: float) -> float:
    offset = p - 0.5
    if abs(offset) <= 0.425:
        return offset * _evaluate_rational(_CENTRE_COEFFICIENTS, 0.180625 - offset * offset)
    if p <= 0.0 or p >= 1.0:
        return offset * math.inf
    r = math.sqrt(-math.log(p if offset < 0.0 else 1.0 - p))
    magnitude = (
        _evaluate_rational(_TAIL_COEFFICIENTS, r - 1.6)
        if r <= 5.0
        else _evaluate_rational(_FAR_TAIL_COEFFICIENTS, r - 5.0)
    )
    return math.copysign(magnitude, offset)


@compile_inline
def _apply_quantile_functions(table: Pointer, unit: Array, out: Array) -> None:
    """Transform ``unit``. A row of ``table`` is kind, origin, scale, first, span, lower, upper."""
    for i in range(len(unit)):
        row = get_pointer(table, 7 * i)
        kind = row[0]
        p = row[3] + row[4] * unit[i]
        if kind == UNIFORM:
            standardised = p
        elif kind in (NORMAL, NORMAL_H0):
            standardised = _compute_normal_quantile(p)
        elif kind == CAUCHY:
            standardised = math.tan(math.pi * (p - 0.5))
        elif kind == EXPONENTIAL:
            standardised = math.log1p(p)
        elif kind == LOG_UNIFORM:
            standardised = math.exp(p)
        else:
            standardised = math.sqrt(p)
        x = row[1] + row[2] * standardised
        if kind == NORMAL_H0:
            x = 5.0 * math.log10(max(x, 1e-300))
        lower, upper = row[5], row[6]
        out[i] = lower if x < lower else upper if x > upper else x


@compile_entry_point(types.int64, INPUT_VECTOR_TYPE, OUTPUT_VECTOR_TYPE, nogil=False)
def transform_point(table: int, unit: Array, out: Array) -> None:
    """Fill ``out`` with the parameters at ``unit``, a point of the unit cube, shape (ndim,)."""
    _apply_quantile_functions(as_float_pointer(table), unit, out)


@compile_entry_point(types.int64, INPUT_MATRIX_TYPE, OUTPUT_MATRIX_TYPE, nogil=True)
def transform_points(table: int, units: Array, out: Array) -> None:
    """Fill ``out`` with the parameters at each of ``units``, shape (n, ndim)."""
    for k in range(len(units)):
        _apply_quantile_functions(as_float_pointer(table), units[k], out[k])
