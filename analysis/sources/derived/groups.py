"""Which axis of the mesh a process group spans, told from its description."""

import re
from functools import lru_cache

# Megatron-Core's names, then those of a DeviceMesh's dimensions. The first whole match wins. Where a group is one
# line of the mesh, a rank's index in it gives its position on the axis.
_AXES = [
    # pattern, axis, gives_position
    (r"EXPERT_MODEL_PARALLEL_GROUP|(mesh_)?ep", "ep", True),
    (r"EXPERT_TENSOR_AND_MODEL_PARALLEL_GROUP|mesh_ep_\w+", "ep", False),
    (r"PIPELINE_MODEL_PARALLEL_GROUP|(mesh_)?pp", "pp", True),
    (r"(mesh_)?pp_\w+", "pp", False),
    (r"TENSOR_MODEL_PARALLEL_GROUP|(mesh_)?tp", "tp", True),
    (r"EXPERT_TENSOR_PARALLEL_GROUP|mesh_etp", "tp", False),
    (r"CONTEXT_PARALLEL_GROUP|(mesh_)?cp", "cp", True),
    (r"HIERARCHICAL_CONTEXT_PARALLEL_GROUPS?\w*", "cp", False),
    (r"EXPERT_DATA_PARALLEL_GROUP|(mesh_)?dp", "dp", True),
    (r"(?!TENSOR)\w*DATA_PARALLEL_GROUP\w*|(mesh_)?(dp_\w+|e?fsdp|edp|batch)", "dp", False),
]


@lru_cache(maxsize=1 << 10)
def axis_of(description: str) -> tuple[str | None, bool]:
    """The axis, and whether a rank's index in the group is its position on it."""
    found = ((axis, gives_position) for pattern, axis, gives_position in _AXES if re.fullmatch(pattern, description))
    return next(found, (None, False))


def place_in(communicator: str, size: int | None, rank: int) -> list[int | None] | None:
    """The rank's index, the size and the first rank, from the list of ranks in a communicator's name.

    The profiler shortens a long list to `[0, 8, 16, ..., 504]`.
    """
    listed = re.search(r"\[(.*)\]", communicator)
    ranks = [int(digits) for digits in re.findall(r"[0-9]{1,9}", listed[1])] if listed else []
    if listed and "..." in listed[1] and len(ranks) > 2 and ranks[1] > ranks[0]:
        evenly = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0])
        return [evenly.index(rank), size, ranks[0]] if len(evenly) == size and rank in evenly else None
    return [ranks.index(rank), len(ranks), ranks[0]] if rank in ranks else None
