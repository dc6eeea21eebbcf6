"""Renumbering and `churn` on a really trained model, against transformers' own routers and loss. It needs 6 GB."""

import argparse
import inspect
import json
from contextlib import contextmanager
from pydoc_data.topics import topics

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from moescope.analysis.routing.churn import churn
from moescope.analysis.routing.load import expert_load
from moescope.analysis.sources.source import Source
from moescope.cli.main import app
from moescope.instrumentation import attach
from tests.routing_files import column

pytestmark = pytest.mark.exhaustive
GRANITE, LAYERS, EXPERTS, TOP_K = "ibm-granite/granite-3.1-1b-a400m-instruct", 24, 32, 8


@pytest.fixture(scope="module")
def folder():
    return snapshot_download(GRANITE)


@pytest.fixture(scope="module")
def text(folder):
    """[64, 128] tokens of Python's manual and of its code, shuffled."""
    tokenizer, texts = AutoTokenizer.from_pretrained(folder), ("\n".join(topics.values()), inspect.getsource(argparse))
    ids = torch.cat([torch.tensor(tokenizer(text[:50_000])["input_ids"][:4096]) for text in texts]).view(64, 128)
    return ids[torch.randperm(64, generator=torch.Generator().manual_seed(0))]


@contextmanager
def choices(model):
    """Collects each pass's [layers, tokens, k] sorted ids, as the experts are given them."""
    calls = []
    blocks = [layer.block_sparse_moe.experts for layer in model.model.layers]
    hooks = [block.register_forward_pre_hook(lambda _, args: calls.append(args[1].sort().values)) for block in blocks]
    passes = []
    with torch.no_grad():
        yield passes
    passes += [torch.stack(calls[first : first + LAYERS]) for first in range(0, len(calls), LAYERS)]
    for hook in hooks:
        hook.remove()


def loss_and_imbalance(model, batches, ep):
    with choices(model) as passes:
        losses = [model(input_ids=batch, labels=batch).loss for batch in batches]
    by_rank = torch.nn.functional.one_hot(torch.stack(passes) // (EXPERTS // ep)).sum((2, 3)).float()
    return float(torch.stack(losses).mean()), float(by_rank.max(2).values.sum() / by_rank.mean(2).sum())


def test_renumbered_it_has_the_same_loss_and_on_other_text_the_reported_imbalance(folder, text, tmp_path):
    fitted_on, other = text[:48].split(2), text[48:].split(2)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with attach(model, tmp_path / "run", evaluation=True), torch.no_grad():
        for batch in fitted_on:
            model.model(input_ids=batch)
    old_loss, old_imbalance = loss_and_imbalance(model, other, ep=8)
    del model
    words = ["placement", tmp_path / "run", "--ep", 8, "--for", "huggingface", "--model", folder, "--format", "json"]
    done = CliRunner().invoke(app, [*map(str, words), "--to", str(tmp_path / "new")])
    default, _, reported = (row["held_out_imbalance"] for row in json.loads(done.stdout)["rows"])
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "new", dtype=torch.float32)
    loss, imbalance = loss_and_imbalance(model, other, ep=8)
    (tmp_path / "new" / "model.safetensors").unlink()
    print(f"loss {old_loss} and {loss}; imbalance {old_imbalance} and {imbalance}, reported {default} and {reported}")
    print(note := expert_load(Source(tmp_path / "run")).notes[0])
    assert loss == pytest.approx(old_loss, abs=1e-4)
    assert imbalance == pytest.approx(reported, abs=0.03) and imbalance < old_imbalance - 0.3
    assert "of layer 1" in note and "of layer 2" in note and "every token" in note


def test_churn_equals_a_direct_count_between_generate_and_a_training_pass(folder, text, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    prompts, lengths, new = text[:3, :24].clone(), [24, 17, 11], 16
    mask = (torch.arange(24) >= 24 - torch.tensor(lengths)[:, None]).long()
    with attach(model, tmp_path / "rollout", evaluation=True), choices(model) as passes:
        ids = model.generate(prompts * mask, attention_mask=mask, min_new_tokens=new, max_new_tokens=new)
    generated = torch.cat([chosen.view(LAYERS, 3, -1, TOP_K) for chosen in passes], 2)
    # Training takes the sequences in another order, padded on the other side, and in another precision.
    order = [2, 0, 1]
    rows = [ids[row, 24 - lengths[row] :] for row in order]
    batch = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    is_real = torch.arange(batch.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
    with attach(model.float(), tmp_path / "training", evaluation=True), choices(model) as passes:
        model(input_ids=batch, attention_mask=is_real.long(), use_cache=False)
    trained = passes[0].view(LAYERS, 3, -1, TOP_K)
    differs = [
        (generated[:, row, 24 - lengths[row] :] != trained[:, index, : lengths[row] + new - 1]).any(2)
        for index, row in enumerate(order)
    ]
    sources = Source(tmp_path / "rollout"), Source(tmp_path / "training")
    report, direct = churn(*sources), torch.cat(differs, 1).double()
    print(report.headline, *report.notes)
    assert column(report, "tokens") == [direct.shape[1]] * LAYERS and direct.any()
    assert column(report, "changed_pct") == pytest.approx((100 * direct.mean(1)).tolist())
    responses = torch.cat([flips[:, 1 - new :] for flips in differs], 1)
    assert churn(*sources, by="part").rows[1]["any_layer_pct"] == pytest.approx(100 * responses.any(0).double().mean())
