"""Granite's released weights, which these tests download (2.7 GB), on real text."""

import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pyarrow.dataset
import pytest
import torch
import transformers

from moescope.planning.hub import model_folder
from tests.support import ROOT, ask
from tests.trainer.models.peers import load_peer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
LENGTH = 256
TIE = 1e-3  # Between the router's logits for the last expert taken and the first one left.

pytestmark = pytest.mark.exhaustive


def test_granite_has_transformers_loss_and_routing_on_real_text(tmp_path):
    texts = {
        "code": Path(sysconfig.get_path("stdlib"), "textwrap.py").read_text()[:1800],
        "prose": topics["assignment"][:1800],
        "legal": (ROOT / "LICENSE").read_text()[:2400],
    }
    for domain, text in texts.items():
        (tmp_path / domain).write_text(text)
    data = [f"--data={domain}={tmp_path / domain}" for domain in texts]
    (row,) = ask("evaluate", GRANITE, *data, "--seq-len", LENGTH, "--record", tmp_path / "run")["rows"]

    folder = model_folder(GRANITE)
    theirs, tokenizer = load_peer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    logits = [[] for _ in theirs.model.layers]
    for layer, seen in zip(theirs.model.layers, logits, strict=True):
        layer.block_sparse_moe.router.register_forward_hook(lambda _, inputs, out, seen=seen: seen.append(out[0]))
    nats, tokens = 0.0, 0
    for text in texts.values():
        ids = torch.tensor([[*tokenizer(text, add_special_tokens=False)["input_ids"], tokenizer.eos_token_id]])
        for start in range(0, ids.shape[1] - 1, LENGTH):
            sequence = ids[:, start : start + LENGTH + 1]
            with torch.no_grad():
                predicted = theirs(sequence[:, :-1]).logits[0]
            nats += torch.nn.functional.cross_entropy(predicted, sequence[0, 1:], reduction="sum").item()
            tokens += len(predicted)
    assert row["tokens"] == tokens
    assert row["loss"] == pytest.approx(nats / tokens, abs=1e-3)
    assert row["loss"] < 3  # A trained model's. Chance is 10.8.

    load = (
        pyarrow.dataset.dataset(tmp_path / "run/load")
        .to_table()
        .sort_by([("layer", "ascending"), ("expert", "ascending")])
    )
    counts, ties = np.array(load["assignments"]).reshape(24, 32), 0
    for layer, seen in enumerate(logits):
        best = torch.cat(seen).topk(9)
        ties += int((best.values[:, 7] - best.values[:, 8] < TIE).sum())  # An earlier layer's tie can tip later ones.
        expected = best.indices[:, :8].flatten().bincount(minlength=32).numpy()
        assert np.abs(counts[layer] - expected).sum() <= min(2 * ties, 0.002 * expected.sum()), layer
