"""Import optional dependencies, with an error that names the extra to install."""

from importlib import import_module
from typing import Any

from fastladder.errors import FastladderError


class MissingExtraError(FastladderError, ImportError):
    """An optional package is not installed."""


def import_extra(package: str, extra: str | None = None) -> Any:
    """Import ``package``, or raise an error that names ``extra`` (default: ``package``)."""
    try:
        return import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        extra = extra or package
        raise MissingExtraError(
            f"This needs {package}, which comes with the extra fastladder[{extra}]. "
            f"In fastladder's source directory, run: pip install '.[{extra}]'",
            name=package,
        ) from None
