import sys
from types import SimpleNamespace

import pytest
import torch

from moescope.planning.config import load_config
from moescope.trainer.operators import delta_rule, libraries
from tests.trainer.models.peers import distance


def token_by_token(q, k, v, log_decay, write):
    """The paper's recurrence."""
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    state, outputs = v.new_zeros(len(v), v.shape[2], q.shape[3], v.shape[3]), []
    for at in range(v.shape[1]):
        state = state * log_decay[:, at, :, None, None].exp()
        error = v[:, at] - torch.einsum("bhk,bhkv->bhv", k[:, at], state)
        state = state + torch.einsum("bh,bhk,bhv->bhkv", write[:, at], k[:, at], error)
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, at], state) / q.shape[3] ** 0.5)
    return torch.stack(outputs, dim=1)


def assert_is_the_recurrence(length, decay):
    torch.manual_seed(length)
    inputs = [*torch.randn(2, 2, length, 2, 7), torch.randn(2, length, 6, 5)]
    inputs += [-decay * torch.rand(2, length, 6), torch.rand(2, length, 6)]
    ours, exact = (
        [x.to(dtype, copy=True).requires_grad_() for x in inputs] for dtype in (torch.float32, torch.float64)
    )
    out, expected, grad = delta_rule.gated_delta_rule(*ours), token_by_token(*exact), torch.randn(2, length, 6, 5)
    out.backward(grad)
    expected.backward(grad.double())
    assert distance(out, expected) < 1e-5
    assert max(distance(a.grad, b.grad) for a, b in zip(ours, exact, strict=True)) < 1e-5


@pytest.mark.parametrize(("length", "decay"), [(2, 1), (64, 0.1), (65, 20), (150, 0.01)])
def test_the_chunked_form_is_the_recurrence_in_values_and_gradients(length, decay):
    assert_is_the_recurrence(length, decay)


def test_flash_linear_attention_is_called_as_its_manual_says(monkeypatch):
    calls = []

    def chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=False):
        calls.append(use_qk_l2norm_in_kernel)
        return token_by_token(q, k, v, g, beta), None

    library = SimpleNamespace(chunk_gated_delta_rule=chunk_gated_delta_rule)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", library)
    monkeypatch.setattr(delta_rule, "uses_library", lambda device, dtype: True)
    assert_is_the_recurrence(9, 1)
    assert calls == [True, True]


@pytest.mark.parametrize(
    ("generation", "packages", "problem"),
    [
        (9, {"triton": "3.6.0"}, "not installed"),
        (9, {"triton": "3.6.0", "fla-core": "0.5.1"}, "needs tilelang on Hopper"),
        (9, {"triton": "3.6.0", "fla-core": "0.5.1", "tilelang": "0.1.9"}, None),
        (9, {"triton": "3.7.1+git1234", "fla-core": "0.5.1"}, None),
        (10, {"triton": "3.6.0", "fla-core": "0.5.1"}, None),
    ],
)
def test_the_library_is_left_alone_where_it_would_refuse_and_the_run_says_so(
    monkeypatch, generation, packages, problem
):
    monkeypatch.setattr(libraries, "installed", lambda name: packages.get(name, ""))
    monkeypatch.setattr(libraries, "generation", lambda _: generation)
    monkeypatch.setattr(libraries, "why_no_fla", libraries.why_no_fla.__wrapped__)
    gpu = torch.device("cuda", 0)
    assert problem in libraries.why_no_fla(gpu) if problem else libraries.why_no_fla(gpu) is None
    assert libraries.describe(load_config("qwen3.5-35b-a3b"), gpu)["delta_rule"] == (
        "python-loop" if problem else "fla"
    )
