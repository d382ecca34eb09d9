"""Runs from versions in which ``robust=True`` left correlated supernovae Gaussian."""

import json

import numpy as np
import pytest

import fastladder as fl
from reference import ladder as reference

KINDS = ("cepheids", "anchors")


def run_null_test(ladder, robust, output_directory):
    model = fl.Model(ladder, robust=robust, selection="shared")
    return fl.null_test(model, 16, chunk=8, out=output_directory).delta_chi2


def test_run_with_gaussian_supernovae_resumes(small, tmp_path):
    is_supernova = (small.rows["kind"] == "supernova").to_numpy()
    matrix = small.covariance.matrix() + 0.02**2 * np.outer(is_supernova, is_supernova)
    ladder = reference.replace_covariance(small, matrix)
    current_directory = tmp_path / "current"
    expected = run_null_test(ladder, KINDS, current_directory)
    with pytest.raises(fl.InputError, match="gaussian_rows"):
        run_null_test(ladder, True, current_directory)

    settings = json.loads((current_directory / "settings.json").read_text()) | {"format": 2}
    settings["options"]["robust"] = settings["generator"]["source"]["options"]["robust"] = True
    for name in ("named", "all"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "settings.json").write_text(json.dumps(settings))
    np.testing.assert_array_equal(run_null_test(ladder, KINDS, tmp_path / "named"), expected)
    with pytest.warns(UserWarning, match=r"robust=True meant robust=\('cepheids', 'anchors'\)"):
        np.testing.assert_array_equal(run_null_test(ladder, True, tmp_path / "all"), expected)
