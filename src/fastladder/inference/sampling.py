"""The settings that all built-in samplers share."""

from typing import NamedTuple

from fastladder.execution.threads import ProgressCallback

CHAIN_COUNT = 4  # independent of the thread count, so that only the seed determines the draws


class SamplingSettings(NamedTuple):
    """The validated arguments of ``Posterior.fit``, which every sampler takes after its target.

    Attributes
    ----------
    draws
        The minimum number of draws, over all chains.
    min_ess
        The minimum effective sample size of H0.
    seed
        With the target, it determines every draw.
    threads
        The maximum number of threads.
    progress
        Called with the stage, the work done and the total work.
    """

    draws: int
    min_ess: int = 0
    seed: int = 0
    threads: int = 1
    progress: ProgressCallback | None = None
