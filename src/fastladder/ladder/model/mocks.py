"""Generate mock data for a ladder model: parameters first, then noise with the full covariance."""

import copy
import hashlib
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fastladder.errors import InputError, require_choice
from fastladder.execution.resources import has_memory_for
from fastladder.execution.threads import serial_blas
from fastladder.inference.fit import Fit
from fastladder.inference.saved_fit import raise_if_saved
from fastladder.inference.target import Target
from fastladder.ladder.components.cepheid_selection import (
    build_selection_columns,
    build_selection_terms,
)
from fastladder.ladder.components.truncation import TruncatedBivariate
from fastladder.ladder.data.schema import Kind
from fastladder.ladder.model.likelihood import Likelihood
from fastladder.ladder.model.mock_inputs import (
    build_residual_tables,
    get_mean_columns,
    get_posterior_true_parameters,
    get_true_parameter_names,
    resolve_true_parameters,
)
from fastladder.ladder.model.noise import Noise
from fastladder.linalg.covariance import (
    Dense,
    LowRank,
    assemble_sparse,
    stack_sparse_columns,
    to_sparse_rows,
)
from fastladder.linalg.splitting import localise_factors
from fastladder.validation import Floats, Integers, Mask, as_count, as_seed
from fastladder_kernels.density import allocate_aligned_zeros, pad_array
from fastladder_kernels.maths.random import round_up_to_blocks
from fastladder_kernels.runtime.simd import WIDTH, pad_size
from fastladder_kernels.simulation import mocks as kernels

NOISE_KINDS = ("residuals", "model", "gaussian")
_LARGE_MATRIX_BYTES = 2**23
_MAX_BATCHED_COEFFICIENTS = 20_000
_VALUES_PER_CALL = 2**22  # KeyboardInterrupt is raised only between kernel calls
_LARGE_MATRIX_BATCH_SIZE = 128  # mocks per pass over a matrix that exceeds the cache


def require_ladder_model(model: object, task: str) -> Likelihood:
    """Return the likelihood of ``model``, or raise ``InputError`` unless it is a ladder's model."""
    likelihood = getattr(model, "likelihood", None)
    if not isinstance(likelihood, Likelihood):
        raise InputError(f"{task} needs the Model of a ladder, not a {type(model).__name__}.")
    return likelihood


@dataclass(frozen=True)
class Injection:
    """Effects to add to simulated Cepheids.

    Attributes
    ----------
    selection
        s: stars beyond the Local Group become fainter by s times their error.
    outliers, outlier_scale
        The fraction of Cepheids whose independent noise is multiplied by a factor, which is uniform
        in this range.
    cut
        Stars beyond the Local Group must pass this cut on a variable correlated with their noise.
    """

    selection: float = 0.0
    outliers: float = 0.0
    outlier_scale: tuple[float, float] = (2.0, 10.0)
    cut: TruncatedBivariate | None = None

    def __post_init__(self) -> None:
        min_scale, max_scale = self.outlier_scale
        if not (
            math.isfinite(self.selection) and 0 <= self.outliers <= 1 and 0 < min_scale <= max_scale
        ):
            raise InputError(
                f"{self} needs a finite `selection`, `outliers` in [0, 1] and a positive, "
                "ordered `outlier_scale`."
            )
        if self.cut and self.cut.kept_fraction < 0.01:
            raise InputError(f"{self.cut} retains under 1% of the stars, which is past the limit.")


class _CovarianceSqrt(NamedTuple):
    """A square root of the covariance: independent rows, shared factors and dense blocks."""

    scale: Floats  # each row's independent standard deviation; 1 in a dense block
    independent_sd: Floats  # the same, with 0 in a dense block
    factors: sparse.csr_array
    dense: sparse.csr_array  # (rows, rows)


class Mocks:
    """An unbounded, numbered series of mocks. Mock k depends only on the seed and k.

    Parameters
    ----------
    source
        A fit, whose posterior gives each mock its parameters, or a model.
    truth
        For a model, some of its parameters by name; the rest are those of its mode. A truth that
        names all but the selection terms has no selection. Default: the truth of a simulated
        ladder, else the mode.
    noise
        On robust rows: the "model"'s own, which has infinite variance; "residuals", drawn from the
        data's standardised residuals with random signs; or "gaussian".
    inject
        Effects to add, which the model need not include.

    Attributes
    ----------
    names
        The parameters of the mocks' mean: the ladder's, then any added parameters, scatters and
        selection terms.
    draws
        The posterior draws, shape (draws, coefficients), from which mocks select their parameters;
        None if the parameters are fixed or normally distributed.
    """

    @serial_blas
    def __init__(
        self,
        source: Fit | Target,
        *,
        truth: Mapping[str, float] | None = None,
        noise: str = "model",
        inject: Injection | None = None,
    ) -> None:
        raise_if_saved(source)
        require_choice("noise", noise, NOISE_KINDS)
        if isinstance(source, Fit) and truth is not None:
            raise InputError(
                "Give either a fit or a truth: with `truth`, pass fit.model as `source`."
            )
        model = source.model if isinstance(source, Fit) else source
        likelihood = require_ladder_model(model, "Making mocks")
        ladder = likelihood.ladder
        self.inject = inject or Injection()
        self.noise = noise if likelihood.noise.robust.any() else "gaussian"
        self.names = get_true_parameter_names(likelihood)
        self.rows = len(ladder.y)
        if isinstance(source, Fit):
            true_parameters = get_posterior_true_parameters(source, likelihood)
        else:
            true_parameters = resolve_true_parameters(model, likelihood, truth)
        self.draws = true_parameters.table if len(true_parameters.table) > 1 else None
        self._fingerprint_sums = _compute_fingerprint_sums(likelihood)
        self._source_provenance = None
        if isinstance(source, Fit) and self.draws is not None:
            self._source_provenance = {key: source.provenance[key] for key in ("options", "seed")}
        robust = likelihood.noise.heavy_tail_mask.astype(float)
        noise_quantiles = np.empty((0, 0))
        if self.noise == "residuals":
            robust, noise_quantiles = build_residual_tables(likelihood, model.laplace)

        cepheid_mask = ladder.get_row_mask(Kind.CEPHEID)
        if self.inject.outliers and not cepheid_mask.any():
            raise InputError(
                "Outliers are injected into Cepheids, and the ladder's rows have none."
            )
        selected_errors = np.zeros(self.rows)  # the errors of the stars under selection, else 0
        if self.inject.selection or self.inject.cut:
            selected_errors = _get_distant_star_errors(likelihood)
        altered_mask = np.zeros(self.rows, dtype=bool)
        if self.inject.outliers:
            altered_mask |= cepheid_mask
        if self.inject.cut:
            altered_mask |= selected_errors > 0

        mock_noise = _select_mock_noise(likelihood, altered_mask, self.noise)
        noise_sqrt = _compute_covariance_sqrt(mock_noise, ladder.rows["host"].to_numpy())
        self._design = design = likelihood.system.design[:, get_mean_columns(likelihood)]
        factor_start = pad_size(design.shape[1])
        noise_start = round_up_to_blocks(factor_start + noise_sqrt.factors.shape[1])
        matrix = _stack_at_offsets(
            {0: design, factor_start: noise_sqrt.factors, noise_start: noise_sqrt.dense}
        )
        offset = _pad_to_blocks(likelihood.prior_offset + self.inject.selection * selected_errors)
        self._column_count = noise_start + len(offset)
        self._blocked_matrix = kernels.pack_blocked_matrix(
            offset,
            _pad_to_blocks(noise_sqrt.independent_sd),
            to_sparse_rows(matrix),
            self._column_count,
        )
        self._spec = kernels.MockSpec(
            parameter_table=pad_array(true_parameters.table)[: len(true_parameters.table)],
            covariance_sqrt=pad_array(true_parameters.covariance_sqrt.T),
            noise_start=noise_start,
            scale=_pad_to_blocks(noise_sqrt.scale),
            scatter_indices=_get_scatter_columns(likelihood),
            robust=_pad_to_blocks(robust) if self.noise != "gaussian" else np.empty(0),
            noise_shape=likelihood.noise.distribution.shape,
            noise_quantiles=noise_quantiles,
            outliers=_pack_outliers(self.inject, cepheid_mask),
            cut=_pack_cut(self.inject.cut, selected_errors > 0),
        )

    def with_draws(self, draws: Floats) -> Mocks:
        """Return the same series with other ``draws`` of the same posterior."""
        mocks = copy.copy(self)
        mocks.draws = draws
        mocks._spec = self._spec._replace(parameter_table=pad_array(draws)[: len(draws)])
        return mocks

    def draw(self, n: int, seed: int = 0, start: int = 0) -> Floats:
        """Return mocks ``start`` to ``start + n`` of the series for ``seed``, shape (n, rows)."""
        return self.draw_with_truth(n, seed, start)[0]

    def draw_with_truth(self, n: int, seed: int = 0, start: int = 0) -> tuple[Floats, Floats]:
        """Return the mocks of ``draw``, and their true parameters, shape (n, len(names))."""
        return self._draw(n, seed, start, len(self.names))

    def draw_with_mean(self, n: int, seed: int = 0, start: int = 0) -> tuple[Floats, Floats]:
        """Return the mocks of ``draw``, and their means without noise, shape (n, rows)."""
        data, coefficients = self._draw(n, seed, start, self._design.shape[1])
        return data, coefficients @ self._design.T

    def _draw(self, n: int, seed: int, start: int, coefficient_count: int) -> tuple[Floats, Floats]:
        """Return the mocks and the first ``coefficient_count`` coefficients of each."""
        n = as_count("n", n)
        seed = as_seed(seed)
        start = as_count("start", start, 0, 2**62)
        data = _allocate_mocks(n, self.rows)
        coefficients = np.empty((n, coefficient_count))
        is_large = (
            self._blocked_matrix.values.nbytes > _LARGE_MATRIX_BYTES
            and self._column_count < _MAX_BATCHED_COEFFICIENTS
        )
        batch_size = (
            min(_LARGE_MATRIX_BATCH_SIZE, pad_size(n)) if is_large else kernels.MOCK_BATCH_SIZE
        )
        workspace = allocate_aligned_zeros(batch_size + kernels.WORKSPACE_ROWS, self._column_count)
        mocks_per_call = batch_size * max(_VALUES_PER_CALL // self.rows // batch_size, 1)
        for offset in range(0, n, mocks_per_call):
            part = slice(offset, offset + mocks_per_call)
            kernels.simulate_mocks(
                self._spec,
                self._blocked_matrix,
                seed,
                start + offset,
                workspace,
                data[part],
                coefficients[part],
            )
        return data, coefficients

    def build_projection(self, weights: Floats, constants: Floats) -> Projection:
        """Return ``constants + weights @ mock`` as a function, for ``weights`` (k, rows)."""
        matrix = self._blocked_matrix
        padded_weights = np.zeros((len(weights), len(matrix.offset)))
        padded_weights[:, : self.rows] = weights
        block_indices = np.repeat(np.arange(len(matrix.starts) - 1), np.diff(matrix.starts))
        result = allocate_aligned_zeros(len(weights), self._column_count)
        for target, row in zip(result, padded_weights, strict=True):
            vectors = row.reshape(len(matrix.starts) - 1, -1, WIDTH)[block_indices]
            parts = np.einsum("vkl,kvl->k", matrix.values, vectors)
            target[:] = np.bincount(matrix.columns, parts, self._column_count)
            target[self._spec.noise_start :] += row * matrix.independent_sd
        return Projection(
            self._spec, result, constants + (padded_weights * matrix.offset).sum(axis=1)
        )

    @property
    def cost(self) -> int:
        """The approximate arithmetic cost of one mock, in rows."""
        return self._column_count + self._blocked_matrix.values.size // 32

    def describe(self) -> dict[str, Any]:
        """Return the settings that identify these mocks, as JSON values."""
        digest = hashlib.sha256()
        for part in (*self._spec, *self._blocked_matrix):
            for entry in part if isinstance(part, tuple) else [part]:
                digest.update(np.ascontiguousarray(entry).data)
        return {
            "noise": self.noise,
            "inject": asdict(self.inject),
            "sha256": digest.hexdigest(),
            "sums": self._fingerprint_sums,
            "source": self._source_provenance,
        }


@dataclass
class Projection:
    """Linear statistics of mocks, computed directly from their standard normal variates."""

    spec: kernels.MockSpec
    weights: Floats
    constants: Floats

    def __call__(self, n: int, seed: int, start: int) -> Floats:
        values = np.empty((n, len(self.weights)))
        workspace = allocate_aligned_zeros(1 + kernels.WORKSPACE_ROWS, self.weights.shape[1])
        kernels.project_mocks(self.spec, self.weights, seed, start, workspace, values)
        return values + self.constants

    def compute_moments(self) -> tuple[Floats, Floats]:
        """Return the exact mean and covariance, for Gaussian mocks of a normal posterior."""
        spec = self.spec
        size = spec.parameter_table.shape[1]
        whitened = self.weights.copy()
        whitened[:, :size] = (
            whitened[:, :size] @ spec.covariance_sqrt.T if len(spec.covariance_sqrt) else 0.0
        )
        return self.constants + self.weights[:, :size] @ spec.parameter_table[
            0
        ], whitened @ whitened.T


def _allocate_mocks(n: int, row_count: int) -> Floats:
    required_bytes = 8 * n * row_count
    try:
        if has_memory_for(required_bytes):
            return np.empty((n, row_count))
    except MemoryError:
        pass  # the process has a memory limit
    raise InputError(
        f"{n:,} mocks of {row_count:,} rows need {required_bytes / 1e9:,.1f} GB, which does not "
        "fit in memory. fastladder.mock_statistics computes statistics without storing the mocks."
    )


def compute_weighted_sum(values: Floats) -> float:
    """Return a fingerprint of ``values``, shape (rows, ...), that tolerates rounding errors.

    Unlike a hash, it distinguishes other data from the same data on another processor.
    """
    return float(np.sum((2 + np.cos(np.arange(len(values)))) @ np.abs(values)))


def _compute_fingerprint_sums(likelihood: Likelihood) -> dict[str, float]:
    ladder = likelihood.ladder
    design = abs(ladder.design).sum(axis=1)
    parts = {"y": ladder.y, "variances": ladder.covariance.variances, "design": design}
    return {name: compute_weighted_sum(part) for name, part in parts.items()}


def _pad_to_blocks(vector: Floats | Mask) -> Floats:
    return pad_array(np.r_[vector, np.zeros(-len(vector) % kernels.BLOCK_ROWS)])


def _stack_at_offsets(parts: dict[int, sparse.csr_array]) -> sparse.csr_array:
    """Stack ``parts`` horizontally, each starting at the column of its key, with zeros between."""
    blocks = []
    end = 0
    for start, part in parts.items():
        blocks += [sparse.csr_array((part.shape[0], start - end)), part]
        end = start + part.shape[1]
    return sparse.hstack(blocks, format="csr")


def _get_scatter_columns(likelihood: Likelihood) -> Integers:
    """Return ``MockSpec.scatter_indices``."""
    noise = likelihood.noise
    factor_start = likelihood.system.factor_slice.start  # the true parameters have no factors
    indices = noise.transformed_scatter_indices
    columns = np.where(indices < 0, -1, indices + factor_start)
    return columns if noise.scatter_parameters else columns[:0]


def _get_distant_star_errors(likelihood: Likelihood) -> Floats:
    """Return the column of a shared selection term, whichever terms the model has."""
    ladder = likelihood.ladder
    mixing = ladder.get_cached(build_selection_terms, "shared", False).mixing_matrix
    return (ladder.get_cached(build_selection_columns).columns @ mixing)[:, 0]


def _select_mock_noise(likelihood: Likelihood, altered_mask: Mask, kind: str) -> Noise:
    """Return the noise in a form that separates the altered rows' independent and shared parts."""
    noise = likelihood.noise
    if any(
        isinstance(block, Dense) and altered_mask[block.rows].any()
        for block in noise.conditional.blocks
    ):
        return likelihood.per_star_noise
    if kind == "gaussian" and noise.splits and not (altered_mask.any() or noise.scatter_parameters):
        # A split approximates the covariance only within the span of the model's columns.
        return noise.marginalise_factors()
    return noise


def _compute_covariance_sqrt(noise: Noise, hosts: np.ndarray) -> _CovarianceSqrt:
    row_count = len(hosts)
    transform = noise.transform
    scale = np.sqrt(transform.variances)
    dense_mask = np.zeros(row_count, dtype=bool)
    low_rank, dense = [], []
    for block in noise.conditional.blocks:
        if isinstance(block, LowRank):
            scale[block.rows] = np.sqrt(block.independent_variance)
            low_rank.append((localise_factors(block, hosts[block.rows]), block.rows))
        elif not transform.grouped_mask[block.rows].any():
            dense_mask[block.rows] = True
            dense.append((block.get_factor(), block.rows, block.rows))
    dense_sqrt = assemble_sparse(dense, (row_count, row_count))
    if transform.groups:  # the variates are each supernova's mean and contrasts
        dense_sqrt += transform.inverse @ sparse.diags_array(scale * transform.grouped_mask)
    return _CovarianceSqrt(
        scale=np.where(dense_mask, 1.0, scale),
        independent_sd=np.where(dense_mask | transform.grouped_mask, 0.0, scale),
        factors=sparse.hstack(
            [noise.factors, stack_sparse_columns(low_rank, row_count)], format="csr"
        ),
        dense=dense_sqrt,
    )


def _pack_outliers(inject: Injection, row_mask: Mask) -> kernels.Outliers:
    min_scale, max_scale = map(float, inject.outlier_scale)
    return kernels.Outliers(_pad_to_blocks(row_mask), float(inject.outliers), min_scale, max_scale)


def _pack_cut(cut: TruncatedBivariate | None, row_mask: Mask) -> kernels.Cut:
    if cut is None:
        return kernels.Cut(_pad_to_blocks(row_mask), threshold=0.0, correlation=0.0)
    return kernels.Cut(_pad_to_blocks(row_mask), float(cut.alpha), float(cut.rho))
