"""The labels in a text matrix give its order."""

import numpy as np
import pandas as pd
import pytest

import fastladder as fl


@pytest.mark.parametrize("argument", ["covariance", "inverse_covariance"])
def test_matrix_file_is_ordered_by_its_labels(tmp_path, argument):
    names = [f"sn{k}" for k in range(20)]
    variances = pd.Series(np.linspace(0.01, 0.03, 20), names)
    table = pd.DataFrame({"name": names, "redshift": np.linspace(0.1, 0.5, 20), "magnitude": 20.5})
    table[::-1].to_csv(tmp_path / "sn", index=False)
    diagonal = variances if argument == "covariance" else 1 / variances
    pd.DataFrame(np.diag(diagonal), names, names).to_csv(tmp_path / "matrix")
    sample = fl.load_supernovae(tmp_path / "sn", **{argument: tmp_path / "matrix"})
    np.testing.assert_allclose(sample.noise.variances, variances[::-1])
