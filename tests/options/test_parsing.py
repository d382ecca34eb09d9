"""Options from the text of command lines, ini files, YAML and TOML."""

import pytest

import fastladder as fl
from fastladder.options import type2
from fastladder.options.base import get_declarations, get_text_declarations
from fastladder.options.calibration import CalibrationOptions
from fastladder.options.parsing import TOML_NUMBER, validate_table
from fastladder.options.values import ByName
from fastladder.options.variants import (
    get_setting_declarations,
    parse_setting_entries,
    parse_settings,
    split_ini_lists,
)

DECLARATIONS = [
    *get_setting_declarations().items(),
    *get_text_declarations(type2.Options).items(),
    *get_declarations(CalibrationOptions).items(),
]


@pytest.mark.parametrize(
    ("name", "declaration"), [item for item in DECLARATIONS if item[1].value_type.accepts(True)]
)
def test_boolean_text_is_parsed(name, declaration):
    assert all(declaration.parse(name, text) is True for text in ("T", "true", "Yes", "on"))
    assert all(declaration.parse(name, text) is False for text in ("F", "FALSE", "no", "off"))


def has_named_entries(value_type):
    members = getattr(value_type, "members", [value_type])
    return any(isinstance(member, ByName) for member in members)


@pytest.mark.parametrize(
    ("name", "declaration"),
    [item for item in DECLARATIONS if has_named_entries(item[1].value_type)],
)
def test_repeated_name_is_rejected(name, declaration):
    for entries in (["a=0", "a=1"], "a=0 a=0"):
        with pytest.raises(fl.InputError, match=f"{name} sets 'a' twice"):
            declaration.validate(name, declaration.parse(name, entries))


@pytest.mark.parametrize(
    "options", [{"host_limit": "redshift,cz=3000,CZ=3100"}, {"velocities": "200,dispersion=300"}]
)
def test_repeated_field_is_rejected(options):
    with pytest.raises(fl.InputError, match="twice"):
        fl.Options(**options)


def test_text_gives_the_python_options():
    settings = {
        "robust": "cepheids anchors",
        "student": "4",
        "selection": "None",
        "scatter": "lmc=0.1 m31=free",
        "fixed": "Z_W=0",
        "host_limit": [{"kind": "redshift", "cz": "3000"}, "magnitude,hosts=N4038+M101"],
        "velocities": {"dispersion": 200, "bulk_flow": "T", "corrections": "no"},
    }
    assert fl.Options(**fl.Options.parse(settings)) == fl.Options(
        robust=["cepheids", "anchors"],
        student=4,
        scatter={"lmc": 0.1, "m31": "free"},
        fixed={"Z_W": 0},
        host_limit=[fl.RedshiftLimit(3000), fl.MagnitudeLimit(hosts=["n4038", "m101"])],
        velocities=fl.Velocities(200, bulk_flow=True),
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"clip": "T"},
        {"clip": True},
        {"local_selection": "maybe"},
        {"fixed": {"Z_W": True}},
        {"priors": {"Z_W": {"mean": True, "sd": 1}}},
    ],
    ids=str,
)
def test_parsing_does_not_hide_a_wrong_type(settings):
    with pytest.raises(fl.InputError, match=next(iter(settings))):
        fl.Options(**fl.Options.parse(settings))


def test_secret_is_not_interpreted():
    for secret in ("none", "no", "007"):
        assert parse_settings({"blind": secret}) == {"blind": secret}


def test_only_ini_files_split_names_at_spaces():
    settings = {"drop_hosts": "NGC 4258", "separate_slopes": "no"}
    assert parse_settings(settings) == {"drop_hosts": "NGC 4258", "separate_slopes": False}
    assert parse_settings(split_ini_lists(settings))["drop_hosts"] == ["NGC", "4258"]


def test_setting_entries_accumulate_repeatable_options():
    entries = ["fixed=Z_W=0", "fixed=b_W=none", "local-selection=no", "reddening=0.3", "clip=none"]
    assert parse_setting_entries("--against", entries) == {
        "fixed": {"Z_W": 0.0, "b_W": None},
        "local_selection": False,
        "reddening": 0.3,
        "clip": None,
    }
    assert parse_setting_entries("--against", ["priors=none"]) == {"priors": None}


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (["clip=3", "clip=4"], "--against sets 'clip' twice"),
        (["fixed=Z_W=0", "fixed=Z_W=1"], "fixed sets 'Z_W' twice"),
        (["clip"], "--against takes OPTION=VALUE"),
        (["clipp=3"], "Did you mean 'clip'"),
    ],
)
def test_invalid_setting_entries_raise(entries, message):
    with pytest.raises(fl.InputError, match=message):
        parse_setting_entries("--against", entries)


def test_toml_boolean_is_not_a_number():
    with pytest.raises(fl.InputError, match="q0 must be a number"):
        validate_table("ladder.toml", {"q0": True}, {"q0": TOML_NUMBER})
