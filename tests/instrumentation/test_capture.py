"""Real processes under real profilers."""

import gzip
import json
import os
import shutil
import sqlite3
import stat
import sys
from contextlib import closing
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from moescope.instrumentation import RecordingError, schema
from moescope.instrumentation.nsys import profile_command, scrub
from tests.support import program

SECRET = "planted-secret"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    program("nsys")
    run = tmp_path_factory.mktemp("two ranks") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_TOKEN", SECRET)
        command = [sys.executable, str(Path(__file__).with_name("two_ranks.py")), str(run), f"--key={SECRET}"]
        assert profile_command(command, run, "nsys", step=2) == 0
    return run


def test_nsys_holds_the_chosen_step_of_every_rank_and_its_export_no_secret(run):
    export = run / "profiles" / "profile.sqlite"
    assert SECRET.encode() not in export.read_bytes()
    with closing(sqlite3.connect(export)) as db:
        sql = "SELECT coalesce(text, value) FROM NVTX_EVENTS LEFT JOIN StringIds ON id = textId"
        names = [name for (name,) in db.execute(sql)]
    assert [name for name in names if name.startswith("step=")] == ["step=2"] * 2
    assert {"rank=0 pp=0/1 dp=0/1 cp=0/1 ep=0/2", "rank=1 pp=0/1 dp=0/1 cp=0/1 ep=1/2"} <= set(names)
    assert names.count("microbatch=0 layer=0 stage=dispatch phase=f wait=1") == 2
    assert sorted(file.name for file in export.parent.glob("*.gz")) == ["step2-rank0.json.gz", "step2-rank1.json.gz"]
    os.umask(umask := os.umask(0))
    assert stat.S_IMODE((run / "run.json").stat().st_mode) == 0o666 & ~umask


def test_nsights_own_report_lies_outside_the_run_and_is_its_owners_alone(run):
    report = run.with_name("run.private") / "profile.nsys-rep"
    assert list(run.rglob("*.nsys-rep")) == []
    assert [stat.S_IMODE(path.stat().st_mode) for path in (report.parent, report)] == [0o700, 0o600]
    assert report.read_bytes().startswith(b"NVIDIA Tegra Profiler Report")


def test_load_is_summed_over_ranks_and_a_trigger_reaches_them_all(run):
    assert pq.read_table(run / "load")["assignments"].to_pylist() == [2, 1, 1, 0] * 4
    routed = pq.read_table(run / "routing").to_pylist()
    assert sorted((row["step"], row["rank"]) for row in routed) == [(3, 0), (3, 0), (3, 1), (3, 1)]
    assert len({row["sample"] for row in routed}) == 2


def test_a_late_peer_shows_as_blocked_time_on_one_clock(run):
    rows = pq.read_table(run / "timing", filters=[("step", "=", 4), ("stage", "=", "dispatch")]).to_pylist()
    early, late = sorted(rows, key=lambda row: row["rank"])
    assert early["blocked_ns"] >= 10**9 and late["blocked_ns"] < early["blocked_ns"]
    # Rank 1 began at least a second later, and before rank 0 could end. Half of that allows for the clocks' alignment.
    assert early["start_ns"] + 10**9 / 2 < late["start_ns"] < early["end_ns"] + 10**9 / 2
    assert [device["node"] for device in schema.read_run(run)["devices"]] == [0, 1]


def test_a_real_gpu_export_loses_its_secret_and_keeps_its_kernels(shared, tmp_path):
    original = shared / "traces" / "nsight" / "h100_before.sqlite"
    (tmp_path / "copy").write_bytes(original.read_bytes())
    scrub(tmp_path / "copy", tmp_path / "clean")
    assert b"EXAMPLE_SECRET" in original.read_bytes() and b"EXAMPLE_SECRET" not in (tmp_path / "clean").read_bytes()
    named = {"CUPTI_ACTIVITY_KIND_KERNEL": "demangledName", "CUPTI_ACTIVITY_KIND_RUNTIME": "nameId"}
    for table, column in named.items():
        answers = []
        for file in (original, tmp_path / "clean"):
            with closing(sqlite3.connect(f"{file.as_uri()}?immutable=1", uri=True)) as db:
                answers.append(sorted(db.execute(f"SELECT start, value FROM {table} JOIN StringIds ON id = {column}")))
        assert answers[0] == answers[1] != []


def test_any_program_is_captured_whole_and_its_status_and_output_passed_on(tmp_path, capfd):
    program("nsys")
    assert profile_command(["sh", "-c", "echo hello; exit 7"], tmp_path / "shell") == 7
    assert capfd.readouterr().out.split() == ["hello"]
    assert schema.read_run(tmp_path / "shell") == {"format": 2, "status": "failed", "program": "sh"}
    with pytest.raises(RecordingError, match="never overwritten"):
        profile_command(["true"], tmp_path / "shell")
    shutil.rmtree(tmp_path / "shell")
    profile_command(["true"], tmp_path / "shell")
    assert sorted(os.listdir(tmp_path / "shell.private")) == ["profile-2.nsys-rep", "profile.nsys-rep"]


def test_an_nsys_that_can_discard_the_environment_is_told_to(tmp_path, monkeypatch):
    newer = tmp_path / "bin" / "nsys"
    newer.parent.mkdir()
    newer.write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/asked\necho "  --discard-environment="\nexit 5')
    newer.chmod(0o755)
    monkeypatch.setenv("PATH", str(newer.parent), prepend=os.pathsep)
    assert profile_command(["true"], tmp_path / "run") == 5
    assert "--discard-environment=true" in (tmp_path / "asked").read_text().split()


def test_without_nsys_a_python_program_runs_under_pytorchs_profiler(tmp_path):
    (tmp_path / "job.py").write_text(
        "import sys, torch\ntorch.ones(2, 2).mm(torch.ones(2, 2))\nsys.exit(int(sys.argv[1]))"
    )
    assert profile_command([sys.executable, "-u", str(tmp_path / "job.py"), "3"], tmp_path / "run", "torch") == 3
    trace = json.loads(gzip.decompress((tmp_path / "run" / "profiles" / "profile.json.gz").read_bytes()))
    assert "aten::mm" in {event.get("name") for event in trace["traceEvents"]}
    for command, step, cause in (
        (["true"], None, "only `python"),
        (["true"], 7, "nothing was"),
        (["no-such"], 7, "no such"),
    ):
        with pytest.raises(RecordingError, match=cause):
            profile_command(command, tmp_path / "other", "torch", step)
