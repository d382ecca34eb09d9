"""Strict validation of every declared option, through the public function that receives it.

The expected types come from the Python annotations, which the validator does not read.
"""

import dataclasses
import importlib
import math
import pickle
import pkgutil
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAliasType, get_args, get_origin, is_typeddict

import numpy as np
import pandas as pd
import pytest

import fastladder as fl
import fastladder.options
from fastladder.options import cosmography, type2
from fastladder.options.base import get_declarations, validate_options
from fastladder.options.calibration import CalibrationOptions
from fastladder.options.loading import LoadOptions


def find_definitions():
    """Return every public class of the options package that declares options."""
    definitions = []
    for info in pkgutil.iter_modules(fastladder.options.__path__, "fastladder.options."):
        for name, item in list(vars(importlib.import_module(info.name)).items()):
            if name.startswith("_") or getattr(item, "__module__", None) != info.name:
                continue
            is_definition = is_typeddict(item) or hasattr(item, "_validate_combination")
            if is_definition and get_declarations(item):
                definitions.append(item)
    return definitions


def flatten_annotation(annotation):
    """Return the classes in a union, with the origin of each generic type."""
    if isinstance(annotation, TypeAliasType):
        return flatten_annotation(annotation.__value__)
    origin = get_origin(annotation)
    if origin is Annotated:
        return flatten_annotation(get_args(annotation)[0])
    if origin is type(int | None):
        return set().union(*map(flatten_annotation, get_args(annotation)))
    return {origin or annotation}


def get_annotated_types(definition, name):
    if is_typeddict(definition):
        return flatten_annotation(definition.__annotations__[name])
    if (definition, name) == (fl.Options, "velocities"):  # annotated as Any
        return {bool, float, Mapping}
    return flatten_annotation(definition.__dataclass_fields__[name].type)


def list_invalid_values(name, types):
    values = [math.nan]
    if bool not in types:
        values += [True, np.True_]
    if not types & {float, int}:
        values += [1, 0.5]
    if types <= {bool, float, int, Literal, type(None)}:
        values += ["no", "3", [1.0]]
    if Mapping in types and name not in ("keep", "drop"):  # a cut may name a Boolean column's value
        values += [{"colour": True}, {0: 1.0}]
    return values


OPTIONS = [
    pytest.param(definition, name, id=f"{definition.__module__}.{definition.__name__}.{name}")
    for definition in find_definitions()
    for name in get_declarations(definition)
]


@pytest.fixture(scope="module")
def entry_points(small):
    """The public function that receives each definition's options, unless it is the class."""
    sample = fl.type2.simulate(10, 3)
    lenses = fl.load_lenses("example").time_delay
    model = fl.Model(small)

    def load_cosmography(**options):
        loaders = {"redshifts": fl.load_lenses, "fiducial": fl.load_bao}
        return loaders.get(next(iter(options)), fl.load_supernovae)("example", **options)

    return {
        fl.Options: [lambda **options: fl.Model(small, **options), model.variant],
        fl.Cuts: [small.select, model.variant],
        LoadOptions: [fl.load],
        type2.Options: [
            lambda **options: fl.type2.Model(sample, **options),
            fl.type2.Model(sample, scatter="shared").variant,
        ],
        type2.Cuts: [sample.select],
        type2.LoadOptions: [fl.load_type2],
        cosmography.Options: [
            lambda **options: fl.cosmography.FlatLCDM(lenses, **options),
            fl.cosmography.FlatLCDM(lenses).variant,
        ],
        cosmography.LoadOptions: [load_cosmography],
        CalibrationOptions: [lambda **options: fl.samplers.Calibration(model, **options)],
    }


@pytest.mark.parametrize(("definition", "name"), OPTIONS)
def test_option_rejects_other_types(entry_points, definition, name):
    functions = entry_points[definition] if is_typeddict(definition) else [definition]
    for function in {*functions, *entry_points.get(definition, ())}:
        for value in list_invalid_values(name, get_annotated_types(definition, name)):
            if definition is fl.Options and name == "reddening" and repr(value) in ("1", "0.5"):
                continue  # in a variant, a number is the loader's ratio
            with pytest.raises(fl.InputError) as error:
                function(**{name: value})
            assert name in str(error.value).lower()
            assert "cannot be set for" not in str(error.value)  # the data set's own rejection


def validate_value(definition, name, value):
    return get_declarations(definition)[name].validate(name, value)


@pytest.mark.parametrize(("definition", "name"), OPTIONS)
def test_option_accepts_numpy_scalars(definition, name):
    types = get_annotated_types(definition, name)
    pairs = [(np.True_, True), (np.False_, False)] if bool in types else []
    if types & {float, int}:
        valid = []
        for number in (0.125, 1, 16, 1000):
            try:
                validate_value(definition, name, number)
            except fl.InputError:
                continue
            valid.append(number)
        assert valid
        pairs += [(np.array(number)[()], number) for number in valid]
        pairs += [(np.float32(number), number) for number in valid]
    for scalar, builtin in pairs:
        value = validate_value(definition, name, scalar)
        assert value == validate_value(definition, name, builtin)
        assert not isinstance(value, np.generic)
    default = get_declarations(definition)[name].default
    assert validate_value(definition, name, default) == default


def test_definitions_cover_every_family():
    expected = {fl.Options, fl.Cuts, LoadOptions, fl.type2.Options, cosmography.Options}
    expected |= {fl.MagnitudeLimit, fl.RedshiftLimit, fl.FlowLimit, fl.Velocities}
    assert expected < {*find_definitions()}


@pytest.mark.parametrize(
    "build",
    [
        lambda: fl.Normal(True, 1),
        lambda: fl.Normal(0, "1"),
        lambda: fl.Range(False, True),
        lambda: fl.Options(fixed={"H0": 0}),
        lambda: fl.Options(fixed={"Z_W": None}),
        lambda: fl.Options(robust=[True]),
        lambda: fl.Options(terms=[True]),
        lambda: fl.Options(velocities={"bulk_flow": "no"}),
        lambda: fl.RedshiftLimit(cz=300, width=400),
        lambda: fl.type2.Options(common_error={"TRGB": 0.1, "trgb": 0.2}),
        lambda: validate_options(fl.Cuts, {"keep": {"period": (True, 60)}}),
    ],
)
def test_nested_value_is_validated(build):
    with pytest.raises(fl.InputError):
        build()


def test_error_names_option_and_value():
    with pytest.raises(fl.InputError, match=r"^clip must be a number > 0 .*; got True\.$"):
        fl.Options(clip=True)


def test_options_hold_no_derived_values(small):
    assert fl.Options(student=4).robust is False
    passed = fl.Options(student=4, clip=None, distance_prior="volume")
    assert fl.Model(small, passed).options == passed


def test_options_are_deeply_immutable():
    column, hosts, fixed = np.ones(3), ["lmc"], {"Z_W": 0.0}
    arguments: dict[str, Any] = {"columns": {"a": column}, "separate_slopes": hosts, "fixed": fixed}
    options = fl.Options(**arguments)
    expected = fl.Options(**arguments)
    column[0] = 5.0
    hosts.append("m31")
    fixed["b_W"] = 1.0
    assert options == expected != fl.Options(**arguments)
    assert hash(options) == hash(expected)
    for copy in (options, pickle.loads(pickle.dumps(options))):
        assert copy == expected
        with pytest.raises(dataclasses.FrozenInstanceError):
            copy.clip = 3
        with pytest.raises(TypeError):
            copy.fixed["Z_W"] = 1.0
        with pytest.raises(ValueError, match="read-only"):
            copy.columns["a"][0] = 2.0


def test_velocities_copy_their_covariance():
    covariance = pd.DataFrame(np.eye(2), ["a", "b"], ["a", "b"])
    velocities = fl.Velocities(covariance=covariance)
    covariance.iloc[0, 0] = 9.0
    assert velocities.covariance.iloc[0, 0] == 1.0
    assert fl.Options(velocities=velocities.to_dict()).velocities == velocities
