"""The manual's code runs, and the layout is as it says."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import matplotlib
import pytest

from examples import exact_against_stochastic

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CORE = [
    "algorithms",
    "ipm",
    "losses",
    "rows",
    "arrays.py",
    "blocks.py",
    "chunk.py",
    "lazy.py",
    "paired.py",
    "model.py",
    "options.py",
    "report.py",
]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page) and page.stem != "adding-a-loss"],
    ids=lambda page: page.name,
)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "page"}
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_a_new_loss_costs_one_file(tmp_path):
    source, usage = blocks(ROOT / "docs" / "adding-a-loss.md")
    (tmp_path / "xexp.py").write_text(source, encoding="utf-8")
    finds_it = f"import cvx_sa.losses; cvx_sa.losses.__path__.append({str(tmp_path)!r})\n"

    def run(script):
        return subprocess.run(
            [sys.executable, "-X", "utf8", "-c", script], cwd=ROOT, check=True, capture_output=True
        ).stdout.decode()

    assert "XExp" not in run(usage)
    assert "XExp" in run(finds_it + usage)


def test_the_numerical_core_does_not_import_cvxpy():
    package = ROOT / "cvx_sa"
    allowed = {f"cvx_sa.{Path(name).stem}" for name in CORE} | {"cvx_sa.plots"}
    for path in (path for path in package.rglob("*.py") if path.relative_to(package).parts[0] in CORE):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            for module in [node.module] if isinstance(node, ast.ImportFrom) else modules:
                top = module.split(".")
                assert top[0] != "cvxpy" and (top[0] != "cvx_sa" or ".".join(top[:2]) in allowed), (
                    path,
                    module,
                )
                assert not module.startswith("scipy.optimize"), path


def test_the_first_example_agrees_with_clarabel():
    ours, exact = exact_against_stochastic.main(rows=1000, features=5).rows
    assert ours.objective == pytest.approx(exact.objective, rel=1e-6)
