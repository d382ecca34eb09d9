"""The counter-based generator, against known answers and the normal distribution."""

import numba
import numpy as np
import pytest
from scipy import stats

from fastladder_kernels.maths.random import Purpose, fill_normal, fill_uniform, run_philox
from fastladder_kernels.runtime.memory import get_pointer
from fastladder_kernels.runtime.simd import broadcast, cast_bits, store


@numba.njit
def encrypt(a, b, c, d, key, out):
    first, second = run_philox(broadcast(a), broadcast(b), broadcast(c), broadcast(d), key)
    store(get_pointer(out, 0), 0, cast_bits(first))
    store(get_pointer(out, 0), 8, cast_bits(second))


@numba.njit
def generate_streams(seed, count, length, is_normal):
    out = np.empty((count, length))
    for k in range(count):
        if is_normal:
            fill_normal((seed, 0, k), length, get_pointer(out, k * length))
        else:
            fill_uniform((seed, 0, k), length, get_pointer(out, k * length))
    return out


@pytest.fixture(scope="module")
def normals():
    return generate_streams(5, 4000, 2048, True)


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [  # the known answers published with Random123
        ([0] * 4, (0, 0), "6627e8d5e169c58dbc57ac4c9b00dbd8"),
        ([0xFFFFFFFF] * 4, (0xFFFFFFFF, 0xFFFFFFFF), "408f276d41c83b0ea20bc7c66d5451fd"),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            (0xA4093822, 0x299F31D0),
            "d16cfe0994fdcceb5001e42024126ea1",
        ),
    ],
)
def test_philox_matches_published_vectors(counter, key, expected):
    out = np.empty(16)
    encrypt(*counter, int(np.uint64(key[1] << 32 | key[0]).astype(np.int64)), out)
    assert "{:016x}{:016x}".format(*out.view(np.uint64)[::8]) == expected


def test_normals_equal_box_muller_of_uniforms(normals):
    uniforms, pairs = (
        generate_streams(5, 4, 2048, False).reshape(-1, 2, 8),
        normals[:4].reshape(-1, 2, 8),
    )
    radius, angle = np.sqrt(-2 * np.log(uniforms[:, 0])), np.pi / 2 * uniforms[:, 1]
    np.testing.assert_allclose(np.abs(pairs[:, 0]), radius * np.cos(angle), atol=1e-14)
    np.testing.assert_allclose(np.abs(pairs[:, 1]), radius * np.sin(angle), atol=1e-14)


def test_normals_have_expected_moments(normals):
    power = np.ones_like(normals)
    for order in range(1, 7):
        power *= normals
        variance = stats.norm.moment(2 * order) - stats.norm.moment(order) ** 2
        assert abs(power.mean() - stats.norm.moment(order)) < 4 * np.sqrt(variance / normals.size)


def test_normal_histogram_matches_cdf(normals):
    edges = np.r_[-np.inf, np.linspace(-4.5, 4.5, 37), np.inf]
    expected = np.diff(stats.norm.cdf(edges)) * normals.size
    assert stats.chisquare(np.histogram(normals, edges)[0], expected).pvalue > 1e-3


@pytest.mark.parametrize(("axis", "lag"), [(0, 1), (0, 2), (0, 256), (1, 1), (1, 8), (1, 16)])
def test_mocks_and_positions_are_independent(normals, axis, lag):
    for values in (normals, (normals**2 - 1) / np.sqrt(2)):
        assert abs(np.mean(values * np.roll(values, lag, axis))) < 4 / np.sqrt(values.size)


def test_seeds_are_independent(normals):
    for seed in (6, 5 + 2**32):
        assert abs(np.mean(generate_streams(seed, 500, 2048, True) * normals[:500])) < 4e-3


def test_released_purpose_values_are_unchanged():
    mocks = ["MOCK_NOISE", "MOCK_PARAMETERS", "MOCK_TAILS", "MOCK_OUTLIERS", "MOCK_CUT"]
    assert [Purpose[name] for name in mocks] == [0, 1, 2, 3, 2**20]
    assert (Purpose.NUTS, Purpose.IMPORTANCE) == (2**8, 2**28)
    assert max(Purpose) < 2**32
