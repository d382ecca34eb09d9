"""Public data by name, and readers and writers for users' files."""
