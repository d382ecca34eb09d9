"""Plot functions. Each returns a Matplotlib figure, which ``savefig`` writes to a file."""

# Every name imported here is public.
# ruff: noqa: F401

from fastladder.plots import type2
from fastladder.plots.cosmography import (
    amplitude_comparison,
    bias_tensions,
    biased_distances,
    cosmography_figures,
    distance_comparison,
    distance_ratios,
    distance_redshift,
    hubble_residuals,
    sound_horizons,
)
from fastladder.plots.distance_curve import (
    curve_fidelity,
    distance_curve,
    kernel_comparison,
    lcdm_contours,
)
from fastladder.plots.ladder import (
    fit_figures,
    hubble_diagram,
    period_luminosity,
    selection_terms,
    weight_histogram,
)
from fastladder.plots.network import distance_offsets, network
from fastladder.plots.posterior import corner, whisker
from fastladder.plots.predictive import (
    check_figures,
    null_distribution,
    null_gains,
    predictive_chi2,
    predictive_magnitudes,
    scan,
    selection_amplitude,
)
from fastladder.plots.rungs import host_distances, rungs
