"""Limits on hosts and on the flow, and the hosts' velocities."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest

import fastladder as fl
from fastladder.datasets.settings import build_model
from fastladder.options.ladder import Options
from fastladder.studies.hosts import build_velocity_covariance
from reference import hosts as reference

K = reference.LOG_VOLUME_PER_MAGNITUDE
HOSTS = 11
BOTH = [fl.MagnitudeLimit(), fl.RedshiftLimit()]


@pytest.fixture(scope="module")
def ladder():
    simulated = fl.simulate_hosts(BOTH, HOSTS, seed=1)
    generator = np.random.default_rng(0)
    table = simulated.host_redshifts().assign(
        redshift_error=generator.uniform(0, 1e-4, HOSTS),
        peculiar_velocity=generator.normal(0, 100, HOSTS),
    )
    return simulated.with_host_redshifts(table.reset_index())


@pytest.fixture(scope="module")
def star_ladder():
    """A ladder with single stars, and redshifts under the column names of Pantheon+."""
    stars = fl.simulate_ladder(hosts=8, cepheids=240, outliers=0.03, seed=2)
    hosts = stars.rows["host"][stars.rows["kind"] == "supernova"].unique()
    moduli = np.array([stars.truth[f"mu_{host}"] for host in hosts])
    z = reference.compute_cosmological_redshift(moduli, stars.truth["5logH0"])
    z += np.random.default_rng(0).normal(0, 100, len(z)) / reference.SPEED_OF_LIGHT
    return stars.with_host_redshifts({"Host": [host.upper() for host in hosts], "zCMB": z})


def unpack_parameters(model, theta):
    values = dict(zip(model.names, theta, strict=True))
    moduli = np.array([values[f"mu_host{k + 1}"] for k in range(HOSTS)])
    flow = np.array([values.get(f"V_{axis}", 0.0) for axis in "xyz"])
    return values, moduli, flow


def assert_gradient(model, theta):
    steps = 1e-4 * np.sqrt(model.laplace.covariance.diagonal())
    above, below = (model.log_posterior(theta + sign * np.diag(steps)) for sign in (1, -1))
    gradient = model.log_posterior_and_gradient(theta)[1]
    np.testing.assert_allclose(gradient * steps, (above - below) / 2, atol=1e-9)


def get_warnings(model):
    return " ".join(model.describe().get("cautions", ()))


VELOCITIES = [
    {},
    {"dispersion": 180, "corrections": True},
    {"bulk_flow": True, "corrections": True, "student": 5},
    {"dispersion": 120, "bulk_flow": True, "covariance": True},
    {"covariance": True},
]


def build_velocities(ladder, settings):
    matrix = build_velocity_covariance(ladder).to_numpy() if "covariance" in settings else None
    return fl.Velocities(**settings | {"covariance": matrix})


@pytest.mark.parametrize("settings", VELOCITIES)
def test_redshift_likelihood_matches_reference(ladder, settings):
    velocities = build_velocities(ladder, settings)
    model, without = fl.Model(ladder, velocities=velocities), fl.Model(ladder)
    for theta in model.initial_points(3):
        values, moduli, flow = unpack_parameters(model, theta)
        dispersion = values.get("sigma_v", velocities.dispersion)
        expected = reference.compute_redshift_log_density(
            ladder.host_redshifts(),
            *(moduli, values["5logH0"], dispersion, flow),
            *(velocities.corrections, velocities.student, velocities.covariance),
        )
        added = model.log_likelihood(theta) - without.log_likelihood(theta[: without.ndim])
        assert added == pytest.approx(expected, abs=1e-9)
        assert_gradient(model, theta)


@pytest.mark.parametrize("both", [False, True])
@pytest.mark.parametrize("settings", VELOCITIES)
def test_redshift_limit_divides_by_yield(ladder, settings, both):
    velocities = build_velocities(ladder, settings)
    flat = fl.Model(ladder, velocities=velocities)
    model = flat.variant(host_limit=BOTH if both else fl.RedshiftLimit())
    for theta in model.initial_points(2):
        values, moduli, flow = unpack_parameters(model, theta)
        variance = values.get("sigma_v", velocities.dispersion) ** 2
        if velocities.student:
            variance *= velocities.student / (velocities.student - 2)
        if velocities.covariance is not None:
            variance += velocities.covariance.diagonal().mean()
        effective_width = np.sqrt(300**2 + variance + flow @ flow / 3)
        magnitude_limit = (14 - values["M_B"], np.hypot(0.15, 0.13)) if both else ()
        log_yield = reference.compute_log_yield(
            values["5logH0"], 3300, effective_width, *magnitude_limit
        )
        added = model.log_likelihood(theta) - flat.log_likelihood(theta)
        assert added == pytest.approx(K * moduli.sum() - HOSTS * log_yield, abs=1e-4)
        assert_gradient(model, theta)


def test_dispersion_prior_is_log_uniform(ladder):
    model = fl.Model(ladder.two_rungs(), velocities=fl.Velocities(bulk_flow=True))
    assert model.names[-5:] == ("5logH0", "sigma_v", "V_x", "V_y", "V_z")
    assert model.prior_transform(np.full(model.ndim, 0.5))[-4] == pytest.approx(250)


def test_linear_limits_keep_closed_form_and_shift_h0_analytically(ladder):
    def fit_log_h0(limit):
        model = fl.Model(ladder, host_limit=limit)
        assert model.closed_form() is not None
        return model.fit().mode["5logH0"]

    flat = fit_log_h0(None)
    assert fit_log_h0(fl.MagnitudeLimit()) - flat == pytest.approx(K * 0.13**2)
    assert fit_log_h0(fl.Unlimited()) - flat == pytest.approx(-K * (0.1**2 + HOSTS * 0.02**2))


def test_volume_prior_is_not_counted_twice(ladder):
    limited = fl.Model(ladder, host_limit=fl.MagnitudeLimit())
    in_volume = limited.variant(distance_prior="volume")
    shift = in_volume.fit().mode["5logH0"] - limited.fit().mode["5logH0"]
    assert shift == pytest.approx(-K * 0.02**2 / 2)  # the anchor's own
    assert "anchors too" in get_warnings(in_volume)
    assert "no model of how hosts" not in get_warnings(in_volume)


def test_mixed_limits_add_term_per_host(ladder):
    flat = fl.Model(ladder, velocities=250)
    first = ["HOST1", "host2", "host5"]
    mixed = flat.variant(host_limit=[fl.MagnitudeLimit(hosts=first), fl.RedshiftLimit()])
    theta = flat.laplace.point
    gradient = (
        mixed.log_likelihood_and_gradient(theta)[1] - flat.log_likelihood_and_gradient(theta)[1]
    )
    expected = {f"mu_host{k + 1}": 1 for k in range(HOSTS)} | {"M_B": 3, "5logH0": HOSTS - 3}
    np.testing.assert_allclose(gradient / K, [expected.get(n, 0) for n in flat.names], atol=1e-9)

    cut_model = mixed.variant(ladder.select(drop_hosts=first))
    assert cut_model.options.host_limit == (fl.RedshiftLimit(),)
    assert cut_model.likelihood.contribution.linear_coefficients["5logH0"] == pytest.approx(
        K * (HOSTS - 3)
    )


def test_unlabelled_covariance_follows_hosts_through_cut(ladder):
    table = build_velocity_covariance(ladder)
    cut = ladder.select(drop_hosts=["host3"])
    variant = fl.Model(ladder, velocities=fl.Velocities(covariance=table.to_numpy())).variant(cut)
    shuffled = fl.Model(cut, velocities=fl.Velocities(covariance=table.iloc[::-1]))
    theta = variant.laplace.point
    assert variant.log_posterior(theta) == pytest.approx(shuffled.log_posterior(theta))


@pytest.fixture(scope="module")
def with_flow(ladder):
    """Twenty supernovae at one redshift, the first of which has two light curves."""
    names = [f"sn{max(k, 1)}" for k in range(21)]
    table = {"redshift": 0.03, "magnitude": 16.35, "error": np.full(21, 0.12)}
    flow = ladder.with_hubble_flow(fl.HubbleFlow(pd.DataFrame(table), velocity_error=0))
    rows = flow.rows.assign(supernova="")
    rows.loc[flow.flow_mask, "supernova"] = names
    return flow.with_system(flow.system._replace(rows=rows))


def test_flow_limit_counts_supernovae(with_flow):
    def compute_shift(limit):
        model = fl.Model(with_flow, flow_limit=limit)
        return model.fit().mode["5logH0"] - fl.Model(with_flow).fit().mode["5logH0"]

    assert compute_shift("redshift") == pytest.approx(0, abs=1e-10)
    assert compute_shift(fl.MagnitudeLimit()) == pytest.approx(-K * 0.12**2 * 20 / 21)
    error = 5 / np.log(10) * 300 / (0.03 * reference.SPEED_OF_LIGHT)
    assert compute_shift(fl.FlowLimit("redshift", 300)) == pytest.approx(K * error**2 / 2)
    lower = fl.Model(with_flow, flow_limit="magnitude").variant(with_flow.two_rungs())
    assert lower.options.flow_limit is None


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (None, {"host_limit": "redshift"}, "already unbiased"),
        (None, {"host_limit": "redshift,cz=1000,width=50", "velocities": True}, "drop_hosts="),
        (
            None,
            {"host_limit": ["redshift", "magnitude,magnitude=9"], "velocities": 250},
            "below 1%",
        ),
        (None, {"host_limit": "redshift", "velocities": "student=3"}, "at least 4 degrees"),
        (None, {"host_limit": "magnitude,hosts=host1"}, "are: none"),
        (None, {"host_limit": ["magnitude", "unlimited"]}, "Each host needs one limit"),
        (None, {"host_limit": "magnitude,hosts=host99"}, "host99"),
        (None, {"host_limit": "magnitude,cz=3"}, "setting of MagnitudeLimit"),
        (None, {"host_limit": "redshift,cz=0.01"}, "km/s"),
        (None, {"host_limit": 3300}, "host_limit must be"),
        (None, {"host_limit": "unlimited", "robust": True}, "robust anchors"),
        (None, {"flow_limit": "magnitude"}, "an intercept"),
        (None, {"velocities": True, "fixed": {"sigma_v": 0}}, "fixed at 0"),
        (None, {"velocities": -1}, "dispersion"),
        (None, {"velocities": {"student": 4, "covariance": np.eye(HOSTS)}}, "not both"),
        (None, {"velocities": {"covariance": np.eye(3)}}, "shape"),
        (None, {"velocities": {"covariance": -np.eye(HOSTS)}}, "negative eigenvalue"),
        (None, {"velocities": {"covariance": np.tri(HOSTS)}}, "not symmetric"),
        ("two rungs", {"host_limit": "magnitude", "velocities": True}, "calibrators=True"),
        ("two rungs", {"host_limit": "magnitude"}, "either a supernova or a fitted redshift"),
        ("bare", {"velocities": 0}, "redshift_error while the dispersion is 0, which host1"),
        ("bare", {"velocities": "corrections"}, "peculiar_velocity, which host1"),
        ("bare", {"velocities": "bulk_flow"}, "column ra, which host1"),
        ("blinded", {"velocities": True}, "blinded"),
    ],
)
def test_invalid_limits_and_velocities_raise(ladder, change, options, message):
    if change == "two rungs":
        ladder = ladder.two_rungs()
    elif change == "bare":
        ladder = ladder.with_host_redshifts({"host": ["host1"], "redshift": [0.008]})
    elif change == "blinded":
        ladder = ladder.blinded("secret")
    with pytest.raises(fl.InputError, match=message):
        fl.Model(ladder, **options)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"host": ["host1"], "zHD": [0.01]}, "Give zCMB"),
        ({"host": ["host1"], "redshift": [2400]}, "not cz"),
        ({"host": ["host1", "HOST1"], "redshift": [0.01, 0.01]}, "listed twice"),
        ({"host": ["elsewhere"], "redshift": [0.01]}, "none of those"),
    ],
)
def test_invalid_host_redshifts_raise(ladder, table, message):
    with pytest.raises(fl.InputError, match=message):
        ladder.with_host_redshifts(table)


def test_velocities_need_redshifts(example):
    with pytest.raises(fl.InputError, match="with_host_redshifts"):
        fl.Model(example.two_rungs(), velocities=fl.Velocities())


def test_two_rungs_without_velocities_warn_of_missing_h0(ladder):
    assert "--velocities" in get_warnings(fl.Model(ladder.two_rungs()))
    assert not get_warnings(fl.Model(ladder))


def test_options_round_trip_through_record_and_pickle(ladder):
    velocities = fl.Velocities(200, bulk_flow=True, covariance=build_velocity_covariance(ladder))
    limits = [fl.MagnitudeLimit(hosts=["host1"]), fl.RedshiftLimit(3400, 250)]
    model = fl.Model(ladder, host_limit=limits, velocities=velocities)
    recorded = json.loads(json.dumps(model.describe()["options"]))
    restored = Options(**{name: recorded[name] for name in ("host_limit", "velocities")})
    assert (restored.host_limit, restored.velocities) == (tuple(limits), velocities)
    theta = model.laplace.point
    assert pickle.loads(pickle.dumps(model)).log_posterior(theta) == model.log_posterior(theta)
    assert "approximate" in get_warnings(model)


def test_settings_give_limit_and_covariance(ladder, tmp_path):
    table = build_velocity_covariance(ladder)
    table.rename_axis("Host").rename(columns=str.upper).to_csv(tmp_path / "velocities.csv")
    settings = {
        "host_limit": ["redshift,cz=3400,width=250"],
        "velocities": f"200,corrections,covariance={tmp_path / 'velocities.csv'}",
    }
    model = build_model(settings, ladder)
    velocities = fl.Velocities(200, corrections=True, covariance=table)
    expected = fl.Model(ladder, host_limit=fl.RedshiftLimit(3400, 250), velocities=velocities)
    theta = expected.laplace.point
    assert model.log_posterior(theta) == pytest.approx(expected.log_posterior(theta))


def test_two_rungs_support_robust_rows_selection_and_mocks(star_ladder):
    model = fl.Model(
        star_ladder.two_rungs(),
        robust=True,
        selection="shared",
        host_limit=fl.RedshiftLimit(6000),
        velocities=fl.Velocities(100),
    )
    fit = model.fit(2000)
    assert abs(fit.h0.mean - star_ladder.truth["H0"]) < 3 * fit.h0.sd
    assert fit.simulate(2).shape == (2, len(model.ladder.y))
    null = fl.null_test(model, mocks=64)
    assert null.failures == 0
    assert abs(null.delta_h0.mean()) < null.delta_h0.std()
    null_fit = model.variant(selection=None).fit(2000)
    assert null.observed == pytest.approx(fit.mode["H0"] - null_fit.mode["H0"], abs=0.01)


def test_null_test_rejects_different_velocities(ladder):
    model = fl.Model(ladder, velocities=fl.Velocities(bulk_flow=True))
    with pytest.raises(fl.InputError, match="velocities"):
        fl.null_test(model, against=model.variant(velocities=fl.Velocities()), mocks=8)


def test_leave_one_out_supports_two_rungs(ladder):
    model = fl.Model(ladder.two_rungs(), host_limit=fl.RedshiftLimit(), velocities=250)
    without = model.variant(model.ladder.select(drop_hosts=["host2"]))
    expected = without.reported(without.laplace.point)["H0"]
    assert fl.leave_one_out(model, by="host")["H0"]["host2"] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("rungs", [2, 3])
def test_host_distances_ignore_redshifts_and_limits(ladder, rungs):
    fitted = ladder.two_rungs() if rungs == 2 else ladder
    fit = fl.Model(fitted, host_limit=fl.RedshiftLimit(), velocities=250).fit(1000)
    expected = fl.Model(ladder).fit().host_distances()[0]
    pd.testing.assert_series_equal(fit.host_distances()[0], expected)


def test_simulated_hosts_pass_limits_and_fill_volume():
    first = [f"host{k + 1}" for k in range(300)]
    limits = [fl.MagnitudeLimit(13, width=0, hosts=first), fl.RedshiftLimit(4000, width=0)]
    survey = fl.simulate_hosts(limits, 600, bulk_flow=(0, 0, 400), student=5)
    hosts = survey.host_redshifts()
    magnitudes = survey.y[survey.rows["kind"] == "supernova"]
    assert magnitudes[:300].max() < 13 < magnitudes[300:].max()
    assert (13 - magnitudes[:300]).mean() == pytest.approx(1 / K, rel=0.2)
    assert 3950 < reference.SPEED_OF_LIGHT * hosts["redshift"].iloc[300:].max() < 4000
    moduli = np.array([survey.truth[f"mu_{host}"] for host in first])
    hubble = reference.compute_cosmological_redshift(moduli, survey.truth["5logH0"])
    velocities = reference.SPEED_OF_LIGHT * (hosts["redshift"][first] - hubble)
    slope = np.polyfit(np.sin(np.radians(hosts["dec"][first])), velocities, 1)[0]
    assert slope == pytest.approx(400, abs=100)
    assert survey.source.simulated


def test_r22_limits_count_hosts_and_warn_of_approximations(r22):
    model = fl.Model(r22, host_limit=fl.MagnitudeLimit(), flow_limit="magnitude")
    coefficients = model.likelihood.contribution.linear_coefficients
    assert (coefficients["M_B"], coefficients["5logH0"]) == pytest.approx(
        (K * (37 + 238), -K * 238)
    )
    assert "twice" in get_warnings(model)
    assert "correlated" in get_warnings(model)
    with pytest.raises(fl.InputError, match="n105") as error:
        fl.Model(r22.two_rungs(), host_limit=fl.RedshiftLimit(), velocities=fl.Velocities())
    assert "n976" in str(error.value)
