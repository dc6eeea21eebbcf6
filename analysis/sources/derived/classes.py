"""What a kernel does, told from its name."""

import re
from functools import lru_cache

COMMUNICATION = "communication"
UNCLASSIFIED = "unclassified"

# The first class whose pattern is found in the lower-cased name wins.
CLASSES = {
    COMMUNICATION: (
        r"^(nccl|rccl|msccl|c10d::|gloo:)|nvshmem|all_?reduce|all_?gather|reduce_?scatter|all_?to_?all"
        r"|cross_device_reduce|(internode|intranode|deep_?ep|hybrid_ep)\w*::\w*(dispatch|combine|notify|barrier)"
    ),
    "rope": r"rotary|(?<![a-z])rope",
    "embedding": r"embedding|bounds_check_indices|linearize_index",
    "optimizer": r"adam|adagrad|multi_tensor_apply|foreach|muon|newton_schulz|sgd",
    "convolution": r"conv(?!ert)|implicit_?gemm|(fprop|[dw]grad)_(optimized|nchw)|scudnn|nchwtonhwc|nhwctonchw",
    "grouped_gemm": (
        r"m_grouped|k_grouped|grouped_?(fp8_)?(gemm|mm|matmul)(?!::cuda::(utils|fp8_))|groupproblemshape"
        r"|gemmgrouped|^_matmul_ogs|^bmm_\w+dynbatch|fused_moe_kernel|moe_?gemm|^_?gmm"
    ),
    "attention": r"flash(?!_kernel)|fmha|attention|attn|sdpa|scaled_dot_product|paged_kv|_mla_|^reduce_segments",
    "router": r"top_?k|routing|router|gating|bitmatrix|dispatch_layout|count_expert|moe_align",
    "permute": (
        r"permute(?!$)|expand_to_fused|reduce_fused|fused_mapping|finalize(kernel|_matmul)|scatter|gather"
        r"|index_?(select|add|put)"
    ),
    "gemm": (
        r"(?<!fb)gemm(?!::cuda::utils)|gemv|matmul|nvjet|^cijk_|^bmm_|xmma|splitkreduce"
        r"|(::|_)(add|badd)?b?mm_?(kernel)?$|::linear(_backward|_weight_grad)?$|::(add)?mv_?$"
    ),
    "activation": r"swiglu|silu|gelu|relu|sigmoid|geglu",
    "norm": r"norm(?!al)|::bn_|::ln_|rowwisemoments|gammabeta",
    "quantise": r"quant|_cast_(to|and|back)|::cast_|fp8|qparam|e4m3",
    "loss": r"cross_?entropy|nll_loss|mse_",
    "softmax": r"softmax",
    "sort": r"sort|cub::|cumsum|scan",
    "copy": r"copy|catarray|transpose|reshape_and_cache|fillfunctor|memset|memcpy|::(cat|roll|clone|fill_|zero_)$",
    "reduction": r"reduce|^triton_(red|per)_|pool|::(sum|mean|a?max)$",
    "elementwise": (
        r"elementwise|^triton_poi_"
        r"|::(add|sub|mul|div|neg|exp|log|pow|r?sqrt|where|clamp|addc...|lerp|[lg][te]|eq|ne|floor_divide)_?$"
    ),
    # On a CPU: views, allocations and autograd's own work, none of which touches a tensor's values.
    "framework": (
        r"^autograd::|^torch::autograd|^(?!.*::)\w+backward\d*$|^_(project|entry)$|^detach$"
        r"|^aten::(new_)?(empty|zeros)(_like|_strided)?$"
        r"|^aten::(as_strided|slice|select|narrow|view|reshape|flatten|t|numpy_t|permute|unbind|split\w*|to|item)$"
        r"|^aten::((un)?squeeze|unflatten|expand|chunk|detach|alias|resolve_conj)$"
    ),
}
_PATTERNS = {name: re.compile(pattern) for name, pattern in CLASSES.items()}
# Kernels that run whatever their template arguments say.
_WRAPPERS = re.compile(r"(device_kernel|cutlass\w*::kernel\d?|elementwise_kernel|multi_tensor_apply_kernel)$")
_FUNCTOR_CLASSES = ("optimizer", "permute", "activation", "quantise", "loss", "copy")


@lru_cache(maxsize=1 << 16)
def kernel_class(name: str) -> str:
    """The function's own name decides. Arguments would mislead: a GEMM may take an `AllReduceParams`."""
    name = re.sub(r"\(anonymous namespace\)::|<unnamed>::|^void |^std::enable_if<.*?>::type ", "", name[:2000].lower())
    function = re.split(r"[<(]", name, maxsplit=1)[0]
    own = _first(function, tuple(CLASSES))
    if not _WRAPPERS.search(function):
        return own or UNCLASSIFIED
    if own == "elementwise":
        return _first(name, _FUNCTOR_CLASSES) or own
    return own or _first(name, tuple(CLASSES)[1:]) or UNCLASSIFIED


def _first(text: str, classes: tuple[str, ...]) -> str | None:
    return next((name for name in classes if _PATTERNS[name].search(text)), None)


# In the name of a kernel, of the range that launched it, or in the profiler's `Collective name`.
_COLLECTIVES = {
    "all_to_all": "alltoall", "all_reduce": "allreduce|crossdevicereduce", "all_gather": "allgather",
    "reduce_scatter": "reducescatter", "broadcast": "broadcast|bcast", "notify": "notify", "dispatch": "dispatch",
    "combine": "combine", "barrier": "barrier", "reduce": "reduce",
    "send_recv": "kernelsendrecv",  # NCCL runs all-to-alls and point-to-point transfers in the same kernel.
    "point_to_point": "send|recv|coalesced",
}  # fmt: skip


@lru_cache(maxsize=1 << 16)
def collective(name: str) -> str | None:
    """The operation that a name speaks of."""
    letters = re.sub(r"[^a-z]", "", re.split(r"[<(]", name.replace("(anonymous namespace)", ""))[0].lower())
    return next((operation for operation, pattern in _COLLECTIVES.items() if re.search(pattern, letters)), None)
