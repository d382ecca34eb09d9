"""Fit a model of any family under other cuts and options, and tabulate the results."""

from collections.abc import Callable, Mapping
from operator import methodcaller
from typing import Any

import pandas as pd

from fastladder.errors import ConvergenceError, InputError, UnknownNameError
from fastladder.execution.threads import ProgressCallback, report_progress, resolve_thread_count
from fastladder.inference.fit import SummaryRow
from fastladder.inference.posterior import Changes, Posterior
from fastladder.provenance import require_same_blinding
from fastladder.tables.frames import ResultTable
from fastladder.validation import as_count, as_seed

_BASELINE = "baseline"


def _require_model(model: object, function_name: str) -> None:
    if not isinstance(model, Posterior):
        raise InputError(f"{function_name} takes a model, not {type(model).__name__}.")


def standard_variants(model: Posterior) -> Mapping[str, Changes | Posterior]:
    """Return the default variants by name: those that apply to the data and change ``model``."""
    _require_model(model, "standard_variants")
    return model.get_standard_variants()


def build_variants(
    model: Posterior, requested: Mapping[str, Changes | Posterior]
) -> dict[str, Posterior | InputError]:
    """Return each variant's model, or the ``InputError`` that prevents it.

    An ``UnknownNameError``, such as for a misspelt option, is raised immediately. So is an
    ``InputError`` for a model whose blinding differs from that of ``model``.
    """
    supplied = {name: entry for name, entry in requested.items() if isinstance(entry, Posterior)}
    if supplied:  # any other variant inherits the blinding
        labelled = {_BASELINE: model, **supplied}
        require_same_blinding({name: entry.describe() for name, entry in labelled.items()})
    models: dict[str, Posterior | InputError] = {}
    for name, changes in requested.items():
        try:
            if isinstance(changes, Posterior):
                models[name] = changes
            else:
                models[name] = model.apply_changes(changes) if changes else model
        except UnknownNameError as error:
            raise UnknownNameError(f"Variant {name!r}: {error}") from None
        except InputError as error:
            models[name] = error
    return models


def fit_models(
    models: dict[Any, Any],
    summarise: Callable[[Any], SummaryRow],
    draws: int = 10_000,
    seed: int = 0,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
) -> pd.DataFrame:
    """Return ``summarise(fit)`` for each of ``models``, by key. A failed fit has only a ``note``.

    ``models`` is emptied as it is fitted, so that each model's factorisations are freed.
    """
    # Invalid arguments must raise, and not become every variant's note.
    as_count("draws", draws)
    as_seed(seed)
    resolve_thread_count(threads)
    keys = list(models)
    rows = []
    for key in report_progress(keys, "Variants", progress):
        model = models.pop(key)
        if isinstance(model, InputError):
            rows.append({"note": str(model)})
            continue
        try:
            rows.append({"note": ""} | summarise(model.fit(draws, seed, threads)))
        except (ConvergenceError, InputError) as error:
            rows.append({"note": str(error)})
    table = pd.DataFrame(rows, index=keys)
    return table[[*table.columns.drop("note"), "note"]]


def add_shift_column(table: pd.DataFrame, model: Posterior) -> pd.DataFrame:
    """Return ``table`` with the ``shift`` of each median H0 from the first, and its source."""
    if "rows" not in table:
        raise ConvergenceError(table["note"].iloc[0])
    if "q50" in table:
        table.insert(table.columns.get_loc("rows"), "shift", table["q50"] - table["q50"].iloc[0])
    count_columns = table.columns.intersection(["rows", "robust"])
    table = table.astype(dict.fromkeys(count_columns, "Int64")).rename_axis("variant")
    return ResultTable.from_run_record(table, model.describe())


def variants(
    model: Posterior,
    changes: Mapping[str, Changes | Posterior] | None = None,
    *,
    draws: int = 10_000,
    seed: int = 0,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
) -> pd.DataFrame:
    """Fit ``model`` and each of its variants, and tabulate H0.

    A variant that cannot be built or fitted gets a ``note`` with the reason. A misspelt name is
    an error, raised before anything is fitted, and so is a model with another blinding.

    Parameters
    ----------
    model
        The baseline, of any family.
    changes
        By variant name, either another model, or a mapping of options of the model and arguments
        of its data's ``select``. Whatever a mapping does not name is kept. Default:
        ``standard_variants(model)``.
    draws, seed, threads, progress
        As for ``Posterior.fit``.

    Returns
    -------
    DataFrame
        The row "baseline", then a row per variant, with the estimate of H0 and the ``shift`` of
        its median in km/s/Mpc, the number of ``rows``, ``chi2``, the family's columns and a
        ``note``.

    Examples
    --------
    >>> import fastladder as fl
    >>> table = fl.variants(fl.Model(fl.load("example")), {"LMC": {"anchors": ["lmc"]}})
    >>> list(table.index)
    ['baseline', 'LMC']
    """
    _require_model(model, "variants")
    if changes and changes.get(_BASELINE):
        raise InputError(
            f"The name {_BASELINE!r} is reserved for the unchanged model: choose another."
        )
    requested = changes
    if requested is None:
        requested = {
            name: variant
            for name, variant in standard_variants(model).items()
            if variant is not model
        }
    models = build_variants(model, {_BASELINE: {}, **requested})
    return add_shift_column(
        fit_models(models, methodcaller("summarise_variant"), draws, seed, threads, progress), model
    )
