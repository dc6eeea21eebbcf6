"""A run's status from heartbeats written by hand, and from the lock for runs that have none."""

import json
import os
import shutil
import time

import pytest

from moescope.analysis.diagnosis.diagnose import diagnose
from moescope.analysis.diagnosis.incidents import incidents
from moescope.analysis.live.status import run_status
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.diff import diff
from moescope.analysis.timeline.steps import summary
from moescope.analysis.training.validate import validate
from moescope.instrumentation import liveness, schema
from moescope.planning.errors import InputError
from moescope.workflows.verdicts import verdict
from moescope.workflows.verdicts.diagnosis import check_diagnosis
from moescope.workflows.verdicts.runs import check_run, check_sound
from tests.analysis.live.support import make_run, write_beat, write_rows
from tests.support import ROOT

WAITS = {
    "call": "all_reduce",
    "collectives": {
        "groups": {"0": {"ranges": [[0, 2, 1]], "issued": 5}},
        "operations": [{"group": "0", "name": "all_reduce", "pending": True, "seq": 5}],
    },
}
IDLE = {"collectives": {"groups": {"0": {"ranges": [[0, 2, 1]], "issued": 4}}}}
SAVING = {"stage": "checkpoint", "excuse": "checkpoint", "excused_s": 1800}
FAILED = {"kind": "error", "message": "KeyError", "time": 1, "position": {"step": 9, "in_step": True}}
GAVE_UP = FAILED | {"kind": "timeout", "message": "RuntimeError: DeepEP error: CPU recv timeout"}

# Rank 0's and rank 1's heartbeat, the status, and the ranks that are named.
CASES = {
    "moving": ({}, {}, "running", []),
    "one rank moves, however slowly": (WAITS | {"still_s": 600}, {"still_s": 10}, "running", []),
    "steps are long": (WAITS | {"still_s": 60}, {"still_s": 60, "stall_after_s": 300}, "running", []),
    "never arrives": (WAITS | {"still_s": 16}, IDLE | {"still_s": 16}, "stalled", [1]),
    "saves": (WAITS | {"still_s": 900}, IDLE | SAVING | {"still_s": 900}, "running", []),
    "saves for ever": (WAITS | {"still_s": 1900}, IDLE | SAVING | {"still_s": 1900}, "stalled", [1]),
    "only the waiter is saving": (WAITS | SAVING | {"still_s": 16}, IDLE | {"still_s": 16}, "stalled", [1]),
    "one falls silent": (WAITS | {"still_s": 16}, {"age_s": 17}, "stalled", [1]),
    "saving holds up its heartbeat": (WAITS | {"still_s": 30}, SAVING | {"age_s": 30}, "running", []),
    "all fall silent": ({"age_s": 17}, {"age_s": 17}, "killed", [None]),
    "a wide job beats slowly": ({"age_s": 17, "interval_s": 8}, {"age_s": 17, "interval_s": 8}, "running", []),
    "fails while its peer waits": (WAITS, {"ended": "failed", "failure": FAILED}, "failed", [1]),
    "DeepEP holds the GIL": (IDLE | {"still_s": 40}, {"age_s": 40, "stage": "dispatch"}, "stalled", [0]),
    "so it may on any GPU": (IDLE | {"still_s": 40}, {"age_s": 40, "on_gpu": True}, "stalled", [0]),
    "DeepEP awaits a save": (IDLE | SAVING | {"still_s": 40}, {"age_s": 40, "stage": "combine"}, "running", []),
    "its node is lost in an exchange": (WAITS | {"still_s": 40}, {"age_s": 40, "stage": "dispatch"}, "stalled", [1]),
    "DeepEP gives up": (IDLE | {"still_s": 99}, {"ended": "failed", "failure": GAVE_UP}, "failed", [0]),
    "catches its error": ({}, {"failure": FAILED}, "running", []),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_heartbeats_from_another_machine(case, tmp_path, monkeypatch):
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now)  # So that the beats are exactly as old as the case says.
    *beats, status, named = CASES[case]
    make_run(tmp_path)
    for rank, beat in enumerate(beats):
        write_beat(tmp_path, rank, **beat)
    found = run_status(tmp_path)
    assert (found.status, [incident.rank for incident in incidents(found)]) == (status, named)


def test_the_rank_that_got_no_sigterm_died_first_and_nccls_abort_blames_no_waiter(tmp_path):
    make_run(tmp_path)
    for rank in (0, 1):
        write_beat(tmp_path, rank, age_s=100)
    (tmp_path / "live/rank00000.signal.txt").write_text("Thread 0x1 (most recent call first):\n")
    assert [(found.cause, found.rank) for found in incidents(run_status(tmp_path))] == [("crash", 1)]
    write_beat(tmp_path, 0, age_s=100, still_s=600, **WAITS)
    write_beat(tmp_path, 1, age_s=100, still_s=600, **IDLE)
    (tmp_path / "live/rank00000.signal.txt").write_text("Fatal Python error: Aborted\n")
    (tmp_path / "live/rank00001.signal.txt").write_text("Thread 0x1 (most recent call first):\n")
    assert [(found.cause, found.rank) for found in incidents(run_status(tmp_path))] == [("hang", 1)]


@pytest.mark.parametrize(("later_s", "named"), [(0.6, [None]), (5, [1])])
@pytest.mark.parametrize("signal", ["", "Thread 0x1 (most recent call first):\n"])
def test_ranks_that_are_killed_within_a_second_were_killed_together(tmp_path, later_s, named, signal):
    """Rank 0 had the time to see that rank 1 was gone."""
    make_run(tmp_path)
    echo = FAILED | {"kind": "echo", "time": time.time() - 99.9}
    seen = [{"rank": 1, "process": "dead", "position": None}]
    write_beat(tmp_path, 0, age_s=100 - later_s, failure=echo, sightings=seen)
    write_beat(tmp_path, 1, age_s=100.5)
    for rank in (0, 1):
        (tmp_path / f"live/rank{rank:05d}.signal.txt").write_text(signal)
    found = run_status(tmp_path)
    assert (found.status, [incident.rank for incident in incidents(found)]) == ("killed", named)


def test_a_rank_that_was_alive_when_the_connections_closed_did_not_close_them(tmp_path):
    """Rank 0's timeout went unrecorded, as when a launcher ends all ranks on the first error that it hears of."""
    make_run(tmp_path, status="failed")
    echo = FAILED | {"kind": "echo", "time": time.time() - 100}
    for process, cause in (("alive", "hang"), ("dead", "crash")):
        seen = [{"rank": 1, "process": process, "position": None}]
        write_beat(tmp_path, 0, age_s=100, still_s=9, ended="failed", failure=echo, sightings=seen, **WAITS)
        write_beat(tmp_path, 1, age_s=101, still_s=9, **IDLE)
        assert [(found.cause, found.rank) for found in incidents(run_status(tmp_path))] == [(cause, 1)]


@pytest.mark.parametrize("skew_s", [-3600, 3600])
def test_a_job_whose_clock_is_wrong_is_judged_by_whether_it_goes_on_beating(tmp_path, monkeypatch, skew_s):
    def beat(count):
        write_beat(tmp_path, 0, time=time.time() + skew_s, count=count, count_again=count)

    make_run(tmp_path, ranks=1)
    beat(1)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    assert run_status(tmp_path).status == "killed"
    monkeypatch.setattr(time, "sleep", lambda seconds: beat(2))
    assert run_status(tmp_path).status == "running"


def test_a_heartbeat_that_is_half_written_is_waited_for(tmp_path, monkeypatch):
    pauses = []

    def sleep(seconds):
        pauses.append(seconds)
        if sum(pauses) > 1:
            write_beat(tmp_path, 0, count=2, count_again=2)

    write_beat(make_run(tmp_path, ranks=1), 0, count=2, count_again=1)
    monkeypatch.setattr(time, "sleep", sleep)
    assert run_status(tmp_path).status == "running"


def test_a_damaged_heartbeat_is_refused_by_name(tmp_path):
    write_beat(make_run(tmp_path), 0, age_s=60, count=2, count_again=1)
    with pytest.raises(InputError, match=r"rank00000\.json"):
        run_status(tmp_path)


@pytest.fixture
def released(tmp_path):
    """The released fixture, as its job would have left it if killed."""
    run = shutil.copytree(ROOT / "tests/fixtures/format-1/run", tmp_path / "run")
    (run / "run.json").write_text(json.dumps(json.loads((run / "run.json").read_text()) | {"status": "running"}))
    (run / ".lock").touch()
    return run


def test_a_released_run_is_judged_by_its_lock_and_the_age_of_its_parts(released, monkeypatch):
    monkeypatch.setattr(liveness, "on_local_disk", lambda path: True)
    with schema.locked(released):
        assert run_status(released).status == "running"
    assert run_status(released).status == "killed"
    monkeypatch.setattr(liveness, "on_local_disk", lambda path: False)  # Its lock may be held on another machine.
    assert run_status(released).status == "running"
    for path in released.iterdir():
        os.utime(path, (time.time() - 3600,) * 2)
    assert run_status(released).status == "killed"
    with schema.locked(released):
        assert run_status(released).status == "stalled"


def test_no_verdict_passes_a_killed_run(released):
    (released / ".lock").unlink()
    killed, sound = Source(released), Source(ROOT / "tests/fixtures/format-1/run")
    assert summary(killed).rows[0]["status"] == "killed" and diagnose(killed).rows[0]["cause"] == "crash"
    assert validate(sound, sound).passed and diff(sound, sound, fail_above=5).passed
    assert not validate(sound, killed).passed and not diff(sound, killed, fail_above=5).passed
    for checks in (check_run(killed), check_sound(killed), check_diagnosis(killed, max_share_pct=100)):
        assert any("killed" in note for note in verdict(checks).notes)


def test_a_released_run_that_failed_tells_a_non_finite_loss_from_its_metrics(tmp_path):
    make_run(tmp_path, ranks=1, status="failed", last_step=2)
    write_rows(tmp_path, "metrics", [{"step": 1, "loss": 3.0}, {"step": 2, "loss": float("nan")}])
    first = diagnose(Source(tmp_path)).rows[0]
    assert (first["cause"], first["step"]) == ("crash", 2) and "non-finite" in first["evidence"]


def test_the_first_format_of_heartbeats_still_opens():
    rows = diagnose(Source(ROOT / "tests/fixtures/heartbeats-1")).rows
    assert [(row["cause"], row["rank"], row["stage"], row["host"]) for row in rows] == [("hang", 1, "mlp", "node-b")]
