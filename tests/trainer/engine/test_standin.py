"""The CUDA branches, run with values on the stand-in device of tests/standin."""

import pytest

from tests.standin.device import NAME
from tests.trainer.jobs import mesh, train, worst

# Few kernels, since each is interpreted. With no momentum and no clipping, Adam's first moment is the gradient.
SMALL = (
    "model.num_layers=2 model.init_std=0.1 train.seq_len=16 train.global_batch=4 train.micro_batch=1 train.steps=2 "
    "optimizer.betas=[0,0.95] optimizer.clip_norm=0 balance.weight=0.05 record.memory_step=0"
)


def on_standin(plant=None):
    from tests.standin import values

    values.install()
    if plant is not None:
        plant()


def assert_trains_as_a_cpu_does(folder, settings, preset="tiny-qwen3", tolerance=1e-4, **more):
    run = train(folder / "standin", settings, preset, base=SMALL, plant=on_standin, **more)
    cpu = train(folder / "cpu", settings, preset, base=SMALL)
    assert {device["name"] for device in run.info["devices"]} == {NAME}
    assert run.info["operators"]["kernels"] == "triton"
    for name in ("loss", "aux_loss", "grad_norm"):
        assert run.metric(name) == pytest.approx(cpu.metric(name), rel=tolerance), name
    if tolerance <= 1e-4:  # In lower precisions a few tokens choose other experts.
        error, name = worst(run.tensors(2, ":exp_avg"), cpu.tensors(2, ":exp_avg"))
        assert error <= 10 * tolerance, f"the gradient of {name}"
        assert run.load() == cpu.load()
    return run


def test_two_ranks(tmp_path):
    assert_trains_as_a_cpu_does(tmp_path, mesh("ep=2") + " record.memory_step=1", "tiny-deepseek-v2")
