"""Per-ladder caches, so that each Gaussian model of a ladder needs only one small solve."""

import hashlib
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from fastladder.linalg.covariance import Covariance, compute_weighted_gram, multiply_transposed
from fastladder.linalg.normal_equations import NormalEquations, solve_damped
from fastladder.validation import Floats


class NormalEquationsCache:
    """The base class of ``Ladder`` that caches its normal equations and other derived values."""

    y: Floats
    design: sparse.csr_array
    covariance: Covariance

    @cached_property
    def fingerprint(self) -> str:
        """A SHA-256 of the data, design and variances."""
        digest = hashlib.sha256()
        for part in (self.y, self.design.data, self.design.indices, self.covariance.variances):
            digest.update(np.asarray(part, dtype="<f8").tobytes())
        return digest.hexdigest()

    @cached_property
    def _uncorrelated_gram(self) -> Floats:
        return compute_weighted_gram(self.design, 1 / self.covariance.variances)

    @cached_property
    def reference_point(self) -> Floats:
        """Parameters that fit approximately, from the variances alone, shape (parameters,)."""
        return solve_damped(
            self._uncorrelated_gram,
            multiply_transposed(self.y / self.covariance.variances, self.design),
        )

    @cached_property
    def equations(self) -> NormalEquations:
        """The normal equations of the Gaussian fit, centred on ``reference_point``."""
        gram = None if self.covariance.blocks else self._uncorrelated_gram
        return NormalEquations.build(
            self.design, self.y, self.covariance, self.reference_point, gram
        )

    @cached_property
    def _cache(self) -> dict[Hashable, Any]:
        return {}

    def get_cached[Result](self, function: Callable[..., Result], *args: Hashable) -> Result:
        """Return ``function(self, *args)``, computed once per ladder and not pickled with it."""
        key = function, args
        if key not in self._cache:
            self._cache[key] = function(self, *args)
        result: Result = self._cache[key]
        return result
