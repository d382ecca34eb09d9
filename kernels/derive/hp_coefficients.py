"""Derive the approximations in ``fastladder_kernels.maths.hp``.

With x = chi^2 / 2 the HP density is g = g(0) h(x)^(-3/2), where h = (3 F1)^(-2/3) and F1 is a Boys
function. This fits h by P/Q on [0, ASYMPTOTIC_THRESHOLD], with P(0) = Q(0) = 1, to the smallest
relative error: linearised least squares (Sanathanan-Koerner), reweighted towards minimax (Lawson).
On the inner and core ranges it also fits ln g(0) - ln g by x times a Chebyshev polynomial.

Run ``python kernels/derive/hp_coefficients.py``; it needs mpmath.
"""

import mpmath as mp

ASYMPTOTIC_THRESHOLD = 36
DEGREES = (12, 11)
POLYNOMIALS = {"INNER": (1.125, 9), "CORE": (5, 16)}  # the upper limit of x, and the term count


def compute_tail_base(x):
    return mp.hyp1f1(1.5, 2.5, -x) ** (-mp.mpf(2) / 3)


def evaluate_polynomial(coefficients, x):
    return mp.fsum(c * x**k for k, c in enumerate(coefficients))


def fit_rational_approximation(node_count=120, iteration_count=25):
    """Return the coefficients of P and Q, constant term first, and the largest relative error."""
    numerator_degree, denominator_degree = DEGREES
    xs = [
        ASYMPTOTIC_THRESHOLD * mp.sin(mp.pi * k / (2 * node_count)) ** 2
        for k in range(1, node_count + 1)
    ]
    hs = [compute_tail_base(x) for x in xs]
    weights = [mp.mpf(1)] * node_count
    denominator = [mp.mpf(1)]
    for iteration in range(iteration_count):
        matrix, target = [], []
        for x, value, weight in zip(xs, hs, weights, strict=True):
            scale = mp.sqrt(weight) / (value * evaluate_polynomial(denominator, x))
            powers = [scale * x**k for k in range(1, numerator_degree + 1)]
            matrix.append(powers + [-value * power for power in powers[:denominator_degree]])
            target.append(scale * (value - 1))
        solution = list(mp.qr_solve(mp.matrix(matrix), mp.matrix(target))[0])
        numerator, denominator = (
            [1, *solution[:numerator_degree]],
            [1, *solution[numerator_degree:]],
        )
        errors = [
            abs(
                evaluate_polynomial(numerator, x) / (evaluate_polynomial(denominator, x) * value)
                - 1
            )
            for x, value in zip(xs, hs, strict=True)
        ]
        if iteration >= 5:  # the linearisation must converge before its errors are meaningful
            weights = [w * e / max(errors) for w, e in zip(weights, errors, strict=True)]
    return numerator, denominator, max(errors)


if __name__ == "__main__":
    mp.mp.dps = 60
    numerator, denominator, error = fit_rational_approximation()
    print("_NUMERATOR =", tuple(float(c) for c in numerator))
    print("_DENOMINATOR =", tuple(float(c) for c in denominator))
    print("# largest relative error:", mp.nstr(error, 2))
    for name, (end, terms) in POLYNOMIALS.items():
        series, error = mp.chebyfit(
            lambda x: 1.5 * mp.log(compute_tail_base(x)) / x, [0, end], terms, error=True, asc=True
        )
        print(f"_{name}_SERIES =", tuple(float(c) for c in series))
        print("# largest error in ln g:", mp.nstr(end * error, 2))
