"""Whatever becomes of the recorder, its disk or its process, the job is unharmed and the record true."""

import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from moescope.analysis.diagnosis.incidents import incidents
from moescope.analysis.explore.sql import run_sql
from moescope.analysis.live.status import run_status
from moescope.analysis.sources.source import Source
from moescope.instrumentation import Recorder, attach, machine, schema
from moescope.instrumentation.background import link
from tests.instrumentation.guest_ranks import FAULTS, STEPS
from tests.instrumentation.small import column, loads, notes, qwen, rows, text, tokens_by_step
from tests.instrumentation.test_frameworks import TORCHRUN
from tests.support import ROOT


def faulty_jobs(folder, seeds):
    program = ["-m", "tests.instrumentation.guest_ranks", folder, str(seeds)]
    done = subprocess.run([*TORCHRUN, *program], cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-4000:]
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in (0, 1)]


@pytest.fixture(scope="module", params=[2, pytest.param(25, marks=pytest.mark.exhaustive)])
def jobs(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guest")
    return folder, request.param, faulty_jobs(folder, request.param)


@pytest.mark.parametrize("kind", FAULTS)
def test_a_fault_in_one_ranks_recorder_changes_no_loss_and_costs_only_its_own_rows(jobs, kind):
    folder, seeds, ranks = jobs
    for name in (f"{kind}-{seed}" for seed in range(seeds)):
        run, fault = folder / name, ranks[0][name]
        assert all(rank[name]["losses"] == rank["plain"]["losses"] for rank in ranks)
        steps = [[row["step"] for row in rows(run, "rank_steps") if row["rank"] == rank] for rank in (0, 1)]
        assert steps[1 - fault["rank"]] == column(run, "metrics", "step") == list(range(1, STEPS + 1))
        if kind == "raises":
            assert "planted" in notes(run)
        else:
            recorded = fault["first"] - 1 if kind == "ends" else STEPS
            assert tokens_by_step(run) == {step: 32 if step <= recorded else 16 for step in range(1, STEPS + 1)}


@pytest.mark.parametrize("short", [0, 1])
def test_a_rank_that_runs_out_of_data_early_is_no_fault(jobs, short):
    run = jobs[0] / f"uneven-{short}"
    assert list(tokens_by_step(run).values()) == [32, 32, 32, 32, 16, 16]
    assert f"Rank {short} recorded nothing of step 5" in notes(run) and not Source(run).faults
    assert run_status(run).status == "finished" and schema.read_run(run)["last_step"] == STEPS


def test_a_sharded_gradients_norm_is_joined_without_a_collective(jobs):
    folder, _, ranks = jobs
    assert column(folder / "sharded", "metrics", "grad_norm") == pytest.approx(ranks[0]["sharded"], rel=1e-4)
    assert column(folder / "sharded", "metrics", "mine") == [pytest.approx(ranks[0]["sharded"][0], rel=1e-4), None]
    assert column(folder / "sharded", "metrics", "partial") == [None, None] and "full_tensor" in notes(
        folder / "sharded"
    )


def in_a_child(function, *arguments):
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    return process


def _touch_no_file(run):
    torch.set_num_threads(1)
    model, events = qwen(), []
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        model(text(2, 8), labels=text(2, 8)).loss.backward()
        optimizer.step()

    def audit(event, arguments):
        if threading.current_thread() is threading.main_thread() and event.startswith(("open", "os.", "socket.")):
            events.append((event, arguments))

    step()
    with attach(model, run, routing_every=1) as recorder:
        step()  # Python imports what it has not needed so far.
        sys.addaudithook(audit)
        for _ in range(3):
            step()
            recorder.metrics(mine=1)
            recorder.update(mine=1)
        assert not events


def test_the_training_thread_touches_no_file_and_no_socket(tmp_path):
    (child := in_a_child(_touch_no_file, tmp_path)).join()
    assert child.exitcode == 0 and column(tmp_path, "metrics", "mine") == [None, 1, 1, 1]


def _be_killed_after_a_checkpoint(run):
    torch.set_num_threads(1)
    model = qwen()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    attach(model, run)
    for step in range(1, 8):
        model(text(2, 8), labels=text(2, 8)).loss.backward()
        optimizer.step()
        if step == 7:
            torch.save(model.state_dict(), run.with_name("weights.pt"))
    os.kill(os.getpid(), signal.SIGKILL)


def test_rows_up_to_a_checkpoint_outlive_a_kill_and_each_jobs_ending_outlives_the_next(tmp_path):
    run = tmp_path / "run"
    for job in range(3):
        in_a_child(_be_killed_after_a_checkpoint, run).join()
        for table in ("metrics", "load", "timing", "rank_steps"):
            assert max(column(run, table, "step")) == 7 * (job + 1)
    jobs = run_sql(Source(run), "SELECT first_step, last_step, status, started <= ended FROM jobs").rows
    assert [tuple(row.values()) for row in jobs] == [
        (1, 7, "killed", True),
        (8, 14, "killed", True),
        (15, None, "running", None),
    ]
    endings = run_sql(Source(run), "SELECT job, rank, step, stage FROM endings ORDER BY job").rows
    assert [tuple(row.values()) for row in endings] == [(1, 0, 7, "checkpoint"), (2, 0, 14, "checkpoint")]


def test_an_old_recorder_never_writes_into_a_folder_that_was_made_anew(tmp_path, caplog):
    def train(recorder, loss):
        with recorder.step():
            recorder.metrics(loss=loss)

    train(old := Recorder(tmp_path / "run"), 1)
    old.flush()
    shutil.rmtree(tmp_path / "run")
    with Recorder(tmp_path / "run") as new:
        train(new, 2)
        train(old, 1)
        old.close("failed")
    assert column(tmp_path / "run", "metrics", "loss") == [2] and run_status(tmp_path / "run").status == "finished"
    assert "was removed" in caplog.text


def test_attaching_again_in_one_process_takes_over_from_a_recorder_that_was_left_open(tmp_path):
    model = qwen()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        recorder = attach(model, tmp_path)
        model(text(2, 8), labels=text(2, 8)).loss.backward()
        optimizer.step()
    recorder.close()
    assert tokens_by_step(tmp_path) == {1: 16, 2: 16}


ENDINGS = """
import faulthandler, os, sys, time
from moescope.instrumentation import Recorder

def job(name):
    if name == "aborts":
        faulthandler.enable()
    recorder = Recorder(f"{sys.argv[1]}/{name}")
    for step in (1, 2):
        with recorder.step():
            if name == "forks" and step == 1:
                os.waitpid(os.fork() or sys.exit(0), 0)
                assert '"running"' in open(f"{sys.argv[1]}/forks/run.json").read()
            elif name == "aborts" and step == 2:
                os.abort()
    if name == "enables_later":
        faulthandler.enable()
        time.sleep(2.5)
        os.abort()
    sys.exit(16 if name == "exits" else 0)

for name in ("forks", "exits", "aborts", "enables_later"):
    if child := os.fork():
        os.waitpid(child, 0)
    else:
        job(name)
"""


def test_how_a_process_ends_is_recorded_as_it_was(tmp_path):
    done = subprocess.run([sys.executable, "-c", ENDINGS, tmp_path], capture_output=True, text=True, timeout=300)
    statuses = {run.name: run_status(run) for run in tmp_path.iterdir()}
    assert statuses["forks"].status == "finished" and column(tmp_path / "forks", "metrics", "step") == [1, 2]
    assert statuses["exits"].status == "failed" and "16" in incidents(statuses["exits"])[0].evidence
    for name in ("aborts", "enables_later"):
        (crash,) = incidents(statuses[name])
        assert statuses[name].status == "failed" and "SIGABRT" in crash.evidence and "OOM" not in crash.action
    assert done.stderr.count("Fatal Python error: Aborted") == 2  # The program's own log keeps the stacks.


IMPORTS = """
import sys, torch
from moescope.instrumentation import Recorder

with Recorder(sys.argv[1], num_layers=1, num_experts=2, top_k=1) as recorder:
    before = set(sys.modules)
    with recorder.step(), recorder.stage("mlp", 0):
        recorder.route(0, torch.zeros(8, 1, dtype=torch.int64))
    recorder.flush()
    print(len(set(sys.modules) - before))
with Recorder(sys.argv[1]):
    pass
"""


def test_no_large_import_slows_the_first_steps_and_a_second_run_has_its_own_start(tmp_path):
    done = subprocess.run([sys.executable, "-c", IMPORTS, tmp_path], capture_output=True, text=True, check=True)
    first, second = schema.read_run(tmp_path)["jobs"]
    assert int(done.stdout) < 10  # pandas has 300 modules.
    assert first["process_started"] < first["started"] < first["ended"] < second["process_started"]


def _rank_of_a_wide_job(run, rank):
    link.MAX_WRITERS = 1  # So four ranks are two groups.
    dist.init_process_group("gloo", f"file://{run}.store", rank=rank, world_size=4)
    with Recorder(run, num_layers=2, num_experts=4, top_k=1, mesh={"pp": 2, "ep": 2}) as recorder:
        for _ in range(3):
            with recorder.step(), recorder.stage("mlp", rank // 2):
                recorder.route(rank // 2, torch.full((rank + 1, 1), rank))
                recorder.metrics(loss=rank if rank > 1 else None)
        dist.barrier()


def test_in_a_wide_job_a_groups_first_rank_writes_its_rows(tmp_path):
    run = tmp_path / "run"
    for child in [in_a_child(_rank_of_a_wide_job, run, rank) for rank in range(4)]:
        child.join()
    assert loads(run) == {(step, rank // 2, rank): rank + 1 for step in (1, 2, 3) for rank in range(4)}
    assert column(run, "metrics", "loss") == [2, 2, 2] and not Source(run).faults
    for table in ("timing", "dispatch", "routing", "rank_steps"):
        assert {(row["step"], row["rank"]) for row in rows(run, table)} == {(s, r) for s in (1, 2, 3) for r in range(4)}
        assert {schema.part_origin(part)[1] for part in schema.parts(run, table)} == (
            {0} if table == "rank_steps" else {0, 2}
        )


def test_a_gpus_sensors_are_read_by_its_uuid_and_one_that_it_lacks_is_null(monkeypatch):
    nvml = pytest.importorskip("pynvml")

    def unsupported(*arguments):
        raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)

    answers = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": {
            "GPU-abc": SimpleNamespace(clocks={nvml.NVML_CLOCK_SM: 1200, nvml.NVML_CLOCK_MEM: 2619})
        }.get,
        "nvmlDeviceGetClockInfo": lambda gpu, clock: gpu.clocks[clock],
        "nvmlDeviceGetMaxClockInfo": lambda gpu, clock: 1980,
        "nvmlDeviceGetPowerUsage": lambda gpu: 650_500,
        "nvmlDeviceGetEnforcedPowerLimit": lambda gpu: 700_000,
        "nvmlDeviceGetTemperature": lambda gpu, sensor: 88,
        "nvmlDeviceGetCurrentClocksThrottleReasons": lambda gpu: (
            nvml.nvmlClocksThrottleReasonSwThermalSlowdown
            | nvml.nvmlClocksThrottleReasonSwPowerCap
            | nvml.nvmlClocksThrottleReasonGpuIdle
        ),
        "nvmlDeviceGetTotalEccErrors": unsupported,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(nvml, name, answer)
    reading = machine.Machine(threading.get_native_id(), "abc").read()
    assert reading.keys() <= schema.TABLES["machine"].keys() and 0 <= reading.pop("cpu_wait_pct") <= 100
    del reading["host_cpu_pct"]
    assert reading == {
        "sm_clock_mhz": 1200, "max_sm_clock_mhz": 1980, "memory_clock_mhz": 2619, "power_w": 650.5,
        "power_limit_w": 700, "temperature_c": 88, "throttle": "sw_power_cap,sw_thermal",
    }  # fmt: skip
