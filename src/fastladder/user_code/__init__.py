"""Snapshots of a user's functions, with everything that they reference."""
