"""Covariance functions of one coordinate, with their gradients and low-rank factors."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fastladder.errors import InputError
from fastladder.validation import Floats, as_floats, require_finite
from fastladder_kernels.maths import gaussian_process as compiled
from fastladder_kernels.runtime.simd import pad_size


def as_vector(name: str, values: ArrayLike, length: int | None = None) -> Floats:
    """Return ``values`` as a finite, non-empty float vector, of ``length`` if that is given."""
    vector = np.array(as_floats(name, values), ndmin=1)
    if vector.ndim != 1 or not len(vector):
        raise InputError(f"{name} must be a vector of numbers, not of shape {vector.shape}.")
    if length not in (None, len(vector)):
        raise InputError(f"{name} has {len(vector)} rows, but needs {length}.")
    return require_finite(name, vector)


def as_noise(noise: ArrayLike, row_count: int) -> Floats:
    """Return ``noise`` as variances (row_count,) or a covariance (row_count, row_count)."""
    values = as_floats("noise", noise)
    if values.shape not in ((row_count,), (row_count, row_count)):
        raise InputError(
            f"noise must have shape {(row_count,)} or {(row_count, row_count)}, not {values.shape}."
        )
    return values


_INITIAL_RANK = 64


@dataclass(frozen=True)
class Kernel:
    """A covariance function k(t, t'), made by the class methods and added with ``+``.

    Below, a is the amplitude and x = |t - t'| / length.
    """

    summands: tuple[tuple[float, float, float, float], ...]  # kind, amplitude, length, alpha

    @classmethod
    def _from_kind(
        cls, kind: int, amplitude: float, length: float = 1.0, alpha: float = 1.0
    ) -> Kernel:
        if not (0 <= amplitude < math.inf and 0 < length < math.inf and 0 < alpha < math.inf):
            raise InputError(
                "A kernel's amplitude, length and alpha must be positive and finite, not "
                f"{amplitude}, {length} and {alpha}."
            )
        return cls(((float(kind), float(amplitude), float(length), float(alpha)),))

    @classmethod
    def constant(cls, amplitude: float) -> Kernel:
        """Create the kernel a^2."""
        return cls._from_kind(compiled.CONSTANT, amplitude)

    @classmethod
    def squared_exponential(cls, amplitude: float, length: float) -> Kernel:
        """Create the kernel a^2 exp(-x^2 / 2)."""
        return cls._from_kind(compiled.SQUARED_EXPONENTIAL, amplitude, length)

    @classmethod
    def matern32(cls, amplitude: float, length: float) -> Kernel:
        """Create the kernel a^2 (1 + s) exp(-s), with s = sqrt(3) x."""
        return cls._from_kind(compiled.MATERN_32, amplitude, length)

    @classmethod
    def matern92(cls, amplitude: float, length: float) -> Kernel:
        """Create the kernel a^2 (1 + s + 3 s^2 / 7 + 2 s^3 / 21 + s^4 / 105) exp(-s); s = 3 x."""
        return cls._from_kind(compiled.MATERN_92, amplitude, length)

    @classmethod
    def rational_quadratic(cls, amplitude: float, length: float, alpha: float) -> Kernel:
        """Create the kernel a^2 (1 + x^2 / (2 alpha))^-alpha."""
        return cls._from_kind(compiled.RATIONAL_QUADRATIC, amplitude, length, alpha)

    @classmethod
    def cubic(cls, amplitude: float, length: float) -> Kernel:
        """Create the kernel a^2 (t t' + length^2)^3: a cubic with random coefficients."""
        return cls._from_kind(compiled.CUBIC, amplitude, length)

    def __add__(self, other: Kernel) -> Kernel:
        return Kernel(self.summands + other.summands)

    def __call__(self, left: ArrayLike, right: ArrayLike | None = None) -> Floats:
        """Return the matrix k(left[i], right[j]); ``right`` defaults to ``left``."""
        rows = as_vector("left", left)
        columns = rows if right is None else as_vector("right", right)
        matrix = np.empty((len(rows), len(columns)))
        compiled.fill_covariance(np.array(self.summands), rows, columns, matrix)
        return matrix

    def compute_gradients(self, left: float, right: ArrayLike) -> Floats:
        """Return the derivatives of k(left, right), shape (summands, 3, len(right)).

        The second axis is for ln amplitude, ln length and ln alpha.
        """
        points = as_vector("right", right)
        gradients = np.empty((len(self.summands), 3, len(points)))
        compiled.fill_gradients(np.array(self.summands), float(left), points, gradients)
        return gradients

    def compute_features(self, points: ArrayLike) -> Floats:
        """Return F of shape (points, rank), with F F^T the covariance to 1e-13 of its maximum.

        A smooth kernel has a low rank however close the points are, even where an unpivoted
        Cholesky factorisation fails.
        """
        points = as_vector("points", points)
        summands = np.array(self.summands)
        max_rank = _INITIAL_RANK
        while True:
            rows = np.zeros((min(max_rank, len(points)), pad_size(len(points))))
            rank = compiled.fill_features(summands, points, np.empty(len(points)), rows)
            if rank >= 0:
                return rows[:rank, : len(points)].T
            max_rank *= 4
