"""Projections and the fused loss: large products, delayed weight gradients, and memory."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from moescope.trainer.models.linear import INDUCTOR_OPTIONS, Embedding, GroupedLinear, Linear, delay_weight_grads
from moescope.trainer.operators import loss


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts, self.dense = GroupedLinear(3, 201, 201, bias=True), Linear(201, 201, bias=True)
        torch.manual_seed(0)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.1)

    def forward(self, x, sizes):
        mixed = self.experts(x.flip(1).sin(), sizes.cumsum(0, dtype=torch.int32))
        return self.dense(mixed.flip(1).sin()).sin()  # A flip's gradient needs a buffer, so Inductor reuses one.

    def plain(self, x, sizes):
        groups = zip(x.flip(1).sin().split(sizes.tolist()), self.experts.weight, self.experts.bias, strict=True)
        mixed = torch.cat([F.linear(*group) for group in groups])
        return F.linear(mixed.flip(1).sin(), self.dense.weight, self.dense.bias).sin()


def gradients(model, forward, loads, backlog=()):
    model.zero_grad()
    for projection in (model.experts, model.dense):
        projection.weight.main_grad = torch.zeros_like(projection.weight)
    inputs = [torch.linspace(-9, 9, sum(load) * 201).view(-1, 201).requires_grad_() for load in loads]
    for x, load in zip(inputs, loads, strict=True):
        torch._dynamo.maybe_mark_dynamic(x, 0)
        forward(x, torch.tensor(load)).square().sum().backward()
    if backlog:
        assert model.experts.weight.grad is None and model.dense.weight.grad is None
    while backlog:
        backlog.pop()()
    return [x.main_grad if x.grad is None else x.grad for x in (*inputs, *model.parameters())]


LOADS = [[300, 0, 7], [0, 2, 150], [5, 5, 5]]


def assert_same(ours, expected):
    for got, wanted in zip(ours, expected, strict=True):
        assert (got - wanted).norm() <= 1e-5 * wanted.norm()


def test_large_small_and_empty_groups_match_plain_autograd():
    model, loads = Two(), [*LOADS, [0, 0, 0]]
    assert_same(gradients(model, model, loads), gradients(model, model.plain, loads))


@pytest.mark.parametrize(
    "how", ["eager", "recomputed", "aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
def test_delayed_weight_gradients_add_up_to_the_same_and_changing_loads_do_not_recompile(how):
    model, backlog = Two(), []
    expected = gradients(model, model.plain, LOADS)
    delay_weight_grads(model, backlog)
    match how:
        case "eager":
            forward = model
        case "recomputed":
            forward = lambda *inputs: checkpoint(model, *inputs, use_reentrant=False)  # noqa: E731
        case _:
            torch._dynamo.reset()
            forward = torch.compile(
                model, fullgraph=True, backend=how, options=INDUCTOR_OPTIONS if how == "inductor" else None
            )
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_same(gradients(model, forward, LOADS, backlog), expected)


def test_the_loss_sums_over_chunks_and_never_holds_all_logits(monkeypatch):
    torch.manual_seed(0)
    hidden, weight = torch.randn(600, 8, requires_grad=True), torch.randn(9000, 8, requires_grad=True)
    targets, shapes, reference = torch.randint(9000, (600,)), [], loss.reference
    monkeypatch.setattr(loss, "reference", lambda logits, *rest: shapes.append(len(logits)) or reference(logits, *rest))
    d_weight, mean = torch.zeros_like(weight), F.cross_entropy(hidden @ weight.T, targets)
    summed, d_hidden = loss.cross_entropy_with_gradients(hidden, weight, targets, 1 / 600, d_weight)
    assert_same([summed / 600, d_hidden, d_weight], [mean, *torch.autograd.grad(mean, (hidden, weight))])
    assert shapes == [200, 200, 200]


def test_on_a_gpu_the_loss_takes_a_microbatch_of_any_released_vocabulary_at_once():
    assert [loss.loss_chunk_rows(4096, vocab, on_gpu=True) for vocab in (102400, 151936, 248320)] == [4096] * 3
    assert loss.loss_chunk_rows(8192, 248320, on_gpu=True) == 4096


def test_the_mean_over_tokens_is_not_rounded_to_bf16():
    """In bf16 this scale is 0.39% too small, and so would be every gradient of the model."""
    torch.manual_seed(0)
    hidden, weight, targets = (
        torch.randn(2000, 16).bfloat16(),
        torch.randn(50, 16).bfloat16(),
        torch.randint(50, (2000,)),
    )
    scale, wide = (1 + 0.99 / 256) / 4096, hidden.double().requires_grad_()
    (scale * F.cross_entropy(wide @ weight.double().T, targets, reduction="sum")).backward()
    _, d_hidden = loss.cross_entropy_with_gradients(hidden, weight, targets, scale, torch.zeros(50, 16))
    assert float((d_hidden * wide.grad).sum() / wide.grad.square().sum()) == pytest.approx(1, abs=1e-3)


def test_a_bf16_embedding_adds_a_repeated_token_in_fp32():
    embedding = Embedding(3, 2).bfloat16()
    embedding.weight.main_grad = torch.ones(3, 2)
    embedding(torch.tensor([[2] * 1001 + [0]])).sum().backward()
    assert embedding.weight.main_grad.tolist() == [[2, 2], [1, 1], [1002, 1002]]
    assert embedding.weight.grad is None


@pytest.mark.exhaustive
def test_without_its_options_inductor_overwrites_what_a_delayed_gradient_needs():
    model, backlog = Two(), []
    expected = gradients(model, model.plain, LOADS[:1])
    delay_weight_grads(model, backlog)
    torch._dynamo.reset()
    with pytest.raises(AssertionError):
        assert_same(gradients(model, torch.compile(model, fullgraph=True), LOADS[:1], backlog), expected)
