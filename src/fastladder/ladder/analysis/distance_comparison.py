"""Compare two sets of host distances, such as those from Cepheids and from the TRGB.

Each set is fitted alone, with no supernovae. The Jacobian of its moduli with respect to the anchor
rows y is then J = S X.T inverse(C), where S is its posterior covariance. Two sets share only those
rows, so their covariance is J1 C J2.T, and an anchor's error cancels insofar as both depend on it.
"""

import fnmatch
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from fastladder.errors import InputError, format_names, require_choice
from fastladder.execution.threads import serial_blas
from fastladder.formatting import format_with_error
from fastladder.ladder.analysis.row_removal import attach_data_provenance
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.schema import Kind, Role
from fastladder.ladder.model.model import Model
from fastladder.options.ladder import ROBUST_KINDS
from fastladder.tables.columns import normalise_column_name
from fastladder.validation import Floats, Mask

_CEPHEID_SET_NAME = "cepheids"


@dataclass(frozen=True, repr=False)
class DistanceComparison:
    """The result of ``compare_distances``. Differences are the second set minus the first, in mag.

    Attributes
    ----------
    table
        By common host: ``first``, ``second`` and their ``difference``, each with its ``_sd``.
    covariance
        The covariance matrix of the differences.
    offset, error
        Their mean by generalised least squares, and its error.
    chi2
        The chi-square of the differences about that mean, with (hosts - 1) degrees of freedom.
    """

    labels: tuple[str, str]
    table: pd.DataFrame
    covariance: pd.DataFrame
    offset: float
    error: float
    chi2: float

    def __repr__(self) -> str:
        return (
            f"{self.labels[1]} - {self.labels[0]} = {format_with_error(self.offset, self.error)} "
            f"mag in {len(self.table)} hosts; chi2 = {self.chi2:.1f} about that"
        )


class _HostModuli(NamedTuple):
    """The moduli from one set. ``response`` is S X.T, shape (hosts, the ladder's anchor rows)."""

    mean: pd.Series
    covariance: pd.DataFrame
    response: pd.DataFrame


def _normalise_set_names(names: str | Iterable[str]) -> list[str]:
    return [normalise_column_name(name) for name in ([names] if isinstance(names, str) else names)]


def _get_set_mask(ladder: Ladder, names: list[str]) -> Mask:
    """Return the mask of the rows in the sets ``names``, excluding the anchor rows."""
    indicator = ladder.get_row_mask(Kind.INDICATOR)
    labels = ladder.rows[indicator].filter(["method", "name"])
    valid_names = list(map(str, pd.unique(labels.to_numpy().ravel())))
    mask = np.zeros(len(indicator), dtype=bool)
    if (stars := ladder.get_row_mask(Kind.CEPHEID)).any():
        valid_names.append(_CEPHEID_SET_NAME)
    for name in names:
        matches = fnmatch.filter(valid_names, name)
        require_choice("set of distances", matches[0] if matches else name, valid_names)
        mask[indicator] |= labels.isin(matches).any(axis=1).to_numpy()
        if _CEPHEID_SET_NAME in matches:
            # Include the Milky Way's rows and the constraints on the period-luminosity relation.
            other_rungs = ladder.get_dependency_mask(Role.DISTANCE) | (ladder.routes != "")
            mask |= stars | ~other_rungs
    return mask


def _fit_host_moduli(model: Model, set_mask: Mask, anchor_mask: Mask) -> _HostModuli:
    ladder = model.ladder
    hosts = ladder.rows["host"]
    used_anchor_mask = anchor_mask & hosts.isin(hosts[set_mask]).to_numpy()
    set_model = model.subset(set_mask | used_anchor_mask)
    mean, covariance = set_model.laplace
    columns = {
        parameter.host: column
        for column, parameter in enumerate(set_model.parameters)
        if parameter.role is Role.DISTANCE
    }
    indices = list(columns.values())
    ladder_indices = [ladder.names.index(set_model.names[column]) for column in indices]
    design = (
        ladder.design[np.flatnonzero(anchor_mask)][:, ladder_indices].toarray()
        * used_anchor_mask[anchor_mask, None]
    )
    host_covariance = covariance[np.ix_(indices, indices)]
    return _HostModuli(
        pd.Series(mean[indices], list(columns)),
        pd.DataFrame(host_covariance, list(columns), list(columns)),
        pd.DataFrame(host_covariance @ design.T, list(columns)),
    )


def _make_anchors_gaussian(model: Model) -> Model:
    """Return ``model`` with Gaussian anchors, for which alone the shared error cancels exactly."""
    if not model.likelihood.noise.robust[model.ladder.get_row_mask(Kind.ANCHOR)].any():
        return model
    robust = set(model.ladder.rows["kind"][model.likelihood.noise.robust]) - {Kind.ANCHOR}
    kinds = [name for name, kind in ROBUST_KINDS.items() if kind in robust]
    return model.vary_on_same_sample(robust=kinds or False)


def _fit_mean_offset(differences: Floats, covariance: Floats) -> tuple[float, float, float]:
    weights = np.linalg.solve(covariance, np.ones(len(differences)))
    offset = float(weights @ differences / weights.sum())
    residuals = differences - offset
    chi2 = float(residuals @ np.linalg.solve(covariance, residuals))
    return offset, 1 / math.sqrt(weights.sum()), chi2


@serial_blas
def compare_distances(
    model: Model | Ladder, first: str | Iterable[str], second: str | Iterable[str]
) -> DistanceComparison:
    """Compare the distances that two methods give to the same hosts, and fit their offset.

    ``model`` is a ``Model``, or a ladder to fit as Gaussian. A set is "cepheids", for the ladder's
    own stars, or a method or series of ``Ladder.with_distances``, such as "trgb_jwst" or
    "trgb_jwst_cchp". It may contain wildcards, or be a list. Anchor hosts are not compared.
    """
    model = Model(model) if isinstance(model, Ladder) else model
    if not isinstance(model, Model):
        raise InputError(f"compare_distances takes a Model or Ladder, not {type(model).__name__}.")
    model = _make_anchors_gaussian(model)
    ladder = model.ladder
    names = _normalise_set_names(first), _normalise_set_names(second)
    masks = [_get_set_mask(ladder, item) for item in names]
    if (overlap := masks[0] & masks[1]).any():
        raise InputError(
            f"Both sets hold the rows of {format_names(ladder.rows['name'][overlap].unique())}."
        )
    anchors = ladder.get_row_mask(Kind.ANCHOR) & ladder.get_dependency_mask(Role.DISTANCE)
    first_moduli, second_moduli = (_fit_host_moduli(model, item, anchors) for item in masks)
    anchor_hosts = ladder.rows["host"][anchors]
    hosts = first_moduli.mean.index.intersection(second_moduli.mean.index).difference(
        anchor_hosts, sort=False
    )
    if hosts.empty:
        raise InputError("The two sets have no host in common, other than anchors.")
    covariances = [
        item.covariance.loc[hosts, hosts].to_numpy() for item in (first_moduli, second_moduli)
    ]
    weighted = ladder.covariance.select_rows(anchors).solve(
        second_moduli.response.loc[hosts].to_numpy().T
    )
    cross_covariance = first_moduli.response.loc[hosts].to_numpy() @ weighted
    covariance = covariances[0] + covariances[1] - cross_covariance - cross_covariance.T
    differences = second_moduli.mean[hosts] - first_moduli.mean[hosts]
    columns = {
        "first": first_moduli.mean[hosts],
        "first_sd": np.sqrt(covariances[0].diagonal()),
        "second": second_moduli.mean[hosts],
        "second_sd": np.sqrt(covariances[1].diagonal()),
        "difference": differences,
        "difference_sd": np.sqrt(covariance.diagonal()),
    }
    table = attach_data_provenance(pd.DataFrame(columns).rename_axis("host"), model)
    return DistanceComparison(
        ("+".join(names[0]), "+".join(names[1])),
        table,
        pd.DataFrame(covariance, hosts, hosts),
        *_fit_mean_offset(differences.to_numpy(), covariance),
    )
