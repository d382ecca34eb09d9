"""Mathematical functions and random numbers that the other kernels are built from."""
