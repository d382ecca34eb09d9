"""The style that all figures share. Figures are created without pyplot, so need no display."""

import base64
import io
from collections.abc import Mapping
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from fastladder.errors import InputError
from fastladder.provenance import Source

# The Okabe-Ito palette, which is distinguishable with colour blindness.
BLUE = "#0072B2"
ORANGE = "#E69F00"
GREEN = "#009E73"
RED = "#D55E00"
GREY = "#777777"
COLUMN_WIDTH = 4.6  # inches
PAGE_WIDTH = 9.0
H0_LABEL = r"$H_0$ (km s$^{-1}$ Mpc$^{-1}$)"
POINT_STYLE: dict[str, Any] = {"fmt": "o", "color": BLUE, "ms": 3.5, "elinewidth": 0.7}
GUIDE_LINE_STYLE: dict[str, Any] = {"color": GREY, "linewidth": 0.8, "zorder": 0}


class NotebookFigure(Figure):
    """A figure that a notebook renders even if pyplot has not been used."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=110)
        return image.getvalue()


class FigureSet(dict[str, Any]):
    """Figures by name, all of which a notebook renders."""

    def _repr_html_(self) -> str:
        images = (base64.b64encode(figure._repr_png_()).decode() for figure in self.values())
        return "".join(f'<p><img src="data:image/png;base64,{image}"></p>' for image in images)


class MissingPlotDataError(InputError):
    """The fit has none of the rows or parameters that a figure shows."""

    def __init__(self, requirement: str) -> None:
        super().__init__(f"This figure needs {requirement}, and the fit has none.")


def require_nonempty(rows: pd.DataFrame, requirement: str) -> pd.DataFrame:
    """Return ``rows``, or raise ``MissingPlotDataError(requirement)`` if it is empty."""
    if rows.empty:
        raise MissingPlotDataError(requirement)
    return rows


def escape_mathtext(text: object) -> str:
    """Return ``text`` with dollar signs escaped, which Matplotlib would parse as mathtext."""
    return str(text).replace("$", r"\$")


def require_drawable(result: object, expected_type: type) -> None:
    """Raise ``InputError`` unless ``result`` is an instance of ``expected_type``."""
    if not isinstance(result, expected_type):
        expected_name = expected_type.__name__.removeprefix("Base")  # the public subclass
        raise InputError(f"This figure draws a {expected_name}, not a {type(result).__name__}.")


def _get_source_labels(source: Source) -> list[str]:
    labels = []
    if source.simulated:
        labels.append("Simulated data")
    if source.blinded:
        labels.append("Blinded")
    if source.caution:
        labels.append(escape_mathtext(source.caution.partition(". ")[0]))
    return labels


def create_figure(
    row_count: int = 1,
    column_count: int = 1,
    *,
    size: tuple[float, float] = (COLUMN_WIDTH, 3.6),
    data: Source | Mapping[str, Any] | None = None,
    **subplot_options: Any,
) -> tuple[Figure, Any]:
    """Return a figure of ``size`` inches and its axes, as from ``subplots(**subplot_options)``.

    ``data`` is the data's ``Source``, or its entry in a provenance record. The figure is labelled
    if that source is simulated or blinded, or has a warning.
    """
    figure = NotebookFigure(figsize=size, dpi=150, layout="constrained")
    axes = figure.subplots(row_count, column_count, **subplot_options)
    for panel in figure.axes:
        panel.tick_params(which="both", direction="in", top=True, right=True, labelsize=9)
    source = data if isinstance(data, Source) else Source.from_dict(data or {})
    if labels := _get_source_labels(source):
        figure.suptitle("; ".join(labels), x=0.99, ha="right", color=GREY, fontsize=7)
    return figure, axes
