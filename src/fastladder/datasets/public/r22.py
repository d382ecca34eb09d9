"""The SH0ES 2022 release: its matrices, labelled and with the subtracted offsets restored."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fastladder.datasets.catalogue import get_public_files, make_dataset_source
from fastladder.datasets.public import pantheon_plus
from fastladder.errors import InputError, require_choice
from fastladder.files import compute_sha256
from fastladder.galaxies import MILKY_WAY, normalise_host_name
from fastladder.ladder.components.parallax_fit import compute_parallax_colours
from fastladder.ladder.components.reddening import apply_reddening_ratio
from fastladder.ladder.data import schema
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.parallaxes import record_summary_data
from fastladder.ladder.data.schema import (
    Kind,
    Parameter,
    Role,
    get_kind_mask,
    make_distance_parameter,
)
from fastladder.linalg.structure import as_covariance
from fastladder.tables.matrices import read_covariance, read_fits_array
from fastladder.tables.supernova_columns import MAX_MEDIAN_VARIANCE
from fastladder.validation import Floats

_USER_COVARIANCE_WARNING = "The covariance was supplied in place of the release's own file."

_REDDENING_RATIO = 0.386
_HOST_COUNT = 37
_CEPHEID_COUNT = 3130
_CALIBRATOR_COUNT = 77
_SURVEY_SUFFIX_PATTERN = r"_\d+$"  # the suffix of a light curve's name
_PARALLAX_OUTLIERS = ("S-VULg", "SV-VULg")  # as in Riess et al. (2021)
# The Cepheids with parallaxes from HST's spatial scans, in Riess et al. 2018, ApJ 855, 136.
_HST_PARALLAX_STARS = ("S-VULg", "SS-CMA", "VX-PER", "VY-CAR", "WZ-SGR", "X-PUP", "XY-CAR")
_TRAILING_PARAMETERS = (
    make_distance_parameter("n4258"),
    schema.CEPHEID_MAGNITUDE,
    make_distance_parameter("lmc"),
    make_distance_parameter("m31"),
    schema.SLOPE,
    schema.SUPERNOVA_MAGNITUDE,
    schema.METALLICITY,
    Parameter("dummy", Role.USER),
    schema.ZERO_POINT,
    schema.H0,
)
# The release fits differences from these values.
_PARAMETER_OFFSETS = {
    make_distance_parameter("n4258"): 29.398,
    make_distance_parameter("lmc"): 18.477,
    schema.SLOPE: -3.285,
}
_LOCAL_GROUP_SIZES = {"lmc_ground": 270, "smc": 143, "lmc_hst": 69}  # the last Cepheids, in order
_EXTERNAL_ROWS = [
    ("anchor", MILKY_WAY, "mw_hst"),
    ("anchor", MILKY_WAY, "mw_gaia"),
    ("constraint", MILKY_WAY, "mw_metallicity"),
    ("constraint", "", "dummy"),
    ("constraint", "", "zero_point"),
    ("constraint", "", "slope"),
    ("anchor", "n4258", "n4258"),
    ("anchor", "lmc", "lmc"),
]


def _normalise_host_name(name: str) -> str:
    """Return the canonical name, without the A that the label files add to N0105 and N0976."""
    return normalise_host_name(name).removesuffix(
        "a"
    )  # the label files spell N0105 and N0976 with an A


def _read_row_labels(stars_path: Path, labels_path: Path) -> pd.DataFrame:
    body = stars_path.read_text().partition("\\startdata")[2].partition("\\enddata")[0]
    fields = [line.split("&") for line in body.strip().splitlines()]
    stars = pd.DataFrame(
        [("cepheid", _normalise_host_name(cells[0]), cells[3].strip()) for cells in fields],
        columns=["kind", "host", "name"],
    )
    local_groups = np.repeat(list(_LOCAL_GROUP_SIZES), list(_LOCAL_GROUP_SIZES.values()))
    stars["group"] = [*stars["host"][: -len(local_groups)], *local_groups]
    for name, index in {"colour": 5, "colour_error": 6, "ra": 1, "dec": 2}.items():
        stars[name] = [float(cells[index]) for cells in fields]
    stars["dec"] = stars["dec"].mask(stars["group"] == "lmc_hst")  # wrong sign in the table
    labels = pd.read_csv(labels_path, sep="\t")["Source"].tolist()[_CEPHEID_COUNT:]
    calibrators = [label.split("_", 1) for label in labels[:_CALIBRATOR_COUNT]]
    others = [
        *(("supernova", _normalise_host_name(host), name) for host, name in calibrators),
        *_EXTERNAL_ROWS,
        *(("supernova", "", name) for name in labels[_CALIBRATOR_COUNT:-6]),
    ]
    return pd.concat([stars, pd.DataFrame(others, columns=stars.columns[:3])], ignore_index=True)


def _read_milky_way_stars(path: Path) -> pd.DataFrame:
    names = {
        "Cepheid": "name",
        "logP": "log_period",
        "m_W": "magnitude",
        "sig_m_W": "error",
        "[Fe/H]": "iron",
        "pi_EDR3": "parallax",
        "sig_pi_EDR3": "parallax_error",
    }
    stars = pd.read_csv(path, na_values="\N{MIDLINE HORIZONTAL ELLIPSIS}")
    return stars[list(names)].rename(columns=names).assign(colour=stars["V"] - stars["I"])


def _add_milky_way_stars(ladder: Ladder, stars: pd.DataFrame) -> Ladder:
    """Return ``ladder`` with Gaia parallaxes, and the mean colour on each parallax anchor row."""
    usable = stars[~stars["name"].isin(_PARALLAX_OUTLIERS)].dropna()
    ladder = replace(ladder, parallaxes=usable.reset_index(drop=True))
    colours = {
        "mw_hst": stars["colour"][stars["name"].isin(_HST_PARALLAX_STARS)].mean(),
        "mw_gaia": compute_parallax_colours(ladder)[schema.CEPHEID_MAGNITUDE.name],
    }
    rows = record_summary_data(ladder.rows, ladder.y)
    colour = rows["colour"].fillna(rows["name"].map(colours))
    reddening = np.where(colour.notna(), _REDDENING_RATIO, np.nan)
    return replace(ladder, rows=rows.assign(colour=colour, reddening=reddening))


def load_r22(
    covariance: Any = None, reddening: float | None = None, flow: str | None = None
) -> Ladder:
    """Return R22's ladder. ``covariance``, ``reddening`` and ``flow`` are as in ``load``."""
    require_choice("flow", flow, (None, "pantheon_plus"))
    ladder = _read_release_ladder(covariance)
    release = pantheon_plus.read_release()
    if flow:
        ladder = pantheon_plus.replace_supernovae(ladder, release)
    ladder = pantheon_plus.add_redshifts(ladder, release)
    if reddening is not None:
        ladder = apply_reddening_ratio(ladder, reddening)
    options = {"reddening": reddening, "flow": flow}
    supplied_options = {name: value for name, value in options.items() if value is not None}
    return replace(ladder, source=replace(ladder.source, options=supplied_options))


def _read_release_ladder(covariance: Any) -> Ladder:
    files = get_public_files("r22")
    release_covariance = files["covariance"] if covariance is None else files.pop("covariance")
    paths = {role: file.fetch() for role, file in files.items()}
    y: Floats = read_fits_array(paths["y"])
    design = read_fits_array(paths["design"]).T
    rows = _read_row_labels(paths["stars"], paths["labels"])
    light_curves = rows["name"][get_kind_mask(rows, Kind.SUPERNOVA)]
    rows["supernova"] = light_curves.str.replace(_SURVEY_SUFFIX_PATTERN, "", regex=True)
    hosts = rows["host"].to_numpy()[design[:, :_HOST_COUNT].argmax(axis=0)]
    parameters = (*map(make_distance_parameter, hosts), *_TRAILING_PARAMETERS)
    y = y + design @ np.array([_PARAMETER_OFFSETS.get(parameter, 0.0) for parameter in parameters])
    rows["period"] = pd.Series(10 ** (1 + design[:_CEPHEID_COUNT, parameters.index(schema.SLOPE)]))
    rows["metallicity"] = pd.Series(design[:_CEPHEID_COUNT, parameters.index(schema.METALLICITY)])

    source = make_dataset_source("r22", files)
    covariance = paths.get("covariance", covariance)
    digest = None
    if isinstance(covariance, str | os.PathLike):
        path = Path(covariance)
        noise = read_covariance(path, len(y))
        digest = compute_sha256(path)
        source = replace(source, files={**source.files, path.name: digest})
    else:
        noise = as_covariance(covariance, len(y))
    if (median_variance := np.median(noise.variances)) > MAX_MEDIAN_VARIANCE:
        raise InputError(
            f"The covariance gives R22's rows a typical error of {median_variance**0.5:.3g} "
            "mag, far above their own. If it is the inverse, invert it."
        )
    if digest != release_covariance.sha256:
        source = replace(source, caution=_USER_COVARIANCE_WARNING)
    ladder = Ladder(y, sparse.csr_array(design), noise, parameters, rows, source=source)
    ladder = ladder.subset((rows["name"] != "dummy").to_numpy())
    return _add_milky_way_stars(ladder, _read_milky_way_stars(paths["parallaxes"]))
