"""A user's subclass of ``Posterior`` can be fitted, saved, varied and compared."""

import numpy as np
import pandas as pd
import pytest

import fastladder as fl
from fastladder.inference.optimisation import Laplace
from fastladder.inference.priors import Prior


def compute_normal_log_density(p, data):
    return -0.5 * ((p[0] - data) ** 2).sum()


class MeanFit(fl.Fit):
    def get_table_builders(self):
        return super().get_table_builders() | {"values": lambda: pd.DataFrame({"y": self.model.y})}

    def summarise_variant(self):
        return super().summarise_variant() | {"x": self.estimate("x").mean}


class MeanModel(fl.Posterior):
    """The mean ``x`` of measurements ``y`` with unit errors, between -10 and ``upper``."""

    names = ("x",)
    h0_parameter = None
    _fit_type = MeanFit

    def __init__(self, y, upper=10.0):
        self.y = np.asarray(y, float)
        self.upper = upper
        self.prior = Prior.from_priors([fl.Range(-10, upper)])

    @property
    def data_fingerprint(self):
        return self.y.tobytes().hex()

    def _build_likelihood_terms(self):
        return [fl.Term(compute_normal_log_density, "x", self.y).bind_data({}).make_term()]

    def _compute_initial_estimate(self):
        return Laplace(np.zeros(1), np.eye(1))

    def describe(self):
        return {"options": {"upper": self.upper}}

    def variant(self, **changes):
        return MeanModel(**{"y": self.y, "upper": self.upper, **changes})

    def get_standard_variants(self):
        return {"bounded": {"upper": 1.0}}


def test_subclass_saves_its_own_tables(tmp_path):
    fit = MeanModel([1, 3]).fit(1000)
    saved = fl.load_fit(fit.save(tmp_path))
    assert saved.estimate("x") == fit.estimate("x")
    assert saved.tables["values"]["y"].tolist() == [1, 3]
    with pytest.raises(fl.InputError, match="MeanModel has no table of residuals"):
        saved.residuals()


def test_subclass_defines_its_variants():
    table = fl.variants(MeanModel([1, 3]), draws=1000)
    assert list(table.index) == ["baseline", "bounded"]
    assert table["x"]["baseline"] == pytest.approx(2, abs=0.2)
    assert table["x"]["bounded"] < 1
    with pytest.raises(fl.InputError, match="Did you mean 'upper'"):
        fl.variants(MeanModel([1, 3]), {"typo": {"uper": 1}})


def test_compare_uses_subclass_fingerprint():
    with pytest.raises(fl.InputError, match="do not fit the same"):
        fl.compare({"first": MeanModel([1, 3]), "second": MeanModel([1, 4])})


def test_data_fingerprint_is_abstract():
    assert "data_fingerprint" in fl.Posterior.__abstractmethods__


def test_override_of_renamed_hook_raises():
    with pytest.raises(fl.InputError, match="Rename _candidates to _propose_mode_starts"):

        class OutdatedModel(MeanModel):
            def _candidates(self, mode):
                return np.zeros((1, 1))
