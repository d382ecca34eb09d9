"""Run the Python examples of the manual and of the docstrings, each page in an empty directory.

A line such as ``<!-- needs: dynesty r16 -->`` above a block names the packages and public data sets
without which that block skips. A block that tests ``__name__`` is saved and run as a script. No
other may start a worker process.
"""

import ast
import doctest
import os
import re
import subprocess
import sys
from importlib import import_module
from importlib.resources import files
from importlib.util import find_spec
from inspect import isfunction
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

import pytest

from fastladder_data import load_catalogue

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(
    r"(?:<!-- needs: ([^>]*) -->\s*)?^```python\n(.*?)^```", re.DOTALL | re.MULTILINE
)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if BLOCK.search(page.read_text(encoding="utf-8"))
]
PROMPT = re.compile(r"^\s*>>> ", re.MULTILINE)


def count_prompts_by_module():
    """Return the number of doctest statements in each module that has any."""
    counts = {}
    for package in ("fastladder", "fastladder_kernels", "fastladder_data"):
        directory = Path(files(package))
        for path in sorted(directory.rglob("*.py")):
            name = ".".join(path.relative_to(directory.parent).with_suffix("").parts)
            if count := len(PROMPT.findall(path.read_text(encoding="utf-8"))):
                counts[name.removesuffix(".__init__")] = count
    return counts


PROMPTS = count_prompts_by_module()


class Example(NamedTuple):
    page: Path
    line_number: int
    requirements: tuple[str, ...]
    source: str

    @property
    def is_script(self):
        return '__name__ == "__main__"' in self.source


def read_examples(page):
    text = page.read_text(encoding="utf-8")
    for block in BLOCK.finditer(text):
        line_number = text.count("\n", 0, block.start(2)) + 1
        yield Example(page, line_number, tuple((block[1] or "").split()), block[2])


EXAMPLES = [example for page in PAGES for example in read_examples(page)]


def get_skip_reason(example):
    """Return a description of the requirements that are missing, or "" if there are none."""
    reasons = []
    for name in example.requirements:
        if name in load_catalogue():
            if not os.environ.get("FASTLADDER_DATA"):
                reasons.append(f"needs the public data ({name}): set FASTLADDER_DATA")
        elif not find_spec(name):
            cause = "has no Python 3.15 wheel" if name == "nutpie" else "is not installed"
            reasons.append(f"needs {name}, which {cause}")
    return "; ".join(reasons)


class PageRunner:
    """Runs one page's examples in order, each once, in one namespace and working directory."""

    def __init__(self, page, directory):
        self.directory = directory
        self.namespace = {"__name__": "example"}
        self.pending = [
            example
            for example in read_examples(page)
            if not example.is_script and not get_skip_reason(example)
        ]

    def run_through(self, last_example):
        """Run ``last_example``, after any earlier examples that have not run yet."""
        while last_example in self.pending:
            example = self.pending.pop(0)
            source = "\n" * (example.line_number - 1) + example.source
            exec(compile(source, str(example.page), "exec"), self.namespace)


@pytest.fixture(scope="module")
def get_page_runner(tmp_path_factory):
    """Return a function from an example to a runner that has yet to run it."""
    runner = None

    def get_runner(example):
        nonlocal runner
        if runner is None or example not in runner.pending:
            runner = PageRunner(example.page, tmp_path_factory.mktemp(example.page.stem))
        return runner

    return get_runner


def raise_on_process_start(process):
    pytest.fail(
        "The example starts a worker process, which would run it again if it were saved as a "
        'script. Put it under `if __name__ == "__main__":`, or use one process.'
    )


@pytest.mark.parametrize(
    "example", EXAMPLES, ids=lambda example: f"{example.page.stem}-{example.line_number}"
)
def test_example_runs(example, get_page_runner, tmp_path, monkeypatch):
    if reason := get_skip_reason(example):
        pytest.skip(f"{example.page.name}:{example.line_number} {reason}")
    if example.is_script:
        (tmp_path / "example.py").write_text(example.source, encoding="utf-8")
        subprocess.run([sys.executable, "example.py"], cwd=tmp_path, check=True, timeout=300)
        return
    runner = get_page_runner(example)
    monkeypatch.chdir(runner.directory)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)  # on two CPUs, PyMC defaults to one process
    monkeypatch.setattr(BaseProcess, "start", raise_on_process_start)
    runner.run_through(example)


def test_every_python_block_is_collected():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    assert len(re.findall(r"```\s?py", text)) == len(EXAMPLES)
    assert text.count("<!-- needs:") == sum(bool(example.requirements) for example in EXAMPLES)


def get_public_names(module):
    """Return ``module.__all__`` or, without that, the public functions that its package defines."""
    if hasattr(module, "__all__"):
        return set(module.__all__)
    return {
        name
        for name, value in vars(module).items()
        if isfunction(value) and value.__module__.startswith(module.__name__) and name[0] != "_"
    }


@pytest.mark.parametrize(
    "package", ["", ".plots", ".plots.type2", ".samplers", ".studies", ".type2", ".cosmography"]
)
def test_api_page_lists_exactly_the_public_names(package):
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    section = text.split(f"## `fastladder{package}`\n")[1].split("\n## ")[0]
    listed = set(re.findall(r"`(\w+)`", section)) - {"CobayaLadder"}  # it exists only with Cobaya
    assert listed == get_public_names(import_module(f"fastladder{package}"))


def test_troubleshooting_quotes_existing_messages():
    text = (ROOT / "docs" / "troubleshooting.md").read_text(encoding="utf-8")
    first_cells = re.findall(r"^\| (.*?) \|", text.split("## Results that")[0], re.MULTILINE)
    quoted = re.findall(r"`([^`]+)`", "\n".join(first_cells))
    strings = "\n".join(
        node.value
        for path in Path(files("fastladder")).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    assert len(quoted) > 30
    assert [message for message in quoted if message not in strings] == []


def test_extending_page_names_existing_files():
    text = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
    paths = re.findall(r"`([\w/]+\.py)`", text)
    in_kernels = [path.removeprefix("kernels/") for path in paths if path.startswith("kernels/")]
    in_package = [path for path in paths if not path.startswith("kernels/")]
    for package, named in ("fastladder_kernels", in_kernels), ("fastladder", in_package):
        assert named
        assert [path for path in named if not files(package).joinpath(path).is_file()] == []


def test_docstring_examples_are_collected_recursively():
    assert {"fastladder", "fastladder.cosmography", "fastladder.type2.model"} <= set(PROMPTS)


@pytest.mark.parametrize("module", PROMPTS)
def test_docstring_examples(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = doctest.testmod(import_module(module), verbose=False)
    assert result.failed == 0
    assert result.attempted == PROMPTS[module], "doctest did not collect some of these examples"
