"""The ladders of Riess et al. (2011, 2016), as compiled by Cardona, Kunz & Pettorino (2017)."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from fastladder.datasets.catalogue import get_public_files, make_dataset_source
from fastladder.errors import InputError
from fastladder.galaxies import MILKY_WAY
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.schema import MagnitudeSystem
from fastladder.options.priors import Normal

_CEPHEID_COLUMNS = "host name period colour H error metallicity"
_PARALLAX_COLUMNS = "name log_period absolute absolute_error lutz_kelker"
_SOLAR_METALLICITY = 8.9  # 12 + log10(O/H), taken for the Milky Way


def _make_anchor(host: str, name: str, megaparsecs: float, error: float) -> dict[str, str | float]:
    modulus = 5 * math.log10(megaparsecs) + 25
    sigma = 5 / math.log(10) * error / megaparsecs
    return {"host": host, "name": name, "modulus": modulus, "error": sigma}


_LMC_ANCHOR = _make_anchor("lmc", "lmc", 0.04997, 0.00113)  # Pietrzynski et al. 2013
_R11_ANCHORS = [
    _make_anchor("n4258", "n4258_h13", 7.60, 0.23),  # Humphreys et al. 2013
    _make_anchor("n4258", "n4258_p15", 7.08, 0.86),  # Polshaw et al. 2015
    _LMC_ANCHOR,
]
_R16_ANCHORS: list[dict[str, str | float]] = [
    _make_anchor("n4258", "n4258_r16", 7.54, 0.1972),
    _LMC_ANCHOR,
    {"host": "m31", "name": "m31", "modulus": 24.36, "error": 0.08},
]


def _read_table(path: Path, columns: str) -> pd.DataFrame:
    names = columns.split()
    return pd.read_csv(path, sep=r"\s+", comment="#", names=names, dtype={"name": str})


def _build_milky_way_table(
    stars: pd.DataFrame, absolute: pd.Series, error: pd.Series
) -> pd.DataFrame:
    table = stars.filter(["name", "colour"]).assign(
        host=MILKY_WAY,
        period=10 ** stars["log_period"],
        magnitude=absolute + stars["lutz_kelker"],
        error=error,
        metallicity=_SOLAR_METALLICITY,
    )
    return table[table["name"] != "11767"]  # Polaris


def _assemble_ladder(
    galaxies: list[pd.DataFrame],
    milky_way: pd.DataFrame,
    supernova_path: Path,
    anchors: list[dict[str, str | float]],
    intercept: tuple[float, float],
    reddening: float,
    zero_point_error: float,
) -> Ladder:
    if not 0 <= reddening <= 3:
        raise InputError(f"reddening is a ratio near 0.4; {reddening} is outside 0 to 3.")
    stars = pd.concat(galaxies)
    stars["magnitude"] = stars["H"] - reddening * stars["colour"]
    calibrators = _read_table(supernova_path, "host magnitude error")
    calibrators["magnitude"] -= 5 * intercept[0]  # the files hold m + 5 a
    cepheids = pd.concat([stars, milky_way], ignore_index=True)
    labels = cepheids.filter(["colour", "rejected"])
    labels["reddening"] = np.where(labels["colour"].isna(), np.nan, reddening)
    ladder = Ladder.from_tables(
        cepheids.drop(columns=labels.columns, errors="ignore"),
        calibrators,
        pd.DataFrame(anchors),
        intercept,
        zero_point_error=zero_point_error,
    )
    rows = ladder.rows.join(labels)  # the stars come first, in order
    if "rejected" in rows:
        rows["rejected"] = rows["rejected"].eq(True)
    return replace(ladder, rows=rows)


def _mark_rejected(stars: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Return ``stars`` with a column ``rejected``: True unless R11's table has it unflagged.

    That table omits short periods.
    """
    columns = {"usecols": [0, 3, 12], "names": ["host", "name", "flag"]}
    table = pd.read_csv(path, sep="\t", skiprows=3, dtype=str, header=None, **columns)
    table = table.apply(lambda column: column.str.strip())
    fitted_stars = pd.MultiIndex.from_frame(table.loc[table["flag"] != "rej", ["host", "name"]])
    return stars.assign(
        rejected=~pd.MultiIndex.from_frame(stars[["host", "name"]]).isin(fitted_stars)
    )


def load_r11(reddening: float = 0.410, zero_point_error: float = 0.04) -> Ladder:
    """Return the ladder of Riess et al. (2011). ``zero_point_error`` is in magnitudes."""
    files = get_public_files("r11")
    paths = {role: file.fetch() for role, file in files.items()}
    lmc = _read_table(paths["lmc"], "name period H error V I")
    milky_way = _read_table(paths["milky_way"], _PARALLAX_COLUMNS)
    ladder = _assemble_ladder(
        [
            _mark_rejected(_read_table(paths["hosts"], _CEPHEID_COLUMNS), paths["rejections"]),
            lmc.assign(host="lmc", colour=lmc["V"] - lmc["I"], metallicity=8.5),
        ],
        _build_milky_way_table(milky_way, milky_way["absolute"], milky_way["absolute_error"]),
        paths["supernovae"],
        _R11_ANCHORS,
        (0.697, 0.00201),
        reddening,
        zero_point_error,
    )
    source = make_dataset_source(
        "r11", files, reddening=reddening, zero_point_error=zero_point_error
    )
    return replace(
        ladder,
        magnitude_system=MagnitudeSystem.V,
        priors={"Z_W": Normal(0.0, 0.02)},
        scatter="free",
        source=source,
    )


def load_r16(reddening: float = 0.39, zero_point_error: float = 0.03) -> Ladder:
    """Return the ladder of Riess et al. (2016). ``zero_point_error`` is in magnitudes."""
    files = get_public_files("r16")
    paths = {role: file.fetch() for role, file in files.items()}
    milky_way = _read_table(
        paths["milky_way"], f"{_PARALLAX_COLUMNS} parallax parallax_error colour H error"
    )
    modulus = 10 - 5 * np.log10(milky_way["parallax"])
    ladder = _assemble_ladder(
        [
            _read_table(paths["hosts"], _CEPHEID_COLUMNS),
            _read_table(paths["m31"], _CEPHEID_COLUMNS).assign(
                name=""
            ),  # the file has a placeholder
            _read_table(paths["lmc"], "name period colour H error").assign(
                host="lmc", metallicity=8.65
            ),
        ],
        _build_milky_way_table(
            milky_way,
            milky_way["H"] - reddening * milky_way["colour"] - modulus,
            milky_way["error"],
        ),
        paths["supernovae"],
        _R16_ANCHORS,
        (0.71273, 0.00176),
        reddening,
        zero_point_error,
    )
    source = make_dataset_source(
        "r16", files, reddening=reddening, zero_point_error=zero_point_error
    )
    return replace(ladder, priors={"Z_W": Normal(0.0, 0.25)}, source=source)
