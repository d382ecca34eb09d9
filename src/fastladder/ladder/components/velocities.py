"""The hosts' redshifts as data: Hubble's law, with a model of their peculiar velocities."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from fastladder.distances import SPEED_OF_LIGHT
from fastladder.errors import InputError, format_names
from fastladder.galaxies import LOCAL_HOSTS, normalise_host_name
from fastladder.ladder.components.base import (
    EMPTY_CONTRIBUTION,
    Contribution,
    ModelContext,
    NamedTerm,
    OptionComponent,
)
from fastladder.ladder.components.resolved_options import ResolvedOptions
from fastladder.ladder.data.hubble_flow import MAX_HOST_REDSHIFT, Reduction, get_host_redshifts
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.schema import H0, Parameter, Role
from fastladder.options.limits import Velocities
from fastladder.options.priors import Range
from fastladder.validation import Floats, as_floats, require_finite
from fastladder_kernels.terms.host_redshifts import RedshiftData, make_redshifts_term

DISPERSION = Parameter("sigma_v", Role.VELOCITY_DISPERSION)
BULK_FLOW = tuple(Parameter(f"V_{axis}", Role.BULK_FLOW) for axis in "xyz")

_DEFAULT_PRIORS = {
    Role.H0: Range(5 * math.log10(30), 5 * math.log10(150)),
    Role.VELOCITY_DISPERSION: Range(25.0, 2500.0),
    Role.BULK_FLOW: Range(-1000.0, 1000.0),
}
_INITIAL_VALUES = {
    Role.H0: 5 * math.log10(70),
    Role.VELOCITY_DISPERSION: 250.0,
    Role.BULK_FLOW: 0.0,
}
HOST_CITATIONS = (
    "Desmond et al., arXiv:2511.03394 (distance priors and selection)",
    "Stiskalek et al., arXiv:2509.09665 (host selection and the two-rung ladder)",
)
_NO_H0_WARNING = (
    "With no Hubble flow, H0 needs the hosts' redshifts in the fit: add velocities=Velocities(), "
    "or --velocities free."
)
_COVARIANCE_RTOL = 1e-4  # relative to the largest entry; it allows for rounding in a file


def invert_distance_series(reduction: Reduction) -> tuple[float, float, float]:
    """Return c, a and b of z = x + a x^2 + b x^3, the flow's series inverted; x = H0 d_L / c."""
    q0, j0 = reduction.q0, reduction.j0
    second_order = (1 - q0) / 2
    return SPEED_OF_LIGHT, -second_order, 2 * second_order**2 + (1 - q0 - 3 * q0**2 + j0) / 6


def compute_recession_velocity(t: Floats, reduction: Reduction) -> Floats:
    """Return the cosmological c z in km/s, where ``t`` is mu + 5 log10 H0."""
    speed_of_light, a, b = invert_distance_series(reduction)
    x = 10 ** (t / 5 - 5) / speed_of_light
    return speed_of_light * x * (1 + a * x + b * x**2)


def compute_unit_vectors(ra: Floats, dec: Floats) -> Floats:
    """Return unit vectors, (3, hosts), for coordinates in degrees."""
    longitude, latitude = np.radians(ra), np.radians(dec)
    cos_latitude = np.cos(latitude)
    return np.array(
        [cos_latitude * np.cos(longitude), cos_latitude * np.sin(longitude), np.sin(latitude)]
    )


def find_distant_hosts(ladder: Ladder) -> dict[str, str]:
    """Return the name of each host's modulus, except for anchors and the Local Group."""
    excluded_hosts = {*LOCAL_HOSTS, *ladder.rows["host"][ladder.scale_setting_mask].unique()}
    hosts = set(ladder.rows["host"][ladder.host_distance_mask].unique()) - excluded_hosts
    moduli = (ladder.parameters[column] for column in ladder.columns_of(Role.DISTANCE))
    return {modulus.host: modulus.name for modulus in moduli if modulus.host in hosts}


def label_velocity_covariance(covariance: Any, ladder: Ladder) -> pd.DataFrame:
    """Return the covariance, in (km/s)^2, with hosts as its index and columns."""
    if isinstance(covariance, pd.DataFrame | Mapping):
        table = pd.DataFrame(covariance).rename(
            index=normalise_host_name, columns=normalise_host_name
        )
        if table.index.has_duplicates or table.columns.has_duplicates:
            raise InputError("The velocity covariance lists a host twice.")
        return table
    matrix = as_floats("The velocity covariance", covariance)
    hosts = get_host_redshifts(ladder.rows).index
    if matrix.shape != (len(hosts), len(hosts)):
        raise InputError(
            f"The velocity covariance has shape {matrix.shape}, and {len(hosts)} hosts have "
            "redshifts. A DataFrame with hosts for its index and columns may hold others too."
        )
    return pd.DataFrame(matrix, hosts, hosts)


def _extract_host_covariance(hosts: Sequence[str], table: pd.DataFrame) -> Floats:
    if missing := [host for host in hosts if host not in table.index or host not in table]:
        raise InputError(
            f"The velocity covariance lacks a row or column for {format_names(missing)}."
        )
    description = "The velocity covariance"
    matrix = require_finite(description, as_floats(description, table.loc[hosts, hosts]))
    tolerance = _COVARIANCE_RTOL * np.abs(matrix).max()
    if np.abs(matrix - matrix.T).max() > tolerance:
        raise InputError(f"{description} is not symmetric.")
    if (min_eigenvalue := np.linalg.eigvalsh(matrix)[0]) < -tolerance * len(hosts) ** 0.5:
        raise InputError(f"{description} has a negative eigenvalue, {min_eigenvalue:.3g} (km/s)^2.")
    return (matrix + matrix.T) / 2


class HostVelocities:
    """The distant hosts that have a redshift, under one ``Velocities``.

    Attributes
    ----------
    table
        Those hosts' redshifts, corrections and positions.
    h0_name
        The name of 5 log10 H0, which this adds to a ladder of two rungs.
    parameters
        The dispersion if it is free, and any bulk flow.
    """

    def __init__(self, ladder: Ladder, options: Velocities) -> None:
        if ladder.source.blinded:
            raise InputError("The hosts' redshifts would give a blinded ladder's H0 away.")
        self._ladder = ladder
        self._modulus_names = ladder.get_cached(find_distant_hosts)
        self.options = options
        table = get_host_redshifts(ladder.rows)
        self.table = table[table.index.isin(self._modulus_names)]
        if self.table.empty:
            raise InputError(
                "velocities needs the hosts' redshifts, which this ladder lacks. Use R22, "
                "ladder.with_host_redshifts(table), or host_redshifts in a ladder.toml."
            )
        self._raise_if_invalid_hosts(
            self.table["redshift"] > MAX_HOST_REDSHIFT, f"redshifts up to {MAX_HOST_REDSHIFT}"
        )
        self.h0_name = ladder.h0_parameter or H0.name
        self._dispersion = None if isinstance(options.dispersion, str) else options.dispersion
        self.parameters: tuple[Parameter, ...] = (DISPERSION,) if self._dispersion is None else ()
        self.parameters += BULK_FLOW if options.bulk_flow else ()

    def _raise_if_invalid_hosts(self, is_invalid: pd.Series, requirement: str) -> None:
        if is_invalid.any():
            raise InputError(
                f"These velocities need {requirement}, which "
                f"{format_names(is_invalid.index[is_invalid])} lack. Give those, or cut the hosts "
                "with drop_hosts."
            )

    def _get_column(self, name: str) -> Floats:
        self._raise_if_invalid_hosts(self.table[name].isna(), f"the column {name}")
        return self.table[name].to_numpy(float)

    @cached_property
    def _covariance(self) -> Floats | None:
        if self.options.covariance is None:
            return None
        table = label_velocity_covariance(self.options.covariance, self._ladder)
        return _extract_host_covariance(list(self.table.index), table)

    def compute_smoothing_variance(self) -> tuple[float, Floats]:
        """Return c and w of a typical velocity's variance, c + w @ parameters**2, in (km/s)^2."""
        student = self.options.student
        inflation = student / (student - 2) if student else 1.0
        variance = inflation * (self._dispersion or 0.0) ** 2
        if self._covariance is not None:
            variance += self._covariance.diagonal().mean()
        return variance, np.array(
            [inflation if parameter is DISPERSION else 1 / 3 for parameter in self.parameters]
        )

    @cached_property
    def data(self) -> RedshiftData:
        options = self.options
        variances = (SPEED_OF_LIGHT * self._get_column("redshift_error")) ** 2
        axes = None
        if self._covariance is not None:
            # The dispersion adds to every eigenvalue, so one decomposition serves every call.
            variances, axes = np.linalg.eigh(self._covariance + np.diag(variances))
            variances = variances.clip(0.0)
        if self._dispersion == 0:
            self._require_positive_variances(variances)
        observed = SPEED_OF_LIGHT * self._get_column("redshift")
        corrections = self._get_column("peculiar_velocity") if options.corrections else 0 * observed
        return RedshiftData(
            series=invert_distance_series(self._ladder.reduction),
            observed=observed,
            corrections=corrections,
            variances=variances,
            axes=axes,
            dispersion=self._dispersion,
            directions=self._compute_directions() if options.bulk_flow else None,
            degrees_of_freedom=options.student or 0.0,
        )

    def _compute_directions(self) -> Floats:
        return compute_unit_vectors(self._get_column("ra"), self._get_column("dec"))

    def _require_positive_variances(self, variances: Floats) -> None:
        is_zero = variances <= 1e-12 * variances.max()
        if self._covariance is None:
            requirement = "a positive redshift_error while the dispersion is 0"
            self._raise_if_invalid_hosts(pd.Series(is_zero, self.table.index), requirement)
        elif is_zero.any():
            raise InputError("The velocity covariance is singular, so it needs a dispersion.")

    def build_term(self, data: RedshiftData) -> NamedTerm:
        """Return the log-likelihood of ``data``, which may be a mock of the same hosts."""
        names = [self._modulus_names[host] for host in self.table.index]
        return NamedTerm(
            make_redshifts_term(data),
            (*names, self.h0_name, *(parameter.name for parameter in self.parameters)),
        )

    def build_contribution(self) -> Contribution:
        """Return the redshifts' term, with its parameters and their default priors."""
        parameters = self.parameters if self._ladder.h0_parameter else (H0, *self.parameters)
        warnings = []
        if missing_hosts := [host for host in self._modulus_names if host not in self.table.index]:
            warnings.append(
                f"The velocities leave out {format_names(missing_hosts)}, which have no redshift."
            )
        return Contribution(
            parameters=parameters,
            priors={parameter.name: _DEFAULT_PRIORS[parameter.role] for parameter in parameters},
            initial_values={
                parameter.name: _INITIAL_VALUES[parameter.role] for parameter in parameters
            },
            terms=(self.build_term(self.data),),
            extra_data=("host redshifts",),
            warnings=tuple(warnings),
            citations=HOST_CITATIONS,
        )


def build_host_velocities(context: ModelContext) -> HostVelocities | None:
    """Return the hosts' velocities under the model's ``velocities``, or None without any."""
    velocities = context.options.velocities
    return HostVelocities(context.ladder, velocities) if velocities else None


class HostRedshifts(OptionComponent):
    """The likelihood of the hosts' redshifts. With None, it warns if they alone could give H0."""

    option = "velocities"

    @classmethod
    def from_options(cls, options: ResolvedOptions, ladder: Ladder) -> Self | None:
        return cls(options.velocities) if options.velocities or not ladder.h0_parameter else None

    @property
    def sample_key(self) -> str:
        return "host redshifts" if self.value else ""

    def build_contribution(self, context: ModelContext) -> Contribution:
        if self.value and context.options.fixed.get(DISPERSION.name, 1.0) <= 0:
            raise InputError(f"{DISPERSION.name} cannot be fixed at 0 or below: use Velocities(0).")
        if velocities := context.get_cached(build_host_velocities):
            return velocities.build_contribution()
        if len(context.ladder.host_redshifts()):
            return Contribution(warnings=(_NO_H0_WARNING,))
        return EMPTY_CONTRIBUTION

    def restrict_to(self, old: Ladder, new: Ladder) -> Self:
        if not self.value or self.value.covariance is None:
            return self
        covariance = label_velocity_covariance(self.value.covariance, old)
        return replace(self, value=replace(self.value, covariance=covariance))
