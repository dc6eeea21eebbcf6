import contextlib
from dataclasses import replace

import pytest
from transformers import AutoConfig

from moescope.planning.config import load_config, presets
from moescope.planning.errors import InputError
from moescope.planning.hf_config import exported_config, from_hf, parse_model, to_hf

# The fields of the released models' config.json, in the older layout that they were published in.
RELEASED = {
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "attention_bias": False,
        "attention_dropout": 0.0, "bos_token_id": 151643, "decoder_sparse_step": 1, "eos_token_id": 151645,
        "head_dim": 128, "hidden_act": "silu", "hidden_size": 2048, "initializer_range": 0.02,
        "intermediate_size": 6144, "max_position_embeddings": 40960, "max_window_layers": 48, "mlp_only_layers": [],
        "moe_intermediate_size": 768, "norm_topk_prob": True, "num_attention_heads": 32, "num_experts": 128,
        "num_experts_per_tok": 8, "num_hidden_layers": 48, "num_key_value_heads": 4, "output_router_logits": False,
        "rms_norm_eps": 1e-06, "rope_scaling": None, "rope_theta": 1000000.0, "router_aux_loss_coef": 0.001,
        "sliding_window": None, "tie_word_embeddings": False, "torch_dtype": "bfloat16", "use_cache": True,
        "use_sliding_window": False, "vocab_size": 151936,
    },
    "deepseek-v2-lite": {
        "model_type": "deepseek_v2", "attention_bias": False, "attention_dropout": 0.0, "auto_map": {},
        "aux_loss_alpha": 0.001, "first_k_dense_replace": 1, "hidden_act": "silu", "hidden_size": 2048,
        "initializer_range": 0.02, "intermediate_size": 10944, "kv_lora_rank": 512, "max_position_embeddings": 163840,
        "moe_intermediate_size": 1408, "moe_layer_freq": 1, "n_group": 1, "n_routed_experts": 64,
        "n_shared_experts": 2, "norm_topk_prob": False, "num_attention_heads": 16, "num_experts_per_tok": 6,
        "num_hidden_layers": 27, "num_key_value_heads": 16, "pretraining_tp": 1, "q_lora_rank": None,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "rms_norm_eps": 1e-06, "rope_theta": 10000,
        "rope_scaling": {
            "beta_fast": 32, "beta_slow": 1, "factor": 40, "mscale": 0.707, "mscale_all_dim": 0.707,
            "original_max_position_embeddings": 4096, "type": "yarn",
        },
        "routed_scaling_factor": 1.0, "scoring_func": "softmax", "seq_aux": True, "tie_word_embeddings": False,
        "topk_group": 1, "topk_method": "greedy", "v_head_dim": 128, "vocab_size": 102400,
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss", "attention_bias": True, "attention_dropout": 0.0, "experts_per_token": 4,
        "head_dim": 64, "hidden_act": "silu", "hidden_size": 2880, "initial_context_length": 4096,
        "initializer_range": 0.02, "intermediate_size": 2880,
        "layer_types": ["sliding_attention", "full_attention"] * 12, "max_position_embeddings": 131072,
        "num_attention_heads": 64, "num_experts_per_tok": 4, "num_hidden_layers": 24, "num_key_value_heads": 8,
        "num_local_experts": 32, "quantization_config": {"quant_method": "mxfp4"}, "rms_norm_eps": 1e-05,
        "rope_scaling": {
            "beta_fast": 32.0, "beta_slow": 1.0, "factor": 32.0, "original_max_position_embeddings": 4096,
            "rope_type": "yarn", "truncate": False,
        },
        "rope_theta": 150000, "router_aux_loss_coef": 0.9, "sliding_window": 128, "swiglu_limit": 7.0,
        "tie_word_embeddings": False, "vocab_size": 201088,
    },
}  # fmt: skip


@pytest.mark.parametrize("preset", RELEASED)
def test_a_big_preset_is_the_released_model(preset):
    assert to_hf(from_hf(RELEASED[preset])) | {"intermediate_size": 0} == to_hf(load_config(preset).model) | {
        "intermediate_size": 0
    }


@pytest.mark.parametrize("preset", presets())
def test_a_config_survives_the_way_out_and_back(preset):
    written = to_hf(load_config(preset).model)
    assert to_hf(from_hf(written)) == written


@pytest.mark.parametrize("preset", [name for name in presets() if name.startswith("tiny-")])
def test_an_export_has_its_bases_special_tokens_and_never_transformers_defaults(preset):
    model = load_config(preset).model
    loaded = AutoConfig.for_model(**to_hf(model))
    assert (loaded.bos_token_id, loaded.eos_token_id, loaded.pad_token_id) == (None, None, None)
    base = parse_model(to_hf(model) | {"pad_token_id": 7})
    assert exported_config(base, replace(model, norm_eps=1e-3))["pad_token_id"] == 7


@pytest.mark.parametrize(
    ("preset", "change", "message"),
    [
        ("qwen3-30b-a3b", {"model_type": "glm4_moe"}, 'model_type = "glm4_moe" is not implemented'),
        ("qwen3-30b-a3b", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3-30b-a3b", {"hidden_act": "gelu"}, "hidden_act"),
        ("qwen3-30b-a3b", {"attention_dropout": 0.1}, "attention_dropout"),
        ("qwen3-30b-a3b", {"rope_scaling": {"rope_type": "llama3"}}, "llama3"),
        ("qwen3-30b-a3b", {"qkv_bias": True}, "qkv_bias = true is not implemented"),
        ("qwen3-30b-a3b", {"use_qk_norm": False}, "use_qk_norm = false is not implemented"),
        ("qwen3-30b-a3b", {"shared_expert_intermediate_size": 512}, "not implemented: shared_expert_intermediate_size"),
        ("qwen3-30b-a3b", {"logit_softcap": 30}, "not implemented: logit_softcap"),
        ("qwen3-30b-a3b", {"hidden_size": "2048"}, "hidden_size"),
        ("qwen3-30b-a3b", {"num_experts": 10**9}, "num_experts = 1000000000 is past the limit"),
        ("deepseek-v2-lite", {"norm_topk_prob": True}, "norm_topk_prob = true is not implemented"),
        ("deepseek-v2-lite", {"scoring_func": "sigmoid"}, "scoring_func"),
        ("deepseek-v2-lite", {"topk_method": "noaux_tc"}, "topk_method"),
        ("gpt-oss-20b", {"experts_per_token": 2}, "experts_per_token"),
    ],
)
def test_a_field_that_is_not_implemented_is_refused_by_name(preset, change, message):
    with pytest.raises(InputError, match=message):
        from_hf(RELEASED[preset] | change)


@pytest.mark.parametrize("preset", RELEASED)
def test_any_value_in_any_field_is_read_or_refused(preset):
    released, read = RELEASED[preset], 0
    for value in (None, -1, 0, True, 0.5, float("nan"), 10**400, "x", [], [[]], {}, {"factor": []}):
        changes = [{name: value} for name in released]
        changes += [
            {"rope_scaling": released["rope_scaling"] | {name: value}} for name in released["rope_scaling"] or ()
        ]
        for change in changes:
            with contextlib.suppress(InputError):
                read += from_hf(released | change).num_layers > 0
    assert read > len(released)


@pytest.mark.parametrize(
    ("preset", "setting", "message"),
    [
        ("tiny-qwen3", "sliding_window=8", "sliding_window = 8 would change nothing"),
        ("tiny-qwen3", "moba_top_k=2", "moba_top_k = 2 would change nothing"),
        ("tiny-dense", "router=dynmoe", "router = dynmoe would change nothing"),
        ("tiny-gpt-oss", "norm_topk_prob=true", "norm_topk_prob = true would change nothing"),
        ("tiny-qwen3", "top_k=9", "top_k = 9 must be at most the 8 experts"),
        ("tiny-qwen3", "num_kv_heads=3", "num_kv_heads = 3 must divide"),
        ("tiny-qwen3", "head_dim=15", "head_dim = 15 must be even"),
        ("tiny-qwen3", "dense_layers=[8]", "names a layer that the model lacks"),
        ("tiny-qwen3", "hidden_size=0", "hidden_size = 0 must be above 0"),
    ],
)
def test_a_model_setting_that_is_impossible_or_idle_is_refused_by_name(preset, setting, message):
    with pytest.raises(InputError, match=message):
        load_config(preset, [f"model.{setting}"])
