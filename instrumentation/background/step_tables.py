"""From what the training thread hands over of a step to this rank's share of the tables."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from moescope.instrumentation import schema
from moescope.instrumentation.background import rollouts
from moescope.instrumentation.background.rollouts import Rollout
from moescope.instrumentation.background.shares import Row, Share, Weighted
from moescope.instrumentation.background.stage_rows import blocked_where_idle, with_replayed
from moescope.instrumentation.background.tokens import TokenBudget, TokenRows
from moescope.instrumentation.job import Job
from moescope.instrumentation.routing import Copies, RoutingCopy
from moescope.instrumentation.schema import RecordingError
from moescope.instrumentation.stamps import StampLog, stamped_stages
from moescope.instrumentation.tally import INVALID, TOKENS, TallyCopy, load_table, with_tokens
from moescope.instrumentation.timing import StageRow


@dataclass(slots=True)
class StepRecord:
    """Plain numbers and arrays. Times are on this host's monotonic clock."""

    number: int | None  # None if nobody has numbered the steps. Then they count on from the folder's last.
    index: int  # Among this job's steps, from 1.
    end_ns: int | None = None  # None for a step that failed, and for an amendment.
    part_ns: dict[str, int] = field(default_factory=dict)  # In an amendment, what is to be added.
    gc_ns: int = 0
    copied_ns: int = 0  # When the device had copied all this.
    stages: list[StageRow] = field(default_factory=list)
    stamps: StampLog | None = None
    given: dict[str, Any] = field(default_factory=dict)  # The loop's metrics.
    means: dict[str, Any] = field(default_factory=dict)  # Those that attach found: each a value and a weight.
    device_memory: Row = field(default_factory=dict)
    routing: RoutingCopy | None = None
    is_sampled: bool = False
    keeps_tokens: str | None = None  # "all", those of the "budget", or none.
    rollouts: list[Rollout] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        """Roughly."""
        calls = [*(self.routing.calls if self.routing else ()), *(one for r in self.rollouts for one in r.passes)]
        counts = sum(tally.counts.nbytes for tally in self.routing.tallies) if self.routing else 0
        return 2000 + 200 * len(self.stages) + counts + 4 * sum(call.expert_ids.nbytes for call in calls)


class StepTables:
    """Under `attach`, stages may run on any stream, and it is a layer's output that is watched for a NaN."""

    def __init__(self, job: Job, rows: TokenRows, budget: TokenBudget, attached: bool) -> None:
        self._job, self._rows, self._budget, self._attached = job, rows, budget, attached
        self._rollout_tokens = 0
        self._generated: list[rollouts.Generated] = []
        self._last_row: Row = {}

    def begin_job(self, first_step: int) -> None:
        self._rows.first_step = first_step

    def share(self, step: int, record: StepRecord, figures: Row) -> Share:
        """`figures` are further columns of `rank_steps`."""
        job, share = self._job, Share(step)
        share.given = {name: (job.rank, float(value)) for name, value in record.given.items()}
        share.means = {name: [mean] for name, pair in record.means.items() if (mean := _weighted(*pair))}
        if record.routing and (faults := self._faults(record.routing.tallies)):
            share.rows["faults"] = [{"step": step, "rank": job.rank} | fault for fault in faults]
        if record.end_ns is not None:
            self._last_row = {"step": step, "rank": job.rank, "end_ns": record.end_ns + job.clock_offset, "wall_s": 0}
            self._last_row |= {f"{part}_s": 0 for part in schema.STEP_PARTS} | {"gc_s": record.gc_ns / 1e9}
            self._last_row |= record.device_memory | figures
            if record.is_sampled and (stages := self._stages(record)):
                share.parts["timing"] = [self._timing(step, stages)]
            if record.routing:
                self._add_routing(share, record, record.routing)
        elif record.part_ns:
            self._last_row = self._last_row | {"end_ns": self._last_row["end_ns"] + sum(record.part_ns.values())}
        for part, nanoseconds in record.part_ns.items():
            self._last_row[f"{part}_s"] += nanoseconds / 1e9
            self._last_row["wall_s"] += nanoseconds / 1e9
        if record.end_ns is not None or record.part_ns:
            share.ranks[job.rank] = self._last_row
        return share

    # Routing

    def _add_routing(self, share: Share, record: StepRecord, routing: RoutingCopy) -> None:
        step, job = share.step, self._job
        for tally in routing.tallies:
            if not (layers := [layer for layer in sorted(tally.slots) if tally.counts[layer].any()]):
                continue
            counts = self._with_tokens(tally.counts[layers], layers, tally)
            if len(wrong := np.flatnonzero(counts[:, 0, INVALID])):
                raise RecordingError(
                    f"step {step}, layer {layers[wrong[0]]}: an expert id is past the last of num_experts = "
                    f"{counts.shape[2] - 2}. Give the model's number of experts, and ids from 0."
                )
            share.counts[tuple(layers)] = counts
            self._last_row.setdefault("tokens", int(counts[0, 0, TOKENS]))
            self._last_row.setdefault("padding_tokens", int(counts[0, 1, TOKENS]))
            if record.is_sampled and (dispatch := self._dispatch(step, tally)):
                share.parts.setdefault("dispatch", []).append(dispatch)
        if routing.copies and (record.is_sampled or record.keeps_tokens):
            share.parts["copies"] = [_copies(routing.copies, step, job)]

        batches = self._rows.describe(step, routing.batches)
        if record.keeps_tokens:
            budget = None if record.keeps_tokens == "all" else self._budget
            tables = self._rows.tables(step, routing.calls, batches, budget)
            share.parts |= {name: [rows] for name, rows in tables.items() if name == "routing" or self._masks_padding}
        if record.rollouts:
            self._generated = [one for rollout in record.rollouts for one in rollouts.generated_sequences(rollout)]
            if record.keeps_tokens and (rows := self._rollout_rows(record.keeps_tokens == "all")):
                share.parts["rollout"] = [self._rows.table(step, rows)]
        if self._generated:
            share.means |= rollouts.changed_routing(self._generated, routing.calls, batches)

    def _with_tokens(self, counts: np.ndarray, layers: list[int], tally: TallyCopy) -> np.ndarray:
        counts = with_tokens(counts, [tally.slots[layer] for layer in layers])
        counts[:, 1] *= self._masks_padding
        return counts

    @property
    def _masks_padding(self) -> bool:
        """Ranks that split an expert route the same tokens, and a loop's own mask then picks each rank's share."""
        return self._attached or "tp" not in self._job.mesh

    def _rollout_rows(self, keeps_all: bool) -> list[Any]:
        """Whole sequences, for as long as a budget like that of `routing` lasts."""
        rows = []
        for sequence in self._generated:
            if keeps_all or self._rollout_tokens < self._budget.share:
                self._rollout_tokens += 0 if keeps_all else len(sequence.token_ids)
                rows += rollouts.layer_rows(sequence, int(self._rows.sample_numbers(np.array(sequence.sample))))
        return rows

    def _dispatch(self, step: int, tally: TallyCopy) -> pa.Table | None:
        """None unless the calls add up to the step's counts. A graph that was captured unseen logs none of its own."""
        calls, rows = list(tally.calls), [] if tally.call_counts is None else [tally.call_counts]
        if tally.graphed_calls is not None:
            replayed = tally.graphed_calls[tally.graphed_calls[:, 0] > 0]
            calls += [(layer - 1, None) for layer in replayed[:, 0].tolist()]
            rows.append(replayed[:, 1:])
        if not calls or sum(int(part.sum()) for part in rows) != tally.counts.sum():
            return None
        layers, seen, microbatches = [layer for layer, _ in calls], Counter[int](), []
        for layer, microbatch in calls:
            microbatches.append(seen[layer] if microbatch is None else microbatch)
            seen[layer] += 1
        counts = self._with_tokens(np.concatenate(rows).reshape(len(calls), 2, -1), layers, tally)
        return load_table("dispatch", counts, step, microbatches, layers, self._job.ep_group, self._job.rank)

    def _faults(self, tallies: list[TallyCopy]) -> list[Row]:
        faults: list[Row] = []
        broken = []
        for tally in tallies:
            if tally.watched_layers:
                broken += np.array(tally.watched_layers)[~np.isfinite(tally.watched_sums)][:1].tolist()
            broken += np.flatnonzero(~np.isfinite(tally.graphed_sums))[:1].tolist()
            for layer, (tokens, of_tokens) in enumerate([] if tally.mismatches is None else tally.mismatches.tolist()):
                if tokens:
                    faults.append(
                        {"layer": layer, "kind": "routing_mismatch", "tokens": tokens, "of_tokens": of_tokens}
                    )
        if broken:
            faults.append(
                {"layer": min(broken), "kind": "non_finite", "stage": "output" if self._attached else "router"}
            )
        return faults

    # Timing

    def _stages(self, record: StepRecord) -> list[StageRow]:
        stages = record.stages
        if record.stamps:
            stages = with_replayed(stages, stamped_stages(record.stamps, record.copied_ns))
        return blocked_where_idle(stages) if self._attached or record.stamps else stages

    def _timing(self, step: int, stages: list[StageRow]) -> pa.Table:
        labels, starts, ends, blocked = zip(*stages, strict=True)
        microbatches, layers, names, phases = zip(*labels, strict=True)
        steps, ranks = np.full(len(stages), step), np.full(len(stages), self._job.rank)
        start_ns, end_ns = (np.array(times) + self._job.clock_offset for times in (starts, ends))
        return schema.from_columns(
            "timing", [steps, microbatches, layers, ranks, names, phases, start_ns, end_ns, blocked]
        )


def _weighted(value: Any, weight: Any) -> Weighted | None:
    return (float(value), float(weight)) if float(weight) > 0 else None


def _copies(copies: Copies, step: int, job: Job) -> pa.Table:
    layer, microbatch, slot = np.indices(copies.assignments.shape).reshape(3, -1)
    steps, groups, ranks = (np.full(len(layer), key) for key in (step, job.ep_group, job.rank))
    layers, experts = np.array(list(copies.experts)), np.array(list(copies.experts.values()))
    columns = [steps, microbatch, layers[layer], groups, ranks, experts[layer, slot], copies.assignments.ravel()]
    return schema.from_columns("copies", columns)
