"""The table of a Type II-P model's variants, with the columns specific to this family."""

from collections.abc import Iterable, Mapping

import pandas as pd

from fastladder.execution.threads import ProgressCallback
from fastladder.inference.fit import SummaryRow
from fastladder.inference.variants import fit_models
from fastladder.type2.model import CandleFit, Model, require_type2_model


def summarise_candle_fit(fit: CandleFit) -> SummaryRow:
    """Return the supernova counts, H0, the median coefficients and the residual scatters."""
    is_calibrator = fit.model.sample.calibrator
    row: SummaryRow = {
        "hubble_flow": int((~is_calibrator).sum()),
        "calibrators": int(is_calibrator.sum()),
    }
    if fit.model.h0_parameter:
        row |= {"H0": fit.h0.q50, "H0_q16": fit.h0.q16, "H0_q84": fit.h0.q84}
    return row | fit.summarise_standardisation()


def standard_variants(model: Model, without: str | Iterable[str] = ()) -> dict[str, Model]:
    """Build ``model`` itself, as "fiducial", and each standard variant that differs from it.

    Each supernova named in ``without`` is also excluded in turn. Returns the models by name.
    """
    require_type2_model(model, "type2.standard_variants")
    return model.get_standard_variants(without)


def variants(
    models: Model | Mapping[str, Model],
    draws: int = 10_000,
    seed: int = 0,
    threads: int | None = None,
    *,
    progress: ProgressCallback | None = None,
) -> pd.DataFrame:
    """Fit variants of a model, and tabulate them.

    Variants share their data, so their spread is not a systematic error. ``fl.variants`` fits the
    same variants, and gives the columns that all model families share.

    Parameters
    ----------
    models
        One model, for its ``standard_variants``, or any models by name.

    Returns
    -------
    pandas.DataFrame
        A row per variant: the supernova counts, the median H0 and its interval, the coefficients,
        the residual scatters and the mean squared residual.
    """
    by_name = dict(models) if isinstance(models, Mapping) else standard_variants(models)
    for model in by_name.values():
        require_type2_model(model, "type2.variants")
    table = fit_models(by_name, summarise_candle_fit, draws, seed, threads, progress)
    return table.rename_axis("variant")
