"""The selection study, against an independent computation and against the paper."""

import json

import pandas as pd
import pytest

pytestmark = pytest.mark.public_data("r22")

# From an independent NumPy solve with R22's covariance, to 0.01 unless a tolerance is given.
EXPECTED = {
    "release.H0": 73.043,
    "release.H0_sd": 1.007,
    "volume.shift": -1.89,
    "shared.Z-rise": 0.64,
}
EXPECTED_BY_PRIOR = {
    "H0": (72.855, 70.968),
    "shared.shift": (-0.79, -1.15),
    "shared.s": (-0.086, -0.129),
    "shared.Z": (1.27, 1.91),
    "host.shift": (-0.83, -2.05),
    "host.correction": (0.029, 0.048),
    "local.shift": (-1.87, -4.45),
    "local.Z": (1.29, 1.78),
    "hierarchical.shift": (-0.836, -1.466),
    "hierarchical.tau": (0.098, 0.111),
    "two-step.shift": (-0.788, -0.764),
}
EXPECTED_WITH_TOLERANCE = {
    "toy.offset": (0.0415, 1e-4),
    "toy.mean-minus-median": (0.0068, 1e-4),
    "modulus.chi2": (3551.64, 0.05),
    "modulus.shared.chi2-fall": (1.62, 0.05),
    "modulus.host.chi2-fall": (23.42, 0.05),
    "modulus.null.mean": (0, 0.01),
    "modulus.null.sd": (0.622, 0.01),
    "volume.null.mean": (-0.36, 0.02),  # the difference of the data's shifts under the two priors
    "predictive.chi2.replicas": (3489, 10),
    "predictive.chi2.data": (3551.64 + 46, 1),
    "predictive.none.deviation": (0.65, 0.1),
    "predictive.host.deviation": (1.09, 0.1),
}
DIFFERING = {
    "modulus.chi2",
    "volume.shift",
    "modulus.shared.shift",
    "modulus.shared.Z",
    "volume.shared.Z",
    "shared.Z-rise",
    "modulus.shared.chi2-fall",
    "modulus.host.chi2-fall",
    "volume.local.shift",
    "modulus.local.Z",
    "volume.local.Z",
    "predictive.chi2.data",
}


def test_selection_study_matches_reference(cli):
    rows = json.loads(cli("reproduce", "selection", "--json").stdout)["rows"]
    table = pd.DataFrame(rows).set_index("name")
    computed = table["computed"]
    for name, expected in EXPECTED.items():
        assert computed[name] == pytest.approx(expected, abs=0.01), name
    for name, expected in EXPECTED_BY_PRIOR.items():
        by_prior = computed[f"modulus.{name}"], computed[f"volume.{name}"]
        assert by_prior == pytest.approx(expected, abs=0.01), name
    for name, (expected, tolerance) in EXPECTED_WITH_TOLERANCE.items():
        assert computed[name] == pytest.approx(expected, abs=tolerance), name

    # The replicas' mean chi2 is 2.6 standard errors from its tolerance, so a seed can move it out.
    status = table.dropna(subset="published")["status"].drop("predictive.chi2.replicas")
    assert status[status != "agrees"].to_dict() == dict.fromkeys(DIFFERING, "differs")
    local = table.loc["volume.local.shift"]
    assert local[["published", "tolerance"]].tolist() == pytest.approx([-4.85, 0.005])
    assert local["relative_difference"] == pytest.approx(0.082, abs=0.002)
    assert "Milky Way" in local["cause"]
    assert table.at["modulus.host.chi2-fall", "cause"] == "The cause is not established."
    errors = table["monte_carlo_error"]
    assert errors["modulus.null.mean"] == pytest.approx(0.622 / 100_000**0.5, rel=0.4)
    assert errors["predictive.chi2.replicas"] == pytest.approx((2 * 3489 / 3000) ** 0.5, rel=0.4)
