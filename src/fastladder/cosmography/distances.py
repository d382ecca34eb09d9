"""Cosmological distances: flat Lambda-CDM predictions, and log-normal lens and BAO data."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import linalg

from fastladder.distances import SPEED_OF_LIGHT
from fastladder.errors import InputError, format_names
from fastladder.gp import Prediction
from fastladder.linalg.structure import as_covariance
from fastladder.provenance import Source
from fastladder.tables.columns import Columns, normalise_column_name
from fastladder.tables.matrix_checks import align_covariance, validate_row_order
from fastladder.validation import Floats, Integers, Mask, as_floats, format_position
from fastladder_kernels.maths import distances as compiled
from fastladder_kernels.runtime.simd import pad_size
from fastladder_kernels.simulation import agreement

LN10 = math.log(10)
REDSHIFT_LIMITS = (1e-4, 10.0)
H0_LIMITS = (20.0, 200.0)
MAX_DISTANCES = 2000


def as_redshifts(redshifts: ArrayLike) -> Floats:
    """Return ``redshifts`` as a non-empty vector within ``REDSHIFT_LIMITS``."""
    values = np.array(as_floats("redshifts", redshifts), ndmin=1)
    if values.ndim != 1 or not len(values):
        raise InputError(f"redshifts must be a vector of numbers, not of shape {values.shape}.")
    is_invalid = ~((values >= REDSHIFT_LIMITS[0]) & (values <= REDSHIFT_LIMITS[1]))
    if is_invalid.any():
        raise InputError(
            f"The redshift at {format_position(is_invalid)} is {values[is_invalid][0]}, outside "
            f"{REDSHIFT_LIMITS[0]:g} to {REDSHIFT_LIMITS[1]:g}."
        )
    return values


def as_measurement(name: str, pair: Any, low: float, high: float) -> tuple[float, float]:
    """Return ``pair`` as a value between ``low`` and ``high`` and its error."""
    values = as_floats(name, pair)
    if values.shape != (2,) or not (low <= values[0] <= high and 0 <= values[1] < abs(values[0])):
        raise InputError(
            f"{name} must be a value from {low:g} to {high:g} and its error, not {pair!r}."
        )
    return float(values[0]), float(values[1])


class Observables:
    """Distances as functions of the comoving distance D_M at some ``redshifts``, in flat space.

    Each is D_M(z), or D_M(z) / (1 + z) if ``angular``, or with ``sources`` a time-delay distance.
    """

    def __init__(self, z: Floats, sources: Floats | None = None, angular: bool = False) -> None:
        self.redshifts = z if sources is None else np.r_[z, sources]
        lens_indices = np.arange(len(z))
        source_indices = (
            np.full(len(z), compiled.NO_SOURCE) if sources is None else lens_indices + len(z)
        )
        self.pairs: Integers = np.column_stack([lens_indices, source_indices])
        self.offsets = -np.log10(1 + z) if angular else np.zeros(len(z))
        self.quadrature = compiled.build_quadrature(self.redshifts, SPEED_OF_LIGHT)

    def evaluate_flat_lcdm(self, omega_m: ArrayLike) -> tuple[Floats, Floats]:
        """Return log10 of the distances at H0 = 1, and its derivative by Omega_m.

        Both have shape (len(omega_m), distances). Radiation is neglected.
        """
        omega_m = np.array(omega_m, dtype=float, ndmin=1)
        count = len(self.pairs)
        out = np.empty((len(omega_m), 2, pad_size(count)))
        compiled.fill_observables(self.quadrature, self.pairs, omega_m, out)
        return out[:, 0, :count] + self.offsets, out[:, 1, :count]

    def propagate(self, comoving: Prediction) -> Prediction:
        """Propagate log10 D_M at ``redshifts`` to the distances, to first order.

        The mean is NaN where a source is not behind its lens.
        """
        count = len(self.pairs)
        mean = np.empty(count)
        lower = np.zeros((count, count))
        agreement.propagate_covariance(
            *map(np.ascontiguousarray, comoving), self.pairs, mean, lower
        )
        return Prediction(mean + self.offsets, lower + np.tril(lower, -1).T)


@dataclass(frozen=True, eq=False)
class Distances:
    """Measured distances of one kind.

    Attributes
    ----------
    kind
        "time_delay" for D_dt, "lens" for the lens's angular diameter distance, both in Mpc, or
        "bao" for D_M / r_d.
    rows
        A DataFrame with ``name`` and ``redshift``, and for time delays ``source_redshift``.
    mean, covariance
        The moments of the base-10 logarithms, which are jointly normal.
    source
        The provenance of the data.
    """

    kind: str
    rows: pd.DataFrame
    mean: Floats
    covariance: Floats
    source: Source = field(default_factory=Source)

    def __len__(self) -> int:
        return len(self.mean)

    def __repr__(self) -> str:
        return f"<Distances: {len(self)} of kind {self.kind!r}>"

    @property
    def sd(self) -> Floats:
        return np.sqrt(self.covariance.diagonal())

    @property
    def observables(self) -> Observables:
        sources = self.rows["source_redshift"].to_numpy() if self.kind == "time_delay" else None
        return Observables(self.rows["redshift"].to_numpy(), sources, angular=self.kind == "lens")

    def subset(self, keep: Mask) -> Self:
        """Return the distances that the boolean mask ``keep`` selects."""
        rows = self.rows[keep].reset_index(drop=True)
        covariance = self.covariance[keep][:, keep]
        return replace(self, rows=rows, mean=self.mean[keep], covariance=covariance)

    def joined(self, other: Distances) -> Self:
        """Append the independent distances ``other``, which must be of the same kind."""
        if other.kind != self.kind:
            raise InputError(f"{self.kind} and {other.kind} distances cannot be tested jointly.")
        return replace(
            self,
            rows=pd.concat([self.rows, other.rows], ignore_index=True),
            mean=np.r_[self.mean, other.mean],
            covariance=linalg.block_diag(self.covariance, other.covariance),
            source=self.source.append_history("joined", other.source.to_dict()),
        )

    def biased(self, factor: float = 1.0, *, slope: float = 0.0, errors: float = 1.0) -> Self:
        """Scale the distances by ``factor * (1 + slope * (z - mean z))``, errors by ``errors``."""
        z = self.rows["redshift"].to_numpy()
        factors = factor * (1 + slope * (z - z.mean()))
        if not (np.isfinite(factors).all() and factors.min() > 0 and 0 < errors < math.inf):
            raise InputError(
                f"factor={factor}, slope={slope} and errors={errors} must keep every distance "
                "and error positive and finite."
            )
        return replace(
            self,
            mean=self.mean + np.log10(factors),
            covariance=self.covariance * errors**2,
            source=self.source.set_history(
                bias={"factor": factor, "slope": slope, "errors": errors}
            ),
        )


class Cosmology(NamedTuple):
    """A flat Lambda-CDM universe."""

    h0: float
    omega_m: float

    def predict_observables(self, observables: Observables) -> Floats:
        """Return log10 of ``observables`` in Mpc."""
        return observables.evaluate_flat_lcdm(self.omega_m)[0][0] - math.log10(self.h0)

    def log_distance(self, redshifts: ArrayLike) -> Floats:
        """Return log10 of the comoving distance in Mpc."""
        return self.predict_observables(Observables(as_redshifts(redshifts)))

    def modulus(self, redshifts: ArrayLike) -> Floats:
        """Return the distance modulus 25 + 5 log10 D_L, with D_L = (1 + z) D_M in Mpc."""
        z = as_redshifts(redshifts)
        return 5 * self.log_distance(z) + (25 + 5 * np.log10(1 + z))

    def compute_modulus_jacobian(self, redshifts: ArrayLike) -> Floats:
        """Return the derivatives of the modulus by 5 log10 H0 and Omega_m: (redshifts, 2)."""
        derivatives = Observables(as_redshifts(redshifts)).evaluate_flat_lcdm(self.omega_m)[1][0]
        return np.column_stack([-np.ones(len(derivatives)), 5 * derivatives])


_TRANSVERSE_BAO_LABELS = ("dm_over_rs", "dm_over_rd", "dm/rs", "dm/rd", "d_m/r_d")
_OTHER_BAO_LABEL_PREFIXES = (
    "dh",
    "d_h",
    "dv",
    "d_v",
    "da",
    "d_a",
    "bao_hz",
    "hz",
    "f_sigma8",
    "fsigma8",
)
_MAX_BAO_RATIO = 150.0  # the whole observable universe is under 100 sound horizons


def bao_distances(
    table: Any,
    covariance: Any = None,
    *,
    fiducial: float | None = None,
    source: Source | None = None,
) -> Distances:
    """Read BAO distances from a table of ``redshift`` and ``value``, which is D_M / r_d.

    Parameters
    ----------
    table
        With a ``quantity`` column, only rows labelled ``DM_over_rs`` or ``DM_over_rd`` are used.
    covariance
        The covariance of all the table's values. Without it, the table needs an ``error`` column.
    fiducial
        The sound horizon in Mpc, if the values are D_M times ``fiducial / r_d``.

    Returns
    -------
    Distances
        log10(D_M / r_d) and its covariance, of kind "bao".
    """
    columns = Columns(
        "BAO", table, units=dict.fromkeys(("value", "error"), "Mpc" if fiducial else "")
    )
    if not 0 < len(columns) <= MAX_DISTANCES:
        raise InputError(
            f"{columns.source} has {len(columns)} rows; it needs 1 to {MAX_DISTANCES}."
        )
    if fiducial is not None and not 50 < fiducial < 300:
        raise InputError(f"fiducial must be a sound horizon of 50 to 300 Mpc; got {fiducial}.")
    if covariance is None:
        if "error" not in columns:
            raise InputError(f"{columns.source} needs a covariance, or a column 'error'.")
        covariance = columns.read_numbers("error", positive=True) ** 2
    else:
        covariance = align_covariance(columns, covariance)
        validate_row_order(columns, covariance)
    is_transverse = _select_transverse_rows(columns)
    matrix = as_covariance(covariance, len(columns)).matrix()[is_transverse][:, is_transverse]
    transverse = columns.select_rows(is_transverse)
    z = transverse.read_in_range("redshift", *REDSHIFT_LIMITS)
    values = transverse.read_numbers("value", positive=True)
    ratios = values / (fiducial or 1.0)
    transverse.raise_if_any(
        ratios > _MAX_BAO_RATIO,
        "value",
        "is too large for D_M / r_d; if it is in Mpc, give the fiducial sound horizon",
    )
    if fiducial:
        transverse.raise_if_any(
            ratios < z, "value", "is not in Mpc; leave out the fiducial sound horizon"
        )
    rows = pd.DataFrame({"name": [f"z = {redshift:g}" for redshift in z], "redshift": z})
    log_covariance = matrix / np.outer(LN10 * values, LN10 * values)
    return Distances("bao", rows, np.log10(ratios), log_covariance, source or Source())


def build_bao_table(distances: Distances) -> tuple[pd.DataFrame, Floats]:
    """Return the table and covariance from which ``bao_distances`` rebuilds ``distances``."""
    if distances.kind != "bao":
        raise InputError(f"These are {distances.kind} distances: use the table of their Lenses.")
    values = 10**distances.mean
    table = distances.rows[["redshift"]].assign(
        value=values, error=LN10 * values * distances.sd, quantity="DM_over_rd"
    )
    return table, distances.covariance * np.outer(LN10 * values, LN10 * values)


def _select_transverse_rows(columns: Columns) -> Mask:
    """Return the mask of the rows that hold D_M / r_d."""
    if "quantity" not in columns:
        is_duplicate = pd.Series(columns.read_numbers("redshift")).duplicated().to_numpy()
        columns.raise_if_any(
            is_duplicate, "redshift", "occurs twice; label the rows in a column 'quantity'"
        )
        return np.ones(len(columns), dtype=bool)
    labels = pd.Series(columns.read_text("quantity")).map(normalise_column_name)
    is_transverse = labels.isin(_TRANSVERSE_BAO_LABELS).to_numpy()
    is_unknown = ~(is_transverse | labels.str.startswith(_OTHER_BAO_LABEL_PREFIXES).to_numpy())
    columns.raise_if_any(
        is_unknown, "quantity", "is not a label such as DM_over_rs, DH_over_rs or DV_over_rs"
    )
    if not is_transverse.any():
        raise InputError(
            f"{columns.source} has no DM_over_rs, only {format_names(labels.unique())}."
        )
    return is_transverse
