"""The physics of a ladder model, one component per module."""
