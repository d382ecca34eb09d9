"""The ``.npz`` files of an export: a covariance by blocks, and a sparse design."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import fastladder as fl
from fastladder.linalg.covariance import Dense, LowRank
from fastladder.tables.matrices import read_covariance, write_covariance
from reference.ladder import perturb_covariance, replace_covariance

# Rows 1 and 3 share a factor; rows 4, 0 and 2 are a dense block; row 5 is independent.
ARRAYS = {
    "diagonal": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
    "factors": [[0.0], [0.5], [0.0], [2.0], [0.0], [0.0]],
    "block_sizes": [3],
    "block_rows": [4, 0, 2],
    "block_entries": [0.1, 0.2, 0.3],
}
MATRIX = [
    [1.0, 0.0, 0.3, 0.0, 0.1, 0.0],
    [0.0, 2.25, 0.0, 1.0, 0.0, 0.0],
    [0.3, 0.0, 3.0, 0.0, 0.2, 0.0],
    [0.0, 1.0, 0.0, 8.0, 0.0, 0.0],
    [0.1, 0.0, 0.2, 0.0, 5.0, 0.0],
    [0.0, 0.0, 0.0, 0.0, 0.0, 6.0],
]


def test_block_archive_is_read_and_written(tmp_path):
    np.savez(tmp_path / "first.npz", **ARRAYS)
    covariance = read_covariance(tmp_path / "first.npz", 6)
    write_covariance(covariance, tmp_path / "second.npz")
    for actual in (covariance, read_covariance(tmp_path / "second.npz", 6)):
        np.testing.assert_allclose(actual.matrix(), MATRIX)
        assert [type(block) for block in actual.blocks] == [Dense, LowRank]
    with np.load(tmp_path / "second.npz") as archive:
        assert set(archive) == set(ARRAYS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"block_rows": None}, "also needs the arrays block_rows"),
        ({"block_rows": [4, 0, 6]}, "distinct indices from 0 to 5"),
        ({"block_rows": [4, 0, -1]}, "distinct indices"),
        ({"block_rows": [4, 0, 0]}, "distinct indices"),
        ({"block_rows": [4.0, 0.0, 2.0]}, "vector of integers"),
        ({"block_rows": [4, 0, 1]}, "'factors' must be zero"),
        ({"block_sizes": [2]}, "sum to the length"),
        ({"block_sizes": [4, -1]}, "must be from 2"),
        ({"block_entries": [0.1, 0.2]}, r"shape \(3,\)"),
        ({"block_entries": [0.1, np.nan, 0.3]}, "block_entries"),
        ({"block_entries": [9.0, 0.2, 0.3]}, "not positive definite"),
    ],
)
def test_invalid_block_archive_raises(tmp_path, changes, message):
    arrays = {key: value for key, value in (ARRAYS | changes).items() if value is not None}
    np.savez(tmp_path / "invalid.npz", **arrays)
    with pytest.raises(fl.InputError, match=f"invalid.npz.*{message}"):
        read_covariance(tmp_path / "invalid.npz", 6)


@pytest.fixture
def export_directory(small, tmp_path):
    return fl.export(replace_covariance(small, perturb_covariance(small, 0.1)), tmp_path).parent


def test_export_keeps_a_full_rank_covariance(small, export_directory):
    np.testing.assert_allclose(
        fl.load(export_directory).covariance.matrix(), perturb_covariance(small, 0.1)
    )


@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo"])
@pytest.mark.parametrize("transposed", [False, True])
def test_sparse_design_is_read(small, export_directory, sparse_format, transposed):
    path = export_directory / "design.npz"
    design = sparse.load_npz(path)
    sparse.save_npz(path, (design.T if transposed else design).asformat(sparse_format))
    assert (fl.load(export_directory).design != small.design).nnz == 0


def test_dense_design_table_is_read(small, export_directory):
    table = pd.DataFrame(small.design.toarray(), columns=small.names)
    table.iloc[:, ::-1].to_csv(export_directory / "design.csv", index=False)
    path = export_directory / "ladder.toml"
    path.write_text(path.read_text().replace("design.npz", "design.csv"))
    np.testing.assert_allclose(fl.load(path).design.toarray(), table)


@pytest.mark.parametrize("fault", ["index", "missing array", "dense", "shape", "truncated"])
def test_invalid_sparse_design_raises(small, export_directory, fault):
    path = export_directory / "design.npz"
    with np.load(path) as archive:
        arrays = dict(archive)
    match fault:
        case "index":
            arrays["indices"][0] = len(small.names)
            np.savez(path, **arrays)
        case "missing array":
            del arrays["indptr"]
            np.savez(path, **arrays)
        case "dense":
            np.savez(path, small.design.toarray())
        case "shape":
            sparse.save_npz(path, small.design[1:])
        case "truncated":
            path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(fl.InputError, match="design"):
        fl.load(export_directory)
