import json
import pickle
import random
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from moescope.planning.config import load_config
from moescope.planning.errors import InputError
from moescope.planning.hf_config import check_fits
from moescope.trainer.huggingface.read import FolderWeights
from moescope.trainer.huggingface.stored import from_mxfp4
from moescope.trainer.models.build import load_model
from tests.support import SHARED, absent
from tests.trainer.models.peers import COMMON, PLAIN, QWEN3_5, QWEN3_MOE, distance, load_peer, peer, some_tokens

NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    peer("qwen3-moe", num_hidden_layers=1).save_pretrained(folder := tmp_path_factory.mktemp("saved"))
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "my model [é]")


def load(folder):
    weights = FolderWeights(folder)
    return load_model(weights.architecture, weights)


def test_mxfp4_decodes_as_its_specification_says():
    blocks = torch.tensor([[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE] * 2] * 2, dtype=torch.uint8)
    values = [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6] * 2
    decoded = from_mxfp4(blocks, torch.tensor([127, 124], dtype=torch.uint8))
    assert decoded.tolist() == values + [value / 8 for value in values]


def test_gpt_oss_in_mxfp4_gives_the_logits_of_transformers_own_decoding(tmp_path):
    theirs, generator = peer("gpt-oss", hidden_size=96, intermediate_size=64), torch.Generator().manual_seed(0)
    theirs.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name, parameter in theirs.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            experts, inputs, outputs = tensors.pop(name).shape
            shape, drawn = (experts, outputs, inputs // 32), {"dtype": torch.uint8, "generator": generator}
            blocks, scales = torch.randint(256, (*shape, 16), **drawn), torch.randint(120, 125, shape, **drawn)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            parameter.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu()
    save_file(tensors, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert distance(load(tmp_path)(some_tokens()), theirs(some_tokens()).logits) < 1e-5


def test_a_rank_reads_only_its_own_experts_and_in_its_own_order(saved):
    stored = load_file(saved / "model.safetensors")
    expected = [stored[f"model.layers.0.mlp.experts.{expert}.down_proj.weight"] for expert in (5, 2)]
    assert torch.equal(FolderWeights(saved).get("layers.0.experts.down.weight", [5, 2]), torch.stack(expected))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({NORM: None}, f"lacks the tensor {NORM}"),
        ({NORM: torch.ones(41)}, rf"{NORM} is \(41,\), but config.json implies \(42,\)"),
        ({NORM: torch.ones(42).to(torch.float8_e4m3fn)}, f"{NORM} is of type F8_E4M3"),
        ({NORM: torch.full((42,), torch.nan)}, "norm.weight are not all finite"),
        ({"lm_head.bias": torch.ones(101)}, "no place in the model .* such as lm_head.bias"),
    ],
)
def test_tensors_that_do_not_match_the_config_are_refused_by_name(folder, change, message):
    tensors = load_file(folder / "model.safetensors") | change
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors")
    with pytest.raises(InputError, match=message):
        load(folder)


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n", b"\xff" * 64, "half"])
def test_a_broken_download_is_refused(folder, content):
    whole = (folder / "model.safetensors").read_bytes()
    (folder / "model.safetensors").write_bytes(whole[: len(whole) // 2] if content == "half" else content)
    with pytest.raises(InputError, match=r"model\.safetensors is missing, cut short"):
        load(folder)


class Trap:
    """Unpickling it creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickled_weights_are_never_loaded(folder):
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Trap(folder / "ran")))
    with pytest.raises(InputError, match="Pickled weights"):
        load(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("place", ["../weights.safetensors", "..", "", "absent.safetensors", "a\0b", 7])
def test_an_index_names_only_files_of_its_own_folder(folder, place):
    (folder / "model.safetensors").rename(folder.parent / "weights.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {NORM: place}}))
    with pytest.raises(InputError, match=r"files of its own folder|is missing"):
        load(folder)


def test_a_config_saved_by_an_editor_gives_the_same_model(folder, saved):
    (folder / "config.json").write_bytes((saved / "config.json").read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert FolderWeights(folder).architecture == FolderWeights(saved).architecture


def test_settings_that_change_a_tensor_do_not_fit_the_folder(saved):
    arch = FolderWeights(saved).architecture
    check_fits(saved, replace(arch, attention="moba", top_k=1))
    with pytest.raises(InputError, match=r"differ in layers\.0\.router"):
        check_fits(saved, load_config("tiny-qwen3", ["model.router=moe++"], arch).model)


def test_a_mangled_header_is_read_or_refused(folder):
    whole, rng, refused = (folder / "model.safetensors").read_bytes(), random.Random(0), 0
    for _ in range(100):
        at = rng.randrange(8 + int.from_bytes(whole[:8], "little"))
        (folder / "model.safetensors").write_bytes(whole[:at] + bytes([rng.choice(b'019",[]{}FU\0')]) + whole[at + 1 :])
        try:
            load(folder)
        except InputError as error:
            refused += 1
            assert str(folder) in str(error)
    assert refused > 50


def edit_config(folder, **fields):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))


def assert_same_logits(folder, theirs):
    assert distance(load(folder)(some_tokens()), theirs(some_tokens()).logits) < 1e-5


@pytest.mark.parametrize("case", ["qwen3-moe", "deepseek-v3", "qwen3.5-moe", "mixtral"])
def test_fused_experts_give_transformers_logits(case, tmp_path):
    theirs = peer(case)
    theirs.save_pretrained(tmp_path, save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in load_file(tmp_path / "model.safetensors"))
    assert_same_logits(tmp_path, theirs)


def test_the_shared_folder_with_fused_experts_gives_transformers_logits():
    if not (folder := SHARED / "cases" / "fused_experts").is_dir():
        absent(f"{folder} is absent")
    assert_same_logits(folder, load_peer(folder))


def quantised(matrix, rows, columns):
    """FP8 values, their scales, and the numbers that those stand for, worked out a block at a time."""
    values, meant = torch.empty(matrix.shape, dtype=torch.float8_e4m3fn), torch.empty_like(matrix)
    scales = torch.empty(-(-matrix.shape[0] // rows), -(-matrix.shape[1] // columns))
    for row in range(scales.shape[0]):
        for column in range(scales.shape[1]):
            block = slice(row * rows, (row + 1) * rows), slice(column * columns, (column + 1) * columns)
            scales[row, column] = matrix[block].abs().max() / 448
            values[block] = (matrix[block] / scales[row, column]).to(values.dtype)
            meant[block] = values[block].float() * scales[row, column]
    return values, scales, meant


@pytest.mark.parametrize(
    ("fused", "block", "suffix", "stated"),
    [
        (False, (16, 8), "_scale_inv", {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [16, 8]}),
        (True, (16, 8), "_scale_inv", {"quant_method": "fp8", "weight_block_size": [16, 8]}),
        (False, (1, 999), "_scale", {"quant_method": "compressed-tensors"}),
        (False, (999, 999), "_scale", {"quant_algo": "FP8"}),
    ],
)
def test_fp8_blocks_are_scaled_also_where_the_edge_cuts_them_short(tmp_path, fused, block, suffix, stated):
    peer("deepseek-v3", num_hidden_layers=2).save_pretrained(tmp_path, save_original_format=not fused)
    stored, meant = load_file(tmp_path / "model.safetensors"), {}
    for name in [name for name, tensor in stored.items() if "_proj" in name and tensor.ndim > 1]:
        if stored[name].ndim == 3:
            by_expert = zip(*(quantised(matrix, *block) for matrix in stored[name]), strict=True)
            stored[name], scales, meant[name] = map(torch.stack, by_expert)
        else:
            stored[name], scales, meant[name] = quantised(stored[name], *block)
        stored[name + suffix] = scales.squeeze() if block == (999, 999) else scales
    plain = {name: meant.get(name, tensor) for name, tensor in stored.items() if not name.endswith(suffix)}
    save_file(plain, tmp_path / "model.safetensors")
    theirs = load_peer(tmp_path)
    save_file(stored, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config=stated)
    assert_same_logits(tmp_path, theirs)
    del stored[name + suffix]
    save_file(stored, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=f"lacks the tensor {name}_scale"):
        load(tmp_path)


def test_weights_in_another_quantisation_are_refused_by_its_name(folder):
    edit_config(folder, quantization_config={"quant_method": "awq", "bits": 4})
    with pytest.raises(InputError, match='quant_method = "awq" cannot be read'):
        load(folder)


def test_deepseeks_multi_token_head_is_left_out_with_a_note(tmp_path):
    peer("deepseek-v3").save_pretrained(tmp_path)
    edit_config(tmp_path, num_hidden_layers=2, num_nextn_predict_layers=1)
    assert "multi-token" in FolderWeights(tmp_path).notes[0]
    edit_config(tmp_path, num_nextn_predict_layers=0, num_mtp_layers=0)
    with pytest.raises(InputError, match=r"no place .* model\.layers\.2"):
        load(tmp_path)


def multimodal_peer(model_type, text):
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 42}
    vision |= {"num_position_embeddings": 4, "patch_size": 2, "deepstack_visual_indexes": []}
    config = transformers.AutoConfig.for_model(model_type, text_config=COMMON | text, vision_config=vision)
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config, **PLAIN)


@pytest.mark.parametrize(("model_type", "text"), [("qwen3_5_moe", QWEN3_5), ("qwen3_vl_moe", QWEN3_MOE)])
def test_a_multimodal_folder_gives_its_language_model_and_a_note(model_type, text, tmp_path):
    theirs = multimodal_peer(model_type, text | {"initializer_range": 0.2})
    theirs.save_pretrained(tmp_path)
    assert "vision tower" in FolderWeights(tmp_path).notes[0]
    assert_same_logits(tmp_path, theirs)
    stored = load_file(tmp_path / "model.safetensors")
    turned = {name: value.mT.contiguous() for name, value in stored.items() if name.endswith("_proj")}
    save_file(stored | turned, tmp_path / "model.safetensors")  # Qwen3-VL's experts are found either way round.
    assert_same_logits(tmp_path, theirs)
