"""Resume a run from a version in which ``robust=True`` left correlated supernovae Gaussian."""

import warnings

from fastladder.execution.checkpoint import load_settings
from fastladder.execution.runner import Execution
from fastladder.ladder.data.schema import Kind
from fastladder.ladder.model.model import Model
from fastladder.options.ladder import ROBUST_KINDS


def restore_robust_kinds(model: Model, execution: Execution) -> Model:
    """Return ``model``, with the robust rows of the run in its output directory if those differ.

    That applies only if both have ``robust=True``, and the run has no robust supernova.
    """
    stored = load_settings(execution.get("out")) or {}
    if not isinstance(model, Model) or stored.get("options", {}).get("robust") is not True:
        return model
    if model.resolved_options.robust is not True:
        return model
    current = model.describe()
    if any(
        stored.get("data", {}).get(key) != current["data"].get(key) for key in ("name", "files")
    ):
        return model
    stored_kinds, current_kinds = (
        {kind for kind, counts in record.get("robust_rows", {}).items() if counts["robust"]}
        for record in (stored, current)
    )
    names = tuple(name for name, kind in ROBUST_KINDS.items() if kind in stored_kinds)
    if not names or Kind.SUPERNOVA not in current_kinds - stored_kinds:
        return model
    warnings.warn(
        f"{execution.get('out')} was started by fastladder {stored.get('version')}, in which "
        f"robust=True meant robust={names!r} for these data. The run resumes with that value. "
        "Choose another output directory to make every measured row robust.",
        stacklevel=4,
    )
    return model.variant(robust=names)
