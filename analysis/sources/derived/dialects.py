"""What the names of ranges and operators say about step, microbatch, layer, stage and phase, for each framework.

Megatron-Core builds its names from the module and function that open them, so its rules match on the last parts.
A router counts as attention, which is all of a layer before its dispatch.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from moescope.instrumentation.labels import LAYER_STAGES, parse

MOE_BLOCK = "moe_block"  # A whole MoE block. Its exchanges become `dispatch` and `combine`, and the rest `mlp`.
COUNTS = ("step", "microbatch", "layer")


@dataclass(frozen=True, slots=True)
class Meaning:
    """What a name says about the work inside its range."""

    step: int | None = None
    microbatch: int | None = None
    layer: int | None = None
    stage: str | None = None
    phase: str | None = None
    # Where one range holds a forward and a backward pass, these two are the backward one's.
    backward_microbatch: int | None = None
    backward_layer: int | None = None
    is_wait: bool = False
    is_step: bool = False  # It marks a step and gives no number.
    swaps: bool = False  # Backward runs the same call the other way: a dispatch is then the gradient of a combine.
    complete: bool = False  # Its job labels every stage, so nothing is inferred.


NOTHING = Meaning()


@dataclass(frozen=True, slots=True)
class Rule:
    """A group that is named after a count, or `phase`, takes it from the name."""

    pattern: str  # Compiled when first tried, which a question about kernels alone never does.
    meaning: Meaning
    only_with: str | None = None  # A name that the capture must hold too, where this one is too common to trust.


def _rule(
    pattern: str, stage: str | None = None, phase: str | None = None, only_with: str | None = None, **flags: Any
) -> Rule:
    """In a pattern, `{layer}` and the like stand for a number."""
    pattern = re.sub(r"\{(\w*(?:step|microbatch|layer))\}", r"(?P<\1>[0-9]{1,9})", pattern)
    return Rule(pattern, Meaning(stage=stage, phase=phase, **flags), only_with)


_PASS = "(?P<phase>forward|backward|wgrad)"
_EXCHANGES = "(deepep|hybridep|minimal_async_ep|transformer_engine_ep)"
_OF_LAYER = r"(.*\b(layers|blocks|h)\.{layer}\b)?.*"
# The first rule that matches a whole name wins.
RULES = [
    # Steps, in any program
    _rule(r"ProfilerStep#{step}"),
    _rule(r"(?i:(train[ _])?(step|iter|iteration))[ _#:]*{step}"),
    # DeepSeek's profile data, and PithTrain
    _rule(r"attn\((?P<phase>[FBW])\)", "attention", complete=True),
    *(_rule(rf"{stage}\((?P<phase>[FBW])\)", stage, complete=True) for stage in ("dispatch", "mlp", "combine")),
    *(
        _rule(rf"layer{{layer}}\.stage{number}_(?P<phase>[fbw])", stage, complete=True)
        for number, stage in enumerate(LAYER_STAGES, 1)
    ),
    # Megatron-Core
    _rule(r"megatron\..*\.self_attention|.*forward_attention\.self_attention|.*\.self_attn_bda", "attention"),
    _rule(r".*\.forward\.(qkv|adjust_key_value|rotary_pos_emb|core_attention|output_gate|linear_proj)", "attention"),
    _rule(r"megatron\..*\.mlp|.*_mlp\.mlp|.*\.forward\.(linear_fc1|activation|linear_fc2)", MOE_BLOCK),
    _rule(r".*\.mlp_bda", "aggregate"),
    _rule(r"delayed_expert_wgrad", "mlp", "w"),
    # Megatron-Core with --overlap-moe-expert-parallel-comm
    _rule(rf"(pre_dispatch_computation|attn|post_attn) {_PASS}", "attention"),
    _rule(rf"moe_dispatch {_PASS}", "dispatch"),
    _rule(rf"mlp {_PASS}", "mlp"),
    _rule(rf"moe_combine {_PASS}", "combine"),
    _rule(rf"pre_process {_PASS}", "embed"),
    _rule(rf"(post_process|loss_func|mtp_post_process) {_PASS}", "head"),
    _rule(r"layer_{layer}f-layer_{backward_layer}b"),
    _rule(r"layer_{layer}(?P<phase>[fb])"),
    # The operators of Megatron-Core, Automodel and TorchTitan
    _rule(r"(RouterGatingLinearFunction|MoEAuxLossAutoScaler|FusedTopkScoreFunction)(Backward)?", "attention"),
    _rule(r"(Fused|HybridEP|UCCLFused)Dispatch(Backward)?", "dispatch"),
    _rule(r"(Fused|HybridEP|UCCLFused)Combine(Backward)?", "combine"),
    _rule(rf"{_EXCHANGES}::dispatch_(bwd|backward)", "dispatch", "b"),
    _rule(rf"{_EXCHANGES}::combine_(bwd|backward)", "combine", "b"),
    _rule(rf"{_EXCHANGES}::dispatch", "dispatch", swaps=True),
    _rule(rf"{_EXCHANGES}::combine", "combine", swaps=True),
    _rule(r"aten::_(scaled_)?grouped_mm", "mlp"),
    # Transformer Engine
    _rule(r"nvte_(multi_tensor_gemm|multi_stream_cublas_gemm|grouped_gemm\w*)", "mlp"),
    _rule(r"nvte_fused_(topk_with_score_function|score_for_moe_aux_loss|moe_aux_loss)\w*", "attention"),
    _rule(r"nvte_(flash|fused)_attn_bwd\w*", "attention", "b"),
    _rule(r"nvte_(flash|fused)_attn_fwd\w*|FusedAttnFunc(Backward)?", "attention"),
    _rule(r"nvte_permute", "dispatch", swaps=True),
    _rule(r"nvte_unpermute", "combine", swaps=True),
    _rule(r"te_moe::permute_\w+", "dispatch"),
    _rule(r"te_moe::unpermute_\w+", "combine"),
    _rule(rf"_?GroupedLinear([ _]{_PASS}|Backward)?", "mlp"),
    _rule(r"transformer_engine\..*\.(?P<phase>dgrad|wgrad)_gemm"),
    # HybridEP
    _rule(r"hybrid-ep dispatch .*|(dispatch|allgather|metadata)_\w+ in hybrid-ep", "dispatch", swaps=True),
    _rule(r"hybrid-ep combine .*|combine_\w+ in hybrid-ep", "combine", swaps=True),
    # PyTorch's pipeline schedules and FSDP2, and so TorchTitan
    _rule(r"PP:\d+(?P<phase>[FBIW]){microbatch}"),
    _rule(r"PP:\d+(SEND|RECV)_(?P<phase>[FB]){microbatch}", "pipeline"),
    _rule(r"PP:\(\d+F{microbatch};\d+[BI]{backward_microbatch}\)OVERLAP_F_B"),
    _rule(r"PP:\d+UNSHARD\d*", "gather_params"),
    _rule(r"PP:\d+REDUCE_GRAD\d*", "reduce_grads"),
    _rule(r"(?P<phase>Forward|Backward) {microbatch}"),
    _rule(rf"FSDP::(all_gather|pre_forward|pre_backward|\w+_prefetch){_OF_LAYER}", "gather_params"),
    _rule(rf"FSDP::post_backward_(reduce|accumulate){_OF_LAYER}", "reduce_grads"),
    # DeepSpeed
    _rule(r"DeepSpeedEngine\.(?P<phase>forward|backward)"),
    _rule(r"DeepSpeedEngine\.allreduce_gradients", "reduce_grads"),
    # Automodel. Its other modules are read by `_module`.
    _rule(r"iteration_{step}_ga_step_{microbatch}"),
    _rule(r"{layer}: \w*(Layer|Block)\w*"),
    # SGLang and vLLM
    _rule(r"step\[[A-Z_]+ bs=.*\]|execute_context_\d+\(.*", is_step=True),
    _rule(r"(vllm::)?moe_forward(_shared)?", MOE_BLOCK),
    _rule(r"select_experts", "attention"),
    _rule(r"dispatch_[ab]", "dispatch"),
    _rule(r"combine_[ab]", "combine"),
    _rule(r"experts", "mlp"),
    _rule(r"shared_experts", "shared_experts"),
    _rule(r"gate|prepare|core", "attention", only_with="dispatch_a"),
    _rule(r"output", "aggregate", only_with="dispatch_a"),
    # `nsys --pytorch=functions-trace`. Its modules are read by `_module` too.
    _rule(r"torch\.autograd\.backward", phase="b"),
    # Pipeline transfers, as Megatron-Core and most others name them
    _rule(r".*((send|recv)[_-](forward|backward)|(forward|backward)[_-](send|recv)).*", "pipeline"),
    _rule(r".*pipeline[_ ](send|recv).*", "pipeline"),
]

# The stage of a module, by the first of these that is a part of its path.
_MODULES = {
    "shared_experts": "shared_experts?|shared_mlp",
    "mlp": "experts",
    "attention": r"(self_|linear_)?(attn|attention)|mixer|router|gate|topk|\w+_(layer)?norm",
    MOE_BLOCK: "mlp|moe|block_sparse_moe|deepspeed_moe|feed_forward|ffn",
    "embed": "embed_tokens|tok_embeddings|embedding|wte",
    "head": "lm_head|output_layer",
}
# `Model.layers.3.mlp` from nsys, `gate: Gate` from Automodel, and `{'Module': 'model.layers.3.mlp', …}` from SGLang.
_MODULE_NAME = re.compile(r"(?P<path>\w+(\.\w+)+)|(?P<child>\w+): [A-Z]\w*|\{'Module': '(?P<stated>[\w.]+)'.*")
_LAYER_IN_PATH = re.compile(r"\b(?:layers|layer|blocks|h)\.([0-9]{1,9})\b")
_PHASES = {"f": "f", "b": "b", "i": "b", "d": "b", "w": "w"}  # By the first letter, as of `I` or `dgrad`.


def meaning(name: str, rules: Iterable[Rule], others: frozenset[str | None] = frozenset()) -> Meaning:
    """`others` are those of the rules' `only_with` names that the capture holds."""
    if ours := parse(name):
        return Meaning(
            ours.step, ours.microbatch, ours.layer, ours.stage, ours.phase,
            is_wait=bool(ours.wait), complete=ours.stage in LAYER_STAGES,
        )  # fmt: skip
    name = name[:1000]
    for rule in rules:
        if (rule.only_with is None or rule.only_with in others) and (match := re.fullmatch(rule.pattern, name)):
            groups = {key: text for key, text in match.groupdict().items() if text}
            phase = _PHASES.get(groups.pop("phase", " ")[0].lower(), rule.meaning.phase)
            counts: dict[str, Any] = {key: int(n) for key, n in groups.items() if re.fullmatch("[0-9]{1,9}", n)}
            return replace(rule.meaning, phase=phase, **counts)
    return _module(name)


def _module(name: str) -> Meaning:
    if not (match := _MODULE_NAME.fullmatch(name)):
        return NOTHING
    path = match["path"] or match["child"] or match["stated"]
    parts = path.split(".")
    stage = next((stage for stage, names in _MODULES.items() if any(re.fullmatch(names, p) for p in parts)), None)
    layer = _LAYER_IN_PATH.search(path)
    if not (layer or match["child"] or stage in ("embed", "head")):
        return NOTHING  # Many other names have dots in them.
    return Meaning(layer=int(layer[1]) if layer else None, stage=stage)
