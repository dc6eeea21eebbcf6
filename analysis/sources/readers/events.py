"""The four tables that every trace format is read into, with times as the file states them."""

from typing import TypedDict

_ACTIVITY = {
    "process": "BIGINT", "device": "INTEGER", "stream": "BIGINT", "kind": "VARCHAR", "name": "VARCHAR",
    "start_ns": "BIGINT", "end_ns": "BIGINT", "correlation": "BIGINT", "bytes": "BIGINT", "collective": "VARCHAR",
    "communicator": "VARCHAR", "group_size": "INTEGER",
}  # fmt: skip
COLUMNS = {
    "kernels": _ACTIVITY,
    "copies": _ACTIVITY,  # Copies, memsets, and replays of graphs whose kernels were not traced.
    "calls": {
        "process": "BIGINT", "thread": "BIGINT", "name": "VARCHAR", "start_ns": "BIGINT", "end_ns": "BIGINT",
        "correlation": "BIGINT",
    },
    "ranges": {
        "process": "BIGINT", "thread": "BIGINT", "name": "VARCHAR", "kind": "VARCHAR", "annotation": "BOOLEAN",
        "start_ns": "BIGINT", "end_ns": "BIGINT", "shapes": "VARCHAR", "dtypes": "VARCHAR", "scalars": "VARCHAR",
        "bytes": "BIGINT", "communicator": "VARCHAR", "group_size": "INTEGER",
    },
}  # fmt: skip

# What PyTorch appends to the names of its NVTX ranges.
SUFFIX = r"(?s), (op_id|seq|sizes|input_op_ids|stashed seq) = .*"
LIBRARY = r"^((?i:nccl|rccl)([A-Z:]|$)|gloo:|cublas|cudnn|nvshmem|cub::|thrust::)"
OPERATOR = (
    r"^(c10d|_c10d_functional|autograd|torch|prim|prims|profiler|flash_attn\w*|triton|inductor|fbgemm)::"
    r"|^\w+Backward\d*$|^(record_param_comms|detach_?|Memcpy \w+)$"
)


class About(TypedDict):
    """What a trace says about itself."""

    rank: int | None
    world_size: int | None
    devices: list[str]  # Their names.
    host: str | None
    base_ns: int  # The wall-clock time that its times count from.
    identity: str  # Equal for two files that hold the same capture.
    partial: bool
    notes: list[str]
