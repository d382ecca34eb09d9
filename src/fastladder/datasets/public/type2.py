"""Readers of de Jaeger's Type II-P supernovae, and of the public passbands and spectra."""

import io
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
lazy from astropy.io import votable

from fastladder.datasets.catalogue import get_public_files, make_dataset_source
from fastladder.datasets.spectra import read_spectrum
from fastladder.datasets.type2_files import NETWORK_FLOW_COLUMNS
from fastladder.errors import require_choice
from fastladder.files import read_text
from fastladder.tables.reader import read_headerless
from fastladder.type2.reduction.spectrum import Passband, Spectrum
from fastladder.type2.sample import Sample
from fastladder.type2.tables import STANDARDISED_COLUMN
from fastladder_data import load_settings

BANDS = ("B", "V", "R", "I")
_OUTLIER = "SN2023ixf"
_CALIBRATOR_WARNING = (
    "These calibrators and distances are the Local Distance Network's. They differ from de "
    "Jaeger's own."
)


def load_de_jaeger() -> Sample:
    """Return the sample without SN 2023ixf, which the hierarchical paper rejects as an outlier."""
    full_sample = load_all_de_jaeger()
    caution = f"{_CALIBRATOR_WARNING} SN 2023ixf is left out as an outlier; dejaeger-all keeps it."
    source = replace(full_sample.source, name="dejaeger", caution=caution)
    return replace(full_sample.select(drop=_OUTLIER), source=source, rejected=(_OUTLIER,))


def load_all_de_jaeger() -> Sample:
    """Return de Jaeger's Hubble flow with all of the Local Distance Network's calibrators."""
    files = {role: get_public_files("sn2")[role] for role in ("hubble_flow", "calibrators")}
    names = ["number", "host", "name", STANDARDISED_COLUMN, "magnitude_error"]
    calibrators = pd.read_csv(files["calibrators"].fetch(), sep=r"\s+", comment="#", names=names)
    hosts = load_settings("type2")["hosts"]
    calibrators[["modulus", "modulus_error", "method"]] = [
        hosts[host] for host in calibrators["host"]
    ]
    flow = read_headerless(files["hubble_flow"].fetch(), NETWORK_FLOW_COLUMNS)
    table = pd.concat([flow, calibrators], ignore_index=True)
    source = replace(
        make_dataset_source("sn2", files), name="dejaeger-all", caution=_CALIBRATOR_WARNING
    )
    return replace(Sample.from_table(table), source=source)


@cache
def load_passband(band: str) -> Passband:
    """Return the B, V, R or I passband of Bessell and Murphy (2012), with CALSPEC's Vega."""
    require_choice("band", band, BANDS)
    files = get_public_files("sn2")
    table = votable.parse_single_table(files[band].fetch()).array
    columns = (np.asarray(table[name], dtype=float) for name in ("Wavelength", "Transmission"))
    wavelength, response = columns
    return Passband(band, wavelength, response, read_spectrum(files["vega"].fetch()))


def load_sn1999em_spectrum(label: str) -> Spectrum:
    """Return the rest-frame spectrum with ``label`` "p09", "p15", "p20" or "p36"."""
    settings = load_settings("type2")["sn1999em"]
    file = get_public_files("sn2")[f"sn1999em_{label}"]
    spectrum = read_spectrum(file.fetch())
    return spectrum.in_rest_frame(
        settings["redshift"] if label in settings["observer_frame"] else 0.0
    )


def load_mean_hbeta_velocities() -> pd.Series:
    """Return the mean H-beta velocity (km/s) of Gutierrez et al. (2017), by day after explosion."""
    text = read_text(get_public_files("sn2")["mean_velocities"].fetch())
    rows = "\n".join(line for line in text.splitlines() if line[:1].isdigit())
    table = pd.read_csv(io.StringIO(rows), sep="\t", header=None, index_col=0)
    return table[3].str.split().str[0].astype(float)
