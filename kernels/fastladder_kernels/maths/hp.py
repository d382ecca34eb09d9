"""The hyper-parameter density of Cardona, Kunz & Pettorino (2017), eq. 2.22.

With x = chi^2 / 2, g = g(0) h(x)^(-3/2). Below ``_ASYMPTOTIC_THRESHOLD`` h is a ratio of
polynomials with positive coefficients (``kernels/derive/hp_coefficients.py``); above it h is
proportional to x, to rounding. So there is no erf, exp or cancellation, and many rows share one
logarithm.

In the *core* range, which holds all rows but outliers, ln g is a polynomial, at half the cost.
In the *inner* range, |chi| < 1.5, a shorter polynomial halves the cost again.
"""

import math

from fastladder_kernels.maths.elementary import evaluate_polynomial
from fastladder_kernels.runtime.compilation import compile_inline
from fastladder_kernels.runtime.simd import Vector, select_less

LOG_DENSITY_AT_ZERO = math.log(math.sqrt(2.0 / math.pi) / 3.0)

INNER_THRESHOLD = 1.125  # the x below which ln g is a short polynomial
CORE_THRESHOLD = 5.0  # the x below which ln g is a polynomial
_ASYMPTOTIC_THRESHOLD = 36.0  # the x above which h is linear
_INNER_SERIES = (
    0.5999999999999902,
    -0.03428571428431156,
    -0.0010158730488952657,
    0.0001860237976888252,
    1.743799275189399e-05,
    -1.6704799090889446e-06,
    -3.1564151873979375e-07,
    1.634578312949772e-08,
    4.10482585479309e-09,
)
_INNER_DERIVATIVE = tuple((k + 1) * c for k, c in enumerate(_INNER_SERIES))
_CORE_SERIES = (
    0.6000000000000122,
    -0.03428571428696262,
    -0.0010158729944737353,
    0.00018602335434189288,
    1.7439848793705034e-05,
    -1.6749290926263755e-06,
    -3.092927959125446e-07,
    1.1005579016851405e-08,
    6.6050019377447965e-09,
    -6.203623130760454e-10,
    1.5504705057970028e-10,
    -7.184234512482544e-11,
    1.459190400966969e-11,
    -1.5333721966746615e-12,
    8.483924601628371e-14,
    -1.9856272278164898e-15,
)
_CORE_DERIVATIVE = tuple((k + 1) * c for k, c in enumerate(_CORE_SERIES))
_NUMERATOR = (
    1.0,
    0.5083590727486016,
    0.14639647807759182,
    0.03047804366052758,
    0.0049545042385103905,
    0.0006517601082401941,
    7.079809767883659e-05,
    6.4287920860449745e-06,
    4.943250881649612e-07,
    3.179824734413408e-08,
    1.8986753073366934e-09,
    5.260161572313294e-11,
    4.695458617554556e-12,
)
_DENOMINATOR = (
    1.0,
    0.10835907275298895,
    0.04590999175810353,
    0.005075539546276211,
    0.000856690502707694,
    8.181312103501006e-05,
    7.923442917968264e-06,
    5.933058588046407e-07,
    3.853073339592561e-08,
    2.2943286494709153e-09,
    6.36042757560831e-11,
    5.676747756405019e-12,
)
_NUMERATOR_DERIVATIVE = tuple(k * c for k, c in enumerate(_NUMERATOR))[1:]
_DENOMINATOR_DERIVATIVE = tuple(k * c for k, c in enumerate(_DENOMINATOR))[1:]
_ASYMPTOTIC_SLOPE = (0.75 * math.sqrt(math.pi)) ** (-2.0 / 3.0)


@compile_inline
def compute_inner_loss(x: Vector) -> Vector:
    """Return (ln g(0) - ln g) / x, for x below ``INNER_THRESHOLD``."""
    return evaluate_polynomial(_INNER_SERIES, x)


@compile_inline
def compute_inner_weight(x: Vector) -> Vector:
    """Return the weight E[alpha | chi], for x below ``INNER_THRESHOLD``."""
    return evaluate_polynomial(_INNER_DERIVATIVE, x)


@compile_inline
def compute_core_loss(x: Vector) -> Vector:
    """Return (ln g(0) - ln g) / x, for x below ``CORE_THRESHOLD``."""
    return evaluate_polynomial(_CORE_SERIES, x)


@compile_inline
def compute_core_weight(x: Vector) -> Vector:
    """Return the weight E[alpha | chi], for x below ``CORE_THRESHOLD``."""
    return evaluate_polynomial(_CORE_DERIVATIVE, x)


@compile_inline
def compute_tail_base(x: Vector) -> Vector:
    """Return h(x)."""
    rational = evaluate_polynomial(_NUMERATOR, x) / evaluate_polynomial(_DENOMINATOR, x)
    return select_less(x, _ASYMPTOTIC_THRESHOLD, rational, x * _ASYMPTOTIC_SLOPE)


@compile_inline
def compute_tail_base_and_weight(x: Vector) -> tuple[Vector, Vector]:
    """Return h(x) and the weight E[alpha | chi] = 1.5 h' / h."""
    numerator = evaluate_polynomial(_NUMERATOR, x)
    denominator = evaluate_polynomial(_DENOMINATOR, x)
    cross = numerator * evaluate_polynomial(_DENOMINATOR_DERIVATIVE, x)
    derivative = evaluate_polynomial(_NUMERATOR_DERIVATIVE, x) * denominator - cross
    # One division serves both results.
    inverse = 1.0 / select_less(x, _ASYMPTOTIC_THRESHOLD, numerator * denominator, x)
    base = select_less(
        x, _ASYMPTOTIC_THRESHOLD, numerator * numerator * inverse, x * _ASYMPTOTIC_SLOPE
    )
    return base, select_less(x, _ASYMPTOTIC_THRESHOLD, derivative * 1.5, 1.5) * inverse
