"""Each family trains on a mesh as it does in one process."""

import pytest

from tests.trainer.jobs import mesh, train, worst

SETTINGS = "train.steps=2 train.global_batch=4 train.seq_len=72 data.mask_documents=true model.norm_eps=1e-3"
MESHES = ["cp=2 ep=2", "pp=2 dp=2", "cp=4"]


@pytest.mark.parametrize(
    ("preset", "meshes"),
    [
        ("tiny-qwen3.5", MESHES[:1]),
        ("tiny-deepseek-v3", MESHES[:1]),
        ("tiny-granite", MESHES[:2]),
        pytest.param("tiny-qwen3.5", MESHES[1:], marks=pytest.mark.exhaustive),
        pytest.param("tiny-deepseek-v3", MESHES[1:], marks=pytest.mark.exhaustive),
        pytest.param("tiny-mixtral", MESHES, marks=pytest.mark.exhaustive),
    ],
)
def test_a_family_has_one_processs_losses_and_gradients_on_each_axis(preset, meshes, tmp_path):
    alone = train(tmp_path / "alone", SETTINGS, preset)
    for axes in meshes:
        run = train(tmp_path / axes, f"{SETTINGS} {mesh(axes)}", preset)
        assert run.metric("loss") == pytest.approx(alone.metric("loss"), rel=1e-5)
        assert run.load() == alone.load()
        gap, name = worst(run.tensors(suffix=":exp_avg"), alone.tensors(suffix=":exp_avg"))
        assert gap < 1e-3, name


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "settings",
    [
        "train.precision=bf16 train.compile=true train.compiler=aot_eager train.recompute=full parallel.cp=2",
        "train.precision=fp8 optimizer.name=muon model.attention=diff",
    ],
)
def test_gated_deltanet_trains_in_low_precision_compiled_and_recomputed(settings, tmp_path):
    variant = "model.attention=diff" if "diff" in settings else ""
    plain = train(tmp_path / "plain", f"{SETTINGS} {variant} train.steps=1", "tiny-qwen3.5")
    run = train(tmp_path / "run", f"{SETTINGS} {settings} train.steps=1", "tiny-qwen3.5")
    assert run.metric("loss") == pytest.approx(plain.metric("loss"), rel=0.02)
    assert run.metric("grad_norm") == pytest.approx(plain.metric("grad_norm"), rel=0.3)
