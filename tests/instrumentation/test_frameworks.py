"""The real Megatron-Core and TorchTitan on two gloo ranks, held to their own losses, norms and counts."""

import importlib.util
import json
import os
import subprocess
import sys
from collections import Counter

import pytest
import torch

from moescope.instrumentation import Recorder, RecordingError, attach
from tests.instrumentation.small import column, loads, rows
from tests.support import ROOT, absent, ask

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
FULL_RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
HOT = {"ep": 2, "hot_layer": 1, "layers": 2, "steps": 5}
CASES = {
    "megatron": {
        "hot": HOT,
        "recomputed": {"ep": 2} | FULL_RECOMPUTE,
        "overlapped": {"ep": 2, "overlap": True},
        "pipelined": {"pp": 2, "vpp": 2},
        "resumed": {"pp": 2, "resumed_at": 100, "pipeline_model_parallel_layout": "Etttt|L"},
        "shared_overlap": {"ep": 2, "moe_shared_expert_intermediate_size": 16, "moe_shared_expert_overlap": True},
        "padded": {"ep": 2, "moe_expert_capacity_factor": 1.5, "moe_pad_expert_input_to_capacity": True},
        "split_experts": {"expert_tp": 2},
        "plain": {"ep": 2},
    },
    "torchtitan": {"hot": HOT, "recomputed": {"ep": 2, "recompute": True}, "plain": {"ep": 2}},
}
COMPARED = [(framework, case) for framework, cases in CASES.items() for case in cases if case != "hot"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folder of a framework's runs. One launch trains all its cases."""
    launches = {}

    def train(framework):
        if importlib.util.find_spec(framework) is None:
            absent(f"{framework} is not installed")
        if framework not in launches:
            folder = tmp_path_factory.mktemp(framework)
            program = ["-m", "tests.instrumentation.framework_ranks", framework, folder, json.dumps(CASES[framework])]
            environment = os.environ | {"TORCHDYNAMO_DISABLE": "1"}  # Their fused helpers would take minutes to build.
            done = subprocess.run(
                [*TORCHRUN, *program], cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900
            )
            launches[framework] = folder, done
        folder, done = launches[framework]
        assert done.returncode == 0 and "not recorded" not in done.stderr, done.stderr[-4000:]
        return folder

    return train


@pytest.mark.parametrize(("framework", "case"), COMPARED)
def test_a_job_is_unchanged_and_recorded_as_it_counts_itself(trained, framework, case):
    run, settings = trained(framework) / case, CASES[framework][case]
    ranks = [json.loads(run.with_name(f"{case}-{rank}.json").read_text()) for rank in range(2)]
    assert all(rank["attached"] == rank["plain"] for rank in ranks)

    expected = Counter()
    for rank, seen in enumerate(ranks):
        for step, result in enumerate(seen["plain"], 1 + settings.get("resumed_at", 0)):
            for layer, counts in result["counts"].items():
                expected.update({(rank, step, int(layer), expert): count for expert, count in enumerate(counts)})
    found, load = Counter(), Counter()
    for row in rows(run, "dispatch"):
        work = row["assignments"] + row["padding"] * (case == "padded")  # Megatron counts what fills its capacity.
        found[row["rank"], row["step"], row["layer"], row["expert"]] += work
    for key, count in expected.items():
        load[key[1:]] += count
    assert found == expected and expected.total() > 0
    assert loads(run) + (loads(run, "padding") if case == "padded" else Counter()) == +load

    metrics = rows(run, "metrics")
    assert [row["grad_norm"] for row in metrics] == pytest.approx([step["grad_norm"] for step in ranks[0]["plain"]])
    for step, row in enumerate(metrics):
        losses = [loss for rank in ranks for loss in rank["plain"][step]["losses"]]
        loss = sum(losses) / len(losses) if framework == "megatron" else losses[0]
        assert row["loss"] == pytest.approx(loss)

    described = json.loads((run / "run.json").read_text())
    sizes = {"pp": settings.get("pp"), "ep": settings.get("ep"), "tp": settings.get("expert_tp")}
    mesh = {axis: size for axis, size in described["segments"][0]["mesh"].items() if size > 1}
    assert mesh == {axis: size for axis, size in sizes.items() if size} and described["status"] == "finished"
    timed = {(r["rank"], r["step"], r["layer"], r["microbatch"], r["stage"], r["phase"]) for r in rows(run, "timing")}
    stages = [(stage, phase) for stage in ("attention", "dispatch", "mlp", "combine") for phase in "fb"]
    assert {(*key[:3], microbatch, *stage) for key in expected for microbatch in (0, 1) for stage in stages} <= timed


def stages_of(run, rank):
    return {(row["stage"], row["phase"]) for row in rows(run, "timing") if row["rank"] == rank and row["stage"] != "gc"}


def test_megatrons_loop_gives_its_validation_and_a_chunk_of_only_the_loss_is_the_head(trained):
    run = trained("megatron") / "resumed"
    assert column(run, "metrics", "val_loss") == [None, 2.5] and all(column(run, "metrics", "checkpoint_s")[1:])
    assert json.loads((run / "run.json").read_text())["sizes"]["flops_per_token"] == 1000
    unphased = {(stage, None) for stage in ("pipeline", "reduce_grads", "optimizer", "checkpoint")}
    assert stages_of(run, 1) == {("head", "f"), ("head", "b")} | unphased and unphased < stages_of(run, 0)


def test_under_megatrons_overlap_an_exchange_that_no_compute_covers_is_exposed(trained):
    run = trained("megatron") / "overlapped"  # On a CPU nothing overlaps.
    exchanges = [row for row in rows(run, "timing") if row["stage"] in ("dispatch", "combine")]
    assert all(row["blocked_ns"] == row["end_ns"] - row["start_ns"] > 0 for row in exchanges)
    assert {(stage, phase) for stage in ("embed", "head") for phase in "fb"} <= stages_of(run, 0)


def test_shared_experts_that_run_beside_the_exchange_are_timed(trained):
    beside, plain = (
        Counter((row["stage"], row["phase"]) for row in rows(trained("megatron") / case, "timing") if row["phase"])
        for case in ("shared_overlap", "plain")
    )
    products = 2 * 2 * 2 * 4 * 2  # In each of the ranks, steps, microbatches and layers.
    assert [(beside - plain)["aggregate", phase] for phase in "fb"] == [products, products]


def test_experts_that_are_padded_to_capacity_have_even_work_and_uneven_load(trained):
    dispatch = rows(trained("megatron") / "padded", "dispatch")
    assert {row["assignments"] + row["padding"] for row in dispatch} == {1.5 * 32 * 2 / 8}
    assert len({row["assignments"] for row in dispatch}) > 3 and {row["tokens"] for row in dispatch} == {32}


@pytest.mark.parametrize("framework", CASES)
def test_a_planted_hot_expert_is_named_with_a_cost(trained, framework):
    run = trained(framework) / "hot"
    findings = {row["cause"]: row for row in ask("diagnose", run)["rows"]}
    finding = findings["expert_imbalance"]  # Rank 1 gets about 27 assignments too many, twice a step: 220 ms.
    assert "7 (4.0×)" in finding["evidence"]
    assert (finding["layer"], finding["rank"]) == (1, 1) and finding["cost_ms"] > 100
    assert max(ask("routing-cost", run)["rows"], key=lambda row: row["cost_ms"])["layer"] == 1
    assert {"attention", "dispatch", "mlp", "combine"} <= {row["stage"] for row in ask("stages", run)["rows"]}
    (prediction,) = ask("whatif", run, "--set", "fix=expert_imbalance")["rows"]
    assert prediction["measured_ms"] - prediction["predicted_ms"] > 100


class TopKRouter(torch.nn.Module):
    """Megatron's interface, with a choice that the test dictates: [length × sequences, experts]."""

    topk, num_experts, layer_number = 2, 4, 6

    def forward(self, hidden, padding_mask=None):
        weights = hidden.flatten(0, 1)
        return weights, weights > 0


def test_megatrons_tokens_are_put_in_sequence_order_without_padding_or_dropped_choices(tmp_path):
    first, second = [[0, 0.7, 0.3, 0], [0.9, 0, 0, 0]], [[0, 0, 0.2, 0.8], [0.5, 0.4, 0, 0]]
    with attach(router := TopKRouter(), tmp_path):
        router(torch.tensor([first, second]).transpose(0, 1), torch.tensor([[False, False], [False, True]]))
    found = [(row["layer"], row["sample"], row["position"], row["expert_ids"]) for row in rows(tmp_path, "routing")]
    assert found == [(5, 0, 0, [1, 2]), (5, 0, 1, [0]), (5, 1, 0, [3, 2])]


def test_a_mesh_may_have_tp_and_must_match_the_job(tmp_path):
    Recorder(tmp_path / "a", mesh={"tp": 1}).close()
    with pytest.raises(RecordingError, match="ep and tp whose product"):
        Recorder(tmp_path / "b", mesh={"tp": 2})


def test_no_framework_is_imported_for_another_one(tmp_path):
    script = f"""
import sys, torch
from moescope.instrumentation import attach
class TokenChoiceTopKRouter(torch.nn.Module):
    top_k, num_experts = 1, 2
attach(TokenChoiceTopKRouter(), {str(tmp_path)!r}).close()
print([name for name in sys.modules if name.split(".")[-1] in ("megatron", "torchtitan", "transformers")])"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "megatron" not in done.stdout and "'transformers'" not in done.stdout and "'torchtitan'" not in done.stdout


@pytest.mark.exhaustive
def test_a_transformers_model_counts_the_same_in_every_mesh(tmp_path):
    program = ["-m", "tests.instrumentation.transformers_ranks", tmp_path]
    done = subprocess.run([*TORCHRUN, *program], cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0 and "not recorded" not in done.stderr, done.stderr[-4000:]
    losses = [row["loss"] for row in rows(tmp_path / "alone", "metrics")]
    delayed = [row for row in rows(tmp_path / "zero-bubble", "timing") if (row["rank"], row["phase"]) == (1, "w")]
    assert {(row["layer"], row["stage"]) for row in delayed} >= {(n, s) for n in (1, 3) for s in ("attention", "mlp")}
    assert ("pipeline", None) in stages_of(tmp_path / "pp", 1)
    norms = [column(tmp_path / run, "metrics", "grad_norm") for run in ("fsdp", "alone")]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)
    for axis in ("dp", "pp", "ep", "tp"):
        run = tmp_path / axis
        assert json.loads((run / "run.json").read_text())["segments"][0]["mesh"][axis] == 2
        assert rows(run, "load") == rows(tmp_path / "alone", "load"), axis
        assert axis == "pp" or [row["loss"] for row in rows(run, "metrics")] == pytest.approx(losses, rel=1e-4)
        timed = {(row["rank"], row["stage"], row["phase"]) for row in rows(run, "timing")}
        assert {(rank, stage, phase) for rank in (0, 1) for stage in ("dispatch", "mlp") for phase in "fb"} <= timed
