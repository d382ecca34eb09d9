"""Build a ladder, its model and its variants from the settings of a file or a command line.

The command line's help imports this module, so everything that needs NumPy is imported lazily.
"""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

lazy import pandas as pd

from fastladder.errors import InputError, format_names
from fastladder.galaxies import normalise_host_name
from fastladder.options.ladder import Options
from fastladder.options.parsing import TOML_ARRAY, normalise_keys, read_toml, validate_table
from fastladder.options.variants import (
    LadderChanges,
    get_setting_declarations,
    parse_settings,
    split_changes,
)
lazy from fastladder.datasets.loading import load
lazy from fastladder.ladder.data.ladder import Ladder
lazy from fastladder.ladder.model.model import Model
lazy from fastladder.tables.columns import Columns
lazy from fastladder.tables.specification import TableFile, TableSchema


def read_velocity_covariance(file: str | os.PathLike[str]) -> pd.DataFrame:
    """Read a matrix in (km/s)^2 from a table with a ``host`` column and one column per host."""
    schema = TableSchema("velocity covariance", [("host",)], None)
    table = Columns(schema.description, TableFile(Path(file)).read(schema))
    hosts = table.read_hosts()
    table.raise_if_any(pd.Index(hosts).duplicated(), "host", "is listed twice")
    headings = {normalise_host_name(table.get_heading(name)): name for name in table.table.columns}
    if missing := [host for host in hosts if host not in headings]:
        raise InputError(f"{table.source} has a row for {format_names(missing)}, but no column.")
    return pd.DataFrame({host: table.read_numbers(headings[host]) for host in hosts}, hosts)


def resolve_velocity_covariance(
    changes: Mapping[str, Any], directory: Path = Path()
) -> dict[str, Any]:
    """Return ``changes`` with a velocity covariance read from its file in ``directory``."""
    velocities = Options(velocities=changes.get("velocities")).velocities
    if velocities is None or not isinstance(velocities.covariance, str):
        return dict(changes)
    matrix = read_velocity_covariance(directory / velocities.covariance)
    return {**changes, "velocities": velocities.replace(covariance=matrix)}


def select_supplied(settings: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Return the entries of ``settings`` that are in ``names`` and are not None."""
    return {name: settings[name] for name in names if settings.get(name) is not None}


def split_settings(settings: Mapping[str, Any]) -> LadderChanges:
    """Parse the loader options, cuts and model options in ``settings``, and ignore the rest."""
    supplied = select_supplied(settings, get_setting_declarations())
    return split_changes(parse_settings(supplied))


def load_ladder(settings: Mapping[str, Any]) -> Ladder:
    """Load the ladder ``settings["data"]``, with the loader options and cuts in ``settings``."""
    load_options, cuts, _ = split_settings(settings)
    ladder = load(settings["data"], **load_options)
    return ladder.select(**cuts) if cuts else ladder


def build_model(settings: Mapping[str, Any], ladder: Ladder | None = None) -> Model:
    """Build the model that ``settings`` describe, of ``ladder`` or else of ``load_ladder``'s."""
    options = Options(**resolve_velocity_covariance(split_settings(settings).options))
    return Model(load_ladder(settings) if ladder is None else ladder, options)


def read_variants(path: str | Path) -> dict[str, dict[str, Any]]:
    """Read a TOML file of ``[[variant]]`` tables.

    Each table has a unique ``name``, and any loader options, cuts and model options.

    Returns
    -------
    dict
        The changes of each variant by name, as ``variants`` accepts them.
    """
    table = validate_table(str(path), read_toml(Path(path)), {"variant": TOML_ARRAY})
    if not table.get("variant"):
        raise InputError(f"{path} has no [[variant]].")
    variants: dict[str, dict[str, Any]] = {}
    for number, entry in enumerate(table["variant"], 1):
        location = f"{path}, variant {number}"
        settings = normalise_keys(location, entry) if isinstance(entry, dict) else {}
        name = settings.pop("name", None)
        if not isinstance(name, str) or name in variants:
            raise InputError(f"{location} needs a unique name, in quotes; got {name!r}.")
        try:
            changes = parse_settings(settings)
        except InputError as error:
            raise type(error)(f"{location}: {error}") from None
        variants[name] = resolve_velocity_covariance(changes, Path(path).parent)
    return variants
