"""The Hubble constant from the distance ladder, on fast Numba kernels.

>>> import fastladder as fl
>>> fit = fl.Model(fl.load("example"), robust=True).fit()
"""

# Every import is lazy, so that the command line's help does not import NumPy or Numba.
lazy from fastladder import cosmography as cosmography
lazy from fastladder import plots as plots
lazy from fastladder import samplers as samplers
lazy from fastladder import studies as studies
lazy from fastladder import type2 as type2
lazy from fastladder.datasets.ladder_files import export_ladder
lazy from fastladder.datasets.loading import (
    export,
    load,
    load_bao,
    load_lenses,
    load_supernovae,
    load_type2,
)
lazy from fastladder.datasets.public.h0dn import h0dn_distances
lazy from fastladder.datasets.public.type2 import load_passband
lazy from fastladder.datasets.saved_fits import load_fit
lazy from fastladder.datasets.settings import read_variants
lazy from fastladder.datasets.simulated import simulate_cosmography, simulate_ladder
lazy from fastladder.datasets.simulated_hosts import simulate_hosts
lazy from fastladder.datasets.spectra import read_spectrum
lazy from fastladder.datasets.type2_files import export_type2_folder, load_type2_folder
lazy from fastladder.errors import (
    ConvergenceError,
    DataUnavailableError,
    FastladderError,
    InputError,
    WriteError,
)
lazy from fastladder.execution.runner import Execution
lazy from fastladder.inference.base_fit import systematic_error
lazy from fastladder.inference.closed_form import Estimate
lazy from fastladder.inference.comparison import compare
lazy from fastladder.inference.fit import Fit
lazy from fastladder.inference.posterior import Posterior
lazy from fastladder.inference.saved_fit import SavedFit
lazy from fastladder.inference.user_terms import Term, TermsPosterior
lazy from fastladder.inference.variants import standard_variants, variants
lazy from fastladder.ladder.analysis.budget import error_budget, network_links, normalised_weights
lazy from fastladder.ladder.analysis.distance_comparison import (
    DistanceComparison,
    compare_distances,
)
lazy from fastladder.ladder.analysis.forecast import forecast
lazy from fastladder.ladder.analysis.influence import influence, leave_one_out
lazy from fastladder.ladder.analysis.subsets import calibrator_subsets
lazy from fastladder.ladder.analysis.variants import compare_noise
lazy from fastladder.ladder.components.base import Component, Contribution, Stage
lazy from fastladder.ladder.components.milky_way import fit_milky_way, with_milky_way
lazy from fastladder.ladder.components.truncation import TruncatedBivariate
lazy from fastladder.ladder.components.user import Shift
lazy from fastladder.ladder.data.hubble_flow import HubbleFlow
lazy from fastladder.ladder.data.ladder import Ladder
lazy from fastladder.ladder.data.routes import Cluster, DirectDistances, Indicator
lazy from fastladder.ladder.data.schema import Parameter, Role
lazy from fastladder.ladder.model.fit import LadderFit
lazy from fastladder.ladder.model.mocks import Injection, Mocks
lazy from fastladder.ladder.model.model import Model
lazy from fastladder.ladder.model.single_galaxy import single_galaxy
lazy from fastladder.ladder.predictive.checks import PredictiveChecks, predictive_checks
lazy from fastladder.ladder.predictive.null import NullTest, null_test, selection_shift
lazy from fastladder.ladder.predictive.recovery import Recovery, recovery_test
lazy from fastladder.ladder.predictive.run import MockRun, load_mocks, mock_statistics
lazy from fastladder.ladder.predictive.scan import Scan, scan
lazy from fastladder.linalg.structure import factor_covariance
lazy from fastladder.options.ladder import Options
lazy from fastladder.options.limits import (
    FlowLimit,
    MagnitudeLimit,
    RedshiftLimit,
    Unlimited,
    Velocities,
)
lazy from fastladder.options.loading import Cuts
lazy from fastladder.options.priors import Normal, Range
lazy from fastladder.tables.latex import latex_table
lazy from fastladder.tables.specification import load_table as read_table
lazy from fastladder.version import __version__ as __version__

__all__ = [
    "Cluster",
    "Component",
    "Contribution",
    "ConvergenceError",
    "Cuts",
    "DataUnavailableError",
    "DirectDistances",
    "DistanceComparison",
    "Estimate",
    "Execution",
    "FastladderError",
    "Fit",
    "FlowLimit",
    "HubbleFlow",
    "Indicator",
    "Injection",
    "InputError",
    "Ladder",
    "LadderFit",
    "MagnitudeLimit",
    "MockRun",
    "Mocks",
    "Model",
    "Normal",
    "NullTest",
    "Options",
    "Parameter",
    "Posterior",
    "PredictiveChecks",
    "Range",
    "Recovery",
    "RedshiftLimit",
    "Role",
    "SavedFit",
    "Scan",
    "Shift",
    "Stage",
    "Term",
    "TermsPosterior",
    "TruncatedBivariate",
    "Unlimited",
    "Velocities",
    "WriteError",
    "calibrator_subsets",
    "compare",
    "compare_distances",
    "compare_noise",
    "error_budget",
    "export",
    "export_ladder",
    "export_type2_folder",
    "factor_covariance",
    "fit_milky_way",
    "forecast",
    "h0dn_distances",
    "influence",
    "latex_table",
    "leave_one_out",
    "load",
    "load_bao",
    "load_fit",
    "load_lenses",
    "load_mocks",
    "load_passband",
    "load_supernovae",
    "load_type2",
    "load_type2_folder",
    "mock_statistics",
    "network_links",
    "normalised_weights",
    "null_test",
    "predictive_checks",
    "read_spectrum",
    "read_table",
    "read_variants",
    "recovery_test",
    "scan",
    "selection_shift",
    "simulate_cosmography",
    "simulate_hosts",
    "simulate_ladder",
    "single_galaxy",
    "standard_variants",
    "systematic_error",
    "variants",
    "with_milky_way",
]
