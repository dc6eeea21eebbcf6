"""transformers' own models, recorded by `attach`, against what their routers return."""

import copy
import gzip
import json
import pickle
import time
from collections import Counter
from itertools import pairwise

import pyarrow.parquet as pq
import pytest
import torch
import transformers
from torch.nn.utils import clip_grad_norm_

from moescope.instrumentation import RecordingError, attach
from moescope.instrumentation.frameworks.transformers_masks import real_tokens
from tests.instrumentation.small import loads, notes, rows
from tests.support import ask, moescope

SMALL = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2, "initializer_range": 0.3}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": None, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}
FAMILIES = {
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 8, "head_dim": 8},
    "deepseek_v2": {"n_routed_experts": 8, "moe_intermediate_size": 8, "first_k_dense_replace": 1} | LATENT,
    "gpt_oss": {"num_local_experts": 8, "head_dim": 8},
    "mixtral": {"num_local_experts": 8},
}
MASK = torch.tensor([[1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 1]])


def build(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SMALL, **FAMILIES[family])
    return transformers.AutoModelForCausalLM.from_config(config).train()


def choices(model, **inputs):
    """Each layer's ids, from a pass of its own."""
    found, handles = {}, []
    for index, layer in enumerate(model.model.layers):
        if router := getattr(layer.mlp, "gate", None) or getattr(layer.mlp, "router", None):
            handles.append(router.register_forward_hook(lambda m, a, out, index=index: found.update({index: out[2]})))
    with torch.no_grad():
        model(**inputs)
    for handle in handles:
        handle.remove()
    return found


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_counts_equal_the_routers_outputs_with_padding_and_checkpointing(tmp_path, family, reentrant):
    model = build(family)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    expected, listed, losses = Counter(), [], []
    with attach(model, tmp_path, token_ids=True):
        for step in (1, 2):
            for _ in range(2):
                tokens = torch.randint(50, MASK.shape)
                for layer, ids in choices(model, input_ids=tokens, attention_mask=MASK).items():
                    real = ids[MASK.flatten().bool()]
                    expected.update((step, layer, expert) for expert in real.flatten().tolist())
                    listed += zip(tokens[MASK.bool()].tolist(), real.tolist(), strict=True)
                losses.append(model(tokens, attention_mask=MASK, labels=tokens).loss)
                losses[-1].backward()
                model.eval()(tokens)
                model.train()
            optimizer.step()
    load = pq.read_table(tmp_path / "load").to_pylist()
    assert +Counter({(row["step"], row["layer"], row["expert"]): row["assignments"] for row in load}) == expected
    assert {row["tokens"] for row in load} == {2 * 13}
    assert [(row["token_id"], row["expert_ids"]) for row in pq.read_table(tmp_path / "routing").to_pylist()] == listed
    assert set(pq.read_table(tmp_path / "dispatch")["microbatch"].to_pylist()) == {0, 1}
    metrics = pq.read_table(tmp_path / "metrics").to_pydict()
    assert metrics["loss"] == pytest.approx(torch.stack(losses).view(2, 2).mean(1).tolist())
    assert metrics["lr"] == [0.1, 0.1]
    assert not any(module._forward_hooks for module in model.model.layers.modules())


def test_a_loop_may_mark_its_own_steps_and_ask_for_evaluation(tmp_path):
    model, tokens = build("qwen3_moe").eval(), torch.randint(50, (2, 5))
    with attach(model, tmp_path / "marked", evaluation=True) as recorder, torch.no_grad():
        with recorder.step(7):
            model(tokens)
            model(tokens)
        model(tokens)
    assert {(r["step"], r["tokens"]) for r in pq.read_table(tmp_path / "marked" / "load").to_pylist()} == {(7, 20)}
    with attach(model, tmp_path / "generated", evaluation=True):
        model.generate(tokens, attention_mask=torch.ones(2, 5), max_new_tokens=3, min_new_tokens=3, do_sample=False)
    rows = pq.read_table(tmp_path / "generated" / "routing", filters=[("layer", "=", 0)]).to_pylist()
    assert [(row["step"], row["position"]) for row in rows[8:]] == [(1, 3), (1, 4), (2, 5), (2, 5), (3, 6), (3, 6)]


def test_a_model_without_routers_is_refused_with_the_other_way_in(tmp_path):
    with pytest.raises(RecordingError, match=r"recorder\.route"):
        attach(torch.nn.Linear(2, 2), tmp_path)


def train(model, steps=2, clip=None, **inputs):
    """Each step's loss, and its gradient norm before any clipping."""
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.1), []
    for step in range(steps):
        tokens = torch.randint(50, MASK.shape, generator=torch.Generator().manual_seed(step))
        loss = model(tokens, labels=tokens, **inputs).loss
        loss.backward()
        seen.append((loss.item(), torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm().item()))
        if clip:
            clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
    return seen


@pytest.mark.parametrize("clip", [None, 0.01])
def test_training_is_unchanged_to_the_bit_and_the_norm_is_that_before_clipping(tmp_path, clip):
    expected = train(build("deepseek_v2"), clip=clip)
    with attach(model := build("deepseek_v2"), tmp_path) as recorder:
        assert train(model, clip=clip) == expected
        recorder.metrics(mine=7)  # After the optimizer, as loops log.
    metrics = rows(tmp_path, "metrics")
    assert [row["grad_norm"] for row in metrics] == pytest.approx([norm for _, norm in expected])
    assert pq.read_table(sorted((tmp_path / "metrics").iterdir())[-1]).to_pylist()[-1]["mine"] == 7


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize(
    ("path", "layer", "stage"),
    [
        ("model.embed_tokens", None, "embed"),
        ("model.layers.1.self_attn.q_proj", 1, "attention"),
        ("model.layers.1.mlp.experts.act_fn", 1, "mlp"),
        ("model.layers.2.mlp.shared_experts.up_proj", 2, "aggregate"),
        ("lm_head", None, "head"),
    ],
)
def test_work_lies_inside_its_stage_in_both_directions(tmp_path, path, layer, stage, reentrant):
    model, moments = build("deepseek_v2"), []
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    class Marked(torch.autograd.Function):
        @staticmethod
        def forward(context, tensor):
            moments.append(time.monotonic_ns())
            return tensor.clone()

        @staticmethod
        def backward(context, gradient):
            return Marked.forward(context, gradient)

    model.get_submodule(path).register_forward_hook(lambda module, args, output: Marked.apply(output))
    with attach(model, tmp_path) as recorder:
        train(model, steps=1)
    timing = sorted((row for row in rows(tmp_path, "timing") if row["stage"] != "gc"), key=lambda row: row["start_ns"])
    assert all(earlier["end_ns"] <= later["start_ns"] for earlier, later in pairwise(timing))
    places = [
        (row["microbatch"], row["layer"], row["stage"], row["phase"])
        for moment in moments
        for row in timing
        if row["start_ns"] <= moment + recorder.job.clock_offset <= row["end_ns"]
    ]
    assert places == [(0, layer, stage, "f")] + [(0, layer, stage, "b")] * (len(moments) - 1) and len(moments) > 1


def test_a_captured_step_names_the_stages_for_the_profiler(tmp_path):
    with attach(model := build("mixtral"), tmp_path, capture_step=2, timing_every=0):
        train(model, steps=3)
    with gzip.open(tmp_path / "profiles" / "step2-rank0.json.gz") as file:
        names = {event.get("name") for event in json.load(file)["traceEvents"]}
    assert {f"microbatch=0 layer=2 stage=mlp phase={phase}" for phase in "fb"} | {"step=2"} <= names
    assert {row["step"] for row in rows(tmp_path, "timing")} == {2}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("scope", ["model", "layers"])
def test_a_model_that_is_already_compiled_whole_is_still_counted_and_timed(tmp_path, scope):
    def make():
        model = build("mixtral").bfloat16()
        model.config.use_cache = False
        model.set_experts_implementation("batched_mm")
        return model

    with attach(eager := make(), tmp_path / "eager"):
        expected = train(eager, attention_mask=MASK)
    model, options = make(), {"backend": "aot_eager", "fullgraph": True}
    if scope == "model":
        model = torch.compile(model, **options)
    else:
        for layer in model.model.layers:
            layer.compile(**options)
    tokens = torch.zeros_like(MASK)
    with torch.compiler.config.patch(recompile_limit=2):  # A graph for each layer would pass the limit.
        model(tokens, labels=tokens, attention_mask=MASK)
        with attach(model, tmp_path / "compiled"):
            assert train(model, attention_mask=MASK)[0][0] == pytest.approx(expected[0][0])
    first_step = [{key: n for key, n in loads(tmp_path / run).items() if key[0] == 1} for run in ("compiled", "eager")]
    assert first_step[0] == first_step[1] and len(rows(tmp_path / "compiled", "metrics")) == 2
    assert not notes(tmp_path / "compiled")
    timed = [
        [
            (row["microbatch"], row["layer"], row["stage"], row["phase"])
            for row in rows(tmp_path / run, "timing")
            if row["layer"] is not None
        ]
        for run in ("compiled", "eager")
    ]
    assert timed[0] == timed[1] != []


@pytest.mark.parametrize("form", ["bool", "additive", "sees itself", "sees everything"])
def test_padding_is_found_in_a_4d_mask(tmp_path, form):
    mask = torch.ones(6, 6, dtype=torch.bool).tril() & MASK.bool()[:, None, None, :]
    if form == "sees itself":
        mask |= torch.eye(6, dtype=torch.bool)
    elif form == "sees everything":
        mask |= ~mask.any(3, keepdim=True)
    elif form == "additive":
        mask = torch.zeros(mask.shape).masked_fill(~mask, torch.finfo(torch.float32).min)
    with attach(model := build("mixtral"), tmp_path):
        train(model, steps=1, attention_mask=mask)
    kept = [[row["sample"], row["position"]] for row in rows(tmp_path, "routing") if row["layer"] == 0]
    assert kept == MASK.nonzero().tolist()


def test_packed_documents_and_windows_are_no_padding():
    causal, documents = torch.ones(8, 8, dtype=torch.bool).tril(), torch.tensor([0, 0, 0, 1, 1, 2, 2, 2])
    for mask in (causal, causal & (documents[:, None] == documents), causal.triu(-1), torch.ones_like(causal)):
        assert real_tokens(mask[None, None], 2, 8, 0).all()


@pytest.mark.parametrize("cache", [True, False])
def test_a_generated_sequence_keeps_one_sample(tmp_path, cache):
    model, mask = build("qwen3_moe").eval(), torch.tensor([[1, 1, 1], [0, 1, 1]])
    with attach(model, tmp_path, evaluation=True):
        for _ in range(2):
            model.generate(mask + 5, attention_mask=mask, max_new_tokens=3, min_new_tokens=3, use_cache=cache)
    places = sorted((row["sample"], row["position"]) for row in rows(tmp_path, "routing") if row["layer"] == 0)
    assert places == [(sample, position) for sample in range(4) for position in range(5 - sample % 2)]


def test_a_run_that_recorded_nothing_says_why(tmp_path, caplog):
    with attach(model := build("mixtral").eval(), tmp_path):
        model.generate(MASK, attention_mask=MASK, max_new_tokens=2, min_new_tokens=2)
    assert "evaluation=True" in caplog.text
    assert "2 forward passes ran in eval mode" in moescope("experts", tmp_path, status=3).stderr


def test_a_fault_in_recording_does_not_end_the_job(tmp_path, monkeypatch):
    expected = train(build("mixtral"))
    with attach(model := build("mixtral"), tmp_path) as recorder:
        monkeypatch.setattr(recorder.routing, "count", lambda *args, **kwargs: 1 / 0)
        assert train(model) == expected
    assert "ZeroDivisionError" in notes(tmp_path) and len(rows(tmp_path, "metrics")) == 2


def test_a_copy_of_an_attached_model_is_not_recorded(tmp_path):
    with attach(model := build("mixtral"), tmp_path, evaluation=True):
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            twin(MASK)
        model(MASK)
    assert {row["tokens"] for row in rows(tmp_path, "load")} == {MASK.numel()}


def test_running_out_of_memory_in_the_loop_leaves_a_record(tmp_path):
    def run_out(*args):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    with pytest.raises(torch.OutOfMemoryError), attach(model := build("mixtral"), tmp_path):
        train(model)
        model.model.layers[1].mlp.experts.act_fn.register_forward_hook(run_out)
        train(model)
    assert [row["step"] for row in rows(tmp_path, "metrics")] == [1, 2]
    assert {row["step"] for row in rows(tmp_path, "memory_holders")} == {3}
    crash = ask("diagnose", tmp_path)["rows"][0]
    assert (crash["cause"], crash["layer"]) == ("crash", 1) and "out of memory" in crash["evidence"]


def test_a_stage_that_the_loop_times_is_not_timed_twice(tmp_path):
    with attach(model := build("mixtral"), tmp_path) as recorder:
        for _ in range(2):
            with recorder.step(), recorder.stage("mlp", layer=0, phase="f"):
                model(MASK)
    assert [row["stage"] for row in rows(tmp_path, "timing") if row["stage"] != "gc"] == ["mlp", "mlp"]


def test_a_url_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RecordingError, match=r"s3://.* is a URL"):
        attach(build("mixtral"), "s3://bucket/run")
    assert not list(tmp_path.iterdir())
