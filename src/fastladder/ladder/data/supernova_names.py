"""Decide which of a ladder's rows are light curves of one supernova."""

import re
from itertools import count
from typing import Any

import numpy as np
import pandas as pd

from fastladder.errors import InputError
from fastladder.ladder.data.cuts import get_supernova_names, normalise_object_name
from fastladder.ladder.data.hubble_flow import DEFAULT_NAME_PREFIX

_DEFAULT_NAME_PATTERN = re.compile(rf"{DEFAULT_NAME_PREFIX}\d+")
_SURVEY_SUFFIX_PATTERN = r"_\d+$"
_MAX_REDSHIFT_DIFFERENCE = 0.01  # between two catalogues' values for one supernova


def renumber_default_names(rows: pd.DataFrame, old_row_count: int) -> pd.DataFrame:
    """Return ``rows`` in which no row after ``old_row_count`` repeats an earlier default name."""
    names = rows["name"].to_numpy(object, copy=True)
    old_names, used_names = set(names[:old_row_count]), set(names)
    candidates = (f"{DEFAULT_NAME_PREFIX}{number}" for number in count(1))
    unused_names = (name for name in candidates if name not in used_names)
    for index, name in enumerate(names[old_row_count:], old_row_count):
        if name in old_names and _DEFAULT_NAME_PATTERN.fullmatch(name):
            names[index] = next(unused_names)
    return rows.assign(name=names)


def unify_supernova_names(rows: pd.DataFrame) -> pd.DataFrame:
    """Return ``rows`` in which flow names such as "SN 2005ir" and "2005ir" are one supernova."""
    labels = get_supernova_names(rows).astype(object)
    flow_mask = (labels != "") & (rows["host"] == "").to_numpy()
    codes, names = pd.factorize(labels[flow_mask])
    first_spellings: dict[str, str] = {}
    unified = [
        name
        if _DEFAULT_NAME_PATTERN.fullmatch(name)
        else first_spellings.setdefault(normalise_object_name("supernova", name), name)
        for name in names
    ]
    if unified == list(names):
        return rows
    labels[flow_mask] = np.array(unified, dtype=object)[codes]
    return rows.assign(supernova=pd.Series(labels, rows.index, dtype="str").where(labels != ""))


def require_consistent_redshifts(rows: pd.DataFrame, old_row_count: int) -> None:
    """Raise ``InputError`` if a new row has an earlier supernova's name but not its redshift."""
    names = get_supernova_names(rows)
    redshifts = pd.Series(rows["redshift"].to_numpy(float), names)
    old, new = redshifts.iloc[:old_row_count], redshifts.iloc[old_row_count:]
    old_redshifts = old[~old.index.duplicated()].reindex(new.index).to_numpy()
    if (is_inconsistent := abs(new.to_numpy() - old_redshifts) > _MAX_REDSHIFT_DIFFERENCE).any():
        index = is_inconsistent.argmax()
        raise InputError(
            f"Row {index + 1} of the Hubble flow has the name {new.index[index]!r} and redshift "
            f"{new.iloc[index]:.4g}, but the ladder's supernova of that name has redshift "
            f"{old_redshifts[index]:.4g}. Give distinct supernovae distinct names, or omit `name`."
        )


def resolve_supernova_aliases(rows: pd.DataFrame, cuts: dict[str, Any]) -> dict[str, Any]:
    """Return normalised ``cuts`` with each supernova under its name in ``rows``.

    An alias is the name of one of its light curves without the survey's number, such as "7876"
    for the light curve "7876_1" of 2005ir.
    """
    column_cuts = [key for key in ("keep", "drop") if "supernova" in cuts.get(key, ())]
    if "supernova" not in rows or not (column_cuts or "drop_supernovae" in cuts):
        return cuts
    supernovae = rows.loc[rows["supernova"].fillna("") != "", ["name", "supernova"]].astype(str)
    aliases = supernovae["name"].str.replace(_SURVEY_SUFFIX_PATTERN, "", regex=True)
    is_alias = (aliases != supernovae["supernova"]) & (aliases != supernovae["name"])
    names_by_alias = {
        normalise_object_name("supernova", alias): name
        for alias, name in zip(aliases[is_alias], supernovae["supernova"][is_alias], strict=True)
    }
    for name in pd.unique(get_supernova_names(rows)):  # a supernova's own name takes precedence
        names_by_alias.pop(normalise_object_name("supernova", name), None)

    def resolve_names(names: Any) -> list[Any]:
        return [
            names_by_alias.get(normalise_object_name("supernova", name), name)
            for name in (names if isinstance(names, list) else [names])
        ]

    resolved = {
        key: cuts[key] | {"supernova": resolve_names(cuts[key]["supernova"])} for key in column_cuts
    }
    if "drop_supernovae" in cuts:
        resolved["drop_supernovae"] = resolve_names(cuts["drop_supernovae"])
    return cuts | resolved
