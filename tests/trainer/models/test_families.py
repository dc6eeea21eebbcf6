from dataclasses import replace
from itertools import islice

import pytest
import torch
import torch.nn.functional as F

from moescope.checks.counts import measure_saved
from moescope.checks.model import check_statically
from moescope.planning.activations import block_bytes
from moescope.planning.config import load_config, presets
from moescope.planning.errors import InputError
from moescope.planning.families import Qwen35Moe
from moescope.trainer.huggingface.read import FolderWeights
from moescope.trainer.huggingface.write import write_model
from moescope.trainer.models.build import build_model, load_model
from moescope.trainer.models.initial import InitialWeights
from moescope.trainer.models.layer import Context
from tests.trainer.models.peers import CASES, distance, load_peer, peer, some_tokens

TINY = [name for name in presets() if name.startswith("tiny-")]


def assert_alike(ours, theirs, scratch):
    tokens = some_tokens(ours.arch.vocab_size, (2, 139) if ours.arch.family == "qwen3.5-moe" else (3, 23))
    logits, reference = ours(tokens), theirs(tokens, labels=tokens)
    loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
    assert distance(logits, reference.logits) < 1e-5
    assert loss.item() == pytest.approx(reference.loss.item(), rel=1e-6)
    loss.backward()
    reference.loss.backward()
    # Saved as if they were weights, their gradients come back under our names.
    for parameter in theirs.parameters():
        parameter.data = parameter.grad
    theirs.save_pretrained(scratch)
    gradients = FolderWeights(scratch)
    for name, parameter in ours.named_parameters():
        assert distance(parameter.grad, gradients.get(name)) <= 1e-4, name


@pytest.mark.parametrize("case", CASES)
def test_an_imported_model_has_transformers_logits_loss_and_gradients(case, tmp_path):
    theirs = peer(case)
    theirs.save_pretrained(tmp_path / "model", max_shard_size="40KB")
    weights = FolderWeights(tmp_path / "model")
    assert_alike(load_model(weights.architecture, weights), theirs, tmp_path / "gradients")


class Shaken(InitialWeights):
    """Fresh values with no bias at zero and no norm at one."""

    def get(self, name, rows=None):
        value = super().get(name, rows)
        noise = torch.randn(value.shape, generator=torch.Generator().manual_seed(len(name)))
        return value if name.endswith("balance_bias") and not self.arch.HF_BALANCE_BIAS else value + 0.1 * noise


@pytest.mark.parametrize("case", [*CASES, *TINY])
def test_an_exported_model_has_the_same_logits_loss_and_gradients_in_transformers(case, tmp_path):
    if case in TINY:
        arch = load_config(case, ["model.norm_eps=1e-3"] if case == "tiny-qwen3.5" else []).model  # See peers.py.
    else:
        peer(case).save_pretrained(tmp_path / "shapes")
        arch = replace(FolderWeights(tmp_path / "shapes").architecture, init_std=0.2)
    weights = Shaken(arch, seed=3)
    write_model(tmp_path, arch, weights, file_bytes=2**31 if case in TINY else 40_000)
    assert_alike(load_model(arch, weights), load_peer(tmp_path), tmp_path / "gradients")


@pytest.mark.parametrize("normalised", [True, False])
def test_norm_topk_prob_decides_whether_a_tokens_weights_sum_to_one(normalised):
    arch = replace(load_config("tiny-qwen3").model, norm_topk_prob=normalised)
    routing = load_model(arch, InitialWeights(arch, 0)).layers["0"].router(torch.randn(9, arch.hidden_size))
    best_two = routing.logits.softmax(-1).sort(descending=True).values[:, :2].sum(-1)
    torch.testing.assert_close(routing.weights.sum(-1), torch.ones(9) if normalised else best_two)


@pytest.mark.parametrize("preset", ["tiny-qwen3", "tiny-deepseek-v2", "tiny-gpt-oss"])
def test_the_balancing_bias_chooses_experts_but_does_not_weigh_them(preset):
    arch = load_config(preset).model
    router, tokens = load_model(arch, InitialWeights(arch, 0)).layers["1"].router, torch.randn(9, arch.hidden_size)
    router.balance_bias[[5, 2]] = torch.tensor([20.0, 10.0])
    routing = router(tokens)
    assert routing.expert_ids.tolist() == [[5, 2]] * 9
    logits = tokens @ router.weight.T
    expected = logits.softmax(-1)[:, [5, 2]] if preset == "tiny-deepseek-v2" else logits[:, [5, 2]].softmax(-1)
    torch.testing.assert_close(routing.weights, expected)


@pytest.mark.parametrize("case", ["qwen3-moe", "deepseek-v2-lite", "gpt-oss", "qwen3.5-moe"])
def test_packed_documents_get_the_logits_that_each_has_alone(case, tmp_path):
    theirs, tokens, lengths = peer(case), some_tokens(shape=(1, 23)), [9, 1, 13]
    theirs.save_pretrained(tmp_path)
    weights = FolderWeights(tmp_path)
    ours = load_model(weights.architecture, weights)
    documents = torch.repeat_interleave(torch.tensor(lengths))[None].int()
    alone = torch.cat([theirs(document).logits for document in tokens.split(lengths, dim=1)], dim=1)
    assert distance(ours(tokens, documents), alone) < 1e-5
    assert distance(ours(tokens), alone) > 0.1


def test_first_values_depend_on_the_seed_and_not_on_which_experts_a_rank_holds():
    arch, name = load_config("tiny-gpt-oss").model, "layers.2.experts.gate_up.weight"
    whole = InitialWeights(arch, 7).get(name)
    assert torch.equal(InitialWeights(arch, 7).get(name, [6, 1]), whole[[6, 1]])
    assert whole.std().item() == pytest.approx(0.02, rel=0.05)
    for other in (
        whole[1],
        InitialWeights(arch, 8).get(name)[0],
        InitialWeights(arch, 7).get(name.replace("2", "3"))[0],
    ):
        assert not torch.equal(whole[0], other)
    assert InitialWeights(arch, 7).get("norm.weight").eq(1).all()
    assert InitialWeights(arch, 7).get("layers.2.experts.down.bias").eq(0).all()


@pytest.mark.parametrize(
    ("preset", "billions"), [("qwen3-30b-a3b", 30.5), ("deepseek-v2-lite", 15.7), ("gpt-oss-20b", 20.9)]
)
def test_the_big_presets_build_on_the_meta_device_at_their_published_sizes(preset, billions):
    parameters = list(build_model(load_config(preset).model).parameters())
    assert all(parameter.is_meta for parameter in parameters)
    assert round(sum(parameter.numel() for parameter in parameters) / 1e9, 1) == billions


@pytest.mark.parametrize(
    "preset", [name if name == "tiny-qwen3.5" else pytest.param(name, marks=pytest.mark.exhaustive) for name in TINY]
)
def test_a_tiny_preset_passes_the_checks_that_need_no_run(preset):
    checks = list(check_statically(load_config(preset, ["model.num_layers=4"])))
    assert [check for check in checks if not check.passed] == []
    assert {"flops", "saved"} <= {check.check for check in checks}


def test_a_family_that_takes_its_mixer_for_softmax_attention_fails_the_check(monkeypatch):
    monkeypatch.setattr(Qwen35Moe, "mixer", Qwen35Moe.softmax_attention)
    checks = islice(check_statically(load_config("tiny-qwen3.5", ["model.num_layers=1"])), 3)
    assert {check.check: check.passed for check in checks} == {"counts": True, "flops": False, "saved": False}


def test_deepseek_v3s_balance_loss_sees_each_sigmoid_score_over_their_sum():
    arch = load_config("tiny-deepseek-v3").model
    router, tokens = load_model(arch, InitialWeights(arch, 0)).layers["1"].router, 9 * torch.randn(9, arch.hidden_size)
    scores = (tokens @ router.weight.T).sigmoid()
    torch.testing.assert_close(router(tokens).logits.softmax(-1), scores / scores.sum(-1, keepdim=True))


def test_gated_deltanet_refuses_more_cp_ranks_than_it_has_heads_for():
    with pytest.raises(InputError, match=r"parallel\.cp = 8 does not divide model\.delta_key_heads = 4"):
        load_config("tiny-qwen3.5", ["parallel.cp=8"])


@pytest.mark.parametrize(
    "preset", [name if name == "tiny-qwen3" else pytest.param(name, marks=pytest.mark.exhaustive) for name in TINY]
)
def test_the_bytes_planned_for_a_compiled_layer_are_what_the_compiler_saves(preset):
    arch = load_config(preset, ["model.num_layers=4"]).model
    model = load_model(arch, InitialWeights(arch, 0), dtype=torch.bfloat16)
    layer, context = model.layer(3), Context(model.rotary(torch.arange(64)))
    hidden = torch.randn(2, 64, arch.hidden_size, dtype=torch.bfloat16, requires_grad=True)
    torch.compiler.reset()
    layer.attention = torch.compile(layer.attention, fullgraph=True, backend="aot_eager_decomp_partition")
    assert 128 * block_bytes(arch, 3, 2, compiled=True) == pytest.approx(measure_saved(layer, hidden, context), rel=0.1)
