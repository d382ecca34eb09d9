"""``compare_noise``: one ladder's model under each kind of noise."""

import math

import pandas as pd

from fastladder.errors import InputError
from fastladder.inference.comparison import apply_common_ranges, compute_evidence
from fastladder.inference.fit import SummaryRow
from fastladder.inference.variants import add_shift_column, build_variants, fit_models
from fastladder.ladder.model.fit import LadderFit
from fastladder.ladder.model.model import Model
from fastladder.ladder.model.standard_variants import make_noise_variants


def _summarise_with_evidence(fit: LadderFit) -> SummaryRow:
    value, error = (math.nan, math.nan) if fit.model.options.clip else compute_evidence(fit)
    return {**fit.summarise_variant(), "log_evidence": value, "log_evidence_error": error}


def compare_noise(
    model: Model,
    *,
    student: float = 4,
    clip: float = 3.3,
    seed: int = 0,
    threads: int | None = None,
) -> pd.DataFrame:
    """Return a table like that of ``variants`` for Gaussian, clipped, Student and robust noise.

    All have the same priors, so that their ``log_evidence`` can be compared. The clipped fit has
    none, since its data are not the same.
    """
    if not isinstance(model, Model):
        kind = type(model)
        raise InputError(
            f"compare_noise needs a ladder's Model, not a {kind.__module__}.{kind.__name__}."
        )
    changes_by_name = make_noise_variants(student, clip)
    model.options.replace(student=student, clip=clip)  # validates both before any fit
    models = build_variants(
        model,
        {name: {**variant, "keep_rejected": True} for name, variant in changes_by_name.items()},
    )
    same_rows = {
        name: variant
        for name, variant in models.items()
        if isinstance(variant, Model) and not variant.options.clip
    }
    models |= {name: entry.model for name, entry in apply_common_ranges(same_rows).items()}
    return add_shift_column(
        fit_models(models, _summarise_with_evidence, seed=seed, threads=threads), model
    )
