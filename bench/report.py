"""Write the benchmark results as a table and a plot, with the hardware and versions."""

import os
import platform
import sys
from importlib.metadata import version

import llvmlite.binding as llvm
import psutil
from threadpoolctl import threadpool_info

from fastladder_kernels.runtime.simd import CPU_FEATURES
from timing import Measurement, PeerComparison

_PACKAGES = ["fastladder", "numba", "numpy", "scipy"]
_PEER_PACKAGES = ["jax", "numpyro", "emcee", "dynesty", "george", "h0dn", "cobaya"]


def _format_duration(seconds):
    scale, unit = next(((s, u) for s, u in ((1, "s"), (1e-3, "ms")) if seconds >= s), (1e-6, "µs"))
    return f"{_format_number(seconds / scale)} {unit}"


def _format_number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _format_target(target, text, is_met):
    return "" if target is None else text if is_met else f"**{text}: missed**"


def _describe_machine():
    vectors = (
        "AVX-512"
        if "+avx512f" in CPU_FEATURES
        else "AVX2"
        if "+avx2" in CPU_FEATURES
        else "no AVX2"
    )
    kernels = {pool.get("architecture") for pool in threadpool_info()} - {None}
    used = _PACKAGES + [name for name in _PEER_PACKAGES if name in sys.modules]
    versions = ", ".join(f"{name} {version(name)}" for name in used)
    cpu = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    return (
        f"{platform.system()} on {cpu} ({vectors}), {psutil.cpu_count()} cores; BLAS kernels "
        f"{', '.join(sorted(kernels))}. Python {platform.python_version()}, {versions}."
    )


def _format_table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _format_comparison_row(comparison):
    ratio = comparison.peer_seconds / comparison.seconds
    target = _format_target(
        comparison.target, f"{comparison.target or 0:.3g}", ratio >= (comparison.target or 0)
    )
    times = (
        _format_duration(comparison.seconds),
        comparison.peer,
        _format_duration(comparison.peer_seconds),
    )
    return (
        comparison.job,
        comparison.unit,
        *times,
        _format_number(ratio),
        target,
        comparison.speedup_source,
    )


def _format_measurement_row(measurement):
    format_value = (
        _format_duration
        if measurement.unit == "s"
        else lambda value: f"{_format_number(value)} {measurement.unit}"
    )
    limit = _format_target(
        measurement.limit,
        format_value(measurement.limit or 0),
        measurement.value <= (measurement.limit or 0),
    )
    return measurement.job, format_value(measurement.value), limit


def _plot_speedups(comparisons, path):
    from fastladder.plots.style import BLUE, GREEN, GREY, ORANGE, create_figure, escape_mathtext

    figure, axes = create_figure(size=(11, 1.3 + 0.22 * len(comparisons)))
    for source, colour in {
        "compilation": BLUE,
        "algebra": ORANGE,
        "both": GREEN,
        "threads": GREY,
    }.items():
        ratios = {
            k: comparison.peer_seconds / comparison.seconds
            for k, comparison in enumerate(comparisons)
            if comparison.speedup_source == source
        }
        lengths = [ratio - 1 for ratio in ratios.values()]
        axes.barh(list(ratios), lengths, left=1, color=colour, label=f"speed-up from {source}")
    axes.plot(
        [comparison.target for comparison in comparisons],
        range(len(comparisons)),
        "k|",
        label="target",
    )
    axes.set_yticks(
        range(len(comparisons)),
        [escape_mathtext(f"{comparison.job}: {comparison.peer}") for comparison in comparisons],
    )
    axes.set(xscale="log", xlabel="Peer's time / fastladder's time", ylim=(len(comparisons), -1))
    figure.legend(loc="outside upper right", ncols=5, frameon=False)
    figure.suptitle(_describe_machine(), x=0.01, y=0.01, ha="left", va="bottom", fontsize=5)
    figure.savefig(path)


def write_report(results, directory):
    """Write report.md and report.png into ``directory``, and return the text of report.md."""
    comparisons = [result for result in results if isinstance(result, PeerComparison)]
    measurements = [result for result in results if isinstance(result, Measurement)]
    header = ["Job", "Per", "fastladder", "Peer", "Peer's time", "Ratio", "Target", "Speed-up from"]
    tables = [
        _format_table(header, map(_format_comparison_row, comparisons)),
        _format_table(["Job", "Measured", "Limit"], map(_format_measurement_row, measurements)),
    ]
    text = "\n\n".join([_describe_machine(), *tables]) + "\n"
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "report.md").write_text(text, encoding="utf-8")
    if comparisons:
        _plot_speedups(comparisons, directory / "report.png")
    return text
