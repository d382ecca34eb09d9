"""The Wesenheit ratio R: changed, fitted for all stars, or fitted host by host."""

import json
from dataclasses import replace

import numpy as np
import pytest

import fastladder as fl

RATIO = 0.4


def add_colours(ladder, colour):
    stars = ladder.rows["kind"] == "cepheid"
    columns = {
        "colour": np.where(stars, colour, np.nan),
        "reddening": np.where(stars, RATIO, np.nan),
    }
    return replace(ladder, rows=ladder.rows.assign(**columns))


@pytest.fixture(scope="module")
def coloured(small):
    return add_colours(small, np.random.default_rng(0).normal(1.1, 0.3, len(small.y)))


def shift_colours(ladder, amount):
    stars = ladder.parallaxes
    return replace(
        ladder,
        rows=ladder.rows.assign(colour=ladder.rows["colour"] + amount),
        parallaxes=None if stars is None else stars.assign(colour=stars["colour"] + amount),
    )


def drop_colour_errors(ladder):
    return replace(ladder, rows=ladder.rows.drop(columns="colour_error"))


def test_free_ratio_equals_colour_column(coloured):
    colour = coloured.rows["colour"].fillna(0).to_numpy()
    expected = fl.Model(coloured, columns={"change": colour}).fit()
    fit = fl.Model(coloured, reddening="free").fit()
    assert not fit.sampled
    assert fit.h0 == pytest.approx(expected.h0)
    assert fit.estimate("R_W").mean == pytest.approx(RATIO + expected.estimate("change").mean)
    np.testing.assert_array_equal(fit.model.ladder.y, coloured.y)


def test_prior_applies_to_total_ratio(coloured):
    constrained = fl.Model(coloured, reddening="free", priors={"R_W": fl.Normal(RATIO, 1e-6)}).fit()
    assert constrained.h0 == pytest.approx(fl.Model(coloured).fit().h0, abs=1e-5)


def test_host_dust_changes_only_that_host_ratio(coloured):
    rows = coloured.rows
    dust = 0.2 * (rows["colour"] - rows["colour"].mean()).where(rows["host"] == "sim02")
    before = fl.Model(coloured, reddening="host").fit().mode
    after = fl.Model(coloured.with_data(coloured.y + dust.fillna(0)), reddening="host").fit().mode
    changes = after - before
    assert changes.pop("R_W_sim02") == pytest.approx(0.2)
    np.testing.assert_allclose(changes, 0, atol=1e-7)


@pytest.mark.parametrize("reddening", ["free", "host"])
@pytest.mark.parametrize("prior", ["modulus", "volume"])
def test_r22_h0_is_independent_of_colour_zero_point(r22, reddening, prior):
    first, second = (
        fl.Model(ladder, reddening=reddening, distance_prior=prior).fit().h0
        for ladder in (r22, shift_colours(r22, -1.0))
    )
    assert first == pytest.approx(second, abs=1e-3)


@pytest.mark.parametrize("milky_way", ["release", "refit"])
def test_r22_loaded_ratio_equals_fixed_ratio(r22, milky_way):
    reloaded, r22 = map(drop_colour_errors, (fl.load("r22", reddening=0.3), r22))
    fixed_fit = fl.Model(r22, reddening="free", fixed={"R_W": 0.3}, milky_way=milky_way).fit()
    assert fl.Model(reloaded, milky_way=milky_way).fit().h0 == pytest.approx(fixed_fit.h0, abs=0.01)
    assert abs(fixed_fit.h0.mean - fl.Model(r22, milky_way=milky_way).fit().h0.mean) > 0.05


@pytest.mark.public_data("r16")
def test_r16_free_ratio_is_independent_of_loaded_ratio():
    first, second = (
        fl.Model(fl.load("r16", reddening=ratio), reddening="free").fit() for ratio in (0.3, 0.47)
    )
    assert first.estimate("R_W") == pytest.approx(second.estimate("R_W"))
    assert first.h0 == pytest.approx(second.h0)


def test_free_ratio_works_in_robust_fit_and_null_test(coloured):
    model = fl.Model(coloured, reddening="free", robust=True, selection="shared")
    ratio = model.fit(2000).estimate("R_W")
    assert ratio.mean == pytest.approx(RATIO, abs=3 * ratio.sd)
    base = fl.Model(coloured)
    null = fl.null_test(base.variant(reddening="free"), against=base, mocks=2000)
    assert null.delta_chi2.mean() == pytest.approx(1, abs=0.15)


def test_host_ratios_add_warning(coloured):
    reference, exact = fl.Model(coloured, reddening="host").fit().provenance["cautions"]
    assert "H0 depends on the colour" in reference
    assert "taken as exact" in exact


def test_variants_file_changes_ratio_and_flow(cli, r22, tmp_path):
    (tmp_path / "list.toml").write_text(
        '[[variant]]\nname = "free"\nreddening = "free"\n'
        '[[variant]]\nname = "fixed"\nreddening = 0.3\n'
        '[[variant]]\nname = "later"\nflow = "pantheon_plus"\nkeep.sample = "sh0es"\n'
    )
    arguments = "--list", tmp_path / "list.toml"
    process = cli("variants", "r22", *arguments, "--json")
    expected = [
        fl.Model(r22, reddening="free").fit().h0.q50,
        fl.Model(drop_colour_errors(r22), reddening="free", fixed={"R_W": 0.3}).fit().h0.q50,
    ]
    actual = [row["q50"] for row in json.loads(process.stdout)["variants"]]
    # 73.498 is a NumPy fit of Pantheon+'s own matrix, with unrounded Cepheid distances.
    assert actual == pytest.approx([73.043, *expected, 73.498], abs=0.002)


def test_missing_colours_error_names_hosts(small, coloured):
    with pytest.raises(fl.InputError, match="needs each Cepheid's 'colour'"):
        fl.Model(small, reddening="free")
    incomplete = add_colours(small, coloured.rows["colour"].mask(small.rows["host"] == "sim03"))
    with pytest.raises(fl.InputError, match="rows of sim03 have none"):
        fl.Model(incomplete, reddening="free")
    assert "R_W_sim03" not in fl.Model(incomplete, reddening="host").names


def test_cli_reddening_accepts_number_or_keyword(cli, r22):
    def run(value):
        return cli("fit", "r22", "--reddening", value, "--json")

    free, fixed = (json.loads(run(value).stdout) for value in ("free", "0.3"))
    expected = fl.Model(r22, reddening="free").fit().estimate("R_W")
    assert free["parameters"]["R_W"]["mean"] == pytest.approx(expected.mean)
    assert "R_W" not in fixed["parameters"]
    assert fixed["provenance"]["data"]["options"] == {"reddening": 0.3}
    assert "Did you mean 'free'" in run("fre").stderr
