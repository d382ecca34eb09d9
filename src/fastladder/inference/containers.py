"""Convert a fit's draws to the containers of ArviZ and GetDist."""

import re
from typing import Any

import numpy as np
import pandas as pd

from fastladder.errors import InputError, format_names
from fastladder.extras import import_extra
from fastladder.formatting import format_latex_label
from fastladder.inference.target import Target
from fastladder.validation import Floats


def _split_by_chain(
    model: Target, draws: pd.DataFrame, chain_count: int
) -> tuple[dict[str, Floats], Floats]:
    """Return each column of ``draws``, and the log-posterior, with shape (chains, draws)."""
    columns = {name: np.array(values).reshape(chain_count, -1) for name, values in draws.items()}
    log_posterior = model.log_posterior(draws[list(model.names)].to_numpy())
    return columns, log_posterior.reshape(chain_count, -1)


def convert_to_arviz(model: Target, draws: pd.DataFrame, chain_count: int) -> Any:
    """Return ArviZ's container with the groups ``posterior`` and ``sample_stats``."""
    arviz = import_extra("arviz")
    columns, log_posterior = _split_by_chain(model, draws, chain_count)
    return arviz.from_dict({"posterior": columns, "sample_stats": {"lp": log_posterior}})


def convert_to_getdist(model: Target, draws: pd.DataFrame, chain_count: int) -> Any:
    """Return a ``getdist.MCSamples``, in which columns that are not in theta are derived."""
    getdist = import_extra("getdist")
    columns, log_posterior = _split_by_chain(model, draws, chain_count)
    tags = {name: re.sub(r"[\s*?]", "_", name) for name in columns}  # GetDist rejects these
    tag_list = list(tags.values())
    if collisions := [name for name, tag in tags.items() if tag_list.count(tag) > 1]:
        raise InputError(
            "GetDist needs names that differ in more than spaces, '*' and '?'. Rename "
            f"{format_names(map(repr, collisions))}."
        )
    bounds = dict(zip(model.names, model.bounds, strict=True))
    if model.h0_parameter:
        bounds["H0"] = model.reported(model.bounds.T)["H0"]
    return getdist.MCSamples(
        samples=list(np.stack(list(columns.values()), axis=-1)),
        loglikes=list(-log_posterior),  # GetDist's name for minus the log-posterior
        names=[tag if name in model.names else f"{tag}*" for name, tag in tags.items()],
        labels=[format_latex_label(name) for name in columns],
        ranges={tags[name]: list(pair) for name, pair in bounds.items() if np.isfinite(pair).all()},
    )
