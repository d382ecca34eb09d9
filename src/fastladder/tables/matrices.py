"""Read and write covariances and sparse matrices."""

import math
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse
lazy from astropy.io import fits

from fastladder.errors import InputError, format_names
from fastladder.execution.threads import serial_blas
from fastladder.files import is_fits, is_zip, open_decompressed, raise_if_lfs_pointer
from fastladder.linalg.cholesky import Cholesky
from fastladder.linalg.covariance import Covariance, Dense, LowRank, stack_sparse_columns
from fastladder.linalg.structure import MAX_DENSE_ROWS, as_covariance, factor_covariance
from fastladder.tables.numeric import is_npy, read_npy, read_text_matrix, validate_npy_header
from fastladder.tables.sizes import (
    measure_archive,
    report_memory_error,
    require_memory,
    validate_array_size,
    validate_gzip_size,
)
from fastladder.tables.supernova_columns import MAX_MEDIAN_VARIANCE
from fastladder.validation import Floats, Mask, as_floats, require_finite

_INVERSE_NAME_PATTERN = re.compile(r"inv|icov|precision", re.IGNORECASE)  # of an archive's array
_SNANA_COUNT_KEY = "nsn"  # SNANA's archives hold this, and the upper triangle under "cov"
_BLOCK_KEYS = ("diagonal", "factors", "block_sizes", "block_rows", "block_entries")


def read_fits_shape(path: Path) -> tuple[int, ...]:
    """Return the shape of the first image, from its header, or () if there is none.

    Raise ``InputError`` if any image is too large to read.
    """
    validate_gzip_size(path)
    with fits.open(path) as hdus:
        shapes = [hdu.shape for hdu in hdus if hdu.is_image and hdu.shape]
    for shape in shapes:
        validate_array_size(path, shape, MAX_DENSE_ROWS)
    return next(iter(shapes), ())


def read_fits_array(path: Path, row_count: int = MAX_DENSE_ROWS) -> Floats:
    """Return the first image as floats, if its size is plausible for ``row_count`` rows."""
    validate_array_size(path, read_fits_shape(path), row_count)
    return np.asarray(fits.getdata(path, memmap=False), dtype=float)


def _is_npz(path: Path) -> bool:
    """Return whether ``path`` is a NumPy archive. A workbook is a zip archive too."""
    if not is_zip(path):
        return False
    validate_gzip_size(path)
    with open_decompressed(path) as file, zipfile.ZipFile(file) as archive:
        return all(name.endswith(".npy") for name in archive.namelist())


def _validate_archive_sizes(path: Path, row_count: int) -> None:
    require_memory(path, 2 * measure_archive(path))
    with open_decompressed(path) as file, zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                validate_npy_header(path, member, row_count)


def _read_npz(path: Path, row_count: int) -> dict[str, Any]:
    _validate_archive_sizes(path, row_count)
    with open_decompressed(path) as file, np.load(file) as archive:
        return dict(archive)


def read_array(path: Path, row_count: int = MAX_DENSE_ROWS) -> Floats:
    """Return the numbers in a FITS image, a ``.npy`` file or text, in their stored shape."""
    if is_fits(path):
        return read_fits_array(path, row_count)
    return read_npy(path, row_count) if is_npy(path) else read_text_matrix(path, row_count)


def _unpack_matrix(values: Floats, row_count: int) -> Floats:
    """Return a square matrix from a list of all its entries, or of its upper triangle's.

    The list may start with the row count. Any other array is returned unchanged.
    """
    values = np.atleast_1d(values.squeeze())
    if values.ndim != 1 or len(values) == row_count:
        return values
    count = values[0]
    if len(values) - 1 in (count**2, count * (count + 1) / 2):
        values = values[1:]
    if len(values) == row_count * (row_count + 1) // 2:
        matrix = np.empty((row_count, row_count))
        upper = np.triu_indices(row_count)
        matrix[upper] = matrix.T[upper] = values
        return matrix
    side = math.isqrt(len(values))
    return values.reshape(side, side) if len(values) == side**2 else values


def _get_diagonal(matrix: Floats) -> Floats:
    return matrix.diagonal() if matrix.ndim == 2 else matrix


def _make_upper_mask(size: int) -> Mask:
    """Return the mask of the entries above the diagonal of a ``size`` by ``size`` matrix."""
    return ~np.tri(size, dtype=bool)


def _validate_blocks(arrays: dict[str, Any], base: Covariance) -> None:
    """Raise ``InputError`` unless the ``block_*`` arrays describe disjoint blocks of ``base``."""
    sizes, rows, entries = (arrays[key] for key in _BLOCK_KEYS[2:])
    for key in ("block_sizes", "block_rows"):
        if arrays[key].ndim != 1 or arrays[key].dtype.kind not in "iu":
            raise InputError(f"'{key}' must be a vector of integers.")
    if ((sizes < 2) | (sizes > MAX_DENSE_ROWS)).any() or sizes.sum() != len(rows):
        raise InputError(
            f"'block_sizes' must be from 2 to {MAX_DENSE_ROWS:,} and sum to the length of "
            f"'block_rows', {len(rows)}; got {format_names(sizes)}."
        )
    if ((rows < 0) | (rows >= len(base))).any() or len(np.unique(rows)) < len(rows):
        raise InputError(f"'block_rows' must hold distinct indices from 0 to {len(base) - 1}.")
    if arrays["factors"][rows].any():
        raise InputError("'factors' must be zero in the rows that 'block_rows' lists.")
    entry_count = sum(math.comb(size, 2) for size in sizes.tolist())
    if entries.shape != (entry_count,):
        raise InputError(f"'block_entries' must have shape ({entry_count},); got {entries.shape}.")


@serial_blas
def _assemble_blocks(arrays: dict[str, Any]) -> Covariance:
    """Return the covariance that an archive with ``_BLOCK_KEYS`` describes."""
    if missing_keys := [key for key in _BLOCK_KEYS if key not in arrays]:
        raise InputError(
            f"An archive of blocks also needs the arrays {format_names(missing_keys)}."
        )
    base = factor_covariance(arrays["diagonal"], arrays["factors"])
    _validate_blocks(arrays, base)
    entries = require_finite("block_entries", as_floats("block_entries", arrays["block_entries"]))
    remaining_rows = arrays["block_rows"].astype(np.int64)
    blocks = list(base.blocks)
    for size in arrays["block_sizes"].tolist():
        rows, remaining_rows = np.split(remaining_rows, [size])
        triangle, entries = np.split(entries, [math.comb(size, 2)])
        matrix = np.diag(base.variances[rows])
        upper_mask = _make_upper_mask(size)
        matrix[upper_mask] = matrix.T[upper_mask] = triangle
        if (np.diff(rows) < 0).any():  # a block's rows are in ascending order
            order = np.argsort(rows)
            rows, matrix = rows[order], matrix[np.ix_(order, order)]
        blocks.append(Dense(rows, matrix))
    return Covariance(base.variances, sorted(blocks, key=lambda block: block.rows[0]))


def _read_stored_matrix(path: Path, row_count: int) -> tuple[Any, bool]:
    """Return the matrix, and whether the file marks it as an inverse."""
    if not _is_npz(path):
        return _unpack_matrix(read_array(path, row_count), row_count), False
    arrays = _read_npz(path, row_count)
    if not arrays.keys().isdisjoint(_BLOCK_KEYS[2:]):
        return _assemble_blocks(arrays), False
    if {"d", "F"} <= set(arrays):
        return factor_covariance(arrays["d"], arrays["F"]), False
    names = [name for name, array in arrays.items() if array.size > 1 or len(arrays) == 1]
    if len(names) != 1:
        raise InputError(
            f"Expected one matrix, or the arrays 'd' and 'F'; found {format_names(arrays)}."
        )
    matrix = _unpack_matrix(arrays[names[0]].astype(float), row_count)
    # SNANA packs a covariance of moduli and its inverse under the same names.
    is_snana_inverse = (
        _SNANA_COUNT_KEY in arrays and np.median(_get_diagonal(matrix)) > MAX_MEDIAN_VARIANCE
    )
    return matrix, bool(is_snana_inverse or _INVERSE_NAME_PATTERN.search(names[0]))


@serial_blas
def invert_precision(precision: Any, row_count: int) -> Floats:
    """Return the covariance whose inverse is ``precision``, a matrix or a diagonal."""
    if not isinstance(precision, Covariance) and np.shape(precision) == (row_count,):
        return 1 / as_covariance(precision, row_count).variances
    covariance = Cholesky(as_covariance(precision, row_count).matrix()).invert()
    return (covariance + covariance.T) / 2


@contextmanager
def _wrap_read_errors(path: Path, description: str = "covariance") -> Iterator[None]:
    try:
        with report_memory_error(path):
            yield
    except (ValueError, OSError, EOFError, IndexError, TypeError, zipfile.BadZipFile) as error:
        cause = str(error)
        message = cause if str(path) in cause else f"{path} is not a usable {description}. {cause}"
        raise InputError(message) from None


def read_sparse_design(path: Path, row_count: int) -> sparse.sparray | None:
    """Return the design in a ``scipy.sparse.save_npz`` file, or None if ``path`` is no ``.npz``."""
    with _wrap_read_errors(path, "design"):
        if not _is_npz(path):
            return None
        _validate_archive_sizes(path, row_count)
        with open_decompressed(path) as file:
            try:
                matrix = sparse.load_npz(file)
            except (KeyError, ValueError, NotImplementedError) as error:
                raise InputError(
                    f"Expected a matrix written by scipy.sparse.save_npz ({error})."
                ) from None
        if matrix.format in ("csr", "csc", "bsr"):  # loading does not check their indices
            matrix.check_format(full_check=True)
        if matrix.dtype.kind not in "biuf":
            raise InputError(f"Expected real numbers; got dtype {matrix.dtype}.")
        return matrix


def read_matrix(path: Path, row_count: int, inverse: bool = False) -> Floats | Covariance:
    """Return the covariance in a FITS, text, ``.npy`` or ``.npz`` file.

    An ``.npz`` holds the matrix, its factors or its blocks. With ``inverse``, the file holds the
    covariance's inverse.
    """
    raise_if_lfs_pointer(path)
    with _wrap_read_errors(path):
        matrix, is_stored_inverse = _read_stored_matrix(path, row_count)
        return invert_precision(matrix, row_count) if inverse or is_stored_inverse else matrix


def resolve_matrix(matrix: Any, row_count: int, inverse: bool = False) -> Any:
    """Return ``matrix``, read from its file if it is a path, and inverted if ``inverse``."""
    if isinstance(matrix, str | os.PathLike):
        return read_matrix(Path(matrix), row_count, inverse)
    return invert_precision(matrix, row_count) if inverse and matrix is not None else matrix


def resolve_covariance(covariance: Any, inverse: Any, row_count: int) -> Any:
    """Return the covariance from whichever of ``covariance`` and ``inverse`` is not None."""
    if covariance is not None and inverse is not None:
        raise InputError("Give either the covariance or its inverse, not both.")
    return (
        resolve_matrix(covariance, row_count)
        if inverse is None
        else resolve_matrix(inverse, row_count, True)
    )


def select_submatrix(matrix: Any, retained_mask: np.ndarray) -> Any:
    """Return the covariance of the retained rows. It may be singular, as systematics are."""
    if matrix is None or retained_mask.all():
        return matrix
    if isinstance(matrix, Covariance):
        return as_covariance(matrix, len(retained_mask)).select_rows(retained_mask)
    matrix = as_floats("covariance", matrix)
    if set(matrix.shape) != {len(retained_mask)}:
        raise InputError(
            f"The covariance has shape {matrix.shape}, but the table has {len(retained_mask)} "
            "rows before its cut, which applies to both."
        )
    return matrix[np.ix_(*[retained_mask] * matrix.ndim)]


def read_covariance(path: Path, row_count: int, inverse: bool = False) -> Covariance:
    """Return the covariance in ``path``, validated and factorised."""
    matrix = read_matrix(path, row_count, inverse)
    with _wrap_read_errors(path):
        return as_covariance(matrix, row_count)


def write_covariance(covariance: Covariance, path: Path) -> None:
    """Write ``covariance`` as ``.npz``, keeping the factors and the dense blocks apart."""
    low_rank_blocks = [block for block in covariance.blocks if isinstance(block, LowRank)]
    dense_blocks = [block for block in covariance.blocks if isinstance(block, Dense)]
    if dense_blocks and len(dense_blocks[0].rows) == len(covariance):
        np.savez_compressed(path, C=covariance.matrix())
        return
    diagonal = covariance.variances.copy()
    for block in low_rank_blocks:
        diagonal[block.rows] = block.independent_variance
    parts = ((block.factors, block.rows) for block in low_rank_blocks)
    factors = stack_sparse_columns(parts, len(diagonal)).toarray()
    if not dense_blocks:
        np.savez_compressed(path, d=diagonal, F=factors)
        return
    # Not named d and F: a reader that knows only those would silently drop the blocks.
    np.savez_compressed(
        path,
        diagonal=diagonal,
        factors=factors,
        block_sizes=[len(block.rows) for block in dense_blocks],
        block_rows=np.concatenate([block.rows for block in dense_blocks]),
        block_entries=np.concatenate(
            [block.to_dense()[_make_upper_mask(len(block.rows))] for block in dense_blocks]
        ),
    )
