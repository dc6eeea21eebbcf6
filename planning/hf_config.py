"""Translate between an Architecture and the config.json of a Hugging Face folder.

Every field is accounted for: translated, checked to hold the one value that we implement, or known to leave the
mathematics alone. Any other is refused. What is particular to a family is in its file in `planning/families/`.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moescope.planning.architecture import Architecture
from moescope.planning.counts import model_shapes
from moescope.planning.errors import InputError
from moescope.planning.families import FAMILIES
from moescope.planning.hf_fields import FieldTable, HfFields

MAX_JSON_BYTES = 64 << 20  # The index of a model with 100,000 tensors takes 9 MiB.

_COMMON: FieldTable = {
    "vocab_size": ("vocab_size", int),
    "hidden_size": ("hidden_size", int),
    "num_layers": ("num_hidden_layers", int),
    "num_heads": ("num_attention_heads", int),
    "num_kv_heads": ("num_key_value_heads", int),
    "attention_bias": ("attention_bias", False),
    "norm_eps": ("rms_norm_eps", 1e-6),
    "init_std": ("initializer_range", 0.02),
    "tie_embeddings": ("tie_word_embeddings", False),
    "max_positions": ("max_position_embeddings", 32768),
}
_YARN: FieldTable = {
    "yarn_factor": ("factor", float),
    "yarn_original_length": ("original_max_position_embeddings", int),
    "yarn_beta_fast": ("beta_fast", 32.0),
    "yarn_beta_slow": ("beta_slow", 1.0),
    "yarn_truncate": ("truncate", True),
    "yarn_mscale": ("mscale", 0.0),
    "yarn_mscale_all_dim": ("mscale_all_dim", 0.0),
}
_ONLY_VALUE = {"hidden_act": "silu", "attention_dropout": 0.0}

_EXPERT_ORDER = "moescope_expert_order"
TOKEN_FIELDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_MULTI_TOKEN_FIELDS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
_INERT = (
    *TOKEN_FIELDS,
    *("architectures", "auto_map", "transformers_version", "dtype", "torch_dtype", "_name_or_path", "name_or_path"),
    *("use_cache", "return_dict", "output_attentions", "output_hidden_states", "output_router_logits"),
    *("pretraining_tp", "ep_size", "_attn_implementation_autoset", "chunk_size_feed_forward"),  # How work is split.
    *("router_aux_loss_coef", "aux_loss_alpha", "seq_aux"),  # The run's own config sets the balance loss.
    # Older transformers writes its defaults for generation and for classifiers into every config.
    *("max_length", "num_beams", "num_beam_groups", "num_return_sequences", "do_sample", "temperature", "top_k"),
    *("top_p", "typical_p", "length_penalty", "repetition_penalty", "id2label", "label2id", "tokenizer_class"),
    *("unsloth_fixed", "unsloth_version", "mtp_use_dedicated_embeddings", _EXPERT_ORDER),
)
# These hold a language model in text_config. All else that they say concerns images and video.
_MULTIMODAL = {
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "kimi_k25": "kimi_k2",
}
# The quantisations that can hold FP8 or MXFP4 weights. The tensors' own types say whether they do.
_READABLE = ("fp8", "fbgemm_fp8", "mxfp4", "compressed-tensors", "modelopt")


@dataclass(frozen=True, slots=True)
class HfModel:
    """What a config.json describes."""

    path: Path
    architecture: Architecture
    fields: dict[str, Any]  # Those of the language model.
    has_vision: bool

    @property
    def multi_token_layers(self) -> int:
        return max(self.fields.get(name) or 0 for name in _MULTI_TOKEN_FIELDS)

    @property
    def notes(self) -> tuple[str, ...]:
        notes = []
        if self.has_vision:
            notes.append(f"The vision tower in {self.path} is left out: this is the language model alone.")
        if self.multi_token_layers:
            notes.append(f"The multi-token prediction head in {self.path} is left out.")
        return tuple(notes)

    @property
    def expert_order(self) -> Any:
        """How `placement --for huggingface` renumbered the experts. An export keeps the field."""
        return self.fields.get(_EXPERT_ORDER, {})

    @property
    def quantization(self) -> dict[str, Any]:
        """How the weights are stored, which does not change the model that they describe."""
        return self.fields.get("quantization_config") or {}

    def require_readable(self) -> None:
        if (method := self.quantization.get("quant_method", "fp8")) not in _READABLE:
            raise InputError(
                f"{self.path}: weights with quantization_config.quant_method = {json.dumps(method)} cannot be read, "
                "only FP8 and MXFP4 ones. Use the model's bf16 or FP8 folder."
            )


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it is over {MAX_JSON_BYTES >> 20} MiB")
        if not isinstance(stored := json.loads(path.read_bytes()), dict):
            raise ValueError("it holds another kind of value")
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a readable JSON object: {error}. Download it again.") from error
    return stored


def read_model(source: str | Path) -> HfModel:
    """`source` is a Hugging Face folder or its config.json."""
    path = Path(source) if Path(source).is_file() else Path(source) / "config.json"
    if not path.is_file():
        raise InputError(f"{source} has no config.json. Name a Hugging Face model folder (`hf download` fetches one).")
    return parse_model(read_json(path), path)


def parse_model(config: dict[str, Any], path: Path = Path("config.json")) -> HfModel:
    try:
        return HfModel(path, from_hf(config), _language_model(config), bool(config.get("vision_config")))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def read_architecture(folder: str | Path) -> Architecture:
    return read_model(folder).architecture


def _language_model(config: dict[str, Any]) -> dict[str, Any]:
    outer = HfFields(config)
    text_type = _MULTIMODAL.get(outer.take("model_type", str))
    if text_type is None or "text_config" not in config:
        return {name: value for name, value in config.items() if name != "vision_config"}
    text = outer.take("text_config", dict) | {"model_type": text_type}
    if "tie_word_embeddings" in config:  # The head belongs to the outer model.
        text["tie_word_embeddings"] = config["tie_word_embeddings"]
    inherited = (*TOKEN_FIELDS, "quantization_config", _EXPERT_ORDER)
    return text | {name: config[name] for name in inherited if name in config and text.get(name) is None}


def from_hf(config: dict[str, Any]) -> Architecture:
    fields = HfFields(_language_model(config))
    family = _family(fields.unread["model_type"])
    keys = fields.take_all(_COMMON | family.HF_FIELDS)
    if not 0 < keys["num_layers"] <= 10_000 or keys["num_heads"] < 1:
        raise InputError("num_hidden_layers must be from 1 to 10000, and num_attention_heads at least 1.")
    rope = _rope_fields(fields, family)
    keys |= _read_rope(fields, rope, family)
    keys |= family.read_hf(fields, rope, keys)
    for name, value in _ONLY_VALUE.items():
        fields.only(name, value)
    fields.take("quantization_config", {})
    for name in _MULTI_TOKEN_FIELDS:
        fields.take(name, 0)
    fields.drop("model_type", *_INERT)
    for part in (rope, fields):
        part.only("partial_rotary_factor", 1.0)
        part.finish()
    return family(**keys)


def _family(model_type: str) -> type[Architecture]:
    for family in FAMILIES:
        if model_type in family.HF_TYPES:
            return family
    known = {*_MULTIMODAL, *(name for family in FAMILIES for name in family.HF_TYPES if not name.endswith("_text"))}
    raise InputError(
        f'model_type = "{model_type}" is not implemented, only {", ".join(sorted(known))}. '
        "The add-model skill says how to add a family."
    )


def _rope_fields(fields: HfFields, family: type[Architecture]) -> HfFields:
    """transformers 5 keeps all of RoPE in rope_parameters; before, it was rope_theta and rope_scaling."""
    name = "rope_scaling" if fields.unread.get("rope_scaling") else "rope_parameters"
    scaling = {key: value for key, value in family.HF_ROPE.items() if key != "rope_theta"}
    rope = HfFields(fields.take(name, scaling), name)
    fields.only("rope_parameters", rope.unread, f" It must agree with {name}.")
    return rope


def _read_rope(fields: HfFields, rope: HfFields, family: type[Architecture]) -> dict[str, Any]:
    keys = {"rope_theta": rope.take("rope_theta", fields.take("rope_theta", family.HF_ROPE.get("rope_theta", 1e4)))}
    rope.drop("mrope_section", "mrope_interleaved")  # Text has one position on all three of their axes.
    match kind := rope.take("rope_type", rope.take("type", "default")):
        case "yarn":
            return keys | rope.take_all(_YARN)
        case "default":
            return keys
    raise InputError(f'{rope.prefix}rope_type = "{kind}" is not implemented, only "default" and "yarn".')


def to_hf(model: Architecture) -> dict[str, Any]:
    for key, value, plain in (("attention", model.attention, "softmax"), ("router", model.router, "topk")):
        if value != plain:
            raise InputError(
                f"transformers has no model with model.{key} = {value}, so an export would give other logits. "
                "Score the run itself with `moescope evaluate`."
            )
    config: dict[str, Any] = {"model_type": model.HF_TYPES[0], "architectures": [model.HF_CLASS], **_ONLY_VALUE}
    config |= {name: getattr(model, key) for key, (name, _) in (_COMMON | model.HF_FIELDS).items()}
    config |= {"num_key_value_heads": model.kv_heads, "rope_theta": model.rope_theta}
    config |= dict.fromkeys(TOKEN_FIELDS)  # Left out, they would be those of the family's released tokenizer.
    config["rope_scaling"] = {"rope_type": "default"}
    if model.yarn_factor > 1:
        yarn = {name: getattr(model, key) for key, (name, _) in _YARN.items()}
        stated = {name: value for name, value in yarn.items() if value or name == "truncate"}
        config["rope_scaling"] = {"rope_type": "yarn"} | stated
    return config | model.write_hf()


def exported_config(base: HfModel, model: Architecture) -> dict[str, Any]:
    """The base's own config.json, changed only where it would misdescribe the exported weights."""
    written = {name: value for name, value in to_hf(model).items() if name not in TOKEN_FIELDS}
    config = {name: value for name, value in base.fields.items() if name != "quantization_config"}
    if model != base.architecture:
        config = {name: config[name] for name in _INERT if name in config} | written
    config |= {name: 0 for name in _MULTI_TOKEN_FIELDS if name in config}
    return config | {name: written[name] for name in ("model_type", "architectures")}


def check_fits(folder: str | Path, model: Architecture) -> None:
    """Refuse a folder whose weights cannot be read, and settings under which its tensors are not the model's.

    A model with fewer layers takes the folder's first ones.
    """
    base = read_model(folder)
    base.require_readable()
    stored = model_shapes(base.architecture)
    for layer in range(model.num_layers, base.architecture.num_layers):
        stored = {name: shape for name, shape in stored.items() if not name.startswith(f"layers.{layer}.")}
    if differing := stored.items() ^ model_shapes(model).items():
        raise InputError(
            f"--init {folder} does not fit the model after --set: they differ in {min(differing)[0]}. "
            "Leave out the --set model.* options that change or add tensors, or train without --init."
        )
