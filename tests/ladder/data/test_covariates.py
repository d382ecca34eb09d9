"""A covariate that some rows lack is reported, and never taken for a measured value."""

import numpy as np
import pandas as pd
import pytest

import fastladder as fl
from reference import ladder as reference

HOST_MASSES = {"host": [f"sim0{k}" for k in range(1, 7)], "log_mass": [9, 11] * 3}


@pytest.fixture(scope="module")
def ladder(small):
    z = np.linspace(0.02, 0.1, 20)
    magnitudes = 5 * np.log10(299792.458 / 72 * z * (1 + 0.775 * z)) + 5.75
    flow = {"redshift": z, "magnitude": magnitudes, "error": 0.12}
    return small.with_hubble_flow(fl.HubbleFlow(flow))


def is_supernova(rows):
    return rows["kind"] == "supernova"


def make_mass_step(rows):
    return is_supernova(rows) & (rows["log_mass"] > 10)


def test_unmatched_rows_are_recorded(ladder):
    entries = ladder.with_covariates(HOST_MASSES).source.history["unmatched_rows"]
    assert {"column": "log_mass", "kind": "supernova", "missing": 20, "rows": 26} in entries


@pytest.mark.parametrize(
    "column",
    [
        make_mass_step,
        lambda rows: is_supernova(rows) & ~(rows["log_mass"] <= 10),
        lambda rows: np.where(make_mass_step(rows), 0.5, 0.0),
    ],
    ids=["above", "not below", "where"],
)
def test_comparison_with_missing_covariate_raises(ladder, column):
    with pytest.raises(fl.InputError, match=r"'log_mass', which 20 supernova rows lack .*flow_1"):
        ladder.with_covariates(HOST_MASSES).with_columns({"mass_step": column})


def test_scan_of_missing_covariate_raises(ladder):
    model = fl.Model(ladder.with_covariates(HOST_MASSES))
    with pytest.raises(fl.InputError, match="20 supernova rows lack"):
        fl.scan(model, lambda rows, x: is_supernova(rows) & (rows["log_mass"] > x), [10], mocks=9)


@pytest.mark.parametrize(
    "column",
    [
        lambda rows: is_supernova(rows) & (rows["log_mass"].fillna(0) > 10),
        lambda rows: make_mass_step(rows) & rows["log_mass"].notna(),
        lambda rows: np.where(make_mass_step(rows) & (rows["host"] != ""), 1.0, 0.0),
    ],
    ids=["filled", "not missing", "calibrators"],
)
def test_explicit_treatment_of_missing_covariate_is_accepted(ladder, column):
    extended = ladder.with_covariates(HOST_MASSES).with_columns({"mass_step": column})
    assert extended.design[:, [-1]].sum() == 3


def test_mass_step_of_all_supernovae_matches_least_squares(ladder):
    mask = is_supernova(ladder.rows).to_numpy()
    masses = pd.DataFrame({"name": ladder.rows["name"][mask], "log_mass": [9, 11] * 13})
    model = fl.Model(ladder.with_covariates(masses, on="name"), columns={"step": make_mass_step})
    column = np.zeros(len(mask))
    column[mask] = masses["log_mass"] > 10
    design = np.column_stack([ladder.design.toarray(), column])
    mean, covariance, _ = reference.solve_least_squares(
        ladder.y, design, ladder.covariance.matrix(), np.zeros(design.shape[1])
    )
    assert model.fit().estimate("step")[:2] == pytest.approx((mean[-1], covariance[-1, -1] ** 0.5))


def test_model_options_reject_missing_covariate(ladder):
    joined = ladder.with_covariates(HOST_MASSES)
    shift = fl.Shift(lambda p, _: p[0], "step", make_mass_step)
    for options in {"columns": {"step": make_mass_step}}, {"terms": [shift]}:
        with pytest.raises(fl.InputError, match="20 supernova rows lack"):
            fl.Model(joined, priors={"step": fl.Normal(0, 1)}, **options)


def test_notes_report_unmatched_rows(ladder):
    notes = fl.Model(ladder.with_covariates(HOST_MASSES)).fit().notes()
    assert "Covariate log_mass: no value for 20 of 26 supernova rows" in notes


@pytest.mark.parametrize("shape", ["step", "bend"])
def test_scan_command_needs_every_covariate(cli, tmp_path, shape):
    hosts = fl.load("example").rows.query("kind == 'cepheid'")["host"].unique()
    masses = pd.DataFrame({"host": hosts, "log_mass": np.linspace(9, 11, len(hosts))})
    arguments = ["--column", "log_mass", "--grid", "9.5:10.5:3", "--shape", shape, "--mocks", 10]
    masses[1:].to_csv(tmp_path / "partial.csv", index=False)
    result = cli("scan", "--covariates", tmp_path / "partial.csv", *arguments)
    assert result.returncode != 0
    assert "depends on the covariate 'log_mass'" in result.stderr
