"""Numba kernels behind fastladder, which take and return arrays. Not a public interface."""
