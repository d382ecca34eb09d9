"""What every model shares: the ``Posterior`` interface, the mode, the sampler and ``Fit``."""
