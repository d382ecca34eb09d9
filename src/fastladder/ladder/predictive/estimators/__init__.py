"""Estimators: the best-fit parameters of nested models as a function of the data."""
