"""The Local Distance Network (H0DN, arXiv:2510.23823): 43 variants, as published and corrected."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from fastladder.datasets.public.h0dn import NetworkBuilder
from fastladder.datasets.public.h0dn_routes import NetworkFiles
from fastladder.datasets.public.h0dn_variants import BASELINE, list_routes, load_named_variants
from fastladder.errors import ConvergenceError, InputError
from fastladder.execution.threads import ProgressCallback, report_progress, serial_blas
from fastladder.inference.closed_form import Estimate
from fastladder.inference.fit import SummaryRow
from fastladder.ladder.analysis.subsets import fit_row_subset
from fastladder.ladder.model.model import Model
from fastladder.studies.comparison import Printed, compare_value, load_published
from fastladder.tables.frames import ResultTable

_PACKAGE_QUANTITIES = ("H0", "error", "chi2", "dof")
_PACKAGE_NOTE = "From a run of the collaboration's package, h0dn 0.1.2, and not from its paper."
_COLUMNS = [*Estimate._fields, "shift", "rows", "chi2", "dof", "description", "note"]


def _build_variant_table(
    rows: Mapping[str, SummaryRow], network: NetworkBuilder, blinded: bool = False
) -> ResultTable:
    variants = load_named_variants()
    records = [{**row, "description": variants[name].description} for name, row in rows.items()]
    table = pd.DataFrame(records, pd.Index(list(rows), name="variant"), _COLUMNS)
    table["shift"] = table["q50"] - table["q50"].iloc[0]
    table = table.astype({"rows": "Int64", "dof": "Int64"})
    source = network.make_source(list(variants.values()))
    return ResultTable.from_source(table, replace(source, blinded=blinded))


@serial_blas
def fit_gaussian_variants(files: NetworkFiles, as_published: bool) -> pd.DataFrame:
    """Return ``network_variants`` with no changes, reusing the parsed ``files``."""
    network = NetworkBuilder(as_published, files, list_routes())
    rows = {}
    for name, variant in load_named_variants().items():
        full_ladder, row_mask, y = network.select_variant_rows(replace(variant, condensed=True))
        fit = fit_row_subset(full_ladder, row_mask, y)
        counts = {"rows": row_mask.sum(), "chi2": fit.chi2, "dof": fit.dof}
        rows[name] = {**fit.h0._asdict(), **counts, "note": ""}
    return _build_variant_table(rows, network)


def network_variants(
    changes: Mapping[str, Any] | None = None,
    *,
    as_published: bool = False,
    blind: str | None = None,
    draws: int = 10_000,
    seed: int = 0,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
) -> pd.DataFrame:
    """Return H0 of each of the collaboration's variants, in a table like that of ``variants``.

    ``changes`` are cuts and model options that apply to every variant. Without changes or blinding,
    each flow counts as one row, as in the collaboration's ``chi2`` and ``dof``. A variant that
    cannot be fitted has only a ``note``.
    """
    if not changes and blind is None:
        return fit_gaussian_variants(NetworkFiles(), as_published)
    network = NetworkBuilder(as_published)
    rows: dict[str, SummaryRow] = {}
    for name, variant in report_progress(load_named_variants().items(), "Variants", progress):
        try:
            ladder = network.build_ladder(variant, name)
            ladder = ladder if blind is None else ladder.blinded(blind)
            model = Model(ladder).apply_changes(changes or {})
            row = model.fit(draws, seed, threads).summarise_variant()
            rows[name] = {**row, "dof": row["rows"] - len(model.names)}
        except (InputError, ConvergenceError) as error:
            if not rows and isinstance(error, InputError):  # invalid `changes`
                raise
            rows[name] = {"note": str(error)}
    return _build_variant_table(rows, network, blinded=blind is not None)


def _add_upper_error(table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(H0=table["q50"], error=table["q84"] - table["q50"])


def _compare_tables(
    as_published: pd.DataFrame, corrected: pd.DataFrame
) -> Iterator[dict[str, Any]]:
    """Yield the fields of each ``Comparison``, with the ``mended`` value after ``computed``."""
    published = load_published("network_published")

    def build_row(label: str, name: str, quantity: str, value: Printed) -> dict[str, Any]:
        note = _PACKAGE_NOTE if label == name else ""
        row = compare_value(f"{label}.{quantity}", value, as_published.at[name, quantity], note)
        leading = dict.fromkeys(["name", "published", "computed"])
        return leading | {"mended": float(corrected.at[name, quantity])} | row._asdict()

    for quantity, value in published["paper"].items():
        yield build_row("paper", BASELINE, quantity, value)
    for name, values in published["package"].items():
        for quantity, value in zip(_PACKAGE_QUANTITIES, values, strict=True):
            yield build_row(name, name, quantity, value)


def reproduce(
    seed: int = 0, threads: int | None = None, progress: ProgressCallback | None = None
) -> list[dict[str, Any]]:
    """Return the paper's baseline and the package's variants, as published and ``mended``."""
    files = NetworkFiles()
    tables = (fit_gaussian_variants(files, as_published) for as_published in (True, False))
    return list(_compare_tables(*map(_add_upper_error, tables)))
