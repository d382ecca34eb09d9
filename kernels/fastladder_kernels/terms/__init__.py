"""The terms of a log-density, each with the function that packs its data."""
