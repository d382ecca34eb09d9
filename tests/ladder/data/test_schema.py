"""A ladder's roles, row kinds, magnitude system and source do not depend on names."""

import inspect
import json
import pickle

import numpy as np
import pandas as pd
import pytest

import fastladder as fl
from fastladder.ladder.data.schema import (
    Kind,
    MagnitudeSystem,
    Parameter,
    Role,
    Trait,
    get_trait_mask,
)

FLOW = pd.DataFrame(
    {"redshift": [0.03, 0.05, 0.09], "magnitude": [16.28, 17.43, 18.77], "error": [0.1, 0.2, 0.3]}
)
TRGB_DISTANCES = pd.DataFrame(
    {"host": ["n4258", "sim01"], "modulus": [29.4, 31.8], "error": 0.05}
).assign(method="trgb", anchor="n4258")


def rebuild_from_matrices(ladder, names, **options):
    return fl.Ladder.from_matrices(ladder.y, ladder.design, ladder.covariance, names, **options)


def compute_curvature_column(rows):
    return (np.log10(rows["period"]).fillna(1.0) - 1) ** 2


def test_from_tables_assigns_roles(small):
    ladder = small.with_distances(TRGB_DISTANCES)
    actual = {name: (role, host) for name, role, host in ladder.parameters}
    assert actual == {
        **{f"mu_{host}": (Role.DISTANCE, host) for host in set(small.rows["host"]) - {""}},
        "M_W": (Role.CEPHEID_MAGNITUDE, ""),
        "b_W": (Role.SLOPE, ""),
        "Z_W": (Role.METALLICITY, ""),
        "M_B": (Role.SUPERNOVA_MAGNITUDE, ""),
        "5logH0": (Role.H0, ""),
        "zp_trgb": (Role.SERIES_ZERO_POINT, ""),
    }
    assert rebuild_from_matrices(ladder, ladder.names).parameters == ladder.parameters


def test_r22_parameter_hosts_match_row_hosts(r22):
    for column in r22.columns_of(Role.DISTANCE):
        hosts = r22.rows["host"][r22.design[:, [column]].toarray()[:, 0] != 0]
        assert set(hosts) - {"smc"} == {r22.parameters[column].host}  # the SMC is tied to the LMC


@pytest.mark.parametrize("name", ["mu_curv", "s_crowd", "zp", "zp_mine", "H0_step"])
def test_user_column_has_user_role_for_any_name(small, name):
    ladder = small.with_columns({name: compute_curvature_column}).select(drop_hosts=["sim01"])
    assert ladder.parameters[-1] == Parameter(name, Role.USER)
    assert len(ladder.columns_of(Role.DISTANCE)) == len(small.columns_of(Role.DISTANCE)) - 1
    assert ladder.h0_parameter == "5logH0"
    assert rebuild_from_matrices(ladder, ladder.parameters).parameters == ladder.parameters


def test_user_column_named_like_distance_has_no_volume_prior(small):
    fits = [
        fl.Model(small, columns={name: compute_curvature_column}, distance_prior="volume")
        .fit()
        .summary()["mean"]
        for name in ("mu_curv", "k_curv")
    ]
    np.testing.assert_allclose(*fits, rtol=1e-10)


def test_user_column_conflicts_with_new_host_distance(small):
    ladder = small.with_columns({"mu_n9": compute_curvature_column})
    with pytest.raises(fl.InputError, match="already has the parameter mu_n9"):
        ladder.with_distances(TRGB_DISTANCES.replace("sim01", "n9"))


def test_distances_join_by_host_for_any_parameter_name(small):
    names = [name.replace("mu_n4258", "MU_NGC4258").replace("sim", "SIM") for name in small.names]
    joined = rebuild_from_matrices(small, names, rows=small.rows).with_distances(TRGB_DISTANCES)
    assert joined.names == [*names, "zp_trgb"]
    assert joined.fingerprint == small.with_distances(TRGB_DISTANCES).fingerprint


@pytest.mark.parametrize(
    ("names", "h0"),
    [
        (None, "5logH0"),
        (["a", "b"], "b"),
        (["H0", "b"], "5logH0"),
        (["five_log_H_0", "b"], "five_log_H_0"),
        ([Parameter("h", Role.H0), "H0_step"], "h"),
        ([Parameter("H0_step", Role.USER), Parameter("b", Role.USER)], None),
    ],
)
def test_from_matrices_infers_h0_column(names, h0):
    ladder = fl.Ladder.from_matrices(np.arange(3.0), np.vander([1, 2, 3], 2), np.ones(3), names)
    assert ladder.h0_parameter == h0


def test_trait_masks_follow_row_kinds():
    rows = pd.DataFrame({"kind": [*(kind.value for kind in Kind), "cepheid"], "host": "n1"})
    rows.loc[len(Kind), "host"] = "mw"
    actual = {trait: rows["kind"][get_trait_mask(rows, trait)].tolist() for trait in Trait}
    assert actual == {
        Trait.MEASURED: [
            "cepheid",
            "supernova",
            "anchor",
            "indicator",
            "candle",
            "direct",
            "measurement",
            "cepheid",
        ],
        Trait.STAR: ["cepheid", "measurement", "cepheid"],
        Trait.LOCATES_HOST: ["cepheid", "anchor", "indicator", "cepheid"],
        Trait.SETS_SCALE: ["anchor", "cepheid"],
    }


def test_r11_accepts_only_v_band_flow(r11):
    ladder = r11.select(max_period=60)
    assert ladder.magnitude_system is MagnitudeSystem.V
    with pytest.raises(fl.InputError, match="V band and the Hubble flow's in the B band"):
        ladder.with_hubble_flow(fl.HubbleFlow(FLOW))
    assert ladder.with_hubble_flow(fl.HubbleFlow(FLOW, magnitude_system="v")).flow_mask.sum() == 3


def test_unknown_band_raises(small):
    with pytest.raises(fl.InputError, match="magnitude_system"):
        small.with_hubble_flow(fl.HubbleFlow(FLOW, magnitude_system="K"))


def test_flow_keeps_reduction_and_redshifts(small):
    covariance = np.diag(FLOW["error"] ** 2) + 0.02 * np.outer([1, 0, 1], [1, 0, 1])
    flow = fl.HubbleFlow(FLOW, covariance, q0=-0.3, j0=0.5, velocity_error=0)
    ladder = small.with_hubble_flow(flow).select(max_period=60)
    assert (ladder.reduction.q0, ladder.reduction.j0) == (-0.3, 0.5)
    redshifts, weights = ladder.flow_sample()
    expected = np.linalg.solve(covariance, np.ones(3))
    np.testing.assert_allclose(redshifts, FLOW["redshift"])
    np.testing.assert_allclose(weights, expected / expected.sum())
    np.testing.assert_array_equal(small.flow_sample(), [[small.reduction.redshift], [1.0]])


def test_from_matrices_keeps_r22_parallaxes(r22):
    ladder = rebuild_from_matrices(r22, r22.names, rows=r22.rows, parallaxes=r22.parallaxes)
    h0 = [fl.Model(candidate, distance_prior="volume").fit().h0.mean for candidate in (ladder, r22)]
    assert h0[0] == pytest.approx(h0[1], abs=1e-9)
    with pytest.raises(fl.InputError, match="rows whose host is 'mw'"):
        rebuild_from_matrices(r22, r22.names, parallaxes=r22.parallaxes)


def test_parallax_summaries_are_detected_with_or_without_labels(r22, r16):
    assert r22.rows["name"][r22.parallax_summary_mask].tolist() == ["mw_hst", "mw_gaia"]
    np.testing.assert_array_equal(
        rebuild_from_matrices(r22, r22.names).parallax_summary_mask, r22.parallax_summary_mask
    )
    assert not r16.parallax_summary_mask.any()


def test_simulation_is_reproducible_from_record(small):
    options = json.loads(json.dumps(fl.Model(small).describe()["data"]["options"]))
    assert set(options) == set(inspect.signature(fl.simulate_ladder).parameters)
    repeated = fl.simulate_ladder(**options)
    assert repeated.fingerprint == small.fingerprint
    np.testing.assert_array_equal(repeated.covariance.matrix(), small.covariance.matrix())


def test_get_cached_computes_once_per_ladder_and_is_not_pickled(small):
    calls = []

    def count_rows(ladder, factor):
        calls.append(factor)
        return factor * len(ladder.y)

    ladder = small.select(max_period=60)
    factors = [ladder.get_cached(count_rows, factor) // len(ladder.y) for factor in (1, 2, 1)]
    assert factors == [1, 2, 1]
    assert calls == [1, 2]
    unpickled = pickle.loads(pickle.dumps(ladder))  # a cached local function would not pickle
    unpickled.get_cached(count_rows, 1)
    assert ladder.select(max_period=30).get_cached(count_rows, 2) < 2 * len(ladder.y)
    assert calls == [1, 2, 1, 2]
