"""The components that model the selection of the hosts and of the Hubble flow.

Hosts fill space, and were kept if an observable passed a limit. With k = 0.6 ln 10, each host adds
k mu - ln S to the log-likelihood, where S is the expected yield. That is k (mu + M_B) under a
magnitude limit, and k (mu + h) - ln G under a redshift limit, with or without the other: see the
kernel ``host_yield``. Here h is 5 log10 H0. The flow's distances are integrated out.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import pandas as pd
from numpy.polynomial import legendre

from fastladder.distances import SPEED_OF_LIGHT
from fastladder.errors import InputError, format_names, require_choice
from fastladder.ladder.components.base import (
    VOLUME_PRIOR_SLOPE,
    Contribution,
    ModelContext,
    NamedTerm,
    OptionComponent,
)
from fastladder.ladder.components.velocities import (
    HOST_CITATIONS,
    HostVelocities,
    build_host_velocities,
    compute_recession_velocity,
    find_distant_hosts,
)
from fastladder.ladder.data.cuts import get_supernova_names
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.schema import Kind, Role
from fastladder.options.ladder import ROBUST_KINDS, Options
from fastladder.options.limits import FlowLimit, HostLimit, MagnitudeLimit, RedshiftLimit, Unlimited
from fastladder.validation import Floats, Mask
from fastladder_kernels.runtime.simd import WIDTH
from fastladder_kernels.terms.host_yield import MagnitudeCut, make_selection_volume_term

_MAX_EUCLIDEAN_REDSHIFT = 0.2  # up to here, volume is taken to grow as distance cubed
_CORRELATED_FLOW_WARNING = (
    "The Hubble flow's errors are correlated, and its limit takes supernovae as independent. So it "
    "is approximate: it multiplies the pull of a shared error by their number."
)


def _compute_velocity_bias_coefficients(
    ladder: Ladder, flow_mask: Mask, z: Floats, dispersion: float
) -> Floats:
    """Return the linear coefficients that equal lowering each row by k sigma_z^2 / 2."""
    if np.isnan(z[flow_mask]).any():
        raise InputError("A flow_limit with a dispersion needs the redshift of each supernova.")
    errors = 5 / math.log(10) * dispersion / (SPEED_OF_LIGHT * z[flow_mask])
    h0_column = ladder.design[:, ladder.columns_of(Role.H0)].toarray()[flow_mask, 0]
    change = np.zeros(len(flow_mask))
    change[flow_mask] = (
        h0_column * VOLUME_PRIOR_SLOPE * errors**2 / 2
    )  # a row's magnitude falls as H0 rises
    return np.asarray(ladder.covariance.solve(change) @ ladder.design)


def build_flow_limit_contribution(ladder: Ladder, limit: FlowLimit) -> Contribution:
    """Return k (M_B - h) for each supernova under a magnitude limit, and -k h under no limit."""
    names = get_supernova_names(ladder.rows)
    flow_mask = ladder.supernova_flow_mask & (names != "")
    h0, magnitude = ladder.h0_parameter, ladder.get_parameter_name(Role.SUPERNOVA_MAGNITUDE)
    if not (flow_mask.any() and h0 and magnitude):
        raise InputError(
            "flow_limit needs the Hubble flow's single supernovae, which an intercept does not "
            "have. Use R22, or give the ladder a HubbleFlow."
        )
    z = ladder.rows.reindex(columns=["redshift"])["redshift"].to_numpy(float)
    if (z[flow_mask] > _MAX_EUCLIDEAN_REDSHIFT).any():
        raise InputError(
            f"flow_limit holds up to z = {_MAX_EUCLIDEAN_REDSHIFT}, and the flow reaches "
            f"{np.nanmax(z):.3g}. Cut it: keep={{'redshift': (None, {_MAX_EUCLIDEAN_REDSHIFT})}}, "
            f"or --keep redshift=:{_MAX_EUCLIDEAN_REDSHIFT}."
        )
    coefficient = VOLUME_PRIOR_SLOPE * len(set(names[flow_mask]))
    coefficients_by_kind = {
        "redshift": {},
        "magnitude": {magnitude: coefficient, h0: -coefficient},
        "unlimited": {h0: -coefficient},
    }
    coefficients = Counter(coefficients_by_kind[limit.kind])
    if limit.dispersion:
        bias_coefficients = _compute_velocity_bias_coefficients(
            ladder, flow_mask, z, limit.dispersion
        )
        coefficients.update(
            {
                ladder.names[column]: bias_coefficients[column]
                for column in np.flatnonzero(bias_coefficients)
            }
        )
    is_correlated = any(flow_mask[block.rows].any() for block in ladder.covariance.blocks)
    warnings = (_CORRELATED_FLOW_WARNING,) if is_correlated and limit.kind == "magnitude" else ()
    return Contribution(linear_coefficients=dict(coefficients), warnings=warnings)


_DOUBLE_CORRECTION_WARNING = (
    "Where the supernovae's magnitudes are bias-corrected already, as those of R22 and Pantheon+ "
    "are, a magnitude limit partly corrects them twice."
)
_UNLIMITED_WARNING = (
    "The volume prior with no limit lowers H0 in every simulation of a limited sample. A "
    "magnitude or redshift limit models how the sample was chosen."
)
_ANCHOR_VOLUME_PRIOR_WARNING = (
    "The host limit has the hosts' volume prior in it. distance_prior='volume' puts that prior on "
    "the anchors too, with no limit, which lowers H0: leave it out."
)
_CORRELATED_VELOCITIES_WARNING = (
    "A redshift limit takes hosts as independent, so with a velocity covariance it is approximate: "
    "it multiplies the pull of a shared velocity by their number."
)
_MIN_DEGREES_OF_FREEDOM = 4  # the yield is infinite up to 3
_MAX_LIMIT_Z_SCORE = 2.326  # widths beyond a limit, where the selection probability is 1%
_MAX_SIMULATED_LIMIT_Z_SCORE = 6.0  # a simulated sample does contain rare hosts that far out
_TYPICAL_MAGNITUDE_OFFSET = 28.5  # h - M_B
_PANEL_EDGES = np.array([0, 0.03, 0.1, 0.25])  # magnitudes from the redshift limit; then 0.5 apart


def _get_calibrator_magnitudes(ladder: Ladder) -> pd.Series:
    """Return the magnitude of each host's brightest light curve."""
    rows = ladder.get_row_mask(Kind.SUPERNOVA) & ladder.get_dependency_mask(
        Role.SUPERNOVA_MAGNITUDE
    )
    rows &= ~ladder.flow_mask
    return pd.Series(ladder.y[rows]).groupby(ladder.rows["host"].to_numpy()[rows]).min()


def _get_sample_hosts(ladder: Ladder, velocities: HostVelocities | None) -> list[str]:
    """Return the distant hosts whose supernova or redshift is fitted; only they constrain H0."""
    observed = {
        *ladder.get_cached(_get_calibrator_magnitudes).index,
        *(velocities.table.index if velocities else ()),
    }
    return [host for host in ladder.get_cached(find_distant_hosts) if host in observed]


def group_hosts_by_limits(
    hosts: Sequence[str], limits: Sequence[HostLimit], valid_hosts: Collection[str]
) -> dict[tuple[HostLimit, ...], list[str]]:
    """Return ``hosts``, grouped by the limits that apply to them."""
    for limit in limits:
        for host in limit.hosts or ():
            require_choice("host in host_limit", host, valid_hosts)
    default_limits = tuple(limit for limit in limits if limit.hosts is None)
    groups: dict[tuple[HostLimit, ...], list[str]] = {}
    for host in hosts:
        explicit_limits = tuple(limit for limit in limits if host in (limit.hosts or ()))
        groups.setdefault(explicit_limits or default_limits, []).append(host)
    for group_limits, members in groups.items():
        kinds = sorted(limit.kind for limit in group_limits)
        if len(kinds) != 1 and kinds != ["magnitude", "redshift"]:
            raise InputError(
                f"Each host needs one limit, or one in magnitude and one in redshift, but those of "
                f"{format_names(members)} are: {format_names(kinds) or 'none'}. A limit that "
                "names no hosts applies to all that the others leave."
            )
    return groups


def _require_observed(
    hosts: Sequence[str], observed: pd.Series, observable: str, remedy: str
) -> None:
    if missing := [host for host in hosts if host not in observed.index]:
        raise InputError(
            f"A limit needs what it cuts on as data, but the fit has no {observable} for "
            f"{format_names(missing)}. {remedy}"
        )


def _require_within_limit(ladder: Ladder, observed: pd.Series, limit: float, width: float) -> None:
    maximum = limit + width * (
        _MAX_SIMULATED_LIMIT_Z_SCORE if ladder.source.simulated else _MAX_LIMIT_Z_SCORE
    )
    if len(outliers := observed[observed > maximum]):
        description = format_names(f"{host} ({value:.4g})" for host, value in outliers.items())
        raise InputError(
            f"host_limit at {limit:g}, with a width of {width:g}, gives a selection probability "
            f"below 1% for {description}. Move the limit, or cut them by name: "
            f" drop_hosts={list(outliers.index)}."
        )


def _build_magnitude_cut(
    ladder: Ladder, magnitude_limit: MagnitudeLimit, cz_limit: float
) -> MagnitudeCut:
    """Return Gauss-Legendre panels in t = mu + h, which are densest at the fixed redshift limit."""
    edge = 25 + 5 * math.log10(cz_limit)
    depth = 10 + max(edge - magnitude_limit.magnitude - _TYPICAL_MAGNITUDE_OFFSET, 0)
    offsets = np.r_[_PANEL_EDGES, -_PANEL_EDGES, np.arange(-math.ceil(depth), 4.1, 0.5)]
    edges = edge + np.unique(offsets)
    points, weights = legendre.leggauss(WIDTH)
    half_widths = np.diff(edges)[:, None] / 2
    t = (edges[:-1, None] + half_widths * (1 + points)).ravel()
    volume = (
        VOLUME_PRIOR_SLOPE * np.exp(VOLUME_PRIOR_SLOPE * (t - 25)) * (half_widths * weights).ravel()
    )
    effective_width = math.hypot(magnitude_limit.width, magnitude_limit.error)
    return MagnitudeCut(
        magnitude_limit.magnitude,
        effective_width,
        t,
        compute_recession_velocity(t, ladder.reduction),
        volume,
    )


def _require_magnitude_parameter(ladder: Ladder, hosts: Sequence[str]) -> str:
    """Return the name of M_B, or raise unless each of ``hosts`` has a supernova."""
    remedy = "Keep the supernovae with two_rungs(calibrators=True), or cut those hosts."
    _require_observed(hosts, ladder.get_cached(_get_calibrator_magnitudes), "supernova", remedy)
    return str(ladder.get_parameter_name(Role.SUPERNOVA_MAGNITUDE))


def _build_redshift_limit_contribution(
    ladder: Ladder,
    hosts: list[str],
    limit: RedshiftLimit,
    magnitude_limit: MagnitudeLimit | None,
    velocities: HostVelocities,
) -> Contribution:
    """Return the yield's term and the coefficient of h; the caller adds those of the moduli."""
    observed = SPEED_OF_LIGHT * velocities.table["redshift"]
    _require_observed(hosts, observed, "redshift", "Give theirs, or cut those hosts.")
    _require_within_limit(ladder, observed[hosts], limit.cz, limit.width)
    if (velocities.options.student or math.inf) < _MIN_DEGREES_OF_FREEDOM:
        raise InputError(
            f"Under a redshift limit, Student's t needs at least {_MIN_DEGREES_OF_FREEDOM} "
            "degrees of freedom: with heavier tails, most selected hosts would lie beyond it."
        )
    names = [parameter.name for parameter in velocities.parameters]
    cut = None
    if magnitude_limit:
        names += [velocities.h0_name, _require_magnitude_parameter(ladder, hosts)]
        magnitudes = ladder.get_cached(_get_calibrator_magnitudes)[hosts]
        _require_within_limit(ladder, magnitudes, magnitude_limit.magnitude, magnitude_limit.width)
        cut = _build_magnitude_cut(ladder, magnitude_limit, limit.cz)
    variance, weights = velocities.compute_smoothing_variance()
    term = make_selection_volume_term(len(hosts), limit.cz, limit.width**2 + variance, weights, cut)
    return Contribution(
        # A term needs some parameter, even where it is a constant.
        terms=(NamedTerm(term, tuple(names or [velocities.h0_name])),),
        linear_coefficients={velocities.h0_name: VOLUME_PRIOR_SLOPE * len(hosts)},
    )


def _build_host_limit_contribution(
    ladder: Ladder, options: Options, velocities: HostVelocities | None
) -> Contribution:
    if velocities is None and any(isinstance(limit, RedshiftLimit) for limit in options.host_limit):
        raise InputError(
            "A redshift limit needs the hosts' redshifts in the fit: add velocities=Velocities(), "
            "or --velocities free. Without them, the fit with no host_limit is already unbiased."
        )
    moduli = ladder.get_cached(find_distant_hosts)
    if not (sample_hosts := _get_sample_hosts(ladder, velocities)):
        raise InputError(
            "host_limit needs hosts, other than the anchors, that have a distance and either a "
            "supernova or a fitted redshift."
        )
    coefficients = {moduli[host]: VOLUME_PRIOR_SLOPE for host in sample_hosts}
    if options.distance_prior == "volume":  # the prior has these slopes already
        for column in ladder.field_distance_indices:
            coefficients.pop(ladder.names[column], None)
    total = Contribution(linear_coefficients=coefficients)
    for limits, hosts in group_hosts_by_limits(sample_hosts, options.host_limit, moduli).items():
        magnitude_limit = next(
            (limit for limit in limits if isinstance(limit, MagnitudeLimit)), None
        )
        redshift_limit = next((limit for limit in limits if isinstance(limit, RedshiftLimit)), None)
        if redshift_limit and velocities:
            total += _build_redshift_limit_contribution(
                ladder, hosts, redshift_limit, magnitude_limit, velocities
            )
        elif magnitude_limit:
            total += Contribution(
                linear_coefficients={
                    _require_magnitude_parameter(ladder, hosts): VOLUME_PRIOR_SLOPE * len(hosts)
                }
            )
    return total


def _build_common_contribution(context: ModelContext, kinds: Collection[str]) -> Contribution:
    """Validate limits of these ``kinds``, and return the warnings and citations that they share."""
    ladder, robust = context.ladder, context.options.robust
    warnings = []
    if MagnitudeLimit.kind in kinds and not ladder.source.simulated:
        warnings.append(_DOUBLE_CORRECTION_WARNING)
    if Unlimited.kind in kinds:
        warnings.append(_UNLIMITED_WARNING)
        robust_names = robust if isinstance(robust, tuple) else ROBUST_KINDS if robust else ()
        robust_mask = ladder.rows["kind"].isin([ROBUST_KINDS[name] for name in robust_names])
        if (robust_mask & ladder.scale_setting_mask).any():
            raise InputError(
                "With no limit, the volume prior grows exponentially and beats the tails of robust "
                "anchors or Milky Way stars. Name other robust rows, or use "
                "distance_prior='volume', which keeps those Gaussian."
            )
    return Contribution(warnings=tuple(warnings), citations=HOST_CITATIONS)


class HostSelection(OptionComponent):
    """The selection of the hosts by the limits of ``host_limit``."""

    option = "host_limit"

    @property
    def sample_key(self) -> str:
        return f"host_limit={self.value!r}"

    def build_contribution(self, context: ModelContext) -> Contribution:
        options, kinds = context.options, {limit.kind for limit in self.value}
        total = _build_common_contribution(context, kinds)
        velocities = context.get_cached(build_host_velocities)
        if options.distance_prior == "volume":
            total += Contribution(warnings=(_ANCHOR_VOLUME_PRIOR_WARNING,))
        if RedshiftLimit.kind in kinds and velocities and velocities.options.covariance is not None:
            total += Contribution(warnings=(_CORRELATED_VELOCITIES_WARNING,))
        return total + _build_host_limit_contribution(context.ladder, options, velocities)

    def restrict_to(self, old: Ladder, new: Ladder) -> Self | None:
        present_hosts = new.get_cached(find_distant_hosts)
        limits = []
        for limit in self.value:
            hosts = limit.hosts and [host for host in limit.hosts if host in present_hosts]
            if hosts != []:
                limits.append(replace(limit, hosts=hosts))
        return replace(self, value=tuple(limits)) if limits else None


class FlowSelection(OptionComponent):
    """The selection of the Hubble flow's supernovae by ``flow_limit``."""

    option = "flow_limit"

    @property
    def sample_key(self) -> str:
        return f"flow_limit={self.value!r}"

    def build_contribution(self, context: ModelContext) -> Contribution:
        common = _build_common_contribution(context, {self.value.kind})
        return common + context.ladder.get_cached(build_flow_limit_contribution, self.value)

    def restrict_to(self, old: Ladder, new: Ladder) -> Self | None:
        return self if new.supernova_flow_mask.any() else None
