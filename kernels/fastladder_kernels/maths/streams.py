"""The counter-based generator's numbers as arrays, for simulations written in NumPy."""

import math

import numpy as np

from fastladder_kernels.maths.random import BLOCK_SIZE, Stream, fill_normal
from fastladder_kernels.runtime.compilation import compile_kernel
from fastladder_kernels.runtime.memory import Array, get_pointer


@compile_kernel
def _fill_normal_array(stream: Stream, count: int, out: Array) -> None:
    fill_normal(stream, count, get_pointer(out, 0))


def generate_normals(stream: Stream, *shape: int) -> Array:
    """Return the first standard normal numbers of ``stream``, as an array of ``shape``."""
    count = math.prod(shape)
    out = np.empty(count + BLOCK_SIZE)
    _fill_normal_array(stream, count, out)
    return out[:count].reshape(shape)
