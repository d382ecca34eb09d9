"""Readers and writers of table and matrix files, independent of any model."""
