"""The option changes and the cuts that define the standard variants of a Type II-P model."""

from collections.abc import Iterator

from fastladder.inference.posterior import Changes
from fastladder.type2.likelihood import Likelihood
from fastladder.type2.parameters import CLASSICAL, Role

MIN_CALIBRATOR_VELOCITY = 4500.0  # km/s


def iterate_option_changes(likelihood: Likelihood) -> Iterator[tuple[str, Changes]]:
    """Yield the name and the options of each standard variant that alters ``likelihood``."""
    sample, options = likelihood.sample, likelihood.options
    if "colour" in options.terms:
        yield "no colour", {"terms": [term for term in options.terms if term != "colour"]}
    if len(options.terms) > len(CLASSICAL):
        yield "classical", {"terms": CLASSICAL}
    if options.selection:
        yield "no selection", {"selection": False}
    if options.hierarchical:
        non_hierarchical = {"hierarchical": False, "selection": None, "outliers": False}
        yield "non-hierarchical", non_hierarchical
        if sample.measures_h0 and options.own_scatter:
            yield "non-hierarchical, one scatter", non_hierarchical | {"scatter": "shared"}
        if not options.outliers:
            yield "outlier mixture", {"outliers": True}
    groups = set(sample["group"][sample.calibrator])
    if options.scatter == "auto" and groups - set(options.own_scatter):
        yield "separate scatters", {"scatter": "separate"}
    if options.terms and sample.measures_h0 and not options.split:
        yield "split populations", {"split": True}
    if likelihood.get_parameter_names(Role.HOST_OFFSET):
        yield "independent hosts", {"share_hosts": False}


def iterate_cuts(likelihood: Likelihood, without: list[str]) -> Iterator[tuple[str, Changes]]:
    """Yield the name and the ``Sample.select`` arguments of each standard cut.

    ``without`` names the supernovae to exclude, one at a time.
    """
    sample, terms = likelihood.sample, likelihood.options.terms
    for name in without:
        yield f"without {name}", {"drop": name}
    if not sample.measures_h0:
        return
    for method in sample.methods:
        yield f"{method} calibrators", {"calibrators": method}
    for term in ("velocity", "ae"):
        if term in terms:
            yield f"common {term} range", {"common_range": term}
    if "velocity" in terms:
        yield "no slow calibrators", {"min_calibrator_velocity": MIN_CALIBRATOR_VELOCITY}
