"""transformers' models at odd shapes, the independent reference of our families."""

import torch
import transformers

COMMON = {"vocab_size": 101, "hidden_size": 42, "num_hidden_layers": 3, "num_attention_heads": 6}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 5.0, "original_max_position_embeddings": 64}
QWEN3 = {"num_key_value_heads": 2, "head_dim": 10, "intermediate_size": 29}
QWEN3_MOE = QWEN3 | {"moe_intermediate_size": 13, "num_experts": 7, "num_experts_per_tok": 3}
DEEPSEEK = {
    "num_key_value_heads": 6,
    "qk_nope_head_dim": 14,
    "qk_rope_head_dim": 6,
    "v_head_dim": 9,
    "kv_lora_rank": 10,
    "intermediate_size": 29,
    "moe_intermediate_size": 13,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "max_position_embeddings": 320,
}
GPT_OSS = {
    "num_key_value_heads": 3,
    "head_dim": 10,
    "intermediate_size": 13,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "sliding_window": 5,
    "swiglu_limit": 1.5,
    "max_position_embeddings": 320,
    "rope_parameters": YARN | {"truncate": False},
}
QWEN3_5 = {
    "num_key_value_heads": 2,
    "head_dim": 14,
    # At 1e-6 the norm of a head's near-zero output is so steep that transformers' own two forms differ by 1e-4.
    "rms_norm_eps": 1e-3,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.45},
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 7,
    "linear_value_head_dim": 5,
    "linear_conv_kernel_dim": 3,
    "moe_intermediate_size": 13,
    "shared_expert_intermediate_size": 19,
    "num_experts": 7,
    "num_experts_per_tok": 3,
}
MIXTRAL = {"num_key_value_heads": 2, "intermediate_size": 13, "num_local_experts": 5, "num_experts_per_tok": 2}
GRANITE = MIXTRAL | {
    "hidden_size": 48,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.7,
}
CASES = {
    "qwen3-moe": ("qwen3_moe", QWEN3_MOE | {"norm_topk_prob": True}),
    "qwen3-moe-raw-weights": ("qwen3_moe", QWEN3_MOE | {"mlp_only_layers": [1], "attention_bias": True}),
    "dense": ("qwen3", QWEN3 | {"rope_parameters": YARN, "max_position_embeddings": 320}),
    "deepseek-v2-lite": (
        "deepseek_v2",
        DEEPSEEK | {"q_lora_rank": None, "rope_parameters": YARN | {"mscale": 0.9, "mscale_all_dim": 0.707}},
    ),
    "deepseek-v2-groups": (
        "deepseek_v2",
        DEEPSEEK
        | {"q_lora_rank": 17, "routed_scaling_factor": 2.5, "attention_bias": True, "rms_norm_eps": 1e-2}
        | {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2},
    ),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "deepseek-v3": (
        "deepseek_v3",
        DEEPSEEK
        | {"q_lora_rank": 17, "n_group": 4, "topk_group": 2}
        | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "deepseek-v3-one-group": (
        "deepseek_v3",
        DEEPSEEK
        | {"hidden_size": 44, "q_lora_rank": None, "n_group": 1, "topk_group": 1, "norm_topk_prob": False}
        | {"rope_interleave": False, "rope_parameters": YARN | {"beta_fast": 1.0}},
    ),
    "qwen3.5-moe": ("qwen3_5_moe_text", QWEN3_5),
    "mixtral": ("mixtral", MIXTRAL | {"head_dim": 10}),
    "mixtral-window": ("mixtral", MIXTRAL | {"hidden_size": 48, "sliding_window": 6}),
    "granite": ("granitemoe", GRANITE | {"tie_word_embeddings": True}),
    "granite-square-experts": ("granitemoe", GRANITE | {"intermediate_size": 24, "attention_bias": True}),
    "dense-tied": ("qwen3", QWEN3 | {"tie_word_embeddings": True}),
}
PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager"}


def peer(case, **changes):
    """A model in which no parameter is left at zero or one, so that each of them shows in the logits."""
    model_type, fields = CASES[case]
    config = transformers.AutoConfig.for_model(model_type, **COMMON | fields | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, **PLAIN)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        is_gain = "norm" in name and bool(parameter.any())  # Qwen3.5 adds 1 to most of its norms' weights.
        parameter.data.normal_(float(is_gain), 0.2, generator=generator)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.2, generator=generator)
    return model


def load_peer(folder):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **PLAIN
    )
    assert not any(info.values()), info
    return model


def some_tokens(vocab_size=101, shape=(3, 23)):
    return torch.randint(vocab_size, shape, generator=torch.Generator().manual_seed(1))


def distance(ours, reference):
    return ((ours - reference).norm() / reference.norm()).item()
