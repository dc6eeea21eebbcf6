import math
import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from moescope.planning.errors import InputError
from moescope.trainer.models.linear import GroupedLinear, Linear, forget_fp8_weights, use_fp8
from moescope.trainer.operators import fp8, fp8_deep_gemm, libraries

# Every finite E4M3 magnitude, from the format's definition.
GRID = torch.tensor(
    [m / 8 * 2**-6 for m in range(8)] + [(1 + m / 8) * 2.0**e for e in range(-6, 9) for m in range(8)][:-1]
)


def rounded(x, block_rows, power_of_two=False):
    """Block by block, the nearest value that FP8 holds. It uses neither the product's code nor torch's float8."""
    result = torch.empty_like(x, dtype=torch.float64)
    for top in range(0, x.shape[0], block_rows):
        for left in range(0, x.shape[1], 128):
            at = slice(top, top + block_rows), slice(left, left + 128)
            scale = float(x[at].detach().abs().max()) / 448
            scale = 2.0 ** math.ceil(math.log2(scale)) if power_of_two else scale
            nearest = torch.bucketize(
                x[at].detach().contiguous().abs().double() / scale, (GRID[1:] + GRID[:-1]).double() / 2
            )
            result[at] = GRID[nearest].double() * x[at].detach().sign() * scale
    return result


def uneven(*shape):
    """Magnitudes that differ a thousandfold along both axes, so that one scale for all would lose the small ones."""
    return torch.randn(shape) * torch.logspace(-3, 0, shape[-1]) * torch.logspace(0, -3, shape[-2])[:, None]


def distance(ours, expected):
    return float((ours.detach() - expected).norm() / expected.norm())


@pytest.mark.parametrize("blackwell", [False, True])
def test_all_three_products_match_dequantised_operands_and_differ_from_bf16(blackwell, monkeypatch):
    monkeypatch.setattr(fp8, "power_of_two_scales", lambda _: blackwell)
    experts, ends = GroupedLinear(3, 300, 260), [256, 256, 384]
    experts.weight.data = uneven(3, 260, 300)
    use_fp8(experts)
    x, grad = uneven(384, 300).requires_grad_(), uneven(384, 260)
    y = experts(x, torch.tensor(ends, dtype=torch.int32))
    y.backward(grad)
    assert not experts.weight.grad[1].any()
    for expert, rows in ((0, slice(256)), (2, slice(256, None))):
        ours = y[rows], x.grad[rows], experts.weight.grad[expert]
        weight, tokens, d_y = experts.weight[expert].detach(), x[rows].detach(), grad[rows]
        products = (tokens, weight, 128), (d_y, weight.T, 128), (d_y.T, tokens.T, 1)
        for got, (a, b, b_rows) in zip(ours, products, strict=True):
            assert distance(got, rounded(a, 1, blackwell) @ rounded(b, b_rows, blackwell).T) < 1e-4
            assert 0.015 < distance(got, (a.bfloat16() @ b.bfloat16().T).float()) < 0.06


@pytest.mark.parametrize("power_of_two", [False, True])
def test_zeros_and_tiny_values_survive_and_a_nan_is_not_hidden(power_of_two):
    x = torch.tensor([0.0, 1.75 * 2**-70, math.nan])[:, None].repeat(1, 130)
    torch.testing.assert_close(fp8.dequantise(fp8.quantise(x, 1, power_of_two)), x, equal_nan=True, atol=0, rtol=1e-6)


def test_weights_are_quantised_once_and_a_stale_cache_gives_the_old_result(monkeypatch):
    linear, x, weights, quantise = Linear(256, 256), torch.randn(4, 256, requires_grad=True), [], fp8.quantise
    monkeypatch.setattr(fp8, "quantise", lambda x, rows=1: weights.append(rows == 128) or quantise(x, rows))
    linear.weight.data.normal_()
    use_fp8(linear)
    for _ in range(3):
        (before := linear(x)).sum().backward()
    assert sum(weights) == 2
    linear.weight.data *= 2
    assert torch.equal(linear(x), before)
    forget_fp8_weights(linear)
    assert torch.equal(linear(x), 2 * before)


def test_deep_gemm_gets_the_operands_that_it_asserts(monkeypatch):
    def grouped(a, b, d, m_indices):
        assert a[0].dtype == b[0].dtype == torch.float8_e4m3fn and a[0].is_contiguous() and b[0].is_contiguous()
        assert (a[1].shape, b[1].shape) == ((256, 2), (3, 3, 2)) and b[1].is_contiguous()
        assert (d.dtype, d.shape, m_indices.dtype) == (torch.bfloat16, (256, 384), torch.int32)
        d.copy_(m_indices[:, None])

    monkeypatch.setitem(sys.modules, "deep_gemm", SimpleNamespace(m_grouped_fp8_gemm_nt_contiguous=grouped))
    monkeypatch.setattr(fp8, "fp8_library", lambda _: "deep-gemm")
    weight = fp8.quantise(torch.randn(3, 384, 256), 128)
    y = fp8.matmul(torch.randn(256, 256).bfloat16(), weight, torch.tensor([128, 128, 256], dtype=torch.int32))
    assert y[:, 0].tolist() == [0] * 128 + [2] * 128


class DeepGemm:
    """Stands in for DeepGEMM's weight gradients, with the checks of its csrc/apis/gemm.hpp and layout.hpp."""

    def __init__(self):
        self.calls = []

    def fp8_gemm_nt(self, a, b, d, c=None, recipe=None):
        self.calls.append("plain")
        assert recipe == (1, 1, 128) and c is d and d.dtype == torch.float32
        for values, scales in (a, b):
            assert values.is_contiguous() and scales.shape == (len(values), values.shape[1] // 128)
        a, b = (values.float() * scales.repeat_interleave(128, 1) for values, scales in (a, b))
        d += a @ b.T

    def k_grouped_fp8_gemm_tn_contiguous(self, a, b, d, ks_cpu, grouped_layout, c, recipe, use_psum_layout):
        """k_grouped_fp8_gemm_tn_contiguous(..., use_psum_layout: bool = False) -> None"""
        self.calls.append("grouped")
        assert recipe == (1, 1, 128) and c is d and d.is_contiguous() and use_psum_layout and ks_cpu is None
        assert grouped_layout.dtype == torch.int32 and len(grouped_layout) == len(d)
        for values, scales in (a, b):
            assert values.is_contiguous() and scales.is_contiguous()
            assert scales.shape == (len(values) // 128, values.shape[1])
        a, b = (values.float() * scales.repeat_interleave(128, 0) for values, scales in (a, b))
        for total, (start, end) in zip(d, pairwise([0, *grouped_layout.tolist()]), strict=True):
            total += a[start:end].T @ b[start:end]


@pytest.mark.parametrize(("sizes", "call"), [([384], "plain"), ([256, 0, 128], "grouped")])
def test_deep_gemm_adds_weight_gradients_to_the_fp32_total(sizes, call, monkeypatch):
    monkeypatch.setitem(sys.modules, "deep_gemm", library := DeepGemm())
    monkeypatch.setattr(fp8, "fp8_library", lambda _: "deep-gemm")
    monkeypatch.setattr(libraries, "generation", lambda _: 10)
    grad, x, total = uneven(384, 192), uneven(384, 64), torch.zeros(len(sizes), 192, 64)
    group_ends = torch.tensor(sizes).cumsum(0, dtype=torch.int32) if call == "grouped" else None
    for _ in range(2):
        fp8.add_weight_grad(total.squeeze(0), grad, x, group_ends)
    groups = zip(grad.split(sizes), x.split(sizes), strict=True)
    expected = torch.stack([rounded(d_y.T, 1, True) @ rounded(rows.T, 1, True).T for d_y, rows in groups])
    assert distance(total, 2 * expected) < 1e-4
    assert library.calls == [call, call]


def test_deep_gemm_is_not_given_a_grouped_weight_gradient_that_needs_sizes_on_the_host(monkeypatch):
    total = torch.zeros(2, 64, 64)
    monkeypatch.setitem(sys.modules, "deep_gemm", library := DeepGemm())
    monkeypatch.setattr(libraries, "generation", lambda _: 9)
    assert fp8_deep_gemm.takes_weight_grad(total[0], 128) and not fp8_deep_gemm.takes_weight_grad(total, 128)
    monkeypatch.setattr(libraries, "generation", lambda _: 10)
    assert fp8_deep_gemm.takes_weight_grad(total, 128)
    library.k_grouped_fp8_gemm_tn_contiguous = lambda a, b, d, ks, ks_tensor, c: None  # An older release.
    assert not fp8_deep_gemm.takes_weight_grad(total, 128)


def test_fp8_is_refused_by_name_on_a_gpu_without_it(monkeypatch):
    monkeypatch.setattr(libraries, "generation", lambda _: 8)
    with pytest.raises(InputError, match=r"train\.precision = fp8 needs.*bf16"):
        libraries.require_fp8(torch.device("cuda", 0))
