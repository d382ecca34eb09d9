"""The origin of a data set, and the record needed to repeat a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from importlib.metadata import version
from typing import Any, Self

from fastladder.errors import InputError


@dataclass(frozen=True)
class Source:
    """The origin of a data set of any family, and the changes made to it since loading.

    Attributes
    ----------
    name
        A label for display. No code depends on it.
    options
        The arguments of the loader or the simulation.
    files
        Each file's SHA-256, by its name.
    credit
        The papers to cite.
    caution
        A warning that applies to every result. Figures show its first sentence.
    history
        The changes made since loading, such as ``cuts``, as JSON values.
    """

    name: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)
    credit: tuple[str, ...] = ()
    caution: str = ""
    simulated: bool = False
    blinded: bool = False
    history: Mapping[str, Any] = field(default_factory=dict)

    def set_history(self, **changes: Any) -> Self:
        """Return a copy in which these entries of ``history`` are set."""
        return replace(self, history={**self.history, **changes})

    def append_history(self, key: str, *items: Any) -> Self:
        """Return a copy in which ``items`` are appended to the list ``history[key]``."""
        return self.set_history(**{key: [*self.history.get(key, ()), *items]})

    def to_dict(self) -> dict[str, Any]:
        """Return the ``data`` entry of a run record: the fields that are set, then the history."""
        record = {
            "name": self.name,
            "options": dict(self.options),
            "files": dict(self.files),
            "credit": list(self.credit),
            "caution": self.caution,
            "simulated": self.simulated,
            "blinded": self.blinded,
        }
        return {key: value for key, value in record.items() if value} | dict(self.history)

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        """Return the source that the ``data`` entry of a run record describes."""
        history = dict(record)
        values = {
            attribute.name: history.pop(attribute.name)
            for attribute in fields(cls)
            if attribute.name in record
        }
        values["credit"] = tuple(values.get("credit", ()))
        return cls(**values, history=history)


def require_same_blinding(records: Mapping[Any, Mapping[str, Any]]) -> None:
    """Raise ``InputError`` unless the run records, by label, all have one blinding or none.

    A blinded record of an earlier release has no tag, and is taken to match any blinded one.
    """
    sources = {
        label: Source.from_dict(record.get("data") or {}) for label, record in records.items()
    }
    labels_by_state = {source.blinded: label for label, source in sources.items()}
    labels_by_tag = {
        source.history["blinding_tag"]: label
        for label, source in sources.items()
        if "blinding_tag" in source.history
    }
    if len(labels_by_state) > 1:
        problem = f"{labels_by_state[True]!r} is blinded and {labels_by_state[False]!r} is not"
    elif len(labels_by_tag) > 1:
        problem = "{!r} and {!r} are blinded with different secrets".format(*labels_by_tag.values())
    else:
        return
    raise InputError(
        f"{problem}, so their difference would reveal the blinding. Load both with the same "
        "`blind`, or derive one from the other with Model.variant, which keeps the blinding."
    )


def make_run_record(seed: int | None, **entries: Any) -> dict[str, Any]:
    """Return a result's ``provenance``: the version, ``seed`` and ``entries``."""
    return {"version": version("fastladder"), "seed": seed, **entries}
