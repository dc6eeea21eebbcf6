"""`evaluate` on shards and on text gives what it gives on the same tokens as an array."""

import json
from collections import Counter

import numpy as np
import pyarrow.dataset
import pytest

from moescope.planning.errors import InputError
from moescope.trainer.data.vocabulary import load_vocabulary
from moescope.trainer.evaluate import evaluate
from moescope.trainer.export import export
from moescope.trainer.tokenize import tokenize
from tests.support import ask
from tests.trainer.jobs import train

TEXTS = ["def main():\n    return None", "The value of the expression is returned, and then it is stored."]
IDS = [token for text in TEXTS for token in (*text.encode(), 256)]  # 92 tokens: two sequences of 32, and a rest.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluate")
    train(folder / "run", "model.num_layers=2 train.global_batch=2 train.steps=1")
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    tokenize([str(folder / "text.jsonl")], folder / "shards", load_vocabulary("bytes"))
    return folder


def summed_loss(folder, ids):
    np.save(folder / "ids.npy", [ids])
    return evaluate(folder / "run", folder / "ids.npy")["loss"] * (len(ids) - 1)


def test_every_token_of_text_or_shards_is_scored_once_at_the_runs_length(folder):
    expected = sum(summed_loss(folder, IDS[start : start + 33]) for start in (0, 32, 64)) / 91
    (from_text,) = ask("evaluate", folder / "run", "--data", folder / "text.jsonl")["rows"]
    for row in (from_text, evaluate(folder / "run", folder / "shards", record=folder / "routed")):
        assert (row["loss"], row["sequences"], row["tokens"]) == (pytest.approx(expected, rel=1e-5), 3, 91)


def test_a_sample_is_spread_over_the_shards(folder):
    row = evaluate(folder / "run", folder / "shards", seq_len=10, max_sequences=3)
    expected = sum(summed_loss(folder, IDS[start : start + 11]) for start in (0, 30, 60)) / 30
    assert (row["loss"], row["tokens"]) == (pytest.approx(expected, rel=1e-5), 30)


def test_shards_of_another_tokenizer_are_refused(folder, tmp_path):
    tokenize([str(folder / "text.jsonl")], tmp_path / "shards", load_vocabulary("bytes"))
    (tmp_path / "shards/tokenizer.json").write_text('{"model": {"vocab": {"the": 0}}}')
    with pytest.raises(InputError, match="another tokenizer"):
        evaluate(folder / "run", tmp_path / "shards")


def test_each_domain_has_its_own_loss_and_labels_its_routing(folder, tmp_path):
    for domain, text in zip(("code", "prose"), TEXTS, strict=True):
        (tmp_path / domain).write_text(text)
    data = [f"--data={domain}={tmp_path / domain}" for domain in ("code", "prose")]
    answer = ask("evaluate", folder / "run", *data, "--seq-len", 100, "--record", tmp_path / "routed")
    code, prose = (summed_loss(folder, [*text.encode(), 256]) for text in TEXTS)
    assert answer["rows"][0]["loss"] == pytest.approx((code + prose) / 90, rel=1e-5)
    assert f"code {code / 27:.4f}, prose {prose / 63:.4f}" in answer["notes"][0]
    rows = pyarrow.dataset.dataset(tmp_path / "routed/routing").to_table().to_pylist()
    assert Counter(row["domain"] for row in rows if row["layer"] == 0) == {"code": 27, "prose": 63}
    assert (tmp_path / "routed/tokenizer.json").is_file()
    sample = [f"long={folder / 'text.jsonl'}", f"short={tmp_path / 'code'}"]
    evaluate(folder / "run", sample, seq_len=4, max_sequences=4, record=tmp_path / "sample")
    rows = pyarrow.dataset.dataset(tmp_path / "sample/routing").to_table().to_pylist()
    assert {(row["microbatch"], row["domain"]) for row in rows} == set(enumerate(["long", "long", "short", "short"]))
    with pytest.raises(InputError, match="Give it alone"):
        evaluate(folder / "run", [str(folder / "shards"), str(tmp_path / "code")])


def test_a_name_on_the_hub_is_fetched_but_only_if_its_model_can_be_read(folder, tmp_path, monkeypatch):
    export(folder / "run", tmp_path / "cached")
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, **files: asked.append(files) or tmp_path / "cached"
    )
    assert evaluate("lab/model", folder / "text.jsonl", seq_len=32) == evaluate(folder / "run", folder / "text.jsonl")
    asked.clear()
    (tmp_path / "cached/config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(InputError, match="gpt2"):
        evaluate("lab/model", folder / "text.jsonl")
    assert [files["allow_patterns"] for files in asked] == [["config.json"]]
