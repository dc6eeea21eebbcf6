"""Logs that the real TorchTitan and transformers trainers write, held to what those trainers computed."""

import importlib.util
import json
import os
import subprocess
import sys
import time

import pytest
import torch
from pytest import approx

from moescope.analysis.diagnosis.diagnose import diagnose
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.steps import summary
from moescope.analysis.training.goodput import goodput
from moescope.planning.errors import InputError
from tests.support import ROOT, absent


def metrics(path):
    return Source(path).query("metrics", "FROM metrics ORDER BY step").to_pylist()


def run_torchtitan(folder, *failing_step):
    """On two ranks. Its output is added to the log."""
    if importlib.util.find_spec("torchtitan") is None:
        absent("torchtitan is not installed")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "--role=rank"]
    command = [*launcher, "--tee=3", "-m", "tests.analysis.training.torchtitan_loop", folder, *failing_step]
    environment = os.environ | {"TORCHDYNAMO_DISABLE": "1"}
    with open(folder / "log", "a") as log:
        subprocess.run(command, cwd=ROOT, env=environment, stdout=log, stderr=log, timeout=900)
    return {row["step"]: row for row in map(json.loads, (folder / "truth.jsonl").read_text().splitlines())}


def test_torchtitans_log_gives_its_steps_its_saves_and_its_crash(tmp_path):
    truth = run_torchtitan(tmp_path, "12")
    steps = metrics(tmp_path / "log")
    assert [row["step"] for row in steps] == list(truth) == [1, 2, 4, 6, 8, 10]
    for name in ("loss", "grad_norm"):
        assert [row[name] for row in steps] == approx([row[name] for row in truth.values()], abs=1e-4)
    assert sum(row["wall_s"] for row in steps[1:]) == approx(truth[10]["time"] - truth[1]["time"], abs=0.3)
    assert [row["step"] for row in steps if row["checkpoint_s"] >= 0.5] == [6, 10]
    (row,) = summary(Source(tmp_path / "log")).rows
    assert (row["ranks"], row["steps"], row["status"]) == (2, 10, "failed")
    assert row["tokens_per_s"] * row["step_ms"] / 1e3 == approx(64, rel=0.01)
    crash = diagnose(Source(tmp_path / "log")).rows[0]
    assert (crash["cause"], crash["rank"]) == ("crash", 1) and "out of memory" in crash["evidence"]


@pytest.mark.exhaustive
def test_torchtitans_restart_redoes_the_steps_after_its_checkpoint(tmp_path):
    run_torchtitan(tmp_path, "12")
    truth, source = run_torchtitan(tmp_path), Source(tmp_path / "log")
    assert [(job.first_step, job.last_step, job.status) for job in source.jobs] == [
        (1, 10, "failed"),
        (9, 12, "finished"),
    ]
    assert {row["step"]: row["loss"] for row in metrics(source.path)} == approx(
        {step: row["loss"] for step, row in truth.items()}, abs=1e-4
    )
    assert {"redone", "between_jobs", "checkpoints", "startup"} <= {row["part"] for row in goodput(source).rows}


def train_transformers(folder, slow_step=None, nan_step=None, resume=None, **settings):
    """Gives each step's end."""
    import transformers

    sizes = {"hidden_size": 16, "moe_intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8, "num_experts": 4}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(vocab_size=32, **sizes, **heads))
    data, ends = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (4, 8))], {}

    class Faults(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **more):
            time.sleep(3 * (state.global_step + 1 == slow_step))
            if state.global_step + 1 == nan_step:
                model.lm_head.weight.data[0, 0] = float("nan")

        def on_step_end(self, args, state, control, **more):
            ends[state.global_step] = time.time()

    usual = {"max_steps": 30, "logging_steps": 2, "save_steps": 20, "per_device_train_batch_size": 2, "eval_steps": 10}
    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, report_to="none", eval_strategy="steps", disable_tqdm=True, **usual | settings
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data, callbacks=[Faults()])
    trainer.train(resume)
    trainer.save_state()
    return ends, trainer.state.log_history


def test_a_trainer_state_gives_its_curves_and_where_they_stop_being_finite(tmp_path):
    _, history = train_transformers(tmp_path, nan_step=21)
    steps = metrics(tmp_path)  # The whole folder, with a copy in each checkpoint.
    assert [row["loss"] for row in steps] == [entry["loss"] for entry in history if "loss" in entry]
    assert steps[4]["val_loss"] == next(entry["eval_loss"] for entry in history if "eval_loss" in entry)
    (row,) = summary(Source(tmp_path)).rows
    evaluating_s = sum(entry.get("eval_runtime", 0) for entry in history)
    assert (row["steps"], row["status"], row["goodput_pct"]) == (30, "finished", None)
    assert row["step_ms"] == approx(1e3 * (history[-1]["train_runtime"] - evaluating_s) / 30)
    (finding,) = diagnose(Source(tmp_path)).rows
    assert (finding["cause"], finding["step"]) == ("loss_spike", 22)
    assert summary(Source(tmp_path / "checkpoint-20")).rows[0]["step_ms"] is None
    (tmp_path / "cut.json").write_bytes((tmp_path / "trainer_state.json").read_bytes()[:900])
    with pytest.raises(InputError, match=r"cut\.json is no whole"):
        summary(Source(tmp_path / "cut.json"))


def test_a_trainer_that_counts_tokens_also_times_its_steps_across_a_resume(tmp_path):
    counting = {"include_num_input_tokens_seen": True, "logging_steps": 1}
    train_transformers(tmp_path, **counting)
    ends, _ = train_transformers(tmp_path, slow_step=26, resume=str(tmp_path / "checkpoint-20"), **counting)
    source = Source(tmp_path / "trainer_state.json")
    assert [job.first_step for job in source.jobs] == [1, 21]
    stalled = metrics(source.path)[25]
    assert stalled["step_time_s"] == approx(ends[26] - ends[25], abs=0.3)
    assert stalled["tokens_per_s"] * stalled["step_time_s"] == approx(16)
    assert "Step 26 took" in diagnose(source).rows[0]["evidence"]
