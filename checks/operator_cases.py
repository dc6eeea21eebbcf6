"""What each operator is checked on: its definition in plain autograd, and ragged, empty or full-size inputs."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moescope.checks.case import Case, Draw
from moescope.checks.routing_cases import dispatch_cases, permute_cases, split_cases
from moescope.planning.errors import InputError
from moescope.trainer.models.deepseek_v2 import keys_and_values, rotate_latent
from moescope.trainer.models.gpt_oss import clamped_swiglu
from moescope.trainer.models.parts import RMSNorm, swiglu
from moescope.trainer.operators import fp8, gemm, libraries
from moescope.trainer.operators.attention import attention
from moescope.trainer.operators.loss import cross_entropy_with_gradients

FUSED = ("rms-norm", "swiglu", "latent-heads")  # These have no kernel of ours: torch.compile writes one.
OPERATORS = (
    *FUSED,
    "cross-entropy",
    "dispatch",
    "permute",
    "split",
    "grouped-gemm",
    "fp8-quantise",
    "fp8-gemm",
    "attention",
)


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
            return dispatch_cases(draw)
        case "latent-heads":
            return _latent_heads(draw)
        case "permute":
            return permute_cases(draw)
        case "split":
            return split_cases(draw)
        case "grouped-gemm":
            return _grouped_gemm(draw)
        case "fp8-quantise":
            return _fp8_quantise(draw)
        case "fp8-gemm":
            return _fp8_gemm(draw)
        case "attention":
            return _attention(draw)
    raise InputError(f"{name} is not an operator. Use {', '.join(OPERATORS)}, or add it to checks/operator_cases.py.")


def _rms_norm(draw: Draw) -> Iterator[Case]:
    norm = RMSNorm(1, eps=0.01)

    def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return torch.func.functional_call(norm, {"weight": weight}, x)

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


def _latent_heads(draw: Draw) -> Iterator[Case]:
    def operator(q: Tensor, kv: Tensor, down: Tensor, angles: tuple[Tensor], interleaved: bool) -> Tensor:
        cos, sin = angles[0].cos(), angles[0].sin()
        rotary = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
        q, k_rope = rotate_latent(q, down[..., -2 * cos.shape[-1] :], rotary, interleaved)
        return torch.cat([q, *keys_and_values(kv, k_rope, q.shape[-1] - k_rope.shape[-1])], -1)

    def definition(q: Tensor, kv: Tensor, down: Tensor, angles: tuple[Tensor], interleaved: bool) -> Tensor:
        def turned(x: Tensor) -> Tensor:
            real, imaginary = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
            result = torch.complex(real.float(), imaginary.float()) * (1j * angles[0]).exp()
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
    ) -> Tensor:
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
        return scores.softmax(-1)[..., : len(at)] @ v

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
