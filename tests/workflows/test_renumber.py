"""A renumbered model is the same function, as transformers computes it, or it is not written."""

import json
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from moescope.analysis.routing.batches import batch_imbalance
from moescope.analysis.selection import ALL
from moescope.analysis.sources.source import Source
from moescope.cli.main import app
from moescope.planning.errors import InputError
from moescope.planning.placement import Placement
from moescope.workflows import renumber as renumbering
from moescope.workflows.expert_tensors import ExpertTensors
from moescope.workflows.model_folder import ModelFolder
from moescope.workflows.renumber import fit_order, order_for, renumber
from tests.instrumentation import families
from tests.routing_files import tokens, write_routing

pytestmark = pytest.mark.filterwarnings("ignore")
RECORDED = [family for family in families.FAMILIES if family not in ("nllb_moe", "switch_transformers")]
TEXT = torch.randint(2, 64, (2, 16), generator=torch.Generator().manual_seed(0))


def trained(model):
    """A fresh model's biases and scales are all alike, so leaving them behind would change nothing."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("tid2eid"):
                tensor.copy_(torch.rand(len(tensor), families.EXPERTS).topk(tensor.shape[1]).indices)
            elif tensor.is_floating_point():
                tensor.add_(torch.randn_like(tensor) * 0.1)
    return model.eval()


def shuffled(folder, seed=0):
    """A placement on two ranks that moves groups as wholes, and experts within them."""
    random, groups = np.random.default_rng(seed), folder.expert_groups
    layers = {}
    for layer in ExpertTensors(folder).moe_layers:
        by_group = random.permuted(np.arange(folder.num_experts).reshape(groups, -1), axis=1)
        layers[layer] = by_group[(np.arange(groups) + 1) % groups].reshape(2, -1).tolist()
    return Placement(2, layers)


def write_shuffled(old, new):
    folder = ModelFolder(old)
    order = order_for(shuffled(folder), folder)
    renumber(folder, order, new)
    return order


def outputs(kind, folder):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    with torch.no_grad():
        return model.eval()(input_ids=TEXT)[0], model


@pytest.mark.parametrize("as_released", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("family", RECORDED)
def test_every_family_gives_the_same_logits(tmp_path, monkeypatch, family, as_released):
    groups = {"n_group num_expert_group": 4, "topk_group": 2, "topk_method": "group_limited_greedy"}
    monkeypatch.setattr(families, "SIZES", families.SIZES | groups)
    model = trained(families.build(family))
    model.save_pretrained(tmp_path / "old", save_original_format=as_released, max_shard_size="200KB")
    order = write_shuffled(tmp_path / "old", tmp_path / "new")
    (before, old), (after, new) = (outputs(type(model), tmp_path / name) for name in ("old", "new"))
    torch.testing.assert_close(after, before, rtol=1e-4, atol=1e-4)
    moved = [name for name, tensor in new.state_dict().items() if not torch.equal(tensor, old.state_dict()[name])]
    assert len(moved) >= 3 * len(order) > 0


def test_ernie_vl_as_released_has_its_routers_transposed_and_its_vision_experts_after_the_text(tmp_path):
    tensors = {"model.layers.0.mlp.gate.weight": torch.rand(4, 4), "model.layers.0.mlp.gate.weight_1": torch.rand(4, 4)}
    tensors["model.layers.0.mlp.moe_statics.e_score_correction_bias"] = torch.rand(2, 4)
    tensors |= {f"model.layers.0.mlp.experts.{e}.up_proj.weight": torch.full((2 + e // 4, 4), e) for e in range(8)}
    config = {"model_type": "ernie4_5_moe_vl", "moe_num_experts": [4, 4], "num_hidden_layers": 1}
    new = renumbered(tmp_path, tensors, config)
    for name, tensor in tensors.items():
        if ".experts." not in name:
            assert torch.equal(new[name], tensor[:, ORDER])
    assert [new[f"model.layers.0.mlp.experts.{e}.up_proj.weight"][0, 0] for e in range(8)] == [2, 0, 3, 1, 6, 4, 7, 5]


ORDER = [2, 0, 3, 1]
CONFIG = {"model_type": "qwen3_moe", "num_experts": 4, "num_hidden_layers": 1}
BLOCK = "model.layers.0.mlp."


def small(**more):
    tensors = {BLOCK + "gate.weight": torch.rand(4, 6), BLOCK + "experts.down_proj": torch.rand(4, 6, 10)}
    return tensors | {"model.layers.0.self_attn.q_norm.weight": torch.rand(4)} | more


def save(folder, tensors, config=CONFIG):
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return ModelFolder(folder)


def renumbered(tmp_path, tensors, config=CONFIG, layers=(0,)):
    renumber(save(tmp_path / "old", tensors, config), dict.fromkeys(layers, ORDER), tmp_path / "new")
    return load_file(tmp_path / "new" / "model.safetensors")


def raw(tensor):
    return tensor.view(torch.uint8).reshape(len(tensor), -1)


def test_scales_of_fp8_and_mxfp4_move_with_their_experts(tmp_path):
    def random_bytes(*shape):
        return torch.randint(0, 256, shape, dtype=torch.uint8)

    stacked = {
        "experts.gate_up_proj_blocks": random_bytes(4, 8, 2, 16),
        "experts.gate_up_proj_scales": random_bytes(4, 8, 2),
        "experts.gate_up_proj_bias": torch.rand(4, 8),
        "experts.down_proj": random_bytes(4, 8, 8).view(torch.float8_e4m3fn),
        "experts.down_proj_scale_inv": torch.rand(4, 1, 1),
        "router.weight": torch.rand(4, 6),
        "router.bias": torch.rand(4),
    }
    unmoved = {
        "shared_expert.down_proj.weight_scale_inv": torch.rand(4, 4),
        "router.weight_scale_inv": torch.rand(1, 4),
    }
    tensors = {BLOCK + name: tensor for name, tensor in (stacked | unmoved).items()}
    separate = "model.layers.1.mlp.experts.{}.up_proj.{}"
    for expert in range(4):
        tensors[separate.format(expert, "weight")] = random_bytes(8, 8).view(torch.float8_e4m3fn)
        tensors[separate.format(expert, "weight_scale_inv")] = torch.rand(1, 1)
    new = renumbered(tmp_path, tensors | {"model.layers.1.mlp.gate.weight": torch.rand(4, 6)}, layers=(0, 1))
    assert all(torch.equal(raw(new[BLOCK + name]), raw(tensor)[ORDER]) for name, tensor in stacked.items())
    assert all(torch.equal(new[BLOCK + name], tensor) for name, tensor in unmoved.items())
    for part in ("weight", "weight_scale_inv"):
        for expert, old in enumerate(ORDER):
            assert torch.equal(raw(new[separate.format(expert, part)]), raw(tensors[separate.format(old, part)]))


@pytest.mark.parametrize("block", ["model.layers.1.mlp.", "mtp.layers.0.mlp."])
@pytest.mark.parametrize("is_placed", [False, True])
def test_a_multi_token_layer_is_renumbered_whole_or_left_whole(tmp_path, block, is_placed):
    own = {block + "gate.weight": torch.rand(4, 6), block + "experts.down_proj": torch.rand(4, 6, 10)}
    new = renumbered(tmp_path, small(**own), layers=(0, 1) if is_placed else (0,))
    assert all(torch.equal(new[name], tensor[ORDER] if is_placed else tensor) for name, tensor in own.items())


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        (BLOCK + "temperature", (4,)),
        (BLOCK + "novel.weight", (6, 4)),
        (BLOCK + "flattened", (12, 6)),
        (BLOCK + "expert_norm.weight", (4, 6)),
        (BLOCK + "experts.offset", (4, 6)),
        (BLOCK + "experts.down_proj.absmax", (15,)),
        (BLOCK + "gate.lora_B.weight", (4, 2)),
        (BLOCK + "gate.weight_scale_inv", (2, 1)),
        (BLOCK + "experts.4.up_proj.weight", (6, 6)),
        ("model.layers.0.prior", (4,)),
        ("model.layers.0.self_attn.expert_bias", (4,)),
        ("model.prior", (1, 4)),
    ],
)
def test_a_tensor_that_cannot_be_placed_is_refused_by_name(tmp_path, name, shape):
    with pytest.raises(InputError, match=f"cannot renumber {name}"):
        renumbered(tmp_path, small(**{name: torch.rand(shape)}))
    assert [path.name for path in tmp_path.iterdir()] == ["old"]


def test_an_order_that_mixes_a_routers_groups_is_refused(tmp_path):
    with pytest.raises(InputError, match="mixes them"):
        renumbered(tmp_path, small(), CONFIG | {"n_group": 2, "topk_group": 1})


def test_other_files_are_copied_but_not_weights_in_the_old_order(tmp_path):
    model = save(tmp_path / "old", small())
    for name in ("tokenizer.json", "optimizer.pt", "original/model.safetensors", "code/modeling.py", ".git/HEAD"):
        (model.path / name).parent.mkdir(exist_ok=True)
        (model.path / name).write_text(name)
    adapters, left_out = renumber(model, {0: ORDER}, tmp_path / "new")
    written = {str(file.relative_to(tmp_path / "new")) for file in (tmp_path / "new").rglob("*") if file.is_file()}
    assert written == {"config.json", "model.safetensors", "tokenizer.json", "code/modeling.py"}
    assert "Adapters, optimizer states" in adapters and "optimizer.pt, original/model.safetensors" in left_out
    for target, cause in ((tmp_path / "new", "already exists"), (model.path / "inside", "never changed")):
        with pytest.raises(InputError, match=cause):
            renumber(model, {0: ORDER}, target)


@pytest.mark.parametrize("damage", [lambda data: data[:-3], lambda data: b"version https://git-lfs", lambda data: b""])
def test_a_damaged_file_is_refused_by_name(tmp_path, damage):
    file = save(tmp_path / "old", small()).path / "model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(InputError, match=r"model\.safetensors is missing, cut short"):
        ModelFolder(file.parent)


def test_a_failed_write_leaves_no_folder(tmp_path, monkeypatch):
    def full_disk(*arguments):
        yield b"half"
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(renumbering, "_new_contents", full_disk)
    with pytest.raises(OSError, match="No space"):
        renumbered(tmp_path, small())
    assert [path.name for path in tmp_path.iterdir()] == ["old"]


def test_a_terminated_write_leaves_no_folder_and_loads_no_torch(tmp_path):
    save(tmp_path / "old", small())
    (tmp_path / "plan.json").write_text(json.dumps({"ep": 2, "layers": {"0": [ORDER[:2], ORDER[2:]]}}))
    program = """
import itertools, sys, time
sys.modules["torch"] = sys.modules["safetensors"] = None
from moescope.workflows import renumber
renumber._new_contents = lambda *arguments: (time.sleep(0.01) or b"x" for _ in itertools.count())
from moescope.cli.main import main
main()"""
    words = ["export", "old", "--placement", "plan.json", "--to", "new"]
    with subprocess.Popen([sys.executable, "-c", program, *words], cwd=tmp_path) as process:
        while process.poll() is None and not list(tmp_path.glob(".*/model.safetensors")):
            time.sleep(0.02)
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert sorted(path.name for path in tmp_path.iterdir()) == ["old", "plan.json"]


def test_orders_compose_survive_saving_and_undo_to_the_same_bytes(tmp_path):
    model = trained(families.build("qwen3_moe"))
    model.save_pretrained(tmp_path / "old")
    write_shuffled(tmp_path / "old", tmp_path / "once")
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "once").save_pretrained(tmp_path / "saved")
    write_shuffled(tmp_path / "saved", tmp_path / "twice")
    words = ["export", str(tmp_path / "twice"), "--original-order", "--to", str(tmp_path / "back")]
    done = CliRunner().invoke(app, words)
    assert done.exit_code == 0 and "optimizer states" in done.output
    for name in ("model.safetensors", "config.json"):
        assert (tmp_path / "back" / name).read_bytes() == (tmp_path / "old" / name).read_bytes()


def skewed(path, order=range(16), layer=0):
    """Of 16 experts, those that were first 0 and 1 take most tokens."""
    random, new_id = np.random.default_rng(0), np.argsort(order)
    chances = np.r_[[0.22] * 2, [0.04] * 14]
    rows = [
        row
        for sample in range(12)
        for row in tokens(*new_id[random.choice(16, (200, 1), p=chances)], sample=sample, layer=layer)
    ]
    return Source(write_routing(path, rows, experts=16, top_k=1))


@pytest.mark.parametrize(
    ("groups", "ep", "gains"), [(1, 4, True), (2, 4, True), (4, 4, False), (16, 4, True), (8, 2, True)]
)
def test_the_default_placement_of_the_new_order_is_the_fitted_one(tmp_path, groups, ep, gains):
    tensors = {BLOCK + "gate.weight": torch.rand(16, 6), BLOCK + "experts.down_proj": torch.rand(16, 6, 10)}
    model = save(tmp_path / "old", tensors, CONFIG | {"num_experts": 16, "n_group": groups, "topk_group": 1})
    proposal, order = fit_order(skewed(tmp_path / "before.parquet"), ALL, model, ep)
    renumber(model, order, tmp_path / "new")
    (after,) = batch_imbalance(skewed(tmp_path / "after.parquet", order[0]), ep=ep).rows
    default, _, fitted = (row["fitted_imbalance"] for row in proposal.report.rows)
    assert after["rank_imbalance"] == pytest.approx(fitted) and (fitted < default) == gains
    assert all(len(set(group)) == 1 for group in np.reshape(order[0], (groups, -1)) // (16 // groups))


def test_routing_that_lists_only_moe_layers_is_laid_on_the_models_and_another_models_is_refused(tmp_path):
    tensors = {"model.layers.1.mlp.gate.weight": torch.rand(16, 6), "model.layers.1.mlp.experts.w1": torch.rand(16, 6)}
    model = save(tmp_path / "old", tensors, CONFIG | {"num_experts": 16, "num_hidden_layers": 2})
    assert list(fit_order(skewed(tmp_path / "a.parquet"), ALL, model, 4)[1]) == [1]
    with pytest.raises(InputError, match="experts in layers 1, and the placement in layers 5"):
        fit_order(skewed(tmp_path / "b.parquet", layer=5), ALL, model, 4)
    with pytest.raises(InputError, match="has 4 experts in a layer"):
        fit_order(skewed(tmp_path / "a.parquet"), ALL, save(tmp_path / "other", small()), 4)
