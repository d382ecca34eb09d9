"""Shift a ladder's H0 by an offset that a secret determines."""

import hashlib

import numpy as np
from scipy import sparse

from fastladder.errors import InputError
from fastladder.validation import Floats

_MAX_BLINDING_OFFSET = 0.25  # magnitudes, which is 12% of H0


def compute_blinding_direction(
    design: sparse.csr_array, h0_index: int, distance_indices: np.ndarray
) -> Floats:
    """Return a unit step in 5 log10 H0, with the matching steps of the candles' luminosities.

    Together they leave the Hubble flow's rows unchanged. Distances do not move, because a known
    anchor's distance would reveal the offset.
    """
    flow = design[design[:, [h0_index]].tocoo().row].toarray()
    indices = np.setdiff1d(np.flatnonzero(flow.any(axis=0)), [h0_index, *distance_indices])
    direction = np.zeros(design.shape[1])
    direction[h0_index] = 1.0
    direction[indices] = np.linalg.lstsq(flow[:, indices], -flow[:, h0_index])[0].round(12)
    return direction


def compute_blinding_tag(offset: float) -> str:
    """Return a label that tells two blindings apart. Its 24 bits cannot determine ``offset``."""
    return hashlib.sha256(offset.hex().encode()).hexdigest()[:6]


def compute_blinding_offset(secret: str) -> float:
    """Return the offset of 5 log10 H0, in magnitudes, that ``secret`` determines."""
    if not (isinstance(secret, str) and secret):
        raise InputError("Blinding needs a secret: any text that is not empty.")
    digest = hashlib.sha256(b"fastladder blind " + secret.encode()).digest()
    return _MAX_BLINDING_OFFSET * (int.from_bytes(digest[:8]) / 2**63 - 1)
