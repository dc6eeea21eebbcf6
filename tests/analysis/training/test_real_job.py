"""Goodput of a real job with a stall, slow checkpoints, a kill and a restart, against the job's own clock."""

import json
import signal
import subprocess
import sys
import time
from collections import Counter

import pytest
from pytest import approx

from moescope.analysis.diagnosis.diagnose import diagnose
from moescope.analysis.sources.source import Source

STEP_S, STALL_S, SAVE_S, QUEUE_S = 0.5, 6, 3, 20
SAVE_EVERY, STALLED, KILLED_IN, STEPS = 20, 12, 36, 45
JOB = f"""
import json, os, signal, sys, time
from moescope.instrumentation import Recorder

def spend(part, seconds):
    began = time.time()
    time.sleep(seconds)
    print(json.dumps([part, began, time.time()]), flush=True)

resumed = int(sys.argv[2])
with Recorder(sys.argv[1], resume_after=resumed or None) as recorder:
    for step in range(resumed + 1, {STEPS} + 1):
        with recorder.step():
            if step == {KILLED_IN} and not resumed:
                os.kill(os.getpid(), signal.SIGKILL)
            with recorder.stage("attention", 0, "f"):
                spend("redone" if step > {SAVE_EVERY} and not resumed else "training", {STEP_S})
            if step == {STALLED}:
                with recorder.stage("data"):
                    spend("slow_steps", {STALL_S})
            recorder.metrics(loss=3.0)
        if step % {SAVE_EVERY} == 0:
            with recorder.stage("checkpoint"):
                spend("checkpoints", {SAVE_S})
"""


@pytest.mark.exhaustive
def test_each_part_is_within_5_percent_of_what_was_planted(tmp_path):
    planted, ended = Counter(), None
    for resumed, status in ((0, -signal.SIGKILL), (SAVE_EVERY, 0)):
        time.sleep(QUEUE_S if resumed else 0)
        launched = time.time()
        job = subprocess.run([sys.executable, "-c", JOB, tmp_path / "run", str(resumed)], stdout=subprocess.PIPE)
        assert job.returncode == status
        spent = list(map(json.loads, job.stdout.splitlines()))
        planted["startup"] += spent[0][1] - launched
        planted["between_jobs"] += launched - ended if ended else 0
        for part, began, ended in spent:
            planted[part] += ended - began
    report = diagnose(Source(tmp_path / "run"))
    measured = {row["part"]: 3600 * row["hours"] for row in report.goodput.rows}
    print({part: (round(planted[part], 2), round(seconds, 2)) for part, seconds in measured.items()})
    assert {part: measured[part] for part in planted} == approx(dict(planted), rel=0.05)
    assert sum(measured.values()) == approx(planted.total(), rel=0.02)
    assert any(f"Step {STALLED} took" in row["evidence"] and "data" in row["evidence"] for row in report.rows)
