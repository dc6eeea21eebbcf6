"""The trainer as the profilers see it."""

import gzip
import json
import os
import sqlite3
import sys
from collections import Counter, defaultdict
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from moescope.instrumentation.labels import parse
from tests.support import moescope, program
from tests.trainer.jobs import SMALL, mesh, train, wrap

STAGES = ("attention", "dispatch", "mlp", "combine", "aggregate")


def sets(settings):
    return [f"--set={word}" for word in f"{SMALL} train.global_batch=4 {settings}".split()]


def assert_whole_step(names, step, microbatches):
    labels = [label for name in names if (label := parse(name)) and not label.wait]
    assert [label.step for label in labels if label.step] == [step]
    found = Counter((label.microbatch, label.layer, label.stage, label.phase) for label in labels)
    for place in (
        (m, n, stage, phase) for m in range(microbatches) for n in range(4) for stage in STAGES for phase in "fb"
    ):
        assert found[place] == 1, place


def nvtx_by_process(run):
    names = defaultdict(list)
    with closing(sqlite3.connect(run / "profiles/profile.sqlite")) as db:
        query = "SELECT globalTid >> 24, coalesce(text, value) FROM NVTX_EVENTS LEFT JOIN StringIds ON id = textId"
        for process, name in db.execute(f"{query} WHERE end IS NOT NULL"):
            names[process].append(name)
    return list(names.values())


@pytest.mark.parametrize("ep", [pytest.param(1, marks=pytest.mark.exhaustive), 2])
def test_nsys_finds_each_stage_of_each_layer_in_the_chosen_step_and_no_other(tmp_path, ep):
    program("nsys")
    run, environment = tmp_path / "run", os.environ | {"API_TOKEN": "planted-secret"}
    moescope("profile", "tiny-qwen3", "--step", 2, "--out", run, *sets(f"parallel.ep={ep}"), env=environment)
    ranks = nvtx_by_process(run)
    assert len(ranks) == ep
    for names in ranks:
        assert_whole_step(names, 2, 4 // ep)
    assert (run.with_name(f"{run.name}.private") / "profile.nsys-rep").is_file()
    assert b"planted-secret" not in (run / "profiles/profile.sqlite").read_bytes()


def test_a_step_in_the_middle_of_any_command_is_captured_alone(tmp_path):
    program("nsys")
    run = tmp_path / "run"
    command = [sys.executable, "-m", "moescope.cli", "train", "tiny-qwen3", "--out", run, *sets("")]
    moescope("profile", "--out", run, "--step", 2, "--", *command)
    (names,) = nvtx_by_process(run)
    assert_whole_step(names, 2, 4)


def torch_names(trace):
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    return [event["name"] for event in events if event.get("cat") == "user_annotation"]


def test_the_same_labels_reach_the_pytorch_profiler(tmp_path):
    moescope("profile", "tiny-qwen3", "--step", 2, "--with", "torch", "--out", tmp_path / "run", *sets(""))
    (trace,) = (tmp_path / "run/profiles").iterdir()
    assert_whole_step(torch_names(trace), 2, 4)


def touch_triggers_in_step_1(run):
    import torch.distributed as dist

    from moescope.trainer.executor import Executor

    @wrap(Executor, "run")
    def _(execute, executor, step):
        for name in ("trigger-routing", "trigger-profile") if step == 1 and dist.get_rank() == 0 else ():
            Path(run, name).touch()
        executor.recorder.flush()  # The background thread looks for them a few times a second, and at a flush.
        return execute(executor, step)


def test_trigger_files_make_all_ranks_record_the_same_step(tmp_path):
    settings = f"{mesh('ep=2')} train.global_batch=4 record.routing_tokens=0 record.timing_every=0 train.steps=3"
    run = train(tmp_path / "run", settings, plant=partial(touch_triggers_in_step_1, tmp_path / "run"))
    for table in ("routing", "timing"):
        assert {(row["step"], row["rank"]) for row in run.rows(table)} == {(3, 0), (3, 1)}
    for rank in (0, 1):
        assert_whole_step(torch_names(run.path / f"profiles/step3-rank{rank}.json.gz"), 3, 2)


def run_out_of_memory():
    import torch

    from moescope.trainer.models.layer import Layer

    wrap(Layer, "mlp")(lambda *_: torch.empty(2**60, dtype=torch.uint8))


def test_memory_is_recorded_by_stage_and_when_it_runs_out(tmp_path):
    run = train(tmp_path / "run", "record.memory_step=1 train.steps=1 train.global_batch=1")
    held = {(row["layer"], row["stage"], row["phase"]): row["allocated_bytes"] for row in run.rows("memory")}
    assert held[0, "attention", "f"] < held[3, "mlp", "f"] > held[0, "attention", "b"]

    failed = train(tmp_path / "failed", plant=run_out_of_memory, status=1)
    assert "error: rank 0 ran out of memory" in failed.output
    assert failed.rows("memory", "end_ns")[-1]["stage"] == "out_of_memory"
