"""The tables that every trace format is read into, with times as the file states them.

A reader also gives each row's `process`, by which the rows are stored.
"""

from typing import TypedDict

import pyarrow as pa

LATEST_NS = 4 * 10**18  # Sums of two times must fit 64 bits.
INT32, INT64, TEXT = pa.int32(), pa.int64(), pa.dictionary(pa.int32(), pa.string())
# What a trace may state about a communication call. `description` is that of its process group.
_COMMUNICATION = {
    "bytes": INT64, "communicator": TEXT, "group_size": INT32, "description": TEXT,
    "sequence": INT64, "peer": INT32,
}  # fmt: skip
_ON_DEVICE = {
    "device": INT32,
    "stream": INT64,
    "start_ns": INT64,
    "end_ns": INT64,
    "correlation": INT64,
}
_ACTIVITY = _ON_DEVICE | {"kind": TEXT, "name": TEXT, "collective": TEXT} | _COMMUNICATION
COLUMNS = {
    "kernels": _ACTIVITY,
    "copies": _ACTIVITY,  # Copies, memsets, and replays of graphs whose kernels were not traced.
    "calls": {"thread": INT64, "name": TEXT, "start_ns": INT64, "end_ns": INT64, "correlation": INT64},
    # On an operator that is no communication call, `sequence` is autograd's.
    "ranges": {
        "thread": INT64, "name": TEXT, "kind": TEXT, "annotation": pa.bool_(),
        "start_ns": INT64, "end_ns": INT64, "shapes": TEXT, "dtypes": TEXT, "scalars": TEXT,
    } | _COMMUNICATION,
    # A stream was told to wait for a CUDA event, which the call `event_correlation` recorded on `event_stream`.
    "waits": _ON_DEVICE | {"event_stream": INT64, "event_correlation": INT64},
}  # fmt: skip

# What PyTorch appends to the names of its NVTX ranges.
SUFFIX = r"(?s), (op_id|seq|sizes|input_op_ids|stashed seq) = .*"
# A library's own ranges. Unlike a user's, they do not hide the main thread's ranges from the thread that opens them.
LIBRARY = (
    r"^((?i:nccl|rccl)([A-Z:]|$)|gloo:|cublas|cudnn|nvshmem|cub::|thrust::|FSDP::|## Call CompiledFxGraph"
    r"|nvte_|transformer_engine\.|_(Grouped|LayerNorm)?(Linear|MLP)_(forward|backward|wgrad)$"
    r"|((Grouped|LayerNorm)?Linear|LayerNormMLP|DotProductAttention) forward$"
    r"|hybrid-ep |\w+ in hybrid-ep$)"
)
OPERATOR = (
    r"^(c10d|_c10d_functional|autograd|torch|prim|prims|profiler|flash_attn\w*|triton|inductor|fbgemm|vllm|te_moe"
    r"|deepep|hybridep|minimal_async_ep|torchtitan|transformer_engine_ep|moescope)::"
    r"|^\w+Backward\d*$|^(record_param_comms|detach_?|Memcpy \w+)$"
)


class About(TypedDict):
    """What a trace says about itself."""

    rank: int | None
    world_size: int | None
    devices: list[str]  # Their names.
    host: str | None
    groups: dict[str, list[int | None]]  # By a process group's description: the rank's index, the size, its first rank.
    base_ns: int  # The wall-clock time that its times count from.
    identity: str  # Equal for two files that hold the same capture.
    partial: bool
    notes: list[str]
