"""Every mesh trains as one process does. test_references.py ties that one process to transformers."""

from itertools import combinations

import pytest

from tests.trainer.jobs import mesh, train, worst, wrap

# With no momentum and no clipping, Adam's first moment in a checkpoint is that step's gradient.
SETTINGS = (
    "optimizer.betas=[0,0.95] optimizer.clip_norm=0 train.checkpoint_every=1 train.keep_checkpoints=0 "
    "balance.weight=0.05 balance.z_loss=0.01"
)
PRESETS = ("tiny-qwen3", "tiny-deepseek-v2", "tiny-gpt-oss", "tiny-dense", "tiny-granite")
AXES = ("pp=2", "dp=2", "cp=2", "ep=2")
MESHES = (*AXES, *map(" ".join, combinations(AXES, 2)), "dp=4", "cp=4", "ep=4", " ".join(AXES))
# Every axis alone and every pair, and every family on every axis.
IN_CI = {
    "tiny-qwen3": ("pp=2", "dp=2", "cp=2", "ep=2", "pp=2 ep=2", "dp=2 cp=2"),
    "tiny-deepseek-v2": ("pp=2 dp=2", "cp=2 ep=2"),
    "tiny-gpt-oss": ("pp=2 cp=2", "dp=2 ep=2", "cp=4"),
    "tiny-dense": ("pp=2 dp=2", "cp=2"),
    "tiny-granite": ("pp=2 dp=2", "cp=2 ep=2"),
}
MATRIX = [
    pytest.param(preset, axes, marks=[] if axes in IN_CI[preset] else [pytest.mark.exhaustive])
    for preset in PRESETS
    for axes in MESHES
    if preset != "tiny-dense" or "ep" not in axes
]


def assert_alike(run, reference):
    for name in ("loss", "aux_loss", "grad_norm"):
        assert run.metric(name) == pytest.approx(reference.metric(name), rel=1e-4, abs=0), name
    error, name = worst(run.tensors(1, ":exp_avg"), reference.tensors(1, ":exp_avg"))
    assert error <= 1e-4, f"the gradient of {name}"
    assert run.load() == reference.load()


@pytest.mark.parametrize(("preset", "axes"), MATRIX)
def test_a_mesh_gives_the_losses_gradients_and_counts_of_one_process(trained, preset, axes):
    run = trained(f"{SETTINGS} {mesh(axes)}", preset)
    assert len(run.metric("loss")) == 3
    assert_alike(run, trained(SETTINGS, preset))


@pytest.mark.parametrize(
    ("shared", "parallel"),
    [
        ("", mesh("pp=4 schedule=1f1b")),
        ("", mesh("pp=2 ep=2 schedule=1f1b") + " train.recompute=full"),
        ("", mesh("schedule=dualpipev") + " train.recompute=[none,mlp,attention,full]"),
        ("train.global_batch=2", mesh("pp=2 ep=2")),  # One microbatch: fewer than the pipeline needs to fill.
        ("train.global_batch=6", mesh("dp=3")),  # Shards of unequal size.
        ("model.num_experts=2 model.top_k=1 model.norm_topk_prob=false", mesh("dp=2 ep=2")),  # Half an expert each.
        ("data.mask_documents=true train.seq_len=512 train.steps=1 model.num_layers=1 train.global_batch=32 "
         "train.micro_batch=8", mesh("cp=2") + " train.recompute=attention"),
        pytest.param("model.num_layers=9", mesh("pp=4"), marks=pytest.mark.exhaustive),
    ],
)  # fmt: skip
def test_schedules_recompute_and_odd_sizes_change_nothing(trained, shared, parallel):
    assert_alike(trained(f"{SETTINGS} {shared} {parallel}"), trained(f"{SETTINGS} {shared}".strip()))


@pytest.mark.parametrize("axes", ["pp=2 ep=2", pytest.param("pp=4", marks=pytest.mark.exhaustive)])
def test_tied_embeddings_stay_one_tensor_on_the_first_and_the_last_stage(trained, axes):
    run = trained(f"{SETTINGS} {mesh(axes)} parallel.schedule=1f1b", "tiny-granite")
    assert "head.weight" not in run.tensors()
    assert_alike(run, trained(SETTINGS, "tiny-granite"))


@pytest.mark.parametrize(
    "axes",
    [
        "dp=4 dp_replicate=2",
        "dp=2 dp_replicate=2 ep=2",  # The experts are replicated and not sharded at all.
        pytest.param("dp=2 dp_replicate=2", marks=pytest.mark.exhaustive),
        pytest.param("dp=2 dp_replicate=2 cp=2", marks=pytest.mark.exhaustive),
        pytest.param("pp=2 dp=4 dp_replicate=2 ep=2", marks=pytest.mark.exhaustive),
    ],
)
def test_replicas_of_the_state_change_nothing(trained, axes):
    assert_alike(trained(f"{SETTINGS} {mesh(axes)}"), trained(SETTINGS))


def test_one_replica_saves_the_state_and_a_resume_may_change_their_number(trained, tmp_path):
    settings = "optimizer.name=muon optimizer.clip_norm=0.1 optimizer.eps=1e-4"
    once = f"{settings} train.checkpoint_every=1 train.keep_checkpoints=0"
    train(tmp_path / "run", f"{once} {mesh('dp=4 dp_replicate=2')}", options=["--until", 1])
    train(tmp_path / "run", f"{once} {mesh('dp=2')}", options=["--resume", "--until", 2])
    run = train(tmp_path / "run", f"{once} {mesh('dp=2 dp_replicate=2')}", options=["--resume"])
    reference = trained(settings)
    assert run.metric("loss") == pytest.approx(reference.metric("loss"), rel=1e-5)
    assert run.metric("grad_norm") == pytest.approx(reference.metric("grad_norm"), rel=1e-4)
    assert worst(run.tensors(), reference.tensors())[0] < 1e-4
    sizes = [file.stat().st_size for file in sorted(run.path.glob("checkpoints/step-00000001/*.safetensors"))]
    assert [size > 100 for size in sizes] == [True, True, False, False]


def test_experts_that_are_cut_between_ranks_are_updated_saved_and_loaded_whole(trained, tmp_path):
    """Three ranks share out two experts, and none of their sizes is a multiple of three."""
    shared = "model.num_experts=2 model.top_k=1 train.global_batch=6 optimizer.name=muon optimizer.eps=1e-4"
    once = f"{shared} train.checkpoint_every=1"
    for until, axes in enumerate(("dp=3", "dp=1", "dp=3"), start=1):
        run = train(tmp_path / "run", f"{once} {mesh(axes)}", "tiny-gpt-oss", options=["--resume", "--until", until])
    reference = trained(shared, "tiny-gpt-oss")
    assert run.metric("loss") == pytest.approx(reference.metric("loss"), rel=1e-5)
    assert worst(run.tensors(), reference.tensors())[0] < 1e-3


def test_forced_balance_is_even_in_any_mesh_and_is_labelled(trained):
    forced = f"{SETTINGS} balance.forced=true"
    run = trained(f"{forced} {mesh('cp=2 ep=2')}")
    assert {row["assignments"] for row in run.load()} == {8 * 32 * 2 // 8}  # Sequences × length × top_k / experts.
    routed = {(row["position"], *row["expert_ids"]) for row in run.rows("routing")}
    assert routed == {(position, position % 8, (position + 4) % 8) for position in range(32)}
    assert run.info["config"]["balance"]["forced"] is True
    assert "note: balance.forced is on" in run.output
    assert_alike(run, trained(forced))


@pytest.mark.parametrize("scope", ["sequence", "global", "previous"])
def test_balance_over_a_sequence_or_the_batch_depends_on_neither_mesh_nor_microbatch(trained, scope):
    shared = f"{SETTINGS} balance.scope={scope} balance.weight=1 balance.bias_rate=0.01"
    axes = {"sequence": "cp=2", "global": "dp=2 cp=2 ep=2", "previous": "dp=2"}[scope]
    run, reference = trained(f"{shared} {mesh(axes)} train.micro_batch=2"), trained(shared)
    assert_alike(run, reference)
    bias = "layers.3.router.balance_bias"
    assert run.tensors()[bias].any()
    assert run.tensors()[bias].equal(reference.tensors()[bias])


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_clipped_updates_are_the_same_in_a_mesh(trained, optimizer):
    shared = f"optimizer.name={optimizer} optimizer.clip_norm=0.1 optimizer.eps=1e-4"  # This eps lets the scale show.
    run, reference = trained(f"{shared} {mesh('dp=2 ep=2')}"), trained(shared)
    assert min(reference.metric("grad_norm")) > 0.1
    assert run.metric("loss") == pytest.approx(reference.metric("loss"), rel=1e-5)
    assert worst(run.tensors(), reference.tensors())[0] < 1e-4


@pytest.mark.parametrize(
    "axes", ["", "pp=2 ep=2", pytest.param("dp=2 cp=2", marks=pytest.mark.exhaustive)]
)  # fmt: skip
def test_bf16_follows_fp32_closely_but_not_exactly(trained, axes):
    run, reference = trained(f"{SETTINGS} {mesh(axes)} train.precision=bf16"), trained(SETTINGS)
    assert run.metric("loss") == pytest.approx(reference.metric("loss"), rel=5e-3)
    assert run.metric("grad_norm") == pytest.approx(reference.metric("grad_norm"), rel=5e-2)
    assert run.metric("loss") != pytest.approx(reference.metric("loss"), rel=1e-6)


def scale_expert_gradients():
    from moescope.trainer.parallel.sharding import Sharding

    @wrap(Sharding, "finish_reduce")
    def _(finish, sharding, recorder):
        finish(sharding, recorder)
        for name, shard in sharding.parameters.items():
            shard.values.grad *= 2 if ".experts." in name else 1


def test_expert_gradients_times_ep_fail_the_check_although_adam_hides_them_from_the_loss(trained, tmp_path):
    run, reference = (
        train(tmp_path / "run", f"{SETTINGS} {mesh('ep=2')}", plant=scale_expert_gradients),
        trained(SETTINGS),
    )
    assert run.metric("loss") == pytest.approx(reference.metric("loss"), rel=1e-4)
    error, name = worst(run.tensors(1, ":exp_avg"), reference.tensors(1, ":exp_avg"))
    assert error == pytest.approx(1, abs=1e-3)
    assert ".experts." in name
    with pytest.raises(AssertionError):
        assert_alike(run, reference)


def route_to_the_first_two_experts():
    import torch

    from moescope.trainer.models.layer import Router

    @wrap(Router, "logits")
    def _(logits, *args):
        return logits(*args) + torch.tensor([12.0, 12, 0, 0, 0, 0, 0, 0])


def test_a_rank_whose_experts_get_no_token_neither_hangs_nor_leaves_nan(trained):
    run = trained(f"{SETTINGS} {mesh('dp=2 ep=2')}", plant=route_to_the_first_two_experts)
    assert {row["expert"] for row in run.load() if row["assignments"]} == {0, 1}
    assert not run.tensors(1, ":exp_avg")["layers.0.experts.down.weight"][2:].any()
    assert_alike(run, trained(SETTINGS, plant=route_to_the_first_two_experts))
