"""Each variant against its paper's equations, written out a token at a time."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from moescope.checks.model import check_statically
from moescope.planning.config import load_config
from moescope.planning.errors import InputError
from moescope.planning.hf_config import to_hf
from moescope.trainer.models.build import load_model
from moescope.trainer.models.initial import InitialWeights
from moescope.trainer.models.layer import Context
from tests.trainer.models.peers import distance

VARIANTS = ["attention=diff", "attention=moba", "router=dynmoe", "router=moe++"]


def small(preset="tiny-qwen3", **changes):
    torch.manual_seed(0)
    arch = replace(load_config(preset).model, num_layers=3, init_std=0.2, **changes)
    return load_model(arch, InitialWeights(arch, 0))


def qkv(length, value_dim=16):
    return [torch.randn(1, length, *shape, requires_grad=True) for shape in ((8, 16), (4, 16), (4, value_dim))]


def assert_same_with_gradients(ours, naive, inputs):
    assert distance(ours, naive) < 1e-5
    upstream = torch.randn(naive.shape)
    pairs = zip(*(torch.autograd.grad(out, inputs, upstream) for out in (ours, naive)), strict=True)
    for index, (gradient, reference) in enumerate(pairs):
        assert distance(gradient, reference) <= 1e-4, index


@pytest.mark.parametrize(("layer", "start"), [(0, 0.2), (2, 0.8 - 0.6 * math.exp(-0.6))])
def test_differential_attention_follows_its_paper(layer, start):
    core = small(attention="diff").layers[str(layer)].block.core
    core.norm.weight.data.normal_()
    (q, k, v), learned = qkv(11), core.second_share
    share = torch.exp(learned.q1 @ learned.k1) - torch.exp(learned.q2 @ learned.k2) + start
    future, heads = torch.full((11, 11), -math.inf).triu(1), []
    for head in range(4):
        key_head = head // 2  # Two query heads share a key head.
        maps = [(q[0, :, 2 * head + i] @ k[0, :, 2 * key_head + i].T / 4 + future).softmax(-1) for i in (0, 1)]
        out = (maps[0] - share * maps[1]) @ torch.cat([v[0, :, 2 * key_head], v[0, :, 2 * key_head + 1]], dim=-1)
        heads.append(F.rms_norm(out, (32,), core.norm.weight, 1e-5) * (1 - start))
    assert_same_with_gradients(core(q, k, v, Context(None))[0], torch.cat(heads, -1), [q, k, v, *core.parameters()])


@pytest.mark.parametrize("lengths", [[23], [6, 14, 3]])
@pytest.mark.parametrize("top_k", [1, 3, 50])
def test_moba_follows_its_paper_within_each_document(top_k, lengths):
    core = small(attention="moba", moba_block_size=4, moba_top_k=top_k).layers["0"].block.core
    (q, k, v), documents = qkv(23, value_dim=10), torch.repeat_interleave(torch.tensor(lengths))
    rows = []
    for at in range(23):
        for head in range(8):
            query, keys, values, blocks = q[0, at, head], k[0, :, head // 2], v[0, :, head // 2], {}
            for other in range(at + 1):
                if documents[other] == documents[at]:
                    blocks.setdefault(other // 4, []).append(other)
            seen = blocks.pop(at // 4)
            for block in sorted(blocks.values(), key=lambda block: -(query @ keys[block].mean(0)).item())[: top_k - 1]:
                seen += block
            rows.append((keys[seen] @ query / 4).softmax(0) @ values[seen])
    ours = core(q, k, v, Context(None, documents[None].int() if len(lengths) > 1 else None))
    assert_same_with_gradients(ours.flatten(), torch.cat(rows), [q, k, v])


def mlp(layer, expert, x):
    gate, up = (layer.experts.gate_up.weight[expert] @ x).chunk(2)
    return layer.experts.down.weight[expert] @ (F.silu(gate) * up)


class Step(torch.autograd.Function):
    forward = staticmethod(lambda ctx, margin: (margin > 0).float())
    backward = staticmethod(lambda ctx, gradient: gradient)


@pytest.mark.parametrize("training", [True, False])
def test_dynmoe_follows_its_paper(training):
    model = small(router="dynmoe").train(training)
    layer, context = model.layers["1"], Context(model.rotary(torch.arange(40)))
    router, hidden = layer.router, torch.randn(1, 40, 64, requires_grad=True)
    router.threshold.data.uniform_(0, 0.15)
    router.weight.data.mul_(torch.rand(8, 1) + 0.5)
    residual, normed = layer.block(hidden, context)
    rows, taken = [], set()
    for x in normed[0]:
        cosines = F.cosine_similarity(x, router.weight[:6], dim=-1)  # Six of the eight are switched on.
        gates = Step.apply(cosines.sigmoid() - router.threshold[:6].sigmoid())
        outputs = [gates[expert] * mlp(layer, expert, x) for expert in range(6) if gates[expert]]
        taken.add(len(outputs))
        if not outputs and not training:
            outputs = [mlp(layer, cosines.argmax(), x)]
        rows.append(sum(outputs) / len(outputs) if outputs else torch.zeros(64))
    assert taken >= {0, 1, 2, 3}
    ours, naive = layer(hidden, context), residual + torch.stack(rows)
    assert distance(ours, naive) < 1e-5
    if training:
        assert_same_with_gradients(ours, naive, [hidden, *layer.parameters()])


def test_dynmoes_auxiliary_loss_follows_its_paper():
    router = small(router="dynmoe", dynmoe_loss_weight=0.5).layers["0"].router
    router.weight.data.normal_()
    w = router.weight[:6].T
    naive = 0.5 * ((w.T @ w - torch.eye(6)).square().sum().sqrt() + sum(w[:, e].norm() for e in range(6)) / 6)
    assert_same_with_gradients(router(torch.randn(5, 64)).loss, naive, [router.weight])


def test_dynmoe_removes_unused_experts_and_adds_one_for_tokens_that_took_none():
    router = small(router="dynmoe", dynmoe_first_experts=3, dynmoe_adapt_every=2).layers["0"].router
    axes = torch.eye(64)
    router.weight.data.copy_(axes[:8])
    router.threshold.data.fill_(0.5)

    def step(number, tokens):
        router.observe(tokens, router(tokens))
        return router.adapt(number, None)

    assert step(1, torch.stack([axes[0], 3 * axes[20]])) == []
    assert router.active.tolist() == [1, 1, 1, 0, 0, 0, 0, 0]
    assert step(2, torch.stack([axes[0], 4 * axes[21]])) == [1]
    assert router.active.tolist() == [1, 1, 0, 0, 0, 0, 0, 0]
    torch.testing.assert_close(router.weight[1], 0.6 * axes[20] + 0.8 * axes[21])
    assert router.threshold[1] == 0
    assert router(axes[[20, 2]]).expert_ids.tolist() == [[1] + [-1] * 7, [-1] * 8]
    assert step(3, axes[[20]]) == step(4, axes[[21]]) == []
    assert router.active.tolist() == [0, 1, 0, 0, 0, 0, 0, 0]


def test_moe_plus_plus_follows_its_paper_across_a_dense_layer():
    model = small(router="moe++", moepp_constant_experts=2, norm_topk_prob=False, dense_layers=(1,), dense_width=8)
    model.embedding.weight.data.mul_(20)  # Tokens then differ enough to use every kind of expert.
    tokens, context = torch.randint(264, (1, 40)), Context(model.rotary(torch.arange(40)))
    hidden, earlier, used = model.embedding(tokens), None, set()
    for layer in model.layers.values():
        hidden, normed = layer.block(hidden, context)
        if (router := layer.router) is None:
            continue
        earlier = normed[0] @ router.weight.T + (0 if earlier is None else earlier @ router.pathway.T)
        rows = []
        for x, scores in zip(normed[0], earlier.softmax(-1), strict=True):
            outputs = [mlp(layer, expert, x) for expert in range(8)]
            for constant, blend in zip(router.constants, router.blend.chunk(2), strict=True):
                alpha = (blend @ x).softmax(0)
                outputs.append(alpha[0] * x + alpha[1] * constant)
            outputs += [x, torch.zeros(64)]
            used.update(best := scores.topk(2).indices.tolist())
            rows.append(sum(scores[expert] * outputs[expert] for expert in best))
        hidden = hidden + torch.stack(rows)
    assert used >= {8, 9, 10, 11}
    assert_same_with_gradients(model(tokens), model.head(model.norm(hidden)), list(model.parameters()))


@pytest.mark.parametrize(
    ("preset", "variants"),
    [
        ("tiny-deepseek-v2", ["attention=diff", "router=dynmoe"]),
        ("tiny-deepseek-v2", ["attention=moba", "router=moe++"]),
        pytest.param("tiny-gpt-oss", ["attention=diff", "router=moe++"], marks=pytest.mark.exhaustive),
        pytest.param("tiny-gpt-oss", ["attention=moba", "router=dynmoe"], marks=pytest.mark.exhaustive),
    ],
)
def test_variants_leak_no_future_token_and_compile(preset, variants):
    config = load_config(preset, [f"model.{setting}" for setting in (*variants, "num_layers=4", "init_std=0.1")])
    assert [check for check in check_statically(config) if not check.passed] == []


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_is_not_exported_as_the_plain_model(variant):
    with pytest.raises(InputError, match="transformers has no model with model." + variant.split("=")[0]):
        to_hf(load_config("tiny-qwen3", [f"model.{variant}"]).model)
