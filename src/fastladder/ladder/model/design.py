"""``AugmentedDesign``: a model's full linear system, with the shared noise factors as columns."""

from functools import cached_property

import numpy as np
from scipy import sparse

from fastladder.ladder.components.base import Contribution
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.model.noise import Noise
from fastladder.linalg.covariance import to_sparse_rows
from fastladder.linalg.normal_equations import NormalEquations
from fastladder.linalg.row_groups import GroupTransform
from fastladder.validation import Floats, Mask
from fastladder_kernels.density import Density, DensityTerm
from fastladder_kernels.runtime.simd import pad_size
from fastladder_kernels.terms.tiling import RowNoise, Tiling, tile_rows
from fastladder_kernels.terms.transforms import make_negation_term


class AugmentedDesign:
    """The design matrix with a column for each coefficient, the shared noise factors included.

    In order, the columns are those of the ladder, the components' parameters (empty), the factors,
    the free scatters (empty), the selection, and each nonlinear mean, aligned to the SIMD width.
    """

    def __init__(
        self, ladder: Ladder, contribution: Contribution, noise: Noise, selection: sparse.csr_array
    ) -> None:
        self.ladder = ladder
        self.noise = noise

        def make_empty_block(columns: int) -> sparse.csr_array:
            return sparse.csr_array((len(ladder.y), columns))

        component_block = make_empty_block(len(contribution.parameters))
        blocks = [
            ladder.design,
            component_block,
            noise.factors,
            make_empty_block(len(noise.scatter_parameters)),
            selection,
        ]
        ends = np.cumsum([block.shape[1] for block in blocks]).tolist()
        self.factor_slice, self.scatter_slice, self.selection_slice = (
            slice(*ends[k : k + 2]) for k in (1, 2, 3)
        )
        if contribution.nonlinear_means:
            blocks.append(make_empty_block(pad_size(ends[-1]) - ends[-1]))
        for function, _, columns in contribution.nonlinear_means:
            blocks += [columns, make_empty_block(pad_size(function.size) - function.size)]
        self.design = sparse.hstack(blocks, format="csr")

    def predict_mean(self, point: Floats) -> Floats:
        """Return the rows' mean at the coefficients ``point`` with zero factors, (rows,)."""
        return self.design @ point - self.noise.factors @ point[self.factor_slice]

    def compute_scatter_variances(self, point: Floats) -> Floats:
        return self.noise.compute_scatter_variances(point[self.scatter_slice])

    def compute_independent_variances(self, point: Floats) -> Floats:
        """Return each row's variance given the factors, with any scatter, (rows,)."""
        return self.noise.conditional.variances + self.compute_scatter_variances(point)

    def compute_object_variances(self, point: Floats) -> Floats:
        """Return each row's variance given the factors; for a light curve, its supernova's."""
        return self.noise.transform.mean_variances + self.compute_scatter_variances(point)

    def compute_weights(self, y: Floats, point: Floats) -> Floats:
        """Return each row's robust weight, (rows,): see ``LadderFit.residuals``."""
        residuals = self.noise.transform.compute_means(y - self.design @ point)
        chi2 = residuals**2 / self.compute_object_variances(point)
        return np.where(self.noise.robust, self.noise.distribution.compute_weights(chi2), 1.0)

    @cached_property
    def tiling(self) -> Tiling:
        """The non-Gaussian rows, whose data are those of ``noise.transform``."""
        return self._build_tiling(self.noise.non_gaussian_mask, self.noise.transform)

    def build_row_terms(self, row_mask: Mask) -> list[DensityTerm]:
        """Return the log-likelihood of the non-Gaussian rows of ``row_mask``, given the others."""
        transform = self.noise.transform
        extended_mask = transform.extend_mask(row_mask)
        terms = [self._build_tiling(extended_mask, transform).term]
        if (sibling_mask := extended_mask & ~row_mask).any():
            siblings = self._build_tiling(sibling_mask, transform.restrict_rows(sibling_mask))
            terms.append(make_negation_term(Density(self.design.shape[1], [siblings.term])))
        return terms

    def _build_tiling(self, row_mask: Mask, transform: GroupTransform) -> Tiling:
        noise = self.noise
        rows = np.flatnonzero(row_mask)
        design, y = self.design[rows], self.ladder.y[rows]
        residuals = (self.ladder.y - self.ladder.design @ self.ladder.reference_point)[rows]
        if transform.grouped_mask[rows].any():
            matrix = transform.matrix[rows][:, rows]
            design, y, residuals = matrix @ design, matrix @ y, matrix @ residuals
        is_mean = ~transform.contrast_mask[rows]
        scatter_indices = noise.scatter_indices[rows]
        row_noise = RowNoise(
            np.sqrt(transform.variances[rows]),
            noise.robust[rows] & is_mean,
            np.where(
                is_mean & (scatter_indices >= 0), scatter_indices + self.scatter_slice.start, -1
            ),
            noise.distribution.shape,
        )
        return tile_rows(design.shape[1], to_sparse_rows(design), y, row_noise, residuals)

    @cached_property
    def gaussian_equations(self) -> NormalEquations:
        """The Gaussian rows of fixed variance, as one quadratic form."""
        gaussian_mask = ~self.noise.non_gaussian_mask
        design = self.design[np.flatnonzero(gaussian_mask)]
        covariance = self.noise.conditional.select_rows(gaussian_mask)
        return NormalEquations.build(
            design, self.ladder.y[gaussian_mask], covariance, self.ladder.reference_point
        )
