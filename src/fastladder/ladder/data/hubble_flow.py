"""The redshift data of a ladder: supernovae in the Hubble flow, and the redshifts of hosts.

A flow row relates the supernovae's absolute magnitude to H0. A host's redshift is stored on each
of that host's rows.
"""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from fastladder.distances import DECELERATION, JERK, SPEED_OF_LIGHT, compute_reference_distance
from fastladder.errors import InputError, format_names
from fastladder.execution.threads import serial_blas
from fastladder.ladder.data.schema import (
    H0,
    SUPERNOVA_MAGNITUDE,
    SUPERNOVA_ROUTE,
    Kind,
    MagnitudeSystem,
    Parameter,
    Role,
    get_column_indices,
    get_kind_mask,
)
from fastladder.ladder.data.system import LinearSystem
from fastladder.linalg.covariance import Covariance
from fastladder.linalg.structure import as_covariance
from fastladder.tables.columns import Columns
from fastladder.tables.matrix_checks import align_covariance, validate_row_order
from fastladder.tables.supernova_columns import read_supernova_errors, resolve_supernova_columns
from fastladder.units import strip_unit
from fastladder.validation import Floats, Mask, as_floats

# Below this range, peculiar motion dominates. A model may allow a narrower one.
_FLOW_REDSHIFT_RANGE = (0.002, 10.0)
_DEFAULT_VELOCITY_ERROR = 240.0  # km/s
DEFAULT_NAME_PREFIX = "flow_"  # with a number, the name of a supernova that has none


class Reduction(NamedTuple):
    """The cosmography that converts the Hubble flow's redshifts to H0. The defaults are SH0ES's.

    Attributes
    ----------
    q0, j0
        The deceleration and jerk of a flat universe.
    redshift
        The flow's weighted mean, for rows that have no redshifts of their own, as an intercept has
        none. The default is that of R22's supernovae, weighted as in their intercept.
    """

    q0: float = DECELERATION
    j0: float = JERK
    redshift: float = 0.0604

    def compute_modulus(self, z: Floats) -> Floats:
        """Return the distance modulus plus 5 log10 H0, which is subtracted from a flow row."""
        return 25 + 5 * np.log10(compute_reference_distance(z, self.q0, self.j0))


@dataclass(frozen=True, eq=False)
class HubbleFlow:
    """Supernovae with redshifts, in place of a fixed intercept.

    Attributes
    ----------
    table
        ``redshift`` (CMB frame), ``magnitude`` and ``error``; optionally ``name``,
        ``heliocentric_redshift``, and a ``peculiar_velocity`` (receding, km/s) to correct for.
        Rows with one name are light curves of one supernova; unnamed rows are "flow_1" and so on.
        Past a redshift of 0.8, the model needs an ``expansion``.
    covariance
        Of the magnitudes, in place of ``error``.
    q0, j0
        The deceleration and jerk of a flat universe.
    velocity_error
        The residual peculiar velocity, in km/s. Default: 240, but 0 with a covariance matrix,
        which is assumed to include it.
    magnitude_system
        The band of the magnitudes, "B" or "V". It must be that of the ladder's calibrators.
    """

    table: Any
    covariance: Any = None
    _: KW_ONLY
    q0: float = DECELERATION
    j0: float = JERK
    velocity_error: float | None = None
    magnitude_system: str = "B"

    def __post_init__(self) -> None:
        if self.velocity_error is None:
            is_matrix = isinstance(self.covariance, Covariance) or np.ndim(self.covariance) == 2
            vars(self)["velocity_error"] = 0.0 if is_matrix else _DEFAULT_VELOCITY_ERROR
        vars(self)["velocity_error"] = strip_unit("velocity_error", self.velocity_error, "km/s")

    def require_compatible(self, parameters: Sequence[Parameter], system: MagnitudeSystem) -> None:
        """Raise ``InputError`` unless a ladder with these parameters and band can use this flow."""
        if not {SUPERNOVA_MAGNITUDE, H0} <= set(parameters):
            raise InputError("A Hubble flow needs the parameters M_B and 5logH0.")
        if (band := MagnitudeSystem.from_name(self.magnitude_system)) is not system:
            raise InputError(
                f"The ladder's supernovae are in the {system} band and the Hubble flow's in the "
                f"{band} band, so they have no absolute magnitude in common. If either band is "
                "wrong, set its magnitude_system."
            )

    def build_system(self) -> LinearSystem:
        """Return one row per supernova: m - 5 log10(H0 d_L) - 25 = M_B - 5 log10 H0."""
        table = resolve_supernova_columns("Hubble flow", self.table)
        dispersion = self.velocity_error or 0.0
        is_plausible = abs(self.q0) < 3 and abs(self.j0) < 10 and 0 <= dispersion < 3000
        if not (len(table) and is_plausible):
            raise InputError(
                "A Hubble flow needs rows, |q0| < 3, |j0| < 10, and a velocity_error from 0 to "
                f"3000 km/s; got {len(table)} rows, q0={self.q0}, j0={self.j0} and "
                f"velocity_error={self.velocity_error}."
            )
        observed = table.read_in_range("redshift", *_FLOW_REDSHIFT_RANGE)
        heliocentric = table.read_optional("heliocentric_redshift", *_FLOW_REDSHIFT_RANGE, observed)
        velocity = table.read_optional("peculiar_velocity", -3000, 3000, 0.0)
        z = (observed - velocity / SPEED_OF_LIGHT) / (1 + velocity / SPEED_OF_LIGHT)
        table.raise_if_any(z <= 0, "peculiar_velocity", "makes the corrected redshift <= 0")
        inconsistent_mask = abs((1 + heliocentric) / (1 + observed) - 1) > 0.02
        table.raise_if_any(
            inconsistent_mask,
            "heliocentric_redshift",
            "differs from redshift by more than 0.02 (1 + z)",
        )
        problem = f"is too high for q0 = {self.q0} and j0 = {self.j0}"
        table.raise_if_any(
            compute_reference_distance(z, self.q0, self.j0) <= 0, "redshift", problem
        )
        frame_correction = 5 * np.log10((1 + heliocentric) / (1 + z))
        y = (
            table.read_magnitudes("magnitude")
            - frame_correction
            - Reduction(self.q0, self.j0).compute_modulus(z)
        )
        matrix = align_covariance(table, self.covariance)
        validate_row_order(table, matrix)
        covariance = read_supernova_errors(table) ** 2 if matrix is None else matrix
        velocity_errors = 5 / math.log(10) * np.log1p(dispersion / (SPEED_OF_LIGHT * z))
        default_names = np.strings.add(DEFAULT_NAME_PREFIX, np.arange(1, len(y) + 1).astype(str))
        names = table.read_optional_text("name", default_names)
        return LinearSystem(
            y,
            sparse.csr_array(np.tile([1.0, -1.0], (len(y), 1))),
            _add_velocity_variances(covariance, velocity_errors**2),
            (SUPERNOVA_MAGNITUDE, H0),
            pd.DataFrame(
                {
                    "kind": Kind.SUPERNOVA.value,
                    "host": "",
                    "name": np.where(names == "", default_names, names),
                    "redshift": z,
                }
            ),
        )


def _add_velocity_variances(covariance: Any, variances: Floats) -> Covariance:
    """Return ``covariance`` plus a diagonal. A matrix may be singular before the sum."""
    row_count = len(variances)
    if np.ndim(covariance) == 2 and np.shape(covariance) == (row_count, row_count):
        return as_covariance(as_floats("covariance", covariance) + np.diag(variances), row_count)
    return as_covariance(covariance, row_count).add_diagonal(variances)


@serial_blas
def compute_redshift_weights(flow: LinearSystem, reduction: Reduction) -> tuple[Floats, Floats]:
    """Return the flow's redshifts and normalised weights. See ``Ladder.flow_sample``.

    With x the design's column for H0, the weights are proportional to x (C^-1 x).
    """
    if "redshift" not in flow.rows or flow.rows["redshift"].isna().any():
        return np.array([reduction.redshift]), np.ones(1)
    column = flow.design[:, get_column_indices(flow.parameters, Role.H0)]
    weights = (column.toarray() * flow.covariance.solve_sparse(column).toarray())[:, 0]
    return flow.rows["redshift"].to_numpy(float), weights / weights.sum()


REQUIRED_HOST_COLUMNS = ("host", "redshift")
OPTIONAL_HOST_COLUMNS = ("redshift_error", "peculiar_velocity", "ra", "dec")
HOST_COLUMN_SYNONYMS = {
    "redshift": ("zcmb", "z_cmb"),
    "redshift_error": ("zcmberr", "zcmb_err", "z_cmb_err"),
    "peculiar_velocity": ("vpec", "v_pec"),
}
# The column of a ladder's rows that stores each column of a hosts table.
HOST_ROW_COLUMNS = {
    "redshift": "host_redshift",
    "redshift_error": "host_redshift_error",
    "peculiar_velocity": "host_velocity",
    "ra": "host_ra",
    "dec": "host_dec",
}
MAX_HOST_REDSHIFT = 0.05
_REDSHIFT_HINT = "give z in the CMB's frame, not cz"


def read_host_redshifts(table: Any) -> pd.DataFrame:
    """Return the validated table, indexed by host. Errors default to 0, other columns to NaN."""
    columns = Columns("hosts", table).apply_synonyms(HOST_COLUMN_SYNONYMS)
    if "redshift" not in columns and "zhd" in columns:
        raise InputError(
            f"{columns.source} has zHD, which already includes a velocity correction. Give zCMB, "
            "and the correction as peculiar_velocity."
        )
    hosts = pd.Index(columns.read_hosts(), name="host")
    columns.raise_if_any(hosts.duplicated(), "host", "is listed twice")
    values = {
        "redshift": columns.read_in_range("redshift", -0.01, MAX_HOST_REDSHIFT, _REDSHIFT_HINT),
        "redshift_error": columns.read_optional("redshift_error", 0, 0.01, 0.0, allow_missing=True),
        "peculiar_velocity": columns.read_optional(
            "peculiar_velocity", -5000, 5000, allow_missing=True
        ),
        "ra": columns.read_optional("ra", 0, 360, allow_missing=True),
        "dec": columns.read_optional("dec", -90, 90, allow_missing=True),
    }
    return pd.DataFrame(values, hosts)


def join_host_redshifts(rows: pd.DataFrame, table: Any) -> pd.DataFrame:
    """Return ``rows`` with the values of ``table``. Hosts that it omits keep their values."""
    redshifts = read_host_redshifts(table)
    is_listed = rows["host"].isin(redshifts.index)
    if not is_listed.any():
        raise InputError(
            f"The hosts table has {format_names(redshifts.index)}, and the ladder has none of "
            "those."
        )
    return rows.assign(
        **{
            column: rows["host"].map(redshifts[name]).where(is_listed, rows.get(column, np.nan))
            for name, column in HOST_ROW_COLUMNS.items()
        }
    )


def get_host_redshifts(rows: pd.DataFrame) -> pd.DataFrame:
    """Return a table with one row for each host that has a redshift, in the order of ``rows``."""
    table = rows.reindex(columns=["host", *HOST_ROW_COLUMNS.values()])
    table = (
        table.dropna(subset=HOST_ROW_COLUMNS["redshift"]).drop_duplicates("host").set_index("host")
    )
    return (
        table.astype(float).set_axis(list(HOST_ROW_COLUMNS), axis=1).fillna({"redshift_error": 0.0})
    )


def get_two_rung_mask(rows: pd.DataFrame, keep_calibrators: bool) -> Mask:
    """Return the mask of the rows on no ``route``, optionally with the Type Ia calibrators."""
    shared_mask = (rows["route"] == "").to_numpy()
    if not keep_calibrators:
        return shared_mask
    calibrator_mask = ((rows["route"] == SUPERNOVA_ROUTE) & (rows["host"] != "")).to_numpy()
    return shared_mask | (calibrator_mask & get_kind_mask(rows, Kind.SUPERNOVA))
