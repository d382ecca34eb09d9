"""The Cepheid selection terms: each star's mean gains s times its own error (Percival 2026)."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from fastladder.errors import InputError
from fastladder.galaxies import LOCAL_HOSTS, MILKY_WAY
from fastladder.ladder.components.base import (
    Contribution,
    ModelContext,
    OptionComponent,
    SelectionTerms,
)
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.schema import Kind, Parameter, Role
from fastladder.linalg.normal_equations import NormalEquations
from fastladder.validation import Floats

SELECTION_CITATION = "Percival, arXiv:2607.22425 (selection terms and distance priors)"


class SelectionColumns(NamedTuple):
    """A column of errors per group of Cepheids, (rows, groups). Local Group hosts come last."""

    groups: list[str]
    hosts: list[str]
    distant_count: int  # the number of groups outside the Local Group
    columns: sparse.csr_array


def build_selection_columns(ladder: Ladder) -> SelectionColumns:
    """Return the columns. A group is a host, or a value of the rows' ``group`` (one photometry)."""
    rows = ladder.rows
    stars = rows[ladder.get_row_mask(Kind.CEPHEID) & (rows["host"] != MILKY_WAY)]
    is_local = stars["host"].isin(LOCAL_HOSTS).to_numpy()
    stars = stars.iloc[np.argsort(is_local, kind="stable")]
    labels = stars["host"]
    if "group" in stars:
        labels = stars["group"].replace("", None).fillna(labels)
    codes, groups = pd.factorize(labels)
    row_indices = stars.index.to_numpy()
    errors = np.sqrt(ladder.covariance.variances[row_indices])
    columns = sparse.csr_array((errors, (row_indices, codes)), (len(rows), len(groups)))
    hosts = stars["host"].to_numpy()[np.unique(codes, return_index=True)[1]]
    distant_count = len(np.unique(codes[: np.count_nonzero(~is_local)]))
    return SelectionColumns(list(groups), list(hosts), distant_count, columns)


def build_selection_terms(ladder: Ladder, selection: str, is_local: bool) -> SelectionTerms:
    """Return the parameters of a ``selection`` option; ``is_local`` includes the Local Group."""
    groups, hosts, distant_count, _ = ladder.get_cached(build_selection_columns)
    group_count = len(groups) if is_local else distant_count
    if not group_count:
        raise InputError(
            "Selection terms need Cepheids outside the Local Group. For bare matrices, mark "
            "them as kind 'cepheid' in rows."
        )
    if selection == "shared":
        mixing_matrix = np.zeros((len(groups), 1))
        mixing_matrix[:group_count] = 1.0
        return SelectionTerms((Parameter("s", Role.SELECTION),), mixing_matrix)
    if "" in groups:
        raise InputError(f"selection={selection!r} needs every Cepheid's host in rows.")

    def make_group_parameters(symbol: str, role: Role) -> tuple[Parameter, ...]:
        return tuple(Parameter(f"{symbol}_{groups[k]}", role, hosts[k]) for k in range(group_count))

    terms = SelectionTerms(
        make_group_parameters("s", Role.SELECTION), np.eye(len(groups), group_count)
    )
    if selection == "host":
        return terms
    population = (
        *make_group_parameters("eta", Role.SELECTION_DEVIATION),
        Parameter("s_mean", Role.SELECTION_MEAN),
        Parameter("tau", Role.SELECTION_SPREAD),
    )
    return terms._replace(population_parameters=population)


class CepheidSelection(OptionComponent):
    """The selection terms of ``selection`` and ``local_selection``."""

    option = "selection"

    def build_contribution(self, context: ModelContext) -> Contribution:
        is_local = context.options.local_selection
        return context.ladder.get_cached(_build_contribution, self.value, is_local)


def _build_contribution(ladder: Ladder, selection: str, is_local: bool) -> Contribution:
    terms = build_selection_terms(ladder, selection, is_local)
    return Contribution(selection=terms, citations=(SELECTION_CITATION,))


def build_selection_equations(ladder: Ladder) -> NormalEquations:
    """Return the normal equations with every group's column, which all selection models share."""
    columns = ladder.get_cached(build_selection_columns).columns
    design = sparse.hstack([ladder.design, columns], format="csr")
    return NormalEquations.build(design, ladder.y, ladder.covariance, ladder.reference_point)


def compute_significance(mean: Floats, covariance: Floats) -> float:
    """Return Z, the selection terms' weighted mean over its error; negative for a bright cut."""
    weights = np.linalg.solve(covariance, np.ones(len(mean)))
    return float(weights @ mean / np.sqrt(weights.sum()))
