"""Simulate a survey of hosts that are uniform in volume and selected by a sample limit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fastladder.distances import SPEED_OF_LIGHT, compute_hubble_free_distance
from fastladder.errors import InputError
from fastladder.ladder.components.base import VOLUME_PRIOR_SLOPE
from fastladder.ladder.components.sample_limits import group_hosts_by_limits
from fastladder.ladder.components.velocities import (
    BULK_FLOW,
    DISPERSION,
    compute_recession_velocity,
    compute_unit_vectors,
)
from fastladder.ladder.data import schema
from fastladder.ladder.data.hubble_flow import MAX_HOST_REDSHIFT, Reduction
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.schema import Kind
from fastladder.options.limits import HostLimit, MagnitudeLimit, RedshiftLimit, as_host_limits
from fastladder.provenance import Source
from fastladder.validation import Floats, as_count, as_floats, as_seed

_ANCHOR, _ANCHOR_MODULUS = "anchor", 29.4
_CEPHEID_MAGNITUDE, _SUPERNOVA_MAGNITUDE = -5.9, -19.25
_CUTOFF_SD = 6.0  # no candidate is drawn more than this many errors beyond a limit
_CANDIDATE_BATCH_SIZE = 4096
_MAX_HOSTS = 1000
_VALID_RANGES = {
    "h0": (30, 150),
    "dispersion": (0, 2500),
    "cepheid_error": (1e-4, 1),
    "zero_point_error": (1e-4, 1),
    "supernova_error": (1e-4, 1),
    "intercept_error": (1e-4, 1),
}


class HostSample(NamedTuple):
    """The hosts' true moduli and observed values."""

    modulus: Floats
    magnitude: Floats
    cz: Floats
    ra: Floats
    dec: Floats


@dataclass(frozen=True)
class HostSurvey:
    """The settings of a simulated survey, which ``simulate_hosts`` describes."""

    host_limit: Any
    hosts: int = 35
    h0: float = 70.0
    dispersion: float = 250.0
    student: float | None = None
    bulk_flow: Sequence[float] = (0.0, 0.0, 0.0)
    cepheid_error: float = 0.10
    zero_point_error: float = 0.02
    supernova_error: float = 0.13
    intercept_error: float = 0.009

    def __post_init__(self) -> None:
        limits = as_host_limits(self.host_limit) or ()
        if not limits or not all(
            isinstance(limit, MagnitudeLimit | RedshiftLimit) for limit in limits
        ):
            raise InputError("Simulated hosts need a MagnitudeLimit or a RedshiftLimit.")
        for name, (low, high) in (
            _VALID_RANGES | ({"student": (4, 1e6)} if self.student else {})
        ).items():
            value = getattr(self, name)
            if not (isinstance(value, Real) and low <= float(value) <= high):
                raise InputError(f"{name} must be from {low:g} to {high:g}, not {value!r}.")
        flow = as_floats("bulk_flow", self.bulk_flow)
        if flow.shape != (3,) or not (np.abs(flow) <= 1000).all():
            raise InputError(f"`bulk_flow` must be three components within 1000 km/s; got {flow}.")
        count = as_count("hosts", self.hosts, maximum=_MAX_HOSTS)
        vars(self).update(host_limit=limits, bulk_flow=tuple(flow.tolist()), hosts=count)

    @property
    def five_log_h0(self) -> float:
        return 5 * math.log10(self.h0)

    @cached_property
    def names(self) -> list[str]:
        return [f"host{number + 1}" for number in range(self.hosts)]

    def _compute_max_modulus(self, limit: HostLimit) -> float:
        """Return the modulus beyond which the selection probability of ``limit`` is negligible."""
        if isinstance(limit, MagnitudeLimit):
            effective_width = math.hypot(limit.width, self.supernova_error)
            return limit.magnitude + _CUTOFF_SD * effective_width - _SUPERNOVA_MAGNITUDE
        assert isinstance(limit, RedshiftLimit)
        cz = limit.cz + _CUTOFF_SD * math.hypot(limit.width, self.dispersion)
        cz += math.hypot(*self.bulk_flow)
        if self.student:
            cz *= 3
        return (
            25
            + 5 * math.log10(compute_hubble_free_distance(cz / SPEED_OF_LIGHT))
            - self.five_log_h0
        )

    def _draw_candidates(self, max_modulus: float, generator: np.random.Generator) -> HostSample:
        modulus = max_modulus - generator.exponential(1 / VOLUME_PRIOR_SLOPE, _CANDIDATE_BATCH_SIZE)
        ra = generator.uniform(0, 360, _CANDIDATE_BATCH_SIZE)
        dec = np.degrees(np.arcsin(generator.uniform(-1, 1, _CANDIDATE_BATCH_SIZE)))
        if self.student:
            z_scores = generator.standard_t(self.student, _CANDIDATE_BATCH_SIZE)
        else:
            z_scores = generator.standard_normal(_CANDIDATE_BATCH_SIZE)
        cosmological = compute_recession_velocity(modulus + self.five_log_h0, Reduction())
        coherent = np.array(self.bulk_flow) @ compute_unit_vectors(ra, dec)
        cz = (
            cosmological
            + coherent * (1 + cosmological / SPEED_OF_LIGHT)
            + self.dispersion * z_scores
        )
        magnitude = generator.normal(modulus + _SUPERNOVA_MAGNITUDE, self.supernova_error)
        return HostSample(modulus, magnitude, cz, ra, dec)

    def _draw_selected_hosts(
        self, limits: Sequence[HostLimit], count: int, generator: np.random.Generator
    ) -> Floats:
        """Return the fields of a ``HostSample`` of ``count`` selected hosts, shape (5, count)."""
        max_modulus = min(map(self._compute_max_modulus, limits))
        batches: list[Floats] = []
        while sum(batch.shape[1] for batch in batches) < count:
            candidates = self._draw_candidates(max_modulus, generator)
            selected_mask = np.ones(_CANDIDATE_BATCH_SIZE, dtype=bool)
            for limit in limits:
                if isinstance(limit, MagnitudeLimit):
                    selected_mask &= (
                        generator.normal(candidates.magnitude, limit.width) < limit.magnitude
                    )
                elif isinstance(limit, RedshiftLimit):
                    selected_mask &= generator.normal(candidates.cz, limit.width) < limit.cz
            batches.append(np.array(candidates)[:, selected_mask])
        return np.hstack(batches)[:, :count]

    def draw(self, mock_count: int, generator: np.random.Generator) -> tuple[HostSample, Floats]:
        """Return a sample with fields (mock_count, hosts), and ladder data (mock_count, rows)."""
        fields = np.empty((len(HostSample._fields), mock_count, self.hosts))
        for limits, hosts in group_hosts_by_limits(self.names, self.host_limit, self.names).items():
            selected = self._draw_selected_hosts(limits, mock_count * len(hosts), generator)
            fields[..., np.isin(self.names, hosts)] = selected.reshape(len(fields), mock_count, -1)
        sample = HostSample(*fields)
        if sample.cz.max() > MAX_HOST_REDSHIFT * SPEED_OF_LIGHT:
            raise InputError(
                f"`host_limit` selects hosts beyond z = {MAX_HOST_REDSHIFT}. Lower the limit."
            )
        shared = [
            _ANCHOR_MODULUS + _CEPHEID_MAGNITUDE,
            _ANCHOR_MODULUS,
            self.five_log_h0 - _SUPERNOVA_MAGNITUDE,
        ]
        exact = np.hstack([sample.modulus + _CEPHEID_MAGNITUDE, np.tile(shared, (mock_count, 1))])
        noisy = generator.normal(exact, self._errors[: exact.shape[1]])
        return sample, np.hstack([noisy, sample.magnitude])

    @property
    def _errors(self) -> Floats:
        """The rows' errors. The anchor's stars and distance halve the zero point variance."""
        anchor_error = self.zero_point_error / math.sqrt(2)
        errors = [self.cepheid_error, anchor_error, self.intercept_error, self.supernova_error]
        return np.repeat(errors, [self.hosts, 2, 1, self.hosts])

    def build_ladder(self, sample: HostSample, y: Floats) -> Ladder:
        """Return one mock's ladder. Row order: Cepheids by host, anchor, intercept, supernovae."""
        hosts = [*self.names, _ANCHOR]
        shared = [schema.CEPHEID_MAGNITUDE, schema.SUPERNOVA_MAGNITUDE, schema.H0]
        parameters = [*map(schema.make_distance_parameter, hosts), *shared]
        rows = pd.DataFrame(
            [
                *((Kind.CEPHEID.value, host, "mean") for host in hosts),
                (Kind.ANCHOR.value, _ANCHOR, _ANCHOR),
                (Kind.CONSTRAINT.value, "", "intercept"),
                *((Kind.SUPERNOVA.value, host, f"sn_{host}") for host in self.names),
            ],
            columns=["kind", "host", "name"],
        )
        stars, intercept, supernovae = (
            rows["kind"] == kind.value for kind in (Kind.CEPHEID, Kind.CONSTRAINT, Kind.SUPERNOVA)
        )
        columns = [rows["host"] == host for host in hosts]
        columns += [stars, np.where(intercept, -1.0, supernovae), intercept]
        design = np.array(columns, dtype=float).T
        ladder = Ladder.from_matrices(y, design, self._errors**2, parameters, rows)

        observed = {"redshift": sample.cz / SPEED_OF_LIGHT, "ra": sample.ra, "dec": sample.dec}
        values = [*sample.modulus, _ANCHOR_MODULUS, _CEPHEID_MAGNITUDE, _SUPERNOVA_MAGNITUDE]
        values += [self.five_log_h0, self.dispersion, *self.bulk_flow]
        pairs = zip((*parameters, DISPERSION, *BULK_FLOW), values, strict=True)
        truth = {parameter.name: float(value) for parameter, value in pairs} | {
            "H0": float(self.h0)
        }
        return replace(ladder.with_host_redshifts({"host": self.names, **observed}), truth=truth)

    def describe(self) -> dict[str, Any]:
        """Return the settings as JSON values."""
        settings = {name: getattr(self, name) for name in self.__dataclass_fields__}
        limits = [limit.to_dict() for limit in self.host_limit]
        return settings | {"host_limit": limits, "bulk_flow": list(self.bulk_flow)}


def simulate_hosts(host_limit: Any, hosts: int = 35, *, seed: int = 0, **survey: Any) -> Ladder:
    """Simulate a three-rung ladder whose hosts passed a limit on their noisy data.

    Each of ``host1``, ``host2``, ... has one row for its Cepheids, a supernova and a redshift.

    Parameters
    ----------
    host_limit
        As in ``Model``.
    survey
        The true values: ``h0`` (70); the velocities' ``dispersion`` (250 km/s), ``student`` and
        ``bulk_flow``; and in magnitudes each host's ``cepheid_error`` (0.1) and ``supernova_error``
        (0.13), and the shared ``zero_point_error`` (0.02) and ``intercept_error`` (0.009).

    Examples
    --------
    >>> import fastladder as fl
    >>> ladder = fl.simulate_hosts(fl.MagnitudeLimit())
    >>> 65 < fl.Model(ladder, host_limit=fl.MagnitudeLimit()).fit().h0.mean < 75
    True
    """
    host_survey = HostSurvey(host_limit, hosts, **survey)
    seed = as_seed(seed)
    samples, data = host_survey.draw(1, np.random.default_rng(seed))
    ladder = host_survey.build_ladder(HostSample(*(field[0] for field in samples)), data[0])
    source = Source("simulated hosts", {"seed": seed, **host_survey.describe()}, simulated=True)
    return replace(ladder, source=source)
