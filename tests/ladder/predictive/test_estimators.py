"""Each estimator, and the analyses that use it, against models that are built for each mock."""

import pickle

import numpy as np
import pytest

import fastladder as fl
from fastladder.ladder.predictive.estimators.base import LOG_H0
from fastladder.ladder.predictive.estimators.clipped import DowndateEstimator, RebuildEstimator
from fastladder.ladder.predictive.estimators.factory import build_estimator
from reference import ladder as reference

GRID = [10.0, 25.0, 40.0]
CLIP = 2.5


def step(rows, x):
    return rows["period"] > x


def add_step(model, x):
    return model.variant(columns={"step": lambda rows: step(rows, x)})


def compute_objective(model):
    """Return twice the maximum log-posterior, without the priors' constants."""
    point = model.laplace.point
    return 2 * model.log_likelihood(point) - model.prior.compute_chi2(point)


def compute_hierarchical_objective(model, y):
    """Return -chi2 at the best tau, with the ladder's parameters integrated out, by dense algebra.

    The volume of those parameters is relative to tau = 0.
    """
    selection = model.likelihood.selection_design.toarray()
    design = np.c_[model.ladder.design.toarray(), selection.sum(axis=1)]
    chi2, log_volumes = [], []
    for tau in np.linspace(0, 1.5, 151)[:50]:
        covariance = model.ladder.covariance.matrix() + tau**2 * selection @ selection.T
        _, parameter_covariance, value = reference.solve_least_squares(y, design, covariance)
        precision = np.linalg.inv(parameter_covariance)[:-1, :-1]
        chi2.append(value)
        log_volumes.append(np.linalg.slogdet(covariance)[1] + np.linalg.slogdet(precision)[1])
    objectives = log_volumes[0] - np.add(chi2, log_volumes)
    assert objectives.argmax() < len(objectives) - 1
    return objectives.max()


@pytest.mark.parametrize(
    ("options", "class_name", "tolerance"),
    [
        ({"selection": "shared"}, "LinearEstimator", 1e-8),
        ({"robust": True}, "RefitEstimator", 1e-4),
        ({"selection": "hierarchical"}, "HierarchicalEstimator", 1e-4),
        ({"clip": CLIP, "selection": "host"}, "DowndateEstimator", 1e-6),
        ({"clip": CLIP, "selection": "hierarchical"}, "RebuildEstimator", 1e-4),
    ],
)
def test_estimator_matches_direct_fit(small, options, class_name, tolerance):
    model = fl.Model(small, **options)
    names = [LOG_H0, "b_W"]
    estimator = pickle.loads(pickle.dumps(build_estimator(model, names)))
    assert type(estimator).__name__ == class_name
    data = fl.Mocks(fl.Model(small), inject=fl.Injection(outliers=0.02)).draw(2)
    estimates = estimator(data)
    assert estimates.delta_chi2.shape == (2, 0)
    for index, y in enumerate(data):
        direct = fl.Model(small.with_data(y), **options)
        if options.get("selection") == "hierarchical":
            expected = [direct.fit().estimate(name).mean for name in names]
        else:
            expected = [direct.laplace.point[direct.names.index(name)] for name in names]
        actual = [estimates.parameters[name][index] for name in names]
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def test_hierarchical_estimator_rejects_integrated_parameter(small):
    with pytest.raises(fl.InputError, match="integrate over tau"):
        build_estimator(fl.Model(small, selection="hierarchical"), ["tau"])


def test_downdate_matches_rebuild(small):
    model = fl.Model(small, clip=CLIP)
    arguments = (
        model,
        [LOG_H0, "step"],
        [model.variant(selection="host"), add_step(model, 20)],
        CLIP,
    )
    data = fl.Mocks(fl.Model(small), inject=fl.Injection(outliers=0.05)).draw(3)
    actual = DowndateEstimator(*arguments)(data)
    expected = RebuildEstimator(*arguments, build_estimator)(data)
    np.testing.assert_allclose(actual.to_array(), expected.to_array(), rtol=1e-6, atol=1e-8)
    np.testing.assert_allclose(actual.delta_chi2, expected.delta_chi2, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [{}, {"scatter": "free"}, {"robust": "cepheids"}],
    ids=["downdate", "rebuild", "robust"],
)
def test_clipped_scan_matches_direct_fits(small, options):
    model = fl.Model(small, clip=CLIP, **options)
    result = fl.scan(model, step, GRID, 2, seed=4)

    def compute_delta_chi2(y):
        retained_rows = fl.Model(small.with_data(y), clip=CLIP, **options).ladder
        assert len(retained_rows.y) < len(y)
        null_model = fl.Model(retained_rows, **options)
        return [
            compute_objective(add_step(null_model, x)) - compute_objective(null_model) for x in GRID
        ]

    np.testing.assert_allclose(result.table["delta_chi2"], compute_delta_chi2(small.y), atol=1e-4)
    for x, row in result.table.iterrows():
        alternative = add_step(model, x)
        point, covariance = alternative.laplace
        index, h0_index = alternative.names.index("step"), alternative.names.index("5logH0")
        expected = point[index], covariance[index, index] ** 0.5, 10 ** (point[h0_index] / 5)
        np.testing.assert_allclose(row[["amplitude", "sd", "H0"]], expected, rtol=1e-3)
    source = fl.Model(small, **{"robust": "cepheids"} | options).fit(seed=4)
    mocks = source.simulate(2, seed=4, noise="residuals")
    expected = [max(compute_delta_chi2(y)) for y in mocks]
    np.testing.assert_allclose(result.largest_chi2, expected, atol=1e-4)
    assert result.provenance["options"]["clip"] == CLIP


def test_hierarchical_scan_matches_direct_fits(small):
    model = fl.Model(small, selection="hierarchical")
    result = fl.scan(model, step, GRID, 20, seed=4)
    alternatives = [add_step(model, x) for x in GRID]

    def compute_delta_chi2(y):
        objectives = [compute_hierarchical_objective(member, y) for member in alternatives]
        return np.subtract(objectives, compute_hierarchical_objective(model, y))

    np.testing.assert_allclose(result.table["delta_chi2"], compute_delta_chi2(small.y), atol=1e-6)
    for alternative, (_, row) in zip(alternatives, result.table.iterrows(), strict=True):
        fit = alternative.fit()
        amplitude = fit.estimate("step")
        expected = amplitude.mean, amplitude.sd, 10 ** (fit.estimate("5logH0").mean / 5)
        np.testing.assert_allclose(row[["amplitude", "sd", "H0"]], expected, rtol=1e-3)
    (mock,) = model.fit(seed=4).simulate(1, seed=4, start=19)
    assert result.largest_chi2[19] == pytest.approx(compute_delta_chi2(mock).max(), abs=1e-6)


@pytest.mark.parametrize(
    "options",
    [{"robust": True}, {"clip": CLIP}, {"robust": True, "selection": "hierarchical"}],
    ids=str,
)
def test_scan_of_one_column_equals_null_test(small, options):
    model = fl.Model(small, **options)
    result = fl.scan(model, step, [20.0], 5)
    test = fl.null_test(add_step(model, 20.0), 5, against=model)
    assert result.observed_chi2 == pytest.approx(test.observed_chi2, abs=1e-4)
    np.testing.assert_allclose(result.largest_chi2, test.delta_chi2, atol=1e-4)


@pytest.mark.parametrize("source_rows", ["all", "retained"])
def test_clipped_recovery_matches_direct_fits(small, source_rows):
    model = fl.Model(small, clip=CLIP)
    source_model = fl.Model(small) if source_rows == "all" else model
    source = fl.Mocks(source_model, inject=fl.Injection(outliers=0.05))
    table = fl.recovery_test(model, source, 3, seed=2).table
    for y, (_, row) in zip(source.draw(3, seed=2), table.iterrows(), strict=True):
        direct = fl.Model(source_model.ladder.with_data(y), clip=CLIP)
        assert len(direct.ladder.y) < len(y)
        h0 = direct.fit().h0
        np.testing.assert_allclose(row[["q16", "q50", "q84"]], [h0.q16, h0.q50, h0.q84])


def test_recovery_rejects_source_with_other_rows(small):
    source = fl.Mocks(fl.Model(small.select(max_period=20)))
    with pytest.raises(fl.InputError, match=r"same ladder.*before clipping"):
        fl.recovery_test(fl.Model(small, clip=CLIP), source)
