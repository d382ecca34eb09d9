"""A Cepheid colour that is listed as used is applied. The stars are simulated."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastladder as fl

PERIODS = np.tile([8.0, 15.0, 30.0, 60.0], 2)
COLOURS = np.linspace(0.8, 1.3, 8)
WESENHEIT = np.repeat([23.5, 26.6], 4) - 3.3 * (np.log10(PERIODS) - 1)
STARS = pd.DataFrame({"host": np.repeat(["N4258", "N1309"], 4), "period": PERIODS, "error": 0.1})


def load_ladder(directory, tables, settings=""):
    """Load a ladder of Cepheid ``tables``, in each of which the last column is the magnitude."""
    entries = []
    for index, table in enumerate(tables):
        table.to_csv(directory / f"{index}.csv", index=False)
        columns = f'{{ magnitude = "{table.columns[-1]}" }}'
        entries.append(f'{{ file = "{index}.csv", columns = {columns} }}')
    (directory / "sn.csv").write_text("host,magnitude,error\nN1309,13.25,0.12\n")
    (directory / "anchors.csv").write_text("host,modulus,error\nN4258,29.4,0.03\n")
    (directory / "ladder.toml").write_text(
        f'cepheids = [{", ".join(entries)}]\nsupernovae = "sn.csv"\nanchors = "anchors.csv"\n'
        f"intercept = [0.714, 0.002]\n{settings}"
    )
    return fl.load(directory)


@pytest.mark.parametrize("band", ["I", "F814W", "Kmag"])
def test_band_with_colour_requires_reddening(tmp_path, band):
    stars = STARS.assign(**{"V-I": COLOURS, band: WESENHEIT + 1.19 * COLOURS})
    with pytest.raises(fl.InputError, match="no reddening is set"):
        load_ladder(tmp_path, [stars])
    assert_allclose(load_ladder(tmp_path, [stars], "reddening = 1.19").y[:8], WESENHEIT)


def test_unapplied_colour_is_listed_as_ignored(tmp_path):
    ladder = load_ladder(tmp_path, [STARS.assign(**{"V-I": COLOURS, "mWH": WESENHEIT})])
    assert ladder.source.history["columns"][0]["passed_over"] == ["V-I"]
    assert_allclose(ladder.y[:8], WESENHEIT)


def test_reddening_applies_only_to_file_with_colour(tmp_path):
    anchors = STARS.assign(mWH=WESENHEIT)[:4]
    hosts = STARS.assign(**{"V-I": COLOURS, "H": WESENHEIT + 0.4 * COLOURS})[4:]
    assert_allclose(load_ladder(tmp_path, [anchors, hosts], "reddening = 0.4").y[:8], WESENHEIT)
    with pytest.raises(fl.InputError, match=r"to apply reddening = 0\.4"):
        load_ladder(tmp_path, [anchors.rename(columns={"mWH": "H"}), hosts], "reddening = 0.4")
    with pytest.raises(fl.InputError, match="has no effect"):
        load_ladder(tmp_path, [STARS.assign(mWH=WESENHEIT)], "reddening = 0.4")
