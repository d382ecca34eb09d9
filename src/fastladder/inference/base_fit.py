"""``BaseFit``: the operations on a fit that need only its tables and its run record."""

import hashlib
import json
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from fastladder.errors import FastladderError, InputError, format_names
from fastladder.files import compute_json_sha256
from fastladder.formatting import format_record_lines, render_html_card
from fastladder.inference.closed_form import Estimate
from fastladder.output_directory import raise_if_exists, require_writable
from fastladder.provenance import Source, require_same_blinding
from fastladder.tables.results import RECORD_FILENAME, to_json, write_result
from fastladder.units import H0_UNIT, strip_unit

type TableBuilders = dict[str, Callable[[], pd.DataFrame]]

FORMAT_VERSION = 3  # of the directory that ``save_fit`` writes
_MAX_DISPLAYED_ROWS = 40  # in a notebook


class BaseFit(ABC):
    """The common base of ``Fit``, which has a model, and ``SavedFit``, which has only tables.

    Code that reads only these members, such as a figure, accepts both.

    Attributes
    ----------
    family
        The key under which a saved fit is stored, and by which ``load_fit`` selects its class.
    seed
        The seed of the draws.
    departures
        The parameters in which an external sampler's draws do not follow the model's density.
    """

    family: ClassVar[str] = "other"
    seed: int
    departures: Sequence[str] = ()

    @abstractmethod
    def summary(self) -> pd.DataFrame:
        """Return a row per parameter, and for H0.

        The columns are mean, sd, q16, q50, q84 and, if the fit is sampled, ess and r_hat.
        """

    @abstractmethod
    def estimate(self, name: str) -> Estimate:
        """Return the row of the summary for the parameter ``name``."""

    @abstractmethod
    def modes(self) -> pd.DataFrame:
        """Return a row per separated mode, the highest first.

        The columns are its ``share`` of the draws and its parameters. A unimodal posterior has
        one row. A parameter named "share" or "mode" gets a trailing underscore here.
        """

    @abstractmethod
    def residuals(self) -> pd.DataFrame:
        """Return a row per measurement, with its ``residual`` at the mode."""

    @abstractmethod
    def statistics(self) -> dict[str, Any]:
        """Return the method, the convergence diagnostics and the goodness of fit as JSON values."""

    @property
    @abstractmethod
    def draws(self) -> pd.DataFrame:
        """Equally weighted draws of the parameters and H0, with the chains concatenated."""

    @property
    @abstractmethod
    def mode(self) -> pd.Series:
        """The parameters, and H0, where the density of theta is highest."""

    @property
    @abstractmethod
    def chi2(self) -> float:
        """The model's chi-square at the mode."""

    @property
    @abstractmethod
    def provenance(self) -> dict[str, Any]:
        """The record needed to repeat this fit: version, seed, options and hashes of the data."""

    @property
    @abstractmethod
    def sampled(self) -> bool:
        """Whether the posterior was sampled, as opposed to solved in closed form."""

    @property
    @abstractmethod
    def divergences(self) -> int:
        """The number of divergent NUTS trajectories after the warm-up."""

    @property
    @abstractmethod
    def shaped_by_bounds(self) -> list[str]:
        """The parameters whose draws reach the bounds of their prior.

        Their mean and sd depend on those bounds; their quantiles do so much less.
        """

    @property
    def misfit(self) -> str:
        """A warning if a Gaussian ladder's chi2 far exceeds its degrees of freedom; else ""."""
        return ""

    @property
    def h0(self) -> Estimate:
        """The Hubble constant, in km/s/Mpc."""
        return self.estimate("H0")

    def tension(self, h0: float, error: float, systematic: float = 0.0) -> float:
        """Return the mean H0 minus ``h0``, in units of the combined error.

        The fit's sd, ``error`` and ``systematic``, all in km/s/Mpc, are added in quadrature. A
        blinded fit has no tension.
        """
        if Source.from_dict(self.provenance.get("data") or {}).blinded:
            raise InputError(
                f"The fit is blinded, so its tension with H0 = {h0} would measure the secret "
                "offset. Load the data without `blind` once the analysis is final."
            )
        h0, error, systematic = (
            strip_unit("h0 or its error", value, H0_UNIT) for value in (h0, error, systematic)
        )
        return (self.h0.mean - h0) / math.hypot(self.h0.sd, error, systematic)

    def get_main_names(self) -> list[str]:
        """Return the rows of the summary that are displayed by default."""
        return list(self.summary().index)

    def notes(self) -> list[str]:
        """Return lines of text on the data, the robust rows, any warnings and the method."""
        statistics = self.statistics()
        lines = format_record_lines(statistics | self.provenance)
        if self.sampled:
            lines.append(
                "Sampled by {method}: {draws:,} draws, {divergences} divergences, effective draws "
                "at least {min_ess:,.0f}, R-hat at most {max_r_hat:.3f}".format(**statistics)
            )
        else:
            lines.append("Solved in closed form")
        if names := statistics.get("shaped_by_bounds"):
            lines.append(f"The prior's bounds shape {format_names(names)}")
        if "departures" in statistics:
            lines.append(format_mismatch_note(statistics["departures"]))
        if "modes" in statistics:
            modes = format_names(map(_format_mode, statistics["modes"]), 4)
            lines.append(f"The posterior has separate modes, and the summary spans them: {modes}")
        return lines

    def to_dict(self) -> dict[str, Any]:
        """Return the summary, the statistics and the provenance as JSON values."""
        parameters = self.summary().to_dict("index")
        headline = {"H0": parameters.pop("H0")} if "H0" in parameters else {}
        return {
            **headline,
            **self.statistics(),
            "parameters": parameters,
            "provenance": self.provenance,
        }

    def get_table_builders(self) -> TableBuilders:
        """Return a function for each table that ``save`` writes, by the stem of its file.

        A family with further tables extends this mapping. A table's index is saved if it has a
        name.
        """
        return {
            "summary": lambda: self.summary().rename_axis("parameter"),
            "draws": lambda: self.draws,
            "mode": lambda: self.mode.rename_axis("parameter").to_frame("mode"),
            "modes": self.modes,
            "residuals": self.residuals,
        }

    def collect_tables(self) -> tuple[dict[str, pd.DataFrame], dict[str, str]]:
        """Return the tables to save and, for each that is unavailable, the error message."""
        tables, omitted = {}, {}
        for name, build_table in self.get_table_builders().items():
            try:
                tables[name] = build_table()
            except FastladderError as error:
                omitted[name] = str(error)
        return tables, omitted

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the tables as CSV and the record as JSON into the directory ``folder``.

        No file is replaced. Return the directory, which ``load_fit`` opens.
        """
        return save_fit(self, folder)

    def _format_headline(self) -> str:
        summary = self.summary()
        parts = [f"{len(summary.index.difference(['H0']))} parameters"]
        if "H0" in summary.index:
            parts.insert(0, f"H0 = {self.h0.format_headline()}")
        parts.append("sampled" if self.sampled else "closed form")
        return ". ".join(filter(None, [", ".join(parts), self.misfit]))

    def __repr__(self) -> str:
        return f"<Fit: {self._format_headline()}>"

    def _repr_html_(self) -> str:
        summary = self.summary()
        displayed = summary.loc[self.get_main_names()]
        rows = [Estimate(*row).rounded() for row in displayed[list(Estimate._fields)].to_numpy()]
        table = pd.DataFrame(rows, displayed.index)
        if self.sampled:
            table["ess"] = displayed["ess"].map("{:.0f}".format)
            table["r_hat"] = displayed["r_hat"].map("{:.3f}".format)
        notes = self.notes()
        if len(displayed) < len(summary):
            notes.insert(0, f"summary() has {len(summary) - len(displayed)} more parameters")
        return render_html_card(
            self._format_headline(), table.to_html(max_rows=_MAX_DISPLAYED_ROWS), notes
        )


def format_mismatch_note(names: Sequence[str]) -> str:
    """Return the warning for draws that do not follow the model's density in ``names``."""
    return (
        f"The draws do not follow this model's density, in {format_names(names, 3)}: they are of "
        "another model, or have not converged. The mode, chi2 and residuals are at their mean. "
        "To include a density of your own, pass it to the model as a Term or a Shift"
    )


def _format_mode(mode: dict[str, float]) -> str:
    location = (f"{name} = {value:.4g}" for name, value in mode.items() if name != "share")
    return f"{mode['share']:.1%} about {' and '.join(location)}"


def save_fit(
    fit: BaseFit,
    output_directory: str | os.PathLike[str],
    extra_files: Mapping[str, Any] = frozendict(),
) -> Path:
    """Write ``fit`` as ``BaseFit.save`` does, with further tables and figures by file name."""
    output_directory = Path(output_directory)
    require_writable(output_directory)
    raise_if_exists(output_directory / RECORD_FILENAME)
    tables, omitted = fit.collect_tables()
    files = {f"{name}.csv": table for name, table in tables.items()} | dict(extra_files)
    layouts = {
        Path(name).stem: _describe_table_layout(content)
        for name, content in files.items()
        if name.endswith(".csv")
    }
    record = fit.to_dict()
    with suppress(FastladderError):
        record.setdefault("chi2", fit.chi2)
    manifest = {
        "format": FORMAT_VERSION,
        "family": fit.family,
        "tables": layouts,
        "omitted": omitted,
    }

    def build_record(staging_directory: Path) -> dict[str, Any]:
        for name, layout in layouts.items():
            content = (staging_directory / f"{name}.csv").read_bytes()
            layout["sha256"] = compute_table_checksum(content)
        stored_record = json.loads(to_json(record | {"folder": manifest}))
        stored_record["folder"]["sha256"] = compute_record_checksum(stored_record)
        return dict(stored_record)

    write_result(output_directory, build_record, files)
    return output_directory


def compute_table_checksum(content: bytes) -> str:
    """Return the SHA-256 of a CSV file's ``content``. Git may convert its line ends to CRLF."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()


def compute_record_checksum(record: Mapping[str, Any]) -> str:
    """Return the SHA-256 of a saved fit's ``record``, without the entry that stores the result."""
    manifest = {key: value for key, value in record["folder"].items() if key != "sha256"}
    return compute_json_sha256({**record, "folder": manifest})


def _describe_table_layout(table: pd.DataFrame) -> dict[str, Any]:
    """Return what CSV does not store: the index, the text columns, and those with null cells."""
    columns = table.reset_index() if table.index.name else table
    text_names = [
        name for name, cells in columns.items() if pd.api.types.infer_dtype(cells) == "string"
    ]
    nullable_names = [name for name in text_names if columns[name].isna().any()]
    return {
        "rows": len(table),
        "index": table.index.name,
        "text": text_names,
        "gaps": nullable_names,
    }


def systematic_error(fits: Iterable[BaseFit]) -> float:
    """Return the population standard deviation of the mean H0 over ``fits``, in km/s/Mpc."""
    fits = list(fits)
    require_same_blinding({f"fits[{index}]": fit.provenance for index, fit in enumerate(fits)})
    means = [fit.h0.mean for fit in fits]
    if len(means) < 2:
        raise InputError(f"systematic_error needs at least two fits; got {len(means)}.")
    return float(np.std(means))
