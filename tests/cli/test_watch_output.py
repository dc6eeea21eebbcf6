"""`watch` refuses a file that it cannot write, and loses no alert when one fails later."""

import json
import shutil
import subprocess
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from moescope.cli import watch
from moescope.cli.main import app
from moescope.planning.errors import InputError
from tests.analysis.live.support import make_run, write_beat

FAILURE = {"kind": "error", "message": "the disk is full", "time": 1, "position": {}}


@pytest.fixture
def run(tmp_path):
    write_beat(make_run(tmp_path / "run", ranks=1), 0, stall_after_s=10**6, interval_s=10**6)
    return tmp_path / "run"


@pytest.fixture
def watched(monkeypatch):
    """Runs `watch` with one of `between` in place of each pause, and interrupts it when they run out."""

    def start(*words, between=()):
        actions = list(between)

        def pause(seconds):
            if not actions:
                raise KeyboardInterrupt
            actions.pop(0)()

        monkeypatch.setattr(watch, "time", SimpleNamespace(sleep=pause))
        done = CliRunner().invoke(app, ["watch", *map(str, words)])
        assert not actions, done.exception
        return done

    return start


def crash(run):
    write_beat(run, 0, ended="failed", failure=FAILURE)


def causes(text):
    return [json.loads(line)["cause"] for line in text.splitlines() if line.startswith("{")]


@pytest.mark.parametrize("flag", ["--out", "--prometheus"])
def test_a_file_that_cannot_be_written_is_refused_before_the_first_poll(watched, run, tmp_path, flag):
    crash(run)
    (tmp_path / "file").touch()
    done = watched(run, flag, tmp_path / "file/alerts", "--on-alert", f"touch {tmp_path}/paged")
    assert isinstance(done.exception, InputError) and not (tmp_path / "paged").exists()
    assert (
        str(done.exception) == f"{tmp_path}/file/alerts cannot be written: Not a directory. Name another with {flag}."
    )


def test_a_file_inside_a_run_that_does_not_exist_yet_leaves_that_folder_to_the_trainer(watched, tmp_path):
    run = tmp_path / "run"
    done = watched(run, "--out", run / "alerts.jsonl", "--prometheus", run / "metrics.prom")
    assert "holds no run yet" in done.stderr and list(tmp_path.iterdir()) == []


def test_out_is_appended_to(watched, run, tmp_path):
    crash(run)
    for _ in range(2):
        done = watched(run, "--once", "--out", tmp_path / "logs/alerts.jsonl")
        assert (done.exit_code, done.stdout) == (1, "")
    assert causes((tmp_path / "logs/alerts.jsonl").read_text()) == ["crash", "crash"]


def test_when_the_files_fail_later_the_alert_is_sent_at_once_and_written_when_they_are_back(watched, run, tmp_path):
    logs, paged = tmp_path / "logs", tmp_path / "paged"

    def lose_the_disk():
        shutil.rmtree(logs)
        logs.touch()
        crash(run)

    def check_the_page():
        assert causes(paged.read_text()) == ["crash"]

    files = ["--out", logs / "alerts.jsonl", "--prometheus", logs / "metrics.prom"]
    done = watched(run, *files, "--on-alert", f"cat >> {paged}", between=[lose_the_disk, check_the_page, logs.unlink])
    assert causes(paged.read_text()) == causes(done.stderr) == causes((logs / "alerts.jsonl").read_text()) == ["crash"]
    assert done.stderr.count("alerts.jsonl cannot be written") == done.stderr.count("prom cannot be written") == 1
    assert f'moescope_alert{{cause="crash",run="{run}"}} 1.0' in (logs / "metrics.prom").read_text()


def test_a_command_that_cannot_be_started_is_tried_at_the_next_poll(watched, run, monkeypatch):
    sent = []

    def no_memory(*words, **options):
        raise OSError(12, "Cannot allocate memory")

    def record(*words, input, **options):
        sent.append(input)
        return SimpleNamespace(returncode=0)

    crash(run)
    monkeypatch.setattr(subprocess, "run", no_memory)
    between = [lambda: monkeypatch.setattr(subprocess, "run", record), lambda: None]
    done = watched(run, "--on-alert", "page-me", between=between)
    assert causes("".join(sent)) == causes(done.stdout) == ["crash"] and "Cannot allocate memory" in done.stderr
