"""What expert parallelism sends, what it overlaps, and where it places the experts."""

import json
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
import torch.nn.functional as F

from moescope.trainer.export import export
from moescope.trainer.parallel.stream import CudaStream
from tests.trainer.jobs import batch_of, mesh, train, worst, wrap

EP = f"{mesh('ep=2')} train.checkpoint_every=1 train.keep_checkpoints=0"
SHUFFLED = {"0": [[7, 2, 5, 0], [1, 6, 3, 4]], "1": [[4, 5, 6, 7], [3, 2, 1, 0]], "3": [[0, 2, 4, 6], [1, 3, 5, 7]]}


ENGINE = {
    "executor",
    "stages",
    "exchange",
    "dispatch",
    "stream",
    "pipeline",
    "sharding",
    "balance",
    "optimizer",
    "layer",
}


def report_traffic():
    """Print the rows that each dispatch brings, and each place where the engine reads a tensor back to the host."""
    import torch.distributed as dist

    from moescope.trainer.parallel.exchange import Exchange

    @wrap(Exchange, "dispatch")
    def _(dispatch, *args):
        message, order, group_ends = dispatch(*args)
        sys.stdout.write(f"arrived {dist.get_rank()} {len(message)} {int((order.slots >= 0).sum())}\n")
        return message, order, group_ends

    def reading(read, *args, **named):
        caller = Path(sys._getframe(2).f_code.co_filename)
        if caller.stem in ENGINE:
            sys.stdout.write(f"sync {caller.stem}\n")
        return read(*args, **named)

    sys.stdout.reconfigure(line_buffering=True)
    for name in ("tolist", "item", "nonzero", "cpu", "__int__", "__float__", "__bool__"):
        wrap(torch.Tensor, name)(reading)


def test_a_token_travels_once_to_each_rank_with_one_host_sync_a_layer(tmp_path):
    run = train(tmp_path / "run", f"{mesh('ep=2')} model.top_k=5 train.steps=1", plant=report_traffic)
    lines = [line.split() for line in run.output.splitlines()]
    arrived = [[int(word) for word in line[1:]] for line in lines if line[0] == "arrived"]
    chosen = [row["expert_ids"] for row in run.rows("routing")]
    for rank in (0, 1):
        here = [[expert for expert in ids if expert // 4 == rank] for ids in chosen]
        assert sum(rows for receiver, rows, _ in arrived if receiver == rank) == sum(map(bool, here))
        assert sum(assignments for receiver, _, assignments in arrived if receiver == rank) == sum(map(len, here))
    assert Counter(line[1] for line in lines if line[0] == "sync") == {"exchange": 4 * 8}  # Layers × microbatches.


def delay_rank_1(flag):
    """Rank 1 runs its experts a quarter of a second after rank 0 has begun to wait for their outputs."""
    import torch.distributed as dist

    from moescope.instrumentation.timing import SpanWait
    from moescope.trainer.models.layer import Layer

    @wrap(SpanWait, "__enter__")
    def _(enter, wait):
        enter(wait)
        if dist.get_rank() == 0 and wait._span.labels[2:] == ("combine", "f"):
            flag.touch()

    @wrap(Layer, "mlp")
    def _(mlp, *args):
        if dist.get_rank() == 1:
            while not flag.exists():
                time.sleep(0.01)
            flag.unlink()
            time.sleep(0.25)
        return mlp(*args)


def test_waiting_for_a_late_peer_is_blocked_time_of_the_combine(tmp_path):
    settings = f"{mesh('ep=2 schedule=1f1b')} model.num_layers=1 train.global_batch=2 train.steps=2"
    timing = train(tmp_path / "run", settings, plant=partial(delay_rank_1, tmp_path / "waits")).rows("timing")
    row = {(row["rank"], row["stage"]): row for row in timing if row["step"] == 2 and row["phase"] == "f"}
    combine = row[0, "combine"]
    assert combine["blocked_ns"] >= 0.25e9
    assert combine["start_ns"] < row[1, "mlp"]["end_ns"] < combine["end_ns"]
    assert row[1, "mlp"]["blocked_ns"] == 0


def test_every_rank_times_every_stage_and_an_overlap_alternates(trained):
    timing = [row for row in trained(mesh("pp=2 ep=2")).rows("timing", "start_ns") if row["step"] == 3]
    for rank, layers in enumerate([(0, 3), (0, 3), (1, 2), (1, 2)]):
        rank_rows = [row for row in timing if row["rank"] == rank]
        seen = Counter((row["layer"], row["stage"], row["phase"]) for row in rank_rows)
        for layer in layers:
            for stage in ("attention", "dispatch", "mlp", "combine", "aggregate"):
                assert seen[layer, stage, "f"] == seen[layer, stage, "b"] == 4
            assert seen[layer, "mlp", "w"] == 4
            assert seen[layer, "gather_params", None] == seen[layer, "reduce_grads", None] == 1
        assert {"data", "pipeline", "optimizer"} <= {row["stage"] for row in rank_rows}
        order = " ".join(f"{row['stage']}.{row['phase']}" for row in rank_rows if row["stage"] not in ("embed", "gc"))
        assert "combine.b attention.f dispatch.f mlp.b dispatch.b mlp.w mlp.f combine.f attention.b" in order
    assert any((row["stage"], row["phase"]) == ("attention", "w") for row in timing)


def test_on_a_gpu_a_job_that_syncs_waits_for_the_experts_weight_gradients_and_keeps_its_place(monkeypatch):
    """CUDA is a stand-in here, so this checks the order of the calls and no more."""
    cuda, order = MagicMock(), []
    monkeypatch.setattr(torch, "cuda", cuda)
    stream = CudaStream(torch.device("cuda"))
    earlier = stream.start(MagicMock(), lambda: order.append("combine b") or 0)
    first = stream.start(MagicMock(), lambda: order.append("dispatch f") or 1, syncs=True)
    assert earlier() == 0
    order.append("mlp b")
    second = stream.start(MagicMock(), lambda: order.append("dispatch b") or 2)
    order.append("mlp w")
    assert first() == 1
    assert order == ["combine b", "mlp b", "mlp w", "dispatch f", "dispatch b"]
    assert (second(), stream.start(MagicMock(), lambda: 3, syncs=True)()) == (2, 3)
    assert cuda.current_stream().wait_event.call_count == cuda.Stream().wait_event.call_count == 4


def placed(folder, layers):
    (folder / "placement.json").write_text(json.dumps({"ep": 2, "layers": layers}))
    return f"parallel.placement={folder / 'placement.json'}"


def test_a_placement_given_on_resume_moves_the_optimizer_state_and_changes_nothing(trained, tmp_path):
    from tests.trainer.models.peers import load_peer

    train(tmp_path / "run", EP, options=["--until", 1])
    run = train(tmp_path / "run", f"{EP} parallel.dp=2 {placed(tmp_path, SHUFFLED)}", options=["--resume"])
    plain = trained(EP)
    assert run.metric("loss") == pytest.approx(plain.metric("loss"), rel=1e-5)
    assert run.load() == plain.load()
    for state in (":exp_avg", ":exp_avg_sq"):
        assert worst(run.tensors(3, state), plain.tensors(3, state))[0] < 1e-3
    assert [segment["placement"] for segment in run.info["segments"]] == [None, SHUFFLED]

    # The export, which knows no placement, scores the next batch as the trainer did.
    export(run.path, tmp_path / "hf", step=2)
    batch = batch_of(run, 3)
    loss = F.cross_entropy(load_peer(tmp_path / "hf")(batch.tokens).logits.flatten(0, 1), batch.targets.flatten())
    assert loss.item() == pytest.approx(run.metric("loss")[2], rel=1e-5)


def skew_towards(experts):
    from moescope.trainer.models.layer import Router

    wrap(Router, "logits")(lambda logits, *args: logits(*args) + F.one_hot(torch.tensor(experts), 8).sum(0))
    report_traffic()


def test_a_proposed_placement_lowers_the_imbalance_that_the_ranks_really_get(tmp_path):
    from moescope.analysis.routing.placement import propose
    from moescope.analysis.selection import ALL
    from moescope.analysis.sources.source import Source

    def imbalance(run):
        lines = [line.split() for line in run.output.splitlines() if line.startswith("arrived")]
        loads = [[int(line[3]) for line in lines if line[1] == rank] for rank in "01"]
        return sum(map(max, *loads)) / (sum(map(sum, loads)) / 2)

    settings, plant = f"{mesh('ep=2')} model.num_layers=2 train.steps=4", partial(skew_towards, [0, 1, 2])
    before = train(tmp_path / "before", settings, plant=plant)
    layers = propose(Source(before.path), ALL, ep=2, effort=0.1).placement.to_json()["layers"]
    after = train(tmp_path / "after", f"{settings} {placed(tmp_path, layers)}", plant=plant)
    assert imbalance(after) < 1.15 < 1.3 < imbalance(before)
    assert after.metric("loss") == pytest.approx(before.metric("loss"), rel=1e-5)
