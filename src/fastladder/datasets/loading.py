"""Load the data of any model family by name or from a file, and export it."""

import inspect
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Unpack

from fastladder.cosmography.distances import Distances
from fastladder.cosmography.lenses import Lenses
from fastladder.cosmography.supernovae import Supernovae
from fastladder.datasets import cosmography_files
from fastladder.datasets.cosmography_files import (
    BAO_FILENAME,
    LENSES_FILENAME,
    SUPERNOVAE_FILENAME,
    read_bao,
    read_lenses,
    read_supernovae,
)
from fastladder.datasets.extra_tables import EXTRA_TABLES, add_extra_tables
from fastladder.datasets.ladder_files import LADDER_FILENAME, read_ladder, write_ladder
from fastladder.datasets.public import cosmography as published
from fastladder.datasets.public.h0dn import load_h0dn, load_supernova_route
from fastladder.datasets.public.r22 import load_r22
from fastladder.datasets.public.riess import load_r11, load_r16
from fastladder.datasets.public.type2 import load_all_de_jaeger, load_de_jaeger
from fastladder.datasets.simulated import (
    SimulatedCosmography,
    simulate_cosmography,
    simulate_ladder,
)
from fastladder.datasets.type2_files import (
    SAMPLE_FILENAME,
    export_type2_folder,
    read_sample,
    write_sample,
)
from fastladder.errors import InputError, format_names
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.replay import LoadRecord, snapshot_argument
from fastladder.options import cosmography as cosmography_options
from fastladder.options import type2 as type2_options
from fastladder.options.base import validate_options
from fastladder.options.loading import LoadOptions
from fastladder.output_directory import write_atomically
from fastladder.tables.reader import ColumnMap
from fastladder.type2.reduction.supernova import Supernova
from fastladder.type2.sample import Sample
from fastladder.type2.simulation import simulate
from fastladder_data import load_settings

type NameOrPath = str | os.PathLike[str]


def load_by_name_or_path[Dataset](
    data: NameOrPath,
    named_loaders: Mapping[str, Callable[..., Dataset]],
    read_file: Callable[..., Dataset],
    default_filename: str,
    **options: Any,
) -> Dataset:
    """Load ``data``, which is the name of a data set, in any letter case, or else a path.

    A directory stands for its file ``default_filename``. An option that is set, but that the
    loader does not take, raises ``InputError``.
    """
    if not isinstance(data, str | os.PathLike):
        raise InputError(
            f"data must be a name ({format_names(named_loaders)}) or a path, not {type(data)}."
        )
    loader = named_loaders.get(data.lower()) if isinstance(data, str) else None
    if loader is None:
        path = Path(data, default_filename) if Path(data).is_dir() else Path(data)
        if not path.is_file():
            raise InputError(
                f"'{path}' is neither a file nor a data set ({format_names(named_loaders)})."
            )
        loader = partial(read_file, path)
    active_options = {
        name: value for name, value in options.items() if value is not None and value is not False
    }
    if unsupported_names := active_options.keys() - inspect.signature(loader).parameters.keys():
        raise InputError(f"{format_names(sorted(unsupported_names))} cannot be set for {data}.")
    return loader(**active_options)


def _load_cosmography_data[Dataset](
    data: NameOrPath,
    named_loaders: Mapping[str, Callable[..., Dataset]],
    read_file: Callable[..., Dataset],
    default_filename: str,
    **options: Any,
) -> Dataset:
    options = validate_options(cosmography_options.LoadOptions, options)
    return load_by_name_or_path(data, named_loaders, read_file, default_filename, **options)


def _simulate_example_type2() -> Sample:
    sample = simulate()
    return replace(sample, source=replace(sample.source, name="example"))


@cache
def _simulate_example_cosmography() -> SimulatedCosmography:
    return simulate_cosmography(**load_settings("example_cosmography"))


def load_type2(
    data: NameOrPath = "example",
    *,
    terms: Collection[str] | None = None,
    correlation: float | None = None,
    columns: ColumnMap | None = None,
) -> Sample:
    """Load Type II-P supernovae.

    Parameters
    ----------
    data
        "example" (simulated), "dejaeger" (standardised magnitudes), or a table or its directory.
        "dejaeger-all" keeps SN 2023ixf, which "dejaeger" omits as an outlier. A table has
        fastladder's columns or Sccala's.
    terms, correlation
        For a table only: see ``Sample.from_table``.
    columns
        The table's heading or 1-based position of any column, by its standard name.
    """
    named_loaders = {
        "example": _simulate_example_type2,
        "dejaeger": load_de_jaeger,
        "dejaeger-all": load_all_de_jaeger,
    }
    options = validate_options(
        type2_options.LoadOptions, {"terms": terms, "correlation": correlation, "columns": columns}
    )
    read_file = partial(
        read_sample, terms=options.pop("terms"), correlation=options.pop("correlation")
    )
    return load_by_name_or_path(data, named_loaders, read_file, SAMPLE_FILENAME, **options)


def load_supernovae(
    data: NameOrPath = "pantheon",
    *,
    covariance: Any = None,
    systematics: Any = None,
    inverse_covariance: Any = None,
    columns: ColumnMap | None = None,
    keep: Mapping[str, Any] | None = None,
) -> Supernovae:
    """Load Type Ia supernovae for cosmography.

    Parameters
    ----------
    data
        "pantheon", "pantheon_plus", "example" (simulated), or a table: see
        ``Supernovae.from_table``.
    covariance, systematics, inverse_covariance
        Matrices, or files: text (square, or N and then N * N numbers), FITS, ``.npy``, or ``.npz``
        with d and F.
    columns
        The table's heading or 1-based position of any column, by its standard name.
    keep
        Values or a range, by column. The cut applies to the table and its matrix.
    """
    named_loaders = {
        "pantheon": published.load_pantheon,
        "pantheon_plus": published.load_pantheon_plus,
        "example": lambda: _simulate_example_cosmography().supernovae,
    }
    return _load_cosmography_data(
        data,
        named_loaders,
        read_supernovae,
        SUPERNOVAE_FILENAME,
        covariance=covariance,
        systematics=systematics,
        inverse_covariance=inverse_covariance,
        columns=columns,
        keep=keep,
    )


def load_lenses(
    data: NameOrPath = "h0licow",
    *,
    columns: ColumnMap | None = None,
    redshifts: tuple[float, float] | None = None,
) -> Lenses:
    """Load the distances of strong lenses.

    Parameters
    ----------
    data
        "h0licow" (six lenses), "tdcosmo" (two more), "example" (simulated), or a table: see
        ``Lenses.from_table``.
    columns
        The table's heading or 1-based position of any column, by its standard name.
    redshifts
        Of the lens and the source, for a table that holds one lens's posterior samples.
    """
    named_loaders: dict[str, Callable[[], Lenses]] = {
        name: partial(published.load_published_lenses, name)
        for name in load_settings("lenses")["samples"]
    }
    named_loaders["example"] = lambda: _simulate_example_cosmography().lenses
    return _load_cosmography_data(
        data, named_loaders, read_lenses, LENSES_FILENAME, columns=columns, redshifts=redshifts
    )


def load_bao(
    data: NameOrPath = "dr12",
    *,
    covariance: Any = None,
    fiducial: float | None = None,
    columns: ColumnMap | None = None,
) -> Distances:
    """Load BAO distances.

    Parameters
    ----------
    data
        "dr12" (BOSS), "dr16" (with eBOSS), "desi" (DR2), "example" (simulated), or a table: see
        ``bao_distances``. The releases' format, with no header and a label in the third column, is
        read too.
    covariance, fiducial
        As in ``bao_distances``. The covariance may be a file.
    columns
        The table's heading or 1-based position of any column, by its standard name.
    """
    named_loaders: dict[str, Callable[[], Distances]] = {
        "dr12": published.load_dr12,
        "dr16": published.load_dr16,
        "desi": published.load_desi,
        "example": lambda: _simulate_example_cosmography().bao,
    }
    return _load_cosmography_data(
        data,
        named_loaders,
        read_bao,
        BAO_FILENAME,
        covariance=covariance,
        fiducial=fiducial,
        columns=columns,
    )


def _simulate_example_ladder() -> Ladder:
    ladder = simulate_ladder(**load_settings("example"))
    return replace(ladder, source=replace(ladder.source, name="example"))


_LADDER_LOADERS: Mapping[str, Callable[..., Ladder]] = frozendict(
    {
        "example": _simulate_example_ladder,
        "r11": load_r11,
        "r16": load_r16,
        "r22": load_r22,
        "h0dn": load_h0dn,
        "h0dn-all": partial(load_supernova_route, False),
    }
)


def _resolve_path(value: Any) -> Any:
    """Return ``value``, as an absolute path if it names a file, so that it survives a ``chdir``."""
    is_file = isinstance(value, str | os.PathLike) and Path(value).is_file()
    return Path(value).absolute() if is_file else snapshot_argument(value)


def _make_load_record(data: NameOrPath, options: Mapping[str, Any]) -> LoadRecord[Ladder]:
    is_named = isinstance(data, str) and data.lower() in _LADDER_LOADERS
    return LoadRecord(
        partial(load, data if is_named else Path(data).absolute()),
        {name: _resolve_path(value) for name, value in options.items()},
    )


def load(data: NameOrPath = "example", **options: Unpack[LoadOptions]) -> Ladder:
    """Load a ladder.

    Public data is read from ``$FASTLADDER_DATA``, else from your cache, else downloaded.

    Parameters
    ----------
    data
        "example" (simulated), "r11", "r16", "r22", "h0dn", or a ``ladder.toml`` or its directory.
        "h0dn" is the Local Distance Network's route through Type Ia supernovae, unless a
        ``variant`` is named; "h0dn-all" adds JAGB stars, Miras and the SMC to that route.
    reddening
        R in the Wesenheit magnitude H - R (V - I). Default: 0.41 for R11, 0.39 for R16, and 0.386
        for R22 and for your own H and V - I.
    zero_point_error
        Ground to HST, on LMC and Milky Way stars. Default: 0.04 mag for R11, 0.03 for R16.
    covariance
        For R22, in place of the release's and in the order of its 3492 rows: a matrix, or a file
        (FITS, text, ``.npy``, or ``.npz`` with d and F).
    flow
        For R22: "pantheon_plus" puts all of Pantheon+ in place of its own supernovae.
    variant
        For "h0dn": one of the network's 43 variants, such as "V00", the baseline, or "V99",
        everything; or a dict or TOML file of changes to one.
    as_published
        For "h0dn": keep the faults of the collaboration's package, to recover its figures.
    add_cepheids, add_supernovae, add_anchors, add_distances, covariates
        Files of further rows or columns: see ``Ladder.with_cepheids`` and so on. Covariates are
        joined by whichever of ``host``, ``name`` and ``supernova`` they have.
    blind
        A secret: see ``Ladder.blinded``.
    """
    values = validate_options(LoadOptions, options)
    blind = values.pop("blind", None)
    reader_options = {name: value for name, value in values.items() if name not in EXTRA_TABLES}
    ladder = load_by_name_or_path(
        data, _LADDER_LOADERS, read_ladder, LADDER_FILENAME, **reader_options
    )
    ladder = replace(add_extra_tables(ladder, values), load_record=_make_load_record(data, values))
    return ladder if blind is None else ladder.blinded(blind)


# By type: the file that its loader opens, and the function that writes it and the files it names.
_WRITERS: dict[type, tuple[str, Callable[[Any, Path], None]]] = {
    Ladder: (LADDER_FILENAME, write_ladder),
    Sample: (SAMPLE_FILENAME, write_sample),
    Supernovae: (cosmography_files.SUPERNOVAE_FILENAME, cosmography_files.write_supernovae),
    Lenses: (cosmography_files.LENSES_FILENAME, cosmography_files.write_lenses),
    Distances: (cosmography_files.BAO_FILENAME, cosmography_files.write_bao),
}


def export(data: Any, folder: str | os.PathLike[str]) -> Path:
    """Write data as files that its loader opens. No existing file is replaced.

    Parameters
    ----------
    data
        Of a type that ``load``, ``load_type2``, ``load_type2_folder``, ``load_supernovae``,
        ``load_lenses`` or ``load_bao`` returns.
    folder
        The output directory, which is created if necessary.

    Returns
    -------
    Path
        The path to pass to the loader.
    """
    if isinstance(data, list | tuple) and data and all(isinstance(sn, Supernova) for sn in data):
        return export_type2_folder(data, folder)
    for data_type, (name, write) in _WRITERS.items():
        if isinstance(data, data_type):
            with write_atomically(Path(folder)) as temporary_directory:
                write(data, temporary_directory / name)
            return Path(folder, name)
    raise InputError(f"{type(data).__name__} cannot be exported. Pass data that a loader returns.")
