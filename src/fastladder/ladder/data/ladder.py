"""``Ladder``: data, design and covariance, with a name for every row and parameter."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from typing import Any, Concatenate, Unpack

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from fastladder.distances import DECELERATION, JERK
from fastladder.errors import InputError, format_names
from fastladder.execution.threads import serial_blas
from fastladder.formatting import format_data_lines, render_html_card
from fastladder.galaxies import MILKY_WAY
from fastladder.ladder.data import extension, indicators, supernova_names
from fastladder.ladder.data.blinding import (
    compute_blinding_direction,
    compute_blinding_offset,
    compute_blinding_tag,
)
from fastladder.ladder.data.covariates import count_unmatched_rows, require_covariate_values
from fastladder.ladder.data.cuts import (
    RowDependencies,
    get_cut_mask,
    get_period_mask,
    normalise_cuts,
)
from fastladder.ladder.data.equations import NormalEquationsCache
from fastladder.ladder.data.hubble_flow import (
    HubbleFlow,
    Reduction,
    compute_redshift_weights,
    get_host_redshifts,
    join_host_redshifts,
)
from fastladder.ladder.data.matrices import validate_parallaxes, validate_system
from fastladder.ladder.data.parallaxes import record_summary_data
from fastladder.ladder.data.replay import LoadRecord, RowFunction, RowValues
from fastladder.ladder.data.routes import (
    Route,
    build_first_rungs,
    build_network_system,
    change_reduction,
)
from fastladder.ladder.data.schema import Kind, LadderLabels, MagnitudeSystem, Parameter, Role
from fastladder.ladder.data.smc import detach_smc, has_smc_without_lmc
from fastladder.ladder.data.system import (
    UNASSIGNED_ROW_IDS,
    LinearSystem,
    align_to_rows,
    append_columns,
    concatenate_systems,
    validate_system_size,
)
from fastladder.ladder.data.tables import build_system, format_unused_distance_warning
from fastladder.linalg.covariance import Covariance, find_nonzero_columns
from fastladder.options.loading import Cuts, LoadOptions
from fastladder.options.priors import Normal, Range
from fastladder.provenance import Source
from fastladder.validation import Floats, Integers, Mask, as_floats, require_finite

_PLACEHOLDER_INTERCEPT = (0.0, 1.0)  # its row is replaced by the Hubble flow's
# The attributes in which a replayed ladder must equal the original, besides rows and correlations.
_COMPARED_ATTRIBUTES = (
    "fingerprint",
    "parameters",
    "priors",
    "scatter",
    "reduction",
    "magnitude_system",
)
_UNREPEATABLE_MESSAGE = (
    "loading it again and repeating its cuts and additions gives other data. Either a file or "
    "table has changed since, or the ladder was changed by with_data or dataclasses.replace. Pass "
    "the option to load, and then repeat that change."
)


def _record_calls[**Arguments](
    method: Callable[Concatenate[Ladder, Arguments], Ladder],
) -> Callable[Concatenate[Ladder, Arguments], Ladder]:
    """Decorate a method of ``Ladder`` so that ``reload`` repeats it with the same arguments."""

    @wraps(method)
    def call_and_record(
        ladder: Ladder, /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Ladder:
        result = method(ladder, *args, **kwargs)
        return ladder._record_step(result, method.__name__, *args, **kwargs)

    return call_and_record


@dataclass(frozen=True, eq=False, repr=False)
class Ladder(LadderLabels, NormalEquationsCache):
    """The linear system ``y = design @ q + noise``. Treat it as read-only.

    Make one with ``fastladder.load``, ``from_tables``, ``from_routes`` or ``from_matrices``.

    Attributes
    ----------
    y
        The data, (rows,).
    design
        Sparse, (rows, parameters).
    covariance
        The noise; ``covariance.matrix()`` is its dense form.
    parameters
        Each column's name and role, in order. ``names`` has the names alone.
    rows
        A DataFrame with each row's ``kind``, ``host`` and ``name``, and perhaps more.
    row_ids
        A distinct int64 for each row, (rows,). A row keeps its id through cuts, joins, added rows,
        ``with_data``, ``reload`` and an export. Unrelated ladders share none.
    magnitude_system
        The band of the supernovae's magnitudes, and so of ``M_B``.
    reduction
        The ``q0`` and ``j0`` with which the Hubble flow was reduced to H0.
    priors, scatter
        The defaults of those options of ``Model``.
    parallaxes
        Milky Way Cepheids from which that rung can be refitted.
    truth
        For simulated data, the values that it was made with.
    source
        Where the data came from: options, file hashes, credit and cautions.
    tabular
        Whether the design follows from ``rows``, as it does after ``from_tables``.
    rescaled
        Distances given on several anchors, which are merged again after every cut.
    load_record
        What ``reload`` replays; None unless the ladder came from ``load``.
    """

    y: Floats
    design: sparse.csr_array
    covariance: Covariance
    parameters: tuple[Parameter, ...]
    rows: pd.DataFrame
    row_ids: Integers = field(default_factory=UNASSIGNED_ROW_IDS.view)
    magnitude_system: MagnitudeSystem = MagnitudeSystem.B
    reduction: Reduction = field(default_factory=Reduction)
    priors: Mapping[str, Normal | Range] = field(default_factory=dict)
    scatter: Any = None
    parallaxes: pd.DataFrame | None = None
    truth: Mapping[str, float] | None = None
    source: Source = field(default_factory=Source)
    tabular: bool = False
    rescaled: pd.DataFrame | None = None
    load_record: LoadRecord[Ladder] | None = None

    def __post_init__(self) -> None:
        validate_system_size(*self.design.shape)
        if not len(self.row_ids):
            vars(self)["row_ids"] = self.system.get_row_ids()
        elif len(self.row_ids) != len(self.y):
            raise InputError(f"row_ids has {len(self.row_ids)} entries, but y has {len(self.y)}.")
        self.y.flags.writeable = False  # values derived from it are cached
        self.row_ids.flags.writeable = False

    @classmethod
    def from_tables(
        cls,
        cepheids: Any,
        supernovae: Any,
        anchors: Any,
        intercept: tuple[float, float] | None = None,
        *,
        hubble_flow: HubbleFlow | None = None,
        distances: Any = None,
        zero_point_error: float = 0.0,
        magnitude_system: str = "B",
    ) -> Ladder:
        """Build a ladder from DataFrames, joined by host. Each may have a ``name`` column.

        Parameters
        ----------
        cepheids
            ``host``, ``period`` (days), ``magnitude`` (Wesenheit) and ``error``; optionally
            ``metallicity``, and ``shared_error``, the part of the error that is common to a host.
            Stars of the host ``mw`` have absolute magnitudes, or apparent ones with ``parallax``
            and ``parallax_error`` in mas. With ``distances``, it may be None.
        supernovae
            ``host``, ``magnitude`` and ``error``.
        anchors
            ``host``, ``modulus`` and ``error``; None if the Milky Way is the only anchor.
        intercept
            The Hubble diagram's a and its error, in ``m = mu + 5 log10 H0 - 25 - 5 a``.
        hubble_flow
            In place of the intercept.
        distances
            From other indicators: see ``with_distances``.
        zero_point_error
            Of an offset shared by the stars of the Milky Way, LMC and SMC, in magnitudes.
        magnitude_system
            The band of the supernovae's magnitudes: "B" or "V".
        """
        if (intercept is None) == (hubble_flow is None):
            raise InputError("A ladder needs either an intercept or a hubble_flow, and not both.")
        indicator_hosts = (
            set() if distances is None else set(indicators.read_distances(distances)["host"])
        )
        initial_intercept = _PLACEHOLDER_INTERCEPT if hubble_flow else intercept
        system = build_system(
            cepheids, supernovae, anchors, initial_intercept, zero_point_error, indicator_hosts
        )
        ladder = cls(*system, MagnitudeSystem.from_name(magnitude_system), tabular=True)
        ladder = ladder if distances is None else ladder.with_distances(distances)
        ladder = replace(
            ladder,
            source=replace(ladder.source, caution=format_unused_distance_warning(ladder.rows)),
        )
        return ladder.with_hubble_flow(hubble_flow) if hubble_flow else ladder

    @classmethod
    def from_matrices(
        cls,
        y: ArrayLike,
        design: Any,
        covariance: Any,
        names: Sequence[str | Parameter] | None = None,
        rows: Any = None,
        *,
        parallaxes: Any = None,
        magnitude_system: str = "B",
    ) -> Ladder:
        """Build a ladder from any linear system.

        Parameters
        ----------
        y
            (rows,).
        design
            (rows, parameters), dense or SciPy sparse.
        covariance
            A matrix, a vector of variances, or the result of ``factor_covariance``.
        names
            The one that mentions H0 is 5 log10 H0; if none does, the last is. Those that start
            with ``mu_`` are distance moduli. Another ladder's ``parameters`` keep their roles,
            whatever they are called.
        rows
            A DataFrame with ``kind`` ("cepheid", "supernova", "anchor" or "constraint") and
            optionally ``host``, ``name`` and ``period``. Without it, every row is a measurement.
        parallaxes
            As in R22's ``parallaxes``. The volume prior needs them, to refit the Milky Way's rows.
        magnitude_system
            The band of the supernovae's magnitudes: "B" or "V".
        """
        system = validate_system(y, design, covariance, names, rows)
        stars = None if parallaxes is None else validate_parallaxes(parallaxes, system.rows)
        if stars is not None:
            system = system._replace(rows=record_summary_data(system.rows, system.y))
        return cls(*system, MagnitudeSystem.from_name(magnitude_system), parallaxes=stars)

    @classmethod
    def from_routes(
        cls,
        *routes: Route,
        anchors: Any = None,
        distances: Any = None,
        groups: Any = None,
        q0: float = DECELERATION,
        j0: float = JERK,
        magnitude_system: str = "B",
    ) -> Ladder:
        """Build a network that has no individual stars, and need not have Type Ia supernovae.

        ``anchors`` and ``distances`` are as in ``from_tables``; direct distances need neither.
        See ``with_routes`` for ``routes`` and ``groups``.
        """
        reduction = Reduction(q0, j0)
        system = build_network_system(
            build_first_rungs(anchors, distances), routes, groups, reduction
        )
        rescaled = None if distances is None else indicators.read_distances(distances)
        band = MagnitudeSystem.from_name(magnitude_system)
        return cls(
            *system, band, reduction, rescaled=indicators.collect_multi_anchor_series(rescaled)
        )

    def select(self, **cuts: Unpack[Cuts]) -> Ladder:
        """Return a ladder with fewer rows, and without the parameters that no row needs.

        The cuts are ``min_period``, ``max_period``, ``drop_hosts``, ``drop_supernovae``,
        ``anchors``, ``drop_anchors``, and ``keep`` and ``drop`` by any column: see ``Cuts``.
        A host that they leave with no distance is removed, and is listed in
        ``source.history["dropped_hosts"]``.

        >>> import fastladder as fl
        >>> ladder = fl.load("example").select(max_period=60, keep={"metallicity": (-0.4, None)})
        """
        active_cuts = normalise_cuts(cuts)
        resolved_cuts = supernova_names.resolve_supernova_aliases(self.rows, active_cuts)
        selected_mask = get_cut_mask(self._rows_with_routes, resolved_cuts, apply_period_cuts=False)
        keep = self.dependencies.drop_orphaned_rows(
            selected_mask & get_period_mask(self.rows, active_cuts)
        )
        source = self.source.append_history("cuts", active_cuts)
        if dropped_hosts := self.dependencies.find_dropped_hosts(selected_mask, keep):
            source = source.append_history("dropped_hosts", *dropped_hosts)
        return self._record_step(replace(self.subset(keep), source=source), "select", **active_cuts)

    def two_rungs(self, calibrators: bool = False) -> Ladder:
        """Return the ladder without the Hubble flow and, unless ``calibrators``, the supernovae.

        ``Velocities`` then gives H0.
        """
        return self.select(two_rungs=True, keep_calibrators=calibrators)

    def get_retained_mask(self, **cuts: Unpack[Cuts]) -> Mask:
        """Return the mask of the rows that ``select`` keeps, shape (rows,)."""
        resolved_cuts = supernova_names.resolve_supernova_aliases(self.rows, normalise_cuts(cuts))
        return self.dependencies.drop_orphaned_rows(
            get_cut_mask(self._rows_with_routes, resolved_cuts)
        )

    @cached_property
    def _rows_with_routes(self) -> pd.DataFrame:
        return self.rows.assign(route=self.routes)

    @cached_property
    def dependencies(self) -> RowDependencies:
        """The dependencies among the rows."""
        return RowDependencies(self._rows_with_routes, self.rescaled)

    @serial_blas
    def subset(self, keep: Mask) -> Ladder:
        """Return the rows where ``keep`` is true, without checking their dependencies."""
        keep = np.asarray(align_to_rows("keep", keep, self.rows))
        if keep.dtype != bool or keep.shape != self.y.shape or not keep.any():
            raise InputError(f"keep must be {len(self.y)} booleans, at least one of them true.")
        design = self.design[np.flatnonzero(keep)]
        rows = self.rows[keep].reset_index(drop=True)
        column_indices = find_nonzero_columns(design)
        parameters = tuple(self.parameters[column] for column in column_indices)
        names = {"H0", *(parameter.name for parameter in parameters)}
        y = self.y[keep]
        result = replace(
            self,
            y=y if self.rescaled is None else indicators.merge_moduli(self.rescaled, rows, y),
            design=design[:, column_indices],
            covariance=self.covariance.select_rows(keep),
            parameters=parameters,
            rows=rows,
            row_ids=self.row_ids[keep],
            priors={name: prior for name, prior in self.priors.items() if name in names},
            parallaxes=self.parallaxes if (rows["host"] == MILKY_WAY).any() else None,
        )
        if has_smc_without_lmc(result.system):
            result = result.with_system(detach_smc(result.system))
        return self._record_step(result, "subset", RowValues("The mask of subset", keep.copy()))

    def with_data(self, y: ArrayLike) -> Ladder:
        """Return the ladder with other data ``y``, shape (rows,), such as a mock."""
        data = require_finite("y", as_floats("y", align_to_rows("y", y, self.rows))).copy()
        if data.shape != self.y.shape:
            raise InputError(f"y must have shape {self.y.shape}, not {data.shape}.")
        return replace(
            self, y=data, rescaled=None, source=self.source.set_history(data_replaced=True)
        )

    @property
    def system(self) -> LinearSystem:
        return LinearSystem(
            self.y, self.design, self.covariance, self.parameters, self.rows, self.row_ids
        )

    def with_system(self, system: LinearSystem) -> Ladder:
        """Return a ladder with this one's settings and the rows and columns of ``system``."""
        return replace(self, **system._asdict(), tabular=False)

    def _extend_system(self, system: LinearSystem, history_key: str, *items: str) -> Ladder:
        """Return the ladder with more rows, which may resolve the warning of an unused distance."""
        source = self.source.append_history(history_key, *items)
        if source.caution and (old_warning := format_unused_distance_warning(self.rows)):
            caution = source.caution.replace(
                old_warning, format_unused_distance_warning(system.rows)
            )
            source = replace(source, caution=caution.strip())
        return replace(self.with_system(system), source=source)

    def with_columns(self, columns: Mapping[Any, Any]) -> Ladder:
        """Add parameters. Each column is a value per row, or a function of ``rows`` for those.

        A key is a name, which implies no role, or a ``Parameter`` with its role. A Series is
        matched to ``rows`` by its index.
        """
        system = append_columns(self.system, columns)
        names = [parameter.name for parameter in system.parameters[len(self.parameters) :]]
        for offset, (name, column) in enumerate(zip(names, columns.values(), strict=True)):
            if callable(column) and "covariates" in self.source.history:
                values = system.design[:, [len(self.parameters) + offset]].toarray()[:, 0]
                self.require_covariates(f"The column {name}", column, values)
        source = self.source.append_history("added_columns", *names)
        recorded_columns = {
            key: RowFunction(f"The column {name}", column)
            if callable(column)
            else RowValues(f"The column {name}", np.array(align_to_rows(name, column, self.rows)))
            for name, (key, column) in zip(names, columns.items(), strict=True)
        }
        result = replace(self.with_system(system), source=source)
        return self._record_step(result, "with_columns", recorded_columns)

    @_record_calls
    @serial_blas
    def with_hubble_flow(self, flow: HubbleFlow) -> Ladder:
        """Replace the supernovae's Hubble flow. The new rows are independent of the calibrators."""
        flow.require_compatible(self.parameters, self.magnitude_system)
        reduction = Reduction(flow.q0, flow.j0)
        retained = self.subset(~self.supernova_flow_mask)
        retained_system = change_reduction(
            retained.system, retained.flow_mask, self.reduction, reduction
        )
        settings = {"q0": flow.q0, "j0": flow.j0, "velocity_error": flow.velocity_error}
        system = concatenate_systems(retained_system, flow.build_system())
        rows = supernova_names.unify_supernova_names(system.rows)
        ladder = self.with_system(system._replace(rows=rows))
        source = self.source.set_history(hubble_flow=settings)
        return replace(ladder, reduction=reduction, source=source)

    @_record_calls
    def with_distances(self, distances: Any) -> Ladder:
        """Add host distances from other indicators, tied to this ladder's anchors.

        ``distances`` has ``host``, ``modulus``, ``error`` (the host's own), ``method``, ``anchor``
        and optionally ``source``. For each method, source and anchor, the row whose host is the
        anchor gives the modulus that was assumed for it, and the error that they share.
        """
        table = indicators.read_distances(distances)
        indicators.raise_if_duplicate_distances(table, self.rows)
        indicators.require_anchors(table, self.system)
        system = concatenate_systems(self.system, indicators.build_indicator_system(table))
        return replace(
            self.with_system(system),
            rescaled=indicators.collect_multi_anchor_series(self.rescaled, table),
            source=self.source.append_history("added_distances", *table["name"].unique()),
        )

    @_record_calls
    def with_routes(self, *routes: Route, groups: Any = None) -> Ladder:
        """Add routes to H0: each an ``Indicator``, some ``DirectDistances`` or a ``Cluster``.

        ``groups`` has ``group``, ``host`` and ``depth``, the scatter of its members' moduli. It
        provides distances for the calibrators whose hosts have none.
        """
        self._raise_if_blinded("routes")
        system = build_network_system([self.system], routes, groups, self.reduction)
        return self._extend_system(system, "added_routes", *(route.route for route in routes))

    @_record_calls
    def with_cepheids(self, cepheids: Any, *, reddening: float | None = None) -> Ladder:
        """Add Cepheids, in existing hosts or new ones. The table is as in ``from_tables``.

        They are independent of existing rows. A column ``ground`` says which share the zero point
        from the ground to HST; without it, those of the Milky Way, LMC and SMC do. ``reddening``
        turns magnitudes with a ``colour`` into Wesenheit ones, and must be the ladder's.
        """
        system = extension.append_cepheids(self.system, cepheids, reddening)
        return self._extend_system(system, "added_rows", "cepheids")

    @_record_calls
    def with_supernovae(self, supernovae: Any) -> Ladder:
        """Add calibrators, as in ``from_tables``, or a ``HubbleFlow`` beside the present one."""
        if isinstance(supernovae, HubbleFlow):
            supernovae.require_compatible(self.parameters, self.magnitude_system)
            system = extension.append_hubble_flow(self.system, supernovae, self.reduction)
            rows = supernova_names.renumber_default_names(system.rows, len(self.y))
            system = system._replace(rows=supernova_names.unify_supernova_names(rows))
            supernova_names.require_consistent_redshifts(system.rows, len(self.y))
        else:
            self._raise_if_blinded("calibrators")
            system = extension.append_calibrators(self.system, supernovae)
        return self._extend_system(system, "added_rows", "supernovae")

    @_record_calls
    def with_anchors(self, anchors: Any) -> Ladder:
        """Add geometric distances: ``host``, ``modulus`` and ``error``.

        Each replaces its host's existing anchors or, if it has a ``name``, the one of that name.
        """
        return self._extend_system(
            extension.merge_anchors(self.system, anchors), "added_rows", "anchors"
        )

    @_record_calls
    def with_covariates(self, table: Any, on: str | Sequence[str] = "host") -> Ladder:
        """Join a table's columns onto ``rows``, for cuts, ``columns`` and scans to use.

        Names in the columns ``on`` ignore case and spaces. Rows with no match get NaN, and every
        result reports their number. A column function that compares such a NaN is an error.
        """
        rows = extension.join_covariates(self.rows, table, on)
        names = rows.columns.difference(self.rows.columns)
        source = self.source.append_history("covariates", *names)
        if unmatched := count_unmatched_rows(rows, names):
            source = source.append_history("unmatched_rows", *unmatched)
        return replace(self, rows=rows, tabular=False, source=source)

    def require_covariates(
        self, description: str, function: Callable[[pd.DataFrame], Any], values: ArrayLike
    ) -> None:
        """Raise ``InputError`` if ``values``, from ``function(rows)``, need a missing covariate."""
        names = self.source.history.get("covariates", ())
        require_covariate_values(description, function, values, self.rows, names)

    @_record_calls
    def with_host_redshifts(self, hosts: Any) -> Ladder:
        """Add the redshifts that ``Velocities`` needs: ``host``, and ``redshift`` (CMB frame).

        Optionally ``redshift_error``, ``peculiar_velocity`` (receding, km/s), ``ra``, ``dec``.
        """
        return replace(self, rows=join_host_redshifts(self.rows, hosts))

    def host_redshifts(self) -> pd.DataFrame:
        """Return the hosts' redshifts, indexed by host, as ``with_host_redshifts`` takes them."""
        return get_host_redshifts(self.rows)

    def blinded(self, secret: str) -> Ladder:
        """Return a ladder whose H0 is shifted by up to 12%, by an amount that ``secret`` fixes.

        The calibrators' magnitudes, and so M_B, shift with it. Results omit those magnitudes.
        """
        if self.source.blinded:
            raise InputError("Only a ladder that is not blinded yet can be blinded.")
        return self._apply_blinding(compute_blinding_offset(secret))

    @_record_calls
    def _apply_blinding(self, offset: float) -> Ladder:
        """Shift 5 log10 H0 by ``offset``. This call is recorded, so the secret is never stored."""
        if not self.h0_parameter:
            raise InputError("Only a ladder that has H0 can be blinded.")
        direction = compute_blinding_direction(
            self.design, self.names.index(self.h0_parameter), self.columns_of(Role.DISTANCE)
        )
        shift = self.design @ direction
        options = {key: value for key, value in self.source.options.items() if key != "h0"}
        source = self.source.set_history(blinding_tag=compute_blinding_tag(offset))
        shifted_names = {"H0", *np.array(self.names)[direction != 0]}
        return replace(
            self,
            y=self.y + offset * shift,
            rows=self.rows.assign(blinded=shift != 0),
            truth=self.truth
            and {name: value for name, value in self.truth.items() if name not in shifted_names},
            source=replace(source, options=options, blinded=True),
        )

    def _raise_if_blinded(self, description: str) -> None:
        if self.source.blinded:
            raise InputError(
                f"New {description} would not have the blinded ladder's offset, which would bias "
                "H0 and reveal the offset. Add them first, and then call blinded."
            )

    def reload(self, **options: Unpack[LoadOptions]) -> Ladder:
        """Load the data again with other options, and repeat the cuts, additions and blinding.

        Parameters
        ----------
        options
            Those of ``load``, except ``blind``. An option that is not named keeps its value, and
            None restores the data set's default.

        Returns
        -------
        Ladder
            Rows that it shares with this ladder have the same ``row_ids``.

        Raises
        ------
        InputError
            If the ladder did not come from ``load``, or was changed in a way that cannot be
            repeated, such as ``with_data``.
        """
        if "blind" in options:
            raise InputError("blind cannot be changed: a reloaded ladder keeps its blinding.")
        error_context = f"Cannot reload the ladder with another {format_names(options) or 'option'}"
        if self.load_record is None:
            raise InputError(
                f"{error_context}: it did not come from load. Build it again with that value."
            )
        ladder = self.load_record.loader(**{**self.load_record.options, **options})
        try:
            for step, row_ids in zip(self.load_record.steps, self._row_ids_by_step, strict=True):
                ladder = step.replay(ladder, row_ids, ladder.row_ids)
        except InputError as error:
            raise InputError(f"{error_context}: {error}") from None
        return ladder

    @cached_property
    def _row_ids_by_step(self) -> list[Integers]:
        """The row ids before each recorded step, from a replay that must reproduce this ladder."""
        assert self.load_record is not None
        ladder = self.load_record.loader(**self.load_record.options)
        row_ids_by_step = []
        for step in self.load_record.steps:
            row_ids_by_step.append(ladder.row_ids)
            ladder = step.replay(ladder, ladder.row_ids, ladder.row_ids)
        if not self._has_same_content(ladder):
            raise InputError(_UNREPEATABLE_MESSAGE)
        return row_ids_by_step

    def _has_same_content(self, other: Ladder) -> bool:
        if any(getattr(self, name) != getattr(other, name) for name in _COMPARED_ATTRIBUTES):
            return False
        probe = np.cos(np.arange(len(self.y)))  # the fingerprint leaves correlations out
        return self.rows.equals(other.rows) and np.allclose(
            self.covariance.solve(probe), other.covariance.solve(probe), rtol=1e-9, atol=0
        )

    def _record_step(
        self, result: Ladder, method_name: str, /, *args: Any, **kwargs: Any
    ) -> Ladder:
        """Record the call that made the new ladder ``result``, in place of any nested calls."""
        if self.load_record is not None:
            vars(result)["load_record"] = self.load_record.append_step(method_name, args, kwargs)
        return result

    def flow_sample(self) -> tuple[Floats, Floats]:
        """Return the supernovae's redshifts, and their weights in the intercept, which sum to 1.

        If the rows have no redshifts, ``reduction.redshift`` represents them all.
        """
        if not self.supernova_flow_mask.any():
            raise InputError("The ladder has no Hubble-flow rows of Type Ia supernovae.")
        return compute_redshift_weights(
            self.subset(self.supernova_flow_mask).system, self.reduction
        )

    @cached_property
    def merged_mask(self) -> Mask:
        """The rows of ``rescaled``. Removing one changes the data of the others."""
        series = () if self.rescaled is None else self.rescaled["name"].unique()
        return self.get_row_mask(Kind.INDICATOR) & self.rows["name"].isin(series).to_numpy()

    @property
    def blinded_mask(self) -> Mask:
        """The rows whose data would reveal the blinding offset."""
        if not self.source.blinded:
            return np.zeros(len(self.y), dtype=bool)
        return self.rows["blinded"].eq(True).to_numpy()

    def __getstate__(self) -> dict[str, Any]:
        """Return the fields, without cached values."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def __repr__(self) -> str:
        counts = ", ".join(f"{n} {kind}" for kind, n in self.rows["kind"].value_counts().items())
        label = self.source.name + (" (simulated)" if self.truth else "")
        return f"<Ladder {label}: {len(self.y)} rows ({counts}), {len(self.names)} parameters>"

    def _repr_html_(self) -> str:
        by_kind = self.rows["host"].replace("", None).groupby(self.rows["kind"], sort=False)
        counts = by_kind.agg(rows="size", hosts="nunique").rename_axis(None)
        title = f"Ladder: {len(self.y)} rows, {len(self.names)} parameters"
        return render_html_card(title, counts.to_html(), format_data_lines(self.source))
