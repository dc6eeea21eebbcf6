"""Compiled stages and FP8, as the training loop uses them."""

import sys

import pytest

from tests.trainer.jobs import mesh, train, wrap

TRACED = "train.compile=true train.compiler=aot_eager"
TWO_LAYERS = "model.num_layers=2 train.global_batch=4"


def forbid_recompiling_after_step_1():
    import torch

    from moescope.trainer.executor import Executor
    from moescope.trainer.models.layer import Router

    # Every token takes the first rank's experts in step 2, and the last rank's in step 3.
    tilt = torch.zeros(8)
    wrap(Router, "logits")(lambda logits, *args: logits(*args) + tilt)

    @wrap(Executor, "run")
    def _(run, executor, step):
        tilt.copy_(torch.linspace(-50, 50, 8) * [0, -1, 1][step - 1])
        with torch.compiler.set_stance("default" if step == 1 else "fail_on_recompile"):
            losses = run(executor, step)
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        sys.stdout.write(f"graphs {graphs}\n")  # In one write, or two ranks' lines could mix.
        sys.stdout.flush()
        return losses


@pytest.mark.parametrize(
    ("preset", "settings", "compiler"),
    [
        ("tiny-qwen3", mesh("ep=2"), TRACED),
        ("tiny-qwen3", f"{mesh('ep=2')} train.precision=bf16 train.recompute=mlp", TRACED),
        pytest.param("tiny-qwen3", "train.precision=bf16", "train.compile=true", marks=pytest.mark.exhaustive),
        pytest.param("tiny-gpt-oss", f"{mesh('cp=2')} train.recompute=full", TRACED, marks=pytest.mark.exhaustive),
        pytest.param("tiny-deepseek-v2", f"{mesh('pp=2')} balance.scope=global", TRACED, marks=pytest.mark.exhaustive),
        pytest.param("tiny-qwen3", "train.precision=fp8", TRACED, marks=pytest.mark.exhaustive),
        pytest.param("tiny-qwen3", mesh("schedule=dualpipev"), "train.compile=true", marks=pytest.mark.exhaustive),
    ],
)
def test_stages_compile_whole_and_changing_loads_compile_nothing_again(tmp_path, preset, settings, compiler):
    plant, tolerance = forbid_recompiling_after_step_1, 2e-2 if "precision" in settings else 1e-4
    compiled = train(tmp_path / "compiled", f"{TWO_LAYERS} {settings} {compiler}", preset, plant=plant)
    eager = train(tmp_path / "eager", f"{TWO_LAYERS} {settings}", preset, plant=plant)
    assert "graphs 0" in eager.output
    assert "graphs " in compiled.output and "graphs 0" not in compiled.output
    for name in ("loss", "aux_loss", "grad_norm"):
        assert compiled.metric(name) == pytest.approx(eager.metric(name), rel=tolerance)


def report_quantising():
    """Print whether each use of a weight found the cache empty, right or stale."""
    from moescope.trainer.models.linear import Projection
    from moescope.trainer.operators import fp8

    @wrap(Projection, "fp8_weights")
    def _(cached, projection, weight):
        empty, used, fresh = projection.quantised is None, cached(projection, weight), fp8.quantise(weight, fp8.BLOCK)
        same = used[0][0].float().equal(fresh[0].float())
        print("cache", "empty" if empty else "right" if same else "stale", flush=True)
        return used


def keep_the_cache():
    from moescope.trainer import pretrain

    pretrain.forget_fp8_weights = lambda model: None
    report_quantising()


def test_fp8_weights_are_quantised_once_a_step_and_a_stale_cache_is_caught(tmp_path):
    settings = "train.precision=fp8 model.num_layers=1 train.global_batch=2"
    run = train(tmp_path / "run", settings, plant=report_quantising)
    assert run.output.count("cache empty") == 3 * 4  # Steps × projections.
    assert "cache right" in run.output
    assert "cache stale" not in run.output
    assert run.info["operators"]["fp8_scales"] == "fp32"
    assert "cache stale" in train(tmp_path / "stale", settings, plant=keep_the_cache).output


def test_twenty_fp8_steps_end_within_two_percent_of_fp32(tmp_path):
    settings = "train.steps=20 train.micro_batch=32 record.memory_step=0"  # The whole batch of the preset, at once.
    fp32, fp8 = (train(tmp_path / name, f"{settings} train.precision={name}", base="") for name in ("fp32", "fp8"))
    assert fp8.metric("loss")[-1] == pytest.approx(fp32.metric("loss")[-1], rel=0.02)
    assert fp8.metric("loss")[-1] < 0.8 * fp8.metric("loss")[0]


def forbid_compiling_in_any_step():
    import torch

    from moescope.trainer.executor import Executor

    for name in ("run", "evaluate"):
        wrap(Executor, name)(lambda run, *args: torch.compiler.set_stance("fail_on_recompile")(run)(*args))


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        ("tiny-qwen3", f"{mesh('pp=2 schedule=1f1b')} {TWO_LAYERS} balance.bias_rate=0.1"),
        pytest.param(
            "tiny-granite",
            f"{mesh('pp=2 ep=2 spare_experts=1')} train.eval_every=2 balance.scope=global train.precision=bf16",
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_all_stages_of_a_pipeline_compile_before_the_first_step_which_changes_nothing(tmp_path, preset, settings):
    compiled = train(tmp_path / "compiled", f"{settings} {TRACED}", preset, plant=forbid_compiling_in_any_step)
    eager, tolerance = train(tmp_path / "eager", settings, preset), 2e-2 if "precision" in settings else 1e-4
    for name in ("loss", "aux_loss", "grad_norm"):
        assert compiled.metric(name) == pytest.approx(eager.metric(name), rel=tolerance)
    assert "precision" in settings or compiled.load() == eager.load()
