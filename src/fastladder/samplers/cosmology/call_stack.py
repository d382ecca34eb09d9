"""Read state that Cobaya and CosmoSIS hold in a calling frame and expose through no interface."""

import inspect
from collections.abc import Callable
from typing import Any


def find_caller_variable(function: Callable[..., Any], variable_name: str) -> Any:
    """Return a local variable of the innermost active call of ``function``; None without a call.

    If that call has no such variable, raise ``KeyError``, so that no check is skipped silently.
    """
    code = inspect.unwrap(function).__code__
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return None if frame is None else frame.f_locals[variable_name]
