"""Readers of the published supernova, lens and BAO data sets."""

from dataclasses import replace

import numpy as np
import pandas as pd

from fastladder.cosmography.distances import Distances
from fastladder.cosmography.lenses import Lenses
from fastladder.cosmography.supernovae import Supernovae
from fastladder.datasets.catalogue import get_public_files, make_dataset_source
from fastladder.datasets.cosmography_files import read_bao
from fastladder.provenance import Source
from fastladder.tables.matrices import read_matrix, resolve_matrix
from fastladder_data import load_settings

_DR12_SOUND_HORIZON = 147.78  # Mpc; the release tabulates D_M * (this value) / r_d


def load_pantheon() -> Supernovae:
    """Return the Pantheon supernovae, with the release's binned version attached."""
    files = get_public_files("pantheon")

    def read_sample(prefix: str) -> Supernovae:
        # The header names more columns than the rows have.
        columns = np.loadtxt(files[f"{prefix}table"].fetch(), usecols=(1, 2, 4, 5))
        names = ["redshift", "heliocentric_redshift", "magnitude", "error"]
        systematics = read_matrix(files[f"{prefix}systematics"].fetch(), len(columns))
        return Supernovae.from_table(pd.DataFrame(columns, columns=names), systematics=systematics)

    return replace(
        read_sample(""),
        binned=read_sample("binned_"),
        fiducial_magnitude=-19.35,
        ladders=("r16",),
        source=make_dataset_source("pantheon", files),
    )


def load_pantheon_plus() -> Supernovae:
    """Return Pantheon+'s calibrators and its supernovae at z > 0.01."""
    files = get_public_files("pantheon_plus")
    release = pd.read_csv(files["table"].fetch(), sep=r"\s+", dtype={"CID": str})
    names = {"zHD": "redshift", "zHEL": "heliocentric_redshift", "m_b_corr": "magnitude"}
    table = release[list(names)].rename(columns=names)
    table["host_modulus"] = release["CEPH_DIST"].where(release["IS_CALIBRATOR"] == 1)
    retained_mask = ((release["IS_CALIBRATOR"] == 1) | (release["zHD"] > 0.01)).to_numpy()
    covariance = resolve_matrix(files["covariance"].fetch(), len(table))[
        np.ix_(retained_mask, retained_mask)
    ]
    sample = Supernovae.from_table(table[retained_mask], covariance)
    return replace(sample, ladders=("r22",), source=make_dataset_source("pantheon_plus", files))


def load_published_lenses(sample: str) -> Lenses:
    """Return the lenses of ``sample``, a name in ``lenses.toml``."""
    published = load_settings("lenses")
    table = pd.DataFrame(published["lenses"][: published["samples"][sample]])
    return Lenses.from_table(table, Source(sample, credit=tuple(table["credit"])))


def _load_published_bao(survey: str, name: str, fiducial: float | None = None) -> Distances:
    files = {
        role: file for role, file in get_public_files("bao").items() if role.startswith(survey)
    }
    distances = read_bao(files[survey].fetch(), files[f"{survey}_covariance"].fetch(), fiducial)
    return replace(distances, source=replace(make_dataset_source("bao", files), name=name))


def load_dr12() -> Distances:
    """Return the BAO distances of BOSS DR12."""
    return _load_published_bao("dr12", "dr12", _DR12_SOUND_HORIZON)


def load_desi() -> Distances:
    """Return the BAO distances of DESI."""
    return _load_published_bao("desi", "desi")


def load_dr16() -> Distances:
    """Return DR12 below z = 0.6 and DR16, whose luminous red galaxies include the rest of DR12."""
    dr12 = _load_published_bao("dr12", "dr16", _DR12_SOUND_HORIZON)
    dr16 = _load_published_bao("dr16", "dr16")
    return dr12.subset(dr12.rows["redshift"].to_numpy() < 0.6).joined(dr16)
