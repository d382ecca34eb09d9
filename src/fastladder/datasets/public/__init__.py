"""Readers of the published data sets, from their authors' files."""
