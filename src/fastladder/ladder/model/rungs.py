"""The rungs of a fitted ladder, each compared with the fit of those below it."""

import numpy as np
import pandas as pd

from fastladder.distances import LOG_H0_PER_MAGNITUDE
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.schema import Kind, Role
from fastladder.linalg.covariance import find_nonzero_columns
from fastladder.validation import Floats, Mask


def get_lower_rung_mask(ladder: Ladder) -> Mask:
    """Return the rows that depend neither on the Hubble flow nor on the candles that reach it."""
    shared_with_flow = np.zeros(len(ladder.names))
    shared_with_flow[find_nonzero_columns(ladder.design[np.flatnonzero(ladder.flow_mask)])] = 1.0
    shared_with_flow[ladder.columns_of(Role.DISTANCE)] = 0.0
    candles = (
        (abs(ladder.design) @ shared_with_flow > 0)
        & ladder.measured_mask
        & ~ladder.host_distance_mask
    )
    supernovae = ladder.get_row_mask(Kind.SUPERNOVA, Kind.CANDLE) | ladder.get_dependency_mask(
        Role.SUPERNOVA_MAGNITUDE
    )
    return ~(supernovae | candles | ladder.flow_mask)


def tabulate_anchor_rung(ladder: Ladder, residuals: pd.DataFrame) -> pd.DataFrame:
    """Return the excess of each anchor's geometric modulus over the fitted one, in magnitudes.

    The Milky Way's rows give absolute magnitudes, which fall as the modulus rises. Its single
    stars are averaged.
    """
    sign = np.where(ladder.get_dependency_mask(Role.DISTANCE), 1.0, -1.0)
    rows = residuals.assign(excess=sign * residuals["residual"], error=residuals["sigma"])
    anchors = rows.loc[ladder.get_row_mask(Kind.ANCHOR), ["host", "name", "excess", "error"]]
    stars = rows[ladder.scale_setting_mask & ladder.get_row_mask(Kind.CEPHEID)]
    if stars.empty:
        return anchors
    weights = stars["weight"] / stars["error"] ** 2
    host = stars["host"].iloc[0]
    excess = np.average(stars["excess"], weights=weights)
    average = {"host": host, "name": host, "excess": excess, "error": weights.sum() ** -0.5}
    return pd.concat([anchors, pd.DataFrame([average])])


def tabulate_calibrator_rung(
    ladder: Ladder,
    residuals: pd.DataFrame,
    joint_moduli: pd.Series,
    distances: tuple[pd.Series, pd.DataFrame],
) -> pd.DataFrame:
    """Return each calibrator's own modulus, beside its host's in ``distances``.

    ``joint_moduli`` has the hosts' moduli at the point of the ``residuals``.
    """
    moduli, covariance = distances
    errors = pd.Series(np.sqrt(np.diag(covariance)), moduli.index)
    has_distance = residuals["host"].isin(moduli.index)
    candles = ladder.get_row_mask(Kind.SUPERNOVA, Kind.CANDLE) & ~ladder.flow_mask
    rows = residuals.assign(route=ladder.routes)[candles & has_distance]
    hosts = rows["host"]
    calibrator_moduli = hosts.map(joint_moduli) + rows["residual"]
    return rows[["host", "name", "route"]].assign(
        excess=calibrator_moduli - hosts.map(moduli),
        error=rows["sigma"],
        modulus=calibrator_moduli,
        host_modulus=hosts.map(moduli),
        host_error=hosts.map(errors),
    )


def tabulate_flow_rung(
    ladder: Ladder, residuals: pd.DataFrame, coefficients: Floats
) -> pd.DataFrame:
    """Return the H0 that each row of the Hubble flow gives alone, and its excess of modulus."""
    rows = residuals.assign(route=ladder.routes)[ladder.flow_mask]
    if rows.empty:
        return pd.DataFrame()
    (column,) = ladder.columns_of(Role.H0)
    h0_column = ladder.design[:, [column]].toarray()[ladder.flow_mask, 0]
    log_h0_changes = rows["residual"] / h0_column  # in 5 log10 H0
    return rows.filter(["host", "name", "route", "redshift"]).assign(
        excess=-log_h0_changes,
        error=rows["sigma"] / np.abs(h0_column),
        H0=np.exp(LOG_H0_PER_MAGNITUDE * (coefficients[column] + log_h0_changes)),
    )
