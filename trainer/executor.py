"""Runs a step's schedule on one rank: calls each layer's five stages, labels them, and decides what overlaps.

A microbatch's forward or backward through a chunk is a generator, which yields whenever it has started an all-to-all.
Run alone, it goes straight on to wait for it. In an `Overlap` the two take turns, so each computes while the other's
tokens travel:

    compute     aggregate b | attention f | mlp b      | mlp w, mlp f | attention b, aggregate b | aggregate f, ...
    travelling              | combine b   | dispatch f | dispatch b   | combine f                | combine b
"""

from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from typing import Any, Literal

import torch
from torch import Tensor

from moescope.instrumentation import Recorder
from moescope.instrumentation.timing import Span
from moescope.planning.config import Config
from moescope.planning.placement import Placement
from moescope.planning.schedules import (
    Action,
    Backward,
    Forward,
    Overlap,
    Part,
    Transfer,
    WeightGradients,
    forward_only,
    schedule,
    with_transfers,
)
from moescope.trainer.balance import Balancer, forced_expert_ids
from moescope.trainer.data.loader import Batch, Loader, rank_positions, rank_sequences
from moescope.trainer.models.layer import Context, Layer, Model, Routing
from moescope.trainer.models.linear import WeightGradJob, delay_weight_grads, row_alignment
from moescope.trainer.operators.dispatch import ExpertLayout, expert_layout
from moescope.trainer.operators.loss import cross_entropy, cross_entropy_with_gradients
from moescope.trainer.parallel.exchange import Exchange, sort_locally
from moescope.trainer.parallel.groups import Groups
from moescope.trainer.parallel.pipeline import Pipe
from moescope.trainer.parallel.ring import Ring
from moescope.trainer.parallel.segment import AutogradSegment, Sum
from moescope.trainer.parallel.sharding import Sharding
from moescope.trainer.parallel.stream import comm_stream
from moescope.trainer.stages import Stages

Mode = Literal["training", "evaluating", "warming"]


@dataclass(frozen=True, slots=True)
class Microbatch:
    index: int
    batch: Batch  # On the host, whole sequences.
    tokens: Tensor  # On the device, this rank's positions.
    targets: Tensor
    context: Context


@dataclass(slots=True)
class Saved:
    """What a microbatch's forward through a part leaves for its backward."""

    segments: list[AutogradSegment | Sum] = field(default_factory=list)
    exchange: Exchange | None = None
    loss_gradients: tuple[Tensor, ...] = ()  # For the outputs of the first segment that end in a loss.
    balance_loss: Callable[[], tuple[Tensor, Tensor]] | None = None  # One more such loss, with its gradient.
    delayed: list[tuple[str, list[WeightGradJob]]] = field(default_factory=list)  # Still to do, by stage.

    def segment(self) -> AutogradSegment:
        self.segments.append(segment := AutogradSegment())
        return segment


class Executor:
    def __init__(
        self, config: Config, model: Model, sharding: Sharding, balancer: Balancer, placement: Placement,
        loader: Loader, groups: Groups, recorder: Recorder,
    ) -> None:  # fmt: skip
        self.config, self.model, self.sharding, self.balancer = config, model, sharding, balancer
        self.loader, self.groups, self.recorder = loader, groups, recorder
        arch, train, mesh, kind = config.model, config.train, config.mesh, config.schedule
        self.chunks = config.parts(groups.at.pp)
        actions = schedule(kind, mesh.pp, config.microbatches)
        self.program = with_transfers(kind, actions)[groups.at.pp]
        self.forward_program = with_transfers(kind, forward_only(actions))[groups.at.pp]

        self.positions = rank_positions(config, groups.rank)
        positions = self.positions.to(groups.device)
        self.rotary = model.rotary(positions)
        self.ring = Ring(groups.cp.group_name, groups.at.cp, mesh.cp) if groups.cp else None
        forced_ids = forced_expert_ids(arch, positions.repeat(train.micro_batch)) if config.balance.forced else None
        self.stages = Stages(config, forced_ids)

        self.stream = comm_stream(groups.device)
        shape = (train.micro_batch, len(self.positions), arch.stream_width)
        self.pipe = Pipe(groups, recorder, config.chunks, shape, sharding.dtype)
        self.layouts: dict[int, ExpertLayout] = {}
        for layer in balancer.routers:
            placed = placement.experts(layer, arch.num_experts)
            self.layouts[layer] = sharding.spares.layout if sharding.spares else expert_layout(placed, groups.device)
        self.align = row_alignment(train.precision == "fp8")
        self.backlog: list[WeightGradJob] = []
        delay_weight_grads(model, self.backlog)
        self.one = torch.ones((), device=groups.device)

        # The pass in progress.
        self.mode: Mode = "training"
        self.microbatches: list[Microbatch] = []
        self.saved: dict[tuple[Part, int], Saved] = {}
        self.finished: Counter[Part] = Counter()
        self.losses: list[Tensor] = []
        self.aux_losses: list[Tensor] = []

    def run(self, step: int) -> Tensor:
        """Leave the step's gradients in the sharding. Returns this rank's part of the loss and of the auxiliary one."""
        with self.recorder.stage("data"):
            batches = partial(self.loader.batch, step)
            self.microbatches = [self.load(batches, index) for index in range(self.config.microbatches)]
        self._run_program(self.program, "training")
        self.balancer.end_step()
        return torch.stack([self._take_sum(self.losses) / self._step_tokens, self._take_sum(self.aux_losses)])

    def evaluate(self, batches: Callable[[range], Batch]) -> Tensor:
        """This rank's summed cross-entropy on one global batch, whose rows `batches` gives. No state changes."""
        self.microbatches = [self.load(batches, index) for index in range(self.config.microbatches)]
        self._run_program(self.forward_program, "evaluating")
        self.sharding.reshard()
        return self._take_sum(self.losses)

    def warm_up(self, step: int) -> None:
        """Pass a microbatch through this rank's own chunks, with noise for what its neighbours would send.

        All stages then compile at once. In a real step each would wait for all before it. No state changes.
        """
        self.microbatches = [self.load(partial(self.loader.batch, step), 0)]
        forwards = [Forward(chunk, 0) for chunk in self.chunks]
        backwards = [Backward(chunk, 0) for chunk in reversed(self.chunks)]
        passes: dict[Mode, Sequence[Forward | Backward]] = {"warming": [*forwards, *backwards]}
        if self.config.train.eval_every:
            passes["evaluating"] = forwards
        for mode, program in passes.items():
            for work in program:
                self.pipe.put(work, torch.randn(self.pipe.shape, dtype=self.pipe.dtype, device=self.groups.device))
            self._run_program(program, mode)
            self.sharding.reshard()
            self.pipe.clear()
        self.losses.clear()
        self.aux_losses.clear()

    def load(self, batches: Callable[[range], Batch], index: int) -> Microbatch:
        device = self.groups.device
        batch = batches(rank_sequences(self.config, self.groups.rank, index))
        tokens, targets = (
            ids[:, self.positions].to(device, non_blocking=True) for ids in (batch.tokens, batch.targets)
        )
        documents = batch.documents if self.config.data.mask_documents else None  # Attention wants them on the host.
        return Microbatch(index, batch, tokens, targets, Context(self.rotary, documents, self.ring))

    def close(self) -> None:
        self.stream.close()
        self.pipe.close()

    @property
    def _step_tokens(self) -> int:
        return self.config.train.global_batch * self.config.train.seq_len

    def _take_sum(self, losses: list[Tensor]) -> Tensor:
        """Losses are added up once per step, which saves a launch in each layer."""
        summed = torch.stack([self.one * 0, *losses]).sum(dtype=torch.float64)
        losses.clear()
        return summed

    def _run_program(self, program: Sequence[Action | Transfer], mode: Mode) -> None:
        self.mode = mode
        self.finished.clear()
        # Autograd would hand each stage's backward to the device's thread and back, for nothing: this one only waits.
        with torch.set_grad_enabled(mode != "evaluating"), torch.autograd.set_multithreading_enabled(False):
            for action in program:
                for _ in zip_longest(*self._begin(action)):
                    pass
            self.pipe.drain()

    def _begin(self, action: Action | Transfer) -> list[Iterator[None]]:
        """The generators that take turns in this action. One that needs none is done here."""
        match action:
            case Forward():
                return [self._forward(action)]
            case Backward():
                return [self._backward(action)]
            case Overlap(forward, backward):
                return [self._backward(backward), self._forward(forward)]
            case WeightGradients(chunk, microbatch):
                for part in reversed(self.chunks[chunk]):
                    self._finish_part(part, microbatch)
            case Transfer():
                self.pipe.start(action)
        return []

    def _forward(self, work: Forward) -> Iterator[None]:
        micro, parts = self.microbatches[work.microbatch], self.chunks[work.chunk]
        hidden = micro.tokens if parts[0] == "embed" else self.pipe.take(work)
        for part in parts:
            self.sharding.gather(part, self.recorder, for_training=self.mode != "evaluating")
            saved = Saved()
            if self.mode != "evaluating":
                self.saved[part, micro.index] = saved
            if isinstance(part, int):
                hidden = yield from self._layer_forward(part, hidden, micro, saved)
            elif part == "embed":
                with self._stage(part, part, micro.index, "f"):
                    (hidden,) = saved.segment().leave(self.model.embed(hidden))
            else:
                with self._stage(part, part, micro.index, "f"):
                    self._head(hidden, micro, saved)
        if parts[-1] != "head":
            self.pipe.put(Forward(work.chunk + 1, work.microbatch), hidden)

    def _backward(self, work: Backward) -> Iterator[None]:
        parts = self.chunks[work.chunk]
        gradients = [] if parts[-1] == "head" else [self.pipe.take(work)]
        for part in reversed(parts):
            if isinstance(part, int):
                gradients = yield from self._layer_backward(part, gradients.pop(), work)
            else:
                gradients = self._stage_backward(part, part, work, *gradients)
            if not work.delay:
                self._finish_part(part, work.microbatch)
        if parts[0] != "embed":
            self.pipe.put(Backward(work.chunk - 1, work.microbatch), gradients.pop())

    def _head(self, hidden: Tensor, micro: Microbatch, saved: Saved) -> None:
        """The loss takes the gradients of the head's weight and input at once. The backward has only the last norm."""
        segment, weight, targets = saved.segment(), self.model.head_weight, micro.targets.flatten()
        (features,) = segment.leave(self.model.final(*segment.enter(hidden)).flatten(0, 1))
        if self.mode == "evaluating":
            loss = cross_entropy(features, weight, targets)
        else:
            main_grad = weight.main_grad  # type: ignore[attr-defined]
            loss, gradient = cross_entropy_with_gradients(features, weight, targets, 1 / self._step_tokens, main_grad)
            saved.loss_gradients = (gradient,)
        self.losses.append(loss)

    def _layer_forward(
        self, index: int, hidden: Tensor, micro: Microbatch, saved: Saved
    ) -> Generator[None, None, Tensor]:
        layer = self.model.layer(index)
        with self._stage("attention", index, micro.index, "f"):
            segment = saved.segment()
            aux_loss = self.balancer.losses.get(index) if self.mode != "evaluating" else None
            (hidden,) = segment.enter(hidden)
            rerouted = partial(self._check_route, index, micro.index)
            residual, tokens, routing, balanced = self.stages.attention(
                index, layer, hidden, micro.context, aux_loss, rerouted
            )
            if routing is None or tokens is None:
                return segment.leave(residual)[0]
            residual, tokens, weights = segment.leave(residual, tokens, routing.weights)
            if balanced.loss is not None:
                saved.loss_gradients = (self.one,)
                self.aux_losses += segment.leave(balanced.loss)
            if balanced.probabilities is not None and balanced.counts is not None:
                (probabilities,) = segment.leave(balanced.probabilities)
                saved.balance_loss = self.balancer.running_loss(index, micro.index, balanced.counts, probabilities)
            if self.mode == "training":
                self.balancer.count(index, balanced.counts)
                self._route(index, tokens, weights, routing, micro)

        stage = self._stage("dispatch", index, micro.index, "f")
        if self.groups.ep is None:
            inputs = yield from self._all_to_all(stage, None, [tokens, weights])
        else:
            saved.exchange = Exchange(self.layouts[index], self.groups.ep, self.align)
            spares = self.sharding.spares
            dispatch = partial(spares.dispatch, index, saved.exchange) if spares else saved.exchange.dispatch
            wait = self.stream.start(stage, dispatch, tokens, weights, routing.expert_ids, syncs=True)
            yield
            *inputs, order, group_ends = wait()
        del tokens

        with self._stage("mlp", index, micro.index, "f"):
            if saved.exchange is None:
                all_filled = self.config.model.router == "topk"
                order, group_ends = sort_locally(routing.expert_ids, self.layouts[index], self.align, all_filled)
            segment = saved.segment()
            outputs = segment.leave(self.stages.experts(index, layer, segment.enter(*inputs), order, group_ends))
            del inputs

        stage = self._stage("combine", index, micro.index, "f")
        (mixture,) = yield from self._all_to_all(stage, saved.exchange.combine if saved.exchange else None, outputs)

        with self._stage("aggregate", index, micro.index, "f"):
            if type(layer).aggregate is Layer.aggregate:
                saved.segments.append(Sum())
                return residual + mixture.view(residual.shape)
            segment = saved.segment()
            return segment.leave(self.stages.aggregate(layer, *segment.enter(residual, mixture)))[0]

    def _layer_backward(self, index: int, gradient: Tensor, work: Backward) -> Generator[None, None, list[Tensor]]:
        if index not in self.layouts:
            return self._stage_backward("attention", index, work, gradient)
        exchange = self.saved[index, work.microbatch].exchange
        d_residual, *gradients = self._stage_backward("aggregate", index, work, gradient)
        stage = self._stage("combine", index, work.microbatch, "b")
        gradients = yield from self._all_to_all(stage, exchange.combine_backward if exchange else None, gradients)
        # The tokens' gradients are sent first, and the experts' weight gradients overlap with that all-to-all.
        gradients = self._stage_backward("mlp", index, work, *gradients, delay=exchange is not None)
        meanwhile = None if work.delay else partial(self._weight_gradients, index, work.microbatch)
        stage = self._stage("dispatch", index, work.microbatch, "b")
        gradients = yield from self._all_to_all(
            stage, exchange.dispatch_backward if exchange else None, gradients, meanwhile
        )
        return self._stage_backward("attention", index, work, d_residual, *gradients)

    def _route(self, index: int, tokens: Tensor, weights: Tensor, routing: Routing, micro: Microbatch) -> None:
        """All that happens once for each routing decision, and so stays outside what is compiled or recomputed."""
        self.balancer.routers[index].observe(tokens, routing)
        self.recorder.route(
            index, routing.expert_ids, weights, microbatch=micro.index, samples=micro.batch.samples,
            positions=self.positions, token_ids=micro.tokens, domains=micro.batch.domains, scores=routing.scores,
        )  # fmt: skip

    def _check_route(self, index: int, microbatch: int, expert_ids: Tensor) -> None:
        """During a backward the recorder counts nothing, and notes a choice that differs from the forward's."""
        if self.mode == "training":
            self.recorder.route(index, expert_ids, microbatch=microbatch)

    def _all_to_all(
        self, stage: Span, transfer: Callable[..., Any] | None, tensors: list[Tensor],
        meanwhile: Callable[[], None] | None = None,
    ) -> Generator[None, None, list[Tensor]]:  # fmt: skip
        """Start an all-to-all, and let the other microbatch compute. Without expert parallelism the stage is empty."""
        if transfer is None:
            with stage:
                return tensors
        wait = self.stream.start(stage, transfer, *tensors)
        tensors.clear()
        if meanwhile is not None:
            meanwhile()
        yield
        received = wait()
        return [received] if isinstance(received, Tensor) else list(received)

    def _stage_backward(
        self, name: str, part: Part, work: Backward, *gradients: Tensor, delay: bool = False
    ) -> list[Tensor]:
        """The backward of one stage. The projections leave their weights' gradients as jobs in the backlog."""
        saved = self.saved[part, work.microbatch]
        with self._stage(name, part, work.microbatch, "b"):
            segment = saved.segments.pop()
            if not saved.segments:
                gradients, saved.loss_gradients = (*gradients, *saved.loss_gradients), ()
                if saved.balance_loss is not None:
                    loss, gradient = saved.balance_loss()
                    self.aux_losses.append(loss)
                    gradients += (gradient,)
            inputs = segment.backward(*gradients)
            if self.backlog and (delay or work.delay):
                saved.delayed.append((name, self.backlog.copy()))
                self.backlog.clear()
            while self.backlog:
                self.backlog.pop()()
        return inputs

    def _weight_gradients(self, part: Part, microbatch: int) -> None:
        delayed = self.saved[part, microbatch].delayed
        while delayed:
            name, jobs = delayed.pop(0)
            with self._stage(name, part, microbatch, "w"):
                while jobs:
                    jobs.pop()()

    def _finish_part(self, part: Part, microbatch: int) -> None:
        """A microbatch is done with a part. After the last one, its gradients are reduced while the next computes."""
        self._weight_gradients(part, microbatch)
        del self.saved[part, microbatch]
        self.finished[part] += 1
        if self.mode == "training" and self.finished[part] == len(self.microbatches):
            self.sharding.reduce(part, self.recorder)

    def _stage(self, name: str, part: Part, microbatch: int, phase: str) -> Span:
        """Only a training pass labels its stages with the microbatch."""
        layer = part if isinstance(part, int) else None
        return self.recorder.stage(name, layer, phase, microbatch if self.mode == "training" else None)
