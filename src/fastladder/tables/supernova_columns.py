"""Read tables of Type Ia supernovae with the headings of Pantheon, Pantheon+, DES and Union3."""

from typing import Any

import numpy as np

from fastladder.errors import InputError
from fastladder.tables.columns import Columns, normalise_column_name
from fastladder.tables.matrix_checks import validate_row_order, validate_systematics
from fastladder.validation import Floats, as_floats

MAX_MEDIAN_VARIANCE = 1.0  # mag^2, of the median supernova; an inverse has tens

_MIN_ERROR_RATIO = 0.4  # of the table's errors, in a total covariance; Pantheon+ has 0.72
_MAX_ERROR_RATIO = 10.0
_CORRECTED_REDSHIFT = "zhd"  # peculiar motion is already taken out of it
_VELOCITY_SYNONYMS = ("velocity", "vpec", "v_pec")
_APPARENT_SYNONYMS = {
    "name": ("cid", "snid"),
    "redshift": (_CORRECTED_REDSHIFT, "zcmb", "z_cmb"),
    "heliocentric_redshift": ("zhel", "z_hel", "zhelio", "z_helio", "heliocentric"),
    "magnitude": ("m_b_corr",),
    "error": ("m_b_corr_err_diag",),
    "host_modulus": ("ceph_dist",),
}
_MODULUS_SYNONYMS = {
    "magnitude": ("mu", "mu_sh0es"),
    "error": ("muerr_final", "muerr", "mu_sh0es_err_diag"),
}
_COSMOMC_SYNONYMS = {"magnitude": ("mb",), "error": ("dmb",)}
SYNONYMS = {
    name: (*others, *_MODULUS_SYNONYMS.get(name, ()), *_COSMOMC_SYNONYMS.get(name, ()))
    for name, others in _APPARENT_SYNONYMS.items()
}


def resolve_supernova_columns(description: str, table: Any, moduli: bool = False) -> Columns:
    """Return the table with standard column names.

    With ``moduli``, a distance modulus is accepted in place of the magnitude.
    """
    columns = Columns(description, table).apply_synonyms(_APPARENT_SYNONYMS)
    if moduli:
        columns = columns.apply_synonyms(_MODULUS_SYNONYMS)
    if "dmb" in columns:  # elsewhere, mB is the light curve's peak before any correction
        is_unstandardised = (
            "magnitude" not in columns and "x1" in columns and columns.coerce_numbers("x1").any()
        )
        if is_unstandardised:
            raise InputError(
                f"{columns.source} has stretches in 'x1', so 'mb' is not standardised. If it is, "
                'give magnitude = "mb" in the table\'s columns setting.'
            )
        columns = columns.apply_synonyms(_COSMOMC_SYNONYMS)
    if normalise_column_name(columns.get_heading("redshift")) != _CORRECTED_REDSHIFT:
        if not moduli:
            columns.has_column("peculiar_velocity", *_VELOCITY_SYNONYMS)
    elif "peculiar_velocity" in columns:
        raise InputError(
            f"{columns.source}: zHD is already corrected for peculiar motion, so "
            f"'{columns.get_heading('peculiar_velocity')}' would correct it twice. Leave that "
            "column out, or take zCMB for the redshift."
        )
    return columns


def read_supernova_errors(columns: Columns) -> Floats:
    """Return the errors in magnitudes. DES gives contaminants hundreds, so none is too large."""
    return columns.read_numbers("error", positive=True)


def read_host_moduli(columns: Columns) -> Floats:
    """Return the host moduli, NaN except for calibrators. Pantheon+ writes -9 and has a flag."""
    moduli = np.full(len(columns), np.nan)
    if columns.has_column("host_modulus"):
        calibrator_mask = columns.get_nonempty_mask("host_modulus") & ~(
            columns.coerce_numbers("host_modulus") < 0
        )
        if "is_calibrator" in columns:
            calibrator_mask &= columns.read_flags("is_calibrator")
        hint = "leave the cell empty except in calibrators"
        moduli[calibrator_mask] = columns.select_rows(calibrator_mask).read_in_range(
            "host_modulus", 15.0, 45.0, hint
        )
    return moduli


def validate_covariance_scale(
    columns: Columns, matrix: Any, is_total: bool, inverse_setting: str
) -> None:
    """Raise ``InputError`` if the diagonal is implausible, or contradicts the table's errors.

    ``is_total`` is False for a matrix of systematics. ``inverse_setting`` is the name of the
    setting that takes an inverse, for the message.
    """
    values = as_floats("covariance", getattr(matrix, "variances", matrix))
    diagonal = values.diagonal() if values.ndim == 2 else values
    if diagonal.shape != (len(columns),) or not (diagonal >= 0).all():
        return  # reported when the matrix is factorised
    errors = columns.coerce_numbers("error") if "error" in columns else np.zeros(len(columns))
    has_error = errors > 0  # Union3 has zeros
    error_ratio = (
        np.median(np.sqrt(diagonal[has_error]) / errors[has_error]) if has_error.any() else None
    )
    if error_ratio > _MAX_ERROR_RATIO if error_ratio else np.median(diagonal) > MAX_MEDIAN_VARIANCE:
        raise InputError(
            f"The covariance gives the supernovae of {columns.source} a typical error of "
            f"{np.median(diagonal) ** 0.5:.3g} mag, which is implausibly large. If it is the "
            f"inverse, give it as {inverse_setting}."
        )
    if is_total and error_ratio is not None and error_ratio < _MIN_ERROR_RATIO:
        raise InputError(
            f"The covariance's diagonal is far below the errors in {columns.source}. If it holds "
            'only systematics, give it as those; if it is the total, give error = "" in the '
            "table's columns setting."
        )
    (validate_row_order if is_total else validate_systematics)(columns, matrix)
