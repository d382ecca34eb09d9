"""Figures of the network of anchors, methods and routes, and of host distance offsets."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from fastladder.inference.saved_fit import raise_if_saved
from fastladder.ladder.analysis.budget import LINK_STAGES, network_links
from fastladder.ladder.analysis.distance_comparison import DistanceComparison
from fastladder.ladder.model.fit import LadderFit
from fastladder.plots.style import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PAGE_WIDTH,
    RED,
    create_figure,
    escape_mathtext,
    require_drawable,
)
from fastladder.tables.frames import get_source

_COLUMN_TITLES = ("Anchors", "Methods", "", "Routes", "")
_COLUMN_COLOURS = (ORANGE, GREEN, GREY, BLUE, GREY)
_STAGE_COLUMNS = dict(zip(LINK_STAGES, [(0, 1), (1, 2), (2, 3), (3, 3), (3, 4)], strict=True))
_UNIT_WEIGHT_LINE_WIDTH = 16.0  # points, for a weight of 1

Node = tuple[int, str]


def _compute_node_positions(links: pd.DataFrame) -> dict[Node, float]:
    """Return each node's y coordinate, from 0 to 1. A dependent route is just below its parent."""
    nodes: list[Node] = []
    for stage, start, end in links[["stage", "from", "to"]].itertuples(index=False):
        first, second = zip(_STAGE_COLUMNS[stage], (start, end), strict=True)
        if first not in nodes:
            nodes.append(first)
        if second not in nodes:
            nodes.insert(nodes.index(first) + 1 if first[0] == second[0] else len(nodes), second)
    positions: dict[Node, float] = {}
    for column in range(len(_COLUMN_TITLES)):
        column_nodes = [node for node in nodes if node[0] == column]
        positions |= {
            node: 1 - (index + 0.5) / len(column_nodes) for index, node in enumerate(column_nodes)
        }
    return positions


def _draw_link(
    axes: Any,
    start: tuple[int, float],
    end: tuple[int, float],
    weight: float,
    label_position: float,
) -> None:
    t = np.linspace(0, 1, 41)
    x = start[0] + (end[0] - start[0]) * t
    y = start[1] + (end[1] - start[1]) * (3 - 2 * t) * t**2
    colour = BLUE if weight >= 0 else RED
    width = 0.5 + _UNIT_WEIGHT_LINE_WIDTH * min(abs(weight), 1.5)
    axes.plot(x, y, color=colour, linewidth=width, alpha=0.35, solid_capstyle="butt")
    label_index = round(label_position * (len(t) - 1))
    axes.text(
        x[label_index],
        y[label_index],
        f"{100 * weight:z.1f}%",
        ha="center",
        va="center",
        fontsize=7,
    )


def network(fit: LadderFit) -> Figure:
    """Plot anchors, methods and routes, with line widths given by the ``network_links`` weights."""
    raise_if_saved(fit)
    require_drawable(fit, LadderFit)
    links = network_links(fit)
    positions = _compute_node_positions(links)
    max_node_count = np.bincount([column for column, _ in positions]).max()
    figure, axes = create_figure(
        size=(PAGE_WIDTH, max(3.0, 1 + 0.55 * max_node_count)), data=get_source(links)
    )
    for stage, start, end, weight in links.itertuples(index=False):
        endpoints = zip(_STAGE_COLUMNS[stage], (start, end), strict=True)
        first, second = ((column, positions[column, name]) for column, name in endpoints)
        # Links that meet in one node are labelled towards their other ends.
        stage_links = links[links["stage"] == stage]
        degree_difference = (stage_links["from"] == start).sum() - (stage_links["to"] == end).sum()
        _draw_link(axes, first, second, weight, 0.5 + 0.2 * np.sign(degree_difference))
    for (column, name), y in positions.items():
        box = {
            "boxstyle": "round,pad=0.5",
            "facecolor": "white",
            "edgecolor": _COLUMN_COLOURS[column],
        }
        label = (
            f"$H_0$\n{fit.h0.q50:.2f} ± {fit.h0.error:.2f}"
            if column == 4
            else escape_mathtext(name)
        )
        axes.text(column, y, label, ha="center", va="center", fontsize=9, bbox=box)
    for column in {column for column, _ in positions}:
        axes.text(column, 1.03, _COLUMN_TITLES[column], ha="center", color=_COLUMN_COLOURS[column])
    axes.set(xlim=(-0.3, 4.4), ylim=(0, 1.08))
    axes.set_axis_off()
    return figure


def distance_offsets(comparison: DistanceComparison) -> Figure:
    """Plot each host's difference (mag) between two sets of distances, and their mean offset."""
    require_drawable(comparison, DistanceComparison)
    table = comparison.table.sort_values("first")
    figure, axes = create_figure(size=(0.7 * PAGE_WIDTH, 3.6), data=get_source(table))
    band = (comparison.offset - comparison.error, comparison.offset + comparison.error)
    axes.axhspan(*band, color=ORANGE, alpha=0.3, linewidth=0)
    axes.axhline(0, color=GREY, linewidth=0.8)
    positions = np.arange(len(table))
    axes.errorbar(positions, table["difference"], table["difference_sd"], fmt="o", color=BLUE, ms=4)
    axes.set_xticks(positions, map(escape_mathtext, table.index), rotation=90, fontsize=7)
    first, second = map(escape_mathtext, comparison.labels)
    axes.set(xlabel="Hosts, by distance", ylabel=f"{second} \N{MINUS SIGN} {first} (mag)")
    axes.set_title(escape_mathtext(comparison), fontsize=8)
    return figure
