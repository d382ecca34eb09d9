"""NumPy and SciPy reference implementations, which share no code with the kernels."""
