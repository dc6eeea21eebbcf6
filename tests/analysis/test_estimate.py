import json
import re
import shlex
from dataclasses import replace

import pytest

from moescope.analysis.prediction.estimate import fitting_meshes, plan, rank_estimates
from moescope.analysis.prediction.nominal import gpu_machine, nominal_ms
from moescope.planning.config import load_config
from moescope.planning.devices import DEVICES
from moescope.planning.errors import CannotAnswer, InputError
from moescope.planning.hf_config import read_architecture, to_hf
from moescope.planning.tasks import TaskKind
from tests.support import SHARED, absent, ask, moescope

BIG_PRESETS = {
    "qwen3-30b-a3b": "H100", "deepseek-v2-lite": "H100", "gpt-oss-20b": "H100", "qwen3.5-35b-a3b": "H100",
    "gpt-oss-120b": "H100", "qwen3-235b-a22b": "B200", "deepseek-v3": "B200",
}  # fmt: skip


@pytest.fixture
def models():
    return SHARED / "models" if (SHARED / "models").is_dir() else absent(f"{SHARED / 'models'} is absent")


def test_estimate_gives_a_row_a_rank_and_the_published_size():
    rows = ask("estimate", "deepseek-v2-lite")["rows"]
    assert list(rows[0])[:4] == ["rank", "model_params", "rank_params", "peak_gb"]
    assert [(row["rank"], row["model_params"], row["rank_params"]) for row in rows] == [
        (rank, 15_706_484_224, 1_963_310_528) for rank in range(8)
    ]


def test_each_released_config_gives_transformers_parameter_count(models):
    published = re.findall(r"(?m)^\| (\S+) \| ([\d,]+) \|$", (models / "README.md").read_text())
    assert len(published) == len(list(models.glob("*/config.json"))) > 0
    for name, count in published:
        for source in (models / name, models / name / "config.json"):
            assert plan(source).rows[0]["model_params"] == int(count.replace(",", "")), name


@pytest.mark.parametrize("name", ["DeepSeek-V3", "Qwen3.5-35B-A3B", "Qwen3-235B-A22B", "gpt-oss-120b"])
def test_a_big_preset_is_the_released_model(models, name):
    released, preset = read_architecture(models / name), load_config(name).model
    unused_width = {} if preset.dense_layers else {"dense_width": 0}
    assert to_hf(replace(released, **unused_width, init_std=preset.init_std)) == to_hf(preset)


@pytest.mark.parametrize(("preset", "device"), BIG_PRESETS.items())
def test_a_big_preset_fits_the_gpus_that_it_names(preset, device):
    assert max(row["reserved_gb"] for row in plan(preset).rows) < 0.95 * DEVICES[device].memory_gb


def test_notes_say_what_is_left_out_and_what_is_assumed(models):
    notes = " ".join(ask("estimate", models / "Qwen3.5-35B-A3B" / "config.json", "--set", "parallel.dp=3")["notes"])
    assert "vision tower" in notes and "multi-token" in notes and "train.seq_len=4096" in notes
    assert not any("left out" in note for note in plan(models / "Mixtral-8x7B-v0.1").notes)


def test_a_config_json_alone_is_fitted_on_as_few_gpus_as_will_do(models):
    fields = json.loads((models / "Mixtral-8x7B-v0.1" / "config.json").read_text())
    first = plan(fields, device="B200", top=1).rows[0]
    gpus = first["pp"] * first["dp"] * first["cp"] * first["ep"]
    assert gpus == 8  # The weights, gradients and moments alone take 747 GB, and four have 766.
    settings = shlex.split(first["settings"])[1::2]
    assert max(row["reserved_gb"] for row in plan(fields, settings).rows) == first["reserved_gb"]


def test_each_mesh_that_is_said_to_fit_does_and_would_not_with_less_recompute():
    rows, usable_gb = fitting_meshes(load_config("gpt-oss-20b"), "H100", 8).rows, 0.85 * 85
    assert [row["tokens_per_s"] for row in rows] == sorted((row["tokens_per_s"] for row in rows), reverse=True)
    assert any(row["recompute"] != "none" for row in rows)

    def needs(settings):
        return max(row["reserved_gb"] for row in plan("gpt-oss-20b", settings).rows)

    with_less_recompute = []
    for row in rows:
        settings = shlex.split(row["settings"])[1::2]
        assert row["pp"] * row["dp"] * row["cp"] * row["ep"] == 8
        assert row["low_tokens_per_s"] < row["tokens_per_s"] < row["high_tokens_per_s"]
        assert row["peak_gb"] < needs(settings) == row["reserved_gb"] <= usable_gb
        if row["recompute"].startswith("mlp") and "full" not in row["recompute"] and "[" in settings[-1]:
            with_less_recompute.append(needs([*settings[:-1], settings[-1].replace("mlp", "none", 1)]))
    assert min(with_less_recompute) > usable_gb


def test_the_first_choices_are_those_of_a_replay_of_every_mesh_and_keep_the_all_to_all_in_a_node():
    config = load_config("qwen3-30b-a3b", ["model.num_layers=12"])
    rows = fitting_meshes(config, "H100", 256).rows
    assert fitting_meshes(config, "H100", 256, top=3).rows == rows[:3]
    assert rows[0]["ep"] <= 8 and rows[0]["cp"] == 1


def test_an_all_to_all_stays_on_nvlink_within_a_gb200_rack():
    config, kind = load_config("deepseek-v3", ["parallel.pp=4", "parallel.ep=64"]), TaskKind("combine", 9, "f")
    # A token's 8 experts lie on about 7.7 of the 64 ranks.
    gigabytes = 4096 * 7.7 * 7168 * 2 / 1e9
    in_rack, in_nodes = (nominal_ms(kind, config, gpu_machine(DEVICES[name], "bf16")) for name in ("GB200", "B200"))
    assert in_rack < 2 * gigabytes / 900 * 1e3
    assert in_nodes > gigabytes * 56 / 64 / 50 * 1e3


def test_spare_experts_and_replicas_take_their_bytes():
    plain = plan("deepseek-v2-lite", ["parallel.dp=2"]).rows
    spared = plan("deepseek-v2-lite", ["parallel.dp=2", "parallel.spare_experts=1"]).rows
    expert = 3 * 2048 * 1408
    assert spared[0]["peak_gb"] - plain[0]["peak_gb"] == pytest.approx(26 * expert * (2 + 4) / 1e9, rel=0.05)
    replicated = plan("deepseek-v2-lite", ["parallel.dp=2", "parallel.dp_replicate=2"]).rows
    assert [row["rank_params"] for row in replicated] == [15_706_484_224 // 8] * 16


def test_fit_says_why_nothing_fits():
    with pytest.raises(CannotAnswer, match="The smallest needs"):
        fitting_meshes(load_config("qwen3-30b-a3b"), "H100", 2)
    with pytest.raises(InputError, match="the A100 has no fp8"):
        fitting_meshes(load_config("qwen3-30b-a3b", ["train.precision=fp8"]), "A100", 32)
    assert "--fit" in moescope("estimate", "tiny-qwen3", "--gpus", 8, status=2).stderr


def test_a_config_json_is_a_config_whose_batch_suits_the_mesh(models):
    config = load_config(models / "Mixtral-8x7B-v0.1" / "config.json", ["parallel.dp=3", "parallel.ep=8"])
    assert (config.model.family, config.train.global_batch) == ("mixtral", 43 * 24)


@pytest.mark.parametrize("fit", [(), ("--fit", "H100", "--gpus", 64)])
def test_an_absurd_size_is_refused_at_once(fit):
    sizes = ("--set", "model.num_layers=4096", "--set", "train.global_batch=1000000")
    assert "too large to plan" in moescope("estimate", "qwen3-30b-a3b", *sizes, *fit, status=2).stderr


def test_fewer_experts_than_ranks_to_share_them_cost_no_padding(models):
    mesh = ["parallel.ep=8", "parallel.dp=16"]
    rows = plan(models / "Mixtral-8x7B-v0.1", mesh).rows
    assert max(row["rank_params"] for row in rows) < 1.01 * rows[0]["model_params"] / 128


@pytest.mark.parametrize("source", ["a folder", "a preset", "a file"])
def test_a_plan_can_be_pasted(models, tmp_path, source):
    (tmp_path / "my run.toml").write_text(
        'preset = "deepseek-v2-lite"\n[parallel]\npp = 2\nsplit = [7, 7, 7, 6]\nplacement = "gone.json"'
    )
    config = {"a folder": models / "Mixtral-8x7B-v0.1", "a preset": "gpt-oss-20b", "a file": tmp_path / "my run.toml"}
    changes = ["train.seq_len=1024", "train.precision=fp8", "optimizer.name=muon", "parallel.ep=2"]
    report = plan(config[source], changes, "H100", 32, top=3)
    assert str(config[source]) in report.headline and report.rows[0]["command"] in report.notes[0]
    for row in report.rows:
        program, verb, name, *options = shlex.split(row["command"])
        assert (program, verb, set(options[::2])) == ("moescope", "train", {"--set"})
        assert {"train.seq_len", "train.precision", "train.global_batch"} <= {key.split("=")[0] for key in options}
        pasted = load_config(name, options[1::2])  # As `train` reads it.
        assert pasted.mesh.size == 32 and not pasted.parallel.placement
        assert max(rank["reserved_gb"] for rank in rank_estimates(pasted).rows) == row["reserved_gb"]


def test_the_table_folds_ranks_that_are_alike_and_csv_does_not():
    words = ("estimate", "qwen3-30b-a3b", "--set", "parallel.pp=2", "--set", "parallel.dp=2", "--set", "parallel.ep=8")
    table = moescope(*words).stdout
    assert re.findall(r"\d+-\d+", table) == ["0-15", "16-31"] and len(table.splitlines()) < 20
    assert len(moescope(*words, "--format", "csv").stdout.splitlines()) == 1 + 32
