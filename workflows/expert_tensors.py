"""Which of a model's stored tensors depend on how its experts are numbered, and how each changes with a new order.

Names decide, and shapes only check them: a head's width often equals the number of experts. They are the names under
which transformers' families are released or saved. A tensor that none of them explains, and that could depend on the
numbering, is refused.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from math import prod

from moescope.planning.errors import InputError
from moescope.workflows.model_folder import ModelFolder, StoredTensor

# These stacks of layers have experts and routers of their own, which are never recorded and stay as they are.
_OTHER_TOWER = re.compile(r"vis(ion|ual)|audio|talker|code2wav|projector|resampler")
_IN_LAYER = re.compile(r"(?P<stack>(?:.*?\.)??)(?P<number>\d+)\.(?P<rest>.+)")
_BLOCK = re.compile(r"(?:(?:mlp|block_sparse_moe|feed_forward|ffn|mixer|moe|text_moe|vision_moe|mtp_block)\.)*")

# The patterns below match a whole name, after its layer and its block.
_PARTS = r"(?:[._](?:weight|bias|blocks|packed|input|activation|global|outer|scales?|inv|2|amax|denominator))*"
_PROJECTION = r"(?:(?:gate|up|gate_up|gate_and_up|down)_projs?|(?:in|out)put_linear|fc[12]|w[123]|w13)"
_ONE_EXPERT = re.compile(r"experts\.(\d+)\.(.+)")
_STACKED_EXPERTS = re.compile(
    rf"experts\.{_PROJECTION}{_PARTS}|(?:in|out)put_linear{_PARTS}|(?:up|down)_embed\.weight|expert_output_norm\.scale"
)
_STACKED_IF_3D = re.compile(rf"{_PROJECTION}{_PARTS}")  # A dense MLP beside the experts has the same names.
_CONCATENATED_EXPERTS = re.compile(r"experts\.mlp\.(?:w1|v1|w2)")  # DBRX
_ROUTER_ROWS = re.compile(
    r"(?:gate|router)(?:\.(?:layer|linear|wg|gate|classifier|proj|router_mlp\.out_proj))?[._]"
    r"(?:weight|bias|weight_scale|weight_scale_inv)"
)
_ROUTER_COLUMNS = re.compile(r"gate_kernel")
_ERNIE_VL_ROUTERS = re.compile(r"gate\.weight(?:_1)?")
_VALUE_PER_EXPERT = re.compile(
    r"(?:(?:gate|router|experts)\.)?(?:moe_statics\.)?"
    r"(?:e_score_correction_bias|expert_bias|balancing_biases|per_expert_scale|tokens_per_expert|router_bias)"
)
_SHARED_BY_EXPERTS = re.compile(
    rf"(?:shared?_(?:experts?|mlp)(?:_gate|_output_norm)?\.(?:\w+\.)?\w+|(?:shared_)?{_PROJECTION}{_PARTS}|bias"
    rf"|(?:experts\.)?(?:pre|post)_expert_(?:norm|proj){_PARTS}|fc[12]_latent_proj{_PARTS}|router\.scale"
    r"|post_mlp_layernorm\.weight"
    rf"|gate\.(?:global_scale|router_states_scale|(?:down_proj|router_mlp\.(?:fc[12]|norm)){_PARTS}))"
)
# Outside the MoE block, a module that is none of these is unknown.
_OTHER_MODULE = re.compile(
    r"attn|attention|norm|embed|head[._]|mamba|conv|mlps\.|residual|per_layer|^hc_|_hc\.|hyper_connection|ple\.|eh_proj"
    r"|controllers|self_conditioning|message|_input\.query|_queries|input_hidden_states|rotary|^(?:model\.)?(?:output|score)\.|wte\."
)
_ABOUT_EXPERTS = re.compile(r"expert|rout|moe")
# Routers that have rows for more than the routed experts, and the setting that counts those.
_EXTRA_ROWS = {"longcat_flash": "zero_expert_num", "inkling": "n_shared_experts", "inkling_text": "n_shared_experts"}


@dataclass(frozen=True, slots=True)
class CopyOf:
    """The tensor takes the bytes of another."""

    tensor: StoredTensor


@dataclass(frozen=True, slots=True)
class Reordered:
    """The tensor is cut into `len(take)` equal slices along an axis, and slice i becomes what was slice `take[i]`."""

    axis: int
    take: list[int]


@dataclass(frozen=True, slots=True)
class Relabelled:
    """The tensor holds expert ids."""

    new_ids: list[int]


Change = CopyOf | Reordered | Relabelled


class ExpertTensors:
    def __init__(self, model: ModelFolder) -> None:
        self._model = model
        self._layers: dict[int, list[tuple[StoredTensor, str]]] = defaultdict(list)  # With each name inside its layer.
        self._outside_layers: list[StoredTensor] = []
        for tensor in model.tensors.values():
            found = _IN_LAYER.fullmatch(tensor.name)
            if _OTHER_TOWER.search(found["stack"] if found else tensor.name):
                continue
            if found:  # Multi-token layers count on from the last layer, whichever way they are stored.
                layer = int(found["number"]) + (model.num_layers if "mtp" in found["stack"] else 0)
                self._layers[layer].append((tensor, found["rest"]))
            else:
                self._outside_layers.append(tensor)

    @property
    def moe_layers(self) -> list[int]:
        return sorted(
            layer
            for layer, tensors in self._layers.items()
            if any(_holds_experts(tensor, _inside_block(rest)) for tensor, rest in tensors)
        )

    def changes(self, takes: dict[int, list[int]]) -> dict[str, Change]:
        """What happens to each tensor that changes, when expert i of a layer becomes what was its `take[i]`."""
        for tensor in self._outside_layers:
            self._require_unrelated(tensor, tensor.name)
        changes: dict[str, Change] = {}
        for layer, take in takes.items():
            has_router = False
            for tensor, rest in self._layers[layer]:
                name = _inside_block(rest)
                if change := self._expert_change(tensor, name, take):
                    changes[tensor.name] = change
                elif change := self._router_change(tensor, name, take):
                    changes[tensor.name] = change
                    has_router = has_router or len(tensor.shape) == 2
                elif not _SHARED_BY_EXPERTS.fullmatch(name):
                    self._require_unrelated(tensor, rest)
            if not has_router:
                raise InputError(
                    f"{self._model.path}: layer {layer} has experts, but no tensor that is known as a router, so it "
                    "cannot be renumbered. Save the model again with transformers' save_pretrained."
                )
        return changes

    def _expert_change(self, tensor: StoredTensor, name: str, take: list[int]) -> Change | None:
        if not _holds_experts(tensor, name):
            return None
        experts = len(take)
        if found := _ONE_EXPERT.fullmatch(name):
            # ERNIE-VL numbers its vision experts on from the text's. They get the same order, as their router does.
            expert_set, expert = divmod(int(found[1]), experts)
            if expert_set > (1 if self._is_ernie_vl else 0):
                raise self._refusal(tensor, f"config.json states only {experts} experts")
            other_name = f"{tensor.name.removesuffix(name)}experts.{expert_set * experts + take[expert]}.{found[2]}"
            other = self._model.tensors.get(other_name)
            if other is None or (other.dtype, other.shape) != (tensor.dtype, tensor.shape):
                raise self._refusal(tensor, f"{other_name} is missing, or has another type or shape")
            return CopyOf(other)
        if prod(tensor.shape) == 1:  # One scale for all experts.
            return CopyOf(tensor)
        is_concatenated = _CONCATENATED_EXPERTS.fullmatch(name) and tensor.shape[0] % experts == 0
        return Reordered(0, take) if is_concatenated else self._reordered(tensor, 0, take)

    def _router_change(self, tensor: StoredTensor, name: str, take: list[int]) -> Change | None:
        last_axis = len(tensor.shape) - 1
        if name == "gate.tid2eid":  # DeepSeek-V4's first layers look each token's experts up.
            if tensor.dtype not in ("I16", "I32", "I64"):
                raise self._refusal(tensor, f"its ids are of type {tensor.dtype}")
            return Relabelled(sorted(range(len(take)), key=take.__getitem__))
        if name == "router_gate.weight" and self._model.model_type == "doge":
            side = self._model.expert_groups
            keys = [expert // side for expert in take[::side]]
            return self._reordered(tensor, 0, keys + [side + key for key in keys])
        is_transposed = self._is_ernie_vl and "_moe." not in tensor.name and _ERNIE_VL_ROUTERS.fullmatch(name)
        if is_transposed or _ROUTER_COLUMNS.fullmatch(name):
            return self._reordered(tensor, last_axis, take)
        if _VALUE_PER_EXPERT.fullmatch(name):
            return self._reordered(tensor, last_axis, take, self._extra_rows)
        if _ROUTER_ROWS.fullmatch(name):
            if "scale" in name and tensor.shape[:1] in ((), (1,)):  # All rows share their scales.
                return CopyOf(tensor)
            return self._reordered(tensor, 0, take, self._extra_rows)
        return None

    def _reordered(self, tensor: StoredTensor, axis: int, take: list[int], extra_rows: int = 0) -> Reordered:
        length = tensor.shape[axis] if tensor.shape else 0
        if length not in (len(take), len(take) + extra_rows) or tensor.size % prod(tensor.shape[: axis + 1]):
            raise self._refusal(tensor, f"its axis {axis} does not hold {len(take)} experts")
        return Reordered(axis, [*take, *range(len(take), length)])

    def _require_unrelated(self, tensor: StoredTensor, name: str) -> None:
        """Refuse a tensor of unknown name, unless its place or its shape shows that the order does not bear on it."""
        experts = self._model.num_experts
        is_routed_attention = name.startswith("self_attention.experts.")  # JetMoE's, with a router of its own.
        in_block = _inside_block(name) != name
        if is_routed_attention or prod(tensor.shape) == 1:
            return
        if in_block or _ABOUT_EXPERTS.search(name):
            is_part = _inside_block(name).startswith(("experts.", "gate.", "router."))
            is_suspect = is_part or any(size % experts in (0, self._extra_rows) for size in tensor.shape if size > 1)
        else:
            is_suspect = experts in tensor.shape and not _OTHER_MODULE.search(name)
        if is_suspect:
            raise self._refusal(tensor, "its name is unknown, and it may hold something for each expert")

    @property
    def _is_ernie_vl(self) -> bool:
        return self._model.model_type.startswith(("ernie4_5_vl_moe", "ernie4_5_moe_vl"))

    @property
    def _extra_rows(self) -> int:
        """A router's rows past those of the routed experts: for shared or zero-computation experts, or for a skip."""
        if self._model.model_type == "zaya":
            return 1
        setting = _EXTRA_ROWS.get(self._model.model_type)
        return self._model.size(setting) if setting else 0

    def _refusal(self, tensor: StoredTensor, cause: str) -> InputError:
        return InputError(
            f"{tensor.file}: cannot renumber {tensor.name}, of shape {list(tensor.shape)}: {cause}. Nothing was "
            "written. Remove it if the model does not use it, or save the model again with save_pretrained."
        )


def _inside_block(name: str) -> str:
    return _BLOCK.sub("", name, count=1)


def _holds_experts(tensor: StoredTensor, name: str) -> bool:
    if _STACKED_IF_3D.fullmatch(name) and (len(tensor.shape) == 3 or ".moe." in tensor.name):
        return True
    if name == "experts.post_expert_norm.weight":  # Some families have one norm for all experts.
        return len(tensor.shape) == 2
    return any(pattern.fullmatch(name) for pattern in (_ONE_EXPERT, _STACKED_EXPERTS, _CONCATENATED_EXPERTS))
