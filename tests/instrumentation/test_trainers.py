"""Real trainers on two gloo ranks. The record is held to each one's own log."""

import importlib.util
import json
import os
import subprocess
from itertools import pairwise

import pytest

from moescope.instrumentation import schema
from tests.instrumentation.small import column, notes, rows, tokens_by_step
from tests.instrumentation.test_frameworks import TORCHRUN
from tests.instrumentation.trainer_ranks import EVAL_S, LOAD_S, SAVE_S
from tests.support import ROOT, absent, ask

# Each launch's program, the package that it needs, and its cases.
LAUNCHES = [
    ("trainer_ranks", "trl", ["trainer", "sft", "sft-model", "grpo"]),
    ("trainer_ranks", "deepspeed", ["deepspeed", "deepspeed-trainer"]),
    ("torchtitan_ranks", "torchtitan", ["torchtitan"]),
]
SLOW = pytest.mark.exhaustive
CASES = [pytest.param(case, marks=[SLOW] * (package != "trl")) for _, package, cases in LAUNCHES for case in cases]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A case's run, and what each rank saw."""
    folder = tmp_path_factory.mktemp("trainers")

    def train(case):
        program, package, cases = next(launch for launch in LAUNCHES if case in launch[2])
        if importlib.util.find_spec(package) is None:
            absent(f"{package} is not installed")
        if not (folder / f"{case}-0.json").exists():
            command = [*TORCHRUN, "-m", f"tests.instrumentation.{program}", folder, *cases]
            environment = os.environ | {"TORCHDYNAMO_DISABLE": "1"}
            done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)
            assert done.returncode == 0 and "not recorded" not in done.stderr, done.stderr[-6000:]
        return folder / case, [json.loads((folder / f"{case}-{rank}.json").read_text()) for rank in (0, 1)]

    return train


@pytest.mark.parametrize("case", CASES)
def test_steps_loss_norm_tokens_and_wall_clock_are_the_trainers_own(trained, case):
    run, ranks = trained(case)
    logged = {row["step"]: row for row in ranks[0]["log"] if "loss" in row}
    metrics = {row["step"]: row for row in rows(run, "metrics")}
    assert list(metrics) == list(logged) and len(logged) == 4 and not notes(run)
    for step, row in logged.items():
        assert metrics[step]["loss"] == pytest.approx(row["loss"], rel=1e-4, abs=1e-6)
        assert metrics[step]["grad_norm"] == pytest.approx(row["grad_norm"], rel=1e-4) and row["grad_norm"] > 0.1
        assert metrics[step]["lr"] == pytest.approx(row.get("learning_rate", metrics[step]["lr"]))
    assert tokens_by_step(run) == {step: sum(rank["tokens"][str(step)] for rank in ranks) for step in logged}

    (*_, job), ends = schema.read_run(run)["jobs"], ranks[0]["ends"]
    own = [row for step, row in metrics.items() if step >= job["first_step"]]
    times = [job["started"], *(row["time"] for row in own)]
    assert [row["wall_s"] for row in own] == pytest.approx([b - a for a, b in pairwise(times)], abs=1e-4)
    for row in own[:-1]:  # The last also has the checkpoint that follows it.
        assert row["time"] == pytest.approx(ends[str(row["step"])], abs=0.5)
    assert ends[str(max(logged))] - 0.5 < times[-1] < job["ended"]
    assert schema.read_run(run)["sizes"]["flops_per_token"] > 0


def test_a_trainers_loading_evaluation_and_checkpoints_are_timed_and_its_resume_is_found(trained):
    run, ranks = trained("trainer")
    (evaluated,) = [row for row in ranks[0]["log"] if "eval_loss" in row and row["step"] == 3]
    assert column(run, "metrics", "val_loss")[:3] == [None, None, pytest.approx(evaluated["eval_loss"])]
    steps = [row for row in rows(run, "rank_steps") if row["rank"] == 0]
    assert [row["checkpoint_s"] >= SAVE_S for row in steps] == [False, False, False, True]
    assert [row["eval_s"] >= EVAL_S for row in steps] == [False, False, False, True]
    assert all(row["data_s"] >= 4 * LOAD_S and row["comm_s"] > 0 for row in steps)
    again = ask("sql", run, "SELECT step, checkpoint_s FROM superseded_metrics ORDER BY step")["rows"]
    assert [row["step"] for row in again] == [3, 4] and again[0]["checkpoint_s"] >= SAVE_S


def test_grpos_rollouts_are_timed_and_route_as_its_training_does(trained):
    run, _ = trained("grpo")
    assert all(row["rollout_s"] > 0 and row["rollout_changed_pct"] == 0 for row in rows(run, "metrics"))


@SLOW
def test_torchtitans_chunked_loss_loader_and_checkpoints_are_timed(trained):
    from tests.instrumentation.torchtitan_ranks import HEAD_S, PADDING

    run, ranks = trained("torchtitan")
    evaluated = [row["eval_loss"] for row in ranks[0]["log"] if "eval_loss" in row]
    assert column(run, "metrics", "val_loss") == [evaluated[0], None, evaluated[-1], None]
    assert {row["padding_tokens"] for row in rows(run, "dispatch")} == {PADDING}
    last = [row for row in rows(run, "timing") if (row["step"], row["rank"]) == (4, 0)]
    assert sum(row["end_ns"] - row["start_ns"] for row in last if row["stage"] == "head") > 8 * HEAD_S * 1e9
    assert {"data", "reduce_grads", "optimizer"} <= {row["stage"] for row in last}
    assert [seconds > 0 for seconds in column(run, "metrics", "checkpoint_s")] == [False, False, False, True]
    assert [job["first_step"] for job in schema.read_run(run)["jobs"]] == [1, 3]
