"""Added rows and columns, forecasts, subsets of calibrators, and comparisons of distances."""

import json

import numpy as np
import pandas as pd
import pytest

import fastladder as fl


@pytest.fixture(scope="module")
def tables(small):
    rows = small.rows.assign(magnitude=small.y, error=np.sqrt(small.covariance.variances))
    stars, supernovae, anchors = (
        rows[rows["kind"] == kind].drop(columns="shared_error")
        for kind in ("cepheid", "supernova", "anchor")
    )
    return stars, supernovae, anchors.rename(columns={"magnitude": "modulus"})


def build_ladder(stars, supernovae, anchors, **options):
    return fl.Ladder.from_tables(
        stars, supernovae, anchors, (0.71, 0.002), zero_point_error=0.03, **options
    )


def fit_h0(ladder):
    return fl.Model(ladder).fit().h0


def test_added_rows_equal_original_rows(tables):
    stars, supernovae, anchors = tables
    stars = stars.assign(shared_error=np.where(stars["host"] == "sim01", 0.05, 0.0))
    late = (stars["host"] == "sim01") | (stars.index % 3 == 0)
    early = supernovae["host"] != "sim01"
    ladder = build_ladder(stars[~late], supernovae[early], anchors[:1])
    ladder = ladder.with_cepheids(stars[late]).with_supernovae(supernovae[~early])
    assert fit_h0(ladder.with_anchors(anchors[1:])) == pytest.approx(
        fit_h0(build_ladder(stars, supernovae, anchors))
    )


def test_anchor_replaces_hosts_anchor_unless_named_differently(tables):
    stars, supernovae, anchors = tables
    ladder = build_ladder(*tables)
    new = pd.DataFrame({"host": ["NGC 4258"], "modulus": 29.3, "error": 0.02})
    others = anchors[anchors["host"] != "n4258"]
    for added, retained in (new, others), (new.assign(name="second"), anchors):
        expected = build_ladder(stars, supernovae, pd.concat([retained, added]))
        assert fit_h0(ladder.with_anchors(added)) == pytest.approx(fit_h0(expected))


@pytest.mark.public_data("r22")
def test_added_cepheids_have_r22_design(r22):
    indices = np.flatnonzero(r22.rows["group"].isin(["n4258", "m101", "lmc_hst", "lmc_ground"]))[
        ::40
    ]
    stars = r22.rows.iloc[indices][["host", "period", "metallicity", "group"]]
    stars = stars.assign(magnitude=r22.y[indices], error=0.3, ground=stars["group"] == "lmc_ground")
    added = r22.with_cepheids(stars).design[len(r22.y) :]
    np.testing.assert_allclose(added.toarray(), r22.design[indices].toarray(), atol=1e-12)


def test_covariates_join_by_name(small):
    masses = pd.DataFrame({"Host": ["SIM01", "sim02", "elsewhere"], "Mass": ["10.5", "9", "8"]})
    rows = small.with_covariates(masses).rows
    assert rows.groupby("host")["mass"].first().dropna().to_dict() == {"sim01": 10.5, "sim02": 9}
    surveys = {"supernova": ["SN sim03"], "survey": ["csp"]}
    joined = small.with_covariates(surveys, on="supernova")
    assert list(joined.rows.dropna(subset="survey")["kind"]) == ["supernova"]
    assert len(joined.select(drop={"survey": "csp"}).y) == len(small.y) - 1


STAR = {"host": ["sim01"], "period": 20, "magnitude": 25, "error": 0.3, "metallicity": 0.0}
SUPERNOVA = {"host": ["sim01"], "magnitude": 12, "error": 0.1}


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda ladder: ladder.with_cepheids(STAR | {"metallicity": 8.7}), "not on the scale"),
        (
            lambda ladder: ladder.with_cepheids(pd.DataFrame(STAR).iloc[:, :4]),
            "needs a metallicity",
        ),
        (
            lambda ladder: ladder.with_columns({"x": ladder.y}).with_cepheids(STAR),
            "need a value too",
        ),
        (lambda ladder: ladder.with_supernovae(SUPERNOVA | {"host": ["sim1"]}), "is it sim01"),
        (
            lambda ladder: ladder.with_supernovae(SUPERNOVA | {"name": "sim01"}),
            "in the ladder already",
        ),
        (
            lambda ladder: ladder.with_anchors(SUPERNOVA | {"host": ["x"], "modulus": 30}),
            "unused anchor",
        ),
        (lambda ladder: ladder.with_covariates({"host": ["lmc", "LMC"], "x": 1}), "earlier row"),
        (lambda ladder: ladder.with_covariates({"host": ["x"], "x": 1}), "matches no row"),
        (lambda ladder: ladder.with_covariates({"host": ["lmc"], "period": 1}), "already have"),
        (lambda ladder: fl.forecast(fl.Model(ladder)), "at least one table"),
        (
            lambda ladder: fl.forecast(fl.Model(ladder), supernovae=SUPERNOVA | {"count": 1.5}),
            "whole",
        ),
        (lambda ladder: fl.calibrator_subsets(fl.Model(ladder), 5), "need a size"),
        (lambda ladder: fl.calibrator_subsets(fl.Model(ladder), ["sim01"]), "list of names"),
        (
            lambda ladder: fl.calibrator_subsets(fl.Model(ladder), [["sim1"]]),
            "Did you mean 'sim01'",
        ),
        (lambda ladder: fl.compare_distances(ladder, "cepheids", "trgb"), "Unknown set"),
        (lambda ladder: fl.compare_distances(ladder, "cepheids", "ceph*"), "Both sets"),
    ],
)
def test_invalid_input_raises(small, action, message):
    with pytest.raises(fl.InputError, match=message):
        action(small)


def test_forecast_equals_error_with_measured_rows(tables):
    stars, supernovae, anchors = tables
    late_stars, late_supernovae = stars["host"] == "sim01", supernovae["host"] == "sim01"
    model = fl.Model(build_ladder(stars[~late_stars], supernovae[~late_supernovae], anchors))
    table = fl.forecast(
        model,
        cepheids=stars[late_stars].drop(columns="magnitude"),
        supernovae=supernovae.loc[late_supernovae, ["host", "error"]],
    )
    fits = model.fit(), fl.Model(build_ladder(*tables)).fit()
    expected = [100 * fit.h0.sd / fit.h0.q50 for fit in fits]
    assert list(table["percent"][["now", "with supernovae"]]) == pytest.approx(expected)


def test_forecast_count_repeats_planned_row(small):
    model = fl.Model(small)
    plans = {"error": 0.1, "count": 4}, {"error": 0.05}
    four, one = (fl.forecast(model, supernovae={"host": ["sim01"], **plan}) for plan in plans)
    assert list(four["sd"]) == pytest.approx(list(one["sd"]))
    flow = {"redshift": [0.05], "error": 0.1, "count": 500}
    plan = {"host": ["sim01", "sim02"], "error": 0.1, "count": 5}
    robust = fl.forecast(model.variant(robust=True), supernovae=plan, flow=flow, mocks=2)
    assert robust["sd"].is_monotonic_decreasing
    assert list(robust["rows"].diff()[1:]) == [10, 500]


@pytest.mark.parametrize("robust", [False, True])
def test_calibrator_subsets_match_refits(small, robust):
    model = fl.Model(small, robust=robust)
    table = fl.calibrator_subsets(model, 3, size=4, draws=0, seed=1)
    assert table.equals(fl.calibrator_subsets(model, 3, size=4, draws=0, seed=1))
    for _, row in table.iterrows():
        members = row["members"].split()
        assert len(set(members)) == 4
        refit = model.variant(small.select(keep={"supernova": members}))
        best = refit.laplace.point[refit.names.index("5logH0")]
        assert row["H0"] == pytest.approx(10 ** (best / 5), abs=0.01)
    listed = fl.calibrator_subsets(model, {"mine": members}, by="host", draws=0)
    assert listed.at["mine", "H0"] == pytest.approx(row["H0"])


def test_calibrator_subset_may_be_iterator(small):
    model, hosts = fl.Model(small), ["sim01", "sim02"]
    expected = fl.calibrator_subsets(model, [hosts], by="host")
    for subsets in [iter(hosts)], iter([(host for host in hosts)]), {0: iter(hosts)}:
        pd.testing.assert_frame_equal(fl.calibrator_subsets(model, subsets, by="host"), expected)
    with pytest.raises(fl.InputError, match="non-empty list of names"):
        fl.calibrator_subsets(model, [iter([])])


TRGB_DISTANCES = pd.DataFrame(
    {"host": ["n4258", "a", "b"], "modulus": [29.4, 31.0, 32.0], "error": [0.04, 0.05, 0.05]}
).assign(method="trgb", anchor="n4258")


@pytest.mark.parametrize(("anchor", "geometry"), [("n4258", 0.0), ("lmc", 0.2**2 + 0.1**2)])
def test_anchor_error_cancels_only_if_shared(anchor, geometry):
    other = TRGB_DISTANCES.assign(method="jagb", anchor=anchor, host=[anchor, "a", "b"])
    other["modulus"] = [{"n4258": 29.4, "lmc": 18.5}[anchor], 31.1, 32.0]
    anchors = pd.DataFrame({"host": ["n4258", "lmc"], "modulus": [29.4, 18.5], "error": [0.2, 0.1]})
    ladder = fl.Ladder.from_tables(
        None,
        SUPERNOVA | {"host": ["a"]},
        anchors[anchors["host"].isin(["n4258", anchor])],
        (0.71, 0.002),
        distances=pd.concat([TRGB_DISTANCES, other]),
    )
    comparison = fl.compare_distances(ladder, "trgb", "JAGB")
    assert list(comparison.table["first"]) == pytest.approx([31, 32])
    assert comparison.offset == pytest.approx(0.05)
    assert comparison.error**2 == pytest.approx(2 * 0.04**2 + 0.05**2 + geometry)
    assert comparison.chi2 == pytest.approx(1)


def add_trgb_distances(small):
    distances = TRGB_DISTANCES.assign(host=["n4258", "sim01", "sim02"])
    distances["modulus"] = [small.truth[f"mu_{host}"] for host in distances["host"]]
    return small.with_distances(distances), distances


def test_offset_error_equals_propagated_noise(small):
    """The offset is linear in the data, so its variance is g C g for its gradient g."""
    ladder = add_trgb_distances(small.subset((small.rows.index % 12 == 0) | ~small.star_mask))[0]
    comparison = fl.compare_distances(ladder, "cepheids", "trgb")
    ladders = (ladder.with_data(ladder.y + 0.01 * step) for step in np.eye(len(ladder.y)))
    offsets = np.array(
        [fl.compare_distances(perturbed, "cepheids", "trgb").offset for perturbed in ladders]
    )
    gradient = (offsets - comparison.offset) / 0.01
    assert comparison.error**2 == pytest.approx(gradient @ ladder.covariance.matrix() @ gradient)
    robust = fl.compare_distances(fl.Model(ladder, robust=True), "cepheids", "trgb")
    assert abs(robust.offset - comparison.offset) < 2 * comparison.error


def test_what_if_commands(cli, small, tmp_path):
    path = fl.export_ladder(small, tmp_path)
    ladder, distances = add_trgb_distances(small)
    distances.to_csv(tmp_path / "trgb.csv", index=False)
    (tmp_path / "plan.csv").write_text("host,error\nNGC 4258,0.01\n")
    (tmp_path / "mass.csv").write_text("host,mass\nsim01,11\nsim02,9\n")

    def run_json(*arguments):
        run = cli(*arguments, path, "--json")
        assert run.returncode == 0, run.stderr
        return json.loads(run.stdout)

    sets = "--first", "cepheids", "--second", "trgb", "--out", tmp_path / "out"
    output = run_json("what-if", "distances", "--add-distances", tmp_path / "trgb.csv", *sets)
    assert output["offset"] == pytest.approx(
        fl.compare_distances(ladder, "cepheids", "trgb").offset
    )
    assert (tmp_path / "out" / "distances.png").is_file()
    now, planned = run_json("what-if", "forecast", "--plan-anchors", tmp_path / "plan.csv")[
        "forecast"
    ]
    assert planned["sd"] < now["sd"]
    assert len(run_json("what-if", "subsets", "--size", 3, "--count", 7)["subsets"]) == 7
    output = run_json("fit", "--covariates", tmp_path / "mass.csv", "--drop", "mass=10:")
    assert output["H0"]["q50"] == pytest.approx(fit_h0(small.select(drop_hosts=["sim01"])).q50)
