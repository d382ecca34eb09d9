"""Components that are defined outside the package, and the order in which a model applies them."""

import pickle
from dataclasses import dataclass

import cloudpickle
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastladder as fl
from fastladder.ladder.components.base import Component, Contribution, OptionComponent, Stage
from fastladder.ladder.model.structure import Structure
from fastladder.options.base import declare_option
from fastladder.options.values import Number
from reference import ladder as reference


class PeriodStep(OptionComponent):
    """A step in magnitude above ``period_step`` days, with a default prior."""

    option = "period_step"
    stage = Stage.COLUMNS

    def transform_ladder(self, ladder):
        return ladder.with_columns({"step": ladder.rows["period"] > self.value})

    def build_contribution(self, context):
        return Contribution(priors={"step": fl.Normal(0, 0.1)}, citations=("Stepper 2027",))

    def restrict_to(self, old, new):
        return self if (new.rows["period"] > self.value).any() else None


@dataclass(frozen=True, kw_only=True, eq=False)
class StepOptions(fl.Options):
    period_step: float | None = declare_option(None, Number(0), "A step above this period.")


class StepModel(fl.Model):
    component_types = (*fl.Model.component_types, PeriodStep)


@dataclass(frozen=True)
class Dimming(Component):
    magnitudes: float
    stage = Stage.TRANSFORMS

    def transform_ladder(self, ladder):
        return ladder.with_data(ladder.y + self.magnitudes * (ladder.rows["host"] == "lmc"))


class ShortPeriodCut(Component):
    stage = Stage.ROWS

    def transform_ladder(self, ladder):
        return ladder.select(min_period=10)


class LinearTerm(Component):
    sample_key = "my selection"

    def build_contribution(self, context):
        return Contribution(linear_coefficients={context.get_h0_name(): 30.0})


def solve_dense(ladder, design, log_density_slope=0.0):
    covariance = ladder.covariance.matrix()
    return reference.solve_least_squares(ladder.y, design, covariance, log_density_slope)[0]


def test_option_component_works_in_fits_variants_and_records(small):
    model = StepModel(small, StepOptions(period_step=30), priors={"step": None})
    design = np.c_[small.design.toarray(), small.rows["period"] > 30]
    assert_allclose(model.fit().point, solve_dense(small, design), atol=1e-7)

    variant = model.variant(period_step=20, priors={}, max_period=60)
    assert_array_equal(variant.ladder.design.toarray()[:, -1], variant.ladder.rows["period"] > 20)
    assert variant.prior.precision[-1] == pytest.approx(100)
    assert variant.describe()["options"]["period_step"] == 20
    assert "Stepper 2027" in variant.describe()["cite"]
    assert "step" not in model.variant(max_period=25).names
    with pytest.raises(fl.InputError, match="period_step"):
        model.variant(period_step=True)


def test_option_component_survives_pickling(small):
    model = StepModel(small, StepOptions(period_step=30))
    restored = pickle.loads(cloudpickle.dumps(model))
    assert restored.variant(selection="shared").names == (*model.names, "s")


def test_components_apply_in_stage_order(small):
    columns = {"k": lambda rows: (rows["period"] / rows["period"].min()).fillna(0.0)}
    model = fl.Model(small, columns=columns, terms=[Dimming(0.2), ShortPeriodCut()])
    is_retained = ~(small.rows["period"] < 10).to_numpy()
    rows = small.rows[is_retained]
    assert_allclose(model.ladder.y, small.y[is_retained] + 0.2 * (rows["host"] == "lmc"))
    assert_allclose(model.ladder.design.toarray()[:, -1], columns["k"](rows))
    assert model.describe()["options"]["terms"][0]["settings"] == {"magnitudes": "0.2"}


def test_array_column_and_shift_follow_rows_through_component_cut(small):
    values, is_star = np.cos(np.arange(len(small.y))), small.star_mask
    shift = fl.Shift(lambda p, row: p[0] * row[0], "j", is_star, values.round(1))
    model = fl.Model(
        small, columns={"k": values}, terms=[shift, ShortPeriodCut()], priors={"j": fl.Normal(0, 1)}
    )
    is_retained = ~(small.rows["period"] < 10).to_numpy()
    for name, expected in {"k": values, "j": is_star * values.round(1)}.items():
        theta = 1.0 * np.equal(model.names, name)
        assert_allclose(model.likelihood.predict_mean(theta), expected[is_retained], atol=1e-12)


def test_transform_is_applied_once(small):
    model = fl.Model(small, terms=[Dimming(0.2)])
    same_data = model.with_data(model.ladder.y)
    assert_array_equal(same_data.variant(selection="shared").ladder.y, model.ladder.y)
    replaced = model.variant(terms=[Dimming(0.5)])
    assert_allclose(replaced.ladder.y - small.y, 0.5 * (small.rows["host"] == "lmc"), atol=1e-12)
    with pytest.raises(fl.InputError, match="Make the variant first"):
        same_data.variant(terms=[Dimming(0.5)])


def test_sample_component_is_known_to_every_consumer(small):
    model, base = fl.Model(small, terms=[LinearTerm()]), fl.Model(small)
    slopes = 30.0 * np.equal(small.names, "5logH0")
    assert model.structure is Structure.CLOSED_FORM
    assert_allclose(
        model.fit().point, solve_dense(small, small.design.toarray(), slopes), atol=1e-7
    )
    assert base.can_redraw_data and not model.can_redraw_data
    assert model.data_fingerprint != base.data_fingerprint
    assert_allclose(model.fit().host_distances()[0], base.fit().host_distances()[0])


def test_transform_needs_matching_stage(small):
    with pytest.raises(fl.InputError, match="must set `stage`"):

        class WithoutStage(Component):
            transform_ladder = ShortPeriodCut.transform_ladder

    class LateCut(ShortPeriodCut):
        stage = Stage.COLUMNS

    with pytest.raises(fl.InputError, match="LateCut changed the number of rows"):
        fl.Model(small, terms=[LateCut()])
