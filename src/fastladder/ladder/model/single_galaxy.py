"""The period-luminosity relation of one galaxy alone."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from fastladder.errors import InputError, require_choice
from fastladder.galaxies import normalise_host_name
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.schema import METALLICITY, SLOPE, Kind, Parameter, Role
from fastladder.ladder.data.tables import build_cepheid_rows
from fastladder.ladder.model.model import Model
from fastladder.linalg.covariance import Covariance
from fastladder.linalg.structure import factor_covariance
from fastladder.provenance import Source
from fastladder.tables.column_log import ColumnLog
from fastladder.tables.columns import Columns

_INTERCEPT_PARAMETER = Parameter("A", Role.USER)


def _build_ladder_from_table(table: Any, host: str | None, reddening: float | None) -> Ladder:
    """Return a ladder of the table's stars, whose only parameter is their mean magnitude."""
    column_log = ColumnLog()
    columns = Columns("cepheids", table, column_log=column_log)
    hosts = columns.read_hosts() if "host" in columns else normalise_host_name(host or "unnamed")
    rows = build_cepheid_rows(columns, hosts, reddening)
    y = rows.pop("y").to_numpy()
    variances = rows.pop("error").to_numpy() ** 2
    row_numbers = np.arange(1, len(y) + 1).astype(str)
    rows["name"] = np.where(rows["name"] == "", row_numbers, rows["name"])
    noise = Covariance(variances)
    if "shared_error" in rows:
        shared = rows["shared_error"].to_numpy()
        noise = factor_covariance(variances - shared**2, shared[:, None])
    design = sparse.csr_array(np.ones((len(y), 1)))
    source = Source().set_history(columns=column_log.get_entries())
    return Ladder(y, design, noise, (_INTERCEPT_PARAMETER,), rows, source=source)


def single_galaxy(
    ladder: Any,
    host: str | None = None,
    *,
    metallicity: bool = False,
    reddening: float | None = None,
    **options: Any,
) -> Model:
    """Return a model of one host's Cepheids: ``A + b_W (log10 P - 1)``, and any ``Z_W [O/H]``.

    Parameters
    ----------
    ladder
        A ladder, or a table of Cepheids, which needs no ``host`` column.
    host
        The galaxy to fit, if there are several.
    metallicity
        Whether to fit ``Z_W``.
    reddening
        For a table with a band and a colour: R in the Wesenheit magnitude.
    options
        Those of ``Model``; here the defaults are ``robust=True, scatter="free"``.
    """
    if not isinstance(ladder, Ladder):
        ladder = _build_ladder_from_table(ladder, host, reddening)
    elif reddening is not None:
        raise InputError("A ladder's reddening is set when it is loaded.")
    rows = ladder.rows
    cepheids = ladder.get_row_mask(Kind.CEPHEID)
    hosts = list(rows["host"][cepheids].unique())
    selected_host = (
        hosts[0] if host is None and len(hosts) == 1 else host and normalise_host_name(host)
    )
    require_choice("host", selected_host, hosts)
    stars = ladder.subset(cepheids & (rows["host"] == selected_host).to_numpy())
    if missing := {"period", *(["metallicity"] if metallicity else [])} - set(rows):
        raise InputError(f"The ladder's rows have no column '{missing.pop()}'.")
    columns = {
        _INTERCEPT_PARAMETER: np.ones(len(stars.y)),
        SLOPE: np.log10(stars.rows["period"]) - 1,
    }
    if metallicity:
        columns[METALLICITY] = stars.rows["metallicity"]
    design = sparse.csr_array(np.column_stack(list(columns.values())))
    relation = stars.with_system(stars.system._replace(design=design, parameters=tuple(columns)))
    priors = {name: prior for name, prior in stars.priors.items() if name in relation.names}
    relation = replace(relation, priors=priors, parallaxes=None)
    return Model(relation, **{"robust": True, "scatter": "free", **options})
