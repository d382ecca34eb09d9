"""A p-value at its floor is printed as a bound."""

import numpy as np
import pytest

import fastladder as fl
from fastladder.inference.p_values import format_p_value


@pytest.mark.parametrize(
    ("p_value", "options", "expected"),
    [
        (1 / 1001, {"mock_count": 1000, "error": 0.001}, "p < 0.001"),
        (2 / 1001, {"mock_count": 1000, "error": 0.001}, "p = 0.002 ± 0.001"),
        (2 / 1001, {"mock_count": 1000, "tail_count": 2}, "p < 0.002"),
        (0.0, {"mock_count": 3000}, "p < 0.00034"),
        (1.0, {"mock_count": 1, "tail_count": 2}, "p = 1"),
        (1e-20, {}, "p = 1e-20"),
        (0.0, {}, "p < 1e-300"),
    ],
)
def test_format_p_value(p_value, options, expected):
    assert format_p_value(p_value, **options) == expected


def test_results_and_figures_print_bounds(small):
    def make_step_column(rows, x=25.0):
        return rows["period"] > x

    null_model = fl.Model(small.with_data(small.y + 0.5 * make_step_column(small.rows)))
    model = null_model.variant(columns={"step": make_step_column})
    test = fl.null_test(model, 99, against=null_model)
    assert "p < 0.02; delta chi2" in repr(test)
    assert "p < 0.01; 99 mocks" in repr(test)
    legend = fl.plots.null_gains(test).axes[0].get_legend()
    assert "data, $p < 0.01$" in [text.get_text() for text in legend.get_texts()]
    scan = fl.scan(null_model, make_step_column, np.array([15.0, 25.0]), mocks=99)
    assert f"local p = {scan.local_p_value:.3g}, global p < 0.01" in repr(scan)
