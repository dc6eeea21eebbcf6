"""Ordinary loops around an attached model: where their steps end, what their loss is, and where their time goes."""

import gc
import subprocess
import sys
import time
import weakref
from collections import Counter
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import clip_grad_norm_, get_total_norm
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from torch.utils.data import DataLoader

from moescope.instrumentation import Recorder, attach, schema
from moescope.instrumentation.clocks import HostClock
from tests.instrumentation.small import EXPERTS, VOCAB, column, loads, notes, qwen, rows, text, tokens_by_step
from tests.support import moescope


def backward(model, tokens=None, **inputs):
    tokens = text(2, 8) if tokens is None else tokens
    (loss := model(tokens, **{"labels": tokens} | inputs).loss).backward()
    return loss.item()


def gradient_norm(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters()]).double().norm().item()


def watch_choices(model):
    """Every router call's layer and ids, in order."""
    seen = []
    for index, layer in enumerate(model.model.layers):
        layer.mlp.gate.register_forward_hook(lambda m, args, out, index=index: seen.append((index, out[2])))
    return seen


# Steps


@pytest.mark.parametrize("clears", ["last", "before backward"])
@pytest.mark.parametrize("skipping", ["scaler", "by hand"])
def test_a_skipped_update_is_a_step(tmp_path, skipping, clears):
    model, scaler, norms = qwen(), torch.amp.GradScaler("cpu", enabled=skipping == "scaler"), []
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    with attach(model, tmp_path):
        for step in range(1, 8):
            losses.append(model(text(2, 8 + step), labels=text(2, 8 + step)).loss)
            if clears == "before backward":
                optimizer.zero_grad()
            scaler.scale(losses[-1]).backward()
            if step in (2, 3, 6):
                model.lm_head.weight.grad[0, 0] = torch.inf
            scaler.unscale_(optimizer)
            norms.append(clip_grad_norm_(model.parameters(), 1).item())
            if skipping == "scaler" or norms[-1] < torch.inf:
                scaler.step(optimizer)
                scaler.update()
            if clears == "last":
                optimizer.zero_grad()
    assert tokens_by_step(tmp_path) == {step: 2 * (8 + step) for step in range(1, 8)}
    assert column(tmp_path, "metrics", "loss") == pytest.approx(torch.stack(losses).tolist())
    assert column(tmp_path, "metrics", "grad_norm") == pytest.approx(norms)
    assert column(tmp_path, "metrics", "update_skipped") == [None, 1, 1, None, None, 1, None]


def test_a_batch_that_is_dropped_before_its_backward_is_a_step(tmp_path):
    model = qwen()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with attach(model, tmp_path):
        for step in range(1, 5):
            optimizer.zero_grad()
            loss = model(text(1, 8 + step), labels=text(1, 8 + step)).loss
            if step != 2:
                loss.backward()
                optimizer.step()
    assert tokens_by_step(tmp_path) == {1: 9, 2: 10, 3: 11, 4: 12}
    assert column(tmp_path, "metrics", "update_skipped") == [None, 1, None, None]


def test_a_fused_optimizer_under_a_scaler_gives_the_unscaled_norm_and_its_skips(tmp_path):
    model, scaler, norms = qwen(), torch.amp.GradScaler("cpu"), []
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with attach(model, tmp_path):
        for step in (1, 2, 3):
            scaler.scale(model(text(2, 8), labels=text(2, 8)).loss).backward()
            model.lm_head.weight.grad[0, 0] += torch.inf if step == 2 else 0
            norms.append(gradient_norm(model) / scaler.get_scale())
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert column(tmp_path, "metrics", "grad_norm") == pytest.approx(norms)
    assert column(tmp_path, "metrics", "update_skipped") == [0, 1, 0]


def test_passes_inside_an_optimizers_closure_are_its_steps(tmp_path):
    model, norms = qwen(), []
    optimizer = torch.optim.AdamW(model.parameters())

    def closure():  # As Lightning's is, here with two microbatches.
        for microbatch in (0, 1):
            loss = model(text(2, 8, seed=len(norms)), labels=text(2, 8)).loss
            if not microbatch:
                optimizer.zero_grad()
            loss.backward()
        norms.append(gradient_norm(model))
        return len(norms)

    with attach(model, tmp_path):
        assert [optimizer.step(closure), optimizer.step(closure=closure)] == [1, 2]
    assert tokens_by_step(tmp_path) == {1: 32, 2: 32} and all(column(tmp_path, "rank_steps", "optimizer_s"))
    assert column(tmp_path, "metrics", "grad_norm") == pytest.approx(norms)


@pytest.mark.parametrize("in_eval_mode_from", [1, 3])
def test_a_loop_that_trains_in_eval_mode_is_recorded_and_its_evaluation_is_not(tmp_path, in_eval_mode_from):
    model, losses = qwen(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with attach(model, tmp_path):
        for step in range(1, 5):
            losses.append(backward(model.train(step < in_eval_mode_from), text(2, 8, seed=step)))
            optimizer.step()
            if step == 3:
                model(text(1, 5), labels=text(1, 5))  # With gradients on, and no backward.
            optimizer.zero_grad()
    assert tokens_by_step(tmp_path) == dict.fromkeys(range(1, 5), 16) and not notes(tmp_path)
    assert column(tmp_path, "metrics", "loss") == pytest.approx(losses)
    assert not any(column(tmp_path, "metrics", "eval_s"))


def test_a_loop_whose_updates_cannot_be_seen_says_so(tmp_path):
    with attach(model := qwen(), tmp_path):
        backward(model)
        backward(model)
    assert "all passes are one step" in notes(tmp_path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("clipping", ["twice", "by value", "compiled"])
def test_the_norm_is_that_before_any_clipping(tmp_path, clipping):
    model, norms = qwen(), []
    weights = list(model.parameters())
    optimizer = torch.optim.SGD(weights, lr=0.1)
    clip = {
        "twice": lambda: [clip_grad_norm_(weights, limit) for limit in (0.1, torch.inf)],
        "by value": lambda: torch.nn.utils.clip_grad_value_(weights, 0.01),
        "compiled": torch.compile(lambda: clip_grad_norm_(weights[::12], 0.1), backend="eager", fullgraph=True),
    }[clipping]
    with attach(model, tmp_path):
        for _ in range(2):
            backward(model)
            norms.append(get_total_norm([one.grad for one in weights[:: 12 if clipping == "compiled" else 1]]).item())
            clip()
            optimizer.step()
            optimizer.zero_grad()
    assert column(tmp_path, "metrics", "grad_norm") == pytest.approx(norms) and min(norms) > 0.2


def test_another_models_optimizer_ends_no_step(tmp_path):
    model, critic = qwen(), qwen(seed=1)
    optimizer, critics = torch.optim.SGD(model.parameters(), lr=0.1), torch.optim.SGD(critic.parameters(), lr=0.5)
    with attach(model, tmp_path):
        for _ in range(2):
            for _ in range(3):
                backward(model)
                backward(critic)
                critics.step()
                critics.zero_grad()
            optimizer.step()
    assert tokens_by_step(tmp_path) == {1: 48, 2: 48} and column(tmp_path, "metrics", "lr") == [0.1, 0.1]


@pytest.mark.parametrize("leaves_out_a_weight", [False, True])
def test_with_two_optimizers_the_step_ends_with_the_last(tmp_path, leaves_out_a_weight):
    model, ends = qwen(), []
    weights = list(model.parameters())[leaves_out_a_weight:]
    optimizers = [torch.optim.SGD(weights[:5], lr=0.1), torch.optim.AdamW(weights[5:])]
    with attach(model, tmp_path) as recorder:
        for _ in range(3):
            backward(model)
            for optimizer in optimizers:
                began = time.monotonic_ns() + recorder.job.clock_offset
                optimizer.step()
                ended = time.monotonic_ns() + recorder.job.clock_offset
                optimizer.zero_grad()
            ends.append((began, ended))
    assert tokens_by_step(tmp_path) == {1: 16, 2: 16, 3: 16}
    assert all(a < end < b for (a, b), end in zip(ends, column(tmp_path, "rank_steps", "end_ns"), strict=True))


def test_an_optimizer_of_master_weights_ends_the_step(tmp_path):
    model = qwen()
    optimizer = torch.optim.SGD([weight.detach().double() for weight in model.parameters()], lr=0.1)
    with attach(model, tmp_path):
        for _ in range(3):
            backward(model)
            optimizer.step()
    assert tokens_by_step(tmp_path) == {1: 16, 2: 16, 3: 16}


# The loss


def test_the_default_dtype_changes_no_figure(tmp_path, request):
    model = qwen()
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.bfloat16)
    with attach(model, tmp_path):
        loss = backward(model)
    assert column(tmp_path, "metrics", "loss") == [pytest.approx(loss)] and not notes(tmp_path)


def test_a_loss_that_is_given_every_tenth_step_fails_no_check(tmp_path):
    with Recorder(tmp_path) as recorder:
        for step in range(1, 46):
            with recorder.step():
                recorder.metrics(loss=None if step % 10 else 5 - step / 100)
    assert moescope("check", "run", tmp_path).stdout.split()[-1] == "PASS"


def test_a_loss_at_the_head_of_a_tuple_is_found(tmp_path):
    with attach(model := qwen(), tmp_path):
        loss, *_ = model(text(2, 8), labels=text(2, 8), return_dict=False)
        loss.backward()
    assert column(tmp_path, "metrics", "loss") == [pytest.approx(loss.item())]


def test_the_loss_is_weighted_by_its_tokens(tmp_path):
    model, total, count = qwen(), 0, 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with attach(model, tmp_path):
        for length, prompt in ((30, 1), (6, 4), (5, 5)):
            tokens = text(1, length)
            labels = tokens.masked_fill(torch.arange(length) < prompt, -100)
            output = model(tokens, labels=labels)
            output.loss.nan_to_num().backward()
            total += F.cross_entropy(output.logits[0, :-1], labels[0, 1:], reduction="sum").item()
            count += length - prompt
        optimizer.step()
    assert column(tmp_path, "metrics", "loss") == [pytest.approx(total / count)]


@pytest.mark.parametrize(("labels", "reason"), [(text(2, 8), "not what the loop minimises"), (None, "returns none")])
def test_a_loss_that_is_not_the_objective_is_left_out_with_the_reason(tmp_path, labels, reason):
    model = qwen()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with attach(model, tmp_path):
        for _ in range(2):
            model(text(2, 8), labels=labels).logits.square().mean().backward()
            optimizer.step()
    assert column(tmp_path, "metrics", "loss") == [None, None] and reason in notes(tmp_path)


# Time


def test_every_second_of_a_loop_is_in_the_part_that_spent_it(tmp_path, monkeypatch):
    now = [0]
    monkeypatch.setattr(HostClock, "mark", staticmethod(lambda: now[0]))

    def spend(seconds):
        now[0] += seconds * 10**9

    class Slow(list):
        def __getitem__(self, index):
            spend(1)
            return text(8)

        def __reduce__(self):
            spend(10_000)
            return list, ()

    model = qwen()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model.model.layers[1].mlp.experts.act_fn.register_forward_hook(lambda *_: spend(10), prepend=True)
    model.set_experts_implementation("batched_mm")
    model.lm_head.forward = lambda hidden: spend(100) or F.linear(hidden, model.lm_head.weight)
    with attach(model, tmp_path):
        for step, batch in enumerate(DataLoader(Slow([0] * 4), batch_size=2), 1):
            hidden = model.model(batch).last_hidden_state
            sum(model.lm_head(chunk).mean() for chunk in hidden.chunk(2, 1)).backward()  # A loss in two chunks.
            spend(1000)
            optimizer.step()
            if step == 1:
                torch.save(Slow(), tmp_path / "checkpoint.pt")
                with torch.no_grad():
                    model.generate(batch, max_new_tokens=2, min_new_tokens=2, attention_mask=torch.ones_like(batch))
                    for _ in range(2):
                        model.eval()(batch)
                        spend(20_000)
                model.train()
    parts = [[row[f"{part}_s"] for part in schema.STEP_PARTS] for row in rows(tmp_path, "rank_steps")]
    assert schema.STEP_PARTS == ("data", "compute", "comm", "optimizer", "checkpoint", "eval", "rollout", "untimed")
    assert parts == [[2, 210, 0, 0, 0, 0, 0, 1000], [2, 210, 0, 0, 10_000, 20_220, 220, 21_000]]
    assert sum(column(tmp_path, "metrics", "wall_s")) == now[0] / 1e9
    timed = Counter()
    for row in rows(tmp_path, "timing"):
        timed[row["stage"]] += (row["end_ns"] - row["start_ns"]) / 1e9 * (row["step"] == 2 and row["stage"] != "gc")
    assert +timed == {"data": 2, "mlp": 10, "head": 200, "checkpoint": 10_000, "eval": 20_220, "rollout": 220}


def test_memory_that_a_loop_keeps_shows_in_every_step(tmp_path):
    model, kept = qwen(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with attach(model, tmp_path) as recorder:
        for _ in range(4):
            backward(model)
            kept.append(torch.ones(16 << 20))
            optimizer.step()
            recorder.flush()
    first, *_, last = column(tmp_path, "rank_steps", "rss_bytes")
    assert last - first == pytest.approx(3 * 64 << 20, rel=0.1)


# Tokens


def test_padding_is_work_and_no_part_of_the_balance(tmp_path):
    model, tokens = qwen(), text(3, 10)
    mask = torch.arange(10) < torch.tensor([[10], [4], [1]])
    seen = watch_choices(model)
    with attach(model, tmp_path):
        backward(model, tokens * mask, attention_mask=mask)
    for count, picked in (("assignments", mask), ("padding", ~mask)):
        expected = Counter((1, layer, e) for layer, ids in seen for e in ids[picked.flatten()].flatten().tolist())
        assert loads(tmp_path, count) == expected
    assert {(row["tokens"], row["padding_tokens"]) for row in rows(tmp_path, "dispatch")} == {(15, 15)}
    assert len(rows(tmp_path, "routing")) == len(rows(tmp_path, "padding_routing")) == 3 * 15


def test_a_sequence_has_one_digest_and_its_own_positions_however_it_is_batched(tmp_path):
    model, (long, short) = qwen(), (text(12), text(9, seed=1))
    padded = torch.stack([F.pad(short, (3, 0)), long])
    positions = ((padded > 0).cumsum(1) - 1).clamp(min=0)
    packed = torch.cat([long, short])[None]
    labels = packed.masked_fill(torch.arange(21) < 5, -100)
    with attach(model, tmp_path / "padded") as recorder:
        recorder.domains(["code", "prose"])
        backward(model, padded, attention_mask=padded > 0, position_ids=positions)
    with attach(model, tmp_path / "packed"):
        backward(model, packed, position_ids=torch.cat([torch.arange(12), torch.arange(9)])[None], labels=labels)

    def sequences(run, *names):
        found = {}
        for row in (row for row in rows(tmp_path / run, "routing") if row["layer"] == 0):
            found.setdefault(row["sample"], [tuple(map(row.get, names))]).append(row["position"])
        return sorted(found.values(), key=len)

    digests = [(schema.sequence_digest(ids.numpy()), schema.sequence_digest(ids[:-1].numpy())) for ids in (short, long)]
    expected = [[digests[0], *range(9)], [digests[1], *range(12)]]
    assert sequences("padded", "digest", "prefix_digest") == sequences("packed", "digest", "prefix_digest") == expected
    assert [found[0] for found in sequences("padded", "domain", "token_id")] == [("code", None), ("prose", None)]
    assert [found[0] for found in sequences("packed", "prompt_tokens")] == [(None,), (5,)]


def test_a_wrapper_that_calls_its_model_twice_has_two_samples(tmp_path):
    class Pair(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.policy = qwen()

        def forward(self, chosen, rejected):
            return self.policy(chosen).logits.mean() - self.policy(rejected).logits.mean()

    with attach(pair := Pair(), tmp_path, token_ids=True):
        pair(text(1, 8), text(1, 8, seed=1)).backward()
    kept = [(row["sample"], row["token_id"]) for row in rows(tmp_path, "routing") if row["layer"] == 0]
    assert kept == [(sample, token) for sample in (0, 1) for token in text(8, seed=sample).tolist()]


def test_a_tokens_margin_is_the_gap_to_the_next_expert(tmp_path):
    model = qwen()
    with attach(model, tmp_path, evaluation=True), torch.no_grad():
        scores = model(text(2, 8), output_router_logits=True).router_logits[0]
    best = scores.topk(3).values
    margins = [row["margin"] for row in rows(tmp_path, "routing") if row["layer"] == 0]
    assert margins == pytest.approx(((best[:, 1] - best[:, 2]) / scores.std(1)).tolist(), rel=1e-4)


def test_the_run_has_the_models_sizes_and_its_order_of_experts(tmp_path):
    order = {"format": 1, "layers": {"0": "7 6 5 4 3 2 1 0"}}
    with attach(model := qwen(moescope_expert_order=order).bfloat16(), tmp_path):
        backward(model)
    layer = 4 * 32 * 32 + 2 * 16 + 2 * 32 + EXPERTS * 32 + 2 * 3 * 32 * 16  # With two of its experts.
    flops = 6 * (3 * layer + 32 + 32 * VOCAB) + 3 * 3 * 2 * (2 * 32) * 4.5  # A token attends to 4.5 of 8.
    described = schema.read_run(tmp_path)
    sizes = {"hidden_size": 32, "activation_bytes": 2, "parameters": model.num_parameters(), "flops_per_token": flops}
    assert described["sizes"] == sizes and described["expert_order"] == order


# Faults


@pytest.mark.parametrize("broken", ["layers.1.mlp.experts.down_proj", "layers.2.self_attn.o_proj.weight"])
def test_a_nan_is_traced_to_the_first_layer_that_shows_it(tmp_path, broken):
    model = qwen()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with pytest.raises(FloatingPointError), attach(model, tmp_path):
        backward(model)
        optimizer.step()
        model.model.get_parameter(broken).data[..., 5, 0] = torch.nan
        backward(model)
        raise FloatingPointError
    assert [(r["step"], r["kind"], r["layer"]) for r in rows(tmp_path, "faults")] == [(2, "non_finite", int(broken[7]))]


@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant", "selective"])
def test_a_recomputed_pass_that_routes_otherwise_is_counted(tmp_path, kind):
    model, is_unsteady = qwen(experts_implementation="batched_mm", use_cache=False), [False]
    if kind == "selective":
        contexts = {"context_fn": lambda: create_selective_checkpoint_contexts([torch.ops.aten.bmm.default])}
        model.gradient_checkpointing_enable({"use_reentrant": False} | contexts)
    else:
        model.gradient_checkpointing_enable({"use_reentrant": kind == "reentrant"})
    gate = model.model.layers[1].mlp.gate
    gate.register_forward_pre_hook(lambda m, args: (args[0] + is_unsteady[0] * torch.sin(1e3 * args[0].detach()),))
    optimizer, seen, expected = torch.optim.SGD(model.parameters(), lr=0.1), watch_choices(model), []
    with attach(model, tmp_path):
        for step in (1, 2, 3):
            seen.clear()
            losses = [model(text(2, 8, seed=seed), labels=text(2, 8)).loss for seed in (0, 1)]
            is_unsteady[0] = step == 3
            for loss in losses:
                loss.backward()
            is_unsteady[0] = False
            optimizer.step()
            choices = [ids.sort().values for layer, ids in seen if layer == 1]
            expected.append(sum(int((a != b).any(1).sum()) for a, b in zip(choices[:2], choices[2:], strict=True)))
    found = [(row["step"], row["layer"], row["tokens"], row["of_tokens"]) for row in rows(tmp_path, "faults")]
    assert found == [(3, 1, expected[2], 32)] and expected[:2] == [0, 0] and not notes(tmp_path)


# Rollouts


@pytest.mark.parametrize("stale", [False, True])
def test_a_rollout_is_held_against_the_pass_that_trains_on_it(tmp_path, stale):
    model, prompts = qwen(), text(4, 5) * (torch.arange(5) >= torch.tensor([[0], [2], [1], [0]]))
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0), watch_choices(model)
    options = {
        "attention_mask": prompts > 0,
        "max_new_tokens": 12,
        "do_sample": True,
        "eos_token_id": list(range(1, 12)),
    }
    with attach(model, tmp_path):
        torch.manual_seed(3)
        tokens = model.generate(prompts, suppress_tokens=[0], **options)
        generated = [torch.cat([ids.view(4, -1, 2) for n, ids in seen if n == layer], 1) for layer in range(3)]
        model.model.layers[1].mlp.gate.weight.data[:2] *= 1 + 0.5 * stale
        seen.clear()
        real, order = tokens > 0, [2, 0, 3, 1]
        inputs = {"attention_mask": real[order], "position_ids": (real.cumsum(1) - 1).clamp(min=0)[order]}
        backward(model, tokens[order], **inputs)
        optimizer.step()
    trained = torch.stack([ids.view(4, -1, 2)[torch.tensor(order).argsort(), :-1] for _, ids in seen])
    differs, routed = (torch.stack(generated).sort().values != trained.sort().values).any(3).any(0), real[:, :-1]
    (metrics,) = rows(tmp_path, "metrics")
    assert not routed[:, 5:].all() and differs[routed].any() == stale  # Some sequences ended early.
    assert metrics["rollout_changed_pct"] == pytest.approx(100 * differs[:, 5:][routed[:, 5:]].float().mean().item())
    assert metrics["rollout_prompt_changed_pct"] == pytest.approx(
        100 * differs[:, :5][routed[:, :5]].float().mean().item()
    )
    assert tokens_by_step(tmp_path) == {1: real.sum()}
    kept = [row for row in rows(tmp_path, "rollout") if row["layer"] == 2]
    assert [row["expert_ids"] for row in kept] == generated[2][routed].tolist()
    assert {row["sample"]: row["prompt_tokens"] for row in kept} == {0: 5, 1: 3, 2: 4, 3: 5}


# The model itself


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "adapted",
    [{"target_parameters": ["mlp.gate.weight", "mlp.experts.down_proj"]}, {"modules_to_save": ["gate"]}],
    ids=["routers and experts", "routers trained whole"],
)
def test_lora_is_counted_and_its_reference_pass_is_not(tmp_path, adapted):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(qwen(), peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM", **adapted))
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    with attach(model, tmp_path):
        for _ in range(2):
            with torch.no_grad(), model.disable_adapter():
                model(text(1, 5))
            losses.append(backward(model))
            optimizer.step()
    assert tokens_by_step(tmp_path) == {1: 16, 2: 16} and not notes(tmp_path)
    assert column(tmp_path, "metrics", "loss") == pytest.approx(losses) and "mlp" in column(tmp_path, "timing", "stage")


def test_the_recorder_keeps_no_optimizer_or_closed_model_alive(tmp_path):
    with attach(model := qwen(), tmp_path) as recorder:
        backward(model)
        (optimizer := torch.optim.AdamW(model.parameters())).step()
        moment = weakref.ref(optimizer.state[model.lm_head.weight]["exp_avg"])
        del optimizer
        gc.collect()
        assert moment() is None
    weight = weakref.ref(model.model.layers[0].mlp.experts.down_proj)
    del model
    gc.collect()
    assert weight() is None and recorder.last_step == 1


def test_another_model_in_the_same_folder_sets_the_first_ones_rows_aside(tmp_path):
    for experts in (8, 4):
        with attach(model := qwen(num_experts=experts), tmp_path):
            backward(model)
    assert {(row["step"], row["expert"]) for row in rows(tmp_path, "load")} == {(1, expert) for expert in range(4)}
    assert len(rows(schema.superseded_folder(tmp_path, 1), "load")) == 3 * 8 and "other experts" in notes(tmp_path)


def test_a_model_that_was_saved_whole_loads_without_moescope(tmp_path):
    with attach(model := qwen(), tmp_path / "run"):
        torch.save(model, tmp_path / "model.pt")
        expected = deepcopy(model)(text(1, 4)).logits.sum().item()
    script = f"""
import sys, torch
sys.modules["moescope"] = None
model = torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)
print(model(torch.tensor({text(1, 4).tolist()})).logits.sum().item())"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert float(done.stdout) == expected


def test_closing_leaves_pytorch_as_it_was(tmp_path):
    def functions():
        owners = (torch, torch.autograd, torch.optim.Optimizer, torch.nn.Module, torch.nn.utils, DataLoader, sys)
        return [{name: value for name, value in vars(owner).items() if callable(value)} for owner in owners]

    attach(model := qwen(), tmp_path / "first").close()  # It imports parts of PyTorch.
    before = functions()
    with attach(model, tmp_path / "second"):
        assert functions() != before
    assert functions() == before
