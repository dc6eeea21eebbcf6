"""The pieces of the check that need more than the command line. Each prints its result as one line of JSON."""

import argparse
import json
from collections import Counter
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.gpu_check.faults import train_with_faults
from benchmarks.gpu_check.runner import Row, read_table
from benchmarks.layer import train_through_exchange
from moescope.instrumentation import attach
from moescope.trainer.job import plan_job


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
    parser.add_argument("probe", choices=["exchange", "attach", "faults"])
    parser.add_argument("run", type=Path, nargs="?")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_args()
    if options.stand_in:
        from tests.standin import values

        values.install()
    result: object
    match options.probe:
        case "exchange":
            result = train_through_exchange(plan_job("tiny-qwen3", options.settings, options.run))
        case "attach":
            result = attached_loop(options.run)
        case _:
            result = train_with_faults(options.run, options.settings, dry_run=options.stand_in)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
