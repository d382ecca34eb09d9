"""Calibrated supernovae, and their exact compression onto a few basis functions."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.linalg import lapack

from fastladder.cosmography.distances import Cosmology
from fastladder.linalg.covariance import Covariance
from fastladder.provenance import Source
from fastladder.validation import Floats


class Calibration(NamedTuple):
    """The calibration of the supernovae's absolute magnitude. Each pair is a value and its error.

    Attributes
    ----------
    h0
        The supplied H0, or that of the supplied fit.
    fit
        The provenance of the supplied fit.
    anchor
        What an H0 fixes. With "curve", ``magnitude`` holds only in flat Lambda-CDM, and a
        ``DistanceCurve`` derives its own. None if the magnitude is independent of the supernovae.
    """

    by: Literal["H0", "M_B", "calibrators"]
    magnitude: tuple[float, float]
    h0: tuple[float, float] | None = None
    fit: Mapping[str, Any] | None = None
    anchor: Literal["curve", "lcdm"] | None = None

    @property
    def fit_source(self) -> Source:
        """The ``Source`` of the data behind ``fit``; empty if there is no fit."""
        return Source.from_dict(self.fit.get("data", {})) if self.fit else Source()

    def to_dict(self) -> dict[str, Any]:
        record: dict[str, Any] = {"by": self.by}
        if self.h0:
            record["H0"] = {"mean": self.h0[0], "sd": self.h0[1]}
        if self.anchor:
            record["anchor"] = self.anchor
        if self.fit is not None:
            record["fit"] = self.fit
        return {**record, "M_B": {"mean": self.magnitude[0], "sd": self.magnitude[1]}}


class CompressedData(NamedTuple):
    """Sufficient statistics of data for the coefficients c of a basis.

    The chi^2 about ``basis @ c`` is ``chi2_offset + |whitened_data - design @ c|^2``. The last
    axis of ``whitened_data`` and ``chi2_offset`` indexes the data vectors.
    """

    design: Floats
    whitened_data: Floats
    chi2_offset: Floats


@dataclass(frozen=True, eq=False)
class HubbleDiagram:
    """Distance moduli against redshift. ``Supernovae.calibrate`` makes one.

    Attributes
    ----------
    noise, shared_error
        The covariance is ``noise``, with ``shared_error`` squared added to every entry.
    binned
        The release's published binned sample with the same calibration, if there is one.
    source
        The provenance of the data; its history records the ``calibration``.
    """

    redshift: Floats
    modulus: Floats
    noise: Covariance
    shared_error: float = 0.0
    binned: HubbleDiagram | None = None
    source: Source = field(default_factory=Source)
    calibration: Calibration | None = None

    def __len__(self) -> int:
        return len(self.redshift)

    def __repr__(self) -> str:
        z = self.redshift
        return f"<HubbleDiagram: {len(self)} moduli, z = {z.min():g} to {z.max():g}>"

    @property
    def sd(self) -> Floats:
        return np.sqrt(self.noise.variances + self.shared_error**2)

    @property
    def covariance(self) -> Floats:
        """The dense covariance of the moduli, including ``shared_error``."""
        return self.noise.matrix() + self.shared_error**2

    @property
    def log_determinant(self) -> float:
        weight = self.noise.solve(np.ones(len(self))).sum()
        return self.noise.log_determinant + math.log1p(self.shared_error**2 * weight)

    def linearise(self, cosmology: Cosmology) -> Floats:
        """Return the residuals and the modulus's Jacobian in (5 log10 H0, Omega_m): (rows, 3)."""
        z = self.redshift
        return np.column_stack(
            [self.modulus - cosmology.modulus(z), cosmology.compute_modulus_jacobian(z)]
        )

    def compute_gram(self, *columns: Any) -> Floats:
        """Return ``X.T @ inverse(covariance) @ X``; X stacks the dense or sparse ``columns``."""
        blocks = map(sparse.csr_array, (*columns, np.ones((len(self), 1))))
        gram = self.noise.compute_gram(sparse.hstack(list(blocks), "csr"))
        # Sherman and Morrison's formula adds the shared error, from the column of ones.
        shared_variance = self.shared_error**2
        cross_terms = gram[-1, :-1]
        correction = np.outer(
            cross_terms, cross_terms * shared_variance / (1 + shared_variance * gram[-1, -1])
        )
        return gram[:-1, :-1] - correction

    def compress(self, basis: Any, data: Floats) -> CompressedData:
        """Compress the columns of ``data``, without loss, for the coefficients of ``basis``.

        The basis may have functions that no supernova constrains; ``design`` then has fewer rows.
        """
        gram = self.compute_gram(basis, data)
        basis_size = basis.shape[1]
        factor, pivots, rank, _ = lapack.dpstrf(gram[:basis_size, :basis_size])
        upper = np.triu(factor[:rank])
        pivots = pivots - 1  # LAPACK counts from one
        whitened_data = linalg.solve_triangular(
            upper[:, :rank], gram[pivots[:rank], basis_size:], trans="T"
        )
        chi2_offset = gram.diagonal()[basis_size:] - (whitened_data**2).sum(axis=0)
        return CompressedData(upper[:, np.argsort(pivots)], whitened_data, chi2_offset)
