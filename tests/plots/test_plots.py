"""Figures: their content, and the errors that they raise for unsuitable input."""

import io

import numpy as np
import pytest

import fastladder as fl


def test_period_luminosity_shows_every_star_once(small):
    fit = fl.Model(small, robust=True).fit(1000)
    figure = fl.plots.period_luminosity(fit)
    periods = np.concatenate([points.get_offsets()[:, 0] for points in figure.axes[0].collections])
    assert sorted(periods) == sorted(small.rows["period"].dropna())
    assert figure.get_suptitle() == "Simulated data"


def test_whisker_escapes_mathtext_in_labels(small):
    fits = {r"$\oops_$": fl.Model(small).fit(), "shared": fl.Model(small, selection="shared").fit()}
    figure = fl.plots.whisker(fits)
    figure.savefig(io.BytesIO())
    assert list(figure.axes[0].lines[0].get_xdata()) == [fit.h0.q50 for fit in fits.values()]


def test_whisker_rejects_input_other_than_labelled_fits(small):
    model = fl.Model(small)
    for results in [model.fit()], {}, {"model": model}:
        with pytest.raises(fl.InputError, match=r"fits by label|not a Model"):
            fl.plots.whisker(results)


def test_corner_accepts_single_name(small):
    (panel,) = fl.plots.corner(fl.Model(small).fit(), "H0").axes
    assert "H_0" in panel.get_xlabel()


def test_host_panels_have_weight_legend_only_if_robust(small):
    (legend,) = fl.plots.period_luminosity(fl.Model(small, robust=True).fit(1000), True).legends
    assert legend.get_texts()[0].get_text() == "weight 1"
    assert not fl.plots.period_luminosity(fl.Model(small).fit(), True).legends


@pytest.fixture(scope="module")
def candle_fit():
    return fl.type2.Model(fl.type2.simulate(20, 5)).fit(1000)


@pytest.mark.parametrize(
    "name",
    [
        "check_figures",
        "fit_figures",
        "host_distances",
        "null_distribution",
        "period_luminosity",
        "predictive_chi2",
        "rungs",
        "selection_amplitude",
        "selection_terms",
        "weight_histogram",
    ],
)
def test_ladder_figure_rejects_other_model_family(name, candle_fit):
    with pytest.raises(fl.InputError, match="not a CandleFit"):
        getattr(fl.plots, name)(candle_fit)


def test_figures_select_parameters_by_role(small):
    """Every parameter is renamed, and a user-defined column has a former distance's name."""
    parameters = [
        parameter._replace(name=f"p{index}") for index, parameter in enumerate(small.parameters)
    ]
    renamed = fl.Ladder.from_matrices(
        small.y, small.design, small.covariance, parameters, small.rows
    )
    curvature = np.log10(small.rows["period"].fillna(1.0)) ** 2
    fits = [
        fl.Model(small, selection="host", columns={"curve": curvature}).fit(),
        fl.Model(renamed, selection="host", columns={"mu_sim01": curvature}).fit(),
    ]
    for plot in (fl.plots.period_luminosity, fl.plots.rungs, fl.plots.selection_terms):
        for first, second in zip(*(plot(fit).axes for fit in fits), strict=True):
            np.testing.assert_allclose(*(a.lines[0].get_xydata() for a in (first, second)), 1e-6)
    labels = fl.plots.selection_terms(fits[1]).axes[0].get_xticklabels()
    assert {"sim01", "NGC 4258"} < {label.get_text() for label in labels}


def test_fit_figures_omit_rungs_without_hubble_flow(small):
    figures = fl.plots.fit_figures(fl.Model(small.subset(~small.flow_mask)).fit(1000))
    assert list(figures) == ["period_luminosity", "host_distances", "corner"]


def test_fit_figures_of_unlabelled_matrices_are_corner_only(small):
    fit = fl.Model(fl.Ladder.from_matrices(small.y, small.design, small.covariance)).fit()
    assert list(fl.plots.fit_figures(fit)) == ["corner"]
    with pytest.raises(fl.InputError, match="needs robust rows"):
        fl.plots.weight_histogram(fit)
