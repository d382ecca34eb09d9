"""Sparse designs, and the structure of covariances."""
