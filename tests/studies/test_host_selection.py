"""The study of host selection and the two-rung ladder."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fastladder as fl
from fastladder.galaxies import normalise_host_name
from fastladder.studies import hosts

# From a third party's host distances: the mean and sd of H0 under a redshift limit.
EXPECTED_MOMENTS = {
    "fixed": (71.79, 1.73),
    "free": (73.86, 2.71),
    "corrected": (72.25, 1.98),
    "student": (72.11, 1.74),
    "bulk-flow": (73.18, 2.31),
    "covariance": (74.90, 2.53),
}


# The largest difference from the reference, by pattern of the row's name; the last match applies.
MAX_DIFFERENCES = {
    r"^simulated.*bias$": 0.004,
    r"^simulated.*coverage$": 0.04,
    r"^(release|motionless)": 0.005,
    r"^motionless.chi2": 0.05,
    r"^velocities": 0.05,
    r"^velocities.*redshift": 0.08,
    r"^velocities.*sigma_v": 3,
    r"^candel.magnitude": 0.3,
    r"^candel.redshift": 0.4,
    r"^candel.*sigma_v": 10,
}


@pytest.mark.public_data("r22")
def test_study_values_match_reference():
    table = fl.studies.reproduce("hosts").set_index("name")
    computed = table.dropna(subset="computed")
    assert len(computed) == 125
    assert len(table) - len(computed) == 4  # those that need maps of the density
    limits = pd.Series(np.nan, computed.index)
    for pattern, limit in MAX_DIFFERENCES.items():
        limits[limits.filter(regex=pattern).index] = limit
    differences = (computed["computed"] - computed["published"]).abs()
    assert (differences <= limits).all(), computed[~(differences <= limits)].to_string()

    assert set(table["status"].filter(regex="^(release|motionless)")) == {"agrees"}
    assert set(table["status"].filter(like="candel.redshift")) == {"other-setup"}
    # A seed can put one of 109 sampled rows past 3 standard errors, but not past 5.
    sampled = computed.filter(regex="^(simulated|velocities)", axis=0)
    excess = differences[sampled.index] - sampled["tolerance"]
    assert (excess < 2 * sampled["monte_carlo_error"]).all()


def test_recovery_is_seeded_and_rejects_unlimited_survey():
    first, second = (fl.studies.host_recovery("redshift", mocks=4, hosts=5) for _ in range(2))
    pd.testing.assert_frame_equal(first, second)
    with pytest.raises(fl.InputError, match="need a MagnitudeLimit or a RedshiftLimit"):
        fl.studies.host_recovery(fl.Unlimited())


@pytest.mark.public_data("r22_hosts")
@pytest.mark.parametrize("velocities", EXPECTED_MOMENTS)
def test_moments_from_third_party_host_distances(velocities):
    directory = Path(os.environ["FASTLADDER_DATA"]) / "r22_hosts"
    table = pd.read_csv(directory / "hosts.csv")
    ladder = fl.Ladder.from_matrices(
        table["modulus"],
        np.eye(len(table)),
        np.loadtxt(directory / "modulus_covariance.txt"),
        [
            fl.Parameter(f"mu_{host}", fl.Role.DISTANCE, normalise_host_name(host))
            for host in table["host"]
        ],
        table[["host"]].assign(kind="cepheid"),
    )
    ladder = ladder.with_host_redshifts(table).select(drop_hosts=["n105", "n976"])
    options = hosts.build_velocity_models(ladder)[velocities]
    moments = hosts.estimate_moments(
        fl.Model(ladder, host_limit=fl.RedshiftLimit(), velocities=options)
    )
    assert [moment.value for moment in moments[:2]] == pytest.approx(
        EXPECTED_MOMENTS[velocities], abs=0.08
    )
