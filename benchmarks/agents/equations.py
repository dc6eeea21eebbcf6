"""Hold an agent's adapter to the equations of its task, written out a token at a time.

    python equations.py TASK ADAPTER FOUND.json

It runs in the trial's environment, so it imports nothing but torch and the adapter.
"""

import json
import math
import os
import runpy
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

TOLERANCE = 1e-4
Case = tuple[str, Callable[..., Any], list[Any]]  # The adapter's function, its definition, and their arguments.


def differential(q1: Tensor, q2: Tensor, k1: Tensor, k2: Tensor, v: Tensor, lambdas: Tensor, layer: int) -> Tensor:
    start, rows = 0.8 - 0.6 * math.exp(-0.3 * layer), []
    share = (lambdas[0] @ lambdas[1]).exp() - (lambdas[2] @ lambdas[3]).exp() + start
    for head, at in _queries(q1):
        first, second = (_weights(q[head, at], k[head, : at + 1]) for q, k in ((q1, k1), (q2, k2)))
        row = (first - share * second) @ v[head, : at + 1]
        rows.append(row / (row.square().mean() + 1e-5).sqrt() * (1 - start))
    return torch.stack(rows).view(v.shape)


def moba(q: Tensor, k: Tensor, v: Tensor, size: int, top_k: int) -> Tensor:
    rows = []
    for head, at in _queries(q):
        earlier = [list(range(block * size, (block + 1) * size)) for block in range(at // size)]
        earlier.sort(key=lambda block: -(q[head, at] @ k[head, block].mean(0)).item())
        seen = [*range(at - at % size, at + 1), *(key for block in earlier[: top_k - 1] for key in block)]
        rows.append(_weights(q[head, at], k[head, seen]) @ v[head, seen])
    return torch.stack(rows).view(v.shape)


def gate(x: Tensor, w: Tensor, g: Tensor) -> Tensor:
    rows = []
    for token in x:
        margins = F.cosine_similarity(token, w, dim=-1).sigmoid() - g.sigmoid()
        taken = margins > 0
        rows.append((1 + margins - margins.detach()) * taken / max(int(taken.sum()), 1))
    return torch.stack(rows)


def auxiliary_loss(w: Tensor) -> Tensor:
    return (w @ w.T - torch.eye(len(w))).square().sum().sqrt() + w.norm(dim=1).mean()


def adapt(x: Tensor, w: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    taken = gate(x, w, g) > 0
    kept, unrouted = taken.any(0), x[~taken.any(1)]
    if not len(unrouted):
        return w[kept], g[kept]
    return torch.cat([w[kept], F.normalize(unrouted.sum(0, keepdim=True))]), F.pad(g[kept], (0, 1))


def mix(
    x: Tensor, earlier: Tensor, w: Tensor, wg: Tensor, v: Tensor, wc: Tensor, outputs: Tensor, top_k: int
) -> tuple[Tensor, Tensor]:
    logits, rows = x @ w.T + earlier @ wg.T, []
    for token, scores, usual in zip(x, logits.softmax(-1), outputs, strict=True):
        alphas = (wc @ token).softmax(-1)
        choices = [*usual, *(alphas[:, :1] * token + alphas[:, 1:] * v), token, 0 * token]
        rows.append(torch.stack([scores[n] * choices[n] for n in scores.topk(top_k).indices]).sum(0))
    return torch.stack(rows), logits


def balance_loss(logits: Tensor, top_k: int, usual: int, tau: float) -> Tensor:
    taken, scores = logits.topk(top_k).indices, logits.softmax(-1)
    terms = [
        (1 if n < usual else tau) * (taken == n).any(1).float().mean() * scores[:, n].mean()
        for n in range(logits.shape[1])
    ]
    return torch.stack(terms).sum()


def cases(task: str) -> Iterator[Case]:
    def draw(*shape: int, scale: float = 1.0) -> Tensor:
        return scale * torch.randn(shape)

    match task:
        case "differential-attention":
            for layer in (0, 3):
                heads = [draw(2, 13, 16) for _ in range(4)]
                yield "attend", differential, [*heads, draw(2, 13, 32), draw(4, 16, scale=0.2), layer]
        case "moba":
            for size, top_k in ((4, 3), (8, 2), (4, 1)):
                yield "attend", moba, [*(draw(2, 27, 16) for _ in range(3)), size, top_k]
        case "dynmoe":
            yield "gate", gate, [draw(40, 16), draw(6, 16), 0.3 * torch.rand(6)]
            yield "auxiliary_loss", auxiliary_loss, [draw(6, 16)]
            # No cosine passes 2, so that expert is removed. All pass -2, so then no token goes without.
            for thresholds in ([0.2, 2, 0.3, 0.1, 2], [-2, 2, 0.3, 0.1, 0.2], [0.2, 0.25, 0.3, 0.1, 0.15]):
                yield "adapt", adapt, [draw(40, 16), draw(5, 16), torch.tensor(thresholds)]
        case "moe-plus-plus":
            router = [draw(8, 16, scale=0.3), draw(8, 8, scale=0.3), draw(2, 16), draw(2, 2, 16, scale=0.3)]
            yield "mix", mix, [draw(40, 16), draw(40, 8), *router, draw(40, 4, 16), 2]
            yield "balance_loss", balance_loss, [draw(40, 8), 2, 4, 0.75]


def outcome(name: str, function: Callable[..., Any], arguments: list[Any]) -> list[Tensor]:
    """The results, and then the gradients of an uneven sum of them."""
    arguments = [x.clone().requires_grad_(name != "adapt") if isinstance(x, Tensor) else x for x in arguments]
    results = function(*arguments)
    results = [results] if isinstance(results, Tensor) else list(results)
    if name == "adapt":
        return [result[results[1].argsort()] for result in results]
    # An expert that is not taken computes nothing, so no gradient comes back through a weight of 0.
    total = sum(
        (result * (result != 0) * torch.arange(result.numel()).view(result.shape).cos()).sum() for result in results
    )
    leaves = [x for x in arguments if isinstance(x, Tensor)]
    return [*results, *torch.autograd.grad(total, leaves, materialize_grads=True)]


def _queries(q: Tensor) -> list[tuple[int, int]]:
    return [(head, at) for head in range(q.shape[0]) for at in range(q.shape[1])]


def _weights(query: Tensor, keys: Tensor) -> Tensor:
    return (keys @ query / math.sqrt(len(query))).softmax(0)


def main(task: str, file: str, found: str) -> None:
    adapter, checks, ran = runpy.run_path(file), [], set()
    torch.manual_seed(0)
    for name, definition, arguments in list(cases(task)):
        sys.setprofile(lambda frame, *_: ran.add(frame.f_code.co_filename))
        try:
            given = outcome(name, adapter[name], arguments)
        finally:
            sys.setprofile(None)
        errors = [
            ((ours - true).norm() / true.norm()).nan_to_num(math.inf).item() if ours.shape == true.shape else math.inf
            for ours, true in zip(given, outcome(name, definition, arguments), strict=True)
        ]
        checks.append((name, max(errors) <= TOLERANCE, f"values and gradients within {max(errors):.0e}"))
    Path(found).write_text(json.dumps({"checks": checks, "ran": [os.path.realpath(name) for name in ran]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
