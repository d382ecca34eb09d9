"""Type II-P supernovae: the published values that public data can check."""

import math
from collections.abc import Iterator
from decimal import Decimal

import numpy as np
from scipy import optimize

from fastladder.datasets.loading import load_type2
from fastladder.datasets.public.type2 import (
    load_mean_hbeta_velocities,
    load_passband,
    load_sn1999em_spectrum,
)
from fastladder.execution.threads import ProgressCallback
from fastladder.studies.comparison import (
    Comparison,
    SampledValue,
    compare_value,
    estimate_statistic,
    load_published,
)
from fastladder.type2 import CandleFit, Model, Spectrum, fit_line
from fastladder.type2.bootstrap import enumerate_multisets

_UNRELEASED_NOTE = "The paper's own 18 + 12 supernovae are not public, so this is unchecked."
_OTHER_CALIBRATORS_NOTE = (
    "A check of consistency only: the public calibrators (8, without SN 2023ixf) and their "
    "distances are not de Jaeger's 13. Supernovae in one host count as independent."
)
_CEPHEID_COUNT_NOTE = "Only 3 public calibrators have Cepheid distances, against de Jaeger's 7."
_ROW_COUNT_NOTE = "The table that is read is theirs, so its length is an input."
_SCATTER_NOTE = (
    "Intrinsic scatter, refitted. The public errors already include the published 0.28, which is "
    "taken out of them first, so this tests only their chi-square. Taking out 0.27 to 0.30 gives "
    "0.25 to 0.29. The total scatter is 0.37."
)
_PUBLISHED_SCATTER = Decimal("0.28")
_SPECTRUM_SELECTION_NOTE = (
    "These two spectra were chosen for their absolute flux, by this same comparison."
)
_LEONARD_NOTE = "Against Leonard et al. (2002). The tolerance excludes measurement errors."
_MEAN_VELOCITY = Decimal("7.1e3")  # km/s, published as "about 7100"
_LINE_DRAW_COUNT = 10_000


def _estimate_intrinsic_scatter(fit: CandleFit) -> float:
    """Return the flow's maximum-likelihood scatter (mag), after removing the published one."""
    flow = fit.residuals().query("not calibrator")
    measurement_variance = flow["error"] ** 2 - float(_PUBLISHED_SCATTER) ** 2

    def compute_deviance(scatter: float) -> float:
        variance = measurement_variance + scatter**2
        mean = np.average(flow["residual"], weights=1 / variance)
        return float(((flow["residual"] - mean) ** 2 / variance + np.log(variance)).sum())

    return float(optimize.minimize_scalar(compute_deviance, bounds=(0.0, 1.0)).x)


def _compare_de_jaeger() -> Iterator[Comparison]:
    sample = load_type2("dejaeger")
    fits = {
        kind: Model(sample.select(calibrators=kind), share_hosts=False).fit()
        for kind in (True, "trgb")
    }
    flow = fits[True].quality()["hubble_flow"]
    yield compare_value("de-jaeger.hubble_flow", 89, flow["count"], _ROW_COUNT_NOTE, circular=True)
    for name, published, kind in (("H0", "75.4", True), ("trgb.H0", "73.1", "trgb")):
        median = estimate_statistic(np.median, fits[kind].draws["H0"])
        yield compare_value(
            f"de-jaeger.{name}",
            Decimal(published),
            median,
            _OTHER_CALIBRATORS_NOTE,
            same_setup=False,
        )
    yield compare_value("de-jaeger.cepheid.H0", Decimal("77.6"), None, _CEPHEID_COUNT_NOTE)
    scatter = _estimate_intrinsic_scatter(fits[True])
    yield compare_value(
        "de-jaeger.intrinsic_scatter", _PUBLISHED_SCATTER, scatter, _SCATTER_NOTE, circular=True
    )


def _compare_sn1999em(seed: int) -> Iterator[Comparison]:
    leonard = load_published("type2")["sn1999em"]
    for line, velocities in leonard["velocities"].items():
        for label, published in velocities.items():
            velocity = fit_line(
                load_sn1999em_spectrum(label),
                line,
                mask_host=False,
                draws=_LINE_DRAW_COUNT,
                seed=seed,
            ).velocity
            # The standard error of the median of independent, nearly normal draws.
            error = (velocity.q84 - velocity.q16) / 2 * math.sqrt(math.pi / 2 / _LINE_DRAW_COUNT)
            median = SampledValue(velocity.q50, error)
            yield compare_value(f"sn1999em.{label}.{line}", published, median, _LEONARD_NOTE)
    for band, magnitudes in leonard["magnitudes"].items():
        for label, published in magnitudes.items():
            rest_spectrum = load_sn1999em_spectrum(label)
            wavelength = rest_spectrum.wavelength * (1 + float(leonard["redshift"]))
            magnitude, _ = load_passband(band).magnitude(Spectrum(wavelength, rest_spectrum.flux))
            yield compare_value(
                f"sn1999em.{label}.{band}",
                published,
                magnitude,
                _SPECTRUM_SELECTION_NOTE,
                circular=True,
            )


def reproduce(
    seed: int = 0, threads: int | None = None, progress: ProgressCallback | None = None
) -> list[Comparison]:
    """Return the comparisons that public data allow, then the paper's own sample as "no-data"."""
    mean = load_mean_hbeta_velocities()
    unreleased = load_published("type2")["unreleased"].items()
    return [
        *_compare_de_jaeger(),
        *_compare_sn1999em(seed),
        compare_value(
            "mean-velocity.day-30", _MEAN_VELOCITY, float(np.interp(30, mean.index, mean))
        ),
        compare_value("bootstrap.multisets", 1_352_078, len(enumerate_multisets(12))),
        *(compare_value(name, published, None, _UNRELEASED_NOTE) for name, published in unreleased),
    ]
