"""`attach` on a loop that is eager, compiled, or replayed as a CUDA graph. Prints a line of JSON for each way.

A loop passes if its losses are those of the same loop without `attach`, its counts those of its routers, and its last
step has each layer's `mlp` timed in both directions.
"""

import argparse
import json
import tempfile
from collections import Counter
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.gpu_check.runner import Row, metric, read_table, rows_of
from moescope.instrumentation import attach, schema

EXPERTS, TOP_K, WIDTH, LAYERS, VOCAB = 8, 2, 16, 2, 32
SHAPE, STEPS, WARM_UP_STEPS = (2, 16), 5, 2
PADDING = 0


class Output(NamedTuple):
    loss: Tensor
    choices: list[Tensor]


class Router(nn.Linear):
    """These modules are shaped like those of transformers, which the GPU's machine may lack."""

    top_k, num_experts = TOP_K, EXPERTS

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return super().forward(hidden).softmax(-1).topk(self.top_k)


class Experts(nn.Module):
    num_experts = EXPERTS

    def __init__(self) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.randn(EXPERTS, WIDTH))

    def forward(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return (F.embedding(top_k_index, self.scale) * top_k_weights[..., None]).sum(1) * hidden


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate, self.experts = Router(WIDTH, EXPERTS), Experts()

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        weights, expert_ids = self.gate(hidden)
        return hidden + self.experts(hidden, expert_ids, weights), expert_ids


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.layers = nn.Embedding(VOCAB, WIDTH), nn.ModuleList(Layer() for _ in range(LAYERS))

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Output:
        hidden, choices = self.embed(input_ids).flatten(0, 1), []
        for layer in self.layers:
            hidden, expert_ids = layer(hidden)
            choices.append(expert_ids)
        return Output(loss=hidden.square().mean(), choices=choices)


def train(way: str, device: str, compiler: str, run: Path | None) -> tuple[list[float], Counter[tuple[int, int, int]]]:
    """Each step's loss, and the assignments of real tokens by step, layer and expert."""
    torch.manual_seed(0)
    torch.compiler.reset()
    model = Model()
    for weight in model.parameters():
        weight.data = weight.data.to(device)
        weight.grad = torch.zeros_like(weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    options = {"mode": "reduce-overhead"} if way == "compiled with graphs" else {"backend": compiler}
    forward = torch.compile(model, fullgraph=True, **options) if way.startswith("compiled") else model
    tokens = torch.zeros(SHAPE, dtype=torch.int64, device=device)
    losses, chosen = [], Counter[tuple[int, int, int]]()

    def one_step() -> Output:
        output = forward(tokens, tokens != PADDING)
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        return Output(loss=output.loss.detach(), choices=output.choices)

    with attach(model, run) if run else nullcontext():
        for step in range(1, STEPS + 1):
            tokens.copy_(torch.randint(VOCAB, SHAPE, device=device))
            if way != "graph" or step <= WARM_UP_STEPS:
                output = one_step()
            else:
                if step == WARM_UP_STEPS + 1:
                    graph = torch.cuda.CUDAGraph()
                    graph.capture_begin()
                    output = one_step()
                    graph.capture_end()
                graph.replay()
            losses.append(output.loss.item())
            for layer, expert_ids in enumerate(output.choices):
                for token, experts in zip(tokens.flatten().tolist(), expert_ids.tolist(), strict=True):
                    chosen.update((step, layer, expert) for expert in experts if token != PADDING)
    return losses, chosen


def check(way: str, device: str, compiler: str) -> list[Row]:
    plain_losses, _ = train(way, device, compiler, None)
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        losses, chosen = train(way, device, compiler, run)
        load, timing = read_table(run, "load"), read_table(run, "timing")
        recorded_losses, notes = list(metric(run, "loss").values()), schema.read_run(run)["recording_notes"]
    recorded = Counter({(row["step"], row["layer"], row["expert"]): row["assignments"] for row in load})
    timed = {(row["layer"], row["phase"]) for row in timing if (row["step"], row["stage"]) == (STEPS, "mlp")}
    is_close = partial(torch.allclose, torch.tensor(losses), rtol=1e-4)  # A compiler may fuse otherwise around a hook.
    held = {
        "the loop's losses changed": is_close(torch.tensor(plain_losses)),
        "its losses are not those recorded": len(recorded_losses) == STEPS and is_close(torch.tensor(recorded_losses)),
        f"{recorded.total()} assignments were recorded, of {chosen.total()}": recorded == chosen,
        "the last step's stages are not all timed": len(timed) == 2 * LAYERS,
    }
    faults = [fault for fault, holds in held.items() if not holds] + notes
    return [{"passed": not faults, "detail": "; ".join(faults) or f"{chosen.total()} assignments, all recorded"}]


def report(way: str, device: str = "cuda", compiler: str = "inductor") -> None:
    for row in rows_of(partial(check, way, device, compiler)):
        print(json.dumps(row | {"detail": f"attach, {way}: {row['detail']}"}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stand-in", action="store_true", help="on the tests' stand-in for a GPU")
    is_stand_in = parser.parse_args().stand_in
    if is_stand_in:
        from tests.standin import graphs, values

        report("compiled", "cpu", "aot_eager")  # Nothing compiles on the stand-in.
        values.install()
        graphs.install()
    torch.cuda.set_stream(torch.cuda.Stream())  # A graph cannot be captured on the default stream.
    for way in ("eager", "graph") if is_stand_in else ("eager", "graph", "compiled", "compiled with graphs"):
        report(way)


if __name__ == "__main__":
    main()
