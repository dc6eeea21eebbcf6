"""One process against what it did not write: transformers, torch.optim, and the definitions worked by hand."""

import math

import pytest
import torch
import torch.nn.functional as F

from moescope.planning.config import from_dict, load_config
from moescope.trainer.data.corpus import open_corpus
from moescope.trainer.data.loader import Loader
from moescope.trainer.models.build import load_model
from moescope.trainer.models.initial import InitialWeights
from moescope.trainer.optimizer import Optimizer, learning_rate
from moescope.trainer.parallel.shard import Shard
from tests.trainer.jobs import batch_of, start, train, worst
from tests.trainer.models.peers import peer

LATER = pytest.mark.exhaustive


@pytest.mark.parametrize(
    "case",
    [
        "qwen3-moe",
        "deepseek-v2-lite",
        "gpt-oss",
        pytest.param("qwen3-moe-raw-weights", marks=LATER),
        pytest.param("deepseek-v2-groups", marks=LATER),
        pytest.param("dense", marks=LATER),
    ],
)
def test_200_steps_track_a_plain_transformers_loop(tmp_path, case):
    from transformers import get_cosine_with_min_lr_schedule_with_warmup as cosine

    model = peer(case, vocab_size=257, num_hidden_layers=2)
    model.save_pretrained(tmp_path / "hf", save_original_format=True)
    settings = (
        "train.steps=200 train.seq_len=23 train.global_batch=3 train.micro_batch=3 balance.weight=0 "
        "optimizer.lr=2e-3 optimizer.warmup_steps=10 record.memory_step=0"
    )
    run = start(tmp_path / "run", settings, options=["--init", tmp_path / "hf"], base="")

    decays = [p for name, p in model.named_parameters() if p.ndim > 1 and not name.endswith("bias")]
    others = [p for name, p in model.named_parameters() if p.ndim == 1 or name.endswith("bias")]
    groups = [{"params": decays, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, lr=2e-3, betas=(0.9, 0.95))
    schedule = cosine(optimizer, 10, 200, min_lr_rate=0.1)
    optimizer.step()  # With no gradients this does nothing, but it lets the schedule move to step 1, where ours begins.
    loader, losses, norms = Loader(open_corpus("", 257), 0, 3, 23), [], []
    for step in range(1, 201):
        batch = loader.batch(step, range(3))
        loss = F.cross_entropy(model(batch.tokens, use_cache=False).logits.flatten(0, 1), batch.targets.flatten())
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        schedule.step()
        optimizer.step()
        optimizer.zero_grad()

    run.join()
    assert run.metric("grad_norm")[:10] == pytest.approx(norms[:10], rel=1e-4)
    assert run.metric("loss") == pytest.approx(losses, rel=1e-3)
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.parametrize(("scope", "sequences"), [("sequence", 1), ("microbatch", 2), ("global", 1)])
def test_auxiliary_losses_and_their_gradients_are_those_of_the_definitions(tmp_path, scope, sequences):
    settings = f"balance.scope={scope} balance.weight=0.5 balance.z_loss=0.1 train.micro_batch=2 train.steps=1"
    run = train(tmp_path / "run", f"{settings} optimizer.betas=[0,0.95] optimizer.clip_norm=0")
    arch, routings = from_dict(run.info["config"]).model, []
    model = load_model(arch, InitialWeights(arch, 0))
    for layer in model.layers.values():
        layer.router.register_forward_hook(lambda module, inputs, routing: routings.append(routing))
    batch = batch_of(run, 1)
    loss = F.cross_entropy(model(batch.tokens).flatten(0, 1), batch.targets.flatten())
    aux = 0
    for routing in routings:
        share = F.one_hot(routing.expert_ids, 8).float().view(-1, sequences * 32 * 2, 8).mean(1)
        if scope == "global":  # Each sequence meets the shares of the step up to and including itself.
            share = torch.stack([share[: sequence + 1].mean(0) for sequence in range(8)])
        probability = routing.logits.softmax(-1).view(-1, sequences * 32, 8).mean(1)
        aux += 0.5 * 8 * (share * probability).sum(-1).mean() + 0.1 * routing.logits.logsumexp(-1).square().mean()
    (loss + aux).backward()

    assert run.metric("loss") + run.metric("aux_loss") == pytest.approx([loss.item(), aux.item()], rel=1e-5)
    assert worst(run.tensors(1, ":exp_avg"), {name: p.grad for name, p in model.named_parameters()})[0] < 1e-4
    counts = [count for routing in routings for count in routing.expert_ids.flatten().bincount(minlength=8).tolist()]
    assert [row["assignments"] for row in run.load()] == counts


def test_the_bias_moves_against_each_steps_load(trained):
    run = trained("balance.bias_rate=0.01 balance.scope=global train.recompute=full")
    load = torch.tensor([row["assignments"] for row in run.load()]).view(3, 4, 8)
    assert (load.sum(-1) == 8 * 32 * 2).all()
    biases = torch.stack([run.tensors()[f"layers.{layer}.router.balance_bias"] for layer in range(4)])
    torch.testing.assert_close(biases, 0.01 * (64 - load).sign().sum(0))


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("cosine", {1: 0.5, 2: 1, 6: 0.55, 4: 0.1 + 0.45 * (1 + math.sqrt(0.5)), 10: 0.1}),
        ("wsd", {1: 0.5, 2: 1, 6: 1, 7: 0.775, 8: 0.55, 10: 0.1}),
        ("constant", {1: 0.5, 2: 1, 10: 1}),
    ],
)
def test_learning_rates_worked_by_hand(schedule, rates):
    settings = f"optimizer.lr=1 optimizer.schedule={schedule} optimizer.decay_fraction=0.4 train.steps=10"
    config = load_config("tiny-qwen3", settings.split())
    assert {step: learning_rate(config, step) for step in rates} == pytest.approx(rates)


@pytest.mark.parametrize("shape", [(24, 40), (40, 24), (3, 16, 24)])
def test_muon_is_torchs_muon_on_each_matrix(shape):
    first, *gradients = torch.randn(6, *shape, generator=torch.Generator().manual_seed(0))
    shard = Shard(first.clone(), range(shape[0]), shape)
    ours = Optimizer(
        load_config("tiny-qwen3", ["optimizer.name=muon", "optimizer.clip_norm=0"]), {"weight": shard}, {"weight"}
    )
    matrices = [torch.nn.Parameter(matrix.clone()) for matrix in first.view(-1, *shape[-2:])]
    theirs = torch.optim.Muon(matrices, lr=0.02, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    for step, gradient in enumerate(gradients, 1):
        for matrix, matrix_gradient in zip(matrices, gradient.view(-1, *shape[-2:]), strict=True):
            matrix.grad = matrix_gradient.clone()
        theirs.step()
        shard.values.grad = gradient.clone()
        ours.step(1.0, 0.02, step)
    moved = torch.stack(matrices).detach().view(shape) - first
    assert (shard.values - first - moved).norm() / moved.norm() < 2e-2  # torch orthogonalises in bf16.
