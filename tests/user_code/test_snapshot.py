"""A user's code keeps the values that it referenced at creation, in every copy and process."""

import copy
import importlib
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastladder as fl
from fastladder.user_code.snapshot import Snapshot, snapshot_function
from fastladder_kernels.cache import get_cache_directory

IMPORTS = """
import collections, dataclasses, enum, functools, math, numba, numba.extending
import numpy as np, pandas as pd
"""
# Each defines get(x), which returns the global VALUE.
COMPILED_HELPERS = {
    "njit": "@numba.njit\ndef get(x): return VALUE",
    "signature": "@numba.njit('f8(f8)')\ndef get(x): return VALUE if x < 1 else get(x - 1)",
    "jitable": "@numba.extending.register_jitable\ndef get(x): return VALUE",
    "vectorize": "@numba.vectorize\ndef get(x): return VALUE",
    "overload": (
        "def get(x): pass\n@numba.extending.overload(get)\ndef _(x): return lambda x: VALUE"
    ),
    "enum": "class Planck(enum.Enum): H0 = VALUE\n@numba.njit\ndef get(x): return Planck.H0.value",
    "namedtuple": (
        "PAIR = collections.namedtuple('Pair', 'a b')(VALUE, 0.0)\n"
        "@numba.njit\ndef get(x): return PAIR.a"
    ),
    "array": "TABLE = np.full(2, VALUE)\n@numba.njit\ndef get(x): return TABLE[1]",
    "jitclass": (
        "@numba.experimental.jitclass([('a', numba.f8)])\nclass Box:\n"
        "    def __init__(self): self.a = VALUE\n"
        "@numba.njit\ndef get(x): return Box().a"
    ),
}
PYTHON_HELPERS = {
    "global": "def get(x): return VALUE",
    "recursive": "def get(x): return VALUE if x < 1 else get(x - 1)",
    "dictionary": "def get(x): return SETTINGS['value']",
    "default": "def get(x, *, settings=SETTINGS): return settings['value']",
    "partial": "get = functools.partial(lambda settings, x: settings['value'], SETTINGS)",
    "cache": "@functools.cache\ndef get(x): return VALUE",
    "method": (
        "@dataclasses.dataclass\nclass Box:\n    factor: float = 1.0\n"
        "    def read(self, x): return self.factor * VALUE\nget = Box().read"
    ),
    "eval": "def get(x): return pd.DataFrame({'a': [0.0]}).eval('a + @VALUE')[0]",
}


@pytest.fixture
def import_source(tmp_path, monkeypatch):
    """Return a function that writes the module ``user_physics`` and imports it anew."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write_and_import(source, value=67.4):
        header = f"{IMPORTS}VALUE = {value}\nSETTINGS = {{'value': VALUE}}\n"
        (tmp_path / "user_physics.py").write_text(header + source)
        sys.modules.pop("user_physics", None)
        importlib.invalidate_caches()
        return importlib.import_module("user_physics")

    yield write_and_import
    sys.modules.pop("user_physics", None)


def evaluate_term(term):
    return fl.TermsPosterior([term], {"x": fl.Range(-1, 1)}).log_likelihood([0.0])


def take_compiled_snapshot(module):
    return Snapshot.from_value(lambda x: module.get(x), "a test", is_compiled=True)


@pytest.mark.parametrize("source", COMPILED_HELPERS.values(), ids=COMPILED_HELPERS)
def test_compiled_helper_is_hashed_and_pickled_by_value(import_source, source):
    snapshots = [take_compiled_snapshot(import_source(source, value)) for value in (67.4, 73.0)]
    assert all(snapshot.is_content_hashed for snapshot in snapshots)
    assert snapshots[0].fingerprint != snapshots[1].fingerprint
    assert take_compiled_snapshot(import_source(source, 73.0)).fingerprint == (
        snapshots[1].fingerprint
    )
    restored = pickle.loads(pickle.dumps(snapshots[0])).restore()
    assert numba.njit(restored)(0.0) == 67.4


@pytest.mark.parametrize("source", PYTHON_HELPERS.values(), ids=PYTHON_HELPERS)
def test_python_function_ignores_later_changes(import_source, source):
    module = import_source(source)
    functions = snapshot_function(module.get), snapshot_function(lambda x: module.get(x))
    module.VALUE = module.SETTINGS["value"] = 73.0
    for function in functions:
        assert function(2) == pickle.loads(pickle.dumps(function))(2) == 67.4
    assert module.get(2) == 73.0
    assert snapshot_function(module.get) != functions[0]


def test_installed_package_is_copied_like_a_script(import_source, tmp_path):
    module = import_source(COMPILED_HELPERS["overload"] + "\ndef pull(x): return get(x) + VALUE")
    module.__file__ = str(tmp_path / "site-packages" / "user_physics.py")
    snapshot = Snapshot.from_value(module.pull, "pull", is_compiled=True)
    module.VALUE = 73.0
    assert snapshot.is_content_hashed and numba.njit(snapshot.restore())(0.0) == 2 * 67.4


def test_term_keeps_its_globals_although_helper_was_compiled(import_source):
    module = import_source(COMPILED_HELPERS["njit"] + "\ndef pull(p, data): return get(p[0])")
    module.get(0.0)
    first = fl.Term(module.pull, "x")
    module.VALUE = 73.0
    second = fl.Term(module.pull, "x")
    module.VALUE = 80.0
    for term, expected in (first, 67.4), (second, 73.0):
        for candidate in term, copy.deepcopy(term), pickle.loads(pickle.dumps(term)):
            assert evaluate_term(candidate) == expected


def test_worker_runs_term_of_edited_file_and_shares_its_fingerprint(import_source):
    source = COMPILED_HELPERS["vectorize"] + "\ndef pull(p, data): return get(p[0])"
    term = fl.Term(import_source(source).pull, "x")
    module = import_source(source, 73.0)
    script = (
        "import pickle, sys, fastladder as fl, user_physics\n"
        "from fastladder.user_code.snapshot import Snapshot\n"
        "term = pickle.load(sys.stdin.buffer)\n"
        "print(fl.TermsPosterior([term], {'x': fl.Range(-1, 1)}).log_likelihood([0.0]))\n"
        "print(Snapshot.from_value(user_physics.pull, '', is_compiled=True).fingerprint)"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script],
        input=pickle.dumps(term),
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
    )
    fingerprint = Snapshot.from_value(module.pull, "", is_compiled=True).fingerprint
    assert output.decode().split() == ["67.4", fingerprint]


@pytest.mark.parametrize(
    "decorator",
    ["numba.njit", "numba.njit(boundscheck=False)", "numba.extending.register_jitable"],
)
def test_helpers_check_array_bounds(import_source, decorator):
    module = import_source(f"@{decorator}\ndef get(x): return x[2]")
    with pytest.raises(IndexError):
        numba.njit(take_compiled_snapshot(module).restore())(np.zeros(2))


@pytest.mark.parametrize("argument", [2, np.arange(3)])
def test_vectorized_helper_checks_array_bounds(import_source, argument):
    module = import_source("TABLE = np.zeros(2)\n@numba.vectorize\ndef get(x): return TABLE[x]")
    with pytest.raises(IndexError):
        numba.njit(take_compiled_snapshot(module).restore())(argument)


def test_object_mode_helper_reads_snapshot(import_source):
    module = import_source(
        "@numba.njit\ndef get(x):\n    with numba.objmode(y='f8'):\n"
        "        y = SETTINGS['value']\n    return y"
    )
    snapshot = take_compiled_snapshot(module)
    module.SETTINGS["value"] = 73.0
    assert numba.njit(snapshot.restore())(0.0) == 67.4 and not snapshot.is_content_hashed


def test_index_out_of_bounds_in_helper_raises_input_error(import_source):
    module = import_source("@numba.njit\ndef get(x): return x[2]")
    with pytest.raises(fl.InputError, match="reads out of bounds"):
        evaluate_term(fl.Term(lambda p, data: module.get(data), "x", data=[1.0, 2.0]))


def test_code_that_cannot_be_hashed_is_not_cached_and_workers_check_it(import_source):
    source = (
        "@numba.extending.overload_method(numba.types.Array, 'read_test_value')\n"
        "def _(x): return lambda x: VALUE\n"
        "def pull(p, data): return p.read_test_value()"
    )
    module = import_source(source)
    term = fl.Term(module.pull, "x")
    snapshot = term.compiled.snapshot
    assert evaluate_term(term) == 67.4 and not snapshot.is_content_hashed
    assert not list(Path(get_cache_directory()).glob(f"*{snapshot.fingerprint}*"))
    content = pickle.dumps(term)
    assert evaluate_term(pickle.loads(content)) == 67.4
    Path(module.__file__).write_text("# edited")
    with pytest.raises(fl.InputError, match="module user_physics differs"):
        pickle.loads(content)


def test_variants_and_pickles_keep_row_functions(small):
    limit, generator = 20.0, np.random.default_rng(0)
    shift = fl.Shift(
        lambda p, row: p[0] * row[0],
        "k",
        lambda rows: rows["period"] > limit,
        lambda rows: rows["period"] // limit,
    )
    columns = {
        "step": lambda rows: rows["period"] > 2 * limit,
        "noise": lambda rows: generator.normal(size=len(rows)),
    }
    model = fl.Model(small, terms=[shift], columns=columns, priors={"k": fl.Normal(0, 0.3)})
    points = model.initial_points(2)
    expected = model.log_likelihood(points)
    limit = 10.0
    for candidate in model, pickle.loads(pickle.dumps(model)):
        variant = candidate.variant(small.with_data(small.y), h0_prior="linear")
        assert variant.log_likelihood(points) == pytest.approx(expected, rel=1e-12)


def test_term_is_described_as_in_stored_runs():
    """A stored run resumes only if its description, here from release 0.2.0, is unchanged."""

    def pull(p, data):
        return p[0] * data[0]

    assert fl.Term(pull, "5logH0", data=[67.4, 2.0]).bind_data({}).describe() == {
        "kind": "Term",
        "function": "pull",
        "parameters": ["5logH0"],
        "sha256": "b0e3c60afddb1a0c00722b58bf404d5895d978863ebdbd51320f78a4a475490a",
    }


def test_shift_copies_arrays(small):
    mask, data = (small.rows["kind"] == "cepheid").to_numpy(copy=True), np.ones(len(small.y))
    shift = fl.Shift(lambda p, row: p[0] * row[0], "k", mask, data)
    expected = mask.copy()
    mask[:], data[:] = True, 2.0
    function, columns = shift.bind_data(small, {})
    assert_array_equal(columns @ function.rows[:, 0], expected)


def test_equal_column_functions_give_equal_options(small):
    def compute_step(rows):
        return (rows["period"] > 20) & small.star_mask

    first, second = (fl.Model(small, columns={"step": compute_step}) for _ in range(2))
    assert first.options == second.options


def test_unpicklable_reference_works_in_process_and_is_named_on_pickling():
    settings = {"lock": threading.Lock(), "value": 1.0}
    function = snapshot_function(lambda: settings["value"] + settings["lock"].locked())
    settings["value"] = 2.0
    assert function() == copy.deepcopy(function)() == 1.0
    with pytest.raises(fl.InputError, match=r"Cannot send the function <lambda>.*lock"):
        pickle.dumps(function)
