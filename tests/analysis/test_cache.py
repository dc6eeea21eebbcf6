import os
import shutil
import subprocess
import sys
import tempfile

import pytest

from moescope.analysis.sources import cache, database
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.kernels import heavy_kernels
from moescope.planning.errors import InputError
from tests.analysis.traces import GEMM, Process, write
from tests.support import ROOT, ask, moescope


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MOESCOPE_CACHE", str(tmp_path / "cache"))


def trace(folder, length=10):
    return write(folder, "kineto", Process().kernel(GEMM, 0, length)) / "trace0.json"


def total_ms(path, progress=lambda message: None):
    return heavy_kernels(Source(path, progress)).rows[0]["total_time_ms"]


def test_other_users_cannot_read_what_was_converted(tmp_path, monkeypatch):
    monkeypatch.setenv("MOESCOPE_CACHE", str(tmp_path / "common"))
    cache.value(cache.folder("0" * 32) / "value", lambda: 1)
    assert [folder.stat().st_mode & 0o777 for folder in (tmp_path / "common").iterdir()] == [0o700]


def test_content_is_converted_once_wherever_it_lies_and_again_when_it_changes(tmp_path):
    messages, file = [], trace(tmp_path / "a")
    assert total_ms(file, messages.append) == total_ms(trace(tmp_path / "b"), messages.append) == 0.01
    assert messages == ["Reading trace0.json"]
    before = file.stat()
    trace(tmp_path / "a", 20)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))  # The same size and time, as `cp -p` may leave.
    assert total_ms(file) == 0.02


def test_code_that_would_read_a_trace_differently_does_not_meet_the_old_conversion(tmp_path):
    """As after an upgrade: a copy of the package, in which one kernel has changed its class."""
    package = tmp_path / "upgrade/moescope"
    for name in ("analysis", "cli", "instrumentation", "planning", "workflows"):
        shutil.copytree(ROOT / name, package / name, ignore=shutil.ignore_patterns("__pycache__"))
    with open(package / "analysis/sources/derived/classes.py", "a") as file:
        file.write("\ndef kernel_class(name, *rest):\n    return 'attention'\n")
    file, query = trace(tmp_path / "a"), "SELECT class FROM kernels"
    assert ask("sql", file, query)["rows"] == [{"class": "gemm"}]
    upgraded = os.environ | {"PYTHONPATH": str(package.parent)}
    assert moescope("sql", file, query, "--format=csv", env=upgraded).stdout.split() == ["class", "attention"]


def test_what_other_versions_left_is_pruned_too(tmp_path):
    (left := tmp_path / "cache/v2" / ("0" * 32)).mkdir(parents=True)
    (left / "tables").write_text("stale")
    cache.prune(0, spare_s=0)
    assert not left.exists()


def test_the_next_question_removes_the_spill_folder_of_a_killed_one_only(tmp_path, monkeypatch):
    dead_pid = 2**30  # Above what any system hands out.
    names = {"killed": f"{dead_pid}-a", "just written": f"{dead_pid}-b", "idle": f"{os.getpid()}-c"}
    folders = {case: tmp_path / f"moescope-spill-{name}" for case, name in names.items()}
    for case, folder in folders.items():
        folder.mkdir()
        (folder / "block.tmp").touch()
        os.utime(folder, (0, 0))
        if case != "just written":
            os.utime(folder / "block.tmp", (0, 0))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    database._remove_abandoned_spills.cache_clear()
    with database.connect() as db:
        [(spill,)] = db.execute("SELECT current_setting('temp_directory')").fetchall()
    assert spill.startswith(f"{tmp_path}/moescope-spill-{os.getpid()}-")
    assert [case for case, folder in folders.items() if folder.exists()] == ["just written", "idle"]


def test_a_killed_conversion_leaves_nothing_trusted_and_two_at_once_agree(tmp_path):
    file = trace(tmp_path / "a")
    die = (
        "import os, sys; from moescope.analysis.sources.readers import kineto; from moescope.cli.main import main\n"
        "kineto._about = lambda *args: os._exit(9); main()"
    )
    assert subprocess.run([sys.executable, "-c", die, "kernels", file], capture_output=True).returncode == 9
    command = [sys.executable, "-m", "moescope.cli", "kernels", file, "--format", "csv"]
    both = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) for _ in range(2)]
    wanted = f"kernel_name,total_time_ms,instances,mean_time_ms\n{GEMM},0.01,1,0.01\n"
    assert [process.communicate()[0] for process in both] == [wanted, wanted]


def test_the_least_recently_used_make_room_and_clearing_spares_other_files(tmp_path, monkeypatch):
    old, new = trace(tmp_path / "old", 1), trace(tmp_path / "new", 2)
    for age, file in enumerate((old, new)):
        total_ms(file)
        os.utime(cache.folder(cache.digest(file)), (age, age))
    monkeypatch.setenv("MOESCOPE_CACHE_GB", str((sum(size for _, size, _ in cache.entries()) - 1000) / 1e9))
    total_ms(trace(tmp_path / "third", 3))
    assert [cache.folder(cache.digest(file)).exists() for file in (old, new)] == [False, True]
    cache.folder("thesis.tex").write_text("mine")
    assert ask("cache", "--clear")["rows"][0]["entries"] == 0
    assert cache.folder("thesis.tex").read_text() == "mine"


def test_a_cache_that_cannot_be_made_names_the_setting(tmp_path, monkeypatch):
    monkeypatch.setenv("MOESCOPE_CACHE", str(trace(tmp_path / "a") / "under a file"))
    with pytest.raises(InputError, match="Set MOESCOPE_CACHE"):
        total_ms(tmp_path / "a")


def test_the_command_line_keeps_an_answer_until_an_option_or_a_file_changes(tmp_path):
    def answer(*options):
        command = [sys.executable, "-X", "importtime", "-m", "moescope.cli", "kernels", tmp_path / "a", *options]
        done = subprocess.run([*command, "--format=csv"], capture_output=True, text=True, check=True)
        return done.stdout.splitlines()[1].split(",")[-3], " duckdb\n" in done.stderr

    trace(tmp_path / "a")
    assert [answer(), answer(), answer("--top=1")] == [("0.01", True), ("0.01", False), ("0.01", True)]
    trace(tmp_path / "a", 20)
    assert answer() == ("0.02", True)
