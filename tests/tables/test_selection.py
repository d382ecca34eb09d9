"""A cut takes exactly the rows that it names."""

import numpy as np
import pytest

import fastladder as fl

TABLE = """CID,band,mag,code,source_id,host,mu_host
7003,R,14.5,1,5853498713190525696,NGC 4258,29.4
7010,r,,2,5853498713190525697,N4258,29.4
7030,V,16.5,3,5853498713190525698,M101,29.1
7041,i,--,4,5853498713190525699,LMC,18.5
"""


@pytest.fixture
def read_rows(tmp_path):
    (tmp_path / "table.csv").write_text(TABLE)
    return lambda **cuts: list(fl.read_table(tmp_path / "table.csv", **cuts).index - 2)


@pytest.mark.parametrize(
    ("criteria", "expected"),
    [
        ({"CID": [7003, 7030]}, [0, 2]),
        ({"CID": [7030, 7003]}, [0, 2]),
        ({"CID": np.array([7003, 7030])}, [0, 2]),
        ({"CID": [7003.0, 7030.0]}, [0, 1, 2]),
        ({"CID": (7030, None)}, [2, 3]),
        ({"code": ["1", "3"]}, [0, 2]),
        ({"code": [0, 3]}, [0, 1, 2]),
        ({"source_id": 5853498713190525697}, [1]),
        ({"band": "r"}, [1]),
        ({"band": ["R", "V"]}, [0, 2]),
        ({"host": "N4258"}, [0, 1]),
        ({"mag": [5, 30]}, [0, 2]),
        ({"mu_host": [20, 30]}, [0, 1, 2]),
        ({"mag": ""}, [1, 3]),
    ],
)
def test_keep_and_drop_are_complementary(read_rows, criteria, expected):
    assert read_rows(keep=criteria) == expected
    assert read_rows(drop=criteria) == sorted({0, 1, 2, 3} - {*expected})


@pytest.mark.parametrize(
    ("criteria", "message"),
    [
        ({"mag": [30, 5]}, "low <= high"),
        ({"code": [1, 3]}, "ambiguous"),
        ({"CID": [7003, 7999]}, "7999"),
        ({"band": "I"}, "'I'"),
        ({"band": [1.0, 2.0]}, "row 2, column 'band': 'R' is not a number"),
    ],
)
def test_invalid_cut_raises(read_rows, criteria, message):
    with pytest.raises(fl.InputError, match=message):
        read_rows(drop=criteria)


def test_ladder_cut_distinguishes_identifiers_and_letter_case(small):
    hosts = list(small.rows["host"][small.rows["kind"] == "supernova"].unique())[:4]
    ladder = small.with_covariates(
        {"host": hosts, "survey": [4, 5, 10, 15], "band": ["r", "R", "V", "V"]}, "host"
    )
    for criteria, expected in (({"survey": [4, 10]}, {0, 2}), ({"band": "r"}, {0})):
        remaining_hosts = set(ladder.select(drop=criteria).rows["host"])
        assert {k for k, host in enumerate(hosts) if host not in remaining_hosts} == expected
