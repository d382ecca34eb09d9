"""One namespace for a ladder's loader options, cuts and model options.

Variants, the command line, Cobaya and CosmoSIS all name the three groups side by side.
"""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple

from fastladder.errors import require_choice
from fastladder.options.base import (
    Declarations,
    get_declarations,
    get_text_declarations,
    parse_options,
    validate_options,
)
from fastladder.options.ladder import Options
from fastladder.options.loading import Cuts, LoadOptions
from fastladder.options.parsing import collect_unique, split_assignment
from fastladder.options.values import REPEATED_FLAG, AnyOf, is_number


class LadderChanges(NamedTuple):
    """The keyword arguments of ``load``, of ``Ladder.select`` and of ``merge_options``."""

    load_options: dict[str, Any]
    cuts: dict[str, Any]
    options: dict[str, Any]


def split_changes(changes: Mapping[str, Any]) -> LadderChanges:
    """Split a variant's ``changes`` into validated loader options, validated cuts and the rest.

    A number for ``reddening`` is a loader option, and it disables a fitted ratio. ``blind=None``
    is discarded, so that a variant cannot remove the blinding.
    """
    model_names = get_declarations(Options)
    if changes.keys() <= model_names.keys() and "reddening" not in changes:
        return LadderChanges({}, {}, dict(changes))
    load_names, cut_names = get_declarations(LoadOptions), get_declarations(Cuts)
    load_options, cuts, options = LadderChanges({}, {}, {})
    for name, value in changes.items():
        if name == "reddening" and is_number(value):
            load_options[name], options[name] = value, None
        elif name in model_names:
            options[name] = value
        elif name in cut_names:
            cuts[name] = value
        else:
            require_choice("cut or option", name, [*cut_names, *model_names, *load_names])
            if name != "blind" or value is not None:
                load_options[name] = value
    return LadderChanges(
        validate_options(LoadOptions, load_options), validate_options(Cuts, cuts), options
    )


@cache
def get_setting_declarations() -> Declarations:
    """Return the loader options, cuts and model options that can be set outside Python."""
    load_options, options = get_declarations(LoadOptions), get_text_declarations(Options)
    reddening = AnyOf(load_options["reddening"].value_type, options["reddening"].value_type)
    declarations = {**load_options, **get_declarations(Cuts), **options}
    return frozendict(declarations, reddening=options["reddening"]._replace(value_type=reddening))


def parse_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Convert ``settings`` from a file or a command line to the changes of a variant."""
    declarations = {**get_declarations(Options), **get_setting_declarations()}
    return parse_options(declarations, settings, "cut or option")


def parse_setting_entries(option: str, entries: Iterable[str]) -> dict[str, Any]:
    """Convert ``OPTION=VALUE`` entries, such as ``fixed=Z_W=0``, to the changes of a variant.

    Only an option whose own flag is repeatable may be repeated. ``option`` names the flag that
    supplied the entries.
    """
    declarations = get_setting_declarations()
    items = []
    repeated: dict[str, list[str]] = {}
    for entry in entries:
        name, text = split_assignment(option, entry, "OPTION=VALUE, such as fixed=Z_W=0")
        name = name.replace("-", "_")
        require_choice("cut or option", name, declarations)
        if declarations[name].value_type.flag_type != REPEATED_FLAG:
            items.append((name, text))
        else:
            repeated.setdefault(name, []).append(text)
    lists = {name: texts[0] if len(texts) == 1 else texts for name, texts in repeated.items()}
    return parse_settings(collect_unique(option, items) | lists)


def split_ini_lists(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``settings`` with each list split: an ini file separates its entries by spaces."""
    declarations = get_setting_declarations()
    result = dict(settings)
    for name in settings.keys() & declarations.keys():
        is_list = declarations[name].value_type.flag_type == REPEATED_FLAG
        if is_list and isinstance(text := settings[name], str) and len(text.split()) != 1:
            result[name] = text.split()
    return result
