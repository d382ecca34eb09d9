"""Pantheon+ on R22's ladder: add its redshifts, or replace R22's supernovae with its own."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse

from fastladder.datasets.catalogue import get_public_files, make_dataset_source
from fastladder.errors import InputError
from fastladder.execution.threads import serial_blas
from fastladder.ladder.data.hubble_flow import HubbleFlow
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.schema import (
    H0,
    SUPERNOVA_MAGNITUDE,
    Kind,
    Role,
    make_distance_parameter,
)
from fastladder.ladder.data.system import LinearSystem, concatenate_systems, encode_one_hot
from fastladder.linalg.structure import as_covariance
from fastladder.tables.matrices import resolve_matrix
from fastladder.validation import Floats

_MIN_REDSHIFT = 0.01  # of the release's cosmological fits
_COLUMNS = {
    "CID": "supernova",
    "IDSURVEY": "survey",
    "zHD": "redshift",
    "zHEL": "heliocentric_redshift",
    "m_b_corr": "magnitude",
    "RA": "ra",
    "DEC": "dec",
    "zCMB": "host_redshift",
    "zCMBERR": "host_redshift_error",
    "VPEC": "host_velocity",
    "IS_CALIBRATOR": "calibrator",
    "USED_IN_SH0ES_HF": "in_sh0es",
}
_R22_SUPERNOVA_NAMES = {
    "2008fv_comb": "2008fv",
    "ASASSN-15so": "ASASSN15so",
    "2005df_ANU": "2005df",
}
# The release's other supernovae with two CIDs: each pair has one position, redshift and peak date.
_SUPERNOVA_ALIASES = {
    "7876": "2005ir",
    "17186": "2007hx",
    "370356": "2012bh",
    "1261579": "580104",
    "SN2016coj": "2016coj",
    "AT2016fbk": "2016fbk",
    "AT2017cfd": "2017cfd",
    "ATLAS16cpu": "2016ffh",
    "ATLAS16dqf": "2016hpw",
}
# Two hosts' supernovae disagree on the redshift. Without these, they match Stiskalek et al.'s.
_HOST_REDSHIFT_EXCLUSIONS = ("2001el", "2021hpr")


def read_release() -> pd.DataFrame:
    """Return the 1701 light curves, with each supernova under its R22 name."""
    path = get_public_files("pantheon_plus")["table"].fetch()
    text_types = {"CID": str, "IDSURVEY": str}
    table = pd.read_csv(path, sep=r"\s+", usecols=list(_COLUMNS), dtype=text_types)
    table = table.rename(columns=_COLUMNS).astype({"calibrator": bool, "in_sh0es": bool})
    table["name"] = table["supernova"] + "_" + table["survey"]
    table["supernova"] = table["supernova"].replace(_R22_SUPERNOVA_NAMES | _SUPERNOVA_ALIASES)
    return table


def _add_file_hashes(ladder: Ladder, *roles: str) -> Ladder:
    """Return ``ladder`` with the hashes of the Pantheon+ files ``roles`` in its source."""
    files = get_public_files("pantheon_plus")
    hashes = make_dataset_source("pantheon_plus", {role: files[role] for role in roles}).files
    return replace(ladder, source=replace(ladder.source, files={**ladder.source.files, **hashes}))


def _get_calibrator_hosts(ladder: Ladder) -> pd.Series:
    """Return the host of each calibrator, indexed by supernova."""
    calibrators = ladder.rows[ladder.get_row_mask(Kind.SUPERNOVA) & ~ladder.flow_mask]
    return calibrators.groupby("supernova")["host"].first()


def add_redshifts(ladder: Ladder, release: pd.DataFrame) -> Ladder:
    """Return ``ladder`` with the flow's redshifts, and the positions and redshifts of hosts.

    Only flow rows have a ``redshift``, so a cut on that column does not remove calibrators.
    """
    rows = ladder.rows.copy()
    redshifts = release.set_index("name")["redshift"]
    rows["redshift"] = rows["name"][ladder.flow_mask].map(redshifts)
    supernovae = release.groupby("supernova").first()
    for name in ("ra", "dec"):
        rows[name] = rows[name].fillna(rows["supernova"].map(supernovae[name]))
    hosts = supernovae.groupby(
        _get_calibrator_hosts(ladder).drop(list(_HOST_REDSHIFT_EXCLUSIONS))
    ).first()
    hosts = hosts.rename(columns={"ra": "host_ra", "dec": "host_dec"})
    for name in ("host_redshift", "host_redshift_error", "host_velocity", "host_ra", "host_dec"):
        rows[name] = rows["host"].map(hosts[name])
    return _add_file_hashes(replace(ladder, rows=rows), "table")


def _compute_modulus_covariance(stars: Ladder, hosts: list[str]) -> Floats:
    """Return the covariance of the moduli of ``hosts``, in a Gaussian fit with flat priors."""
    columns = {stars.parameters[index].host: index for index in stars.columns_of(Role.DISTANCE)}
    indices = [columns[host] for host in hosts]
    return np.linalg.inv(stars.equations.matrix)[np.ix_(indices, indices)]


@serial_blas
def replace_supernovae(ladder: Ladder, release: pd.DataFrame) -> Ladder:
    """Return ``ladder`` with Pantheon+'s calibrators and flow; R22's are an earlier reduction."""
    calibrators = release[release["calibrator"]]
    flow = release[~release["calibrator"] & (release["redshift"] > _MIN_REDSHIFT)]
    hosts = calibrators["supernova"].map(_get_calibrator_hosts(ladder))
    membership, host_names = encode_one_hot(hosts)
    stars = ladder.subset(~ladder.get_row_mask(Kind.SUPERNOVA))

    # The release includes the Cepheid errors in the calibrators' block; here Cepheids are rows.
    supernovae = pd.concat([calibrators, flow])
    matrix = resolve_matrix(get_public_files("pantheon_plus")["covariance"].fetch(), len(release))
    matrix = matrix[np.ix_(supernovae.index, supernovae.index)]
    calibrator_slice = slice(len(calibrators))
    matrix[calibrator_slice, calibrator_slice] -= (
        membership @ _compute_modulus_covariance(stars, host_names) @ membership.T
    )
    try:
        covariance = as_covariance(matrix, len(supernovae))
    except InputError:
        raise InputError(
            "Pantheon+'s covariance holds the errors of R22's Cepheid distances, which must be "
            "taken out. This R22 covariance gives larger errors than it holds: use the release's."
        ) from None

    table = flow[["redshift", "heliocentric_redshift", "magnitude"]]
    reduced = HubbleFlow(table, np.ones(len(flow))).build_system()
    design = sparse.block_array(
        [
            [membership, sparse.csr_array(np.tile([1.0, 0.0], (len(calibrators), 1)))],
            [None, reduced.design],
        ],
        format="csr",
    )
    rows = supernovae[["name", "supernova"]].assign(
        kind=Kind.SUPERNOVA.value,
        host=hosts.reindex(supernovae.index, fill_value=""),
        sample=flow["in_sh0es"].map({True: "sh0es", False: "other"}),
    )
    parameters = (*map(make_distance_parameter, host_names), SUPERNOVA_MAGNITUDE, H0)
    y = np.r_[calibrators["magnitude"], reduced.y]
    system = concatenate_systems(
        stars.system, LinearSystem(y, design, covariance, parameters, rows)
    )
    return _add_file_hashes(ladder.with_system(system), "covariance")
