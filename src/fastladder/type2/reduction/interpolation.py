"""Interpolate a supernova's measurements to rest-frame phases, with its explosion time's error."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fastladder.errors import InputError, require_choice
from fastladder.execution.threads import serial_blas
from fastladder.gp import Kernel
from fastladder.inference.closed_form import QUANTILES
from fastladder.type2.reduction.lines import (
    HyperparameterAxis,
    Smoother,
    make_amplitude_axis,
    make_inverse_gamma_prior,
)
from fastladder.type2.reduction.spectrum import as_columns
from fastladder.validation import Floats, Integers, Mask, as_count, as_seed

_PIVOT_PHASE = 30.0  # days
_MIN_POWER_LAW_PHASE = 1.0  # day; the power law is constant before it
_TREND_PRIOR_MEAN = np.array([np.log(7000.0), -0.5])  # level and slope, each with an sd of 1
_DEVIATION_AMPLITUDE_AXIS = make_amplitude_axis(1e-3, 0.3)
_MIN_RELATIVE_ERROR = 1e-5


def _build_power_law_basis(phases: Floats) -> Floats:
    return np.column_stack(
        [np.ones(len(phases)), np.log(phases.clip(_MIN_POWER_LAW_PHASE) / _PIVOT_PHASE)]
    )


class PowerLawSmoother:
    """Velocity curves: a power law of the phase, times a smooth deviation from it.

        ln v = level + slope ln(t / 30 d) + f(t),    with f a Gaussian process.

    The level and slope are integrated out exactly. A zero-mean process alone is biased high
    between sparse points, where a real velocity curve is convex.
    """

    def __init__(
        self, phases: Floats, velocities: Floats, errors: Floats, lengths: HyperparameterAxis
    ) -> None:
        self._phases = phases
        basis = _build_power_law_basis(phases)
        self._log_residuals = np.log(velocities) - basis @ _TREND_PRIOR_MEAN
        variances = (errors / velocities).clip(_MIN_RELATIVE_ERROR) ** 2
        noise = np.diag(variances) + basis @ basis.T
        self._deviation_smoother = Smoother(
            phases,
            self._log_residuals,
            Kernel.squared_exponential,
            lengths,
            _DEVIATION_AMPLITUDE_AXIS,
            lambda: noise,
        )
        covariance = np.linalg.inv(basis.T / variances @ basis + np.eye(2))
        self._gain_matrix = basis / variances[:, None] @ covariance
        self._cholesky_factor = np.linalg.cholesky(covariance)

    def draw_curves(
        self, targets: Floats, count: int, generator: np.random.Generator
    ) -> Iterator[tuple[Integers, Floats]]:
        """Draw as ``Smoother.draw_curves`` does: first the deviation, then the power law."""
        observed_count = len(self._phases)
        basis = _build_power_law_basis(targets).T
        for rows, deviations in self._deviation_smoother.draw_curves(
            np.r_[self._phases, targets], count, generator
        ):
            trends = (
                _TREND_PRIOR_MEAN
                + (self._log_residuals - deviations[:, :observed_count]) @ self._gain_matrix
            )
            trends += generator.standard_normal(trends.shape) @ self._cholesky_factor.T
            yield rows, np.exp(trends @ basis + deviations[:, observed_count:])


MAX_EXPLOSION_ERROR = 30.0  # days
MAX_DETECTION_GAP = 100.0  # days


@dataclass(frozen=True)
class Explosion:
    """An explosion's MJD: normal with this ``error`` in days, ``samples``, or ``between`` two."""

    mjd: float
    error: float = 0.0
    samples: tuple[float, ...] = ()
    bounds: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if not (math.isfinite(self.mjd) and 0 <= self.error <= MAX_EXPLOSION_ERROR):
            raise InputError(
                f"An explosion needs a finite date and an error of 0 to {MAX_EXPLOSION_ERROR:g} "
                f"days, not {self.mjd} and {self.error}."
            )

    @classmethod
    def from_samples(cls, samples: ArrayLike) -> Explosion:
        """Create an explosion time from posterior ``samples`` of its MJD."""
        (dates,) = as_columns("An explosion", samples=samples)
        return cls(float(np.median(dates)), float(dates.std()), tuple(dates))

    @classmethod
    def between(cls, last_non_detection: float, first_detection: float) -> Explosion:
        """Create an explosion time that is uniform between two MJDs."""
        gap = first_detection - last_non_detection
        if not 0 <= gap <= MAX_DETECTION_GAP:
            raise InputError(
                "The first detection must follow the last non-detection by 0 to "
                f"{MAX_DETECTION_GAP:g} days, not by {gap:g}."
            )
        bounds = float(last_non_detection), float(first_detection)
        return cls(sum(bounds) / 2, gap / math.sqrt(12), bounds=bounds)

    def draw_time_offsets(self, count: int, generator: np.random.Generator) -> Floats:
        """Draw the true explosion time minus ``mjd``, in days, shape (count,)."""
        if self.bounds:
            return generator.uniform(*self.bounds, count) - self.mjd
        if self.samples:
            return generator.choice(self.samples, count) - self.mjd
        return self.error * generator.standard_normal(count)


DEFAULT_PHASE_WINDOW = (20.0, 60.0)  # days
LENGTH_PRIOR = (4.62909, 110.337)  # inverse gamma, with 98% between 10 and 100 days
MAX_POINTS = 5000
_LENGTH_AXIS = HyperparameterAxis(3.0, 1000.0, 14, make_inverse_gamma_prior(*LENGTH_PRIOR))
_WHITE_NOISE_AXIS = HyperparameterAxis(2e-5, 0.4, 9)
_PHASE_STEP = 0.25  # days between the samples of a curve
_MIN_ACCEPTANCE_RATE, _TARGET_ACCEPTED_FRACTION = 3e-4, 0.05  # both as fractions of one batch
_MAX_BATCHES = 10


class _QuantitySpec(NamedTuple):
    kernel_factory: Callable[[float, float], Kernel]
    amplitude_axis: HyperparameterAxis
    is_unphysical: Callable[[Floats], Mask] | None = None


_QUANTITY_SPECS = frozendict(
    {
        "magnitude": _QuantitySpec(Kernel.squared_exponential, make_amplitude_axis(1e-3, 1.5)),
        "velocity": _QuantitySpec(
            Kernel.squared_exponential,
            make_amplitude_axis(100.0, 2500.0),
            lambda curves: np.diff(curves, prepend=np.inf) > 0,
        ),
        "ae": _QuantitySpec(
            Kernel.cubic, make_amplitude_axis(1e-11, 0.5), lambda curves: curves < 0
        ),
    }
)


@dataclass(frozen=True, repr=False)
class Interpolation:
    """The result of ``interpolate``.

    Attributes
    ----------
    draws
        Shape (curves, phases). Magnitude draws with one seed share their explosion times.
    points
        The phase, value and error of the measurements that were used.
    dropped
        The number of earliest measurements that were excluded to obtain physical curves.
    """

    phases: Floats
    draws: Floats
    points: pd.DataFrame
    dropped: int

    @cached_property
    def table(self) -> pd.DataFrame:
        """The median ``value``, the mean one-sided ``error`` and ``extrapolated``, by phase."""
        low, median, high = np.quantile(self.draws, QUANTILES, axis=0)
        measured_phases = self.points["phase"]
        is_extrapolated = (self.phases < measured_phases.min()) | (
            self.phases > measured_phases.max()
        )
        columns = {"value": median, "error": (high - low) / 2, "extrapolated": is_extrapolated}
        return pd.DataFrame(columns, index=pd.Index(self.phases, name="phase"))

    def __repr__(self) -> str:
        return f"<Interpolation: {len(self.points)} points to {len(self.phases)} phases>"


def as_phases(phases: ArrayLike, window: tuple[float, float]) -> Floats:
    """Return ``phases`` sorted and unique, after validating them against ``window`` (days)."""
    (days,) = as_columns("The interpolation", phases=np.atleast_1d(phases))
    if not 0 <= window[0] < window[1] <= 200:
        raise InputError(f"window must be two increasing phases of 0 to 200 days, not {window}.")
    if not (1 <= len(days) <= 500 and window[0] <= days.min() and days.max() <= window[1]):
        raise InputError(f"Give 1 to 500 phases within the window, {window[0]:g} to {window[1]:g}.")
    return np.unique(days)


def _draw_at_phases(
    smoother: Smoother | PowerLawSmoother,
    is_unphysical: Callable[[Floats], Mask] | None,
    phases: Floats,
    window: tuple[float, float],
    time_offsets: Floats,
    generator: np.random.Generator,
) -> Floats:
    """Draw a curve per time offset, and evaluate it at ``phases`` plus that offset.

    Returns shape (accepted curves, phases), without the curves that are unphysical in ``window``.
    """
    start = window[0] + time_offsets.min()
    grid = start + _PHASE_STEP * np.arange(
        math.ceil((window[1] + time_offsets.max() - start) / _PHASE_STEP) + 2
    )
    draws = np.empty((len(time_offsets), len(phases)))
    for rows, curves in smoother.draw_curves(grid, len(time_offsets), generator):
        offset = time_offsets[rows, None]
        fraction, index = np.modf((phases + offset - start) / _PHASE_STEP)
        left, right = (np.take_along_axis(curves, index.astype(int) + k, 1) for k in (0, 1))
        draws[rows] = left + fraction * (right - left)
        if is_unphysical:
            in_window = (grid >= window[0] + offset) & (grid <= window[1] + offset)
            draws[rows[(is_unphysical(curves) & in_window).any(axis=1)]] = np.nan
    return draws[~np.isnan(draws[:, 0])]


def _build_smoother(
    quantity: str, phase: Floats, values: Floats, errors: Floats, power_law: bool
) -> Smoother | PowerLawSmoother:
    kernel_factory, amplitudes, _ = _QUANTITY_SPECS[quantity]
    arguments = phase, values, kernel_factory, _LENGTH_AXIS, amplitudes
    if quantity == "magnitude":
        return Smoother(
            *arguments,
            lambda white_variance: errors**2 + white_variance,
            [_WHITE_NOISE_AXIS],
            free_mean=True,
        )
    if errors.min() <= 0:
        raise InputError(f"The errors of {quantity} must be positive; set error_floor.")
    if quantity == "velocity" and power_law:
        if values.min() <= 0:
            raise InputError(f"Velocities must be positive; the minimum is {values.min():g}.")
        return PowerLawSmoother(phase, values, errors, _LENGTH_AXIS)
    return Smoother(*arguments, lambda: errors**2)


@serial_blas
def interpolate(
    quantity: str,
    mjd: ArrayLike,
    values: ArrayLike,
    errors: ArrayLike,
    explosion: Explosion,
    redshift: float,
    phases: ArrayLike = 30.0,
    *,
    window: tuple[float, float] = DEFAULT_PHASE_WINDOW,
    error_floor: float = 0.0,
    error_scale: float = 1.0,
    reject: bool = True,
    power_law: bool = True,
    draws: int = 10_000,
    seed: int = 0,
) -> Interpolation:
    """Interpolate a "magnitude", "velocity" (km/s) or "ae" to rest-frame ``phases`` in days.

    Parameters
    ----------
    window
        Only measurements at these phases are used; at least two are needed.
    error_floor, error_scale
        Errors are raised to the floor, and then scaled.
    reject
        Discard velocity curves that rise, and a/e curves that go negative, within the window.
        If almost none is accepted, the earliest point is dropped.
    power_law
        Use a power law of the phase as the mean of a velocity. Otherwise use zero, as Sccala does.

    Returns
    -------
    Interpolation
        Posterior draws at ``phases``, which include the error of the explosion time.
    """
    require_choice("quantity", quantity, _QUANTITY_SPECS)
    dates, y, sd = as_columns(f"The {quantity}", mjd=mjd, values=values, errors=errors)
    if not (error_floor >= 0 and error_scale > 0 and (sd >= 0).all() and -0.01 < redshift < 10):
        raise InputError(
            "errors and error_floor must not be negative, error_scale must be positive, and "
            f"redshift must be -0.01 to 10; got error_floor={error_floor}, "
            f"error_scale={error_scale} and redshift={redshift}."
        )
    if quantity == "velocity" and len(y) and not 100 < np.median(y) < 50_000:
        raise InputError(f"Velocities must be in km/s; the median is {np.median(y):g}.")
    days = as_phases(phases, window)
    draws = as_count("draws", draws, 1000, 10**5)
    phase = (dates - explosion.mjd) / (1 + redshift)
    sd = sd.clip(error_floor) * error_scale
    used = np.flatnonzero((phase > window[0]) & (phase < window[1]))
    used = used[phase[used].argsort(kind="stable")]
    if not 2 <= len(used) <= MAX_POINTS:
        raise InputError(
            f"{len(used)} points of {quantity} lie between phases {window[0]:g} and "
            f"{window[1]:g}; the interpolation needs 2 to {MAX_POINTS}."
        )
    # The curves of two bands must be independent, but use the same explosion times.
    time_generator = np.random.default_rng(as_seed(seed))
    curve_generator = np.random.default_rng([as_seed(seed), *y[used].view(np.uint64)])
    is_unphysical = _QUANTITY_SPECS[quantity].is_unphysical if reject else None
    for dropped in range(min(len(used) - 1, 50)):
        rows = used[dropped:]
        batches: list[Floats] = []
        smoother = _build_smoother(quantity, phase[rows], y[rows], sd[rows], power_law)
        while len(batches) < _MAX_BATCHES:
            time_offsets = explosion.draw_time_offsets(draws, time_generator) / (1 + redshift)
            batches.append(
                _draw_at_phases(
                    smoother, is_unphysical, days, window, time_offsets, curve_generator
                )
            )
            accepted_fraction = sum(map(len, batches)) / draws
            if (
                accepted_fraction >= _TARGET_ACCEPTED_FRACTION
                or accepted_fraction <= _MIN_ACCEPTANCE_RATE * len(batches)
            ):
                break
        if accepted_fraction > _MIN_ACCEPTANCE_RATE * len(batches):
            points = pd.DataFrame({"phase": phase[rows], "value": y[rows], "error": sd[rows]})
            return Interpolation(days, np.vstack(batches), points, dropped)
    raise InputError(f"No physical curve of {quantity} fits the points; an error floor may help.")
