"""The manual is true: its `sh` blocks run, its other commands exist, and its links lead somewhere."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from moescope.cli.main import app
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "AGENTS.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def pages(chosen=lambda page: True):
    return pytest.mark.parametrize("page", list(filter(chosen, PAGES)), ids=lambda page: page.stem)


@pages(lambda page: blocks(page, "sh"))
def test_the_commands_run_as_written(page, tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    script = "\n".join(blocks(page, "sh"))
    done = subprocess.run(
        ["bash", "-exc", script], cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]


@pages()
def test_commands_that_need_a_cluster_or_a_users_files_name_real_options(page):
    for line in "".join(blocks(page, "bash")).replace("\\\n", " ").splitlines():
        if not (called := re.match(r"\s*moescope ([a-z].*?)(?: -- | #| \| |$)", line)):
            continue
        command, words = typer.main.get_command(app), re.sub(r"\"[^\"]*\"|'[^']*'", "", called[1]).split()
        while hasattr(command, "commands"):
            assert words[0] in command.commands, line
            command = command.commands[words.pop(0)]
        known = {"--help", *(name for option in command.params for name in (*option.opts, *option.secondary_opts))}
        assert {word.split("=")[0] for word in words if word.startswith("--")} <= known, line


@pages()
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_command_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    assert [
        name for name in typer.main.get_command(app).commands if not re.search(rf"(`|moescope ){name}\b", manual)
    ] == []


def test_the_public_names_are_those_documented():
    page = (ROOT / "docs/python.md").read_text()
    documented = {
        (module, name)
        for module, body in re.findall(r"^## `(moescope[\w.]+)`\n(.*?)(?=^## |\Z)", page, re.MULTILINE | re.DOTALL)
        for first_cell in re.findall(r"^\| (`.*?) \|", body, re.MULTILINE)
        for name in re.findall(r"`(\w+)", first_cell)
    }
    packages = ("analysis", "cli", "dashboard", "instrumentation", "planning", "trainer", "workflows")
    declaring = [
        file for package in packages for file in (ROOT / package).rglob("*.py") if "\n__all__" in file.read_text()
    ]
    names = (".".join(("moescope", *file.relative_to(ROOT).with_suffix("").parts)) for file in declaring)
    modules = [importlib.import_module(name.removesuffix(".__init__")) for name in names]
    assert {(module.__name__, name) for module in modules for name in module.__all__} == documented
    assert all(callable(getattr(module, name)) for module in modules for name in module.__all__)
