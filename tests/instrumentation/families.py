"""A tiny random model of every MoE family in the installed transformers."""

import importlib
import inspect
import re
from pathlib import Path

import torch
import transformers

MODELS = Path(transformers.__file__).parent / "models"
_MOE_CLASS = re.compile(r"^class \w+(?:Experts|CDMoE)\(nn\.", re.MULTILINE)
FAMILIES = sorted({file.parent.name for file in MODELS.glob("*/modeling_*.py") if _MOE_CLASS.search(file.read_text())})
EXPERTS = 16

# Each size, under all its names. A config takes those that it has.
SIZES = {
    "vocab_size vocab_size_per_layer_input unpadded_vocab_size": 64,
    "hidden_size d_model": 32,
    "intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": 16,
    "intermediate_size_mlp dense_intermediate_size ffn_hidden_size expert_ffn_hidden_size d_ff": 16,
    "moe_shared_expert_intermediate_size encoder_ffn_dim decoder_ffn_dim hidden_size_per_layer_input": 16,
    "num_hidden_layers num_layers n_layers encoder_layers decoder_layers num_decoder_layers": 4,
    "num_attention_heads num_key_value_heads n_heads num_heads encoder_attention_heads decoder_attention_heads": 2,
    "head_dim v_head_dim global_head_dim kv_channels kv_lora_rank q_lora_rank index_head_dim": 16,
    "qk_rope_head_dim qk_nope_head_dim": 8,
    "num_experts num_local_experts n_routed_experts moe_num_experts": EXPERTS,
    "num_experts_per_tok top_k_experts moe_topk moe_k moe_top_k num_experts_per_token": 2,
    "n_group topk_group first_k_dense_replace pad_token_id bos_token_id eos_token_id": 1,
    "linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads mamba_n_heads mamba_num_heads": 4,
    "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_state ssm_state_size mamba_head_dim": 8,
    "mamba_chunk_size chunk_size": 8,
    "n_groups mamba_n_groups": 1,
    "max_position_embeddings": 64,
    "enable_moe_block is_moe": True,
    "use_cache": False,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
SPECIAL = {
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32, "moe_num_experts": EXPERTS, "moe_top_k": 2},
    },
    "deepseek_ocr2": {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]},
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {"layer_types": ["full_attention"] * 4, "shared_experts_intermediate_size": 16},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [16, 16], "rope_parameters": _ROPE | {"mrope_section": [3, 3, 2]}},
    "glm4v_moe": {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}},
    "glm5_next": {"qk_rope_head_dim": 0, "head_dim": 0},
    "hy_v4_vl": {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]}},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8, "zero_expert_num": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "muse_spark": {"moe_hidden_size": 16},
    "qwen4_exp": {"layer_types": ["linear_attention"] * 4},
    "step3p7": {"sliding_window": 8},
    "zaya": {"num_experts_per_tok": 1},
}


def build(family):
    """The family's text model, with its head if it has one."""
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    candidates = [
        kind
        for name, kind in vars(module).items()
        if inspect.isclass(kind) and kind.__module__ == module.__name__ and "PreTrained" not in name
    ]
    endings = ("ForCausalLM", "TextModel", "LanguageModel", "Model")
    kind = next(kind for ending in endings for kind in candidates if kind.__name__.endswith(ending))
    config_class = kind.config_class
    if "Text" in kind.__name__:
        config_class = config_class.sub_configs.get("text_config", config_class)
    known = {*inspect.signature(config_class).parameters, *getattr(config_class, "__dataclass_fields__", ())}
    sizes = {name: size for names, size in SIZES.items() for name in names.split() if name in known}
    torch.manual_seed(0)
    model = kind(config_class(**(sizes | SPECIAL.get(family, {}))))
    return model.train()
