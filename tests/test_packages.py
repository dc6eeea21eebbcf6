"""Which package may import which, and what the command line loads to answer a question."""

import ast
import subprocess
import sys
import tomllib

import pytest

from tests.analysis.traces import GEMM, Process, write
from tests.support import ROOT

# What instrumentation writes is described in these modules, which are free of torch.
FORMATS = [f"instrumentation.{name}" for name in ("schema", "labels", "liveness", "flight_recorder", "snapshot")]
# package: (what it may import of moescope, the libraries that it never imports)
RULES = {
    "instrumentation": ((), ("duckdb", "plotly", "streamlit")),
    "planning": ((), ("torch", "duckdb", "plotly", "streamlit")),
    "trainer": (("instrumentation", "planning"), ("duckdb", "plotly", "streamlit")),
    "checks": (("trainer", "instrumentation", "planning"), ("duckdb", "plotly", "streamlit")),
    "analysis": (("planning", *FORMATS), ("torch", "plotly", "streamlit")),
    "workflows": (("analysis", "planning"), ("torch", "plotly", "streamlit")),
    "dashboard": (("analysis",), ("torch", "duckdb")),
}


def breaches(package, code):
    packages, banned = RULES[package]
    allowed = [f"moescope.{name}." for name in (package, *packages)]
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = "." * node.level + f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in (prefix + alias.name for alias in node.names):
                top = name.split(".")[0]
                if top in ("", *banned) or (top == "moescope" and not f"{name}.".startswith(tuple(allowed))):
                    yield name


@pytest.mark.parametrize("package", RULES)
def test_a_package_imports_only_what_the_table_allows(package):
    files = list((ROOT / package).rglob("*.py"))
    assert len(files) > 1
    assert [f"{file.relative_to(ROOT)}: {name}" for file in files for name in breaches(package, file.read_text())] == []


def test_the_check_sees_a_breach_however_it_is_written():
    code = "import torch.nn\ndef f():\n from moescope.instrumentation import labels, nsys\n from ..trainer import job"
    assert list(breaches("analysis", code)) == ["torch.nn", "moescope.instrumentation.nsys", "..trainer.job"]


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {file.parent for package in (*RULES, "cli", "skills") for file in (ROOT / package).rglob("*.py")}
    assert sorted(listed) == sorted(".".join(("moescope", *folder.relative_to(ROOT).parts)) for folder in folders)


def test_ranking_kernels_loads_neither_torch_nor_the_dashboard(tmp_path):
    source = write(tmp_path, "nsight", Process().kernel(GEMM, 0, 10))
    command = [sys.executable, "-X", "importtime", "-m", "moescope.cli", "kernels", source]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rsplit("|", 1)[-1].strip() for line in done.stderr.splitlines()}
    assert GEMM in done.stdout and "duckdb" in loaded and not loaded & {"torch", "streamlit", "plotly"}
