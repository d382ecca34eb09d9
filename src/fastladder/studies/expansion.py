"""R22's ladder with Pantheon+: H0 and the expansion history in one fit."""

import math
from typing import Any

import numpy as np

from fastladder.execution.threads import ProgressCallback
from fastladder.ladder.model.model import Model
from fastladder.studies.comparison import (
    UNKNOWN_CAUSE,
    Comparison,
    compare_value,
    load_published,
    load_r22,
)
from fastladder_data import load_settings

_REFERENCE_NOTE = "Not published: an independent NumPy fit to the same files."


def _summarise_best_fit(model: Model) -> dict[str, float]:
    """Return each parameter at the mode, and its ``_sd`` from the Fisher matrix there."""
    mode = model.laplace.point
    jacobian = model.likelihood.system.design @ model.likelihood.compute_jacobian(mode)
    errors = np.sqrt(np.linalg.inv(model.ladder.covariance.compute_gram(jacobian)).diagonal())
    values = dict(zip(model.names, mode, strict=True))
    values |= {f"{name}_sd": error for name, error in zip(model.names, errors, strict=True)}
    h0 = 10 ** (values["5logH0"] / 5)
    h0_sd = h0 * math.log(10) / 5 * values["5logH0_sd"]
    return values | {"H0": h0, "H0_sd": h0_sd, "rows": int(model.ladder.flow_mask.sum())}


def reproduce(
    seed: int = 0,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
    covariance: Any = None,
) -> list[Comparison]:
    """Return the study's comparisons. No value is sampled, so only ``covariance`` has an effect."""
    ladders = {flow: load_r22(covariance, flow) for flow in (None, "pantheon_plus")}
    published = load_published("expansion")
    rows = []
    for name, settings in load_settings("expansion").items():
        values = {}
        ladder, warning = ladders[settings.get("flow")]
        if ladder:
            ladder = ladder.select(keep=settings["keep"]) if "keep" in settings else ladder
            values = _summarise_best_fit(Model(ladder, **settings.get("options", {})))
        note = f"{settings.get('note', _REFERENCE_NOTE)} {warning}".strip()
        cause = settings.get("cause", UNKNOWN_CAUSE)
        rows += [
            compare_value(f"{name}.{quantity}", value, values.get(quantity), note, cause=cause)
            for quantity, value in published[name]["figures"].items()
        ]
    return rows
