"""The pieces of the check that need more than the command line. Each prints its result as one line of JSON."""

import argparse
import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.gpu_check.faults import train_with_faults
from benchmarks.gpu_check.runner import Row, read_table
from moescope.checks.operator_cases import Case, Draw
from moescope.instrumentation import attach
from moescope.trainer import launch
from moescope.trainer.job import plan_job
from moescope.trainer.operators import attention, attention_libraries, check


def cudnn_latent_attention(length: int) -> Row:
    """DeepSeek's widths, 192 for keys and 128 for values, which only some releases of cuDNN take."""
    draw, scale = Draw(torch.device("cuda", 0), torch.bfloat16), 192**-0.5
    q, k, v = (draw.normal(1, length, 16, width).transpose(1, 2) for width in (192, 192, 128))
    if not attention_libraries.cudnn_takes(q, k, v, causal=True):
        detail = "PyTorch does not offer it here, so the slower Triton kernel serves. Install flash-attn-4."
        return {"passed": None, "detail": detail}

    def definition(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        hidden = torch.full((length, length), -torch.inf, device=q.device).triu(1)
        return (q @ k.mT * scale + hidden).softmax(-1) @ v

    case = Case("", lambda *inputs: attention.attention(*inputs, scale)[0], definition, (q, k, v))
    with mock.patch.object(attention, "attention_library", return_value="cudnn"):
        error = check.error(case, case.operator)
    return {"passed": error <= check.TOLERANCE[draw.dtype], "detail": f"error {error:.1e}, with gradients"}


def train_through_exchange(run: Path, settings: list[str]) -> int:
    """Train on one rank with an expert-parallel group, so that tokens travel through NCCL. Counts the all-to-alls."""
    join_groups, all_to_all, calls = launch.join_groups, dist.all_to_all_single, Counter[str]()

    def with_group_of_one(*args: Any, **options: Any) -> Any:
        return replace(join_groups(*args, **options), ep=dist.new_group([0]))

    def counted(*args: Any, **options: Any) -> Any:
        calls["all_to_all"] += 1
        return all_to_all(*args, **options)

    with (
        mock.patch.object(launch, "join_groups", with_group_of_one),
        mock.patch.object(dist, "all_to_all_single", counted),
    ):
        launch.launch(plan_job("tiny-qwen3", settings, run))
    return calls["all_to_all"]


class TopKRouter(nn.Module):
    """Shaped like the routers of transformers, which the GPU's machine may lack."""

    def __init__(self, width: int, num_experts: int = 8, top_k: int = 2) -> None:
        super().__init__()
        self.num_experts, self.top_k = num_experts, top_k
        self.weight = nn.Parameter(torch.randn(num_experts, width, device="cuda"))
        self.choices: list[Tensor] = []

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = F.linear(hidden.flatten(0, 1), self.weight)
        weights, expert_ids = logits.softmax(-1).topk(self.top_k)
        self.choices.append(expert_ids)
        return logits, weights, expert_ids


class RoutedLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = TopKRouter(width)

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.gate(hidden)[1][:, 0].view(*hidden.shape[:2], 1)


class RoutedModel(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(RoutedLayer(width) for _ in range(2))

    def forward(self, hidden: Tensor) -> Tensor:
        for layer in self.layers:
            hidden = layer(hidden)
        return hidden.square().mean()


def attached_loop(run: Path, steps: int = 3, width: int = 16) -> Row:
    model = RoutedModel(width)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with attach(model, run):
        for _ in range(steps):
            model(torch.randn(2, 32, width, device="cuda")).backward()
            optimizer.step()
            optimizer.zero_grad()
    chosen = Counter(
        (step, index, expert)
        for index, layer in enumerate(model.layers)
        for step, expert_ids in enumerate(layer.gate.choices, start=1)
        for expert in expert_ids.flatten().tolist()
    )
    recorded = Counter(
        {(row["step"], row["layer"], row["expert"]): row["assignments"] for row in read_table(run, "load")}
    )
    return {
        "passed": recorded == chosen,
        "detail": f"{recorded.total()} assignments recorded, of {chosen.total()} made",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stand-in", action="store_true", help="on the tests' stand-in for a GPU")
    parser.add_argument("probe", choices=["cudnn", "exchange", "attach", "faults"])
    parser.add_argument("run", type=Path, nargs="?")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_args()
    if options.stand_in:
        from tests.standin import values

        values.install()
    result: object
    match options.probe:
        case "cudnn":
            result = cudnn_latent_attention(length=64 if options.stand_in else 2048)
        case "exchange":
            result = train_through_exchange(options.run, options.settings)
        case "attach":
            result = attached_loop(options.run)
        case _:
            result = train_with_faults(options.run, options.settings, dry_run=options.stand_in)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
