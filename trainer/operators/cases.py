"""What each operator is checked on: its definition in plain autograd, and ragged, empty or full-size inputs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moescope.planning.errors import InputError
from moescope.planning.split import best_split
from moescope.trainer.operators import dispatch, fp8, gemm, libraries, permute
from moescope.trainer.operators.attention import attention
from moescope.trainer.operators.dispatch import ExpertLayout, Message
from moescope.trainer.operators.latent import latent_heads
from moescope.trainer.operators.loss import cross_entropy_with_gradients
from moescope.trainer.operators.norm import rms_norm
from moescope.trainer.operators.permute import Permutation
from moescope.trainer.operators.split import Slots, make_slots, split_assignments
from moescope.trainer.operators.swiglu import clamped_swiglu, swiglu

OPERATORS = (
    "rms-norm",
    "swiglu",
    "cross-entropy",
    "dispatch",
    "permute",
    "split",
    "grouped-gemm",
    "latent-heads",
    "fp8-quantise",
    "fp8-gemm",
    "attention",
)


@dataclass(frozen=True, slots=True)
class Case:
    """Both functions take `inputs`. Their results are compared, and the gradients of the inputs that want one."""

    label: str
    operator: Callable[..., Any]
    definition: Callable[..., Any]
    inputs: tuple[Any, ...]
    tolerance: float = 0.0  # Where the operator is less exact than its inputs' dtype.
    exact: bool = False  # For indices, of which one wrong is too many.


@dataclass(frozen=True, slots=True)
class Draw:
    """Makes inputs. With `tokens` the cases have that many, at a released model's widths; else they are awkward."""

    device: torch.device
    dtype: torch.dtype
    tokens: int = 0

    def normal(self, *shape: int, std: float = 1.0, grad: bool = True) -> Tensor:
        return (torch.randn(shape, device=self.device) * std).to(self.dtype).requires_grad_(grad)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, device=self.device)

    def lossless(self, *shape: int) -> Tensor:
        """±448 × 2^e, which FP8 holds exactly. Rows, columns and blocks all differ in e, so a misread scale shows."""
        *stack, rows, columns = shape
        down = self.integers(0, 3, *stack, rows, 1) + torch.arange(rows, device=self.device)[:, None] // 128 % 3
        across = self.integers(0, 3, columns) + torch.arange(columns, device=self.device) // 128 % 3
        exponent = down + across + self.integers(0, 3, *shape) - 18.0
        return ((self.integers(0, 2, *shape) * 2 - 1) * 448 * exponent.exp2()).to(self.dtype)


def cases(name: str, draw: Draw) -> Iterator[Case]:
    torch.manual_seed(0)
    match name:
        case "rms-norm":
            return _rms_norm(draw)
        case "swiglu":
            return _swiglu(draw)
        case "cross-entropy":
            return _cross_entropy(draw)
        case "dispatch":
            return _dispatch(draw)
        case "latent-heads":
            return _latent_heads(draw)
        case "permute":
            return _permute(draw)
        case "split":
            return _split(draw)
        case "grouped-gemm":
            return _grouped_gemm(draw)
        case "fp8-quantise":
            return _fp8_quantise(draw)
        case "fp8-gemm":
            return _fp8_gemm(draw)
        case "attention":
            return _attention(draw)
    raise InputError(f"{name} is not an operator. Use {', '.join(OPERATORS)}, or add it to trainer/operators/cases.py.")


def _rms_norm(draw: Draw) -> Iterator[Case]:
    def definition(x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight

    for shape in [(draw.tokens, 2048), (draw.tokens, 32, 128)] if draw.tokens else [(3, 37, 50), (5, 4100), (0, 8)]:
        yield Case(f"{list(shape)}", rms_norm, definition, (draw.normal(*shape), draw.normal(shape[-1]), 0.01))
    columns = draw.normal(2, draw.tokens or 70, 576)[..., :512]
    yield Case("512 of 576 columns", rms_norm, definition, (columns, draw.normal(512), 0.01))


def _swiglu(draw: Draw) -> Iterator[Case]:
    def plain(gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return gate * gate.sigmoid() * up

    def clamped(gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        gate = gate.clamp(max=1.5)
        return gate * (1.702 * gate).sigmoid() * (up.clamp(-1.5, 1.5) + 1)

    for shape in [(8 * draw.tokens, 1536)] if draw.tokens else [(2, 19, 262), (0, 6)]:
        inputs = (draw.normal(*shape),)
        yield Case(f"{list(shape)}", swiglu, plain, inputs)
        yield Case(f"clamped {list(shape)}", partial(clamped_swiglu, limit=1.5, alpha=1.702), clamped, inputs)


def _cross_entropy(draw: Draw) -> Iterator[Case]:
    def operator(hidden: Tensor, weight: Tensor, targets: Tensor, before: Tensor) -> tuple[Tensor, ...]:
        d_weight = before.clone()
        return *cross_entropy_with_gradients(hidden, weight, targets, 0.3, d_weight), d_weight

    def definition(hidden: Tensor, weight: Tensor, targets: Tensor, before: Tensor) -> tuple[Tensor, ...]:
        logits = hidden.requires_grad_() @ weight.requires_grad_().T
        loss = F.cross_entropy(logits, targets, ignore_index=-1, reduction="sum")
        d_hidden, d_weight = torch.autograd.grad(0.3 * loss, (hidden, weight))
        hidden.requires_grad = weight.requires_grad = False
        return loss, d_hidden, before + d_weight

    # A full-size vocabulary takes minutes on a CPU. The kernel is the same at any width of `hidden`.
    full = draw.tokens, 151936, 2048 if draw.device.type == "cuda" else 8
    normal = partial(draw.normal, grad=False)
    for tokens, vocab, width in [full] if draw.tokens else [(19, 7, 10), (5, 8300, 6), (0, 7, 10)]:
        hidden, weight = normal(tokens, width), normal(vocab, width, std=width**-0.5)
        inputs = hidden, weight, draw.integers(-1, vocab, tokens), normal(vocab, width, std=1e-3).float()
        yield Case(f"{tokens} tokens, {vocab} words", operator, definition, inputs)


def _stable_order(ids: Tensor, groups: int, align: int, rows: int) -> tuple[Permutation, Tensor]:
    """Each group's slots in order and then its padding, a group at a time. Also the groups' ends."""
    sources, ends = ids.new_full((rows,), -1), [0]
    for group in range(groups):
        (chosen,) = (ids.flatten() == group).nonzero(as_tuple=True)
        sources[ends[-1] : ends[-1] + len(chosen)] = chosen
        ends.append(ends[-1] + math.ceil(len(chosen) / align) * align)
    slots = ids.new_full((ids.numel(),), -1)
    slots[sources[sources >= 0]] = (sources >= 0).nonzero().flatten()
    return Permutation(slots.view(ids.shape), sources), ids.new_tensor([*ends[1:-1], rows])


def _permute(draw: Draw) -> Iterator[Case]:
    """There and back, with each group's rows marked by a factor of its own on the way."""

    def operator(x: Tensor, weights: Tensor, ids: Tensor, order: Permutation, factors: Tensor) -> Tensor:
        rows, row_weights = permute.scatter(x, weights, order)
        return permute.gather(rows * factors, row_weights, order)

    def definition(x: Tensor, weights: Tensor, ids: Tensor, order: Permutation, factors: Tensor) -> Tensor:
        return x * (weights * (ids + 1)).sum(1, keepdim=True)

    def unweighted(x: Tensor, ids: Tensor, order: Permutation, factors: Tensor) -> Tensor:
        rows = permute.scatter_tokens(x, order.sources, ids.shape[1])
        return permute.gather_tokens(rows * factors, order.slots, None)

    def unweighted_definition(x: Tensor, ids: Tensor, order: Permutation, factors: Tensor) -> Tensor:
        return x * (ids + 1).sum(1, keepdim=True)

    for tokens, width, k, groups, align in (
        [(draw.tokens, 2048, 8, 128, 1)] if draw.tokens else [(37, 50, 3, 6, 1), (5, 1030, 2, 4, 8), (0, 8, 2, 4, 8)]
    ):
        x, ids = draw.normal(tokens, width), draw.integers(-1, groups, tokens, k)
        ids = ids.masked_fill(ids == 1, -1)
        order, ends = _stable_order(ids, groups, align, ids.numel() + groups * (align - 1))
        factors = torch.searchsorted(ends, torch.arange(len(order.sources), device=x.device), right=True)[:, None] + 1
        yield Case(f"weighted, {tokens} tokens", operator, definition, (x, draw.normal(tokens, k), ids, order, factors))
        yield Case(f"unweighted, {tokens} tokens", unweighted, unweighted_definition, (x.detach(), ids, order, factors))


def _dispatch(draw: Draw) -> Iterator[Case]:
    """A rank's counts, its message to all ranks and that message's gradient, and how rank 1 orders what it receives."""

    def counts_of(places: Tensor, layout: ExpertLayout) -> Tensor:
        hits = F.one_hot(places + 1, layout.ranks * layout.per_rank + 1)[..., 1:].unflatten(-1, (layout.ranks, -1))
        return torch.cat([hits.sum((0, 1)), hits.amax((1, 3)).sum(0)[:, None]], 1)

    def send(x: Tensor, weights: Tensor, ids: Tensor, places: Tensor, layout: ExpertLayout, rows: int) -> Any:
        counts = ids.new_empty(layout.ranks, layout.per_rank + 1, dtype=torch.int32)
        columns = Message(x.shape[1], ids.shape[1])
        dispatch.count_by_rank(ids, layout, counts)
        slots, sources = dispatch.sort_by_rank(ids, layout, counts)
        message = dispatch.pack(x, weights.float(), ids, layout, sources[:rows])
        contents = columns.tokens(message), columns.weights(message), columns.places(message)
        by_expert = dispatch.count(ids, layout.ranks * layout.per_rank, pieces=2)
        return counts, by_expert, *contents, *dispatch.pack_backward(message, slots, columns)

    def sent(x: Tensor, weights: Tensor, ids: Tensor, places: Tensor, layout: ExpertLayout, rows: int) -> Any:
        visits = torch.stack([(places // layout.per_rank == rank).any(1) for rank in range(layout.ranks)])
        token, copies = visits.nonzero()[:, 1], visits.sum(0)[:, None]
        experts = layout.ranks * layout.per_rank
        by_expert = torch.stack([(half.flatten() + 1).bincount(minlength=experts + 1)[1:] for half in ids.chunk(2)])
        return (
            counts_of(places, layout),
            by_expert,
            x[token],
            weights[token],
            places[token],
            x * copies,
            weights * copies,
        )

    def receive(places: Tensor, layout: ExpertLayout, counts: Tensor, align: int) -> Any:
        order, ends = dispatch.sort_by_expert(places.float(), layout, 1, counts, places.numel(), align)
        return *order, ends

    def received(places: Tensor, layout: ExpertLayout, counts: Tensor, align: int) -> Any:
        rows = (places.numel() + layout.per_rank * (align - 1)) // align * align
        order, ends = _stable_order(places - layout.per_rank, layout.per_rank, align, rows)
        return *order, ends

    for tokens, width, k, ranks, per_rank, align in (
        [(draw.tokens, 2048, 6, 8, 8, 1)] if draw.tokens else [(38, 50, 3, 3, 3, 1), (1400, 3, 3, 2, 2, 128)]
    ):
        ids = draw.integers(-1, ranks * per_rank, tokens, k)
        table = torch.randperm(ranks * per_rank, device=draw.device)
        layout, places = ExpertLayout(ranks, per_rank, table), table[ids].masked_fill(ids < 0, -1)
        x, weights = draw.normal(tokens, width, grad=False), draw.normal(tokens, k, grad=False)
        rows = int(counts_of(places, layout)[:, -1].sum())
        yield Case(f"send {tokens} tokens", send, sent, (x, weights, ids, places, layout, rows))
        arrived = places[(places // per_rank == 1).any(1)]
        senders = arrived.tensor_split([0] * (ranks - 2) + [len(arrived) // 9])
        counts = torch.stack([counts_of(from_one, layout)[1] for from_one in senders]).int()
        inputs = arrived, ExpertLayout(ranks, per_rank), counts, align
        yield Case(f"receive {len(arrived)} tokens", receive, received, inputs, exact=True)


def _latent_heads(draw: Draw) -> Iterator[Case]:
    def operator(q: Tensor, kv: Tensor, down: Tensor, angles: tuple[Tensor], interleaved: bool) -> Tensor:
        cos, sin = angles[0].cos(), angles[0].sin()
        rotary = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
        return torch.cat(latent_heads(q, kv, down[..., -2 * cos.shape[-1] :], rotary, interleaved), -1)

    def definition(q: Tensor, kv: Tensor, down: Tensor, angles: tuple[Tensor], interleaved: bool) -> Tensor:
        def turned(x: Tensor) -> Tensor:
            real, imaginary = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
            result = torch.complex(real, imaginary) * (1j * angles[0]).exp()
            return torch.cat([result.real, result.imag], -1).expand(*q.shape[:3], -1)

        rotary = 2 * angles[0].shape[-1]
        plain = q.shape[-1] - rotary
        k = kv[..., :plain], turned(down[:, :, None, -rotary:])
        return torch.cat([q[..., :plain], turned(q[..., plain:]), *k, kv[..., plain:]], -1)

    for batch, length, heads, plain, rotary, value, interleaved in (
        [(1, draw.tokens, 16, 128, 64, 128, True)]
        if draw.tokens
        else [(2, 3, 19, 5, 6, 7, True), (1, 2, 1, 16, 8, 9, False)]
    ):
        q, kv = draw.normal(batch, length, heads, plain + rotary), draw.normal(batch, length, heads, plain + value)
        angles = (torch.randn(length, 1, rotary // 2, device=draw.device),)
        inputs = q, kv, draw.normal(batch, length, 32 + rotary), angles, interleaved
        yield Case(f"{heads} heads", operator, definition, inputs)


def _three_products(x: Tensor, weight: Tensor, grad: Tensor, before: Tensor, ends: Tensor | None) -> tuple[Tensor, ...]:
    """A projection's output, its input's gradient, and its weight's gradient added to an earlier one."""
    split = [len(x)] if ends is None else ends.diff(prepend=ends.new_zeros(1)).tolist()
    groups = zip(x.split(split), weight[None] if ends is None else weight, grad.split(split), strict=True)
    y, d_x, d_weight = zip(*((rows @ w.T, g @ w, g.T @ rows) for rows, w, g in groups), strict=True)
    return torch.cat(y), torch.cat(d_x), before + torch.stack(d_weight).view(before.shape)


def _projections(
    draw: Draw, operator: Callable[..., Any], make: Callable[..., Tensor], awkward: list[list[int]], tolerance: float
) -> Iterator[Case]:
    full = [[draw.tokens], [2 * draw.tokens, 0, draw.tokens]]
    out, width = (1536, 2048) if draw.tokens else (136, 264)
    for split in full if draw.tokens else awkward:
        shape = (len(split), out, width) if len(split) > 1 else (out, width)
        ends = torch.tensor(split, device=draw.device).cumsum(0, dtype=torch.int32) if len(split) > 1 else None
        inputs = make(sum(split), width), make(*shape), make(sum(split), out), make(*shape).float(), ends
        yield Case(f"{sum(split)} rows in {len(split)}", operator, _three_products, inputs, tolerance)


def _split(draw: Draw) -> Iterator[Case]:
    """All ranks' ids at once. Each must reach its own expert, and the busiest rank have what planning says is least."""

    def operator(ids: Tensor, counts: Tensor, slots: Slots) -> tuple[Tensor, Tensor]:
        ranks, seen = len(ids), counts.new_empty(counts.shape[1] + slots.spare)
        chosen = torch.stack([split_assignments(ids[rank], counts, slots, rank, seen) for rank in range(ranks)])
        chosen = chosen.clamp(-1, slots.held.size - 1)  # When kernels are only compiled, it is left unwritten.
        served = F.one_hot(chosen // slots.held.shape[1] + 1, ranks + 1).flatten(0, -2).sum(0)[1:]
        return F.pad(slots.experts.flatten(), (0, 1), value=-1)[chosen], served.max()

    def definition(ids: Tensor, counts: Tensor, slots: Slots) -> tuple[Tensor, Tensor]:
        return ids, ids.new_tensor(best_split(counts.sum(0, keepdim=True).cpu().numpy(), slots.held).max())

    for ranks, homes, spare, tokens in [(64, 4, 1, draw.tokens)] if draw.tokens else [(3, 2, 2, 37), (2, 3, 1, 0)]:
        experts = torch.arange(ranks * homes).view(ranks, homes)
        held = torch.cat([experts, experts.roll(1, 0)[:, :spare]], 1).numpy()
        ids = torch.minimum(*draw.integers(-1, ranks * homes, 2, ranks, tokens, 2))  # Low ids are likelier.
        counts = (ids.flatten(1)[:, :, None] == experts.flatten().to(draw.device)).sum(1).int()
        inputs = ids, counts, make_slots(held, spare, draw.device)
        yield Case(f"{ranks} ranks, {spare} spare, {tokens} tokens", operator, definition, inputs)


def _grouped_gemm(draw: Draw) -> Iterator[Case]:
    def operator(x: Tensor, weight: Tensor, grad: Tensor, before: Tensor, ends: Tensor | None) -> tuple[Tensor, ...]:
        gemm.add_weight_grad(total := before.clone(), grad, x, ends)
        return gemm.matmul(x, weight, ends), gemm.matmul(grad, weight.mT, ends), total

    return _projections(draw, operator, partial(draw.normal, grad=False), [[151], [0, 3, 0, 141, 0], [0, 0]], 0)


def _fp8_gemm(draw: Draw) -> Iterator[Case]:
    def operator(x: Tensor, weight: Tensor, grad: Tensor, before: Tensor, ends: Tensor | None) -> tuple[Tensor, ...]:
        fp8.add_weight_grad(total := before.clone(), grad, x, ends)
        forward, backward = fp8.quantise(weight, fp8.BLOCK), fp8.quantise(weight.mT, fp8.BLOCK)
        return fp8.matmul(x, forward, ends), fp8.matmul(grad, backward, ends), total

    accumulator = 2e-3 if draw.device.type == "cuda" else 0
    return _projections(draw, operator, draw.lossless, [[151], [0, 256, 0, 128, 0], [0, 0]], accumulator)


def _fp8_quantise(draw: Draw) -> Iterator[Case]:
    def operator(x: Tensor, block_rows: int, power_of_two: bool, column_major: bool = False) -> tuple[Tensor, Tensor]:
        quantised = fp8.quantise(x, block_rows, power_of_two, column_major)
        return quantised.values, quantised.scales

    def definition(x: Tensor, block_rows: int, power_of_two: bool) -> tuple[Tensor, Tensor]:
        amax = F.max_pool2d(x.float().abs()[None], (block_rows, 128), ceil_mode=True)[0]
        scales = amax * (1 / 448)
        if power_of_two or libraries.power_of_two_scales(x.device):
            scales = scales.double().log2().ceil().exp2().float()
        spread = scales.repeat_interleave(block_rows, -2).repeat_interleave(128, -1)[..., : x.shape[-2], : x.shape[-1]]
        return (x.float() * spread.reciprocal()).to(torch.float8_e4m3fn), scales

    # The interpreter misrounds casts to FP8, so it gets values that need no rounding.
    make = draw.lossless if libraries.INTERPRETED else partial(draw.normal, grad=False)
    x, weight = (make(draw.tokens, 2048), make(2, 1536, 2048)) if draw.tokens else (make(150, 300), make(2, 130, 260))
    for label, inputs in {"1×128": (x, 1, False), "128×1": (x.T, 1, True), "128×128": (weight, 128, True)}.items():
        yield Case(f"{label}, power of two" if inputs[2] else label, operator, definition, inputs)
    yield Case("128×128 transposed", operator, definition, (weight.mT, 128, False))
    yield Case("128×1, column-major", partial(operator, column_major=True), definition, (x.T, 1, True))


def _attention(draw: Draw) -> Iterator[Case]:
    def definition(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        window: int | None,
        sinks: Tensor | None,
        documents: Tensor | None,
        blocks: Tensor | None,
        block_size: int,
    ) -> tuple[Tensor, Tensor]:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        at = torch.arange(q.shape[2], device=q.device)
        seen = (at <= at[:, None]) & (at > at[:, None] - (window or len(at)))
        if documents is not None:
            seen = seen & (documents[:, None, :, None] == documents[:, None, None])
        if blocks is not None:
            seen = seen & blocks[..., at // block_size]
        scores = (q @ k.mT * scale).masked_fill(~seen, -math.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(*q.shape[:3], 1)], -1)
        return scores.softmax(-1)[..., : len(at)] @ v, scores.logsumexp(-1).detach()

    batch, length, block_size = (1, draw.tokens, 128) if draw.tokens else (2, 75, 32)
    # Query heads, key heads, key width, value width: Qwen3, DeepSeek-V2 and GPT-OSS, or none at all.
    qwen, deepseek, gpt_oss = (
        [(32, 4, 128, 128), (16, 16, 192, 128), (64, 8, 64, 64)]
        if draw.tokens
        else [(2, 1, 16, 16), (1, 1, 24, 10), (4, 2, 6, 20)]
    )
    documents = (draw.integers(0, length // 3, batch, length) == 0).cumsum(1)
    blocks = draw.integers(0, 2, batch, qwen[0], length, length // block_size + 1).bool()
    blocks[..., 0] = True
    with_documents = None, None, documents, None, 1
    for label, (heads, key_heads, width, value_width), options in [
        ("causal", qwen, (None, None, None, None, 1)),
        ("latent, documents", deepseek, with_documents),
        ("window, sinks", gpt_oss, (128 if draw.tokens else 21, draw.normal(gpt_oss[0]), None, None, 1)),
        ("chosen blocks", qwen, (None, None, None, blocks, block_size)),
        ("Qwen3.5's wide heads, documents", (16, 2, 256, 256) if draw.tokens else (1, 1, 256, 256), with_documents),
    ]:
        shapes = (heads, width), (key_heads, width), (key_heads, value_width)
        q, k, v = (draw.normal(batch, length, *shape).transpose(1, 2) for shape in shapes)
        yield Case(label, attention, definition, (q, k, v, width**-0.5, *options))
