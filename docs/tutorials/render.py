"""Run the tutorials, and write their output into the pages and ``docs/figures``.

    python docs/tutorials/render.py [PAGE.md ...]

A cell is a Python block. Its printed output goes into a text block below it. If its last value is a
figure, that is saved as the next image to which the page links.
"""

import ast
import contextlib
import io
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure
from PIL import Image

TUTORIALS = sorted(Path(__file__).resolve().parent.glob("*.md"))
CELL = re.compile(
    r"^```python\n(?P<code>.*?)^```\n"
    r"(?:\n```text\n(?P<printed>.*?)^```\n)?"
    r"(?P<link>\n!\[[^\]]*\]\((?P<image>[^)]+)\)\n)?",
    re.DOTALL | re.MULTILINE,
)
_DOTS_PER_INCH = 100
_COLOUR_COUNT = 96


class CellOutput(NamedTuple):
    """A cell of a page, and what a notebook would show for it."""

    cell: re.Match[str]
    printed: str
    figure: Figure | None


def _evaluate_cell(code: str, page: Path, namespace: dict[str, Any]) -> Any:
    """Run ``code``, and return the value of its last statement if that is an expression."""
    module = ast.parse(code)
    last = module.body[-1]
    if not isinstance(last, ast.Expr):
        exec(compile(module, str(page), "exec"), namespace)
        return None
    module.body.pop()
    exec(compile(module, str(page), "exec"), namespace)
    return eval(compile(ast.Expression(last.value), str(page), "eval"), namespace)


def run_cells(page: Path, namespace: dict[str, Any]) -> Iterator[CellOutput]:
    """Run the cells of ``page`` in the working directory, and yield the output of each."""
    text = page.read_text(encoding="utf-8")
    for cell in CELL.finditer(text):
        lines_above = "\n" * text.count("\n", 0, cell.start("code"))
        display_options = pd.option_context("display.width", 110, "display.max_columns", 20)
        with contextlib.redirect_stdout(io.StringIO()) as printed, display_options:
            value = _evaluate_cell(lines_above + cell["code"], page, namespace)
            figure = value if isinstance(value, Figure) else None
            if figure is None and value is not None:
                print(repr(value))
        yield CellOutput(cell, printed.getvalue(), figure)


def _save_quantised_png(figure: Figure, path: Path) -> None:
    full = io.BytesIO()
    figure.savefig(full, format="png", dpi=_DOTS_PER_INCH)
    image = Image.open(full).convert("RGB")
    image.quantize(_COLOUR_COUNT, Image.Quantize.FASTOCTREE).save(path, optimize=True)


def render(page: Path) -> None:
    """Run ``page`` in an empty directory, and replace its output and figures."""
    cells = {}
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for cell, printed, figure in run_cells(page, {"__name__": "tutorial"}):
            if figure is not None:
                _save_quantised_png(figure, page.parent / cell["image"])
            lines = "".join(f"{line.rstrip()}\n" for line in printed.splitlines())
            output = f"\n```text\n{lines}```\n" if lines else ""
            cells[cell.start()] = f"```python\n{cell['code']}```\n{output}{cell['link'] or ''}"
    text = CELL.sub(lambda cell: cells[cell.start()], page.read_text(encoding="utf-8"))
    page.write_text(text, encoding="utf-8", newline="\n")


if __name__ == "__main__":
    for name in sys.argv[1:] or TUTORIALS:
        render(Path(name).resolve())
