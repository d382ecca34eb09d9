"""The figures of a cosmographic analysis."""

import numpy as np
import pytest

import fastladder as fl


def test_figures_show_the_analysis(curve, simulated):
    analysis = fl.cosmography.analyse(curve, simulated.lenses, simulated.bao, mocks=0)
    figures = fl.plots.cosmography_figures(analysis)
    assert all(figure.get_suptitle() == "Simulated data" for figure in figures.values())
    points = [bar.lines[0].get_xydata()[0] for bar in figures["distances"].axes[0].containers]
    expected = 10 ** analysis.agreements["time_delay"].table[["predicted", "measured"]]
    assert points == [pytest.approx(row) for row in expected.to_numpy()]
    for name, panel, kind, column in (
        ("redshifts", 1, "lens", "measured"),
        ("sound_horizon", 0, "bao", "sound_horizon"),
    ):
        drawn = figures[name].axes[panel].containers[0].lines[0].get_ydata()
        assert list(drawn) == pytest.approx(analysis.agreements[kind].table[column].tolist())
    inner = figures["lcdm"].axes[0].collections[0].get_paths()[1].vertices
    errors = np.array([curve.lcdm.omega_m_error, curve.lcdm.h0_error])
    assert np.ptp(inner, axis=0) / 2 == pytest.approx(1.51 * errors, rel=0.05)  # 68% in a plane
