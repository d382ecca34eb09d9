"""Evaluate and sample the noise distributions of independent rows.

With x = chi^2 / 2, a heavy-tailed density has the form ``p(0) base(x) ** -power``, with base >= 1.
The bases of many rows are multiplied, so that they share one logarithm. A row's *weight* is
``-d ln p / dx``, which is 1 for a Gaussian row.

A *family* has one branch in ``compute_base_and_weight`` and one in ``transform_normal_noise``.
No other kernel tests for a heavy-tailed family.
"""

import math
from typing import NamedTuple

from fastladder_kernels.maths import hp
from fastladder_kernels.maths.normal import LOG_SQRT_TWO_PI
from fastladder_kernels.maths.random import Stream, fill_normal, fill_uniform
from fastladder_kernels.runtime.compilation import compile_helper, compile_inline
from fastladder_kernels.runtime.memory import Array, Pointer, get_pointer
from fastladder_kernels.runtime.simd import (
    WIDTH,
    Vector,
    fma,
    load,
    select_less,
    sqrt,
    store,
)

GAUSSIAN, HYPER_PARAMETER, STUDENT = range(3)


class NoiseShape(NamedTuple):
    """A family and its constants. Student's t has the ``parameters`` 2 / nu and nu."""

    family: int
    log_density_at_zero: float
    power: float
    parameters: tuple[float, float] = (0.0, 0.0)


GAUSSIAN_SHAPE = NoiseShape(GAUSSIAN, -LOG_SQRT_TWO_PI, 0.0)


@compile_inline
def compute_base_and_weight(
    family: int, constants: Pointer, x: Vector, differentiate: bool
) -> tuple[Vector, Vector]:
    """Return base(x) and the weight, which is valid only if ``differentiate`` is true.

    ``constants`` holds the shape's power and then its parameters.
    """
    if family == STUDENT:
        base = fma(x, constants[1], 1.0)
        return base, constants[0] * constants[1] / base
    if differentiate:
        return hp.compute_tail_base_and_weight(x)
    return hp.compute_tail_base(x), x


@compile_helper
def transform_normal_noise(
    shape: NoiseShape, robust: Array, stream: Stream, noise: Pointer, workspace: Pointer
) -> None:
    """Turn the standard normal ``noise`` into draws of ``shape``, where ``robust`` is not zero."""
    row_count = len(robust)
    if shape.family == HYPER_PARAMETER:  # the variance is sigma^2 / alpha, with alpha uniform
        fill_uniform(stream, row_count, workspace)
        for i in range(0, row_count, WIDTH):
            alpha = select_less(load(get_pointer(robust, 0), i), 0.5, 1.0, load(workspace, i))
            store(noise, i, load(noise, i) / sqrt(alpha))
    elif shape.family == STUDENT:  # the polar method (Bailey 1994)
        fill_normal(stream, row_count, workspace)
        for i in range(row_count):
            if robust[i]:
                ratio = (noise[i] * noise[i] + workspace[i] * workspace[i]) / shape.parameters[1]
                noise[i] *= math.sqrt(math.expm1(ratio) / ratio)
    else:
        raise NotImplementedError("transform_normal_noise has no branch for this noise family.")


# An optional fast path, for one family: polynomials in x, each valid below its threshold. The loss
# is (ln p(0) - ln p) / x.
SERIES_FAMILY = HYPER_PARAMETER
INNER_THRESHOLD, CORE_THRESHOLD = hp.INNER_THRESHOLD, hp.CORE_THRESHOLD
compute_inner_loss, compute_inner_weight = hp.compute_inner_loss, hp.compute_inner_weight
compute_core_loss, compute_core_weight = hp.compute_core_loss, hp.compute_core_weight
