"""Seeded property tests: transformations that leave a fit unchanged, and table round trips."""

import csv

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastladder as fl
from fastladder.tables.columns import Columns
from fastladder.tables.reader import read_table, write_table

OPTIONS = st.sampled_from(
    [{}, {"robust": True}, {"student": 5, "selection": "host"}, {"distance_prior": "volume"}]
)


@pytest.fixture(scope="module")
def tables(small):
    rows = small.rows.assign(
        error=np.sqrt(small.covariance.variances), magnitude=small.y, modulus=small.y
    )
    return [rows[rows["kind"] == kind] for kind in ("cepheid", "supernova", "anchor")]


def fit_mode(tables, options, intercept=0.7):
    model = fl.Model(fl.Ladder.from_tables(*tables, (intercept, 0.002)), **options)
    point = model.laplace.point
    return pytest.approx(
        (point[model.names.index("5logH0")], model.log_likelihood(point)), abs=1e-4
    )


@given(seed=st.integers(0, 999), options=OPTIONS)
def test_fit_is_invariant_to_row_order(tables, seed, options):
    assert fit_mode(
        [table.sample(frac=1, random_state=seed) for table in tables], options
    ).expected == fit_mode(tables, options)


@given(
    names=st.lists(
        st.text("abxyz019é+.", min_size=1, max_size=6), min_size=6, max_size=6, unique=True
    ),
    options=OPTIONS,
)
def test_fit_is_invariant_to_host_names(tables, names, options):
    renaming = {f"sim0{k}": name for k, name in enumerate(names, 1)}
    assert fit_mode(
        [table.replace({"host": renaming}) for table in tables], options
    ).expected == fit_mode(tables, options)


@given(stars=st.floats(-3, 3), supernovae=st.floats(-3, 3), options=OPTIONS)
def test_fit_is_invariant_to_magnitude_offsets(tables, stars, supernovae, options):
    shifted = [
        table.assign(magnitude=table["magnitude"] + offset)
        for table, offset in zip(tables, (stars, supernovae, 0), strict=True)
    ]
    assert fit_mode(shifted, options, 0.7 - supernovae / 5).expected == fit_mode(tables, options)


NAMES = st.text("ab1 ,;|\"'=+-@é#", min_size=1, max_size=8).map(str.strip).filter(bool)
ROWS = st.lists(
    st.tuples(st.floats(allow_nan=False, allow_infinity=False), NAMES), min_size=1, max_size=6
)


@given(
    rows=ROWS,
    separator=st.sampled_from(",;\t|"),
    ending=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
)
def test_table_round_trip_keeps_every_cell(tmp_path_factory, rows, separator, ending, quoting):
    path = tmp_path_factory.mktemp("table") / "table.csv"
    write_table(pd.DataFrame(rows, columns=["Value", "Name"]), path)
    with path.open(encoding="utf-8", newline="") as file:
        cells = list(csv.reader(file))
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=separator, lineterminator=ending, quoting=quoting).writerows(
            [["Title"], [], *cells]
        )
    table = Columns("test", read_table(path, ("value", "name")))
    assert list(zip(table.read_numbers("value"), table.read_text("name"), strict=True)) == rows
