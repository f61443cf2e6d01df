"""Every Python example in the docs runs as printed, and every link leads somewhere."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import torchtd

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(
        r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("page.py").write_text("\n".join(examples(page)), encoding="utf-8")
    runpy.run_path("page.py", run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_pages_are_those_of_the_source():
    pages = runpy.run_path(str(ROOT / "scripts" / "write_reference.py"))["pages"]()
    for path, text in pages.items():
        assert path.read_text(encoding="utf-8") == text, "run scripts/write_reference.py"


def test_every_public_name_has_a_docstring():
    modules = torchtd, torchtd.rules
    things = {name: getattr(module, name) for module in modules for name in module.__all__}
    assert [name for name, thing in things.items() if not thing.__doc__] == []


def test_a_type_checker_rejects_misspelt_and_mistyped_calls(tmp_path):
    lines = [
        "import torchtd",
        'torchtd.train("sarsa", "Taxi-v4", alpha="visits:1", n_envs=4, lam=[0.5, 0.9]).q',
        'torchtd.sweep(["sarsa"], alpha=[0.1, "visits:1"], trace=["replacing"])',
        "torchtd.train(alpah=0.1)",
        'torchtd.train(n_envs="many")',
        "torchtd.trian()",
    ]
    (tmp_path / "calls.py").write_text("\n".join(lines))
    flags = ["-m", "mypy", tmp_path / "calls.py"]  # with no flag of its own, it can use the cache
    said = subprocess.run([sys.executable, *flags], cwd=ROOT, capture_output=True, text=True).stdout
    assert set(re.findall(r"calls\.py:(\d+): error", said)) == {"4", "5", "6"}, said
