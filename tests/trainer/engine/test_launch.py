"""How a job starts and ends: alone, under torchrun and under SLURM."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from moescope.trainer.checkpoint_index import steps
from tests.support import ROOT, moescope
from tests.trainer.jobs import SMALL, Run, mesh, start, train, wrap

ENDLESS = "model.num_layers=2 train.global_batch=2 train.steps=100000 optimizer.schedule=constant"


def alive(group):
    """The processes of a process group, zombies aside."""
    found = []
    for process in psutil.process_iter(["status"]):
        with suppress(ProcessLookupError):
            if process.info["status"] != psutil.STATUS_ZOMBIE and os.getpgid(process.pid) == group:
                found.append(process.pid)
    return found


def running(path, settings, **more):
    run = start(path, f"{ENDLESS} {settings}", **more)
    run.wait_until(lambda: Path(f"{path}.log").exists() and "loss" in run.output)
    return run


def fail_on_the_last_rank(how):
    import torch.distributed as dist

    from moescope.trainer.data.loader import Loader

    @wrap(Loader, "batch")
    def _(batch, loader, step, rows):
        if step == 2 and dist.get_rank() == dist.get_world_size() - 1:
            match how:
                case "raise":
                    raise ZeroDivisionError("planted")
                case "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                case "hang":
                    time.sleep(1000)
        return batch(loader, step, rows)


@pytest.mark.parametrize(
    ("how", "axes", "message"),
    [
        ("raise", "pp=2 ep=2", "rank 3 failed: ZeroDivisionError: planted"),
        ("kill", "ep=2", "rank 1 was killed by SIGKILL"),
        pytest.param("kill", "pp=2 dp=2", "rank 3 was killed by SIGKILL", marks=pytest.mark.exhaustive),
        pytest.param("hang", "ep=2 timeout_s=10", "rank 1 never arrived", marks=pytest.mark.exhaustive),
    ],
)
def test_a_rank_that_dies_ends_the_job_within_a_minute_with_its_error_on_top(tmp_path, how, axes, message):
    run = running(tmp_path / "run", mesh(axes), plant=partial(fail_on_the_last_rank, how)).join(1, timeout=60)
    lines = [line for line in run.output.splitlines()[1:] if not line.startswith("step ")]
    assert lines[0].startswith(f"error: {message}")
    assert run.info["status"] == "failed"
    assert not alive(run.process.pid)


@pytest.mark.parametrize(("number", "axes"), [(signal.SIGTERM, ""), (signal.SIGINT, "ep=2")])
def test_a_signal_stops_the_job_with_a_checkpoint_and_leaves_no_process(tmp_path, number, axes):
    run = running(tmp_path / "run", mesh(axes))
    os.killpg(run.process.pid, number)
    run.join(128 + number)
    assert (run.info["status"], steps(run.path)) == ("stopped", run.metric("step")[-1:])
    assert "Traceback" not in run.output
    assert not alive(run.process.pid)


def test_a_second_ctrl_c_ends_even_a_job_that_hangs(tmp_path):
    run = running(tmp_path / "run", mesh("dp=2"), plant=partial(fail_on_the_last_rank, "hang"))
    os.killpg(run.process.pid, signal.SIGINT)
    run.wait_until(lambda: "Ctrl-C again" in run.output)
    os.killpg(run.process.pid, signal.SIGINT)
    assert "Traceback" not in run.join(130).output
    assert not alive(run.process.pid)


def test_the_ranks_do_not_outlive_a_killed_launcher(tmp_path):
    run = running(tmp_path / "run", mesh("dp=2"))
    assert len(alive(run.process.pid)) == 3
    run.process.kill()
    run.wait_until(lambda: not alive(run.process.pid), timeout=30)


# One task a node, like srun, which also passes SIGTERM on.
SRUN = """#!/usr/bin/env bash
while [[ $1 == --* ]]; do shift; done
for ((node = 0; node < SLURM_JOB_NUM_NODES; node++)); do SLURM_NODEID=$node "$@" & tasks+=($!); done
echo "${tasks[@]}" > tasks
for task in "${tasks[@]}"; do wait "$task" || status=$?; done
exit "${status:-0}"
"""


@pytest.fixture
def port():
    """Bound but not listening, so that the system gives it to nobody else and torchrun's store can still take it."""
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def test_the_slurm_recipe_trains_on_two_nodes_and_saves_when_its_time_is_up(tmp_path, port):
    (tmp_path / "srun").write_text(SRUN)
    (tmp_path / "srun").chmod(0o755)
    environment = os.environ | {
        "PATH": f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_ID": "7", "RANKS_PER_NODE": "1", "OMP_NUM_THREADS": "1",
        "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "API_TOKEN": "planted-secret",
    }  # fmt: skip
    settings = [f"--set={word}" for word in f"{SMALL} {ENDLESS} parallel.ep=2".split()]
    command = ["bash", ROOT / "trainer/recipes/slurm.sbatch", "tiny-qwen3", "--out", "run", *settings]
    with (tmp_path / "run.log").open("w") as log:
        job = subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=log, stderr=log)
    run = Run(tmp_path / "run", job)
    try:
        run.wait_until(lambda: "loss" in run.output or job.poll() is not None)
    finally:
        # One node's shell is told, and its torchrun, which would start a timer on the ranks if it listened.
        for shell in (tmp_path / "tasks").read_text().split()[:1] if job.poll() is None else ():
            for process in (psutil.Process(int(shell)), *psutil.Process(int(shell)).children()):
                process.terminate()
        job.wait(300)
    assert "stopped with a checkpoint" in run.output
    assert "death signal" not in run.output and "Traceback" not in run.output
    assert job.returncode == 128 + signal.SIGTERM
    last = run.metric("step")[-1]
    assert steps(run.path) == [last]
    assert {row["rank"] for row in run.rows("timing")} == {0, 1}
    assert not any(b"planted-secret" in file.read_bytes() for file in run.path.rglob("*") if file.is_file())

    # In the same mesh, since another's rounding would grow with the steps that this machine had time for.
    resumed = train(run.path, f"{ENDLESS} parallel.ep=2", options=["--resume", "--until", last + 1])
    unbroken = train(tmp_path / "unbroken", f"{ENDLESS} parallel.ep=2", options=["--until", last + 1])
    assert resumed.metric("loss") == unbroken.metric("loss")


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        ("tiny-qwen3 --set parallel.ep=3", {}, "parallel.ep = 3 does not divide"),
        ("tiny-qwen3 --set data.path=nowhere", {}, "data.path = 'nowhere'"),
        ("tiny-qwen3 --set parallel.placement=nowhere.json", {}, "nowhere.json"),
        ("tiny-qwen3 --resume", {}, "Add --out RUN"),
        ("tiny-qwen3 --out run", {"RANK": "0", "WORLD_SIZE": "2"}, "torchrun started 2 processes"),
        ("tiny-qwen3 --set train.device=cuda", {"CUDA_VISIBLE_DEVICES": ""}, "PyTorch sees 0"),
        (
            "tiny-qwen3 --set model.vocab_size=1e6 --set model.hidden_size=262144 --set model.num_layers=1000"
            " --set train.device=cpu",
            {},
            "GB of memory",
        ),
    ],
)
def test_a_job_that_cannot_run_is_refused_before_any_work(tmp_path, arguments, environment, message):
    done = moescope("train", *arguments.split(), status=2, cwd=tmp_path, env=os.environ | environment)
    assert message in done.stderr
    assert not any(tmp_path.iterdir())


def test_openmp_threads_do_not_spin_while_they_wait(tmp_path):
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    environment |= {"OMP_DISPLAY_ENV": "verbose", "CUDA_VISIBLE_DEVICES": ""}
    done = moescope("train", "tiny-qwen3", "--set=train.device=cuda", status=2, cwd=tmp_path, env=environment)
    assert "GOMP_SPINCOUNT = '0'" in done.stderr  # GNU OpenMP lists its settings as torch loads it.
