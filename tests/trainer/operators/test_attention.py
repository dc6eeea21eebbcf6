import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from moescope.checks import operators as check
from moescope.checks.operator_cases import Case, Draw, cases
from moescope.trainer.operators import attention as operator
from moescope.trainer.operators.attention import attend, attend_backward, merge
from moescope.trainer.operators.attention_mask import Mask


def ring_matches_whole(window, masked):
    """Uneven blocks, each against every other, so that some queries see nothing of a block and some blocks nothing."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, heads, 45, width, requires_grad=True) for heads, width in ((2, 8), (1, 8), (1, 6)))
    documents, at = (torch.rand(2, 45) < 0.1 * masked).cumsum(1), torch.arange(45)
    seen = (at <= at[:, None]) & (at > at[:, None] - (window or 45)) & (documents[:, :, None] == documents[:, None])
    whole = F.scaled_dot_product_attention(q, k, v, seen[:, None], scale=0.4, enable_gqa=True)
    d_out = torch.randn(whole.shape)
    expected = torch.autograd.grad(whole, (q, k, v), d_out)

    q, k, v, blocks = q.detach(), k.detach(), v.detach(), [slice(*ends) for ends in pairwise([0, 5, 39, 45])]
    grads = [torch.zeros_like(x) for x in (q, k, v)]
    for i in blocks:
        masks = [Mask(i.start - j.start, window, *(documents[:, at] for at in (i, j) if masked)) for j in blocks]
        out, lse = torch.zeros_like(whole[:, :, i]), torch.full(whole[:, :, i].shape[:3], -torch.inf)
        for j, mask in reversed(list(zip(blocks, masks, strict=True))):
            out, lse = merge(out, lse, *attend(q[:, :, i], k[:, :, j], v[:, :, j], 0.4, mask))
        torch.testing.assert_close(out, whole[:, :, i])
        for j, mask in zip(blocks, masks, strict=True):
            shares = attend_backward(d_out[:, :, i], q[:, :, i], k[:, :, j], v[:, :, j], out, lse, 0.4, mask)
            for grad, place, share in zip(grads, (i, j, j), shares, strict=True):
                grad[:, :, place] += share
    torch.testing.assert_close(grads, list(expected))


@pytest.mark.parametrize(("window", "masked"), [(None, False), (9, False), (None, True), (9, True)])
def test_blocks_merge_into_the_whole_attention_and_its_gradients(window, masked):
    ring_matches_whole(window, masked)


@given(st.integers(-9, 9), st.none() | st.integers(1, 12), st.integers(1, 6), st.integers(1, 6))
def test_a_masks_shortcuts_agree_with_its_definition(offset, window, queries, keys):
    mask = Mask(offset, window)
    seen = torch.tensor([[0 <= i + offset - j < (window or 99) for j in range(keys)] for i in range(queries)])
    assert torch.equal(mask.visible(queries, keys, "cpu")[0, 0], seen)
    assert mask.hides_all(queries, keys) == (not seen.any())
    if (causal := mask.plain(queries, keys)) is not None:
        assert torch.equal(seen, torch.ones_like(seen).tril() if causal else torch.ones_like(seen))


def on_gpu(*shape, dtype=torch.bfloat16):
    return SimpleNamespace(shape=shape, dtype=dtype, is_cuda=True, device=None)


@pytest.mark.parametrize(
    ("mask", "widths", "needs_lse", "without_library", "with_library"),
    [
        (Mask(), (128, 128), False, "sdpa", "flash-attn-4"),
        (Mask(), (192, 128), False, "sdpa", "flash-attn-4"),
        (Mask(), (64, 64), True, "triton", "flash-attn-4"),
        (Mask(0, window=9), (64, 64), False, "triton", "flash-attn-4"),
        (Mask(3, window=9), (64, 64), True, "triton", "triton"),  # A ring's hop with a window.
        (Mask(), (16, 16), False, "triton", "triton"),
    ],
)
def test_a_gpu_takes_the_first_library_that_has_the_mask(
    monkeypatch, mask, widths, needs_lse, without_library, with_library
):
    q, v = on_gpu(1, 2, 64, widths[0]), on_gpu(1, 2, 64, widths[1])
    for installed, expected in ((False, without_library), (True, with_library)):
        monkeypatch.setattr(operator, "has_flash_attention", lambda _, installed=installed: installed)
        assert operator.choose(q, q, v, mask, needs_lse) == expected
        assert operator.choose(on_gpu(*q.shape, dtype=torch.float32), q, v, mask, needs_lse) == "triton"


class FlashAttention4:
    """Stands in for flash_attn.cute.interface, with the argument names, layouts and masks of its release 4.0.0b43."""

    def __init__(self):
        self.calls = []

    def _flash_attn_fwd(self, q, k, v, *, softmax_scale, return_lse, **mask):
        self.calls.append("forward")
        assert return_lse
        scores = self.scores(q, k, softmax_scale, **mask)
        out = scores.softmax(-1) @ self.by_head(v, q)
        return out.transpose(-3, -2).contiguous(), scores.logsumexp(-1), None, None, None

    def _flash_attn_bwd(self, q, k, v, out, dout, lse, *, softmax_scale, **mask):
        """As the library does, it takes the probabilities from `lse`, and their normalisation from `out`."""
        self.calls.append("backward")
        weights = (self.scores(q, k, softmax_scale, **mask) - lse[..., None]).exp()
        queries, keys, values, out, dout = (self.by_head(x, q) for x in (q, k, v, out, dout))
        d_scores = weights * (dout @ values.mT - (dout * out).sum(-1, keepdim=True)) * softmax_scale
        gradients = d_scores @ keys, d_scores.mT @ queries, weights.mT @ dout
        return [
            gradient.transpose(-3, -2).unflatten(-2, (x.shape[-2], -1)).sum(-2).contiguous()
            for gradient, x in zip(gradients, (q, k, v), strict=True)
        ]

    def by_head(self, x, q):
        return x.repeat_interleave(q.shape[-2] // x.shape[-2], -2).transpose(-3, -2)

    def scores(
        self, q, k, scale, causal, window_size_left=None, window_size_right=None, cu_seqlens_q=None, cu_seqlens_k=None,
        max_seqlen_q=None, max_seqlen_k=None,
    ):  # fmt: skip
        queries, keys = q.shape[-3], k.shape[-3]
        behind = torch.arange(queries)[:, None] + keys - queries - torch.arange(keys)
        seen = (behind >= 0) | (not causal)
        if window_size_left is not None:
            seen &= (behind <= window_size_left) & (behind >= -window_size_right)
        assert q.ndim == (4 if cu_seqlens_q is None else 3)
        if cu_seqlens_q is not None:
            lengths = cu_seqlens_q.diff()
            assert cu_seqlens_q.dtype == torch.int32 and torch.equal(cu_seqlens_q, cu_seqlens_k)
            assert cu_seqlens_q[0] == 0 and lengths.max() <= min(max_seqlen_q, max_seqlen_k)
            seen &= torch.block_diag(*(torch.ones(length, length, dtype=torch.bool) for length in lengths))
        return (self.by_head(q, q) @ self.by_head(k, q).mT * scale).masked_fill(~seen, -torch.inf)


@pytest.fixture
def flash_attention_4(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn.cute.interface", library := FlashAttention4())
    monkeypatch.setattr(operator, "choose", lambda *_, **__: "flash-attn-4")
    return library


@pytest.mark.parametrize("label", ["causal", "latent, documents", "window, sinks"])
def test_flash_attention_4_serves_windows_sinks_and_packed_documents(label, flash_attention_4):
    case = next(case for case in cases("attention", Draw(check.CPU, torch.float32, tokens=150)) if case.label == label)
    assert check.error(case, case.operator) < 1e-5
    assert flash_attention_4.calls == ["forward", "backward"]


def test_flash_attention_4_keeps_rows_apart_under_all_three_masks_at_once(flash_attention_4):
    """The first row is one document with id 0, as the second row's first is."""
    definition = next(cases("attention", Draw(check.CPU, torch.float32))).definition
    q, k, v = (torch.randn(3, heads, 11, 64, requires_grad=True) for heads in (4, 2, 2))
    documents = torch.tensor([[0] * 11, [0] * 4 + [1] + [2] * 6, [0] * 10 + [1]])
    inputs = q, k, v, 0.1, 3, torch.randn(4, requires_grad=True), documents, None, 1
    assert check.error(Case("", operator.attention, definition, inputs), operator.attention) < 1e-5
    assert flash_attention_4.calls == ["forward", "backward"]


def test_flash_attention_4_takes_a_rings_unmasked_hop(flash_attention_4):
    q, k, v = (torch.randn(1, 2, length, 64) for length in (6, 3, 3))
    torch.testing.assert_close(attend(q, k, v, 0.1, Mask(3))[0], F.scaled_dot_product_attention(q, k, v, scale=0.1))
    assert flash_attention_4.calls == ["forward"]
