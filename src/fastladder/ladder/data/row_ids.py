"""Identifiers of a ladder's rows.

Rows that are created together get consecutive integers, starting from a 62-bit hash of their
content. So equal inputs give equal ids in every process, and unrelated ladders of n rows share an
id with a probability near n / 2**61. Once assigned, an id follows its row whatever its data become.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import sparse

from fastladder.errors import InputError
from fastladder.ladder.data.schema import Kind, get_kind_mask
from fastladder.validation import Floats, Integers

_MAX_HASHED_DESIGN_ENTRIES = 4096


def hash_arrays(*arrays: np.ndarray) -> int:
    """Return a 62-bit hash of the numbers in ``arrays``, independent of their dtypes."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array, dtype="<f8").data)
    return int.from_bytes(digest.digest()[:8]) >> 2


def make_row_ids(row_count: int, *content: np.ndarray) -> Integers:
    """Return ``row_count`` consecutive ids that the arrays ``content`` determine."""
    first_id = hash_arrays(*content)
    return np.arange(first_id, first_id + row_count, dtype=np.int64)


def derive_matrix_row_ids(y: Floats, design: sparse.csr_array) -> Integers:
    """Return the ids of new rows, from their data and an evenly spaced sample of their design.

    The covariance is left out, so that the loader option ``covariance`` keeps the ids.
    """
    stride = 1 + design.nnz // _MAX_HASHED_DESIGN_ENTRIES
    return make_row_ids(len(y), y, design.data[::stride], design.indices[::stride])


def get_invariant_values(y: Floats, rows: pd.DataFrame) -> Floats:
    """Return one value per measurement that ``reddening`` and ``zero_point_error`` leave as it is.

    It is a Cepheid's period, and ``y`` in other rows. Constraints have none.
    """
    periods = rows["period"].to_numpy(float) if "period" in rows else y
    return np.where(np.isnan(periods), y, periods)[~get_kind_mask(rows, Kind.CONSTRAINT)]


def derive_table_row_ids(y: Floats, rows: pd.DataFrame) -> Integers:
    """Return the ids of rows built from tables, which no loader option changes."""
    return make_row_ids(len(y), get_invariant_values(y, rows))


def concatenate_row_ids(blocks: Sequence[Integers]) -> Integers:
    """Join blocks of ids. A block that repeats earlier ids (a table added twice) gets new ones."""
    row_ids = blocks[0]
    for block in blocks[1:]:
        while len(block) and _have_common_ids(row_ids, block):
            block = make_row_ids(len(block), block[:1])
        row_ids = np.concatenate([row_ids, block])
    return row_ids


def _have_common_ids(row_ids: Integers, block: Integers) -> bool:
    candidates = row_ids[(row_ids >= block.min()) & (row_ids <= block.max())]
    return bool(len(candidates) and np.isin(candidates, block).any())


def find_row_indices(row_ids: Integers, reference_ids: Integers) -> Integers:
    """Return the index of each of ``row_ids`` in ``reference_ids``, or -1 where it is absent."""
    if np.array_equal(row_ids, reference_ids):
        return np.arange(len(row_ids))
    indices: Integers = pd.Index(reference_ids).get_indexer(row_ids)
    return indices


def validate_row_ids(description: str, row_ids: np.ndarray) -> Integers:
    """Return stored ids as int64, or raise ``InputError`` unless they are distinct integers."""
    if row_ids.ndim != 1 or row_ids.dtype.kind != "i" or not pd.Index(row_ids).is_unique:
        raise InputError(f"{description} must be a vector of distinct integers.")
    return row_ids.astype(np.int64)
