"""The parameters of a sample, and the compiled terms of its likelihood."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from fastladder.errors import InputError
from fastladder.type2.parameters import OBSERVABLES, Role
from fastladder.type2.resolution import ResolvedOptions, SurveyLimit
from fastladder.type2.sample import Sample, compute_modulus_error
from fastladder.type2.tables import COVARIANCE_COLUMN
from fastladder.validation import Floats, Integers
from fastladder_kernels.density import DensityTerm
from fastladder_kernels.terms import candle
from fastladder_kernels.terms import candle_layout as layout
from fastladder_kernels.terms.candle_layout import Supernovae

MAX_GROUPS = 20
MAX_SHARED_HOSTS = 200
# Pairs of the maximum relative error of a velocity and the node count that it needs.
_QUADRATURE_NODE_COUNTS = ((0.1, 5), (0.2, 11), (np.inf, 21))
_KERNEL_SLOTS = frozendict(
    {
        Role.ABSOLUTE_MAGNITUDE: layout.INTERCEPT,
        Role.INTERCEPT: layout.INTERCEPT,
        Role.H0: layout.H0,
        Role.MODULUS_BIAS: layout.H0,  # both are subtracted from the distance; no row has both
        Role.ALPHA: layout.SLOPE,
        Role.BETA: layout.BETA,
        Role.GAMMA: layout.GAMMA,
        Role.SCATTER: layout.SCATTER,
        Role.VELOCITY_MEAN: layout.V_MEAN,
        Role.COLOUR_MEAN: layout.C_MEAN,
        Role.AE_MEAN: layout.A_MEAN,
        Role.VELOCITY_WIDTH: layout.V_WIDTH,
        Role.COLOUR_WIDTH: layout.C_WIDTH,
        Role.AE_WIDTH: layout.A_WIDTH,
        Role.DEPTH: layout.DEPTH,
        Role.ROLL_OFF: layout.ROLL_OFF,
        Role.OUTLIERS: layout.OUTLIERS,
    }
)


class Group(NamedTuple):
    """Supernovae that share all their parameters. ``names`` maps each role to a parameter name."""

    rows: Integers
    names: dict[Role, str]
    limit: SurveyLimit | None = None
    common_error: float = 0.0


def _get_relation_roles(options: ResolvedOptions) -> list[Role]:
    """Return the coefficient and population roles, which ``split`` duplicates for calibrators."""
    observables = [OBSERVABLES[term] for term in options.terms]
    roles = [observable.coefficient for observable in observables]
    if options.hierarchical:
        roles += [
            role for observable in observables for role in (observable.mean, observable.width)
        ]
    return roles


def _get_shared_parameter_names(options: ResolvedOptions, *extra_roles: Role) -> dict[Role, str]:
    roles = [*extra_roles, *_get_relation_roles(options)]
    if options.scatter:
        roles.append(Role.SCATTER)
    if options.outliers:
        roles.append(Role.OUTLIERS)
    return {role: role.value for role in roles}


def _build_flow_groups(sample: Sample, options: ResolvedOptions) -> list[Group]:
    """Return a group for each survey limit, and one for the Hubble flow without a limit."""
    if sample.calibrator.all():
        return []
    roles = [Role.ABSOLUTE_MAGNITUDE, Role.H0] if sample.measures_h0 else [Role.INTERCEPT]
    names = _get_shared_parameter_names(options, *roles)
    groups = []
    is_complete = ~sample.calibrator
    for limit in options.limits:
        limit_names = {
            role: limit.format_parameter_name(role.value) for role in (Role.DEPTH, Role.ROLL_OFF)
        }
        groups.append(Group(limit.rows, names | limit_names, limit))
        is_complete[limit.rows] = False
    if is_complete.any():
        groups.append(Group(np.flatnonzero(is_complete), names))
    return groups


def _split_by_common_error(
    rows: Integers, names: dict[Role, str], options: ResolvedOptions
) -> Iterator[Group]:
    for label, shared_rows, error in options.common_errors:
        if len(group_rows := np.intersect1d(rows, shared_rows)):
            name = "_".join(filter(None, [Role.MODULUS_BIAS.value, label]))
            yield Group(group_rows, names | {Role.MODULUS_BIAS: name}, common_error=error)
        rows = np.setdiff1d(rows, shared_rows)
    if len(rows):
        yield Group(rows, names)


def _build_calibrator_groups(sample: Sample, options: ResolvedOptions) -> list[Group]:
    """Return a group for each combination of calibrator ``group`` label and common error."""
    labels = pd.unique(sample["group"][sample.calibrator])
    for description, count in (
        ("groups", len(labels)),
        ("common errors", len(options.common_errors)),
    ):
        if count > MAX_GROUPS:
            raise InputError(
                f"The calibrators have {count} {description}; the maximum is {MAX_GROUPS}."
            )
    groups: list[Group] = []
    for label in labels:
        names = _get_shared_parameter_names(options, Role.ABSOLUTE_MAGNITUDE)
        if options.split:
            names |= {role: f"calibrator_{role.value}" for role in _get_relation_roles(options)}
        if label in options.own_scatter:
            names[Role.SCATTER] += f"_{label}" if label and len(labels) > 1 else "_calibrators"
        rows = np.flatnonzero(sample.calibrator & (sample["group"] == label))
        groups += _split_by_common_error(rows, names, options)
    return groups


def _index_shared_hosts(sample: Sample, options: ResolvedOptions) -> tuple[Integers, list[str]]:
    """Return each supernova's index among the shared hosts (or -1), and their parameter names."""
    may_share = (sample["host"] != "") & options.share_hosts
    if sample.standardised:  # in the Hubble flow the host's error is not given separately
        may_share &= sample.calibrator
    prefixes = np.where(sample.calibrator, "offset_", "flow_offset_")
    keys = pd.Series(prefixes + sample["host"].astype(str))
    indices, names = pd.factorize(keys.where(may_share & keys.duplicated(keep=False)))
    if len(names) > MAX_SHARED_HOSTS:
        raise InputError(
            f"{len(names)} hosts hold several supernovae; the maximum is {MAX_SHARED_HOSTS}. "
            "Pass share_hosts=False, or leave some hosts unnamed."
        )
    return indices, list(names)


class Likelihood:
    """A sample's columns in the kernels' units, split into groups.

    Attributes
    ----------
    roles, index
        The role and the index in theta of each parameter, by name, in the order of theta.
    host_offset_indices
        For each supernova, the index in theta of the distance offset that it shares, or -1.
    pivots
        The pivots of v, c and a, in the kernels' units.
    """

    def __init__(self, sample: Sample, options: ResolvedOptions) -> None:
        self.sample = sample
        self.options = options
        self.groups = _build_flow_groups(sample, options) + _build_calibrator_groups(
            sample, options
        )
        self.roles = {
            group.names[role]: role for role in Role for group in self.groups if role in group.names
        }
        host_indices, offset_names = _index_shared_hosts(sample, options)
        self.host_offset_indices = np.where(host_indices < 0, -1, host_indices + len(self.roles))
        self.roles |= dict.fromkeys(offset_names, Role.HOST_OFFSET)
        self.index = {name: k for k, name in enumerate(self.roles)}
        self.pivots = np.array(
            [
                options.pivots.get(term, observable.unit) / observable.unit
                for term, observable in OBSERVABLES.items()
            ]
        )
        self.columns = self._build_columns()

    def get_parameter_names(self, *roles: Role) -> list[str]:
        """Return the names of the parameters with any of ``roles``."""
        return [name for name, role in self.roles.items() if role in roles]

    def get_column_indices(self, *roles: Role) -> Integers:
        """Return the indices in theta of the parameters with any of ``roles``."""
        return np.flatnonzero([role in roles for role in self.roles.values()])

    def get_observations(self, term: str) -> tuple[Floats, Floats]:
        """Return a term's values and variances; for an unused term, values that add no density."""
        sample = self.sample
        if term not in self.options.terms:
            return np.ones(len(sample)), np.full(len(sample), layout.UNIT_VARIANCE)
        unit = OBSERVABLES[term].unit
        return sample[term] / unit, (sample[f"{term}_error"] / unit) ** 2

    def _build_columns(self) -> Supernovae:
        sample = self.sample
        flow_error = compute_modulus_error(
            sample["redshift"], sample["redshift_error"], self.options.peculiar_velocity
        )
        distance_error = np.where(
            sample.calibrator, sample["modulus_error"], 0.0 if sample.standardised else flow_error
        )
        shared_error = np.where(self.host_offset_indices >= 0, distance_error, 0.0)
        v, v_variance = self.get_observations("velocity")
        c, c_variance = self.get_observations("colour")
        a, a_variance = self.get_observations("ae")
        return Supernovae(
            multiplicity=np.ones(len(sample)),
            magnitude=sample.magnitude,
            distance=sample.distance if sample.calibrator.any() else sample.distance - 25.0,
            variance=sample["magnitude_error"] ** 2 + (distance_error - shared_error) ** 2,
            shared_error=shared_error,
            v=v,
            v_variance=v_variance,
            c=c,
            c_variance=c_variance,
            covariance=sample[COVARIANCE_COLUMN]
            if "colour" in self.options.terms
            else np.zeros(len(c)),
            a=a,
            a_variance=a_variance,
        )

    def _choose_node_count(self, rows: Integers) -> int:
        """Return the number of quadrature nodes for the integral over the true velocity."""
        if "velocity" not in self.options.terms:
            return 1
        relative_error = np.sqrt(self.columns.v_variance[rows]) / self.columns.v[rows]
        return next(
            node_count
            for max_error, node_count in _QUADRATURE_NODE_COUNTS
            if relative_error.max() <= max_error
        )

    def build_terms(self, multiplicity: Floats | None = None) -> list[DensityTerm]:
        """Return terms that sum to the log-likelihood, with row i counted ``multiplicity[i]``."""
        columns = (
            self.columns
            if multiplicity is None
            else self.columns._replace(multiplicity=multiplicity)
        )
        function = (
            candle.evaluate_hierarchical if self.options.hierarchical else candle.evaluate_classical
        )
        # A deeper field selects as a brighter, nearer supernova does, and m - d is unchanged.
        depth_offsets = np.zeros(len(self.sample))
        for limit in self.options.limits:
            depth_offsets[limit.rows] = limit.depth_offsets
        matrix = np.array(
            columns._replace(
                magnitude=columns.magnitude - depth_offsets,
                distance=columns.distance - depth_offsets,
            )
        )
        terms = []
        for group in self.groups:
            rows = group.rows[columns.multiplicity[group.rows] > 0]
            if not len(rows):
                continue
            # Only blocks with an a/e near zero evaluate its truncation, so group those rows.
            rows = rows[
                np.argsort(columns.a[rows] - 7 * np.sqrt(columns.a_variance[rows]), kind="stable")
            ]
            supernovae = Supernovae(*matrix[:, rows])
            indices = {_KERNEL_SLOTS[role]: self.index[name] for role, name in group.names.items()}
            node_count = self._choose_node_count(group.rows)
            packed = layout.pack_supernovae(
                supernovae, self.host_offset_indices[rows], indices, self.pivots, node_count
            )
            terms.append(DensityTerm(function, *packed))
        return terms

    def build_design_matrix(self) -> Floats:
        """Return d(magnitude)/d(theta), shape (rows, ndim), taking v, c and a as exact."""
        columns = self.columns
        v0, c0, a0 = self.pivots
        ones = np.ones(len(self.sample))
        derivatives = {
            Role.ABSOLUTE_MAGNITUDE: ones,
            Role.INTERCEPT: ones,
            Role.H0: -ones,
            Role.MODULUS_BIAS: -ones,
            Role.ALPHA: -np.log10(columns.v / v0),
            Role.BETA: columns.c - c0,
            Role.GAMMA: columns.a - a0,
        }
        design = np.zeros((len(self.sample), len(self.index)))
        for rows, names, *_ in self.groups:
            for role in derivatives.keys() & names.keys():
                design[rows, self.index[names[role]]] = derivatives[role][rows]
        shared_rows = np.flatnonzero(self.host_offset_indices >= 0)
        design[shared_rows, self.host_offset_indices[shared_rows]] = columns.shared_error[
            shared_rows
        ]
        return design

    def gather_parameter(self, role: Role, theta: Floats, default: float = 0.0) -> Floats:
        """Return each supernova's value of the parameter with ``role``, or ``default``: (rows,)."""
        values = np.full(len(self.sample), default)
        for rows, names, *_ in self.groups:
            if role in names:
                values[rows] = theta[self.index[names[role]]]
        return values
