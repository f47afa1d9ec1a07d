"""The examples in the docs, the docstrings and examples/ run, and print what they show."""

import doctest
import importlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def find_code_blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_code_blocks(page, "pycon")], ids=lambda page: page.name
)
def test_examples_in_the_docs(page, tmp_path, monkeypatch):
    if page.name == "gpu.md":
        pytest.importorskip("triton")
    monkeypatch.chdir(tmp_path)
    failed, tried = doctest.testfile(str(page), module_relative=False, encoding="utf-8")
    assert tried and not failed


@pytest.mark.parametrize("module", ["kdtree", "textbook", "neighbors", "jit"])
def test_docstrings(module):
    failed, tried = doctest.testmod(importlib.import_module(f"kdnn.{module}"), extraglobs={"np": np})
    assert tried and not failed


def test_the_readme(capsys):
    exec("".join(find_code_blocks(PAGES[0], "python")), {})
    assert capsys.readouterr().out.endswith("[ True]\n")


def test_commands_in_the_docs(run_kdnn, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True)
    commands = "".join(find_code_blocks(ROOT / "docs" / "command-line.md", "console")).split("$ kdnn ")[1:]
    assert commands
    for command, _, expected in (each.partition("\n") for each in commands):
        result = run_kdnn(command)
        assert result.status == 0 and doctest.OutputChecker().check_output(expected, result.out, doctest.ELLIPSIS), (
            result
        )


def test_links_name_existing_files():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8"))]
    assert links and not [link for page, link in links if not (page.parent / link).exists()]


@pytest.mark.parametrize(
    ("name", "expected_output", "figure_count"),
    [
        ("lidar_window", "sweep 40: 200,000 points", 0),
        ("rrt", "A path of", 1),
        ("figures", "", 5),
        ("dask_cluster", "accuracy 0.99", 0),
    ],
)
def test_examples(name, expected_output, figure_count, tmp_path):
    process = subprocess.run(
        [sys.executable, ROOT / "examples" / f"{name}.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0 and expected_output in process.stdout, process.stderr
    assert len(list(tmp_path.glob("*.png"))) == figure_count
