"""No result mixes blindings."""

import pytest

import fastladder as fl


def test_variants_reject_other_blinding(small):
    unblinded, first, second = (
        fl.Model(ladder) for ladder in (small, small.blinded("first"), small.blinded("second"))
    )
    for baseline, other, message in (
        (first, unblinded, "'baseline' is blinded and 'other' is not"),
        (unblinded, first, "'other' is blinded and 'baseline' is not"),
        (first, second, "different secrets"),
    ):
        with pytest.raises(fl.InputError, match=message):
            fl.variants(baseline, {"other": other})


def test_variants_accept_same_secret(small):
    def tabulate(prepare):
        other = fl.Model(prepare(small.select(max_period=50)))
        return fl.variants(fl.Model(prepare(small)), {"other": other})["q50"]

    ratios = tabulate(lambda ladder: ladder.blinded("secret")) / tabulate(lambda ladder: ladder)
    assert ratios["other"] == pytest.approx(ratios["baseline"])


def test_blinded_fit_has_no_tension(small, tmp_path):
    fit = fl.Model(small.blinded("secret")).fit(100)
    for result in fit, fl.load_fit(fit.save(tmp_path)):
        with pytest.raises(fl.InputError, match="blinded"):
            result.tension(67.4, 0.5)


def test_collections_of_fits_reject_other_blinding(small):
    fits = {"blinded": fl.Model(small.blinded("secret")).fit(), "true": fl.Model(small).fit()}
    with pytest.raises(fl.InputError, match="reveal the blinding"):
        fl.systematic_error(fits.values())
    with pytest.raises(fl.InputError, match="reveal the blinding"):
        fl.plots.whisker(fits)
