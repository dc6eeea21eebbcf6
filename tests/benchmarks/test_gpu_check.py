"""The GPU check's scoring, on captures built by hand, and its dry run."""

import json
import subprocess
import sys
import time

import pytest

from benchmarks.gpu_check import packages
from benchmarks.gpu_check.runner import Runner, rows_of
from tests.analysis.traces import GEMM, Process
from tests.support import ROOT

FAULT_US, WORK_US = 40_000, 100_000


def gpu_check(*arguments):
    command = [sys.executable, "-m", "benchmarks.gpu_check", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def capture(phase):
    """A step of 100 ms of products, which the host launches well ahead. A fault holds them back by 40 ms."""
    process, delay = Process(), 0 if phase == "healthy" else FAULT_US
    data_end = 100 + (delay if phase == "input_stall" else 0)
    process.range("step=9", 0, 200 + delay + WORK_US).range("stage=data", 10, data_end)
    process.range("layer=0 stage=attention phase=f", data_end + 1, 2000 + delay)
    process.copy("HtoD", data_end - 5, data_end - 3, launch=data_end - 8)
    for at in range(110, 110 + delay, 40) if phase == "launch_bound" else ():
        process.kernel("vectorized_elementwise_kernel", at + 3, at + 4, launch=at + 1)
    for microbatch in range(5):
        held_back = delay * microbatch // 4 if phase == "host_sync" else delay
        start = 150 + held_back + 20_000 * microbatch
        launch = start - 10 if phase == "host_sync" else 140 + delay + 200 * microbatch
        for index in range(20):
            process.kernel(GEMM, start + 1000 * index, start + 1000 * (index + 1), launch=launch + 10 * index)
        if phase == "host_sync" and microbatch < 4:
            end = start + 20_000
            process.copy("DtoH", end, end + 1, launch=launch + 200, bytes=4)
            process.call("cudaStreamSynchronize", launch + 202, end + 2)
    return process.document()


def test_scores_hold_the_answers_to_the_measured_change(tmp_path):
    # The host syncs are said to have cost twice what their capture shows, which must not pass.
    step_ms = {"healthy": 100, "input_stall": 140, "host_sync": 180, "launch_bound": 140}
    phases = []
    for phase, ms in step_ms.items():
        (tmp_path / f"{phase}.json").write_text(json.dumps(capture(phase)))
        phases.append({"phase": phase, "capture": f"{phase}.json", "captured_ms": ms, "unprofiled_ms": ms})
    (tmp_path / "measured.json").write_text(json.dumps({"on_gpu": True, "phases": phases}))
    done = gpu_check("--score", "--out", tmp_path)
    report = (tmp_path / "scores.md").read_text()
    rows = [[cell.strip() for cell in line.split("|")[1:4]] for line in report.splitlines() if line.startswith("|")]
    assert rows[2:] == [
        ["nothing", "nothing", "yes"],
        ["input_stall", "input_stall", "yes"],
        ["host_sync", "host_sync", "**NO**"],
        ["launch_bound", "launch_bound", "yes"],
    ], report
    assert (done.returncode, done.stdout.split()[-1]) == (1, "FAIL")


def test_a_missing_package_comes_with_how_to_install_it_or_carry_it_along():
    advice = packages.how_to_get(packages.missing(("pyarrow", "not_installed")))
    assert "`pip install not_installed`" in advice and "--wheels" in advice and "pyarrow" not in advice


@pytest.mark.exhaustive
def test_the_dry_run_passes_and_says_that_it_is_one(tmp_path):
    done = gpu_check("--dry-run", "--out", tmp_path)
    assert done.stdout.splitlines()[-1] == "PASS (dry run)", (tmp_path / "report.md").read_text()


def test_a_piece_that_runs_out_of_time_keeps_its_rows_and_its_output(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import os, sys, time\nprint('{\"threads\": %s}' % os.environ['OMP_NUM_THREADS'])\n"
        "print('half way', file=sys.stderr)\ntime.sleep(600)"
    )
    runner = Runner(tmp_path, tmp_path, 0, "slow", time.monotonic() + 3, threads=5)
    first, last = rows_of(lambda: runner.lines("slow"))
    assert first == {"threads": 5} and last["passed"] is False and "out of time. See logs/slow.txt" in last["detail"]
    assert "half way" in (tmp_path / "logs/slow.txt").read_text()


def test_only_runs_the_pieces_that_it_names(tmp_path):
    assert gpu_check("--dry-run", "--out", tmp_path, "--only", "products").stdout.split()[-3:] == [
        "PASS",
        "(dry",
        "run)",
    ]
    assert [file.name for file in (tmp_path / "logs").iterdir()] == ["products.txt"]
    assert "experts.gate_up [6, 256, 128] weight gradient, fp8" in (tmp_path / "report.md").read_text()
