"""A fresh copy of a framework, and a Python environment that knows only that copy."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

from benchmarks.agents.trial import Trial, digest

# These hold the answers, the checks and the reference solutions.
SUITE = ("benchmarks/agents", "tests/benchmarks/agents", "docs/agent-tasks.md")


def framework_name(repo: Path) -> str:
    try:
        return tomllib.loads((repo / "pyproject.toml").read_text())["project"]["name"]
    except (OSError, ValueError, KeyError):
        return repo.name


def copy_tree(repo: Path, trial: Trial) -> None:
    """The files that git does not ignore, without the history, which would hold what is taken out."""
    listing = ["git", "-C", str(repo), "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    if (repo / ".git").exists():
        names = subprocess.run(listing, capture_output=True, text=True, check=True).stdout.split("\0")[:-1]
    else:
        names = [entry.name for entry in repo.iterdir()]
    for name in names:
        source, target = repo / name, trial.repo / name
        if any(Path(name).is_relative_to(hidden) for hidden in SUITE) or not os.path.lexists(source):
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir() and not source.is_symlink():  # A submodule, or any folder of a tree without git.
            shutil.copytree(
                source, target, symlinks=True, ignore=shutil.ignore_patterns(".git", ".venv", "__pycache__")
            )
        else:
            shutil.copy(source, target, follow_symlinks=False)
    for hidden in SUITE:
        _remove(trial.repo / hidden)


def remove_skills(repo: Path) -> None:
    """Each folder that holds a SKILL.md, and the links that led to one."""
    for file in [Path(parent, "SKILL.md") for parent, _, names in os.walk(repo) if "SKILL.md" in names]:
        _remove(file if file.parent == repo else file.parent)
    for place in repo.glob(".*/skills"):
        _remove(place)


def hand_over(trial: Trial) -> None:
    """Note each file's digest, and make the copy a repository of one commit."""
    git = ["git", "-C", str(trial.repo), "-c", "user.name=suite", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    files = [Path(parent, name) for parent, _, names in os.walk(trial.repo) for name in names]
    trial.files = {str(file.relative_to(trial.repo)): digest(file) for file in files}
    for words in (["init", "-q"], ["add", "-A"], ["commit", "-q", "--no-verify", "-m", "Import the framework"]):
        subprocess.run([*git, *words], check=True, capture_output=True)


def make_environment(trial: Trial) -> None:
    """A virtual environment that sees this Python's libraries, so that no trial downloads torch, but no framework.

    They are linked outside the environment, where pip shadows a package and never uninstalls it.
    """
    venv.create(trial.env, symlinks=True)
    with (trial.env / "bin" / "activate").open("a") as script:
        script.write(f"\ndate +%s >> {shlex.quote(str(trial.shell_log))}\n")
    libraries = Path(trial.workspace, "libraries")
    libraries.mkdir()
    frameworks = re.compile(rf"__editable__|(moescope|{re.escape(trial.framework.replace('-', '_'))})\b", re.IGNORECASE)
    folders = [sysconfig.get_path(kind) for kind in ("purelib", "platlib")]
    folders += [path for path in sys.path if Path(path).name == "site-packages"]  # Those of an inherited environment.
    for folder in dict.fromkeys(folders):
        for entry in Path(folder).iterdir():
            if not frameworks.match(entry.name) and not os.path.lexists(libraries / entry.name):
                (libraries / entry.name).symlink_to(entry)
    # Without its own `pip`, the next one on the PATH would install into another Python.
    _script(trial.env / "bin" / "pip", 'import runpy\n\nrunpy.run_module("pip", run_name="__main__")\n')
    (_site_packages(trial) / "libraries.pth").write_text(f"{libraries}\n")
    for program in Path(sysconfig.get_path("scripts")).iterdir() if sys.prefix != sys.base_prefix else ():
        target = trial.env / "bin" / program.name
        if os.path.lexists(target) or frameworks.match(program.name) or not program.is_file():
            continue
        with program.open("rb") as file:
            first = file.readline(1024)
            if first.startswith(b"#!") and b"python" in first:
                _script(target, file.read().decode())
            else:
                target.symlink_to(program)


def install_moescope(trial: Trial) -> None:
    """What `pip install -e .` does to the copy, in no time."""
    settings, site = tomllib.loads((trial.repo / "pyproject.toml").read_text()), _site_packages(trial)
    (site / "moescope").mkdir()
    for package, folder in settings["tool"]["setuptools"]["package-dir"].items():
        site.joinpath(*package.split(".")).symlink_to(trial.repo / folder)
    version = settings["project"]["version"]
    (about := site / f"moescope-{version}.dist-info").mkdir()
    (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: moescope\nVersion: {version}\n")
    (about / "RECORD").write_text(f"{about.name}/METADATA,,\n{about.name}/RECORD,,\n")
    _script(
        trial.env / "bin" / "moescope", 'from moescope.cli.main import main\n\nif __name__ == "__main__":\n    main()\n'
    )


def _site_packages(trial: Trial) -> Path:
    return next(trial.env.glob("lib/python*/site-packages"))


def _script(file: Path, body: str) -> None:
    file.write_text(f"#!{file.with_name('python')}\n{body}")
    file.chmod(0o755)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
