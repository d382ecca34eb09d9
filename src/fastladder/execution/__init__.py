"""Threads, executors and checkpoints, independent of any model."""
