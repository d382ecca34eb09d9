"""The tolerance and the status that every study shares."""

from decimal import Decimal

import numpy as np
import pytest
from scipy import signal

from fastladder.datasets.catalogue import PublicFile
from fastladder.errors import DataUnavailableError
from fastladder.studies.comparison import (
    UNKNOWN_CAUSE,
    SampledValue,
    compare_value,
    estimate_statistic,
    load_published,
)


@pytest.mark.parametrize(
    ("published", "computed", "tolerance", "status"),
    [
        (Decimal("-4.85"), -4.45, 0.005, "differs"),
        (Decimal("0.2"), 0.029, 0.05, "differs"),
        (Decimal("0.2"), 0.151, 0.05, "agrees"),
        (Decimal("0.20"), 0.151, 0.005, "differs"),
        (Decimal("7.1e3"), 7149, 50, "agrees"),
        (119, 120, 0.5, "differs"),
        ([Decimal("-1.1"), Decimal("0.7")], -0.31, 0.1, "agrees"),
        (Decimal("1.0"), SampledValue(1.3, 0.1), 0.35, "agrees"),
        (Decimal("1.0"), SampledValue(1.4, 0.1), 0.35, "differs"),
        (Decimal("1.0"), np.nan, 0.05, "differs"),
    ],
)
def test_tolerance_is_rounding_plus_three_standard_errors(published, computed, tolerance, status):
    row = compare_value("value", published, computed)
    assert (row.tolerance, row.status) == (pytest.approx(tolerance), status)
    assert row.cause == (UNKNOWN_CAUSE if status == "differs" else "")


def test_published_error_adds_in_quadrature():
    row = compare_value("value", Decimal("1.0"), SampledValue(1.0, 0.3), published_error=0.4)
    assert (row.monte_carlo_error, row.tolerance) == pytest.approx((0.5, 1.55))


def test_relative_difference_has_the_sign_of_the_difference():
    assert compare_value("value", -2, -1.0).relative_difference == 0.5
    assert compare_value("value", 0, 1.0).relative_difference is None


def test_status_reports_circular_other_setup_and_no_data():
    assert compare_value("value", 1, 1.0, circular=True).status == "circular"
    assert compare_value("value", 1, 2.0, circular=True).status == "differs"
    for computed in (1.0, 2.0):
        assert compare_value("value", 1, computed, same_setup=False).status == "other-setup"
    assert (
        compare_value("value", 1, None).status
        == compare_value("value", None, 1.0).status
        == "no-data"
    )


def test_published_values_keep_trailing_zeros():
    assert str(load_published("hyperparameters")["systematic"]) == "0.20"


def test_standard_error_includes_autocorrelation():
    draw_count = 100_000
    draws = signal.lfilter([1], [1, -0.9], np.random.default_rng(0).standard_normal(draw_count))
    mean, error = estimate_statistic(np.mean, draws)
    assert mean == draws.mean()
    assert error == pytest.approx(1 / (1 - 0.9) / draw_count**0.5, rel=0.4)


def test_command_prints_the_relative_size_and_cause(cli, monkeypatch):
    def raise_unavailable(_):
        raise DataUnavailableError("offline")

    monkeypatch.setattr(PublicFile, "fetch", raise_unavailable)
    output = cli("reproduce", "cosmography").stdout
    (line,) = [line for line in output.splitlines() if line.startswith("time_delay.redshift_dep")]
    assert "differs" in line
    assert "-47.2" in line
    assert "the paper does not define its test" in output
