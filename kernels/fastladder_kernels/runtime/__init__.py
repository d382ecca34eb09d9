"""The interface to Numba and the processor: compilation, SIMD vectors and memory."""
