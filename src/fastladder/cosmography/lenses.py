"""Time-delay lenses: their published distances, as log-normal distributions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from fastladder.cosmography.distances import MAX_DISTANCES, REDSHIFT_LIMITS, Distances
from fastladder.errors import InputError
from fastladder.provenance import Source
from fastladder.tables.columns import Columns
from fastladder.validation import Floats, as_floats

CHAIN_SYNONYMS = {
    "d_dt": ("ddt", "dt", "d_deltat", "d_delta_t"),
    "d_lens": ("dd", "d_d", "da", "d_a"),
    "weight": ("weights", "w"),
}

_MIN_CHAIN_SAMPLES = 100
_DISTANCE_LIMITS_MPC = (20.0, 1e5)  # catches gigaparsecs, logarithms and placeholders


def log_normal(
    low: ArrayLike, high: ArrayLike, probabilities: tuple[float, float] = (0.16, 0.84)
) -> tuple[Floats, Floats]:
    """Return the mean and sd of log10 D whose ``probabilities`` quantiles are ``low``, ``high``."""
    low, high = as_floats("low", low), as_floats("high", high)
    if not (((low > 0) & (high > low)).all() and 0 < probabilities[0] < probabilities[1] < 1):
        raise InputError(
            "The quantiles must satisfy 0 < low < high, and probabilities must increase within "
            f"0 to 1; got low={low}, high={high} and probabilities={probabilities}."
        )
    low_z_score, high_z_score = special.ndtri(probabilities)
    sd = np.log10(high / low) / (high_z_score - low_z_score)
    return np.log10(high) - high_z_score * sd, sd


@dataclass(frozen=True)
class Lenses:
    """The time-delay and angular diameter distances of some lenses; either may be None.

    One lens's two distances are correlated, so the two sets are never tested jointly.
    """

    time_delay: Distances | None
    lens: Distances | None
    source_redshifts: Mapping[str, float] = field(default_factory=dict, repr=False)  # by name

    @classmethod
    def from_table(cls, table: Any, source: Source | None = None) -> Lenses:
        """Read a row per lens: ``name``, ``z_lens``, ``z_source`` and distances in Mpc.

        ``d_dt`` is the median time-delay distance, and ``d_dt_plus`` and ``d_dt_minus`` are the
        offsets to its 84th and 16th percentiles. ``d_lens``, ``d_lens_plus`` and ``d_lens_minus``
        give the angular diameter distance of the lens. A lens may leave either set of three empty.
        """
        columns = Columns("lenses", table)
        if not 0 < len(columns) <= MAX_DISTANCES:
            raise InputError(
                f"{columns.source} has {len(columns)} lenses; it needs 1 to {MAX_DISTANCES}."
            )
        rows = pd.DataFrame(
            {
                "name": columns.read_text("name"),
                "redshift": columns.read_in_range("z_lens", *REDSHIFT_LIMITS),
                "source_redshift": columns.read_in_range("z_source", *REDSHIFT_LIMITS),
            }
        )
        columns.raise_if_any((rows["name"] == "").to_numpy(), "name", "is not a name")
        is_summary = rows["name"].str.lower().isin(("total", "sum", "mean", "average")).to_numpy()
        columns.raise_if_any(is_summary, "name", "is a summary of the lenses; remove the row")
        is_duplicate = rows["name"].duplicated().to_numpy()
        columns.raise_if_any(is_duplicate, "name", "occurs twice, but lenses must be independent")
        is_in_front = (rows["source_redshift"] <= rows["redshift"]).to_numpy()
        columns.raise_if_any(is_in_front, "z_source", "must be greater than z_lens")
        source = source or Source()
        time_delay = _read_distances("time_delay", "d_dt", columns, rows, source)
        lens = _read_distances("lens", "d_lens", columns, rows[["name", "redshift"]], source)
        measured = [
            name for distances in (time_delay, lens) if distances for name in distances.rows["name"]
        ]
        has_no_distance = ~rows["name"].isin(measured).to_numpy()
        columns.raise_if_any(has_no_distance, "name", "has no distance under 'd_dt' or 'd_lens'")
        return cls(time_delay, lens, rows.set_index("name")["source_redshift"].to_dict())

    def to_table(self) -> pd.DataFrame:
        """Return the table from which ``from_table`` rebuilds these lenses."""
        by_column = {"d_dt": self.time_delay, "d_lens": self.lens}
        tables = [
            _tabulate_quantiles(column, distances)
            for column, distances in by_column.items()
            if distances
        ]
        table = pd.concat(tables).groupby("name", sort=False).first().reset_index()
        table = table.rename(columns={"redshift": "z_lens", "source_redshift": "z_source"})
        z_source = table["name"].map(self.source_redshifts)  # includes lenses without a time delay
        return table.assign(z_source=z_source.fillna(table.get("z_source", np.nan)))


def summarise_chain(table: Any) -> pd.DataFrame:
    """Summarise one lens's posterior samples, with any ``weight``, as a ``from_table`` row."""
    chain = Columns("lenses", table).apply_synonyms(CHAIN_SYNONYMS)
    if not ("z_lens" in chain and "z_source" in chain):
        raise InputError(
            f"{chain.source} holds a lens's posterior samples, but not its redshifts. Give them "
            "with --lens-redshifts LENS SOURCE, or redshifts=(lens, source)."
        )
    row: dict[str, Any] = {
        name: chain.read_text(name)[0] for name in ("name", "z_lens", "z_source")
    }
    for name in row:
        chain.raise_if_any(
            chain.read_text(name) != row[name], name, "differs from that of the first sample"
        )
    weighting: dict[str, Any] = {}
    if chain.has_column("weight"):
        weighting = {"weights": chain.read_in_range("weight", 0, np.inf), "method": "inverted_cdf"}
    for column in ("d_dt", "d_lens"):
        if column in chain:
            low, median, high = np.percentile(chain.read_numbers(column), [16, 50, 84], **weighting)
            row |= {
                column: median,
                f"{column}_plus": high - median,
                f"{column}_minus": median - low,
            }
    chain.add_note(f"summarised {len(chain):,} samples")
    return pd.DataFrame([row], index=[f"of {row['name']}'s percentiles"])


def is_chain(table: Any) -> bool:
    """Return whether ``table`` holds posterior samples: many distances without errors."""
    columns = Columns("lenses", table).apply_synonyms(CHAIN_SYNONYMS)
    has_distances = "d_dt" in columns or "d_lens" in columns
    has_errors = "d_dt_plus" in columns or "d_lens_plus" in columns
    return has_distances and not has_errors and len(columns) >= _MIN_CHAIN_SAMPLES


def _tabulate_quantiles(column: str, distances: Distances) -> pd.DataFrame:
    """Return the rows with the median in ``column`` and the offsets to its percentiles."""
    if np.count_nonzero(distances.covariance) > len(distances):
        raise InputError("A table of lenses cannot hold the correlations of these distances.")
    median = 10**distances.mean
    factor = 10 ** (special.ndtri(0.84) * distances.sd)
    columns = {
        column: median,
        f"{column}_plus": median * factor - median,
        f"{column}_minus": median - median / factor,
    }
    return distances.rows.assign(**columns)


def _read_distances(
    kind: str, column: str, columns: Columns, rows: pd.DataFrame, source: Source
) -> Distances | None:
    """Read the lenses that fill ``column`` and its two offsets; return None if none does."""
    plus, minus = f"{column}_plus", f"{column}_minus"
    is_filled = np.any(
        [columns.read_optional_text(name) != "" for name in (column, plus, minus)], axis=0
    )
    if not is_filled.any():
        return None
    filled = columns.select_rows(is_filled)
    median = filled.read_numbers(column)
    above = filled.read_numbers(plus, positive=True)
    below = np.abs(filled.read_numbers(minus))  # "+296 -236" is as common as "296 236"
    is_out_of_range = (median < _DISTANCE_LIMITS_MPC[0]) | (median > _DISTANCE_LIMITS_MPC[1])
    filled.raise_if_any(is_out_of_range, column, "is not a lens's distance in Mpc")
    filled.raise_if_any((below == 0) | (below >= median), minus, f"must lie between 0 and {column}")
    filled.raise_if_any(
        (above > median) & (below > median / 2),
        plus,
        f"looks like a percentile; give its offset from {column}",
    )
    mean, sd = log_normal(median - below, median + above)
    return Distances(kind, rows[is_filled].reset_index(drop=True), mean, np.diag(sd**2), source)
