"""A run's way out and back: export, --init, evaluate and lm-eval."""

import io
import json
import os
import random
import shutil
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pyarrow.dataset
import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig

from moescope.checks.export import check_export
from moescope.planning.errors import InputError
from moescope.trainer.evaluate import evaluate, read_tokens
from moescope.trainer.export import export
from tests.support import SHARED, absent, ask, moescope
from tests.trainer.huggingface.test_folders import Trap, edit_config, multimodal_peer
from tests.trainer.jobs import train
from tests.trainer.models.peers import QWEN3_5, load_peer, peer, some_tokens


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run on two ranks, its export, and tokens to score."""
    folder = tmp_path_factory.mktemp("export")
    settings = "parallel.ep=2 train.micro_batch=4 train.steps=12 train.checkpoint_every=6 optimizer.lr=0.01"
    train(folder / "run", settings, "tiny-deepseek-v2")
    moescope("export", folder / "run", "--to", folder / "hf")
    np.save(folder / "tokens.npy", some_tokens(257).numpy())
    return folder


def their_loss(folder, tokens):
    return load_peer(folder)(tokens, labels=tokens).loss.item()


def test_a_run_and_its_export_score_as_transformers_scores_the_export(trained):
    expected = pytest.approx(their_loss(trained / "hf", some_tokens(257)), rel=1e-5)
    (row,) = ask("evaluate", trained / "run", "--tokens", trained / "tokens.npy")["rows"]
    assert (row["loss"], row["sequences"], row["tokens"]) == (expected, 3, 66)
    assert evaluate(trained / "hf", trained / "tokens.npy")["loss"] == expected
    assert evaluate(trained / "run", trained / "tokens.npy", step=6)["loss"] != expected


def test_an_export_in_bf16_is_half_the_size_and_scores_nearly_alike(trained, tmp_path):
    export(trained / "run", tmp_path / "hf", dtype=torch.bfloat16)
    sizes = [(folder / "hf/model.safetensors").stat().st_size for folder in (tmp_path, trained)]
    assert sizes[0] / sizes[1] == pytest.approx(0.5, abs=0.02)
    loss = evaluate(tmp_path / "hf", trained / "tokens.npy", dtype=torch.bfloat16)["loss"]
    assert loss == pytest.approx(their_loss(trained / "hf", some_tokens(257)), rel=0.02)


def test_the_exported_tokenizer_gives_the_ids_that_the_run_trained_on(trained):
    tokenizer, text = AutoTokenizer.from_pretrained(trained / "hf"), "naïve 東京\n\tx  = 1"
    assert tokenizer(text).input_ids == list(text.encode())
    assert (tokenizer.decode(list(text.encode())), tokenizer.eos_token_id) == (text, 256)


def test_a_folder_of_transformers_comes_through_init_on_a_mesh_and_export_unchanged(tmp_path):
    theirs = peer("gpt-oss", vocab_size=259, num_local_experts=6)
    theirs.save_pretrained(tmp_path / "in")
    base = "train.steps=1 train.seq_len=8 train.global_batch=4 optimizer.lr=0 parallel.ep=2 parallel.dp=2"
    train(tmp_path / "run", base=base, options=["--init", tmp_path / "in"])
    export(tmp_path / "run", tmp_path / "out")
    torch.testing.assert_close(load_peer(tmp_path / "out").state_dict(), theirs.state_dict(), rtol=0, atol=0)


ONE_IDLE_STEP = "train.steps=1 train.seq_len=8 train.global_batch=2 optimizer.lr=0 record.memory_step=0"


def failed_checks(run, folder):
    return {check: detail for check, passed, detail in check_export(run, folder) if not passed}


def test_an_export_is_its_base_folder_with_new_weights_even_once_the_base_is_gone(tmp_path):
    if not (shared := SHARED / "cases" / "chat_model").is_dir():
        absent(f"{shared} is absent")
    base, run, out = tmp_path / "base", tmp_path / "run", tmp_path / "out"
    shutil.copytree(shared, base, copy_function=shutil.copyfile).chmod(0o755)
    train(run, "optimizer.lr=0.01", base=ONE_IDLE_STEP, options=["--init", base])
    shutil.rmtree(base)
    export(run, out)
    before, after = AutoTokenizer.from_pretrained(shared), AutoTokenizer.from_pretrained(out)
    assert (after.chat_template, after.special_tokens_map) == (before.chat_template, before.special_tokens_map)
    assert GenerationConfig.from_pretrained(out).eos_token_id == [298, 297]
    assert json.loads((out / "config.json").read_text()) == json.loads((shared / "config.json").read_text())
    assert not torch.equal(load_peer(out).lm_head.weight, load_peer(shared).lm_head.weight)
    assert failed_checks(run, out) == {}
    edit_config(out, bos_token_id=298)
    assert "bos_token_id = 298" in failed_checks(run, out)["base"]
    (out / "chat_template.jinja").unlink()
    assert "chat_template.jinja" in failed_checks(run, out)["base"]


def test_a_multimodal_base_exports_as_its_language_model(tmp_path, capfd):
    theirs = multimodal_peer("qwen3_5_moe", QWEN3_5 | {"vocab_size": 259, "mtp_num_hidden_layers": 1})
    theirs.save_pretrained(tmp_path / "in")
    run = train(tmp_path / "run", base=ONE_IDLE_STEP, options=["--init", tmp_path / "in"])
    export(run.path, tmp_path / "out")
    for notes in (run.output, capfd.readouterr().err):
        assert "vision tower" in notes and "multi-token" in notes
    torch.testing.assert_close(load_peer(tmp_path / "out")(some_tokens()).logits, theirs(some_tokens()).logits)


def test_deepseek_v3s_balancing_bias_is_exported_as_its_correction_bias(tmp_path):
    run = train(tmp_path / "run", "balance.bias_rate=0.1 train.steps=1 train.micro_batch=8", "tiny-deepseek-v3")
    export(run.path, tmp_path / "hf", dtype=torch.bfloat16)
    bias = load_peer(tmp_path / "hf").model.layers[2].mlp.gate.e_score_correction_bias
    assert bias.any() and torch.equal(bias, run.tensors()["layers.2.router.balance_bias"])


def test_a_balancing_bias_is_not_dropped_silently(tmp_path):
    train(tmp_path / "run", "balance.bias_rate=0.1 train.steps=1 train.micro_batch=8")
    with pytest.raises(InputError, match="--drop-balance-bias"):
        export(tmp_path / "run", tmp_path / "hf")
    assert not (tmp_path / "hf").exists()
    assert export(tmp_path / "run", tmp_path / "hf", drop_balance_bias=True) == 1


def test_evaluate_records_the_routing_that_transformers_makes(trained, tmp_path):
    evaluate(trained / "run", trained / "tokens.npy", record=tmp_path / "routed")
    rows = pyarrow.dataset.dataset(tmp_path / "routed/routing").to_table().to_pylist()
    theirs, chosen = load_peer(trained / "hf"), []
    theirs.model.layers[2].mlp.gate.register_forward_hook(lambda module, inputs, out: chosen.extend(out[2].tolist()))
    theirs(some_tokens(257)[:, :-1])
    ours = sorted((row["sample"], row["position"], sorted(row["expert_ids"])) for row in rows if row["layer"] == 2)
    assert [ids for _, _, ids in ours] == [sorted(ids) for ids in chosen]


def test_lm_eval_scores_an_export_on_a_local_task(trained, tmp_path):
    if find_spec("lm_eval") is None:
        absent("lm-eval is not installed")
    texts = ["def main():\n    return None", "The value of the expression is returned."]
    (docs := tmp_path / "docs.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    task = {
        "task": "local", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(docs)}},
        "test_split": "test", "output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{text}}",
        "metric_list": [{"metric": "bits_per_byte"}],
    }  # fmt: skip
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    command = [sys.executable, "-m", "lm_eval", "--model", "hf", "--model_args", f"pretrained={trained / 'hf'}"]
    command += ["--tasks", tmp_path / "local.yaml", "--device", "cpu", "--output_path", tmp_path / "scores"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(tmp_path / "home")}
    done = subprocess.run(command, env=os.environ | offline, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (results,) = (tmp_path / "scores").rglob("results*.json")
    nats = 0
    for text in texts:
        np.save(tmp_path / "text.npy", [[256, *text.encode()]])
        nats += evaluate(trained / "run", tmp_path / "text.npy")["loss"] * len(text)
    bits = json.loads(results.read_text())["results"]["local"]["bits_per_byte,none"]
    assert bits == pytest.approx(nats / np.log(2) / len("".join(texts)), rel=1e-4)
    assert bits < 7  # An untrained model needs 8.


@pytest.mark.parametrize("dtype", ["u1", "<u2", ">i2", "i4", "u8"])
def test_tokens_of_any_integer_type_and_order_score_alike(trained, tmp_path, dtype):
    tokens = some_tokens(256)
    np.save(tmp_path / "tokens.npy", np.asfortranarray(tokens.numpy().astype(dtype)))
    assert evaluate(trained / "hf", tmp_path / "tokens.npy")["loss"] == pytest.approx(
        their_loss(trained / "hf", tokens), rel=1e-5
    )


@pytest.mark.parametrize(
    ("array", "message"),
    [
        ([[1, 2, 3], [4, 5, 264]], "sequence 1, position 2 holds 264"),
        ([[1, -100, 3]], "sequence 0, position 1 holds -100"),
        ([[1.0, 2.0]], "holds float64"),
        ([1, 2, 3], r"of shape \(3,\)"),
        ([[1], [2]], "no token follows another"),
        (np.zeros((0, 5), int), "tokens.npy"),
    ],
)
def test_an_array_that_is_not_token_ids_is_refused_with_the_place(tmp_path, array, message):
    np.save(tmp_path / "tokens.npy", array)
    with pytest.raises(InputError, match=message):
        read_tokens(tmp_path / "tokens.npy", 264)


def test_an_array_of_objects_is_not_unpickled(tmp_path):
    np.save(tmp_path / "tokens.npy", np.array([[Trap(tmp_path / "ran")] * 2]))
    with pytest.raises(InputError, match="cannot be read"):
        read_tokens(tmp_path / "tokens.npy", 264)
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore")
def test_a_mangled_or_cut_array_is_read_or_refused(tmp_path):
    np.save(buffer := io.BytesIO(), some_tokens().numpy())
    whole, rng, refused = buffer.getvalue(), random.Random(0), 0
    for trial in range(300):
        at = rng.randrange(80)
        mangled = whole[:at] + bytes([rng.choice(b"09-(),'{}\\\0\xffOb")]) + whole[at + 1 :]
        (tmp_path / "tokens.npy").write_bytes(mangled if trial % 5 else whole[: 5 * at])
        try:
            assert read_tokens(tmp_path / "tokens.npy", 101).max() < 101
        except InputError:
            refused += 1
    assert refused > 200
