"""Reproductions of published analyses.

The command line's help imports this module, so the studies are imported on first use.
"""

from collections.abc import Callable
from inspect import signature
from typing import Any, Literal, get_args

lazy import pandas as pd

from fastladder.errors import InputError, require_choice
lazy from fastladder.studies.cosmography import reproduce as _reproduce_cosmography
lazy from fastladder.studies.expansion import reproduce as _reproduce_expansion
lazy from fastladder.studies.hosts import host_recovery
lazy from fastladder.studies.hosts import reproduce as _reproduce_hosts
lazy from fastladder.studies.hyperparameters import paper_model, toy_experiments
lazy from fastladder.studies.hyperparameters import reproduce as _reproduce_hyperparameters
lazy from fastladder.studies.network import network_variants
lazy from fastladder.studies.network import reproduce as _reproduce_network
lazy from fastladder.studies.selection import reproduce as _reproduce_selection
lazy from fastladder.studies.type2 import reproduce as _reproduce_type2

__all__ = ["host_recovery", "network_variants", "paper_model", "reproduce", "toy_experiments"]

# Each is a module of this package, with a function ``reproduce``.
Study = Literal[
    "hyperparameters",
    "selection",
    "type2",
    "cosmography",
    "expansion",
    "hosts",
    "network",
]
STUDIES = get_args(Study)


def reproduce(study: str, *, covariance: Any = None, **options: Any) -> pd.DataFrame:
    """Return a row per published value of ``study``, with the computed value beside it.

    ``tolerance`` is half a unit of the last printed digit, plus 3 times ``monte_carlo_error``.
    ``status`` is "agrees", "differs", "circular" (a match that is no evidence), "other-setup" (not
    the paper's set-up) or "no-data". Every row has its ``relative_difference`` and ``note``, and
    one that differs has its ``cause``. ``hindsight`` is always False.

    ``covariance`` replaces R22's own, in a study that fits R22. ``options`` are ``seed``,
    ``threads`` and ``progress``, as for a fit.
    """
    require_choice("study", study, STUDIES)
    functions_by_study: dict[str, Callable[..., Any]] = {
        "cosmography": _reproduce_cosmography,
        "expansion": _reproduce_expansion,
        "hosts": _reproduce_hosts,
        "hyperparameters": _reproduce_hyperparameters,
        "network": _reproduce_network,
        "selection": _reproduce_selection,
        "type2": _reproduce_type2,
    }
    compute = functions_by_study[study]
    if covariance is not None:
        if "covariance" not in signature(compute).parameters:
            raise InputError(f"The {study} study takes no covariance.")
        options["covariance"] = covariance
    table = pd.DataFrame(compute(**options))
    numeric_columns = [
        "published",
        "computed",
        "tolerance",
        "monte_carlo_error",
        "relative_difference",
    ]
    return table.astype(dict.fromkeys(numeric_columns, float)).assign(hindsight=False)
