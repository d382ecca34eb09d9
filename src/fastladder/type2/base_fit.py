"""``BaseCandleFit``: the members that a Type II-P fit has both with its model and when saved."""

from abc import abstractmethod
from typing import Any

import pandas as pd

from fastladder.inference.base_fit import BaseFit
from fastladder.type2.parameters import Role


class BaseCandleFit(BaseFit):
    """The common base of ``CandleFit``, which documents each member, and its saved form."""

    family = "type2"

    @property
    @abstractmethod
    def medians(self) -> pd.Series:
        """The parameters' medians, in the order of theta."""

    @property
    @abstractmethod
    def mse(self) -> float:
        """The mean squared residual over all supernovae, in mag^2."""

    @abstractmethod
    def quality(self) -> dict[str, dict[str, Any]]:
        """Return the count and the scatter of the "hubble_flow" and of the "calibrators"."""

    def get_parameter_names(self, *roles: Role) -> list[str]:
        """Return the parameters that have any of ``roles``, according to the provenance."""
        # Without recorded roles, a parameter that is alone in its role has the role's name.
        default_roles = {name: name for name in self.medians.index}
        recorded_roles = self.provenance.get("roles", default_roles)
        requested = {role.value for role in roles}
        return [name for name, role in recorded_roles.items() if role in requested]

    def notes(self) -> list[str]:
        return [*super().notes(), *self.provenance.get("assumptions", ())]
