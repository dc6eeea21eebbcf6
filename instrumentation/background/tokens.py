"""Rows with a token each, which the background thread makes of a step's router calls."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from moescope.instrumentation import schema
from moescope.instrumentation.job import Job
from moescope.instrumentation.routing import Batch, TokenCall

# The columns that all layers' rows of a token share, as rows of one array. -1 is null.
SAMPLE, POSITION, TOKEN_ID, DOMAIN, DIGEST, PREFIX_DIGEST, PROMPT_TOKENS = range(7)
_PACKED = 1 << 31  # Samples of packed rows are numbered from here on, step by step.


class Tokens(NamedTuple):
    columns: np.ndarray  # [7, tokens]
    real: np.ndarray
    sequences: list[np.ndarray]  # The indices of each whole sequence's tokens, where their ids are known.


class LayerRows(NamedTuple):
    layer: int
    microbatch: int
    columns: np.ndarray
    expert_ids: np.ndarray
    weights: np.ndarray | None
    margins: np.ndarray | None


class TokenBudget:
    """Picks the first `tokens` tokens of a run.

    With a `batch_shape`, those are the first by sample and position, in any mesh and across resumes. Without one, each
    rank keeps the first of its own share. Only the background thread learns how many of them were padding.
    """

    def __init__(self, tokens: int, job: Job, batch_shape: tuple[int, int] | None) -> None:
        self._tokens, self._job, self._batch_shape = tokens, job, batch_shape
        self._kept = Counter[int]()

    def has_tokens_left(self, step: int) -> bool:
        if self._batch_shape:
            return (step - 1) * self._batch_shape[0] * self._batch_shape[1] < self._tokens
        return min(dict(self._kept).values(), default=0) < self.share

    def cut(self, layer: int, columns: np.ndarray, real: np.ndarray) -> np.ndarray:
        """Which of a call's tokens lie within the budget. Padding takes none of it."""
        if self._batch_shape:
            return columns[SAMPLE] * self._batch_shape[1] + columns[POSITION] < self._tokens
        left = self.share - self._kept[layer]
        self._kept[layer] += min(int(real.sum()), left)
        return real.cumsum() - real < left

    @property
    def share(self) -> int:
        """This rank's."""
        ranks = self._job.stage_ranks
        return (self._tokens + ranks - 1 - self._job.rank % ranks) // ranks


class TokenRows:
    def __init__(self, job: Job, metadata: dict[bytes, str], keeps_ids: bool) -> None:
        self.first_step = 1  # Of this job.
        self._job, self._metadata, self._keeps_ids = job, metadata, keeps_ids
        self._domains: dict[str, int] = {}

    def describe(self, step: int, batches: Sequence[Batch]) -> list[Tokens]:
        packed_before = Counter[int | None]()
        return [self._describe(step, batch, packed_before) for batch in batches]

    def sample_numbers(self, indices: np.ndarray, step: int | None = None) -> np.ndarray:
        """They differ between ranks and between jobs, and not between the stages of a pipeline."""
        ranks = self._job.stage_ranks
        return (((step or self.first_step) - 1) << 32) + indices * ranks + self._job.rank % ranks

    def tables(
        self, step: int, calls: Sequence[TokenCall], batches: Sequence[Tokens], budget: TokenBudget | None
    ) -> dict[str, pa.Table]:
        pieces: dict[str, list[LayerRows]] = {"routing": [], "padding_routing": []}
        for call in calls:
            columns, real, _ = batches[call.batch]
            kept = np.zeros(len(real), bool)
            kept[call.counted] = True
            if budget:
                kept &= budget.cut(call.layer, columns, real & kept)
            for table, is_picked in (("routing", kept & real), ("padding_routing", kept & ~real)):
                if is_picked.any():
                    pieces[table].append(_pick(call, columns, slice(None) if is_picked.all() else is_picked))
        return {table: self.table(step, rows) for table, rows in pieces.items() if rows}

    def table(self, step: int, pieces: Sequence[LayerRows]) -> pa.Table:
        """For each token, only the experts that it went to."""
        sizes = [len(piece.expert_ids) for piece in pieces]
        count, columns = sum(sizes), np.concatenate([piece.columns for piece in pieces], axis=1)
        ids = np.concatenate([piece.expert_ids.ravel() for piece in pieces])
        is_used = ids >= 0
        offsets = np.r_[0, np.repeat([piece.expert_ids.shape[1] for piece in pieces], sizes).cumsum()]
        offsets = pa.array(offsets if is_used.all() else np.r_[0, is_used.cumsum()][offsets], pa.int32())
        weights = pa.nulls(count, pa.list_(pa.float32()))
        if all(piece.weights is not None for piece in pieces):
            values = np.concatenate([np.ravel(piece.weights) for piece in pieces])  # type: ignore[arg-type]
            weights = pa.ListArray.from_arrays(offsets, values[is_used])
        margins = np.concatenate(
            [np.full(len(p.expert_ids), np.nan, np.float32) if p.margins is None else p.margins for p in pieces]
        )

        def nullable(column: int) -> pa.Array:
            return pa.array(columns[column], mask=columns[column] < 0)

        rows = {
            "step": np.full(count, step),
            "layer": np.repeat([piece.layer for piece in pieces], sizes),
            "sample": columns[SAMPLE],
            "position": columns[POSITION],
            "expert_ids": pa.ListArray.from_arrays(offsets, ids[is_used]),
            "weights": weights,
            "rank": np.full(count, self._job.rank),
            "ep_group": np.full(count, self._job.ep_group),
            "microbatch": np.repeat([piece.microbatch for piece in pieces], sizes),
            "token_id": nullable(TOKEN_ID) if self._keeps_ids else pa.nulls(count),
            "domain": pa.array(list(self._domains), pa.string()).take(nullable(DOMAIN)),
            "digest": nullable(DIGEST),
            "prefix_digest": nullable(PREFIX_DIGEST),
            "prompt_tokens": nullable(PROMPT_TOKENS),
            "margin": pa.array(margins, mask=~(margins >= 0)),  # Below 0, those scores are not what the router ranks.
        }
        return pa.table(rows).cast(schema.arrow_schema("routing")).replace_schema_metadata(self._metadata)

    def _describe(self, step: int, batch: Batch, packed_before: Counter[int | None]) -> Tokens:
        count = batch.sequences * batch.length
        real = np.ones(count, bool) if batch.real is None else batch.real.ravel().astype(bool)
        row = np.arange(count) // max(batch.length, 1)
        columns = np.full((7, count), -1, np.int64)
        positions = np.arange(batch.length) if batch.positions is None else batch.positions.ravel()
        columns[POSITION] = np.resize(positions, count)
        if batch.token_ids is not None:
            columns[TOKEN_ID] = batch.token_ids.ravel()
        if batch.domains:
            columns[DOMAIN] = np.array([self._domains.setdefault(n, len(self._domains)) for n in batch.domains])[row]

        indices = np.flatnonzero(real)
        starts_row = np.diff(row[indices], prepend=-1) > 0
        starts_again = (columns[POSITION, indices] == 0) & ~starts_row & (batch.packed_in is not None)
        starts = np.flatnonzero(starts_row | starts_again)
        if starts_again.any():  # Padding goes with the sequence before it.
            sequence = np.maximum(np.searchsorted(indices[starts], np.arange(count), "right") - 1, 0)
            columns[SAMPLE] = _PACKED + self.sample_numbers(packed_before[batch.packed_in] + sequence, step)
            packed_before[batch.packed_in] += len(starts)
        elif isinstance(batch.samples, int):
            columns[SAMPLE] = self.sample_numbers(batch.samples + row)
        else:
            columns[SAMPLE] = np.ravel(batch.samples)[row]

        is_known = batch.is_whole and batch.token_ids is not None and self._job.mesh["cp"] == 1
        sequences = [indices[start:stop] for start, stop in pairwise([*starts, len(indices)])] if is_known else []
        sequences = [one for one in sequences if (np.diff(columns[POSITION, one]) == 1).all()]  # Or it is a piece.
        for tokens in sequences:
            prompt = 0 if batch.is_target is None else int(batch.is_target.ravel()[tokens].argmax())
            # No sequence has a loss on its first token.
            columns[DIGEST:, tokens] = sequence_columns(columns[TOKEN_ID, tokens], prompt if prompt > 1 else -1)
        return Tokens(columns, real, sequences)


def sequence_columns(token_ids: np.ndarray, prompt_tokens: int) -> np.ndarray:
    """DIGEST, PREFIX_DIGEST and PROMPT_TOKENS, as a column."""
    digests = (schema.sequence_digest(ids) for ids in (token_ids, token_ids[:-1]))
    return np.array([*(-1 if digest is None else digest for digest in digests), prompt_tokens])[:, None]


def _pick(call: TokenCall, columns: np.ndarray, picked: np.ndarray | slice) -> LayerRows:
    weights = None if call.weights is None else call.weights.reshape(call.expert_ids.shape)[picked]
    margins = None if call.margins is None else call.margins[picked]
    return LayerRows(call.layer, call.microbatch, columns[:, picked], call.expert_ids[picked], weights, margins)
