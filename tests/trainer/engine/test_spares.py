"""Training with spare experts changes where tokens are served, and nothing else."""

import json
import subprocess
import sys
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from moescope.analysis.routing.batches import batch_imbalance
from moescope.analysis.routing.load import expert_load
from moescope.analysis.routing.traffic import traffic
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from tests.support import ROOT
from tests.trainer.engine.test_parity import SETTINGS
from tests.trainer.engine.test_standin import assert_trains_as_a_cpu_does
from tests.trainer.jobs import Run, mesh, train, worst, wrap

# Copies are chosen after every step, and the router's favourite moves.
SPARES = f"{SETTINGS} parallel.spare_every=1"
FAVOURITES = {1: 1, 2: 6, 3: 6}


def moving_favourite():
    from moescope.trainer.executor import Executor
    from moescope.trainer.models.layer import Router

    now = {}
    wrap(Executor, "run")(lambda run, executor, step: now.update(step=step) or run(executor, step))

    @wrap(Router, "logits")
    def _(logits, router, tokens):
        scores = logits(router, tokens)
        return scores + 3 * F.one_hot(torch.tensor(FAVOURITES[now["step"]]), scores.shape[1])


def assert_alike(run, reference):
    """The loss, and in every step each parameter's gradient."""
    for name in ("loss", "aux_loss", "grad_norm"):
        assert run.metric(name) == pytest.approx(reference.metric(name), rel=1e-4, abs=0), name
    for step in (1, 2, 3):
        error, name = worst(run.tensors(step, ":exp_avg"), reference.tensors(step, ":exp_avg"))
        assert error <= 1e-4, f"the gradient of {name} in step {step}"
    assert run.load() == reference.load()


def used_copies(run, step):
    return {
        (row["layer"], row["rank"], row["expert"])
        for row in run.rows("copies")
        if row["step"] == step
        if row["assignments"]
    }


@pytest.mark.parametrize(
    ("preset", "axes", "more"),
    [
        ("tiny-qwen3", "ep=2 spare_experts=1", ""),
        ("tiny-qwen3", "ep=4 spare_experts=2", ""),
        ("tiny-qwen3", "pp=2 ep=2 spare_experts=1", "train.recompute=full"),
        ("tiny-qwen3", "cp=2 ep=2 spare_experts=3", ""),
        ("tiny-gpt-oss", "dp=2 ep=2 spare_experts=1", ""),  # Its experts have biases.
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                ("tiny-deepseek-v2", "pp=2 ep=2 schedule=1f1b spare_experts=2", ""),
                ("tiny-qwen3", "dp=2 dp_replicate=2 ep=2 spare_experts=1", ""),
                ("tiny-qwen3", "pp=2 dp=2 cp=2 ep=2 spare_experts=1", ""),
                ("tiny-qwen3", "ep=4 spare_experts=1", ""),
            ]
        ),
    ],
)
def test_with_copies_that_change_a_mesh_trains_as_one_process(trained, preset, axes, more):
    run = trained(f"{SPARES} {mesh(axes)} {more}".strip(), preset, moving_favourite)
    assert used_copies(run, 1) and used_copies(run, 3) - used_copies(run, 1)
    assert_alike(run, trained(SETTINGS, preset, moving_favourite))


def lose_a_gradient():
    """Rank 1's copies in layer 2 send zeros home."""
    from moescope.trainer.parallel.spares import Spares

    moving_favourite()

    @wrap(Spares, "return_gradients")
    def _(return_gradients, spares, layer):
        for parameter in spares._parameters(layer) if (layer, spares.rank) == (2, 1) else []:
            parameter.main_grad[-1] = 0
        return_gradients(spares, layer)


def test_a_lost_copy_gradient_fails_that_test(trained):
    run = trained(f"{SPARES} {mesh('ep=2 spare_experts=1')}", "tiny-qwen3", lose_a_gradient)
    reference = trained(SETTINGS, "tiny-qwen3", moving_favourite)
    with pytest.raises(AssertionError):
        assert_alike(run, reference)
    errors = [worst(run.tensors(step, ":exp_avg"), reference.tensors(step, ":exp_avg")) for step in (1, 2, 3)]
    assert next(name for error, name in errors if error > 1e-4).startswith("layers.2.experts.")


def test_a_resume_may_change_the_number_of_copies_and_take_them_from_a_placement(trained, tmp_path):
    layer = [[7, 2, 5, 0, 6, 1], [1, 6, 3, 4, 0, 2]]
    (tmp_path / "p.json").write_text(json.dumps({"format": 2, "ep": 2, "spare": 2, "layers": {"1": layer}}))
    stages = [mesh("ep=2 spare_experts=1"), mesh(f"ep=2 placement={tmp_path / 'p.json'}"), mesh("ep=2")]
    for step, settings in enumerate(stages, 1):
        options = ["--resume", "--until", step]
        run = train(tmp_path / "run", f"{SPARES} {settings}", options=options, plant=moving_favourite)
    assert_alike(run, trained(SETTINGS, "tiny-qwen3", moving_favourite))
    held = [row for row in run.rows("copies", "step", "rank") if row["layer"] == 1 and row["microbatch"] == 0]
    assert Counter(row["step"] for row in held) == {1: 2, 2: 4}
    assert [row["expert"] for row in held if row["step"] == 2] == [6, 1, 0, 2]
    assert run.info["segments"][1]["placement"] == {"1": [homes[:4] for homes in layer]}
    served = expert_load(Source(run.path), Selection(layer="1"), by="rank")
    assert sum(row["assignments"] for row in served.rows) == sum(
        r["assignments"] for r in run.load() if r["layer"] == 1
    )


def report_arrivals():
    """Print what each dispatch really brings from each rank: assignments, and tokens."""
    import torch.distributed as dist

    from moescope.trainer.parallel.exchange import Exchange

    moving_favourite()
    sys.stdout.reconfigure(line_buffering=True)

    @wrap(Exchange, "dispatch")
    def _(dispatch, exchange, *inputs):
        outputs = dispatch(exchange, *inputs)
        arrived = [[sum(counts[:-1]), counts[-1]] for counts in exchange.received_counts]
        sys.stdout.write(f"arrived {dist.get_rank()} {json.dumps(arrived)}\n")
        return outputs


def test_the_questions_give_what_really_arrived_on_each_rank(trained):
    run = trained(f"{SPARES} {mesh('ep=4 spare_experts=1')} train.micro_batch=2", "tiny-qwen3", report_arrivals)
    lines = [line.split(" ", 2) for line in run.output.splitlines() if line.startswith("arrived")]
    arrived = torch.tensor([[json.loads(line[2]) for line in lines if line[1] == rank] for rank in "0123"])
    served, source = arrived[..., 0].sum(2), Source(run.path)  # [receiver, batch]
    by_rank = expert_load(source, by="rank").rows
    assert [sum(row["assignments"] for row in by_rank if row["rank"] == r) for r in range(4)] == served.sum(1).tolist()
    sent = [[row["assignments"], row["tokens"]] for row in traffic(source).rows]
    assert sent == arrived.sum(1).transpose(0, 1).flatten(0, 1).tolist()
    imbalance = served.amax(0).view(3, -1).sum(1) / (served.sum(0).view(3, -1).sum(1) / 4)
    assert [row["rank_imbalance"] for row in batch_imbalance(source, by="step").rows] == pytest.approx(
        imbalance.tolist()
    )
    assert imbalance[2] < imbalance[1] - 0.1, "the copies follow the favourite within a step"


@pytest.mark.parametrize(
    "shared",
    [
        "train.precision=fp8 train.steps=2 model.num_layers=1",
        "train.compile=true train.compiler=aot_eager model.num_layers=2",
        "balance.scope=global train.eval_every=1",
        pytest.param(
            "train.precision=bf16 train.compile=true train.compiler=aot_eager model.num_layers=1",
            marks=pytest.mark.exhaustive,
        ),
        pytest.param("model.router=dynmoe", marks=pytest.mark.exhaustive),
    ],
)
def test_copies_combine_with_the_other_features(trained, shared):
    run = trained(f"{SPARES} {shared} {mesh('ep=2 spare_experts=1')}")
    plain = trained(f"{SPARES} {shared.replace('compile=true', 'compile=false')} {mesh('ep=2')}")
    # A token's outputs are summed in another order, and FP8 scales other blocks of tokens. With one layer, that
    # changes no router's choice.
    tolerance = 0.06 if "precision" in shared else 1e-4
    assert used_copies(run, 1)
    assert run.metric("loss") == pytest.approx(plain.metric("loss"), rel=tolerance / 20)
    assert worst(run.tensors(1, ":exp_avg"), plain.tensors(1, ":exp_avg"))[0] < tolerance
    if "eval_every" in shared:
        assert run.metric("val_loss") == pytest.approx(plain.metric("val_loss"), rel=1e-4)


def test_on_the_stand_in_gpu_the_streams_are_in_order_and_the_kernels_split_as_the_cpu_does(tmp_path):
    run = assert_trains_as_a_cpu_does(tmp_path, mesh("ep=2 spare_experts=2 spare_every=1"))
    order = ("step", "microbatch", "layer", "rank", "expert")
    assert used_copies(run, 2) and run.rows("copies", *order) == Run(tmp_path / "cpu", None).rows("copies", *order)


def test_copies_take_four_more_launches_a_layer_and_no_more_host_syncs():
    code = "from benchmarks.host import *; import sys; calls = count_calls(settings=sys.argv[1:])"
    code += "; print(json.dumps(totals(sum((calls[at] for at in calls if at[:2] == (MICROBATCH, LAYER)), Counter()))))"
    plain, spared = (
        json.loads(subprocess.check_output([sys.executable, "-c", code, f"parallel.spare_experts={spare}"], cwd=ROOT))
        for spare in (0, 2)
    )
    assert (spared["launches"] - plain["launches"], spared["host_syncs"]) == (4, plain["host_syncs"])
