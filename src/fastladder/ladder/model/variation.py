"""The options and ladder of a model's variant, which may lack rows, hosts or parameters."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from fastladder.errors import InputError, require_choice
from fastladder.galaxies import normalise_host_name
from fastladder.inference.posterior import Changes
from fastladder.ladder.components.base import Component, Stage
from fastladder.ladder.components.period_luminosity import find_removed_hosts
from fastladder.ladder.components.prepared_ladder import PreparedLadder
from fastladder.ladder.components.registry import build_components
from fastladder.ladder.components.resolved_options import ResolvedOptions
from fastladder.ladder.components.user import get_column_name
from fastladder.ladder.data.ladder import Ladder
from fastladder.ladder.data.schema import Kind, Role
from fastladder.ladder.model.layout import ParameterLayout
from fastladder.ladder.model.noise import SUPERNOVA_SCATTER_KEY
from fastladder.ladder.model.pipeline import Pipeline, are_same_components
from fastladder.options.base import get_declarations
from fastladder.options.ladder import ROBUST_KINDS, Options
from fastladder.options.variants import split_changes


def apply_data_changes(
    ladder: Ladder, options: Options, changes: Changes
) -> tuple[Ladder, Changes]:
    """Apply the loader options and then the cuts in ``changes``; return the remaining changes."""
    declared = vars(options).keys()
    if changes.keys() <= declared and "reddening" not in changes:  # a number is a loader option
        return ladder, changes
    custom_names = declared - get_declarations(Options).keys()  # those of a subclass of Options
    load_options, cuts, option_changes = split_changes(
        {name: value for name, value in changes.items() if name not in custom_names}
    )
    if load_options:
        ladder = ladder.reload(**load_options)
    custom_changes = {name: changes[name] for name in custom_names & changes.keys()}
    return ladder.select(**cuts) if cuts else ladder, {**option_changes, **custom_changes}


def validate_removed_names(changes: Changes, layout: ParameterLayout) -> None:
    """Raise if ``fixed`` or ``columns`` sets None for a name that the parent model lacks."""
    for option in changes.keys() & {"fixed", "columns"}:
        for key, value in changes[option].items() if hasattr(changes[option], "items") else ():
            if value is None:
                require_choice(f"parameter in {option}", get_column_name(key), _list_names(layout))


def _list_names(layout: ParameterLayout) -> list[str]:
    names = [parameter.name for parameter in layout.all_parameters]
    has_h0 = any(parameter.role is Role.H0 for parameter in layout.all_parameters)
    return [*names, "H0"] if has_h0 else names


def replace_components(
    options: Options, pipeline: Pipeline, replace: Callable[[Component], Component | None]
) -> Options:
    """Return ``options`` with each of the pipeline's components replaced, or removed by None."""
    changes: dict[str, Any] = {}
    terms = []
    for component in pipeline.components:
        replacement = replace(component)
        if component.option == "terms":
            if replacement is not None:
                terms.append(replacement.get_option_value())
        elif replacement is None:
            changes[component.option] = get_declarations(type(options))[component.option].default
        elif replacement is not component:
            changes[component.option] = replacement.get_option_value()
    return options.replace(**changes, terms=terms)


def restrict_options(options: Options, pipeline: Pipeline, ladder: Ladder) -> Options:
    """Return the options of the pipeline's model, less whatever ``ladder`` has no rows for."""
    old = pipeline.input_ladder
    restricted = replace_components(
        options, pipeline, lambda component: component.restrict_to(old, ladder)
    )
    changes = _restrict_noise_options(options, old, ladder)
    removed_columns = set(map(get_column_name, options.columns.keys() - restricted.columns.keys()))
    if removed_names := removed_columns.difference(ladder.names):
        changes["terms"] = [
            term
            for term in restricted.terms
            if removed_names.isdisjoint(getattr(term, "parameters", ()))
        ]
    return restricted.replace(**changes)


def _restrict_noise_options(options: Options, old: Ladder, new: Ladder) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    if isinstance(options.scatter, Mapping):
        removed_hosts = set(find_removed_hosts(old, new))
        if not new.get_row_mask(Kind.SUPERNOVA).any():
            removed_hosts.add(SUPERNOVA_SCATTER_KEY)
        changes["scatter"] = {
            host: scatter
            for host, scatter in options.scatter.items()
            if normalise_host_name(host) not in removed_hosts
        }
    if isinstance(options.robust, tuple):
        kinds = set(new.rows["kind"].unique())
        names = tuple(name for name in options.robust if ROBUST_KINDS[name] in kinds)
        changes["robust"] = names or False  # False also clears the heavy-tailed distribution
    return changes


def update_prepared_ladder(
    ladder: PreparedLadder, pipeline: Pipeline, before: Options, after: Options
) -> Ladder:
    """Return ``ladder`` without its components' columns, if the options ``after`` need other ones.

    A transform of its rows cannot be undone, so a change to one raises ``InputError``.
    """
    if after is before:
        return ladder
    components_by_options = [
        build_components(
            pipeline.component_types, ResolvedOptions.from_options(options, ladder), ladder
        )
        for options in (before, after)
    ]

    def has_changed(stage: Stage) -> bool:
        first, second = (
            [
                component
                for component in components
                if component.stage is stage
                and (stage is Stage.COLUMNS or component.key in ladder.applied_components)
            ]
            for components in components_by_options
        )
        return not are_same_components(first, second)

    if has_changed(Stage.TRANSFORMS):
        raise InputError(
            "A model from with_data or subset has transformed rows, so a variant cannot change the "
            "component that transformed them. Make the variant first."
        )
    return ladder.drop_component_columns() if has_changed(Stage.COLUMNS) else ladder


def drop_unknown_parameters(
    options: Options, layout: ParameterLayout, optional_names: Collection[str]
) -> Options:
    """Return ``options`` without the priors and fixed values of parameters that the model lacks.

    Such a name raises ``UnknownNameError`` unless it is in ``optional_names``. If there is none,
    the result is ``options`` itself.
    """
    valid_names = _list_names(layout)
    changes = {}
    for option, values in {"priors": options.priors, "fixed": options.fixed}.items():
        if unknown_names := values.keys() - valid_names:
            for name in sorted(unknown_names.difference(optional_names)):
                require_choice(f"parameter in {option}", name, valid_names)
            changes[option] = {name: values[name] for name in values if name not in unknown_names}
    return options.replace(**changes) if changes else options
