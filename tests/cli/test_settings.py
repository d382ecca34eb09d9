"""The command line, Cobaya and CosmoSIS take their options from the same definitions."""

import json
import subprocess
import sys
from dataclasses import fields

import pytest

import fastladder as fl
from fastladder.options.ladder import Options
from fastladder.options.loading import LoadOptions
from fastladder.options.variants import split_ini_lists
from fastladder.samplers import Calibration

# Adds one entry to each definition before anything has read it.
EXTENDED = """
import dataclasses, typing
from fastladder.options import ladder
from fastladder.options.base import Declaration, declare_option
from fastladder.options.loading import Cuts, LoadOptions
from fastladder.options.values import Boolean, Count, Names

@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Extended(ladder.Options):
    new_option: bool = declare_option(True, Boolean(), "An option.")

ladder.Options = Extended
Cuts.__annotations__["new_cut"] = typing.Annotated[list, Declaration(Names(), "A cut.")]
LoadOptions.__annotations__["new_input"] = typing.Annotated[int, Declaration(Count(), "An input.")]

from fastladder.cli.main import app
from fastladder.samplers import Calibration

app(["fit", "--help"], standalone_mode=False)
print(*Calibration.option_names())
"""


@pytest.mark.parametrize("command", ["fit", "variants", "influence", "null", "check"])
def test_every_interface_offers_every_option(cli, command):
    model_names = {field.name for field in fields(Options)} - {
        "columns",
        "terms",
    }  # they may be functions
    names = {*model_names, *fl.Cuts.__annotations__, *LoadOptions.__annotations__}
    assert {f"--{name.replace('_', '-')}" for name in names} < {
        *cli(command, "--help").stdout.split()
    }
    assert {*Calibration.option_names()} == names | {
        "data",
        "hubble_flow",
        "redshift",
        "q0",
        "seed",
    }


def test_new_declaration_reaches_every_interface():
    command = [sys.executable, "-c", EXTENDED]
    words = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert {"--new-option", "--no-new-option", "--new-cut", "--new-input"} < {*words}
    assert {"new_option", "new_cut", "new_input"} < {*words}


def test_flags_and_ini_settings_match_python_model(cli):
    ladder = fl.load("example", blind="x").select(
        anchors=["lmc", "n4258"],
        keep={"metallicity": (-0.4, None)},
        drop={"host": ["sim01", "sim02"]},
    )
    priors = {"Z_W": fl.Normal(0.1, 0.05), "b_W": fl.Range(-5, -2)}
    model = fl.Model(ladder, priors=priors, scatter=0.05, separate_slopes=["lmc"])
    expected = model.fit().estimate("M_B").mean
    ini = {
        "blind": "x",
        "anchors": "lmc n4258",
        "keep": "metallicity=-0.4:",
        "drop": "host=sim01,sim02",
        "priors": "Z_W=0.1+-0.05 b_W=-5:-2",
        "scatter": "0.05",
        "separate_slopes": "lmc",
    }
    flags = [f"--{name.replace('_', '-')}={word}" for name in ini for word in ini[name].split()]
    record = json.loads(cli("fit", *flags, "--json").stdout)
    assert record["parameters"]["M_B"]["mean"] == pytest.approx(expected, abs=1e-12)
    calibration = Calibration.from_options(split_ini_lists({"data": "example", **ini}))
    assert calibration.mean == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (["metallicity"], "takes COLUMN=A,B"),
        (["period=10:", "period=:60"], "keep sets 'period' twice"),
        (["period=short:long"], "needs numbers"),
        (["period=1:2:3"], "range"),
    ],
)
def test_invalid_column_cut_is_reported(cli, entries, message):
    result = cli("fit", *(f"--keep={entry}" for entry in entries))
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ["fit", "--fixed", "Z_W=0", "--fixed", "Z_W=1"],
        ["fit", "--priors", "Z_W=0:1", "--priors", "Z_W=none"],
        ["null", "--against", "clip=3", "--against", "clip=4"],
        ["type2", "fit", "--common-error", "trgb=0.1", "--common-error", "trgb=0.2"],
        ["type2", "fit", "--columns", "name=a", "--columns", "name=b"],
        ["cosmography", "example", "--keep", "redshift=0:1", "--keep", "redshift=0:2"],
    ],
    ids=" ".join,
)
def test_repeated_name_is_rejected(cli, arguments):
    result = cli(*arguments)
    assert (result.returncode, result.stdout) == (1, "")
    assert "twice" in result.stderr


@pytest.mark.public_data("r16")
def test_every_interface_builds_the_same_variant(cli, tmp_path, monkeypatch):
    """The variant keeps the blinding, the cut and the fixed value that it does not name."""
    cuts, fixed = {"max_period": 60}, {"Z_W": 0.0, "b_W": -3.2}
    model = fl.Model(fl.load("r16", blind="secret").select(**cuts), fixed=fixed)
    ladder = fl.load("r16", blind="secret", reddening=0.3).select(**cuts)
    expected = fl.Model(ladder, fixed={"Z_W": 0.0}).fit().h0.q50
    flags = [
        "r16",
        "--blind",
        "secret",
        "--max-period",
        "60",
        "--fixed",
        "Z_W=0",
        "--fixed",
        "b_W=-3.2",
    ]
    changes = {"reddening": 0.3, "fixed": {"b_W": None}}
    path = tmp_path / "variants.toml"
    path.write_text('[[variant]]\nname = "a"\nreddening = 0.3\nfixed.b_W = "none"\n')
    assert fl.read_variants(path) == {"a": changes}

    def raise_null_model(*_, against, **__):
        raise fl.InputError(against.fit().h0.q50)

    monkeypatch.setattr(fl, "null_test", raise_null_model)
    null = cli("null", *flags, "--against", "reddening=0.3", "--against", "fixed=b_W=none")
    medians = [
        model.variant(**changes).fit().h0.q50,
        fl.variants(model, {"a": changes})["q50"]["a"],
        json.loads(cli("variants", *flags, "--list", path, "--json").stdout)["variants"][1]["q50"],
        float(null.stderr.split()[-1]),
    ]
    assert medians == pytest.approx([expected] * 4, abs=1e-9)
    assert model.fit().h0.q50 != pytest.approx(expected, abs=0.01)
