"""The `copies` table: the assignments that a rank served with its copies of other ranks' experts."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from moescope.instrumentation import schema
from moescope.instrumentation.job import RankGroup
from moescope.instrumentation.routing import to_host
from moescope.instrumentation.writer import Rows


class Copies(NamedTuple):
    """One rank's spare experts in one step."""

    experts: Mapping[int, Sequence[int]]  # For each layer, what its spare slots held.
    assignments: Tensor  # [layers, microbatches, spare slots]


def with_copies(other_rows: Rows, copies: Copies, step: int, job: RankGroup) -> Rows:
    """Add the `copies` table to a step's other tables. The writer calls what this returns."""
    assignments = to_host(copies.assignments, torch.int32, job)

    def rows() -> dict[str, pa.Table]:
        layer, microbatch, slot = np.indices(assignments.shape).reshape(3, -1)
        steps, groups, ranks = (np.full(len(layer), key) for key in (step, job.rank // job.mesh["ep"], job.rank))
        layers, experts = np.array(list(copies.experts)), np.array(list(copies.experts.values()))
        columns = [steps, microbatch, layers[layer], groups, ranks, experts[layer, slot], assignments.numpy().ravel()]
        return other_rows() | {"copies": schema.from_columns("copies", columns)}

    return rows
