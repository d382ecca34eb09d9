"""The options of a ladder's model."""

import pickle
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, get_args

lazy import cloudpickle

from fastladder.errors import InputError, UnknownNameError
from fastladder.options.base import (
    BaseOptions,
    Declaration,
    Declarations,
    declare_option,
    get_declarations,
    get_text_declarations,
)
from fastladder.options.limits import (
    FlowLimitType,
    HostLimitsType,
    VelocitiesType,
)
from fastladder.options.loading import Cuts
from fastladder.options.priors import Normal, PriorType, Range
from fastladder.options.values import (
    REPEATED_FLAG,
    AnyOf,
    Boolean,
    ByName,
    Choice,
    Names,
    Number,
    ValueType,
    freeze_value,
    is_sequence,
    unwrap_scalar,
)

Selection = Literal["shared", "host", "hierarchical"]
DistancePrior = Literal["modulus", "volume"]
H0Prior = Literal["log", "linear"]
MilkyWayRows = Literal["release", "refit"]
Expansion = Literal["q0", "lcdm", "wcdm", "w0wa"]
Reddening = Literal["free", "host"]
type Robust = bool | str | Iterable[str]
type Scatter = str | float | Mapping[str, str | float | None] | None

ROBUST_KINDS = frozendict(
    cepheids="cepheid",
    supernovae="supernova",
    anchors="anchor",
    indicators="indicator",
    candles="candle",
    direct="direct",
)
# Each selects a heavy-tailed noise distribution, and so implies robust rows.
DISTRIBUTION_OPTIONS = ("student",)


class _AllOrNames(AnyOf):
    """True, False or a tuple of names. An empty collection is held as False."""

    def __init__(self, names: Names, flag_type: Any) -> None:
        super().__init__(Boolean(), names, flag_type=flag_type)

    def convert(self, name: str, value: Any) -> Any:
        return super().convert(name, value) or False


class _Column(ValueType):
    """A design-matrix column. The ladder checks its length and contents."""

    description = "a value for each row, or a function of the rows"

    def accepts(self, value: Any) -> bool:
        return callable(value) or is_sequence(value)

    def convert(self, name: str, value: Any) -> Any:
        return freeze_value(value)


class _Columns(ByName):
    """Columns by name or by ``Parameter``."""

    def get_entry_name(self, name: str, key: Any) -> str:
        return super().get_entry_name(name, getattr(key, "name", key))


class _Terms(ValueType):
    """One ``Term``, ``Shift`` or ``Component``, or an iterable of them, held as a tuple.

    Those classes belong to higher layers, so the model checks the class of each object.
    """

    description = "a list of Term and Shift objects"

    def accepts(self, value: Any) -> bool:
        return not isinstance(value, str | Real | Mapping | None)

    def convert(self, name: str, value: Any) -> tuple[Any, ...]:
        terms = tuple(value) if is_sequence(value) else (value,)
        for term in terms:
            if not self.accepts(unwrap_scalar(term)):
                raise InputError(f"{name} must be {self.description}; it contains {term!r}.")
        return terms

    def merge(self, name: str, current: Any, change: Any) -> tuple[Any, ...]:
        if not (new_terms := self.validate(name, change)):
            return ()
        new_keys = set(map(_get_term_key, new_terms))
        terms = [*(term for term in current if _get_term_key(term) not in new_keys), *new_terms]
        # A replacement takes its predecessor's position, which preserves the parameters' order.
        keys = [*map(_get_term_key, (*current, *new_terms))]
        return tuple(sorted(terms, key=lambda term: keys.index(_get_term_key(term))))


def _get_term_key(term: Any) -> tuple[type, frozenset[str]]:
    return type(term), frozenset(getattr(term, "parameters", ()))


def _make_choice(literal: Any) -> Choice:
    return Choice(*get_args(literal))


_POSITIVE = Number(0, 1e6, excludes_minimum=True)
_SCATTER_VALUES = (Number(0, unit="mag"), Choice("free"))
_FIXED_VALUES = ByName(
    Number(as_float=True), {"H0": Number(0, excludes_minimum=True, as_float=True)}, merges=True
)


@dataclass(frozen=True, kw_only=True, eq=False)
class Options(BaseOptions):
    """The options of a ``Model``, exactly as passed, validated and immutable.

    ``model.resolved_options`` holds the values that follow from these and from the ladder.

    Attributes
    ----------
    robust
        The rows that get the outlier-resistant hyper-parameter density: False, True (every
        measured row), or some of "cepheids", "supernovae", "anchors",
        "indicators", "candles" and "direct". Correlations are kept.
    selection
        None; "shared", one s for the Cepheids beyond the Local Group; "host", one each; or
        "hierarchical", one each from a normal population. A star's model gains s times its error.
    local_selection
        Give selection terms to M31 and the Magellanic Clouds too.
    distance_prior
        Flat in distance "modulus", or in "volume".
    h0_prior
        Flat in "log" H0, or "linear".
    priors
        A ``Normal`` or ``Range`` by parameter name; "H0" takes either in km/s/Mpc. None removes
        one of the ladder's priors, or a constraint row on that parameter alone. Other parameters
        get wide ranges.
    fixed
        Values by parameter name, or for "H0". Those parameters leave theta.
    scatter
        The Cepheids' intrinsic scatter: "free" (one per host), magnitudes, or a dict of those by
        host. None selects the ladder's default, which for R11 is "free"; 0 means none.
        The key "supernovae" adds one scatter to every Type Ia supernova.
    milky_way
        For R22: keep the "release" rows, or "refit" the parallaxes under the distance prior.
        The default is "refit" under the volume prior only.
    student
        Degrees of freedom: the robust rows (all, unless ``robust`` names some) get Student's t.
    clip
        Remove Cepheids beyond this many standard deviations, and refit, until none is left.
    keep_rejected
        Fit the stars that R11 rejected too. Robust and clipped fits do.
    period_break
        In days. ``db_W_short`` adds to the slope below it.
    separate_slopes
        Hosts whose slope gains a ``db_W_<host>``; True for all but the host with the most stars.
    reddening
        Fit the Wesenheit ratio: "free" (``R_W``), or one for each "host" (``R_W_<host>``).
    expansion
        Fit the flow's expansion history: "q0", or flat "lcdm" (``Omega_m``), "wcdm" (and ``w0``) or
        "w0wa" (and ``wa``).
    host_limit
        A ``MagnitudeLimit`` or ``RedshiftLimit``, or a list of them: hosts fill space, and were
        selected if they passed the limit.
    flow_limit
        The same for the Hubble flow: "magnitude", "redshift" or a ``FlowLimit``.
    velocities
        ``Velocities`` fits the hosts' redshifts too.
    columns
        User-defined linear parameters: see ``Ladder.with_columns``.
    terms
        User-defined physics: a list of ``Term``, ``Shift`` and ``Component`` objects.
    """

    robust: Robust = declare_option(
        False,
        _AllOrNames(Names(ROBUST_KINDS, "robust kind", splits_text=True), bool),
        "Give rows the outlier-resistant hyper-parameter density.",
    )
    selection: Selection | None = declare_option(
        None, _make_choice(Selection), "Cepheid selection terms."
    )
    local_selection: bool = declare_option(
        False, Boolean(), "Add selection terms for M31, the LMC and the SMC."
    )
    distance_prior: DistancePrior = declare_option(
        "modulus", _make_choice(DistancePrior), "The variable in which the distance prior is flat."
    )
    h0_prior: H0Prior = declare_option(
        "log", _make_choice(H0Prior), "A prior flat in log H0, or in H0."
    )
    priors: Mapping[str, Normal | Range | None] = declare_option(
        frozendict(),
        ByName(PriorType(Normal, Range), allows_none=True, merges=True),
        "A parameter's prior: Z_W=-0.2+-0.05, H0=60:80, or Z_W=none.",
        "NAME=PRIOR",
    )
    fixed: Mapping[str, float] = declare_option(
        frozendict(), _FIXED_VALUES, "Fix a parameter at a value: Z_W=0.", "NAME=VALUE"
    )
    scatter: Scatter = declare_option(
        None,
        AnyOf(*_SCATTER_VALUES, ByName(AnyOf(*_SCATTER_VALUES), allows_none=True)),
        "The Cepheids' intrinsic scatter.",
        "MAG|free",
    )
    milky_way: MilkyWayRows | None = declare_option(
        None,
        _make_choice(MilkyWayRows),
        "R22's parallax rung. Default: refit under the volume prior only.",
    )
    student: float | None = declare_option(
        None, _POSITIVE, "Student's t noise, with these degrees of freedom.", "NU"
    )
    clip: float | None = declare_option(
        None, _POSITIVE, "Clip Cepheids beyond this threshold, iteratively.", "SIGMAS"
    )
    keep_rejected: bool = declare_option(
        False, Boolean(), "Include the stars that R11 rejected. Robust and clipped fits always do."
    )
    period_break: float | None = declare_option(
        None, _POSITIVE, "Let the slope change at this period.", "DAYS"
    )
    separate_slopes: bool | Iterable[str] = declare_option(
        False,
        _AllOrNames(Names(splits_text=True), REPEATED_FLAG),
        "Fit a separate slope for this host's Cepheids.",
        "HOST",
    )
    reddening: Reddening | None = declare_option(
        None, _make_choice(Reddening), "R in H - R (V - I): a number, or fit it.", "R|free|host"
    )
    expansion: Expansion | None = declare_option(
        None, _make_choice(Expansion), "Fit the expansion history too."
    )
    host_limit: Any = declare_option(
        None,
        HostLimitsType(),
        "The hosts' selection limit: magnitude, or redshift,cz=3300,width=300.",
        "LIMIT",
    )
    flow_limit: Any = declare_option(
        None, FlowLimitType(), "The Hubble flow's selection limit.", "magnitude|redshift"
    )
    velocities: Any = declare_option(
        None,
        VelocitiesType(),
        "Fit the hosts' redshifts: free or km/s, then any of ,corrections,bulk_flow,student=NU,"
        "covariance=FILE.",
        "DISPERSION",
    )
    columns: Mapping[Any, Any] = declare_option(frozendict(), _Columns(_Column(), merges=True))
    terms: Sequence[Any] = declare_option((), _Terms())

    @classmethod
    def get_settings(cls) -> Declarations:
        """Return the options that can be set outside Python."""
        return get_text_declarations(cls)

    def _add_implied_changes(self, changes: dict[str, Any]) -> None:
        if changes.get("robust") is False:  # Gaussian noise excludes every other distribution
            for name in DISTRIBUTION_OPTIONS:
                changes.setdefault(name, None)

    def _get_declaration(self, name: str) -> Declaration:
        if name not in vars(self) and name in get_declarations(Cuts):
            raise UnknownNameError(f"{name} is a cut: give it to ladder.select.")
        return super()._get_declaration(name)

    def __reduce__(self) -> tuple[Any, ...]:
        """Serialise with cloudpickle, because a ``Component`` may be of a notebook's class."""
        return _unpickle_options, (cloudpickle.dumps((type(self), vars(self))),)


def _unpickle_options(state: bytes) -> Options:
    options_class: type[Options]
    options_class, values = pickle.loads(state)
    return options_class(**values)
