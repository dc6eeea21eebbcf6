"""Real gloo jobs of two and four processes, each with one fault, judged while they stand and after they end."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest

from benchmarks.faulty_job import Jobs, Plan
from moescope.analysis.diagnosis.diagnose import diagnose
from moescope.analysis.live.status import run_status
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.steps import summary
from moescope.analysis.watch.watcher import Watcher
from moescope.instrumentation import liveness
from tests.analysis.live.support import wait_for
from tests.support import moescope

# For each job: its plan, and the status, cause, stage and words that it must get.
FAULTS = {
    "stopped": ({"fault": "stop"}, "stalled", "hang", "mlp", "is stopped in step 4"),
    "asleep": (
        {"fault": "sleep", "ranks": 4, "rank": 2, "stage": "attention"},
        "stalled",
        "hang",
        "attention",
        "never",
    ),
    "skips": ({"fault": "skip", "ranks": 4, "rank": 0, "stage": "dispatch"}, "stalled", "hang", "dispatch", "order"),
    "killed": ({"fault": "kill", "ranks": 4, "network_disk": True}, "killed", "crash", "mlp", "was killed in step 4"),
    "killed_in_step_1": ({"fault": "kill", "step": 1, "rank": 0}, "killed", "crash", "mlp", "was killed in step 1"),
    "out_of_memory": ({"fault": "out_of_memory"}, "failed", "crash", "mlp", "ran out of memory in step 4"),
    "raises": ({"fault": "raise", "stage": "combine"}, "failed", "crash", "combine", "KeyError: 'planted'"),
    "frozen": ({"fault": "hold_gil", "network_disk": True}, "stalled", "hang", "mlp", "is frozen"),
    "leaves": ({"fault": "leave"}, "stalled", "hang", None, "has left the job"),
    "wrong_size": ({"fault": "skip", "stage": "reduce_norm"}, "failed", "crash", "reduce_norm", "disagree"),
}
OTHERS = {
    "checkpoint": {"checkpoint_s": 3600},
    "unmarked_checkpoint": {"checkpoint_s": 3600, "checkpoint_stage": False},
    "slow_first_step": {"fault": "sleep", "step": 1},
    "finishes": {"steps": 3},
    "recovers": {"fault": "stop", "step_s": 0.5},
}
STALL_AFTER_S = 3


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """All run at once, since each mostly waits. Gives each one's plan and process ids."""
    folder = tmp_path_factory.mktemp("jobs")
    settings = {name: fault[0] for name, fault in FAULTS.items()} | OTHERS
    # However slow the machine, gloo's timeout must not end a job that is meant to hang.
    limits = {"stall_after_s": STALL_AFTER_S, "timeout_s": 3600}
    plans = {name: Plan(str(folder / name), **limits, **plan) for name, plan in settings.items()}
    with Jobs() as server:
        yield {name: (plan, server.start(plan)) for name, plan in plans.items()}


def first_finding(run, status):
    """Waits until the fault has struck, the job has this status, and every living rank has listed its collectives."""

    def settled():
        now = (Path(run) / "run.json").exists() and run_status(Path(run))
        if not now or now.status != status:
            return False
        # On a busy machine a job may stand still for a moment before its fault. A rank that leaves writes no file.
        struck = Path(f"{run}.fault").exists() or any(rank.life == "ended" for rank in now.ranks)
        return struck and all(rank.life != "alive" or rank.beat.collectives for rank in now.ranks)

    wait_for(settled)
    return diagnose(Source(run)).rows


# This comes first, since a pause between steps is excused for only five minutes.
@pytest.mark.parametrize("name", ["checkpoint", "unmarked_checkpoint", "slow_first_step"])
def test_a_long_checkpoint_or_first_step_is_no_stall(jobs, name):
    run = Path(jobs[name][0].run)
    wait_for(lambda: (run / "run.json").exists() and (run_status(run).still_s or 0) > 2 * STALL_AFTER_S)
    poll = Watcher(run).poll()
    assert poll.status == "running" and not poll.alerts


@pytest.mark.parametrize("name", FAULTS)
def test_the_rank_at_fault_is_named_with_its_stage_and_host(jobs, name):
    (plan, _), (_, status, cause, stage, words) = jobs[name], FAULTS[name]
    first, *others = first_finding(plan.run, status)
    assert (first["cause"], first["rank"], first["stage"]) == (cause, plan.rank, stage), first["evidence"]
    assert words in first["evidence"] and first["host"] == os.uname().nodename
    assert not [row for row in others if row["cause"] in ("hang", "crash")]
    assert summary(Source(plan.run)).rows[0]["status"] == status


def test_a_job_that_finishes_raises_nothing(jobs):
    run = Path(jobs["finishes"][0].run)
    wait_for(lambda: (run / "run.json").exists() and run_status(run).status == "finished")
    assert moescope("watch", run, "--once").stdout == ""


def test_a_rank_that_stalls_saves_its_stacks_and_a_flight_recorder_that_names_it_too(jobs):
    run = Path(jobs["asleep"][0].run)
    wait_for(lambda: len(list(run.glob("live/flight/gloo-*.json"))) == 4)
    assert "in strike" in (run / "live/rank00002.stacks.txt").read_text()
    assert [(row["cause"], row["rank"]) for row in diagnose(Source(run / "live/flight")).rows] == [("hang", 2)]


def test_dumps_alone_show_a_skipped_collective(jobs):
    run = Path(jobs["skips"][0].run)
    wait_for(lambda: len(list(run.glob("live/flight/gloo-*.json"))) == 4)
    (row,) = diagnose(Source(run / "live/flight")).rows
    assert row["rank"] == 0 and "order of collectives" in row["evidence"]


def test_no_command_passes_a_stalled_run(jobs, tmp_path):
    run = jobs["stopped"][0].run
    first_finding(run, "stalled")
    assert "hang" in moescope("check", "diagnosis", run, status=1).stderr
    metrics = tmp_path / "metrics.prom"
    command = f"cat > {tmp_path}/alert.json"
    (line,) = moescope(
        "watch", run, "--once", "--prometheus", metrics, "--on-alert", command, status=1
    ).stdout.splitlines()
    alert = json.loads(line)
    assert [alert[key] for key in ("event", "cause", "rank", "stage", "step")] == ["alert", "hang", 1, "mlp", 4]
    assert json.loads((tmp_path / "alert.json").read_text()) == alert
    assert f'moescope_status{{run="{run}",status="stalled"}} 1.0' in metrics.read_text()


def test_from_another_machine_the_neighbours_tell_what_became_of_a_rank(jobs, monkeypatch):
    for name in ("stopped", "killed"):
        first_finding(jobs[name][0].run, FAULTS[name][1])
    monkeypatch.setattr(liveness, "this_machine", lambda: "another")
    for name in ("stopped", "killed"):
        first = diagnose(Source(jobs[name][0].run)).rows[0]
        assert (first["rank"], first["stage"]) == (1, "mlp") and FAULTS[name][4] in first["evidence"]


def test_a_report_names_no_host(jobs, tmp_path):
    first_finding(jobs["raises"][0].run, "failed")
    run = shutil.copytree(jobs["raises"][0].run, tmp_path / "run")
    (run / "hosts.json").write_text(json.dumps({"format": 1, "hosts": ["secret-node-7"] * 2}))
    assert "secret-node-7" in diagnose(Source(run)).rows[0]["evidence"]
    moescope("report", run, "--out", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "planted" in page and "secret-node-7" not in page


def test_watch_alerts_once_and_again_on_recovery_and_when_the_job_is_killed(jobs):
    plan, pids = jobs["recovers"]
    wait_for(Path(f"{plan.run}.fault").exists)
    watcher, events = Watcher(Path(plan.run)), []

    def has_events(count):
        events.extend(
            (e["event"], e["cause"], e["rank"]) for e in watcher.poll().events if e["cause"] in ("hang", "crash")
        )
        return len(events) >= count

    wait_for(lambda: has_events(1))
    time.sleep(1.5)
    assert not has_events(2)
    os.kill(pids[1], signal.SIGCONT)
    wait_for(lambda: has_events(2))
    for number in (signal.SIGSTOP, signal.SIGKILL):  # Neither sees the other die.
        for pid in pids:
            os.kill(pid, number)
    wait_for(lambda: all(rank.life == "dead" for rank in run_status(Path(plan.run)).ranks))
    assert has_events(3) and events == [("alert", "hang", 1), ("recovered", "hang", 1), ("alert", "crash", None)]
