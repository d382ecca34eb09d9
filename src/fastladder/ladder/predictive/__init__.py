"""Analyses of mock data sets: null tests, scans, recovery tests and predictive checks."""
