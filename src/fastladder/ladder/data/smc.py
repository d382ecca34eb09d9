"""Give the SMC its own distance in a ladder that, like R22, has its stars at the LMC's."""

import numpy as np
from scipy import sparse

from fastladder.ladder.data.schema import Role, make_distance_parameter
from fastladder.ladder.data.system import LinearSystem
from fastladder.linalg.covariance import find_nonzero_columns
from fastladder.validation import Mask

# The SMC's modulus minus the LMC's, from eclipsing binaries: 18.977 - 18.477 mag.
SMC_MODULUS_OFFSET = 0.500


def _find_distance_column(system: LinearSystem, host: str) -> int | None:
    columns = (
        column
        for column, parameter in enumerate(system.parameters)
        if parameter.host == host and parameter.role is Role.DISTANCE
    )
    return next(columns, None)


def _get_shifted_mask(system: LinearSystem, lmc_column: int) -> Mask:
    """Return the mask of the SMC's Cepheids that depend on the LMC's modulus."""
    is_smc_star = (system.rows["host"] == "smc") & (system.rows["kind"] == "cepheid")
    return is_smc_star.to_numpy() & (system.design[:, [lmc_column]].toarray()[:, 0] != 0)


def detach_smc(system: LinearSystem) -> LinearSystem:
    """Return ``system`` with the SMC's stars at ``mu_smc``, and their observed magnitudes.

    It is ``system`` itself if none of them is at the LMC's distance. ``mu_lmc`` is removed if no
    row depends on it any more.
    """
    lmc_column = _find_distance_column(system, "lmc")
    if lmc_column is None or not (shifted_mask := _get_shifted_mask(system, lmc_column)).any():
        return system
    parameters = system.parameters
    if (smc_column := _find_distance_column(system, "smc")) is None:
        smc_column, parameters = len(parameters), (*parameters, make_distance_parameter("smc"))
    entries = system.design.tocoo()
    rows, columns = entries.coords
    columns = np.where(shifted_mask[rows] & (columns == lmc_column), smc_column, columns)
    design = sparse.csr_array((entries.data, (rows, columns)), (len(system.y), len(parameters)))
    if lmc_column not in find_nonzero_columns(design):
        design = design[:, np.delete(np.arange(len(parameters)), lmc_column)]
        parameters = parameters[:lmc_column] + parameters[lmc_column + 1 :]
    y = system.y + SMC_MODULUS_OFFSET * shifted_mask
    return system._replace(y=y, design=design, parameters=parameters)


def has_smc_without_lmc(system: LinearSystem) -> bool:
    """Return whether the LMC's modulus remains although none of the LMC's rows does."""
    return (
        _find_distance_column(system, "lmc") is not None
        and not (system.rows["host"] == "lmc").any()
    )
