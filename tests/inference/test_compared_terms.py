"""``compare`` gives no Bayes factor between models that hold different terms."""

import pytest
from scipy import stats

import fastladder as fl

CRITERIA = ["aic", "bic", "log_evidence"]


def compute_planck_log_density(p, data):
    return -0.5 * ((10 ** (p[0] / 5) - 67.4) / 2) ** 2 + data[0]


def compute_other_log_density(p, data):
    return -0.5 * ((10 ** (p[0] / 5) - 73.0) / 2) ** 2 + data[0]


def add_term(model, function, constant=0.0):
    return model.variant(terms=[fl.Term(function, "5logH0", [constant])])


def test_different_terms_have_no_criteria(small):
    base = fl.Model(small)
    models = {
        "first": add_term(base, compute_planck_log_density),
        "no term": base,
        "other data": add_term(base, compute_planck_log_density, 20.0),
        "other function": add_term(base, compute_other_log_density),
    }
    table = fl.compare(models, draws=1000)
    assert table.loc["first", CRITERIA].notna().all()
    assert table[CRITERIA][1:].isna().all(axis=None)
    assert table["note"][1:].str.contains("'first' hold different Terms").all()
    assert table["H0"].notna().all()


def test_equal_terms_give_savage_dickey_ratio(small):
    extended = fl.Model(
        small,
        columns={"step": lambda rows: rows["period"] > 20},
        priors={"step": fl.Normal(0, 0.1)},
    )
    models = {"base": fl.Model(small), "step": extended}
    models = {name: add_term(model, compute_planck_log_density) for name, model in models.items()}
    mean, sd = models["step"].fit().estimate("step")[:2]
    expected = stats.norm.logpdf(0, 0, 0.1) - stats.norm.logpdf(0, mean, sd)
    assert fl.compare(models)["log_evidence"].diff()["step"] == pytest.approx(expected, abs=0.15)
