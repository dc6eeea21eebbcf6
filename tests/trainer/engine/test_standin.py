"""The CUDA branches, run with values on the stand-in device of tests/standin."""

import re
from functools import partial

import pytest
import torch

from moescope.instrumentation.labels import LAYER_STAGES
from moescope.trainer.checkpoint import CheckpointWeights
from moescope.trainer.parallel.stream import CudaStream
from tests.standin.device import NAME
from tests.support import ask
from tests.trainer.jobs import Run, mesh, train, worst, wrap

# Few kernels, since each is interpreted. With no momentum and no clipping, Adam's first moment is the gradient.
SMALL = (
    "model.num_layers=2 model.init_std=0.1 train.seq_len=16 train.global_batch=4 train.micro_batch=1 train.steps=2 "
    "optimizer.betas=[0,0.95] optimizer.clip_norm=0 balance.weight=0.05 record.memory_step=0"
)
ROUTED = ("step", "microbatch", "layer", "rank")
ONE_HEAD = "model.num_heads=1 model.num_kv_heads=1"


def on_standin(plant=None):
    from tests.standin import values

    values.install()
    if plant is not None:
        plant()


def gradients(run):
    if run.info["config"]["optimizer"]["name"] == "adamw":
        return run.tensors(suffix=":exp_avg")
    name = "layers.0.experts.down.weight"  # Muon's updates are no use here: on a GPU it orthogonalises in bf16.
    return {name: CheckpointWeights(run.path).get(f"{name}:momentum")}


def assert_trains_as_a_cpu_does(folder, settings, preset="tiny-qwen3", tolerance=1e-4, **more):
    run = train(folder / "standin", settings, preset, base=SMALL, plant=on_standin, **more)
    cpu = train(folder / "cpu", settings, preset, base=SMALL)
    assert {device["name"] for device in run.info["devices"]} == {NAME}
    assert run.info["operators"]["kernels"] == "triton"
    for name in ("loss", "aux_loss", "grad_norm"):
        assert run.metric(name) == pytest.approx(cpu.metric(name), rel=tolerance), name
    if tolerance <= 1e-4:  # In lower precisions a few tokens choose other experts.
        error, name = worst(gradients(run), gradients(cpu))
        assert error <= 10 * tolerance, f"the gradient of {name}"
        assert run.load() == cpu.load()
    return run


def test_training_recording_capture_and_diagnose_run_end_to_end(tmp_path):
    settings = f"{mesh('ep=2')} model.num_heads=2 record.memory_step=1"
    capture = {"command": "profile", "options": ["--step", 2, "--with", "torch"]}
    run = assert_trains_as_a_cpu_does(tmp_path, settings, "tiny-deepseek-v2", **capture)
    cpu = Run(tmp_path / "cpu", None)
    assert run.rows("dispatch", *ROUTED, "expert") == cpu.rows("dispatch", *ROUTED, "expert") != []
    assert [row["expert_ids"] for row in run.rows("routing", "step", "sample", "position")] == [
        row["expert_ids"] for row in cpu.rows("routing", "step", "sample", "position")
    ]
    timed = {(row["rank"], row["stage"], row["phase"]) for row in run.rows("timing") if row["layer"] == 1}
    assert timed >= {(rank, stage, phase) for rank in (0, 1) for stage in LAYER_STAGES for phase in "fb"}
    assert all(row["blocked_ns"] >= 0 and row["start_ns"] <= row["end_ns"] for row in run.rows("timing"))
    assert len(run.rows("routing")) == 2 * 4 * 16  # Steps × sequences × length, in the one MoE layer.
    assert min(row["allocated_bytes"] for row in run.rows("memory")) > 0

    kernels = {row["kernel_name"]: row["instances"] for row in ask("kernels", run.path, "--top", 0)["rows"]}
    assert kernels["sort_tokens_by_expert"] == 4  # Two ranks, two microbatches, one MoE layer.
    assert kernels["ncclDevKernel_SendRecv"] == 4 * 5
    assert min(row["comm_ms"] for row in ask("breakdown", run.path)["rows"]) > 0
    # Which causes it finds depends on the interpreter's times. A sound run has none of these.
    assert not {row["cause"] for row in ask("diagnose", run.path)["rows"]} & {"bad_capture", "hang", "crash"}


# These widths take cuDNN's attention. bf16 also takes the grouped GEMMs, which leave one host sync in a layer.
LATENT_BF16 = (
    "train.precision=bf16 train.seq_len=64 train.steps=1 model.num_heads=1 model.head_dim=192 model.rope_dim=64 "
    "model.v_head_dim=128"
)


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        ("tiny-deepseek-v2", f"{mesh('ep=2')} {LATENT_BF16}"),
        ("tiny-qwen3", f"{mesh('pp=2 schedule=1f1b')} train.global_batch=2 train.steps=1"),
        *(
            pytest.param(preset, settings, marks=pytest.mark.exhaustive)
            for preset, settings in [
                ("tiny-qwen3", "optimizer.name=muon balance.scope=global balance.bias_rate=0.01 train.steps=1"),
                ("tiny-qwen3", f"{mesh('pp=2 ep=2')} model.num_layers=4 train.precision=bf16 train.recompute=full"),
                ("tiny-qwen3", f"{mesh('dp=4 dp_replicate=2')} train.precision=bf16"),
                ("tiny-qwen3", f"{mesh('ep=2')} train.precision=fp8 train.steps=1"),
                ("tiny-qwen3", f"{mesh('ep=2')} model.router=dynmoe"),
                ("tiny-qwen3", f"{mesh('ep=2')} model.router=moe++"),
                ("tiny-qwen3", f"{mesh('ep=2 spare_experts=1 spare_every=1')} train.global_batch=2 train.eval_every=2"),
                ("tiny-gpt-oss", f"{mesh('cp=2')} data.mask_documents=true train.global_batch=1 train.steps=1"),
                ("tiny-deepseek-v3", f"{mesh('cp=2')} balance.forced=true train.global_batch=1 train.steps=1"),
            ]
        ),
    ],
)
def test_the_cuda_branches_train_as_the_cpu_path_does(tmp_path, preset, settings):
    if "deepseek" not in preset:
        settings += f" {ONE_HEAD}"
    assert_trains_as_a_cpu_does(tmp_path, settings, preset, 3e-2 if "precision" in settings else 1e-4)


def never_wait_for_compute():
    wrap(CudaStream, "_issue")(lambda issue, *args: issue(*args[:-1], torch.cuda.Event()))


def never_wait_for_the_result():
    wrap(CudaStream, "_issue")(lambda issue, *args: (issue(*args)[0], torch.cuda.Event()))


def never_record_stream():
    torch.Tensor.record_stream = lambda tensor, stream: None


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (never_wait_for_compute, "count_experts_by_rank on stream .* reads a tensor with no wait_event after topk"),
        (never_wait_for_the_result, "scatter_tokens on stream .* reads a tensor with no wait_event after"),
        (never_record_stream, "may reuse a tensor that was freed with no record_stream"),
    ],
)
def test_a_planted_stream_fault_fails(tmp_path, fault, message):
    settings = f"{mesh('ep=2')} train.precision=bf16 train.global_batch=6 train.steps=1"
    settings += f" {ONE_HEAD}"
    run = train(tmp_path / "run", settings, base=SMALL, plant=partial(on_standin, fault), status=1)
    assert re.search(f"Race: .*{message}", run.output)
