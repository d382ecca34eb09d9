"""Figures of the posterior of a fit, for every model family."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy import ndimage

from fastladder.errors import InputError, require_choice
from fastladder.formatting import format_host_label
from fastladder.inference.base_fit import BaseFit
from fastladder.ladder.data.schema import Role
from fastladder.ladder.model.base_fit import BaseLadderFit
from fastladder.plots.style import (
    BLUE,
    COLUMN_WIDTH,
    H0_LABEL,
    create_figure,
    escape_mathtext,
    require_drawable,
)
from fastladder.provenance import Source, require_same_blinding
from fastladder.tables.frames import get_source
from fastladder.type2.base_fit import BaseCandleFit
from fastladder.type2.parameters import COEFFICIENT_ROLES
from fastladder.type2.parameters import Role as CandleRole

_EXCLUDED_ROLES = (Role.H0, Role.ZERO_POINT, Role.SERIES_ZERO_POINT, Role.SCATTER)
_MAX_DEFAULT_PARAMETERS = 10
_SYMBOLS = {"H0": "$H_0$", "s_mean": r"$\bar s$", "tau": r"$\tau$", "Omega_m": r"$\Omega_m$"}
_SYMBOLS |= {"q0": "$q_0$", "w0": "$w_0$", "wa": "$w_a$"}
_SYMBOLS |= {name: f"${name}$" for name in ("M_W", "b_W", "Z_W", "R_W", "M_B", "s")}
_SYMBOLS |= {name: rf"$\{name}$" for name in ("alpha", "beta", "gamma")}
_SYMBOLS |= {"M": "$M$", "log10_scatter": r"$\log_{10}\sigma$"}
_SYMBOLS |= {"log10_scatter_calibrators": r"$\log_{10}\sigma_\mathrm{cal}$"}
_CANDLE_ROLES = (
    CandleRole.ABSOLUTE_MAGNITUDE,
    CandleRole.INTERCEPT,
    *COEFFICIENT_ROLES,
    CandleRole.SCATTER,
)
_BIN_COUNT = 48


def _select_default_parameters(fit: BaseFit) -> list[str]:
    """Return H0 with a ladder's shared parameters or a candle's relation, else the first five."""
    names = ["H0"] if "H0" in fit.draws else []
    if isinstance(fit, BaseLadderFit):
        roles = fit.parameters()["role"].filter(fit.get_main_names())
        displayed = roles[~roles.isin([role.value for role in _EXCLUDED_ROLES])]
        names += list(displayed.index[: _MAX_DEFAULT_PARAMETERS - 1])
    if isinstance(fit, BaseCandleFit):
        return [*names, *fit.get_parameter_names(*_CANDLE_ROLES)][:_MAX_DEFAULT_PARAMETERS]
    others = [name for name in fit.draws if name != CandleRole.H0.value]  # a duplicate of H0
    return names if len(names) > 2 else list(dict.fromkeys([*names, *others]))[:5]


def _get_axis_labels(fit: BaseFit) -> dict[str, str]:
    labels = {name: _SYMBOLS.get(name, escape_mathtext(name)) for name in fit.draws}
    if isinstance(fit, BaseLadderFit):
        table = fit.parameters()
        for name, host in table["host"][table["role"] == Role.DISTANCE.value].items():
            labels[name] = rf"$\mu$ ({escape_mathtext(format_host_label(host))})"
    return labels


def corner(fit: BaseFit, names: str | Sequence[str] | None = None) -> Figure:
    """Plot the marginal densities of ``names``, and the 68% and 95% regions of each pair.

    The default is H0 and, for a ladder, the parameters that its hosts share, including user-defined
    ones. For Type II-P supernovae it is H0, M, the coefficients and the scatters.
    """
    require_drawable(fit, BaseFit)
    draws = fit.draws
    if names is None:
        names = _select_default_parameters(fit)
    elif isinstance(names, str):
        names = [names]
    for name in names:
        require_choice("parameter", name, list(draws))
    labels = _get_axis_labels(fit)
    side_length = 1.0 + 1.35 * len(names)
    data = fit.provenance.get("data")
    figure, axes = create_figure(
        len(names),
        len(names),
        size=(side_length, side_length),
        data=data,
        squeeze=False,
        sharex="col",
    )
    limits = {name: tuple(np.quantile(draws[name], [5e-4, 1 - 5e-4])) for name in names}
    for (i, j), panel in np.ndenumerate(axes):
        x_name, y_name = names[j], names[i]
        if i == j:
            panel.hist(
                draws[y_name],
                _BIN_COUNT,
                range=limits[y_name],
                histtype="stepfilled",
                color=BLUE,
                alpha=0.6,
            )
            panel.set_title(fit.estimate(y_name).format_headline(), fontsize=9)
            panel.set_yticks([])
        elif j < i:
            counts = np.histogram2d(
                draws[y_name], draws[x_name], _BIN_COUNT, [limits[y_name], limits[x_name]]
            )[0]
            density = ndimage.gaussian_filter(counts, 1.3)
            # A sparse histogram can give equal levels, so they are offset below.
            levels = np.quantile(density, [0.05, 0.32, 1], weights=density, method="inverted_cdf")
            extent = (*limits[x_name], *limits[y_name])
            colours = [(BLUE, 0.3), (BLUE, 0.75)]
            panel.contourf(
                density, levels + 1e-9 * np.arange(3), origin="lower", extent=extent, colors=colours
            )
            panel.yaxis.set_major_locator(MaxNLocator(3))
            panel.set_ylabel(labels[y_name])
        panel.set(visible=j <= i, xlabel=labels[x_name], xlim=limits[x_name])
        panel.xaxis.set_major_locator(MaxNLocator(3))
        panel.label_outer()
    return figure


def whisker(results: Mapping[str, BaseFit] | pd.DataFrame) -> Figure:
    """Plot the median and 68% interval of H0 for several fits, with the first as a band.

    ``results`` maps labels to fits, or is a table of ``q16``, ``q50`` and ``q84`` by label.
    """
    if isinstance(results, pd.DataFrame):
        table = results
        source = get_source(results)
    elif not (isinstance(results, Mapping) and results):
        raise InputError('whisker takes a table, or fits by label, such as {"base": fit}.')
    else:
        for fit in results.values():
            require_drawable(fit, BaseFit)
        require_same_blinding({label: fit.provenance for label, fit in results.items()})
        table = pd.DataFrame([fit.h0 for fit in results.values()], index=list(results))
        source = Source.from_dict(next(iter(results.values())).provenance.get("data") or {})
    figure, axes = create_figure(size=(COLUMN_WIDTH + 1.5, 1.1 + 0.24 * len(table)), data=source)
    low, median, high = table[["q16", "q50", "q84"]].to_numpy(float).T
    axes.axvspan(low[0], high[0], color=BLUE, alpha=0.15, linewidth=0)
    axes.errorbar(
        median, range(len(table)), xerr=[median - low, high - median], fmt="o", color=BLUE, ms=4
    )
    axes.set_yticks(range(len(table)), map(escape_mathtext, table.index))
    axes.set(xlabel=H0_LABEL, ylim=(len(table) - 0.4, -0.6))
    return figure
