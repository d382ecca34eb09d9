"""Invalid matrices, tables and options raise an error that names the cause."""

import numpy as np
import pandas as pd
import pytest

import fastladder as fl


def fit_matrices(**changes):
    arguments = {
        "y": np.arange(4.0),
        "design": np.vander(np.arange(4.0), 2),
        "covariance": np.eye(4),
    }
    return fl.Model(fl.Ladder.from_matrices(**arguments | changes)).fit()


def set_entries(matrix, value, *indices):
    for index in indices:
        matrix[index] = value
    return matrix


def build_table_ladder(**changes):
    stars = pd.DataFrame(
        {
            "host": ["n1", "n1", "lmc", "lmc"],
            "period": [10, 30, 5, 20],
            "magnitude": [25, 23.5, 13.5, 11.6],
            "error": 0.1,
        }
    )
    arguments = {
        "cepheids": stars,
        "supernovae": pd.DataFrame({"host": ["NGC 1"], "magnitude": 11.7, "error": 0.1}),
        "anchors": pd.DataFrame({"host": ["LMC"], "modulus": 18.5, "error": 0.03}),
        "intercept": (0.71, 0.002),
    }
    for name, change in changes.items():
        arguments[name] = arguments[name].assign(**change) if isinstance(change, dict) else change
    return fl.Ladder.from_tables(**arguments)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"covariance": set_entries(np.eye(4), 0.2, (0, 2))}, r"not symmetric: entry \(0, 2\)"),
        (
            {"covariance": set_entries(np.eye(4), 1.5, (0, 2), (2, 0))},
            "not positive definite: row 2",
        ),
        (
            {"covariance": set_entries(np.eye(4), 1.0, (0, 2), (2, 0))},
            "not positive definite: row 2",
        ),
        ({"covariance": set_entries(np.eye(4), np.nan, (1, 3))}, "not finite at row 1, column 3"),
        ({"covariance": [1, 1, 0, 1]}, "row 2, and must be positive"),
        ({"covariance": np.eye(3)}, r"shape \(4, 4\)"),
        ({"y": [0, np.nan, 1, 2]}, "y is not finite at row 1"),
        ({"y": np.ma.masked_equal([0, 1, 2, 3], 2)}, "masked value at row 2"),
        ({"y": list("abcd")}, "y must be an array of numbers"),
        ({"design": set_entries(np.ones((4, 2)), np.inf, (2, 1))}, "not finite at row 2, column 1"),
        ({"design": np.ones((2, 4))}, "transposed"),
        ({"design": np.ones((4, 2))}, "cannot fix 5logH0, q0"),
        ({"design": set_entries(np.ones((4, 2)), 0, np.s_[:, 0])}, "q0: no row depends on it"),
        ({"names": ["a", "a"]}, "different names"),
        ({"rows": {"kind": ["cepheid", "star", "anchor", "anchor"]}}, "row 1, column 'kind'"),
    ],
)
def test_invalid_matrices_raise(changes, message):
    with pytest.raises(fl.InputError, match=message):
        fit_matrices(**changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cepheids": {"error": [0.1, 0.1, -0.1, 0.1]}}, "row 2, column 'error'.*positive"),
        ({"cepheids": {"magnitude": [25, np.nan, 13, 11]}}, "row 1, column 'magnitude'.*NaN"),
        ({"cepheids": {"magnitude": [25, 99.99, 13, 11]}}, "'99.99'.*missing value"),
        ({"cepheids": {"magnitude": [25, -99, 13, 11]}}, "'-99'.*missing value"),
        ({"cepheids": {"period": [1.0, 1.5, 0.7, 1.3]}}, "logarithms"),
        ({"cepheids": {"host": ["n1", None, "lmc", "lmc"]}}, "row 1, column 'host'"),
        ({"cepheids": {"metalicity": 0.0}}, "rename the column"),
        ({"cepheids": {"metallicity": 0.1}}, "cannot fix"),
        ({"supernovae": {"host": "n11"}}, "has no distance.*is it n1"),
        ({"supernovae": pd.DataFrame({"host": ["n1"], "error": 0.1})}, "one column 'magnitude'"),
        ({"anchors": None}, "no anchor"),
        ({"intercept": (0.7, 0)}, "intercept"),
    ],
)
def test_invalid_tables_raise(changes, message):
    with pytest.raises(fl.InputError, match=message):
        fl.Model(build_table_ladder(**changes))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: build_table_ladder().select(drop_hosts=["lnc"]), "Did you mean 'lmc'"),
        (lambda: fl.Model(build_table_ladder().select(anchors=[])), "no anchor"),
        (lambda: build_table_ladder().select(max_period=8), "no calibrator in a host"),
        (lambda: fl.Model(build_table_ladder(), robust="cepheid"), "Did you mean 'cepheids'"),
        (lambda: fl.Model(build_table_ladder(), selection="hosts"), "Did you mean 'host'"),
        (
            lambda: fl.Model(build_table_ladder(), priors={"b_w": fl.Normal(0, 1)}),
            "Did you mean 'b_W'",
        ),
        (lambda: fl.Model(build_table_ladder(), scatter=-1), "scatter"),
        (lambda: fl.Model(build_table_ladder(), milky_way="refit"), "no Milky Way parallaxes"),
        (lambda: fl.Model(build_table_ladder()).fit(draws=10**12), "draws must be"),
        (lambda: fl.Model(build_table_ladder()).fit(seed=-1), "seed must be"),
        (
            lambda: fl.Model(build_table_ladder()).log_posterior(np.zeros((6, 2))),
            r"shape \(6,\) or \(n, 6\)",
        ),
        (lambda: fl.load("r61"), "neither a file nor a data set"),
        (lambda: fl.load("example", reddening=0.4), "reddening cannot be set"),
    ],
)
def test_invalid_options_raise(attempt, message):
    with pytest.raises(fl.InputError, match=message):
        attempt()
