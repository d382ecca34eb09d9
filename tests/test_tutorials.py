"""Run the tutorials, open them as notebooks, and check the claims in their text."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import jupytext
import pytest

TUTORIAL_DIRECTORY = Path(__file__).parents[1] / "docs" / "tutorials"
render = SimpleNamespace(**runpy.run_path(str(TUTORIAL_DIRECTORY / "render.py")))


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Return a function that runs a tutorial, checks its stored output and returns its globals."""
    monkeypatch.chdir(tmp_path)

    def run_page(name):
        namespace = {"__name__": "tutorial"}
        for cell, printed, figure in render.run_cells(TUTORIAL_DIRECTORY / f"{name}.md", namespace):
            # Draws differ between processors, so each test checks its own numbers.
            assert extract_words(printed) == extract_words(cell["printed"] or ""), "run render.py"
            assert (figure is None) == (cell["image"] is None)
            if figure is not None:
                assert (TUTORIAL_DIRECTORY / cell["image"]).is_file()
                figure.draw_without_rendering()
        return SimpleNamespace(**namespace)

    return run_page


def extract_words(text):
    return set(re.findall(r"\b[A-Za-z_]{3,}\b", text))


@pytest.mark.parametrize("page", render.TUTORIALS, ids=lambda page: page.stem)
def test_notebook_cells_match_executed_cells(page):
    notebook = jupytext.reads(jupytext.writes(jupytext.read(page), "ipynb"), "ipynb")
    code = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    cells = render.CELL.finditer(page.read_text(encoding="utf-8"))
    assert code == [cell["code"].rstrip() for cell in cells]
    assert notebook.metadata.kernelspec.name == "python3"


def test_every_tutorial_has_a_test():
    assert all(f"test_{page.stem}" in globals() for page in render.TUTORIALS)


def test_render_replaces_output_and_figures(tmp_path):
    page = tmp_path / "page.md"
    drawing = "```python\nfrom matplotlib.figure import Figure\nFigure()\n```\n\n![](a.png)\n"
    stale = "```python\nprint(1)\n1 + 1\n```\n\n```text\nold\n```\n"
    page.write_text(f"{stale}\nText\n\n{drawing}")
    render.render(page)
    assert page.read_text() == stale.replace("old", "1\n2") + f"\nText\n\n{drawing}"
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_first_fit(run):
    page = run("first_fit")
    assert page.gaussian.h0.mean - 72 > 2 * page.gaussian.h0.sd
    assert page.robust.h0.sd > 1.5 * page.fit.h0.sd
    for name in "H0", "s":
        estimate = page.fit.estimate(name)
        assert abs(estimate.mean - page.ladder.truth[name]) < estimate.sd


def test_own_cepheids(run):
    page = run("own_cepheids")
    assert page.ladder.source.simulated
    assert abs(page.fit.h0.mean - 70) < page.fit.h0.sd
    assert page.worst.iloc[0]["host"] == "a"
    assert page.worst.iloc[0]["residual"] == pytest.approx(-2, abs=0.3)
    joined = page.fl.Model(page.joined, selection="shared").fit().estimate("mu_e")
    assert abs(joined.mean - 32.5) < joined.sd < page.covariance["e"]["e"] ** 0.5


def test_new_term(run):
    page = run("new_term")
    before, after = page.base.fit().h0, page.fit.h0
    assert abs(after.mean - 68) < after.sd < before.mean - 68
    assert after.sd > before.sd
    _, known, wide = page.table["ln_B"]
    assert 1.9 < known - wide < 2.31
    assert 0 < page.evidences["ln_B"]["free location"] < known
    assert page.scan.best == pytest.approx(32, abs=0.2)
    assert page.scan.local_p_value < page.scan.global_p_value < 0.05


@pytest.mark.public_data("r22", "pantheon_plus")
def test_pantheon_plus(run):
    page = run("pantheon_plus")
    assert page.fit.estimate("Omega_m").mean == pytest.approx(0.334, abs=0.018 / 4)
    lcdm, wcdm, *stars = (fit.h0.mean for fit in page.fits.values())
    assert all(abs(h0 - lcdm) > abs(wcdm - lcdm) for h0 in stars)
    assert page.constrained.estimate("w0").sd < page.wcdm_fit.estimate("w0").sd / 2


def test_cluster(run):
    pytest.importorskip("distributed")
    page = run("cluster")
    assert page.null.p_value < 0.05
    assert (page.run.delta_h0 == page.null.delta_h0).all()
