"""``Sample``: Type II-P supernovae measured at one common phase, and their distances."""

import hashlib
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fastladder.distances import SPEED_OF_LIGHT, compute_hubble_free_distance
from fastladder.errors import InputError, format_names, require_choice
from fastladder.options.base import validate_options
from fastladder.options.type2 import TERMS, Cuts, LoadOptions
from fastladder.provenance import Source
from fastladder.type2.tables import SCCALA_CONVENTIONS_COLUMN, STANDARDISED_COLUMN, normalise_table
from fastladder.validation import Floats, Mask

_LENSING_SCATTER_PER_REDSHIFT = 0.055  # magnitudes per unit redshift


def compute_hubble_free_modulus(redshift: Floats) -> Floats:
    """Return 5 log10(H0 D_L), with H0 D_L in km/s, to third order in redshift."""
    return 5 * np.log10(compute_hubble_free_distance(redshift))


def compute_modulus_error(
    redshift: Floats, redshift_error: Floats, peculiar_velocity: float
) -> Floats:
    """Return the modulus error (mag) from the redshift error, peculiar velocity and lensing."""
    per_redshift = 5 * (1 + redshift) / (redshift * (1 + redshift / 2) * math.log(10))
    error = np.hypot(redshift_error, peculiar_velocity / SPEED_OF_LIGHT)
    return np.hypot(per_redshift * error, _LENSING_SCATTER_PER_REDSHIFT * redshift)


def as_names(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def as_terms(terms: str | Iterable[str]) -> tuple[str, ...]:
    """Validate ``terms`` and return them in the order velocity, colour, ae."""
    names = as_names(terms)
    for term in names:
        require_choice("term", term, TERMS)
    return tuple(term for term in TERMS if term in names)


@dataclass(frozen=True, eq=False, repr=False)
class Sample:
    """Supernovae in the Hubble flow and calibrators, made by ``from_table`` or ``simulate``.

    Attributes
    ----------
    table
        A row per supernova, in the columns of docs/type2.md. Velocities are in km/s.
    source
        The provenance of the table.
    truth
        For a simulated sample, the true parameter values, by name.
    rejected
        The names of supernovae that a data set's loader has already excluded.
    """

    table: pd.DataFrame
    source: Source = field(default_factory=Source)
    truth: dict[str, float] | None = None
    rejected: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        vars(self)["source"] = replace(self.source, simulated=self.simulated)  # the table decides

    @classmethod
    def from_table(
        cls, table: Any, *, terms: Collection[str] | None = None, correlation: float | None = None
    ) -> Sample:
        """Read a DataFrame, astropy table or dict, in native columns or Sccala's (in m/s).

        Parameters
        ----------
        terms
            Which of "velocity", "colour" and "ae" to read. Default: those that the table fills.
        correlation
            The correlation of the magnitude and colour errors in the Hubble flow, for rows without
            ``magnitude_colour_covariance``; calibrators then have none. By default the colour
            inherits the magnitude's error, as V - I does that of I. Sccala's tables have 1.
        """
        correlation = validate_options(LoadOptions, {"correlation": correlation})["correlation"]
        return cls(normalise_table(table, None if terms is None else as_terms(terms), correlation))

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, column: str) -> Any:
        return self.table[column].to_numpy()

    @cached_property
    def calibrator(self) -> Mask:
        return self["calibrator"]

    @property
    def measures_h0(self) -> bool:
        """Whether there are both calibrators and a Hubble flow."""
        return bool(self.calibrator.any() and not self.calibrator.all())

    @property
    def standardised(self) -> bool:
        """Whether the magnitudes are already corrected, with the scatter in their errors."""
        return STANDARDISED_COLUMN in self.table

    @property
    def sccala_conventions(self) -> bool:
        """Whether Sccala's defaults apply: one depth (18.5 unless given) and separate scatters."""
        return SCCALA_CONVENTIONS_COLUMN in self.table

    @property
    def simulated(self) -> bool:
        return bool(self["simulated"].any())

    @property
    def terms(self) -> tuple[str, ...]:
        """The observables that can standardise these magnitudes."""
        return tuple(term for term in TERMS if term in self.table)

    @cached_property
    def magnitude(self) -> Floats:
        return self[STANDARDISED_COLUMN if self.standardised else "magnitude"]

    @cached_property
    def distance(self) -> Floats:
        """The distance modulus of a calibrator; in the Hubble flow, the modulus plus 5 log10 H0."""
        return np.where(
            self.calibrator, self["modulus"], compute_hubble_free_modulus(self["redshift"]) + 25
        )

    @property
    def fingerprint(self) -> str:
        """The SHA-256 of ``table`` as CSV."""
        return hashlib.sha256(
            self.table.to_csv(index=False, lineterminator="\n").encode()
        ).hexdigest()

    def select(
        self,
        *,
        drop: str | Iterable[str] = (),
        calibrators: bool | str = True,
        min_calibrator_velocity: float | None = None,
        common_range: str | None = None,
    ) -> Sample:
        """Return the sample that passes all the cuts.

        Parameters
        ----------
        drop
            The names of supernovae to exclude.
        calibrators
            False for none, or the ``method`` of those to keep, such as "cepheid" or "trgb".
        min_calibrator_velocity
            Exclude the calibrators slower than this, in km/s.
        common_range
            Keep only the range of "velocity", "colour" or "ae" that both the calibrators and the
            Hubble flow cover.
        """
        cuts = {
            "drop": drop,
            "calibrators": calibrators,
            "min_calibrator_velocity": min_calibrator_velocity,
            "common_range": common_range,
        }
        drop, calibrators, min_calibrator_velocity, common_range = validate_options(
            Cuts, cuts, "cut"
        ).values()
        is_calibrator = self.calibrator
        for name in drop:
            require_choice("supernova", name, [*self["name"], *self.rejected])
        retained = ~np.isin(self["name"], list(drop))
        if isinstance(calibrators, str):
            require_choice("calibrators' method", calibrators.lower(), self.methods)
            retained &= ~is_calibrator | (self["method"] == calibrators.lower())
        elif not calibrators:
            retained &= ~is_calibrator
        if min_calibrator_velocity is not None:
            retained &= ~is_calibrator | (
                self.get_observable("velocity") >= min_calibrator_velocity
            )
        if common_range is not None:
            values = self.get_observable(common_range)
            subsamples = values[retained & is_calibrator], values[retained & ~is_calibrator]
            if not all(map(len, subsamples)):
                raise InputError("common_range needs both calibrators and the Hubble flow.")
            retained &= (values >= max(map(np.min, subsamples))) & (
                values <= min(map(np.max, subsamples))
            )
        if not retained.any():
            raise InputError("This selection leaves no supernova.")
        return replace(self, table=self.table[retained].reset_index(drop=True))

    @property
    def methods(self) -> list[str]:
        """The distance methods of the calibrators that the table names, sorted."""
        return sorted(set(self["method"][self.calibrator]) - {""})

    def get_observable(self, term: str) -> Floats:
        """Return the values of ``term``, or raise ``InputError`` if the sample has none."""
        require_choice("term", term, TERMS)
        if term not in self.terms:
            raise InputError(
                f"The sample has no {term}. It has: {format_names(self.terms) or 'none'}."
            )
        return self[term]

    def __repr__(self) -> str:
        calibrator_count = int(self.calibrator.sum())
        simulated = "simulated, " if self.simulated else ""
        return (
            f"<Sample: {simulated}{len(self) - calibrator_count} in the Hubble flow, "
            f"{calibrator_count} calibrators>"
        )
