"""What a job does when it is told nothing, and what a resume keeps of that."""

import json
import math
import shutil
from pydoc_data.topics import topics

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from moescope.planning.config import from_dict, load_config, presets, to_dict
from moescope.planning.errors import InputError
from moescope.planning.hf_config import to_hf
from moescope.trainer.data.vocabulary import load_vocabulary
from moescope.trainer.evaluate import evaluate
from moescope.trainer.huggingface.write import write_model
from moescope.trainer.job import plan_job
from moescope.trainer.models.initial import InitialWeights
from moescope.trainer.tokenize import tokenize
from tests.trainer.jobs import mesh, train, wrap

ONE_LAYER = "model.num_layers=1 train.global_batch=4 train.steps=2"
TEXT = topics["assignment"]


@pytest.mark.parametrize("preset", [name for name in presets() if name.startswith("tiny")])
def test_projections_into_the_residual_stream_start_smaller_by_the_depth(preset):
    arch = load_config(preset).model
    weights, mlp = InitialWeights(arch, 0), "experts" if arch.moe_layers else "block.dense"
    for name, std in (("block.out", 0.005), (f"{mlp}.down", 0.005), (f"{mlp}.gate_up", 0.02)):  # 0.02 / √(2 × 8)
        assert weights.get(f"layers.3.{name}.weight").std().item() == pytest.approx(std, rel=0.05), name


def test_deepseek_v3_has_its_papers_settings_and_its_balancer_however_it_is_named(tmp_path):
    preset = load_config("deepseek-v3")
    assert (preset.model.init_std, preset.optimizer.warmup_steps) == (0.006, 2000)
    for model_type in ("deepseek_v3", "kimi_k2"):
        (tmp_path / "config.json").write_text(json.dumps(to_hf(preset.model) | {"model_type": model_type}))
        assert load_config(tmp_path / "config.json").balance == preset.balance
    assert load_config("tiny-qwen3", model=preset.model).balance.bias_rate == 0.001
    assert load_config(tmp_path / "config.json", ["balance.bias_rate=0"]).balance.bias_rate == 0


def test_init_lowers_a_presets_learning_rate_but_not_one_that_the_user_states(tmp_path):
    model = load_config("tiny-qwen3").model
    (tmp_path / "mine.toml").write_text('preset = "tiny-qwen3"\n[optimizer]\nlr = 1e-3')
    assert load_config("tiny-qwen3", model=model).optimizer.lr == 2e-5
    assert load_config("tiny-qwen3", ["optimizer.lr=3e-3"], model).optimizer.lr == 3e-3
    assert load_config(tmp_path / "mine.toml", model=model).optimizer.lr == 1e-3


def test_a_gpu_compiles_by_default_and_a_cpu_does_not(tmp_path):
    assert all(load_config(name).compiles for name in presets() if not name.startswith("tiny"))
    assert train(tmp_path / "run", f"{ONE_LAYER} train.compile=auto").info["config"]["train"]["compile"] is False


def test_a_resume_keeps_what_the_run_began_with_unless_told_otherwise():
    released = to_dict(load_config("deepseek-v3", ["model.init_std=0.02", "optimizer.warmup_steps=200"]))
    released["train"]["compile"], released["balance"]["bias_rate"] = False, 0.0
    del released["model"]["scale_residual_init"], released["parallel"]["split"]
    stored = from_dict(released)
    assert to_dict(load_config("deepseek-v3", resumed=stored)) == to_dict(stored)
    assert (stored.model.scale_residual_init, stored.parallel.split) == (False, "count")
    assert load_config("deepseek-v3", ["balance.bias_rate=0.01"], resumed=stored).balance.bias_rate == 0.01


def test_a_resume_that_names_no_corpus_stays_on_the_runs_own():
    stored = load_config("tiny-qwen3", ["data.path=shards", "data.mask_documents=true"])
    assert load_config("tiny-qwen3", resumed=stored).data == stored.data
    assert load_config("tiny-qwen3", ["data.path=other"], resumed=stored).data.path == "other"


@pytest.mark.parametrize("key", ["parallel.tp", "parallel.tensor_parallel_size", "tensor.tp"])
def test_tensor_parallelism_is_said_to_be_absent(key):
    with pytest.raises(InputError, match="has no tensor parallelism"):
        load_config("tiny-qwen3", [f"{key}=2"])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A Hugging Face folder of two layers, with a tokenizer of its own."""
    folder, tokenizer = tmp_path_factory.mktemp("base"), Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    options = {"special_tokens": ["<end>"], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    tokenizer.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=400, show_progress=False, **options))
    tokenizer.save(str(folder / "tokenizer.json"))
    arch = load_config("tiny-granite", ["model.num_layers=2", "model.vocab_size=400"]).model
    write_model(folder, arch, InitialWeights(arch, 1), config=to_hf(arch) | {"eos_token_id": 0})
    (folder.parent / "text.txt").write_text(TEXT)
    return folder


def test_init_without_data_trains_on_the_built_in_text_in_the_folders_tokens(base, tmp_path):
    moved = shutil.copytree(base, tmp_path / "moved")
    settings = f"{ONE_LAYER} train.checkpoint_every=1 record.routing_every=1"
    train(tmp_path / "run", settings, options=["--init", moved, "--until", 1])
    shutil.rmtree(moved)
    run = train(tmp_path / "run", settings, options=["--resume"])
    assert "has changed" not in run.output and run.metric("lr")[1] == 2e-5

    tokenizer, prose = Tokenizer.from_file(str(base / "tokenizer.json")), "".join(topics.values())
    rows = [row for row in run.rows("routing", "sample", "position") if row["domain"] == "prose"]
    for sample in {row["sample"] for row in rows}:
        pieces = [tokenizer.id_to_token(row["token_id"]) for row in rows if row["sample"] == sample]
        assert "".join(pieces[:8]).replace("Ġ", " ").replace("Ċ", "\n") in prose
    assert {row["step"] for row in rows} == {1, 2} and max(row["token_id"] for row in rows) > 257
    assert math.isfinite(evaluate(run.path, base.parent / "text.txt", max_sequences=1)["loss"])


def test_init_refuses_shards_of_another_tokenizer(base, tmp_path):
    for name, vocabulary in (("bytes", "bytes"), ("own", str(base))):
        tokenize([str(base.parent / "text.txt")], tmp_path / name, load_vocabulary(vocabulary))
    with pytest.raises(InputError, match=r"another tokenizer.*--tokenizer"):
        plan_job("tiny-granite", [f"data.path={tmp_path / 'bytes'}"], tmp_path / "run", base)
    assert plan_job("tiny-granite", [f"data.path={tmp_path / 'own'}"], tmp_path / "run", base).init == base


@pytest.mark.parametrize("damaged", ["tokens", "starts", "tokens of an old corpus"])
def test_a_damaged_shard_is_never_trained_on(tmp_path, damaged):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in TEXT.split("\n\n")))
    tokenize([str(tmp_path / "a.jsonl")], tmp_path / "shards", load_vocabulary("bytes"))
    if "old" in damaged:
        (tmp_path / "shards/00000.checksums").unlink()
    raw = (file := tmp_path / f"shards/00000.{damaged.split()[0]}").read_bytes()
    file.write_bytes(raw[: len(raw) // 2].ljust(len(raw), b"\0"))
    run = train(tmp_path / "run", f"{ONE_LAYER} data.path={tmp_path / 'shards'} {mesh('dp=2')}", status=2)
    assert "shards is damaged: shard 0" in run.output and "Traceback" not in run.output
    assert not list(run.path.glob("checkpoints/*"))


def test_each_resume_with_other_weights_goes_on_where_each_domain_had_come_to(tmp_path):
    """Every sequence of this corpus is one document, whose first byte is its own."""
    documents = [{"text": chr(33 + n) + "." * 30, "domain": "ab"[n % 2]} for n in range(42)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(document) + "\n" for document in documents))
    tokenize([str(tmp_path / "a.jsonl")], tmp_path / "shards", load_vocabulary("bytes"))
    shared = f"{ONE_LAYER} train.steps=6 train.checkpoint_every=2 data.path={tmp_path / 'shards'} record.token_ids=true"
    for until, weights in ((3, ""), (4, "data.weights={a=3,b=1}"), (6, "data.weights={a=1,b=3}")):
        run = train(tmp_path / "run", f"{shared} {weights}", options=["--resume", "--until", until])
    first_bytes = [row["token_id"] for row in run.rows("routing") if row["position"] == 0]
    assert len(first_bytes) == len(set(first_bytes)) == 24


def test_token_ids_are_stored_only_of_the_built_in_corpus_or_when_asked(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT)
    tokenize([str(tmp_path / "a.txt")], tmp_path / "shards", load_vocabulary("bytes"))
    own = f"data.path={tmp_path / 'shards'}"
    for index, (settings, stored) in enumerate([(own, False), ("", True), ("record.token_ids=false", False)]):
        rows = train(tmp_path / str(index), f"{ONE_LAYER} train.steps=1 {settings}").rows("routing")
        assert {row.get("token_id") is not None for row in rows} == {stored}, settings
        assert all(row["digest"] is not None and row["margin"] >= 0 for row in rows)


def route_otherwise_when_recomputing_layer_1():
    from moescope.instrumentation.torch_private import in_backward
    from moescope.trainer.executor import Executor
    from moescope.trainer.models.layer import Router

    now = {}
    wrap(Executor, "_stage")(
        lambda stage, self, name, part, *rest: now.update(part=part) or stage(self, name, part, *rest)
    )
    wrap(Router, "logits")(lambda logits, *args: logits(*args) * (-1 if in_backward() and now["part"] == 1 else 1))


def test_a_recomputed_pass_that_routes_otherwise_is_recorded_as_a_fault(tmp_path):
    settings = f"{ONE_LAYER} model.num_layers=2 train.recompute=full"
    faults = train(tmp_path / "run", settings, plant=route_otherwise_when_recomputing_layer_1).rows("faults")
    assert {(row["step"], row["layer"], row["kind"]) for row in faults} == {(n, 1, "routing_mismatch") for n in (1, 2)}
