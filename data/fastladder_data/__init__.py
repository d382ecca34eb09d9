"""Metadata for fastladder: URLs of public files, published values and the examples' settings.

``catalogue/<set>.toml`` gives a public data set's title and credit, and for each of its files a
URL at a pinned commit and a SHA-256.
"""

import tomllib
from functools import cache
from importlib.resources import files
from typing import Any


def load_settings(name: str) -> dict[str, Any]:
    """Return the contents of this package's ``<name>.toml``."""
    return tomllib.loads(files(__name__).joinpath(f"{name}.toml").read_text(encoding="utf-8"))


@cache
def load_catalogue() -> dict[str, Any]:
    """Return the catalogue entry of each public data set, by name."""
    entries = files(__name__).joinpath("catalogue").iterdir()
    names = sorted(entry.name.removesuffix(".toml") for entry in entries)
    return {name: load_settings(f"catalogue/{name}") for name in names}
