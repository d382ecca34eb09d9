"""``BaseLadderFit``: the members that a ladder's fit has both with its model and when saved."""

from abc import abstractmethod

import numpy as np
import pandas as pd

from fastladder.inference.base_fit import BaseFit, TableBuilders
from fastladder.ladder.data.schema import Role
from fastladder.validation import Mask

_NUISANCE_ROLES = (Role.FACTOR, Role.SELECTION_DEVIATION)  # auxiliary parameters, never displayed


def build_distance_table(moduli: pd.Series, covariance: pd.DataFrame) -> pd.DataFrame:
    """Return a row per host: its ``modulus``, its ``sd`` and its covariance with every host."""
    table = pd.DataFrame({"modulus": moduli, "sd": np.sqrt(np.diag(covariance))})
    return table.join(covariance.add_prefix("covariance_")).rename_axis("host")


class BaseLadderFit(BaseFit):
    """The common base of ``LadderFit``, which documents each member, and its saved form."""

    family = "ladder"

    @property
    @abstractmethod
    def significance(self) -> float | None:
        """The signed Z of the selection terms; None without any."""

    @property
    @abstractmethod
    def robust_rows(self) -> Mask:
        """For each row of the residuals, whether its noise is heavy-tailed."""

    @abstractmethod
    def parameters(self) -> pd.DataFrame:
        """Return the ``role``, ``host`` and ``mode`` of every parameter, fixed ones included."""

    @abstractmethod
    def host_distances(self, *, joint: bool = False) -> tuple[pd.Series, pd.DataFrame]:
        """Return the distance moduli by host, in magnitudes, and their covariance."""

    @abstractmethod
    def rungs(self) -> pd.DataFrame:
        """Return a row per anchor, calibrator and Hubble-flow measurement."""

    def get_main_names(self, hosts: bool = False) -> list[str]:
        """Return the shared parameters and H0 and, if ``hosts`` is true, the per-host ones."""
        table = self.parameters()
        hidden = table["role"].isin([role.value for role in _NUISANCE_ROLES])
        if not hosts:
            hidden |= table["host"] != ""
        return list(self.summary().index.difference(table.index[hidden], sort=False))

    def get_table_builders(self) -> TableBuilders:
        return super().get_table_builders() | {
            "parameters": self.parameters,
            "host_distances": lambda: build_distance_table(*self.host_distances()),
            "joint_distances": lambda: build_distance_table(*self.host_distances(joint=True)),
            "rungs": self.rungs,
        }
