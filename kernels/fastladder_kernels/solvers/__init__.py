"""Samplers and optimisers of a density: NUTS, importance resampling, BFGS and refits."""
