"""Analyses of a ladder model: variants, row removal, forecasts and the error budget."""
