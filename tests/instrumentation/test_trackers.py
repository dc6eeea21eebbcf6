"""TensorBoard and Weights & Biases, through their real clients. W&B is offline, and its log is read back from disk."""

import json
import math
import shutil
from contextlib import suppress

import pytest
import torch

from moescope.instrumentation import Recorder

IDS = torch.tensor([[0], [0], [0], [1]])  # Of four experts: max_vio 2, two dead.


def train(run, steps, offset, **options):
    with Recorder(run, num_layers=1, num_experts=4, top_k=1, **options) as recorder:
        for step in steps:
            with recorder.step(step):
                recorder.route(0, IDS)
                recorder.metrics(loss=step + offset)
        if not offset:
            raise ZeroDivisionError


def crash_and_resume(run, **options):
    """Steps 3 and 4 are trained twice."""
    with pytest.raises(ZeroDivisionError):
        train(run, range(1, 5), 0, **options)
    train(run, range(3, 6), 0.5, resume_after=2, **options)


def test_tensorboard_has_each_step_once_with_its_balance(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    crash_and_resume(tmp_path, tensorboard=True)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(point.step, point.value) for point in events.Scalars("loss")] == [
        (1, 1),
        (2, 2),
        (3, 3.5),
        (4, 4.5),
        (5, 5.5),
    ]
    entropy = -(0.75 * math.log(0.75) + 0.25 * math.log(0.25)) / math.log(4)
    names = ("balance/max_vio", "max_vio/layer_0", "balance/dead_experts", "balance/entropy")
    assert [events.Scalars(name)[-1].value for name in names] == pytest.approx([2, 2, 2, entropy])


def records(file):
    """A .wandb file is a LevelDB log of protocol buffers, after a header of seven bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, payload = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := 32768 - at % 32768) < 7:
            at += left
            continue
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        payload, at = payload + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # A whole record, or its last piece.
            yield Record.FromString(payload)
            payload = b""


def test_wandb_keeps_the_steps_of_a_resume_and_marks_a_crash(tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    import wandb

    jobs = []
    for steps, offset, resume_after in ((range(1, 5), 0, None), (range(3, 6), 0.5, 2)):
        info = {"config": {"lr": 0.1, "api_key": "planted-secret"}}
        with suppress(ZeroDivisionError):
            train(tmp_path / "run", steps, offset, resume_after=resume_after, wandb_project="lab", info=info)
        wandb.teardown()
        (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
        assert b"planted-secret" not in file.read_bytes()
        jobs.append(list(records(file)))
        shutil.rmtree(tmp_path / "wandb")

    def having(job, field):
        return [getattr(record, field) for record in job if record.HasField(field)]

    def history(job):
        rows = [
            {item.key or item.nested_key[0]: json.loads(item.value_json) for item in row.item}
            for row in having(job, "history")
        ]
        # W&B drops a row whose `_step` is not above the last, so that must never be the training step.
        assert [row["_step"] for row in rows] == list(range(len(rows)))
        return [(row["step"], row["loss"], row["balance/max_vio"]) for row in rows]

    crashed, resumed = jobs
    assert history(crashed) == [(step, step, 2) for step in range(1, 5)]
    assert history(resumed) == [(step, step + 0.5, 2) for step in range(3, 6)]
    assert [having(job, "exit")[0].exit_code for job in jobs] == [1, 0]
    assert len({(having(job, "run")[0].project, having(job, "run")[0].run_id) for job in jobs}) == 1
    assert ("*", "step") in {(metric.glob_name, metric.step_metric) for metric in having(resumed, "metric")}
