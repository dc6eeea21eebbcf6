"""What a kernel does, told from its name."""

import re
from functools import lru_cache

COMMUNICATION = "communication"
UNCLASSIFIED = "unclassified"

# Kernels of communication libraries. All patterns are searched for in the function's lower-cased name.
_LIBRARIES = re.compile(
    r"^(nccl|rccl|msccl|hccl|hcom_|xccl|oneccl|c10d::|gloo:)|(nv|roc)shmem|cross_device_reduce|quickreduce"
    r"|userbuffers_|to_peer_ptrs|\bag_nvl_kernel|ep(dispatch|combine)(intra|inter)node"
    r"|(internode|intranode|deep_?ep|hybrid_ep|uccl|mori|pplx)\w*::(\w+::)*\w*(dispatch|combine|notify|barrier"
    r"|sync_kernel|pp_send|pp_recv)"
)
# A custom collective is named after its operation, and so may be a local kernel that works for one.
_OPERATIONS = re.compile(r"all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|a2a|all2all")
_LOCAL = re.compile(r"epilogue|layout|metadata|partial|prepare|(pre|post)process|copy_?(in|out)|(?<![a-z])local")
_HINTS = re.compile(r"dispatch|combine|send|recv|exchange|barrier|peer|remote|rdma|nvl|xgmi|p2p|signal")
_INDUCTOR = re.compile(r"triton_(poi|red|per|for|spl|tem)_")  # It names a kernel after all that it was fused from.
_FRAMEWORK = re.compile(r"at::|at_cuda_detail::|aten::|cub::|thrust::|rocprim::")
_MATRIX_CLASSES = ("convolution", "grouped_gemm", "attention", "gemm")

# The first class whose pattern is found wins.
CLASSES = {
    "rope": r"rotary|(?<![a-z])rope",
    "embedding": r"embedding|bounds_check_indices|linearize_index",
    "optimizer": r"adam|adagrad|multi_tensor_apply|foreach|muon|newton_schulz|sgd",
    "convolution": (
        r"conv(?!ert)|fft2d_|winograd|implicit_?gemm|(fprop|[dw]grad)_(optimized|nchw)|scudnn|nchwtonhwc|nhwctonchw"
    ),
    "grouped_gemm": (
        r"m_grouped|k_grouped|grouped_?(fp8_)?(gemm|mm|matmul)(?!::cuda::(utils|fp8_))|groupproblemshape"
        r"|gemmgrouped|^_matmul_ogs|^bmm_\w+(dynbatch|_et\d)|fused_moe_kernel|moe_?gemm|^_?gmm"
        r"|^batched_triton_kernel|moe_wna16|fmoe_|ck_moe_stage|mega_moe"
    ),
    "attention": (
        r"flash(?!_kernel|infer)|fmha|attention|attn|sdpa|scaled_dot_product|paged_?kv|raggedkv|_mla_|^reduce_segments"
        r"|gated_delta|fused_recurrent|selective_scan"
    ),
    "router": (
        r"top_?k(?!_slots|_grad)|(?<!finalizemoe)routing|router|gating|bitmatrix|dispatch_layout|count_expert"
        r"|moe_align|moe(softmax|sigmoid)|moe_aux_loss|eplb_map"
    ),
    "permute": (
        r"permute(?!$)|expand_to_fused|reduce_fused|fused_mapping|finalize(kernel|_matmul)|scatter|gather"
        r"|index_?(select|add|put)|row_id_map|chunk_sort|sort_chunks|fill_indices|multihot|src2dst|post_reorder"
        r"|expandinputrows|finalizemoe|moe_sum|sort_expert_tokens|topk_(slots|grad)|multi_padding"
        r"|(dispatch|combine)_\w*(epilogue|metadata)"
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
    "reduction": r"reduce|^triton_(red|per|spl)_|pool|::(sum|mean|a?max)$",
    "elementwise": (
        r"elementwise|^triton_(poi|for)_|bias_add"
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
# Generic wrapper kernels, whose template argument names the real operation.
_WRAPPERS = re.compile(r"(device_kernel|cutlass\w*::kernel\d?|elementwise_kernel|multi_tensor_apply_kernel)$")
_FUNCTOR_CLASSES = ("optimizer", "permute", "activation", "quantise", "loss", "copy")


@lru_cache(maxsize=1 << 16)
def kernel_class(name: str) -> str:
    """The function's own name decides. Arguments would mislead: a GEMM may take an `AllReduceParams`."""
    function = function_name(name)
    if _INDUCTOR.match(function) or _LOCAL.search(function):
        return local_class(name)
    return COMMUNICATION if _LIBRARIES.search(function) or _OPERATIONS.search(function) else local_class(name)


@lru_cache(maxsize=1 << 16)
def local_class(name: str) -> str:
    """The class of a kernel that does not communicate."""
    function = function_name(name)
    classes = tuple(CLASSES)
    if inductor := _INDUCTOR.match(function):
        if inductor[1] == "tem":  # A template, which is a matrix product or FlexAttention.
            return _first(function, _MATRIX_CLASSES) or "gemm"
        classes = tuple(kind for kind in classes if kind not in _MATRIX_CLASSES)
    found = _first(_OPERATIONS.sub("", function), classes)
    if not _WRAPPERS.search(function):
        return found or UNCLASSIFIED
    if found == "elementwise":
        return _first(_plain(name), _FUNCTOR_CLASSES) or found
    return found or _first(_plain(name), classes) or UNCLASSIFIED


@lru_cache(maxsize=1 << 16)
def is_ambiguous(name: str) -> bool:
    """Whether the name leaves open if the kernel communicates, so that its timing on several ranks should decide."""
    function, found = function_name(name), kernel_class(name)
    if found == COMMUNICATION:
        return not _LIBRARIES.search(function)
    return found == UNCLASSIFIED or not (
        found in _MATRIX_CLASSES or _INDUCTOR.match(function) or _FRAMEWORK.match(function)
    )


def product_precision(name: str, kind: str | None) -> str | None:
    """`fp32` or `tf32`, if the name of a product's kernel says that its inputs have 32 bits."""
    plain = _plain(name)
    if kind not in _MATRIX_CLASSES or re.search(r"gemv|splitkreduce|(?<!t)(f|fp|bf)16|half|e4m3|e5m2|fp8|int8", plain):
        return None
    if re.search(r"tf32|s1688[a-z]*gemm", plain):
        return "tf32"
    return "fp32" if re.search(r"sgemm|scudnn|f32f32_f32|ffma|^cijk_\w+?_sb?_|fmha_cutlass[fb]_f32", plain) else None


def hints_at_communication(name: str) -> bool:
    function = function_name(name)
    return bool(_HINTS.search(function)) and not _LOCAL.search(function)


@lru_cache(maxsize=1 << 16)
def function_name(name: str) -> str:
    """In lower case, without return type, template arguments and parameters."""
    return re.split(r"[<(]", _plain(name), maxsplit=1)[0]


def _plain(name: str) -> str:
    return re.sub(r"\(anonymous namespace\)::|<unnamed>::|^void |^std::enable_if<.*?>::type ", "", name[:2000].lower())


def _first(text: str, classes: tuple[str, ...]) -> str | None:
    return next((name for name in classes if _PATTERNS[name].search(text)), None)


# In the name of a kernel, of the range that launched it, or in the profiler's `Collective name`.
COLLECTIVES = {
    "all_to_all": "alltoall", "all_reduce": "allreduce|crossdevicereduce", "all_gather": "allgather|agnvl",
    "reduce_scatter": "reducescatter", "broadcast": "broadcast|bcast", "notify": "notify", "dispatch": "dispatch",
    "combine": "combine", "barrier": "barrier|synckernel", "reduce": "reduce",
    "send_recv": "kernelsendrecv",  # NCCL runs all-to-alls and point-to-point transfers in the same kernel.
    "point_to_point": "send|recv|coalesced",
}  # fmt: skip


@lru_cache(maxsize=1 << 16)
def collective(name: str) -> str | None:
    """The operation that a name speaks of."""
    letters = re.sub(r"[^a-z]", "", re.sub("a2a|all2all", "alltoall", function_name(name)))
    return next((operation for operation, pattern in COLLECTIVES.items() if re.search(pattern, letters)), None)
