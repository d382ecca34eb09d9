"""The options of the likelihood that Cobaya and CosmoSIS use."""

from dataclasses import dataclass

from fastladder.options.base import BaseOptions, declare_option
from fastladder.options.values import Boolean, Count, Number


@dataclass(frozen=True, kw_only=True, eq=False)
class CalibrationOptions(BaseOptions):
    """The keyword arguments of ``Calibration``."""

    hubble_flow: bool = declare_option(True, Boolean(), "Include the rows that depend on H0.")
    redshift: float | None = declare_option(
        None, Number(0, 0.2, excludes_minimum=True), "One redshift for the whole Hubble flow."
    )
    q0: float | None = declare_option(
        None, Number(-2, 2), "The deceleration assumed in reducing the Hubble flow to H0."
    )
    seed: int = declare_option(0, Count(), "The random seed of a sampled ladder.")
