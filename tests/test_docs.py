"""The Python blocks of the README and the docs, the quickstart and the notebooks all run."""

import os
import re
import runpy
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from support import slow

import rpropx

QUICK_COMPILE = True
ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.S | re.M)


@slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_python_blocks(page, tmp_path, monkeypatch, configure):
    configure(jax_enable_x64=False)  # A page may turn it on, and this turns it off afterwards.
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in BLOCK.findall(page.read_text("utf-8")):
        exec(compile(block, page.name, "exec"), namespace)


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_api_page_names_every_export():
    text = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [name for name in rpropx.__all__ if not re.search(rf"\b{name}\b", text)] == []


@slow
def test_quickstart(capsys):
    runpy.run_path(str(ROOT / "examples" / "quickstart.py"))
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert len(rows) == 4 and rows[0][0] == "rpropx.irprop_plus"
    assert all(float(row[-2]) < 0.06 and float(row[-1].rstrip("%")) > 95 for row in rows)


@slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.stem)
def test_notebook(path):
    def figures(notebook):
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        return sum("image/png" in output.get("data", {}) for output in outputs)

    notebook = nbformat.read(path, as_version=4)
    committed = figures(notebook)
    env = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    if path.stem not in ("3_pinn", "5_sensitivity"):  # The others mostly compile.
        env["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    client = NotebookClient(notebook, timeout=600, resources={"metadata": {"path": path.parent}})
    assert figures(client.execute(env=env)) == committed > 0
