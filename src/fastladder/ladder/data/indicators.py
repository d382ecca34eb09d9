"""Host distances from any indicator (TRGB, JAGB, Miras, Cepheids), as rows and columns.

Each *series*, a method as applied by one source, has a free zero point. Its rows measure distance
plus zero point, and the row of an anchor determines that zero point. So the error of that row is
shared by the series, and the anchor's geometric error by every series that uses the anchor.
"""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fastladder.errors import InputError, format_names
from fastladder.ladder.data.schema import (
    Kind,
    Role,
    get_kind_mask,
    make_distance_parameter,
    make_zero_point_parameter,
)
from fastladder.ladder.data.system import LinearSystem, encode_one_hot
from fastladder.linalg.covariance import Covariance
from fastladder.tables.columns import Columns, normalise_column_name
from fastladder.validation import Floats

MODULUS_RANGE = (0.0, 45.0)


def read_distances(table: Any) -> pd.DataFrame:
    """Return a validated table, in which ``name`` is the series. See ``Ladder.with_distances``."""
    columns = Columns("distances", table)
    if not len(columns):
        raise InputError(f"{columns.source} has no rows.")
    methods = np.array([*map(normalise_column_name, columns.read_text("method"))])
    sources = [*map(normalise_column_name, columns.read_optional_text("source"))]
    columns.raise_if_any(methods == "", "method", "is not a name")
    hosts = columns.read_hosts()
    anchors = columns.read_hosts(column="anchor")
    names = np.array([f"{m}_{s}".rstrip("_") for m, s in zip(methods, sources, strict=True)])
    rows = pd.DataFrame(
        {
            "kind": Kind.INDICATOR.value,
            "host": hosts,
            "method": methods,
            "source": sources,
            "anchor": anchors,
            "y": columns.read_in_range("modulus", *MODULUS_RANGE),
            "error": columns.read_errors("error"),
            "name": names,
        }
    )
    duplicate_mask = rows.duplicated(["host", "name", "anchor"]).to_numpy()
    columns.raise_if_any(
        duplicate_mask, "host", "has the same method, source and anchor in an earlier row"
    )
    references = set(zip(names[hosts == anchors], hosts[hosts == anchors], strict=True))
    has_reference = np.array([pair in references for pair in zip(names, anchors, strict=True)])
    problem = "has no row of its own for this method and source, to give the error that they share"
    columns.raise_if_any(~has_reference, "anchor", problem)
    return rows


def raise_if_duplicate_distances(distances: pd.DataFrame, rows: pd.DataFrame) -> None:
    """Raise ``InputError`` if a ladder with these ``rows`` already holds any of ``distances``."""
    if duplicate_series := set(distances["name"]) & set(
        rows["name"][get_kind_mask(rows, Kind.INDICATOR)]
    ):
        raise InputError(
            f"The ladder already holds the distances of {format_names(sorted(duplicate_series))}."
        )
    method = distances["method"]
    same_stars = distances["host"].isin(rows["host"][get_kind_mask(rows, Kind.CEPHEID)])
    same_stars &= method.str.contains("ceph") & ~method.str.contains("jwst")
    if (repeated := distances[same_stars & (distances["host"] != distances["anchor"])]).size:
        raise InputError(
            "The ladder already holds the Cepheids of "
            f"{format_names(repeated['host'].unique(), 4)}, so the distances of "
            f"{format_names(repeated['method'].unique())} would count them twice. Remove those "
            "rows. Only a method whose name contains JWST counts as new photometry."
        )


def require_anchors(distances: pd.DataFrame, system: LinearSystem) -> None:
    """Raise ``InputError`` unless ``system`` has a geometric distance to each anchor used."""
    anchored = set(system.rows["host"][get_kind_mask(system.rows, Kind.ANCHOR)])
    located = {parameter.host for parameter in system.parameters if parameter.role is Role.DISTANCE}
    if unknown := set(distances["anchor"]) - (anchored & located):
        raise InputError(f"The ladder has no anchor distance for {format_names(sorted(unknown))}.")


def merge_moduli(distances: pd.DataFrame, rows: pd.DataFrame, y: Floats) -> Floats:
    """Return ``y`` with one modulus for each host that ``distances`` gives on several anchors.

    Those are one measurement on several scales. Least squares splits them into a value per host and
    an offset per anchor, using the hosts and anchors that ``rows`` still has.
    """
    y = y.copy()
    hosts = rows["host"].to_numpy()
    names = rows["name"].to_numpy()
    indicator = get_kind_mask(rows, Kind.INDICATOR)
    series, host, anchor, moduli = (
        distances[key].to_numpy() for key in ("name", "host", "anchor", "y")
    )
    for name in set(series):
        row_by_host = {hosts[k]: k for k in np.flatnonzero(indicator & (names == name))}
        retained_mask = (series == name) & [
            h in row_by_host and a in row_by_host for h, a in zip(host, anchor, strict=True)
        ]
        measured = retained_mask & (host != anchor)
        references = retained_mask & (host == anchor)
        if not measured.any():
            continue
        host_design, measured_hosts = encode_one_hot(host[measured])
        anchor_design, anchor_names = encode_one_hot(anchor[measured])
        design = np.hstack([host_design.toarray(), anchor_design.toarray()[:, 1:]])
        effects = np.linalg.lstsq(design, moduli[measured])[0]
        y[[row_by_host[galaxy] for galaxy in measured_hosts]] = effects[: len(measured_hosts)]
        offsets = dict(zip(anchor_names, np.r_[0.0, effects[len(measured_hosts) :]], strict=True))
        for galaxy, modulus in zip(anchor[references], moduli[references], strict=True):
            y[row_by_host[galaxy]] = modulus - offsets.get(galaxy, 0.0)
    return y


def select_multi_anchor_series(distances: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of the series that have several anchors, and so need ``merge_moduli``."""
    names = distances["name"].tolist()
    pairs = set(zip(names, distances["anchor"].tolist(), strict=True))
    anchor_counts = Counter(name for name, _ in pairs)
    return distances[np.array([anchor_counts[name] > 1 for name in names], dtype=bool)]


def collect_multi_anchor_series(*tables: pd.DataFrame | None) -> pd.DataFrame | None:
    """Return a ladder's ``rescaled`` from results of ``read_distances``; None if it is empty."""
    parts = [select_multi_anchor_series(table) for table in tables if table is not None]
    return pd.concat(parts) if any(map(len, parts)) else None


def build_indicator_system(distances: pd.DataFrame) -> LinearSystem:
    """Return a system with one row per host and series."""
    reference = distances["host"] == distances["anchor"]
    if (conflicts := reference.groupby([distances["name"], distances["host"]]).nunique() > 1).any():
        name, host = conflicts.idxmax()
        raise InputError(
            f"In the series {name}, {host} is an anchor and also has a distance relative to "
            "another anchor. Keep one of those rows."
        )
    rows = distances.assign(error=distances.groupby(["name", "host"])["error"].transform("min"))
    rows["anchor"] = rows["anchor"].where(reference, "")
    rows = rows.drop_duplicates(["name", "host"], ignore_index=True)
    y = merge_moduli(select_multi_anchor_series(distances), rows, rows.pop("y").to_numpy())
    host_design, hosts = encode_one_hot(rows["host"])
    series_design, series = encode_one_hot(rows["name"])
    design = sparse.hstack([host_design, series_design], format="csr")
    covariance = Covariance(rows.pop("error").to_numpy() ** 2)
    parameters = (*map(make_distance_parameter, hosts), *map(make_zero_point_parameter, series))
    return LinearSystem(y, design, covariance, parameters, rows)
