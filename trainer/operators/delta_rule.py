"""The gated delta rule (arXiv:2412.06464). For each head, with q and k scaled to unit length and from a state S = 0:

    S ← decay · S;    S ← S + write · k (v − Sᵀk)ᵀ;    out = Sᵀq / √key_dim

On a GPU flash-linear-attention runs it, if it is installed. Both it and the reference save only their inputs, and
run their forward again in the backward.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moescope.instrumentation import torch_private
from moescope.planning.families.qwen3_5_moe import CHUNK
from moescope.trainer.operators.custom import custom_op
from moescope.trainer.operators.libraries import why_no_fla


def gated_delta_rule(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, write: Tensor) -> Tensor:
    """q and k are [batch, length, key heads, key_dim], v and the result [batch, length, heads, value_dim], and the
    two gates fp32 [batch, length, heads]. Neighbouring heads share a key head."""
    return _GatedDeltaRule.apply(q, k, v, log_decay, write)


def reference(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, write: Tensor) -> Tensor:
    """The chunked form, in fp32: products within each chunk, and a loop that only carries the state between them."""
    length, size = q.shape[1], min(CHUNK, q.shape[1])

    def in_chunks(x: Tensor) -> Tensor:
        """[chunks, batch, heads, size, features]. The padding writes nothing."""
        return F.pad(x.float(), (0, 0, 0, 0, 0, -length % size)).unflatten(1, (-1, size)).permute(1, 0, 3, 2, 4)

    queries, keys = in_chunks(_unit_length(q)) * q.shape[-1] ** -0.5, in_chunks(_unit_length(k))
    values, write = in_chunks(v), in_chunks(write[..., None])
    log_decay = in_chunks(log_decay[..., None])
    so_far = log_decay.cumsum(dim=-2).exp()  # The decay since the chunk began.
    # The decay from each token to each later one. Differences of the running sum would lose digits.
    between = log_decay.expand(-1, -1, -1, -1, size).tril(-1).cumsum(dim=-2).exp().tril()
    # What a token writes depends on what those before it in the chunk wrote, which is a triangular system.
    overlaps = (write * keys) @ keys.mT * between
    solved = torch.linalg.solve_triangular(overlaps, torch.eye(size, device=q.device), upper=False, unitriangular=True)
    written, erased = solved @ (write * values), solved @ (write * keys * so_far)
    scores, queries = queries @ keys.mT * between, queries * so_far
    keys, whole = keys * between[..., -1, :, None], so_far[..., -1:, :]

    state, outputs = values.new_zeros(*values.shape[1:3], q.shape[-1], v.shape[-1]), []
    for query, key, score, new, old, decay in zip(queries, keys, scores, written, erased, whole, strict=True):
        correction = new - old @ state
        outputs.append(query @ state + score @ correction)
        state = decay * state + key.mT @ correction
    return torch.cat(outputs, dim=2)[:, :, :length].transpose(1, 2).to(v.dtype)


def _unit_length(x: Tensor) -> Tensor:
    return x.float() * (x.float().square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt()


def uses_library(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype != torch.float32 and why_no_fla(device) is None


def _run(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, write: Tensor) -> Tensor:
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
    if not uses_library(q.device, q.dtype):
        return reference(q, k, v, log_decay, write)
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return chunk_gated_delta_rule(q, k, v, g=log_decay, beta=write.to(q.dtype), use_qk_l2norm_in_kernel=True)[0]


@custom_op("gated_delta_rule", lambda q, k, v, *_: v.new_empty(v.shape))
def _forward(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, write: Tensor) -> Tensor:
    return _run(q, k, v, log_decay, write).contiguous()


@custom_op("gated_delta_rule_backward", lambda grad, inputs: [x.new_empty(x.shape) for x in inputs])
def _backward(grad: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    with torch_private.autograd_in_operator():
        leaves = [x.detach().requires_grad_() for x in inputs]
        return [gradient.contiguous() for gradient in torch.autograd.grad(_run(*leaves), leaves, grad)]


class _GatedDeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, write: Tensor) -> Tensor:
        ctx.save_for_backward(q, k, v, log_decay, write)
        return _forward(q, k, v, log_decay, write)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(_backward(grad, list(ctx.saved_tensors)))
