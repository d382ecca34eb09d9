import signal
import subprocess
import sys

import pytest
from hypothesis import settings

import fastladder as fl

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def small():
    """A simulated ladder with outliers, selection and correlations, quick to fit."""
    return fl.simulate_ladder(
        seed=1, hosts=6, cepheids=300, outliers=0.03, selection=-0.1, shared_fraction=0.2
    )


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command line in this process: ``cli("fit", "--json")`` is a CompletedProcess."""
    from fastladder.cli.main import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["fastladder", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        (stdout, stderr), code = capsys.readouterr(), stop.value.code
        if isinstance(code, str):
            stderr, code = stderr + code, 1
        return subprocess.CompletedProcess(arguments, code or 0, stdout, stderr)

    return run
