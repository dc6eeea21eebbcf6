"""moescope installed away from the checkout, beside only the packages that it declares."""

import os
import shutil
import socket
import subprocess
import sys
import time
import tomllib
import urllib.request
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.analysis.traces import GEMM, Process, write
from tests.support import ROOT, absent, program

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet"]


def run(*command, status=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    return done


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """A wheel built from a copy of the tree, and one that pip builds from that copy's git URL."""
    folder, git = tmp_path_factory.mktemp("build"), program("git")
    if not (ROOT / ".git").exists():
        absent("this is not a git checkout")
    tree = folder / "tree"
    for name in run(git, "ls-files", "-co", "--exclude-standard", cwd=ROOT).stdout.splitlines():
        if (ROOT / name).is_file():
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tree / name)
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy"]):
        run(git, "-c", "user.name=test", "-c", "user.email=test@example.invalid", *command, cwd=tree)
    for kind, place in (("git", f"git+{tree.as_uri()}"), ("wheel", tree)):
        run(*PIP, "wheel", "--no-deps", "--no-build-isolation", "--no-cache-dir", "-w", folder / kind, place)
    return {kind: next((folder / kind).glob("*.whl")) for kind in ("git", "wheel")}


def install(wheel, folder, requirements):
    """A new environment with the wheel, and links to the packages that these requirements bring. Nothing is fetched."""
    venv.create(folder, symlinks=True)
    site = next(folder.glob("lib/python*/site-packages"))
    pending, seen = [(Requirement(text), "") for text in requirements], set()
    while pending:
        wanted, extra = pending.pop()
        if (wanted.marker and not wanted.marker.evaluate({"extra": extra})) or str(wanted) in seen:
            continue
        seen.add(str(wanted))
        package = metadata.distribution(wanted.name)
        pending += [(Requirement(text), extra) for text in package.requires or [] for extra in ("", *wanted.extras)]
        for top in {line.split("/")[0].split(",")[0] for line in package.read_text("RECORD").splitlines()}:
            if top not in ("..", "__pycache__") and not (site / top).exists():
                (site / top).symlink_to(package.locate_file(top))
    run(*PIP, "--python", folder / "bin/python", "install", "--no-deps", "--no-index", wheel)
    return folder / "bin/moescope"


def test_without_the_train_extra_questions_and_the_dashboard_work_and_train_names_it(wheels, tmp_path):
    moescope = install(wheels["git"], tmp_path / "env", PROJECT["dependencies"])
    trace = write(tmp_path / "trace", "nsight", Process().range("forward", 0, 9).kernel(GEMM, 10, 20, launch=5))
    assert GEMM in run(moescope, "kernels", trace, cwd=tmp_path).stdout
    assert "moescope[train]" in run(moescope, "train", "tiny-qwen3", status=2, cwd=tmp_path).stderr
    assert "moescope[train]" in run(moescope, "doctor", cwd=tmp_path).stdout
    run(moescope, "skills", "install", tmp_path / "skills", cwd=tmp_path)
    assert len({file.parent.name for file in (tmp_path / "skills").rglob("SKILL.md")}) == 16
    run(moescope, "monitoring", tmp_path / "monitoring", cwd=tmp_path)
    assert (tmp_path / "monitoring/alert_rules.yml").exists()
    run(moescope, "report", trace, "--out", "report.html", cwd=tmp_path)
    assert GEMM in (tmp_path / "report.html").read_text()

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = subprocess.Popen([moescope, "dashboard", trace, "--port", str(port), "--no-browser"], cwd=tmp_path)
    try:
        assert served(f"http://127.0.0.1:{port}/_stcore/health", server) == b"ok"
    finally:
        server.terminate()
        server.wait()


def served(url, server):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(600):
        assert server.poll() is None
        try:
            return opener.open(url).read()
        except OSError:
            time.sleep(0.2)
    return None


@pytest.mark.parametrize("kind", ["wheel", pytest.param("git", marks=pytest.mark.exhaustive)])
def test_the_demo_runs_from_an_install(wheels, tmp_path, kind):
    requirements = PROJECT["dependencies"] + PROJECT["optional-dependencies"]["train"]
    moescope = install(wheels[kind], tmp_path / "env", requirements)
    # The tests' own environment stays off the path.
    path = [entry for entry in os.environ["PATH"].split(os.pathsep) if Path(entry) != Path(sys.executable).parent]
    done = run(
        moescope,
        "demo",
        "--out",
        "demo",
        "--no-dashboard",
        cwd=tmp_path,
        env=os.environ | {"PATH": os.pathsep.join(path)},
    )
    for shown in ("kernel_name", "assignments", "pipeline_bubble", "PASS"):
        assert shown in done.stdout
    query = "SELECT arg_max(loss, step) / arg_min(loss, step) FROM metrics"
    assert float(run(moescope, "sql", "demo", query, "--format", "csv", cwd=tmp_path).stdout.split()[-1]) < 0.7
