"""Routers' decisions, gathered on the device during a step and made into `load`, `dispatch` and `routing` after it.

A router call costs one small copy. Calls of one shape are then counted together, and no operation here makes the host
wait for the device, as `bincount` would.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from moescope.instrumentation import schema, torch_private
from moescope.instrumentation.job import RankGroup
from moescope.instrumentation.schema import RecordingError

PENDING_IDS = 1 << 20  # How many expert ids may wait on the device to be counted.

# A router call's counts are one row: empty slots, then each expert, then ids past the last expert, then tokens.
_EXPERTS, _INVALID, _TOKENS = slice(1, -2), -2, -1


class RouterCall(NamedTuple):
    """One router call on `len(samples)` sequences of equal length. Stacked, each field gains an axis of calls."""

    layer: Any
    microbatch: Any
    domains: Any
    expert_ids: Any  # [tokens, k]
    mask: Any
    weights: Any
    samples: Any
    positions: Any
    token_ids: Any


def to_host(tensor: Tensor, dtype: torch.dtype, job: RankGroup) -> Tensor:
    """A copy that the caller cannot alter. From a GPU it lands in pinned memory, some time before the step ends."""
    awaited = tensor.is_cuda and tensor.device == job.device  # The writer waits for no other device.
    return tensor.detach().to("cpu", dtype, non_blocking=awaited, copy=True)


class TokenBudget:
    """Picks the first `tokens` tokens of a run.

    With a `batch_shape`, those are the first by sample and position, in any mesh and across resumes. Without one, each
    rank keeps the first of its own share. Only the writer learns how many of them were padding.
    """

    def __init__(self, tokens: int, job: RankGroup, batch_shape: tuple[int, int] | None) -> None:
        self._tokens, self._batch_shape = tokens, batch_shape
        ranks = job.size // job.mesh["pp"]
        self._share = (tokens + ranks - 1 - job.rank % ranks) // ranks
        self._kept = Counter[int]()

    def has_tokens_left(self, step: int) -> bool:
        if self._batch_shape:
            return (step - 1) * self._batch_shape[0] * self._batch_shape[1] < self._tokens
        return min(dict(self._kept).values(), default=0) < self._share

    def cut(self, layers: Sequence[int], samples: np.ndarray, positions: np.ndarray, real: np.ndarray) -> np.ndarray:
        """Which tokens to keep. The arrays are [calls, tokens]."""
        if self._batch_shape:
            return real & (samples * self._batch_shape[1] + positions < self._tokens)
        keep, order = real.copy(), real.cumsum(1)
        for call, layer in enumerate(layers):
            keep[call] &= order[call] <= self._share - self._kept[layer]
            self._kept[layer] += int(keep[call].sum())
        return keep


class StepRouting:
    """The router calls of one step on one rank."""

    def __init__(self, job: RankGroup, num_layers: int, num_experts: int, by_token: bool) -> None:
        self.by_token = by_token
        self._job, self._num_layers, self._num_experts = job, num_layers, num_experts
        self._keys: list[tuple[int, int]] = []  # Each call's layer and microbatch.
        self._counts = [torch.zeros(0, num_experts + 3, dtype=torch.int64, device=job.device)]
        self._stacks: list[RouterCall] = []
        self._pending: list[RouterCall] = []
        self._form: list[Any] | None = None
        self._copies: dict[int, tuple[Tensor, int, Tensor]] = {}

    def add(self, call: RouterCall) -> None:
        layer, microbatch, domains, ids, *rest = call
        form: list[Any] = [ids.shape, ids.device, domains and len(domains)]
        form += map(_size, rest)
        if form != self._form or len(self._pending) * ids.numel() >= PENDING_IDS:
            self._count()
            self._form = form
            _check_sizes(call)
        ids = (ids if ids.dtype == torch.int64 else ids.long()).clamp(-1, self._num_experts)
        copies = [None if value is None else self._copy(value) for value in rest]
        self._pending.append(RouterCall(layer, microbatch, domains and tuple(domains), ids, *copies))
        self._keys.append((layer, microbatch))

    def _copy(self, value: Any) -> Any:
        """The loop may refill its tensors. One that every layer is given, such as the token ids, is copied once."""
        if not isinstance(value, Tensor):
            return tuple(value)
        if value.is_inference() or value.requires_grad:
            return value.detach().clone()
        known = self._copies.get(id(value))
        version = torch_private.tensor_version(value)
        if known is None or known[1] != version:
            known = self._copies[id(value)] = (value, version, value.clone())
        return known[2]

    def _count(self) -> None:
        if not self._pending:
            return
        calls = RouterCall(*zip(*self._pending, strict=True))
        self._pending, self._copies = [], {}
        ids = torch.stack(calls.expert_ids)
        count, tokens, _ = ids.shape
        slots, counts = ids + 1, ids.new_zeros(count, self._num_experts + 3)
        if calls.mask[0] is None:
            counts[:, _TOKENS].fill_(tokens)
        else:
            mask = torch.stack(calls.mask).view(count, tokens).to(ids.device, torch.bool, non_blocking=ids.is_cuda)
            slots *= mask[:, :, None]
            counts[:, _TOKENS] = mask.sum(1)
        slots = slots.flatten(1)
        counts.scatter_add_(1, slots, slots.new_ones(1).expand_as(slots))
        self._counts.append(counts.to(self._job.device))  # A model may be spread over several devices of one process.
        if self.by_token and tokens:
            dtypes = (torch.bool, torch.float32, torch.int64, torch.int32, torch.int32)
            stacked = map(
                self._stack, (calls.mask, calls.weights, calls.samples, calls.positions, calls.token_ids), dtypes
            )
            host_ids = to_host(ids, torch.int16, self._job)
            self._stacks.append(RouterCall(calls.layer, calls.microbatch, calls.domains, host_ids, *stacked))

    def _stack(self, values: Sequence[Any], dtype: torch.dtype) -> Tensor | None:
        if isinstance(values[0], Tensor):
            return to_host(torch.stack(list(values)), dtype, self._job)
        return None if values[0] is None else torch.tensor(values, dtype=dtype, device="cpu")

    def end(self, step: int, sampled: bool, budget: TokenBudget | None) -> Callable[[], dict[str, pa.Table]]:
        """Every rank calls this, even one that routed nothing. The writer calls what it returns."""
        self._count()
        job, counts = self._job, torch.cat(self._counts)
        layers, microbatches = np.array(self._keys, np.int64).reshape(-1, 2).T.copy()
        index = torch.from_numpy(layers)
        index = index.pin_memory().to(job.device, non_blocking=True) if counts.is_cuda else index
        summed = job.start_sum(counts.new_zeros(self._num_layers, counts.shape[1]).index_add_(0, index, counts))
        by_call = to_host(counts, torch.int64, job) if sampled else None
        self._counts = []

        def rows() -> dict[str, pa.Table]:
            load = summed().numpy()
            if len(wrong := np.flatnonzero(load[:, _INVALID])):
                raise RecordingError(
                    f"step {step}, layer {wrong[0]}: {load[wrong[0], _INVALID]} expert id(s) are past the last of "
                    f"num_experts = {self._num_experts}. Give the model's number of experts, and ids that count from 0."
                )
            tables = {}
            if job.rank == 0:
                routed = np.flatnonzero(load[:, _TOKENS])
                tables["load"] = _by_expert("load", load[routed], step, routed)
            if by_call is not None:
                keys = (step, microbatches, layers, job.ep_group, job.rank)
                tables["dispatch"] = _by_expert("dispatch", by_call.numpy(), *keys)
            if self._stacks:
                tables["routing"] = pa.concat_tables(_by_token(calls, step, job, budget) for calls in self._stacks)
            return tables

        return rows


def _size(value: Any) -> Any:
    if value is None:
        return None
    return value.shape if isinstance(value, Tensor) else len(value)


def _check_sizes(call: RouterCall) -> None:
    tokens = len(call.expert_ids)
    sequences = 1 if call.samples is None else len(call.samples)
    allowed = {"mask": [tokens], "token_ids": [tokens], "weights": [call.expert_ids.numel()]}
    allowed["positions"] = [tokens, tokens // max(sequences, 1)]
    given = {name: getattr(call, name) for name in allowed}
    wrong = [name for name, sizes in allowed.items() if given[name] is not None and given[name].numel() not in sizes]
    if tokens and (not sequences or tokens % sequences):
        wrong.append("samples")
    if call.domains is not None and len(call.domains) != sequences:
        wrong.append("domains")
    if wrong:
        raise RecordingError(
            f"layer {call.layer}: the size of `{wrong[0]}` does not fit {tokens} tokens. Give a weight for each id; a "
            "mask, token id and position for each token; and a sample and domain for each sequence."
        )


def _by_expert(table: str, counts: np.ndarray, *keys: int | np.ndarray) -> pa.Table:
    assignments = counts[:, _EXPERTS]
    rows, experts = assignments.shape
    columns = [np.repeat(key, experts if isinstance(key, np.ndarray) else rows * experts) for key in keys]
    columns += [np.tile(np.arange(experts), rows), assignments.ravel(), np.repeat(counts[:, _TOKENS], experts)]
    return schema.from_columns(table, columns)


def _by_token(calls: RouterCall, step: int, job: RankGroup, budget: TokenBudget | None) -> pa.Table:
    """Stacked calls as rows: no padding, and for each token only the experts that it went to."""
    count, tokens, slots = calls.expert_ids.shape
    samples = calls.samples.numpy().reshape(count, -1)
    sequences, length = samples.shape[1], tokens // samples.shape[1]
    samples = samples.repeat(length, 1)
    positions = np.arange(length)[None] if calls.positions is None else calls.positions.numpy().reshape(count, -1)
    positions = np.tile(positions, (count // len(positions), tokens // positions.shape[1]))
    real = np.ones((count, tokens), bool) if calls.mask is None else calls.mask.numpy().reshape(count, tokens)
    kept = np.flatnonzero(budget.cut(calls.layer, samples, positions, real) if budget else real)
    pick = slice(None) if len(kept) == real.size else kept

    ids = calls.expert_ids.numpy().reshape(-1, slots)[pick]
    full = ids.min(initial=0) >= 0
    used = slice(None) if full else (ids >= 0).ravel()
    offsets = pa.array(np.arange(len(ids) + 1) * slots if full else np.r_[0, (ids >= 0).sum(1).cumsum()], pa.int32())
    weights = pa.nulls(len(ids), pa.list_(pa.float32()))
    if calls.weights is not None:
        weights = pa.ListArray.from_arrays(offsets, calls.weights.numpy().reshape(-1, slots)[pick].ravel()[used])
    token_ids = pa.nulls(len(ids), pa.int32()) if calls.token_ids is None else calls.token_ids.numpy().ravel()[pick]
    names = pa.array([name for domains in calls.domains for name in domains or [None] * sequences], pa.string())
    layers, microbatches = (np.array(key, np.int32).repeat(tokens)[pick] for key in (calls.layer, calls.microbatch))
    steps, *origin = (np.full(len(ids), key, np.int32) for key in (step, job.rank, job.ep_group))
    columns = [steps, layers, samples.ravel()[pick], positions.ravel()[pick]]
    columns += [pa.ListArray.from_arrays(offsets, ids.ravel()[used]), weights, *origin, microbatches, token_ids]
    return schema.from_columns("routing", [*columns, names.take(kept // length)])
