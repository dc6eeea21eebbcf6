"""CUDA graphs, on the stand-in device: what is captured once and replayed with no Python must still be counted."""

import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from moescope.instrumentation import Recorder, attach
from tests.instrumentation.small import column, loads, notes, rows

EXPERTS, WIDTH, LAYERS, STEPS, MICROBATCHES = 4, 8, 2, 4, 2
SHAPE = (2, 6)


class Router(nn.Linear):
    top_k, num_experts = 2, EXPERTS

    def forward(self, hidden):
        return super().forward(hidden).softmax(-1).topk(self.top_k)


class Experts(nn.Module):
    num_experts = EXPERTS

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(EXPERTS, WIDTH))

    def forward(self, hidden, top_k_index, top_k_weights):
        return (F.embedding(top_k_index, self.scale) * top_k_weights[..., None]).sum(1) * hidden


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = Router(WIDTH, EXPERTS), Experts()

    def forward(self, hidden):
        weights, self.ids = self.gate(hidden)
        return hidden + self.experts(hidden, self.ids, weights)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layers = nn.Embedding(16, WIDTH), nn.ModuleList(Layer() for _ in range(LAYERS))

    def forward(self, input_ids, attention_mask):
        hidden = self.embed(input_ids).flatten(0, 1)
        for layer in self.layers:
            hidden = layer(hidden)
        return SimpleNamespace(loss=hidden.square().mean())


def on_stand_in(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_install_and_call, function, *arguments).result()


def _install_and_call(function, *arguments):
    from tests.standin import graphs, values

    torch.set_num_threads(1)
    values.install()
    graphs.install()
    result = function(*arguments)
    assert not graphs.violations
    return result


def captured(function):
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    function()
    graph.capture_end()
    return graph


def train(run, scope):
    """The first step is eager, and the others replay a graph. Returns what the routers chose, and the losses."""
    torch.manual_seed(0)
    model = Model()
    for weight in model.parameters():
        weight.data = weight.data.cuda()
        weight.grad = torch.zeros_like(weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    inputs = [torch.zeros(SHAPE, dtype=torch.int64, device="cuda") for _ in range(MICROBATCHES)]
    outputs, counts, losses, graphs = {}, Counter(), [], {}

    def one_pass(index):
        (loss := model(inputs[index], inputs[index] > 3).loss).backward()
        outputs[index] = (loss, [layer.ids for layer in model.layers])

    def update():
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    def run_or_replay(name, step, function):
        if step > 1 and name not in graphs:
            graphs[name] = captured(function)
        graphs[name].replay() if step > 1 else function()

    def note(step, microbatch, index):
        loss, choices = outputs[index]
        losses.append(loss.item())
        for layer, ids in enumerate(choices):
            for token, experts in zip(inputs[index].flatten().tolist(), ids.tolist(), strict=True):
                counts.update((token > 3, step, microbatch, layer, expert) for expert in experts)

    with attach(model, run, routing_tokens=0):
        for step in range(1, STEPS + 1):
            batches = torch.randint(16, (MICROBATCHES, *SHAPE), device="cuda")
            if scope == "pass":
                for microbatch, batch in enumerate(batches):
                    inputs[0].copy_(batch)
                    run_or_replay("pass", step, lambda: one_pass(0))
                    note(step, microbatch, 0)
                run_or_replay("update", step, update)
            else:
                for fixed, batch in zip(inputs, batches, strict=True):
                    fixed.copy_(batch)
                run_or_replay("step", step, lambda: [one_pass(0), one_pass(1), update()])
                for microbatch in range(MICROBATCHES):
                    note(step, microbatch, microbatch)
    return counts, losses


@pytest.mark.parametrize("scope", ["pass", "step"])
def test_replays_are_counted_exactly_end_their_steps_and_time_their_stages(tmp_path, scope):
    counts, losses = on_stand_in(train, tmp_path, scope)
    assert not notes(tmp_path) and len(set(losses)) == STEPS * MICROBATCHES
    dispatch, load = Counter(), Counter()
    for row in rows(tmp_path, "dispatch"):
        key = (row["step"], row["microbatch"], row["layer"], row["expert"])
        dispatch += {(True, *key): row["assignments"], (False, *key): row["padding"]}
    for (is_real, step, _, layer, expert), count in counts.items():
        load[step, layer, expert] += is_real * count
    assert dispatch == counts and loads(tmp_path) == +load
    assert column(tmp_path, "metrics", "loss") == pytest.approx(torch.tensor(losses).view(STEPS, -1).mean(1).tolist())
    assert len(set(column(tmp_path, "metrics", "grad_norm"))) == STEPS

    ends = [0, *column(tmp_path, "rank_steps", "end_ns")]
    stages = {step: [] for step in range(1, STEPS + 1)}
    for row in sorted(rows(tmp_path, "timing"), key=lambda row: (row["start_ns"], row["end_ns"])):
        if row["stage"] != "gc":
            assert ends[row["step"] - 1] - 10**8 < row["start_ns"] <= row["end_ns"] < ends[row["step"]] + 10**8
            stages[row["step"]] += [(row["microbatch"], row["layer"], row["stage"], row["phase"])] * bool(row["phase"])
    assert (1, 1, "mlp", "b") in stages[1] and stages[1] == stages[2] == stages[STEPS]


def route_by_hand(run):
    ids = torch.zeros(5, 1, dtype=torch.int64, device="cuda")
    with Recorder(run, num_layers=1, num_experts=EXPERTS, top_k=1) as recorder:
        graph = captured(lambda: recorder.route(0, ids))
        for step in (1, 2, 3):
            with recorder.step():
                ids.fill_(step)
                for _ in range(step):
                    graph.replay()
                with recorder.stage("eval"):
                    graph.replay()
            graph.replay()


def test_a_loops_own_graph_counts_in_its_steps_and_not_in_an_evaluation(tmp_path):
    on_stand_in(route_by_hand, tmp_path)
    assert loads(tmp_path) == {(1, 0, 1): 5, (2, 0, 2): 10, (3, 0, 3): 15}
    assert [row["microbatch"] for row in rows(tmp_path, "dispatch") if row["assignments"]] == [0, 0, 1, 0, 1, 2]
