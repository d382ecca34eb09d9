"""The interface that the ladder, Type II-P and flat LCDM models share."""

import numpy as np
import pytest

import fastladder as fl
from fastladder import cosmography, type2
from fastladder.errors import ConvergenceError, InputError


@pytest.fixture(scope="module", params=["ladder", "Type II-P", "flat LCDM"])
def model_and_changes(request, small):
    """A model of each family, and a change of its options."""
    if request.param == "ladder":
        return fl.Model(small), {"max_period": 60}
    if request.param == "flat LCDM":
        lenses = fl.load_lenses("example").time_delay
        return cosmography.FlatLCDM(lenses), {"omega_m": fl.Range(0.2, 0.4)}
    model = type2.Model(type2.simulate(100, 12), scatter="shared", selection=False)
    return model, {"hierarchical": False}


def test_variants_table_has_common_columns(model_and_changes):
    model, changes = model_and_changes
    fit = model.fit(2000)
    table = fl.variants(model, {"other": changes}, draws=2000)
    assert list(table)[:8] == [*fit.h0._fields, "shift", "rows", "chi2"]  # a family may add more
    assert list(table)[-1] == "note"
    baseline = table.loc["baseline"]
    assert (baseline["q50"], baseline["chi2"]) == (fit.h0.q50, fit.chi2)
    assert baseline["rows"] == np.isfinite(fit.residuals()["residual"]).sum()
    assert table.loc["other", "shift"] == table.loc["other", "q50"] - fit.h0.q50 != 0


def test_unknown_option_or_sampler_is_named(model_and_changes):
    model, _ = model_and_changes
    with pytest.raises(InputError, match=r"Variant 'odd'.*nonsense"):
        fl.variants(model, {"odd": {"nonsense": 1}})
    with pytest.raises(InputError, match="Did you mean 'nuts'"):
        model.fit(sampler="nut")


def test_unsupported_method_raises_input_error():
    model = cosmography.FlatLCDM(fl.load_lenses("example").time_delay)
    for request in (lambda: model.fit().simulate(1), lambda: model.log_evidence):
        with pytest.raises(InputError, match="FlatLCDM has no"):
            request()


def test_unconverged_variant_gets_note(small, monkeypatch):
    def raise_convergence_error(*_):
        raise ConvergenceError("Not converged.")

    failing = fl.Model(small, robust=True)
    monkeypatch.setattr(failing, "fit", raise_convergence_error)
    table = fl.variants(fl.Model(small), {"failing": failing})
    assert table["note"].iloc[1] == "Not converged."
    assert table["q50"].isna().tolist() == [False, True]
    with pytest.raises(ConvergenceError, match="Not converged"):
        fl.variants(failing, {})


def test_variants_keep_options_that_are_not_named(model_and_changes):
    model, changes = model_and_changes
    h0_range = fl.Range(60, 65)
    is_lcdm = isinstance(model, cosmography.FlatLCDM)
    bounded = model.apply_changes({"h0": h0_range} if is_lcdm else {"priors": {"H0": h0_range}})
    variant = bounded.apply_changes(changes)
    bounds = variant.reported(variant.bounds.T)["H0"]
    np.testing.assert_allclose(bounds, [60, 65])


def test_result_tables_have_source_and_no_attrs(small):
    model = fl.Model(small.blinded("secret"))
    for table in fl.variants(model, {}), fl.compare({"only": model}):
        assert table.source.simulated and table.source.blinded
        assert not table.attrs


def compute_normal_log_density(p, data):
    return -0.5 * ((p[0] - data) ** 2).sum()


def make_term(parameter, value):
    return fl.Term(compute_normal_log_density, parameter, [value])


def test_terms_variant_merges_terms_and_priors():
    priors = dict.fromkeys("xy", fl.Range(-10, 10))
    model = fl.TermsPosterior([make_term("x", 1), make_term("y", 2)], priors)
    variant = model.apply_changes(
        {"terms": [make_term("y", 3), make_term("z", 4)], "priors": {"z": fl.Range(0, 9)}}
    )
    assert variant.names == ("x", "y", "z")
    assert variant.priors == priors | {"z": fl.Range(0, 9)}
    np.testing.assert_allclose(variant.laplace.point, [1, 3, 4], atol=1e-3)
    with pytest.raises(InputError, match="Did you mean 'priors'"):
        model.variant(prior={})


def test_terms_variant_replaces_h0_prior_under_either_name():
    model = fl.TermsPosterior([make_term("5logH0", 9.3)], {"5logH0": fl.Range(8, 11)})
    variant = model.variant(priors={"H0": fl.Range(60, 80)})
    assert list(variant.priors) == ["H0"]
    assert variant.variant(priors={"5logH0": fl.Range(9, 10)}).bounds.tolist() == [[9, 10]]


def test_variants_accepts_model_without_rows():
    model = fl.TermsPosterior([make_term("5logH0", 9.3)], {"H0": fl.Range(60, 70)})
    table = fl.variants(model, {"higher": {"priors": {"H0": fl.Range(70, 80)}}}, draws=1000)
    assert table["shift"]["higher"] == pytest.approx(10, abs=1.5)
    assert table[["rows", "chi2"]].isna().all(axis=None)
