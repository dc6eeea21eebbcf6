"""The variants in real runs, and the check that ends the add-model skill."""

import pytest
import torch

from moescope.analysis.routing.load import expert_load
from moescope.analysis.sources.source import Source
from moescope.checks import model as check_model
from moescope.planning.config import from_dict, load_config
from moescope.planning.errors import InputError
from moescope.trainer.data.corpus import open_corpus
from moescope.trainer.data.loader import Loader
from moescope.trainer.models import layer, qwen3_moe
from moescope.trainer.models.build import load_model
from moescope.trainer.models.initial import InitialWeights
from tests.support import moescope
from tests.trainer.jobs import mesh, train, worst

DYNMOE = "model.attention=diff model.router=dynmoe model.dynmoe_adapt_every=2 model.dynmoe_first_experts=3"
MOE_PLUS_PLUS = "model.attention=moba model.router=moe++ model.moba_block_size=4"
exhaustive = pytest.mark.exhaustive


@pytest.mark.parametrize("variant", ["attention=diff", "attention=moba", "router=dynmoe", "router=moe++"])
@pytest.mark.parametrize(
    "batch", ["train.global_batch=4 train.micro_batch=4", pytest.param("train.micro_batch=16", marks=exhaustive)]
)
def test_a_variant_lowers_tiny_deepseek_v2s_loss_in_64_steps(tmp_path, variant, batch):
    run = train(tmp_path / "run", f"model.{variant} {batch}", "tiny-deepseek-v2", base="record.memory_step=0")
    losses = run.metric("loss")
    print(f"{losses[0]:.3f} to {losses[-1]:.3f}")
    assert len(losses) == 64
    assert losses[-1] < 0.8 * losses[0]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return {
        setting: train(folder / str(n), setting, "tiny-deepseek-v2")
        for n, setting in enumerate((DYNMOE, MOE_PLUS_PLUS))
    }


@pytest.mark.parametrize(
    ("variants", "axes"),
    [
        (DYNMOE, "cp=2 ep=2"),
        (MOE_PLUS_PLUS, "pp=2 ep=2"),
        pytest.param(DYNMOE, "pp=2 dp=2", marks=exhaustive),
        pytest.param(MOE_PLUS_PLUS, "dp=2", marks=exhaustive),
    ],
    ids=lambda value: value.split()[1] if "model." in value else value,
)
def test_variants_train_on_a_mesh_as_in_one_process(alone, tmp_path, variants, axes):
    run = train(tmp_path / "run", f"{variants} {mesh(axes)} train.recompute=full", "tiny-deepseek-v2")
    for metric in ("loss", "aux_loss", "grad_norm"):
        assert run.metric(metric) == pytest.approx(alone[variants].metric(metric), rel=1e-4)
    assert worst(run.tensors(suffix=":exp_avg"), alone[variants].tensors(suffix=":exp_avg"))[0] <= 1e-4
    assert run.load() == alone[variants].load()


def test_dynmoe_adds_an_expert_in_a_run_and_resumes_exactly_between_two_adaptations(alone, tmp_path):
    used = {row["step"] for row in alone[DYNMOE].load() if row["expert"] == 3 and row["assignments"]}
    assert used == {3}
    train(tmp_path / "run", f"{DYNMOE} train.checkpoint_every=1", "tiny-deepseek-v2", options=["--until", 1])
    run = train(tmp_path / "run", DYNMOE, "tiny-deepseek-v2", options=["--resume"])
    assert "resuming after step 1" in run.output
    assert (run.metric("loss"), run.load()) == (alone[DYNMOE].metric("loss"), alone[DYNMOE].load())


@pytest.mark.parametrize("variants", [DYNMOE, MOE_PLUS_PLUS], ids=["dynmoe", "moe++"])
def test_routing_tables_stay_right_when_a_tokens_number_of_experts_varies(alone, variants):
    rows = [row for row in alone[variants].rows("routing") if row["layer"] == 2]
    taken = [expert for row in rows for expert in row["expert_ids"]]
    assert len(rows) == 3 * 8 * 32
    assert {len(row["expert_ids"]) for row in rows} >= {0, 1, 2}
    assert all(len(row["weights"]) == len(row["expert_ids"]) and all(row["weights"]) for row in rows)
    source = Source(alone[variants].path)
    (summary,) = [row for row in expert_load(source).rows if row["layer"] == 2]
    assert (summary["tokens"], summary["assignments"]) == (len(rows), len(taken))
    by_expert = [row["assignments"] for row in expert_load(source, by="expert").rows if row["layer"] == 2]
    assert by_expert == [taken.count(expert) for expert in range(8)]


def test_the_moe_plus_plus_balance_loss_weighs_light_experts_by_tau(tmp_path):
    settings = "model.router=moe++ model.moepp_tau=0.25 balance.weight=1 train.micro_batch=8 train.steps=1"
    run = train(tmp_path / "run", settings)
    arch = from_dict(run.info["config"]).model
    tokens, expected = Loader(open_corpus("", 264), 0, 8, 32).batch(1, range(8)).tokens, []

    def paper(_, routing):
        share = torch.zeros(256, 11).scatter(1, routing.logits.topk(2).indices, 1).mean(0)
        eta = torch.tensor([1] * 8 + [0.25] * 3)
        expected.append((eta * share * routing.logits.softmax(-1).mean(0)).sum().item())

    load_model(arch, InitialWeights(arch, 0)).features(tokens, watch=paper)
    # The trainer scales every balance loss by choices / top_k, so that even routing gives about 1.
    assert run.metric("aux_loss") == pytest.approx([sum(expected) * 11 / 2], rel=1e-5)


def test_moba_refuses_context_parallelism_by_name():
    with pytest.raises(InputError, match=r"parallel\.cp = 2 does not work with model\.attention = moba"):
        load_config("tiny-deepseek-v2", ["model.attention=moba", "parallel.cp=2"])


def peek(original, self, q, k, v, context, sinks=None):
    return original(self, q, k, v + 0.1 * v.mean(1, keepdim=True), context, sinks)


def repeat(original, self, tokens):
    routing = original(self, tokens)
    return routing._replace(expert_ids=routing.expert_ids[:, :1].expand(-1, 2))


def detach(original, self, tokens):
    routing = original(self, tokens)
    return routing._replace(weights=routing.weights.detach())


def branch(original, self, tokens):
    return original(self, tokens if tokens.sum() > -1e9 else -tokens)


@pytest.mark.parametrize(
    ("owner", "fault", "failing"),
    [
        (layer.Core, peek, ["causal", "documents"]),
        (qwen3_moe.TopKRouter, repeat, ["routing"]),
        (qwen3_moe.TopKRouter, detach, ["gradients"]),
        (qwen3_moe.TopKRouter, branch, ["compiles"]),
    ],
)
def test_the_check_names_what_is_wrong_with_a_broken_model(monkeypatch, owner, fault, failing):
    original = owner.forward
    monkeypatch.setattr(owner, "forward", lambda *args: fault(original, *args))
    checks = check_model.check_model("tiny-qwen3", ["model.num_layers=1", "train.seq_len=16"])
    assert [check.check for check in checks if not check.passed] == failing


@exhaustive
def test_the_check_fails_a_model_that_does_not_learn_and_accepts_a_refused_axis():
    settings = ["model.attention=moba", "model.num_layers=4", "optimizer.lr=0", "train.steps=2", "train.micro_batch=16"]
    done = moescope(
        "check", "model", "tiny-qwen3", *(f"--set={setting}" for setting in settings), "--format=csv", status=1
    )
    rows = [line.split(",") for line in done.stdout.splitlines()]
    assert [row[0] for row in rows if row[1] == "False"] == ["learns"]
    assert "refused: parallel.cp = 2" in done.stdout
